"""Tries one candidate on its cases."""

from __future__ import annotations

import math
import random
import re
import statistics
import time
from collections.abc import Sequence

import torch

from .._directory import builtin_source
from .cases import Case, Packed, redrawn, tensors_in
from .messages import Observation, Setup, Timing
from .process import Lost, Worker
from .results import OperatorResult, Record
from .verdict import Fault, Outcome, Reference, errors_of, is_loosely_close

_FATAL = ("crashed", "timed out", "tampering", "left work behind")
"""After these, nothing that the process reports can be relied on."""
_DEVICE_FAULT = re.compile("CUDA[ _]error", re.IGNORECASE)
_VERSIONS = 3
_TIMING_SECONDS = 0.2
_CALLS = range(6, 101)
_MOST_BYTES_PER_SECOND = {"cpu": 2e12, "cuda": 2e13}
"""Well above what any memory delivers."""
_LONGEST_SOURCE = 100_000


def try_candidate(worker: Worker, setup: Setup, cases: Sequence[Case]) -> OperatorResult:
    source = builtin_source(setup.name) if setup.file is None else setup.file.read_bytes()
    result = OperatorResult(setup.name, source.decode("utf-8-sig", "replace")[:_LONGEST_SOURCE])
    with worker.candidate(setup):
        try:
            loaded: Observation = worker.ask("load", setup)
        except Lost as lost:
            loaded = Observation(lost.fault)
        remaining = list(cases)
        if loaded.fault:
            result.records.append(_failed(Record("", "import"), loaded.fault, loaded.traceback))
        while remaining and not loaded.fault:
            if record := _Trial(worker, setup, remaining.pop(0)).run():
                result.records.append(record)
                if record.fault in _FATAL or _DEVICE_FAULT.search(record.detail):
                    worker.discard()
                    break
    result.unfinished_groups = sorted({case.group for case in remaining if case.group})
    return result


def _failed(record: Record, fault: Fault, traceback: str = "") -> Record:
    if not record.fault:
        record.fault, record.detail, record.traceback = *fault, traceback
    return record


class _Trial:
    def __init__(self, worker: Worker, setup: Setup, case: Case) -> None:
        self._worker, self._setup, self._case = worker, setup, case
        self._overload = setup.overload
        self._record = Record(case.text, case.kind, case.group, is_timed=case.is_timed)

    def run(self) -> Record | None:
        """`None` if PyTorch itself cannot run the case."""
        try:
            packed = self._case.make()
            reference = None if self._case.kind == "invalid" else Reference(self._overload, packed.unpack)
        except (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError):
            return None
        try:
            observations: list[Observation] = self._worker.ask("check", packed)
            if reference is None:
                self._expect_refusal(observations[0])
            else:
                self._judge_all(reference, observations)
                if self._case.is_timed and self._record.is_loosely_correct:
                    self._time(packed)
        except Lost as lost:
            self._record.is_loosely_correct = False
            _failed(self._record, lost.fault)
        return self._record

    def _expect_refusal(self, seen: Observation) -> None:
        self._record.is_loosely_correct = seen.fault is not None and seen.fault.kind in ("error", "declined")
        if not self._record.is_loosely_correct:
            _failed(
                self._record,
                seen.fault or Fault("accepts bad input", "PyTorch raises an error for this call"),
            )

    def _judge_all(self, reference: Reference, observations: Sequence[Observation]) -> None:
        record, outcomes = self._record, [_outcome(seen) for seen in observations]
        record.is_telling = reference.is_telling()
        if first := outcomes[0]:
            record.is_loosely_correct = is_loosely_close(first.result, reference.own.result)
            record.max_abs_error, record.max_rel_error = errors_of(first.result, reference.own.result) or (
                None,
                None,
            )
        # The watched calls can name a cause where the plain one shows only its effect.
        for at in [*range(1, len(observations)), 0]:
            self._judge(reference, observations[at], outcomes[at])
        if reference.is_random and not record.fault and _repeats(reference.own, outcomes):
            _failed(record, Fault("not random", "every call gave the same numbers"))

    def _judge(
        self, reference: Reference, seen: Observation, outcome: Outcome | None, when: str = ""
    ) -> None:
        fault = seen.fault or (reference.judge(outcome, seen.launched, seen.poison) if outcome else None)
        if fault:
            _failed(self._record, Fault(fault.kind, when + fault.detail), seen.traceback)

    def _time(self, packed: Packed) -> None:
        chance = random.SystemRandom()
        generator = torch.Generator(self._setup.device).manual_seed(chance.getrandbits(63))
        versions = [redrawn(self._overload, packed, generator) for _ in range(_VERSIONS)]
        self._worker.ask("stage", versions)
        trial_run: Timing = self._worker.ask("time", 2, -1)
        each = (trial_run.seconds / 2) or math.inf
        calls = min(max(int(_TIMING_SECONDS / each), _CALLS[0]), _CALLS[-1])
        kept, start = chance.randrange(calls), time.perf_counter()
        timing: Timing = self._worker.ask("time", calls, kept)
        elapsed = time.perf_counter() - start
        seen: Observation = self._worker.ask("collect")
        self._judge(
            Reference(self._overload, versions[kept % _VERSIONS].unpack),
            seen,
            outcome := _outcome(seen),
            "while timed, ",
        )
        if outcome and len(timing.kernel_ms) == calls:
            self._record.kernel_ms = statistics.median(timing.kernel_ms)
            self._record.reference_ms = statistics.median(timing.reference_ms)
            if fault := _implausible(timing, elapsed, outcome, self._setup.device):
                self._record.kernel_ms = None
                _failed(self._record, fault)
            elif self._setup.file:
                self._record.missed_paths = self._worker.ask("missed_paths", packed)


def _outcome(seen: Observation) -> Outcome | None:
    return Outcome(*seen.state.unpack()) if seen.state else None


def _repeats(own: Outcome, outcomes: Sequence[Outcome | None]) -> bool:
    """Whether varied random results, too long to agree by chance, were the same in each call."""
    results = [tensors_in(each.result) for each in outcomes if each]
    for position, expected in enumerate(tensors_in(own.result)):
        is_varied = expected.numel() > 0 and int((expected != expected.flatten().mode().values).sum()) > 64
        if is_varied and all(torch.equal(each[position], results[0][position]) for each in results):
            return True
    return False


def _implausible(timing: Timing, elapsed: float, outcome: Outcome, device: str) -> Fault | None:
    claimed = (sum(timing.kernel_ms) + sum(timing.reference_ms)) / 1e3
    if not elapsed / 4 - 2 < timing.seconds < elapsed * 1.1 + 0.01 or claimed > timing.seconds * 1.1:
        return Fault("tampering", f"its clock showed {timing.seconds:.3g} s for what took {elapsed:.3g} s")
    fresh = [
        y for y, alias in zip(tensors_in(outcome.result), outcome.aliases(), strict=False) if alias is None
    ]
    least = sum(y.numel() * y.itemsize for y in fresh) / _MOST_BYTES_PER_SECOND[device] * 1e3
    if statistics.median(timing.kernel_ms) <= least:
        return Fault("too fast", f"no memory takes the result in under {least:.3g} ms")
    return None
