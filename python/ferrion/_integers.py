"""Integer helpers for host code and device code alike."""

from __future__ import annotations

import operator
from typing import Any, SupportsIndex

import torch


def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def next_power_of_2(number: SupportsIndex) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(operator.index(number) - 1, 0).bit_length()


def example(number: Any) -> Any:
    """A value that a symbolic int can have; anything else as it is. Unlike `int`, this pins no symbol."""
    if not isinstance(number, torch.SymInt):
        return number
    return 2 if number.node.hint is None else int(number.node.hint)
