"""Elementwise functions: arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ... import exc
from ..dtypes import TORCH_DTYPES
from ..registry import constant, implements
from ..values import Block, apply, as_block, builder, unwrap, wrap

# Each entry is the builder's name, which is also PyTorch's, and then PyTorch's other names.
_UNARY = """
    abs,absolute acos,arccos acosh,arccosh angle asin,arcsin asinh,arcsinh atan,arctan atanh,arctanh
    bitwise_not ceil cos cosh deg2rad digamma,psi entr erf erfc erfcx erfinv exp exp2 expm1 floor frac
    hardsigmoid hardswish i0,modified_bessel_i0 i0e i1,modified_bessel_i1 i1e isfinite isinf isnan isneginf
    isposinf lgamma,gammaln log log10 log1p log2 log_ndtr logical_not logsigmoid mish ndtr ndtri neg,negative
    rad2deg reciprocal relu rsqrt sigmoid,expit sign,sgn signbit silu sin sinc sinh softsign sqrt tan tanh
    tanhshrink trunc,fix
"""
_BINARY = """
    atan2,arctan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign eq
    floor_divide fmax fmin fmod gcd ge,greater_equal gt,greater hypot igamma,gammainc igammac,gammaincc lcm
    ldexp le,less_equal logaddexp logaddexp2 logical_and logical_or logical_xor lt,less maximum,sym_max
    minimum,sym_min mul,multiply ne,not_equal remainder xlog1py xlogy zeta
"""
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _unary(function: str, input: Any) -> Any:
    return apply(function, input)


def _binary(function: str, input: Any, other: Any) -> Any:
    return apply(function, input, other)


for _table, _implementation in ((_UNARY, _unary), (_BINARY, _binary)):
    for _names in (entry.split(",") for entry in _table.split()):
        implements(*_names)(functools.partial(_implementation, _names[0]))


def is_constant(value: object, number: float) -> bool:
    """Unlike `==`, this does not specialise the kernel on a run-time value."""
    return isinstance(value, (int, float)) and value == number


def result_dtype(*values: object) -> torch.dtype:
    return TORCH_DTYPES[builder().result_dtype([unwrap(value) for value in values])]


def choose(keyword: str, given: object, options: dict[Any, Any]) -> Any:
    """What the value of a keyword stands for."""
    if (given := constant(given)) not in options:
        raise exc.TorchOpTracingError(f"`{keyword}` must be one of {list(options)}, not {given!r}")
    return options[given]


@implements("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if is_constant(alpha, 1):
        return apply("add", input, other)
    return apply(
        "add_scaled", input, other, bool(alpha) if result_dtype(input, other) == torch.bool else alpha
    )


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return apply("sub", input, other) if is_constant(alpha, 1) else apply("sub_scaled", input, other, alpha)


@implements("rsub")
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return sub(other, input, alpha=alpha)


@implements("div", "divide", "true_divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    functions = {None: "div", "trunc": "trunc_divide", "floor": "floor_divide"}
    return apply(choose("rounding_mode", rounding_mode, functions), input, other)


@implements("pow")
def pow(input: Any, exponent: Any) -> Any:
    return apply("pow", input, exponent)


@implements("float_power")
def float_power(input: Any, exponent: Any) -> Any:
    return apply("pow", *(Block(builder().to(unwrap(each), "f64")) for each in (input, exponent)))


@implements("square")
def square(input: Any) -> Any:
    return apply("pow", input, 2)


@implements("addcmul")
def addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return apply("addcmul", input, tensor1, tensor2, value)


@implements("addcdiv")
def addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return apply("addcdiv", input, tensor1, tensor2, value)


@implements("lerp")
def lerp(input: Any, end: Any, weight: Any) -> Any:
    return apply("lerp", input, end, weight)


@implements("heaviside")
def heaviside(input: Any, values: Any) -> Any:
    return apply("heaviside", input, values)


@implements("round")
def round(input: Any, decimals: int = 0) -> Any:
    if decimals == 0:
        return apply("round", input)
    return apply("round_scaled", input, 10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0))


@implements("nextafter")
def nextafter(input: Any, other: Any) -> Block:
    return Block(builder().next_after(unwrap(input), unwrap(other)))


@implements("frexp")
def frexp(input: Any) -> Any:
    parts: Any = apply("mantissa", input), apply("exponent", input.double()).int()
    return torch.return_types.frexp(parts)


def in_dtype_of(input: Any, result: Any) -> Any:
    """Rounds a result that was computed in a wider float."""
    return result.to(input.dtype if input.dtype.is_floating_point else torch.float32)


@implements(torch.polygamma, torch.special.polygamma)
def polygamma(n: int, input: Any) -> Any:
    if n == 0:
        return apply("digamma", input)
    return in_dtype_of(input, apply("zeta", n + 1, input.double()) * ((-1.0) ** (n + 1) * math.factorial(n)))


implements(torch.Tensor.polygamma)(lambda input, n: polygamma(n, input))


@implements("mvlgamma", "multigammaln")
def mvlgamma(input: Any, p: int) -> Any:
    terms = (apply("lgamma", input.double() - step / 2) for step in range(p))
    return in_dtype_of(input, sum(terms, p * (p - 1) / 4 * math.log(math.pi)))


@implements("logit")
def logit(input: Any, eps: Any = None) -> Any:
    return apply("logit", input) if eps is None else apply("logit_clamped", input, eps)


@implements("clamp", "clip", "clamp_min")
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise exc.TorchOpTracingError("`clamp` needs `min`, `max` or both")
    if min is None or max is None:
        return apply("minimum", input, max) if min is None else apply("maximum", input, min)
    return apply("clamp", input, min, max)


@implements("clamp_max")
def clamp_max(input: Any, max: Any) -> Any:
    return apply("minimum", input, max)


@implements("nan_to_num")
def nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not input.dtype.is_floating_point:
        return input.clone()
    limits = torch.finfo(input.dtype)
    pairs = (nan, 0.0), (posinf, limits.max), (neginf, limits.min)
    return apply("nan_to_num", input, *(default if given is None else given for given, default in pairs))


@implements(torch.where)
def where(condition: Any, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        raise exc.DataDependentOutputShapeNotSupported(
            "`where` with one argument gives a shape that depends on data", "Write `torch.where(c, a, b)`."
        )
    return wrap(builder().select(as_block(condition), unwrap(input), unwrap(other)))


@implements(torch.Tensor.where)
def where_method(input: Any, condition: Any, other: Any) -> Any:
    return where(condition, input, other)


@implements("masked_fill")
def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return where(mask, Block(builder().to(unwrap(value), input.value.dtype)), input)


@implements("isclose")
def isclose(input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    wide = torch.promote_types(result_dtype(input, other), torch.float32)
    error = abs(input.to(wide) - other.to(wide))
    close = (input == other) | (apply("isfinite", error) & (error <= atol + abs(rtol * other)))
    return close | (apply("isnan", input) & apply("isnan", other)) if equal_nan else close


@implements("isreal")
def isreal(input: Any) -> Any:
    return Block(builder().full_like(as_block(input), True, "bool"))


@implements("gelu")
def gelu(input: Any, approximate: str = "none") -> Any:
    return apply(choose("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), input)


@implements("softplus")
def softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    return apply("softplus", input, beta, threshold)


@implements("elu")
def elu(input: Any, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Any:
    return apply("elu", input, alpha, scale, input_scale)


@implements("celu")
def celu(input: Any, alpha: Any = 1.0) -> Any:
    return elu(input, alpha, 1.0, 1 / alpha)


@implements("selu")
def selu(input: Any) -> Any:
    return elu(input, _SELU_ALPHA, _SELU_SCALE)


@implements("leaky_relu")
def leaky_relu(input: Any, negative_slope: Any = 0.01) -> Any:
    return apply("leaky_relu", input, negative_slope)


@implements("prelu")
def prelu(input: Any, weight: Any) -> Any:
    per_channel = weight.reshape([-1] + [1] * (input.ndim - 2)) if input.ndim > 1 else weight.reshape([])
    return leaky_relu(input, per_channel)


@implements("rrelu")
def rrelu(input: Any, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Any:
    if training:
        raise exc.TorchOpTracingError("`rrelu` in training draws slopes", "Draw them with `hl.rand`.")
    return leaky_relu(input, (lower + upper) / 2)


@implements("hardtanh")
def hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return clamp(input, min_val, max_val).to(input.dtype)


@implements("relu6")
def relu6(input: Any) -> Any:
    return clamp(input, 0, 6)


@implements("hardshrink")
def hardshrink(input: Any, lambd: Any = 0.5) -> Any:
    return apply("hardshrink", input, lambd)


@implements("softshrink")
def softshrink(input: Any, lambd: Any = 0.5) -> Any:
    return apply("softshrink", input, lambd)


@implements("threshold")
def threshold(input: Any, threshold: Any, value: Any) -> Any:
    return apply("threshold", input, threshold, value).to(input.dtype)


@implements("glu")
def glu(input: Any, dim: int = -1) -> Any:
    value, gate = input.chunk(2, dim)
    return value * apply("sigmoid", gate)
