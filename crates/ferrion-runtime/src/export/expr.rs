//! A program's expressions, as C and as the reader of a message would write them.

use ferrion_ir::DType;
use ferrion_ir::program::{Expr, Function, Program, Variable, View};

/// The function of its operands, worked out if they are known or change nothing.
pub fn apply<const N: usize>(function: Function, operands: [Expr; N]) -> Expr {
    let is = |at: usize, value: i64| operands.get(at) == Some(&Expr::from(value));
    match function {
        Function::Mul if is(0, 0) || is(1, 0) => 0.into(),
        Function::Mul | Function::FloorDiv if is(1, 1) => operands[0].clone(),
        Function::Add | Function::Sub if is(1, 0) => operands[0].clone(),
        Function::Mul if is(0, 1) => operands[1].clone(),
        Function::Add if is(0, 0) => operands[1].clone(),
        Function::Mod if is(1, 1) => 0.into(),
        Function::Eq if operands[0] == operands[1] => Expr::Number(ferrion_ir::Number::from_bool(true)),
        _ => {
            let whole = Expr::Apply(function, operands.into());
            whole.evaluate(&[]).map_or(whole, Expr::Number)
        }
    }
}

pub fn add(a: Expr, b: impl Into<Expr>) -> Expr {
    apply(Function::Add, [a, b.into()])
}

pub fn mul(a: Expr, b: impl Into<Expr>) -> Expr {
    apply(Function::Mul, [a, b.into()])
}

pub fn at_most(a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    apply(Function::Le, [a.into(), b.into()])
}

pub fn divides(divisor: i64, value: Expr) -> Expr {
    apply(Function::Eq, [apply(Function::Mod, [value, divisor.into()]), 0.into()])
}

/// The elements from a view's first to its last, both included.
pub fn span(view: &View) -> Expr {
    let reach = |(size, stride): (&Expr, &Expr)| mul(add(size.clone(), -1), stride.clone());
    let span = view.sizes.iter().zip(&view.strides).map(reach).fold(1.into(), add);
    view.sizes.iter().fold(span, |span, size| mul(span, apply(Function::Min, [size.clone(), 1.into()])))
}

pub fn in_bytes(elements: Expr, dtype: DType) -> Expr {
    mul(elements, i64::from(dtype.bytes()))
}

/// Calls `visit` on every part of `expr`.
pub fn walk<'a>(expr: &'a Expr, visit: &mut impl FnMut(&'a Expr)) {
    visit(expr);
    if let Expr::Apply(_, operands) = expr {
        operands.iter().for_each(|operand| walk(operand, visit));
    }
}

/// Whether it is a float. No variable that arithmetic takes is one: those reach a kernel as they are.
fn is_float(expr: &Expr) -> bool {
    use Function::*;
    match expr {
        Expr::Number(number) => number.dtype() == DType::F64,
        Expr::Apply(Div | Sqrt, _) => true,
        Expr::Apply(Add | Sub | Mul | Min | Max | Pow | Select, operands) => operands.iter().any(is_float),
        _ => false,
    }
}

fn operator(function: Function) -> Option<&'static str> {
    use Function::*;
    let all = [(Add, "+"), (Sub, "-"), (Mul, "*"), (Div, "/"), (Eq, "=="), (Ne, "!="), (Lt, "<"), (Le, "<=")];
    all.into_iter().chain([(And, "&&"), (Or, "||")]).find(|it| it.0 == function).map(|it| it.1)
}

pub fn integer(value: i128) -> String {
    match i64::try_from(value) {
        Ok(small) if small != i64::MIN => small.to_string(),
        _ => {
            format!("((ferrion_int){} * 0x100000000 * 0x100000000 + {}u)", (value >> 64) as i64, value as u64)
        }
    }
}

/// An operand of any C operator. Integers are worked out as `ferrion_int`, by the functions of `checks.c`.
pub fn code(expr: &Expr) -> String {
    use Function::*;
    let (function, operands) = match expr {
        Expr::Number(number) if is_float(expr) => return format!("ferrion_double({:#x}u)", number.bits()),
        Expr::Number(number) => return integer(number.as_int()),
        Expr::Variable(variable) => return variable.to_string(),
        Expr::Apply(function, operands) => (*function, operands),
    };
    let on_floats = function == Div || operands.iter().any(is_float);
    let all = Vec::from_iter(operands.iter().map(code));
    let (a, b) = (&all[0], &all[all.len() - 1]);
    match (function, operator(function)) {
        (Add | Sub | Mul | Div, Some(operator)) if on_floats => {
            format!("((double){a} {operator} (double){b})")
        }
        (Add | Sub, Some(operator)) => format!("((ferrion_int){a} {operator} {b})"),
        (Eq | Ne | Lt | Le | And | Or, Some(operator)) => format!("({a} {operator} {b})"),
        (Not, _) => format!("(!{a})"),
        (Select, _) => format!("({a} ? {} : {b})", all[1]),
        (Min, _) if on_floats => format!("({a} < {b} ? {a} : {b})"),
        (Max, _) if on_floats => format!("({a} < {b} ? {b} : {a})"),
        (Floor | Ceil, _) => format!("((ferrion_int)__builtin_{function}((double){a}))"),
        (Sqrt, _) => format!("__builtin_sqrt((double){a})"),
        (Pow, _) if on_floats => format!("__builtin_pow((double){a}, (double){b})"),
        _ => format!("ferrion_{function}({})", all.join(", ")),
    }
}

pub fn describe(expr: &Expr, program: &Program) -> String {
    let name = |variable: &Variable| program.variables[*variable].name.clone();
    let (function, operands) = match expr {
        Expr::Number(number) => return number.to_string(),
        Expr::Variable(variable) => return name(variable),
        Expr::Apply(function, operands) => (*function, operands),
    };
    let infix = |function| match function {
        Function::FloorDiv => Some("//"),
        Function::Mod => Some("%"),
        _ => operator(function),
    };
    let is_test = matches!(function, Function::Eq | Function::Ne | Function::Lt | Function::Le);
    let part = |operand: &Expr| match operand {
        Expr::Apply(inner, _) if !is_test && infix(*inner).and(infix(function)).is_some() => {
            format!("({})", describe(operand, program))
        }
        _ => describe(operand, program),
    };
    let parts = Vec::from_iter(operands.iter().map(part));
    infix(function)
        .map_or_else(|| format!("{function}({})", parts.join(", ")), |it| parts.join(&format!(" {it} ")))
}
