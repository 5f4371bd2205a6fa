"""Softmax, layer normalisation and batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._declined import require
from .common import (
    FLOATS,
    HALVES,
    Block,
    empty_image,
    is_channels_last,
    operator,
    require_floats,
    widen,
    widened,
)
from .elementwise import Formula, apply, copy, fill, reshape
from .reductions import add_up, along, along_dim

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


# These formulas take blocks, and in a compiled graph whole tensors.


def _shifted(x: Block, dim: int) -> Block:
    x = widen(x)
    return x - x.amax(dim, keepdim=True)


def softmax_of(x: Block, dim: int = 1) -> Block:
    weights = torch.exp(_shifted(x, dim))
    return weights * (1 / weights.sum(dim, keepdim=True))


def safe_softmax_of(x: Block, dim: int = 1) -> Block:
    return torch.where(widen(x).amax(dim, keepdim=True) == -math.inf, 0, softmax_of(x, dim))


def log_softmax_of(x: Block, dim: int = 1) -> Block:
    shifted = _shifted(x, dim)
    return shifted - torch.log(torch.exp(shifted).sum(dim, keepdim=True))


def softmax_gradient(grad: Block, y: Block, dim: int = 1) -> Block:
    grad, y = widen(grad), widen(y)
    return y * (grad - (grad * y).sum(dim, keepdim=True))


def log_softmax_gradient(grad: Block, y: Block, dim: int = 1) -> Block:
    return widen(grad) - torch.exp(widen(y)) * widen(grad).sum(dim, keepdim=True)


def _forward(formula: Formula, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require_floats(x)
    require(not half_to_float or (x.is_cuda and x.dtype is torch.float16), "float16 on a GPU, to widen it")
    return along_dim(formula, dim, torch.float32 if half_to_float else x.dtype, x)


def _backward(formula: Formula, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    require_floats(grad, y)
    narrows = grad.is_cuda and (grad.dtype, dtype) == (torch.float32, torch.float16)
    require(grad.shape == y.shape and (dtype is grad.dtype or narrows), "a gradient like the result")
    return along_dim(formula, dim, dtype, grad, y)


@operator("_softmax.default")
def softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _forward(softmax_of, self, dim, half_to_float)


@operator("_log_softmax.default")
def log_softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _forward(log_softmax_of, self, dim, half_to_float)


@operator("_safe_softmax.default")
def safe_softmax(self: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if dtype not in (None, self.dtype):
        self = copy(self.new_empty(self.shape, dtype=dtype), self)
    return _forward(safe_softmax_of, self, dim, False)


@operator("_softmax_backward_data.default")
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return _backward(softmax_gradient, grad_output, output, dim, input_dtype)


@operator("_log_softmax_backward_data.default")
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return _backward(log_softmax_gradient, grad_output, output, dim, input_dtype)


def _affine(x: Block, weight: Block, bias: Block = None) -> Block:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Checks the parameters, which may be float32 beside an input of 16 bits."""
    given = [each for each in parameters if each is not None]
    require(x.dtype in FLOATS, "a floating dtype")
    if given:
        require_floats(*given)
        is_mixed = x.dtype in HALVES and given[0].dtype is torch.float32
        require(
            given[0].device == x.device and (is_mixed or given[0].dtype is x.dtype), "matching parameters"
        )
    return widened(x.dtype) if x.is_cuda else (given or [x])[0].dtype


def _rows(x: Tensor, normalized_shape: Sequence[int], *parameters: Tensor | None) -> tuple[int, int]:
    shape = tuple(normalized_shape)
    require(shape and x.shape[-len(shape) :] == shape, "an input that ends in the normalised shape")
    for each in parameters:
        require(each is None or each.shape == shape, "parameters of the normalised shape")
        require(each is None or x.is_cpu or each.dtype is x.dtype, "parameters of the input's dtype")
    return math.prod(x.shape[: -len(shape)]), math.prod(shape)


def _as_row(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else reshape(parameter, 1, -1)


def layer_norm_of(
    x: Block, weight: Block, bias: Block, eps: Block, dims: Any = 1
) -> tuple[Block, Block, Block]:
    x = widen(x)
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    rstd = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    return _affine(centred * rstd, weight, bias), mean, rstd


@operator("native_layer_norm.default")
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = _rows(input, normalized_shape, weight, bias)
    dtype, rank = _statistics_dtype(input, weight, bias), len(normalized_shape)
    shape = (*input.shape[:-rank], *[1] * rank)
    out, mean, rstd = input.new_empty(input.shape), *(input.new_empty(shape, dtype=dtype) for _ in range(2))
    if not width:
        return out, fill(mean, 0), fill(rstd, math.nan)
    if rows:
        outs = out.view(rows, width), mean.view(rows, 1), rstd.view(rows, 1)
        along(layer_norm_of, outs, reshape(input, rows, width), _as_row(weight), _as_row(bias), float(eps))
    return out, mean, rstd


def layer_norm_gradient(
    grad: Block, x: Block, mean: Block, rstd: Block, weight: Block, dims: Any = 1
) -> Block:
    grad, unit = _affine(widen(grad), weight), (widen(x) - mean) * rstd
    return (grad - grad.mean(dims, keepdim=True) - unit * (grad * unit).mean(dims, keepdim=True)) * rstd


def parameter_terms(grad: Block, x: Block, mean: Block, rstd: Block) -> tuple[Block, Block]:
    return widen(grad) * (widen(x) - mean) * rstd, grad


@operator("native_layer_norm_backward.default")
def layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> Gradients:
    rows, width = _rows(input, normalized_shape, weight, bias)
    require_floats(grad_out, input)
    _statistics_dtype(input, weight, bias)
    require(grad_out.shape == input.shape and mean.numel() == rstd.numel() == rows, "matching shapes")
    require(weight is not None or not output_mask[1], "a weight to differentiate")
    require(bias is not None or not output_mask[2], "a bias to differentiate")
    operands = [reshape(x, rows, width) for x in (grad_out, input)] + [
        reshape(x, rows, 1) for x in (mean, rstd)
    ]
    grad_input = input.new_empty(input.shape) if output_mask[0] else None
    if grad_input is not None and rows and width:
        along(layer_norm_gradient, (grad_input.view(rows, width),), *operands, _as_row(weight))
    parameter = weight if weight is not None else bias
    if parameter is None or not any(output_mask[1:]):
        return grad_input, None, None
    sums = [parameter.new_empty(parameter.shape) for _ in range(2)]
    add_up(parameter_terms, sums, operands, (0,))
    return grad_input, sums[0] if output_mask[1] else None, sums[1] if output_mask[2] else None


class _Channels:
    """Lays vectors along dimension 1 of an input, and sums over its other dimensions."""

    def __init__(self, x: Tensor, *vectors: Tensor | None) -> None:
        require(x.dim() >= 2 and x.numel(), "a batch of channels that is not empty")
        require(
            all(each is None or each.shape == (x.size(1),) for each in vectors), "a value for each channel"
        )
        self._x, self._shape = x, (-1, *[1] * (x.dim() - 2))
        self.dims, self.count = (0, *range(2, x.dim())), float(x.numel() // x.size(1))

    def new(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._x.new_empty(self._x.size(1), dtype=dtype or widened(self._x.dtype))

    def new_image(self) -> Tensor:
        return empty_image(self._x, self._x.shape, is_channels_last(self._x))

    def spread(self, *vectors: Tensor | None) -> list[Tensor]:
        return [each if each is None else each.view(self._shape) for each in vectors]  # type: ignore[misc]


def _batch_statistics(
    mean: Block,
    variance: Block,
    old_mean: Block,
    old_variance: Block,
    momentum: Block,
    unbias: Block,
    eps: Block,
) -> tuple[Block, ...]:
    rstd = torch.rsqrt(variance + eps)
    if old_mean is None:
        return rstd, mean, rstd, None, None
    new_variance = momentum * (variance * unbias) + (1 - momentum) * widen(old_variance)
    return rstd, mean, rstd, momentum * mean + (1 - momentum) * widen(old_mean), new_variance


def _normalise(x: Block, mean: Block, rstd: Block, weight: Block, bias: Block) -> Block:
    return _affine((widen(x) - mean) * rstd, weight, bias)


def _running_statistics(mean: Block, variance: Block, eps: Block) -> tuple[Block, Block]:
    return torch.rsqrt(widen(variance) + eps), mean


@operator("native_batch_norm.default")
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = _statistics_dtype(input, weight, bias, running_mean, running_var)
    channels = _Channels(input, weight, bias, running_mean, running_var)
    require((running_mean is None) == (running_var is None), "both running statistics or neither")
    out, mean, rstd = channels.new_image(), channels.new(), channels.new()
    if training:
        variance, count, saved = channels.new(), channels.count, (channels.new(dtype), channels.new(dtype))
        add_up(lambda x: x, (mean,), (input,), channels.dims, count)
        operands = input, *channels.spread(mean)
        add_up(lambda x, mean: (widen(x) - mean) ** 2, (variance,), operands, channels.dims, count)
        # Autograd saves these, and must not see them change, as it does not with PyTorch's kernel.
        running = [each if each is None else each.data for each in (running_mean, running_var)]
        unbias = count / (count - 1) if count > 1 else math.nan
        options = float(momentum), unbias, float(eps)
        apply(_batch_statistics, (rstd, *saved, *running), mean, variance, *running, *options)
    else:
        require(running_mean is not None, "running statistics")
        apply(_running_statistics, (rstd, mean), running_mean, running_var, float(eps))
        saved = (
            (mean, rstd)
            if input.is_cuda
            else (input.new_empty(0, dtype=dtype), input.new_empty(0, dtype=dtype))
        )
    apply(_normalise, (out,), input, *channels.spread(mean, rstd, weight, bias))
    return out, *saved


def _batch_norm_gradient(
    grad: Block,
    x: Block,
    mean: Block,
    rstd: Block,
    weight: Block,
    along_unit: Block,
    total: Block,
    share: Block,
) -> Block:
    unit = (widen(x) - mean) * rstd
    return _affine((widen(grad) - total * share - unit * (along_unit * share)) * rstd, weight)


@operator("native_batch_norm_backward.default")
def batch_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> Gradients:
    require_floats(grad_out, input)
    mean, rstd = (save_mean, save_invstd) if train else (running_mean, running_var)
    require(grad_out.shape == input.shape and mean is not None and rstd is not None, "the statistics")
    channels = _Channels(input, weight, mean, rstd)
    dtype = _statistics_dtype(input, weight, running_mean, running_var)
    if not train:
        rstd = channels.new()
        apply(_running_statistics, (rstd, None), mean, running_var, float(eps))
    operands = grad_out, input, *channels.spread(mean, rstd)
    sums = [channels.new(), channels.new()]
    add_up(parameter_terms, sums, operands, channels.dims)
    grad_input = channels.new_image() if output_mask[0] else None
    if grad_input is not None and train:
        apply(
            _batch_norm_gradient,
            (grad_input,),
            *operands,
            *channels.spread(weight, *sums),
            1 / channels.count,
        )
    elif grad_input is not None:
        scales = channels.spread(rstd, weight)
        apply(
            lambda grad, rstd, weight: _affine(widen(grad) * rstd, weight), (grad_input,), grad_out, *scales
        )
    dtype = dtype if weight is None else weight.dtype
    sums = [each if each.dtype is dtype else copy(channels.new(dtype), each) for each in sums]
    return grad_input, sums[0] if output_mask[1] else None, sums[1] if output_mask[2] else None
