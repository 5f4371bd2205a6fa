"""Writes each operator as statements.

A lowering takes the graph, views of its results as eager mode would lay them out, and the overload's
arguments, with a view for each tensor. It writes those results, or gives others that lie the same way. It
raises `Declined` for what it does not serve, and the call then stays PyTorch's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import exc
from .._integers import SYMBOLIC, example
from ..ops._declined import Declined, require
from ..ops._library import OPERATORS, formulas, products, reductions
from ..ops._library.arithmetic import FORMULAS
from ..ops._library.common import DTYPES, FLOATS, HALVES
from . import _attention, _host_code
from ._nodes import is_kernel
from ._statements import (
    Element,
    Number,
    Pick,
    Picked,
    Position,
    Statements,
    View,
    convert,
    is_one,
    key_of,
)

aten, prims = torch.ops.aten, torch.ops.prims
Lowering = Callable[..., Any]

LOWERINGS: dict[Any, Lowering] = {}
IN_PLACE = {aten.index_put.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default}
IN_PLACE |= {aten.slice_scatter.default, aten.select_scatter.default}
"""Their result may be their first argument itself."""

_UNTAGGED_POINTWISE = (
    "floor_divide gelu_backward hardsigmoid hardswish leaky_relu masked_fill round threshold_backward"
)
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_PRIMS = {prims.add: aten.add.Tensor, prims.sub: aten.sub.Tensor, prims.mul: aten.mul.Tensor}
_PRIMS |= {
    prims.maximum: aten.maximum.default,
    prims.minimum: aten.minimum.default,
    prims.where: aten.where.self,
}


def _lowers(*overloads: Any) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        for each in overloads:
            LOWERINGS[each if isinstance(each, torch._ops.OpOverload) else each.default] = function
        return function

    return register


def lower(graph: Statements, overload: Any, args: Any, kwargs: Any, outs: Any) -> Any:
    """Gives the views that hold the results."""
    if lowering := LOWERINGS.get(overload):
        return lowering(graph, outs, *args, **kwargs) or outs
    if is_kernel(overload):
        made = _host_code.run_kernel(graph, overload, *args)
        return _taken(graph, outs, made[0] if isinstance(outs, View) else made)
    overload = _PRIMS.get(overload.overloadpacket, overload)
    name = str(overload).removeprefix("aten.")
    is_pointwise = (
        torch.Tag.pointwise in overload.tags or name.partition(".")[0] in _UNTAGGED_POINTWISE.split()
    )
    if not (is_pointwise or name in FORMULAS) or not isinstance(outs, View) or overload.namespace != "aten":
        raise Declined("Ferrion has no kernel for it")
    try:
        graph.write(outs, _pointwise(graph, overload, FORMULAS.get(name, overload), outs.dtype, args, kwargs))
    except exc.TorchOpTracingError as error:
        raise Declined("Ferrion has no formula for it") from error
    return outs


def lower_into(graph: Statements, overload: Any, args: Any, kwargs: Any, outs: Any) -> None:
    """For host code, which has its results' views already. An operator in place writes its first argument."""
    made = outs
    if overload._schema.is_mutable and overload is not aten.copy_.default:
        packet = getattr(aten, overload.overloadpacket.__name__.removesuffix("_"), None)
        require(hasattr(packet, overload._overloadname) and "out" not in kwargs, "no `out=` in host code")
        overload, made = getattr(packet, overload._overloadname), graph.new(outs.dtype, outs.sizes)
    found = lower(graph, overload, args, kwargs, made)
    for out, view in [(outs, found)] if isinstance(outs, View) else zip(outs, found, strict=True):
        if key_of(view) != key_of(out):
            graph.write(out, view)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _element(value: Any, dtype: torch.dtype) -> Element:
    """A tensor or a number, in that dtype."""
    if isinstance(value, (View, Number)):
        return convert(value, dtype)
    require(isinstance(value, (int, float, *SYMBOLIC)), "real numbers")
    return Number(float(value) if isinstance(value, int) and value >> 63 > 0 else value, dtype)


def _pointwise(
    graph: Statements, overload: Any, formula: Any, dtype: torch.dtype, args: Any, kwargs: Any
) -> Element:
    """Narrow floats are widened first, so that a chain rounds once. A comparison sees them rounded."""
    values = [*args, *kwargs.values()]
    require(
        all(isinstance(it, (View, Number, int, float, str, type(None), *SYMBOLIC)) for it in values),
        "real numbers",
    )
    common = _wide(dtype)
    if dtype is torch.bool:
        common = functools.reduce(
            _promoted, (each for each in values if not isinstance(each, (str, type(None))))
        )
        common = _sample(common).dtype if isinstance(_sample(common), torch.Tensor) else torch.float32
        common = common if overload.overloadpacket in _COMPARISONS else _wide(common)

    def operand(value: Any) -> Any:
        is_mask = isinstance(value, View) and value.dtype is torch.bool
        return (
            _element(value, common) if isinstance(value, (View, Number, *SYMBOLIC)) and not is_mask else value
        )

    named = {name: operand(value) for name, value in kwargs.items()}
    return graph.apply(formula, _wide(dtype), *map(operand, args), **named)


def _sample(value: Any) -> Any:
    """Something that PyTorch promotes as it does `value`."""
    if isinstance(value, View):
        return torch.empty((1,) * bool(value.sizes), dtype=value.dtype, device="meta")
    if isinstance(value, Number):
        return 1.0 if value.dtype.is_floating_point else 1
    return example(value)


def _promoted(a: Any, b: Any) -> Any:
    a, b = _sample(a), _sample(b)
    has_dims = any(isinstance(each, torch.Tensor) and each.dim() for each in (a, b))
    return torch.empty((1,) * has_dims, dtype=torch.result_type(a, b), device="meta")


# Copies and fills


@_lowers(aten.clone, aten._to_copy, prims.convert_element_type, aten.lift_fresh_copy, prims.clone)
@_lowers(prims.copy_strided)
def _copy(graph: Statements, out: View, x: View | Number, *_: Any, **_options: Any) -> None:
    # A cast that the user wrote rounds. One that only ends a decomposition need not.
    graph.write(out, convert(x, out.dtype) if graph.origin.operator == "aten._to_copy" else x)


@_lowers(aten.copy)
def _copy_of(graph: Statements, out: View, _like: View, x: Any, *_: Any) -> None:
    graph.write(out, _element(x, out.dtype))


@_lowers(aten.copy_)
def _copy_into(graph: Statements, _out: View, target: View, x: Any, *_: Any) -> View:
    if x is not target:
        graph.write(target, _apart(graph, x, target) if isinstance(x, View) else _element(x, target.dtype))
    return target


def _apart(graph: Statements, x: View, target: View) -> View:
    if x.buffer != target.buffer:
        return x
    graph.write(copy := graph.new(x.dtype, x.sizes), x)
    return copy


@_lowers(aten.view.dtype)
def _reinterpret(graph: Statements, out: View, x: View, dtype: torch.dtype) -> None:
    require(dtype.itemsize == x.dtype.itemsize and torch.bool not in (dtype, x.dtype), "dtypes of one size")
    graph.write(out, graph.apply(formulas.reinterpreted, dtype, x, dtype))


@_lowers(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided)
@_lowers(prims.empty_strided, prims.empty_permuted)
def _empty(*_: Any, **_options: Any) -> None:
    pass


@_lowers(aten.full, aten.full_like)
def _full(graph: Statements, out: View, _like: Any, value: Any, **_options: Any) -> None:
    graph.write(out, _element(value, out.dtype))


@_lowers(aten.scalar_tensor)
def _scalar(graph: Statements, out: View, value: Any, **_options: Any) -> None:
    graph.write(out, _element(value, out.dtype))


@_lowers(aten.arange.start_step)
def _arange(graph: Statements, out: View, start: Any, _end: Any, step: Any = 1, **_options: Any) -> None:
    is_whole = not out.dtype.is_floating_point or all(
        isinstance(it, (int, torch.SymInt)) for it in (start, step)
    )
    dtype = torch.int64 if is_whole else torch.float64
    position = convert(Position((1,)), dtype)
    graph.write(
        out, graph.apply(formulas.progression, dtype, position, _element(start, dtype), _element(step, dtype))
    )


@_lowers(prims.iota)
def _iota(graph: Statements, out: View, _length: Any, *, start: Any, step: Any, **_options: Any) -> None:
    _arange(graph, out, start, None, step)


def _drawn(graph: Statements, out: View, formula: Any, dtype: torch.dtype, *args: Any) -> None:
    graph.write(out, graph.apply(formula, dtype, graph.seed(), Position(out.strides), *args))


@_lowers(aten.rand, aten.rand_like)
def _rand(graph: Statements, out: View, *_: Any, **_options: Any) -> None:
    require(out.dtype in FLOATS, "a floating dtype")
    _drawn(graph, out, formulas.uniform, torch.float32, 1 - torch.finfo(out.dtype).eps / 2)


@_lowers(aten.randn, aten.randn_like)
def _randn(graph: Statements, out: View, *_: Any, **_options: Any) -> None:
    _drawn(graph, out, formulas.normal, torch.float32)


@_lowers(aten.randint.low)
def _randint(graph: Statements, out: View, low: Any, high: Any, _sizes: Any, **_options: Any) -> None:
    _drawn(graph, out, formulas.integer, torch.int64, _element(low, torch.int64), _element(high, torch.int64))


LOWERINGS[aten.randint.default] = lambda graph, out, *args, **_: _randint(graph, out, 0, *args)


@_lowers(aten.cat)
def _cat(graph: Statements, out: View, tensors: Sequence[View], dim: int = 0) -> None:
    parts, dim = [x for x in tensors if not x.is_empty], dim % len(out.sizes)
    lengths = [example(x.sizes[dim]) for x in parts]
    if (
        len(parts) == 2
        and dim == len(out.sizes) - 1
        and parts[0].sizes[dim] is parts[1].sizes[dim] is lengths[0]
    ):
        return _choose(graph, out, dim, 0, parts[0], parts[1].insert_dim(dim))
    start = 0
    graph.write_in_pieces(out)
    for x in parts:
        graph.write(out.narrow(dim, start, x.sizes[dim]), x)
        start += x.sizes[dim]


def _in_parts(x: View, dim: int, length: Any) -> View:
    return x.replace_dim(dim, (x.sizes[dim] // length, length), (x.strides[dim] * length, x.strides[dim]))


def _choose(graph: Statements, out: View, dim: int, part: Any, x: View, rest: View) -> None:
    """Writes `x` to one of the equal parts of `out`, as one formula that its readers can take in."""
    target = _in_parts(out, dim, x.sizes[dim])
    position = Position(tuple(int(at == dim) for at in range(len(target.sizes))))
    operands = [convert(each, _wide(out.dtype)) for each in (x.insert_dim(dim), rest)]
    graph.write(
        target, graph.apply(formulas.chosen, _wide(out.dtype), position, Number(part, torch.int64), *operands)
    )


@_lowers(aten.slice_scatter)
def _slice_scatter(
    graph: Statements,
    out: View,
    base: View,
    x: View,
    dim: int = 0,
    start: Any = None,
    _end: Any = None,
    step: Any = 1,
) -> None:
    dim = dim % len(out.sizes)
    start, length, size = start or 0, x.sizes[dim], out.sizes[dim]
    start = max(start + size, 0) if start < 0 else start
    is_static = all(isinstance(each, int) for each in (start, length, size)) and length > 0
    if (
        is_static
        and out is not base
        and (step == 1 or length == 1)
        and not size % length
        and not start % length
    ):
        return _choose(graph, out, dim, start // length, x, _in_parts(base, dim, length))
    _copy_into(graph, out, out, base)
    _copy_into(graph, out, out.narrow(dim, start, length, step), x)


@_lowers(aten.select_scatter)
def _select_scatter(graph: Statements, out: View, base: View, x: View, dim: int, index: Any) -> None:
    _slice_scatter(graph, out, base, x.insert_dim(dim % len(out.sizes)), dim, index)


@_lowers(aten.constant_pad_nd)
def _pad(graph: Statements, out: View, x: View, pad: Sequence[Any], value: Any = 0) -> None:
    if any(width > 0 for width in pad):
        graph.write(out, _element(value, out.dtype))
    for at in range(len(pad) // 2):
        dim, before, after = len(x.sizes) - 1 - at, pad[2 * at], pad[2 * at + 1]
        length = max(x.sizes[dim] + min(before, 0) + min(after, 0), 0)
        x, out = x.narrow(dim, max(-before, 0), length), out.narrow(dim, max(before, 0), length)
    graph.write(out, x)


# Reductions


def _reduce(graph: Statements, out: View, x: View, dims: Any, op: str, dtype: torch.dtype) -> None:
    rank = len(x.sizes)
    reduced = sorted(
        {dim % rank for dim in dims} if dims and rank else range(rank), key=lambda it: -example(x.strides[it])
    )
    kept = [dim for dim in range(rank) if dim not in reduced]
    if x.is_empty:
        return graph.write(out, Number(int(op in ("mul", "and")), out.dtype))
    x, strides = x.permute([*kept, *reduced]), (out.permute(kept) if len(out.sizes) == rank else out).strides
    target = out._replace(sizes=x.sizes, strides=(*strides, *[0] * len(reduced)))
    graph.write(target, convert(x, dtype), (op, len(reduced)))


def _reduction(op: str, on_bools: str) -> Lowering:
    def lowering(graph: Statements, out: View, x: View, dim: Any = None, *_: Any, **_options: Any) -> None:
        dims, is_bool = [dim] if isinstance(dim, int) else dim, out.dtype is torch.bool or op == on_bools
        dtype = torch.bool if is_bool else _wide(out.dtype) if out.dtype.is_floating_point else torch.int64
        require(out.dtype in DTYPES and x.dtype in DTYPES, "a common dtype")
        require(op != on_bools or dims is None or len(dims), "a dimension")
        if not out.dtype.is_floating_point and not is_bool and x.dtype.is_floating_point:
            require(out.dtype is torch.int64, "no narrow integer sum of floats")
        _reduce(graph, out, x, dims, on_bools if is_bool else op, dtype)

    return lowering


_lowers(aten.sum.dim_IntList, aten.sum.default, prims.sum)(_reduction("add", "or"))
_lowers(aten.prod.dim_int, aten.prod.default)(_reduction("mul", "and"))
_lowers(aten.amax, aten.max.default)(_reduction("max", "or"))
_lowers(aten.amin, aten.min.default)(_reduction("min", "and"))
_lowers(aten.any.default, aten.any.dim, aten.any.dims)(_reduction("or", "or"))


@_lowers(aten.mean.dim, aten.mean.default)
def _mean(graph: Statements, out: View, x: View, dim: Any = None, *_: Any, **_options: Any) -> None:
    total = graph.new(_wide(out.dtype), out.sizes)
    _reduce(graph, total, x, dim, "add", total.dtype)
    count = math.prod(x.sizes[each] for each in dim) if dim and x.sizes else math.prod(x.sizes)
    graph.write(out, graph.apply(FORMULAS["div.Tensor"], total.dtype, total, Number(count, total.dtype)))


# Gathers and scatters


def _pick(x: View, dim: int, indices: Element, wraps: bool = False) -> Pick:
    require(
        not indices.dtype.is_floating_point and indices.dtype not in (torch.bool, torch.uint8),
        "integer indices",
    )
    require(not x.is_empty, "something to index")
    return Pick(indices, x.sizes[dim], x.strides[dim], wraps)


def _advanced(x: View, indices: Sequence[View | None], wraps: bool) -> Picked:
    """`x[indices]`."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    rank = max(len(each.sizes) for each in given.values())
    aligned = [(*[1] * (rank - len(each.sizes)), *each.sizes) for each in given.values()]
    common = tuple(
        next((size for size in sizes if not is_one(size)), 1) for sizes in zip(*aligned, strict=True)
    )
    view = x.permute([dim for dim in range(len(x.sizes)) if dim not in given])
    # The indices' dimensions stay in place if they are adjacent, and otherwise come first.
    at = min(given) if max(given) - min(given) < len(given) else 0
    after, picks = len(view.sizes) - at, []
    for size in reversed(common):
        view = view.insert_dim(at, size)
    for dim, each in given.items():
        spread = each._replace(sizes=(*each.sizes, *[1] * after), strides=(*each.strides, *[0] * after))
        picks.append(_pick(x, dim, spread, wraps))
    return Picked(view, tuple(picks))


@_lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(graph: Statements, out: View, x: View, indices: Sequence[View | None]) -> None:
    graph.write(out, _advanced(x, indices, wraps=True))


@_lowers(aten.embedding)
def _embedding(graph: Statements, out: View, weight: View, indices: View, *_: Any) -> None:
    graph.write(out, _advanced(weight, [indices], wraps=False))


def _ranked(x: View) -> View:
    return x if x.sizes else x.insert_dim(0)


@_lowers(aten.index_select)
def _index_select(graph: Statements, out: View, x: View, dim: int, indices: View) -> None:
    x = _ranked(x)
    graph.write(_ranked(out), _advanced(x, [*[None] * (dim % len(x.sizes)), _ranked(indices)], wraps=False))


def _along(x: View, dim: int, indices: View) -> Picked:
    """The elements of `x` that `torch.gather` reads."""
    x, indices = _ranked(x), _ranked(indices)
    dim = dim % len(x.sizes)
    return Picked(x.replace_dim(dim, (1,), (0,))._replace(sizes=indices.sizes), (_pick(x, dim, indices),))


@_lowers(aten.gather)
def _gather(graph: Statements, out: View, x: View, dim: int, indices: View, **_options: Any) -> None:
    graph.write(_ranked(out), _along(x, dim, indices))


@_lowers(aten.flip, prims.rev)
def _flip(graph: Statements, out: View, x: View, dims: Sequence[int]) -> None:
    picks, view = [], x
    for dim in (each % len(x.sizes) for each in dims if x.sizes):
        position = Position(tuple(int(at == dim) for at in range(len(x.sizes))))
        last, back = Number(x.sizes[dim] - 1, torch.int64), Number(-1, torch.int64)
        picks.append(_pick(x, dim, graph.apply(formulas.progression, torch.int64, position, last, back)))
        view = view.replace_dim(dim, (1,), (0,))
    graph.write(out, Picked(view, tuple(picks)))


def _scatter(
    graph: Statements,
    out: View,
    base: View,
    where: Callable[[View], Picked],
    values: Any,
    combine: str | None,
) -> None:
    require(not torch.are_deterministic_algorithms_enabled(), "the freedom to scatter in any order")
    require(
        not combine or out.dtype in FLOATS or out.dtype in (torch.int32, torch.int64), "a dtype with atomics"
    )
    # Sums are gathered in float32.
    whole = graph.new(torch.float32, out.sizes) if combine and out.dtype in HALVES else out
    _copy_into(graph, whole, whole, base)
    values = _apart(graph, values, whole) if isinstance(values, View) else values
    graph.write(where(whole), _element(values, whole.dtype), combine=combine)
    _copy_into(graph, out, out, whole)


@_lowers(aten.index_put, aten._unsafe_index_put)
def _index_put(
    graph: Statements, out: View, base: View, indices: Any, values: View, accumulate: bool = False
) -> None:
    rank = len(_advanced(base, indices, True).view.sizes)
    values = (
        values.permute(range(max(len(values.sizes) - rank, 0), len(values.sizes)))
        if isinstance(values, View)
        else values
    )
    _scatter(graph, out, base, lambda x: _advanced(x, indices, True), values, "add" if accumulate else None)


def _scatter_along(combine: str | None) -> Lowering:
    def lowering(graph: Statements, out: View, base: View, dim: int, indices: View, values: Any) -> None:
        values = (
            _ranked(values)._replace(sizes=_ranked(indices).sizes) if isinstance(values, View) else values
        )
        if indices.is_empty:
            _copy_into(graph, out, out, base)
        else:
            _scatter(graph, out, base, lambda x: _along(x, dim, indices), values, combine)

    return lowering


_lowers(aten.scatter.src, aten.scatter.value)(_scatter_along(None))
_lowers(aten.scatter_add)(_scatter_along("add"))


# Products, and the rest of the library


def _streamed(graph: Statements, x: View, uses: Any) -> View:
    """The matrix, or a copy that a GPU loads faster. Its transpose shares that."""
    order = (1, 0) if example(x.strides[0]) < example(x.strides[1]) else (0, 1)
    x = x.permute(order)
    is_static = isinstance(x.sizes[1], int) and graph.is_gpu
    if is_static and (
        strides := products.streamed_strides(
            x.sizes, x.strides, x.dtype.itemsize, graph.starts_well(x), example(uses)
        )
    ):

        def copied(source: View = x) -> View:
            graph.write(copy := graph.new(source.dtype, source.sizes, strides), source)
            return copy

        x = graph.once((_streamed, x), copied)
    return x.permute(order)


@_lowers(aten.mm, aten.bmm)
def _multiply(
    graph: Statements, out: View, a: View, b: View, addend: View | None = None, factors: Any = None
) -> None:
    require(a.dtype in FLOATS and a.dtype is b.dtype is out.dtype, "floats of one dtype")
    rank, inner, wide = len(out.sizes), a.sizes[-1], _wide(out.dtype)
    if not (any(map(is_one, (*out.sizes[-2:], inner))) or inner == 0):
        if rank == 2:
            a, b = _streamed(graph, a, out.sizes[1]), _streamed(graph, b, out.sizes[0])
        _host_code.run(graph, products.multiply, out, a, b, addend and addend.expand(out.sizes), factors)
        return
    # With a vector on one side nothing is used twice, so it is a sum like any other, and fuses like one.
    total = graph.new(wide, out.sizes) if addend or factors else out
    if inner == 0:
        graph.write(total, Number(0, total.dtype))
    else:
        sides = a.insert_dim(rank - 1), b.permute([*range(rank - 2), rank - 1, rank - 2]).insert_dim(rank - 2)
        terms = graph.apply(FORMULAS["mul.Tensor"], wide, *(convert(side, wide) for side in sides))
        graph.write(total.insert_dim(rank, inner), terms, ("add", 1))
    if total is not out:
        graph.write(
            out, graph.apply(products.finished, wide, total, addend and convert(addend, wide), factors)
        )


@_lowers(aten.addmm)
def _addmm(
    graph: Statements, out: View, addend: View, a: View, b: View, *, beta: Any = 1, alpha: Any = 1
) -> None:
    require(all(isinstance(each, (int, float)) for each in (alpha, beta)) and alpha, "constant factors")
    # With a factor of 0, not even the addend's NaNs count.
    _multiply(
        graph,
        out,
        a,
        b,
        addend if beta else None,
        None if alpha == 1 == beta else (float(alpha), float(beta)),
    )


def _taken(graph: Statements, outs: Any, results: Any) -> Any:
    """The results, where they lie as eager mode's do, and else copies."""
    if not isinstance(outs, View):
        pairs = zip(outs or (), results or (), strict=False)
        return outs and [_taken(graph, out, result) for out, result in pairs]
    if results is None:
        return None
    dims = zip(outs.sizes, outs.strides, results.strides, strict=True)
    if results.dtype is outs.dtype and all(is_one(size) or ours == theirs for size, ours, theirs in dims):
        return results._replace(strides=outs.strides)
    graph.write(outs, results)
    return outs


def _of_library(function: Callable[..., Any]) -> Lowering:
    return lambda graph, outs, *args, **kwargs: _taken(
        graph, outs, _host_code.run(graph, function, *args, **kwargs)
    )


for _name in [
    "argmax",
    "avg_pool2d",
    "avg_pool2d_backward",
    "convolution",
    "convolution_backward",
    "cumsum",
    "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
]:
    _lowers(getattr(aten, _name))(_of_library(OPERATORS[f"{_name}.default"]))
_lowers(aten.argmin)(_of_library(reductions.argmin))
_lowers(aten.topk)(_of_library(reductions.topk))
_lowers(aten.sort.default, aten.sort.stable)(_of_library(reductions.sort))
_lowers(_attention.ATTEND, _attention.ATTEND_BACKWARD)(_attention.lower)
