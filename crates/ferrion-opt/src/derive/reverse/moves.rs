//! The gradient of a gather within a block: each lane of the source sums the lanes that took it.

use super::{Cotangent, Reverse};
use crate::derive::emit::{Block, lanes};
use ferrion_ir::algebra::evaluate;
use ferrion_ir::{Axis, BinaryOp, DType, Kernel, Number, Op, Value};

/// An index that is known ahead is inverted if it has at most so many lanes, in so many runs.
const MOST_LANES: u64 = 1 << 14;
const MOST_RUNS: usize = 6;
/// How many instructions deep it is followed.
const DEPTH: u32 = 12;
/// Up to so many pairs of lanes are compared at once. More take a loop.
const MOST_PAIRS: u64 = 1 << 10;
const FEW_LANES: u64 = 4;

/// `count` lanes from `first` on, which take the source's lanes `taken`, `taken + step` and so on.
struct Run {
    first: i128,
    count: i128,
    taken: i128,
    step: i128,
}

/// The number at the coordinate `at` along `dim`, if `value` depends on nothing else.
fn number_at(kernel: &Kernel, value: Value, dim: Option<usize>, at: i128, depth: u32) -> Option<Number> {
    let (depth, dtype) = (depth.checked_sub(1)?, kernel.dtype(value));
    match kernel.op(value)? {
        Op::Const(number) => Some(*number),
        Op::Iota => dim.map(|_| Number::from_int(dtype, at)),
        Op::View { source, dims } => number_at(kernel, *source, dim.and_then(|dim| dims[dim]), at, depth),
        op => evaluate(op, dtype, &|operand| number_at(kernel, operand, dim, at, depth)),
    }
}

/// The lanes of `index` that `masks` may leave, as slices, flips and rolls have them.
fn runs(index: Block<'_>, masks: &[Block<'_>], dim: usize) -> Option<Vec<Run>> {
    let kernel = index.e.kernel();
    let length = lanes(&kernel, kernel.ty(index.value).axes[dim]).filter(|&length| length <= MOST_LANES)?;
    let mut runs = Vec::<Run>::new();
    for at in 0..length.into() {
        let number = |block: &Block<'_>| number_at(&kernel, block.value, Some(dim), at, DEPTH);
        if masks.iter().any(|mask| number(mask).is_some_and(|holds| !holds.as_bool())) {
            continue;
        }
        let taken = number(&index)?.as_int();
        match runs.last_mut().filter(|run| run.first + run.count == at) {
            Some(run) if run.count == 1 => (run.step, run.count) = (taken - run.taken, 2),
            Some(run) if run.taken + run.count * run.step == taken => run.count += 1,
            _ => runs.push(Run { first: at, count: 1, taken, step: 1 }),
        }
        (runs.len() <= MOST_RUNS).then_some(())?;
    }
    Some(runs)
}

impl<'e> Reverse<'e> {
    /// `axis` is the source's along `dim`.
    pub(super) fn scatter(
        &self,
        given: Cotangent<'e>,
        dim: usize,
        index: Block<'e>,
        axis: Axis,
    ) -> Cotangent<'e> {
        let given = self.bounded(given, dim);
        let runs = runs(index, &given.masks, dim);
        let given = given.applying(|mask| mask.varies(dim));
        let (gradient, taking) = (given.block, given.block.axes()[dim]);
        let mut ty = gradient.ty();
        ty.axes[dim] = axis;
        let (zeros, own) = (self.e.zeros(&ty), self.e.iota(axis, DType::I32));
        let is_taken =
            |index: Block<'e>, dim: usize| index.equals(own.cast(index.dtype()).along(dim, &index.axes()));
        let index = if index.dtype().bytes() < 4 { index.cast(DType::I32) } else { index };
        let [n, m] = [axis, taking].map(|axis| lanes(&self.e.kernel(), axis).unwrap_or(FEW_LANES));
        let block = if let Some(runs) = runs {
            let part = |Run { first, count, taken, step }: Run| {
                let [first, count, taken, step] = [first, count, taken, step].map(|number| number as f64);
                if step == 0.0 {
                    let at = gradient.coordinate(dim);
                    let sum =
                        gradient.masked([at.ge(first), at.lt(first + count)]).reduce(BinaryOp::Add, dim);
                    return sum.repeated(dim, axis).masked([own.equals(taken).along(dim, &ty.axes)]);
                }
                let turn = (own - taken).floor_div(step);
                let is_met = (own - taken).modulo(step).equals(0.0) & turn.ge(0.0) & turn.lt(count);
                let from = (turn.max(0.0).min(count - 1.0) + first).along(dim, &ty.axes);
                gradient.gather(dim, from).masked([is_met.along(dim, &ty.axes)])
            };
            runs.into_iter().map(part).reduce(|a, b| a + b).unwrap_or(zeros)
        } else if m <= FEW_LANES || n * m <= MOST_PAIRS {
            let [index, gradient] = [index, gradient].map(|block| block.repeated(dim + 1, axis));
            gradient.masked([is_taken(index, dim + 1)]).reduce(BinaryOp::Add, dim)
        } else {
            let count = self.e.length(taking, DType::I32);
            self.e.repeat([count.like(0.0), count, count.like(1.0)], &[zeros], |at, sum| {
                let [index, gradient] =
                    [index, gradient].map(|block| block.lane(dim, at).repeated(dim, axis));
                vec![sum[0] + gradient.masked([is_taken(index, dim)])]
            })[0]
        };
        self.bounded(Cotangent { block, masks: given.masks_over(dim, axis), ..given }, dim)
    }
}
