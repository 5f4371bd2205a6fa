"""The built-in operators. Each takes its overload's arguments, under the schema's names.

Host code here only allocates, takes views and reads metadata. All the work is done by a few kernels with
dynamic shapes, each shared by a family of operators that pass it their formula.
"""

from . import (  # noqa: F401 (they register their operators)
    arithmetic,
    attention,
    convolution,
    copies,
    indexing,
    losses,
    normalisation,
    pooling,
    products,
    reductions,
)
from .common import OPERATORS

_FOR_OPTIMISERS = {"addcdiv_.default", "addcmul_.default", "lerp_.Scalar", "zeros_like.default"}
_FOR_DECODING = {"any.dim", "argmax.default", "bitwise_or.Tensor", "eq.Tensor", "full.default", "lt.Scalar"}

MOST_USED = sorted(OPERATORS.keys() - _FOR_OPTIMISERS - _FOR_DECODING)
"""The 100 overloads that common models dispatch most, by which coverage is counted."""

__all__ = ["MOST_USED", "OPERATORS"]
