//! The machine's GPUs, compilers and cache, for `ferrion doctor` and `ferrion cache`.

use crate::raise;
use ferrion_runtime::Cache;
use ferrion_runtime::cuda::{Gpu, nvrtc};
use pyo3::prelude::*;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<DiskCache>()?;
    module.add_function(wrap_pyfunction!(prefer_nvrtc, module)?)?;
    module.add_function(wrap_pyfunction!(find_nvrtc, module)?)?;
    module.add_function(wrap_pyfunction!(find_driver, module)?)
}

#[pyfunction]
fn prefer_nvrtc(libraries: Vec<PathBuf>) {
    nvrtc::prefer(libraries);
}

/// Its path and version.
#[pyfunction]
fn find_nvrtc() -> PyResult<(PathBuf, (u32, u32))> {
    nvrtc::Nvrtc::get().map(|nvrtc| (nvrtc.path.clone(), nvrtc.version)).map_err(raise)
}

/// The CUDA version that it supports, and the number of GPUs.
#[pyfunction]
fn find_driver() -> PyResult<((u32, u32), u32)> {
    Gpu::driver_version().and_then(|version| Ok((version, Gpu::count()?))).map_err(raise)
}

/// The cache that the environment names.
#[pyclass(frozen, module = "ferrion._native")]
struct DiskCache(Cache);

#[pymethods]
impl DiskCache {
    #[new]
    fn new() -> DiskCache {
        DiskCache(Cache::from_environment())
    }

    #[getter]
    fn directory(&self) -> Option<PathBuf> {
        self.0.directory().map(PathBuf::from)
    }

    #[getter]
    fn limit_bytes(&self) -> u64 {
        self.0.limit_bytes()
    }

    /// Each entry's kind, label (`None` if damaged), size and time of last use.
    fn entries(&self) -> Vec<(&'static str, Option<String>, u64, f64)> {
        let entries = self.0.entries().into_iter();
        let seconds =
            |time: std::time::SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        entries.map(|entry| (entry.kind.name(), entry.label, entry.bytes, seconds(entry.used))).collect()
    }

    fn clear(&self) -> PyResult<usize> {
        Ok(self.0.clear()?)
    }

    fn check_writable(&self) -> PyResult<()> {
        Ok(self.0.check_writable()?)
    }
}
