"""Writes the calls that a program makes as a trace."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from .._record import DispatchMode
from ._judge.notation import describe_call, parse
from ._names import Overload, computes, name_of


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.calls: dict[str, Counter[str]] = defaultdict(Counter)

    def __torch_dispatch__(self, overload: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if overload.namespace == "aten" and computes(overload):
            self.counts[name_of(overload)] += 1
            # The notation has no words for a generator or a sparse tensor.
            with contextlib.suppress(RuntimeError):
                self.calls[name_of(overload)][describe_call((args, kwargs or {}))] += 1
        return overload(*args, **kwargs or {})

    def lines(self) -> Iterator[str]:
        for name, calls in sorted(self.calls.items()):
            yield f"Operator: aten.{name}\n"
            for text, count in calls.items():
                with contextlib.suppress(ValueError):
                    parse(text)
                    yield f"cnt: {count}, {text}\n"


@contextlib.contextmanager
def record(trace: str | os.PathLike[str] | None = None) -> Iterator[Counter[str]]:
    """Counts, by overload, the calls inside the block that compute something, backward passes included. Their
    arguments' shapes go to the file `trace`, for `ferrion ops eval --trace`.
    """
    with open(os.devnull if trace is None else trace, "w", encoding="utf-8") as file:
        recorder = _Recorder()
        try:
            with recorder:
                yield recorder.counts
        finally:
            file.writelines(recorder.lines())
