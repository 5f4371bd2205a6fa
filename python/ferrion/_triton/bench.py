"""Times candidates by PyTorch's events, on the GPUs that Ferrion has no driver for."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native


class ForeignBench:
    """Stands in for `_native.Bench`. Results are copied to the CPU, for `on_cpu` to judge."""

    def __init__(self, on_cpu: _native.Bench, device: torch.device) -> None:
        self.judge, self._device, self._dice = on_cpu.judge, device, random.Random(0)
        self._flush = torch.empty(0, device=device)
        with contextlib.suppress(torch.OutOfMemoryError):
            self._flush = torch.empty(_native.Bench.FLUSH_BYTES, dtype=torch.uint8, device=device)

    def wait(self) -> None:
        torch.accelerator.current_stream(self._device).synchronize()

    def time(
        self, candidates: Sequence[tuple[Callable[[], Any], Callable[[], Any]]], rounds: int
    ) -> list[list[float]]:
        """Each candidate is a pair of functions, which reset and run it."""
        stream, count = torch.accelerator.current_stream(self._device), len(candidates)
        marks: list[list[tuple[torch.Event, torch.Event]]] = [[] for _ in candidates]
        for index in (index for _ in range(rounds) for index in self._dice.sample(range(count), count)):
            reset, run = candidates[index]
            start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
            reset()
            # Twice, so that the GPU is still busy when the launch has been queued from Python.
            self._flush.zero_().zero_()
            start.record(stream)
            run()
            end.record(stream)
            marks[index].append((start, end))
        self.wait()
        return [[start.elapsed_time(end) / 1e3 for start, end in pairs] for pairs in marks]
