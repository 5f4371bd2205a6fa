//! The elementwise formulas that are longer than a line. They follow PyTorch at NaN and the infinities.

use crate::builder::core::lane::Lane;
use crate::{BinaryOp, DType, UnaryOp};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// Whole powers of a float up to this one are multiplied out; past it the error would outgrow `pow`'s.
const MULTIPLIED_POWERS: f64 = 8.0;

pub(crate) fn as_integer(x: Lane) -> Lane {
    if x.dtype() == DType::Bool { x.to(DType::I32) } else { x }
}

pub(crate) fn rounded(x: Lane, op: UnaryOp) -> Lane {
    if x.is_float() { x.unary(op) } else { x }
}

pub(crate) fn sign(x: Lane) -> Lane {
    x.gt(0).to(x.dtype()) - x.lt(0).to(x.dtype())
}

/// Whether `x` is the float `value`, which no integer is.
pub(crate) fn is_value(x: Lane, value: f64) -> Lane {
    if x.is_float() { x.eq(value) } else { x.is_nan() }
}

pub(crate) fn is_finite(x: Lane) -> Lane {
    if x.is_float() { x.abs().lt(f64::INFINITY) } else { x.eq(x) }
}

/// The bits of a float, as a signed integer.
pub(crate) fn bits_of(x: Lane) -> Lane {
    x.bitcast(if x.dtype() == DType::F64 { DType::I64 } else { DType::I32 })
}

pub(crate) fn sign_bit(x: Lane) -> Lane {
    if x.is_float() { bits_of(x).lt(0) } else { x.lt(0) }
}

pub(crate) fn copysign<'a>(magnitude: Lane<'a>, sign: Lane<'a>) -> Lane<'a> {
    sign_bit(sign).then(-magnitude.abs(), magnitude.abs())
}

pub(crate) fn nan_to_num<'a>(x: Lane<'a>, nan: Lane<'a>, high: Lane<'a>, low: Lane<'a>) -> Lane<'a> {
    x.unless(x.is_nan(), nan)
        .unless(is_value(x, f64::INFINITY), high)
        .unless(is_value(x, f64::NEG_INFINITY), low)
}

/// Whether truncating division rounds the other way from flooring division.
fn needs_floor<'a>(truncated_remainder: Lane<'a>, divisor: Lane<'a>) -> Lane<'a> {
    truncated_remainder.ne(0) & (truncated_remainder.lt(0) ^ divisor.lt(0))
}

pub(crate) fn remainder<'a>(a: Lane<'a>, b: Lane<'a>) -> Lane<'a> {
    if !a.is_float() {
        return a.binary(BinaryOp::Mod, b);
    }
    let rest = a % b;
    rest.unless(needs_floor(rest, b), rest + b)
}

/// As Python's `//`. Flooring the rounded quotient would give `1 // 0.1 == 10`.
pub(crate) fn floor_divide<'a>(a: Lane<'a>, b: Lane<'a>) -> Lane<'a> {
    if !a.is_float() {
        return a.binary(BinaryOp::FloorDiv, b);
    }
    let rest = a % b;
    let quotient = (a - rest) / b - needs_floor(rest, b).to(a.dtype());
    quotient.round().unless(quotient.eq(0), copysign(a.like(0), a / b)).unless(b.eq(0), a / b)
}

fn multiplied_out(x: Lane, exponent: u64) -> Lane {
    match exponent {
        0 => x.like(1),
        1 => x,
        _ => {
            let half = multiplied_out(x, exponent / 2);
            if exponent.is_multiple_of(2) { half * half } else { half * half * x }
        }
    }
}

pub(crate) fn pow<'a>(x: Lane<'a>, y: Lane<'a>) -> Lane<'a> {
    match y.constant() {
        Some(n) if !x.is_float() && n >= 0.0 => multiplied_out(x, n as u64),
        _ if !x.is_float() => integer_pow(x, y),
        Some(0.5) => x.sqrt(),
        Some(-0.5) => x.unary(UnaryOp::Rsqrt),
        Some(n) if n.fract() == 0.0 && (0.0..=MULTIPLIED_POWERS).contains(&n) => multiplied_out(x, n as u64),
        Some(n @ (-1.0 | -2.0)) => 1.0 / multiplied_out(x, -n as u64),
        _ if x.constant() == Some(2.0) => y.exp2(),
        _ => x.binary(BinaryOp::Pow, y),
    }
}

fn integer_pow<'a>(x: Lane<'a>, y: Lane<'a>) -> Lane<'a> {
    if x.constant() == Some(2.0) {
        return x.like(1) << y;
    }
    let (mut product, mut square) = (x.like(1), x);
    for bit in 0..i64::from(x.dtype().bits()) {
        product = product.unless(((y >> bit) & 1).ne(0), product * square);
        square = square * square;
    }
    // A negative power is a fraction, which truncates to 0, unless the base is 1 or -1.
    product.unless(y.lt(0) & x.abs().ne(1), 0)
}

pub(crate) fn hypot<'a>(a: Lane<'a>, b: Lane<'a>) -> Lane<'a> {
    let (large, small) = (a.abs().max(b.abs()), a.abs().min(b.abs()));
    let ratio = small / large;
    let infinite = a.abs().eq(f64::INFINITY) | b.abs().eq(f64::INFINITY);
    (large * (1.0 + ratio * ratio).sqrt()).unless(large.eq(0), 0).unless(infinite, f64::INFINITY)
}

/// `log(exp(a) + exp(b))`, in the base whose natural logarithm is `log_base`.
pub(crate) fn log_add_exp<'a>(a: Lane<'a>, b: Lane<'a>, log_base: f64) -> Lane<'a> {
    // Equal infinities have no difference.
    let gap = (a - b).abs().unless(a.eq(b), 0);
    a.max(b) + (gap * -log_base).exp().log1p() / log_base
}

pub(crate) fn clamped_logit<'a>(x: Lane<'a>, eps: Lane<'a>) -> Lane<'a> {
    let x = x.unless(x.gt(1.0 - eps), 1.0 - eps).unless(x.lt(eps), eps);
    (x / (1.0 - x)).log()
}

/// `x * (1 + tanh(u)) / 2` is `x * sigmoid(2 * u)`, which takes one exponential.
pub(crate) fn gelu_tanh(x: Lane) -> Lane {
    let scale = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * LOG2_E;
    x / (1.0 + (x * (x * x * (0.044715 * scale) + scale)).exp2())
}
