"""Finds the back end that runs a kernel on a device."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from . import _native, exc

_ON = ("1", "true", "on", "yes", "y")

TARGETS = [*_native.TARGETS, *_native.AMD_TARGETS]
"""The GPUs that a kernel can be compiled for without being here."""

forced_mode: str | None = None
"""Set by `_debug.engine`, in place of FERRION_INTERPRET and FERRION_SIMULATE."""


class Preferences(Protocol):
    """The settings that choose a back end."""

    codegen: str
    persistent_reserved_sms: int


class Wishes(NamedTuple):
    """The native `Request` documents the fields."""

    codegen: str
    reserved: int
    kernels: list[_native.IrKernel]
    interprets: bool
    is_foreign: bool


def gpu_of(device: torch.device) -> int | None:
    """The GPU's ordinal, or `None` for the CPU."""
    if device.type == "cpu":
        return None
    if device.type not in ("cuda", "xpu"):
        remedy = "Use the CPU, or a GPU of NVIDIA, AMD or Intel."
        raise exc.Unsupported(f"kernels cannot run on the device {device}", remedy)
    return device.index or 0


def backend_for(
    device: torch.device,
    mode: str | None = None,
    nvrtc: bool = False,
    *,
    settings: Preferences | None = None,
    kernels: Iterable[_native.IrKernel] = (),
    codegen: str | None = None,
) -> _native.Backend:
    """The back end that runs `kernels`. `codegen` beats the setting, which by default is FERRION_CODEGEN.

    The mode "triton" is Triton on a GPU, and its interpreter on the CPU. "triton:sm_90" interprets the source
    for that GPU.
    """
    offer_pytorchs_nvrtc()
    mode, interprets = mode or forced_mode, os.environ.get("TRITON_INTERPRET", "").lower() in _ON
    if mode and mode.partition(":")[0] == "triton":
        mode, codegen, interprets = (
            mode.partition(":")[2] or "native",
            "triton",
            interprets or device.type == "cpu",
        )
    if not codegen:
        everywhere = os.environ.get("FERRION_CODEGEN", "").lower()
        codegen = settings.codegen if settings else everywhere
        # Where there is a GPU, the variable is meant for that.
        is_left_out = device.type == "cpu" and mode in (None, "native") and not interprets
        if codegen == everywhere == "triton" and is_left_out and torch.accelerator.is_available():
            codegen = "auto"
    reserved = settings.persistent_reserved_sms if settings else 0
    wishes = Wishes(codegen, reserved, list(kernels), interprets, is_foreign(device))
    return _native.Backend(gpu_of(device), torch.get_num_threads(), mode, nvrtc, wishes)


def is_foreign(device: torch.device) -> bool:
    """Whether it is a GPU that is not NVIDIA's, which only Triton reaches."""
    return device.type == "xpu" or (device.type == "cuda" and bool(torch.version.hip))


def stream_of(device: torch.device) -> int:
    """The current stream, as NVIDIA's driver takes it; 0 on any other device."""
    is_nvidia = device.type == "cuda" and not is_foreign(device)
    return int(torch.cuda.current_stream(device).cuda_stream) if is_nvidia else 0


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """The cause and the remedy, if kernels cannot be compiled for this GPU."""
    try:
        _ = backend_for(device, "native").compiler
    except (exc.Unsupported, exc.MissingDependency, exc.DeviceError) as error:
        return str(error)
    return None


def default_device() -> torch.device:
    """The current GPU if Ferrion can use it, and else the CPU."""
    if not torch.accelerator.is_available():
        return torch.device("cpu")
    gpu = torch.device(str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index())
    return torch.device("cpu") if why_unusable(gpu) else gpu


@functools.cache
def warn_of_interpreter(cause: str, remedy: str) -> None:
    """Rust calls this for a kernel that the cache lacks and that cannot be compiled."""
    warnings.warn(exc.SlowFallback(f"{cause}, so they are interpreted, which is slow", remedy), stacklevel=1)


@functools.cache
def offer_pytorchs_nvrtc() -> None:
    """Its wheels depend on one that holds NVRTC. The version that it was built with comes first."""
    majors = [str(torch.version.cuda or "").partition(".")[0], "13", "12"]
    homes = dict.fromkeys([Path(torch.__file__).parent.parent, *map(Path, sys.path)])
    libraries = [
        home / folder / f"libnvrtc.so.{major}"
        for major in dict.fromkeys(filter(None, majors))
        for home in homes
        for folder in (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib")
    ]
    _native.prefer_nvrtc([library for library in libraries if os.path.isfile(library)])
