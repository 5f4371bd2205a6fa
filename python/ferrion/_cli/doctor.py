"""Check that this machine can compile and run kernels."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable

import torch

from .. import __version__, _debug, _native, exc, kernel
from .. import language as hl
from .._backend import backend_for, offer_pytorchs_nvrtc
from .cache import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    del parser


def run(options: argparse.Namespace) -> int:
    del options
    print(f"ferrion {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    results = [
        _check("C compiler", lambda: _native.Backend(None, torch.get_num_threads(), "native").compiler),
        _check("cpu", lambda: _try_kernel(torch.device("cpu"))),
        _check("CUDA driver", _driver, needed=bool(gpus)),
        _check("NVRTC", _nvrtc, needed=bool(gpus)),
        *(_check(str(gpu), lambda gpu=gpu: _try_kernel(gpu)) for gpu in gpus),  # type: ignore[misc]
        _check("cache", _cache, needed=False),
    ]
    for name in sorted(name for name in os.environ if name.startswith(("FERRION_", "HELION_"))):
        print(f"set      {name}={os.environ[name]!r}")
    return 0 if all(results) else 1


def _check(name: str, probe: Callable[[], str], needed: bool = True) -> bool:
    try:
        print(f"ok       {name}: {probe()}")
    except (exc.Base, OSError) as error:
        print(f"{'FAILED' if needed else 'absent':8} {name}: " + str(error).replace("\n", "\n" + " " * 9))
        return not needed
    return True


def _double(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] * 2
    return out


def _try_kernel(device: torch.device) -> str:
    x = torch.arange(1000.0, device=device)
    with _debug.engine("native"):
        if not torch.equal(kernel(_double, autotune_effort="none")(x), x * 2):
            raise exc.InternalError("a test kernel gave a wrong result")
        return f"a test kernel runs on the {backend_for(device).name}"


def _driver() -> str:
    (major, minor), count = _native.find_driver()
    if count and not torch.cuda.is_available():
        remedy = f"Install a build of PyTorch for CUDA {major}.{minor} or earlier."
        raise exc.MissingDependency("there is a GPU, but this PyTorch cannot use it", remedy)
    return f"CUDA {major}.{minor}, {count} GPU{'' if count == 1 else 's'}"


def _nvrtc() -> str:
    offer_pytorchs_nvrtc()
    path, (major, minor) = _native.find_nvrtc()
    return f"{major}.{minor}, {path}"


def _cache() -> str:
    cache = _native.DiskCache()
    try:
        cache.check_writable()
    except OSError as error:
        cause = f"{error}, so every process compiles and tunes anew"
        raise exc.MissingDependency(cause, "Set FERRION_CACHE_DIR to a directory of your own.") from None
    return summary(cache)
