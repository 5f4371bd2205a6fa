"""Views, reshapes, and joining and cutting blocks."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ... import exc
from ..dtypes import OPAQUE_DTYPES, ir_dtype
from ..registry import implements
from ..values import Block, Memory, as_block, builder, lengths, unwrap
from .creation import full, index_range, same
from .elementwise import choose, is_constant, where


def dims_of(*dims: Any) -> list[int]:
    """Dimensions given one by one, as a sequence, or as `None` for none."""
    given = (each if isinstance(each, (tuple, list, range)) else (each,) for each in dims if each is not None)
    return [operator.index(dim) for dim in itertools.chain(*given)]


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise exc.RankMismatch(f"dimension {dim} is out of range for a block of rank {rank}")
    return dim % rank


def _viewed(input: Any, view: str, *arguments: Any) -> Block:
    """A view works on any dtype, and keeps it."""
    block = same(input)
    return Block(getattr(builder(), view)(block.value, *arguments), block.opaque)


def along(input: Block, dim: int, index: Any) -> Block:
    """`input[:, ..., index]`, with `index` at `dim`."""
    return input[(*[slice(None)] * wrap_dim(dim, input.ndim), index)]


@implements("reshape", view=True)
def reshape(input: Any, *sizes: Any, shape: Any = (), size: Any = ()) -> Block:
    return _viewed(input, "reshape", lengths([sizes, shape, size]))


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
    return _viewed(input, "flatten", start_dim, end_dim)


@implements("unflatten", view=True)
def unflatten(input: Any, dim: int, sizes: Any) -> Block:
    dim = wrap_dim(dim, input.ndim)
    return reshape(input, input.shape[:dim], sizes, input.shape[dim + 1 :])


@implements("permute", view=True)
def permute(input: Any, *order: Any, dims: Any = None) -> Block:
    return _viewed(input, "permute", dims_of(*order, dims))


@implements("transpose", "swapdims", view=True)
def transpose(input: Any, dim0: int, dim1: int) -> Block:
    return _viewed(input, "transpose", dim0, dim1)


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
    return _viewed(input, "unsqueeze", dim)


@implements("squeeze", view=True)
def squeeze(input: Any, *dims: Any, dim: Any = None) -> Block:
    return _viewed(input, "squeeze", dims_of(*dims, dim) if dims or dim is not None else None)


@implements("expand", "broadcast_to", view=True)
def expand(input: Any, *sizes: Any, size: Any = ()) -> Block:
    return _viewed(input, "expand", lengths([sizes, size]))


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


def _with_rank(rank: int, input: Any) -> Block:
    return same(input)[(None,) * max(rank - input.ndim, 0)]


def _at_least(rank: int, input: Any) -> Block:
    if rank == 3 and input.ndim < 3:
        return _at_least(2, input)[..., None]
    return _with_rank(rank, input)


def _each_at_least(rank: int, *tensors: Any) -> Any:
    blocks = tensors[0] if len(tensors) == 1 else tensors
    return _at_least(rank, blocks) if isinstance(blocks, Block) else tuple(_at_least(rank, b) for b in blocks)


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
    block = _with_rank(len(each), input)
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


@implements("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Block:
    return Block(builder().stack([unwrap(each) for each in tensors], dim))


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> Block:
    return Block(builder().cat([unwrap(each) for each in tensors], dim))


@implements("hstack")
def hstack(tensors: Sequence[Any]) -> Block:
    return cat([_at_least(1, each) for each in tensors], int(tensors[0].ndim > 1))


@implements("vstack", "row_stack")
def vstack(tensors: Sequence[Any]) -> Block:
    return cat([_at_least(2, each) for each in tensors])


@implements("dstack")
def dstack(tensors: Sequence[Any]) -> Block:
    return cat([_at_least(3, each) for each in tensors], 2)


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
        input = _viewed(input, "flip", dim)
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
        input = _viewed(input, "roll", dim, unwrap(shift))
    return same(input)


@implements("tril")
def tril(input: Any, diagonal: Any = 0) -> Block:
    return _viewed(input, "triangle", unwrap(diagonal), False)


@implements("triu")
def triu(input: Any, diagonal: Any = 0) -> Block:
    return _viewed(input, "triangle", unwrap(diagonal), True)


@implements("diagonal", view=True)
def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Block:
    matrices = movedim(input, (dim1, dim2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    if offset or builder().example(unwrap(rows == columns)) is not True:
        top, left = max(-offset, 0), max(offset, 0)
        count = max(min(int(rows) - top, int(columns) - left), 0)
        matrices = matrices[..., top : top + count, left : left + count]
    own_column = index_range(matrices.size(-2))[:, None]
    return squeeze(take_along_dim(matrices, _with_rank(matrices.ndim, own_column), -1), -1)


@implements("diag_embed")
def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Block:
    rows = pad(input, (max(-offset, 0), max(offset, 0))) if offset else input
    positions = index_range(rows.size(-1))
    is_own = positions[:, None] + offset == positions[None, :]
    return movedim(where(is_own, rows[..., None], full([], 0, input.dtype)), (-2, -1), (dim1, dim2))


@implements("diag")
def diag(input: Any, diagonal: int = 0) -> Block:
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal)  # type: ignore[no-any-return]


implements("diagflat")(lambda input, offset=0: diag_embed(flatten(input), offset))

_PADDED_POSITIONS = {
    "reflect": lambda position, size: size - 1 - abs(size - 1 - abs(position)),
    "replicate": lambda position, size: position.clamp(0, size - 1),
    "circular": lambda position, size: position % size,
}


def _extended(input: Any, dim: int, before: int, after: int, source: Any) -> Block:
    size = int(input.size(dim))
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
