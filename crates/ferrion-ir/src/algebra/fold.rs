//! Operations whose result is a constant, an operand, or that of a cheaper operation.

use super::{Interval, binary_range, decide, whole_range};
use crate::{BinaryOp, CompareOp, DType, Number, Op, Value};

/// What is known of an operand, in every lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub dtype: DType,
    pub constant: Option<Number>,
    pub range: Interval,
}

impl Known {
    /// A constant, or else any number of `dtype`.
    pub fn new(dtype: DType, constant: Option<Number>) -> Known {
        let point = constant.filter(|_| !dtype.is_float()).map(|number| (number.as_int(), number.as_int()));
        Known { dtype, constant, range: point.unwrap_or(whole_range(dtype)) }
    }

    /// The same, within bounds, which a float ignores.
    pub fn within(self, range: Interval) -> Known {
        match self.constant {
            None if self.dtype.is_float() => self,
            None if range.0 == range.1 => Known::new(self.dtype, Some(Number::from_int(self.dtype, range.0))),
            None => Known { range, ..self },
            Some(_) => self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folded {
    Left,
    Right,
    Constant(Number),
}

/// The result of an elementwise operation whose operands `known` all gives.
pub fn evaluate(op: &Op, dtype: DType, known: &dyn Fn(Value) -> Option<Number>) -> Option<Number> {
    Some(match *op {
        Op::Unary(op, a) => known(a)?.unary(op),
        Op::Binary(op, a, b) => known(a)?.binary(op, known(b)?),
        Op::Compare(op, a, b) => Number::from_bool(known(a)?.compare(op, known(b)?)),
        Op::Select { condition, on_true, on_false } => {
            let (on_true, on_false) = (known(on_true)?, known(on_false)?);
            if known(condition)?.as_bool() { on_true } else { on_false }
        }
        Op::Cast(a) => known(a)?.cast(dtype),
        Op::Bitcast(a) => Number::from_bits(dtype, known(a)?.bits()),
        _ => return None,
    })
}

/// What `a op b` comes to with no instruction. `same` says that the operands are one value.
pub fn fold_binary(op: BinaryOp, a: Known, b: Known, same: bool) -> Option<Folded> {
    use BinaryOp::*;
    let (dtype, zero) = (a.dtype, Number::zero(a.dtype));
    if let (Some(a), Some(b)) = (a.constant, b.constant) {
        return Some(Folded::Constant(a.binary(op, b)));
    }
    // Adding 0.0 is no identity: it turns -0.0 into 0.0.
    let neutral = Number::identity(op, dtype).filter(|_| !dtype.is_float() || op != Add);
    let right_neutral = match op {
        Sub | Shl | Shr => Some(zero),
        Div | FloorDiv => Some(Number::from_int(dtype, 1)),
        _ => neutral,
    };
    if b.constant.is_some() && b.constant == right_neutral || same && matches!(op, And | Or | Min | Max) {
        return Some(Folded::Left);
    }
    if a.constant.is_some() && a.constant == neutral {
        return Some(Folded::Right);
    }
    if dtype.is_float() {
        return None;
    }
    let ones = Number::from_int(dtype, -1);
    match op {
        Or if [a.constant, b.constant].contains(&Some(ones)) => Some(Folded::Constant(ones)),
        Sub | Xor if same => Some(Folded::Constant(zero)),
        Rem | Mod if b.range == (1, 1) => Some(Folded::Constant(zero)),
        Rem | Mod if a.range.0 >= 0 && a.range.1 < b.range.0 => Some(Folded::Left),
        Min | Max if a.range.1 <= b.range.0 => Some(if op == Min { Folded::Left } else { Folded::Right }),
        Min | Max if b.range.1 <= a.range.0 => Some(if op == Min { Folded::Right } else { Folded::Left }),
        _ => (binary_range(op, dtype, a.range, b.range).filter(|range| range.0 == range.1))
            .map(|range| Folded::Constant(Number::from_int(dtype, range.0))),
    }
}

pub fn fold_compare(op: CompareOp, a: Known, b: Known) -> Option<bool> {
    if a.dtype.is_float() { Some(a.constant?.compare(op, b.constant?)) } else { decide(op, a.range, b.range) }
}

/// An operation that gives what an integer division does for less, and the constant that replaces `b`, if any.
pub fn cheaper_division(op: BinaryOp, a: Known, b: Known) -> Option<(BinaryOp, Option<Number>)> {
    use BinaryOp::*;
    let natural = a.range.0 >= 0;
    let divisor = b.constant.filter(|_| a.dtype.is_int()).map(Number::as_int);
    let number = |value: i128| Some(Number::from_int(a.dtype, value));
    match (op, divisor.filter(|&divisor| divisor > 0 && divisor.count_ones() == 1)) {
        (FloorDiv | Div, Some(power)) if natural || op == FloorDiv => {
            Some((Shr, number(power.ilog2().into())))
        }
        (Mod | Rem, Some(power)) if natural || op == Mod => Some((And, number(power - 1))),
        (FloorDiv, None) if natural && b.range.0 >= 0 => Some((Div, None)),
        (Mod, None) if natural && b.range.0 >= 0 => Some((Rem, None)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every rule, against the arithmetic itself, for all bounds that these ends make.
    #[test]
    fn what_is_foretold_comes_true() {
        let dtype = DType::I8;
        let ends = [-128, -7, -1, 0, 1, 2, 4, 7, 8, 127];
        let ranges = ends.iter().flat_map(|&a| ends.iter().filter(move |&&b| a <= b).map(move |&b| (a, b)));
        let known = Vec::from_iter(ranges.map(|range| Known::new(dtype, None).within(range)));
        let members = |it: Known| {
            let inside = ends.into_iter().filter(move |end| (it.range.0..=it.range.1).contains(end));
            inside.map(|end| Number::from_int(dtype, end))
        };
        for (&a, &b) in known.iter().flat_map(|a| known.iter().map(move |b| (a, b))) {
            for (x, y) in members(a).flat_map(|x| members(b).map(move |y| (x, y))) {
                for &op in BinaryOp::ALL {
                    let result = x.binary(op, y);
                    let folded = fold_binary(op, a, b, x == y).map(|folded| match folded {
                        Folded::Left => x,
                        Folded::Right => y,
                        Folded::Constant(number) => number,
                    });
                    let cheaper = cheaper_division(op, a, b).map(|(op, by)| x.binary(op, by.unwrap_or(y)));
                    let (least, most) = binary_range(op, dtype, a.range, b.range).unwrap_or((-128, 127));
                    assert!(folded.into_iter().chain(cheaper).all(|it| it == result), "{x} {op} {y}");
                    assert!((least..=most).contains(&result.as_int()), "{x} {op} {y}");
                }
                for &op in CompareOp::ALL {
                    assert_ne!(fold_compare(op, a, b), Some(!x.compare(op, y)), "{x} {op} {y}");
                }
            }
        }
    }

    #[test]
    fn floats_keep_their_zeros_and_nans() {
        let [any, zero] = [None, Some(Number::zero(DType::F32))].map(|it| Known::new(DType::F32, it));
        assert_eq!(fold_binary(BinaryOp::Add, any, zero, false), None);
        assert_eq!(fold_binary(BinaryOp::Mul, any, zero, false), None);
        assert_eq!(fold_binary(BinaryOp::Sub, any, any, true), None);
        assert_eq!(fold_binary(BinaryOp::Sub, any, zero, false), Some(Folded::Left));
    }
}
