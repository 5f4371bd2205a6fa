"""Views, reshapes and repetitions."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch

from ... import exc
from ..dtypes import OPAQUE_DTYPES, ir_dtype
from ..registry import implements
from ..values import Block, builder, lengths, unwrap
from .creation import same
from .elementwise import choose, is_constant


def dims_of(*dims: Any) -> list[int]:
    """Dimensions given one by one, as a sequence, or as `None` for none."""
    given = (each if isinstance(each, (tuple, list, range)) else (each,) for each in dims if each is not None)
    return [operator.index(dim) for dim in itertools.chain(*given)]


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise exc.RankMismatch(f"dimension {dim} is out of range for a block of rank {rank}")
    return dim % rank


def viewed(input: Any, view: str, *arguments: Any) -> Block:
    """A view works on any dtype, and keeps it."""
    block = same(input)
    return Block(getattr(builder(), view)(block.value, *arguments), block.opaque)


def along(input: Block, dim: int, index: Any) -> Block:
    """`input[:, ..., index]`, with `index` at `dim`."""
    return input[(*[slice(None)] * wrap_dim(dim, input.ndim), index)]


@implements("reshape", view=True)
def reshape(input: Any, *sizes: Any, shape: Any = (), size: Any = ()) -> Block:
    return viewed(input, "reshape", lengths([sizes, shape, size]))


@implements("view", view=True)
def view(input: Block, *sizes: Any, size: Any = (), dtype: Any = None) -> Block:
    if len(sizes) == 1 and isinstance(sizes[0], torch.dtype):
        dtype = sizes[0]
    if dtype is None:
        return reshape(input, sizes, size)
    opaque = dtype if dtype in OPAQUE_DTYPES else None
    return Block(builder().reinterpret(input.value, "u8" if opaque else ir_dtype(dtype)), opaque)


@implements("view_as", "reshape_as", view=True)
def reshape_as(input: Any, other: Any) -> Block:
    return reshape(input, other.shape)


@implements("flatten", "ravel", view=True)
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Block:
    return viewed(input, "flatten", start_dim, end_dim)


@implements("unflatten", view=True)
def unflatten(input: Any, dim: int, sizes: Any) -> Block:
    dim = wrap_dim(dim, input.ndim)
    return reshape(input, input.shape[:dim], sizes, input.shape[dim + 1 :])


@implements("permute", view=True)
def permute(input: Any, *order: Any, dims: Any = None) -> Block:
    return viewed(input, "permute", dims_of(*order, dims))


@implements("transpose", "swapdims", view=True)
def transpose(input: Any, dim0: int, dim1: int) -> Block:
    return viewed(input, "transpose", dim0, dim1)


implements("swapaxes", view=True)(lambda input, axis0, axis1: transpose(input, axis0, axis1))


@implements("adjoint", view=True)
def adjoint(input: Any) -> Block:
    return transpose(input, -2, -1)


@implements("t", view=True)
def t(input: Any) -> Block:
    if input.ndim > 2:
        raise exc.RankMismatch(f"`t` takes at most 2 dimensions, not {input.ndim}", "Use `transpose`.")
    return transpose(input, 0, -1)


@implements("movedim", "moveaxis", view=True)
def movedim(input: Any, source: Any, destination: Any) -> Block:
    sources, places = ([wrap_dim(dim, input.ndim) for dim in dims_of(each)] for each in (source, destination))
    order = [dim for dim in range(input.ndim) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return permute(input, order)


@implements("unsqueeze", view=True)
def unsqueeze(input: Any, dim: int) -> Block:
    return viewed(input, "unsqueeze", dim)


@implements("squeeze", view=True)
def squeeze(input: Any, *dims: Any, dim: Any = None) -> Block:
    return viewed(input, "squeeze", dims_of(*dims, dim) if dims or dim is not None else None)


@implements("expand", "broadcast_to", view=True)
def expand(input: Any, *sizes: Any, size: Any = ()) -> Block:
    return viewed(input, "expand", lengths([sizes, size]))


@implements("expand_as", view=True)
def expand_as(input: Any, other: Any) -> Block:
    return expand(input, other.shape)


@implements("broadcast_tensors")
def broadcast_tensors(*tensors: Any) -> tuple[Block, ...]:
    return tuple(map(Block, builder().broadcast([unwrap(each) for each in tensors])))


@implements("meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Block, ...]:
    vectors = tensors[0] if isinstance(tensors[0], (tuple, list)) else tensors
    places = list(range(len(vectors)))
    if choose("indexing", indexing, {None: False, "ij": False, "xy": True}):
        places[:2] = places[1::-1]
    shapes = ([-1 if dim == place else 1 for dim in range(len(places))] for place in places)
    return broadcast_tensors(*map(reshape, vectors, shapes))


def with_rank(rank: int, input: Any) -> Block:
    return same(input)[(None,) * max(rank - input.ndim, 0)]


def at_least(rank: int, input: Any) -> Block:
    if rank == 3 and input.ndim < 3:
        return at_least(2, input)[..., None]
    return with_rank(rank, input)


def _each_at_least(rank: int, *tensors: Any) -> Any:
    blocks = tensors[0] if len(tensors) == 1 else tensors
    return at_least(rank, blocks) if isinstance(blocks, Block) else tuple(at_least(rank, b) for b in blocks)


for _rank in (1, 2, 3):
    implements(f"atleast_{_rank}d")(functools.partial(_each_at_least, _rank))


def _repeat_dim(input: Block, dim: int, count: Any, *, inside: bool) -> Block:
    if is_constant(count, 1):
        return input
    if is_constant(count, 0):
        return along(input, dim, slice(0))
    new = dim + inside
    sizes = [count if each == new else -1 for each in range(input.ndim + 1)]
    return flatten(expand(unsqueeze(input, new), sizes), dim, dim + 1)


@implements("repeat", "tile")
def repeat(input: Any, *counts: Any, dims: Any = (), repeats: Any = ()) -> Block:
    each = [
        *itertools.chain(*(c if isinstance(c, (tuple, list)) else (c,) for c in (*counts, dims, repeats)))
    ]
    block = with_rank(len(each), input)
    for dim, count in enumerate(each, block.ndim - len(each)):
        block = _repeat_dim(block, dim, count, inside=False)
    return block


@implements("repeat_interleave")
def repeat_interleave(input: Any, repeats: Any, dim: int | None = None, output_size: Any = None) -> Block:
    if isinstance(repeats, Block):
        cause = "with a block of counts, the shape of `repeat_interleave` depends on data"
        raise exc.DataDependentOutputShapeNotSupported(cause, "Pass one constant count.")
    block = flatten(input) if dim is None else input
    return _repeat_dim(block, wrap_dim(dim or 0, block.ndim), repeats, inside=True)
