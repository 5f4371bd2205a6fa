"""Finds the programs that together serve every value of the named sizes.

A recording holds under conditions: the branches that host code took, and what its kernels assume. So other
sizes are tried, and each that no case serves yet is recorded as a new one.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from .. import _native, exc
from .._compiled import Compiled, build
from .._config import Config
from .._log import logger
from .._record import Launch
from .._trace.root import Generality
from . import operators
from .interface import Interface
from .recorder import OTHER_WORK, ExportRecorder

_MOST_ATTEMPTS = 96
_FIRST_TRIED = (1, 0, (1 << 20) - 1)
"""The last is so long that its code serves most lengths of a slice, and odd, so that it assumes little."""
_LADDER = (*((1 << bits) - 1 for bits in range(2, 33)), 2, 4, 8, 12, 16, 48, 1 << 10, 1 << 20, 1 << 32)
_MOST_BYTES = 1 << 40

Sizes = tuple[int, ...]


class Cases:
    """It starts with the example's case, and one that assumes as little as host code allows."""

    def __init__(self, interface: Interface, compiled: Compiled) -> None:
        self.all: list[_native.Case] = []
        self.free = interface.free_numbers(compiled.traces)
        self.seed: int | None = None
        self._interface, self._compiled = interface, compiled
        self._samples: list[Sizes] = []
        self._tried: set[Sizes] = set()
        self._gaps: set[str] = set()
        self._results: object = None
        example = tuple(interface.sizes.values())
        recorder = self._add(example, Generality.EXACT)
        self.general = self.all[0]
        if (odd := tuple(max(size, 2) | 1 for size in example)) != example:
            try:
                recorder, self.general = self._add(odd, Generality.ROUNDED), self.all[-1]
            except exc.Base:
                if min(example) < 2:
                    raise
                self._attempt(odd)
        recorder.check_sizes_are_free()

    def explore(self) -> None:
        waiting = collections.deque(reversed(self._samples))
        while waiting:
            for sizes in self._neighbours(waiting.popleft()):
                if len(self._tried) < _MOST_ATTEMPTS and sizes not in self._tried and self._attempt(sizes):
                    waiting.append(sizes)

    def _neighbours(self, sizes: Sizes) -> Iterator[Sizes]:
        marks = sorted({abs(mark) for case in self.all for mark in case.landmarks()})
        beside = [value for mark in marks for value in (mark + 1, mark, mark - 1) if value > 0]
        for value in (*_FIRST_TRIED, *beside, *_LADDER):
            # Sizes that must be equal can only change together.
            changes = [{index} for index in range(len(sizes))]
            changes += [{index for index, size in enumerate(sizes) if size == each} for each in sizes]
            for changed in changes:
                yield tuple(value if index in changed else size for index, size in enumerate(sizes))

    def _attempt(self, sizes: Sizes) -> bool:
        """Adds a case for sizes that have none, if there can be one, and says whether it did."""
        if any(case.holds(sizes) for case in self.all) or not self._could_exist(sizes):
            return False
        count = len(self.all)
        try:
            self._add(sizes, Generality.ROUNDED, may_refuse=True)
        except exc.InternalError:
            raise
        except exc.Base as error:
            # Other errors are the kernel's own, as for sizes that do not go together.
            is_gap = isinstance(error, exc.Unsupported) and error.cause not in self._gaps
            self._gaps.add(error.cause)
            named = dict(zip(self._interface.sizes, sizes, strict=True))
            (logger.warning if is_gap else logger.debug)("the export has no code for %s: %s", named, error)
        return len(self.all) > count

    def _could_exist(self, sizes: Sizes) -> bool:
        values = dict(zip(self._interface.sizes, sizes, strict=True))
        for name, dims in self._interface.dims.items():
            tensor, length = self._interface.arguments[name], 1
            for dim, size in enumerate(tensor.shape):
                length *= max(values[dims[dim]] if dim in dims else size, 1)
            if length * tensor.element_size() > _MOST_BYTES:
                return False
        return True

    def _add(self, sizes: Sizes, generality: Generality, may_refuse: bool = False) -> ExportRecorder:
        self._tried.add(sizes)
        values = self._compiled.values
        recorder = ExportRecorder(self._interface, sizes, self.free, values, generality)
        try:
            recorder.record()
        except exc.Base:
            raise
        except Exception as error:
            where, reason = (
                recorder.failed_at(error),
                f"{type(error).__name__} {error}".strip().splitlines()[0],
            )
            if not may_refuse:
                cause = f"host code fails on tensors that have no contents: {reason}"
                raise self._interface.refusal(cause, OTHER_WORK, where) from error
            # Host code refuses these sizes, and so all others that take the same branches.
            line = f"line {where.line}: {where.text.strip()}"
            refusal = f"host code raises {type(error).__name__} for these sizes, in {line}"
            self._keep(_native.Case(recorder.conditions_alone(), len(sizes), [], refusal), sizes)
            return recorder
        results = [(each.dtype, each.ndim) for each in recorder.recording.result]
        if self._results is not None and results != self._results:
            raise self._interface.refusal(
                "its results differ in kind from size to size", "Return the same kinds."
            )
        self._results = results
        self._keep(_native.Case(recorder.program(), len(sizes), self._executables(recorder), None), sizes)
        if recorder.recording.is_random:
            self.seed = recorder.seed_variable
        return recorder

    def _keep(self, case: _native.Case, sizes: Sizes) -> None:
        if not case.holds(sizes):
            raise exc.InternalError(f"an export's conditions fail at the sizes {sizes} that they came from")
        self.all.append(case)
        self._samples.append(sizes)

    def _executables(self, recorder: ExportRecorder) -> list[_native.Executable]:
        kernel, backend = self._interface.kernel, self._compiled.backend
        launches = [step for step in recorder.recording.steps if isinstance(step, Launch)]
        traces = [step.trace for step in launches if step.code is kernel.host_code]
        own: Sequence[_native.Executable] = []
        if traces:
            try:
                tuned = Config.from_json(self._compiled.built.config)
                own = build(kernel, traces, [tuned], backend, recorder).executables
            except (exc.InvalidConfig, exc.LimitExceeded):
                # It was tuned for other sizes.
                own = build(kernel, traces, [], backend, recorder).executables

        def executable(step: Launch) -> _native.Executable:
            if step.code is kernel.host_code:
                return own[step.root]
            return build(operators.tiled, [step.trace], [], backend).executables[0]

        return list(map(executable, launches))
