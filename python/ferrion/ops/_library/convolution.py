"""Convolutions of any rank, as matrix products whose right side is gathered from the image on the fly.

A transposed convolution is the gradient of a plain one, so two kernels serve both, forward and backward.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .common import (
    Block,
    ProductKernel,
    Shape,
    empty_image,
    is_channels_last,
    operator,
    per_dim,
    require_floats,
    size_class,
    widen,
    widened,
)
from .elementwise import copy, fill, reshape
from .products import multiply_batches
from .reductions import add_up

_SETTINGS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_PARALLEL_RESULTS = {"cpu": 1 << 14, "cuda": 1 << 22}
"""The weights' gradient is summed in parts of the batch until there are this many results."""


class _Window(NamedTuple):
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def is_one_pixel(self) -> bool:
        return max(self.size + self.stride) == 1 and not any(self.padding)


def _unravel(flat: Block, sizes: Sequence[Any]) -> list[Block]:
    """The coordinates in a grid whose first size is left open."""
    coordinates = []
    for size in sizes[::-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *coordinates[::-1]]


def _patches(
    x: Any, image: Any, first: Any, taps: Any, pixels: Any, grid: Any, window: Any, spread: Any
) -> Block:
    """The block `[taps, pixels]` of the unfolded image, where taps run over the channels from `first` and
    over the window. With `spread`, a transposed convolution's strides, each tap is followed backwards.
    """
    channel, *offsets = _unravel(taps.index, window.size)
    index, is_inside = [image, (first + channel)[:, None]], None
    for dim, pixel in enumerate(_unravel(pixels.index, grid[1:])):
        reach = (offsets[dim] * window.dilation[dim] - window.padding[dim])[:, None]
        if spread is None:
            at = (pixel * window.stride[dim])[None, :] + reach
            fits = at >= 0
        else:
            at = pixel[None, :] - reach
            at, fits = at // spread[dim], (at >= 0) & (at % spread[dim] == 0)
        fits = fits & (at < x.size(2 + dim))
        is_inside = fits if is_inside is None else is_inside & fits
        index.append(at)
    return hl.load(x, index, extra_mask=is_inside)


@ProductKernel
def _slide(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    grid: Any,
    window: Any,
    spread: hl.constexpr,
    _class: hl.constexpr,
) -> None:
    channels = x.size(1) // weight.size(0)
    for images, groups, filters, pixels in hl.tile(out.size(), block_size=[1, 1, None, None]):
        image, group = images.begin, groups.begin
        product = hl.zeros([filters, pixels], widened(out.dtype))
        for taps in hl.tile(weight.size(2)):
            patches = _patches(x, image, group * channels, taps, pixels, grid, window, spread)
            product = hl.dot(weight[group, filters, taps], patches, acc=product)
        out[image, group, filters, pixels] = (
            product if bias is None else product + widen(bias[group, filters])[:, None]
        )


@ProductKernel
def _correlate(out: Tensor, grad: Tensor, x: Tensor, grid: Any, window: Any, _class: hl.constexpr) -> None:
    channels, share = x.size(1) // out.size(1), -(-x.size(0) // out.size(0))
    for parts, groups, filters, taps in hl.tile(out.size(), block_size=[1, 1, None, None]):
        part, group = parts.begin, groups.begin
        product = hl.zeros([filters, taps], widened(x.dtype))
        for image in range(part * share, min((part + 1) * share, x.size(0))):
            for pixels in hl.tile(grad.size(3)):
                patches = _patches(x, image, group * channels, taps, pixels, grid, window, None)
                product = hl.dot(grad[image, group, filters, pixels], patches.T, acc=product)
        out[part, group, filters, taps] = product


def _convolve(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: _Window,
    groups: int,
    transposed: bool,
) -> Tensor:
    if not out.numel() or not x.numel():
        return fill(out, 0)
    images, filters, pixels = out.size(0), out.size(1) // groups, math.prod(out.shape[2:])
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2)
    weight = reshape(weight, groups, filters, -1)
    classes = size_class(images, filters, pixels, weight.size(2))
    if groups == 1 and window.is_one_pixel() and x.shape[2:] == out.shape[2:]:
        addend = None if bias is None else bias.view(1, -1, 1)
        multiply = multiply_batches.like(x, _SETTINGS)
        multiply(out.view(images, filters, pixels), weight, reshape(x, images, -1, pixels), addend, classes)
    else:
        target, bias = (
            out.view(images, groups, filters, pixels),
            None if bias is None else bias.view(groups, -1),
        )
        spread = window.stride if transposed else None
        _slide.like(x, _SETTINGS)(target, x, weight, bias, tuple(out.shape[2:]), window, spread, classes)
    return out


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, window: _Window, groups: int) -> Tensor:
    out = weight.new_empty(weight.shape)
    if not grad.numel() or not x.numel():
        return fill(out, 0)
    images, filters = x.size(0), weight.size(0) // groups
    parts = min(images, max(_PARALLEL_RESULTS[x.device.type] // out.numel(), 1))
    sums = out if parts == 1 else out.new_empty((parts, out.numel()), dtype=widened(out.dtype))
    target, flat = sums.view(parts, groups, filters, -1), reshape(grad, images, groups, filters, -1)
    classes = size_class(parts, filters, target.size(3), flat.size(3))
    _correlate.like(x, _SETTINGS)(target, flat, x, tuple(grad.shape[2:]), window, classes)
    if parts > 1:
        add_up(lambda part: part, (out,), (sums,), (0,))
    return out


def _geometry(
    x: Tensor, weight: Tensor, options: Sequence[Sequence[int]], transposed: bool, groups: int
) -> tuple[_Window, Shape]:
    """Checks the arguments. Gives the window and the result's shape."""
    rank = weight.dim() - 2
    require(1 <= rank <= 3 and x.dim() == weight.dim(), "a batch of images of the weights' rank")
    stride, padding, dilation, extra = (per_dim(option, rank) for option in options)
    window = _Window(tuple(weight.shape[2:]), stride, padding, dilation)
    require(
        min(*stride, *dilation, groups, *weight.shape) > 0 and min(padding + extra) >= 0, "positive sizes"
    )
    inputs = weight.size(0) if transposed else weight.size(1) * groups
    require(weight.size(0) % groups == 0 and x.size(1) == inputs, "channels that match the weights")
    grid = []
    for length, size, step, pad, gap, more in zip(x.shape[2:], *window, extra, strict=True):
        reach = gap * (size - 1) + 1
        require(length and (not transposed or more < max(step, gap)), "pixels, and a small output padding")
        grid.append(
            (length - 1) * step - 2 * pad + reach + more
            if transposed
            else (length + 2 * pad - reach) // step + 1
        )
    require(min(grid) > 0, "an image no smaller than the window")
    return window, (x.size(0), weight.size(1) * groups if transposed else weight.size(0), *grid)


@operator("convolution.default")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    require_floats(input, weight, bias)
    window, shape = _geometry(input, weight, (stride, padding, dilation, output_padding), transposed, groups)
    require(bias is None or bias.shape == (shape[1],), "a bias for each filter")
    out = empty_image(input, shape, is_channels_last(input) or is_channels_last(weight))
    return _convolve(out, input, weight, bias, window, groups, transposed)


@operator("convolution_backward.default")
def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    require_floats(grad_output, input, weight)
    window, shape = _geometry(input, weight, (stride, padding, dilation, output_padding), transposed, groups)
    require(grad_output.shape == shape, "a gradient like the result")
    channels_last = is_channels_last(input) or is_channels_last(weight)
    grad_input = grad_weight = grad_bias = None
    if output_mask[0]:
        grad_input = empty_image(input, input.shape, channels_last)
        _convolve(grad_input, grad_output, weight, None, window, groups, not transposed)
    if output_mask[1]:
        small, large = (input, grad_output) if transposed else (grad_output, input)
        grad_weight = _weight_gradient(small, large, weight, window, groups)
        if channels_last:
            grad_weight = copy(empty_image(weight, weight.shape, True), grad_weight)
    if output_mask[2]:
        grad_bias = input.new_empty(shape[1])
        add_up(lambda grad: grad, (grad_bias,), (grad_output,), (0, *range(2, len(shape))))
    return grad_input, grad_weight, grad_bias
