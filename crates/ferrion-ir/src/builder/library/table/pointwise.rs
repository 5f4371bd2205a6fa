//! The elementwise functions that have keywords, or that are made of several.

use super::Array;
use crate::builder::{Function as F, Operand};
use crate::{DType, ErrorKind};
use std::f64::consts::PI;

const SELU_ALPHA: f64 = 1.6732632423543772;
const SELU_SCALE: f64 = 1.0507009873554805;

library! {
    fn add(input, other; alpha = 1) {
        if alpha.number() == Some(1.0) {
            return input + other;
        }
        let is_bool = input.with(|b| b.result_dtype(&[input.operand, other.operand])) == DType::Bool;
        input.apply(F::AddScaled, [other, if is_bool { alpha.ne(0) } else { alpha }])
    }
    fn sub(input, other; alpha = 1) {
        if alpha.number() == Some(1.0) { input - other } else { input.apply(F::SubScaled, [other, alpha]) }
    }
    fn rsub(input, other; alpha = 1) { Array::sub(other, input, alpha) }
    fn div(input, other; rounding_mode: Option<&str>) {
        let modes = [("trunc", F::TruncDivide), ("floor", F::FloorDivide)];
        input.apply(rounding_mode.map_or(F::Div, |mode| input.choose("rounding_mode", mode, &modes)), [other])
    }
    composite pow(input, exponent) { input.power(exponent) }
    composite float_power(input, exponent) { input.to(DType::F64).power(exponent.to(DType::F64)) }
    fn square(input) { input.power(2) }
    fn addcmul(input, tensor1, tensor2; value = 1) { input.apply(F::Addcmul, [tensor1, tensor2, value]) }
    fn addcdiv(input, tensor1, tensor2; value = 1) { input.apply(F::Addcdiv, [tensor1, tensor2, value]) }
    fn lerp(input, end, weight) { input.apply(F::Lerp, [end, weight]) }
    fn heaviside(input, values) { input.apply(F::Heaviside, [values]) }
    fn round(input, decimals: i64 = 0) {
        let scales = [decimals, -decimals].map(|power| input.like(10f64.powf(power.max(0) as f64)));
        if decimals == 0 { input.apply(F::Round, []) } else { input.apply(F::RoundScaled, scales) }
    }
    composite nextafter(input, other) { input.build(|b| b.next_after(input.operand, other.operand)) }
    composite frexp(input) -> [Self; 2] {
        [input.apply(F::Mantissa, []), input.to(DType::F64).apply(F::Exponent, []).to(DType::I32)]
    }
    composite polygamma(n: i64, input) {
        if n == 0 {
            return input.apply(F::Digamma, []);
        }
        // No float holds a greater factorial.
        let scale: f64 = (1..=n.min(171)).map(|k| k as f64).product();
        input.require(n > 0, "`polygamma` takes no negative `n`");
        let zeta = input.like(n + 1).apply(F::Zeta, [input.to(DType::F64)]);
        (zeta * if n % 2 == 0 { -scale } else { scale }).to(input.float_dtype())
    }
    composite mvlgamma(input, p: i64) {
        let wide = input.require(p > 0, "`mvlgamma` needs a positive `p`").to(DType::F64);
        let start = input.like((p * (p - 1)) as f64 / 4.0 * PI.ln());
        let terms = input.steps(0..p).map(|step| (wide - step as f64 / 2.0).apply(F::Lgamma, []));
        terms.fold(start, |sum, term| sum + term).to(input.float_dtype())
    }
    composite logit(input, eps: Option<Self>) {
        eps.map_or_else(|| input.apply(F::Logit, []), |eps| input.apply(F::LogitClamped, [eps]))
    }
    composite clamp(input, min: Option<Self>, max: Option<Self>) {
        match (min, max) {
            (Some(min), Some(max)) => input.apply(F::Clamp, [min, max]),
            (Some(min), None) => input.at_least(min),
            (None, Some(max)) => input.at_most(max),
            (None, None) => input.require(false, "`clamp` needs `min`, `max` or both"),
        }
    }
    composite clamp_min(input, min) { input.at_least(min) }
    composite clamp_max(input, max) { input.at_most(max) }
    composite nan_to_num(input, nan = 0.0, posinf: Option<Self>, neginf: Option<Self>) {
        let most = match input.dtype() {
            DType::F64 => f64::MAX,
            DType::F32 => f32::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            DType::F16 => half::f16::MAX.into(),
            DType::F8E5M2 => 57344.0,
            DType::F8E4M3 => 448.0,
            _ => return input,
        };
        let (high, low) = (posinf.unwrap_or(input.like(most)), neginf.unwrap_or(input.like(-most)));
        input.apply(F::NanToNum, [nan, high, low])
    }
    fn r#where(condition, input: Option<Self>, other: Option<Self>) {
        input.zip(other).map(|(input, other)| condition.then(input, other)).unwrap_or_else(|| {
            let cause = "`where` with one argument gives a shape that depends on data";
            condition.refuse(ErrorKind::DataDependentOutputShape, cause, "Write `torch.where(c, a, b)`.")
        })
    }
    fn masked_fill(input, mask, value) { mask.then(value.to(input.dtype()), input) }
    fn isclose(input, other, rtol = 1e-5, atol = 1e-8, equal_nan: bool) {
        let is_double = input.with(|b| b.result_dtype(&[input.operand, other.operand])) == DType::F64;
        let wide = if is_double { DType::F64 } else { DType::F32 };
        let error = (input.to(wide) - other.to(wide)).abs();
        let close = input.eq(other) | error.apply(F::IsFinite, []) & error.le(atol + (rtol * other).abs());
        if equal_nan { close | input.is_nan() & other.is_nan() } else { close }
    }
    fn isreal(input) { input.full_like(input.like(true), Some(DType::Bool)) }

    composite gelu(input, approximate: &str = "none") {
        input.apply(input.choose("approximate", approximate, &[("none", F::Gelu), ("tanh", F::GeluTanh)]), [])
    }
    composite softplus(input, beta = 1.0, threshold = 20.0) { input.apply(F::Softplus, [beta, threshold]) }
    composite elu(input, alpha = 1.0, scale = 1.0, input_scale = 1.0) {
        input.apply(F::Elu, [alpha, scale, input_scale])
    }
    composite celu(input, alpha = 1.0) { input.elu(alpha, input.like(1.0), 1.0 / alpha) }
    composite selu(input) { input.elu(input.like(SELU_ALPHA), input.like(SELU_SCALE), input.like(1.0)) }
    composite leaky_relu(input, negative_slope = 0.01) { input.apply(F::LeakyRelu, [negative_slope]) }
    composite prelu(input, weight) {
        let shape = (1..input.rank()).map(|dim| Operand::from(if dim == 1 { -1 } else { 1 })).collect();
        input.leaky_relu(weight.reshape(shape))
    }
    composite rrelu(input, lower = 1.0 / 8.0, upper = 1.0 / 3.0, training: bool) {
        if training {
            let cause = "`rrelu` in training draws slopes";
            input.refuse(ErrorKind::TorchOpTracing, cause, "Draw them with `hl.rand`.");
        }
        input.leaky_relu((lower + upper) / 2)
    }
    composite hardtanh(input, min_val = -1.0, max_val = 1.0) {
        input.apply(F::Clamp, [min_val, max_val]).to(input.dtype())
    }
    composite relu6(input) { input.apply(F::Clamp, [input.like(0), input.like(6)]) }
    composite hardshrink(input, lambd = 0.5) { input.apply(F::Hardshrink, [lambd]) }
    composite softshrink(input, lambd = 0.5) { input.apply(F::Softshrink, [lambd]) }
    composite threshold(input, threshold, value) {
        input.apply(F::Threshold, [threshold, value]).to(input.dtype())
    }
    composite glu(input, dim: i64 = -1) {
        match input.chunk(2, dim)[..] {
            [x, gate] if !x.size(dim).ne(gate.size(dim)).is_seen() => x * gate.apply(F::Sigmoid, []),
            _ => input.refuse(ErrorKind::ShapeMismatch, "`glu` needs a dimension of even length", ""),
        }
    }
    composite fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max) {
        let levels = (input.to(DType::F32) * (1.0 / scale)).round(0) + zero_point;
        ((levels.apply(F::Clamp, [quant_min, quant_max]) - zero_point) * scale).to(input.dtype())
    }

    /// The bytes of `float8_e8m0fnu` as floats. The least is the subnormal 2^-127, and the greatest is NaN.
    fn decode_exponents(input) {
        let biased = input.to(DType::I32);
        (biased << 23 | (biased.eq(0) | biased.eq(255)).to(DType::I32) << 22).view_dtype(DType::F32)
    }
    /// Rounds to nearest. A tie goes up, but for a subnormal, whose leading bit is 0.
    fn encode_exponents(input) {
        let bits = input.to(DType::F32).view_dtype(DType::I32);
        let is_subnormal = (bits >> 23 & 255).eq(0).to(DType::I32);
        (((bits & 0x7FFF_FFFF).at_most(0x7F80_0000) + 0x40_0000 - is_subnormal) >> 23).to(DType::U8)
    }

    composite chebyshev_polynomial_t(x, n) { x.chebyshev(n, false, 1.0, 0.0) }
    composite chebyshev_polynomial_u(x, n) { x.chebyshev(n, false, 2.0, 0.0) }
    composite chebyshev_polynomial_v(x, n) { x.chebyshev(n, false, 2.0, -1.0) }
    composite chebyshev_polynomial_w(x, n) { x.chebyshev(n, false, 2.0, 1.0) }
    composite shifted_chebyshev_polynomial_t(x, n) { x.chebyshev(n, true, 1.0, 0.0) }
    composite shifted_chebyshev_polynomial_u(x, n) { x.chebyshev(n, true, 2.0, 0.0) }
    composite shifted_chebyshev_polynomial_v(x, n) { x.chebyshev(n, true, 2.0, -1.0) }
    composite shifted_chebyshev_polynomial_w(x, n) { x.chebyshev(n, true, 2.0, 1.0) }
    composite hermite_polynomial_h(x, n) {
        x.polynomial(n, 2.0 * x.widened(), |k, last, before| 2.0 * (last * x - k * before))
    }
    composite hermite_polynomial_he(x, n) {
        x.polynomial(n, x.widened(), |k, last, before| last * x - k * before)
    }
    composite laguerre_polynomial_l(x, n) {
        let linear = 1.0 - x.widened();
        x.polynomial(n, linear, |k, last, before| ((2.0 * k + linear) * last - k * before) / (k + 1.0))
    }
    composite legendre_polynomial_p(x, n) {
        x.polynomial(n, x.widened(), |k, last, before| ((2.0 * k + 1.0) * last * x - k * before) / (k + 1.0))
    }
}

impl Array<'_> {
    /// An orthogonal polynomial, from that of degree 1 and the rule for degree `k + 1` from `k` and `k - 1`.
    fn polynomial(self, degree: Self, linear: Self, next: impl Fn(f64, Self, Self) -> Self) -> Self {
        if degree.is_block() {
            return self.refuse(
                ErrorKind::TorchOpTracing,
                "the degree of a polynomial is a block",
                "Pass an int.",
            );
        }
        let degree = self.like(degree.constant()).number().unwrap_or(0.0) as i64;
        let start = [linear.full_like(self.like(degree >= 0), None), linear];
        let [before, last] =
            self.steps(1..degree).fold(start, |[before, last], k| [last, next(k as f64, last, before)]);
        if degree > 0 { last } else { before }.to(self.float_dtype())
    }

    fn chebyshev(self, degree: Self, shifted: bool, slope: f64, offset: f64) -> Self {
        let x = if shifted { 2.0 * self.widened() - 1 } else { self.widened() };
        self.polynomial(degree, slope * x + offset, |_, last, before| 2.0 * x * last - before)
    }
}
