"""Runs a part: by one of its programs, or else by a new one, from the disk or from the compiler."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native, exc
from .._backend import backend_for, gpu_of
from .._record.recorder import unrecorded
from ..ops._replay import settings
from . import _part, _report
from ._nodes import is_kernel
from ._part import Layout, Part, Refused, Symbolic
from ._report import Launch, Summary
from ._statements import DTYPE_NAMES

_FORMAT = 1
_view_of = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_lock = threading.RLock()


class Mode(NamedTuple):
    captures: bool
    tunes: bool


class _Plan(NamedTuple):
    """All that the disk keeps of a program, beside its binaries."""

    program: str
    configs: list[str | None]
    """For each kernel."""
    stated: list[bool]
    """Whether a user gave that config."""
    spanning: list[bool]
    seeds: int
    launches: list[tuple[str, list[str]]]


class _Program(NamedTuple):
    replay: _native.GraphReplay
    summary: Summary


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Nothing that the caller has switched on reaches the compiler's own tensors."""
    with (
        _lock,
        unrecorded(),
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._guards.tracing(None),
    ):
        yield


class Compiled:
    def __init__(self, part: Part, mode: Mode) -> None:
        self._part, self._mode = part, mode
        self._layouts = [each for each in part.inputs if isinstance(each, Layout)]
        self._alignments = [16] * len(self._layouts)
        self._programs: list[_Program] = []

    def function(self) -> Callable[[list[Tensor], list[Any]], list[Tensor]]:
        """FX calls only what has a name."""

        def run_part(tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
            results = self._run(tensors, numbers)
            return self._miss(tensors, numbers) if results is None else results

        return run_part

    def _run(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor] | None:
        for replay, summary in self._programs:
            if (results := replay(tensors, numbers)) is not None:
                for report in _report.active:
                    report.add(summary)
                return results
        return None

    def _miss(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        values = dict(zip(self._part.symbols, numbers, strict=False))
        tensors[:] = [_laid_out(x, layout, values) for x, layout in zip(tensors, self._layouts, strict=True)]
        if (results := self._run(tensors, numbers)) is None:
            with compiling():
                found = (min(x.data_ptr() & -x.data_ptr() or 16, 16) for x in tensors)
                self._alignments = list(map(min, self._alignments, found))
                self._programs.append(self._compile(numbers))
            if (results := self._run(tensors, numbers)) is None:
                raise exc.InternalError("a graph's tensors are unlike those that PyTorch traced")
        return results

    def _compile(self, numbers: list[Any]) -> _Program:
        part, backend, began = self._part, backend_for(self._part.device), time.perf_counter()
        # A user's kernel may read Python's state, so only its binaries are kept.
        is_kept = not any(is_kernel(call.target) for call in part.calls)
        facts = (
            numbers[: len(part.symbols)],
            self._alignments,
            settings(),
            backend.name,
            torch.get_num_threads(),
        )
        key = repr((_FORMAT, _release(), part, facts))
        if is_kept and (text := _native.load_graph(key)):
            plan = _Plan(*json.loads(text))
            program = _native.Program.parse(plan.program)
            executables = self._build(program, backend, plan.configs, {})[0]
        else:
            program, executables, plan = self._plan(backend, numbers)
            if is_kept:
                _native.store_graph(key, f"a graph of {len(part.calls)} calls", json.dumps(plan))
        allocators: dict[str, Callable[..., Tensor]] = {
            name: functools.partial(torch.empty_strided, dtype=dtype, device=part.device)
            for dtype, name in DTYPE_NAMES.items()
        }
        # Seeds are drawn on the device, so that each replay of a CUDA graph gets new ones.
        draw = functools.partial(torch.randint, (1 << 63) - 1, [plan.seeds], device=part.device)
        tunes = [self._mode.tunes and not is_stated for is_stated in plan.stated]
        options = _Options(
            gpu_of(part.device), backend, executables, tunes, self._mode.captures, [*self._alignments, 16],
            numbers, allocators, _view_of, draw if plan.seeds else None,
        )  # fmt: skip
        launches = tuple(Launch(name, tuple(operators)) for name, operators in plan.launches)
        computing = sum(
            isinstance(call.target, torch._ops.OpOverload) and not call.base for call in part.calls
        )
        summary = Summary(launches, computing, len(executables), seconds=time.perf_counter() - began)
        return _Program(_native.GraphReplay(program, plan.spanning, options), summary)

    def _plan(self, backend: _native.Backend, numbers: list[Any]) -> tuple[_native.Program, list[Any], _Plan]:
        part, count, is_gpu = self._part, len(self._part.symbols), not backend.name.startswith("CPU")
        try:
            description, statements, spanning = _part.write(
                part, numbers[:count], numbers[count:], self._alignments, is_gpu
            )
        except Refused as refusal:
            cause = f"`{refusal.origin.operator}` cannot be compiled for these sizes: {refusal.reason}"
            remedy = "Compile with `dynamic=False`, which leaves such a call to PyTorch."
            raise exc.Unsupported(cause, remedy, refusal.origin.location) from None
        is_cuda = part.device.type == "cuda"
        processors = (
            torch.cuda.get_device_properties(part.device).multi_processor_count
            if is_cuda
            else torch.get_num_threads()
        )
        program, launches = _native.fuse_graph(description, is_gpu, processors)
        members = dict(reversed(launches))
        configs = [
            next(filter(None, (statements.configs[at] for at in members[kernel])), None)
            for kernel in range(len(members))
        ]
        origins = {
            kernel: [statements.origins[at] for at in numbered] for kernel, numbered in members.items()
        }
        executables, chosen = self._build(program, backend, configs, origins)
        names = program.kernel_names
        listed = [
            (names[kernel], list(dict.fromkeys(statements.origins[at].operator for at in numbered)))
            for kernel, numbered in launches
        ]
        return (
            program,
            executables,
            _Plan(program.with_lines(), chosen, [*map(bool, configs)], spanning, statements.seeds, listed),
        )

    def _build(
        self,
        program: _native.Program,
        backend: _native.Backend,
        configs: list[str | None],
        origins: dict[int, list[Any]],
    ) -> tuple[list[Any], list[str | None]]:
        built = _native.build_kernels(program, backend, configs)
        for kernel, (error, _) in enumerate(built):
            if isinstance(error, exc.Base):
                own = origins.get(kernel, [])
                operators = ", ".join(dict.fromkeys(f"`{origin.operator}`" for origin in own)) or "a graph"
                location = own[-1].location if own else error.location
                raise type(error)(
                    f"{operators} cannot be compiled: {error.cause}", error.remedy, location
                ) from error
        return [executable for executable, _ in built], [config for _, config in built]


class _Options(NamedTuple):
    """What `ferrion-py/src/graph/replay.rs` reads."""

    gpu: int | None
    backend: _native.Backend
    executables: list[_native.Executable]
    tunes: list[bool]
    captures: bool
    alignments: list[int]
    examples: list[Any]
    allocators: dict[str, Callable[..., Tensor]]
    view: Callable[..., Tensor]
    draw_seeds: Callable[[], Tensor] | None


def _laid_out(x: Tensor, layout: Layout, values: dict[Any, int]) -> Tensor:
    """An operator of PyTorch's may give a result that lies otherwise than it said, or one without memory."""
    strides = [
        int(each.expr.xreplace(values)) if isinstance(each, Symbolic) else each for each in layout.strides
    ]
    dims = list(zip(x.shape, x.stride(), strides, strict=True))
    if all(size < 2 or ours == theirs for size, ours, theirs in dims) and not (
        x.is_neg() or x._is_zerotensor()
    ):
        return x
    made = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    made[once].copy_(x[once])
    return made


@functools.cache
def _release() -> str:
    """Changes with the compiler, and with any of the Python that writes a graph."""
    package = Path(__file__).parent.parent
    files = [*sorted(package.rglob("*.py")), Path(_native.__file__)]
    stamps = [
        (str(file.relative_to(package)), (found := os.stat(file)).st_size, found.st_mtime_ns)
        for file in files
    ]
    return hashlib.sha256(repr((_native.VERSION, torch.__version__, stamps)).encode()).hexdigest()
