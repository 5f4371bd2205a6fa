"""Pooling, the normalisations over channels, and other functions that are a few lines of the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..registry import implements
from ..values import builder, lengths, unwrap, wrap
from .creation import index_range
from .elementwise import choose, where
from .shapes import along, dims_of, wrap_dim


@implements(torch.Tensor.unfold, view=True)
def unfold(input: Any, dimension: int, size: int, step: int) -> Any:
    dim = wrap_dim(dimension, input.ndim)
    starts = index_range(0, int(input.size(dim)) - size + 1, step)
    return along(input, dim, starts[:, None] + index_range(size)[None, :]).movedim(dim + 1, -1)


def _windows(rank: int, input: Any, kernel_size: Any, stride: Any, padding: Any, fill: float) -> Any:
    """The last `rank` dimensions become the places of a window, and are followed by its elements."""
    sizes, steps, pads = (
        (dims_of(each) * rank)[:rank] for each in (kernel_size, stride or kernel_size, padding)
    )
    block = F.pad(input, [pad for pad in reversed(pads) for _ in range(2)], value=fill)
    for size, step in zip(sizes, steps, strict=True):
        block = unfold(block, -rank, size, step)
    return block


def _avg_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    choose("ceil_mode", ceil_mode, {False: None})
    dims, wide = list(range(-rank, 0)), input.to(torch.promote_types(input.dtype, torch.float32))
    windows = _windows(rank, wide, kernel_size, stride, padding, 0)
    counted = _windows(rank, torch.ones_like(wide), kernel_size, stride, padding, count_include_pad)
    return (windows.sum(dims) / (divisor_override or counted.sum(dims))).to(input.dtype)


def _max_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    choose("dilation", max(dims_of(dilation)), {1: None})
    choose("ceil_mode", ceil_mode, {False: None})
    choose("return_indices", return_indices, {False: None})
    least = -math.inf if input.dtype.is_floating_point else torch.iinfo(input.dtype).min
    return _windows(rank, input, kernel_size, stride, padding, least).amax(list(range(-rank, 0)))


for _rank in (1, 2, 3):
    implements(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    implements(f"max_pool{_rank}d")(functools.partial(_max_pool, _rank))


def _over_channels(
    input: Any, dims: Sequence[int], statistics: Any, weight: Any, bias: Any, eps: Any, from_input: bool
) -> Any:
    """`statistics` are the running mean and variance, which a block could not update."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    per_channel = (None, slice(None)) + (None,) * (input.ndim - 2)
    if from_input:
        choose("running_mean", None if statistics[0] is None else "a block", {None: None})
        variance, mean = torch.var_mean(wide, list(dims), correction=0, keepdim=True)
    else:
        mean, variance = (each[per_channel].to(wide.dtype) for each in statistics)
    result = (wide - mean) * (variance + eps).rsqrt()
    result = result if weight is None else result * weight[per_channel]
    return (result if bias is None else result + bias[per_channel]).to(input.dtype)


@implements(F.batch_norm)
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    dims = [0, *range(2, input.ndim)]
    return _over_channels(input, dims, (running_mean, running_var), weight, bias, eps, training)


@implements(F.instance_norm)
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    dims = range(2, input.ndim)
    return _over_channels(input, dims, (running_mean, running_var), weight, bias, eps, use_input_stats)


@implements("renorm")
def renorm(input: Any, p: Any, dim: int, maxnorm: Any) -> Any:
    others = [each for each in range(input.ndim) if each != wrap_dim(dim, input.ndim)]
    norms = input.norm(p, others, keepdim=True)
    return input * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1.0)


@implements("cdist")
def cdist(x1: Any, x2: Any, p: Any = 2.0, compute_mode: str = "") -> Any:
    return (x1[..., :, None, :] - x2[..., None, :, :]).norm(p, -1)


def _trapezoids(y: Any, x: Any, dx: Any, dim: int) -> Any:
    if x is not None and x.ndim == 1:
        x = x[(slice(None),) + (None,) * (y.ndim - 1 - wrap_dim(dim, y.ndim))]
    widths = dx if x is None else x.diff(dim=wrap_dim(dim, y.ndim) - y.ndim)
    return (along(y, dim, slice(1, None)) + along(y, dim, slice(None, -1))) / 2 * widths


@implements("trapezoid", "trapz")
def trapezoid(y: Any, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Any:
    return _trapezoids(y, x, dx, dim).sum(dim)


@implements("cumulative_trapezoid")
def cumulative_trapezoid(y: Any, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Any:
    return _trapezoids(y, x, dx, dim).cumsum(dim)


@implements("fake_quantize_per_tensor_affine")
def fake_quantize(input: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    levels = ((input.float() * (1 / scale)).round() + zero_point).clamp(quant_min, quant_max)
    return ((levels - zero_point) * scale).to(input.dtype)


@implements("histc")
def histc(input: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    if min == max:
        min, max = input.amin(), input.amax()
        min, max = where(min == max, min - 1, min), where(min == max, max + 1, max)
    values = input.flatten()
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    hits = (places[:, None] == index_range(bins)[None, :]) & (values <= max)[:, None]
    return hits.sum(0, dtype=torch.int32).to(input.dtype)


@implements("unravel_index")
def unravel_index(indices: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    sizes = dims_of(shape)
    return tuple(indices.long() // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes))


@implements("sum_to_size")
def sum_to_size(input: Any, *size: Any) -> Any:
    sizes = list(map(wrap, lengths(size)))
    leading = input.ndim - len(sizes)
    dims = [
        *range(leading),
        *(leading + dim for dim, each in enumerate(sizes) if builder().example(unwrap(each)) == 1),
    ]
    return input.sum(dims, keepdim=True)[(0,) * leading] if dims else input
