//! Lets the runtime's tuner check and time candidates on a call's own arguments, which it leaves as they were.

use crate::arguments::Call;
use crate::language::trace::Root;
use crate::snapshot::{Part, Snapshot};
use ferrion_ir::{EntityRef, Error, ErrorKind, Op, Result};
use ferrion_runtime::cuda::nvrtc;
use ferrion_runtime::tuning::{Built, HostValues, Outline, Policy, Subject, Tuner};
use ferrion_runtime::{Backend, Cache, TensorArgument};
use ferrion_tune::{Progress, wait_for_workers};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const SHORTEST_SAMPLE: Duration = Duration::from_micros(50);

/// # Safety
/// As for [`Call::launch`].
pub unsafe fn choose(
    roots: &[Root],
    call: &Call,
    backend: std::sync::Arc<dyn Backend>,
    policy: &Policy,
    threads: usize,
) -> Result<Built> {
    let mut bench = Bench::new(roots, call, threads);
    let choice = Tuner::new(&mut bench, backend, &Cache::from_environment(), policy).choose();
    // A program that exits while the search's last compilations run may crash in NVRTC.
    nvrtc::cancel_all();
    wait_for_workers(Duration::MAX);
    let restored = bench.restore(Part::Whole);
    choice.and_then(|choice| restored.map(|()| choice.built))
}

struct Bench<'a, 'call> {
    roots: &'a [Root],
    call: &'a Call<'call>,
    threads: usize,
    written: Vec<&'a TensorArgument>,
    /// Whether a run depends on what earlier runs wrote.
    reads_own_writes: bool,
    /// Each [`Part`] of the written tensors before any run, and their samples after the first candidate's.
    original: Option<[Vec<Snapshot>; 2]>,
    expected: Option<Vec<Snapshot>>,
}

impl<'a, 'call> Bench<'a, 'call> {
    fn new(roots: &'a [Root], call: &'a Call<'call>, threads: usize) -> Self {
        let (mut written, mut read) = (BTreeSet::new(), BTreeSet::new());
        for Root { kernel, tensors, .. } in roots {
            for op in kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst].op) {
                let Some(tensor) = op.access().map(|access| tensors[access.tensor.index()]) else { continue };
                written.extend(matches!(op, Op::Store(..) | Op::Atomic { .. }).then_some(tensor));
                read.extend((!matches!(op, Op::Store(..))).then_some(tensor));
            }
        }
        let reads_own_writes = !written.is_disjoint(&read);
        let written = written.into_iter().map(|index| &call.tensors[index]).collect();
        Bench { roots, call, threads, written, reads_own_writes, original: None, expected: None }
    }

    /// Saves the arguments, unless a run has needed that before.
    fn save(&mut self) -> Result<()> {
        if self.original.is_none() {
            self.original = Some([self.copy(Part::Whole)?, self.copy(Part::Sample)?]);
        }
        Ok(())
    }

    fn copy(&self, part: Part) -> Result<Vec<Snapshot>> {
        self.written.iter().map(|tensor| Snapshot::take(self.call, tensor, part)).collect()
    }

    fn restore(&self, part: Part) -> Result<()> {
        self.original.iter().flat_map(|copies| &copies[part as usize]).try_for_each(|copy| {
            // SAFETY: it is of a written tensor, which tracing has seen to be borrowed mutably.
            unsafe { copy.put_back(self.call) }
        })
    }

    fn run(&self, built: &Built) -> Result<()> {
        // SAFETY: the caller of `choose` vouches for it.
        unsafe { self.call.launch(self.roots, built, self.threads) }
    }

    fn reset_for_timing(&self) -> Result<()> {
        if self.reads_own_writes { self.restore(Part::Whole) } else { Ok(()) }
    }

    fn time_turns(&self, turns: &[&Built]) -> Result<Vec<f64>> {
        #[cfg(feature = "cudarc")]
        if let Some(stream) = self.call.queues.stream {
            return crate::cuda::time(stream, turns, || self.reset_for_timing(), |built| self.run(built));
        }
        let time = |built: &&Built| {
            self.reset_for_timing()?;
            let (start, mut calls) = (Instant::now(), 0.0);
            while calls == 0.0 || (start.elapsed() < SHORTEST_SAMPLE && !self.reads_own_writes) {
                self.run(built)?;
                calls += 1.0;
            }
            Ok(start.elapsed().as_secs_f64() / calls)
        };
        turns.iter().map(time).collect()
    }
}

impl Subject for Bench<'_, '_> {
    type Error = Error;

    fn is_fatal(error: &Error) -> bool {
        matches!(error.kind, ErrorKind::MissingDependency | ErrorKind::DeviceError)
    }

    fn is_misfit(error: &Error) -> bool {
        matches!(error.kind, ErrorKind::InvalidConfig | ErrorKind::LimitExceeded)
    }

    fn outline(&mut self, _host: &HostValues) -> Result<Outline> {
        Ok(Outline::new(
            0,
            self.roots.iter().map(|root| root.kernel.clone()).collect(),
            Vec::new(),
            Vec::new(),
        ))
    }

    fn check(&mut self, built: &Built) -> Result<()> {
        self.save()?;
        self.restore(if self.reads_own_writes { Part::Whole } else { Part::Sample })?;
        self.run(built)?;
        let found = self.copy(Part::Sample)?;
        let Some(expected) = &self.expected else {
            self.expected = Some(found);
            return Ok(());
        };
        if found.iter().zip(expected).all(|(found, expected)| found.agrees_with(expected)) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidConfig, "its results differ from the first candidate's"))
    }

    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>> {
        self.save()?;
        // Each round starts one further on, so that no candidate always follows the same one.
        let order: Vec<usize> =
            (0..rounds).flat_map(|round| (round..round + built.len()).map(|at| at % built.len())).collect();
        let turns: Vec<&Built> = order.iter().map(|&index| built[index]).collect();
        let mut times = vec![Vec::new(); built.len()];
        order
            .into_iter()
            .zip(self.time_turns(&turns)?)
            .for_each(|(index, seconds)| times[index].push(seconds));
        Ok(times)
    }

    fn report(&mut self, _progress: Progress) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}
