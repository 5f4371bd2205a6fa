"""Times the Rust crate's examples beside the same kernels in Python, on a GPU.

    cargo build --release --examples
    python benchmarks/rust.py target/release/examples

Both sides tune for themselves, take numbers between -1 and 1, and start each launch with a cold L2 cache.
"""

from __future__ import annotations

import argparse
import functools
import logging
import os
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import ferrion
import torch
from ferrion import _backend, _native
from ferrion._cli import demo_kernels

SHAPES = {"softmax": [[16384, 4096]], "matmul": [[4096, 4096]] * 2, "attention": [[32, 4096, 128]] * 3}
LAUNCHES = 101


def run_example(program: Path) -> list[str]:
    """The lines that it prints, when it compiles with the NVRTC that Python does."""
    _backend.offer_pytorchs_nvrtc()
    environment = os.environ | {"FERRION_NVRTC": str(_native.find_nvrtc()[0])}
    return subprocess.check_output([program, "cuda"], env=environment, text=True).splitlines()


def microseconds(call: Callable[[], object]) -> float:
    """The method of the examples' `run_on_gpu`."""
    call()
    flush = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(LAUNCHES)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) * 1e3 for start, end in events)


def compare(name: str, examples: Path, rounds: int) -> None:
    args = [torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1) for shape in SHAPES[name]]
    kernel = ferrion.kernel(getattr(demo_kernels, name), autotune_log_level=logging.WARNING)
    samples = []
    for _ in range(rounds):
        time, config = run_example(examples / name)
        alike = kernel.bind(args).compile_config(ferrion.Config.from_json(config))
        theirs = [microseconds(functools.partial(each, *args)) for each in (kernel, alike)]
        samples.append([float(time.split()[0]), *theirs])
    rust, python, alike_time = map(statistics.median, zip(*samples, strict=True))
    print(
        f"{name}: Rust {rust:.1f} us, Python {python:.1f} us, ratio {rust / python:.3f}; "
        f"{rust / alike_time:.3f} against Python under Rust's config",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", type=Path, help="the directory of the built examples")
    parser.add_argument("--rounds", type=int, default=3, help="turns that the two sides take")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    print("launch:", *run_example(options.examples / "launch"), flush=True)
    for name in SHAPES:
        compare(name, options.examples, options.rounds)


if __name__ == "__main__":
    main()
