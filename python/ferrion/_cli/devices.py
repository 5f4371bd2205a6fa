"""The `--device` option."""

from __future__ import annotations

import argparse

import torch

from .. import exc


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def chosen_device(options: argparse.Namespace) -> torch.device:
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in ["cpu", *gpus] and not (name == "cuda" and gpus):
        remedy = f"Choose one of {', '.join(['cpu', *gpus])}. `ferrion doctor` says what a GPU needs."
        raise exc.DeviceError(f"this machine has no device {name!r}", remedy)
    return torch.device("cuda:0" if name == "cuda" else name)
