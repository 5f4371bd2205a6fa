"""Matrix and vector products."""

from __future__ import annotations

import functools
import itertools
import string
from typing import Any

import torch

from ... import exc
from ..dtypes import optional_dtype
from ..registry import constant, implements
from ..values import Block, Scalar, as_block, builder
from .creation import to
from .elementwise import is_constant
from .moving import diagonal
from .reductions import reduce
from .shapes import dims_of, permute, wrap_dim


def dot(mat1: Any, mat2: Any, acc: Any = None, out_dtype: Any = None) -> Block:
    start = None if acc is None else as_block(acc)
    return Block(builder().dot(as_block(mat1), as_block(mat2), start, optional_dtype(out_dtype)))


@implements("matmul", "mm", "bmm", "mv", torch.linalg.matmul)
def matmul(
    input: Any, other: Any = None, out_dtype: Any = None, *, mat2: Any = None, vec: Any = None
) -> Block:
    right = next((each for each in (other, mat2, vec) if each is not None), None)
    return Block(builder().matmul(as_block(input), as_block(right), optional_dtype(out_dtype)))


@implements(torch._int_mm)
def int_mm(input: Any, mat2: Any) -> Block:
    return dot(input, mat2)


def _plus_product(input: Any, product: Any, beta: Any, alpha: Any, dtype: Any) -> Block:
    scaled = product * alpha
    # With `beta=0`, PyTorch ignores `input`, even its NaNs.
    kept = torch.where(beta == 0, 0, input) if isinstance(beta, Scalar) else input
    return to(scaled if is_constant(beta, 0) else scaled.add(kept, alpha=beta), dtype or input.dtype)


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


_Labelled = tuple[Block, list[str]]


def _arranged(operand: _Labelled, order: list[str]) -> Block:
    """The block with its dimensions in `order`, and length 1 for the labels that it lacks."""
    block, labels = operand
    block = permute(block, [labels.index(label) for label in order if label in labels])
    return block[tuple(slice(None) if label in labels else None for label in order)]


def _summed(operand: _Labelled, kept: list[str]) -> _Labelled:
    block, labels = operand
    dims = [dim for dim, label in enumerate(labels) if label not in kept]
    return reduce("sum", block, dims) if dims else block, [label for label in labels if label in kept]


def _without_repeats(operand: _Labelled) -> _Labelled:
    block, labels = operand
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, second, *_ = (dim for dim, each in enumerate(labels) if each == label)
            block = diagonal(block, 0, first, second)
            labels = [each for dim, each in enumerate(labels) if dim not in (first, second)] + [label]
    return block, labels


def _contracted(left: _Labelled, right: _Labelled, kept: list[str]) -> _Labelled:
    """A matrix product where the labels make one, with all other labels as its batch."""
    left, right = _summed(left, kept + right[1]), _summed(right, kept + left[1])
    labels = list(dict.fromkeys(left[1] + right[1]))
    rows = [label for label in left[1] if label not in right[1]][-1:]
    columns = [label for label in right[1] if label not in left[1]][-1:]
    inner = [label for label in labels if label not in kept][-1:]
    if rows and columns and inner:
        batch = [label for label in labels if label not in rows + columns + inner]
        product = dot(_arranged(left, batch + rows + inner), _arranged(right, batch + inner + columns))
        return _summed((product, batch + rows + columns), kept)
    first, second = (_widened(_arranged(each, labels)) for each in (left, right))
    return _summed((first * second, labels), kept)


def _widened(block: Block) -> Any:
    return to(block, torch.float32) if block.dtype.is_floating_point and block.dtype.itemsize < 4 else block


def _contract_all(operands: list[_Labelled], result: list[str]) -> Block:
    dtype = functools.reduce(torch.promote_types, (block.dtype for block, _ in operands))
    total, *rest = map(_without_repeats, operands)
    while rest:
        operand = rest.pop(0)
        kept = result + [label for _, labels in rest for label in labels]
        total = _contracted((to(total[0], dtype), total[1]), operand, kept)
    return to(_arranged(_summed(total, result), result), dtype)


def _labels(term: str, covered: int) -> list[str]:
    """The `covered` dimensions under an ellipsis are numbered from its right end."""
    before, ellipsis, after = term.partition("...")
    if not set(before + after) <= set(string.ascii_letters) or covered < 0 or (covered and not ellipsis):
        raise exc.TorchOpTracingError(f"the term {term!r} of `einsum` does not fit the rank of its block")
    return [*before, *map(str, range(covered)[::-1]), *after]


@implements("einsum")
def einsum(equation: str, *operands: Any) -> Block:
    blocks = operands[0] if isinstance(operands[0], (tuple, list)) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(blocks):
        raise exc.TorchOpTracingError(f"`einsum` has {len(terms)} terms, but {len(blocks)} operands")
    covered = [block.ndim - len(term.replace("...", "")) for term, block in zip(terms, blocks, strict=True)]
    labels = list(map(_labels, terms, covered))
    if not arrow:
        output = "..." + "".join(
            sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1)
        )
    result = _labels(output, max(covered) * ("..." in output))
    if len(set(result).intersection(itertools.chain(*labels))) != len(result):
        raise exc.TorchOpTracingError(
            f"each label of the result {output!r} must come once, and from an operand"
        )
    return _contract_all(
        [(Block(as_block(each)), own) for each, own in zip(blocks, labels, strict=True)], result
    )


@implements("tensordot")
def tensordot(a: Any, b: Any, dims: Any = 2) -> Block:
    dims = constant(dims)
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = [f"a{dim}" for dim in range(a.ndim)], [f"b{dim}" for dim in range(b.ndim)]
    for first, second in zip(*map(dims_of, pairs), strict=True):
        right[wrap_dim(second, b.ndim)] = left[wrap_dim(first, a.ndim)]
    return _contract_all(
        [(a, left), (b, right)], [each for each in left + right if (left + right).count(each) == 1]
    )


@implements("inner")
def inner(input: Any, other: Any) -> Any:
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


@implements("bilinear")
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    product = einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


@implements("kron")
def kron(input: Any, other: Any) -> Any:
    rank = max(input.ndim, other.ndim)
    left, right = (each[(None,) * (rank - each.ndim)] for each in (input, other))
    product = left[(slice(None), None) * rank] * right[(None, slice(None)) * rank]
    return functools.reduce(lambda block, dim: block.flatten(dim, dim + 1), range(rank), product)


@implements("cross", torch.linalg.cross)
def cross(input: Any, other: Any, dim: int = -1) -> Any:
    if input.size(dim) != 3:
        raise exc.ShapeMismatch(f"`cross` needs length 3 in dimension {dim}", "Pass `dim`.")
    return input.roll(2, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(2, dim)
