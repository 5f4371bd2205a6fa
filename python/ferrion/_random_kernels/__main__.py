"""Checks many random kernels, and saves each kind of failure, shrunk, as a file that can be run again."""

from __future__ import annotations

import argparse
import collections
import faulthandler
import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from .. import exc
from .._backend import TARGETS
from .._settings import require_known
from . import is_small
from .check import ENGINES
from .worker import replay, run_seed, shrink_seed

REPROS_PER_KIND = 3
"""Wrong results are all of one kind, so each of them is saved."""


class Campaign:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.lock = options, threading.Lock()
        self.seeds: Iterator[int] = (
            seed
            for seed in itertools.count(options.seed)
            if not options.small or is_small(seed, options.gradients)
        )
        self.started, self.uncompared = 0, collections.Counter[str]()
        self.deadline = time.monotonic() + options.seconds
        self.checked, self.failures = 0, collections.Counter[tuple[str, str]]()

    def next_seed(self) -> int | None:
        with self.lock:
            if (
                self.started - self.uncompared.total() >= self.options.count
                or time.monotonic() >= self.deadline
            ):
                return None
            self.started += 1
            return next(self.seeds)

    def work(self) -> None:
        """Kernels run in a child process, so that a crash or a hang loses only the kernel that caused it."""
        while True:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                for seed in iter(self.next_seed, None):
                    if not self.check(child, seed):
                        break
                else:
                    return

    def check(self, child: ProcessPoolExecutor, seed: int) -> bool:
        """Whether the child can go on."""
        options = self.options
        try:
            failures = child.submit(run_seed, seed, options.gradients, options.engines, options.out).result()
            with self.lock:
                if isinstance(failures, str):
                    self.uncompared[failures] += 1
                    return True
                self.checked += 1
                if self.checked % 100 == 0:
                    print(f"{self.checked} checked, up to seed {seed}", flush=True)
            for failure in failures:
                wanted = self.record(
                    seed, failure.engine, failure.kind
                ) <= REPROS_PER_KIND or failure.kind.startswith("wrong ")
                # After a fault on the device, the process cannot use it again.
                if "DeviceError" in failure.kind or "CUDA error" in failure.message:
                    return False
                if wanted and options.shrink:
                    child.submit(
                        shrink_seed, seed, options.gradients, failure, options.shrink, options.out
                    ).result()
        except BrokenProcessPool:
            self.record(seed, "any", "crash or hang")
            return False
        return True

    def record(self, seed: int, engine: str, kind: str) -> int:
        with self.lock:
            self.failures[engine, kind] += 1
            print(f"{seed}-{engine}: {kind}", flush=True)
            return self.failures[engine, kind]


def engines(text: str) -> list[str]:
    """Such as `native,sm_90/4,triton:sm_100`."""
    names, known = text.split(","), ["interpreter", "native", "eager", "simulator", "triton", "any", *TARGETS]
    try:
        require_known("engine", [name.removeprefix("triton:").partition("/")[0] for name in names], known)
    except exc.InvalidAPIUsage as error:
        raise argparse.ArgumentTypeError(f"{error.cause}. {error.remedy}") from None
    return names


def main() -> bool:
    parser = argparse.ArgumentParser("python -m ferrion._random_kernels", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="saved failures to run again")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    parser.add_argument(
        "--engines",
        type=engines,
        default=ENGINES,
        help="simulator is sm_80 or sm_90 by the seed, and any is one of all (default: %(default)s)",
    )
    parser.add_argument("--gradients", action="store_true", help="compare gradients with PyTorch's autograd")
    parser.add_argument("--small", action="store_true", help="skip long kernels and large tensors")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", type=float, default=20, help="seconds to spend on shrinking each failure")
    parser.add_argument(
        "--out", type=Path, default=Path("target/random-kernels"), help="where failures are saved"
    )
    options = parser.parse_args()
    os.environ.setdefault("FERRION_SKIP_CACHE", "1")
    faulthandler.enable()
    if options.files:
        return not all([replay(file) for file in options.files])
    options.out.mkdir(parents=True, exist_ok=True)
    campaign = Campaign(options)
    with ThreadPoolExecutor(options.workers) as threads:
        for worker in [threads.submit(campaign.work) for _ in range(options.workers)]:
            worker.result()
    print(f"{campaign.checked} kernels on {', '.join(options.engines)}: {campaign.failures.total()} failures")
    for (engine, kind), count in campaign.failures.most_common():
        print(f"{count:6} {engine}: {kind}")
    for reason, count in campaign.uncompared.most_common():
        print(f"{count:6} more were left out: each {reason}")
    return bool(campaign.failures)


if __name__ == "__main__":
    sys.exit(main())
