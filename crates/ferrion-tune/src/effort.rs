//! How hard to search.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Take the cost model's choice and time nothing.
    None,
    Quick,
    #[default]
    Default,
    Full,
}

impl Effort {
    pub const ALL: [Effort; 4] = [Effort::None, Effort::Quick, Effort::Default, Effort::Full];

    pub fn name(self) -> &'static str {
        ["none", "quick", "default", "full"][self as usize]
    }

    pub fn from_name(name: &str) -> Option<Effort> {
        Effort::ALL.into_iter().find(|effort| effort.name() == name)
    }

    pub fn limits(self) -> Limits {
        let (candidates, climbs, neighbours, leaders, race_millis, seconds) = match self {
            Effort::None => (1, 0, 0, 0, 0, 0),
            Effort::Quick => (8, 0, 0, 0, 30, 3),
            Effort::Default => (24, 2, 16, 1, 80, 8),
            Effort::Full => (128, 8, 64, 3, 250, 120),
        };
        Limits {
            candidates,
            climbs,
            neighbours,
            leaders,
            race_round: Duration::from_millis(race_millis),
            budget: Duration::from_secs(seconds),
            jobs: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(32)),
            overlap: true,
            seed: 0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// How many of the model's best points to try.
    pub candidates: usize,
    /// How many times, at most, to move on to the neighbours of the best points.
    pub climbs: usize,
    /// How many neighbours to try each time.
    pub neighbours: usize,
    /// How many of the best points have their neighbours tried.
    pub leaders: usize,
    /// The kernels' running time that one round of halving aims at.
    pub race_round: Duration,
    /// After this the best point so far wins. The search goes on until it has one.
    pub budget: Duration,
    /// Threads that compile.
    pub jobs: usize,
    /// Whether timing is sound while the compilers run. It is not if they share the kernel's processors.
    pub overlap: bool,
    /// Decides which neighbours are tried when there are too many.
    pub seed: u64,
}
