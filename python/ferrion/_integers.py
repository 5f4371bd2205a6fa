"""Integer helpers for host code and device code alike."""

from __future__ import annotations

import operator
from typing import Any, SupportsIndex


def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def next_power_of_2(number: SupportsIndex) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(operator.index(number) - 1, 0).bit_length()
