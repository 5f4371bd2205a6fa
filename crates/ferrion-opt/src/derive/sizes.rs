//! Arithmetic on what the host knows at a launch. Variable `n` of an expression is the kernel's scalar `n`.

use super::emit::lanes;
use ferrion_ir::program::{Expr, Function, Variable};
use ferrion_ir::{BinaryOp, DType, EntityRef, Kernel, Number, Op, Size, TensorParam, Value};

/// Taken for a scalar of which the kernel has no example.
const UNKNOWN: i64 = 1024;
/// How many instructions deep a value is followed.
const DEPTH: u32 = 12;

pub fn of_size(size: Size) -> Expr {
    match size {
        Size::Const(value) => value.into(),
        Size::Param(scalar) => Expr::Variable(Variable::new(scalar.index())),
    }
}

pub fn truth(holds: bool) -> Expr {
    Expr::Number(Number::from_bool(holds))
}

pub fn constant(expr: &Expr) -> Option<i64> {
    if let Expr::Number(number) = expr { Some(number.as_int() as i64) } else { None }
}

pub fn apply<const N: usize>(function: Function, operands: [Expr; N]) -> Expr {
    use Function::*;
    let whole = Expr::Apply(function, operands.to_vec());
    let (a, b) = (&operands[0], &operands[N - 1]);
    match (function, constant(a), constant(b)) {
        (_, Some(_), Some(_)) => whole.evaluate(&[]).map_or(whole, Expr::Number),
        (Add | Sub, _, Some(0)) | (Mul | FloorDiv | And, _, Some(1)) | (And, Some(0), _) => a.clone(),
        (Add, Some(0), _) | (Mul | And, Some(1), _) | (And, _, Some(0)) => b.clone(),
        (Min | Max, ..) if a == b => a.clone(),
        (Eq, ..) if a == b => truth(true),
        _ => whole,
    }
}

pub fn product(factors: impl IntoIterator<Item = Expr>) -> Expr {
    factors.into_iter().fold(1.into(), |all, factor| apply(Function::Mul, [all, factor]))
}

/// It holds for a divisor of either sign.
pub fn ceil_div(dividend: Expr, divisor: Expr) -> Expr {
    let negated = |expr| apply(Function::Sub, [0.into(), expr]);
    match constant(&divisor) {
        Some(1) => dividend,
        _ => negated(apply(Function::FloorDiv, [negated(dividend), divisor])),
    }
}

/// The lengths of a tensor, but 1 where it repeats its elements.
pub fn distinct_sizes(tensor: &TensorParam) -> Vec<Size> {
    let length =
        |(&size, &stride): (&Size, &Size)| if stride == Size::Const(0) { Size::Const(1) } else { size };
    tensor.sizes.iter().zip(&tensor.strides).map(length).collect()
}

pub fn elements(tensor: &TensorParam) -> Expr {
    product(distinct_sizes(tensor).into_iter().map(of_size))
}

/// The value of `expr` in the call that `kernel` was traced from. It is only a hint.
pub fn example(kernel: &Kernel, expr: &Expr) -> i64 {
    let number =
        |scalar| Number::from_int(DType::I64, kernel.example(Size::Param(scalar)).unwrap_or(UNKNOWN).into());
    let values = Vec::from_iter(kernel.scalars.keys().map(number));
    expr.evaluate(&values).map_or(i64::MAX, |number| number.as_int() as i64)
}

/// An integer scalar, if the host can compute it whatever the tuned block sizes are.
pub fn of_value(kernel: &Kernel, value: Value) -> Option<Expr> {
    within(kernel, value, DEPTH)
}

pub fn function_of(op: BinaryOp) -> Option<Function> {
    use BinaryOp::*;
    matches!(op, Add | Sub | Mul | Min | Max | FloorDiv | Mod).then(|| Function::from_name(op.name()))?
}

fn within(kernel: &Kernel, value: Value, depth: u32) -> Option<Expr> {
    let part = |value| within(kernel, value, depth.checked_sub(1)?);
    matches!(kernel.dtype(value), DType::I32 | DType::I64).then_some(())?;
    match *kernel.op(value)? {
        Op::Const(number) => Some((number.as_int() as i64).into()),
        Op::Param(scalar) => Some(of_size(Size::Param(scalar))),
        Op::Length(axis) => Some((lanes(kernel, axis)? as i64).into()),
        Op::Cast(source) | Op::View { source, .. } => part(source),
        Op::Binary(op, a, b) => Some(apply(function_of(op)?, [part(a)?, part(b)?])),
        _ => None,
    }
}
