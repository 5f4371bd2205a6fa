"""Tries many candidates on several workers, and keeps each result as it comes so that a run can resume."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import queue
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from ... import __version__
from .cases import Case
from .messages import Setup, use_exact_products
from .process import Worker
from .results import OperatorResult
from .suites import Suite
from .trial import try_candidate

PROGRESS_FILE = "progress.jsonl"
_PROGRESS_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Limits:
    workers: int = 1
    timeout: float = 120.0
    """Seconds for one test, with its compilation and tuning."""
    memory_bytes: int = 8 << 30
    effort: str = "none"


class Bench:
    """A pool of workers for one device."""

    def __init__(self, device: str, limits: Limits) -> None:
        self._device, self._limits = device, limits
        self._workers = [Worker(limits.effort, limits.timeout) for _ in range(limits.workers)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def run(self, name: str, file: Path | None, cases: Sequence[Case]) -> OperatorResult:
        threads = max(torch.get_num_threads() // len(self._workers), 1)
        problem = cases[0].problem if cases else None
        setup, worker = (
            Setup(name, file, self._device, threads, self._limits.memory_bytes, problem),
            self._idle.get(),
        )
        try:
            return try_candidate(worker, setup, cases)
        finally:
            self._idle.put(worker)


@contextlib.contextmanager
def bench_for(device: str, limits: Limits) -> Iterator[Bench]:
    use_exact_products()
    with contextlib.closing(Bench(device, limits)) as bench, warnings.catch_warnings():
        # References warn of empty tensors and the like, which are there on purpose.
        warnings.simplefilter("ignore")
        yield bench


def _fingerprint(name: str, file: Path | None, suite: Suite, limits: Limits) -> str:
    """The seed is left out, since each run draws its own."""
    facts = (
        _PROGRESS_VERSION,
        __version__,
        torch.__version__,
        name,
        dataclasses.replace(suite, seed=0),
        limits.effort,
    )
    trace = suite.trace.stat().st_mtime_ns if suite.trace and suite.trace.exists() else None
    files = [file, *file.parent.glob("*_problem.py")] if file else []
    return hashlib.sha256(repr((facts, trace)).encode() + b"".join(map(Path.read_bytes, files))).hexdigest()


def _finished(progress: Path | None) -> dict[str, OperatorResult]:
    found = {}
    for line in progress.read_bytes().splitlines() if progress and progress.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # An interruption can cut a line short.
            entry = json.loads(line)
            found[entry["fingerprint"]] = OperatorResult.from_dict(entry["result"])
    return found


def evaluate(
    files: Mapping[str, Path | None],
    suite: Suite,
    limits: Limits,
    progress: Path | None,
    announce: Callable[[OperatorResult, bool], None],
) -> list[OperatorResult]:
    """`announce` is told of each result, and whether an interrupted run had it already."""
    keys = {name: _fingerprint(name, file, suite, limits) for name, file in files.items()}
    finished = _finished(progress)
    results = {name: finished[key] for name, key in keys.items() if key in finished}
    for result in results.values():
        announce(result, True)
    if names := [name for name in files if name not in results]:
        limits = dataclasses.replace(limits, workers=min(limits.workers, len(names)))
        # The workers close first, which ends the threads that wait for them.
        with ThreadPoolExecutor(limits.workers) as threads, bench_for(suite.device, limits) as bench:
            cases = suite.cases(names)
            try:
                for done in as_completed(
                    [threads.submit(bench.run, n, files[n], cases.get(n, [])) for n in names]
                ):
                    result = results[done.result().name] = done.result()
                    if progress:
                        with progress.open("a") as journal:
                            entry = {"fingerprint": keys[result.name], "result": dataclasses.asdict(result)}
                            journal.write(f"\n{json.dumps(entry)}\n")
                    announce(result, False)
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
    return [results[name] for name in sorted(results)]
