//! All that has happened to one rank's part of an allocation.
//!
//! Each process that maps it keeps a copy, by reading a journal to which all of them append. An access is written
//! there before the release that covers it. So whatever is ordered before an access stands before it, and a process
//! need only check its own accesses against the earlier ones.

use super::super::Outcome;
use super::super::shadow::Kind;
use super::knowledge::{Knowledge, Stamp};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// One rank's part of an allocation, as a file that every rank can lock.
pub trait Segment: Send {
    /// Keeps the other ranks out, and gives what they have appended since the last time.
    fn lock(&mut self) -> std::io::Result<Vec<u64>>;
    fn append_and_unlock(&mut self, words: &[u64]) -> std::io::Result<()>;
    /// Its first `bytes`, as they are now.
    fn contents(&mut self, bytes: usize) -> std::io::Result<Vec<u8>>;
}

/// How an access reaches memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in super::super) enum Proxy {
    Generic,
    /// Through a cache that no acquire refreshes.
    ReadOnly,
    Async,
    /// At a multicast address.
    Alias,
    Host,
}

const KINDS: [Kind; 3] = [Kind::Read, Kind::Write, Kind::Atomic];
const PROXIES: [Proxy; 5] = [Proxy::Generic, Proxy::ReadOnly, Proxy::Async, Proxy::Alias, Proxy::Host];
const ACCESSES: u64 = 0;
const SIGNAL: u64 = 1;

/// What some accesses have in common.
pub(super) struct Origin {
    pub stamp: Stamp,
    pub kind: Kind,
    pub proxy: Proxy,
    pub line: u32,
}

/// The bytes of `mask` among the sixteen from `offset` on, with what a write leaves there.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub offset: u64,
    pub mask: u16,
    pub data: u128,
}

impl Piece {
    pub fn new(offset: u64, bytes: u32, data: u128) -> Piece {
        let shift = offset % 16;
        Piece {
            offset: offset - shift,
            mask: (((1u32 << bytes) - 1) << shift) as u16,
            data: data << (8 * shift),
        }
    }

    /// Each of its bytes, with its place.
    pub fn bytes(self) -> impl Iterator<Item = (u64, u8)> {
        let is_set = move |&at: &u64| self.mask >> at & 1 == 1;
        (0..16).filter(is_set).map(move |at| (self.offset + at, (self.data >> (8 * at)) as u8))
    }
}

/// What the releases on a word have published.
#[derive(Default)]
struct Signal {
    to_all: Knowledge,
    /// With the scope `gpu`.
    to_own: BTreeMap<u64, Knowledge>,
}

pub(super) struct History {
    segment: Box<dyn Segment>,
    /// For each sixteen bytes, the accesses that a new one could race with.
    accesses: HashMap<u64, Vec<(u16, Arc<Origin>)>>,
    signals: HashMap<u64, Signal>,
    /// The bytes at which this rank has looked with an atomic. It has seen the updates there, whatever their order.
    polled: BTreeSet<u64>,
    /// Of this rank's own buffer: what kernels have left there, or what was last found there.
    contents: Option<Vec<u8>>,
    unwritten: Vec<u64>,
}

fn failed(error: std::io::Error) -> String {
    format!("the journal of a symmetric allocation cannot be used: {error}")
}

impl History {
    pub fn new(segment: Box<dyn Segment>) -> History {
        let (accesses, signals, polled, unwritten) = Default::default();
        History { segment, accesses, signals, polled, contents: None, unwritten }
    }

    /// Runs `work` while no other rank's kernel changes the memory, with the history up to date.
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut History) -> Outcome<T>) -> Outcome<T> {
        let mut news = self.segment.lock().map_err(failed)?.into_iter();
        while let Some(tag) = news.next() {
            self.replay(tag, &mut || news.next().unwrap_or(0));
        }
        let outcome = work(self);
        self.segment.append_and_unlock(&std::mem::take(&mut self.unwritten)).map_err(failed)?;
        outcome
    }

    fn replay(&mut self, tag: u64, next: &mut impl FnMut() -> u64) {
        if tag == SIGNAL {
            let [offset, rank, is_system] = [(); 3].map(|()| next());
            return self.note_signal(offset, rank, is_system == 1, &Knowledge::decode(next));
        }
        let [rank, step, cluster, release, kind, proxy, line, meetings] = [(); 8].map(|()| next());
        let meetings = (0..meetings).map(|_| (next(), next())).collect();
        let stamp = Stamp { rank, step, cluster, release, meetings };
        let (kind, proxy) = (KINDS[kind as usize], PROXIES[proxy as usize]);
        let origin = Arc::new(Origin { stamp, kind, proxy, line: line as u32 });
        for _ in 0..next() {
            let [offset, mask, low, high] = [(); 4].map(|()| next());
            self.note(
                &origin,
                Piece { offset, mask: mask as u16, data: u128::from(high) << 64 | u128::from(low) },
            );
        }
    }

    pub fn record(&mut self, origin: Origin, pieces: &[Piece]) {
        let Origin { ref stamp, kind, proxy, line } = origin;
        let words = &mut self.unwritten;
        words.extend([
            ACCESSES,
            stamp.rank,
            stamp.step,
            stamp.cluster,
            stamp.release,
            kind as u64,
            proxy as u64,
        ]);
        words.extend([line.into(), stamp.meetings.len() as u64]);
        words.extend(stamp.meetings.iter().flat_map(|&(way, count)| [way, count]));
        words.push(pieces.len() as u64);
        words.extend(
            pieces.iter().flat_map(|it| [it.offset, it.mask.into(), it.data as u64, (it.data >> 64) as u64]),
        );
        let origin = Arc::new(origin);
        pieces.iter().for_each(|&piece| self.note(&origin, piece));
    }

    fn note(&mut self, origin: &Arc<Origin>, piece: Piece) {
        let (new, earlier) = (&origin.stamp, self.accesses.entry(piece.offset).or_default());
        earlier.retain_mut(|(mask, old)| {
            let is_same_cluster = (old.stamp.step, old.stamp.cluster) == (new.step, new.cluster);
            let follows = old.stamp.rank == new.rank && (old.stamp.step < new.step || is_same_cluster);
            if origin.kind == Kind::Write || (follows && (old.kind, old.proxy) == (origin.kind, origin.proxy))
            {
                *mask &= !piece.mask;
            }
            *mask != 0
        });
        earlier.push((piece.mask, origin.clone()));
        if let Some(contents) = self.contents.as_mut().filter(|_| origin.kind != Kind::Read) {
            piece
                .bytes()
                .for_each(|(at, byte)| contents.get_mut(at as usize).into_iter().for_each(|old| *old = byte));
        }
    }

    /// The earlier accesses of other clusters that must be over before one of `origin` to `piece`.
    pub fn rivals<'a>(&'a self, origin: &'a Origin, piece: Piece) -> impl Iterator<Item = &'a Origin> {
        let place = |stamp: &Stamp| (stamp.rank, stamp.step, stamp.cluster);
        let is_rival = move |(mask, old): &&(u16, Arc<Origin>)| {
            let common = mask & piece.mask;
            let is_polled = || self.polled.contains(&(piece.offset + u64::from(common.trailing_zeros())));
            common != 0
                && place(&old.stamp) != place(&origin.stamp)
                && (old.kind != origin.kind || old.kind == Kind::Write)
                && !(old.kind == Kind::Atomic && is_polled())
        };
        self.accesses.get(&piece.offset).into_iter().flatten().filter(is_rival).map(|(_, old)| &**old)
    }

    pub fn signal(&mut self, offset: u64, rank: u64, is_system: bool, knowledge: &Knowledge) {
        self.unwritten.extend([SIGNAL, offset, rank, is_system.into()]);
        knowledge.encode(&mut self.unwritten);
        self.note_signal(offset, rank, is_system, knowledge);
    }

    /// Every atomic reads before it writes, so it continues the release sequences of all earlier ones.
    fn note_signal(&mut self, offset: u64, rank: u64, is_system: bool, knowledge: &Knowledge) {
        let signal = self.signals.entry(offset).or_default();
        signal.to_own.entry(rank).or_default().join(knowledge);
        if is_system {
            signal.to_all.join(knowledge);
        }
    }

    /// What an atomic of `rank` learns at `offset`. Both scopes must hold both threads.
    pub fn poll(&mut self, offset: u64, bytes: u32, rank: u64, is_system: bool) -> Knowledge {
        self.polled.extend(offset..offset + u64::from(bytes));
        let Some(signal) = self.signals.get(&offset) else { return Knowledge::default() };
        let mut learnt = if is_system { signal.to_all.clone() } else { Knowledge::default() };
        signal.to_own.get(&rank).into_iter().for_each(|own| learnt.join(own));
        learnt
    }

    /// What has changed in the first `bytes` that no kernel has written. The first call finds nothing.
    pub fn changes(&mut self, bytes: usize) -> Outcome<Vec<Piece>> {
        const STRETCH: usize = 1024;
        let now = self.segment.contents(bytes).map_err(failed)?;
        let mut pieces = Vec::new();
        let stretches =
            self.contents.iter().flat_map(|before| before.chunks(STRETCH)).zip(now.chunks(STRETCH));
        for (stretch, (before, now)) in stretches.enumerate().filter(|(_, (before, now))| before != now) {
            for (number, (before, now)) in before.chunks(16).zip(now.chunks(16)).enumerate() {
                let mask = (0..now.len()).fold(0, |mask, at| mask | u16::from(before[at] != now[at]) << at);
                let data = now.iter().rev().fold(0, |data, &byte| data << 8 | u128::from(byte));
                pieces.extend((mask != 0).then_some(Piece {
                    offset: (stretch * STRETCH + number * 16) as u64,
                    mask,
                    data,
                }));
            }
        }
        self.contents = Some(now);
        Ok(pieces)
    }
}
