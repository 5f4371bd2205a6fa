//! The table of elementwise functions: for each, its name, its dtype rule and its formula.

use super::bessel::*;
use super::formulas::*;
use super::special::*;
use crate::builder::core::lane::Lane;
use crate::{BinaryOp as B, UnaryOp as U};
use std::f64::consts::{FRAC_1_SQRT_2, LN_2, PI};

/// How a function's dtype follows from the promoted dtype of its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The same.
    Arithmetic,
    /// The same; `Bool` is refused.
    Numeric,
    /// The same, or `F32` for integers.
    Float,
    /// The same; floats are refused.
    Bitwise,
    /// `Bool`, of operands rounded to the promoted dtype.
    Comparison,
    /// `Bool`, of operands that are each `Bool` first.
    Logical,
}

macro_rules! functions {
    ($($rule:ident { $($variant:ident $name:literal |$($lane:ident),*| $formula:expr;)* })*) => {
        crate::named_enum! {
            /// An elementwise function. Its name and the order of its operands are PyTorch's, with keywords
            /// as further operands.
            Function { $($($variant = $name,)*)* }
        }

        impl Function {
            pub fn arity(self) -> usize {
                match self { $($(Function::$variant => [$(stringify!($lane)),*].len(),)*)* }
            }

            pub(crate) fn rule(self) -> Rule {
                match self { $($(Function::$variant)|* => Rule::$rule,)* }
            }

            /// The caller has checked the arity.
            pub(crate) fn formula<'a>(self, lanes: &[Lane<'a>]) -> Lane<'a> {
                match (self, lanes) {
                    $($((Function::$variant, &[$($lane),*]) => $formula,)*)*
                    _ => unreachable!("{self} does not take {} operands", lanes.len()),
                }
            }
        }
    };
}

impl Function {
    /// Whether a call by name stays whole: that of any function on numbers that is no operation of the IR.
    pub(crate) fn is_composite(self) -> bool {
        matches!(self.rule(), Rule::Arithmetic | Rule::Numeric | Rule::Float)
            && U::from_name(self.name()).is_none()
            && B::from_name(self.name()).is_none()
    }
}

functions! {
    Arithmetic {
        Add "add" |a, b| a + b;
        AddScaled "add_scaled" |a, b, alpha| a + alpha * b;
        Mul "mul" |a, b| a * b;
        Addcmul "addcmul" |a, b, c, value| a + value * b * c;
        Maximum "maximum" |a, b| a.max(b);
        Minimum "minimum" |a, b| a.min(b);
        Fmax "fmax" |a, b| a.max(b).unless(a.is_nan(), b).unless(b.is_nan(), a);
        Fmin "fmin" |a, b| a.min(b).unless(a.is_nan(), b).unless(b.is_nan(), a);
        Clamp "clamp" |x, low, high| x.max(low).min(high);
        Abs "abs" |x| x.abs();
        Sign "sign" |x| sign(x);
        Pow "pow" |x, y| pow(x, y);
        Heaviside "heaviside" |x, at_zero| x.gt(0).to(x.dtype()).unless(x.eq(0), at_zero);
        NanToNum "nan_to_num" |x, nan, high, low| nan_to_num(x, nan, high, low);
    }
    Numeric {
        Sub "sub" |a, b| a - b;
        SubScaled "sub_scaled" |a, b, alpha| a - alpha * b;
        Neg "neg" |x| -x;
        FloorDivide "floor_divide" |a, b| floor_divide(a, b);
        TruncDivide "trunc_divide" |a, b| rounded(a / b, U::Trunc);
        Remainder "remainder" |a, b| remainder(a, b);
        Fmod "fmod" |a, b| a % b;
        Floor "floor" |x| rounded(x, U::Floor);
        Ceil "ceil" |x| rounded(x, U::Ceil);
        Trunc "trunc" |x| rounded(x, U::Trunc);
        Round "round" |x| rounded(x, U::Round);
        Frac "frac" |x| x - rounded(x, U::Trunc);
        Relu "relu" |x| x.max(0);
        Threshold "threshold" |x, threshold, value| x.unless(x.le(threshold), value);
    }
    Float {
        Div "div" |a, b| a / b;
        Addcdiv "addcdiv" |a, b, c, value| a + value * b / c;
        Reciprocal "reciprocal" |x| 1.0 / x;
        RoundScaled "round_scaled" |x, up, down| (x * up / down).round() * down / up;
        Lerp "lerp" |a, b, w| w.abs().lt(0.5).then(a + w * (b - a), b - (b - a) * (1.0 - w));
        Sqrt "sqrt" |x| x.sqrt();
        Rsqrt "rsqrt" |x| x.unary(U::Rsqrt);
        Exp "exp" |x| x.exp();
        Exp2 "exp2" |x| x.exp2();
        Expm1 "expm1" |x| x.expm1();
        Log "log" |x| x.log();
        Log2 "log2" |x| x.unary(U::Log2);
        Log10 "log10" |x| x.unary(U::Log10);
        Log1p "log1p" |x| x.log1p();
        Sin "sin" |x| x.sin();
        Cos "cos" |x| x.cos();
        Tan "tan" |x| x.unary(U::Tan);
        Asin "asin" |x| x.unary(U::Asin);
        Acos "acos" |x| x.unary(U::Acos);
        Atan "atan" |x| x.unary(U::Atan);
        Atan2 "atan2" |y, x| y.binary(B::Atan2, x);
        Sinh "sinh" |x| x.unary(U::Sinh);
        Cosh "cosh" |x| x.unary(U::Cosh);
        Tanh "tanh" |x| x.tanh();
        Asinh "asinh" |x| x.unary(U::Asinh);
        Acosh "acosh" |x| x.unary(U::Acosh);
        Atanh "atanh" |x| x.unary(U::Atanh);
        Erf "erf" |x| x.erf();
        Erfc "erfc" |x| x.erfc();
        Lgamma "lgamma" |x| x.unary(U::Lgamma);
        Ndtr "ndtr" |x| 0.5 * (x * -FRAC_1_SQRT_2).erfc();
        Erfinv "erfinv" |x| erfinv(x);
        Erfcx "erfcx" |x| in_f64([x], erfcx);
        Ndtri "ndtri" |x| ndtri(x);
        LogNdtr "log_ndtr" |x| in_f64([x], log_ndtr);
        Digamma "digamma" |x| in_f64([x], digamma);
        Zeta "zeta" |s, q| in_f64([s, q], zeta);
        Igamma "igamma" |a, x| incomplete_gamma(a, x, false);
        Igammac "igammac" |a, x| incomplete_gamma(a, x, true);
        I0 "i0" |x| bessel_i(x, 0, false);
        I0e "i0e" |x| bessel_i(x, 0, true);
        I1 "i1" |x| bessel_i(x, 1, false);
        I1e "i1e" |x| bessel_i(x, 1, true);
        J0 "bessel_j0" |x| bessel_j(x, 0);
        J1 "bessel_j1" |x| bessel_j(x, 1);
        Y0 "bessel_y0" |x| bessel_y(x, 0);
        Y1 "bessel_y1" |x| bessel_y(x, 1);
        K0 "modified_bessel_k0" |x| bessel_k(x, 0, false);
        K1 "modified_bessel_k1" |x| bessel_k(x, 1, false);
        K0e "scaled_modified_bessel_k0" |x| bessel_k(x, 0, true);
        K1e "scaled_modified_bessel_k1" |x| bessel_k(x, 1, true);
        SphericalJ0 "spherical_bessel_j0" |x| spherical_j0(x);
        Mantissa "mantissa" |x| in_f64([x], mantissa);
        Exponent "exponent" |x| in_f64([x], binary_exponent);
        Angle "angle" |x| (x.lt(0).to(x.dtype()) * PI).unless(x.is_nan(), x);
        Sinc "sinc" |x| ((x * PI).sin() / (x * PI)).unless(x.eq(0), 1);
        Deg2rad "deg2rad" |x| x * (PI / 180.0);
        Rad2deg "rad2deg" |x| x * (180.0 / PI);
        Hypot "hypot" |a, b| hypot(a, b);
        Copysign "copysign" |a, b| copysign(a, b);
        Ldexp "ldexp" |a, b| a * b.exp2();
        Logaddexp "logaddexp" |a, b| log_add_exp(a, b, 1.0);
        Logaddexp2 "logaddexp2" |a, b| log_add_exp(a, b, LN_2);
        Xlogy "xlogy" |x, y| (x * y.log()).unless(x.eq(0) & !y.is_nan(), 0);
        Xlog1py "xlog1py" |x, y| (x * y.log1p()).unless(x.eq(0) & !y.is_nan(), 0);
        Entr "entr" |x| (-x * x.log()).unless(x.eq(0), 0).unless(x.lt(0), f64::NEG_INFINITY);
        Logit "logit" |x| (x / (1.0 - x)).log();
        LogitClamped "logit_clamped" |x, eps| clamped_logit(x, eps);
        Sigmoid "sigmoid" |x| 1.0 / (1.0 + (-x).exp());
        Silu "silu" |x| x / (1.0 + (-x).exp());
        Gelu "gelu" |x| x * 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf());
        GeluTanh "gelu_tanh" |x| gelu_tanh(x);
        Mish "mish" |x| x * x.exp().log1p().tanh();
        LogSigmoid "logsigmoid" |x| x.min(0) - (-x.abs()).exp().log1p();
        Softplus "softplus" |x, beta, limit| ((x * beta).exp().log1p() / beta).unless((x * beta).gt(limit), x);
        Softsign "softsign" |x| x / (1.0 + x.abs());
        Elu "elu" |x, alpha, scale, inner| x.gt(0).then(x, (x * inner).expm1() * alpha) * scale;
        LeakyRelu "leaky_relu" |x, slope| x.gt(0).then(x, x * slope);
        Hardsigmoid "hardsigmoid" |x| (x + 3).max(0).min(6) / 6;
        Hardswish "hardswish" |x| x * (x + 3).max(0).min(6) / 6;
        Hardshrink "hardshrink" |x, limit| x.unless(x.abs().le(limit), 0);
        Softshrink "softshrink" |x, limit| x - x.max(-limit).min(limit);
        Tanhshrink "tanhshrink" |x| x - x.tanh();
    }
    Bitwise {
        BitwiseNot "bitwise_not" |x| !x;
        BitwiseAnd "bitwise_and" |a, b| a & b;
        BitwiseOr "bitwise_or" |a, b| a | b;
        BitwiseXor "bitwise_xor" |a, b| a ^ b;
        Gcd "gcd" |a, b| gcd(as_integer(a), as_integer(b));
        Lcm "lcm" |a, b| lcm(as_integer(a), as_integer(b));
        LeftShift "bitwise_left_shift" |a, b| as_integer(a) << as_integer(b);
        RightShift "bitwise_right_shift" |a, b| as_integer(a) >> as_integer(b);
    }
    Comparison {
        Eq "eq" |a, b| a.eq(b);
        Ne "ne" |a, b| a.ne(b);
        Lt "lt" |a, b| a.lt(b);
        Le "le" |a, b| a.le(b);
        Gt "gt" |a, b| a.gt(b);
        Ge "ge" |a, b| a.ge(b);
        IsNan "isnan" |x| x.is_nan();
        IsInf "isinf" |x| is_value(x.abs(), f64::INFINITY);
        IsPosInf "isposinf" |x| is_value(x, f64::INFINITY);
        IsNegInf "isneginf" |x| is_value(x, f64::NEG_INFINITY);
        IsFinite "isfinite" |x| is_finite(x);
        Signbit "signbit" |x| sign_bit(x);
    }
    Logical {
        LogicalNot "logical_not" |x| !x;
        LogicalAnd "logical_and" |a, b| a & b;
        LogicalOr "logical_or" |a, b| a | b;
        LogicalXor "logical_xor" |a, b| a ^ b;
    }
}
