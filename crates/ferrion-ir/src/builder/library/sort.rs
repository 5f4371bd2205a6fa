//! Sorting along a dimension. It is stable, NaN is the greatest number, and invalid lanes go last.
//!
//! Each lane gets an integer key in the wanted order, and its position as a tie-break. Only these move; the
//! values are gathered at the end. An invalid lane that reaches the result holds the value that loses to
//! every other, and a position past the valid ones, so that no later step can take it for an element.

use super::formulas::bits_of;
use crate::builder::core::lane::Lane;
use crate::builder::rules::masks::Mask;
use crate::builder::rules::promote::widened;
use crate::builder::{Block, Builder, MAX_ELEMENTS, Operand, Reduction};
use crate::{Axis, BinaryOp, DType, Number, Result, Value};

/// Added to the position of an invalid lane. No axis is longer.
const INVALID: i64 = MAX_ELEMENTS as i64;
/// The position of a lane that has been chosen already, or that the block does not have.
const NOWHERE: i64 = i32::MAX as i64;
/// Up to this many winners are found one at a time, by two reductions each, which is cheaper than a sort.
const SELECTION_ROUNDS: u64 = 8;

/// A signed integer that orders as `x` does.
fn key(x: Lane) -> Lane {
    match x.dtype() {
        DType::F32 | DType::F64 => {
            let magnitude = bits_of(x.abs().unless(x.is_nan(), f64::NAN));
            magnitude.unless(x.lt(0), -magnitude)
        }
        DType::U64 => x.bitcast(DType::I64) ^ i64::MIN,
        DType::U32 | DType::I64 => x.to(DType::I64),
        _ => x.to(DType::I32),
    }
}

impl Builder {
    fn greatest(&mut self, like: Value) -> Value {
        let dtype = self.dtype_of(like);
        self.constant(Number::identity(BinaryOp::Min, dtype).unwrap_or(Number::zero(dtype)))
    }

    /// The keys and the positions.
    fn ranked(&mut self, block: Block, dim: usize, descending: bool) -> Result<[Value; 2]> {
        let masks = self.masks_along(block, &[dim])?;
        let wide = self.cast(block.value, widened(self.dtype(block)));
        let keys = self.formula([wide], |[x]| if descending { !key(x) } else { key(x) });
        let positions = self.positions(DType::I32, &self.axes_of(keys), dim);
        let (last, marked) = (self.greatest(keys), self.formula([positions], |[at]| at + INVALID));
        Ok([self.fill_invalid(keys, &masks, last), self.fill_invalid(positions, &masks, marked)])
    }

    /// The values at `positions`, and the positions as `I64`.
    fn arranged(
        &mut self,
        block: Block,
        dim: usize,
        positions: Value,
        descending: bool,
    ) -> Result<[Block; 2]> {
        let (axis, dtype) = (self.axes_of(block.value)[dim], self.dtype(block));
        let (along, mut masks): (Vec<_>, Vec<_>) =
            self.padding(block).into_iter().partition(|mask| mask.touches(&[dim]));
        let keeps_axis = self.axes_of(positions)[dim] == axis;
        let lanes = self.formula([positions], |[at]| at & (INVALID - 1));
        let mut values = self.pick(block.value, dim, lanes);
        // The spare lanes of a dynamic slice can be reached by nothing.
        if !along.is_empty() || self.covered(axis).is_none() && !self.masks_along(block, &[dim])?.is_empty() {
            let loser = if descending { Reduction::Max } else { Reduction::Min }.identity(dtype);
            let (loser, valid) =
                (self.constant(loser.cast(dtype)), self.formula([positions], |[at]| at.lt(INVALID)));
            values = self.choose(valid, values, loser);
            masks.extend((!keeps_axis || !along.is_empty()).then(|| Mask::whole(valid, self.rank(block))));
        }
        Ok([values, self.cast(lanes, DType::I64)].map(|value| self.padded(value, masks.clone())))
    }

    /// The sorted values, and their former positions.
    pub(crate) fn sort(&mut self, block: Block, dim: i64, descending: bool) -> Result<[Block; 2]> {
        let &[dim] = &self.reduced_dims(block, &[dim])?[..] else {
            return Ok([block, self.to(Operand::Int(0), DType::I64)]);
        };
        let positions = self.sorted_positions(block, dim, descending)?;
        self.arranged(block, dim, positions, descending)
    }

    fn sorted_positions(&mut self, block: Block, dim: usize, descending: bool) -> Result<Value> {
        let state = self.ranked(block, dim, descending)?;
        let axis = self.axes_of(block.value)[dim];
        let lanes = self.lane_count(axis);
        let lanes = self.cast(lanes, DType::I32);
        // The number of bits in a lane's position.
        let stages = self.formula([lanes], |[lanes]| {
            (0..INVALID.ilog2()).fold(lanes.like(0), |sum, bit| sum + lanes.gt(1i64 << bit).to(DType::I32))
        });
        let [_, positions] = self.repeat(stages, state, |b, stage, state| {
            let steps = b.formula([stage], |[stage]| stage + 1);
            b.repeat(steps, state, |b, step, state| {
                let distance = b.formula([stage, step], |[stage, step]| {
                    step.eq(0).then((stage.like(2) << stage) - 1, stage.like(1) << (stage - step))
                });
                b.exchange(state, dim, distance, lanes)
            })
        });
        Ok(positions)
    }

    /// One step of a bitonic network in which every comparator puts the lesser first, so that lanes past the
    /// end can be left out. Lane `i` meets lane `i ^ distance`.
    fn exchange(&mut self, state: [Value; 2], dim: usize, distance: Value, lanes: Value) -> [Value; 2] {
        let axes = self.axes_of(state[0]);
        let own = self.iota(DType::I32, axes[dim]);
        let partner = self.formula([own, distance, lanes], |[own, distance, lanes]| {
            (own ^ distance).lt(lanes).then(own ^ distance, own)
        });
        let is_lower = self.formula([own, partner], |[own, partner]| own.lt(partner));
        let [partner, is_lower] = [partner, is_lower].map(|value| self.spread(value, &[dim], &axes));
        let other = state.map(|value| self.pick(value, dim, partner));
        let values = [state[0], state[1], other[0], other[1], is_lower];
        let stays = self.formula(values, |[key, at, other_key, other_at, is_lower]| {
            (other_key.lt(key) | other_key.eq(key) & other_at.lt(at)) ^ is_lower
        });
        [0, 1].map(|part| self.choose(stays, state[part], other[part]))
    }

    /// The first `count` lanes of [`Builder::sort`].
    pub(crate) fn top(
        &mut self,
        block: Block,
        count: Operand,
        dim: i64,
        largest: bool,
    ) -> Result<[Block; 2]> {
        let &[own] = &self.reduced_dims(block, &[dim])?[..] else { return self.sort(block, dim, largest) };
        let axes = self.axes_of(block.value);
        let (count, length) = (self.require_int(count, "the k of topk")?, self.length(axes[own]));
        if count < 0 || self.specialize_int(length).is_some_and(|length| count > length) {
            let cause = format!("cannot take the top {count} of a dimension {}", self.describe(&[axes[own]]));
            return Err(self.misuse(cause));
        }
        let axis = self.axis(Operand::Int(count))?;
        if !matches!(axis, Axis::Fixed(..=SELECTION_ROUNDS)) {
            let sorted = self.sorted_positions(block, own, largest)?;
            let mut axes = axes;
            let lanes = self.static_lanes(std::mem::replace(&mut axes[own], axis));
            let places = self.positions(DType::I32, &axes, own);
            let mut first = self.pick(sorted, own, places);
            // The block may have fewer lanes than are wanted.
            if lanes.is_none_or(|lanes| count > lanes.into()) {
                let ones = self.formula([sorted], |[at]| at.lt(INVALID).to(DType::I32));
                let valid = self.fold(BinaryOp::Add, ones, own);
                let valid = self.insert_axis(valid.into(), own, axis).value;
                first = self.formula([first, places, valid], |[first, at, valid]| {
                    first.unless(at.ge(valid), NOWHERE)
                });
            }
            return self.arranged(block, own, first, largest);
        }

        let [mut keys, mut positions] = self.ranked(block, own, largest)?;
        let (no_key, nowhere) = (self.greatest(keys), self.int(DType::I32, NOWHERE.into()));
        let mut winners = Vec::new();
        for _ in 0..count {
            let best = self.fold(BinaryOp::Min, keys, own);
            let best = self.insert_axis(best.into(), own, axes[own]).value;
            let tied = self.formula([keys, best, positions, nowhere], |[key, best, at, none]| {
                key.eq(best).then(at, none)
            });
            let winner = self.fold(BinaryOp::Min, tied, own);
            winners.push(Block::from(winner));
            let winner = self.insert_axis(winner.into(), own, axes[own]).value;
            let taken = self.compare(crate::CompareOp::Eq, positions, winner);
            (keys, positions) = (self.choose(taken, no_key, keys), self.choose(taken, nowhere, positions));
        }
        let winners = self.stack(&winners, own as i64)?;
        self.arranged(block, own, winners.value, largest)
    }
}
