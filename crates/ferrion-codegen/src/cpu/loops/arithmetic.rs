//! The tile IR's elementwise operations, in terms of those that C defines for every operand.

use super::{Builder, Expr, Node};
use ferrion_ir::{BinaryOp, CompareOp, DType, Number, UnaryOp};

/// The type that holds `dtype` in a register.
pub fn in_register(dtype: DType) -> DType {
    if dtype != DType::Bool && dtype.bits() < 32 { DType::I32 } else { dtype }
}

/// The type that holds `dtype` in memory.
pub fn in_memory(dtype: DType) -> DType {
    match dtype {
        DType::Bool | DType::F8E4M3 | DType::F8E5M2 => DType::U8,
        DType::F16 | DType::BF16 => DType::U16,
        _ => dtype,
    }
}

impl Builder {
    /// A constant of any dtype.
    pub fn number(&mut self, number: Number) -> Expr {
        self.literal(Number::from_bits(in_register(number.dtype()), number.bits()))
    }

    /// Keeps the bits that `dtype` has, and extends them.
    pub fn wrap(&mut self, dtype: DType, a: Expr) -> Expr {
        if in_register(dtype) == dtype {
            a
        } else if dtype.is_signed_int() {
            let raised = self.with_int(BinaryOp::Shl, a, 32 - dtype.bits());
            self.with_int(BinaryOp::Shr, raised, 32 - dtype.bits())
        } else {
            self.with_int(BinaryOp::And, a, (1 << dtype.bits()) - 1)
        }
    }

    pub fn not(&mut self, a: Expr) -> Expr {
        self.with_int(BinaryOp::Xor, a, -1)
    }

    fn negate(&mut self, a: Expr) -> Expr {
        let zero = self.int(self.dtype(a), 0);
        self.binary(BinaryOp::Sub, zero, a)
    }

    pub fn tile_unary(&mut self, op: UnaryOp, dtype: DType, a: Expr) -> Expr {
        let result = match op {
            _ if dtype.is_float() => self.pure(Node::Unary(op, a), self.ty(a)),
            UnaryOp::Not => self.not(a),
            UnaryOp::Neg => self.negate(a),
            _ => {
                let (negative, negated) = (self.compare_int(CompareOp::Lt, a, 0), self.negate(a));
                self.select(negative, negated, a)
            }
        };
        self.wrap(dtype, result)
    }

    pub fn tile_binary(&mut self, op: BinaryOp, dtype: DType, a: Expr, b: Expr) -> Expr {
        use BinaryOp::*;
        let result = match op {
            Div | Rem | FloorDiv | Mod if dtype.is_int() => self.divide(op, a, b),
            Shl | Shr => self.shift(op, dtype, a, b),
            And | Or | Xor | Min | Max => return self.binary(op, a, b),
            _ => self.binary(op, a, b),
        };
        self.wrap(dtype, result)
    }

    /// The two divisors that can trap, 0 and -1, are replaced by 1 and their results put right afterwards.
    fn divide(&mut self, op: BinaryOp, a: Expr, b: Expr) -> Expr {
        use BinaryOp::*;
        let dtype = self.dtype(a);
        match (op, self.as_int(b).filter(|&divisor| divisor > 0 && divisor.count_ones() == 1)) {
            (FloorDiv, Some(power)) => return self.with_int(Shr, a, power.trailing_zeros()),
            (Mod, Some(power)) => return self.with_int(And, a, power - 1),
            _ => {}
        }
        let [zero, one] = [0, 1].map(|value| self.int(dtype, value));
        let never = self.literal(Number::from_bool(false));
        let by_zero = self.compare(CompareOp::Eq, b, zero);
        let by_minus_one = if dtype.is_signed_int() { self.compare_int(CompareOp::Eq, b, -1) } else { never };
        let traps = self.binary(Or, by_zero, by_minus_one);
        let divisor = self.select(traps, one, b);
        let (quotient, remainder) = self.quotient_and_remainder(a, divisor);
        let rounds_up = if matches!(op, FloorDiv | Mod) {
            let [below, divisor_below] = [a, b].map(|x| self.compare(CompareOp::Lt, x, zero));
            let signs_differ = self.binary(Xor, below, divisor_below);
            let inexact = self.compare(CompareOp::Ne, remainder, zero);
            self.and(inexact, signs_differ)
        } else {
            never
        };
        if matches!(op, Rem | Mod) {
            let correction = self.select(rounds_up, b, zero);
            return self.binary(Add, remainder, correction);
        }
        let correction = self.select(rounds_up, one, zero);
        let (quotient, negated) = (self.binary(Sub, quotient, correction), self.negate(a));
        let quotient = self.select(by_minus_one, negated, quotient);
        self.select(by_zero, zero, quotient)
    }

    /// No CPU divides vectors of integers, but `F64` gives every quotient of 32-bit ones exactly.
    fn quotient_and_remainder(&mut self, a: Expr, b: Expr) -> (Expr, Expr) {
        let is_vector = self.ty(a).is_vector() || self.ty(b).is_vector();
        if !is_vector || self.dtype(a) != DType::I32 || self.constant(b).is_some() {
            return (self.binary(BinaryOp::Div, a, b), self.binary(BinaryOp::Rem, a, b));
        }
        let [x, y] = [a, b].map(|operand| self.convert(operand, DType::F64));
        let quotient = self.binary(BinaryOp::Div, x, y);
        let quotient = self.convert(quotient, DType::I32);
        let product = self.binary(BinaryOp::Mul, quotient, b);
        (quotient, self.binary(BinaryOp::Sub, a, product))
    }

    fn shift(&mut self, op: BinaryOp, dtype: DType, a: Expr, count: Expr) -> Expr {
        let valid = self.within(count, 0, (dtype.bits() - 1).into());
        let longest = self.int(self.dtype(count), self.dtype(count).bits() - 1);
        let count = self.select(valid, count, longest);
        let shifted = self.binary(op, a, count);
        if op == BinaryOp::Shr && dtype.is_signed_int() {
            return shifted;
        }
        let zero = self.int(self.dtype(a), 0);
        self.select(valid, shifted, zero)
    }

    /// `least <= a && a <= most`
    pub fn within(&mut self, a: Expr, least: i128, most: i128) -> Expr {
        let (above, below) =
            (self.compare_int(CompareOp::Ge, a, least), self.compare_int(CompareOp::Le, a, most));
        self.and(above, below)
    }

    pub fn tile_compare(&mut self, op: CompareOp, a: Expr, b: Expr) -> Expr {
        let [a, b] = [a, b].map(|x| match self.dtype(x) {
            DType::Bool => self.tile_cast(DType::Bool, DType::I32, x),
            _ => x,
        });
        self.compare(op, a, b)
    }

    pub fn tile_cast(&mut self, from: DType, to: DType, a: Expr) -> Expr {
        if from == to {
            a
        } else if from == DType::Bool {
            let [one, zero] = [1, 0].map(|value| self.number(Number::from_int(to, value)));
            self.select(a, one, zero)
        } else if to == DType::BF16 && from.bits() == 8 {
            // Every value of 8 bits fits, so there is nothing to round.
            let wide = self.tile_cast(from, DType::F32, a);
            let bits = self.tile_bitcast(DType::U32, wide);
            let bits = self.with_int(BinaryOp::Shr, bits, 16);
            self.convert(bits, DType::I32)
        } else if from.is_narrow_float() {
            let wide = self.pure(Node::Widen(from, a), self.ty(a).with_dtype(DType::F32));
            self.tile_cast(DType::F32, to, wide)
        } else if to == DType::Bool {
            self.compare_int(CompareOp::Ne, a, 0)
        } else if to.is_narrow_float() {
            let wide = self.convert(a, DType::F32);
            self.pure(Node::Narrow(to, wide), self.ty(wide).with_dtype(DType::I32))
        } else {
            let converted = self.convert(a, in_register(to));
            self.wrap(to, converted)
        }
    }

    pub fn tile_bitcast(&mut self, to: DType, a: Expr) -> Expr {
        if in_register(to) == self.dtype(a) {
            self.wrap(to, a)
        } else {
            self.pure(Node::Bitcast(a), self.ty(a).with_dtype(to))
        }
    }
}
