"""Records one case of an export, as nothing but allocations, zero fills and launches."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native, exc
from .._guards import Trace
from .._host import HostCode
from .._record import Allocate, Fill, HostValues, Launch, Operator, Recording, Step
from .._record.recording import Expr
from .._record.symbolic import SymbolicRecorder, is_dense
from .._tensors import find, replace, storage_of
from .._trace.root import Generality
from . import operators
from .interface import NUMBER_DTYPES, Interface

_ALIGNMENT = 16
_EXAMPLE_SEED = (1 << 62) + 1
"""Large and odd, so that no kernel assumes anything of a seed."""
_MOST_CONSTANTS = 64
OTHER_WORK = "Move that work into a loop, or out of the kernel."


class ExportRecorder(SymbolicRecorder):
    """The program's variables are the named sizes, then the `free` numbers, then the seed."""

    def __init__(
        self,
        interface: Interface,
        sizes: Sequence[int],
        free: Sequence[str],
        values: HostValues,
        generality: Generality,
    ) -> None:
        super().__init__(interface.kernel.name, values)
        self._interface, self._code, self._generality = interface, interface.kernel.host_code, generality
        self._sizes = {
            name: self.symbol(name, size) for name, size in zip(interface.sizes, sizes, strict=True)
        }
        self._free = {
            name: self.variable(name, NUMBER_DTYPES[type(interface.arguments[name])]) for name in free
        }
        self.seed_variable = len(self.variables)
        self._seed = self.symbol("seed", _EXAMPLE_SEED, is_size=False)
        self._draws = 0
        # Otherwise `data_ptr()` would give 0, which the code would hold.
        self.fakes._allow_unsafe_data_ptr_access = False
        self._parameters: list[tuple[str, Any]] = []
        self._arguments = {name: self._stand_in(name, value) for name, value in interface.arguments.items()}

    def record(self) -> None:
        """Its result is then the list of the new tensors that host code returned."""
        bound = self._interface.kernel.signature.bind_partial()
        bound.arguments.update(self._arguments)
        result = self.run(self._code, bound.args, bound.kwargs)
        if not self.recording.is_whole:
            raise self._interface.refusal("host code uses a tensor that is not plain and strided", OTHER_WORK)
        given = {storage_of(each) for _, each in self._parameters if isinstance(each, torch.Tensor)}
        results: list[torch.Tensor] = []
        for tensor in (each for each in find(torch.Tensor, result) if storage_of(each) not in given):
            self._interface.check_dtype("result", tensor)
            is_whole = (
                is_dense(tensor) and tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()
            )
            if not is_whole or storage_of(tensor) in map(storage_of, results):
                with self.fakes, self:
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
            results.append(tensor)
        self._check_captured(results)
        self.recording.result = results

    def program(self) -> _native.Program:
        def lower(conditions: Sequence[Any]) -> _native.Program:
            return self.recording.program(
                self.express, variables=self.variables, parameters=self._parameters, conditions=conditions
            )

        lower([])  # Spelling a number may add a condition.
        return lower(self._conditions())

    def conditions_alone(self) -> _native.Program:
        return Recording(self.recording.name).program(variables=self.variables, conditions=self._conditions())

    def check_sizes_are_free(self) -> None:
        for name, symbol in self._sizes.items():
            is_pinned, where = self.pinned_at(symbol) if isinstance(symbol, torch.SymInt) else (False, None)
            if is_pinned:
                cause = f"the kernel needs the value of the size {name}, to compile it in"
                raise self._interface.refusal(cause, f"Give a number in place of {name}.", where)

    def failed_at(self, error: Exception) -> exc.Location:
        """The line of host code that raised."""
        source, frames = self._interface.kernel.source, traceback.walk_tb(error.__traceback__)
        lines = (line for frame, line in frames if frame.f_code is self._code.body)
        line = next(lines, source.parse().lineno)
        return exc.Location(source.file, line, 0, source.lines[line - 1].rstrip())

    def trace(self, code: HostCode, root: int, inputs: tuple[Any, ...]) -> Trace:
        trace = code.trace(root, inputs, self._generality, any_memory=self._interface.target is None)
        for guard in self.assume_guards(trace, inputs):
            if code is self._code and (name := code.name_of(root, guard.path)) in self._free:
                raise self._interface.refusal(
                    f"`{name}` is compiled in at some sizes", "Mark it `hl.constexpr`."
                )
        return trace

    def operate(
        self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[int]
    ) -> Any:
        if overload is not torch.ops.aten.lift_fresh.default or args[0].numel() > _MOST_CONSTANTS:
            return overload(*args, **kwargs)
        # The numbers of a `torch.tensor(...)` become part of the code.
        with torch.utils._python_dispatch._disable_current_modes():
            numbers = args[0].flatten().tolist()
        with self:
            made = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
            for index, number in enumerate(numbers):
                made.view(-1)[index].fill_(number)
        return made

    def add(self, step: Step) -> None:
        if isinstance(step, Launch) and step.code is self._code:
            names = (self._code.name_of(step.root, path) for path in step.trace.scalars)
            step = step._replace(scalars=list(map(self._free.get, names, step.scalars)))
        is_zeroing = (
            isinstance(step, Fill) and repr(step.value) in ("0", "0.0", "False") and is_dense(step.tensor)
        )
        if is_zeroing or not isinstance(step, (Fill, Operator)):
            return super().add(step)
        if isinstance(step, Operator):
            results = list(find(torch.Tensor, step.result))
            for position, view in step.made.items():
                super().add(Allocate(results[position], view, step.location))
        try:
            with self:
                operators.perform(step, self._launch, self._next_seed)
        except exc.LimitExceeded as error:
            error.location = step.location
            raise
        except (RuntimeError, TypeError) as error:
            name = step.overload.overloadpacket.__name__ if isinstance(step, Operator) else "fill_"
            raise self._interface.refusal(f"host code does `{name}`", OTHER_WORK, step.location) from error
        return None

    def _launch(self, kernel: Any, *args: Any) -> None:
        self.run(kernel.host_code, *kernel.host_code.as_call(args))

    def _next_seed(self) -> tuple[Any, int]:
        self._draws += 1
        return self._seed, self._draws

    def _stand_in(self, name: str, value: Any) -> Any:
        interface = self._interface
        if name in interface.ints:
            self._parameters.append((name, ("variable", list(self._sizes).index(interface.ints[name]))))
            return self._sizes[interface.ints[name]]
        if name in self._free:
            self._parameters.append((name, self._free[name]))
        names, dims = iter(interface.tensors_of(name)), interface.dims.get(name, {})

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            sizes = [self._sizes[dims[dim]] if dim in dims else size for dim, size in enumerate(tensor.shape)]
            offset = tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
            self._parameters.append(
                (next(names)[0], made := self.argument(tensor, sizes, tensor.stride, offset))
            )
            alias = made.detach()  # Host code may reshape it in place.
            vars(alias).update(vars(tensor))
            return alias

        return replace(torch.Tensor, value, fake)

    def _conditions(self) -> list[tuple[Expr, exc.Location | None]]:
        sizes = [(("variable", index), size) for index, size in enumerate(self._sizes.values())]
        ranges = [("eq", it, size) if isinstance(size, int) else ("le", 2, it) for it, size in sizes]
        return [(each, None) for each in ranges] + self.conditions()

    def _check_captured(self, results: Sequence[torch.Tensor]) -> None:
        """Every buffer that the steps use must be the caller's, or one that they allocate."""
        recording = self.recording
        known = {
            recording.view(each).buffer for _, each in self._parameters if isinstance(each, torch.Tensor)
        }
        known.update(step.view.buffer for step in recording.steps if isinstance(step, Allocate))
        used: list[tuple[Any, str, exc.Location | None]] = [
            (recording.view(it), "a result", None) for it in results
        ]
        for step in recording.steps:
            if isinstance(step, Fill):
                used.append((step.view, "a tensor that it zeroes", step.location))
            elif isinstance(step, Launch):
                for view, path in zip(step.views, step.trace.tensors, strict=True):
                    is_own = step.code is self._code
                    name = f"`{self._code.name_of(step.root, path)}`" if is_own else "a tensor of host code"
                    used.append((view, name, step.location if is_own else None))
        for _, name, where in (each for each in used if each[0].buffer not in known):
            cause = f"{name} is neither within an argument nor allocated by the kernel"
            raise self._interface.refusal(cause, "Pass it as an argument.", where)
