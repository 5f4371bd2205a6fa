"""Measures what tuning, a first call and a later call cost.

    python tuning.py [--device cuda|cpu] [--figures 1,2,3,4,5] [--only a,b] [--full-seconds 20]

1. Default tuning from an empty cache: its time, and its choice beside the `full` effort's.
2. Untuned speed beside tuned.
3. An untuned first call, with an empty cache and in a new process with a warm one; and the import.
4. A call of a small `add`, allocation included, beside `torch.add`.
5. Variants compiled for 200 shapes of one dynamic softmax, and memory after a million calls.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

_start = time.perf_counter()
import ferrion  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - _start

import timing  # noqa: E402
import workloads  # noqa: E402
from ferrion import _debug  # noqa: E402

WORKLOADS = workloads.load("ferrion")


def kernel(name: str, effort: str, **settings):
    return ferrion.kernel(
        WORKLOADS[name].kernel, autotune_effort=effort, autotune_log_level=logging.WARNING, **settings
    )


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def first_call_seconds(fn, args: tuple, device: str) -> float:
    wait(device)
    start = time.perf_counter()
    fn(*args)
    wait(device)
    return time.perf_counter() - start


def tuning(options, scratch: Path) -> None:
    """Figures 1 and 2."""
    efforts = (
        ["none", "default", "full"] if 1 in options.figures and options.full_seconds else ["none", "default"]
    )
    seconds, times = [], []
    for name in options.names:
        args = WORKLOADS[name].inputs(options.device)
        os.environ["FERRION_CACHE_DIR"] = str(scratch / f"tuning-{name}")
        budgets = {"full": options.full_seconds}
        kernels = {
            effort: kernel(name, effort, autotune_budget_seconds=budgets.get(effort)) for effort in efforts
        }
        took = {
            effort: first_call_seconds(kernels[effort], args, options.device)
            for effort in ["default", *efforts[::2]]
        }
        us = timing.median_us({each: partial(kernels[each], *args) for each in efforts}, options.device)
        seconds.append(took["default"])
        times.append(us)
        print(name)
        for effort in efforts:
            config = kernels[effort].bind(args).config
            print(f"  {effort:8}{us[effort]:9.1f} us  after {took[effort]:5.2f} s  {config}", flush=True)
    print(f"1. default tuning: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    if "full" in efforts:
        slower = statistics.geometric_mean(us["default"] / us["full"] for us in times) - 1
        print(f"1. its choices are {slower:+.1%} from those of full effort in {options.full_seconds:g} s")
    ratios = [us["default"] / us["none"] for us in times]
    print(f"2. untuned speed: {statistics.geometric_mean(ratios):.3f} of tuned, worst {min(ratios):.3f}")


def first_calls(options) -> dict[str, float]:
    seconds = {}
    for name in options.names:
        args = WORKLOADS[name].inputs(options.device)
        # PyTorch's own start-up costs, such as its first allocation of this size, are not the kernel's.
        WORKLOADS[name].torch(*args)
        seconds[name] = first_call_seconds(kernel(name, "none"), args, options.device)
    return seconds


def start_up(options, scratch: Path) -> None:
    """Figure 3. Each of two new processes calls every workload once, the second finding the first's cache."""
    command = [
        sys.executable,
        __file__,
        "--child",
        "--device",
        options.device,
        "--only",
        ",".join(options.names),
    ]
    environment = os.environ | {"FERRION_CACHE_DIR": str(scratch / "start-up"), "PYTHONDONTWRITEBYTECODE": ""}
    for cache in ("an empty", "a warm"):
        output = subprocess.run(
            command, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout
        imported, seconds = json.loads(output)
        print("  " + ", ".join(f"{name} {each * 1e3:.0f}" for name, each in seconds.items()))
        ms = [each * 1e3 for each in seconds.values()]
        spread = f"median {statistics.median(ms):.1f} ms, worst {max(ms):.1f}, the first of all {ms[0]:.1f}"
        print(f"3. first call with {cache} cache: {spread}")
    print(f"3. import after torch: {imported * 1e3:.0f} ms")


def call_cost(options, scratch: Path) -> None:
    """Figure 4."""
    x, y = (torch.randn(1024, device=options.device) for _ in range(2))
    contenders = {
        "torch.add": torch.add,
        "static shapes": kernel("add", "none"),
        "dynamic shapes": kernel("add", "none", static_shapes=False),
    }
    samples = {name: [] for name in contenders}
    for _ in range(31):
        for name, fn in contenders.items():
            wait(options.device)
            start = time.perf_counter()
            for _ in range(500):
                fn(x, y)
            samples[name].append((time.perf_counter() - start) / 500 * 1e6)
    us = {name: statistics.median(each) for name, each in samples.items()}
    peer = us.pop("torch.add")
    for name, each in us.items():
        print(f"4. a call with {name}: {each:.2f} us, {each / peer:.2f} times torch.add's {peer:.2f}")


def memory_bytes(device: str) -> tuple[int, int]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, -torch.cuda.mem_get_info()[0] if device == "cuda" else 0


def many_calls(options, scratch: Path) -> None:
    """Figure 5. The widths are spread evenly in magnitude, and half of them are round numbers."""
    softmax, dice = kernel("softmax", "none", static_shapes=False), random.Random(0)
    shapes = set()
    while len(shapes) < 200:
        width = int(2 ** dice.uniform(4, 15))
        shapes.add((dice.randint(2, 512), width if dice.random() < 0.5 else width // 16 * 16))
    for shape in sorted(shapes, key=lambda shape: shape[::-1]):
        x = torch.randn(shape, device=options.device)
        torch.testing.assert_close(softmax(x), x.softmax(1))
    print(f"5. variants for 200 shapes: {_debug.compiled_variants(softmax)}")

    add, x = kernel("add", "none"), torch.randn(1024, device=options.device)
    readings = []
    for calls in (10_000, 1_000_000):
        for _ in range(calls):
            add(x, x)
        wait(options.device)
        readings.append(memory_bytes(options.device))
    host, device = ((after - before) >> 10 for before, after in zip(*readings, strict=True))
    print(f"5. growth in a million calls: {host} KiB on the host, {device} KiB on the GPU")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--figures", default="1,2,3,4,5", type=lambda text: set(map(int, text.split(","))))
    yardstick = [workload.name for workload in workloads.WORKLOADS]
    parser.add_argument("--only", dest="names", default=yardstick, type=lambda text: text.split(","))
    parser.add_argument("--full-seconds", type=float, default=20, help="the full effort's budget; 0 skips it")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if options.child:
        print(json.dumps([IMPORT_SECONDS, first_calls(options)]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FERRION_CACHE_DIR"] = scratch
        for figures, measure in [({4}, call_cost), ({5}, many_calls), ({3}, start_up), ({1, 2}, tuning)]:
            if figures & options.figures:
                measure(options, Path(scratch))


if __name__ == "__main__":
    main()
