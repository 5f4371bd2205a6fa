"""The stand-ins for objects, modules and functions of the host. They read only what device code asks for."""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from .. import exc
from .._guards import path_to
from .classes import original
from .context import is_building
from .device_builtins import host_type
from .libraries import Kind, is_library, kind_of
from .places import Finder, Place
from .questions import read
from .root import DATA, MISSING, OUTER
from .values import Proxy, StandIn

_BUILT_IN = (tuple, list, dict, set, int, float, str)
"""What C code takes for one of these must really be one."""
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


def _parts(stand_in: HostObject) -> tuple[Finder, Place, Any]:
    finder, place = object.__getattribute__(stand_in, "_found")
    return finder, place, finder.value_at(place)


def _method(stand_in: HostObject, name: str) -> Callable[..., Any] | None:
    """A special method that is written in Python, and so can run on the stand-in."""
    finder, _, value = _parts(stand_in)
    function = getattr(type(value), name, None)
    if not isinstance(function, FunctionType) or (is_library(function) and kind_of(function) is Kind.UNKNOWN):
        return None
    at = Place.of(type(value), name).step(("attr", name))
    return functools.partial(function if is_library(type(value)) else finder.stand_in(at, function), stand_in)


def _refuse(stand_in: HostObject, doing: str) -> NoReturn:
    raise exc.Untraceable(f"device code {doing} a {type(_parts(stand_in)[2]).__name__}")


def _special(otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The object's own special method if it has one in Python, and else `otherwise`."""

    def special(self: HostObject, *args: Any, **kwargs: Any) -> Any:
        method = _method(self, otherwise.__name__)
        return method(*args, **kwargs) if method else otherwise(self, *args, **kwargs)

    return special


def _constant(stand_in: HostObject, key: object) -> Any:
    if (found := _parts(stand_in)[0].original(key)) is MISSING:
        _refuse(stand_in, "uses a value of the device to look into")
    return found


def _compare(stand_in: HostObject, test: Callable[[Any, Any], Any], other: object) -> bool:
    finder, place, value = _parts(stand_in)
    if hasattr(value, "__array__") or (known := finder.original(other)) is MISSING:
        cause = f"device code compares a {type(value).__name__}"
        raise exc.UnsupportedPythonType(cause, "Compare it before the loop.")
    return bool(finder.ask(place, lambda each: test(each, known)))


def _ordering(test: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compare(self: HostObject, other: object) -> Any:
        method = _method(self, f"__{test.__name__}__")
        return method(other) if method else _compare(self, test, other)

    return compare


class HostObject(StandIn):
    """A dataclass, a module or any other object of the host. Every attribute of it is the object's."""

    __slots__ = ("_found",)

    def __init__(self, finder: Finder, place: Place) -> None:
        object.__setattr__(self, "_found", (finder, place))

    def stands_for(self) -> type:
        return type(_parts(self)[2])

    def __getattribute__(self, name: str) -> Any:
        finder, place, value = _parts(self)
        if name == "__class__":
            # `isinstance` in a library asks this, and so does `super`.
            found = finder.class_of(type(value))
            is_safe = issubclass(type(found), type) and not issubclass(type(value), (*_BUILT_IN, type))
            return found if is_safe else type(self)
        if (
            isinstance(value, ModuleType)
            and is_library(value)
            and isinstance(vars(value).get(name), torch.dtype)
        ):
            return vars(value)[name]
        return finder.take(place, ("attr", name))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise exc.CannotModifyHostVariableOnDevice(
            f"device code changes `{_parts(self)[1].name}`, an object of the host"
        )

    def __setitem__(self, key: object, value: object) -> NoReturn:
        HostObject.__setattr__(self, "", value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        finder, place, value = _parts(self)
        if isinstance(value, torch.nn.Module):
            for name in _GLOBAL_HOOKS:
                if getattr(torch.nn.modules.module, name):
                    raise exc.Untraceable(
                        "device code calls a module while all modules have a hook", "Remove the hook."
                    )
                finder.guard((*path_to(torch.nn.modules.module), ("attr", name)), "len", 0)
        if type(value).__module__.startswith("ferrion.") and hasattr(value, "fn"):
            raise exc.NestedKernelCallsNotSupported("device code calls another kernel")
        if method := _method(self, "__call__"):
            return method(*args, **kwargs)
        if not callable(value):
            raise TypeError(f"a {type(value).__name__} is not callable")
        name = getattr(value, "__qualname__", place.name)
        raise exc.Untraceable(f"device code calls `{name}`, whose result a later call may not repeat")

    @_special
    def __getitem__(self, key: object) -> Any:
        finder, place, value = _parts(self)
        if hasattr(value, "__array__") or (found := finder.original(key)) is MISSING:
            cause = f"device code indexes an object of type {type(value).__name__}"
            remedy = "Pass a tensor, as from `torch.from_numpy`, or take the item before the loop."
            raise exc.UnsupportedPythonType(cause, remedy)
        if isinstance(found, slice):
            return finder.take(place, ("through", operator.itemgetter(found)))
        return finder.take(place, ("item", found))

    @_special
    def __iter__(self) -> Iterator[Any]:
        finder, place, value = _parts(self)
        if not isinstance(value, Collection) or hasattr(value, "__array__"):
            cause = f"device code loops over a {type(value).__name__}"
            raise exc.InvalidDeviceForLoop(cause, "Make it a list before the loop.")
        items: tuple[Any, ...] = finder.take(place, ("through", tuple))
        return iter(items)

    @_special
    def __contains__(self, item: object) -> bool:
        finder, place, value = _parts(self)
        if not hasattr(value, "__contains__"):
            return item in list(self)
        return bool(finder.ask(place, operator.methodcaller("__contains__", _constant(self, item))))

    @_special
    def __len__(self) -> int:
        finder, place, _ = _parts(self)
        return int(finder.ask(place, len))

    def __bool__(self) -> bool:
        finder, place, value = _parts(self)
        if method := _method(self, "__bool__"):
            return bool(method())
        if hasattr(type(value), "__bool__"):
            return bool(finder.ask(place, bool))
        return not hasattr(type(value), "__len__") or len(self) > 0

    @_special
    def __eq__(self, other: object) -> bool:
        finder, _, value = _parts(self)
        is_by_identity = not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
        if is_by_identity or other is None or other is self:
            return finder.identical(self, other)
        return _compare(self, operator.eq, other)

    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))

    @_special
    def __hash__(self) -> int:
        finder, place, _ = _parts(self)
        return int(finder.ask(place, hash))

    def __str__(self) -> str:
        finder, place, _ = _parts(self)
        return str(finder.ask(place, str))

    def __instancecheck__(self, value: object) -> bool:
        return issubclass(original(host_type(value)), _parts(self)[2])

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(original(kind), _parts(self)[2])

    def __repr__(self) -> str:
        finder, place, _ = _parts(self)
        return str(finder.ask(place, repr)) if is_building() else f"<host object {place.name}>"


class HostFunction(HostObject):
    """A helper. It is called as a copy whose globals, cells and defaults are stand-ins, so a new lambda is a
    hit.
    """

    __slots__ = ("_copy",)

    def __getattribute__(self, name: str) -> Any:
        return (
            inspect.signature(_parts(self)[2]) if name == "__signature__" else super().__getattribute__(name)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            copy = object.__getattribute__(self, "_copy")
        except AttributeError:
            object.__setattr__(self, "_copy", copy := _copy(*_parts(self)))
        return copy(*args, **kwargs)


def _copy(finder: Finder, place: Place, function: FunctionType) -> FunctionType:
    code, outer = finder.helper_code(function), function.__globals__
    scope = {"__builtins__": finder.builtins} | {
        name: outer.get(name) for name in ("__name__", "__package__")
    }
    if names := read(function.__code__).globals:
        finder.guard((*place.path, ("attr", "__globals__")), "is", outer)
    for name in names:
        table = outer if name in outer else vars(builtins)
        if table is not outer:
            finder.guard(path_to(outer), "lacks", ("item", name))
        if name in table:
            scope[name] = finder.stand_in(Place.of(table, name).step(("item", name), name=name), table[name])
    cells = {name: CellType() for name in code.co_freevars}
    for index, name in enumerate(function.__code__.co_freevars):
        at = place.step(("attr", "__closure__"), ("item", index), ("attr", "cell_contents"), name=name)
        try:
            captured = (function.__closure__ or ())[index].cell_contents
        except ValueError:
            continue
        if name in cells:
            cells[name].cell_contents = finder.stand_in(at._replace(origin=frozenset([DATA])), captured)
    copy = FunctionType(code, scope, function.__name__, None, tuple(cells.values()))
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            setattr(copy, name, finder.take(place, ("attr", name), origin=frozenset([OUTER])))
    return copy


class Query(HostObject):
    """A function that may read some state. Where the host knows its arguments, each launch calls it again."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        finder, place, function = _parts(self)
        arguments = (args, tuple(kwargs.items()))
        if hasattr(function, "cache_info"):
            if (known := finder.original(arguments)) is MISSING:
                return self.__wrapped__(*args, **kwargs)
            return finder.take(place, ("call", known))
        if _holds_proxy(arguments):
            return function(*args, **kwargs)
        if (known := finder.original(arguments)) is MISSING:
            raise exc.Untraceable(f"a launch cannot repeat this call of `{function.__name__}`")
        # Some of PyTorch's functions make blocks, and some only check their arguments.
        result = function(*known[0], **dict(known[1]))
        if _holds_proxy(result) or (result is None and function is not os.getenv):
            return result
        return finder.take(place, ("call", known))


def _holds_proxy(value: object) -> bool:
    return any(map(_holds_proxy, value)) if isinstance(value, (tuple, list)) else isinstance(value, Proxy)


def reading_method(owner: HostObject, name: str) -> Callable[..., Any] | None:
    """A method of a collection that is written in C and changes nothing."""
    finder, place, value = _parts(owner)
    if not isinstance(value, Collection) or hasattr(value, "__array__"):
        return None
    if name in ("keys", "values", "items"):
        return lambda: finder.take(place, ("through", lambda each: tuple(getattr(each, name)())))
    if name in ("get", "index", "count"):
        return lambda *args: finder.take(
            place, ("through", operator.methodcaller(name, *_constant(owner, args)))
        )
    return None


def importing(finder: Finder) -> Callable[..., Any]:
    """`__import__` for device code."""

    def import_module(name: str, *arguments: Any) -> Any:
        modules = Place.of(sys.modules, name)
        try:
            module = __import__(name, *arguments)
        except ImportError:
            if name not in sys.modules:
                finder.guard(modules.path, "lacks", ("item", name))
            raise
        keys = (module.__name__, name, name.partition(".")[0])
        key = next((each for each in keys if sys.modules.get(each) is module), None)
        return finder.stand_in(modules.step(("item", key)) if key else Place.of(module, name), module)

    return import_module
