//! Parameters, and what the trace assumes of them.
//!
//! A scalar parameter stays a run-time value until a constant is needed in its place. It is then *pinned* to
//! its value in the traced call. Two dynamic lengths whose axes meet are *equated*.

use crate::builder::{Builder, Operand};
use crate::{
    Axis, DType, Error, Number, Op, PrimaryMap, Result, Scalar, ScalarParam, Size, SymbolDef, Tensor,
    TensorParam, Type, Value, algebra,
};
use std::collections::HashSet;

impl Builder {
    /// A scalar parameter that is `example` in the traced call.
    pub fn add_scalar(&mut self, name: &str, example: Number, multiple_of: u32) -> Operand {
        let dtype = example.dtype();
        let scalar = self.kernel.scalars.push(ScalarParam { name: name.to_owned(), dtype, multiple_of });
        self.scalar_examples.push(example);
        self.kernel.examples.extend(dtype.is_int().then(|| (scalar, example.as_int() as i64)));
        let operand = self.size_operand(Size::Param(scalar));
        self.name(operand, name);
        operand
    }

    pub fn add_tensor(&mut self, tensor: TensorParam) -> Tensor {
        self.kernel.tensors.push(tensor)
    }

    pub fn tensor_mut(&mut self, tensor: Tensor) -> Option<&mut TensorParam> {
        self.kernel.tensors.get_mut(tensor)
    }

    /// An integer as the host can give it at a launch; anything but a bare parameter is specialised.
    pub fn host_size(&mut self, operand: Operand) -> Option<Size> {
        if let Some(scalar) = self.as_param(operand).filter(|_| self.dtype(operand).is_int()) {
            return Some(Size::Param(scalar));
        }
        self.specialize_int(operand).and_then(|value| value.try_into().ok()).map(Size::Const)
    }

    pub(crate) fn size_operand(&mut self, size: Size) -> Operand {
        match size {
            Size::Const(value) => Operand::Int(value.into()),
            Size::Param(scalar) => {
                let ty = Type::scalar(self.kernel.scalars[scalar].dtype);
                Operand::Scalar(self.emit(Op::Param(scalar), ty))
            }
        }
    }

    /// The parameter that `operand` simplifies to.
    pub(crate) fn as_param(&self, operand: Operand) -> Option<Scalar> {
        let Operand::Scalar(value) = operand else { return None };
        match self.kernel.op(self.polynomial_of(value).as_atom()?) {
            Some(Op::Param(scalar)) => Some(*scalar),
            _ => None,
        }
    }

    pub(crate) fn example_of(&self, op: &Op, dtype: DType) -> Option<Number> {
        match *op {
            Op::Const(number) => Some(number),
            Op::Param(scalar) => Some(self.scalar_examples[scalar]),
            Op::Length(axis) => self.static_lanes(axis).map(|lanes| Number::from_int(dtype, lanes.into())),
            _ => algebra::evaluate(op, dtype, &|value| self.examples.get(&value).copied()),
        }
    }

    /// The constant that `operand` is in the traced call, if parameters alone decide it.
    pub fn example(&self, operand: Operand) -> Option<Operand> {
        match operand {
            Operand::Scalar(value) => self.examples.get(&value).map(|&number| number.into()),
            Operand::Block(_) => None,
            constant => Some(constant),
        }
    }

    pub(crate) fn example_int(&self, operand: Operand) -> Option<i128> {
        if let Operand::Int(value) = self.example(operand)? { Some(value) } else { None }
    }

    /// As [`Builder::example`], and pins the parameters that decide it.
    pub fn specialize(&mut self, operand: Operand) -> Option<Operand> {
        let example = self.example(operand)?;
        let mut pending: Vec<Value> = operand.value().into_iter().collect();
        let mut seen = HashSet::new();
        while let Some(value) = pending.pop() {
            match self.kernel.op(value).filter(|_| seen.insert(value)) {
                Some(&Op::Param(scalar)) => self.pin(scalar),
                Some(op) => pending.extend(op.operands()),
                None => {}
            }
        }
        Some(example)
    }

    pub(crate) fn specialize_int(&mut self, operand: Operand) -> Option<i128> {
        match self.specialize(operand)? {
            Operand::Int(value) => Some(value),
            Operand::Bool(value) => Some(value.into()),
            _ => None,
        }
    }

    /// The constant for an argument that cannot be a run-time value.
    pub(crate) fn require_int(&mut self, operand: Operand, what: &str) -> Result<i128> {
        self.specialize_int(operand).ok_or_else(|| self.not_constant(what))
    }

    fn not_constant(&self, what: &str) -> Error {
        self.misuse(format!("{what} must be an integer that is known when the kernel is compiled"))
    }

    fn pin(&mut self, scalar: Scalar) {
        if !self.pinned.insert(scalar) {
            return;
        }
        if let Some(Axis::Symbol(symbol)) = self.find_covering(scalar) {
            let axis = match u64::try_from(self.scalar_examples[scalar].as_int()) {
                Ok(length @ 1..) => Axis::Fixed(length),
                _ => self.bounded_axis(Operand::Int(0), 1),
            };
            self.joined.insert(symbol, axis);
        }
        for (a, b) in self.equated.clone() {
            if a == scalar || b == scalar {
                self.pin(a);
                self.pin(b);
            }
        }
    }

    pub(crate) fn find_covering(&self, scalar: Scalar) -> Option<Axis> {
        let covers = |def: &SymbolDef| matches!(def, SymbolDef::Covering { length, .. } if *length == scalar);
        self.kernel.symbols.iter().find(|(_, def)| covers(def)).map(|(symbol, _)| Axis::Symbol(symbol))
    }

    /// The parameter that is the length of a dynamic slice axis.
    pub(crate) fn covered(&self, axis: Axis) -> Option<Scalar> {
        let Axis::Symbol(symbol) = self.canonical(axis) else { return None };
        match self.kernel.symbols[symbol] {
            SymbolDef::Covering { length, .. } => Some(length),
            _ => None,
        }
    }

    /// Makes a dynamic slice axis a fixed one, for an operation that needs its lanes to be its elements.
    pub(crate) fn settle(&mut self, axis: Axis) -> Axis {
        if let Some(scalar) = self.covered(axis) {
            self.pin(scalar);
        }
        self.canonical(axis)
    }

    /// The value of each scalar parameter in the traced call.
    pub fn examples(&self) -> &PrimaryMap<Scalar, Number> {
        &self.scalar_examples
    }

    /// The scalar parameters that must keep their value in the traced call.
    pub fn pinned(&self) -> impl Iterator<Item = Scalar> {
        self.pinned.iter().copied()
    }

    /// The pairs of scalar parameters that must stay equal.
    pub fn equated(&self) -> &[(Scalar, Scalar)] {
        &self.equated
    }
}
