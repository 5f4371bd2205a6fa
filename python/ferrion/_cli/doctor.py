"""Check that this machine can compile and run kernels.

With --full it also runs random kernels and a short benchmark on the device, which takes a few minutes. If
Ferrion's manual lists your GPU as never run, we would like to have that report, whatever it says.
"""

from __future__ import annotations

import argparse
import functools
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from .. import Settings, __version__, _debug, _native, _triton, exc, kernel
from .. import language as hl
from .._backend import backend_for, is_foreign, offer_pytorchs_nvrtc
from . import demo
from .cache import summary
from .devices import add_device_option, chosen_device, gpus

_MOST_WORKERS = 8
_FAILURES_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="also run random kernels and a benchmark")
    parser.add_argument("--kernels", type=int, default=100, help="how many random kernels (default: 100)")
    parser.add_argument("--seconds", type=float, default=60, help="start none after this long (default: 60)")
    add_device_option(parser)


def run(options: argparse.Namespace) -> int:
    is_launched = "WORLD_SIZE" in os.environ and "RANK" in os.environ
    is_well = _examine_machine(options) if not is_launched or os.environ["RANK"] == "0" else True
    if is_launched:
        from ..collectives.doctor import examine

        is_well &= examine()
    return 0 if is_well else 1


def _examine_machine(options: argparse.Namespace) -> bool:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"ferrion {__version__}, {versions}, {platform.platform()}")
    devices = [torch.device("cpu"), *gpus()]
    has_foreign = any(map(is_foreign, devices))
    has_nvidia = len(devices) > 1 and not has_foreign
    results = [
        _check("C compiler", lambda: _native.Backend(None, torch.get_num_threads(), "native").compiler),
        _check("CUDA driver", _driver, needed=has_nvidia),
        _check("NVRTC", _nvrtc, needed=has_nvidia),
        _check("Triton", lambda: _triton.installation()[0], needed=has_foreign),
        *(_check(str(device), functools.partial(_try_kernel, device)) for device in devices),
        _check("cache", _cache, needed=False),
    ]
    for name in sorted(name for name in os.environ if name.startswith(("FERRION_", "HELION_", "TRITON_"))):
        print(f"set      {name}={os.environ[name]!r}")
    if options.full:
        device = chosen_device(options)
        results.append(_check("back end", lambda: _describe(device)))
        if results[-1]:
            results.append(_check("random kernels", lambda: _try_random_kernels(device, options)))
            results.append(_check("benchmark", lambda: _benchmark(device)))
    return all(results)


def _check(name: str, probe: Callable[[], str], needed: bool = True) -> bool:
    try:
        print(f"ok       {name}: {probe()}", flush=True)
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
    settings = Settings(autotune_effort="none", **({"codegen": "native"} if device.type == "cpu" else {}))
    with _debug.engine("native"):
        if not torch.equal(kernel(_double, settings=settings)(x), x * 2):
            raise exc.InternalError("a test kernel gave a wrong result")
        return f"a test kernel runs on the {backend_for(device, settings=settings).name}"


def _describe(device: torch.device) -> str:
    backend = backend_for(device)
    return f"{backend.name}, by {backend.compiler}"


def _try_random_kernels(device: torch.device, options: argparse.Namespace) -> str:
    """They run in processes of their own, since a fault on a GPU ends the process."""
    command = [sys.executable, "-m", "ferrion._random_kernels", "--small", "--engines=native", "--shrink=5"]
    command += [f"--count={options.kernels}", f"--seconds={options.seconds}"]
    command += [f"--workers={min(os.cpu_count() or 1, _MOST_WORKERS)}"]
    environment = os.environ | {"FERRION_TEST_DEVICE": str(device)}
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run([*command, f"--out={folder}"], env=environment, capture_output=True, text=True)
        saved = [file.read_text(encoding="utf-8") for file in sorted(Path(folder).iterdir())]
    if ran.returncode:
        raise exc.InternalError("\n".join([ran.stdout or ran.stderr[-2000:], *saved[:_FAILURES_SHOWN]]))
    return ran.stdout.splitlines()[-1]


def _benchmark(device: torch.device) -> str:
    if not demo.compare(device, Settings(autotune_effort="quick")):
        raise exc.InternalError("a result differs from PyTorch's")
    return "the table above"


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
