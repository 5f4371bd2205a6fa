"""The stand-in for a class of the user's is a mirror: a real class, whose members are found when first used.

So device code can make objects of it, and their methods see stand-ins as any helper does.
"""

from __future__ import annotations

import enum
import functools
import types
from typing import Any, NoReturn

import torch

from .. import exc
from .._guards import path_to
from . import gradients
from .device_builtins import host_type
from .libraries import is_library
from .places import Finder, Place
from .root import CONSTANT

_NOT_MIRRORED = (
    "__dict__",
    "__weakref__",
    "__slots__",
    "__init_subclass__",
    "__abstractmethods__",
    "_abc_impl",
)
_PLAIN = (int, float, str, type(None), torch.dtype)
_WRAPPERS = (staticmethod, classmethod, property, functools.cached_property)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_method(member: object) -> bool:
    return isinstance(member, (types.FunctionType, *_WRAPPERS)) and not is_library(member)


def own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base)]


def has_methods(kind: type) -> bool:
    return any(
        _is_method(member) and not _is_from_enum(name)
        for base in own_classes(kind)
        for name, member in vars(base).items()
    )


def _is_from_enum(name: str) -> bool:
    return name in (
        "_generate_next_value_",
        "_new_member_",
        "_missing_",
        "__new__",
        "__new_member__",
        "__init__",
    )


def original(kind: Any) -> Any:
    return vars(kind).get("__mirrored__", (None, kind))[1] if isinstance(kind, type) else kind


class _Member:
    """One entry of a class's `__dict__`."""

    def __init__(self, finder: Finder, kind: type, name: str) -> None:
        self._finder, self._kind, self._name = finder, kind, name

    @functools.cached_property
    def _found(self) -> Any:
        finder, member = self._finder, vars(self._kind)[self._name]
        place = Place.of(self._kind, self._kind.__name__).step(("attr", "__dict__"), ("item", self._name))
        if isinstance(member, _WRAPPERS):
            finder.guard(place.path, "is", member)
            parts = {property: ("fget", "fset"), functools.cached_property: ("func",)}.get(
                type(member), ("__func__",)
            )
            functions = [finder.stand_in(place.step(("attr", part)), getattr(member, part)) for part in parts]
            return (property if isinstance(member, functools.cached_property) else type(member))(*functions)
        if not hasattr(type(member), "__get__") or callable(member):
            return finder.stand_in(place, member)
        if not is_library(type(member)):
            raise exc.Untraceable(f"`{self._kind.__name__}.{self._name}` is a descriptor")
        return member

    def __get__(self, instance: object, owner: type) -> Any:
        # A subclass may come to have a member of this name.
        for kind in own_classes(original(owner)):
            if self._name in vars(kind):
                break
            self._finder.guard((*path_to(kind), ("attr", "__dict__")), "lacks", ("item", self._name))
        found, member = self._found, vars(self._kind)[self._name]
        if callable(member) and not isinstance(member, _WRAPPERS):
            binds = instance is not None and hasattr(type(member), "__get__")
            return types.MethodType(found, instance) if binds else found
        return found.__get__(instance, owner) if hasattr(type(member), "__get__") else found


class _Property(_Member):
    def __set__(self, instance: object, value: object) -> None:
        self._found.__set__(instance, value)


class _Mirror(type):
    def __instancecheck__(cls, value: object) -> bool:
        return cls.__subclasscheck__(host_type(value))

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(original(kind), original(cls))

    def __getattr__(cls, name: str) -> NoReturn:
        _lacks(cls, name)

    def __setattr__(cls, name: str, value: object) -> None:
        if "__mirrored__" in vars(cls) and not _is_special(name):
            raise exc.CannotModifyHostVariableOnDevice(f"device code assigns to `{cls.__name__}.{name}`")
        super().__setattr__(name, value)


def _lacks(owner: object, name: str) -> NoReturn:
    """`hasattr` and `getattr` with a default go on, so the class must still lack `name` at a later call."""
    mirror = owner if isinstance(owner, type) else type(owner)
    finder, kind = vars(mirror).get("__mirrored__", (None, mirror))
    if finder and not _is_special(name) and not hasattr(kind, name):
        finder.guard(path_to(kind), "lacks", ("attr", name))
    raise AttributeError(f"`{kind.__name__}` has no attribute `{name}`")


@functools.cache
def _metaclass(of: type) -> type:
    return _Mirror if of is type else type("Mirror", (_Mirror, of), {})


def _members(finder: Finder, kind: type) -> dict[str, Any]:
    members = {}
    for name, member in vars(kind).items():
        if name in _NOT_MIRRORED or isinstance(member, types.MemberDescriptorType):
            continue
        if _is_special(name) and not _is_method(member):
            members[name] = member
        else:
            members[name] = (_Property if isinstance(member, property) else _Member)(finder, kind, name)
    return members


def can_mirror(kind: type) -> bool:
    """A metaclass of the user's may do nothing but make its classes."""
    names = (name for meta in own_classes(type(kind)) for name in vars(meta))
    making = ("__module__", "__doc__", "__new__", "__init__", "__firstlineno__", "__static_attributes__")
    return not is_library(kind) and all(name in making for name in names)


def mirror(finder: Finder, kind: type) -> type:
    """Being no subclass of `kind`, it runs none of the hooks that making a class has."""
    if issubclass(kind, enum.Enum):
        is_plain = all(
            not _attributes(each) and isinstance(each.value, _PLAIN) for each in kind.__members__.values()
        )
        return kind if is_plain and not has_methods(kind) else _mirror_enum(finder, kind)
    members = _members(finder, kind) | {"__qualname__": kind.__qualname__}
    if not hasattr(kind, "__getattr__"):
        members["__getattr__"] = _lacks
    if torch.autograd.Function in kind.__bases__:
        members.setdefault("apply", classmethod(gradients.apply))
    bases = tuple(base if is_library(base) else finder.class_of(base) for base in kind.__bases__)
    made: type = _metaclass(next(filter(is_library, type(kind).__mro__)))(kind.__name__, bases, members)
    made.__mirrored__ = finder, kind  # type: ignore[attr-defined]
    return made


def _attributes(member: enum.Enum) -> list[str]:
    """Those that its class has given it."""
    return [name for name in vars(member) if not name.endswith("_")]


def member_of(kind: Any, like: enum.Enum) -> Any:
    """The member of an enum or of its mirror for that of the other. A combination of flags has no name."""
    return kind[like.name] if like.name in kind.__members__ else kind(like.value)


def _mirror_enum(finder: Finder, kind: Any) -> type:
    """An enum with the same members, and with mirrored methods."""
    methods = {
        name: member
        for base in reversed(own_classes(kind))
        for name, member in _members(finder, base).items()
        if _is_method(vars(base)[name]) and not _is_from_enum(name)
    }
    base: Any = next(each for each in kind.__mro__ if is_library(each) and issubclass(each, enum.Enum))

    def stand_in(member: enum.Enum, name: str) -> Any:
        place = Place.of(member, member.name).step(("attr", name), origin=CONSTANT)
        return finder.stand_in(place, getattr(member, name))

    values = [(name, stand_in(member, "_value_")) for name, member in kind.__members__.items()]
    mixed = None if kind._member_type_ is base._member_type_ else kind._member_type_
    made: Any = base(kind.__name__, values, module=kind.__module__, type=mixed)
    for name, method in methods.items():
        setattr(made, name, method)
    for name, member in kind.__members__.items():
        vars(made[name]).update({key: stand_in(member, key) for key in _attributes(member)})
    made.__mirrored__ = finder, kind
    return made  # type: ignore[no-any-return]
