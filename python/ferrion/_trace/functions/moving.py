"""Moving lanes about: gathers, flips, diagonals and padding."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ... import exc
from ..registry import implements
from ..values import Block, Memory, as_block, builder, unwrap
from .creation import full, index_range, same
from .elementwise import choose, is_constant, where
from .joining import cat
from .shapes import (
    along,
    dims_of,
    expand,
    flatten,
    movedim,
    reshape,
    squeeze,
    transpose,
    viewed,
    with_rank,
    wrap_dim,
)


@implements("index_select")
def index_select(input: Any, dim: int, index: Any) -> Block:
    return along(input, dim, index)


@implements(torch.nn.functional.embedding)
def embedding(input: Any, weight: Block | Memory, max_norm: Any = None, **_: Any) -> Block:
    """The other keywords only steer gradients."""
    choose("max_norm", max_norm, {None: None})
    return weight[input]


@implements("gather")
def gather(input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Block:
    return Block(builder().gather(as_block(input), dim, as_block(index)))


@implements("take_along_dim")
def take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Block:
    if dim is None:
        return take(input, flatten(indices))
    dim = wrap_dim(dim, input.ndim)
    repeats = [
        size if at != dim and is_constant(indices.size(at), 1) else -1 for at, size in enumerate(input.shape)
    ]
    return gather(input, dim, expand(where(indices < 0, indices + input.size(dim), indices), repeats))


@implements("slice_scatter")
def slice_scatter(
    input: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    dim = wrap_dim(dim, input.ndim)
    first, stop, step = slice(start, end, step).indices(int(input.size(dim)))
    if not (count := len(range(first, stop, step))):
        return input.clone()
    offsets = index_range(input.size(dim)) - first
    is_new = (offsets >= 0) & (offsets < stop - first) & (offsets % step == 0)
    new = along(src, dim, (offsets // step).clamp(0, count - 1))
    return where(is_new[(None,) * dim + (slice(None),) + (None,) * (input.ndim - dim - 1)], new, input)


@implements("select_scatter")
def select_scatter(input: Any, src: Any, dim: int, index: int) -> Any:
    return slice_scatter(input, src.unsqueeze(dim), dim, index, index + 1 or None)


@implements("take")
def take(input: Any, index: Any) -> Block:
    return flatten(input)[index]


@implements("flip")
def flip(input: Any, *each: Any, dims: Any = None) -> Block:
    for dim in dims_of(*each, dims):
        input = viewed(input, "flip", dim)
    return same(input)


implements("flipud")(lambda input: flip(input, 0))
implements("fliplr")(lambda input: flip(input, 1))


@implements("rot90")
def rot90(input: Any, k: int = 1, dims: Sequence[int] = (0, 1)) -> Block:
    for _ in range(k % 4):
        input = transpose(flip(input, dims[1]), *dims)
    return same(input)


@implements("roll")
def roll(input: Any, shifts: Any, dims: Any = None) -> Block:
    if not dims_of(dims):
        return reshape(roll(flatten(input), shifts, 0), input.shape)
    for shift, dim in zip(
        shifts if isinstance(shifts, (tuple, list)) else [shifts], dims_of(dims), strict=True
    ):
        input = viewed(input, "roll", dim, unwrap(shift))
    return same(input)


@implements("tril")
def tril(input: Any, diagonal: Any = 0) -> Block:
    return viewed(input, "triangle", unwrap(diagonal), False)


@implements("triu")
def triu(input: Any, diagonal: Any = 0) -> Block:
    return viewed(input, "triangle", unwrap(diagonal), True)


@implements("diagonal", view=True)
def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Block:
    matrices = movedim(input, (dim1, dim2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    if offset or builder().example(unwrap(rows == columns)) is not True:
        top, left = max(-offset, 0), max(offset, 0)
        count = max(min(int(rows) - top, int(columns) - left), 0)
        matrices = matrices[..., top : top + count, left : left + count]
    own_column = index_range(matrices.size(-2))[:, None]
    return squeeze(take_along_dim(matrices, with_rank(matrices.ndim, own_column), -1), -1)


@implements("diag_embed")
def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Block:
    rows = pad(input, (max(-offset, 0), max(offset, 0))) if offset else input
    positions = index_range(rows.size(-1))
    is_own = positions[:, None] + offset == positions[None, :]
    return movedim(where(is_own, rows[..., None], full([], 0, input.dtype)), (-2, -1), (dim1, dim2))


@implements("diag")
def diag(input: Any, diagonal: int = 0) -> Block:
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal)


implements("diagflat")(lambda input, offset=0: diag_embed(flatten(input), offset))

_PADDED_POSITIONS = {
    "reflect": lambda position, size: size - 1 - abs(size - 1 - abs(position)),
    "replicate": lambda position, size: position.clamp(0, size - 1),
    "circular": lambda position, size: position % size,
}


def _extended(input: Any, dim: int, before: int, after: int, source: Any) -> Block:
    size = int(input.size(dim))
    if source is _PADDED_POSITIONS["reflect"] and max(before, after) >= size:
        raise exc.TorchOpTracingError(f"cannot reflect {max(before, after)} lanes of a dimension of {size}")
    return along(input, dim, source(index_range(-before, size + after), size))


@implements("pad", "constant_pad_nd")
def pad(input: Any, pad: Sequence[int], value: Any = None, mode: str = "constant") -> Block:
    source = choose("mode", mode, {"constant": None, **_PADDED_POSITIONS})
    for count, (before, after) in enumerate(zip(dims_of(pad[::2]), dims_of(pad[1::2]), strict=True), 1):
        dim = wrap_dim(-count, input.ndim)
        if source and mode != "circular":
            input = _extended(input, dim, before, after, source)
            continue
        if before < 0 or after < 0:
            input = along(input, dim, slice(max(-before, 0), after if after < 0 else None))
        if source:
            input = _extended(input, dim, max(before, 0), max(after, 0), source)
            continue
        left, right = (
            [
                full(
                    [size if each == dim else 1 for each in range(input.ndim)],
                    0 if value is None else value,
                    input.dtype,
                )
            ]
            if size > 0
            else []
            for size in (before, after)
        )
        input = cat([*left, input, *right], dim)
    return same(input)


@implements("diff")
def diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Block:
    block = cat([each for each in (prepend, input, append) if each is not None], dim) if n else same(input)
    difference = operator.xor if block.dtype == torch.bool else operator.sub
    for _ in range(n):
        block = difference(along(block, dim, slice(1, None)), along(block, dim, slice(None, -1)))
    return block


@implements("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
def data_dependent(*_: Any, **__: Any) -> Block:
    raise exc.DataDependentOutputShapeNotSupported(
        "the shape of this function's result depends on data",
        "Keep the block's shape, and use `torch.where`.",
    )
