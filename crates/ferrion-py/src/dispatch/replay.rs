//! Repeats a function's allocations and launches without running its Python.
//!
//! A function qualifies if all that it does follows from its arguments' shapes, dtypes and plain values. The
//! first call with a given description of those runs as it is, the second is recorded, and later ones are
//! replayed at the new addresses. A description is compared whole, so no hash decides what runs.

use super::torch::Torch;
use super::variant::{Variant, tell_watcher};
use super::{SALT, lock};
use crate::raise;
use ferrion_ir::Error;
use ferrion_runtime::{Device, TensorArgument};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use std::cell::RefCell;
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

/// A launch, with the tensors and scalars that it was given.
pub struct Taped {
    pub variant: Arc<Variant>,
    pub tensors: Option<Vec<TensorArgument>>,
    pub scalars: Vec<u64>,
}

thread_local! {
    static TAPE: RefCell<Option<Vec<Taped>>> = const { RefCell::new(None) };
}

/// Adds a launch to the recording, if this thread is making one.
#[inline]
pub fn note(launch: impl FnOnce() -> Taped) {
    if TAPE.with_borrow(Option::is_some) {
        let launch = launch();
        TAPE.with_borrow_mut(|tape| tape.as_mut().map(|tape| tape.push(launch)));
    }
}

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

    /// The slot that holds all of `view`, and the bytes by which `view` starts later.
    fn place_of(&self, view: &TensorArgument) -> Option<(usize, u64)> {
        let inner = view.bytes();
        let slot = self.tensors.iter().position(|tensor| {
            let outer = tensor.bytes();
            tensor.device == view.device && outer.start <= inner.start && inner.end <= outer.end
        })?;
        Some((slot, view.address - self.tensors[slot].address))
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
        let is_negated = value.call_method0(intern!(value.py(), "is_neg")).ok()?.is_truthy().ok()?;
        let Description { words, slots } = self;
        slots.push(torch, value.clone()).filter(|_| !is_negated)?;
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
    variant: Arc<Variant>,
    tensors: Vec<TensorArgument>,
    places: Vec<(usize, u64)>,
    scalars: Vec<u64>,
}

/// What the recorder in Python found.
#[derive(FromPyObject)]
struct Recipe<'py> {
    allocations: Vec<Bound<'py, PyAny>>,
    allocators: Vec<Py<PyAny>>,
    /// The slot of each result.
    results: Vec<Option<usize>>,
    is_tuple: bool,
}

struct Plan {
    allocators: Vec<Py<PyAny>>,
    steps: Vec<Step>,
    results: Vec<Option<usize>>,
    is_tuple: bool,
}

impl Plan {
    fn new<'py>(torch: &Torch, mut slots: Slots<'py>, recipe: Recipe<'py>, tape: Vec<Taped>) -> Option<Plan> {
        let Recipe { allocations, allocators, results, is_tuple } = recipe;
        allocations.into_iter().try_for_each(|allocation| slots.push(torch, allocation).map(drop))?;
        let step = |Taped { variant, tensors, scalars }| {
            let tensors = tensors?;
            let places = tensors.iter().map(|view| slots.place_of(view)).collect::<Option<_>>()?;
            Some(Step { variant, tensors, places, scalars })
        };
        let steps = tape.into_iter().map(step).collect::<Option<_>>()?;
        Some(Plan { allocators, steps, results, is_tuple })
    }

    fn run<'py>(&self, py: Python<'py>, torch: &Torch, mut slots: Slots<'py>) -> PyResult<Bound<'py, PyAny>> {
        let unlike = || raise(Error::internal("a replayed call's tensors are unlike the recorded ones"));
        for &slot in self.results.iter().flatten() {
            torch.note_write(slots.objects.get(slot).cloned())?;
        }
        for allocator in &self.allocators {
            slots.push(torch, allocator.bind(py).call0()?).ok_or_else(unlike)?;
        }
        for Step { variant, tensors, places, scalars } in &self.steps {
            let moved = |(view, &(slot, offset)): (&TensorArgument, &(usize, u64))| {
                let (home, mut view) = (slots.tensors.get(slot)?, view.clone());
                (view.address, view.device) = (home.address + offset, home.device);
                (view.bytes().end <= home.bytes().end).then_some(view)
            };
            let views: Option<SmallVec<[_; 8]>> = tensors.iter().zip(places).map(moved).collect();
            let views = views.filter(|views| variant.takes(views, scalars)).ok_or_else(unlike)?;
            tell_watcher(py, variant.written().iter().map(|&at| slots.objects.get(places[at].0).cloned()))?;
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
    Planned(Arc<Plan>),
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
        if parts.into_iter().flatten().try_for_each(|part| description.add(torch, part)).is_some() {
            let Description { words, slots } = description;
            let known = lock(&self.calls).get(words.as_slice()).cloned();
            match known {
                Some(Known::Planned(plan)) => return plan.run(py, torch, slots),
                Some(Known::SeenOnce) => return self.record(torch, &words, slots, args, kwargs),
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
        // Dropping a plan can run Python code, so the lock must be free by then.
        drop(calls);
        drop((overflow, displaced));
    }

    fn record<'py>(
        &self,
        torch: &Torch,
        words: &[u64],
        slots: Slots<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = args.py();
        self.remember(words, Known::Unrepeatable);
        let question = (&self.function, args, kwargs, PyTuple::new(py, &slots.objects)?);
        let outer = TAPE.replace(Some(Vec::new()));
        let answer = self.recorder.bind(py).call1(question);
        let tape = TAPE.replace(outer).unwrap_or_default();
        let (result, recipe): (Bound<'py, PyAny>, Option<Recipe<'py>>) = answer?.extract()?;
        if let Some(plan) = recipe.and_then(|recipe| Plan::new(torch, slots, recipe, tape)) {
            self.remember(words, Known::Planned(Arc::new(plan)));
        }
        Ok(result)
    }
}
