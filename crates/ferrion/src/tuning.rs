//! Lets the runtime's tuner check and time candidates, on private copies of the tensors that a call writes.

use crate::arguments::Call;
use crate::language::trace::Root;
use crate::workspace::{Lent, span};
use ferrion_ir::program::{Buffer, BufferData, Expr, Program, Step, View, Work};
use ferrion_ir::{EntityRef, Error, ErrorKind, Location, Result};
use ferrion_runtime::cuda::nvrtc;
use ferrion_runtime::tuning::{
    Bench, Buffers, Built, FLUSH_BYTES, HostValues, Outline, Policy, Queue, Replay, Severity, Subject,
    Tolerance, Tuner,
};
use ferrion_runtime::{Backend, Cache, Device, TensorArgument};
use ferrion_tune::{Progress, wait_for_workers};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// # Safety
/// As for [`Call::launch`].
pub unsafe fn choose(
    roots: &[Root],
    call: &Call,
    backend: Arc<dyn Backend>,
    policy: &Policy,
    threads: usize,
) -> Result<Built> {
    let queue = Queue { device: call.device(), stream: call.stream(), threads };
    let private = Private { call, copies: BTreeMap::new(), workspace: RefCell::default() };
    let mut session = Session { program: program(roots, call), queue, private, bench: None };
    let choice = Tuner::new(&mut session, backend, &Cache::from_environment(), policy).choose();
    // A program that exits while the search's last compilations run may crash in NVRTC.
    nvrtc::cancel_all();
    wait_for_workers(Duration::MAX);
    Ok(choice?.built)
}

/// Here a call is its launches, and each of its tensors a given buffer.
fn program(roots: &[Root], call: &Call) -> Program {
    let exprs = |numbers: &[i64]| numbers.iter().map(|&number| Expr::from(number)).collect();
    let view = |&at: &usize| {
        let TensorArgument { dtype, sizes, strides, .. } = &call.tensors[at];
        View {
            buffer: Buffer::new(at),
            dtype: *dtype,
            offset: 0.into(),
            sizes: exprs(sizes),
            strides: exprs(strides),
        }
    };
    let launch = |(kernel, root): (usize, &Root)| {
        let scalars = root.numbers.iter().map(|&at| Expr::Number(call.numbers[at])).collect();
        let work = Work::Launch { kernel, tensors: root.tensors.iter().map(view).collect(), scalars };
        Step { work, location: Location::default() }
    };
    let buffer =
        |tensor| BufferData { name: String::new(), bytes: (span(tensor) as i64).into(), is_given: true };
    Program {
        buffers: call.tensors.iter().map(buffer).collect(),
        kernels: roots.iter().map(|root| root.kernel.clone()).collect(),
        steps: roots.iter().enumerate().map(launch).collect(),
        ..Program::default()
    }
}

struct Private<'a, 'call> {
    call: &'a Call<'call>,
    /// Each written tensor's copy.
    copies: BTreeMap<Buffer, Lent>,
    workspace: RefCell<Lent>,
}

impl Private<'_, '_> {
    fn add(&mut self, buffer: Buffer) -> Result<()> {
        let tensor = &self.call.tensors[buffer.index()];
        let copy = Lent::like(self.call, tensor)?;
        // SAFETY: the bytes have just been lent. Its gaps are compared too, so they need a value.
        unsafe { self.call.zero(copy.address, span(tensor)) }?;
        self.copies.insert(buffer, copy);
        Ok(())
    }

    fn reset(&self, buffer: Buffer) -> Result<()> {
        // SAFETY: the call has borrowed the tensor, and its copy is laid out alike.
        unsafe { self.call.copy_elements(self.copies[&buffer].address, &self.call.tensors[buffer.index()]) }
    }

    /// Each copy as one row.
    fn results(&self) -> Vec<TensorArgument> {
        let row = |(buffer, &Lent { address, .. }): (&Buffer, &Lent)| {
            let tensor = &self.call.tensors[buffer.index()];
            let elements = (span(tensor) / u64::from(tensor.dtype.bytes())) as i64;
            TensorArgument { address, sizes: vec![elements].into(), strides: vec![1].into(), ..*tensor }
        };
        self.copies.iter().map(row).collect()
    }
}

// SAFETY: the call has borrowed its tensors, each written one has a copy, and a workspace is freed in the order of
// the stream.
unsafe impl Buffers for Private<'_, '_> {
    type Error = Error;

    fn place(&self, buffers: &[Buffer], workspace_bytes: u64) -> Result<Vec<u64>> {
        self.workspace.replace(Lent::new(self.call, workspace_bytes)?);
        let start = |it: &Buffer| {
            self.copies.get(it).map_or(self.call.tensors[it.index()].address, |copy| copy.address)
        };
        Ok(buffers.iter().map(start).chain([self.workspace.borrow().address]).collect())
    }

    fn perform(&self, _step: usize) -> Result<()> {
        Err(Error::internal("a call from Rust has only launches"))
    }

    fn poll(&self) -> Result<()> {
        Ok(())
    }
}

struct Session<'a, 'call> {
    program: Program,
    queue: Queue,
    private: Private<'a, 'call>,
    /// With the memory that it flushes.
    bench: Option<(Bench, Lent)>,
}

impl Subject for Session<'_, '_> {
    type Error = Error;

    fn severity(error: &Error) -> Severity {
        Severity::of(error.kind)
    }

    fn outline(&mut self, _host: &HostValues) -> Result<Outline> {
        Ok(Outline::new(0, self.program.kernels.clone(), Vec::new(), Vec::new()))
    }

    fn prepare(&mut self) -> Result<bool> {
        if self.program.written().into_iter().any(|buffer| self.private.add(buffer).is_err()) {
            return Ok(false);
        }
        let wanted = if self.queue.device == Device::Cpu { 0 } else { FLUSH_BYTES };
        let (flush, bytes) =
            Lent::new(self.private.call, wanted).map_or_else(|_| Default::default(), |it| (it, wanted));
        // SAFETY: the memory is kept beside the bench.
        let bench =
            unsafe { Bench::new(self.queue, Tolerance::default(), flush.address..flush.address + bytes, 0) };
        self.bench = Some((bench, flush));
        Ok(true)
    }

    fn check(&mut self, built: &Built) -> Result<()> {
        self.private.copies.keys().try_for_each(|&buffer| self.private.reset(buffer))?;
        Replay::new(&self.program, &built.executables)?.run(self.queue, &self.private)?;
        let (bench, _) = self.bench.as_mut().expect("the search is prepared");
        // SAFETY: the results are the copies.
        let Some(difference) = unsafe { bench.judge(&self.private.results()) }? else { return Ok(()) };
        built.warn_of(&difference);
        Err(Error::new(ErrorKind::InvalidConfig, difference))
    }

    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>> {
        let replays =
            built.iter().map(|it| Replay::new(&self.program, &it.executables)).collect::<Result<Vec<_>>>()?;
        let reset = |index: usize| {
            let spoiled = &replays[index].spoiled;
            spoiled.iter().try_for_each(|&buffer| self.private.reset(buffer)).map(|()| !spoiled.is_empty())
        };
        let (bench, _) = self.bench.as_mut().expect("the search is prepared");
        bench.time(built.len(), rounds, reset, |index| replays[index].run(self.queue, &self.private))
    }

    fn report(&mut self, _progress: Progress) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        Ok(())
    }
}
