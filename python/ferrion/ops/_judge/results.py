"""What is known of each operator, and the scores that follow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass
class Record:
    """One test."""

    args: str
    kind: str
    group: str | None = None
    is_loosely_correct: bool = False
    """By BackendBench's rule."""
    is_telling: bool = False
    fault: str = ""
    """Why the strict verdict rejects it, in a few words. Empty if it passed."""
    detail: str = ""
    traceback: str = ""
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    is_timed: bool = False
    kernel_ms: float | None = None
    reference_ms: float | None = None
    missed_paths: list[str] = dataclasses.field(default_factory=list)
    """What `explain` says that the timed launches missed."""

    @property
    def speedup(self) -> float | None:
        return self.reference_ms / self.kernel_ms if self.kernel_ms and self.reference_ms else None

    @property
    def reason(self) -> str:
        return f"{self.fault}: {self.detail}" if self.fault else ""


def geometric_mean(values: Iterable[float]) -> float:
    logarithms = [math.log(value) for value in values]
    return math.exp(sum(logarithms) / len(logarithms)) if logarithms else math.nan


@dataclasses.dataclass
class OperatorResult:
    name: str
    source: str
    records: list[Record] = dataclasses.field(default_factory=list)
    unfinished_groups: list[str] = dataclasses.field(default_factory=list)
    """Those with tests that did not run, as the candidate had crashed or the like."""

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> OperatorResult:
        records = [Record(**record) for record in fields["records"]]
        return OperatorResult(fields["name"], fields["source"], records, fields["unfinished_groups"])

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.records if record.fault]

    @property
    def verdict(self) -> str:
        if self.failures:
            return "fail"
        return "pass" if any(record.is_telling for record in self.records) else "untested"

    @property
    def reason(self) -> str:
        if self.verdict == "untested":
            return "no test of this suite can tell a right kernel from a wrong one"
        return self.failures[0].reason if self.failures else ""

    @property
    def speedup(self) -> float:
        return geometric_mean(record.speedup for record in self.records if record.speedup)

    def groups(self) -> list[tuple[bool, float]]:
        """Whether each of BackendBench's groups is correct, and its speedup. A wrong input counts as 1."""
        titles = {record.group for record in self.records if record.group} | set(self.unfinished_groups)
        found = []
        for title in sorted(titles):
            records = [record for record in self.records if record.group == title]
            is_correct = (
                all(record.is_loosely_correct for record in records) and title not in self.unfinished_groups
            )
            found.append(
                (is_correct, geometric_mean(record.speedup or 1.0 for record in records if record.is_timed))
            )
        return found


class Scores(NamedTuple):
    correctness: float
    performance: float
    perf_at_p: float
    p: float
    passed: int
    failed: int
    untested: int
    covered: int
    """How many of the most used operators have a kernel that passed."""
    listed: int

    @staticmethod
    def of(results: Sequence[OperatorResult], p: float, listed: Iterable[str]) -> Scores:
        groups = [group for result in results for group in result.groups()]
        verdicts, names = [result.verdict for result in results], set(listed)

        def share(count: int) -> float:
            return count / len(groups) if groups else math.nan

        return Scores(
            share(sum(is_correct for is_correct, _ in groups)),
            geometric_mean(speedup for _, speedup in groups if not math.isnan(speedup)),
            share(sum(is_correct and speedup > p for is_correct, speedup in groups)),
            p,
            verdicts.count("pass"),
            verdicts.count("fail"),
            verdicts.count("untested"),
            sum(result.verdict == "pass" and result.name in names for result in results),
            len(names),
        )

    def lines(self) -> list[str]:
        return [
            f"correctness score (groups that pass BackendBench's comparison): {self.correctness:.2f}",
            f"performance score (geometric mean of the speedups): {self.performance:.2f}",
            f"perf@p score (groups that are correct with a speedup above p={self.p:g}): {self.perf_at_p:.2f}",
            f"coverage: {self.covered} of the {self.listed} most used operators",
            f"strict verdict: {self.passed} passed, {self.failed} failed, {self.untested} untested",
        ]
