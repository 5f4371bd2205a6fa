"""The `--device` option."""

from __future__ import annotations

import argparse

import torch

from .. import exc
from .._backend import default_device, why_unusable
from .._log import logger
from .._settings import nearest


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if Ferrion can use one)")


def gpus() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator()
    return (
        [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []
    )


def chosen_device(options: argparse.Namespace) -> torch.device:
    devices = {str(device): device for device in [torch.device("cpu"), *gpus()]}
    if not options.device:
        if (device := default_device()).type == "cpu" and gpus():
            logger.warning("the CPU is used, because %s", why_unusable(gpus()[0]))
        return device
    if found := devices.get(options.device) or devices.get(f"{options.device}:0"):
        return found
    remedy = f"Choose one of {', '.join(devices)}. `ferrion doctor` says what a GPU needs."
    raise exc.DeviceError(
        f"this machine has no device {options.device!r}",
        f"{nearest(options.device, devices)} {remedy}".lstrip(),
    )
