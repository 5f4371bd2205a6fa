//! PTX's memory model between the clusters of all ranks, for the memory that they share.
//!
//! Each rank is a process that simulates its own launches. A store to shared memory is *delayed*: only its own
//! cluster sees it, until a release covers it or the cluster ends. Loads are held back in the same way, and both then
//! enter the allocation's [`history`]. There an access must be known to follow each earlier one that it conflicts
//! with, so a race is found whichever way the timing fell. [`knowledge`] passes
//!
//! - from a release to an acquire of the same word, if both have a scope that holds both;
//! - from a fence through relaxed atomics to a fence. The start and the end of a launch are such fences;
//! - from a rank's step to its later ones, and to whatever follows a collective of the hosts.
//!
//! An access through another proxy knows only what was known at the last fence for that proxy.

mod history;
mod knowledge;
mod launch;

pub use history::Segment;
pub use knowledge::Meetings;

pub(super) use history::Proxy;
pub(super) use knowledge::Sight;
pub(super) use launch::{Delayed, Launch};

use super::Outcome;
use super::shadow::Kind;
use history::{History, Origin, Piece};
use knowledge::{AT_THE_END, Counter, Knowledge, Stamp};
use std::collections::BTreeMap;
use std::ops::Range;

/// Memory that other ranks share, where this process has it.
pub enum Mapping {
    /// The part of the rank `owner`. This rank's host may write the first `own_bytes`.
    Part { segment: Box<dyn Segment>, owner: u64, own_bytes: usize },
    /// Addresses that stand for those from each of these on.
    Multicast(Vec<u64>),
}

struct Part {
    history: History,
    owner: u64,
    own_bytes: usize,
    /// As they were counted when its contents were last compared.
    meetings: Meetings,
}

/// One rank, from one launch to the next.
#[derive(Default)]
pub struct Rank {
    /// Its place in the world.
    pub number: u64,
    step: u64,
    known: Knowledge,
    /// By their first address, each with its end.
    parts: BTreeMap<u64, (u64, Part)>,
    multicasts: BTreeMap<u64, (u64, Vec<u64>)>,
}

fn start_in<T>(table: &BTreeMap<u64, (u64, T)>, address: u64) -> Option<u64> {
    table.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(&start, _)| start)
}

impl Rank {
    pub fn map(&mut self, addresses: Range<u64>, mapping: Mapping) {
        match mapping {
            Mapping::Part { segment, owner, own_bytes } => {
                let part = Part { history: History::new(segment), owner, own_bytes, meetings: Vec::new() };
                self.parts.insert(addresses.start, (addresses.end, part));
            }
            Mapping::Multicast(starts) => {
                _ = self.multicasts.insert(addresses.start, (addresses.end, starts))
            }
        }
    }

    pub fn unmap(&mut self, start: u64) {
        self.parts.remove(&start);
        self.multicasts.remove(&start);
    }

    /// All ranks are taken to have seen what the part at `start` holds now.
    pub fn take_contents_as_known(&mut self, start: u64, meetings: Meetings) {
        if let Some((_, part)) = self.parts.get_mut(&start) {
            _ = part.history.locked(|history| history.changes(part.own_bytes));
            part.meetings = meetings;
        }
    }

    fn shares(&self, address: u64) -> bool {
        start_in(&self.parts, address).or(start_in(&self.multicasts, address)).is_some()
    }

    /// Takes the step before a launch, in which the host has written whatever has changed. When it did is not
    /// known, so that write gets the benefit of each meeting since the last launch.
    fn enter_host_writes(&mut self, meetings: &Meetings) -> Outcome {
        self.known.raise(Counter::Steps { rank: self.number }, self.step + 1);
        meetings.iter().for_each(|&(way, count)| self.known.raise(Counter::Meetings { way }, count));
        self.step += 2;
        for (_, part) in self.parts.values_mut().filter(|(_, part)| part.own_bytes > 0) {
            let meetings = std::mem::replace(&mut part.meetings, meetings.clone());
            let stamp =
                Stamp { rank: self.number, step: self.step - 1, cluster: 0, release: AT_THE_END, meetings };
            let origin = Origin { stamp, kind: Kind::Write, proxy: Proxy::Host, line: 0 };
            part.history.locked(|history| {
                let pieces = history.changes(part.own_bytes)?;
                let races = pieces.iter().find_map(|&piece| {
                    let earlier = history.rivals(&origin, piece).find(|old| {
                        !self.known.covers(&old.stamp) && !old.stamp.has_met_since(&origin.stamp)
                    })?;
                    Some(race(&origin, earlier, piece, part.owner, UNPROTECTED))
                });
                if !pieces.is_empty() {
                    history.record(origin, &pieces);
                }
                races.map_or(Ok(()), Err)
            })?;
        }
        Ok(())
    }
}

pub(super) const UNPROTECTED: &str = "no release and acquire orders the two";

fn race(new: &Origin, earlier: &Origin, piece: Piece, owner: u64, lack: &str) -> String {
    let describe = |Origin { stamp, kind, proxy, line }: &Origin| {
        let who = match proxy {
            Proxy::Host => format!("the host of rank {}", stamp.rank),
            _ => format!("block {} of rank {} (line {line})", stamp.cluster, stamp.rank),
        };
        format!("{who} {}", kind.verb())
    };
    let offset = piece.offset + u64::from(piece.mask.trailing_zeros());
    let (new, earlier) = (describe(new), describe(earlier));
    format!(
        "race: {new} byte {offset} of a symmetric allocation on rank {owner}, {earlier} it too, and {lack}"
    )
}
