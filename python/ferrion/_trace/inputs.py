"""Gives each host value that a root loop can reach its stand-in for device code.

Device code sees nothing of the host but through here. Plain containers are copied with stand-ins inside; any
other object is explored only as far as device code reads it. So every tensor and number has a path by which
each launch reads it afresh, all else that was read has a guard, and a value of no known kind can be held but
not used.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import logging
import numbers
import operator
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import torch

from .. import _native, exc
from .._guards import Path, Step, Test, follow
from .._integers import example
from . import classes, questions, registry
from .context import on_the_host
from .device_builtins import BUILTINS, host_type, replacement
from .grad_modes import GRAD_MODES
from .host_functions import constexpr
from .libraries import Kind, applied_function, is_library, is_own_module, kind_of
from .objects import HostFunction, HostObject, Query, importing, reading_method
from .parameters import HostTensor, Parameters, is_symbolic, marked_sizes
from .places import Place
from .root import CONSTANT, MISSING, OUTER, SIZE, Origin, Role, Root
from .seeds import HostGenerator
from .sites import BlockSize
from .values import Block, Memory, Scalar, Shape, StandIn, constant

MAX_VALUES = 1 << 14

_COMPARED = (str, bytes, range, slice, re.Pattern, torch.device, torch.finfo, torch.iinfo, numbers.Number)
_SINGLETONS = (type(None), type(...), torch.dtype, torch.layout, torch.memory_format, logging.Logger)
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, torch.Size)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SINGLE_DISPATCH = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]


class Inputs:
    """`history` lasts across traces, and holds the first value of each global that was compiled in."""

    def __init__(
        self,
        parameters: Parameters,
        history: dict[object, object],
        helper_code: Callable[[FunctionType], CodeType],
    ) -> None:
        self.helper_code = helper_code
        self._parameters = parameters
        self._history = history
        self._shapes: tuple[object, ...] = ()
        self._wrapped: tuple[Path, tuple[str, ...]] = ((), ())
        self._multiples: dict[int, tuple[int, ...]] = {}
        """For a host int that equals a tensor's size, the divisors that are worth knowing."""
        self._found: dict[Path, tuple[Any, Any]] = {}
        """The value at each path, and its stand-in."""
        self._places: dict[int, Place] = {}
        """Of each stand-in that has an identity."""
        self._first: dict[int, Place] = {}
        """Where each function was first met."""
        self._classes: dict[type, Any] = {}
        self._dispatchers: dict[type, Callable[[Any], Any]] = {}
        self._copies: list[tuple[Place, Any, list[object]]] = []
        self._own: dict[int, Any] = {
            **{id(plain): mode for plain, mode in GRAD_MODES.items()},
            id(type): _type_function(self._type_of),
            id(__import__): importing(self),
            id(operator.is_): self.identical,
            id(operator.is_not): lambda one, other: not self.identical(one, other),
        }
        self.builtins = BUILTINS | {
            "type": self._own[id(type)],
            "__import__": self._own[id(__import__)],
            questions.IS: self.identical,
            questions.TYPE: self._type_of,
            questions.SUBJECT: _subject,
        }

    def variables(self, root: Root, values: Sequence[Any]) -> dict[str, Any]:
        tensors = [each for each in values if isinstance(each, torch.Tensor) and not each.is_nested]
        self._shapes = tuple(tuple(map(example, each.shape)) for each in tensors)
        for tensor in (each for each in tensors if each.layout == torch.strided):
            self._parameters.specialized.update(marked_sizes(tensor).values())
            for size, stride in zip(map(example, tensor.shape), map(example, tensor.stride()), strict=True):
                multiples = _native.vector_multiples(tensor.element_size()) if stride == 1 else ()
                self._multiples[size] = max(self._multiples.get(size, ()), multiples)
        found = []
        for index, (given, value) in enumerate(zip(root.inputs, values, strict=True)):
            place = Place((("item", index),), given.name, given.origin, given.role is Role.BOUND)
            if given.role is Role.WRAPPED:
                self._wrapped = (place.path, value)
            elif given.role is Role.SPECIALIZED:
                self._specialize(place, value, given.location)
            else:
                found.append((place, value))
        variables = {place.name: self.stand_in(place, value) for place, value in found}
        return {name: value for name, value in variables.items() if value is not MISSING}

    def check_unchanged(self) -> None:
        """What device code does to the copy of a container would never reach the host, nor a later call."""
        for place, copy, contents in self._copies:
            if list(map(id, _contents(copy))) != list(map(id, contents)):
                cause = f"device code changes `{place.name}`, a container of the host"
                raise exc.CannotModifyHostVariableOnDevice(cause)

    def release(self) -> None:
        """Stand-ins form circles, which must not keep the call's tensors alive."""
        self._found.clear()

    def _specialize(self, place: Place, value: Any, where: exc.Location | None) -> None:
        if value is MISSING:
            self.guard(place.path, "is", MISSING)
        elif isinstance(value, (tuple, list)):
            self.guard(place.path, "len", len(value))
            for index, item in enumerate(value):
                self._specialize(place.step(("item", index)), item, where)
        elif isinstance(value := example(value), int):
            self.guard(place.path, "equals", value)
            self._parameters.specialized.add(value)
        else:
            raise exc.SpecializeArgType(
                f"`hl.specialize` cannot take a {type(value).__name__}", location=where
            )

    # What stand-ins ask. `places.Finder` describes each.

    def guard(self, path: Path, test: Test, expected: object) -> None:
        self._parameters.guard(path, test, expected)

    def stand_in(self, place: Place, value: Any) -> Any:
        if place.path not in self._found:
            if len(self._found) > MAX_VALUES or len(place.path) > 64:
                cause = f"device code reaches over {MAX_VALUES} host values, or a container that holds itself"
                raise exc.LimitExceeded(cause, "Pass large tables as tensors.")
            self._found[place.path] = value, None
            with torch._C.DisableTorchFunction():
                made = self._make(place, value)
            self._found[place.path] = value, made
            if made is not value and issubclass(type(made), (StandIn, tuple, list, dict, set)):
                self._places.setdefault(id(made), place)
        return self._found[place.path][1]

    def value_at(self, place: Place) -> Any:
        return self._found.get(place.path, [None])[0]

    def take(self, place: Place, step: Step, *, origin: Origin | None = None) -> Any:
        inner = place.step(step, origin=origin)
        if inner.path in self._found:
            return self._found[inner.path][1]
        try:
            with on_the_host():
                value = follow((step,), self.value_at(place))
        except (AttributeError, LookupError):
            self.guard(place.path, "lacks", step)
            raise
        return self.stand_in(inner, value)

    def ask(self, place: Place, question: Callable[[Any], Any]) -> Any:
        return self.take(place, ("through", question), origin=CONSTANT)

    def original(self, stand_in: Any) -> Any:
        kind = type(stand_in)
        if kind is Scalar:
            return constant(stand_in)
        if issubclass(kind, HostObject):
            place = self._places[id(stand_in)]
            self.guard(place.path, "is", self.value_at(place))
            return self.value_at(place)
        if kind in (tuple, Shape):
            items = tuple(map(self.original, stand_in))
            return MISSING if any(item is MISSING for item in items) else items
        if issubclass(kind, enum.Enum):
            return classes.member_of(classes.original(kind), stand_in)
        if issubclass(kind, type):
            return classes.original(stand_in)
        return (
            stand_in if isinstance(stand_in, (*_COMPARED, *_SINGLETONS)) or is_library(stand_in) else MISSING
        )

    def class_of(self, kind: type) -> Any:
        if kind not in self._classes:
            if id(kind) in self._own:
                made = self._own[id(kind)]
            elif issubclass(kind, BaseException) or (is_library(kind) and kind_of(kind) is Kind.PURE):
                made = kind
            elif classes.can_mirror(kind):
                made = classes.mirror(self, kind)
            else:
                made = self._held(HostObject, Place.of(kind, kind.__name__), kind)
            self._classes[kind] = made
        return self._classes[kind]

    def identical(self, one: Any, other: Any) -> bool:
        if one is other or one is None or other is None:
            return one is other
        if Scalar in (type(one), type(other)) and host_type(one) is host_type(other):
            if host_type(one) is not bool:
                raise exc.Untraceable("device code compares two numbers with `is`", "Use `==`.")
            return bool(one) == bool(other)
        first, second = self._places.get(id(one)), self._places.get(id(other))
        if first is None or second is None:
            return False
        is_alias = self.value_at(first) is self.value_at(second)
        self.guard(first.path, "alias" if is_alias else "other", second.path)
        return is_alias

    def _type_of(self, value: Any) -> Any:
        kind = host_type(value)
        return kind if classes.original(kind) is not kind else self.class_of(kind)

    # The kinds of values

    def _make(self, place: Place, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            attribute = functools.partial(self._attribute, place)
            return HostTensor(self._parameters, place.path, place.name, value, attribute)
        if isinstance(value, torch.Generator):
            self.guard(place.path, "type", kind)
            (generator := HostGenerator()).path = place.path
            return generator
        if isinstance(value, enum.Enum):
            self.guard(place.path, "is", value)
            mirror = self.class_of(kind)
            return classes.member_of(mirror, value) if classes.original(mirror) is not mirror else value
        if value is MISSING or isinstance(value, _SINGLETONS) or kind is object or is_own_module(value):
            return self._fixed(place, value, value)
        if isinstance(value, type):
            return self._fixed(place, value, self.class_of(value))
        if isinstance(value, ModuleType):
            return self._fixed(place, value, self._held(HostObject, Place.of(value, place.name), value))
        if kind is constexpr:
            self.guard(place.path, "type", constexpr)
            return self.stand_in(place.step(("item", 0), name=place.name, origin=CONSTANT), value.value)
        if _is_copied(value):
            return self._container(place, value)
        if kind in (set, frozenset) and not any(isinstance(each, torch.Tensor) for each in value):
            self.guard(place.path, "equals", kind(value))
            return self._copy(place, kind(map(self._key, value)))
        if is_library(kind) or not (classes.has_methods(kind) or getattr(value, "__dict__", None)):
            if isinstance(value, (int, float, *_SYMBOLIC)):
                return self._number(place, value)
            is_from_numpy = kind.__module__ == "numpy" and hasattr(value, "item") and value.__hash__
            if is_from_numpy or isinstance(value, _COMPARED):
                self.guard(place.path, "equals", value)
                if is_from_numpy:
                    return value.item()
                return int(value) if isinstance(value, numbers.Integral) else value
        if callable(value) and (made := self._callable(place, value)) is not None:
            return made
        if kind.__module__ == dataclasses.__name__:
            return self._fixed(place, value, value)
        self.guard(place.path, "type", kind)
        return HostObject(self, place)

    def _fixed(self, place: Place, value: Any, stand_in: Any) -> Any:
        self.guard(place.path, "is", value)
        return stand_in

    def _held(self, kind: type[HostObject], place: Place, value: Any) -> Any:
        """The one stand-in for an object that a guard has fixed, by whatever path it is found."""
        if place.path not in self._found or self._found[place.path][1] is None:
            self._found[place.path] = value, kind(self, place)
            self._places[id(self._found[place.path][1])] = place
        return self._found[place.path][1]

    def _attribute(self, place: Place, name: str) -> Any:
        return self.take(place, ("attr", name))

    def _key(self, key: Any) -> Any:
        if key is None or type(key) in (str, int, float, bool):
            return key
        return self.stand_in(Place.of(key, "key")._replace(origin=CONSTANT), key)

    def _number(self, place: Place, value: Any) -> Any:
        is_symbol, value = is_symbolic(value), example(value)
        may_vary = is_symbol and not place.origin.isdisjoint([SIZE, OUTER])
        if not may_vary and self._is_compiled_in(place, value):
            if isinstance(value, BlockSize):
                return self._parameters.block_size(place.path, value)
            self.guard(place.path, "equals", value)
            return value
        self.guard(place.path, "type", type(value))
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
        if arguments and wrapped_path:
            self.guard(wrapped_path, "equals", wrapped)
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
        kind = type(value)
        if (
            kind is torch.Size
            and self._parameters.options.static_shapes
            and all(type(n) is int for n in value)
        ):
            self.guard(place.path, "equals", value)
            return Shape(value)
        self.guard(place.path, "type", kind)
        if isinstance(value, dict):
            self.guard(place.path, "keys", tuple(value))
            pairs = [
                (self._key(key), self.stand_in(place.step(("item", key)), item))
                for key, item in value.items()
            ]
            return self._copy(place, kind(pairs))
        self.guard(place.path, "len", len(value))
        items = [self.stand_in(place.step(("item", index)), item) for index, item in enumerate(value)]
        if kind is list:
            return self._copy(place, items)
        return Shape(items) if kind is torch.Size else tuple.__new__(self.class_of(kind), items)

    def _copy(self, place: Place, copy: Any) -> Any:
        self._copies.append((place, copy, _contents(copy)))
        return copy

    def _callable(self, place: Place, value: Any) -> Any:
        """`None` for an object that merely has `__call__`."""
        kind = type(value)
        if (replaced := self._own.get(id(value)) or replacement(value)) is not None:
            return self._fixed(place, value, replaced)
        if applied_function(value):
            self.guard((*place.path, ("attr", "__name__")), "equals", value.__name__)
            return self._attribute(place, "__self__").apply
        if kind is FunctionType and value.__code__ is _SINGLE_DISPATCH:
            self.guard((*place.path, ("attr", "__code__")), "is", value.__code__)
            return lambda *args, **kwargs: self._overload(place, *args[:1])(*args, **kwargs)
        if kind is FunctionType and not is_library(value):
            first = self._first.setdefault(id(value), place)
            if first.path != place.path:
                self.guard(place.path, "alias", first.path)
                return self._found[first.path][1]
            self.guard((*place.path, ("attr", "__code__")), "is", value.__code__)
            return HostFunction(self, place)
        if isinstance(value, functools.partial):
            self.guard(place.path, "type", kind)
            function, args, keywords = (self._attribute(place, name) for name in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        if kind is MethodType:
            return MethodType(self._attribute(place, "__func__"), self._attribute(place, "__self__"))
        if kind in (BuiltinFunctionType, MethodWrapperType) and not is_library(value):
            return self._bound_in_c(place, value.__name__)
        has_state = isinstance(kind.__call__, FunctionType) and kind.__module__ not in (
            "torch._ops",
            "typing",
        )
        if has_state or not is_library(kind):
            return None
        how = Kind.PURE if isinstance(value, Hashable) and value in registry.FUNCTIONS else kind_of(value)
        if how is Kind.PURE:
            return self._fixed(place, value, value)
        wrapper = Query if how is Kind.QUERY else HostObject
        return self._fixed(place, value, self._held(wrapper, Place.of(value, place.name), value))

    def _overload(self, place: Place, argument: Any) -> Any:
        """The function that a `functools.singledispatch` one has for `argument`."""
        kind = classes.original(host_type(argument))
        return self.take(
            place, ("through", self._dispatchers.setdefault(kind, operator.methodcaller("dispatch", kind)))
        )

    def _bound_in_c(self, place: Place, name: str) -> Any:
        self.guard((*place.path, ("attr", "__name__")), "equals", name)
        owner = self._attribute(place, "__self__")
        if not issubclass(type(owner), HostObject):
            return getattr(owner, name)
        is_special = name in ("__call__", "__getitem__", "__contains__", "__len__", "__iter__")
        return MethodType(getattr(type(owner), name), owner) if is_special else reading_method(owner, name)


def _is_copied(value: Any) -> bool:
    if isinstance(value, dict) and (
        value is sys.modules or any(isinstance(key, torch.Tensor) for key in value)
    ):
        return False
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))


def _contents(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _type_function(type_of: Callable[[Any], Any]) -> type:
    """`type` for device code. It is still a class, for `isinstance(x, type)`."""

    class Meta(type):
        def __call__(cls, *arguments: Any) -> Any:
            return type_of(*arguments) if len(arguments) == 1 else type(*arguments)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, type)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, type)

    return Meta("type", (), {"__module__": "builtins"})


def _subject(value: Any) -> Any:
    """What `match` looks at, where a pattern has a class, `True` or `False`."""
    if isinstance(value, (Block, Memory)):
        raise exc.Untraceable("`match` asks for the class of a tensor", "Use `isinstance`.")
    if type(value) in (tuple, list):
        return type(value)(map(_subject, value))
    return constant(value)
