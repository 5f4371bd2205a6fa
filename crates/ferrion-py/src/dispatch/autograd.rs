//! Hands the launches that may need a derivative to `ferrion._autograd`, which runs them by a [`Launcher`].

use super::torch::Torch;
use super::variant::{Arguments, Variant};
use crate::backend::Executable;
use crate::{IrKernel, raise};
use ferrion_ir::{EntityRef, Error};
use ferrion_opt::analysis::gradients;
use ferrion_runtime::Device;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};
use std::cell::RefCell;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Launcher>()?;
    module.add_function(wrap_pyfunction!(kernel_name, module)?)?;
    module.add_function(wrap_pyfunction!(lies_as, module)?)?;
    module.add_function(wrap_pyfunction!(tensor_uses, module)?)
}

thread_local! {
    /// The `_autograd.Call` of the innermost call on this thread, once one of its launches has needed it.
    static CALL: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

/// Runs the host code of one call.
#[inline]
pub fn scoped<T>(py: Python<'_>, host: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    CALL.with(|current| {
        let outer = current.take();
        let result = host();
        if let Some(call) = current.replace(outer) {
            call.call_method0(py, intern!(py, "finish"))?;
        }
        result
    })
}

/// Whether an earlier launch of this call has gone to autograd. Its results have no node yet.
#[inline]
pub fn has_begun() -> bool {
    CALL.with_borrow(Option::is_some)
}

/// `instead` takes the place of the variant's code.
#[cold]
pub fn launch<'py>(
    binding: &Bound<'py, PyAny>,
    variant: &Variant,
    arguments: &Arguments<'py>,
    instead: Option<&Bound<'py, PyAny>>,
) -> PyResult<()> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = binding.py();
    let call = match CALL.with_borrow(|call| call.as_ref().map(|call| call.clone_ref(py))) {
        Some(call) => call,
        None => CLASS.import(py, "ferrion._autograd", "Call")?.call0()?.unbind(),
    };
    CALL.set(Some(call.clone_ref(py)));
    let loops = variant.loops.bind(py);
    let differentiable = match loops.get_item(arguments.class)? {
        Some(known) => known,
        None => {
            let trace = variant.traces.bind(py).get_item(arguments.class)?;
            let trace = trace.as_ref().unwrap_or(variant.trace.bind(py));
            let parts =
                (binding, trace, Executable(variant.executable.clone()), variant.root, loops.values());
            let made = py.import("ferrion._autograd")?.call_method1("loop_of", parts)?;
            loops.set_item(arguments.class, &made).map(|()| made)?
        }
    };
    let (tensors, scalars) = (PyTuple::new(py, &arguments.tensors)?, variant.numbers(py, arguments)?);
    let question = (differentiable, tensors, scalars, arguments.is_wrapped, instead);
    call.call_method1(py, intern!(py, "launch"), question).map(drop)
}

#[pyfunction]
fn kernel_name(kernel: &IrKernel) -> &str {
    &kernel.0.name
}

/// What a kernel does with one of its tensors.
#[pyclass(frozen, get_all, module = "ferrion._native")]
struct TensorUse {
    name: String,
    is_float: bool,
    alias_set: u32,
    reads: bool,
    /// If it is written, the tensors that a gradient of it would reach.
    sources: Option<Vec<usize>>,
    /// Whether it only stands for the buffers that a stack tensor writes.
    by_address: bool,
}

#[pyfunction]
fn tensor_uses(kernel: &IrKernel) -> Vec<TensorUse> {
    // The whole kernel has the places at which the user stops a gradient.
    let (flows, uses) = (gradients::flows(&kernel.1), ferrion_ir::program::tensor_uses(&kernel.1));
    let describe = |(tensor, stated): (ferrion_ir::Tensor, &ferrion_ir::TensorParam)| {
        let flow = flows.iter().find(|flow| flow.written == tensor);
        TensorUse {
            name: stated.name.clone(),
            is_float: stated.dtype.is_float(),
            alias_set: stated.alias_set,
            reads: uses[tensor.index()].reads,
            sources: flow.map(|flow| flow.sources.iter().map(|source| source.index()).collect()),
            by_address: flow.is_some_and(|flow| flow.by_address),
        }
    };
    kernel.1.tensors.iter().map(describe).collect()
}

/// Whether a kernel can read `tensor`, and it has these strides and is aligned as one at `offset` in its storage.
#[pyfunction]
#[pyo3(signature = (tensor, strides, offset, /))]
fn lies_as(tensor: &Bound<'_, PyAny>, strides: Vec<i64>, offset: u64) -> PyResult<bool> {
    Ok(Torch::get(tensor.py())?.tensor(tensor).is_some_and(|tensor| {
        let start = tensor.address.wrapping_sub(offset * u64::from(tensor.dtype.bytes()));
        *tensor.strides == *strides && start.is_multiple_of(16)
    }))
}

/// A trace with its code, which autograd does not see.
#[pyclass(frozen, module = "ferrion._native")]
struct Launcher(Variant);

#[pymethods]
impl Launcher {
    #[new]
    fn new(trace: &Bound<'_, PyAny>, executable: &Executable, gpu: Option<u32>) -> PyResult<Launcher> {
        executable.0.keep_loaded();
        Variant::new(0, trace, executable.0.clone(), gpu.map_or(Device::Cpu, Device::Cuda)).map(Launcher)
    }

    /// A launch that `is_observed` is first offered to this thread's recorder.
    #[pyo3(signature = (inputs, is_observed, /))]
    fn run(&self, inputs: &Bound<'_, PyTuple>, is_observed: bool) -> PyResult<()> {
        let (py, variant, mut arguments) = (inputs.py(), &self.0, Arguments::default());
        let torch = Torch::get(py)?;
        if variant.admit(torch, inputs, &mut arguments).is_none() || arguments.is_wrapped {
            let cause = "a derived launch was given other tensors than its signature states";
            return Err(raise(Error::internal(cause).at(&variant.location)));
        }
        if is_observed && crate::program::is_taken_over(&variant.trace, &variant.executable, inputs)? {
            return Ok(());
        }
        // SAFETY: the variant has just admitted the inputs, and none is a wrapper.
        unsafe { variant.launch(py, torch, &arguments) }
    }
}
