//! Vector clocks: what a thread is guaranteed to have seen, whatever the timing.
//!
//! An *agent* is a thread of the cluster, or something that works beside the threads: a warpgroup's tensor
//! cores (its time counts wgmma groups), an mbarrier (phases) or a thread's TMA stores (bulk groups).

use super::ranks::Sight;
use std::cell::OnceCell;
use std::rc::Rc;

#[derive(Clone, Default)]
pub(super) struct Clock {
    /// For each agent, the time up to which its work is known to be done.
    seen: Vec<u32>,
    /// For each thread, the time up to which its work is also behind a proxy fence.
    fenced: Vec<u32>,
    /// What it knows of other clusters and ranks.
    pub sight: Sight,
}

/// Where a barrier leaves its clock when it opens.
pub(super) type Ticket = Rc<OnceCell<Rc<Clock>>>;

fn raise(times: &mut Vec<u32>, agent: u32, time: u32) {
    times.resize(times.len().max(agent as usize + 1), 0);
    times[agent as usize] = times[agent as usize].max(time);
}

fn raise_all(times: &mut Vec<u32>, others: &[u32]) {
    let common = times.len().min(others.len());
    times.iter_mut().zip(others).for_each(|(time, &other)| *time = other.max(*time));
    times.extend_from_slice(&others[common..]);
}

impl Clock {
    #[inline]
    pub fn seen(&self, agent: u32) -> u32 {
        self.seen.get(agent as usize).copied().unwrap_or(0)
    }

    #[inline]
    pub fn fenced(&self, thread: u32) -> u32 {
        self.fenced.get(thread as usize).copied().unwrap_or(0)
    }

    pub fn see(&mut self, agent: u32, time: u32) {
        raise(&mut self.seen, agent, time);
    }

    pub fn join(&mut self, other: &Clock) {
        raise_all(&mut self.seen, &other.seen);
        raise_all(&mut self.fenced, &other.fenced);
        self.sight.join(&other.sight);
    }

    /// A proxy fence covers what its threads have done and all that they have seen.
    pub fn fence(&mut self, threads: &[u32], time: u32) {
        raise_all(&mut self.fenced, &self.seen);
        threads.iter().for_each(|&thread| raise(&mut self.fenced, thread, time));
    }
}

/// What the threads that arrive at a barrier bring with them.
#[derive(Default)]
pub(super) struct Gathering {
    pub clock: Clock,
    last_joined: Option<Rc<Clock>>,
}

impl Gathering {
    pub fn add(&mut self, thread: u32, time: u32, clock: &Rc<Clock>) {
        if !self.last_joined.as_ref().is_some_and(|last| Rc::ptr_eq(last, clock)) {
            self.clock.join(clock);
            self.last_joined = Some(clock.clone());
        }
        self.clock.see(thread, time);
    }
}
