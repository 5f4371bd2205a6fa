//! Bessel functions of order 0 and 1, in `F64`: a power series near 0 and Hankel's expansion beyond.
//!
//! The formulas are those of the NIST Digital Library of Mathematical Functions, 10.8, 10.17, 10.31 and
//! 10.40. Where the two meet, each has at least eight digits.

use super::formulas::{copysign, sign};
use super::special::{in_f64, series};
use crate::builder::core::lane::Lane;
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, PI};

const EULER: f64 = 0.5772156649015329;
const SERIES_TERMS: u32 = 30;
const EXPANSION_TERMS: u32 = 18;

/// Coefficient `k` of Hankel's expansion over the one before it.
fn hankel_ratio(order: f64, k: f64) -> f64 {
    (4.0 * order * order - (2.0 * k - 1.0).powi(2)) / (8.0 * k)
}

/// With `sign` -1, J and Y times pi/2. With +1, I and K, the latter negated for order 0.
fn near_zero(x: Lane, order: u32, sign: f64) -> [Lane; 2] {
    let factorial = |k: u32| (1..=k).map(f64::from).product::<f64>();
    let harmonic = |k: u32| (1..=k).map(|term| 1.0 / f64::from(term)).sum::<f64>();
    let sum = |weight: &dyn Fn(u32) -> f64| {
        let step = |tail, k| x * x * (sign / 4.0) * tail + weight(k) / (factorial(k) * factorial(k + order));
        (0..SERIES_TERMS).rev().fold(x.like(0), step) * if order == 0 { x.like(1) } else { x * 0.5 }
    };
    let first = sum(&|_| 1.0);
    let second = ((x * 0.5).log() + EULER) * first - sum(&|k| (harmonic(k) + harmonic(k + order)) / 2.0);
    [first, if order == 0 { second } else { (second + sign / x).unless(x.eq(0), sign * f64::INFINITY) }]
}

/// J and Y, for an `x` that is not negative.
fn oscillating(x: Lane, order: u32) -> [Lane; 2] {
    let ratio = |k| hankel_ratio(order.into(), k);
    let [even, odd] = [0.0, 1.0].map(|first| {
        series(-1.0 / (x * x), EXPANSION_TERMS / 2, |k| ratio(2.0 * k + first - 1.0) * ratio(2.0 * k + first))
    });
    let (odd, phase) = (odd * ratio(1.0) / x, x - f64::from(2 * order + 1) * FRAC_PI_4);
    let [j, y] = near_zero(x, order, -1.0);
    [(j, even * phase.cos() - odd * phase.sin()), (y * FRAC_2_PI, even * phase.sin() + odd * phase.cos())]
        .map(|(near, far)| x.lt(12).then(near, far * (FRAC_2_PI / x).sqrt()))
}

pub(crate) fn bessel_j(x: Lane, order: u32) -> Lane {
    in_f64([x], |[x]| oscillating(x.abs(), order)[0] * if order == 0 { x.like(1) } else { sign(x) })
}

pub(crate) fn bessel_y(x: Lane, order: u32) -> Lane {
    in_f64([x], |[x]| oscillating(x, order)[1])
}

/// I, times `exp(-|x|)` if `scaled`.
pub(crate) fn bessel_i(x: Lane, order: u32, scaled: bool) -> Lane {
    let order = f64::from(order);
    in_f64([x], |[x]| {
        let size = x.abs();
        let near = series(x * x * 0.25, 36, |k| 1.0 / (k * (k + order)));
        let near = if order == 0.0 { near } else { near * size * 0.5 };
        let far = series(1.0 / size, 20, |k| -hankel_ratio(order, k)) / (size * (2.0 * PI)).sqrt();
        let (near, far) = if scaled { (near * (-size).exp(), far) } else { (near, far * size.exp()) };
        let value = size.lt(18).then(near, far);
        if order == 0.0 { value } else { copysign(value, x) }
    })
}

/// K, times `exp(x)` if `scaled`.
pub(crate) fn bessel_k(x: Lane, order: u32, scaled: bool) -> Lane {
    in_f64([x], |[x]| {
        let near = near_zero(x, order, 1.0)[1] * if order == 0 { -1.0 } else { 1.0 };
        let far =
            series(1.0 / x, EXPANSION_TERMS, |k| hankel_ratio(order.into(), k)) * (FRAC_PI_2 / x).sqrt();
        x.lt(9).then(near * x.exp(), far) * if scaled { x.like(1) } else { (-x).exp() }
    })
}

pub(crate) fn spherical_j0(x: Lane) -> Lane {
    (x.sin() / x).unless(x.abs().eq(f64::INFINITY), 0).unless(x.eq(0), 1)
}
