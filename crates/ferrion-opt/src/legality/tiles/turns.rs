//! Loops and branches that all the lanes of a tile take alike, though the data of some lanes decide them.
//!
//! `for j in hl.tile(lengths[t].amax())` runs for the longest lane, and `hl.tile(lengths[t.begin])` for the first.
//! That is right if a mask stops each lane. These rules find the work that reads nothing to make one from.

use super::Walk;
use super::marks::*;
use crate::legality::Subject;
use ferrion_ir::{BinaryOp, Definition, ErrorKind, Inst, Op, Region, Symbol, Tensor, Value};
use std::collections::HashSet;

/// The comparisons that hold indices against their tensors' sizes. They join an access's mask, but stop no lane.
pub(super) fn index_checks(of: &Subject<'_>) -> HashSet<Value> {
    let asserted = of.order.iter().filter_map(|&inst| match of.kernel.insts[inst].op {
        Op::Assert { condition, kind: ErrorKind::IndexOutOfRange, .. } => Some(condition),
        _ => None,
    });
    let (mut pending, mut found) = (Vec::from_iter(asserted), HashSet::new());
    while let Some(value) = pending.pop() {
        match of.kernel.op(value) {
            Some(&Op::Compare(_, index, _)) => {
                found.insert(value);
                // A negative index has been moved to count from the end.
                if let Some(&Op::Select { condition, on_true, on_false }) = of.kernel.op(index)
                    && matches!(of.kernel.op(on_true), Some(&Op::Binary(BinaryOp::Add, it, _)) if it == on_false)
                {
                    found.insert(condition);
                }
            }
            // The other side excuses lanes from the check, and is made of the kernel's own masks.
            Some(&Op::Binary(BinaryOp::Or, check, _)) => pending.push(check),
            Some(op @ (Op::Binary(BinaryOp::And, ..) | Op::View { .. })) => pending.extend(op.operands()),
            _ => {}
        }
    }
    found
}

impl Walk<'_> {
    /// Marks such results and writes of `inst`. `controls` decide whether its `regions` run, or how often.
    pub(super) fn check_turns(&mut self, inst: Inst, controls: &[Value], regions: &[Region]) {
        let kernel = self.of.kernel;
        for tile in self.tiles_in(controls.iter().copied()) {
            let Some(found) = self.decided_by_some(inst, controls, tile) else { continue };
            let is_blind = |values: Vec<Value>| self.is_blind(values, controls, found, tile);
            let has_lanes = |value: Value| {
                self.has_axis(value, tile) || found.has(PLACE) && self.get(value, tile).has(REDUCED)
            };
            let results = kernel.insts[inst].results.iter().enumerate().filter(|&(slot, &result)| {
                let mut yields = regions.iter().map(|&it| kernel.regions[it].yields[slot]);
                yields.any(has_lanes) && is_blind(vec![result])
            });
            let results = Vec::from_iter(results.map(|it| *it.1));
            let writes =
                regions.iter().flat_map(|&it| kernel.walk(it)).filter(|&it| match kernel.insts[it].op {
                    Op::Store(ref access, value) | Op::Atomic { ref access, value, .. } => {
                        has_lanes(value) && is_blind(access.mask.into_iter().chain([value]).collect())
                    }
                    _ => false,
                });
            let writes = Vec::from_iter(writes.map(|write| ((write, tile), found)));
            self.findings.writes.extend(writes);
            results.into_iter().for_each(|result| self.set(result, tile, found));
        }
    }

    /// What the `mask` of an access depends on, if it treats all lanes as it does the first.
    pub(super) fn masked_as_the_first(&self, inst: Inst, mask: Value, tile: Symbol) -> Option<Dependence> {
        let places = self.loads_behind(vec![mask], &|_| true).into_iter();
        let places = Vec::from_iter(places.filter(|&it| self.get(it, tile).has(PLACE)));
        let found = self.decided_by_some(inst, &places, tile)?;
        (self.has_axis(mask, tile) && self.is_blind(vec![mask], &places, found, tile)).then_some(found)
    }

    /// Whether `values` read nothing of a lane that could stand for what `controls` read.
    fn is_blind(&self, values: Vec<Value>, controls: &[Value], found: Dependence, tile: Symbol) -> bool {
        let tested = self.loads_behind(controls.to_vec(), &|_| true);
        let is_tested = |load: Value| tested.iter().any(|&it| self.tensor_of(it) == self.tensor_of(load));
        let gates = |&load: &Value| {
            // Weights of 0 can cancel turns that are too many, but the first lane may ask for too few.
            let is_weak = found.has(PLACE) && self.of.kernel.dtype(load).is_float();
            self.has_axis(load, tile) && (is_tested(load) || !is_weak && self.may_mask(load))
        };
        // The longest lane's length says nothing of another lane.
        let may_tell = |value: Value| found.has(PLACE) || self.has_axis(value, tile);
        !tested.is_empty() && !self.loads_behind(values, &may_tell).iter().any(gates)
    }

    /// What `controls` make of blind work, if they follow the longest lane of the tile or its first.
    fn decided_by_some(&self, inst: Inst, controls: &[Value], tile: Symbol) -> Option<Dependence> {
        let (data, on) = (&self.of.kernel.insts[inst], self.all(controls.iter().copied(), tile));
        let applies = match data.op {
            // The rules for a loop over the tile itself, and for a test of all its lanes, are others.
            Op::For { step, .. } if self.of.length_of(step).is_some_and(|it| self.is_along(it, tile)) => {
                false
            }
            Op::If { .. } if !on.has(PLACE) => false,
            Op::For { begin, end, .. } if self.is_one_of_two(begin, end, tile) => false,
            // A mask may be made from positions alone, and all lanes may agree on a quotient.
            _ if on.has(PLACE) => {
                let may_agree =
                    || self.tests_lanes(tile) || controls.iter().any(|&it| self.is_rounded(it, tile));
                on.is_only(PLACE | BOUND) && (on.grain > 1 || !may_agree())
            }
            _ => on.has(REDUCED) && on.is_only(REDUCED | HARMLESS),
        };
        let marks = on.marks & (PLACE | BOUND) | UNSTOPPED | WALKS;
        applies.then_some(Dependence { grain: on.grain, origin: Some(data.loc), ..Dependence::of(marks) })
    }

    /// Whether another loop takes the turns on the other side of a bound, which may then lie anywhere.
    fn is_one_of_two(&self, begin: Value, end: Value, tile: Symbol) -> bool {
        let meets = |begin: Value, end: Value| {
            self.of.uncast(begin) == self.of.uncast(self.unclamped(end))
                && self.get(begin, tile).has(!HARMLESS)
        };
        self.of.order.iter().any(|&inst| match self.of.kernel.insts[inst].op {
            Op::For { begin: from, end: to, .. } => meets(begin, to) || meets(from, end),
            _ => false,
        })
    }

    fn tensor_of(&self, load: Value) -> Option<Tensor> {
        Some(self.of.kernel.op(load)?.access()?.tensor)
    }

    /// The loads whose data reach `pending` in any turn, through values that it `follows`. An index does not count,
    /// nor does the check of one.
    fn loads_behind(&self, mut pending: Vec<Value>, follows: &dyn Fn(Value) -> bool) -> Vec<Value> {
        let (kernel, mut seen, mut found) = (self.of.kernel, HashSet::new(), Vec::new());
        let carried = |inst: Inst, from_end: usize| match kernel.insts[inst].op {
            Op::For { ref inits, body, .. } | Op::While { ref inits, body, .. } => {
                let slot = inits.len().checked_sub(from_end);
                slot.map_or(Vec::new(), |slot| vec![inits[slot], kernel.regions[body].yields[slot]])
            }
            Op::If { then, otherwise, .. } => Vec::from_iter(
                [then, otherwise].map(|arm| &kernel.regions[arm].yields).map(|it| it[it.len() - from_end]),
            ),
            ref op => op.operands(),
        };
        while let Some(value) = pending.pop() {
            match (kernel.values[value].definition, kernel.op(value).and_then(Op::access)) {
                _ if !follows(value) || self.index_checks.contains(&value) || !seen.insert(value) => {}
                (_, Some(access)) => {
                    found.push(value);
                    pending.extend(access.mask);
                }
                (Definition::Result(inst, at), _) => {
                    pending.extend(carried(inst, kernel.insts[inst].results.len() - at));
                }
                (Definition::Param(region, at), _) => {
                    let from_end = kernel.regions[region].params.len() - at;
                    pending
                        .extend(self.of.uses.owner(region).into_iter().flat_map(|it| carried(it, from_end)));
                }
            }
        }
        found
    }
}
