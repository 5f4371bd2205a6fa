"""What the recorder saw, with PyTorch's own objects in it, and how that is lowered to the IR's program.

Sizes are kept as they came, so they may be symbolic. Nothing here asks for their values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _native, exc
from .._guards import Trace, follow
from .._host import HostCode
from .._tensors import find, storage_of
from .._trace.dtypes import IR_DTYPES

Expr: TypeAlias = bool | int | float | tuple[Any, ...]
"""A number, `("variable", index)`, or a function of `ferrion_ir::program::Function` with its operands."""


class Buffer(NamedTuple):
    storage: torch.UntypedStorage
    is_given: bool
    """Whether it is older than the recording, or holds the numbers of a `torch.tensor(...)`."""


@dataclass(frozen=True, eq=False)
class View:
    """A tensor's layout at one step. `buffer` is a position in `Recording.buffers`."""

    buffer: int
    dtype: torch.dtype
    offset: Any
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


class Allocate(NamedTuple):
    tensor: torch.Tensor
    view: View
    location: exc.Location | None


class Fill(NamedTuple):
    tensor: torch.Tensor
    view: View
    value: Any
    location: exc.Location | None


class Launch(NamedTuple):
    code: HostCode | None
    """`None` for the launch of an ordinary call, which has an `executable` instead."""
    root: int
    inputs: tuple[Any, ...]
    trace: Trace
    views: list[View]
    scalars: list[Any]
    executable: _native.Executable | None
    location: exc.Location | None


class Operator(NamedTuple):
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    operands: list[View]
    """Of the tensors in `args` and `kwargs`, in order."""
    written: list[int]
    """Positions among the operands."""
    made: dict[int, View]
    """The new tensors, by their position among those of `result`."""
    location: exc.Location | None


Step: TypeAlias = Allocate | Fill | Launch | Operator


class Recording:
    def __init__(self, name: str) -> None:
        self.name = name
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.result: Any = None
        self.captured: list[torch.Tensor] = []
        """The first tensor that was met of each given buffer, leaving out arguments and constants."""
        self.is_whole = True
        """False once an operator has met a tensor that is no plain view of a storage. It has no step."""
        self.is_random = self.reads_data = False
        self._positions: dict[int, int] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._positions

    def add_buffer(self, tensor: torch.Tensor, is_given: bool) -> None:
        if not self.knows(tensor):
            self._positions[storage_of(tensor)] = len(self.buffers)
            self.buffers.append(Buffer(tensor.untyped_storage(), is_given))

    def view(self, tensor: torch.Tensor) -> View:
        if not self.knows(tensor):
            self.captured.append(tensor)
            self.add_buffer(tensor, is_given=True)
        buffer = self._positions[storage_of(tensor)]
        return View(buffer, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def launch(
        self,
        code: HostCode | None,
        root: int,
        inputs: tuple[Any, ...],
        trace: Trace,
        executable: _native.Executable | None = None,
    ) -> Launch:
        """The step for a root loop. The caller puts it among the others."""
        views = [self.view(follow(path, inputs)) for path in trace.tensors]
        scalars = [follow(path, inputs) for path in trace.scalars]
        location = code.locations[root] if code else None
        return Launch(code, root, inputs, trace, views, scalars, executable, location)

    def writes(self, tensor: torch.Tensor) -> bool:
        """Whether some step writes its storage."""
        buffer = self._positions.get(storage_of(tensor))
        return any(view.buffer == buffer for step in self.steps for view in written_by(step))

    def program(
        self,
        express: Callable[[Any], Expr] = lambda number: number,
        *,
        variables: Sequence[tuple[str, str]] = (),
        parameters: Sequence[tuple[str, Any]] = (),
        conditions: Sequence[tuple[Expr, exc.Location | None]] = (),
    ) -> _native.Program:
        """The IR, verified, with one step for each here. `express` spells a number. Each of `variables` has
        a name and a dtype, and each of `parameters` a name and a tensor or a `("variable", index)`.
        """

        def lowered(view: View) -> tuple[Any, ...]:
            offset, sizes, strides = express(view.offset), [*map(express, view.sizes)], view.strides
            if dtype := IR_DTYPES.get(view.dtype):
                return view.buffer, dtype, offset, sizes, [*map(express, strides)]
            width = view.dtype.itemsize
            in_bytes = [express(stride * width) for stride in strides]
            return view.buffer, "u8", ("mul", offset, width), [*sizes, width], [*in_bytes, 1]

        def work(step: Step) -> Any:
            if isinstance(step, Allocate):
                return step.view.buffer
            if isinstance(step, Fill):
                return lowered(step.view), express(step.value)
            if isinstance(step, Launch):
                return step.trace.kernel, [*map(lowered, step.views)], [*map(express, step.scalars)]
            operands, made = map(lowered, step.operands), map(lowered, step.made.values())
            return str(step.overload), [*operands], step.written, [*made]

        tensors = {name: self.view(each) for name, each in parameters if isinstance(each, torch.Tensor)}
        given = [(name, lowered(tensors[name]) if name in tensors else each) for name, each in parameters]
        results = [lowered(self.view(each)) for each in find(torch.Tensor, self.result) if is_plain(each)]
        names = {view.buffer: name for name, view in tensors.items()}
        buffers = [
            (names.get(index, ""), express(buffer.storage.nbytes()), buffer.is_given)
            for index, buffer in enumerate(self.buffers)
        ]
        steps = [(work(step), step.location) for step in self.steps]
        return _native.Program(self.name, variables, buffers, given, conditions, steps, results)


def written_by(step: Step) -> list[View]:
    if isinstance(step, Launch):
        return [step.views[position] for position in step.trace.kernel.written()]
    if isinstance(step, Operator):
        return [step.operands[position] for position in step.written]
    return [step.view] if isinstance(step, Fill) else []


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a `View` says all about it."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (
        is_wrapper or is_lazy or tensor.is_nested or tensor.is_quantized
    )
