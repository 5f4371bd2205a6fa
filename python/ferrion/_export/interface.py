"""The exported function's parameters, and where each launch finds its arguments among them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _native, exc
from .._guards import Path, Trace, follow
from .._journal import find, storage_of
from .._trace.values import IR_DTYPES
from .host import Launch, Recording, Zero, is_dense, span_bytes

if TYPE_CHECKING:
    from .._kernel import Kernel

_WORKSPACE_ALIGNMENT = 256
_NUMBER_DTYPES = {bool: "bool", int: "i64", float: "f64"}

Address = tuple[int | None, int]
"""A parameter's position, or `None` for the workspace, and an offset in bytes."""


class Interface:
    """The parameters are the arguments' tensors and free numbers, in order, and then the new results."""

    def __init__(
        self, kernel: Kernel[Any], args: Sequence[Any], recording: Recording, traces: Sequence[Trace]
    ) -> None:
        self.parameters: list[tuple[str, str, tuple[list[int], list[int], int] | None]] = []
        self.workspace_bytes = 0
        self.compiled_in: list[str] = []
        self._kernel, self._program = kernel, kernel._started()
        self._recording, self._traces = recording, traces
        self._homes: list[tuple[torch.Tensor, Address]] = []
        self._numbers: dict[str, int] = {}
        for name, value in zip(kernel.signature.parameters, kernel.normalize_args(*args), strict=False):
            self._add_argument(name, value)
        self._add_results()
        for tensor in recording.allocated:
            if not any(storage_of(tensor) == storage_of(home) for home, _ in self._homes):
                self._homes.append((tensor, (None, self.workspace_bytes)))
                self.workspace_bytes += -(-span_bytes(tensor) // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT

    def steps(self, executables: Sequence[_native.Executable]) -> list[Any]:
        steps: list[Any] = []
        for step in self._recording.steps:
            if isinstance(step, Launch):
                steps.append(self._launch(step, executables[step.root]))
            elif step.tensor.numel():
                steps.append(self._zero(step))
        return steps

    def _zero(self, step: Zero) -> tuple[Address, int]:
        return self._address(step.tensor, "a tensor that it zeroes"), span_bytes(step.tensor)

    def _launch(self, step: Launch, executable: _native.Executable) -> tuple[Any, ...]:
        trace = self._traces[step.root]
        names = [f"`{self._program.name_of(step.root, path)}`" for path in trace.tensors]
        tensors = list(map(self._address, (follow(path, step.inputs) for path in trace.tensors), names))
        scalars = [
            (follow(path, step.inputs), self._numbers.get(self._program.name_of(step.root, path)))
            for path in trace.scalars
        ]
        return trace.kernel, executable, tensors, scalars

    def _add_argument(self, name: str, value: Any) -> None:
        tensors = list(find(torch.Tensor, value))
        for index, tensor in enumerate(tensors):
            self._add_tensor(name if tensor is value else f"{name}[{index}]", tensor)
        if type(value) in _NUMBER_DTYPES and self._is_free(name):
            self._numbers[name] = len(self.parameters)
            self.parameters.append((name, _NUMBER_DTYPES[type(value)], None))
        elif not tensors:
            self.compiled_in.append(f"{name} = {getattr(value, '__qualname__', None) or repr(value)}")

    def _add_results(self) -> None:
        given = {storage_of(home) for home, _ in self._homes}
        results = [
            each for each in find(torch.Tensor, self._recording.result) if storage_of(each) not in given
        ]
        for index, tensor in enumerate(results):
            if not is_dense(tensor) or span_bytes(tensor) != tensor.untyped_storage().nbytes():
                raise self._refusal("a result is only a part of a tensor", "Return the whole tensor.")
            self._add_tensor("result" if len(results) == 1 else f"result[{index}]", tensor)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in IR_DTYPES:
            raise self._refusal(f"`{name}` has dtype {tensor.dtype}", "Pass a view of it in another dtype.")
        for other, (position, _) in self._homes:
            if position is not None and _share_memory(tensor, other):
                cause = f"`{name}` shares memory with `{self.parameters[position][0]}`"
                raise self._refusal(cause, "Export it with tensors that lie apart.")
        self._homes.append((tensor, (len(self.parameters), 0)))
        layout = (list(tensor.shape), list(tensor.stride()), span_bytes(tensor))
        self.parameters.append((name, IR_DTYPES[tensor.dtype], layout))

    def _address(self, tensor: torch.Tensor, name: str) -> Address:
        if not tensor.numel():
            return None, 0
        for home, (position, start) in self._homes:
            offset = tensor.data_ptr() - home.data_ptr()
            if storage_of(tensor) == storage_of(home) and 0 <= offset <= span_bytes(home) - span_bytes(
                tensor
            ):
                return position, start + offset
        cause = f"{name} is neither within an argument nor allocated by the kernel"
        raise self._refusal(cause, "Pass it as an argument.")

    def _is_free(self, name: str) -> bool:
        """Whether the number goes to the loops as it is, and nothing was decided by its value."""
        body = self._kernel._source.parse().body
        roots = {location.line for location in self._program.locations}
        on_host = [each.iter if isinstance(each, ast.For) and each.lineno in roots else each for each in body]
        if any(getattr(node, "id", None) == name for each in on_host for node in ast.walk(each)):
            return False
        uses = 0
        for root, trace in enumerate(self._traces):
            pinned: list[Any] = [guard.path for guard in trace.guards if guard.test != "type"]
            pinned += [guard.expected for guard in trace.guards if guard.test == "same"]
            free = [trace.scalars[index] for index in _native.free_scalars(trace.kernel)]
            pinned += [path for path in trace.scalars if path not in free]
            if self._names(root, pinned).count(name):
                return False
            uses += self._names(root, free).count(name)
        return uses > 0

    def _names(self, root: int, paths: Sequence[Path]) -> list[str]:
        return [self._program.name_of(root, path) for path in paths]

    def _refusal(self, cause: str, remedy: str) -> exc.Unsupported:
        source = self._kernel._source
        return exc.Unsupported(f"it cannot be exported: {cause}", remedy, source.locate(source.parse()))


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    start = max(one.data_ptr(), other.data_ptr())
    return start < min(one.data_ptr() + span_bytes(one), other.data_ptr() + span_bytes(other))
