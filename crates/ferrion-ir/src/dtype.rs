//! Element types.

use crate::named_enum;

named_enum! {
    DType {
        Bool = "bool",
        I8 = "i8",
        I16 = "i16",
        I32 = "i32",
        I64 = "i64",
        U8 = "u8",
        U16 = "u16",
        U32 = "u32",
        U64 = "u64",
        F8E4M3 = "f8e4m3",
        F8E5M2 = "f8e5m2",
        F16 = "f16",
        BF16 = "bf16",
        F32 = "f32",
        F64 = "f64",
    }
}

impl DType {
    /// The size in memory. A `Bool` is one byte holding 0 or 1.
    pub fn bytes(self) -> u32 {
        use DType::*;
        match self {
            Bool | I8 | U8 | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        }
    }

    pub fn bits(self) -> u32 {
        8 * self.bytes()
    }

    pub fn is_float(self) -> bool {
        self.is_narrow_float() || matches!(self, DType::F32 | DType::F64)
    }

    /// Narrow floats are stored, moved, cast and multiplied in dots. Other arithmetic widens them first.
    pub fn is_narrow_float(self) -> bool {
        matches!(self, DType::F8E4M3 | DType::F8E5M2 | DType::F16 | DType::BF16)
    }

    pub fn is_signed_int(self) -> bool {
        matches!(self, DType::I8 | DType::I16 | DType::I32 | DType::I64)
    }

    pub fn is_unsigned_int(self) -> bool {
        matches!(self, DType::U8 | DType::U16 | DType::U32 | DType::U64)
    }

    pub fn is_int(self) -> bool {
        self.is_signed_int() || self.is_unsigned_int()
    }

    /// The least and the greatest value of an integer type or `Bool`.
    pub fn int_range(self) -> Option<(i128, i128)> {
        match self {
            DType::Bool => Some((0, 1)),
            _ if self.is_signed_int() => Some((-(1 << (self.bits() - 1)), (1 << (self.bits() - 1)) - 1)),
            _ if self.is_unsigned_int() => Some((0, (1 << self.bits()) - 1)),
            _ => None,
        }
    }
}
