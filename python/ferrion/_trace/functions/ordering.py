"""Sorting, order statistics, searching and scattering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..registry import implements
from ..values import Block, apply, as_block, builder, unwrap
from .creation import full_like, index_range, same, tensor, to
from .elementwise import choose, where
from .moving import gather, slice_scatter
from .reductions import reduce
from .shapes import along, flatten, movedim, squeeze, wrap_dim


def _named(name: str, blocks: Sequence[Any]) -> Any:
    return getattr(torch.return_types, name)(blocks)


@implements("sort")
def sort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return _named("sort", [Block(each) for each in builder().sort(as_block(input), dim, descending)])


implements("argsort")(lambda *args, **kwargs: sort(*args, **kwargs).indices)
implements("msort")(lambda input: sort(input, 0).values)


@implements("topk")
def topk(input: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _named("topk", [Block(each) for each in builder().top(as_block(input), unwrap(k), dim, largest)])


def _count(present: Any, dim: int) -> Any:
    return reduce("sum", present, dim, keepdim=True)


def _at_rank(input: Any, dim: int, rank: Any, keepdim: bool) -> list[Block]:
    """The value that a sort puts at `rank`, which has length 1 at `dim`, and its position."""
    picked = [gather(each, dim, rank) for each in sort(input, dim)]
    return picked if keepdim else [squeeze(each, dim) for each in picked]


@implements("kthvalue")
def kthvalue(input: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = [along(each, dim, slice(k - 1, k)) for each in topk(input, k, dim, largest=False)]
    return _named("kthvalue", picked if keepdim else [squeeze(each, dim) for each in picked])


def _median(name: str, input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(name, flatten(input), 0).values
    numbers = _count(input == input, dim)
    rank = apply("maximum", numbers - 1, 0) // 2
    if name == "median":
        rank = where(reduce("any", input != input, dim, keepdim=True), numbers, rank)
    return _named(name, _at_rank(input, dim, rank, keepdim))


def _quantile(
    skip_nan: bool,
    input: Any,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Any:
    if isinstance(q, Block) and q.ndim:
        return torch.stack(
            [_quantile(skip_nan, input, each, dim, keepdim, interpolation=interpolation) for each in q]
        )
    if dim is None:
        result = _quantile(skip_nan, flatten(input), q, 0, interpolation=interpolation)
        return result.reshape([1] * input.ndim * keepdim)
    numbers = _count(input == input, dim)
    rank = to(apply("maximum", numbers - 1, 0), input.dtype) * q
    roundings = {"lower": "floor", "higher": "ceil", "nearest": "round", "linear": None, "midpoint": None}
    rounding = choose("interpolation", interpolation, roundings)
    ordered = sort(input, dim).values
    low, high = (gather(ordered, dim, apply(rounding or each, rank).long()) for each in ("floor", "ceil"))
    result = low if rounding else apply("lerp", low, high, rank.frac() if interpolation == "linear" else 0.5)
    if not skip_nan:
        result = result.masked_fill(reduce("any", input != input, dim, keepdim=True), float("nan"))
    return result if keepdim else squeeze(result, dim)


for _prefix in ("", "nan"):
    implements(f"{_prefix}median")(functools.partial(_median, f"{_prefix}median"))
    implements(f"{_prefix}quantile")(functools.partial(_quantile, bool(_prefix)))


@implements("mode")
def mode(input: Any, dim: int = -1, keepdim: bool = False) -> Any:
    ordered, positions = sort(input, dim)
    rows = movedim(ordered, dim, -1)
    # Counting only the equal lanes so far makes the end of the first longest run the winner.
    run = reduce("sum", (rows[..., :, None] == rows[..., None, :]).tril(), -1)
    rank = movedim(run, -1, dim).argmax(dim, keepdim=True)
    picked = [gather(each, dim, rank) for each in (ordered, positions)]
    return _named("mode", picked if keepdim else [squeeze(each, dim) for each in picked])


@implements("searchsorted")
def searchsorted(
    sorted_sequence: Any, input: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Block:
    right = choose("side", side, {None: right, "left": False, "right": True})
    values = same(input)[..., None]
    edges = sorted_sequence[..., None, :]
    edges = edges[(None,) * (values.ndim - edges.ndim)] if values.ndim > 1 else sorted_sequence
    beyond = edges > values if right else edges >= values
    return reduce("sum", ~beyond, -1, dtype=torch.int32 if out_int32 else torch.int64)


@implements("bucketize")
def bucketize(input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False) -> Block:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@implements("isin")
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    elements, candidates = same(elements), flatten(tensor(test_elements))
    found: Any = reduce("any", elements[..., None] == candidates[(None,) * elements.ndim], -1)
    return ~found if invert else found


def _hits(input: Any, dim: int, index: Any, src: Any) -> tuple[Any, Any]:
    """Whether each index names each lane of `dim`, and the values. A last dimension counts the indices."""
    if isinstance(src, Block) and src.ndim:
        for each in range(src.ndim):
            if builder().example(unwrap(src.size(each) > index.size(each))):
                src = along(src, each, slice(index.size(each)))
    index, src = torch.broadcast_tensors(index, tensor(src, input.dtype))  # type: ignore[no-untyped-call]
    index, src = (movedim(each, dim, -1).unsqueeze(dim) for each in (index, src))
    lanes = index_range(input.size(dim))[(None,) * dim + (slice(None),) + (None,) * (input.ndim - dim)]
    return index == lanes, src


def _in_corner(scatter_into: Callable[..., Any]) -> Callable[..., Any]:
    """Lets the index be shorter than the input in the other dimensions, whose rest then stays as it is."""

    @functools.wraps(scatter_into)
    def scatter_anywhere(input: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Any:
        for other in range(min(input.ndim, index.ndim)):
            if other != dim % input.ndim and builder().example(unwrap(index.size(other) < input.size(other))):
                count = int(index.size(other))
                corner = scatter_anywhere(along(input, other, slice(count)), dim, index, *args, **kwargs)
                return slice_scatter(input, corner, other, 0, count)
        return scatter_into(input, dim, index, *args, **kwargs)

    return scatter_anywhere


@implements("scatter")
@_in_corner
def scatter(
    input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None, reduce: Any = None
) -> Any:
    src = value if src is None else src
    if reduce is not None:
        return scatter_reduce(
            input, dim, index, src, choose("reduce", reduce, {"add": "sum", "multiply": "prod"})
        )
    hits, values = _hits(input, wrap_dim(dim, input.ndim), index, src)
    last = where(hits, index_range(hits.size(-1))[(None,) * input.ndim], -1).amax(-1, keepdim=True)
    return where(last[..., 0] >= 0, gather(values, -1, last.clamp(min=0))[..., 0], input)


@implements("scatter_reduce")
@_in_corner
def scatter_reduce(
    input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    floating = input.dtype.is_floating_point
    limits = (
        (-float("inf"), float("inf"))
        if floating
        else (torch.iinfo(input.dtype).min, torch.iinfo(input.dtype).max)
    )
    kinds = {"sum": ("sum", "add", 0), "mean": ("sum", "add", 0), "prod": ("prod", "mul", 1)}
    kinds |= {"amax": ("amax", "maximum", limits[0]), "amin": ("amin", "minimum", limits[1])}  # type: ignore[dict-item]
    kind, pairwise, identity = choose("reduce", reduce, kinds)
    hits, values = _hits(input, wrap_dim(dim, input.ndim), index, src)
    total = getattr(where(hits, values, identity), kind)(-1).to(input.dtype)
    total = apply(pairwise, input, total) if include_self else total
    if reduce == "mean":
        total = apply("div" if floating else "floor_divide", total, hits.sum(-1) + include_self).to(
            input.dtype
        )
    return where(hits.any(-1), total, input)


@implements("scatter_add")
def scatter_add(input: Any, dim: int, index: Any, src: Any) -> Any:
    return scatter_reduce(input, dim, index, src, "sum")


def _along_dim(input: Any, dim: int, index: Any) -> Any:
    """A vector of indices as a block with the rank of `input`."""
    return index.reshape([-1 if each == wrap_dim(dim, input.ndim) else 1 for each in range(input.ndim)])


@implements("index_add")
def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return index_reduce(input, dim, index, source * alpha, "sum")


@implements("index_reduce")
def index_reduce(
    input: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    index = _along_dim(input, dim, index).expand_as(source)
    return scatter_reduce(input, dim, index, source, reduce, include_self=include_self)


@implements("index_copy")
def index_copy(input: Any, dim: int, index: Any, source: Any) -> Any:
    return scatter(input, dim, _along_dim(input, dim, index).expand_as(source), source)


@implements("index_fill")
def index_fill(input: Any, dim: int, index: Any, value: Any) -> Any:
    named = isin(index_range(input.size(dim)), where(index < 0, index + input.size(dim), index))
    return where(_along_dim(input, dim, named), full_like(input, value), input)
