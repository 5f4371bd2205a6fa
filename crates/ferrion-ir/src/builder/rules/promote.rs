//! Dtypes: PyTorch's promotion, extended to the pairs that it refuses.

use crate::builder::{Block, Builder, Operand};
use crate::{DType, Number, Result, Value};

/// Bool, then integers, then floats.
pub(crate) fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// As `torch.promote_types`.
pub(crate) fn promote(a: DType, b: DType) -> DType {
    let (narrow, wide) = if (category(a), a.bytes()) <= (category(b), b.bytes()) { (a, b) } else { (b, a) };
    if a == b || category(a) != category(b) {
        wide
    } else if a.is_float() {
        if a.bytes() == b.bytes() { DType::F32 } else { wide }
    } else if a.is_signed_int() == b.is_signed_int() || wide.is_signed_int() && wide.bytes() > narrow.bytes()
    {
        wide
    } else {
        match wide.bytes() {
            1 => DType::I16,
            2 => DType::I32,
            _ => DType::I64,
        }
    }
}

/// The dtype in which arithmetic on `dtype` is done.
pub(crate) fn widened(dtype: DType) -> DType {
    if dtype.is_narrow_float() { DType::F32 } else { dtype }
}

pub(crate) fn fits(value: i128, dtype: DType) -> bool {
    dtype.int_range().is_some_and(|(least, most)| (least..=most).contains(&value))
}

impl Builder {
    /// The dtype of a block; for a constant or a scalar, the one in which it is held.
    pub fn dtype(&self, operand: impl Into<Operand>) -> DType {
        match operand.into() {
            Operand::Bool(_) => DType::Bool,
            Operand::Int(_) => DType::I64,
            Operand::Float(_) => DType::F64,
            Operand::Scalar(value) | Operand::Block(Block { value, .. }) => self.dtype_of(value),
        }
    }

    /// The dtype that PyTorch gives a tensor made from `operand`.
    pub(crate) fn default_dtype(&self, operand: Operand) -> DType {
        match self.dtype(operand) {
            dtype if operand.block().is_some() => dtype,
            DType::Bool => DType::Bool,
            dtype if dtype.is_float() => self.default_float(),
            _ => DType::I64,
        }
    }

    /// As `torch.result_type`: blocks with axes decide, then those of rank 0, then weak values, and each
    /// later kind counts only if it is of a higher category.
    pub fn result_dtype(&self, operands: &[Operand]) -> DType {
        let highest = operands.iter().map(|&operand| category(self.dtype(operand))).max();
        let tier = |operand: Operand| operand.block().map_or(2, |_| u8::from(self.rank(operand) == 0));
        let deciding = operands.iter().filter(|&&operand| Some(category(self.dtype(operand))) == highest);
        let first = deciding.clone().map(|&operand| tier(operand)).min();
        let dtypes = deciding.filter(|&&operand| Some(tier(operand)) == first);
        dtypes.map(|&operand| self.default_dtype(operand)).reduce(promote).unwrap_or(DType::F32)
    }

    /// The dtype in which integer constants and scalars are combined.
    pub(crate) fn weak_int_dtype(&self, operands: &[Operand]) -> DType {
        let is_wide = |&operand: &Operand| match operand {
            Operand::Int(value) => !fits(value, DType::I32),
            _ => operand.value().is_some() && !fits_in(self.dtype(operand), DType::I32),
        };
        let constant = operands.iter().all(|operand| operand.value().is_none());
        if constant || operands.iter().any(is_wide) { DType::I64 } else { self.options.index_dtype }
    }

    /// The dtype in which constants and scalars of any category are combined, as Python would.
    pub(crate) fn weak_dtype(&self, operands: &[Operand]) -> DType {
        match operands.iter().map(|&operand| category(self.dtype(operand))).max() {
            Some(0) => DType::Bool,
            Some(1) => self.weak_int_dtype(operands),
            _ => {
                let held = operands.iter().filter_map(|operand| Some(self.dtype_of(operand.value()?)));
                held.filter(|dtype| dtype.is_float()).reduce(promote).unwrap_or(DType::F64)
            }
        }
    }

    pub(crate) fn convert(&mut self, operand: Operand, dtype: DType) -> Value {
        match operand {
            Operand::Bool(value) => self.int(dtype, value.into()),
            Operand::Int(value) => self.int(dtype, value),
            Operand::Float(value) => self.constant(Number::from_float(dtype, value)),
            Operand::Scalar(value) | Operand::Block(Block { value, .. }) => self.cast(value, dtype),
        }
    }

    /// As `Tensor.to`. A constant or a scalar becomes a block of rank 0.
    pub fn to(&mut self, operand: impl Into<Operand>, dtype: DType) -> Block {
        let operand = operand.into();
        let value = self.convert(operand, dtype);
        operand.block().map_or(value.into(), |block| Block { value, ..block })
    }

    /// `operand` as a block, with PyTorch's default dtype if it is weak.
    pub fn as_block(&mut self, operand: Operand) -> Block {
        self.to(operand, self.default_dtype(operand))
    }

    /// As `Tensor.item`, and as Python's `bool`, `int` or `float` when `like` is a dtype of that category.
    pub fn item(&mut self, operand: Operand, like: DType) -> Result<Operand> {
        let mut operand = operand;
        if let Some(block) = operand.block() {
            let axes = self.axes_of(block.value);
            let axes: Vec<_> = axes.into_iter().map(|axis| self.settle(axis)).collect();
            if !axes.iter().all(|&axis| self.is_unit(axis)) {
                let cause = format!("a block of shape {} is not a single number", self.describe(&axes));
                let remedy = "Choose per element with `torch.where`, or reduce the block, as with `.any()`.";
                return Err(self.error(crate::ErrorKind::ShapeMismatch, cause, remedy));
            }
            operand = Operand::Scalar(self.view(block.value, Vec::new(), &[]));
        }
        let dtype = match category(like) {
            0 => DType::Bool,
            1 => self.weak_int_dtype(&[operand]),
            _ => DType::F64,
        };
        let value = self.convert(operand, dtype);
        Ok(self.weak(value))
    }

    /// Python's `bool(operand)`.
    pub fn truth(&mut self, operand: Operand) -> Result<Operand> {
        self.item(operand, DType::Bool)
    }
}

/// Whether `wide` holds every value of the integer dtype `narrow`.
pub(crate) fn fits_in(narrow: DType, wide: DType) -> bool {
    narrow.int_range().is_some_and(|(least, most)| fits(least, wide) && fits(most, wide))
}
