"""Joining blocks, and cutting them into pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ... import exc
from ..registry import implements
from ..values import Block, as_block, builder, unwrap
from .creation import index_range
from .shapes import (
    along,
    at_least,
    reshape,
)


@implements("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Block:
    return Block(builder().stack([unwrap(each) for each in tensors], dim))


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> Block:
    return Block(builder().cat([unwrap(each) for each in tensors], dim))


@implements("hstack")
def hstack(tensors: Sequence[Any]) -> Block:
    return cat([at_least(1, each) for each in tensors], int(tensors[0].ndim > 1))


@implements("vstack", "row_stack")
def vstack(tensors: Sequence[Any]) -> Block:
    return cat([at_least(2, each) for each in tensors])


@implements("dstack")
def dstack(tensors: Sequence[Any]) -> Block:
    return cat([at_least(3, each) for each in tensors], 2)


@implements("column_stack")
def column_stack(tensors: Sequence[Any]) -> Block:
    return cat([each if each.ndim > 1 else reshape(each, -1, 1) for each in tensors], 1)


@implements("chunk", "unsafe_chunk", view=True)
def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Block, ...]:
    return tuple(map(Block, builder().chunk(as_block(input), max(int(chunks), 0), dim)))


@implements("narrow", view=True)
def narrow(input: Any, dim: int, start: Any, length: Any) -> Block:
    if isinstance(start, Block):
        return along(input, dim, start + index_range(length))
    if isinstance(start, int) and start < 0:
        start += input.size(dim)
    return along(input, dim, slice(start, start + length))


@implements("split", "split_with_sizes", view=True)
def split(
    input: Any, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None
) -> tuple[Block, ...]:
    sizes = split_size if split_size_or_sections is None else split_size_or_sections
    total = input.size(dim)
    if not isinstance(sizes, (tuple, list)):
        sizes = [min(sizes, int(total) - start) for start in range(0, total, sizes)]
    *starts, end = itertools.accumulate(sizes, initial=0)
    if end != total:
        raise exc.ShapeMismatch(
            f"the sizes {sizes} of `split` do not add up to the length of dimension {dim}"
        )
    return tuple(narrow(input, dim, start, size) for start, size in zip(starts, sizes, strict=True))


@implements("tensor_split", view=True)
def tensor_split(input: Any, indices_or_sections: Any, dim: int = 0) -> tuple[Block, ...]:
    cuts = indices_or_sections
    if not isinstance(cuts, (tuple, list)):
        size, longer = divmod(int(input.size(dim)), cuts)
        cuts = [part * size + min(part, longer) for part in range(1, cuts)]
    return tuple(along(input, dim, slice(*bounds)) for bounds in itertools.pairwise([None, *cuts, None]))


implements("hsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, int(input.ndim > 1)))
implements("vsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, 0))
implements("dsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, 2))


@implements("unbind", view=True)
def unbind(input: Any, dim: int = 0) -> tuple[Block, ...]:
    return tuple(along(input, dim, each) for each in range(input.size(dim)))


@implements("select", view=True)
def select(input: Any, dim: int, index: Any) -> Block:
    return along(input, dim, index)
