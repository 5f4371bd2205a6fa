"""The kernel that applies a formula to broadcast operands, and PyTorch's type promotion round it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from . import layout
from .common import DTYPES, FLOATS, Block, Number, Shape, dynamic, graph, widened

Formula = Callable[..., Any]
Operand = Tensor | Number | None
Facts = tuple[Any, ...]
"""For each operand, `(shape, strides, dtype, device)` or its Python type."""

PLANS = 4096
_INT64 = range(-(1 << 63), 1 << 63)


def load_once(x: Any, tiles: Any) -> Block:
    """A block of length 1 along the dimensions in which the tensor repeats itself."""
    repeats = [isinstance(stride, int) and stride == 0 for stride in x.stride()]
    block = x[tuple(0 if flag else tile for flag, tile in zip(repeats, tiles, strict=True))]
    return block[tuple(None if flag else slice(None) for flag in repeats)] if any(repeats) else block


def _load(operand: Any, tiles: Any, dtypes: Sequence[torch.dtype]) -> Block:
    """A tensor's block, or a number as one of rank 0, converted to each of `dtypes` in turn."""
    if not isinstance(operand, Tensor):
        return hl.full([], operand, dtypes[-1]) if dtypes else operand
    block = load_once(operand, tiles)
    for dtype in dtypes:
        block = block.to(dtype)
    return block


def store(outs: Sequence[Any], index: Any, results: Any) -> None:
    for out, result in zip(outs, results if isinstance(results, tuple) else (results,), strict=True):
        if out is not None:
            out[index] = result


def assign(outs: Sequence[Tensor | None], results: Any) -> None:
    """As `store`, in a graph."""
    for out, result in zip(outs, results if isinstance(results, tuple) else (results,), strict=True):
        if out is not None:
            out.copy_(result) if isinstance(result, Tensor) else out.fill_(result)


@dynamic
def _map(formula: Formula, outs: Any, operands: Any, casts: Any) -> None:
    for tile in hl.tile(outs[0].size()):
        store(outs, tile, formula(*[_load(x, tile, cast) for x, cast in zip(operands, casts, strict=True)]))


def facts_of(operands: Sequence[Operand]) -> Facts:
    return tuple(
        [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in operands]
    )


class Views(NamedTuple):
    """How to see the results, and then the operands, as tensors of one shape."""

    shape: Shape
    strides: tuple[Shape | None, ...]
    """`None` for what is passed as it is."""
    on_host: tuple[int, ...]
    """The positions of the CPU's scalar tensors among a GPU's operands."""

    def of(self, operands: Sequence[Any]) -> list[Any]:
        shape = self.shape
        views = [x if step is None else x.as_strided(shape, step) for x, step in zip(operands, self.strides)]  # noqa: B905
        for position in self.on_host:
            views[position] = views[position].item()
        return views


@functools.lru_cache(maxsize=PLANS)
def _views(facts: Facts, results: int) -> Views:
    shape, _, _, device = facts[0]
    strides, on_host = {}, []
    for position, fact in enumerate(facts):
        if not isinstance(fact, tuple):
            require(fact in (bool, int, float, type(None)), "real numbers")
            continue
        require(fact[2] in DTYPES, "a real dtype")
        if fact[3] == device:
            strides[position] = layout.broadcast_strides(fact[0], fact[1], shape)
        else:
            require(position >= results and not fact[0] and fact[3].type == "cpu", "tensors on one device")
            on_host.append(position)
    overlaps = any(size > 1 and not stride for size, stride in zip(shape, strides[0], strict=True))
    require(not overlaps or 0 in shape, "a result whose elements are distinct")
    order = layout.memory_order(shape, [strides[0]])
    sizes, steps = layout.collapse(shape, list(strides.values()), order)
    needed = {at: step for at, step in zip(strides, steps, strict=True) if facts[at][:2] != (sizes, step)}
    return Views(sizes, tuple(map(needed.get, range(len(facts)))), tuple(on_host))


def apply(formula: Formula, outs: Sequence[Tensor | None], *operands: Operand) -> None:
    """Stores the formula's results, which are cast. Operands broadcast to the first result's shape."""
    if graph.run:
        return assign(outs, formula(*operands))
    everything, count = (*outs, *operands), len(outs)
    plan = _views(facts_of(everything), count)
    if 0 not in plan.shape:
        views = plan.of(everything)
        _map(formula, views[:count], views[count:], ((),) * len(operands))


def fill(out: Tensor, value: Number) -> Tensor:
    apply(lambda value: value, (out,), as_element(value, out.dtype))
    return out


def copy(out: Tensor, source: Tensor) -> Tensor:
    apply(lambda source: source, (out,), source)
    return out


def as_element(value: Number, dtype: torch.dtype) -> Number:
    """The value for a tensor of that dtype. PyTorch refuses one that overflows."""
    require(dtype in DTYPES and isinstance(value, (int, float)), "real numbers")
    if dtype is torch.bool:
        return bool(value)
    if dtype in FLOATS:
        require(not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max, "a value that fits")
        return float(value)
    require(torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max, "a value that fits")
    return int(value)


def reshape(x: Tensor, *shape: int) -> Tensor:
    """As `x.reshape`, with the copy, if there must be one, made by a kernel."""
    if not x.is_contiguous():
        try:
            return x.view(shape)
        except (RuntimeError, ValueError):  # A fake tensor raises the second.
            x = copy(x.new_empty(x.shape), x)
    return x.view(shape)


def _promote(facts: Facts) -> torch.dtype:
    """Tensors with dimensions decide, unless a scalar tensor, or else a number, is of a higher kind."""
    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    ranks: list[list[torch.dtype]] = [[], [], []]
    for fact in facts:
        if isinstance(fact, tuple):
            require(fact[2] in DTYPES, "a real dtype")
            ranks[not fact[0]].append(fact[2])
        elif fact is not type(None):
            require(fact in numbers, "real numbers")
            ranks[2].append(numbers[fact])
    dtypes = [functools.reduce(torch.promote_types, rank) for rank in ranks if rank]
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype is not torch.bool))


class _Plan(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    views: Views
    casts: tuple[tuple[torch.dtype, ...], ...]
    integers: tuple[int, ...]
    """The positions of Python's ints among the operands."""


class Pointwise:
    """An operator with PyTorch's promotion, which takes the `dtypes` given, after promotion.

    The first `masks` operands and the last `options` take no part in it. `to_float` computes integers as
    floats. With `to_bool` the formula works in the promoted dtype itself, since widening would move a
    comparison's bound.
    """

    def __init__(
        self,
        formula: Formula,
        dtypes: frozenset[torch.dtype] = DTYPES,
        *,
        to_float: bool = False,
        to_bool: bool = False,
        masks: int = 0,
        options: int = 0,
    ) -> None:
        self._formula, self._dtypes, self._to_float, self._to_bool = formula, dtypes, to_float, to_bool
        self._masks, self._options = masks, options
        self._plan = functools.lru_cache(maxsize=PLANS)(self._make_plan)

    def __call__(self, *operands: Operand) -> Tensor:
        plan = self._plan(facts_of(operands), None, torch.get_default_dtype())
        out = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device=plan.device)
        return self._run(plan, out, operands)

    def in_place(self, *operands: Any) -> Tensor:
        """The result replaces the first operand."""
        out = operands[0]
        for other in operands[1:]:
            if isinstance(other, Tensor):
                layout.require_no_partial_overlap(out, other)
        return self._run(self._plan(facts_of(operands), 0, torch.get_default_dtype()), out, operands)

    def _run(self, plan: _Plan, out: Tensor, operands: Sequence[Operand]) -> Tensor:
        for position in plan.integers:
            require(operands[position] in _INT64, "an int of 64 bits")
        if 0 not in plan.shape:
            views = plan.views.of((out, *operands))
            _map(self._formula, views[:1], views[1:], plan.casts)
        return out

    def _make_plan(self, facts: Facts, target: int | None, default: torch.dtype) -> _Plan:
        values = facts[self._masks : len(facts) - self._options]
        common = _promote(values)
        common = default if self._to_float and common not in FLOATS else common
        require(common in self._dtypes, "another dtype")
        require(common in FLOATS or float not in facts[len(facts) - self._options :], "an integer factor")
        require(all(isinstance(f, tuple) and f[2] is torch.bool for f in facts[: self._masks]), "a bool mask")
        result = torch.bool if self._to_bool else common
        if target is None:
            out = _fresh_result([fact for fact in facts if isinstance(fact, tuple)], result)
        else:
            out = facts[target]
            require(torch.can_cast(result, out[2]), "a result that the tensor can hold")
        compute = common if self._to_bool else widened(common)
        casts = [
            () if at < self._masks or fact is type(None)
            else (common, compute) if isinstance(fact, tuple) and fact[0]
            else (compute,)
            for at, fact in enumerate(facts)
        ]  # fmt: skip
        integers = tuple(at for at, fact in enumerate(facts) if fact is int)
        return _Plan(out[0], out[1], out[2], out[3], _views((out, *facts), 1), tuple(casts), integers)


def _fresh_result(tensors: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
    if not tensors:
        return (), (), dtype, torch.device("cpu")
    shape = layout.broadcast_shape([fact[0] for fact in tensors])
    order = layout.memory_order(
        shape, [layout.broadcast_strides(fact[0], fact[1], shape) for fact in tensors]
    )
    device = max((fact[3] for fact in tensors), key=lambda device: device.type != "cpu")
    return shape, layout.dense_strides(shape, order), dtype, device
