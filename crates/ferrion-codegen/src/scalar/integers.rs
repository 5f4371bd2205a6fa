//! The tile IR's divisions and shifts, which take any operands, in terms of C's, which do not.

use super::{Builder, Expr, Language};
use ferrion_ir::algebra::{binary_range, cheaper_division, hull};
use ferrion_ir::{BinaryOp, CompareOp, DType};

impl<L: Language> Builder<L> {
    /// `Div`, `Rem`, `FloorDiv` or `Mod` of integers, without a branch.
    pub fn divide(&mut self, op: BinaryOp, a: Expr, b: Expr) -> Expr {
        use BinaryOp::*;
        let (dtype, x, y) = (self.dtype(a), self.known(a), self.known(b));
        match cheaper_division(op, x, y) {
            Some((op, Some(constant))) => return self.with_int(op, a, constant.as_int()),
            Some((op, None)) => return self.divide(op, a, b),
            None if matches!(op, Div | Rem) && y.constant.is_some() && y.range.0 > 0 => {
                return self.binary(op, a, b);
            }
            None => {}
        }
        // Both are multiplied by the divisor's sign, which for a divisor of 0 makes each result 0.
        let sign = self.with_int(Min, b, 1);
        let sign = if y.range.0 < 0 { self.with_int(Max, sign, -1) } else { sign };
        let dividend = self.binary(Mul, a, sign);
        let divisor = if y.range.0 < 0 { self.binary(Mul, b, sign) } else { b };
        // A negative dividend is complemented, which rounds down, or negated, which truncates; then so is the quotient.
        let negative = self.sign_mask(dividend, a, b);
        let mirror = |this: &mut Self, value| {
            let complement = this.binary(Xor, value, negative);
            if matches!(op, Div | Rem) { this.binary(Sub, complement, negative) } else { complement }
        };
        let [top, bottom] = [mirror(self, dividend), divisor].map(|it| self.cast(it, unsigned(dtype)));
        let bottom = self.with_int(Max, bottom, 1);
        let quotient = match self.constant(bottom) {
            Some(_) => self.binary(Div, top, bottom),
            None => L::quotient(self, top, bottom),
        };
        let quotient = self.cast(quotient, dtype);
        let mut result = mirror(self, quotient);
        if matches!(op, Rem | Mod) {
            let product = self.binary(Mul, result, divisor);
            let rest = self.binary(Sub, dividend, product);
            result = self.binary(Mul, rest, sign);
        }
        let positive = (y.range.0.max(1), y.range.1.max(1));
        if let Some(range) = binary_range(op, dtype, x.range, positive).filter(|_| y.range.0 >= 0) {
            self.bound(result, hull(range, (0, 0)));
        }
        result
    }

    /// All ones if `product`, which is `a` times the sign of `b`, is negative as a whole number, and else 0.
    fn sign_mask(&mut self, mut product: Expr, a: Expr, b: Expr) -> Expr {
        let dtype = self.dtype(a);
        if !dtype.is_signed_int() {
            return self.int(dtype, 0);
        }
        if self.interval(b).0 < 0 {
            // The least integer times -1 wraps.
            let differ = self.binary(BinaryOp::Xor, a, b);
            product = self.and(product, differ);
        }
        self.with_int(BinaryOp::Shr, product, dtype.bits() - 1)
    }

    /// `Shl` or `Shr` of `a`, which holds a number of `dtype` and may be wider.
    pub fn shift(&mut self, op: BinaryOp, dtype: DType, a: Expr, count: Expr) -> Expr {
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
}

/// The unsigned integer of the same size.
pub fn unsigned(dtype: DType) -> DType {
    match dtype.bytes() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::U64,
    }
}
