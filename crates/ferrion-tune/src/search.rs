//! The search itself.

use crate::pool::{Arrival, Pool};
use crate::{Compiled, Dice, Limits, Progress, Space};
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// A point this many times slower than the best is timed once only.
const HOPELESS: f64 = 2.0;
/// Only points within this factor of the best enter a race.
const CONTENDING: f64 = 1.3;
const MOST_RACERS: usize = 12;
const MOST_ROUNDS: usize = 48;
/// A challenger must win by this factor, or noise would keep the search climbing.
const MARGIN: f64 = 1.004;
/// The part of the budget that the model's candidates may use when neighbours are to follow.
const FIRST_SHARE: f64 = 0.55;
/// The first points are tried even if doubtful: a few spills can still be the fastest there is.
const TRUSTED: usize = 2;

/// What became of one point.
#[derive(Clone, Debug)]
pub struct Trial<P> {
    pub point: P,
    /// Its median time in seconds, or why it has none.
    pub outcome: Result<f64, String>,
    /// When it was tried, from the start of the search.
    pub at: Duration,
}

pub struct Findings<S: Space> {
    pub point: S::Point,
    pub built: S::Built,
    pub seconds: f64,
    pub trials: Vec<Trial<S::Point>>,
}

struct Runner<B> {
    trial: usize,
    built: B,
    seconds: f64,
}

struct Search<'a, S: Space> {
    space: &'a mut S,
    limits: &'a Limits,
    start: Instant,
    dice: Dice,
    planned: usize,
    seen: BTreeSet<S::Point>,
    identities: BTreeSet<u128>,
    trials: Vec<Trial<S::Point>>,
    /// The points that ran; after a race, best first.
    runners: Vec<Runner<S::Built>>,
    doubtful: Vec<(S::Point, S::Built)>,
    first_error: Option<S::Error>,
}

/// Finds the fastest point, starting from `candidates`, which are not empty and have the likeliest first.
/// If no point runs, the error is that of the first one that failed.
pub fn search<S: Space>(
    space: &mut S,
    candidates: Vec<S::Point>,
    limits: &Limits,
) -> Result<Findings<S>, S::Error> {
    let mut search = Search {
        space,
        limits,
        start: Instant::now(),
        dice: Dice(limits.seed),
        planned: 0,
        seen: BTreeSet::new(),
        identities: BTreeSet::new(),
        trials: Vec::new(),
        runners: Vec::new(),
        doubtful: Vec::new(),
        first_error: None,
    };
    search.start_from(candidates)?;
    search.race(None)?;
    for _ in 0..limits.climbs {
        if !search.climb()? {
            break;
        }
    }
    search.drop_doubtful();
    let winner = search.runners.swap_remove(0);
    let point = search.trials[winner.trial].point.clone();
    Ok(Findings { point, built: winner.built, seconds: winner.seconds, trials: search.trials })
}

impl<S: Space> Search<'_, S> {
    /// Tries the best candidates, and further ones only until one runs.
    fn start_from(&mut self, mut candidates: Vec<S::Point>) -> Result<(), S::Error> {
        let mut distinct = BTreeSet::new();
        candidates.retain(|point| distinct.insert(point.clone()));
        let share = if self.limits.climbs == 0 { 1.0 } else { FIRST_SHARE };
        for points in candidates.chunks(self.limits.candidates.max(1)) {
            self.try_points(points, self.limits.budget.mul_f64(share))?;
            if self.runners.is_empty() {
                for (point, built) in std::mem::take(&mut self.doubtful) {
                    self.run(point, built)?;
                }
            }
            if !self.runners.is_empty() {
                return Ok(());
            }
        }
        Err(self.first_error.take().expect("a candidate that did not run has failed"))
    }

    /// Tries the neighbours of the leaders, and says whether one of them took the lead.
    fn climb(&mut self) -> Result<bool, S::Error> {
        if self.is_past(self.limits.budget) {
            return Ok(false);
        }
        let (incumbent, known) = (self.runners[0].trial, self.runners.len());
        let mut points = Vec::new();
        for leader in 0..known.min(self.limits.leaders) {
            let mut around = match self.space.neighbours(&self.trials[self.runners[leader].trial].point) {
                Err(error) if S::is_fatal(&error) => return Err(error),
                found => found.unwrap_or_default(),
            };
            around.retain(|point| !self.seen.contains(point) && !points.contains(point));
            while points.len() + around.len() > self.limits.neighbours {
                around.remove(self.dice.below(around.len()));
            }
            points.append(&mut around);
        }
        self.try_points(&points, self.limits.budget)?;
        if self.runners.len() == known {
            return Ok(false);
        }
        self.race(Some(incumbent))?;
        Ok(self.runners[0].trial != incumbent)
    }

    /// Compiles `points` in parallel and runs each. The first runs first, so that the results of the model's
    /// own choice are the reference whichever compiler finishes first.
    fn try_points(&mut self, points: &[S::Point], deadline: Duration) -> Result<(), S::Error> {
        self.planned += points.len();
        let mut jobs = Vec::new();
        for (index, point) in points.iter().enumerate() {
            self.seen.insert(point.clone());
            match self.space.job(point) {
                Ok(job) => jobs.push((index, job)),
                Err(error) => self.fail(point.clone(), error)?,
            }
            self.report()?;
        }
        let mut awaited = jobs.first().map(|(index, _)| *index).filter(|_| self.runners.is_empty());
        // Compilers that must not overlap the timing leave it half of the time that remains.
        let last_start = deadline - deadline.saturating_sub(self.start.elapsed()) / 2;
        let pool = Pool::start(jobs, self.limits.jobs);
        let (mut arrived, mut compiling) = (VecDeque::new(), true);
        while compiling && (self.runners.is_empty() || !self.is_past(deadline)) {
            match pool.next() {
                Arrival::Done(index, result) if awaited == Some(index) => {
                    awaited = None;
                    arrived.push_front((index, result));
                }
                Arrival::Done(index, result) => arrived.push_back((index, result)),
                Arrival::NotYet => {}
                Arrival::Finished => compiling = false,
            }
            let may_time = !compiling || self.limits.overlap || self.is_past(deadline);
            if awaited.is_none() && may_time {
                self.receive_all(points, &mut arrived, deadline)?;
            } else if self.is_past(last_start) && arrived.iter().any(|(_, result)| result.is_ok()) {
                pool.cancel();
            }
            self.report()?;
        }
        self.planned = self.trials.len() + self.doubtful.len();
        Ok(())
    }

    fn receive_all(
        &mut self,
        points: &[S::Point],
        arrived: &mut VecDeque<(usize, Compiled<S>)>,
        deadline: Duration,
    ) -> Result<(), S::Error> {
        while (self.runners.is_empty() || !self.is_past(deadline))
            && let Some((index, result)) = arrived.pop_front()
        {
            self.receive(points[index].clone(), result)?;
            self.report()?;
        }
        Ok(())
    }

    fn receive(&mut self, point: S::Point, result: Result<S::Built, S::Error>) -> Result<(), S::Error> {
        let built = match result {
            Ok(built) => built,
            Err(error) => return self.fail(point, error),
        };
        let traits = self.space.traits(&built);
        if !self.identities.insert(traits.identity) {
            self.record(point, Err("same code as another config".into()));
        } else if traits.doubtful && self.identities.len() > TRUSTED {
            self.doubtful.push((point, built));
        } else {
            self.run(point, built)?;
        }
        Ok(())
    }

    fn run(&mut self, point: S::Point, built: S::Built) -> Result<(), S::Error> {
        match self.check_and_time(&built) {
            Ok(seconds) => {
                self.runners.push(Runner { trial: self.trials.len(), built, seconds });
                self.record(point, Ok(seconds));
                Ok(())
            }
            Err(error) => self.fail(point, error),
        }
    }

    fn check_and_time(&mut self, built: &S::Built) -> Result<f64, S::Error> {
        self.space.check(built)?;
        let mut samples = self.space.time(&[built], 1)?.concat();
        let hopeless = self.best().is_some_and(|best| samples[0] > HOPELESS * best + 20e-6);
        let more = ((self.limits.race_round.as_secs_f64() / 4.0 / samples[0]) as usize).min(4);
        if !hopeless && more > 0 {
            samples.append(&mut self.space.time(&[built], more)?.concat());
        }
        Ok(median(&mut samples))
    }

    /// Successive halving among the fastest runners. Times drift with a device's clocks, so only those taken
    /// side by side, within this race, are compared.
    fn race(&mut self, incumbent: Option<usize>) -> Result<(), S::Error> {
        let handicap = |runner: &Runner<_>| if incumbent == Some(runner.trial) { 1.0 } else { MARGIN };
        let is_challenger = |runner: &Runner<_>| incumbent != Some(runner.trial);
        self.runners
            .sort_by(|a, b| is_challenger(a).cmp(&is_challenger(b)).then(a.seconds.total_cmp(&b.seconds)));
        let bar = self.best().unwrap_or(0.0) * CONTENDING;
        let contenders = 1 + self.runners[1..].iter().filter(|runner| runner.seconds <= bar).count();
        let mut field = contenders.min(MOST_RACERS);
        let mut samples: Vec<Vec<f64>> = vec![Vec::new(); self.trials.len()];
        while field > 1 {
            let lap: f64 = self.runners[..field].iter().map(|runner| runner.seconds).sum();
            if self
                .is_past(self.limits.budget.mul_f64(1.15).saturating_sub(Duration::from_secs_f64(2.0 * lap)))
            {
                break;
            }
            let rounds = ((self.limits.race_round.as_secs_f64() / lap) as usize).clamp(2, MOST_ROUNDS);
            let racers: Vec<_> = self.runners[..field].iter().map(|runner| &runner.built).collect();
            let times = self.space.time(&racers, rounds)?;
            for (runner, mut times) in self.runners.iter_mut().zip(times) {
                samples[runner.trial].append(&mut times);
                runner.seconds = median(&mut samples[runner.trial]);
                self.trials[runner.trial].outcome = Ok(runner.seconds);
            }
            self.runners[..field]
                .sort_by(|a, b| (a.seconds * handicap(a)).total_cmp(&(b.seconds * handicap(b))));
            field = field.div_ceil(2);
            self.report()?;
        }
        // Without a race, the first timings are all that there is to go by.
        if samples.iter().all(Vec::is_empty) {
            self.runners.sort_by(|a, b| (a.seconds * handicap(a)).total_cmp(&(b.seconds * handicap(b))));
        }
        Ok(())
    }

    fn drop_doubtful(&mut self) {
        for (point, _) in std::mem::take(&mut self.doubtful) {
            self.record(point, Err("the compiler spilled registers or serialised it".into()));
        }
    }

    fn fail(&mut self, point: S::Point, error: S::Error) -> Result<(), S::Error> {
        if S::is_fatal(&error) {
            return Err(error);
        }
        self.record(point, Err(error.to_string()));
        self.first_error.get_or_insert(error);
        Ok(())
    }

    fn record(&mut self, point: S::Point, outcome: Result<f64, String>) {
        self.trials.push(Trial { point, outcome, at: self.start.elapsed() });
    }

    fn report(&mut self) -> Result<(), S::Error> {
        let (done, best_seconds) = (self.trials.len() + self.doubtful.len(), self.best());
        self.space.report(Progress { done, planned: self.planned, best_seconds })
    }

    fn best(&self) -> Option<f64> {
        self.runners.iter().map(|runner| runner.seconds).min_by(f64::total_cmp)
    }

    fn is_past(&self, deadline: Duration) -> bool {
        self.start.elapsed() > deadline
    }
}

/// The lower of the two middle samples, since noise only ever adds time.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].max(1e-9)
}
