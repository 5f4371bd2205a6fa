//! Finds accesses that meet at one element with nothing to order them, and says which are races.

use super::extent::safe_offsets;
use super::probe::Setting;
use super::touch::{Touch, Visit};
use super::tuned_symbols;
use ferrion_ir::{Condition, Error, ErrorKind, Inst, Op};
use std::collections::BTreeMap;

/// A write is compared with so many accesses on either side of it, which keeps the search linear.
const NEIGHBOURS: usize = 12;

/// What two accesses lie in different parts of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Across {
    /// A dimension of the grid.
    Programs(usize),
    /// An inner loop over tuned tiles. Its turns are in order, but one tile's loads all precede its stores.
    Tiles(Inst),
}

pub struct Race {
    pub across: Across,
    /// Whether a larger tile can help. It cannot if its own lanes would then collide.
    pub is_curable: bool,
    pub error: Error,
}

pub struct Meetings<'a> {
    pub setting: &'a Setting<'a>,
    /// The accesses of each alias set that is written, in the order of the source.
    sets: Vec<Vec<Touch<'a>>>,
}

impl<'a> Meetings<'a> {
    pub fn of(setting: &'a Setting<'a>) -> Self {
        let kernel = setting.of.kernel;
        let mut sets = BTreeMap::<u32, Vec<Touch>>::new();
        for &inst in &setting.of.order {
            let Some(access) = kernel.insts[inst].op.access() else { continue };
            let set = kernel.tensors[access.tensor].alias_set;
            if access.base.is_none()
                && setting.of.written.contains(&set)
                && !kernel.shared.contains(&access.tensor)
            {
                sets.entry(set).or_default().push(Touch::new(setting, inst));
            }
        }
        Meetings { setting, sets: sets.into_values().collect() }
    }

    /// Each write with each access near it, itself included, and whether the write stands first.
    pub fn pairs(&self) -> impl Iterator<Item = (&Touch<'a>, &Touch<'a>, bool)> {
        self.sets.iter().flat_map(|set| {
            let writes = set.iter().enumerate().filter(|(_, touch)| !matches!(touch.op, Op::Load(_)));
            writes.flat_map(move |(at, write)| {
                let near = at.saturating_sub(NEIGHBOURS)..set.len().min(at + NEIGHBOURS + 1);
                near.map(move |other| (write, &set[other], at < other))
            })
        })
    }

    /// Visits of `a` and of `b` that name one element. They may be in one program, or not happen.
    pub fn meetings(&self, a: &Touch, b: &Touch) -> Vec<[Visit; 2]> {
        let (kernel, mut found) = (self.setting.of.kernel, Vec::new());
        for (from, to, is_swapped) in
            [(a, b, false), (b, a, true)].into_iter().take(1 + usize::from(a.inst != b.inst))
        {
            let mut add = |own: &Visit, other: Visit| {
                if other.element == own.element && other.may_happen() {
                    found.push(if is_swapped { [other, own.clone()] } else { [own.clone(), other] });
                }
            };
            for own in &from.samples {
                let Some(element) = own.element.filter(|element| element.rest.is_none()) else { continue };
                let beside = (0..kernel.grid.len()).filter(|&dim| own.point[dim] + 1 < own.counts[dim]);
                let beside =
                    beside.map(|dim| to.solve(element, &|at| (at == dim).then(|| own.point[dim] + 1)));
                beside.chain([to.solve(element, &|_| None)]).flatten().for_each(|other| add(own, other));
            }
            // Indices that come from data, or that wrap around, cannot be solved for.
            let (Some(own), Some(twin)) = (from.samples.first(), to.samples.first()) else { continue };
            let sizes = kernel.tensors[to.access.tensor]
                .sizes
                .iter()
                .map(|size| size.at_launch(self.setting.scalars));
            for distance in sizes.chain([1]).filter(|_| own.element == twin.element) {
                let dims = (0..to.first_lane()).filter(|&dim| distance < twin.counts[dim]);
                dims.for_each(|dim| add(own, to.moved(&twin.point, dim, distance)));
            }
        }
        found
    }

    /// Facts of the example that keep accesses apart, and that a later launch may lack.
    pub fn conditions(&self) -> Vec<Condition> {
        let plain =
            self.pairs().filter(|(a, b, _)| !matches!((a.op, b.op), (Op::Atomic { .. }, Op::Atomic { .. })));
        let ways = plain.filter_map(|(a, b, _)| safe_offsets(self.setting.of.kernel, a.access, b.access));
        ways.flatten().filter(|way| way.iter().all(|it| it.holds(self.setting.scalars))).flatten().collect()
    }

    /// Whether an access spans the lanes of the tuned tile there, rather than standing at its bounds.
    fn has_lanes(&self, touch: &Touch, across: Across) -> bool {
        let of = self.setting.of;
        let mut axes = touch.access.indices.iter().flat_map(|&index| &of.kernel.ty(index).axes);
        of.tile_of(across)
            .is_some_and(|tile| axes.any(|&axis| tuned_symbols(of.kernel, axis).contains(&tile)))
    }

    pub fn are_apart(&self, [a, b]: &[Visit; 2]) -> Vec<Across> {
        (0..self.setting.of.kernel.grid.len())
            .filter(|&dim| a.point[dim] != b.point[dim])
            .map(Across::Programs)
            .collect()
    }

    /// Whether it matters which of two accesses by different programs comes first. One is no atomic.
    pub fn conflicts(
        &self,
        write: &Touch,
        other: &Touch,
        is_first: bool,
        [own, theirs]: &[Visit; 2],
    ) -> bool {
        let programs = self.setting.of.kernel.grid.len();
        match (write.op, other.op) {
            (Op::Atomic { .. }, Op::Atomic { .. } | Op::Store(..)) => false,
            (Op::Store(..), Op::Store(..)) => write.written(own) != other.written(theirs),
            (Op::Store(..), Op::Atomic { .. }) => true,
            _ => {
                // A program that reads back what it has stored meets only the others' stores.
                let in_reader = |at: usize| (at < programs).then(|| theirs.point[at]);
                let reads_back = || {
                    let same = write.visit(&|at, _| in_reader(at).unwrap_or(own.point[at]));
                    same.may_happen() && same.element == own.element
                        || own.element.is_some_and(|element| write.solve(element, &in_reader).is_some())
                };
                let is_own = is_first && matches!(write.op, Op::Store(..)) && reads_back();
                !is_own && write.changes(own) && other.is_used(theirs)
            }
        }
    }

    /// The tuned inner loop in which a store and another access change their order with the block size.
    fn shifts(
        &self,
        write: &Touch,
        other: &Touch,
        is_first: bool,
        [own, theirs]: &[Visit; 2],
    ) -> Option<Across> {
        let of = self.setting.of;
        let shared = write.loops.iter().zip(&other.loops).take_while(|(a, b)| a == b);
        let (at, (&around, _)) =
            (of.kernel.grid.len()..).zip(shared).find(|&(at, _)| own.point[at] != theirs.point[at])?;
        let across = Across::Tiles(around);
        // What stays in one place, or stands at a tile's bounds, may carry a value from tile to tile.
        let is_shift = is_first != (own.point[at] < theirs.point[at])
            && self.has_lanes(write, across)
            && write.moves(own, at)
            && (self.has_lanes(other, across) || !other.moves(theirs, at));
        let matters = || match (write.op, other.op) {
            (Op::Store(..), Op::Load(_)) => write.changes(own) && other.is_used(theirs),
            (Op::Store(..), Op::Store(..)) => {
                write.inst != other.inst && write.written(own) != other.written(theirs)
            }
            _ => false,
        };
        (is_shift && matters()).then_some(across)
    }

    /// The first certain race across something that `counts`.
    pub fn race(&self, counts: &dyn Fn(Across) -> bool) -> Option<Race> {
        let of = self.setting.of;
        let mut unordered = self.pairs().filter(|(a, b, _)| !of.after_wait[a.inst] && !of.after_wait[b.inst]);
        unordered.find_map(|(write, other, is_first)| {
            self.meetings(write, other).iter().find_map(|visits @ [own, theirs]| {
                let is_sampled =
                    own.reached.is_sampled() || own.element?.rest.is_some_and(|rest| rest.is_sampled());
                if own.reached != theirs.reached || is_sampled {
                    return None;
                }
                let apart = self.are_apart(visits);
                let across = match apart[..] {
                    [] => self.shifts(write, other, is_first, visits).filter(|&across| counts(across))?,
                    _ => *apart
                        .iter()
                        .find(|&&across| counts(across))
                        .filter(|_| self.conflicts(write, other, is_first, visits))?,
                };
                Some(self.describe(write, other, across))
            })
        })
    }

    fn describe(&self, write: &Touch, other: &Touch, across: Across) -> Race {
        let kernel = self.setting.of.kernel;
        let [name, alias] = [write, other].map(|touch| &kernel.tensors[touch.access.tensor].name);
        let through = if name == alias { String::new() } else { format!(", which overlaps `{alias}`") };
        let Across::Programs(dim) = across else {
            let does = if matches!(other.op, Op::Load(_)) { "loads" } else { "overwrites" };
            let cause = format!(
                "a tile {does} what another stores to `{name}`{through}, so its size reaches the result"
            );
            let remedy = "Load it before the loop, store to another tensor, or walk the elements in order with `range`.";
            let error =
                Error::new(ErrorKind::TileDependence, cause).remedy(remedy).at(kernel.location(write.inst));
            return Race { across, is_curable: true, error };
        };
        let (what, remedy) = match other.op {
            Op::Load(_) => (
                "read elements that others write to",
                "Write to another tensor, use `hl.atomic_add`, or walk that dimension in an inner loop.",
            ),
            Op::Store(..) => (
                "store different values to the same elements of",
                "Give each its own elements, use `hl.atomic_add`, or walk that dimension in an inner loop.",
            ),
            _ => (
                "store to elements that others update atomically in",
                "Fill it on the host, or in an earlier root loop.",
            ),
        };
        let cause = format!(
            "the programs along dimension {dim} of the root loop run in parallel, and {what} \
             `{name}`{through}"
        );
        let collides = |touch: &Touch| {
            matches!(touch.op, Op::Store(..))
                && self.has_lanes(touch, across)
                && self.meetings(touch, touch).iter().any(|it| self.are_apart(it).contains(&across))
        };
        let error = Error::new(ErrorKind::RacingStores, cause).remedy(remedy).at(kernel.location(write.inst));
        Race { across, is_curable: !collides(write), error }
    }
}
