//! The tile IR's elementwise operations, in terms of those that C defines for every operand.

use super::{Builder, Expr, Node, Own};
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
            let wide = self.pure(Own::Widen(from, a), self.ty(a).with_dtype(DType::F32));
            self.tile_cast(DType::F32, to, wide)
        } else if to == DType::Bool {
            self.compare_int(CompareOp::Ne, a, 0)
        } else if to.is_narrow_float() {
            let wide = self.convert(a, DType::F32);
            self.pure(Own::Narrow(to, wide), self.ty(wide).with_dtype(DType::I32))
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
