//! What is guaranteed to be over, anywhere among the ranks, when a thread makes an access.

use std::collections::BTreeMap;
use std::sync::Arc;

/// For each way in which hosts meet, a number that stands for it on all ranks, and how often they have.
pub type Meetings = Vec<(u64, u64)>;

/// The release that stands for the end of a launch.
pub(super) const AT_THE_END: u64 = u64::MAX;

/// When an access became visible outside its cluster. A rank's *steps* are its launches, and what its host writes
/// between them.
#[derive(Clone, Debug, Default)]
pub(super) struct Stamp {
    pub rank: u64,
    pub step: u64,
    pub cluster: u64,
    /// The first of the cluster's releases that covered it.
    pub release: u64,
    /// As they were counted before the step.
    pub meetings: Meetings,
}

impl Stamp {
    /// Whether a meeting of the hosts lies between `earlier` and this.
    pub fn has_met_since(&self, earlier: &Stamp) -> bool {
        let is_later =
            |&(way, count): &(u64, u64)| earlier.meetings.iter().any(|it| it.0 == way && it.1 < count);
        self.meetings.iter().any(is_later)
    }
}

/// Each of these only ever counts up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Counter {
    Steps { rank: u64 },
    Releases { rank: u64, step: u64, cluster: u64 },
    Meetings { way: u64 },
}

#[derive(Clone, Debug, Default)]
pub(super) struct Knowledge(BTreeMap<Counter, u64>);

impl Knowledge {
    fn count(&self, counter: Counter) -> u64 {
        self.0.get(&counter).copied().unwrap_or(0)
    }

    fn holds(&self, counter: Counter, count: u64) -> bool {
        let has_ended = matches!(counter, Counter::Releases { rank, step, .. }
            if self.count(Counter::Steps { rank }) >= step);
        has_ended || self.count(counter) >= count
    }

    pub fn raise(&mut self, counter: Counter, count: u64) {
        if self.holds(counter, count) {
            return;
        }
        self.0.insert(counter, count);
        if let Counter::Steps { rank: ended } = counter {
            self.0.retain(|known, _| !matches!(*known, Counter::Releases { rank, step, .. } if rank == ended && step <= count));
        }
    }

    pub fn join(&mut self, other: &Knowledge) {
        other.0.iter().for_each(|(&counter, &count)| self.raise(counter, count));
    }

    /// Whether the whole step of `stamp` is over.
    pub fn has_ended(&self, stamp: &Stamp) -> bool {
        self.count(Counter::Steps { rank: stamp.rank }) >= stamp.step
            || stamp.meetings.iter().any(|&(way, count)| self.count(Counter::Meetings { way }) > count)
    }

    pub fn covers(&self, stamp: &Stamp) -> bool {
        let Stamp { rank, step, cluster, release, .. } = *stamp;
        self.has_ended(stamp) || self.count(Counter::Releases { rank, step, cluster }) >= release
    }

    pub fn encode(&self, words: &mut Vec<u64>) {
        words.push(self.0.len() as u64);
        for (&counter, &count) in &self.0 {
            words.extend(match counter {
                Counter::Steps { rank } => [0, rank, 0, 0, count],
                Counter::Releases { rank, step, cluster } => [1, rank, step, cluster, count],
                Counter::Meetings { way } => [2, way, 0, 0, count],
            });
        }
    }

    pub fn decode(next: &mut impl FnMut() -> u64) -> Knowledge {
        let length = next();
        let entry = |_| match [(); 5].map(|()| next()) {
            [0, rank, _, _, count] => (Counter::Steps { rank }, count),
            [1, rank, step, cluster, count] => (Counter::Releases { rank, step, cluster }, count),
            [_, way, _, _, count] => (Counter::Meetings { way }, count),
        };
        Knowledge((0..length).map(entry).collect())
    }
}

/// Knowledge that many threads have in common.
#[derive(Clone, Default)]
pub(super) struct Known(Option<Arc<Knowledge>>);

impl Known {
    pub fn of(knowledge: Knowledge) -> Known {
        Known((!knowledge.0.is_empty()).then(|| Arc::new(knowledge)))
    }

    pub fn get(&self) -> Option<&Knowledge> {
        self.0.as_deref()
    }

    #[inline]
    pub fn join(&mut self, other: &Known) {
        let Some(theirs) = &other.0 else { return };
        let Some(own) = &mut self.0 else { return self.0 = Some(theirs.clone()) };
        if !Arc::ptr_eq(own, theirs) && !theirs.0.iter().all(|(&counter, &count)| own.holds(counter, count)) {
            Arc::make_mut(own).join(theirs);
        }
    }
}

/// What a thread has learnt since its launch began. Barriers pass all of it on.
#[derive(Clone, Default)]
pub(in super::super) struct Sight {
    pub(super) acquired: Known,
    /// What relaxed atomics have read. A fence acquires it.
    pub(super) observed: Known,
    /// What its last fence released. A relaxed atomic passes that on.
    pub(super) released: Known,
    /// What it had acquired at its last fence for the asynchronous proxy, and for aliases.
    pub(super) for_async: Known,
    pub(super) for_alias: Known,
}

impl Sight {
    #[inline]
    pub fn join(&mut self, other: &Sight) {
        self.acquired.join(&other.acquired);
        self.observed.join(&other.observed);
        self.released.join(&other.released);
        self.for_async.join(&other.for_async);
        self.for_alias.join(&other.for_alias);
    }

    pub fn fence_async(&mut self) {
        self.for_async = self.acquired.clone();
    }

    pub fn fence_alias(&mut self) {
        self.for_alias = self.acquired.clone();
    }
}
