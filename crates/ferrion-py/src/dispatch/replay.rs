//! Runs a function's recorded program, in place of its Python.
//!
//! A function qualifies if all that it does follows from its arguments' shapes, dtypes and plain values. The
//! first call with a given description of those runs as it is, the second is recorded, and later ones are
//! replayed at the new addresses. A description is compared whole, so no hash decides what runs.

use super::torch::Torch;
use super::variant::{Variant, tell_watcher};
use super::{SALT, lock};
use crate::backend::Executable;
use crate::program::{Program, is_observed};
use crate::raise;
use ferrion_ir::program::{Parameter, View, Work};
use ferrion_ir::{Error, Number};
use ferrion_runtime::{Device, TensorArgument};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

/// Past this many descriptions of one function's calls, its table starts afresh.
const MOST_DESCRIPTIONS: usize = 1 << 10;
const MOST_WORDS: usize = 1 << 10;
/// The widest access, in bytes. No kernel asks more of an address.
const ALIGNMENT: u64 = 16;
/// Stands for the distance between two tensors that share no memory.
const APART: u64 = 1 << 63;

/// The tensors of one call: its arguments, and then its allocations.
#[derive(Default)]
struct Slots<'py> {
    objects: SmallVec<[Bound<'py, PyAny>; 8]>,
    tensors: SmallVec<[TensorArgument; 8]>,
}

impl<'py> Slots<'py> {
    fn push(&mut self, torch: &Torch, object: Bound<'py, PyAny>) -> Option<&TensorArgument> {
        self.tensors.push(torch.tensor(&object)?);
        self.objects.push(object);
        self.tensors.last()
    }
}

#[derive(Default)]
struct Description<'py> {
    words: SmallVec<[u64; 64]>,
    slots: Slots<'py>,
}

impl<'py> Description<'py> {
    /// `None` for a value that has no exact description.
    fn add(&mut self, torch: &Torch, value: &Bound<'py, PyAny>) -> Option<()> {
        (self.words.len() < MOST_WORDS).then_some(())?;
        self.words.push(value.get_type_ptr() as u64);
        if torch.is_tensor(value) {
            return self.add_tensor(torch, value);
        } else if value.is_none() || value.is_instance_of::<PyBool>() || torch.is_constant(value) {
            self.words.push(value.as_ptr() as u64);
        } else if value.is_exact_instance_of::<PyInt>() {
            self.words.push(value.extract::<i64>().ok()? as u64);
        } else if let Ok(float) = value.cast::<PyFloat>() {
            self.words.push(float.value().to_bits());
        } else if let Ok(text) = value.cast::<PyString>() {
            let text = text.to_cow().ok()?;
            self.words.push(text.len() as u64);
            self.words.extend(text.bytes().map(u64::from));
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.words.push(tuple.len() as u64);
            tuple.iter().try_for_each(|item| self.add(torch, &item))?;
        } else if let Ok(list) = value.cast::<PyList>() {
            self.words.push(list.len() as u64);
            list.iter().try_for_each(|item| self.add(torch, &item))?;
        } else if let Ok(dict) = value.cast::<PyDict>() {
            self.words.push(dict.len() as u64);
            dict.iter().try_for_each(|(name, item)| self.add(torch, &name).and(self.add(torch, &item)))?;
        } else {
            torch.is_dtype_or_device(value).then_some(())?;
            for part in [intern!(value.py(), "type"), intern!(value.py(), "index")] {
                self.add(torch, &value.getattr(part).ok()?)?;
            }
        }
        Some(())
    }

    fn add_tensor(&mut self, torch: &Torch, value: &Bound<'py, PyAny>) -> Option<()> {
        let Description { words, slots } = self;
        slots.push(torch, value.clone())?;
        let (tensor, earlier) = slots.tensors.split_last()?;
        let device = match tensor.device {
            Device::Cpu => 0,
            Device::Cuda(ordinal) => u64::from(ordinal) + 1,
        };
        // Packed formats count as bytes, and only their dtype objects tell them apart.
        let dtype = value.getattr(intern!(value.py(), "dtype")).ok()?.as_ptr() as u64;
        words.extend([device, dtype, tensor.address % ALIGNMENT, tensor.sizes.len() as u64]);
        words.extend(tensor.sizes.iter().chain(&tensor.strides).map(|&number| number as u64));
        for other in earlier {
            let (ours, theirs) = (tensor.bytes(), other.bytes());
            let overlaps = ours.start.max(theirs.start) < ours.end.min(theirs.end);
            words.push(if overlaps { tensor.address.wrapping_sub(other.address) } else { APART });
        }
        Some(())
    }
}

struct Step {
    variant: Variant,
    /// Each view, with the slot that holds all of it and the bytes by which it starts later.
    tensors: Vec<(TensorArgument, usize, u64)>,
    scalars: Vec<u64>,
}

/// What `ferrion.ops._replay` recorded.
#[derive(FromPyObject)]
struct Recipe<'py> {
    /// It only allocates and launches. Its parameters, and then its results, are the slots.
    program: Bound<'py, Program>,
    /// The trace and the code of each of its kernels, and the GPU that runs it.
    launches: Vec<(Bound<'py, PyAny>, Bound<'py, Executable>, Option<u32>)>,
    /// One makes each of its results.
    allocators: Vec<Py<PyAny>>,
    /// The slot of each of the function's results.
    results: Vec<Option<usize>>,
    is_tuple: bool,
}

/// A program whose views have been found in the slots.
struct Replay {
    allocators: Vec<Py<PyAny>>,
    steps: Vec<Step>,
    results: Vec<Option<usize>>,
    is_tuple: bool,
}

impl Replay {
    /// `None` if a launch reaches beyond the slots.
    fn new(Recipe { program, launches, allocators, results, is_tuple }: Recipe<'_>) -> Option<Replay> {
        let program = &program.get().0;
        let given = program.parameters.iter().filter_map(|(_, parameter)| match parameter {
            Parameter::Tensor(view) => Some(view),
            Parameter::Number(_) => None,
        });
        let slots = given.chain(&program.results).map(|view| program.view_at(view, &[]).ok());
        let slots: Vec<View<i64>> = slots.collect::<Option<_>>()?;
        let place = |view: View<i64>, device| {
            let inner = view.bytes();
            let slot = slots.iter().position(|slot| {
                let outer = slot.bytes();
                slot.buffer == view.buffer
                    && (inner.is_empty() || outer.start <= inner.start && inner.end <= outer.end)
            })?;
            let (sizes, strides) = (view.sizes.into(), view.strides.into());
            let tensor = TensorArgument { address: 0, device, dtype: view.dtype, sizes, strides };
            Some((tensor, slot, inner.start.saturating_sub(slots[slot].bytes().start)))
        };
        let mut steps = Vec::new();
        for work in program.work_at(&[]).ok()? {
            let Work::Launch { kernel, tensors, scalars } = work else { continue };
            let (trace, executable, gpu) = launches.get(kernel)?;
            let device = gpu.map_or(Device::Cpu, Device::Cuda);
            steps.push(Step {
                variant: Variant::new(0, trace, executable.get().0.clone(), device).ok()?,
                tensors: tensors.into_iter().map(|view| place(view, device)).collect::<Option<_>>()?,
                scalars: scalars.into_iter().map(Number::bits).collect(),
            });
        }
        Some(Replay { allocators, steps, results, is_tuple })
    }

    fn run<'py>(&self, py: Python<'py>, torch: &Torch, mut slots: Slots<'py>) -> PyResult<Bound<'py, PyAny>> {
        let unlike = || raise(Error::internal("a replayed call's tensors are unlike the recorded ones"));
        for &slot in self.results.iter().flatten() {
            torch.note_write(slots.objects.get(slot).cloned())?;
        }
        for allocator in &self.allocators {
            slots.push(torch, allocator.bind(py).call0()?).ok_or_else(unlike)?;
        }
        for Step { variant, tensors, scalars } in &self.steps {
            let moved = |&(ref view, slot, offset): &(TensorArgument, usize, u64)| {
                let (home, mut view) = (slots.tensors.get(slot)?, view.clone());
                (view.address, view.device) = (home.address + offset, home.device);
                (view.bytes().end <= home.bytes().end).then_some(view)
            };
            let views: Option<SmallVec<[_; 8]>> = tensors.iter().map(moved).collect();
            let views = views.filter(|views| variant.takes(views, scalars)).ok_or_else(unlike)?;
            tell_watcher(py, variant.written().iter().map(|&at| slots.objects.get(tensors[at].1).cloned()))?;
            let addresses: SmallVec<[u64; 8]> = views.iter().map(|view| view.address).collect();
            // SAFETY: the signature admits the views, and each lies inside a tensor that `slots` keeps alive.
            unsafe { variant.run(py, torch, &addresses, scalars)? };
        }
        let results = self.results.iter().map(|slot| slot.and_then(|slot| slots.objects.get(slot)));
        let results = PyTuple::new(py, results)?;
        if self.is_tuple { Ok(results.into_any()) } else { results.get_item(0) }
    }
}

#[derive(Clone)]
enum Known {
    SeenOnce,
    Unrepeatable,
    Recorded(Arc<Replay>),
}

#[pyclass(frozen, module = "ferrion._native")]
pub struct Replayer {
    function: Py<PyAny>,
    /// Gives whatever else the function reads, to be described with its arguments.
    settings: Py<PyAny>,
    /// Takes the function, its `args`, its `kwargs` and their tensors. Gives its result and a [`Recipe`], if any.
    recorder: Py<PyAny>,
    calls: Mutex<HashMap<Vec<u64>, Known>>,
}

#[pymethods]
impl Replayer {
    #[new]
    fn new(function: Py<PyAny>, settings: Py<PyAny>, recorder: Py<PyAny>) -> Replayer {
        Replayer { function, settings, recorder, calls: Mutex::default() }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, torch) = (args.py(), Torch::get(args.py())?);
        let (settings, mut description) = (self.settings.bind(py).call0()?, Description::default());
        description.words.push(SALT.load(Ordering::Relaxed));
        let parts = [Some(&settings), Some(args.as_any()), kwargs.map(Bound::as_any)];
        // A recorder must see the launches.
        if !is_observed()
            && parts.into_iter().flatten().try_for_each(|part| description.add(torch, part)).is_some()
        {
            let Description { words, slots } = description;
            let known = lock(&self.calls).get(words.as_slice()).cloned();
            match known {
                Some(Known::Recorded(replay)) => return replay.run(py, torch, slots),
                Some(Known::SeenOnce) => return self.record(&words, slots, args, kwargs),
                Some(Known::Unrepeatable) => {}
                None => self.remember(&words, Known::SeenOnce),
            }
        }
        self.function.bind(py).call(args, kwargs)
    }
}

impl Replayer {
    fn remember(&self, words: &[u64], known: Known) {
        let mut calls = lock(&self.calls);
        let overflow = (calls.len() >= MOST_DESCRIPTIONS).then(|| std::mem::take(&mut *calls));
        let displaced = calls.insert(words.to_vec(), known);
        // Dropping a replay can run Python code, so the lock must be free by then.
        drop(calls);
        drop((overflow, displaced));
    }

    fn record<'py>(
        &self,
        words: &[u64],
        slots: Slots<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = args.py();
        self.remember(words, Known::Unrepeatable);
        let question = (&self.function, args, kwargs, PyTuple::new(py, &slots.objects)?);
        let answer = self.recorder.bind(py).call1(question)?;
        let (result, recipe): (Bound<'py, PyAny>, Option<Recipe<'py>>) = answer.extract()?;
        if let Some(replay) = recipe.and_then(Replay::new) {
            self.remember(words, Known::Recorded(Arc::new(replay)));
        }
        Ok(result)
    }
}
