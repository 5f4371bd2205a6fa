//! Special functions that no target has an instruction for. Those built on series are summed in `F64`.

use super::formulas::{bits_of, copysign, is_finite};
use crate::builder::core::lane::Lane;
use crate::{BinaryOp, DType, UnaryOp};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

/// The Bernoulli numbers B2, B4, ...
const BERNOULLI: [f64; 7] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];
/// How far an argument is moved up before an asymptotic series in Bernoulli numbers takes over.
const SHIFT: i64 = 12;

pub(crate) fn in_f64<'a, const N: usize>(
    lanes: [Lane<'a>; N],
    formula: impl FnOnce([Lane<'a>; N]) -> Lane<'a>,
) -> Lane<'a> {
    formula(lanes.map(|lane| lane.to(DType::F64))).to(lanes[0].dtype())
}

/// `c0 + c1 * x + ...`, where `c0` is 1 and `ratio(k)` is `ck / c(k-1)`.
pub(crate) fn series(x: Lane, terms: u32, ratio: impl Fn(f64) -> f64) -> Lane {
    (1..terms).rev().fold(x.like(1), |tail, k| 1.0 + tail * x * ratio(f64::from(k)))
}

/// The `y` with `erf(y) == p`, given also `q == 1 - p`, so that both ends keep their precision.
fn inverse_erf<'a>(p: Lane<'a>, q: Lane<'a>) -> Lane<'a> {
    // Winitzki's estimate, and then Newton's steps: on `erf` near 0, and on `log(erfc)` in the tail.
    const SHAPE: f64 = 0.147;
    let central = p.lt(0.5);
    let log = central.then((-p * p).log1p(), (q * (1.0 + p)).log());
    let middle = 2.0 / (PI * SHAPE) + log * 0.5;
    let estimate = ((middle * middle - log / SHAPE).sqrt() - middle).max(0).sqrt();
    let mut y = estimate.unless(p.lt(0.1), p / FRAC_2_SQRT_PI);
    for _ in 0..if p.dtype() == DType::F64 { 4 } else { 2 } {
        let slope = (-y * y).exp() * FRAC_2_SQRT_PI;
        let step = central.then(p - y.erf(), (y.erfc() / q).log() * y.erfc()) / slope;
        y = is_finite(step).then(y + step, y);
    }
    y.unless(q.eq(0), f64::INFINITY)
}

pub(crate) fn erfinv(x: Lane) -> Lane {
    copysign(inverse_erf(x.abs(), 1.0 - x.abs()), x)
}

pub(crate) fn ndtri(p: Lane) -> Lane {
    let tail = p.min(1.0 - p) * 2;
    copysign(inverse_erf(1.0 - tail, tail) * SQRT_2, p - 0.5)
}

pub(crate) fn erfcx([x]: [Lane; 1]) -> Lane {
    let far = series(-0.5 / (x * x), 8, |k| 2.0 * k - 1.0) * (0.5 * FRAC_2_SQRT_PI) / x;
    ((x * x).exp() * x.erfc()).unless(x.gt(25), far)
}

pub(crate) fn log_ndtr([x]: [Lane; 1]) -> Lane {
    let t = x * FRAC_1_SQRT_2;
    x.lt(-1).then((erfcx([-t]) * 0.5).log() - t * t, (t.erfc() * -0.5).log1p())
}

pub(crate) fn digamma([x]: [Lane; 1]) -> Lane {
    // Reflect, shift up by the recurrence, and sum the asymptotic series.
    let positive = x.unless(x.lt(0), 1.0 - x);
    let steps = (0..SHIFT).fold(x.like(0), |sum, k| sum + 1.0 / (positive + k));
    let z = positive + SHIFT;
    let terms = BERNOULLI.iter().enumerate().rev();
    let tail = terms.fold(x.like(0), |tail, (k, b)| (tail + b / (2 * k + 2) as f64) / (z * z));
    let psi = z.log() - 0.5 / z - tail - steps;
    let fraction = x - x.round();
    let reflected = (psi - PI / (fraction * PI).unary(UnaryOp::Tan)).unless(fraction.eq(0), f64::NAN);
    psi.unless(x.lt(0), reflected).unless(x.eq(0), -1.0 / x)
}

/// Hurwitz's zeta for a positive `q`, by the Euler-Maclaurin formula.
fn positive_zeta<'a>(s: Lane<'a>, q: Lane<'a>) -> Lane<'a> {
    let power = |base: Lane<'a>| base.binary(BinaryOp::Pow, -s);
    let [head] = s.iterate(SHIFT, [(q + s).zeros()], |k, [sum]| [sum + power(q + k.to(q.dtype()))]);
    let z = q + SHIFT;
    let (mut tail, mut factor) = (z / (s - 1) + 0.5, s / (z * 2));
    for (k, b) in (1i64..).zip(BERNOULLI) {
        tail = tail + factor * b;
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (z * z * ((2 * k + 1) * (2 * k + 2)));
    }
    (head + power(z) * tail).unless(q.eq(f64::INFINITY), 0)
}

pub(crate) fn zeta([s, q]: [Lane; 2]) -> Lane {
    // The terms with a negative base, which need a whole `s`, are those of two other sums.
    let fraction = q - q.unary(UnaryOp::Floor);
    let negative = positive_zeta(s, 1.0 - fraction) - positive_zeta(s, 1.0 - q);
    let negative = s.like(-1).binary(BinaryOp::Pow, s) * negative;
    let sum = positive_zeta(s, q.unless(q.lt(0), fraction)) + negative.unless(q.gt(0), 0);
    sum.unless(q.le(0) & fraction.eq(0) | s.eq(1), f64::INFINITY).unless(s.lt(1), f64::NAN)
}

/// The regularised incomplete gamma function: the lower one, or the `upper`.
pub(crate) fn incomplete_gamma<'a>(a: Lane<'a>, x: Lane<'a>, upper: bool) -> Lane<'a> {
    /// Enough for both expansions up to `LARGE`.
    const TERMS: i64 = 400;
    const LARGE: i64 = 3000;
    in_f64([a, x], |[a, x]| {
        let weight = (a * x.log() - x - a.unary(UnaryOp::Lgamma)).exp();
        // The power series and Legendre's continued fraction, both from their last term backwards.
        let [sum, fraction] = a.iterate(TERMS, [weight.zeros(); 2], |k, [sum, fraction]| {
            let k = k.like(TERMS).binary(BinaryOp::Sub, k).to(DType::F64);
            [(sum + 1) * x / (a + k), k * (k - a) / (x - a + k * 2 + 1 - fraction)]
        });
        let (below, above) = (weight * (sum + 1) / a, weight / (x - a + 1 - fraction));
        let (below, above) = if upper { (1.0 - below, above) } else { (below, 1.0 - above) };
        let (none, all) = if upper { (1, 0) } else { (0, 1) };
        let value = x.lt(a + 1).then(below, above).unless(a.gt(LARGE), gamma_for_large(a, x, upper));
        let (is_none, is_all) = (x.eq(0) | a.eq(f64::INFINITY), a.eq(0) | x.eq(f64::INFINITY));
        value
            .unless(is_none, none)
            .unless(is_all, all)
            .unless(is_none & is_all | !(a.ge(0) & x.ge(0)), f64::NAN)
    })
}

/// The first term of Temme's uniform expansion.
fn gamma_for_large<'a>(a: Lane<'a>, x: Lane<'a>, upper: bool) -> Lane<'a> {
    let mu = x / a - 1;
    let eta = copysign(((mu - mu.log1p()) * 2).max(0).sqrt(), mu);
    let first = (1.0 / mu - 1.0 / eta).unless(mu.abs().lt(1e-3), eta / 12 - 1.0 / 3.0);
    let rest = (a * eta * eta * -0.5).exp() / (a * (2.0 * PI)).sqrt() * first;
    let sign = if upper { 1.0 } else { -1.0 };
    (eta * (a * 0.5).sqrt() * sign).erfc() * 0.5 + rest * sign
}

pub(crate) fn gcd<'a>(a: Lane<'a>, b: Lane<'a>) -> Lane<'a> {
    // Euclid's algorithm is slowest on Fibonacci numbers, which gain a bit in 1.44 steps.
    let steps = i64::from(a.dtype().bits()) * 3 / 2;
    a.iterate(steps, [a.abs(), b.abs()], |_, [a, b]| [b.unless(b.eq(0), a), a % b])[0]
}

pub(crate) fn lcm<'a>(a: Lane<'a>, b: Lane<'a>) -> Lane<'a> {
    (a / gcd(a, b) * b).abs()
}

/// The exponent that puts `|x|` in `[0.5, 1)`, in `x`'s dtype; 0 for 0, NaN and the infinities.
pub(crate) fn binary_exponent([x]: [Lane; 1]) -> Lane {
    const LIFT: i64 = 64;
    let tiny = x.abs().lt(f64::MIN_POSITIVE);
    let exponent = (bits_of(x.abs().unless(tiny, x.abs() * (LIFT as f64).exp2())) >> 52) - 1022;
    exponent.unless(tiny, exponent - LIFT).to(x.dtype()).unless(x.eq(0) | !is_finite(x), 0)
}

pub(crate) fn mantissa([x]: [Lane; 1]) -> Lane {
    let exponent = binary_exponent([x]).to(DType::I64);
    let halves = [exponent >> 1, exponent - (exponent >> 1)];
    halves.into_iter().fold(x, |x, half| x * ((half.like(1023) - half) << 52).bitcast(DType::F64))
}

/// As C's `nextafter`, in the dtype `stored` that both numbers came from.
pub(crate) fn next_after<'a>(x: Lane<'a>, towards: Lane<'a>, stored: DType) -> Lane<'a> {
    let bits = [DType::I8, DType::I16, DType::I32, DType::I64][stored.bytes().ilog2() as usize];
    let size = x.abs().to(stored).bitcast(bits);
    let outwards = x.eq(0) | x.lt(towards) ^ x.lt(0);
    let size = outwards.then(size + 1, size - 1).bitcast(stored).to(x.dtype());
    copysign(size, x.unless(x.eq(0), towards))
        .unless(x.eq(towards), towards)
        .unless(x.is_nan() | towards.is_nan(), f64::NAN)
}
