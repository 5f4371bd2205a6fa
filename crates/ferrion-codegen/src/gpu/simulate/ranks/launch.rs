//! One launch among the ranks: what its accesses, atomics and fences do beyond their own cluster.

use super::super::Outcome;
use super::super::access::Data;
use super::super::shadow::{Access, Kind};
use super::super::warp::{Mask, Warp, lanes_of};
use super::history::{History, Origin, Piece, Proxy};
use super::knowledge::{AT_THE_END, Counter, Knowledge, Known, Meetings, Sight, Stamp};
use super::{Rank, UNPROTECTED, race, start_in};
use crate::gpu::thread::Program;
use ferrion_ir::{AtomicOp, Loc, Memory, MemoryOrder, Number};
use std::collections::HashMap;

/// An access that no release has covered yet.
struct Held {
    /// Where its part starts.
    start: u64,
    piece: Piece,
    kind: Kind,
    proxy: Proxy,
    loc: Loc,
    /// It is over when this entry of a clock reaches this time.
    agent: u32,
    time: u32,
    sight: Sight,
}

/// What a cluster has yet to publish.
#[derive(Default)]
pub(in super::super) struct Delayed {
    /// Its first block.
    cluster: u64,
    held: Vec<Held>,
    /// The held stores, merged, by their address.
    stores: HashMap<u64, Piece>,
    releases: u64,
}

impl Delayed {
    pub fn of(cluster: u64) -> Delayed {
        Delayed { cluster, ..Delayed::default() }
    }

    fn merge(stores: &mut HashMap<u64, Piece>, Held { start, piece, .. }: &Held) {
        let merged = stores.entry(start + piece.offset).or_insert(*piece);
        (merged.data, merged.mask) = (overlay(merged.data, *piece), merged.mask | piece.mask);
    }
}

fn overlay(data: Data, piece: Piece) -> Data {
    let mut bytes = data.to_le_bytes();
    piece.bytes().for_each(|(at, byte)| bytes[at as usize % 16] = byte);
    Data::from_le_bytes(bytes)
}

pub(in super::super) struct Launch<'a> {
    rank: &'a mut Rank,
    program: &'a Program,
    memory: &'a Memory<'a>,
    meetings: Meetings,
    /// All that its atomics have read, which its end acquires.
    observed: Knowledge,
    /// What has been released on words of ordinary memory, by their address.
    signals: HashMap<u64, Knowledge>,
    /// The line of an access that has been found to race.
    pub culprit: Option<Loc>,
}

impl<'a> Launch<'a> {
    /// `None` if it shares no memory with other ranks.
    pub fn begin(
        rank: &'a mut Rank,
        meetings: Meetings,
        program: &'a Program,
        memory: &'a Memory<'a>,
    ) -> Outcome<Option<Self>> {
        if !program.tensors.keys().any(|tensor| rank.shares(memory.span(tensor).address())) {
            return Ok(None);
        }
        rank.enter_host_writes(&meetings)?;
        let (observed, signals) = Default::default();
        Ok(Some(Launch { rank, program, memory, meetings, observed, signals, culprit: None }))
    }

    pub fn end(self) {
        self.rank.known.join(&self.observed);
    }

    /// The addresses that a multicast address stands for.
    pub fn members(&self, address: u64) -> Option<Vec<u64>> {
        let start = start_in(&self.rank.multicasts, address)?;
        Some(self.rank.multicasts[&start].1.iter().map(|member| member + (address - start)).collect())
    }

    /// What a cluster finds at `address`, where memory has `data`.
    pub fn found(delayed: &Delayed, address: u64, bytes: u32, data: Data) -> Data {
        let Some(&piece) = delayed.stores.get(&(address & !15)) else { return data };
        let shift = address % 16 * 8;
        overlay(data << shift, piece) >> shift & Data::MAX >> (128 - 8 * bytes)
    }

    /// Holds a load or a store back, if other ranks share its memory.
    pub fn hold(&self, delayed: &mut Delayed, address: u64, bytes: u32, access: &Access, data: Data) -> bool {
        let Some(start) = start_in(&self.rank.parts, address) else { return false };
        let (record, piece) = (access.record, Piece::new(address - start, bytes, data));
        let (agent, sight) = (record.first + record.lanes.trailing_zeros(), access.clock.sight.clone());
        let held = Held {
            start,
            piece,
            kind: record.kind,
            proxy: access.proxy,
            loc: record.loc,
            agent,
            time: record.time,
            sight,
        };
        if record.kind == Kind::Write {
            Delayed::merge(&mut delayed.stores, &held);
        }
        delayed.held.push(held);
        true
    }

    fn origin(&self, delayed: &Delayed, release: u64, kind: Kind, proxy: Proxy, loc: Loc) -> Origin {
        let (rank, step, meetings) = (self.rank.number, self.rank.step, self.meetings.clone());
        let stamp = Stamp { rank, step, cluster: delayed.cluster, release, meetings };
        Origin { stamp, kind, proxy, line: self.program.locations[loc].line }
    }

    /// Lets the held accesses that are `chosen` reach memory and the history, under the release of this number.
    fn publish(&mut self, delayed: &mut Delayed, release: u64, chosen: impl Fn(&Held) -> bool) -> Outcome {
        let mut due: Vec<Held> = delayed.held.extract_if(.., |held| chosen(held)).collect();
        if due.is_empty() {
            return Ok(());
        }
        delayed.stores.clear();
        for held in delayed.held.iter().filter(|held| held.kind == Kind::Write) {
            Delayed::merge(&mut delayed.stores, held);
        }
        due.sort_by_key(|held| held.start);
        for run in due.chunk_by(|a, b| (a.start, a.kind, a.proxy, a.loc) == (b.start, b.kind, b.proxy, b.loc))
        {
            let Held { start, kind, proxy, loc, .. } = run[0];
            let origin = self.origin(delayed, release, kind, proxy, loc);
            let (Rank { parts, known, .. }, memory) = (&mut *self.rank, self.memory);
            let (_, part) = parts.get_mut(&start).expect("it was held there");
            let outcome = part.history.locked(|history| {
                let byte_at = |at: u64| memory.span_at(start + at, 1).expect("the bounds were checked");
                let verdict = run.iter().try_for_each(|held| {
                    let repeats =
                        || held.piece.bytes().all(|(at, byte)| byte_at(at).read(0, 1) == Some(byte.into()));
                    check(history, &origin, held.piece, [known], &held.sight, repeats, part.owner)
                });
                let pieces: Vec<Piece> = run.iter().map(|held| held.piece).collect();
                for (at, byte) in
                    pieces.iter().filter(|_| kind == Kind::Write).flat_map(|piece| piece.bytes())
                {
                    byte_at(at).write(0, 1, byte.into());
                }
                history.record(origin, &pieces);
                verdict
            });
            outcome.inspect_err(|_| self.culprit = Some(loc))?;
        }
        Ok(())
    }

    pub fn end_cluster(&mut self, delayed: &mut Delayed) -> Outcome {
        self.publish(delayed, AT_THE_END, |_| true)
    }

    /// Publishes what `lanes` have done or seen, and gives what an acquire will learn of it.
    fn release(&mut self, delayed: &mut Delayed, warp: &Warp, lanes: Mask) -> Outcome<Knowledge> {
        delayed.releases += 1;
        self.publish(delayed, delayed.releases, |held| {
            lanes_of(lanes).any(|lane| {
                held.agent == warp.thread(lane) || warp.clocks[lane].seen(held.agent) >= held.time
            })
        })?;
        let mut known = Known::default();
        lanes_of(lanes).for_each(|lane| known.join(&warp.clocks[lane].sight.acquired));
        let (mut known, Rank { number: rank, step, .. }) =
            (known.get().cloned().unwrap_or_default(), &*self.rank);
        known.raise(
            Counter::Releases { rank: *rank, step: *step, cluster: delayed.cluster },
            delayed.releases,
        );
        Ok(known)
    }

    /// `fence.acq_rel`.
    pub fn fence(&mut self, delayed: &mut Delayed, warp: &mut Warp) -> Outcome {
        warp.update_clocks(warp.active, |clock| clock.sight.acquired.join(&clock.sight.observed));
        let released = Known::of(self.release(delayed, warp, warp.active)?);
        warp.update_clocks(warp.active, |clock| clock.sight.released.join(&released));
        Ok(())
    }

    /// One lane's atomic. `update` makes it, and gives the old value and the new.
    pub fn atomic(
        &mut self,
        delayed: &mut Delayed,
        (warp, lane, loc): (&mut Warp, usize, Loc),
        address: u64,
        (op, order, is_read): (AtomicOp, MemoryOrder, bool),
        update: impl FnOnce() -> [Number; 2],
    ) -> Outcome<Number> {
        let releases = matches!(order, MemoryOrder::Release | MemoryOrder::AcqRel);
        let sight = warp.clocks[lane].sight.clone();
        let released = if releases {
            Some(self.release(delayed, warp, 1 << lane)?)
        } else {
            sight.released.get().cloned()
        };
        // It acts on memory, where the cluster's own stores to that place must be by then.
        let next = delayed.releases + u64::from(!releases);
        if delayed.stores.contains_key(&(address & !15)) {
            self.publish(delayed, next, |held| held.start + held.piece.offset == address & !15)?;
        }
        let writes = |[old, new]: [Number; 2]| old != new || (releases && op != AtomicOp::CompareExchange);
        let (old, learnt) = if let Some(start) = start_in(&self.rank.parts, address) {
            let origin = self.origin(delayed, next, Kind::Atomic, Proxy::Generic, loc);
            let (Rank { parts, known, number, .. }, is_system) = (&mut *self.rank, self.program.system_scope);
            let ((_, part), offset) = (parts.get_mut(&start).expect("it was found there"), address - start);
            part.history.locked(|history| {
                let [old, new] = update();
                let bytes = old.dtype().bytes();
                let learnt = if is_read {
                    history.poll(offset, bytes, *number, is_system)
                } else {
                    Knowledge::default()
                };
                if writes([old, new]) {
                    let mut published = released.unwrap_or_default();
                    published.join(known);
                    history.signal(offset, *number, is_system, &published);
                    let piece =
                        Piece::new(offset, bytes, Data::from(new.bits()) & Data::MAX >> (128 - 8 * bytes));
                    // Reading a word orders this after the store whose value it has read.
                    let verdict =
                        check(history, &origin, piece, [known, &learnt], &sight, || false, part.owner);
                    history.record(origin, &[piece]);
                    verdict?;
                }
                Ok((old, learnt))
            })?
        } else {
            let values = update();
            let learnt = self.signals.get(&address).cloned().unwrap_or_default();
            if let Some(released) = released.filter(|_| writes(values)) {
                self.signals.entry(address).or_default().join(&released);
            }
            (values[0], learnt)
        };
        self.observed.join(&learnt);
        let (learnt, acquires) =
            (Known::of(learnt), matches!(order, MemoryOrder::Acquire | MemoryOrder::AcqRel));
        if learnt.get().is_some() {
            warp.update_clocks(1 << lane, |clock| {
                if acquires { &mut clock.sight.acquired } else { &mut clock.sight.observed }.join(&learnt);
            });
        }
        Ok(old)
    }
}

/// Holds an access against the earlier ones. It knows `given` in any case, and `sight` as far as its proxy does.
/// Stores may race if the later one `repeats` what is there.
fn check<const N: usize>(
    history: &History,
    origin: &Origin,
    piece: Piece,
    given: [&Knowledge; N],
    sight: &Sight,
    repeats: impl Fn() -> bool,
    owner: u64,
) -> Outcome {
    for earlier in history.rivals(origin, piece) {
        let covers = |known: &Known| known.get().is_some_and(|known| known.covers(&earlier.stamp));
        let commutes = || (earlier.kind, origin.kind) == (Kind::Write, Kind::Write) && repeats();
        if given.iter().any(|known| known.covers(&earlier.stamp)) || commutes() {
            continue;
        }
        // The end of a step is a fence for every proxy.
        let has_ended = sight.acquired.get().is_some_and(|known| known.has_ended(&earlier.stamp));
        let lack = match (origin.proxy, earlier.proxy) {
            _ if !covers(&sight.acquired) => UNPROTECTED,
            (Proxy::ReadOnly, _) => "the first takes that memory as read-only",
            _ if has_ended => continue,
            (Proxy::Async, _) if earlier.kind != Kind::Read && !covers(&sight.for_async) => {
                "no fence for the asynchronous proxy follows the acquire"
            }
            (new, old) if (new == Proxy::Alias) != (old == Proxy::Alias) && !covers(&sight.for_alias) => {
                "no fence for aliases follows the acquire"
            }
            _ => continue,
        };
        return Err(race(origin, earlier, piece, owner, lack));
    }
    Ok(())
}
