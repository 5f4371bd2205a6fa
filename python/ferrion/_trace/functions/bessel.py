"""Bessel functions of order 0 and 1, in float64: a power series near 0 and Hankel's expansion beyond.

The formulas are those of the NIST Digital Library of Mathematical Functions, 10.8, 10.17, 10.31 and 10.40.
Where the two meet, each has about eight digits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..registry import implements
from .elementwise import in_dtype_of, where

_EULER = 0.5772156649015329
_SERIES_TERMS, _EXPANSION_TERMS = 30, 18
_HARMONIC = [0.0, *itertools.accumulate(1 / k for k in range(1, _SERIES_TERMS + 1))]


def _horner(x: Any, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, each: total * x + each, reversed(coefficients))


def _series(order: int, x: Any, sign: int) -> tuple[Any, Any]:
    """With `sign` -1, J and Y times pi/2. With +1, I and K, the latter negated for order 0."""
    weights = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_SERIES_TERMS)]
    harmonic = [each * (_HARMONIC[k] + _HARMONIC[k + order]) / 2 for k, each in enumerate(weights)]
    first, rest = ((x / 2) ** order * _horner(sign * x * x / 4, each) for each in (weights, harmonic))
    second = ((x / 2).log() + _EULER) * first - rest
    return first, where(x == 0, sign * math.inf, second + sign / x) if order else second


def _expansion(order: int) -> list[float]:
    steps = ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _EXPANSION_TERMS))
    return list(itertools.accumulate(steps, lambda term, step: term * step, initial=1.0))


def _oscillating(kind: str, order: int, input: Any) -> Any:
    x = input.double().abs() if kind == "j" else input.double()
    terms, phase = _expansion(order), x - (2 * order + 1) * math.pi / 4
    even, odd = (_horner(-1 / (x * x), terms[start::2]) / x**start for start in (0, 1))
    first, second = _series(order, x, -1)
    if kind == "j":
        near, far = first, even * phase.cos() - odd * phase.sin()
    else:
        near, far = second * (2 / math.pi), even * phase.sin() + odd * phase.cos()
    result = where(x < 12, near, far * (2 / math.pi / x).sqrt())
    return in_dtype_of(input, result * input.sign() if (kind, order) == ("j", 1) else result)


def _decaying(scaled: bool, order: int, input: Any) -> Any:
    x = input.double()
    near = _series(order, x, 1)[1] * (1 if order else -1)
    far = _horner(1 / x, _expansion(order)) * (math.pi / 2 / x).sqrt()
    return in_dtype_of(input, where(x < 9, near * x.exp(), far) * (1 if scaled else (-x).exp()))


for _order in (0, 1):
    implements(f"bessel_j{_order}")(functools.partial(_oscillating, "j", _order))
    implements(f"bessel_y{_order}")(functools.partial(_oscillating, "y", _order))
    implements(f"modified_bessel_k{_order}")(functools.partial(_decaying, False, _order))
    implements(f"scaled_modified_bessel_k{_order}")(functools.partial(_decaying, True, _order))


@implements("spherical_bessel_j0")
def spherical_bessel_j0(x: Any) -> Any:
    return where(x == 0, 1.0, where(x.isinf(), 0.0, x.sin() / x))
