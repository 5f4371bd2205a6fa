//! From what the checks find to the block sizes that are legal, and the errors for the others.

use super::collisions::can_check;
use super::extent::Extent;
use super::meetings::{Across, Meetings};
use super::probe::Setting;
use super::repeats::Doubt;
use super::tiles::marks::*;
use super::{Subject, tiles};
use ferrion_ir::{
    Axis, Condition, Definition, Error, ErrorKind, Inst, Kernel, Op, Result, Site, Size, Symbol, SymbolDef,
    TileRule,
};
use std::collections::{BTreeMap, BTreeSet};

/// Ferrion takes covering tiles by itself only while they have at most so many lanes together.
const MOST_COVERED_LANES: u64 = 1 << 20;

/// A tuned block size, and the loops that step by it.
struct Tile {
    site: Site,
    /// The sizes that its symbol admits, in rising order.
    sizes: Vec<u64>,
    /// Each loop's axis and extent, where the host knows that.
    loops: Vec<(Axis, Option<Extent>)>,
}

/// The sizes at a site under which one finding does no harm.
struct Rule {
    site: Site,
    /// Those that a user may state, and those that Ferrion may choose.
    stated: Vec<u64>,
    chosen: Vec<u64>,
    error: Error,
}

#[derive(Default)]
pub struct Rules {
    rules: Vec<Rule>,
    conditions: Vec<Condition>,
    checked_sets: BTreeSet<u32>,
}

struct Judge<'a> {
    of: &'a Subject<'a>,
    tiles: BTreeMap<Symbol, Tile>,
    /// The sizes under which races are looked for: the least, unless host code has sized a buffer by another.
    sizes: BTreeMap<Site, u64>,
    /// The block sizes whose tiles the kernel and its host code merge themselves.
    managed: BTreeSet<Symbol>,
    covered_lanes: BTreeMap<Site, u64>,
    found: Rules,
}

impl Rules {
    /// Also gives the reason why results may not repeat.
    pub fn of(subject: &Subject<'_>) -> Result<(Rules, Option<Error>)> {
        let findings = tiles::find(subject);
        let mut judge = Judge::new(subject, &findings);
        let nondeterminism = judge.races()?;
        for (&(write, tile), &dependence) in &findings.writes {
            if !judge.managed.contains(&tile) {
                judge.dependence(write, tile, dependence);
            }
        }
        Ok((judge.found, nondeterminism))
    }

    pub fn apply(self, kernel: &mut Kernel) -> Result<()> {
        for symbol in kernel.symbols.values_mut() {
            let SymbolDef::Tuned { site, min, max, .. } = symbol else { continue };
            let rules = Vec::from_iter(self.rules.iter().filter(|rule| rule.site == *site));
            let Some(first) = rules.first() else { continue };
            if !first.stated.iter().any(|size| rules.iter().all(|rule| rule.stated.contains(size))) {
                return Err(first.error.clone());
            }
            let mut chosen = first.chosen.clone();
            chosen.retain(|size| rules.iter().all(|rule| rule.chosen.contains(size)));
            let (declared, range) = ((*min, *max), chosen.first().copied().zip(chosen.last().copied()));
            let sizes = range.map(|range| match range {
                (least, most) if least == most => format!("{least}"),
                (least, most) if most == *max => format!("at least {least}"),
                (_, most) => format!("at most {most}"),
            });
            for &Rule { site, ref stated, ref error, .. } in rules {
                let mut error = error.clone();
                error.remedy.extend(
                    sizes
                        .iter()
                        .map(|it| format!(" For these arguments, a block size of {it} is right too.")),
                );
                let (legal, is_automatic) = (stated.clone(), range.is_some());
                kernel.tile_rules.push(TileRule { site, legal, is_automatic, declared, error });
            }
            (*min, *max) = range.unwrap_or(declared);
        }
        kernel.checked_sets = self.checked_sets;
        for condition in self.conditions {
            if !kernel.conditions.contains(&condition) {
                kernel.conditions.push(condition);
            }
        }
        Ok(())
    }
}

impl<'a> Judge<'a> {
    fn new(of: &'a Subject<'a>, findings: &tiles::Findings) -> Self {
        let (kernel, mut tiles) = (of.kernel, BTreeMap::new());
        for (symbol, definition) in kernel.symbols.iter() {
            if let SymbolDef::Tuned { site, min, max, .. } = *definition {
                let sizes =
                    (0..u64::BITS).map(|bit| 1 << bit).filter(|size| (min..=max).contains(size)).collect();
                tiles.insert(symbol, Tile { site, sizes, loops: Vec::new() });
            }
        }
        let loops = of.order.iter().map(|&inst| Across::Tiles(inst));
        for across in (0..kernel.grid.len()).map(Across::Programs).chain(loops) {
            let Some((axis, tile)) = of.axis_of(across).zip(of.tile_of(across)) else { continue };
            let extent = match across {
                Across::Programs(dim) => Some(Extent::of_grid(&kernel.grid[dim])),
                Across::Tiles(inst) => match kernel.insts[inst].op {
                    Op::For { begin, end, .. } => Extent::of_loop(kernel, begin, end),
                    _ => None,
                },
            };
            tiles.entry(tile).and_modify(|tile| tile.loops.push((axis, extent)));
        }
        let sizes =
            tiles.values().map(|tile| (tile.site, tile.sizes.first().copied().unwrap_or(1))).collect();
        let (managed, covered_lanes, found) = Default::default();
        let mut judge = Judge { of, tiles, sizes, managed, covered_lanes, found };

        // A buffer for the parts of a single tile has a dimension of 1, which ignores the tile's id.
        let has_unit_buffer = of.order.iter().any(|&inst| match &kernel.insts[inst].op {
            Op::Store(access, _) => kernel.tensors[access.tensor].sizes.contains(&Size::Const(1)),
            _ => false,
        });
        for (&symbol, tile) in &judge.tiles {
            let Some(&size) = of.example.registered.get(&tile.site) else { continue };
            let has_parts =
                findings.by_bounds.contains(&symbol) || has_unit_buffer && judge.covers(symbol, size);
            if has_parts || tile.loops.is_empty() {
                judge.managed.insert(symbol);
                judge.sizes.insert(tile.site, size);
            }
        }
        judge
    }

    /// The step of a loop over `axis` when `tile` has this size.
    fn step(&self, axis: Axis, tile: Symbol, size: u64) -> u64 {
        match axis {
            Axis::Symbol(symbol) if symbol != tile => match self.of.kernel.symbols[symbol] {
                SymbolDef::Product { numerator, denominator, .. } => {
                    (size.saturating_mul(numerator) / denominator).max(1)
                }
                _ => size,
            },
            _ => size,
        }
    }

    fn extent(&self, extent: &Extent) -> u64 {
        extent.at_launch(&self.of.example.scalars)
    }

    fn covers(&self, tile: Symbol, size: u64) -> bool {
        let fits = |axis, extent: &Extent| self.extent(extent) <= self.step(axis, tile, size);
        self.tiles[&tile]
            .loops
            .iter()
            .all(|(axis, extent)| extent.as_ref().is_some_and(|extent| fits(*axis, extent)))
    }

    fn divides(&self, tile: Symbol, size: u64) -> bool {
        self.tiles[&tile].loops.iter().all(|(axis, extent)| {
            let step = self.step(*axis, tile, size);
            step == 1
                || extent
                    .as_ref()
                    .is_some_and(|extent| extent.is_exact && self.extent(extent).is_multiple_of(step))
        })
    }

    fn sizes(&self, tile: Symbol, is_legal: impl Fn(u64) -> bool) -> Vec<u64> {
        self.tiles[&tile].sizes.iter().copied().filter(|&size| is_legal(size)).collect()
    }

    /// Has each launch check what the example shows of the loops' extents.
    fn require(&mut self, tile: Symbol, size: Option<&u64>, condition: fn(&Extent, u64) -> Condition) {
        for (axis, extent) in &self.tiles[&tile].loops {
            if let (Some(&size), Some(extent)) =
                (size, extent.as_ref().filter(|extent| !extent.is_constant()))
            {
                self.found.conditions.push(condition(extent, self.step(*axis, tile, size)));
            }
        }
    }

    /// The sizes that cover the tile's range, and those of them that Ferrion can afford.
    fn covering(&mut self, tile: Symbol) -> [Vec<u64>; 2] {
        let legal = self.sizes(tile, |size| self.covers(tile, size));
        self.require(tile, legal.first(), Extent::at_most);
        self.covered_lanes.insert(self.tiles[&tile].site, legal.first().copied().unwrap_or(1));
        let lanes = self.covered_lanes.values().copied().fold(1, u64::saturating_mul);
        [legal.clone(), if lanes <= MOST_COVERED_LANES { legal } else { Vec::new() }]
    }

    fn add(&mut self, tile: Symbol, [stated, chosen]: [Vec<u64>; 2], error: Error) {
        let site = self.tiles[&tile].site;
        if !self
            .found
            .rules
            .iter()
            .any(|rule| (rule.site, &rule.stated, &rule.chosen) == (site, &stated, &chosen))
        {
            self.found.rules.push(Rule { site, stated, chosen, error });
        }
    }

    fn with_meetings<T>(&self, scalars: &[u64], ask: impl FnOnce(&Meetings) -> T) -> Result<T> {
        let lengths = self.of.kernel.symbol_lengths(&|site| self.sizes.get(&site).copied())?;
        Ok(ask(&Meetings::of(&Setting { of: self.of, scalars, lengths })))
    }

    /// Raises each racing tile's size until the race is gone. Gives the reason why results may not repeat.
    fn races(&mut self) -> Result<Option<Error>> {
        let (of, mut cured) = (self.of, Vec::new());
        loop {
            let found = self.with_meetings(&of.example.scalars, |meetings| {
                match meetings.race(&|_| true) {
                    // A race that crosses a tuned tile too may end with that tile's size.
                    Some(race) => Err(meetings.race(&|across| of.tile_of(across).is_some()).unwrap_or(race)),
                    None => Ok((meetings.conditions(), meetings.doubts())),
                }
            })?;
            let race = match found {
                Ok((conditions, mut doubts)) => {
                    self.found.conditions.extend(conditions);
                    doubts.extend(self.when_longer()?);
                    return Ok(self.nondeterminism(doubts));
                }
                Err(race) => race,
            };
            let is_free =
                |tile: &Symbol| race.is_curable && !self.managed.contains(tile) && !cured.contains(tile);
            let tile = of.tile_of(race.across).filter(is_free).ok_or_else(|| race.error.clone())?;
            let (site, sizes) = (self.tiles[&tile].site, self.tiles[&tile].sizes.clone());
            // An inner loop may be meant to read what its earlier tiles wrote, and then one tile is no better.
            let (mut least, is_meant) = (None, matches!(race.across, Across::Tiles(_)));
            for &size in sizes.iter().rev() {
                self.sizes.insert(site, size);
                let races =
                    |meetings: &Meetings| meetings.race(&|across| of.tile_of(across) == Some(tile)).is_some();
                if !self.covers(tile, size) && (is_meant || self.with_meetings(&of.example.scalars, races)?) {
                    break;
                }
                least = Some(size);
            }
            let least = least.ok_or_else(|| race.error.clone())?;
            let legal = self.sizes(tile, |size| size >= least);
            let [stated, chosen] =
                if self.covers(tile, least) { self.covering(tile) } else { [legal.clone(), legal] };
            self.add(tile, [stated, if is_meant { Vec::new() } else { chosen }], race.error);
            self.sizes.insert(site, least);
            cured.push(tile);
        }
    }

    /// A dimension of the grid with one program hides its races. If a later launch may have more, and they
    /// would race, it must be traced and judged anew.
    fn when_longer(&mut self) -> Result<Vec<Doubt>> {
        let (of, mut doubts) = (self.of, Vec::new());
        let lengths = of.kernel.symbol_lengths(&|site| self.sizes.get(&site).copied())?;
        let setting = Setting { of, scalars: &of.example.scalars, lengths };
        for (at, dim) in of.kernel.grid.iter().enumerate() {
            let (Size::Param(_), ..=1) = (dim.end, setting.programs(at)) else { continue };
            let (end, step) = (dim.end.at_launch(setting.scalars), setting.step(at));
            let longer = |(scalar, &bits): (_, &u64)| match of.kernel.scalars[scalar].dtype.is_int()
                && bits as i64 == end
            {
                true => end.wrapping_add(step.wrapping_mul(2)) as u64,
                false => bits,
            };
            let scalars = Vec::from_iter(of.kernel.scalars.keys().zip(setting.scalars).map(longer));
            let (races, found) = self.with_meetings(&scalars, |meetings| {
                (meetings.race(&|across| across == Across::Programs(at)).is_some(), meetings.doubts())
            })?;
            if races && step > 0 {
                self.found.conditions.push(Extent::of_grid(dim).at_most(step as u64));
            }
            doubts.extend(found.into_iter().filter(|_| !races));
        }
        Ok(doubts)
    }

    /// Where results must repeat and only loaded indices stand in the way, has each launch check those.
    fn nondeterminism(&mut self, doubts: Vec<Doubt>) -> Option<Error> {
        let kernel = self.of.kernel;
        let is_checked =
            |doubt: &Doubt| kernel.deterministic && doubt.scattered.is_some_and(|set| can_check(kernel, set));
        let unchecked = doubts.iter().find(|doubt| !is_checked(doubt));
        self.found
            .checked_sets
            .extend(doubts.iter().filter(|_| unchecked.is_none()).filter_map(|doubt| doubt.scattered));
        unchecked.or(doubts.first()).map(|doubt| doubt.error.clone())
    }

    fn dependence(&mut self, write: Inst, tile: Symbol, on: Dependence) {
        let kernel = self.of.kernel;
        let (cause, remedy) = words(on);
        let access = kernel.insts[write].op.access().expect("it writes memory");
        let cause =
            format!("{cause}, so a tuned block size would reach `{}`", kernel.tensors[access.tensor].name);
        let line = &kernel.locations[on.origin.unwrap_or(kernel.insts[write].loc)];
        let error = Error::new(ErrorKind::TileDependence, cause).remedy(remedy).at(line);

        // A user who states a size and then stores the tile's own properties gets what was asked for.
        let any = self.reports_tiling(write, on).then(|| self.tiles[&tile].sizes.clone());
        if on.has(SIZE | UNEVEN) {
            let dividing = self.sizes(tile, |size| self.divides(tile, size));
            self.require(tile, dividing.last(), Extent::multiple_of);
            self.add(tile, [any.clone().unwrap_or(dividing.clone()), dividing], error.clone());
        }
        if !on.has(!(HARMLESS | UNEVEN)) {
            return;
        }
        if on.has(OVERRUN | UNSTOPPED) {
            // Only the lanes that share a limit may share a tile.
            let alike = self.sizes(tile, |size| size == 1 || on.has(PLACE) && size <= on.grain);
            let any = any.filter(|_| !on.has(UNSTOPPED));
            return self.add(tile, [any.unwrap_or(alike.clone()), alike], error);
        }
        // Bounds alone are right where a tile lies within what they name, such as one row or one page.
        let is_bounds = !on.has(!(HARMLESS | UNEVEN | BOUND | ID | PLACE)) && on.has(BOUND);
        let within = self.sizes(tile, |size| is_bounds && size <= on.grain);
        if !within.is_empty() && (on.grain > 1 || !self.of.has_lanes(tile)) {
            return self.add(tile, [any.unwrap_or(within.clone()), within], error);
        }
        let [covering, mut chosen] = self.covering(tile);
        // Which elements such a kernel means is anyone's guess, unless it has room for the parts of any size.
        if on.has(UNMASKED) || on.has(PLACE) && (is_bounds || !self.has_room(write, tile)) {
            chosen.clear();
        }
        self.add(tile, [any.unwrap_or([within, covering].concat()), chosen], error);
    }

    /// Whether a write is made of the properties of tiles alone, as `out[t] = t.id` is.
    fn reports_tiling(&self, write: Inst, on: Dependence) -> bool {
        let kernel = self.of.kernel;
        let op = &kernel.insts[write].op;
        let (mut pending, mut seen) = (op.operands(), BTreeSet::new());
        while let Some(value) = pending.pop() {
            match (kernel.op(value), kernel.values[value].definition) {
                _ if !seen.insert(value) => {}
                (None, Definition::Param(region, 0))
                    if self
                        .of
                        .uses
                        .owner(region)
                        .is_some_and(|owner| matches!(kernel.insts[owner].op, Op::For { .. })) => {}
                (Some(op), _)
                    if op.is_elementwise() || matches!(op, Op::View { .. }) || op.operands().is_empty() =>
                {
                    pending.extend(op.operands());
                }
                _ => return false,
            }
        }
        !(on.has(POSITION) || on.has(COUNT) && matches!(op, Op::Atomic { .. }))
    }

    /// Whether the written tensor has a dimension as long as the tile's range.
    fn has_room(&self, write: Inst, tile: Symbol) -> bool {
        let Subject { kernel, example, .. } = self.of;
        let tensor = kernel.insts[write].op.access().map(|access| &kernel.tensors[access.tensor]);
        let longest =
            tensor.into_iter().flat_map(|it| &it.sizes).map(|size| size.at_launch(&example.scalars)).max();
        self.covers(tile, longest.unwrap_or(0) as u64)
    }
}

/// The cause and the remedy.
fn words(on: Dependence) -> (&'static str, &'static str) {
    match on {
        _ if on.has(UNMASKED) => (
            "this loop runs up to a bound of a tile for all the tile's lanes alike",
            "Mask each lane's own turns, as with `torch.where(i.index[:, None] >= j.index[None, :], ...)`, or fix the \
             size with `block_size=`.",
        ),
        _ if on.has(OVERRUN) => (
            "this takes whole tiles up to a limit that may lie inside one",
            "Mask the lanes past it, as with `t.index < limit`, loop over `hl.tile(limit)`, or fix the size with \
             `block_size=`.",
        ),
        _ if on.has(UNSTOPPED) && on.has(PLACE) => (
            "what is loaded at a tile's `begin` or `end` steers this for all the tile's lanes",
            "Load it for each lane and mask them, or fix the size with `block_size=`, such as 1.",
        ),
        _ if on.has(UNSTOPPED) => (
            "this loop runs as long as any lane of a tile needs it, and nothing stops the others",
            "Mask each lane's turns, as with `torch.where(j < lengths[t], ...)`, loop over `hl.jagged_tile`, or fix the \
             size with `block_size=`.",
        ),
        _ if on.has(SWAYED) => (
            "this tests a whole tile's data, and that decides what becomes of each lane",
            "Choose for each lane with `torch.where` or a mask, or fix the size with `block_size=`.",
        ),
        _ if on.has(HALVED) => (
            "this cuts each tile into parts, and treats them differently",
            "Take the whole dimension with `:`, load each part with a tile of its own, or fix the size with \
             `block_size=`.",
        ),
        _ if on.has(MIXED) => (
            "this scans, sorts or shifts each tile by itself",
            "Take the whole dimension with `:`, carry a value from tile to tile in an inner loop, or fix the \
             size with `block_size=`.",
        ),
        _ if on.has(POSITION) => (
            "this counts positions from the start of each tile",
            "Add the tile's `begin` or use its `index`, take the whole dimension with `:`, or fix the size \
             with `block_size=`.",
        ),
        _ if on.has(PLACE) => (
            "this indexes a tensor by a tile's `id`, `begin` or `end`",
            "Index it with the tile itself, size it by a block size from `hl.register_block_size`, or fix \
             the size with `block_size=`.",
        ),
        _ if on.has(SIZE | UNEVEN) => (
            "this takes a tile's number of lanes for its length, though the last tile may be short",
            "Use `t.end - t.begin` or the tensor's size, or fix the size with `block_size=`.",
        ),
        _ if on.has(REDUCED | LANES) => (
            "this reduces each tile by itself, and nothing merges the parts by the same operation",
            "Take the whole dimension with `:`, merge the parts in a value that an inner loop carries or \
             with an atomic, or fix the size with `block_size=`.",
        ),
        _ if on.has(COUNT) => (
            "this counts the tiles, or happens once for each",
            "Do it outside the loop or under `if t.begin == 0`, or fix the size with `block_size=`.",
        ),
        _ if on.has(STATE) => (
            "this uses a carried value that has seen only the tiles so far",
            "Finish the loop and use the value in a second one, or fix the size with `block_size=`.",
        ),
        _ => (
            "this uses a tile's `id`, `begin` or `end`",
            "Use its `index`, or fix the size with `block_size=`.",
        ),
    }
}
