"""Hands candidates and their results to the native bench, which checks and times them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native, exc
from .._backend import gpu_of, is_foreign
from .._record import View
from .._record.private import PrivateMemory, allocate, span_of
from .._record.recording import is_plain
from .._record.rehearsal import Unkept
from .._record.replay import Replay, queue_of
from .._record.sandbox import with_own_containers
from .._settings import Settings
from .._tensors import find, replace, storage_of
from .._trace.dtypes import IR_DTYPES
from .._triton.bench import ForeignBench


class Mismatch(Exception):
    pass


class Candidate(NamedTuple):
    replay: Replay
    native: _native.Replay

    def reset(self) -> bool:
        return self.replay.reset(self.native)

    def run(self, poisons: bool = False) -> None:
        self.replay.run(self.native, poisons)


def native_bench(settings: Settings, device: torch.device) -> Any:
    """A `_native.Bench`, or what stands in for it on a GPU that NVIDIA's driver does not reach."""
    if is_foreign(device):
        return ForeignBench(native_bench(settings, torch.device("cpu")), device)
    flush = allocate(0, device)
    with contextlib.suppress(torch.OutOfMemoryError):
        flush = allocate(_native.Bench.FLUSH_BYTES * (device.type == "cuda"), device)
    tolerances = (settings.autotune_baseline_atol, settings.autotune_baseline_rtol)
    return _native.Bench(queue_of(device), flush, *tolerances, settings.autotune_random_seed % (1 << 64))


class Bench:
    def __init__(
        self, memory: PrivateMemory, settings: Settings, device: torch.device, args: tuple[Any, ...]
    ) -> None:
        self._settings, self._memory, self._args = settings, memory, args
        self._native = native_bench(settings, device)
        self._baseline = settings.autotune_baseline_fn
        self._expected: list[Any] = []
        """The baseline's result, or else the first candidate's where the user's function compares them."""
        self._has_judged = False

    def run(self, work: Callable[[], Any]) -> Any:
        """Does `work` to its end, from the state in which the call has left the user's tensors."""
        self._memory.reset()
        try:
            return work()
        finally:
            self._native.wait()

    def check(self, candidate: Candidate) -> None:
        """Raises `Mismatch` unless it gives what the baseline does, or else what the first candidate did."""
        settings, replay = self._settings, candidate.replay
        if self._baseline and settings.autotune_accuracy_check and not self._expected:
            self._expected = [self.run(self._run_baseline)]
        self.run(lambda: candidate.run(poisons=True))
        if not settings.autotune_accuracy_check:
            return
        result = replace(View, replay.result, replay.tensor)
        tensors = list(find(torch.Tensor, result))
        updated = [] if self._baseline else self._updated(replay, all_of_them=not tensors)
        if compare := settings.autotune_baseline_accuracy_check_fn:
            self._expected = self._expected or [replace(torch.Tensor, result, torch.clone)]
            try:
                compare(result, self._expected[0])
            except Exception as error:
                raise Mismatch(f"was refused with {error!r}") from error
            tensors = []
        elif self._baseline:
            pairs = list(_pairs(result, self._expected[0]))
            tensors = [got for got, _ in pairs]
            if not self._has_judged:
                self._judge([wanted for _, wanted in pairs])
        self._judge(tensors + updated)

    def time(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        if measure := self._settings.autotune_benchmark_fn:
            milliseconds = measure([each.run for each in candidates], repeat=rounds)
            return [[each * 1e-3] for each in milliseconds]
        seconds: list[list[float]] = self._native.time([(it.reset, it.run) for it in candidates], rounds)
        return seconds

    def _run_baseline(self) -> Any:
        assert self._baseline
        rehearsal = Unkept("autotune_baseline_fn", self._memory)
        try:
            with rehearsal:
                result = self._baseline(*with_own_containers(self._args))
        except Exception as error:
            raise exc.AutotuneError(f"autotune_baseline_fn failed: {error!r}", "Correct it.") from error

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            recording, private = rehearsal.recording, rehearsal.private(tensor).detach()
            is_new = is_plain(tensor) and not recording.buffers[recording.view(tensor).buffer].is_given
            return private if is_new else private.clone()

        return replace(torch.Tensor, result, kept)

    def _updated(self, replay: Replay, all_of_them: bool) -> list[torch.Tensor]:
        """What it wrote to older tensors. Beside a result only arguments count: the rest may be scratch."""
        arguments = {storage_of(each) for each in find(torch.Tensor, self._args) if is_plain(each)}
        views = {
            (storage._cdata, view.dtype, view.offset, view.sizes, view.strides): view
            for view in replay.written
            if (storage := replay.given.get(view.buffer)) is not None
            and (all_of_them or storage._cdata in arguments)
            and self._memory.is_compared(storage, span_of(view))
        }
        return [replay.tensor(view) for view in views.values()]

    def _judge(self, tensors: Sequence[torch.Tensor]) -> None:
        tensors = [torch.view_as_real(each) if each.is_complex() else each for each in tensors]
        tensors = [each.cpu() if is_foreign(each.device) else each for each in tensors]
        tensors = [each if each.is_cpu else each.contiguous() for each in tensors if each.dtype in IR_DTYPES]
        described = [
            (gpu_of(each.device), each.data_ptr(), IR_DTYPES[each.dtype], each.shape, each.stride())
            for each in tensors
        ]
        self._has_judged = True
        if difference := self._native.judge(described):
            raise Mismatch(difference)


def _pairs(got: Any, wanted: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors to compare. Where either side has `None`, there is nothing to compare."""
    if got is None:
        return
    if isinstance(wanted, torch.Tensor):
        if not isinstance(got, torch.Tensor):
            raise Mismatch(f"got no tensor where one of shape {list(wanted.shape)} was expected")
        yield from [(got, wanted)] if is_plain(wanted) else []
    elif isinstance(wanted, Mapping):
        yield from _pairs([got.get(key) for key in wanted], list(wanted.values()))
    elif isinstance(wanted, (tuple, list)):
        if not isinstance(got, (tuple, list)) or len(got) != len(wanted):
            raise Mismatch(f"did not give the {len(wanted)} results that were expected")
        for pair in zip(got, wanted, strict=True):
            yield from _pairs(*pair)
    elif fields := getattr(type(wanted), "__dataclass_fields__", None):
        yield from _pairs(*([getattr(each, name) for name in fields] for each in (got, wanted)))
