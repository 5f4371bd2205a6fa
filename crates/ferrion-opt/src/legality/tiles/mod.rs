//! Follows each tuned block size through a kernel, and finds the writes that it reaches.
//!
//! One walk serves all sizes: a value has a short list of the tiles that it depends on. See [`marks`].

mod control;
mod halves;
pub mod marks;
mod skips;
mod turns;
mod values;
mod verdicts;
mod writes;

use super::{Subject, tuned_symbols};
use ferrion_ir::{Axis, Definition, Inst, Number, Op, Region, SecondaryMap, Step, Symbol, Value};
use marks::*;
use std::collections::{BTreeMap, BTreeSet, HashSet};

#[derive(Default)]
pub struct Findings {
    /// What reaches each write, where that is more than a position in the range.
    pub writes: BTreeMap<(Inst, Symbol), Dependence>,
    /// The tiles whose bounds index a tensor.
    pub by_bounds: BTreeSet<Symbol>,
}

struct Walk<'a> {
    of: &'a Subject<'a>,
    values: SecondaryMap<Value, Vec<(Symbol, Dependence)>>,
    /// The tiles whose loops are running, and those on which it depends whether this place is reached.
    running: Vec<Symbol>,
    steering: Vec<Symbol>,
    /// The conditions around this place that test a tile's data against a threshold.
    verdicts: Vec<Value>,
    /// The conditions around this place that pick some tiles.
    pickings: Vec<(Symbol, Dependence)>,
    /// The alias sets that are loaded at a tile's bounds.
    continued: BTreeSet<(u32, Symbol)>,
    index_checks: HashSet<Value>,
    findings: Findings,
}

pub fn find(of: &Subject<'_>) -> Findings {
    let tiles = of.kernel.grid.iter().filter_map(|dim| match dim.step {
        Step::Tile(axis) => Some(tuned_symbols(of.kernel, axis)),
        Step::Index(_) => None,
    });
    let (running, findings) = (tiles.flatten().collect(), Findings::default());
    let mut walk = Walk {
        of,
        values: SecondaryMap::new(),
        running,
        steering: Vec::new(),
        verdicts: Vec::new(),
        pickings: Vec::new(),
        continued: BTreeSet::new(),
        index_checks: turns::index_checks(of),
        findings,
    };
    walk.region(of.kernel.body);
    // A scan may go on from the last result of the tile before, however its stores are spelled.
    let Walk { mut findings, mut continued, running, .. } = walk;
    let key = |&(write, tile): &(Inst, Symbol)| {
        (
            of.kernel.insts[write].op.access().map_or(0, |access| of.kernel.tensors[access.tensor].alias_set),
            tile,
        )
    };
    continued.retain(|own| {
        !running.contains(&own.1) && findings.writes.iter().any(|(it, on)| key(it) == *own && on.has(MIXED))
    });
    findings
        .writes
        .retain(|it, on| !continued.contains(&key(it)) || on.has(!(HARMLESS | MIXED | PLACE | BOUND | EDGE)));
    findings
}

impl Walk<'_> {
    fn get(&self, value: Value, tile: Symbol) -> Dependence {
        self.values[value].iter().find(|(own, _)| *own == tile).map_or(NONE, |&(_, dependence)| dependence)
    }

    fn set(&mut self, value: Value, tile: Symbol, dependence: Dependence) {
        self.values[value].retain(|(own, _)| *own != tile);
        self.values[value].extend((dependence.marks != 0).then_some((tile, dependence)));
    }

    fn tiles_in(&self, values: impl IntoIterator<Item = Value>) -> BTreeSet<Symbol> {
        values.into_iter().flat_map(|value| self.values[value].iter().map(|(tile, _)| *tile)).collect()
    }

    fn all(&self, values: impl IntoIterator<Item = Value>, tile: Symbol) -> Dependence {
        values.into_iter().fold(NONE, |all, value| all.and(self.get(value, tile)))
    }

    fn is_along(&self, axis: Axis, tile: Symbol) -> bool {
        tuned_symbols(self.of.kernel, axis).contains(&tile)
    }

    fn has_axis(&self, value: Value, tile: Symbol) -> bool {
        self.of.kernel.ty(value).axes.iter().any(|&axis| self.is_along(axis, tile))
    }

    fn constant(&self, value: Value) -> Option<f64> {
        let kernel = self.of.kernel;
        match (kernel.values[value].definition, kernel.op(value)) {
            (_, Some(&(Op::Cast(source) | Op::View { source, .. } | Op::Reshape(source)))) => {
                self.constant(source)
            }
            (Definition::Param(region, at @ 1..), _) => match &kernel.insts[self.of.uses.owner(region)?].op {
                Op::For { inits, .. } => self.constant(inits[at - 1]).filter(|&start| start == 0.0),
                _ => None,
            },
            _ => kernel.constant(value).map(Number::as_float),
        }
    }

    fn operand(&self, value: Value, tile: Symbol) -> Operand {
        let on = self.get(value, tile);
        Operand { on, constant: self.constant(value).filter(|_| on.marks == 0) }
    }

    fn region(&mut self, region: Region) {
        let kernel = self.of.kernel;
        for &inst in &kernel.regions[region].insts {
            let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
            match *op {
                Op::For { begin, end, body, .. } => {
                    self.counted_loop(inst);
                    self.check_turns(inst, &[begin, self.unclamped(end)], &[body]);
                    for (_, flag) in self.breaks(body) {
                        self.check_turns(inst, &[flag], &[body]);
                    }
                    for tile in self.tiles_in([begin, end]) {
                        let own = Vec::from_iter(
                            results.iter().copied().filter(|&result| self.has_axis(result, tile)),
                        );
                        if !own.is_empty() && self.lacks_mask(inst, tile) {
                            let unmasked = Dependence {
                                origin: Some(kernel.insts[inst].loc),
                                ..Dependence::of(UNMASKED | WALKS)
                            };
                            own.into_iter().for_each(|result| self.set(result, tile, unmasked));
                        }
                    }
                }
                Op::While { ref inits, condition, body } => {
                    self.open_loop(results, inits, [condition, body]);
                    self.check_turns(inst, &kernel.regions[condition].yields, &[body]);
                }
                Op::If { condition, then, otherwise } => {
                    let (outer, origin) = (self.pickings.len(), Some(kernel.insts[inst].loc));
                    let arms = [then, otherwise];
                    let swaying = |tile| self.sways(condition, &arms, tile).then(|| Dependence::of(SWAYED));
                    let picking = |tile| self.picking(condition, &arms, tile).or_else(|| swaying(tile));
                    let picking = |tile| Some((tile, Dependence { origin, ..picking(tile)? }));
                    self.pickings
                        .extend(Vec::from_iter(self.tiles_in([condition]).into_iter().filter_map(picking)));
                    self.branch(results, condition, arms);
                    for (tile, picking) in self.pickings.split_off(outer) {
                        for (slot, &result) in results.iter().enumerate() {
                            let yields = arms.map(|arm| kernel.regions[arm].yields[slot]);
                            self.picked(yields, tile, picking)
                                .into_iter()
                                .for_each(|on| self.set(result, tile, on));
                        }
                    }
                    self.check_turns(inst, &[condition], &arms);
                }
                _ => {
                    let mut tiles = self.tiles_in(op.operands());
                    match *op {
                        Op::Length(axis) => tiles.extend(tuned_symbols(kernel, axis)),
                        Op::Iota => tiles.extend(tuned_symbols(kernel, kernel.ty(results[0]).axes[0])),
                        Op::ProgramId(_) | Op::Load(_) | Op::Atomic { .. } => tiles.extend(&self.running),
                        Op::Scan { .. } => tiles.extend(&self.running),
                        _ => {}
                    }
                    for tile in tiles {
                        let mask = op.access().and_then(|access| access.mask);
                        let blind = mask.filter(|&it| self.get(it, tile).has(PLACE));
                        let blind = blind.and_then(|mask| self.masked_as_the_first(inst, mask, tile));
                        let dependence = blind.into_iter().fold(self.result(inst, tile), Dependence::or);
                        results.iter().for_each(|&result| self.set(result, tile, dependence));
                        self.judge(inst, tile, blind);
                    }
                }
            }
        }
    }
}
