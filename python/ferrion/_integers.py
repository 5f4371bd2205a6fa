"""Integer helpers for host code and device code alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "eq", "ne", "lt", "le")
    },
    **{"min": torch.sym_min, "max": torch.sym_max, "div": operator.truediv, "sqrt": torch.sym_sqrt},
    **{
        "floor": math.floor,
        "ceil": math.ceil,
        "and": operator.and_,
        "or": operator.or_,
        "not": torch.sym_not,
        "select": torch.sym_ite,
    },
}


def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def next_power_of_2(number: SupportsIndex) -> int:
    """The least power of two that is not below `number`."""
    power = 1 << max(operator.index(example(number)) - 1, 0).bit_length()
    if isinstance(number, torch.SymInt):
        # Asking makes these the conditions, which leaves the symbol more than one value.
        bool(number <= power), bool(power == 1 or number > power // 2)
    return power


def example(number: Any) -> Any:
    """A value that a symbolic number can have; anything else as it is. Unlike `int`, this pins no symbol."""
    if not isinstance(number, SYMBOLIC):
        return number
    return number.node.pytype(2 if number.node.hint is None else number.node.hint)


def evaluate(expr: Any, values: Sequence[Any]) -> Any:
    """A program's expression, on ints or on a tracer's symbols."""
    if not isinstance(expr, (tuple, list)):
        return expr
    if expr[0] == "variable":
        return values[expr[1]]
    return _FUNCTIONS[expr[0]](*(evaluate(each, values) for each in expr[1:]))
