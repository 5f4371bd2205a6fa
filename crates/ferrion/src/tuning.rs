//! Lets the runtime's tuner check and time candidates on a call's own arguments, which it leaves as they were.

use crate::arguments::Call;
use crate::language::trace::Root;
use ferrion_ir::{DType, EntityRef, Error, ErrorKind, Number, Op, Result};
use ferrion_runtime::cuda::nvrtc;
use ferrion_runtime::tuning::{Built, HostValues, Outline, Policy, Subject, Tuner};
use ferrion_runtime::{Cache, Engine, TensorArgument};
use ferrion_tune::{Progress, wait_for_workers};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const SHORTEST_SAMPLE: Duration = Duration::from_micros(50);
/// Of a larger result that differs from the first candidate's, this many elements are compared.
const MOST_COMPARED: usize = 1 << 18;

/// # Safety
/// As for [`Call::launch`].
pub unsafe fn choose(
    roots: &[Root],
    call: &Call,
    engine: Engine,
    policy: &Policy,
    threads: usize,
) -> Result<Built> {
    let mut bench = Bench::new(roots, call, threads);
    let choice = Tuner::new(&mut bench, engine, &Cache::from_environment(), policy).choose();
    // A program that exits while the search's last compilations run may crash in NVRTC.
    nvrtc::cancel_all();
    wait_for_workers(Duration::MAX);
    let restored = bench.restore();
    choice.and_then(|choice| restored.map(|()| choice.built))
}

struct Bench<'a, 'call> {
    roots: &'a [Root],
    call: &'a Call<'call>,
    threads: usize,
    written: Vec<&'a TensorArgument>,
    /// Whether a run depends on what earlier runs wrote.
    reads_own_writes: bool,
    /// The written tensors before any run, and after the first candidate's.
    original: Option<Vec<Vec<u8>>>,
    expected: Option<Vec<Vec<u8>>>,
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

    /// Restores the arguments, and saves them first if no run has yet.
    fn prepare(&mut self) -> Result<()> {
        if self.original.is_none() {
            self.original = Some(self.contents()?);
            return Ok(());
        }
        self.restore()
    }

    fn contents(&self) -> Result<Vec<Vec<u8>>> {
        let read = |tensor: &&TensorArgument| {
            let (starts, length) = runs(tensor);
            let mut bytes = vec![0; starts.len() * length];
            for (start, part) in starts.into_iter().zip(bytes.chunks_mut(length.max(1))) {
                #[cfg(feature = "cudarc")]
                if self.call.queues.stream.is_some() {
                    // SAFETY: the run lies within the tensor.
                    unsafe { self.call.download(start, part) }?;
                    continue;
                }
                // SAFETY: the run lies within the tensor, which the call has borrowed.
                unsafe { std::ptr::copy_nonoverlapping(start as *const u8, part.as_mut_ptr(), length) };
            }
            Ok(bytes)
        };
        self.written.iter().map(read).collect()
    }

    fn restore(&self) -> Result<()> {
        for (tensor, bytes) in self.written.iter().zip(self.original.iter().flatten()) {
            let (starts, length) = runs(tensor);
            for (start, part) in starts.into_iter().zip(bytes.chunks(length.max(1))) {
                #[cfg(feature = "cudarc")]
                if self.call.queues.stream.is_some() {
                    // SAFETY: the run lies within the tensor.
                    unsafe { self.call.upload(start, part) }?;
                    continue;
                }
                // SAFETY: the run lies within the tensor, which tracing has seen to be borrowed mutably.
                unsafe { std::ptr::copy_nonoverlapping(part.as_ptr(), start as *mut u8, length) };
            }
        }
        Ok(())
    }

    fn run(&self, built: &Built) -> Result<()> {
        // SAFETY: the caller of `choose` vouches for it.
        unsafe { self.call.launch(self.roots, built, self.threads) }
    }

    fn reset_for_timing(&self) -> Result<()> {
        if self.reads_own_writes { self.restore() } else { Ok(()) }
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
        self.prepare()?;
        self.run(built)?;
        let found = self.contents()?;
        let Some(expected) = &self.expected else {
            self.expected = Some(found);
            return Ok(());
        };
        let mut results = self.written.iter().zip(found.iter().zip(expected));
        if results.all(|(tensor, (found, expected))| agree(tensor.dtype, found, expected)) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidConfig, "its results differ from the first candidate's"))
    }

    fn time(&mut self, built: &[&Built], rounds: usize) -> Result<Vec<Vec<f64>>> {
        if self.original.is_none() {
            self.prepare()?;
        }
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

/// A tensor's memory as runs of equal length: their addresses, and that length in bytes. The gaps between
/// them may belong to another borrow.
fn runs(tensor: &TensorArgument) -> (Vec<u64>, usize) {
    let mut dims: Vec<(u64, u64)> = tensor
        .strides
        .iter()
        .zip(&tensor.sizes)
        .map(|(&stride, &size)| (stride as u64, size as u64))
        .collect();
    dims.sort_unstable();
    let element = u64::from(tensor.dtype.bytes());
    let (mut starts, mut length) = (vec![tensor.address], 1);
    for (stride, size) in dims {
        if stride == length {
            length *= size;
        } else {
            starts = (0..size)
                .flat_map(|at| starts.iter().map(move |start| start + at * stride * element))
                .collect();
        }
    }
    (starts, (length * element) as usize)
}

/// Whether two results differ by no more than rounding.
fn agree(dtype: DType, found: &[u8], expected: &[u8]) -> bool {
    let width = dtype.bytes() as usize;
    let numbers = |bytes: &[u8]| -> Vec<f64> {
        let sample = bytes.chunks(width).step_by((bytes.len() / width / MOST_COMPARED) | 1);
        let bits = sample.map(|bytes| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)));
        bits.map(|bits| Number::from_bits(dtype, bits).cast(DType::F64).as_float()).collect()
    };
    if found == expected {
        return true;
    }
    let (found, expected) = (numbers(found), numbers(expected));
    let typical =
        expected.iter().filter(|x| x.is_finite()).map(|x| x.abs()).sum::<f64>() / expected.len() as f64;
    let slack = |wanted: f64| match dtype {
        DType::I8 | DType::U8 => 1.0,
        _ if dtype.is_float() => 3e-2 * (typical + wanted.abs()),
        _ => 0.0,
    };
    (found.iter().zip(expected)).all(|(&got, wanted)| {
        got == wanted || (got.is_nan() && wanted.is_nan()) || (got - wanted).abs() <= slack(wanted)
    })
}
