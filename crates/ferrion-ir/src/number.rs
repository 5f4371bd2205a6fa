//! One element and its arithmetic: the single definition of what each elementwise operation means.
//! Constant folding, the interpreter and the simulator all come here.

use crate::{BinaryOp, CompareOp, DType, UnaryOp};
use half::{bf16, f16};
use std::cmp::Ordering;

/// Equal numbers have equal bits, so a NaN equals itself and `-0.0` is not `0.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Number {
    dtype: DType,
    bits: u64,
}

/// An 8-bit float format.
struct Fp8 {
    mantissa_bits: i32,
    bias: i32,
    /// The first pattern, without its sign, that is not a finite number.
    overflow: u64,
}

const E4M3: Fp8 = Fp8 { mantissa_bits: 3, bias: 7, overflow: 0x7f };
const E5M2: Fp8 = Fp8 { mantissa_bits: 2, bias: 15, overflow: 0x7c };
const FP8_NAN: u64 = 0x7f;

impl Fp8 {
    fn decode(&self, bits: u64) -> f64 {
        let magnitude = bits & 0x7f;
        let exponent = (magnitude >> self.mantissa_bits) as i32;
        let value = if magnitude > self.overflow || magnitude == FP8_NAN {
            f64::NAN
        } else if magnitude == self.overflow {
            f64::INFINITY
        } else {
            let steps = magnitude - ((exponent.max(1) as u64 - 1) << self.mantissa_bits);
            libm::ldexp(steps as f64, exponent.max(1) - self.bias - self.mantissa_bits)
        };
        if bits & 0x80 == 0 { value } else { -value }
    }

    fn encode(&self, value: f32) -> u64 {
        let sign = u64::from(value.is_sign_negative()) << 7;
        if value.is_nan() {
            return sign | FP8_NAN;
        }
        let exponent = (((value.to_bits() >> 23) & 0xff) as i32 - 127 + self.bias).max(1);
        let steps = libm::ldexp(f64::from(value.abs()), self.mantissa_bits + self.bias - exponent);
        let below = (exponent as u64 - 1) << self.mantissa_bits;
        sign | below.saturating_add(steps.round_ties_even() as u64).min(self.overflow)
    }
}

impl Number {
    /// Takes the low bits that `dtype` has.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        let spare = 64 - dtype.bits();
        let bits = match dtype {
            DType::Bool => u64::from(bits as u8 != 0),
            _ if dtype.is_signed_int() => ((bits << spare) as i64 >> spare) as u64,
            _ => bits << spare >> spare,
        };
        Number { dtype, bits }
    }

    pub fn from_bool(value: bool) -> Self {
        Number { dtype: DType::Bool, bits: value.into() }
    }

    /// Integers wrap and floats round.
    pub fn from_int(dtype: DType, value: i128) -> Self {
        match dtype {
            DType::Bool => Number::from_bool(value != 0),
            DType::F64 => Number::from_float(dtype, value as f64),
            _ if dtype.is_float() => Number::from_float(dtype, f64::from(value as f32)),
            _ => Number::from_bits(dtype, value as u64),
        }
    }

    /// Floats round to even, narrow ones by way of `f32` as in PyTorch. Integers truncate.
    pub fn from_float(dtype: DType, value: f64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F64 => value.to_bits(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F8E4M3 => E4M3.encode(value as f32),
            DType::F8E5M2 => E5M2.encode(value as f32),
            _ => value as i128 as u64,
        };
        Number::from_bits(dtype, bits)
    }

    pub fn zero(dtype: DType) -> Self {
        Number { dtype, bits: 0 }
    }

    /// The number that `op` leaves others unchanged with, if it is one that reductions use.
    pub fn identity(op: BinaryOp, dtype: DType) -> Option<Self> {
        let extreme = |greatest: bool| match dtype.int_range() {
            Some((least, most)) => Number::from_int(dtype, if greatest { most } else { least }),
            None => Number::from_float(dtype, if greatest { f64::INFINITY } else { f64::NEG_INFINITY }),
        };
        match op {
            BinaryOp::Add | BinaryOp::Or | BinaryOp::Xor => Some(Number::zero(dtype)),
            BinaryOp::Mul => Some(Number::from_int(dtype, 1)),
            BinaryOp::And => Some(Number::from_int(dtype, -1)),
            BinaryOp::Min => Some(extreme(true)),
            BinaryOp::Max => Some(extreme(false)),
            _ => None,
        }
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The pattern in memory, extended to 64 bits: with its sign for signed integers, else with zeros.
    pub fn bits(self) -> u64 {
        self.bits
    }

    pub fn as_bool(self) -> bool {
        if self.dtype.is_float() { self.as_float() != 0.0 } else { self.bits != 0 }
    }

    pub fn as_int(self) -> i128 {
        match self.dtype {
            dtype if dtype.is_float() => self.as_float() as i128,
            dtype if dtype.is_signed_int() => (self.bits as i64).into(),
            _ => self.bits.into(),
        }
    }

    pub fn as_float(self) -> f64 {
        match self.dtype {
            DType::F64 => f64::from_bits(self.bits),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F16 => f16::from_bits(self.bits as u16).into(),
            DType::BF16 => bf16::from_bits(self.bits as u16).into(),
            DType::F8E4M3 => E4M3.decode(self.bits),
            DType::F8E5M2 => E5M2.decode(self.bits),
            _ => self.as_int() as f64,
        }
    }

    /// As PyTorch's `Tensor.to`.
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype {
            self
        } else if self.dtype.is_float() {
            Number::from_float(dtype, self.as_float())
        } else {
            Number::from_int(dtype, self.as_int())
        }
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        use UnaryOp::*;
        if !self.dtype.is_float() {
            let x = self.as_int();
            return match op {
                Not if self.dtype == DType::Bool => Number::from_bool(x == 0),
                Not => Number::from_int(self.dtype, !x),
                Neg => Number::from_int(self.dtype, -x),
                Abs => Number::from_int(self.dtype, x.abs()),
                _ => self,
            };
        }
        let x = self.as_float();
        let result = match op {
            Neg => -x,
            Abs => x.abs(),
            Not => x,
            Floor => x.floor(),
            Ceil => x.ceil(),
            Trunc => x.trunc(),
            Round => x.round_ties_even(),
            Sqrt => x.sqrt(),
            Rsqrt => x.sqrt().recip(),
            Exp => x.exp(),
            Exp2 => x.exp2(),
            Expm1 => x.exp_m1(),
            Log => x.ln(),
            Log2 => x.log2(),
            Log10 => x.log10(),
            Log1p => x.ln_1p(),
            Sin => x.sin(),
            Cos => x.cos(),
            Tan => x.tan(),
            Asin => x.asin(),
            Acos => x.acos(),
            Atan => x.atan(),
            Sinh => x.sinh(),
            Cosh => x.cosh(),
            Tanh => x.tanh(),
            Asinh => libm::asinh(x),
            Acosh if x < 1.0 => f64::NAN,
            Acosh => libm::acosh(x),
            Atanh => libm::atanh(x),
            Erf => libm::erf(x),
            Erfc => libm::erfc(x),
            Lgamma => libm::lgamma(x),
        };
        Number::from_float(self.dtype, result)
    }

    pub fn binary(self, op: BinaryOp, other: Number) -> Self {
        if self.dtype.is_float() {
            Number::from_float(self.dtype, float_binary(op, self.as_float(), other.as_float()))
        } else {
            Number::from_int(self.dtype, int_binary(op, self.as_int(), other.as_int(), self.dtype.bits()))
        }
    }

    /// `self * factor + addend` in `F32` or `F64`, rounded once.
    pub fn multiply_add(self, factor: Number, addend: Number) -> Self {
        let [a, b, c] = [self, factor, addend].map(Number::as_float);
        let sum = if self.dtype == DType::F32 {
            (a as f32).mul_add(b as f32, c as f32).into()
        } else {
            a.mul_add(b, c)
        };
        Number::from_float(self.dtype, sum)
    }

    pub fn compare(self, op: CompareOp, other: Number) -> bool {
        let order = if self.dtype.is_float() {
            self.as_float().partial_cmp(&other.as_float())
        } else {
            Some(self.as_int().cmp(&other.as_int()))
        };
        match op {
            CompareOp::Eq => order.is_some_and(Ordering::is_eq),
            CompareOp::Ne => !order.is_some_and(Ordering::is_eq),
            CompareOp::Lt => order.is_some_and(Ordering::is_lt),
            CompareOp::Le => order.is_some_and(Ordering::is_le),
            CompareOp::Gt => order.is_some_and(Ordering::is_gt),
            CompareOp::Ge => order.is_some_and(Ordering::is_ge),
        }
    }
}

fn float_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    use BinaryOp::*;
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Rem => a % b,
        Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
        Min => a.min(b),
        Max => a.max(b),
        Pow => a.powf(b),
        Atan2 => a.atan2(b),
        FloorDiv | Mod | And | Or | Xor | Shl | Shr => f64::NAN,
    }
}

fn int_binary(op: BinaryOp, a: i128, b: i128, bits: u32) -> i128 {
    use BinaryOp::*;
    let shift = if (0..bits.into()).contains(&b) { b as u32 } else { bits };
    let floored = || a / b - i128::from(a % b != 0 && (a < 0) != (b < 0));
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a.wrapping_mul(b),
        Div | Rem | FloorDiv | Mod if b == 0 => 0,
        Div => a / b,
        Rem => a % b,
        FloorDiv => floored(),
        Mod => a - floored() * b,
        Min => a.min(b),
        Max => a.max(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Shl => a << shift,
        Shr => a >> shift,
        Pow | Atan2 => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_fp8_pattern_survives_a_round_trip() {
        for dtype in [DType::F8E4M3, DType::F8E5M2] {
            for number in (0..256).map(|bits| Number::from_bits(dtype, bits)) {
                assert!(number.as_float().is_nan() || number.cast(DType::F32).cast(dtype) == number);
            }
        }
        assert_eq!(Number::from_bits(DType::F8E4M3, 0x7e).as_float(), 448.0);
        assert_eq!(Number::from_bits(DType::F8E5M2, 0x7b).as_float(), 57344.0);
        assert_eq!(Number::from_float(DType::F8E4M3, 17.0).as_float(), 16.0);
        assert_eq!(Number::from_float(DType::F8E4M3, 19.0).as_float(), 20.0);
    }

    #[test]
    fn integer_division_follows_python() {
        let int = |value| Number::from_int(DType::I32, value);
        assert_eq!(int(-7).binary(BinaryOp::FloorDiv, int(2)), int(-4));
        assert_eq!(int(-7).binary(BinaryOp::Mod, int(2)), int(1));
        assert_eq!(int(-7).binary(BinaryOp::Rem, int(2)), int(-1));
        assert_eq!(int(-7).binary(BinaryOp::Div, int(0)), int(0));
        assert_eq!(int(-7).binary(BinaryOp::Shr, int(40)), int(-1));
    }
}
