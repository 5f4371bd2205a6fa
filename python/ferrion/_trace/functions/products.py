"""Matrix and vector products."""

from __future__ import annotations

from typing import Any

import torch

from ... import exc
from ..dtypes import optional_dtype
from ..registry import implements
from ..values import Block, as_block, builder
from .creation import to
from .elementwise import is_constant
from .reductions import reduce


def dot(mat1: Any, mat2: Any, acc: Any = None, out_dtype: Any = None) -> Block:
    """`acc + mat1 @ mat2`, summed in float32, or in int32 for int8. The result has `out_dtype`, else the
    dtype of `acc`, else that of the sum.
    """
    start = None if acc is None else as_block(acc)
    return Block(builder().dot(as_block(mat1), as_block(mat2), start, optional_dtype(out_dtype)))


@implements("matmul", "mm", "bmm", "mv", torch.linalg.matmul)
def matmul(input: Any, other: Any = None, out_dtype: Any = None, *, mat2: Any = None, vec: Any = None) -> Block:
    right = next((each for each in (other, mat2, vec) if each is not None), None)
    return Block(builder().matmul(as_block(input), as_block(right), optional_dtype(out_dtype)))


@implements(torch._int_mm)
def int_mm(input: Any, mat2: Any) -> Block:
    return dot(input, mat2)


def _plus_product(input: Any, product: Any, beta: Any, alpha: Any, dtype: Any) -> Block:
    scaled = product * alpha
    # With `beta=0`, PyTorch ignores `input`, even its NaNs.
    return to(scaled if is_constant(beta, 0) else scaled.add(input, alpha=beta), dtype or input.dtype)


@implements("addmm", "addmv")
def addmm(input: Any, mat1: Any, mat2: Any, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Block:
    if is_constant(beta, 1) and is_constant(alpha, 1):
        return dot(mat1, mat2, input, out_dtype)
    return _plus_product(input, dot(mat1, mat2), beta, alpha, out_dtype)


@implements("baddbmm")
def baddbmm(input: Any, batch1: Any, batch2: Any, *args: Any, **kwargs: Any) -> Block:
    return addmm(input, batch1, batch2, *args, **kwargs)


@implements("addbmm")
def addbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Block:
    return _plus_product(input, reduce("sum", dot(batch1, batch2), 0), beta, alpha, None)


@implements("linear")
def linear(input: Any, weight: Any, bias: Any = None) -> Block:
    return matmul(input, weight.T) if bias is None else dot(input, weight.T, bias, input.dtype)


@implements("outer", "ger")
def outer(input: Any, vec2: Any) -> Any:
    return input[:, None] * vec2[None, :]


@implements("addr")
def addr(input: Any, vec1: Any, vec2: Any, *, beta: Any = 1, alpha: Any = 1) -> Block:
    return _plus_product(input, outer(vec1, vec2), beta, alpha, None)


@implements(torch.linalg.vecdot)
def vecdot(x: Any, y: Any, *, dim: int = -1) -> Block:
    dtype = torch.promote_types(x.dtype, y.dtype)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return to(reduce("sum", to(x, wide) * to(y, wide), dim), dtype)


@implements("dot", "vdot")
def vector_dot(input: Any, other: Any = None, *, tensor: Any = None) -> Block:
    other = tensor if other is None else other
    if (input.ndim, other.ndim) != (1, 1):
        raise exc.RankMismatch("`torch.dot` takes two vectors", "For matrices, use `@` or `hl.dot`.")
    return vecdot(input, other)
