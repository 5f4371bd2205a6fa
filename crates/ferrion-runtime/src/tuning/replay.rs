//! Runs a recorded program under one candidate's code.

use crate::cuda::Stream;
use crate::{Device, Executable, Launch, Signature, TensorArgument};
use ferrion_ir::program::{Buffer, Program, Work};
use ferrion_ir::{Error, ErrorKind, Host, Number, Result};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Where launches run.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    pub device: Device,
    pub stream: Stream,
    /// For the CPU.
    pub threads: usize,
}

/// A front end's part in a replay: it holds the buffers, and does every step but the launches.
///
/// # Safety
/// Each address from [`Buffers::place`] must be on the queue's device, and stay valid until the queue has passed
/// the launch. All that the launch's views cover must be readable, and private to the replay if it is written.
pub unsafe trait Buffers {
    type Error: From<Error>;

    /// For the next launch: the address at which each of `buffers` starts, and last that of a workspace.
    fn place(&self, buffers: &[Buffer], workspace_bytes: u64) -> Result<Vec<u64>, Self::Error>;

    fn perform(&self, step: usize) -> Result<(), Self::Error>;

    /// Is called now and then during a launch on the CPU. An error stops that.
    fn poll(&self) -> Result<(), Self::Error>;
}

pub struct Replay {
    work: Vec<Work<i64, Number>>,
    kernels: Vec<(Signature, Arc<Executable>)>,
    /// The given buffers that it both reads and writes. Unless they are reset, a second run does other work.
    pub spoiled: Vec<Buffer>,
}

impl Replay {
    /// `program` verifies and has no variables. `executables` were built from its kernels, in order.
    pub fn new(program: &Program, executables: &[Arc<Executable>]) -> Result<Replay> {
        if executables.len() != program.kernels.len() {
            return Err(unlike());
        }
        let (work, written) = (program.work_at(&[])?, program.written());
        let read = work.iter().flat_map(|work| program.uses(work)).filter(|(_, how)| how.reads);
        let read: BTreeSet<_> = read.map(|(view, _)| view.buffer).collect();
        let spoiled =
            read.intersection(&written).copied().filter(|&it| program.buffers[it].is_given).collect();
        let signatures = program.kernels.iter().map(|kernel| Signature::of(kernel));
        Ok(Replay { work, kernels: signatures.zip(executables.iter().cloned()).collect(), spoiled })
    }

    pub fn run<B: Buffers>(&self, queue: Queue, buffers: &B) -> Result<(), B::Error> {
        let Queue { device, stream, threads } = queue;
        for (step, work) in self.work.iter().enumerate() {
            let Work::Launch { kernel, tensors: views, scalars } = work else {
                buffers.perform(step)?;
                continue;
            };
            let (signature, executable) = &self.kernels[*kernel];
            let scalars: Vec<_> = scalars.iter().map(|scalar| scalar.bits()).collect();
            let used: Vec<_> = views.iter().map(|view| view.buffer).collect();
            let starts = buffers.place(&used, executable.workspace().bytes(&scalars))?;
            let tensors = views.iter().zip(&starts).map(|(view, start)| TensorArgument {
                address: start.wrapping_add(view.bytes().start),
                device,
                dtype: view.dtype,
                sizes: view.sizes.as_slice().into(),
                strides: view.strides.as_slice().into(),
            });
            let tensors: Vec<_> = tensors.collect();
            signature.admit(device, &tensors, &scalars).ok_or_else(unlike)?;
            let addresses: Vec<_> = tensors.iter().map(|tensor| tensor.address).collect();
            let launch = Launch { device, stream, threads, tensors: &addresses, scalars: &scalars };
            let mut host = Polling { buffers, stop: None };
            // SAFETY: the signature admits the arguments, and `Buffers` vouches for their memory.
            let ended = unsafe { executable.launch(&launch, starts[views.len()], &mut host) };
            ended.map_err(|error| host.stop.unwrap_or_else(|| error.into()))?;
        }
        Ok(())
    }
}

fn unlike() -> Error {
    Error::new(ErrorKind::InvalidConfig, "the recorded launches are unlike the traced ones")
}

struct Polling<'a, B: Buffers> {
    buffers: &'a B,
    stop: Option<B::Error>,
}

impl<B: Buffers> Host for Polling<'_, B> {
    /// Nobody asked for this run.
    fn print(&mut self, _line: &str) {}

    fn poll(&mut self) -> Result<()> {
        self.stop = self.stop.take().or_else(|| self.buffers.poll().err());
        if self.stop.is_some() { Err(Error::internal("the run was interrupted")) } else { Ok(()) }
    }
}
