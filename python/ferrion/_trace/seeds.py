"""The seeds of `torch.rand` and its like. A trace finds how many it needs, and each launch draws them."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

import torch

from .._guards import Trace, path_to
from .parameters import HostTensor, Parameters
from .root import Lessons, Retrace


class _Drawn(threading.local):
    """Where a launch finds its seeds."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self.latest = torch.empty(count, dtype=torch.int64, device=device)

    def draw(self, _inputs: object = None) -> None:
        """They are drawn on the device, so that each replay of a CUDA graph gets new ones."""
        # Helion discards a first draw. Doing the same gives its numbers for the same `torch.manual_seed`.
        for _ in range(2):
            self.latest = torch.randint((1 << 63) - 1, [self._count], device=self._device)


class Seeds:
    """Hands out one for each call of a random function."""

    def __init__(self, parameters: Parameters, lessons: Lessons, device: torch.device) -> None:
        self._parameters, self._lessons, self._device = parameters, lessons, device
        self._drawn: _Drawn | None = None
        self._tensor: Any = None
        self._calls = 0

    def next(self) -> Any:
        if self._drawn is None:
            with torch._C.DisableTorchFunction():
                self._drawn = _Drawn(self._lessons.seeds, self._device)
                path = (*path_to(self._drawn), ("attr", "latest"))
                self._tensor = HostTensor(self._parameters, path, "seeds", self._drawn.latest)
        self._calls += 1
        return self._tensor[(self._calls - 1) % self._lessons.seeds]

    def added_to(self, trace: Trace) -> Trace:
        if self._calls > self._lessons.seeds:
            self._lessons.seeds = self._calls
            raise Retrace
        return dataclasses.replace(trace, draw=self._drawn.draw) if self._drawn else trace
