//! Follows each tuned block size through a kernel, and finds the writes that it reaches.
//!
//! One walk serves all sizes: a value has a short list of the tiles that it depends on. See [`super::marks`].

use super::extent::is_one_tile;
use super::marks::{self, *};
use super::{Subject, tuned_symbols};
use crate::analysis::{Merge, Merges};
use ferrion_ir::{
    Access, AtomicOp, Axis, BinaryOp, Combine, DType, Definition, Inst, Loc, MemoryOrder, Number, Op, Region,
    SecondaryMap, Step, Symbol, UnaryOp, Value,
};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Findings {
    /// What reaches each write, where that is more than a position in the range.
    pub writes: BTreeMap<(Inst, Symbol), Dependence>,
    /// The tiles whose bounds index a tensor.
    pub by_bounds: BTreeSet<Symbol>,
}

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

struct Walk<'a> {
    of: &'a Subject<'a>,
    values: SecondaryMap<Value, Vec<(Symbol, Dependence)>>,
    /// The tiles whose loops are running, and those on which it depends whether this place is reached.
    running: Vec<Symbol>,
    steering: Vec<Symbol>,
    /// The conditions around this place that test a tile's data against a threshold.
    verdicts: Vec<Value>,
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
        findings,
    };
    walk.region(of.kernel.body);
    walk.findings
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
                Op::For { .. } => self.counted_loop(inst),
                Op::While { ref inits, condition, body } => self.open_loop(results, inits, [condition, body]),
                Op::If { condition, then, otherwise } => self.branch(results, condition, [then, otherwise]),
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
                        let dependence = self.result(inst, tile);
                        results.iter().for_each(|&result| self.set(result, tile, dependence));
                        self.judge(inst, tile);
                    }
                }
            }
        }
    }

    fn result(&self, inst: Inst, tile: Symbol) -> Dependence {
        let (kernel, data) = (self.of.kernel, &self.of.kernel.insts[inst]);
        let Some(&result) = data.results.first() else { return NONE };
        let (get, operand) = (|value| self.get(value, tile), |value| self.operand(value, tile));
        let along = |value: Value, dim: usize| self.is_along(kernel.ty(value).axes[dim], tile);
        let binary_of = |combine| if let Combine::Binary(op) = combine { Some(op) } else { None };
        // A block with the tile's axis twice relates each lane to the others.
        let joined = |input: Dependence, op| match self.has_axis(result, tile) {
            true => input.mixed(Part::No, data.loc),
            false => input.reduced(op, data.loc),
        };
        // Sums and extrema of parts, over other axes, are parts.
        let across = |input: Dependence, op: Option<BinaryOp>| match op {
            Some(op) if input.part.merges_by(op) => input,
            _ => input.merging(Part::No),
        };
        let inputs = |inputs: &[Value]| inputs.iter().fold(NONE, |all, &input| all.or(get(input)));
        match data.op {
            Op::ProgramId(dim) => match kernel.grid[dim].step {
                Step::Tile(axis) if self.is_along(axis, tile) => Dependence::of(BOUND | ID),
                _ => NONE,
            },
            Op::Length(_) => Dependence::of(SIZE),
            Op::Iota => Dependence::of(POSITION),
            Op::View { source, .. } | Op::Reshape(source) | Op::Bitcast(source) => get(source),
            Op::Cast(source) if kernel.dtype(source) == DType::Bool => uncertain(get(source)),
            Op::Cast(source) if kernel.dtype(result) == DType::Bool => uncertain(get(source)),
            Op::Cast(source) => get(source),
            Op::Unary(UnaryOp::Neg | UnaryOp::Not, a) => get(a).merging(get(a).part.negated()),
            Op::Unary(op, a) => match (op, get(a).part) {
                (UnaryOp::Exp | UnaryOp::Exp2, Part::By(BinaryOp::Add)) => {
                    get(a).merging(Part::By(BinaryOp::Mul))
                }
                (UnaryOp::Log | UnaryOp::Log2, Part::By(BinaryOp::Mul)) => {
                    get(a).merging(Part::By(BinaryOp::Add))
                }
                (_, Part::By(BinaryOp::Add)) => get(a).merging(Part::No),
                _ => get(a),
            },
            Op::Binary(BinaryOp::Mul, a, b) if self.unshifted(a, b).is_some() => {
                self.all(self.unshifted(a, b), tile)
            }
            Op::Binary(op, a, b) => marks::binary(op, operand(a), operand(b), kernel.dtype(a).is_int()),
            Op::Compare(op, a, b) => marks::compare(op, operand(a), operand(b), kernel.ty(a).rank() > 0),
            Op::Select { condition, on_true, on_false } => {
                marks::select(get(condition), operand(on_true), operand(on_false))
            }
            Op::Reduce { inputs: ref list, dim, combine } if along(list[0], dim) => {
                joined(inputs(list), binary_of(combine))
            }
            Op::Scan { inputs: ref list, dim, combine, .. } if along(list[0], dim) => {
                let part = binary_of(combine).map_or(Part::Perhaps, Part::By);
                inputs(list).mixed(if inputs(list).is_joint() { Part::No } else { part }, data.loc)
            }
            Op::Reduce { inputs: ref list, combine, .. } | Op::Scan { inputs: ref list, combine, .. } => {
                across(inputs(list), binary_of(combine))
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let mut product = marks::binary(BinaryOp::Mul, operand(lhs), operand(rhs), false);
                product = match along(lhs, kernel.ty(lhs).rank() - 1) {
                    true => joined(product, Some(BinaryOp::Add)),
                    false => across(product, Some(BinaryOp::Add)),
                };
                marks::binary(BinaryOp::Add, operand(acc), Operand { on: product, constant: None }, false)
            }
            Op::Gather { source, dim, index } if along(source, dim) => {
                let (source, index) = (get(source), get(index));
                if index.has(LENGTH | SIZE | BOUND) && !index.has(POSITION) {
                    // One lane that the tile's bounds name, such as the last.
                    let picked = source.without(WALKS).with(REDUCED).merging(Part::Perhaps);
                    return Dependence { origin: source.origin.or(Some(data.loc)), ..picked };
                }
                let index = if index.has(LENGTH) { index.without(REDUCED | LENGTH) } else { index };
                let moves = !index.is_joint()
                    && (!source.is_joint() || source.part == Part::Moved)
                    && !source.has(POSITION);
                let part = if moves && self.has_axis(result, tile) { Part::Moved } else { Part::No };
                source.and(index.without(POSITION | EDGE)).mixed(part, data.loc)
            }
            Op::Gather { source, index, .. } if !get(index).has(!RECALLED) => get(source),
            Op::Load(ref access) => {
                let place = self.place(access, tile);
                let is_written = self.of.written.contains(&kernel.tensors[access.tensor].alias_set);
                let recalled = if is_written && !place.has(WALKS) { RECALLED } else { 0 };
                place.with(recalled | if place.has(STATE) { TRUSTED } else { 0 })
            }
            Op::Atomic { .. } | Op::Slot(_) => Dependence::of(TRUSTED),
            ref op => self.all(op.operands(), tile),
        }
    }

    /// The `x` of `exp(x - shift) * exp(shift)`, which is the same under any shift.
    fn unshifted(&self, a: Value, b: Value) -> Option<Value> {
        let kernel = self.of.kernel;
        let bare = |value: Value| {
            let inner = |&value: &Value| match *kernel.op(value)? {
                Op::Cast(source) | Op::View { source, .. } => Some(source),
                _ => None,
            };
            std::iter::successors(Some(value), inner).last().unwrap_or(value)
        };
        let exponent = |value| {
            if let &Op::Unary(UnaryOp::Exp, x) = kernel.op(bare(value))? { Some(bare(x)) } else { None }
        };
        let (a, b) = (exponent(a)?, exponent(b)?);
        [(a, b), (b, a)].into_iter().find_map(|(shifted, shift)| match *kernel.op(shifted)? {
            Op::Binary(BinaryOp::Sub, x, own) if bare(own) == shift => Some(x),
            _ => None,
        })
    }

    /// All that says which elements an access names. A mask may pick whole tiles, as an `if` may.
    fn place(&self, access: &Access, tile: Symbol) -> Dependence {
        let address =
            access.indices.iter().chain(&access.base).fold(NONE, |all, &at| all.or(self.get(at, tile)));
        let mask = access.mask.map_or(NONE, |mask| self.get(mask, tile));
        let mask = if mask.has(WALKS | POSITION | MIXED) {
            mask.without(BOUND | ID | PLACE | EDGE | SIZE)
        } else {
            NONE
        };
        address.with(if address.has(BOUND) { PLACE } else { 0 }).or(mask)
    }

    fn judge(&mut self, inst: Inst, tile: Symbol) {
        let (kernel, data) = (self.of.kernel, &self.of.kernel.insts[inst]);
        let Some(access) = data.op.access() else { return };
        let place = self.place(access, tile);
        if place.has(PLACE) {
            self.findings.by_bounds.insert(tile);
        }
        let is_steered = self.steering.contains(&tile)
            || access.mask.is_some_and(|mask| self.get(mask, tile).has(EDGE | REDUCED));
        let update = |op: BinaryOp, value: Value| {
            let Operand { on, constant } = self.operand(value, tile);
            let on = if is_steered { on.with(EDGE) } else { on };
            let repeats =
                matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Xor) && constant != Some(0.0);
            match on.or(place) {
                all if !all.has(!RECALLED) && repeats && self.running.contains(&tile) => all.with(COUNT),
                // The runs of a segmented scan end at the tile's edge, where an atomic joins them.
                all if all.has(MIXED) && all.has(EDGE) => NONE,
                _ if place.has(WALKS) => unmerged(on.merging(Part::No), op).or(stored(place, place)),
                _ => unmerged(on, op).or(stored(place, place)),
            }
        };
        let found = match data.op {
            Op::Store(_, value) => match self.updated(access, value) {
                Some((op, term)) if !place.has(WALKS) => update(op, term),
                _ => {
                    let verdicts = self.all(self.verdicts.iter().copied().filter(|_| place.has(WALKS)), tile);
                    // `out[t, t]` names only the blocks on the diagonal.
                    let along = kernel.ty(value).axes.iter().filter(|&&axis| axis == Axis::Symbol(tile));
                    let blocks = if along.count() > 1 { MIXED } else { 0 };
                    stored(self.get(value, tile).or(place).or(verdicts).with(blocks), place)
                }
            },
            Op::Atomic { op, value, order, .. } => {
                let signals = order != MemoryOrder::Relaxed || kernel.shared.contains(&access.tensor);
                match folding(op) {
                    _ if signals && !kernel.dtype(value).is_float() => NONE,
                    _ if self.of.uses.count(data.results[0]) > 0 => NONE,
                    Some(op) => update(op, value),
                    None => stored(self.get(value, tile), place),
                }
            }
            _ => return,
        };
        // An earlier round over a loop may have known less.
        self.findings.writes.remove(&(inst, tile));
        if found.has(!HARMLESS) {
            let origin = found.origin.or(Some(data.loc));
            self.findings.writes.insert((inst, tile), Dependence { origin, ..found });
        }
    }

    /// The operation and the term of `x[i] += term`.
    fn updated(&self, access: &Access, value: Value) -> Option<(BinaryOp, Value)> {
        let kernel = self.of.kernel;
        let is_old = |value: Value| match kernel.op(self.of.uncast(value)) {
            Some(Op::Load(own)) => own.tensor == access.tensor && own.indices == access.indices,
            _ => false,
        };
        match *kernel.op(self.of.uncast(value))? {
            Op::Binary(BinaryOp::Sub, a, b) if is_old(a) => Some((BinaryOp::Add, b)),
            Op::Binary(op, a, b) if is_old(a) != is_old(b) => {
                Number::identity(op, kernel.dtype(a)).map(|_| (op, if is_old(a) { b } else { a }))
            }
            _ => None,
        }
    }

    /// Walks `regions`, which are reached as `controls` say.
    fn steered(&mut self, controls: &[Value], regions: &[Region]) {
        let mut tiles = Vec::from_iter(self.tiles_in(controls.iter().copied()));
        tiles.retain(|&tile| self.all(controls.iter().copied(), tile).has(!RECALLED));
        let outer = self.steering.len();
        self.steering.extend(&tiles);
        regions.iter().for_each(|&region| self.region(region));
        self.steering.truncate(outer);
    }

    /// Whether `condition` compares floats that a tile has reduced with a threshold. Tests against 0, an infinity
    /// or what earlier tiles have left are the ways to skip a tile that cannot matter.
    fn is_verdict(&self, condition: Value) -> bool {
        let Some(&Op::Compare(_, a, b)) = self.of.kernel.op(condition) else { return false };
        let skips =
            [a, b].into_iter().filter_map(|side| self.constant(side)).any(|it| it == 0.0 || it.is_infinite());
        let is_own = self.values[condition].iter().all(|(_, on)| on.is_only(REDUCED | WALKS));
        self.of.kernel.dtype(a).is_float() && is_own && !skips
    }

    fn branch(&mut self, results: &[Value], condition: Value, arms: [Region; 2]) {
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

    fn open_loop(&mut self, results: &[Value], inits: &[Value], regions: [Region; 2]) {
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

    fn counted_loop(&mut self, inst: Inst) {
        let kernel = self.of.kernel;
        let Op::For { begin, end, step, ref inits, body } = kernel.insts[inst].op else { return };
        let (region, results) = (&kernel.regions[body], &kernel.insts[inst].results);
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

/// A part in another form, of which it is no longer clear what merges it.
fn uncertain(of: Dependence) -> Dependence {
    if matches!(of.part, Part::No | Part::Moved) { of } else { of.merging(Part::Perhaps) }
}

fn folding(op: AtomicOp) -> Option<BinaryOp> {
    BinaryOp::from_name(op.name())
}

/// What is left of `value` when `op` joins its values over all tiles.
fn unmerged(value: Dependence, op: BinaryOp) -> Dependence {
    let mut kept = POSITION | BOUND | ID | PLACE | COUNT | UNEVEN | LANES;
    if !value.part.merges_by(op) || value.has(MIXED) && !value.has(REDUCED) {
        kept |= REDUCED | MIXED;
    }
    match value {
        _ if value.has(TRUSTED) => NONE,
        _ if value.has(EDGE) => value.without(!(kept & (REDUCED | MIXED | UNEVEN))),
        _ => value.without(!kept).with(if value.has(SIZE) { UNEVEN } else { 0 }),
    }
    .merging(Part::No)
}

/// What of `value` is in memory after all tiles have stored it at `place`.
fn stored(value: Dependence, place: Dependence) -> Dependence {
    let is_local = value.has(MIXED | POSITION);
    let is_merged = value.has(TRUSTED)
        // A scan of the tile goes on from what earlier tiles have carried, or from what stands at its bounds.
        || is_local && value.has(STATE | RECALLED | PLACE | EDGE)
        || value.has(STATE) && value.has(BOUND | EDGE | SIZE)
        // Each turn overwrites the one before.
        || value.has(STATE | RECALLED) && !place.has(WALKS | PLACE);
    if is_merged { NONE } else { value }
}
