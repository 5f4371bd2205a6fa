//! Which turns each part runs, and where a program keeps its parts.

use super::apply;
use crate::passes::Rewriter;
use ferrion_ir::BinaryOp::{Add, FloorDiv, Max, Min, Mul, Sub};
use ferrion_ir::{DType, Number, Op, Size, Step, Type, Value};

/// Equal, contiguous ranges of a loop's turns. The last ones may be short or empty.
pub struct Ranges {
    bounds: [Value; 3],
    turns: Value,
    each: Value,
    descends: bool,
}

impl Ranges {
    pub fn new(rw: &mut Rewriter<'_>, bounds: [Value; 3], parts: u32) -> Ranges {
        let descends = rw.new.constant(bounds[2]).is_some_and(|step| step.as_int() < 0);
        let turns = count(rw, bounds);
        let [zero, parts] = [0, parts.into()].map(|number| rw.int_like(number, turns));
        let each = count(rw, [zero, turns, parts]);
        Ranges { bounds, turns, each: apply(rw, Max, each, 1), descends }
    }

    /// The begin and the end of a part's loop.
    pub fn bounds(&self, rw: &mut Rewriter<'_>, part: Value) -> [Value; 2] {
        let [begin, end, step] = self.bounds;
        let part = rw.cast(part, rw.new.dtype(begin));
        let [first, last] = [part, apply(rw, Add, part, 1)].map(|part| {
            let wanted = rw.binary(Mul, part, self.each);
            let skipped = rw.binary(Min, wanted, self.turns);
            let distance = rw.binary(Mul, skipped, step);
            rw.binary(Add, begin, distance)
        });
        [first, rw.binary(if self.descends { Max } else { Min }, last, end)]
    }

    /// How many parts have a turn.
    pub fn used(&self, rw: &mut Rewriter<'_>) -> Value {
        let zero = rw.int_like(0, self.turns);
        count(rw, [zero, self.turns, self.each])
    }
}

/// The length of Python's `range(begin, end, step)`.
fn count(rw: &mut Rewriter<'_>, [begin, end, step]: [Value; 3]) -> Value {
    let backwards = rw.binary(Sub, begin, end);
    let (rounded, zero) = (rw.binary(FloorDiv, backwards, step), rw.int_like(0, step));
    let count = rw.binary(Sub, zero, rounded);
    rw.binary(Max, count, zero)
}

/// This program's place in the root loop's grid, in row-major order.
pub fn program_number(rw: &mut Rewriter<'_>) -> Value {
    let wide = Type::scalar(DType::I64);
    let value = |rw: &mut Rewriter<'_>, size: Size| match size {
        Size::Const(value) => rw.full(Number::from_int(DType::I64, value.into()), &[]),
        Size::Param(scalar) => {
            let value = rw.emit(Op::Param(scalar), Type::scalar(rw.old.scalars[scalar].dtype));
            rw.cast(value, DType::I64)
        }
    };
    let mut number = value(rw, Size::Const(0));
    for (at, dim) in rw.old.grid.iter().enumerate() {
        let step = match dim.step {
            Step::Tile(axis) => rw.emit(Op::Length(axis), wide.clone()),
            Step::Index(step) => value(rw, step),
        };
        let bounds = [value(rw, dim.begin), value(rw, dim.end), step];
        let (programs, own) = (count(rw, bounds), rw.emit(Op::ProgramId(at), wide.clone()));
        let earlier = rw.binary(Mul, number, programs);
        number = rw.binary(Add, earlier, own);
    }
    number
}
