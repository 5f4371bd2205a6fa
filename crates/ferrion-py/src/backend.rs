//! The back ends, and what they build.

use crate::raise;
use ferrion_runtime::{self as runtime, Device, Mode};
use pyo3::prelude::*;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Engine>()?;
    module.add_class::<Executable>()
}

#[pyclass(frozen, module = "ferrion._native")]
pub struct Engine(pub runtime::Engine);

#[pymethods]
impl Engine {
    /// Without `mode`, the environment decides. With `nvrtc`, a simulator also compiles its kernels.
    #[new]
    #[pyo3(signature = (gpu, threads, mode = None, nvrtc = false))]
    fn new(gpu: Option<u32>, threads: usize, mode: Option<&str>, nvrtc: bool) -> PyResult<Engine> {
        let mode = mode.map_or_else(Mode::from_environment, Mode::from_name).map_err(raise)?;
        Ok(Engine(
            match runtime::Engine::new(mode, gpu.map_or(Device::Cpu, Device::Cuda), threads).map_err(raise)? {
                runtime::Engine::Simulator { target, .. } if nvrtc => {
                    runtime::Engine::Simulator { target, nvrtc }
                }
                engine => engine,
            },
        ))
    }

    #[getter]
    fn name(&self) -> String {
        self.0.name()
    }

    #[getter]
    fn compiler(&self) -> PyResult<String> {
        self.0.compiler().map_err(raise)
    }
}

#[pyclass(frozen, module = "ferrion._native")]
pub struct Executable(pub Arc<runtime::Executable>);

#[pymethods]
impl Executable {
    #[getter]
    fn source(&self) -> String {
        self.0.source()
    }

    /// Threads per block and bytes of shared memory.
    #[getter]
    fn block(&self) -> Option<(u32, u32)> {
        self.0.gpu_plan().map(|plan| (plan.threads, plan.shared_bytes))
    }

    #[getter]
    fn scratch_bytes(&self) -> Option<u64> {
        self.0.cpu_plan().map(|plan| plan.scratch_bytes)
    }

    /// Each fast path's line, whether it was taken, and its description.
    #[getter]
    fn remarks(&self) -> Vec<(u32, bool, &str)> {
        let on_gpu = self.0.gpu_plan().map(|plan| &plan.remarks);
        let remarks = on_gpu.or(self.0.cpu_plan().map(|plan| &plan.remarks)).into_iter().flatten();
        remarks.map(|remark| (remark.line, remark.taken, remark.text.as_str())).collect()
    }

    /// The machine code, the compiler's log, registers and spilled bytes.
    #[getter]
    fn cubin(&self) -> Option<(&[u8], &str, u64, u64)> {
        let cubin = self.0.cubin()?;
        Some((&cubin.image, &cubin.log, cubin.registers(), cubin.spilled_bytes()))
    }
}
