//! Hands the launches that may need a derivative to `ferrion._autograd`, which has the rules.

use crate::IrKernel;
use ferrion_ir::EntityRef;
use ferrion_opt::analysis::gradients;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};
use std::cell::Cell;

thread_local! {
    /// The `_autograd.Call` of the innermost call on this thread, once one of its launches has needed it.
    static CALL: Cell<Option<Py<PyAny>>> = const { Cell::new(None) };
}

/// For each tensor that `kernel` writes: its position, those of the tensors that a gradient of it would reach, and
/// whether it only stands for the buffers of a stack tensor.
#[pyfunction]
pub fn gradient_flows(kernel: &IrKernel) -> Vec<(usize, Vec<usize>, bool)> {
    let numbered = |flow: gradients::Flow| {
        (flow.written.index(), flow.sources.iter().map(|source| source.index()).collect(), flow.by_address)
    };
    gradients::flows(&kernel.0).into_iter().map(numbered).collect()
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

#[cold]
pub fn note_launch(trace: &Bound<'_, PyAny>, tensors: &[Bound<'_, PyAny>]) -> PyResult<()> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = trace.py();
    let call = match CALL.take() {
        Some(call) => call,
        None => CLASS.import(py, "ferrion._autograd", "Call")?.call0()?.unbind(),
    };
    CALL.set(Some(call.clone_ref(py)));
    call.call_method1(py, intern!(py, "note_launch"), (trace, PyTuple::new(py, tensors)?)).map(drop)
}
