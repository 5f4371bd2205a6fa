//! The variants and host values for one kind of arguments, and the call that host code makes through them.

use super::torch::Torch;
use super::variant::{Arguments, Variant};
use super::{autograd, lock};
use crate::backend::Executable;
use crate::raise;
use ferrion_ir::{Error, ErrorKind, Location};
use ferrion_runtime::Device;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// Its Python subclass handles whatever is missing here, by the methods `trace`, `choose_block_size` and
/// `choose_tunable`. Each gives the binding that the call should go on with.
#[pyclass(frozen, subclass, module = "ferrion._native")]
pub struct Binding {
    /// Replaced as a whole, so that no lock is held while guards run Python code.
    variants: Mutex<Arc<[Arc<Variant>]>>,
    /// Where the search begins, for each root loop modulo 4.
    last_hit: [AtomicUsize; 4],
    /// What host code is given for its block sizes and tunables.
    #[pyo3(get)]
    answers: Py<PyDict>,
}

#[pymethods]
impl Binding {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Binding {
        Binding {
            variants: Mutex::default(),
            last_hit: Default::default(),
            answers: PyDict::new(_args.py()).unbind(),
        }
    }

    /// Adds a variant for the class of `inputs`; without them, for whatever its signature admits.
    #[pyo3(signature = (root, trace, executable, gpu, inputs = None))]
    fn add(
        &self,
        root: usize,
        trace: &Bound<'_, PyAny>,
        executable: &Executable,
        gpu: Option<u32>,
        inputs: Option<&Bound<'_, PyTuple>>,
    ) -> PyResult<()> {
        let torch = Torch::get(trace.py())?;
        let mut variant =
            Variant::new(root, trace, executable.0.clone(), gpu.map_or(Device::Cpu, Device::Cuda))?;
        if let Some(inputs) = inputs {
            let class_for = |variant: &Variant| variant.admit(torch, inputs, &mut Arguments::default());
            let class = class_for(&variant).ok_or_else(|| unreadable_inputs(&variant.location))?;
            for twin in self.snapshot().iter().filter(|other| Arc::ptr_eq(&other.executable, &executable.0)) {
                if let Some((classes, class)) = twin.classes.as_ref().zip(class_for(twin)) {
                    lock(classes).push(class);
                    return twin.traces.bind(trace.py()).set_item(class, trace);
                }
            }
            executable.0.keep_loaded();
            variant.classes = Some(Mutex::new(vec![class]));
        }
        let mut variants = lock(&self.variants);
        *variants = variants.iter().cloned().chain([Arc::new(variant)]).collect();
        Ok(())
    }

    fn has_variant(&self, root: usize, inputs: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let (torch, arguments) = (Torch::get(inputs.py())?, &mut Arguments::default());
        Ok(self.find(&self.snapshot(), torch, root, inputs, arguments).is_some())
    }

    /// Calls the host function `host` with this binding's config.
    #[pyo3(name = "run")]
    fn run_from_python<'py>(
        slf: Bound<'py, Self>,
        host: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        run(slf.unbind(), host, args, kwargs)
    }
}

impl Binding {
    fn snapshot(&self) -> Arc<[Arc<Variant>]> {
        lock(&self.variants).clone()
    }

    #[inline]
    fn find<'a, 'py>(
        &self,
        variants: &'a [Arc<Variant>],
        torch: &Torch,
        root: usize,
        inputs: &Bound<'py, PyTuple>,
        arguments: &mut Arguments<'py>,
    ) -> Option<&'a Arc<Variant>> {
        let last_hit = &self.last_hit[root % self.last_hit.len()];
        let first = last_hit.load(Ordering::Relaxed).min(variants.len());
        let mut order = (first..variants.len()).chain(0..first);
        let hit =
            order.find(|&at| variants[at].root == root && variants[at].suits(torch, inputs, arguments))?;
        last_hit.store(hit, Ordering::Relaxed);
        Some(&variants[hit])
    }

    /// Says whether there was a variant to launch. `instead` takes the place of its code.
    #[inline]
    fn launch(
        slf: &Bound<'_, Self>,
        root: usize,
        inputs: &Bound<'_, PyTuple>,
        instead: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        let (py, torch, variants) = (slf.py(), Torch::get(slf.py())?, slf.get().snapshot());
        let mut arguments = Arguments::default();
        let Some(variant) = slf.get().find(&variants, torch, root, inputs, &mut arguments) else {
            return Ok(false);
        };
        if let Some(draw) = &variant.draw {
            draw.call1(py, (inputs,))?;
            variant
                .admit(torch, inputs, &mut arguments)
                .ok_or_else(|| unreadable_inputs(&variant.location))?;
        }
        if crate::program::is_taken_over(&variant.trace, &variant.executable, inputs)? {
            return Ok(true);
        }
        let with_its_arguments = |run| {
            let parts = (run, &variant.trace, Executable(variant.executable.clone()), slf);
            py.import("functools")?.call_method1("partial", parts)
        };
        let instead = instead.map(with_its_arguments).transpose()?;
        if arguments.is_wrapped || autograd::has_begun() || torch.may_differentiate(py, &arguments.tensors)? {
            autograd::launch(slf, variant, &arguments, instead.as_ref())?;
        } else if let Some(run) = instead {
            variant.note_writes(py, torch, &arguments)?;
            run.call0()?;
        } else {
            // SAFETY: the variant has just admitted the inputs, and none is a wrapper.
            unsafe { variant.launch(py, torch, &arguments) }?;
        }
        Ok(true)
    }
}

fn unreadable_inputs(location: &Location) -> PyErr {
    let cause =
        "the loop reads a tensor that has no memory of its own, or a value that changes whenever it is read";
    let remedy = "Pass plain tensors (`to_local()` of a DTensor, for one), and bind computed attributes to names \
        before the loop.";
    raise(Error::new(ErrorKind::Unsupported, cause).remedy(remedy).at(location))
}

#[inline]
pub fn run<'py>(
    binding: Py<Binding>,
    host: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = host.py();
    let call = Call {
        binding: Mutex::new(binding),
        args: args.clone().unbind(),
        kwargs: kwargs.map(|kwargs| kwargs.clone().unbind()),
    };
    let call = Bound::new(py, call)?;
    let argument = |position: usize| match position {
        0 => call.clone().into_any(),
        _ => args.get_item(position - 1).expect("the position is in range"),
    };
    let args = PyTuple::new(py, (0..args.len() + 1).map(argument))?;
    autograd::scoped(py, || host.call(args, kwargs))
}

/// What host code is given as its first argument.
#[pyclass(frozen, module = "ferrion._native")]
pub struct Call {
    binding: Mutex<Py<Binding>>,
    args: Py<PyTuple>,
    kwargs: Option<Py<PyDict>>,
}

#[pymethods]
impl Call {
    #[pyo3(signature = (root, inputs, /))]
    fn launch(&self, root: usize, inputs: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.launch_with(root, inputs, None)
    }

    /// As `launch`, but `run(trace, executable, binding)` does the work.
    #[pyo3(signature = (root, inputs, run, /))]
    fn launch_by(&self, root: usize, inputs: &Bound<'_, PyTuple>, run: &Bound<'_, PyAny>) -> PyResult<()> {
        self.launch_with(root, inputs, Some(run))
    }

    #[pyo3(signature = (site, /, *bounds))]
    fn block_size<'py>(&self, site: u32, bounds: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        // The minimum may change from call to call, and an answer is good only for the one that it was given for.
        let least: u64 = if bounds.len() == 2 { bounds.get_item(0)?.extract().unwrap_or(0) } else { 0 };
        let slot = u64::from(site) << 8 | u64::from(64 - least.saturating_sub(1).leading_zeros());
        let py = bounds.py();
        self.answer(slot.into_pyobject(py)?.as_any(), intern!(py, "choose_block_size"), (site, bounds))
    }

    #[pyo3(signature = (name, fragment, /))]
    fn tunable<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        fragment: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.answer(name, intern!(name.py(), "choose_tunable"), fragment)
    }
}

impl Call {
    #[inline]
    fn launch_with(
        &self,
        root: usize,
        inputs: &Bound<'_, PyTuple>,
        instead: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let py = inputs.py();
        if Binding::launch(&self.binding(py), root, inputs, instead)? {
            return Ok(());
        }
        let question = (&self.args, self.keywords(py), root, inputs);
        let binding = self.switch(self.binding(py).call_method1(intern!(py, "trace"), question)?)?;
        if Binding::launch(&binding, root, inputs, instead)? {
            Ok(())
        } else {
            Err(unreadable_inputs(&Location::default()))
        }
    }

    #[inline]
    fn binding<'py>(&self, py: Python<'py>) -> Bound<'py, Binding> {
        lock(&self.binding).bind(py).clone()
    }

    fn keywords<'py>(&self, py: Python<'py>) -> Bound<'py, PyDict> {
        self.kwargs.as_ref().map_or_else(|| PyDict::new(py), |kwargs| kwargs.bind(py).clone())
    }

    fn switch<'py>(&self, binding: Bound<'py, PyAny>) -> PyResult<Bound<'py, Binding>> {
        let binding = binding.cast_into::<Binding>()?;
        let previous = std::mem::replace(&mut *lock(&self.binding), binding.clone().unbind());
        drop(previous);
        Ok(binding)
    }

    fn answer<'py>(
        &self,
        slot: &Bound<'py, PyAny>,
        method: &Bound<'py, pyo3::types::PyString>,
        details: impl IntoPyObject<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = slot.py();
        let binding = self.binding(py);
        if let Ok(Some(answer)) = binding.get().answers.bind(py).get_item(slot) {
            return Ok(answer);
        }
        let binding =
            self.switch(binding.call_method1(method, (&self.args, self.keywords(py), slot, details))?)?;
        binding.get().answers.bind(py).as_any().get_item(slot)
    }
}
