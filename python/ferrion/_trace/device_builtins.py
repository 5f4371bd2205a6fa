"""Python's builtins as device code sees them: those that would ask a run-time value for a number differ."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from types import ModuleType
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


def device_print(*items: object, sep: str = " ") -> None:
    """Prints one line for each program."""
    parts: list[Any] = []
    for item in items:
        if parts:
            parts.append(sep)
        item = item.index if isinstance(item, Tile) else item
        parts.append(unwrap(item) if isinstance(item, (Block, Scalar, Memory)) else str(item))
    builder().print(parts)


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
_LIBRARY_STAND_INS = {id(torch): _Torch("torch")} | {
    id(each): _with_shape_in_a_list(each) for each in _FACTORIES
}


def library_stand_in(value: object) -> Any:
    return _LIBRARY_STAND_INS.get(id(value), value)
