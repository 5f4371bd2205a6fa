"""Pooling over two dimensions. A pixel gathers its gradient from the windows that reach it."""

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

Pair = int | Sequence[int]


class _Axis(NamedTuple):
    """The windows along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int
    overlap: int
    """How many windows reach one pixel at most."""


def _start(windows: Block, axis: Any) -> Block:
    return windows * axis.stride - axis.padding


def _reaching(pixels: Any, axis: Any, back: Any) -> Block:
    """The last window that starts at or before each pixel, or one that lies `back` before it."""
    return (pixels.index + axis.padding) // axis.stride - back


def _within(x: Any, rows: Block, columns: Block) -> Block:
    return ((rows >= 0) & (rows < x.size(2)))[:, None] & ((columns >= 0) & (columns < x.size(3)))[None, :]


def _read(x: Any, tiles: Any, rows: Block, columns: Block, mask: Block) -> Block:
    return hl.load(x, [tiles[0], tiles[1], rows, columns], extra_mask=mask[None, None, :, :])


@dynamic
def _maximum(out: Tensor, places: Tensor, x: Tensor, down: Constant, across: Constant) -> None:
    for tiles in hl.tile(out.size()):
        best = hl.full(tiles, -math.inf, widened(x.dtype))
        place = hl.full(tiles, -1, torch.int32)
        for row in range(down.size):
            for column in range(across.size):
                rows = _start(tiles[2].index, down) + row * down.dilation
                columns = _start(tiles[3].index, across) + column * across.dilation
                inside = _within(x, rows, columns)
                value = widen(_read(x, tiles, rows, columns, inside))
                wins = inside[None, None, :, :] & ((value > best) | torch.isnan(value) | (place < 0))
                here = (rows[:, None] * x.size(3) + columns[None, :]).to(torch.int32)
                best, place = torch.where(wins, value, best), torch.where(wins, here[None, None, :, :], place)
        out[tiles] = best
        places[tiles] = place


@dynamic
def _maximum_gradient(out: Tensor, grad: Tensor, places: Tensor, down: Constant, across: Constant) -> None:
    for tiles in hl.tile(out.size()):
        total = hl.zeros(tiles, widened(out.dtype))
        here = (tiles[2].index[:, None] * out.size(3) + tiles[3].index[None, :])[None, None, :, :]
        for row in range(down.overlap):
            for column in range(across.overlap):
                rows, columns = _reaching(tiles[2], down, row), _reaching(tiles[3], across, column)
                inside = _within(grad, rows, columns)
                won = _read(places, tiles, rows, columns, inside) == here
                total = total + torch.where(won, widen(_read(grad, tiles, rows, columns, inside)), 0)
        out[tiles] = total


def _length(windows: Block, axis: Any, extent: Any, counts_padding: bool) -> Block:
    start = _start(windows, axis)
    if counts_padding:
        return torch.clamp(start + axis.size, max=extent + axis.padding) - start
    return torch.clamp(start + axis.size, max=extent) - torch.clamp(start, min=0)


def _area(image: Any, rows: Block, columns: Block, down: Any, across: Any, divisor: Any) -> Block:
    """`divisor` is a number, or says whether the padding counts."""
    if not isinstance(divisor, str):
        return divisor
    height = _length(rows, down, image.size(2), divisor == "padded")
    width = _length(columns, across, image.size(3), divisor == "padded")
    return torch.clamp(height[:, None] * width[None, :], min=1)[None, None, :, :]


@dynamic
def _average(out: Tensor, x: Tensor, down: Constant, across: Constant, divisor: Any) -> None:
    for tiles in hl.tile(out.size()):
        total = hl.zeros(tiles, widened(x.dtype))
        for row in range(down.size):
            for column in range(across.size):
                rows, columns = _start(tiles[2].index, down) + row, _start(tiles[3].index, across) + column
                total = total + widen(_read(x, tiles, rows, columns, _within(x, rows, columns)))
        out[tiles] = total / _area(x, tiles[2].index, tiles[3].index, down, across, divisor)


@dynamic
def _average_gradient(out: Tensor, grad: Tensor, down: Constant, across: Constant, divisor: Any) -> None:
    for tiles in hl.tile(out.size()):
        total = hl.zeros(tiles, widened(out.dtype))
        for row in range(down.overlap):
            for column in range(across.overlap):
                rows, columns = _reaching(tiles[2], down, row), _reaching(tiles[3], across, column)
                covers = (tiles[2].index < _start(rows, down) + down.size)[:, None] & (
                    tiles[3].index < _start(columns, across) + across.size
                )[None, :]
                share = widen(_read(grad, tiles, rows, columns, covers & _within(grad, rows, columns)))
                total = total + share / _area(out, rows, columns, down, across, divisor)
        out[tiles] = total


def _windows(
    x: Tensor, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> tuple[list[_Axis], Shape]:
    """Checks the arguments. Gives the two axes and the result's shape."""
    require_floats(x)
    require(x.dim() in (3, 4) and math.prod(x.shape[-3:]) > 0 and math.prod(x.shape[-2:]) < 1 << 31, "images")
    stride = size if stride is None or (not isinstance(stride, int) and not stride) else stride
    options = [per_dim(option, 2) for option in (size, stride, padding, dilation)]
    axes, grid = [], []
    for length, taps, step, pad, gap in zip(x.shape[-2:], *options, strict=True):
        require(min(taps, step, gap) > 0 and 0 <= pad <= taps // 2, "a window at least twice the padding")
        reach = gap * (taps - 1) + 1
        count = (length + 2 * pad - reach + (step - 1 if ceil_mode else 0)) // step + 1
        grid.append(count - 1 if ceil_mode and (count - 1) * step >= length + pad else count)
        require(grid[-1] > 0 and (not pad or gap <= length), "windows that each hold a pixel")
        axes.append(_Axis(taps, step, pad, gap, -(-reach // step)))
    return axes, (*x.shape[:-2], *grid)


def _new(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return empty_image(x, shape, is_channels_last(x), dtype)


def _run(kernel: Any, tensors: Sequence[Tensor], *options: Any) -> None:
    if tensors[0].numel():
        batches = [x if x.dim() == 4 else x[None] for x in tensors]
        kernel(*batches, *options)


@operator("max_pool2d_with_indices.default")
def max_pool(
    self: Tensor,
    kernel_size: Pair,
    stride: Pair = (),
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    axes, shape = _windows(self, kernel_size, stride, padding, dilation, ceil_mode)
    out, places = _new(self, shape), _new(self, shape, torch.int64)
    _run(_maximum, (out, places, self), *axes)
    return out, places


@operator("max_pool2d_with_indices_backward.default")
def max_pool_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    axes, shape = _windows(self, kernel_size, stride, padding, dilation, ceil_mode)
    require_floats(self, grad_output)
    require(grad_output.shape == shape == indices.shape and indices.dtype is torch.int64, "matching shapes")
    out = _new(self, self.shape)
    _run(_maximum_gradient, (out, grad_output, indices), *axes)
    return out


def _divisor(count_include_pad: bool, divisor_override: int | None) -> int | str:
    require(divisor_override != 0, "a divisor other than 0")
    return divisor_override or ("padded" if count_include_pad else "pixels")


@operator("avg_pool2d.default")
def avg_pool(
    self: Tensor,
    kernel_size: Pair,
    stride: Pair = (),
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    axes, shape = _windows(self, kernel_size, stride, padding, 1, ceil_mode)
    out = _new(self, shape)
    _run(_average, (out, self), *axes, _divisor(count_include_pad, divisor_override))
    return out


@operator("avg_pool2d_backward.default")
def avg_pool_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    axes, shape = _windows(self, kernel_size, stride, padding, 1, ceil_mode)
    require_floats(self, grad_output)
    require(grad_output.shape == shape, "a gradient like the result")
    out = _new(self, self.shape)
    _run(_average_gradient, (out, grad_output), *axes, _divisor(count_include_pad, divisor_override))
    return out
