//! Sorting along a dimension. It is stable, NaN is the greatest number, and invalid lanes go last.
//!
//! Each lane gets an integer key in the wanted order, and its position as a tie-break. Only these move; the
//! values are gathered at the end. An invalid lane that reaches the result holds the value that loses to
//! every other, and a position past the valid ones, so that no later step can take it for an element.
//!
//! A short row goes through a bitonic network. A long one is merged in passes, each of which can run a chunk at
//! a time. Its first `k` lanes are found without sorting it.

use super::formulas::bits_of;
use crate::builder::core::lane::Lane;
use crate::builder::rules::masks::Mask;
use crate::builder::rules::promote::widened;
use crate::builder::{Block, Builder, MAX_ELEMENTS, Operand, Reduction};
use crate::{Axis, BinaryOp, CompareOp, DType, Number, Op, Result, SymbolDef, Type, Value};

/// Added to the position of an invalid lane. No axis is longer.
const INVALID: i64 = MAX_ELEMENTS as i64;
/// The position of a lane that has been chosen already, or that the block does not have.
const NOWHERE: i64 = i32::MAX as i64;
/// Up to this many winners are found one at a time, by two reductions each, which is cheaper than a sort.
const SELECTION_ROUNDS: u64 = 8;
/// The longest row whose keys and positions a GPU's shared memory holds.
const LONGEST_NETWORK: u64 = 1 << 14;
/// The first `k` lanes are sought in groups if the row has more lanes than this, and 16 for each.
const LONGEST_UNGROUPED: u64 = 256;
/// The winners of this many groups stay in registers.
const MOST_GROUPS: u64 = 1 << 12;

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

fn is_worth_grouping(lanes: u64, count: u64) -> bool {
    lanes > LONGEST_UNGROUPED && lanes >= 16 * count
}

impl Builder {
    fn greatest(&mut self, like: Value) -> Value {
        let dtype = self.dtype_of(like);
        self.constant(Number::identity(BinaryOp::Min, dtype).unwrap_or(Number::zero(dtype)))
    }

    /// A plain gather. [`Builder::pick`] would pass over a long row again for a few lanes.
    fn lanes_at(&mut self, source: Value, dim: usize, index: Value) -> Value {
        self.emit(Op::Gather { source, dim, index }, Type::new(self.dtype_of(source), self.axes_of(index)))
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
        let mut values = self.lanes_at(block.value, dim, lanes);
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

    /// The lanes of a slice axis, spare ones included.
    fn capacity(&self, axis: Axis) -> Option<u64> {
        match self.canonical(axis) {
            Axis::Fixed(length) => Some(length),
            Axis::Symbol(symbol) => match self.kernel.symbols[symbol] {
                SymbolDef::Covering { capacity, .. } => Some(capacity),
                _ => None,
            },
        }
    }

    /// Those of them that are not spare, as an `I32`.
    fn true_length(&mut self, axis: Axis) -> Value {
        let length = self.length(axis);
        self.convert(length, DType::I32)
    }

    fn sorted_positions(&mut self, block: Block, dim: usize, descending: bool) -> Result<Value> {
        let state = self.ranked(block, dim, descending)?;
        Ok(match self.capacity(self.axes_of(block.value)[dim]) {
            Some(lanes) if lanes > LONGEST_NETWORK => {
                // An invalid integer can tie with a valid one, and must go last wherever it stands.
                let has_holes = self.padding(block).iter().any(|mask| mask.touches(&[dim]));
                let by_position = has_holes && !self.dtype(block).is_float();
                let passes = 0..lanes.next_power_of_two().ilog2();
                passes.fold(state, |state, bits| self.merge(state, dim, bits, by_position))[1]
            }
            _ => self.bitonic(state, dim)[1],
        })
    }

    /// Sorts by the first two of `state`, which are the keys and the positions.
    fn bitonic<const N: usize>(&mut self, state: [Value; N], dim: usize) -> [Value; N] {
        let lanes = self.lane_count(self.axes_of(state[0])[dim]);
        let lanes = self.cast(lanes, DType::I32);
        // The number of bits in a lane's position.
        let stages = self.formula([lanes], |[lanes]| {
            (0..INVALID.ilog2()).fold(lanes.like(0), |sum, bit| sum + lanes.gt(1i64 << bit).to(DType::I32))
        });
        self.repeat(stages, state, |b, stage, state| {
            let steps = b.formula([stage], |[stage]| stage + 1);
            b.repeat(steps, state, |b, step, state| {
                let distance = b.formula([stage, step], |[stage, step]| {
                    step.eq(0).then((stage.like(2) << stage) - 1, stage.like(1) << (stage - step))
                });
                b.exchange(state, dim, distance, lanes)
            })
        })
    }

    /// Whether the key and position `a` come before `b`.
    fn precedes(&mut self, a: &[Value], b: &[Value]) -> Value {
        self.formula([a[0], a[1], b[0], b[1]], |[key, at, other_key, other_at]| {
            key.lt(other_key) | key.eq(other_key) & at.lt(other_at)
        })
    }

    /// One step of a bitonic network in which every comparator puts the lesser first, so that lanes past the
    /// end can be left out. Lane `i` meets lane `i ^ distance`.
    fn exchange<const N: usize>(
        &mut self,
        state: [Value; N],
        dim: usize,
        distance: Value,
        lanes: Value,
    ) -> [Value; N] {
        let axes = self.axes_of(state[0]);
        let own = self.iota(DType::I32, axes[dim]);
        let partner = self.formula([own, distance, lanes], |[own, distance, lanes]| {
            (own ^ distance).lt(lanes).then(own ^ distance, own)
        });
        let is_lower = self.formula([own, partner], |[own, partner]| own.lt(partner));
        let [partner, is_lower] = [partner, is_lower].map(|value| self.spread(value, &[dim], &axes));
        let other = state.map(|value| self.pick(value, dim, partner));
        let is_beaten = self.precedes(&other, &state);
        let stays = self.binary(BinaryOp::Xor, is_beaten, is_lower);
        std::array::from_fn(|part| self.choose(stays, state[part], other[part]))
    }

    /// Merges pairs of sorted runs of `2 ** bits` lanes. Each lane finds by bisection how many of the lanes
    /// before it in the merged run come from the left one, and so which element is its own.
    fn merge(&mut self, state: [Value; 2], dim: usize, bits: u32, by_position: bool) -> [Value; 2] {
        let (axes, run) = (self.axes_of(state[0]), 1i64 << bits);
        let (own, length) = (self.positions(DType::I32, &axes, dim), self.true_length(axes[dim]));
        let left = self.formula([own], |[own]| own & (-2 * run));
        let [right, end] =
            [run, 2 * run].map(|by| self.formula([left, length], |[left, length]| (left + by).min(length)));
        // If the left run's next lane is `at`, the right one's is `both - at`.
        let both = self.binary(BinaryOp::Add, own, right);
        let comes_first = |b: &mut Builder, one: Value, other: Value| {
            let [one, other] = [one, other].map(|index| state.map(|value| b.pick(value, dim, index)));
            if by_position { b.precedes(&one, &other) } else { b.compare(CompareOp::Le, one[0], other[0]) }
        };
        let low = self.formula([both, end, left], |[both, end, left]| (both - end).max(left));
        let (high, steps) = (self.binary(BinaryOp::Min, own, right), self.int(DType::I32, (bits + 1).into()));
        let [next, _] = self.repeat(steps, [low, high], |b, _, [low, high]| {
            let middle = b.formula([low, high], |[low, high]| (low + high) >> 1);
            let opposite = b.formula([both, middle], |[both, middle]| both - middle - 1);
            let is_taken = comes_first(b, middle, opposite);
            let rises = b.formula([is_taken, low, high], |[is_taken, low, high]| is_taken & low.lt(high));
            let low = b.formula([rises, middle, low], |[rises, middle, low]| rises.then(middle + 1, low));
            [low, b.choose(rises, high, middle)]
        });
        let opposite = self.binary(BinaryOp::Sub, both, next);
        let values = [comes_first(self, next, opposite), next, opposite, right, end, own];
        let source = self.formula(values, |[is_first, next, opposite, right, end, own]| {
            (next.lt(right) & (opposite.ge(end) | is_first)).then(next, opposite).unless(own.ge(end), own)
        });
        state.map(|value| self.pick(value, dim, source))
    }

    /// The lanes of the first `count` in the order of the keys and positions in `state`.
    ///
    /// Lanes that agree modulo `groups` are a group. The first `count` lie in the `count` groups whose own firsts
    /// come first. So one pass over the row leaves two short rows to search, each in the same way.
    fn first_lanes(&mut self, state: [Value; 2], dim: usize, count: u64) -> Value {
        let axes = self.axes_of(state[0]);
        let along = |length: u64| [&axes[..dim], &[Axis::Fixed(length)], &axes[dim + 1..]].concat();
        let Some(lanes) = self.capacity(axes[dim]).filter(|&lanes| is_worth_grouping(lanes, count)) else {
            let own = self.positions(DType::I32, &axes, dim);
            let [_, _, sorted] = self.bitonic([state[0], state[1], own], dim);
            let places = self.positions(DType::I32, &along(count), dim);
            return self.pick(sorted, dim, places);
        };
        let groups = (count * lanes).isqrt().next_power_of_two().max(lanes.next_power_of_two() / 128);
        let groups = groups.min(MOST_GROUPS.max(2 * count.next_power_of_two()));
        let (length, size) = (self.true_length(axes[dim]), groups as i64);
        let none = [self.greatest(state[0]), self.int(DType::I32, NOWHERE.into())];
        let at = |b: &mut Builder, index: Value| {
            let inside = b.compare(CompareOp::Lt, index, length);
            [0, 1].map(|part| {
                let picked = b.lanes_at(state[part], dim, index);
                b.choose(inside, picked, none[part])
            })
        };
        let own = self.positions(DType::I32, &along(groups), dim);
        let rounds = self.formula([length], |[length]| (length + (size - 1)) / size);
        let starts = none.map(|value| self.splat(value, &along(groups)));
        let firsts = self.repeat(rounds, starts, |b, round, best| {
            let start = b.formula([round], |[round]| round * size);
            let index = b.binary(BinaryOp::Add, start, own);
            let next = at(b, index);
            let wins = b.precedes(&next, &best);
            [0, 1].map(|part| b.choose(wins, next[part], best[part]))
        });
        let winners = self.first_lanes(firsts, dim, count);
        let own = self.positions(DType::I32, &along(count * lanes.div_ceil(groups)), dim);
        let winner = self.formula([own], |[own]| own % count as i64);
        let group = self.pick(winners, dim, winner);
        let members = self.formula([group, own], |[group, own]| group + own / count as i64 * size);
        let candidates = at(self, members);
        let chosen = self.first_lanes(candidates, dim, count);
        self.pick(members, dim, chosen)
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
        if let (Axis::Fixed(count), Some(lanes)) = (axis, self.capacity(axes[own]))
            && is_worth_grouping(lanes, count)
            && (count > SELECTION_ROUNDS || lanes > MOST_GROUPS)
        {
            let state = self.ranked(block, own, largest)?;
            let (first, length) = (self.first_lanes(state, own, count), self.true_length(axes[own]));
            let positions = self.lanes_at(state[1], own, first);
            let positions = self.formula([positions, first, length], |[at, lane, length]| {
                at.unless(lane.ge(length), NOWHERE)
            });
            return self.arranged(block, own, positions, largest);
        }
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
            let taken = self.compare(CompareOp::Eq, positions, winner);
            (keys, positions) = (self.choose(taken, no_key, keys), self.choose(taken, nowhere, positions));
        }
        let winners = self.stack(&winners, own as i64)?;
        self.arranged(block, own, winners.value, largest)
    }
}
