"""Measures the CPU back end beside its peers. `compare.py --device cpu` has the other figures.

    python cpu.py [--figures products,attention,threads,first-call,tuning]

products    Float32 products beside NumPy's. With OPENBLAS_VERBOSE=2, OpenBLAS names its kernel.
attention   Attention beside PyTorch's fused kernel, and its scratch memory at two sequence lengths.
threads     All of PyTorch's threads beside one.
first-call  An untuned first call of each workload, from an empty cache.
tuning      Default tuning of each workload, from an empty cache.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable

import ferrion
import torch
import workloads

WORKLOADS = workloads.load("ferrion")

# Idle threads of OpenBLAS and of OpenMP spin for a while, and would slow the next contender.
SETTLE_SECONDS = 0.15


def kernel(name: str, **settings):
    return ferrion.kernel(WORKLOADS[name].kernel, autotune_log_level=logging.WARNING, **settings)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(*calls: Callable[[], object], rounds: int = 4, repeats: int = 6) -> list[float]:
    """The contenders take turns."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            times += [seconds(call) for _ in range(repeats)]
    return [statistics.median(times) for times in samples]


def products() -> None:
    matmul = kernel("matmul")
    for size in (1024, 2048):
        a, b = torch.randn(size, size), torch.randn(size, size)
        x, y = a.numpy(), b.numpy()
        torch.testing.assert_close(matmul(a, b), torch.from_numpy(x @ y), rtol=1e-3, atol=1e-3)
        ours, theirs = (
            2e-9 * size**3 / t for t in medians(lambda a=a, b=b: matmul(a, b), lambda x=x, y=y: x @ y)
        )
        print(f"{size} cubed: {ours:.0f} GFLOP/s, NumPy {theirs:.0f}, {ours / theirs:.2f}x")


def attention() -> None:
    workload, fused = WORKLOADS["attention"], kernel("attention")
    args = workload.inputs("cpu")
    torch.testing.assert_close(fused(*args), workload.torch(*args), rtol=1e-3, atol=1e-3)
    ours, theirs = medians(lambda: fused(*args), lambda: workload.torch(*args))
    print(f"attention: {ours * 1e3:.2f} ms, PyTorch {theirs * 1e3:.2f} ms, {theirs / ours:.2f}x")
    untuned = kernel("attention", autotune_effort="none")
    for length in (1024, 10240):
        report = ferrion.explain(untuned, [torch.empty(8, length, 64)] * 3)
        print(f"  length {length}, untuned:", *re.findall(r"\d+ bytes of scratch.*", report))


def threads() -> None:
    every = torch.get_num_threads()

    def on(count: int, call, args):
        torch.set_num_threads(count)
        call(*args)

    for name in ("matmul", "attention"):
        call, args = kernel(name), WORKLOADS[name].inputs("cpu")
        on(every, call, args)
        one, many = medians(*(lambda n=n, call=call, args=args: on(n, call, args) for n in (1, every)))
        print(f"{name}: {one * 1e3:.2f} ms on 1 thread, {many * 1e3:.2f} ms on {every}, {one / many:.2f}x")


def first_calls(label: str, **settings) -> None:
    times = {}
    for name, workload in WORKLOADS.items():
        args = workload.inputs("cpu")
        with tempfile.TemporaryDirectory() as os.environ["FERRION_CACHE_DIR"]:
            times[name] = seconds(lambda name=name, args=args: kernel(name, **settings)(*args))
    del os.environ["FERRION_CACHE_DIR"]
    print(f"{label}: median {statistics.median(times.values()):.2f} s, worst {max(times.values()):.2f} s")
    print(" ", ", ".join(f"{name} {t:.2f}" for name, t in times.items()))


FIGURES = {
    "products": products,
    "attention": attention,
    "threads": threads,
    "first-call": lambda: first_calls("untuned first call", autotune_effort="none"),
    "tuning": lambda: first_calls("default tuning"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--figures", default=",".join(FIGURES))
    for figure in parser.parse_args().figures.split(","):
        FIGURES[figure]()
