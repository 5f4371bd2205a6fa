//! Chooses and builds the code of a program's kernels, each as the one root loop of a function.

use crate::backend::{Backend, Executable};
use crate::program::Program;
use crate::raise;
use ferrion_ir::{Error, Host, Kernel, Result};
use ferrion_runtime::config::Config;
use ferrion_runtime::tuning::{Bench, Built, HostValues, Outline, Policy, Severity, Subject, Tuner};
use ferrion_runtime::{self as runtime, Cache, Launch, TensorArgument};
use ferrion_tune::{Effort, Job, Progress};
use pyo3::prelude::*;
use std::sync::Arc;

/// The code and the config of each kernel, or its error. Those without a config take the cost model's.
#[pyfunction]
pub fn build_kernels(
    py: Python<'_>,
    program: &Program,
    backend: &Backend,
    configs: Vec<Option<String>>,
) -> PyResult<Vec<(Py<PyAny>, String)>> {
    let job = |(kernel, config): (&Arc<Kernel>, Option<String>)| -> Job<Result<Built>> {
        let (mut lone, backend) = (Lone { kernel: kernel.clone(), trial: None }, backend.0.clone());
        Box::new(move || {
            let configs = config.iter().map(|text| Config::parse(text)).collect::<Result<_>>()?;
            let policy = Policy { configs, effort: Effort::None, ..Policy::default() };
            Ok(Tuner::new(&mut lone, backend, &Cache::from_environment(), &policy).choose()?.built)
        })
    };
    let jobs = program.0.kernels.iter().zip(configs).map(job).collect();
    let poll = || Python::attach(|py| py.check_signals());
    let built = py.detach(|| ferrion_tune::run_all(jobs, Effort::default().limits().jobs, poll))?;
    let convert = |built: Result<Built>| match built {
        Ok(built) => Ok((
            Py::new(py, Executable(built.executables[0].clone()))?.into_any(),
            built.config.to_json().to_string(),
        )),
        Err(error) => Ok((raise(error).into_value(py).into_any(), String::new())),
    };
    built.into_iter().map(convert).collect()
}

/// A launch that can be repeated, since it reads nothing that it writes.
pub struct Trial<'a> {
    pub bench: Bench,
    pub launch: Launch<'a>,
    /// The stretches of memory that it writes.
    pub written: Vec<TensorArgument>,
    /// Gives a workspace of so many bytes, which stays valid until the next is asked for.
    pub workspace: &'a (dyn Fn(u64) -> Result<u64> + Sync),
}

/// The fastest code for `kernel`, which is remembered on disk.
///
/// # Safety
/// The trial's launch must be one that the kernel's signature admits.
pub unsafe fn tune(
    kernel: &Arc<Kernel>,
    backend: Arc<dyn runtime::Backend>,
    trial: Trial<'_>,
) -> Result<Arc<runtime::Executable>> {
    let policy =
        Policy { may_time: true, name: kernel.name.clone(), source: kernel.to_string(), ..Policy::default() };
    let mut lone = Lone { kernel: kernel.clone(), trial: Some(trial) };
    Ok(Tuner::new(&mut lone, backend, &Cache::from_environment(), &policy)
        .choose()?
        .built
        .executables
        .remove(0))
}

struct Lone<'a> {
    kernel: Arc<Kernel>,
    trial: Option<Trial<'a>>,
}

/// Nobody asked for a trial, so it prints nothing.
struct Silent;

impl Host for Silent {
    fn print(&mut self, _line: &str) {}

    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}

fn run(launch: &Launch<'_>, workspace: &dyn Fn(u64) -> Result<u64>, built: &Built) -> Result<()> {
    let executable = &built.executables[0];
    // SAFETY: the caller of `tune` vouches for the launch.
    unsafe {
        executable.launch(launch, workspace(executable.workspace().bytes(launch.scalars))?, &mut Silent)
    }
}

impl Subject for Lone<'_> {
    type Error = Error;

    fn severity(error: &Error) -> Severity {
        Severity::of(error.kind)
    }

    fn outline(&mut self, _host: &HostValues) -> Result<Outline> {
        Ok(Outline::new(0, vec![self.kernel.clone()], Vec::new(), Vec::new()))
    }

    fn prepare(&mut self) -> Result<bool> {
        Ok(self.trial.is_some())
    }

    fn check(&mut self, built: &Built) -> Result<()> {
        let Trial { bench, launch, written, workspace } = self.trial.as_mut().expect("it was prepared");
        run(launch, workspace, built).and_then(|()| bench.wait())?;
        // SAFETY: each is a contiguous stretch of a buffer that the launch has.
        let difference = unsafe { bench.judge(written) }?;
        difference.map_or(Ok(()), |difference| Err(Error::internal(format!("a candidate {difference}"))))
    }

    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>> {
        let Trial { bench, launch, workspace, .. } = self.trial.as_mut().expect("it was prepared");
        bench.time(built.len(), rounds, |_| Ok(false), |at| run(launch, workspace, built[at]))
    }

    fn report(&mut self, _progress: Progress) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}
