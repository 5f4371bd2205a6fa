//! Dependence on a tile through branches and loops, and what a loop over tiles merges.

use super::Walk;
use super::marks::*;
use super::writes::unmerged;
use crate::analysis::{Merge, Merges};
use crate::legality::extent::is_one_tile;
use ferrion_ir::{BinaryOp, Inst, Loc, Number, Op, Region, Symbol, Value};
use std::collections::BTreeMap;

/// What a `for` loop is to a tile.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Each turn is a tile.
    Tiles,
    /// It walks one tile, and its index has this mark.
    Cuts(Marks),
    /// Its bounds follow from the tile in some other way, as in causal attention.
    Follows,
}

impl Walk<'_> {
    /// Walks `regions`, which are reached as `controls` say.
    fn steered(&mut self, controls: &[Value], regions: &[Region]) {
        let mut tiles = Vec::from_iter(self.tiles_in(controls.iter().copied()));
        tiles.retain(|&tile| self.all(controls.iter().copied(), tile).has(!RECALLED));
        let outer = self.steering.len();
        self.steering.extend(&tiles);
        regions.iter().for_each(|&region| self.region(region));
        self.steering.truncate(outer);
    }

    pub(super) fn branch(&mut self, results: &[Value], condition: Value, arms: [Region; 2]) {
        let (outer, is_verdict) = (self.verdicts.len(), self.is_verdict(condition));
        self.verdicts.extend(is_verdict.then_some(condition));
        self.steered(&[condition], &arms);
        self.verdicts.truncate(outer);
        for (slot, &result) in results.iter().enumerate() {
            let yields = arms.map(|arm| self.of.kernel.regions[arm].yields[slot]);
            for tile in self.tiles_in([yields[0], yields[1], condition]) {
                // A kernel may skip the tiles that cannot matter, or treat the first or the last apart.
                let choice = match self.get(condition, tile) {
                    on if on.has(!HARMLESS) && !is_verdict => Dependence::of(TRUSTED),
                    on => on,
                };
                self.set(result, tile, self.get(yields[0], tile).or(self.get(yields[1], tile)).or(choice));
            }
        }
    }

    /// Lets `params` hold `values` too, but for the tiles in `except`. Says whether that was news.
    fn widen(&mut self, params: &[Value], values: &[Value], except: &BTreeMap<Symbol, Role>) -> bool {
        let mut changed = false;
        for (&param, &value) in params.iter().zip(values) {
            for (tile, dependence) in self.values[value].clone() {
                if except.get(&tile).is_none_or(|&role| role == Role::Follows) {
                    let (old, new) = (self.get(param, tile), self.get(param, tile).or(dependence));
                    changed |= (old.marks, old.grain) != (new.marks, new.grain);
                    self.set(param, tile, new);
                }
            }
        }
        changed
    }

    pub(super) fn open_loop(&mut self, results: &[Value], inits: &[Value], regions: [Region; 2]) {
        let [condition, body] = regions.map(|region| &self.of.kernel.regions[region]);
        let roles = BTreeMap::new();
        self.widen(&body.params, inits, &roles);
        loop {
            self.widen(&condition.params, &body.params, &roles);
            self.region(regions[0]);
            self.steered(&condition.yields, &regions[1..]);
            if !self.widen(&body.params, &body.yields, &roles) {
                break;
            }
        }
        self.widen(results, &body.params, &roles);
    }

    fn roles(&self, [begin, end, step]: [Value; 3], inits: &[Value]) -> BTreeMap<Symbol, Role> {
        let role = |tile: Symbol| {
            let (first, last) = (self.get(begin, tile), self.get(end, tile));
            let is_tiled = self.of.length_of(step).is_some_and(|axis| self.is_along(axis, tile));
            let role = match self.all([begin, end, step], tile) {
                _ if is_tiled => Role::Tiles,
                all if !all.has(!HARMLESS) => return None,
                _ if first.is_only(BOUND) && is_one_tile(self.of.kernel, begin, end) => Role::Cuts(WALKS),
                // The steps of a sort are counted from the block size.
                all if all.is_only(SIZE | POSITION)
                    && inits.iter().any(|&init| self.has_axis(init, tile)) =>
                {
                    return None;
                }
                _ if first.marks == 0 && (last.is_only(SIZE) || last.has(LENGTH)) => Role::Cuts(POSITION),
                _ => Role::Follows,
            };
            Some((tile, role))
        };
        self.tiles_in([begin, end, step]).into_iter().filter_map(role).collect()
    }

    /// A loop's `end` as the kernel wrote it. An index check before the loop cuts it to no turn if it fails.
    pub(super) fn unclamped(&self, end: Value) -> Value {
        let kernel = self.of.kernel;
        if let Some(&Op::Binary(BinaryOp::Min, own, limit)) = kernel.op(end)
            && let Some(&Op::Select { on_true, .. }) = kernel.op(limit)
            && kernel.constant(on_true).map(Number::as_int) == kernel.dtype(end).int_range().map(|it| it.1)
        {
            return own;
        }
        end
    }

    pub(super) fn counted_loop(&mut self, inst: Inst) {
        let kernel = self.of.kernel;
        let Op::For { begin, end, step, ref inits, body } = kernel.insts[inst].op else { return };
        let (end, region, results) =
            (self.unclamped(end), &kernel.regions[body], &kernel.insts[inst].results);
        let (index, params) = (region.params[0], &region.params[1..]);
        let roles = self.roles([begin, end, step], inits);
        let merges =
            if roles.is_empty() { Vec::new() } else { Merges::of(kernel, &self.of.uses, inst).carried };
        let part =
            |slot: usize| if let Merge::Fold(op) = merges[slot] { Part::By(op) } else { Part::Perhaps };

        self.widen(&[index], &[begin], &roles);
        self.widen(params, inits, &roles);
        let outer = self.running.len();
        for (&tile, &role) in &roles {
            let (counter, carried) = match role {
                Role::Tiles => (BOUND, STATE),
                Role::Cuts(mark) => (mark, MIXED),
                Role::Follows => (TRUSTED, TRUSTED),
            };
            self.set(index, tile, Dependence::of(counter));
            self.running.extend((role == Role::Tiles).then_some(tile));
            for (slot, &param) in params.iter().enumerate() {
                let start = self.get(inits[slot], tile).or(self.get(param, tile));
                self.set(param, tile, start.with(carried).merging(part(slot)));
            }
        }
        let steering =
            Vec::from_iter(roles.iter().filter(|(_, role)| **role != Role::Tiles).map(|(&tile, _)| tile));
        self.steering.extend(&steering);
        self.region(body);
        while self.widen(params, &region.yields, &roles) {
            self.region(body);
        }
        self.steering.truncate(self.steering.len() - steering.len());
        self.running.truncate(outer);

        for (slot, &result) in results.iter().enumerate() {
            self.values[result] = self.values[params[slot]].clone();
            let line = kernel
                .producer(region.yields[slot])
                .map_or(kernel.insts[inst].loc, |last| kernel.insts[last].loc);
            for (&tile, &role) in &roles {
                let (start, last) = (self.operand(inits[slot], tile), self.get(region.yields[slot], tile));
                let after = match role {
                    Role::Tiles
                        if !last.has(MIXED | TRUSTED) && self.lacks_rescaling(body, &merges, slot) =>
                    {
                        Dependence { origin: Some(line), ..Dependence::of(REDUCED) }
                    }
                    Role::Tiles => self.after_tiles(last, &merges[slot], result, tile, line),
                    Role::Cuts(_) => {
                        let is_biased = start.on.marks == 0 && start.constant != Some(0.0);
                        let part = match part(slot) {
                            Part::By(BinaryOp::Add) if is_biased => Part::No,
                            part => part,
                        };
                        let kept = last.without(MIXED | WALKS | COUNT).with(REDUCED);
                        Dependence { part, origin: Some(line), ..kept }
                    }
                    Role::Follows => Dependence::of(TRUSTED),
                };
                self.set(result, tile, after);
            }
        }
        for (&tile, _) in roles.iter().filter(|(_, role)| **role == Role::Tiles) {
            self.end_early(body, results, tile);
        }
    }

    /// Has what the turns before a `break` write, or add up, depend on where that ends the loop.
    fn end_early(&mut self, body: Region, results: &[Value], tile: Symbol) {
        let kernel = self.of.kernel;
        let Some((work, on, has_lanes)) = self.cut_short(body, tile) else { return };
        for (&result, &sum) in results.iter().zip(&kernel.regions[body].params[1..]) {
            if self.adds_tiles(work, sum, tile) {
                self.set(result, tile, on);
            }
        }
        for write in kernel.walk(work) {
            if has_lanes && self.writes_its_share(write, tile) {
                self.findings.writes.insert((write, tile), on);
            }
        }
    }

    /// Whether `slot` only adds up terms that read a running extremum, and never amends the earlier ones.
    fn lacks_rescaling(&self, body: Region, merges: &[Merge], slot: usize) -> bool {
        let (kernel, region) = (self.of.kernel, &self.of.kernel.regions[body]);
        let only_adds = |slot: usize| {
            let (param, last) = (region.params[slot + 1], kernel.producer(region.yields[slot]));
            let adds = |inst: Inst| match kernel.insts[inst].op {
                Op::Dot { acc, .. } => acc == param,
                ref op => matches!(op, Op::Binary(BinaryOp::Add, ..)),
            };
            merges[slot] == Merge::None
                && self.of.uses.only_user(param).is_some_and(|user| Some(user) == last && adds(user))
        };
        let is_extremum = |slot: usize| matches!(merges[slot], Merge::Fold(BinaryOp::Max | BinaryOp::Min));
        let is_known =
            |slot: usize| is_extremum(slot) || matches!(merges[slot], Merge::Rescaled(_)) || only_adds(slot);
        only_adds(slot) && (0..merges.len()).any(is_extremum) && (0..merges.len()).all(is_known)
    }

    /// What a carried value depends on once the loop has seen all tiles. It was `last` after each.
    fn after_tiles(
        &self,
        last: Dependence,
        merge: &Merge,
        result: Value,
        tile: Symbol,
        line: Loc,
    ) -> Dependence {
        let is_int = self.of.kernel.dtype(result).is_int();
        let left = match *merge {
            _ if last.has(SWAYED) => last.without(!SWAYED),
            _ if last.has(OVERRUN | UNSTOPPED) => last.without(!(OVERRUN | UNSTOPPED | BOUND | PLACE)),
            _ if last.has(TRUSTED) => return NONE,
            Merge::Fold(op) if self.has_axis(result, tile) => {
                unmerged(last, op).with(LANES).merging(Part::By(op))
            }
            Merge::Fold(op) => unmerged(last, op),
            // Each turn overwrites it, so it is the last tile's.
            _ if !last.has(STATE) && last.part != Part::Perhaps => {
                last.without(!(REDUCED | MIXED | POSITION))
            }
            // It decays once for each tile, whatever the tile's length.
            Merge::Linear if last.has(COUNT) && last.is_only(COUNT | STATE | REDUCED) => {
                Dependence::of(COUNT)
            }
            _ if is_int && last.has(POSITION) && !last.has(BOUND) => last.without(!POSITION),
            _ if self.has_axis(result, tile) => Dependence::of(TRUSTED),
            _ => Dependence::of(if last.has(SIZE) { UNEVEN } else { 0 }),
        };
        Dependence { origin: left.origin.or(Some(line)).filter(|_| left.has(!LANES)), ..left }
    }
}
