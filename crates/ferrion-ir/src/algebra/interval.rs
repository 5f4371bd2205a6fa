//! Bounds on integers. `(0, 7)` times `(-2, 3)` lies in `(-14, 21)`.

use crate::{BinaryOp, CompareOp, DType};

/// The least and the greatest value, inclusive.
pub type Interval = (i128, i128);

/// All that a dtype holds. For a float it says nothing.
pub fn whole_range(dtype: DType) -> Interval {
    dtype.int_range().unwrap_or((i128::MIN, i128::MAX))
}

pub fn fits((least, most): Interval, dtype: DType) -> bool {
    dtype.int_range().is_some_and(|range| range.0 <= least && most <= range.1)
}

pub fn hull(a: Interval, b: Interval) -> Interval {
    (a.0.min(b.0), a.1.max(b.1))
}

/// Bounds on `a op b`, if it is the operation on whole numbers: nothing wraps, a divisor is above 0, and a
/// shift's count is in range.
pub fn binary_range(op: BinaryOp, dtype: DType, a: Interval, b: Interval) -> Option<Interval> {
    use BinaryOp::*;
    dtype.int_range()?;
    // Each of these is monotonic in one operand while the other stands still.
    let corners = |f: fn(i128, i128) -> Option<i128>| {
        let all = [f(a.0, b.0)?, f(a.0, b.1)?, f(a.1, b.0)?, f(a.1, b.1)?];
        Some((all.into_iter().min()?, all.into_iter().max()?))
    };
    let is_count = b.0 >= 0 && b.1 < dtype.bits().into();
    let range = match op {
        Add => corners(i128::checked_add)?,
        Sub => corners(i128::checked_sub)?,
        Mul => corners(i128::checked_mul)?,
        Min => (a.0.min(b.0), a.1.min(b.1)),
        Max => (a.0.max(b.0), a.1.max(b.1)),
        Div if b.0 > 0 => corners(i128::checked_div)?,
        FloorDiv if b.0 > 0 => corners(i128::checked_div_euclid)?,
        Rem | Mod if b.0 > 0 && a.0 >= 0 => (0, a.1.min(b.1 - 1)),
        Mod if b.0 > 0 => (0, b.1 - 1),
        Shl if is_count => corners(|x, count| x.checked_mul(1 << count))?,
        Shr if is_count => corners(|x, count| Some(x >> count))?,
        And => (0, [a, b].into_iter().filter(|x| x.0 >= 0).map(|x| x.1).min()?),
        Or | Xor if a.0 >= 0 && b.0 >= 0 => (0, ((a.1.max(b.1) + 1) as u128).next_power_of_two() as i128 - 1),
        _ => return None,
    };
    fits(range, dtype).then_some(range)
}

/// The outcome of a comparison, if it is the same for all integers within these bounds.
pub fn decide(op: CompareOp, a: Interval, b: Interval) -> Option<bool> {
    let outcome = |holds: bool, fails: bool| (holds || fails).then_some(holds);
    match op {
        CompareOp::Lt => outcome(a.1 < b.0, a.0 >= b.1),
        CompareOp::Le => outcome(a.1 <= b.0, a.0 > b.1),
        CompareOp::Gt => decide(CompareOp::Lt, b, a),
        CompareOp::Ge => decide(CompareOp::Le, b, a),
        CompareOp::Eq => outcome(a.0 == a.1 && a == b, a.1 < b.0 || b.1 < a.0),
        CompareOp::Ne => decide(CompareOp::Eq, a, b).map(|equal| !equal),
    }
}
