"""Gives each host value that a root loop can reach its stand-in for device code.

Containers and the user's functions are copied with stand-ins inside; any other object is explored only as
far as device code reads it. So every tensor and number has a path by which each launch reads it afresh.
"""

from __future__ import annotations

import dis
import enum
import functools
import numbers
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from .. import exc
from .._guards import Path, Step
from ..language.host import constexpr
from .device_builtins import BUILTINS, StandIn, library_stand_in
from .libraries import is_library
from .parameters import HostTensor, Parameters, marked_sizes, vector_multiples
from .root import CONSTANT, DATA, MISSING, OUTER, SIZE, Origin, Role, Root
from .sites import BlockSize

MAX_VALUES = 1 << 14

_COMPARED = (str, bytes, range, slice, torch.device, torch.finfo, torch.iinfo, frozenset)
_SINGLETONS = (type(None), type(...), torch.dtype, enum.Enum)


class Place(NamedTuple):
    """Where a host value was found."""

    path: Path
    name: str
    origin: Origin
    is_bound: bool = False

    def step(self, *steps: Step, name: str | None = None, origin: Origin | None = None) -> Place:
        name = f"{self.name}_{steps[-1][1]}" if name is None else name
        return Place((*self.path, *steps), name, self.origin if origin is None else origin, self.is_bound)


class Inputs:
    """`history` lasts across traces, and holds the first value of each global that was compiled in."""

    def __init__(self, parameters: Parameters, history: dict[object, object]) -> None:
        self.seeds: Any = None
        self._parameters = parameters
        self._guard = parameters.guard
        self._history = history
        self._shapes: tuple[object, ...] = ()
        self._wrapped: tuple[Path, tuple[str, ...]] = ((), ())
        self._wrapped_is_guarded = False
        self._functions: dict[int, FunctionType] = {}
        self._guarded: dict[int, object] = {}
        self._count = 0
        self._multiples: dict[int, tuple[int, ...]] = {}
        """For a host int that equals a tensor's size, the divisors that are worth knowing."""

    def variables(self, root: Root, values: Sequence[Any]) -> dict[str, Any]:
        tensors = [each for each in values if isinstance(each, torch.Tensor) and not each.is_nested]
        self._shapes = tuple(each.shape for each in tensors)
        for tensor in (each for each in tensors if each.layout == torch.strided):
            self._parameters.specialized.update(marked_sizes(tensor).values())
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
                multiples = vector_multiples(tensor.dtype) if stride == 1 else ()
                self._multiples[size] = max(self._multiples.get(size, ()), multiples)
        found = []
        for index, (given, value) in enumerate(zip(root.inputs, values, strict=True)):
            place = Place((("item", index),), given.name, given.origin, given.role is Role.BOUND)
            if given.role is Role.WRAPPED:
                self._wrapped = (place.path, value)
            elif given.role is Role.SEEDS:
                self.seeds = self.stand_in(place, value)
            elif given.role is Role.SPECIALIZED:
                self._specialize(place, value, given.location)
            else:
                found.append((place, value))
        variables = {place.name: self.stand_in(place, value) for place, value in found}
        return {name: value for name, value in variables.items() if value is not MISSING}

    def _specialize(self, place: Place, value: Any, where: exc.Location | None) -> None:
        if value is MISSING:
            self._guard(place.path, "is", MISSING)
            return
        items = value if isinstance(value, (tuple, list)) else [value]
        if not all(isinstance(item, int) for item in items):
            raise exc.SpecializeArgType(
                f"`hl.specialize` cannot take a {type(value).__name__}", location=where
            )
        self._guard(place.path, "equals", list(value) if isinstance(value, list) else value)
        self._parameters.specialized.update(items)

    def stand_in(self, place: Place, value: Any) -> Any:
        self._count += 1
        if self._count > MAX_VALUES or len(place.path) > 64:
            cause = (
                f"device code reaches more than {MAX_VALUES} host values, or a container that holds itself"
            )
            raise exc.LimitExceeded(cause, "Pass large tables as tensors.")
        if isinstance(value, torch.Tensor):
            return HostTensor(self._parameters, place.path, place.name, value)
        if value is MISSING or isinstance(value, _SINGLETONS) or is_library(value):
            self._guard(place.path, "is", value)
            return library_stand_in(value)
        if isinstance(value, (int, float)):
            return self._number(place, value)
        if type(value).__module__ == "numpy" and hasattr(value, "item") and value.__hash__:
            self._guard(place.path, "equals", value)
            return value.item()
        if isinstance(value, (*_COMPARED, numbers.Number)):
            self._guard(place.path, "equals", value)
            return int(value) if isinstance(value, numbers.Integral) else value
        if isinstance(value, set):
            self._guard(place.path, "equals", set(value))
            return set(value)
        if isinstance(value, constexpr):
            self._guard(place.path, "type", constexpr)
            return self.stand_in(place.step(("item", 0), name=place.name, origin=CONSTANT), value.value)
        if isinstance(value, (tuple, list, dict)):
            return self._container(place, value)
        if callable(value) and (copied := self._callable(place, value)) is not None:
            return copied
        self._guard(place.path, "type", type(value))
        origin = frozenset([OUTER]) if isinstance(value, ModuleType) else place.origin
        return HostObject(self, place._replace(origin=origin), value)

    def _number(self, place: Place, value: int | float) -> Any:
        if self._is_compiled_in(place, value):
            if isinstance(value, BlockSize):
                return self._parameters.block_size(place.path, value)
            self._guard(place.path, "equals", value)
            return value
        self._guard(place.path, "type", type(value))
        if (
            isinstance(value, int)
            and not isinstance(value, bool)
            and (place.is_bound or SIZE in place.origin)
        ):
            multiples = self._multiples.get(value, (16, 4)) if SIZE in place.origin else ()
            return self._parameters.index(place.path, place.name, value, multiples)
        return self._parameters.scalar(place.path, place.name, value)

    def _is_compiled_in(self, place: Place, value: int | float) -> bool:
        if isinstance(value, BlockSize) and value.form[2:] == (1, 1):
            return True
        wrapped_path, wrapped = self._wrapped
        arguments = place.origin - {SIZE, OUTER}
        if arguments and wrapped_path and not self._wrapped_is_guarded:
            self._guard(wrapped_path, "equals", wrapped)
            self._wrapped_is_guarded = True
        if not arguments.issubset(wrapped):
            return False
        if SIZE in place.origin and not self._parameters.options.static_shapes:
            return isinstance(value, int) and value in self._parameters.specialized
        if OUTER not in place.origin:
            return True
        # Most globals never change. One that does is passed at run time from then on.
        key = (place.path, self._shapes if SIZE in place.origin else ())
        return self._history.setdefault(key, value) == value

    def _container(self, place: Place, value: Any) -> Any:
        if isinstance(value, torch.Size) and self._parameters.options.static_shapes:
            self._guard(place.path, "equals", value)
            return tuple(value)
        self._guard(place.path, "type", type(value))
        if isinstance(value, dict):
            self._guard(place.path, "keys", tuple(value))
            return {key: self.stand_in(place.step(("item", key)), item) for key, item in value.items()}
        self._guard(place.path, "len", len(value))
        items = [self.stand_in(place.step(("item", index)), item) for index, item in enumerate(value)]
        if hasattr(value, "_make"):
            return value._make(items)
        return items if isinstance(value, list) else tuple(items)

    def _callable(self, place: Place, value: Any) -> Any:
        """The stand-in for a function or a class; `None` for an object that merely has `__call__`."""
        if isinstance(value, FunctionType):
            return self._function(place, value)
        if isinstance(value, MethodType):
            function, owner = (self.attribute(place, value, name) for name in ("__func__", "__self__"))
            return MethodType(function, owner)
        if isinstance(value, functools.partial):
            function, args, keywords = (
                self.attribute(place, value, name) for name in ("func", "args", "keywords")
            )
            return functools.partial(function, *args, **keywords)
        if type(value).__module__.startswith("ferrion.") and hasattr(value, "fn"):
            return _OtherKernel(self.attribute(place, value, "fn"))
        if isinstance(value, type):
            self._guard_contents(place.path, value)
        elif isinstance(value, torch.nn.Module) or not is_library(type(value)):
            return None
        self._guard(place.path, "is", value)
        return value

    def _guard_contents(self, path: Path, value: Any) -> None:
        """A class is used as it is, so the numbers that it and its methods can reach are compiled in."""
        if isinstance(value, (int, float, str)):
            self._guard(path, "equals", value)
            return
        if id(value) in self._guarded or is_library(value) or len(self._guarded) > MAX_VALUES:
            return
        self._guarded[id(value)] = value
        inside: list[tuple[Path, Any]] = []
        if isinstance(value, (tuple, list, dict)):
            self._guard(path, "len", len(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inside = [((("item", key),), item) for key, item in items]
        elif isinstance(value, (FunctionType, MethodType)) and hasattr(value, "__code__"):
            self._guard((*path, ("attr", "__code__")), "is", value.__code__)
            scope = getattr(value, "__func__", value).__globals__  # type: ignore[union-attr]
            names = [name for name in value.__code__.co_names if name in scope]
            inside = [((("attr", "__globals__"), ("item", name)), scope[name]) for name in names]
        elif isinstance(value, type):
            own = (name for base in value.__mro__ if not is_library(base) for name in vars(base))
            names = [name for name in own if not name.startswith("__") or name in ("__init__", "__call__")]
            inside = [((("attr", name),), getattr(value, name, None)) for name in dict.fromkeys(names)]
        for steps, item in inside:
            self._guard_contents((*path, *steps), item)

    def attribute(self, place: Place, owner: object, name: str) -> Any:
        # Reading a tensor's metadata must not be mistaken for an operation of device code.
        with torch._C.DisableTorchFunction():
            try:
                value = getattr(owner, name)
            except AttributeError:
                self._guard_absence(place, owner)
                raise
            return self.stand_in(place.step(("attr", name)), value)

    def _guard_absence(self, place: Place, owner: object) -> None:
        """`hasattr` and `getattr` with a default go on, so a later object must lack the attribute too."""
        tables = ("_parameters", "_buffers", "_modules") if isinstance(owner, torch.nn.Module) else ()
        for table in ("__dict__", *tables):
            if hasattr(owner, table):
                self._guard((*place.path, ("attr", table)), "keys", tuple(getattr(owner, table)))

    def _function(self, place: Place, function: FunctionType) -> FunctionType:
        """A copy whose globals, cells and defaults are stand-ins, so a new lambda can be a hit."""
        code = function.__code__
        self._guard((*place.path, ("attr", "__code__")), "is", code)
        if id(function) in self._functions:
            return self._functions[id(function)]
        scope: dict[str, Any] = {"__builtins__": BUILTINS, "__name__": function.__globals__.get("__name__")}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = self._functions[id(function)] = FunctionType(code, scope, function.__name__, None, cells)
        for name in _globals_read(code):
            if (value := function.__globals__.get(name, MISSING)) is not MISSING:
                at = place.step(("attr", "__globals__"), ("item", name), name=name, origin=frozenset([OUTER]))
                is_settled = isinstance(value, ModuleType) and is_library(value)
                scope[name] = library_stand_in(value) if is_settled else self.stand_in(at, value)
        for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            steps: Path = (("attr", "__closure__"), ("item", index), ("attr", "cell_contents"))
            at = place.step(*steps, name=name, origin=frozenset([DATA]))
            try:
                captured = cell.cell_contents
            except ValueError:
                continue
            cells[index].cell_contents = self.stand_in(at, captured)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(copy, name, self.attribute(place._replace(origin=frozenset([OUTER])), function, name))
        # Another path may lead to other captured values in a later call. Without any, `is` keeps working.
        if cells or function.__defaults__ or function.__kwdefaults__:
            del self._functions[id(function)]
        return copy


class _OtherKernel:
    """It cannot be called, but its function can combine the elements of a scan or a reduction."""

    def __init__(self, function: FunctionType) -> None:
        self.fn = function

    def __call__(self, *_args: object, **_kwargs: object) -> None:
        raise exc.NestedKernelCallsNotSupported("device code calls another kernel")


@functools.lru_cache(maxsize=1024)
def _globals_read(code: CodeType, outermost: bool = True) -> tuple[str, ...]:
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            raise exc.GlobalMutation(f"`{code.co_name}` assigns to the global `{instruction.argval}`")
        elif instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars and outermost:
            raise exc.ClosureMutation(
                f"`{code.co_name}` assigns to `{instruction.argval}`, which it captures"
            )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names += _globals_read(inner, outermost=False)
    return tuple(dict.fromkeys(names))


class HostObject(StandIn):
    """A dataclass, a module or any other object of the host, whose attributes are read on demand."""

    __slots__ = ("__inputs", "__place", "__read", "__value")

    def __init__(self, inputs: Inputs, place: Place, value: object) -> None:
        self.__inputs, self.__place, self.__value = inputs, place, value
        self.__read: dict[str, Any] = {}

    def _stands_for(self) -> type:
        return type(self.__value)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__read:
            self.__read[name] = self.__inputs.attribute(self.__place, self.__value, name)
        return self.__read[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = "forward" if isinstance(self.__value, torch.nn.Module) else "__call__"
        return self.__getattr__(method)(*args, **kwargs)

    def __getitem__(self, index: object) -> Any:
        cause = f"device code indexes an object of type {type(self.__value).__name__}"
        remedy = "Pass a tensor, as from `torch.from_numpy`, or take the item before the loop."
        raise exc.UnsupportedPythonType(cause, remedy)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.__value, (torch.nn.Sequential, torch.nn.ModuleList)):
            cause = f"device code loops over a {type(self.__value).__name__}"
            raise exc.InvalidDeviceForLoop(cause, "Make it a list before the loop.")
        yield from self.__getattr__("_modules").values()

    def __eq__(self, other: object) -> bool:
        if self is other or other is None:
            return self is other
        cause = f"device code compares a {type(self.__value).__name__}"
        raise exc.UnsupportedPythonType(cause, "Compare it before the loop.")

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if hasattr(self.__value, "__bool__") or hasattr(self.__value, "__len__"):
            cause = f"device code asks for the truth of a {type(self.__value).__name__}"
            raise exc.UnsupportedPythonType(cause, "Convert it to a bool before the loop.")
        return True

    def __repr__(self) -> str:
        return f"<host {type(self.__value).__name__} {self.__place.name}>"
