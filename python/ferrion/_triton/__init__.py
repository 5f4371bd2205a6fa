"""Ferrion's side of Triton, which is optional: nothing imports it before a kernel needs it."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import torch

from .. import _native, exc

_OLDEST = (3, 6)


def installation() -> tuple[str, list[str], str]:
    """Triton's version, the command that starts a worker, and that worker's `PYTHONPATH`."""
    version = _version()
    if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        found = f"this one is {version}" if version else "it is not installed"
        package = "triton-rocm" if torch.version.hip else "triton-xpu" if torch.version.xpu else "triton"
        remedy = f"Install the `{package}` that goes with this PyTorch, as with `pip install {package}`."
        raise exc.MissingDependency(f"this kernel needs Triton 3.6 or later, and {found}", remedy)
    _stop_workers_at_exit()
    worker = [sys.executable, str(Path(__file__).with_name("compiler.py"))]
    return version, worker, os.pathsep.join(map(os.path.abspath, sys.path))


def _version() -> str | None:
    """Importing Triton to ask would take half a second."""
    try:
        spec = importlib.util.find_spec("triton")
    except ImportError:
        return None
    text = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    found = re.search(r"""^__version__ = ["'](.+)["']""", text, re.MULTILINE)
    return found[1] if found else None


@functools.cache
def _stop_workers_at_exit() -> None:
    atexit.register(_native.stop_triton)


def describe_gpu(ordinal: int) -> tuple[str, str, tuple[str, str, int], int, int]:
    """Its name, its `GPUTarget` as JSON and as values, its multiprocessors and its shared memory."""
    from triton.runtime import driver

    with torch.accelerator.device_index(ordinal):
        target = driver.active.get_current_target()
    limits = driver.active.utils.get_device_properties(ordinal)
    name = torch.get_device_module().get_device_name(ordinal)
    described = json.dumps([target.backend, target.arch, target.warp_size])
    kind = (target.backend, str(target.arch), target.warp_size)
    return name, described, kind, limits["multiprocessor_count"], limits["max_shared_mem"]
