//! Barriers, mbarriers and `setmaxnreg`.
//!
//! A barrier is reused, so an arrival counts towards the right round only if the last round is sure to be
//! over. That is checked too, since otherwise the outcome depends on the timing.

use super::clock::{Clock, Gathering, Ticket};
use super::code::Reg;
use super::shadow::{Access, Kind};
use super::warp::{Warp, lanes_of};
use super::{Machine, Outcome, SHARED_BASE, require};
use crate::gpu::thread::{Stmt, WARP, WARPGROUP};
use ferrion_ir::Loc;
use std::rc::Rc;

/// What an initialised mbarrier holds, so that a stray write over it shows.
const MBARRIER_MARK: u128 = 0x6d62_6172_7269_6572;

/// The arrivals of this round and of the last, each a thread and its time.
#[derive(Default)]
struct Rounds {
    gathering: Gathering,
    current: Vec<(u32, u32)>,
    last: Vec<(u32, u32)>,
}

impl Rounds {
    fn last_is_over_for(&self, warp: &Warp, lane: usize) -> bool {
        self.last
            .iter()
            .all(|&(thread, time)| thread == warp.thread(lane) || warp.clocks[lane].seen(thread) >= time)
    }

    fn close(&mut self) -> Clock {
        self.last = std::mem::take(&mut self.current);
        std::mem::take(&mut self.gathering).clock
    }
}

#[derive(Default)]
pub(super) struct Barrier {
    rounds: Rounds,
    threads: u32,
    ticket: Ticket,
}

impl Barrier {
    fn arrive(&mut self, warp: &mut Warp, threads: u32) -> Outcome<Ticket> {
        let (rounds, number) = (&mut self.rounds, warp.number_in_block);
        require!(threads > 0 && threads.is_multiple_of(WARP), "a barrier cannot be for {threads} threads");
        require!(
            rounds.current.is_empty() || threads == self.threads,
            "a barrier is for {} threads and for {threads}",
            self.threads
        );
        let twice = rounds.current.iter().any(|&(thread, _)| thread == warp.first_thread);
        require!(
            !twice && rounds.last_is_over_for(warp, 0),
            "race: warp {number} may reach a barrier while its last round is open"
        );
        self.threads = threads;
        rounds.current.push((warp.first_thread, warp.time));
        warp.release(&mut rounds.gathering);
        let ticket = self.ticket.clone();
        if rounds.current.len() as u32 * WARP == threads {
            std::mem::take(&mut self.ticket).get_or_init(|| Rc::new(rounds.close()));
        }
        Ok(ticket)
    }
}

#[derive(Default)]
pub(super) struct Mbarrier {
    /// Its entry in the clocks, which counts the phases that have ended.
    pub agent: u32,
    pub phases: u32,
    block: usize,
    count: u32,
    pending_bytes: i64,
    rounds: Rounds,
    /// What a thread learns by waiting for the last phase.
    released: Clock,
    /// The last phase in which a copy took part, counted from 1, and that copy's line.
    last_copy: Option<(u32, Loc)>,
    /// The thread that initialised it, until that runs the fence for other blocks.
    unfenced: Option<u32>,
}

impl Mbarrier {
    /// Counts an arrival, if there is one, and a change in the bytes that are expected.
    fn signal(&mut self, warp: &Warp, lane: usize, arrives: bool, bytes: i64) -> Outcome {
        let awaited_a_copy = self.last_copy.is_some_and(|(phase, _)| phase == self.phases);
        // A peer's arrival may overtake one that is still on its way. Pipelines rely on the two counting alike.
        let in_phase = arrives && warp.block != self.block
            || warp.clocks[lane].seen(self.agent) >= self.phases
            || !awaited_a_copy && self.rounds.last_is_over_for(warp, lane);
        require!(in_phase, "race: an mbarrier may be signalled before its last phase has ended");
        self.rounds.gathering.add(warp.thread(lane), warp.time, &warp.clocks[lane]);
        self.rounds.current.extend(arrives.then_some((warp.thread(lane), warp.time)));
        self.pending_bytes += bytes;
        require!(self.pending_bytes.abs() < 1 << 20, "an mbarrier cannot count {} bytes", self.pending_bytes);
        require!(
            self.rounds.current.len() as u32 <= self.count,
            "an mbarrier for {} gets more arrivals",
            self.count
        );
        if self.rounds.current.len() as u32 == self.count && self.pending_bytes == 0 {
            self.phases += 1;
            self.released.join(&self.rounds.close());
            self.released.see(self.agent, self.phases);
        }
        Ok(())
    }

    pub fn complete_copy(&mut self, warp: &Warp, lane: usize, bytes: u32, loc: Loc) -> Outcome {
        let phase = self.phases + 1;
        self.signal(warp, lane, false, -i64::from(bytes))?;
        self.last_copy = Some((phase, loc));
        Ok(())
    }
}

impl Machine<'_> {
    /// A named barrier, or without `id` the cluster's.
    pub(super) fn barrier(
        &mut self,
        warp: &mut Warp,
        id: Option<Reg>,
        threads: u32,
        waits: bool,
    ) -> Outcome<bool> {
        warp.converged("a barrier")?;
        if warp.ticket.is_none() {
            let barrier = match id.map(|id| warp.uniform(id, "a barrier's number")).transpose()? {
                Some(id) => self.blocks[warp.block]
                    .barriers
                    .get_mut(id as usize)
                    .ok_or(format!("there is no barrier {id}"))?,
                None => &mut self.barrier,
            };
            warp.ticket = Some(barrier.arrive(warp, threads)?).filter(|_| waits);
        }
        if let Some(clock) = warp.ticket.as_ref().and_then(|ticket| ticket.get().cloned()) {
            warp.adopt(&clock);
            warp.ticket = None;
        }
        Ok(warp.ticket.is_none())
    }

    pub(super) fn mbarrier_init(&mut self, warp: &Warp, address: Reg, count: u32) -> Outcome {
        require!((1..1 << 20).contains(&count), "an mbarrier cannot count {count} arrivals");
        for lane in lanes_of(warp.active) {
            let address = warp.read(address, warp.active)?[lane];
            self.shared(
                warp.block,
                address,
                8,
                Access::by(warp, lane, Kind::Write, self.loc),
                MBARRIER_MARK,
            )?;
            let (agent, unfenced) = (self.new_agent(), Some(warp.thread(lane)));
            self.blocks[warp.block].mbarriers.insert(
                address,
                Mbarrier { agent, block: warp.block, count, unfenced, ..Mbarrier::default() },
            );
        }
        Ok(())
    }

    pub(super) fn mbarrier_init_fence(&mut self, warp: &Warp) {
        for mbarrier in self.blocks[warp.block].mbarriers.values_mut() {
            mbarrier
                .unfenced
                .take_if(|&mut thread| lanes_of(warp.active).any(|lane| warp.thread(lane) == thread));
        }
    }

    /// The mbarrier at `address` in the cluster's `block`, if a lane is sure to find it there.
    pub(super) fn mbarrier(
        &mut self,
        warp: &Warp,
        lane: usize,
        block: usize,
        address: u64,
    ) -> Outcome<&mut Mbarrier> {
        require!(block < self.blocks.len(), "the cluster has no block of rank {block}");
        let held = self.shared(block, address, 8, Access::by(warp, lane, Kind::Read, self.loc), 0)?;
        let mbarrier = self.blocks[block].mbarriers.get_mut(&address).filter(|_| held == MBARRIER_MARK);
        let mbarrier =
            mbarrier.ok_or_else(|| format!("there is no mbarrier at offset {}", address - SHARED_BASE))?;
        require!(
            block == warp.block || mbarrier.unfenced.is_none(),
            "missing fence: an mbarrier's init is not released to the cluster"
        );
        Ok(mbarrier)
    }

    pub(super) fn mbarrier_arrive(&mut self, warp: &mut Warp, bytes: u32, arguments: &[Reg]) -> Outcome {
        for lane in lanes_of(warp.active) {
            let value = |&reg: &Reg| warp.read(reg, warp.active).map(|lanes| lanes[lane]);
            let block = arguments.get(1).map(value).transpose()?.map_or(warp.block, |peer| peer as usize);
            self.mbarrier(warp, lane, block, value(&arguments[0])?)?.signal(
                warp,
                lane,
                true,
                bytes.into(),
            )?;
            if block != warp.block {
                self.blocks[block].signals.insert(warp.thread(lane), (warp.time, self.loc));
            }
        }
        warp.time += 1;
        Ok(())
    }

    pub(super) fn mbarrier_wait(&mut self, warp: &mut Warp, address: Reg, parity: Reg) -> Outcome<bool> {
        let (addresses, parities) = (*warp.read(address, warp.active)?, *warp.read(parity, warp.active)?);
        for lane in lanes_of(warp.active) {
            require!(parities[lane] <= 1, "a parity cannot be {}", parities[lane] as i64);
            let mbarrier = self.mbarrier(warp, lane, warp.block, addresses[lane])?;
            if u64::from(mbarrier.phases % 2) == parities[lane] {
                return Ok(false);
            }
            let in_phase = warp.clocks[lane].seen(mbarrier.agent) + 1 >= mbarrier.phases;
            require!(in_phase, "race: a wait on an mbarrier may pass two phases early");
        }
        let mut rest = warp.active;
        while let Some(first) = lanes_of(rest).next() {
            let lanes = lanes_of(rest)
                .filter(|&lane| addresses[lane] == addresses[first])
                .fold(0, |mask, lane| mask | 1 << lane);
            let released = &self.blocks[warp.block].mbarriers[&addresses[first]].released;
            warp.update_clocks(lanes, |clock| clock.join(released));
            rest &= !lanes;
        }
        Ok(true)
    }

    pub(super) fn set_registers(&mut self, warp: &mut Warp, increase: bool, count: u32) -> Outcome<bool> {
        warp.converged("setmaxnreg")?;
        require!(self.compiled.threads.is_multiple_of(WARPGROUP), "setmaxnreg needs whole warpgroups");
        require!(
            (24..=256).contains(&count) && count.is_multiple_of(8),
            "setmaxnreg cannot set {count} registers"
        );
        let (held, spare) = (warp.register_limit, &mut self.blocks[warp.block].spare_registers);
        require!(
            count == held || increase == (count > held),
            "setmaxnreg goes the wrong way, from {held} to {count}"
        );
        let Some(left) = (*spare + held).checked_sub(count) else { return Ok(false) };
        (*spare, warp.register_limit) = (left, count);
        Ok(true)
    }

    /// What a warp that is stuck at `stmt` waits for.
    pub(super) fn awaited(&self, warp: &Warp, stmt: &Stmt, arguments: &[Reg]) -> String {
        let argument =
            |at: usize| warp.registers[arguments[at] as usize].lanes[warp.active.trailing_zeros() as usize];
        let block = &self.blocks[warp.block];
        match stmt {
            Stmt::Barrier { threads, .. } => {
                let arrived = block.barriers[argument(0) as usize].rounds.current.len() as u32 * WARP;
                format!("barrier {}, which {arrived} of {threads} threads have reached", argument(0))
            }
            Stmt::MbarrierWait { .. } => {
                let Mbarrier { phases, count, pending_bytes, rounds, .. } = &block.mbarriers[&argument(0)];
                let (offset, missing) = (argument(0) - SHARED_BASE, count - rounds.current.len() as u32);
                format!(
                    "phase {phases} of the mbarrier at offset {offset}, which lacks {missing} arrivals and {pending_bytes} bytes"
                )
            }
            Stmt::SetRegisters { count, .. } => format!("{count} registers, as setmaxnreg is oversubscribed"),
            Stmt::WgmmaWait { .. } => "a wgmma that part of the warpgroup has not committed".into(),
            _ => "the cluster's barrier".into(),
        }
    }

    /// A block's shared memory goes when the block ends, so nothing may still be on its way to it or from it.
    pub(super) fn check_exit(&mut self, warps: &mut [Warp]) -> Outcome {
        let mut knowledge = Vec::from_iter(self.blocks.iter().map(|_| Gathering::default()));
        for warp in warps {
            warp.release(&mut knowledge[warp.block]);
            if let Some(loc) = warp.bulk.values().find_map(|groups| groups.unfinished()) {
                self.loc = loc;
                return Err("a block may end while a TMA store still reads its shared memory".into());
            }
        }
        for (block, Gathering { clock, .. }) in self.blocks.iter().zip(&knowledge) {
            let copies =
                block.mbarriers.values().filter_map(|mbarrier| Some((mbarrier.agent, mbarrier.last_copy?)));
            let signals = block.signals.iter().map(|(&thread, &signal)| (thread, signal));
            if let Some((agent, (_, loc))) =
                copies.chain(signals).find(|&(agent, (time, _))| clock.seen(agent) < time)
            {
                let is_thread = agent < self.compiled.threads * self.compiled.cluster;
                self.loc = loc;
                return Err(format!(
                    "a block may end before {} reaches it",
                    if is_thread { "a peer's arrival" } else { "a TMA load" }
                ));
            }
        }
        Ok(())
    }
}
