"""Sums over any dimensions, and the kernel for formulas along one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from . import layout
from .common import (
    DTYPES,
    FLOATS,
    NUMBERS,
    Block,
    Constant,
    Shape,
    dynamic,
    graph,
    operator,
    widen,
    widened,
    wrap_dim,
)
from .elementwise import PLANS, Facts, Formula, apply, facts_of, fill, load_once, reshape, store


def _in_order(kept: Sequence[Any], summed: Sequence[Any], is_summed: Sequence[bool]) -> tuple[Any, ...]:
    """Interleaves the tiles as their dimensions lie in memory."""
    sources = [iter(kept), iter(summed)]
    return tuple(next(sources[flag]) for flag in is_summed)


def _summed_sizes(x: Any, is_summed: Sequence[bool]) -> list[Any]:
    return [x.size(dim) for dim, flag in enumerate(is_summed) if flag]


def _add_up(totals: Any, terms: Any, is_summed: Sequence[bool]) -> list[Block]:
    dims = [dim for dim, flag in enumerate(is_summed) if flag]
    terms = terms if isinstance(terms, tuple) else (terms,)
    return [
        total + term.to(total.dtype).sum(dims).to(total.dtype)
        for total, term in zip(totals, terms, strict=True)
    ]


@dynamic
def _sum(
    formula: Formula,
    outs: Any,
    operands: Any,
    divisor: float | None,
    dtype: torch.dtype,
    is_summed: hl.constexpr,
) -> None:
    for kept in hl.tile(outs[0].size()):
        totals = [hl.zeros(kept, dtype) for _ in outs]
        for summed in hl.tile(_summed_sizes(operands[0], is_summed)):
            index = _in_order(kept, summed, is_summed)
            terms = formula(operands[0][index], *[load_once(x, index) for x in operands[1:]])
            totals = _add_up(totals, terms, is_summed)
        store(outs, kept, tuple(total if divisor is None else total / divisor for total in totals))


def _sum_dtype(out: Tensor) -> torch.dtype:
    return widened(out.dtype) if out.dtype in FLOATS else torch.int64


class _SumPlan(NamedTuple):
    shape: Shape
    strides: list[Shape]
    is_summed: tuple[bool, ...]
    kept_shape: Shape
    kept_strides: Shape


@functools.lru_cache(maxsize=PLANS)
def _plan_sum(facts: Facts, dims: Shape) -> _SumPlan:
    shape, device = tuple(facts[0][0]), facts[0][3]
    require(all(fact[2] in DTYPES and fact[3] == device for fact in facts), "real tensors on one device")
    strides = [layout.broadcast_strides(fact[0], fact[1], shape) for fact in facts]
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    out = layout.broadcast_strides(kept, layout.dense_strides(kept, range(len(kept))), shape)
    sizes, steps = layout.collapse(shape, [*strides, out], layout.memory_order(shape, strides))
    # The kernel wants a dimension of each kind, so one of size 1 stands in for a missing kind.
    if all(steps[-1]) or not any(steps[-1]):
        sizes, steps = (
            (1, *sizes),
            [(0, *step) for step in steps[:-1]] + [(int(not steps[-1][0]), *steps[-1])],
        )
    is_summed = tuple(not stride for stride in steps[-1])
    kept_shape, kept_strides = zip(
        *(each for each in zip(sizes, steps[-1], strict=True) if each[1]), strict=True
    )
    return _SumPlan(sizes, steps[:-1], is_summed, kept_shape, kept_strides)


def add_up(
    formula: Formula,
    outs: Sequence[Tensor],
    operands: Sequence[Tensor],
    dims: Shape,
    divisor: float | None = None,
) -> None:
    """Sums each of the formula's results over `dims` into a contiguous tensor. The other operands broadcast
    to the first.
    """
    if not operands[0].numel():
        for out in outs:
            fill(out, 0 if divisor is None else math.nan)
        return
    if graph.run:
        terms = formula(*operands)
        for out, term in zip(outs, terms if isinstance(terms, tuple) else (terms,), strict=True):
            total = term.sum(dims, dtype=_sum_dtype(out))
            out.view(total.shape).copy_(total if divisor is None else total / divisor)
        return
    plan = _plan_sum(facts_of(operands), dims)
    views = [x.as_strided(plan.shape, step) for x, step in zip(operands, plan.strides, strict=True)]
    targets = [out.as_strided(plan.kept_shape, plan.kept_strides) for out in outs]
    _sum(formula, targets, views, divisor, _sum_dtype(outs[0]), plan.is_summed)


def _reduced(x: Tensor, dim: int | Sequence[int] | None, keepdim: bool) -> tuple[Shape, list[int]]:
    """The dimensions to reduce, and the result's shape."""
    given = [dim] if isinstance(dim, int) else dim or range(x.dim())
    dims = tuple(sorted({wrap_dim(each, x.dim()) for each in given}))
    require(len(dims) == len(given), "each dimension once")
    return dims, [1 if at in dims else size for at, size in enumerate(x.shape) if keepdim or at not in dims]


def _reduce(
    x: Tensor, dim: int | Sequence[int] | None, keepdim: bool, dtype: torch.dtype, is_mean: bool = False
) -> Tensor:
    require(x.dtype in DTYPES and dtype in DTYPES, "a real dtype")
    dims, shape = _reduced(x, dim, keepdim)
    out = x.new_empty(shape, dtype=dtype)
    divisor = float(x.numel() // max(out.numel(), 1)) if is_mean else None
    add_up(lambda x: x.to(dtype), (out,), (x,), dims, divisor)
    return out


def _total_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.dtype in FLOATS else torch.int64)


@operator("sum.dim_IntList", "sum.default")
def total(
    self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _reduce(self, dim, keepdim, _total_dtype(self, dtype))


@operator("mean.dim")
def mean(
    self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    require((dtype or self.dtype) in FLOATS, "a floating dtype")
    return _reduce(self, dim, keepdim, dtype or self.dtype, is_mean=True)


def _count(formula: Formula, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    dims, shape = _reduced(x, dim, keepdim)
    count = x.new_empty(shape, dtype=torch.int64)
    add_up(formula, (count,), (x,), dims)
    return count


def _as_truth(formula: Formula, count: Tensor, x: Tensor) -> Tensor:
    out = x.new_empty(count.shape, dtype=torch.uint8 if x.dtype is torch.uint8 else torch.bool)
    apply(formula, (out,), count)
    return out


@operator("any.default", "any.dim")
def any_true(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _as_truth(lambda count: count != 0, _count(lambda x: x != 0, self, dim, keepdim), self)


@operator("all.default")
def all_true(self: Tensor) -> Tensor:
    return _as_truth(lambda count: count == 0, _count(lambda x: x == 0, self), self)


def _whole_rows(tiles: Sequence[Any]) -> tuple[Any, ...]:
    return (tiles[0], slice(None), *tiles[1:])


@dynamic
def _along(formula: Formula, outs: Any, operands: Any) -> None:
    for tiles in hl.tile([outs[0].size(0), *outs[0].shape[2:]]):
        index = _whole_rows(tiles)
        store(outs, index, formula(*[x[index] if isinstance(x, Tensor) else x for x in operands]))


def along(formula: Formula, outs: Sequence[Tensor], *operands: Any) -> None:
    """Gives the formula blocks that hold all of dimension 1. A dimension of size 1 broadcasts."""
    _along(formula, outs, operands)


def _folded(shape: Shape, dim: int) -> Shape:
    """A shape in which `dim` is dimension 1."""
    rows, inner = (math.prod(shape[:dim]), shape[dim] if shape else 1), math.prod(shape[dim + 1 :])
    return rows if inner == 1 else (*rows, inner)


def along_dim(formula: Formula, dim: int, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """The same for tensors of one shape and any dimension, into a new tensor."""
    shape = operands[0].shape
    dim = wrap_dim(dim, len(shape))
    out = operands[0].new_empty(shape, dtype=dtype)
    if out.numel():
        folded = _folded(shape, dim)
        along(formula, (out.view(folded),), *[reshape(x, *folded) for x in operands])
    return out


@operator("cumsum.default")
def cumsum(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    result = _total_dtype(self, dtype)
    require(self.dtype in DTYPES and result in DTYPES - {torch.bool}, "a real dtype")
    # As in PyTorch, whose running sums on the CPU are doubles.
    running = torch.float64 if self.is_cpu and result is torch.float32 else widened(result)
    return along_dim(lambda x: torch.cumsum(x.to(result).to(running), 1), dim, result, self)


def _place_of(formula: Formula, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    require(x.dtype in NUMBERS, "numbers")
    out = x.new_empty(_reduced(x, dim, keepdim)[1], dtype=torch.int64)
    folded = (1, x.numel()) if dim is None else _folded(x.shape, wrap_dim(dim, x.dim()))
    require(folded[1], "something to choose from")
    if out.numel():
        along(formula, (out.view(folded[0], 1, *folded[2:]),), reshape(x, *folded))
    return out


@operator("argmax.default")
def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of(lambda x: widen(x).argmax(1, keepdim=True), self, dim, keepdim)


def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of(lambda x: widen(x).argmin(1, keepdim=True), self, dim, keepdim)


@dynamic
def _order(values: Tensor, places: Tensor, x: Tensor, count: Constant, descends: Constant) -> None:
    for tiles in hl.tile([x.size(0), *x.shape[2:]]):
        index = _whole_rows(tiles)
        row = widen(x[index])
        found = (
            row.sort(dim=1, descending=descends, stable=True)
            if count is None
            else row.topk(count, 1, descends)
        )
        values[index], places[index] = found.values, found.indices


def _ordered(x: Tensor, dim: int, count: int | None, descends: bool) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, x.dim())
    require(x.dim() and x.dtype in NUMBERS, "numbers in rows")
    shape = (*x.shape[:dim], x.size(dim) if count is None else count, *x.shape[dim + 1 :])
    values, places = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    if values.numel():
        outs = values.view(_folded(shape, dim)), places.view(_folded(shape, dim))
        _order(*outs, reshape(x, *_folded(x.shape, dim)), count, descends)
    return values, places


def topk(
    self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _ordered(self, dim, int(k), largest)


def sort(
    self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _ordered(self, dim, None, descending)
