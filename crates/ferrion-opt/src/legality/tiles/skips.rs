//! Branches and loops that follow a tile's bounds. Mostly they skip lanes that a mask would discard anyway, and are
//! trusted. These rules find those that no mask can stand behind.

use super::Walk;
use super::marks::*;
use ferrion_ir::{
    BinaryOp, CompareOp, DType, Definition, Inst, InstData, Op, Region, Symbol, UnaryOp, Value,
};
use std::collections::{BTreeSet, HashSet};

impl Walk<'_> {
    /// The lane numbers and loop indices from which `values` are computed, by integers or by their conversions.
    fn counters(&self, values: Vec<Value>) -> BTreeSet<Value> {
        let (kernel, mut pending) = (self.of.kernel, values);
        let (mut seen, mut found) = (HashSet::new(), BTreeSet::new());
        while let Some(value) = pending.pop() {
            match kernel.op(value) {
                _ if kernel.dtype(value) == DType::Bool || !seen.insert(value) => {}
                None | Some(Op::Iota) => _ = found.insert(value),
                Some(Op::Load(access)) if kernel.dtype(value).is_int() => pending.extend(&access.indices),
                Some(op) if op.is_elementwise() || matches!(op, Op::View { .. } | Op::Reshape(_)) => {
                    pending.extend(op.operands());
                }
                Some(_) => {}
            }
        }
        found
    }

    fn counts_lanes(&self, counters: &BTreeSet<Value>, tile: Symbol) -> bool {
        counters.iter().any(|&it| self.of.kernel.op(it).is_some() && self.has_axis(it, tile))
    }

    /// Whether the kernel compares the tile's positions with anything but the ends of their range or of a tensor.
    pub(super) fn tests_lanes(&self, tile: Symbol) -> bool {
        let (kernel, uses) = (self.of.kernel, &self.of.uses);
        let mut tests =
            self.of.order.iter().map(|&inst| &kernel.insts[inst]).filter_map(|data| match data.op {
                Op::Compare(..) if self.index_checks.contains(&data.results[0]) => None,
                Op::Compare(op, a, b) if self.counts_lanes(&self.counters(vec![a, b]), tile) => {
                    Some((op, data.results[0]))
                }
                _ => None,
            });
        // The first is the tile's own mask, unless nothing needs that.
        let is_own = |&(op, mask): &(CompareOp, Value)| {
            op == CompareOp::Lt && kernel.ty(mask).rank() == 1 && uses.count(mask) > 0
        };
        tests.next().is_some_and(|first| !is_own(&first)) || tests.next().is_some()
    }

    /// How `condition` picks tiles by their number or their place, if no mask can do the same to their lanes.
    pub(super) fn picking(&self, condition: Value, arms: &[Region], tile: Symbol) -> Option<Dependence> {
        let (bound, other) = match *self.of.kernel.op(condition)? {
            Op::Binary(BinaryOp::And | BinaryOp::Or | BinaryOp::Xor, a, b) => {
                return self.picking(a, arms, tile).or_else(|| self.picking(b, arms, tile));
            }
            Op::Unary(UnaryOp::Not, a) => return self.picking(a, arms, tile),
            Op::Cast(a) => (a, Some(0.0)),
            Op::Compare(_, a, b) if self.get(a, tile).has(BOUND) => (a, self.operand(b, tile).constant),
            Op::Compare(_, a, b) => (b, self.operand(a, tile).constant),
            _ => return None,
        };
        let on = Some(self.get(bound, tile)).filter(|on| on.has(BOUND) && on.is_only(BOUND | ID))?;
        // `t.begin + t.block_size <= n` chooses between two ways to one result.
        if let Some(&Op::Binary(BinaryOp::Add, _, size)) = self.of.kernel.op(self.of.uncast(bound))
            && self.get(size, tile).has(SIZE)
        {
            return None;
        }
        if other.is_none() && self.overruns(condition, arms, tile) {
            return Some(Dependence::of(BOUND | OVERRUN));
        }
        // Any one of these signs alone is common in right kernels.
        let signs = [on.has(ID), other.is_some(), !self.tests_lanes(tile)];
        // `t.begin < 96` cuts between two tiles, at the sizes that divide 96.
        let cut = match (self.of.kernel.op(condition), other) {
            (Some(&Op::Compare(CompareOp::Lt | CompareOp::Ge, a, _)), Some(at))
                if a == bound && at >= 1.0 && !on.has(ID) =>
            {
                1 << (at as u64).trailing_zeros()
            }
            (Some(&Op::Compare(CompareOp::Lt | CompareOp::Ge, a, _)), Some(..=0.0)) if a == bound => {
                return None;
            }
            _ => 1,
        };
        (signs.iter().filter(|&&holds| holds).count() >= 2)
            .then_some(Dependence { grain: on.grain.max(cut), ..on })
    }

    /// Whether `condition` holds a tile's bound against a limit that run time gives, and no lane is held against any.
    fn overruns(&self, condition: Value, arms: &[Region], tile: Symbol) -> bool {
        let kernel = self.of.kernel;
        let Some(&Op::Compare(op, a, b)) = kernel.op(condition) else { return false };
        let is_bound = |side: Value| self.get(side, tile).is_only(BOUND) && !self.is_rounded(side, tile);
        let loads_mask = |inst: Inst| match kernel.insts[inst] {
            InstData { op: Op::Load(_), ref results, .. } => {
                self.has_axis(results[0], tile) && self.may_mask(results[0])
            }
            _ => false,
        };
        !matches!(op, CompareOp::Eq | CompareOp::Ne)
            && [(a, b), (b, a)]
                .iter()
                .any(|&(bound, limit)| is_bound(bound) && !self.get(limit, tile).has(!RECALLED))
            && !self.tests_lanes(tile)
            && !arms.iter().flat_map(|&arm| kernel.walk(arm)).any(loads_mask)
    }

    /// What a branch that picks tiles makes of the two values that its arms yield.
    pub(super) fn picked(&self, yields: [Value; 2], tile: Symbol, picking: Dependence) -> Option<Dependence> {
        let [a, b] = yields.map(|value| self.get(value, tile));
        let is_lanes = a.or(b).has(WALKS) && a.or(b).is_only(HARMLESS);
        let has_data = |on: Dependence| on.has(REDUCED) && !on.has(LENGTH | EDGE | PLACE | TRUSTED);
        let leaves_out = |a: Dependence, b: Dependence| has_data(a) && !b.has(REDUCED | TRUSTED);
        // An extremum or a position may well be sought only in the tiles that can have it.
        let counts = match picking.has(SWAYED) {
            true => a.has(COUNT) != b.has(COUNT) || yields.iter().any(|&it| self.is_sum(it, tile)),
            false => leaves_out(a, b) || leaves_out(b, a),
        };
        (yields[0] != yields[1] && (is_lanes || counts)).then(|| a.or(b).or(picking))
    }

    /// Whether the loop `inst` runs up to a bound of the tile, and nothing tells each lane where its own turns end.
    pub(super) fn lacks_mask(&self, inst: Inst, tile: Symbol) -> bool {
        let (kernel, op) = (self.of.kernel, |inst: &Inst| &self.of.kernel.insts[*inst].op);
        let follows = |inst: &Inst| match *op(inst) {
            Op::For { begin, end, step, body, .. } => {
                let on = self.all([begin, end], tile);
                let is_own = super::super::extent::is_one_tile(kernel, begin, end);
                let slides = self.get(begin, tile).has(BOUND) && self.get(end, tile).has(BOUND);
                (on.has(BOUND)
                    && on.is_only(BOUND | ID | SIZE)
                    && !is_own
                    && !self.is_rounded(begin, tile)
                    && !self.is_rounded(end, tile)
                    && (!slides || self.of.length_of(step).is_some()))
                .then_some(body)
            }
            _ => None,
        };
        let Some(body) = follows(&inst) else { return false };
        let is_index = |value: &Value| match kernel.values[*value].definition {
            Definition::Param(region, 0) => self.is_inside(region, body),
            _ => false,
        };
        let relates = |inner: &Inst| {
            let read =
                op(inner).access().map_or_else(|| op(inner).operands(), |access| access.indices.clone());
            let counters = self.counters(read);
            (op(inner).is_elementwise()
                || matches!(op(inner), Op::Load(_)) && self.may_mask(kernel.insts[*inner].results[0]))
                && self.counts_lanes(&counters, tile)
                && counters.iter().any(is_index)
        };
        // The tile's own stretch may be added apart: by a scan, by a product with itself, or by another loop.
        let completes = |other: &Inst| {
            let twice = |&result: &Value| {
                kernel.ty(result).axes.iter().filter(|&&axis| self.is_along(axis, tile)).count() > 1
            };
            let has_bound = |begin: Value, end: Value| {
                self.depends_on_bounds(begin, tile) || self.depends_on_bounds(end, tile)
            };
            match *op(other) {
                Op::Scan { ref inputs, .. } => self.has_axis(inputs[0], tile),
                Op::For { begin, end, .. } if *other != inst && has_bound(begin, end) => {
                    !self.has_same_bounds(*other, inst)
                }
                _ => kernel.insts[*other].results.iter().any(twice),
            }
        };
        !kernel.walk(body).iter().any(relates) && !self.of.order.iter().any(completes)
    }

    /// Whether a loaded block could be the mask: it is no float, or it weighs or shifts other data.
    pub(super) fn may_mask(&self, value: Value) -> bool {
        let kernel = self.of.kernel;
        let by = |inst: &Inst| match kernel.insts[*inst].op {
            ref op if !op.operands().contains(&value) => false,
            Op::Compare(..) => true,
            Op::Binary(_, a, b)
                if a != b
                    && [a, b].iter().all(|&it| kernel.op(it).is_some() && self.constant(it).is_none()) =>
            {
                true
            }
            ref op => {
                (op.is_elementwise() || matches!(op, Op::View { .. }))
                    && self.may_mask(kernel.insts[*inst].results[0])
            }
        };
        !kernel.dtype(value).is_float() || self.of.order.iter().any(by)
    }

    /// Whether a number follows the tile's bounds through a division, as the start of the tile's batch does. All
    /// the lanes of a tile may then agree on it.
    pub(super) fn is_rounded(&self, value: Value, tile: Symbol) -> bool {
        use BinaryOp::{Div, FloorDiv, Mod, Rem, Shr};
        match self.of.kernel.op(value).filter(|_| self.get(value, tile).has(BOUND)) {
            Some(Op::Binary(Div | FloorDiv | Mod | Rem | Shr, ..)) => true,
            op => op.is_some_and(|op| op.operands().into_iter().any(|it| self.is_rounded(it, tile))),
        }
    }

    fn is_inside(&self, region: Region, body: Region) -> bool {
        self.of.uses.encloses(body, region)
            && self
                .of
                .uses
                .owner(region)
                .is_some_and(|it| matches!(self.of.kernel.insts[it].op, Op::For { .. }))
    }

    /// It also holds for a value that the walk has not come to yet.
    fn depends_on_bounds(&self, value: Value, tile: Symbol) -> bool {
        let is_arithmetic = |op: &&Op| op.is_elementwise() && self.of.kernel.ty(value).rank() == 0;
        self.get(value, tile).has(BOUND)
            || self
                .of
                .kernel
                .op(value)
                .filter(is_arithmetic)
                .is_some_and(|op| op.operands().into_iter().any(|it| self.depends_on_bounds(it, tile)))
    }

    fn has_same_bounds(&self, a: Inst, b: Inst) -> bool {
        let [a, b] = [a, b].map(|inst| self.of.kernel.insts[inst].op.operands());
        a[..2] == b[..2]
    }
}
