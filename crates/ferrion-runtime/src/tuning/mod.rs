//! Chooses a function's config: the user's, a remembered one, the cost model's, or the fastest of a search.

mod bench;
mod classes;
mod hints;
mod outline;
mod points;
mod remembered;
mod replay;
mod sample;

pub use bench::{Bench, FLUSH_BYTES};
pub use classes::{LARGE, size_class, size_parameters, traced_class};
pub use outline::{BlockSite, HostValues, Outline, Tunable, fingerprint, sites_of};
pub use replay::{Buffers, Queue, Replay};
pub use sample::Tolerance;

use crate::config::Config;
use crate::{Backend, Cache, Executable, Key};
use ferrion_ir::{Error, ErrorKind, Op};
use ferrion_tune::{Effort, Job, Limits, Progress, Space, Traits, Trial};
use points::{Point, Points};
use remembered::Remembered;
use std::sync::Arc;
use std::time::Duration;

/// What an error means for the choice of a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// One config does not fit the kernel or the device.
    Misfit,
    /// One config has failed in another way.
    Failure,
    /// No candidate can be run, as when memory is short. The config is then chosen untimed.
    Untunable,
    Fatal,
}

impl Severity {
    pub fn of(kind: ErrorKind) -> Severity {
        match kind {
            ErrorKind::InvalidConfig | ErrorKind::LimitExceeded => Severity::Misfit,
            // The arguments are at fault, and the call itself will say so.
            ErrorKind::AssertionFailed | ErrorKind::IndexOutOfRange => Severity::Untunable,
            ErrorKind::MissingDependency | ErrorKind::DeviceError => Severity::Fatal,
            _ => Severity::Failure,
        }
    }
}

/// A function with its arguments, as a front end holds it.
pub trait Subject {
    type Error: From<Error> + std::fmt::Display + Send + 'static;

    fn severity(error: &Self::Error) -> Severity;

    /// Traces every root loop, the host code being given these values or else provisional ones.
    fn outline(&mut self, host: &HostValues) -> Result<Outline, Self::Error>;

    /// What a search is to try in place of `config`, if anything.
    fn filter(&mut self, config: Config) -> Result<Option<Config>, Self::Error> {
        Ok(Some(config))
    }

    /// Readies the private memory on which candidates run, or says that they cannot run.
    fn prepare(&mut self) -> Result<bool, Self::Error>;

    /// See [`Space::check`].
    fn check(&mut self, built: &Built) -> Result<(), Self::Error>;

    /// See [`Space::time`].
    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>, Self::Error>;

    /// See [`Space::report`].
    fn report(&mut self, progress: Progress) -> Result<(), Self::Error>;

    /// Is called now and then during any long wait. An error ends the wait.
    fn poll(&mut self) -> Result<(), Self::Error>;
}

/// A function, compiled under one config.
#[derive(Clone)]
pub struct Built {
    /// Complete, so that it gives the same code again.
    pub config: Config,
    pub host: HostValues,
    pub outline: Arc<Outline>,
    /// One for each root loop.
    pub executables: Vec<Arc<Executable>>,
}

impl Built {
    /// Logs that its results differ from those of the first candidate.
    pub fn warn_of(&self, difference: &str) {
        let (name, config) =
            (self.outline.roots.first().map_or("", |root| &root.name), self.config.to_json());
        log::warn!(
            target: "ferrion",
            "the result of `{name}` depends on its config: with {config} it {difference}. That config was dropped, \
             yet it may be the right one. Look for a race, a missing store or a use of a block size."
        );
    }
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// One is used as it is; of several, the fastest.
    pub configs: Vec<Config>,
    pub effort: Effort,
    /// Replaces these keys in every config that the model or the search proposes.
    pub overrides: Config,
    /// Configs for the search to try first.
    pub seeds: Vec<Config>,
    /// Whether the function has run with other sizes. Nothing is then timed, so that a server never stalls.
    pub is_running: bool,
    /// Configs under which the same code has been compiled for other sizes.
    pub compiled: Vec<Config>,
    /// Values that the host code has already been given.
    pub pinned: HostValues,
    /// Search even if a tuned config is remembered.
    pub force: bool,
    /// False while the kernel must not run more than the user asked, as during a graph capture.
    pub may_time: bool,
    pub budget: Option<Duration>,
    pub jobs: Option<usize>,
    /// The most rounds of neighbours.
    pub climbs: Option<usize>,
    pub seed: u64,
    /// The function's name, and a text that changes when the function does.
    pub name: String,
    pub source: String,
    /// The user's own addition to the cache's key.
    pub key: String,
    /// The sizes of the arguments, by which a near shape is found.
    pub sizes: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Given,
    Model,
    /// Taken untimed only because [`Policy::may_time`] was false.
    Provisional,
    Cache,
    Search,
}

pub struct Choice {
    pub built: Built,
    pub origin: Origin,
    /// The winner's time, after a search.
    pub seconds: Option<f64>,
    pub trials: Vec<Trial<Config>>,
}

/// How many of the model's next choices are tried when its first does not compile.
const FALLBACKS: usize = 8;
/// Code that is compiled already serves other sizes too, unless the model has it this many times slower than its best.
const WORTH_COMPILING: f64 = 1.1;

pub struct Tuner<'a, S: Subject> {
    points: Points<'a, S>,
    backend: Arc<dyn Backend>,
    cache: &'a Cache,
    policy: &'a Policy,
}

impl<'a, S: Subject> Tuner<'a, S> {
    pub fn new(subject: &'a mut S, backend: Arc<dyn Backend>, cache: &'a Cache, policy: &'a Policy) -> Self {
        Tuner { points: Points::new(subject, backend.clone(), policy), backend, cache, policy }
    }

    pub fn choose(&mut self) -> Result<Choice, S::Error> {
        let policy = self.policy;
        let untimed = |built, origin| Choice { built, origin, seconds: None, trials: Vec::new() };
        let tunes =
            if policy.configs.is_empty() { policy.effort != Effort::None } else { policy.configs.len() > 1 };
        let origin = if policy.configs.is_empty() { Origin::Model } else { Origin::Given };
        if !tunes || !is_repeatable(&*self.points.first_outline()?) {
            return Ok(untimed(self.first_that_builds()?, origin));
        }
        let remembered = Remembered::new(self.cache, &*self.backend, policy, &*self.points.first_outline()?)?;
        if let Some(config) = remembered.recall().filter(|_| !policy.force)
            && let Some(built) =
                Self::unless_fatal(self.points.resolve(&config).and_then(|p| self.build(&p)))?
        {
            return Ok(untimed(built, Origin::Cache));
        }
        if !self.backend.is_native() || policy.is_running {
            return Ok(untimed(self.first_that_builds()?, origin));
        }
        if !policy.may_time {
            return Ok(untimed(self.first_that_builds()?, Origin::Provisional));
        }
        match self.points.subject.prepare()?.then(|| self.search(remembered.nearest())).transpose() {
            Ok(Some(choice)) => {
                remembered.remember(&choice.built.config);
                Ok(choice)
            }
            Err(error) if S::severity(&error) != Severity::Untunable => Err(error),
            _ => Ok(untimed(self.first_that_builds()?, origin)),
        }
    }

    /// The configs that a search would start from, best first.
    pub fn candidates(&mut self) -> Result<Vec<Config>, S::Error> {
        let points = self.points.ranked(true)?;
        Ok(points.iter().map(|point| self.points.config(point)).collect())
    }

    pub fn neighbours_of(&mut self, config: &Config) -> Result<Vec<Config>, S::Error> {
        let point = self.points.resolve(config)?;
        Ok(self.points.neighbours(&point)?.iter().map(|point| self.points.config(point)).collect())
    }

    /// Compiles the policy's configs in parallel.
    pub fn build_all(&mut self) -> Result<Vec<Result<Built, S::Error>>, S::Error> {
        let policy = self.policy;
        let job = |config| match self.points.resolve(config).and_then(|point| self.job(&point)) {
            Ok(job) => job,
            Err(error) => Box::new(|| Err(error)),
        };
        let jobs = policy.configs.iter().map(job).collect();
        ferrion_tune::run_all(jobs, self.limits().jobs, || self.points.subject.poll())
    }

    fn search(&mut self, nearest: Option<Config>) -> Result<Choice, S::Error> {
        let mut limits = self.limits();
        let mut points = self.given()?;
        if points.is_empty() {
            points = self.points.ranked(true)?;
            // A near shape's winner is as good a start as most of the model's list.
            limits.candidates /= if nearest.is_some() && self.policy.effort < Effort::Full { 2 } else { 1 };
            for config in self.policy.seeds.iter().chain(&nearest).rev() {
                if let Some(point) = Self::unless_fatal(self.points.resolve(config))? {
                    points.insert(1, self.points.overridden(point)?);
                }
            }
        } else {
            let budget = self.policy.budget.unwrap_or(Effort::Full.limits().budget);
            limits = Limits { candidates: points.len(), climbs: 0, budget, ..limits };
        }
        let points = self.filtered(points)?;
        if points.is_empty() {
            return Err(crate::config::invalid("autotune_config_filter has dropped every config").into());
        }
        let findings = ferrion_tune::search(self, points, &limits)?;
        let trials = (findings.trials.into_iter())
            .map(|Trial { point, outcome, at }| Trial { point: self.points.config(&point), outcome, at })
            .collect();
        Ok(Choice { built: findings.built, origin: Origin::Search, seconds: Some(findings.seconds), trials })
    }

    fn filtered(&mut self, points: Vec<Point>) -> Result<Vec<Point>, S::Error> {
        let mut kept = Vec::new();
        for point in points {
            let config = self.points.config(&point);
            match self.points.subject.filter(config.clone())? {
                Some(same) if same == config => kept.push(point),
                Some(other) => kept.extend(Self::unless_fatal(self.points.resolve(&other))?),
                None => {}
            }
        }
        Ok(kept)
    }

    /// Puts first the one of `points` or of the compiled configs that suits these sizes.
    fn prefer_compiled(&mut self, points: &mut Vec<Point>) -> Result<(), S::Error> {
        let mut rated = Vec::new();
        for config in &self.policy.compiled {
            if let Some(point) = Self::unless_fatal(self.points.resolve(config))? {
                rated.push((self.points.seconds(&point)?.unwrap_or(0.0) / WORTH_COMPILING, point));
            }
        }
        for point in points.iter().take(self.policy.configs.len().max(1)) {
            rated.push((self.points.seconds(point)?.unwrap_or(0.0), point.clone()));
        }
        points.splice(..0, rated.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1));
        Ok(())
    }

    fn limits(&self) -> Limits {
        let effort = Some(self.policy.effort).filter(|&effort| effort != Effort::None).unwrap_or_default();
        let usual = effort.limits();
        let overlap = self.backend.is_gpu();
        // The thread that times must not wait for a core.
        let spare = usize::from(overlap && usual.jobs > 2);
        Limits {
            budget: self.policy.budget.unwrap_or(usual.budget),
            jobs: self.policy.jobs.unwrap_or(usual.jobs - spare),
            climbs: usual.climbs.min(self.policy.climbs.unwrap_or(usize::MAX)),
            overlap,
            seed: self.policy.seed,
            ..usual
        }
    }

    /// The given configs, without those whose block sizes would reach the result, unless all are such.
    fn given(&mut self) -> Result<Vec<Point>, S::Error> {
        let mut points: Vec<_> =
            self.policy.configs.iter().map(|config| self.points.resolve(config)).collect();
        if points.iter().any(Result::is_ok) {
            points
                .retain(|point| !point.as_ref().is_err_and(|error| S::severity(error) == Severity::Failure));
        }
        points.into_iter().collect()
    }

    fn first_that_builds(&mut self) -> Result<Built, S::Error> {
        let mut points = self.given()?;
        if points.is_empty() {
            points = fallbacks(self.points.ranked(false)?);
        }
        if self.policy.is_running {
            self.prefer_compiled(&mut points)?;
        }
        let first_error = match self.build(&points[0]) {
            Err(error) if S::severity(&error) == Severity::Misfit => error,
            result => return result,
        };
        for point in &points[1..] {
            if let Some(built) = Self::unless_fatal(self.build(point))? {
                return Ok(built);
            }
        }
        // A tile that has to cover its axis is why none fits.
        let outline = self.points.first_outline()?;
        let rule = outline
            .roots
            .iter()
            .flat_map(|kernel| &kernel.tile_rules)
            .find(|_| self.policy.configs.is_empty());
        Err(rule.map_or(first_error, |rule| rule.error.clone().into()))
    }

    /// Compiles on another thread, which has a stack of known size and leaves this one free to be interrupted.
    fn build(&mut self, point: &Point) -> Result<Built, S::Error> {
        let jobs = vec![self.job(point)?];
        ferrion_tune::run_all(jobs, 1, || self.points.subject.poll())?.remove(0)
    }

    fn unless_fatal<T>(result: Result<T, S::Error>) -> Result<Option<T>, S::Error> {
        match result {
            Err(error) if S::severity(&error) == Severity::Fatal => Err(error),
            result => Ok(result.ok()),
        }
    }
}

/// The model's first choices, and then those with ever smaller tiles: it may have missed what the first have in common.
fn fallbacks(mut ranked: Vec<Point>) -> Vec<Point> {
    let (mut seen, mut least) = (0, u32::MAX);
    ranked.retain(|point| {
        let sizes = point.schedules.iter().flat_map(|schedule| schedule.block_sizes.values());
        let bits = sizes.map(|size| size.max(&1).ilog2()).sum();
        let is_kept = seen < FALLBACKS || bits < least;
        (seen, least) = (seen + 1, least.min(bits));
        is_kept
    });
    ranked
}

impl<S: Subject> Space for Tuner<'_, S> {
    type Point = Point;
    type Built = Built;
    type Error = S::Error;

    fn is_fatal(error: &S::Error) -> bool {
        S::severity(error) >= Severity::Untunable
    }

    fn job(&mut self, point: &Point) -> Result<Job<Result<Built, S::Error>>, S::Error> {
        let (point, outline) = self.points.settle(point)?;
        let (backend, cache, config) = (self.backend.clone(), self.cache.clone(), self.points.config(&point));
        Ok(Box::new(move || {
            let build =
                |(kernel, schedule): (&Arc<_>, _)| Executable::build(&*backend, kernel, schedule, &cache);
            let executables =
                outline.roots.iter().zip(&point.schedules).map(|root| build(root).map(Arc::new));
            let executables = executables.collect::<Result<_, _>>()?;
            Ok(Built { config, host: point.host, outline, executables })
        }))
    }

    fn traits(&self, built: &Built) -> Traits {
        let roots: Vec<_> = built.executables.iter().map(|executable| executable.identity()).collect();
        let mut cubins =
            built.executables.iter().flat_map(|root| root.launches()).filter_map(|code| code.cubin());
        Traits {
            identity: Key::of(&[&format!("{roots:?} {:?}", built.host)]).bits(),
            doubtful: self.policy.configs.is_empty()
                && cubins.any(|cubin| cubin.spilled_bytes() > TOLERATED_SPILL_BYTES || cubin.is_serialised()),
        }
    }

    fn check(&mut self, built: &Built) -> Result<(), S::Error> {
        self.points.subject.check(built)
    }

    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>, S::Error> {
        self.points.subject.time(built, rounds)
    }

    fn neighbours(&mut self, point: &Point) -> Result<Vec<Point>, S::Error> {
        let around = self.points.neighbours(point)?;
        self.filtered(around)
    }

    fn report(&mut self, progress: Progress) -> Result<(), S::Error> {
        self.points.subject.report(progress)
    }
}

/// A few spilled registers are often outside the hot loop, and timing them is cheaper than guessing.
const TOLERATED_SPILL_BYTES: u64 = 64;

/// Whether extra runs can be kept private: not if they print, or reach memory in ways of their own.
fn is_repeatable(outline: &Outline) -> bool {
    outline.roots.iter().all(|kernel| {
        kernel.walk(kernel.body).into_iter().all(|inst| match &kernel.insts[inst].op {
            Op::Print(_) => false,
            Op::Snippet(snippet) => snippet.tensors.is_empty(),
            Op::Store(access, _) | Op::Atomic { access, .. } => {
                access.base.is_none() || kernel.shared.contains(&access.tensor)
            }
            _ => true,
        })
    })
}
