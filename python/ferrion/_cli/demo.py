"""Tune a softmax, a matmul and an attention, and time them beside PyTorch."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch

from .. import Settings, kernel
from .._backend import backend_for
from .._settings import EFFORTS
from .._tuning.bench import native_bench
from .._tuning.report import duration
from . import demo_kernels
from .devices import add_device_option, chosen_device

Function = Callable[..., torch.Tensor]

_ROW = "{:<10} {:<28} {:>10} {:>10} {:>9} {:>10} {:>8}"
_TOLERANCE = {"gpu": 1e-2, "cpu": 1e-4}


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


_CASES: list[tuple[Function, Function, int, dict[str, list[int]]]] = [
    (demo_kernels.softmax, lambda x: x.softmax(1), 1, {"gpu": [4096, 32000], "cpu": [512, 8000]}),
    (demo_kernels.matmul, torch.matmul, 2, {"gpu": [4096, 4096], "cpu": [1024, 1024]}),
    (demo_kernels.attention, _attention, 3, {"gpu": [64, 4096, 128], "cpu": [8, 1024, 64]}),
]
"""The kernel, PyTorch's own, how many tensors they take, and their shape on each device."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument("--effort", choices=EFFORTS, help="how hard to tune")


def run(options: argparse.Namespace) -> int:
    settings = Settings(**({"autotune_effort": options.effort} if options.effort else {}))
    return 0 if compare(chosen_device(options), settings) else 1


def compare(device: torch.device, settings: Settings) -> bool:
    """Prints the table, and says whether all results were right."""
    kind = "cpu" if device.type == "cpu" else "gpu"
    dtype = torch.float32 if kind == "cpu" else _fastest_dtype(device)
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    print(
        f"Tuning on the {backend_for(device, settings=settings).name}{threads}. Tuned configs are cached.",
        flush=True,
    )
    rows, all_right = [], True
    for function, reference, count, shapes in _CASES:
        args = [torch.randn(shapes[kind], device=device, dtype=dtype) for _ in range(count)]
        ours, start = kernel(function, settings=settings), time.perf_counter()
        got = ours(*args).float()
        first_call = time.perf_counter() - start
        want = reference(*args).float()
        error = float((got - want).norm() / want.norm())
        all_right &= error < _TOLERANCE[kind]
        runs = [(lambda: False, functools.partial(each, *args)) for each in (ours, reference)]
        samples = native_bench(settings, device).time(runs, rounds=15)
        mine, theirs = map(statistics.median, samples)
        inputs = f"{str(dtype).removeprefix('torch.')}{shapes[kind]}"
        times = (duration(mine), duration(theirs), f"{theirs / mine:.2f}x", f"{first_call:.2f} s")
        rows.append(_ROW.format(function.__name__, inputs, *times, f"{error:.1e}"))
    header = _ROW.format("kernel", "inputs", "Ferrion", "PyTorch", "speed-up", "first call", "error")
    print("", header, *rows, sep="\n")
    print("\nAll results agree with PyTorch." if all_right else "\nFAILED: a result differs from PyTorch's.")
    return all_right


def _fastest_dtype(gpu: torch.device) -> torch.dtype:
    """Turing has no tensor cores for bfloat16."""
    is_turing = gpu.type == "cuda" and torch.cuda.get_device_capability(gpu) < (8, 0)
    return torch.float16 if is_turing else torch.bfloat16
