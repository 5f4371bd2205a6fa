"""Python's builtins as device code sees them: those that would ask a run-time value for a number differ, and
those that would take a stand-in for what it is.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import exc
from . import values
from .context import current
from .parameters import HostTensor
from .tile import Tile
from .values import Block, Memory, Scalar, Shape, StandIn, builder, unwrap


def _extreme(plain: Callable[..., Any], pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*arguments: Any, **keywords: Any) -> Any:
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        if keywords or not any(isinstance(item, (Block, Scalar)) for item in items):
            return plain(items, **keywords)
        return functools.reduce(pairwise, items)

    return extreme


def truth_of(item: object) -> Any:
    """Python's `bool`."""
    return values.wrap(builder().truth(unwrap(item))) if isinstance(item, (Block, Scalar)) else bool(item)


def _folded(stop_at: bool, function: str) -> Callable[[Any], Any]:
    def fold(iterable: Any) -> Any:
        found: Any = not stop_at
        for item in map(truth_of, iterable):
            if item is stop_at:
                return item
            found = item if isinstance(found, bool) else values.apply(function, found, item)
        return found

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
    kind = type(value)
    if issubclass(kind, Scalar):
        dtype = values.unwrap(value).dtype  # type: ignore[union-attr]
        return bool if dtype == "bool" else float if "f" in dtype else int
    if issubclass(kind, StandIn):
        return kind.stands_for(value)  # type: ignore[arg-type]
    return torch.Tensor if issubclass(kind, Block) else torch.Size if kind is Shape else kind


def _isinstance(value: object, classes: Any) -> bool:
    kind = host_type(value)
    return isinstance(value, classes) if kind is type(value) else issubclass(kind, classes)


def _getattr(value: Any, name: str, *default: object) -> Any:
    """A proxy has members that its value lacks, and lacks some that its value has."""
    if not issubclass(type(value), (Block, Scalar, HostTensor)):
        return getattr(value, name, *default)
    if hasattr(torch.Tensor if isinstance(value, Memory) else host_type(value), name):
        return getattr(value, name)
    try:
        return value.attribute(name) if isinstance(value, HostTensor) else getattr(_NOTHING, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(value: object, name: str) -> bool:
    is_known = issubclass(type(value), (Block, Scalar, HostTensor)) and hasattr(host_type(value), name)
    return is_known or _getattr(value, name, _NOTHING) is not _NOTHING


def _callable(value: object) -> bool:
    return any("__call__" in vars(kind) for kind in host_type(value).__mro__)


def _breakpoint(*_args: object, **_kwargs: object) -> None:
    if not current().skips_breakpoints:
        raise exc.BreakpointInDeviceLoopRequiresInterpret("a compiled kernel cannot stop at `breakpoint()`")


_NOTHING = object()

BUILTINS = {
    **vars(builtins),
    "min": _extreme(min, values.minimum),
    "max": _extreme(max, values.maximum),
    "any": _folded(True, "bitwise_or"),
    "all": _folded(False, "bitwise_and"),
    "print": device_print,
    "breakpoint": _breakpoint,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "callable": _callable,
}


def _with_shape_in_a_list(factory: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's argument parser refuses `torch.zeros(a, b)` when `a` is a proxy, but takes `[a, b]`."""
    return lambda *shape, **keywords: factory(*([shape] if len(shape) > 1 else shape), **keywords)


_FACTORIES = (torch.empty, torch.ones, torch.rand, torch.randn, torch.zeros)
_REPLACED: dict[Any, Callable[..., Any]] = {
    **{
        getattr(builtins, name): BUILTINS[name]
        for name in BUILTINS
        if BUILTINS[name] is not getattr(builtins, name)
    },
    **{each: _with_shape_in_a_list(each) for each in _FACTORIES},
    **_MATH,
    torch.is_tensor: lambda value: _isinstance(value, torch.Tensor),
    dataclasses.is_dataclass: lambda value: _hasattr(value, "__dataclass_fields__"),
}
_REPLACEMENTS = {id(plain): device for plain, device in _REPLACED.items()}


def replacement(function: object) -> Callable[..., Any] | None:
    """What device code calls in place of a library's function."""
    return _REPLACEMENTS.get(id(function))
