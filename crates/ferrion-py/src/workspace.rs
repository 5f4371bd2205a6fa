//! The memory that a call lends to a root loop's plan.

use ferrion_runtime::Device;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyType};

/// The address of `bytes` from PyTorch's allocator, and their owner. That reuses them only in the order of the
/// current stream, and during a capture takes them from the graph's pool. A storage is no tensor, so tracers
/// and dispatch modes see nothing of it.
#[inline]
pub fn lend(py: Python<'_>, device: Device, bytes: u64) -> PyResult<(u64, Option<Bound<'_, PyAny>>)> {
    static STORAGE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if bytes == 0 {
        return Ok((0, None));
    }
    let device = match device {
        Device::Cpu => intern!(py, "cpu").clone().into_any(),
        // A number means a GPU of the kind that PyTorch was built for.
        Device::Cuda(ordinal) => ordinal.into_pyobject(py)?.into_any(),
    };
    let options = [(intern!(py, "device"), device)].into_py_dict(py)?;
    let storage = STORAGE.import(py, "torch", "UntypedStorage")?.call((bytes,), Some(&options))?;
    Ok((storage.call_method0(intern!(py, "data_ptr"))?.extract()?, Some(storage)))
}
