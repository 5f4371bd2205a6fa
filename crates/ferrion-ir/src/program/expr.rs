//! The arithmetic of host code. It is Python's, within 64 bits.

use super::{Program, Variable};
use crate::{CompareOp, DType, EntityRef, Error, ErrorKind, Number, Result, named_enum};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// A `Bool`, an `I64` or an `F64`.
    Number(Number),
    Variable(Variable),
    Apply(Function, Vec<Expr>),
}

named_enum! {
    /// An integer that meets a float becomes one.
    Function {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        Min = "min",
        Max = "max",
        Pow = "pow",
        /// Of integers, rounded down.
        FloorDiv = "floordiv",
        /// Of integers, with the divisor's sign.
        Mod = "mod",
        /// The least power of two that is not below an integer.
        NextPowerOf2 = "next_power_of_2",
        /// It gives a float, as does `Sqrt`.
        Div = "div",
        Sqrt = "sqrt",
        /// It gives an integer, as does `Ceil`.
        Floor = "floor",
        Ceil = "ceil",
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
        And = "and",
        Or = "or",
        Not = "not",
        /// `select(condition, a, b)`.
        Select = "select",
    }
}

impl Function {
    /// The dtype that it gives, if it takes operands of these dtypes.
    fn dtype(self, operands: &[DType]) -> Option<DType> {
        use DType::{Bool, F64, I64};
        use Function::*;
        let wider = |a, b| if a == F64 || b == F64 { F64 } else { I64 };
        Some(match (self, operands) {
            (Add | Sub | Mul | Min | Max | Pow, &[a @ (I64 | F64), b @ (I64 | F64)]) => wider(a, b),
            (FloorDiv | Mod, [I64, I64]) | (NextPowerOf2, [I64]) | (Floor | Ceil, [I64 | F64]) => I64,
            (Div, [I64 | F64, I64 | F64]) | (Sqrt, [I64 | F64]) => F64,
            (Eq | Ne | Lt | Le, [I64 | F64, I64 | F64]) => Bool,
            (Eq | Ne | And | Or, [Bool, Bool]) | (Not, [Bool]) => Bool,
            (Select, &[Bool, a, b]) if a == b => a,
            _ => return None,
        })
    }

    /// `None` where Python would raise, or give an integer beyond 64 bits.
    fn apply(self, operands: &[Number]) -> Option<Number> {
        use Function::*;
        let dtypes: Vec<_> = operands.iter().map(|number| number.dtype()).collect();
        let (dtype, on_floats) = (self.dtype(&dtypes)?, dtypes.contains(&DType::F64));
        let (a, b) = (operands[0], operands[operands.len() - 1]);
        let (x, y) = (a.cast(DType::F64), b.cast(DType::F64));
        let compare = |op| Number::from_bool(if on_floats { x.compare(op, y) } else { a.compare(op, b) });
        let (x, y) = (x.as_float(), y.as_float());
        let float = |value| Number::from_float(DType::F64, value);
        let int = |value: i128| i64::try_from(value).ok().map(|_| Number::from_int(DType::I64, value));
        Some(match self {
            Eq => compare(CompareOp::Eq),
            Ne => compare(CompareOp::Ne),
            Lt => compare(CompareOp::Lt),
            Le => compare(CompareOp::Le),
            And => Number::from_bool(a.as_bool() && b.as_bool()),
            Or => Number::from_bool(a.as_bool() || b.as_bool()),
            Not => Number::from_bool(!a.as_bool()),
            Select => operands[if a.as_bool() { 1 } else { 2 }],
            Min => if compare(CompareOp::Le).as_bool() { a } else { b }.cast(dtype),
            Max => if compare(CompareOp::Lt).as_bool() { b } else { a }.cast(dtype),
            Div => (y != 0.0).then(|| float(x / y))?,
            Sqrt => (x >= 0.0).then(|| float(x.sqrt()))?,
            Floor | Ceil if !on_floats => a,
            Floor => x.is_finite().then(|| int(x.floor() as i128))??,
            Ceil => x.is_finite().then(|| int(x.ceil() as i128))??,
            Add if on_floats => float(x + y),
            Sub if on_floats => float(x - y),
            Mul if on_floats => float(x * y),
            Pow if on_floats => float(x.powf(y)),
            Add => int(a.as_int() + b.as_int())?,
            Sub => int(a.as_int() - b.as_int())?,
            Mul => int(a.as_int() * b.as_int())?,
            Pow => int(a.as_int().checked_pow(b.as_int().try_into().ok()?)?)?,
            FloorDiv => int(floor_div(a.as_int(), b.as_int())?)?,
            Mod => int(a.as_int() - floor_div(a.as_int(), b.as_int())? * b.as_int())?,
            NextPowerOf2 => int((a.as_int().max(1) as u128).next_power_of_two() as i128)?,
        })
    }
}

fn floor_div(dividend: i128, divisor: i128) -> Option<i128> {
    (dividend * divisor.signum()).checked_div_euclid(divisor.abs())
}

impl From<i64> for Expr {
    fn from(value: i64) -> Expr {
        Expr::Number(Number::from_int(DType::I64, value.into()))
    }
}

impl Expr {
    /// `values` has one number for each variable.
    pub fn evaluate(&self, values: &[Number]) -> Result<Number> {
        let found = match self {
            Expr::Number(number) => Some(*number),
            Expr::Variable(variable) => values.get(variable.index()).copied(),
            Expr::Apply(function, operands) => {
                function.apply(&operands.iter().map(|it| it.evaluate(values)).collect::<Result<Vec<_>>>()?)
            }
        };
        found.ok_or_else(|| {
            Error::new(ErrorKind::InvalidApiUsage, format!("`{self}` has no value for these arguments"))
        })
    }
}

impl Program {
    /// `None` for an expression that is not well formed.
    pub fn dtype(&self, expr: &Expr) -> Option<DType> {
        let dtype = match expr {
            Expr::Number(number) => number.dtype(),
            Expr::Variable(variable) => self.variables.get(*variable)?.dtype,
            Expr::Apply(function, operands) => {
                function.dtype(&operands.iter().map(|it| self.dtype(it)).collect::<Option<Vec<_>>>()?)?
            }
        };
        matches!(dtype, DType::Bool | DType::I64 | DType::F64).then_some(dtype)
    }
}
