"""Activations, arithmetic, comparisons and masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._declined import require
from .common import DTYPES, FLOATS, INTEGERS, NUMBERS, Block, Number, operator
from .elementwise import Formula, Operand, Pointwise, apply, as_element
from .layout import broadcast_shape, require_no_partial_overlap

FORMULAS: dict[str, Formula] = {}
"""Each overload's formula on blocks, which takes its arguments. Compiled graphs use them too."""

_BITS = INTEGERS | {torch.bool}
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _named(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Takes operands by the schema's names too. They come in its order."""
    return lambda *operands, **named: run(*operands, *named.values())


def _define(names: str, formula: Formula, dtypes: frozenset[torch.dtype] = DTYPES, **promotion: Any) -> None:
    pointwise = Pointwise(formula, dtypes, **promotion)
    for name in names.split():
        FORMULAS[name] = formula
        is_in_place = name.partition(".")[0].endswith("_")
        operator(name)(_named(pointwise.in_place if is_in_place else pointwise))


def _gates(x: Block) -> tuple[Block, Block]:
    """`sigmoid(x)` and what it lacks of 1, which a subtraction would lose."""
    odds = torch.exp(-x.abs())
    larger = 1 / (1 + odds)
    return torch.where(x > 0, larger, odds * larger), torch.where(x > 0, odds * larger, larger)


def _silu_backward(grad: Block, x: Block) -> Block:
    gate, rest = _gates(x)
    return grad * gate * (1 + x * rest)


def _hardswish_backward(grad: Block, x: Block) -> Block:
    return torch.where(x <= -3, 0, torch.where(x < 3, grad * (x / 3 + 0.5), grad))


def _leaky_relu_backward(grad: Block, x: Block, slope: Block) -> Block:
    return torch.where(x > 0, grad, grad * slope)


def _gelu_backward(grad: Block, x: Block) -> Block:
    density = torch.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + torch.erf(x * math.sqrt(0.5))) + x * density)


def _gelu_tanh_backward(grad: Block, x: Block) -> Block:
    square = x * x
    gate, rest = _gates(2 * _GELU_SCALE * (x + _GELU_CUBIC * square * x))
    slope = 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square)
    return grad * (gate + x * (gate * rest) * slope)


_define("relu.default relu_.default", lambda x: torch.relu(x), NUMBERS)
_define("silu.default silu_.default", lambda x: F.silu(x), FLOATS)
_define("hardsigmoid.default", lambda x: F.hardsigmoid(x), FLOATS)
_define("hardswish_.default", lambda x: F.hardswish(x), FLOATS)
_define("sigmoid.default", lambda x: torch.sigmoid(x), to_float=True)
_define("tanh.default", lambda x: torch.tanh(x), to_float=True)
_define("silu_backward.default", _silu_backward, FLOATS)
_define("hardswish_backward.default", _hardswish_backward, FLOATS)
_define("hardsigmoid_backward.default", lambda g, x: torch.where((x > -3) & (x < 3), g / 6, 0), FLOATS)
_define("sigmoid_backward.default", lambda grad, y: grad * (1 - y) * y, FLOATS)
_define("tanh_backward.default", lambda grad, y: grad * (1 - y * y), FLOATS)
_define("threshold_backward.default", lambda g, x, limit: torch.where(x <= limit, 0, g), NUMBERS, options=1)

_define("cos.default", lambda x: torch.cos(x), to_float=True)
_define("sin.default", lambda x: torch.sin(x), to_float=True)
_define("exp.default", lambda x: torch.exp(x), to_float=True)
_define("sqrt.default", lambda x: torch.sqrt(x), to_float=True)
_define("rsqrt.default", lambda x: torch.rsqrt(x), to_float=True)
_define("neg.default", lambda x: -x, NUMBERS)
_define("mul.Tensor mul.Scalar mul_.Tensor", lambda x, y: x * y)
_define("div.Tensor div.Scalar div_.Tensor div_.Scalar", lambda x, y: x / y, to_float=True)
_define("minimum.default", lambda x, y: torch.minimum(x, y))

_define("bitwise_and.Tensor", lambda x, y: x & y, _BITS)
_define("bitwise_or.Tensor", lambda x, y: x | y, _BITS)
_define("bitwise_not.default", lambda x: ~x, _BITS)
_define("eq.Scalar eq.Tensor", lambda x, y: x == y, to_bool=True)
_define("ne.Scalar", lambda x, y: x != y, to_bool=True)
_define("ge.Scalar", lambda x, y: x >= y, to_bool=True)
_define("gt.Scalar", lambda x, y: x > y, to_bool=True)
_define("le.Tensor", lambda x, y: x <= y, to_bool=True)
_define("lt.Tensor lt.Scalar", lambda x, y: x < y, to_bool=True)
_define("isinf.default", lambda x: torch.isinf(x), to_bool=True)
_define("isnan.default", lambda x: torch.isnan(x), to_bool=True)
_define("where.self", lambda mask, x, y: torch.where(mask, x, y), masks=1)

_GELU = {
    "none": Pointwise(lambda x: F.gelu(x), FLOATS),
    "tanh": Pointwise(lambda x: F.gelu(x, approximate="tanh"), FLOATS),
}
_GELU_BACKWARD = {"none": Pointwise(_gelu_backward, FLOATS), "tanh": Pointwise(_gelu_tanh_backward, FLOATS)}
_LEAKY_BACKWARD = Pointwise(_leaky_relu_backward, FLOATS, options=1)
FORMULAS["leaky_relu_backward.default"] = lambda grad, x, slope, _: _leaky_relu_backward(grad, x, slope)
FORMULAS["gelu_backward.default"] = lambda grad, x, approximate="none": (
    _gelu_backward(grad, x) if approximate == "none" else _gelu_tanh_backward(grad, x)
)
_ADD = Pointwise(lambda x, y: x + y)
_ADD_SCALED = Pointwise(lambda x, y, alpha: x + alpha * y, NUMBERS, options=1)
_SUB = Pointwise(lambda x, y: x - y, NUMBERS)
_ADD_PRODUCT = Pointwise(lambda x, a, b, value: x + value * a * b, FLOATS, options=1)
_ADD_QUOTIENT = Pointwise(lambda x, a, b, value: x + value * a / b, FLOATS, options=1)
_LERP = Pointwise(lambda x, end, weight: torch.lerp(x, end, weight), FLOATS, options=1)
_CLAMP = Pointwise(lambda x, low, high: torch.clamp(x, low, high), NUMBERS)
_POWER = Pointwise(lambda x, exponent: torch.pow(x, exponent), NUMBERS)
_PLAIN_POWERS: dict[Number, Pointwise] = {
    2: Pointwise(lambda x, _: x * x, NUMBERS),
    3: Pointwise(lambda x, _: x * x * x, NUMBERS),
    0.5: Pointwise(lambda x, _: torch.sqrt(x), FLOATS),
    -0.5: Pointwise(lambda x, _: torch.rsqrt(x), FLOATS),
    -1: Pointwise(lambda x, _: 1 / x, FLOATS),
    -2: Pointwise(lambda x, _: 1 / (x * x), FLOATS),
    1: Pointwise(lambda x, _: x, NUMBERS),
}


@operator("gelu.default")
def gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in _GELU, "a known approximation")
    return _GELU[approximate](self)


@operator("gelu_backward.default")
def gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in _GELU, "a known approximation")
    return _GELU_BACKWARD[approximate](grad_output, self)


@operator("leaky_relu_backward.default")
def leaky_relu_backward(
    grad_output: Tensor, self: Tensor, negative_slope: Number, self_is_result: bool
) -> Tensor:
    require(not self_is_result or negative_slope >= 0, "the input, where the slope is negative")
    return _LEAKY_BACKWARD(grad_output, self, negative_slope)


def _is_one(alpha: Number) -> bool:
    require(type(alpha) is not bool, "a factor that is a number")
    return type(alpha) is int and alpha == 1


@operator("add.Tensor")
def add(self: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return _ADD(self, other) if _is_one(alpha) else _ADD_SCALED(self, other, alpha)


@operator("add_.Tensor")
def add_(self: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    return _ADD.in_place(self, other) if _is_one(alpha) else _ADD_SCALED.in_place(self, other, alpha)


@operator("sub.Tensor")
def sub(self: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    for x in (self, other):
        require(getattr(x, "dtype", type(x)) not in (bool, torch.bool), "operands that are not bool")
    return _SUB(self, other) if _is_one(alpha) else _ADD_SCALED(self, other, -alpha)


@operator("rsub.Scalar")
def rsub(self: Tensor, other: Number, alpha: Number = 1) -> Tensor:
    return sub(other, self, alpha=alpha)


@operator("addcmul_.default")
def addcmul_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return _ADD_PRODUCT.in_place(self, tensor1, tensor2, value)


@operator("addcdiv_.default")
def addcdiv_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    require(tensor1.dtype in FLOATS or tensor2.dtype in FLOATS, "a quotient of floats")
    return _ADD_QUOTIENT.in_place(self, tensor1, tensor2, value)


@operator("lerp_.Scalar")
def lerp_(self: Tensor, end: Tensor, weight: Number) -> Tensor:
    require(self.dtype is end.dtype, "one dtype")
    return _LERP.in_place(self, end, weight)


@operator("clamp.default")
def clamp(self: Tensor, min: Number | None = None, max: Number | None = None) -> Tensor:
    require(min is not None or max is not None, "a bound")
    for bound in (min, max):
        if bound is not None and (self.dtype in FLOATS or not isinstance(bound, float)):
            as_element(bound, self.dtype)
    return _CLAMP(self, min, max)


@operator("pow.Tensor_Scalar")
def power(self: Tensor, exponent: Number) -> Tensor:
    is_integer = self.dtype not in FLOATS and isinstance(exponent, int)
    require(not is_integer or exponent >= 0, "no negative power of integers")
    return _PLAIN_POWERS.get(exponent, _POWER)(self, exponent)


def _fill_where(out: Tensor, x: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    require(mask.dtype is torch.bool and mask.device == x.device, "a bool mask on the same device")
    if isinstance(value, Tensor):
        require(value.dim() == 0, "one value")
        is_ready = value.dtype is x.dtype and value.device == x.device
        value = value if is_ready else as_element(value.item(), x.dtype)
    else:
        value = as_element(value, x.dtype)
    apply(lambda x, mask, value: x.masked_fill(mask, value), (out,), x, mask, value)
    return out


@operator("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(self: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    return _fill_where(self.new_empty(broadcast_shape([self.shape, mask.shape])), self, mask, value)


@operator("masked_fill_.Scalar")
def masked_fill_(self: Tensor, mask: Tensor, value: Number) -> Tensor:
    require_no_partial_overlap(self, mask)
    return _fill_where(self, self, mask, value)
