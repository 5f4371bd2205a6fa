"""Prompt, kernel, test and feedback, until a kernel passes. Every reply is saved before it is tried."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...testing import compare
from .._directory import attempt_file, choose
from .._judge.cases import Case, tensors_in
from .._judge.evaluation import Bench
from .._judge.results import OperatorResult, Record
from .._names import overload_of
from . import prompt
from .providers import Model

_SUMMARY_VERSION = 1
_CUT_OFF = "The reply was cut off"


class _Attempt(NamedTuple):
    number: int
    file: Path
    result: OperatorResult

    def rank(self) -> tuple[float, float]:
        records, speedup = self.result.records, self.result.speedup
        return 1 - len(self.result.failures) / max(len(records), 1), 0.0 if math.isnan(speedup) else speedup


@dataclasses.dataclass
class Generation:
    root: Path
    model: Model
    bench: Bench
    dsl: str
    device: str
    attempts: int
    stops_when_correct: bool
    say: Callable[[str], None]

    def run(self, name: str, practice: Sequence[Case], exam: Sequence[Case]) -> OperatorResult:
        """The model hears only of `practice`. Its best attempt is judged on the rest of `exam`."""
        request = first = prompt.first_prompt(name, self.dsl, self.device, practice)
        told, attempts, practice = [], [], _with_timing(practice)
        roofline_ms = functools.cache(functools.partial(_roofline_ms, name, practice))
        for number in range(1, self.attempts + 1):
            file = attempt_file(self.root, name, number)
            told.append(request)
            code, findings = self._write(file, request)
            if code is not None:
                attempts.append(_Attempt(number, file, self.bench.run(name, file, practice)))
                findings = prompt.feedback(attempts[-1].result, roofline_ms)
                choose(max(attempts, key=_Attempt.rank).file)
            _notes(file).write_text(findings + "\n", encoding="utf-8", errors="replace")
            self.say(f"{name}, attempt {number}: {findings.partition('.')[0]}")
            if self.stops_when_correct and attempts and attempts[-1].result.verdict == "pass":
                break
            request = prompt.next_prompt(first, code, findings)
        if not attempts:
            return OperatorResult(
                name, "", [Record("", "import", fault="no kernel", detail="no reply held a whole file")]
            )
        best = max(attempts, key=_Attempt.rank)
        unseen = [
            case
            for case in exam
            if not any(case.text in text for text in told) or case.kind in _REDRAWN or case.problem
        ]
        result = self.bench.run(name, best.file, _with_timing(unseen))
        _summarise(best, result)
        return result

    def _write(self, file: Path, request: str) -> tuple[str | None, str]:
        """The attempt's code, or why there is none. One that an earlier run saved is not paid for again."""
        if file.exists():
            return file.read_text(encoding="utf-8-sig", errors="replace"), ""
        cut_off = f"{_CUT_OFF} at {self.model.settings.max_tokens} tokens. Write less, and no prose."
        if _notes(file).exists():
            findings = _notes(file).read_text(encoding="utf-8", errors="replace").strip()
            # Under another limit, a reply that was cut off is worth asking for again.
            if findings == cut_off or not findings.startswith(_CUT_OFF):
                return None, findings
        reply = self.model.ask(request)
        file.parent.mkdir(parents=True, exist_ok=True)
        if (code := prompt.code_in(reply.text)) is not None:
            file.write_text(code, encoding="utf-8", errors="replace")
            return code, ""
        return None, cut_off if reply.is_truncated else "The reply held no ```python block."


_REDRAWN = ("fresh", "strided", "extreme")
"""Their values are new, even where their shapes are not."""


def _notes(file: Path) -> Path:
    return file.with_name(f"{file.stem}_generated_feedback.txt")


def _roofline_ms(name: str, cases: Sequence[Case]) -> float:
    timed = next(case for case in cases if case.is_timed)
    function, (args, kwargs) = timed.problem or overload_of(name), timed.make().unpack()
    if not tensors_in(args):  # An operator that only makes a tensor is held to the time of copying it.
        function, args, kwargs = torch.clone, (function(*args, **kwargs),), {}
    return compare({name: functools.partial(function, **kwargs)}, args, rounds=1).rows[0].roofline * 1e3


def _with_timing(cases: Sequence[Case]) -> list[Case]:
    """Times the first large case, and makes the valid ones one group for BackendBench's scores."""
    timed = next((case for case in cases if case.kind == "large"), None)
    return [
        dataclasses.replace(
            case, is_timed=case is timed, group=None if case.kind == "invalid" else "generated"
        )
        for case in cases
    ]


def _summarise(best: _Attempt, result: OperatorResult) -> None:
    summary = {
        "version": _SUMMARY_VERSION,
        "attempt": best.number,
        "kernel_file": best.file.name,
        "compilation_error": next((each.reason for each in result.failures if each.kind == "import"), None),
        "overall_speedup": None if math.isnan(result.speedup) else result.speedup,
        "correctness_score": best._replace(result=result).rank()[0],
        "is_correct": result.verdict == "pass",
    }
    folder = best.file.parent
    (folder / f"{folder.name}_kernel_gen_summary.json").write_text(json.dumps(summary, indent=2) + "\n")
