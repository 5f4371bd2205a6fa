"""What was fused, what was left to PyTorch, and why."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .. import exc


class Launch(NamedTuple):
    kernel: str
    operators: tuple[str, ...]
    """Those that it computes, or has a share in, as they were before any was decomposed."""


class Left(NamedTuple):
    """A call that stays PyTorch's."""

    operator: str
    reason: str
    location: exc.Location | None


class Summary(NamedTuple):
    """Of one program, or of the calls around a graph's programs."""

    launches: tuple[Launch, ...] = ()
    operators: int = 0
    """How many calls that compute something the launches stand for."""
    kernels: int = 0
    left: tuple[Left, ...] = ()
    seconds: float = 0.0


class Report:
    """The graphs that ran inside `report()`, each counted once."""

    def __init__(self) -> None:
        self._summaries: dict[int, Summary] = {}

    def add(self, summary: Summary) -> None:
        self._summaries[id(summary)] = summary

    @property
    def launches(self) -> list[Launch]:
        return [launch for summary in self._summaries.values() for launch in summary.launches]

    @property
    def left(self) -> list[Left]:
        return [call for summary in self._summaries.values() for call in summary.left]

    @property
    def operators(self) -> int:
        """How many calls that compute something ran on Ferrion. Views compute nothing."""
        return sum(summary.operators for summary in self._summaries.values())

    @property
    def kernels(self) -> int:
        """How many distinct kernels the launches run."""
        return sum(summary.kernels for summary in self._summaries.values())

    @property
    def seconds(self) -> float:
        """What Ferrion took to compile them, without Dynamo, AOTAutograd and tuning."""
        return sum(summary.seconds for summary in self._summaries.values())

    @property
    def share(self) -> float:
        """Of all calls that compute something, those that ran on Ferrion."""
        return self.operators / (self.operators + len(self.left)) if self.left else 1.0

    def __str__(self) -> str:
        lines = [
            f"{self.operators} operators ran as {len(self.launches)} launches of {self.kernels} kernels, "
            f"and {len(self.left)} stayed with PyTorch."
        ]
        lines += ["Fused:"] * bool(self.launches)
        for launch, count in Counter(self.launches).items():
            lines.append(f"  {count:>4} x {launch.kernel}: {', '.join(launch.operators)}")
        lines += ["Left to PyTorch:"] * bool(self.left)
        for (operator, reason, location), count in Counter(self.left).items():
            lines.append(f"  {count:>4} x {operator}: {reason}")
            lines += (
                [f"         {location.file}:{location.line}: {location.text.strip()}"] if location else []
            )
        return "\n".join(lines)


active: list[Report] = []
"""They are not kept by thread, since PyTorch runs a GPU's backward pass on one of its own."""


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Notes the compiled graphs that run inside it, whenever they were compiled."""
    active.append(made := Report())
    try:
        yield made
    finally:
        active.remove(made)
