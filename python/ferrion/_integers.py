"""Integer helpers for host code and device code alike."""

from __future__ import annotations

import operator
from typing import Any, SupportsIndex

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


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
