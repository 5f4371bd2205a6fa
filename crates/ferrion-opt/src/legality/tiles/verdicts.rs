//! Branches on a tile's data, and loops that a `break` ends.
//!
//! A branch such as `if keep[t].any():` is right if it only saves work: a lane that fails the test must come out of
//! both arms alike. That cannot be proved, so these rules find the arms that have no means to do it.

use super::Walk;
use super::marks::*;
use ferrion_ir::{BinaryOp, Combine, CompareOp, DType, Inst, Op, Region, Symbol, Tensor, UnaryOp, Value};
use std::collections::{BTreeSet, HashSet};

/// Where the lanes of a block come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Memory(Tensor),
    Carried(Value),
}

impl Walk<'_> {
    /// Whether `condition` compares floats with a threshold. Tests against 0 or an infinity are ways to skip a tile
    /// that cannot matter.
    fn is_threshold(&self, condition: Value) -> bool {
        let Some(&Op::Compare(_, a, b)) = self.of.kernel.op(self.unnegated(condition).0) else {
            return false;
        };
        let skips =
            [a, b].into_iter().filter_map(|side| self.constant(side)).any(|it| it == 0.0 || it.is_infinite());
        self.of.kernel.dtype(a).is_float() && !skips
    }

    /// Whether it does so with what a tile has reduced. A test against what earlier tiles have left skips tiles too.
    pub(super) fn is_verdict(&self, condition: Value) -> bool {
        self.is_threshold(condition)
            && self.values[condition].iter().all(|(_, on)| on.is_only(REDUCED | WALKS))
    }

    /// The test that `condition` is made from, and whether it is that test's opposite.
    fn unnegated(&self, condition: Value) -> (Value, bool) {
        let (test, flips) = match self.of.kernel.op(condition) {
            Some(&Op::Unary(UnaryOp::Not, test)) => (test, true),
            Some(&Op::Binary(BinaryOp::Xor, test, flip)) if self.constant(flip) == Some(1.0) => (test, true),
            Some(&(Op::Reshape(test) | Op::View { source: test, .. })) => (test, false),
            _ => return (condition, false),
        };
        let (test, is_opposite) = self.unnegated(test);
        (test, is_opposite != flips)
    }

    /// `values`, and all that they are computed from in this turn.
    fn ancestry(&self, values: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let (mut pending, mut seen) = (Vec::from_iter(values), HashSet::new());
        while let Some(value) = pending.pop() {
            let Some(op) = self.of.kernel.op(value).filter(|_| !seen.contains(&value)) else {
                seen.insert(value);
                continue;
            };
            seen.insert(value);
            pending.extend(op.operands());
            pending.extend(op.regions().into_iter().flat_map(|it| &self.of.kernel.regions[it].yields));
        }
        seen.into_iter().collect()
    }

    fn source(&self, value: Value, tile: Symbol) -> Option<Source> {
        match self.of.kernel.op(value) {
            _ if !self.has_axis(value, tile) => None,
            Some(op) => op.access().map(|access| Source::Memory(access.tensor)),
            None => Some(Source::Carried(value)),
        }
    }

    /// Whether the other lanes of a tile decide, through `condition`, what `arms` make of a lane.
    pub(super) fn sways(&self, condition: Value, arms: &[Region], tile: Symbol) -> bool {
        let kernel = self.of.kernel;
        if !self.get(condition, tile).has(REDUCED)
            || self.get(condition, tile).has(!(REDUCED | HARMLESS | EDGE))
        {
            return false;
        }
        let test = self.ancestry([condition]);
        let tested = BTreeSet::from_iter(test.iter().filter_map(|&it| self.source(it, tile)));
        if tested.is_empty() {
            return false;
        }
        let is_idle = |arm: Region| kernel.regions[arm].insts.is_empty();
        if let (Some(for_some), &[then, otherwise]) = (self.holds_for_some(condition), arms) {
            // One lane is enough to skip the work of all.
            if is_idle(if for_some { then } else { otherwise }) {
                return true;
            }
        }
        let insts = Vec::from_iter(arms.iter().flat_map(|&arm| kernel.walk(arm)));
        let read = insts.iter().flat_map(|&inst| kernel.insts[inst].op.operands());
        let yields = arms.iter().flat_map(|&arm| kernel.regions[arm].yields.clone());
        let work = self.ancestry(read.chain(yields).chain(self.later_masks(arms[0])));
        // The body of a loop with a `break` holds the test itself.
        let is_test = |value: &Value| self.of.uses.count(*value) == 1 && test.contains(value);
        let ops = work.iter().filter(|it| !is_test(it)).filter_map(|&it| kernel.op(it));
        let is_tested = |value: Value| {
            self.has_axis(value, tile)
                && self
                    .ancestry([value])
                    .iter()
                    .any(|&it| self.source(it, tile).is_some_and(|it| tested.contains(&it)))
        };
        let neutral = test.iter().map(|&it| self.neutrality(it, tile)).max().unwrap_or(Neutral::No);
        let effects = insts.iter().map(|&inst| &kernel.insts[inst].op).filter(|op| op.has_effect());
        !ops.chain(effects).any(|op| self.gates(op, neutral).into_iter().any(is_tested))
    }

    /// The selections that the results of the branch with this `arm` pass through after it.
    fn later_masks(&self, arm: Region) -> Vec<Value> {
        let (kernel, uses) = (self.of.kernel, &self.of.uses);
        let mut reached = uses.owner(arm).map_or(Vec::new(), |branch| kernel.insts[branch].results.clone());
        let (mut seen, mut found) = (HashSet::new(), Vec::new());
        while let Some(value) = reached.pop() {
            for data in uses.users(value).iter().filter(|&&it| seen.insert(it)).map(|&it| &kernel.insts[it]) {
                reached.extend(&data.results);
                found.extend(data.results.iter().filter(|_| matches!(data.op, Op::Select { .. })));
            }
        }
        found
    }

    /// Whether `condition` is true, or else false, as soon as one lane passes a test.
    fn holds_for_some(&self, condition: Value) -> Option<bool> {
        let (test, is_opposite) = self.unnegated(condition);
        match self.of.kernel.op(test)? {
            Op::Reduce { combine: Combine::Binary(BinaryOp::Or), .. } => Some(!is_opposite),
            Op::Reduce { combine: Combine::Binary(BinaryOp::And), .. } => Some(is_opposite),
            _ => None,
        }
    }

    /// What this step of a test says of the lanes that it finds nothing in.
    fn neutrality(&self, step: Value, tile: Symbol) -> Neutral {
        let kernel = self.of.kernel;
        let has_data =
            |value: Value| self.ancestry([value]).iter().any(|&it| self.source(it, tile).is_some());
        // A count of the lanes that pass says no more than their test does.
        let is_test =
            |&it: &Value| it != step && matches!(kernel.op(it), Some(Op::Compare(..))) && has_data(it);
        let is_data = |value: Value| has_data(value) && !self.ancestry([value]).iter().any(is_test);
        match kernel.op(step) {
            Some(&Op::Compare(op, a, b)) if is_data(step) => match self.constant(a).or(self.constant(b)) {
                Some(limit) if limit.is_infinite() => Neutral::Anywhere,
                Some(0.0) if matches!(op, CompareOp::Eq | CompareOp::Ne) => Neutral::Anywhere,
                Some(0.0) => Neutral::AsWeight,
                _ => Neutral::No,
            },
            Some(&(Op::Cast(_) | Op::Load(_))) if kernel.dtype(step) == DType::Bool => Neutral::Anywhere,
            Some(Op::Unary(UnaryOp::Abs, _)) => Neutral::Anywhere,
            _ => Neutral::No,
        }
    }

    /// The operands by which `op` can tell the lanes that fail a test from the others.
    fn gates(&self, op: &Op, neutral: Neutral) -> Vec<Value> {
        use BinaryOp::{And, Max, Min, Mod, Mul, Or, Rem};
        let weighs = |a, b| neutral == Neutral::AsWeight && self.constant(a).or(self.constant(b)).is_none();
        match *op {
            _ if neutral == Neutral::Anywhere => op.operands(),
            Op::Select { condition: by, .. } | Op::Gather { index: by, .. } | Op::Unary(UnaryOp::Abs, by) => {
                vec![by]
            }
            Op::Cast(flag) if self.of.kernel.dtype(flag) == DType::Bool => vec![flag],
            Op::Binary(And | Or | Max | Min | Mod | Rem, a, b) => vec![a, b],
            Op::Binary(Mul, a, b) | Op::Dot { lhs: a, rhs: b, .. } if weighs(a, b) => vec![a, b],
            _ => op.access().map_or(Vec::new(), |access| access.operands().collect()),
        }
    }

    /// Whether `value` is a sum that a tile's lanes have been added to, or such a term.
    pub(super) fn is_sum(&self, value: Value, tile: Symbol) -> bool {
        let on = self.get(value, tile);
        on.has(REDUCED) && on.part == Part::By(BinaryOp::Add)
    }

    /// Whether `value` is 1 or 0 for a whole tile, by a test of its data. A sum of those counts tiles.
    pub(super) fn is_flag(&self, value: Value, tile: Symbol) -> bool {
        self.of.kernel.dtype(self.of.uncast(value)) == DType::Bool && self.get(value, tile).is_only(REDUCED)
    }

    /// The work of a turn of the loop with this `body`, with each flag that may end the loop. A `break` is a branch
    /// around the body, on a flag that the loop carries.
    pub(super) fn breaks(&self, body: Region) -> Vec<(Region, Value)> {
        let (kernel, region) = (self.of.kernel, &self.of.kernel.regions[body]);
        let works = region.insts.iter().filter_map(|&inst| match kernel.insts[inst].op {
            Op::If { condition, then, .. } if region.params.contains(&condition) => Some(then),
            _ => None,
        });
        let yields = works.flat_map(|work| kernel.regions[work].yields.iter().map(move |&it| (work, it)));
        yields.filter(|&(_, it)| kernel.dtype(it) == DType::Bool && kernel.ty(it).rank() == 0).collect()
    }

    /// Where a `break` ends the loop with this `body` at a place that the tiles decide: its turn's work, what that
    /// work then depends on, and whether its lanes do too, or only its sums.
    pub(super) fn cut_short(&self, body: Region, tile: Symbol) -> Option<(Region, Dependence, bool)> {
        let kernel = self.of.kernel;
        self.breaks(body).into_iter().find_map(|(work, flag)| {
            let origin = kernel.producer(flag).map(|it| kernel.insts[it].loc);
            let found =
                |marks, has_lanes| Some((work, Dependence { origin, ..Dependence::of(marks) }, has_lanes));
            match self.picking(flag, &[work], tile) {
                Some(on) if on.has(OVERRUN) => found(on.marks, true),
                _ if self.sways(flag, &[work], tile) => found(SWAYED, true),
                _ if self.get(flag, tile).has(REDUCED) && self.is_threshold(flag) => found(SWAYED, false),
                _ => None,
            }
        })
    }

    /// Whether `work` adds whole tiles to `sum`.
    pub(super) fn adds_tiles(&self, work: Region, sum: Value, tile: Symbol) -> bool {
        let adds = |&inst: &Inst| match self.of.kernel.insts[inst].op {
            Op::Binary(BinaryOp::Add, a, b) => {
                [(a, b), (b, a)].iter().any(|&(own, term)| own == sum && self.is_sum(term, tile))
            }
            Op::Dot { acc, .. } => acc == sum,
            _ => false,
        };
        self.of.kernel.walk(work).iter().any(adds)
    }
}

/// Where a lane that fails a test changes nothing by its own value, as a 0 does in a sum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Neutral {
    No,
    /// It is not positive, and so taken for a weight of 0.
    AsWeight,
    Anywhere,
}
