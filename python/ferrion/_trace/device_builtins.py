"""Python's builtins as device code sees them: those that would ask a run-time value for a number differ."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from . import values
from .tile import Tile
from .values import Block, Memory, Scalar, builder, unwrap


class StandIn:
    """Base of the stand-ins that `isinstance` should take for the host's object."""

    __slots__ = ()

    def _stands_for(self) -> type:
        raise NotImplementedError


def _extreme(plain: Callable[..., Any], pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*arguments: Any, **keywords: Any) -> Any:
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        if keywords or not any(isinstance(item, (Block, Scalar)) for item in items):
            return plain(items, **keywords)
        return functools.reduce(pairwise, items)

    return extreme


def _folded(plain: Callable[[Any], bool], function: str) -> Callable[[Any], Any]:
    def fold(iterable: Any) -> Any:
        items = list(iterable)
        if not any(isinstance(item, (Block, Scalar)) for item in items):
            return plain(items)
        truths = (values.wrap(builder().truth(unwrap(item))) for item in items)
        return functools.reduce(functools.partial(values.apply, function), truths)

    return fold


class Text(tuple[object, ...]):
    """The parts of an f-string that is printed. Some have no text until the kernel runs."""


def formatted(value: object, conversion: int, specification: str) -> object:
    if isinstance(value, (Block, Scalar, Memory, Tile)):
        return value
    return format(
        {"r": repr, "s": str, "a": ascii}[chr(conversion)](value) if conversion > 0 else value, specification
    )


def device_print(*items: object, sep: str = " ") -> None:
    """Prints one line for each program."""
    parts = [part for item in items for part in (sep, *(item if isinstance(item, Text) else [item]))][1:]
    parts = [part.index if isinstance(part, Tile) else part for part in parts]
    builder().print(
        [unwrap(part) if isinstance(part, (Block, Scalar, Memory)) else str(part) for part in parts]
    )


def _on_run_time_numbers(plain: Callable[..., Any], function: str) -> Callable[..., Any]:
    def compute(*arguments: Any) -> Any:
        if not any(isinstance(each, (Block, Scalar)) for each in arguments):
            return plain(*arguments)
        if plain is math.log and len(arguments) == 2:
            return compute(arguments[0]) / compute(arguments[1])
        return values.apply(function, *(each * 1.0 for each in arguments))

    return compute


_MATH_NAMES = (
    "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp expm1 fmod isfinite isinf"
)
_MATH = {
    getattr(math, name): _on_run_time_numbers(getattr(math, name), name)
    for name in f"{_MATH_NAMES} isnan lgamma log log10 log1p log2 pow sin sinh sqrt tan tanh".split()
} | {math.fabs: _on_run_time_numbers(math.fabs, "abs")}
"""Left alone, these would compile the kernel again for each new value of an argument."""


def host_type(value: object) -> type:
    """The type of what `value` stands for."""
    if isinstance(value, Scalar):
        dtype = value.value.dtype
        return bool if dtype == "bool" else float if "f" in dtype else int
    if isinstance(value, StandIn):
        return value._stands_for()
    return torch.Tensor if isinstance(value, (Block, Memory)) else type(value)


def _isinstance(value: object, classes: Any) -> bool:
    return isinstance(value, classes) or issubclass(host_type(value), classes)


BUILTINS = {
    **vars(builtins),
    "min": _extreme(min, values.minimum),
    "max": _extreme(max, values.maximum),
    "any": _folded(any, "bitwise_or"),
    "all": _folded(all, "bitwise_and"),
    "print": device_print,
    "isinstance": _isinstance,
}


def _with_shape_in_a_list(factory: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's argument parser refuses `torch.zeros(a, b)` when `a` is a proxy, but takes `[a, b]`."""
    return lambda *shape, **keywords: factory(*([shape] if len(shape) > 1 else shape), **keywords)


class _Torch(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return library_stand_in(getattr(torch, name))


_FACTORIES = (torch.empty, torch.ones, torch.rand, torch.randn, torch.zeros)
_MATH_MODULE = SimpleNamespace(**(vars(math) | {plain.__name__: device for plain, device in _MATH.items()}))
_LIBRARY_STAND_INS = (
    {id(torch): _Torch("torch"), id(math): _MATH_MODULE}
    | {id(each): _with_shape_in_a_list(each) for each in _FACTORIES}
    | {id(plain): device for plain, device in _MATH.items()}
)


def library_stand_in(value: object) -> Any:
    return _LIBRARY_STAND_INS.get(id(value), value)
