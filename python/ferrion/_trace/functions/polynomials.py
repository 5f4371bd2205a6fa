"""The orthogonal polynomials of `torch.special`, each by its recurrence of three terms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import exc
from ..registry import implements
from ..values import Block
from .elementwise import in_dtype_of

_Next = Callable[[Any, int, Any, Any], Any]
"""From `x`, `k` and the polynomials of degree `k` and `k - 1`, that of degree `k + 1`."""


def _chebyshev(x: Any, k: int, last: Any, before: Any) -> Any:
    return 2 * x * last - before


_FAMILIES: dict[str, tuple[Callable[[Any], Any], _Next]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, last, before: 2 * (x * last - k * before)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, last, before: x * last - k * before),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1),
    ),
}


def _polynomial(family: str, shifted: bool, x: Any, n: Any) -> Any:
    if isinstance(n, Block):
        raise exc.TorchOpTracingError(f"the degree of `{family}` is a block", "Pass an int.")
    linear, following = _FAMILIES[family]
    degree, wide = operator.index(n), x.to(torch.promote_types(x.dtype, torch.float32))
    wide = 2 * wide - 1 if shifted else wide
    before, last = torch.full_like(wide, degree >= 0), linear(wide)
    for k in range(1, degree):
        before, last = last, following(wide, k, last, before)
    return in_dtype_of(x, last if degree > 0 else before)


for _family in _FAMILIES:
    implements(_family)(functools.partial(_polynomial, _family, False))
    implements(f"shifted_{_family}")(functools.partial(_polynomial, _family, True))
