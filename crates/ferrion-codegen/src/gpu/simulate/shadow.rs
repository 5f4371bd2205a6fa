//! The accesses that each byte has had since its last write, and the rules that a new one must keep.

use super::clock::Clock;
use super::ranks::Proxy;
use super::warp::{Mask, Warp, lanes_of};
use ferrion_ir::Loc;

/// The time of an access that is not known to end: no clock reaches it.
pub(super) const PENDING: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    Atomic,
}

impl Kind {
    pub fn verb(self) -> &'static str {
        match self {
            Kind::Read => "reads",
            Kind::Write => "writes",
            Kind::Atomic => "atomically updates",
        }
    }
}

/// What makes an access. The last two go through the asynchronous proxy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Thread,
    AsyncCopy,
    Wgmma,
    Tma,
}

impl Unit {
    fn is_async_proxy(self) -> bool {
        matches!(self, Unit::Wgmma | Unit::Tma)
    }
}

/// An access by the agents `first + lane`, for each of `lanes`.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub first: u32,
    pub lanes: Mask,
    pub time: u32,
    pub kind: Kind,
    pub unit: Unit,
    pub loc: Loc,
    /// With `loc`, it tells one run of a user's statement from the next.
    turns: u16,
}

#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub record: Record,
    /// The thread that starts it, and what that knows.
    pub thread: u32,
    pub clock: &'a Clock,
    pub is_global: bool,
    pub proxy: Proxy,
    /// Whether a write leaves the bytes as they are. Copies of a value may be written in any order.
    pub repeats: bool,
}

pub(super) enum Hazard {
    Race(Record),
    Unfenced(Record),
    Unwritten,
}

impl<'a> Access<'a> {
    #[inline]
    pub fn by(warp: &'a Warp, lane: usize, kind: Kind, loc: Loc) -> Self {
        let (first, time, turns) = (warp.first_thread, warp.time, warp.turns as u16);
        let record = Record { first, lanes: 1 << lane, time, kind, unit: Unit::Thread, loc, turns };
        Access {
            record,
            thread: warp.thread(lane),
            clock: &warp.clocks[lane],
            is_global: false,
            proxy: Proxy::Generic,
            repeats: false,
        }
    }

    /// The same, made by `unit`, which is done when `agent` reaches `time`.
    pub fn through(self, unit: Unit, agent: u32, time: u32) -> Self {
        let proxy = if unit.is_async_proxy() { Proxy::Async } else { self.proxy };
        Access { record: Record { first: agent, lanes: 1, time, unit, ..self.record }, proxy, ..self }
    }

    /// Whether `earlier` is sure to be over, and seen, when this starts.
    #[inline]
    fn follows(&self, earlier: &Record) -> Result<(), Hazard> {
        let crosses = self.record.unit.is_async_proxy() && !earlier.unit.is_async_proxy();
        for agent in lanes_of(earlier.lanes).map(|lane| earlier.first + lane as u32) {
            let is_own = agent == self.thread && earlier.time != PENDING;
            if !is_own && self.clock.seen(agent) < earlier.time {
                return Err(Hazard::Race(*earlier));
            }
            // The thread IR's proxy fence covers shared memory only. A finished read of global memory needs none.
            let is_fenced = if self.is_global {
                earlier.kind == Kind::Read
            } else {
                self.clock.fenced(agent) >= earlier.time
            };
            if crosses && !is_fenced {
                return Err(Hazard::Unfenced(*earlier));
            }
        }
        Ok(())
    }

    /// Whether this write may land before or after `other`. Of one store's lanes, any may win.
    fn commutes_with(&self, other: &Record) -> bool {
        let same_store = self.is_global && (self.record.loc, self.record.turns) == (other.loc, other.turns);
        other.kind == Kind::Write && other.unit == self.record.unit && (self.repeats || same_store)
    }
}

/// The accesses to some bytes. Several writes are there only if they commute.
#[derive(Clone, Default)]
struct Cell(Vec<Record>);

impl Cell {
    fn write(&mut self, access: &Access) -> Result<(), Hazard> {
        let mut hazard = None;
        self.0.retain(|earlier| match access.follows(earlier) {
            Ok(()) => false,
            Err(_) if access.commutes_with(earlier) => true,
            Err(found) => hazard.replace(found).is_none(),
        });
        self.add(access.record);
        hazard.map_or(Ok(()), Err)
    }

    /// A read or an atomic: each commutes with its own kind.
    fn share(&mut self, access: &Access) -> Result<(), Hazard> {
        let mut written = if access.is_global { Ok(()) } else { Err(Hazard::Unwritten) };
        let mut sees_a_write = false;
        for earlier in self.0.iter().filter(|earlier| earlier.kind != access.record.kind) {
            if earlier.kind != Kind::Write {
                access.follows(earlier)?;
            } else if !sees_a_write {
                written = access.follows(earlier);
                sees_a_write = written.is_ok();
            }
        }
        self.add(access.record);
        written
    }

    /// Adds a record, in place of the earlier ones of its kind by its agent.
    fn add(&mut self, new: Record) {
        let mut merged = false;
        self.0.retain_mut(|old| {
            if (old.first, old.kind, old.unit) == (new.first, new.kind, new.unit) {
                // Writes stay apart, since seeing any one of them is enough.
                let joins = old.time == new.time && (new.kind != Kind::Write || old.lanes == new.lanes);
                old.lanes = if joins { old.lanes | new.lanes } else { old.lanes & !new.lanes };
                merged |= joins;
            }
            old.lanes != 0
        });
        if !merged {
            self.0.push(new);
        }
    }
}

/// Sixteen aligned bytes, in cells as wide as the narrowest access that they have had.
#[derive(Default)]
pub(super) struct Granule(Vec<Cell>);

impl Granule {
    pub fn clear(&mut self) {
        self.0.iter_mut().for_each(|cell| cell.0.clear());
    }

    /// The cells of an access that is aligned to its size, a power of two up to 16.
    #[inline]
    fn cells(&mut self, address: u64, bytes: u32) -> &mut [Cell] {
        let needed = 16 >> bytes.trailing_zeros();
        if self.0.is_empty() {
            self.0.resize(needed, Cell::default());
        } else if self.0.len() < needed {
            let copies = needed / self.0.len();
            self.0 = self.0.drain(..).flat_map(|cell| std::iter::repeat_n(cell, copies)).collect();
        }
        let (offset, count) = (address as usize % 16, self.0.len());
        &mut self.0[offset * count / 16..(offset + bytes as usize) * count / 16]
    }

    pub fn access(&mut self, address: u64, bytes: u32, access: &Access) -> Result<(), Hazard> {
        self.cells(address, bytes).iter_mut().try_for_each(|cell| match access.record.kind {
            Kind::Write => cell.write(access),
            Kind::Read | Kind::Atomic => cell.share(access),
        })
    }

    /// Ends a lane's pending copy, at the warp's present time.
    pub fn complete(&mut self, address: u64, bytes: u32, warp: &Warp, lane: usize) {
        for record in self.cells(address, bytes).iter_mut().flat_map(|cell| &mut cell.0) {
            if (record.first, record.lanes, record.time) == (warp.first_thread, 1 << lane, PENDING) {
                record.time = warp.time;
            }
        }
    }
}
