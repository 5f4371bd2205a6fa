"""Tells the user's own code from libraries, and says which of their functions a trace understands.

The user's functions are copied with stand-ins for all that they can reach. A library's function runs as it
is, so it must answer from its arguments alone. Any other is asked again at each launch, or refused.
"""

from __future__ import annotations

import builtins
import enum
import functools
import os
import sys
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)

import torch

_PACKAGES = sys.stdlib_module_names | {"ferrion", "helion", "numpy", "torch", "triton"}
_OWN_KERNELS = ("ferrion.ops._library.", "ferrion._random_kernels.")
"""The built-in operators and the random kernels are traced as a user's kernels are."""

_PURE_PACKAGES = frozenset(
    """abc bisect builtins cmath collections contextlib copy dataclasses enum ferrion fractions functools
    heapq helion itertools logging math numbers numpy operator re statistics string struct textwrap torch
    triton types typing warnings""".split()  # noqa: SIM905
)
_IMPURE_NAMES = frozenset(
    "dir eval exec fromfile genfromtxt globals id input load loadtxt memmap open seed".split()  # noqa: SIM905
)
_PURE_IN_TORCH = frozenset(["broadcast_shapes", "can_cast", "promote_types", "result_type"])
_CACHED = type(functools.lru_cache(abs))


class Kind(enum.Enum):
    PURE = enum.auto()
    QUERY = enum.auto()
    """It reads some state and changes none, so a launch can ask it again."""
    UNKNOWN = enum.auto()


def is_library_module(name: object) -> bool:
    if not isinstance(name, str) or name.partition(".")[0] not in _PACKAGES or name.startswith(_OWN_KERNELS):
        return False
    # A user's module may share its name with a standard one that is not loaded, such as `test` or `code`.
    file = getattr(sys.modules.get(name), "__file__", None)
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return not standard or file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_library(value: object) -> bool:
    """Whether `value` is a library's module, class or function, with nothing of the user's inside."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return is_library_module(getattr(value, "__name__", None))
    if kind is FunctionType:
        assert isinstance(value, FunctionType)
        # A closure of a decorator, or of one of Ferrion's own kernels, holds what its caller gave it.
        sealed = ("torch.", "ferrion._trace.", "collections")
        is_sealed = not value.__closure__ or (value.__module__ or "").startswith(sealed)
        return is_library_module(value.__globals__.get("__name__")) and is_sealed
    if kind is BuiltinFunctionType:
        assert isinstance(value, BuiltinFunctionType)
        owner = value.__self__
        # pybind11 keeps its own record there.
        return owner is None or isinstance(owner, (ModuleType, type)) or _package(value) == "torch"
    return issubclass(kind, type) and is_library_module(value.__module__)


def is_own_module(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in ("ferrion", "helion")


def _module(value: object) -> str:
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    if isinstance(value, (MethodDescriptorType, WrapperDescriptorType)):
        return value.__objclass__.__module__
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, type):
        return value.__self__.__module__
    return (
        (value.__module__ or "") if isinstance(value, (type, BuiltinFunctionType)) else type(value).__module__
    )


def _package(value: object) -> str:
    return _module(value).partition(".")[0].lstrip("_")


def kind_of(function: object) -> Kind:
    """For a class, a function or another callable object of a library."""
    if isinstance(function, _CACHED) or function is os.getenv:
        return Kind.QUERY
    package, name = _package(function), getattr(function, "__name__", "")
    if package not in _PURE_PACKAGES or _module(function).startswith("numpy.random"):
        return Kind.UNKNOWN
    if name in _IMPURE_NAMES and (package in ("numpy", "torch") or function is getattr(builtins, name, None)):
        return Kind.UNKNOWN
    is_function = isinstance(function, (FunctionType, BuiltinFunctionType))
    is_method = "." in getattr(function, "__qualname__", "") and isinstance(function, FunctionType)
    is_query = package == "torch" and is_function and not is_method and name not in _PURE_IN_TORCH
    return Kind.QUERY if is_query else Kind.PURE


def applied_function(value: object) -> type | None:
    """The `torch.autograd.Function` whose inherited `apply` this is."""
    owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else None  # type: ignore[attr-defined]
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function)):
        return None
    is_inherited = all(is_library(kind) for kind in owner.__mro__ if "apply" in vars(kind))
    return owner if is_inherited and value == owner.apply else None
