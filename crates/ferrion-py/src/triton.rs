//! What the Triton back end asks of Python. `ferrion._triton` answers.

use ferrion_codegen::triton::{self, Compiled, Target, Vendor};
use ferrion_ir::{DType, Error, ErrorKind, Host, Result};
use ferrion_runtime::{ForeignGpu, Installation, Launcher, Runner};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("AMD_TARGETS", Target::AMD.map(|(name, _)| name))?;
    module.add_function(wrap_pyfunction!(triton_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(stop_triton, module)?)
}

#[pyfunction]
fn triton_dtype(dtype: &str) -> Option<&'static str> {
    DType::from_name(dtype).map(triton::dtype_name)
}

#[pyfunction]
fn stop_triton(py: Python<'_>) {
    py.detach(ferrion_runtime::stop_triton);
}

/// The reverse of [`crate::raise`].
fn caught(error: PyErr) -> Error {
    Python::attach(|py| {
        let kind = error.get_type(py).name().ok().and_then(|name| ErrorKind::from_name(&name.to_string()));
        let text = |name: &str| error.value(py).getattr(name).and_then(|it| it.extract::<String>()).ok();
        let own = || Some(Error::new(kind?, text("cause")?).remedy(text("remedy")?));
        own().unwrap_or_else(|| Error::internal(format!("Triton could not run the code: {error}")))
    })
}

pub fn find(py: Python<'_>) -> Result<Arc<Installation>> {
    let ask = || py.import("ferrion._triton")?.call_method0("installation")?.extract();
    let (version, command, path) = ask().map_err(caught)?;
    Ok(Arc::new(Installation { version, worker: (command, path), runner: Box::new(InPython) }))
}

pub fn describe_gpu(py: Python<'_>, ordinal: u32) -> Result<ForeignGpu> {
    let ask = || py.import("ferrion._triton")?.call_method1("describe_gpu", (ordinal,))?.extract();
    let (name, gpu_target, (backend, arch, warp_lanes), multiprocessors, shared): (
        _,
        _,
        (String, String, _),
        _,
        _,
    ) = ask().map_err(caught)?;
    let vendor = match backend.as_str() {
        "hip" => Vendor::Amd,
        _ => Vendor::Intel,
    };
    Ok(ForeignGpu {
        name,
        gpu_target,
        target: Target::foreign(vendor, &arch, warp_lanes, multiprocessors, shared),
    })
}

struct InPython;

impl Runner for InPython {
    fn load(&self, compiled: &Compiled, gpu: Option<(u32, &str)>) -> Result<Launcher> {
        let (source, entry) = (&compiled.source, &compiled.entry);
        let load = |py: Python<'_>| match gpu {
            Some((ordinal, target)) => {
                let module = py.import("ferrion._triton.launcher")?;
                module.call_method1("load", (source, entry, ordinal, target)).map(Bound::unbind)
            }
            None => py
                .import("ferrion._triton.interpreter")?
                .call_method1("load", (source, entry))
                .map(Bound::unbind),
        };
        let launch = Python::attach(load).map_err(caught)?;
        Ok(Box::new(move |blocks: u64, arguments: &[u64], host: &mut dyn Host| {
            let result = Python::attach(|py| launch.call1(py, (blocks, arguments))?.extract(py));
            if result
                .as_ref()
                .is_err_and(|it: &PyErr| Python::attach(|py| it.is_instance_of::<PyKeyboardInterrupt>(py)))
            {
                // SAFETY: the call only sets a flag. The host finds it, and raises the interrupt again.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                host.poll()?;
            }
            result.map_err(caught)
        }))
    }
}
