"""Finds the back end that runs a kernel on a device."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from pathlib import Path

import torch

from . import _native, exc

forced_mode: str | None = None
"""Set by `_debug.engine`, in place of FERRION_INTERPRET and FERRION_SIMULATE."""


def gpu_of(device: torch.device) -> int | None:
    """The GPU's ordinal, or `None` for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise exc.Unsupported(f"kernels cannot run on the device {device}", "Use an NVIDIA GPU or the CPU.")
    return device.index


def backend_for(device: torch.device, mode: str | None = None, nvrtc: bool = False) -> _native.Backend:
    offer_pytorchs_nvrtc()
    return _native.Backend(gpu_of(device), torch.get_num_threads(), mode or forced_mode, nvrtc)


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
