"""Checks and times candidates on the user's own arguments, and leaves those as it found them."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import exc
from .._journal import Journal, find
from .._settings import Settings
from .compare import Mismatch, compare

Run = Callable[[], Any]

_FLUSH_BYTES = 1 << 28
"""Well over any L2 cache. Writing it also keeps the GPU busy while the host queues the next launch."""
_SHORTEST_CPU_SAMPLE = 50e-6


class Bench:
    def __init__(self, settings: Settings, gpu: int | None, arguments: object, baseline: Run | None) -> None:
        self._settings, self._gpu, self._baseline = settings, gpu, baseline
        self._journal = Journal(arguments)
        self._dice = random.Random(settings.autotune_random_seed)
        self._expected: tuple[Any, list[torch.Tensor]] | None = None
        self._flush: torch.Tensor | None = None

    def close(self) -> None:
        self._expected = self._flush = None
        self._journal.restore()

    def check(self, run: Run, name: str) -> None:
        """Raises unless `run` gives what the baseline does, or else what the first candidate did."""
        settings = self._settings
        if self._baseline and self._expected is None and settings.autotune_accuracy_check:
            try:
                self._expected = self._keep(*self._rehearse(self._baseline))
            except Exception as error:
                raise exc.AutotuneError(f"autotune_baseline_fn failed: {error!r}", "Correct it.") from error
        try:
            result, written = self._rehearse(run)
        finally:
            self._wait(name)
        if not settings.autotune_accuracy_check:
            return
        if self._expected is None:
            self._expected = self._keep(result, written)
            return
        want, want_written = self._expected
        tolerances = (settings.autotune_baseline_atol, settings.autotune_baseline_rtol)
        if settings.autotune_baseline_accuracy_check_fn:
            settings.autotune_baseline_accuracy_check_fn(result, want)
        else:
            compare(result, want, *tolerances)
        if not self._baseline:
            try:
                compare(written, want_written, *tolerances)
            except Mismatch as error:
                raise Mismatch(f"in a tensor that it updates, {error}") from None

    def time(self, runs: Sequence[Run], rounds: int) -> list[list[float]]:
        # A kernel that draws much power slows the next one down, so each round has another order.
        order = [index for _ in range(rounds) for index in self._dice.sample(range(len(runs)), len(runs))]
        turns = [runs[index] for index in order]
        seconds = [self._time_on_cpu(run) for run in turns] if self._gpu is None else self._time_on_gpu(turns)
        samples: list[list[float]] = [[] for _ in runs]
        for index, each in zip(order, seconds, strict=True):
            samples[index].append(each)
        return samples

    def _rehearse(self, run: Run) -> tuple[Any, list[torch.Tensor]]:
        self._journal.restore()
        with self._journal.watching(poison=True) as written:
            return run(), written

    def _keep(self, result: Any, written: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """Copies whatever the next run would overwrite, each tensor once."""
        copies = {_place(tensor): tensor.clone() for tensor in written}
        reused = {tensor.untyped_storage().data_ptr() for tensor in written}

        def detached(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if value.layout != torch.strided or value.untyped_storage().data_ptr() not in reused:
                    return value.detach()
                return copies[_place(value)] if _place(value) in copies else value.detach().clone()
            if type(value) in (tuple, list):
                return type(value)(map(detached, value))
            if type(value) is dict:
                return {key: detached(item) for key, item in value.items()}
            if any(each.untyped_storage().data_ptr() in reused for each in find(torch.Tensor, value)):
                return None  # What it holds of the inputs is compared among those.
            return value

        return detached(result), list(copies.values())

    def _time_on_cpu(self, run: Run) -> float:
        self._journal.restore_tensors()
        start, calls = time.perf_counter(), 0
        while True:
            run()
            calls += 1
            elapsed = time.perf_counter() - start
            if elapsed > _SHORTEST_CPU_SAMPLE or self._journal.has_writes:
                return elapsed / calls

    def _time_on_gpu(self, turns: Sequence[Run]) -> list[float]:
        with torch.cuda.device(self._gpu):
            flush, stream = self._flush_buffer(), torch.cuda.current_stream()
            events: list[Any] = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in turns]  # type: ignore[no-untyped-call]
            for run, (start, end) in zip(turns, events, strict=True):
                self._journal.restore_tensors()
                flush.zero_()
                start.record(stream)
                run()
                end.record(stream)
            self._wait("one of the candidates")
            return [start.elapsed_time(end) * 1e-3 for start, end in events]

    def _flush_buffer(self) -> torch.Tensor:
        size = _FLUSH_BYTES
        while self._flush is None:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._flush = torch.empty(size, dtype=torch.uint8, device=f"cuda:{self._gpu}")
            size //= 4
        return self._flush

    def _wait(self, name: str) -> None:
        if self._gpu is None:
            return
        try:
            torch.cuda.current_stream(self._gpu).synchronize()
        except RuntimeError as error:
            raise exc.AutotuneError(
                f"the GPU faulted while it ran {name}: {error}",
                "Look for an index out of range: FERRION_SIMULATE=sm_90 names the line.",
            ) from error


def _place(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
