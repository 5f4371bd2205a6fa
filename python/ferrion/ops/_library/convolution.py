"""Convolutions of any rank, as matrix products with one side gathered from the image on the fly.

A transposed convolution is the gradient of a plain one, so the same kernels serve both, forward and backward.
Where the channels come in whole runs, they are laid last and gathered as rows. Other images are unfolded
first if they are small and their convolution is plain, and else gathered element by element.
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
    Constant,
    ProductKernel,
    Shape,
    dynamic,
    empty_image,
    is_channels_last,
    operator,
    per_dim,
    require_floats,
    widen,
    widened,
)
from .copies import constant_pad_nd
from .elementwise import copy, fill, reshape
from .products import multiply_batches
from .reductions import add_up

_SETTINGS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_RUNS = (64, 32, 16)
_MOST_UNFOLDED = 1 << 28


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


def _ravel(flat: Block, coordinates: Sequence[Block], sizes: Sequence[Any]) -> Block:
    for coordinate, size in zip(coordinates, sizes, strict=True):
        flat = flat * size + coordinate
    return flat


def _sources(centres: Any, offsets: Any, extents: Any, window: Any, spread: Any) -> tuple[list[Block], Block]:
    """The coordinates that taps read, and whether they lie in the image. With `spread`, a transposed
    convolution's strides, each tap is followed backwards.
    """
    index, is_inside = [], None
    for dim, centre in enumerate(centres):
        reach = offsets[dim] * window.dilation[dim] - window.padding[dim]
        if spread is None:
            at = centre * window.stride[dim] + reach
            fits = at >= 0
        else:
            at = centre - reach
            at, fits = at // spread[dim], (at >= 0) & (at % spread[dim] == 0)
        fits = fits & (at < extents[dim])
        is_inside = fits if is_inside is None else is_inside & fits
        index.append(at)
    return index, is_inside


def _patches(
    x: Any, image: Any, first: Any, taps: Any, pixels: Any, grid: Any, window: Any, spread: Any
) -> Block:
    """The block `[taps, pixels]` of the unfolded image, where taps run over the channels from `first` and
    over the window.
    """
    channel, *offsets = _unravel(taps.index, window.size)
    centres = [pixel[None, :] for pixel in _unravel(pixels.index, grid[1:])]
    index, is_inside = _sources(centres, [each[:, None] for each in offsets], x.shape[2:], window, spread)
    return hl.load(x, [image, (first + channel)[:, None], *index], extra_mask=is_inside)


@ProductKernel
def _slide(
    out: Tensor, x: Tensor, weight: Tensor, bias: Any, grid: Any, window: Any, spread: hl.constexpr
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
def _correlate(out: Tensor, grad: Tensor, x: Tensor, grid: Any, window: Any) -> None:
    channels = x.size(1) // out.size(0)
    for groups, filters, taps in hl.tile(out.size(), block_size=[1, None, None]):
        group, product = groups.begin, hl.zeros([filters, taps], widened(x.dtype))
        for image in range(x.size(0)):
            for pixels in hl.tile(grad.size(3)):
                patches = _patches(x, image, group * channels, taps, pixels, grid, window, None)
                product = hl.dot(grad[image, group, filters, pixels], patches.T, acc=product)
        out[group, filters, taps] = product


@ProductKernel
def _correlate_unfolded(out: Tensor, grad: Tensor, patches: Tensor) -> None:
    for filters, taps in hl.tile(out.size()):
        product = hl.zeros([filters, taps], widened(out.dtype))
        for image in range(grad.size(0)):
            for pixels in hl.tile(grad.size(2)):
                product = hl.dot(grad[image, filters, pixels], patches[image, taps, pixels].T, acc=product)
        out[filters, taps] = product


@dynamic
def _tabulate(out: Tensor, grid: Any, extents: Any, window: Constant, spread: hl.constexpr) -> None:
    for pixels in hl.tile(out.size(1)):
        image, *centres = _unravel(pixels.index, grid)
        for tap in range(out.size(0)):
            index, is_inside = _sources(centres, _unravel(tap, window.size[1:]), extents, window, spread)
            out[tap, pixels] = torch.where(is_inside, _ravel(image, index, extents), -1)


def _table(x: Tensor, grid: Shape, window: _Window, spread: Shape | None) -> Tensor:
    """The pixel of `x` that each tap reads for each pixel of `grid`, counted through the batch, or -1."""
    dtype = torch.int32 if x.numel() < 1 << 31 else torch.int64
    out = x.new_empty((math.prod(window.size), x.size(0) * math.prod(grid)), dtype=dtype)
    _tabulate(out, grid, tuple(x.shape[2:]), window, spread)
    return out


def _rows(x: Any, rows: Block, group: Any, run: Any) -> Block:
    """`x` is `[pixels, groups, runs, channels of a run]`."""
    return hl.load(x, [rows, group, run, slice(None)], extra_mask=(rows >= 0)[:, None])


@ProductKernel
def _slide_rows(out: Tensor, x: Tensor, table: Tensor, weight: Tensor, bias: Any) -> None:
    hl.specialize(x.size(3))
    for groups, pixels, filters in hl.tile(out.size(), block_size=[1, None, None]):
        group, runs = groups.begin, x.size(2)
        product = hl.zeros([pixels, filters], widened(out.dtype))
        for turn in range(weight.size(2)):
            patches = _rows(x, table[turn // runs, pixels], group, turn % runs)
            product = hl.dot(patches, weight[group, filters, turn, :].T, acc=product)
        out[group, pixels, filters] = product if bias is None else product + widen(bias[group, filters])


@ProductKernel
def _correlate_rows(out: Tensor, grad: Tensor, x: Tensor, table: Tensor) -> None:
    run = hl.specialize(x.size(3))
    for groups, turns, filters in hl.tile(out.shape[:3], block_size=[1, 1, None]):
        group, turn, runs = groups.begin, turns.begin, x.size(2)
        product = hl.zeros([filters, run], widened(out.dtype))
        for pixels in hl.tile(grad.size(0)):
            patches = _rows(x, table[turn // runs, pixels], group, turn % runs)
            product = hl.dot(grad[pixels, group, filters].T, patches, acc=product)
        out[group, turn, filters, :] = product


def _run_of(channels: int) -> int:
    """How many channels are multiplied at a time, or 0 if they do not come in runs."""
    return next((run for run in _RUNS if channels % run == 0), 0)


def _channels_last(x: Tensor, dim: int = 1) -> Tensor:
    moved = x.movedim(dim, -1)
    return moved if moved.is_contiguous() else copy(x.new_empty(moved.shape), moved)


def _with_aligned_rows(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((*shape[:-1], shape[-1] + -shape[-1] % 8))[..., : shape[-1]]


def _can_unfold(x: Tensor, grid: Shape, window: _Window, groups: int) -> bool:
    return groups == 1 and math.prod((*x.shape[:2], *window.size, *grid)) <= _MOST_UNFOLDED


def _unfolded(x: Tensor, grid: Shape, window: _Window) -> Tensor:
    """`[images, channels and taps, pixels]`."""
    if any(window.padding):
        x = constant_pad_nd(x, [width for width in window.padding[::-1] for _ in range(2)])
    taps, pixels = (
        map(math.prod, zip(steps, x.stride()[2:], strict=True)) for steps in (window.dilation, window.stride)
    )
    patches = x.as_strided((*x.shape[:2], *window.size, *grid), (*x.stride()[:2], *taps, *pixels))
    out = _with_aligned_rows(x, x.size(0), x.size(1) * math.prod(window.size), math.prod(grid))
    copy(out.view(patches.shape), patches)
    return out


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
    weight, bias = torch.unflatten(weight, 0, (groups, -1)), None if bias is None else bias.view(groups, -1)
    weight, spread = (weight.transpose(1, 2), window.stride) if transposed else (weight, None)
    target, grid = out.view(images, groups, filters, pixels), tuple(out.shape[2:])
    if groups == 1 and window.is_one_pixel() and x.shape[2:] == grid:
        a, b = reshape(weight, 1, filters, -1), reshape(x, images, -1, pixels)
        multiply_batches.like(x, _SETTINGS)(target[:, 0], a, b, None if bias is None else bias[0])
    elif run := _run_of(weight.size(2)):
        rows = _channels_last(x).view(-1, groups, weight.size(2) // run, run)
        weight = _channels_last(weight, 2).view(groups, filters, -1, run)
        last = out.movedim(1, -1)
        result = last if last.is_contiguous() else out.new_empty(last.shape)
        target, table = result.view(-1, groups, filters).transpose(0, 1), _table(x, grid, window, spread)
        _slide_rows.like(x, _SETTINGS)(target, rows, table, weight, bias)
        if result is not last:
            copy(last, result)
    elif not transposed and _can_unfold(x, grid, window, groups):
        a = _with_aligned_rows(x, 1, filters, weight.numel() // filters)
        copy(a.view(weight.shape), weight)
        b = _unfolded(x, grid, window)
        multiply_batches.like(x, _SETTINGS)(target[:, 0], a, b, None if bias is None else bias[0])
    else:
        weight = reshape(weight, groups, filters, -1)
        _slide.like(x, _SETTINGS)(target, x, weight, bias, grid, window, spread)
    return out


def _weight_gradient(out: Tensor, grad: Tensor, x: Tensor, window: _Window, groups: int) -> Tensor:
    if not grad.numel() or not x.numel():
        return fill(out, 0)
    filters, channels, grid = out.size(0) // groups, out.size(1), tuple(grad.shape[2:])
    run = 128 if channels % 128 == 0 else _run_of(channels)
    laid = out.movedim(1, -1) if run else out
    sums = laid if laid.is_contiguous() else out.new_empty(laid.shape)
    if run:
        slopes = _channels_last(grad).view(-1, groups, filters)
        rows, table = _channels_last(x).view(-1, groups, channels // run, run), _table(x, grid, window, None)
        target = sums.view(groups, filters, -1, run).transpose(1, 2)
        _correlate_rows.like(x, _SETTINGS)(target, slopes, rows, table)
    elif _can_unfold(x, grid, window, groups):
        slopes, patches = reshape(grad, x.size(0), filters, -1), _unfolded(x, grid, window)
        _correlate_unfolded.like(x, _SETTINGS)(sums.view(filters, -1), slopes, patches)
    else:
        slopes = reshape(grad, x.size(0), groups, filters, -1)
        _correlate.like(x, _SETTINGS)(sums.view(groups, filters, -1), slopes, x, grid, window)
    if sums is not laid:
        copy(laid, sums)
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
    if all(output_mask[:2]) and _run_of(weight.size(1)) and not window.is_one_pixel():
        # Both gradients read it so.
        grad_output = _channels_last(grad_output).movedim(-1, 1)
    if output_mask[0]:
        grad_input = empty_image(input, input.shape, channels_last)
        _convolve(grad_input, grad_output, weight, None, window, groups, not transposed)
    if output_mask[1]:
        small, large = (input, grad_output) if transposed else (grad_output, input)
        grad_weight = empty_image(weight, weight.shape, channels_last)
        _weight_gradient(grad_weight, small, large, window, groups)
    if output_mask[2]:
        grad_bias = input.new_empty(shape[1])
        add_up(lambda grad: grad, (grad_bias,), (grad_output,), (0, *range(2, len(shape))))
    return grad_input, grad_weight, grad_bias
