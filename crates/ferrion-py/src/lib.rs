//! The `ferrion._native` module. It converts values and holds no compiler logic.

mod backend;
mod builder;
mod derive;
mod dispatch;
mod export;
mod graph;
mod machine;
mod program;
mod ranks;
mod triton;
mod tuning;
mod workspace;

use ferrion_ir as ir;
use ferrion_opt::legality::{Example, Judged, judge};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::sync::Arc;

/// One traced root loop: as it is compiled, with its composites still whole, and why its results may not repeat.
#[pyclass(frozen, module = "ferrion._native")]
pub struct IrKernel(pub Arc<ir::Kernel>, pub ir::Kernel, pub Option<ir::Error>);

impl IrKernel {
    /// `addresses` has each tensor's first byte, and `registered` the block sizes that host code was given.
    pub fn new(
        builder: &ir::builder::Builder,
        addresses: Vec<u64>,
        registered: BTreeMap<ir::Site, u64>,
    ) -> PyResult<IrKernel> {
        let whole = builder.finish_whole().map_err(raise)?;
        let example = Example { registered, ..Example::new(builder, addresses) };
        let Judged { kernel, nondeterminism } = judge(whole.clone().expanded(), &example).map_err(raise)?;
        Ok(IrKernel(Arc::new(kernel), whole, nondeterminism))
    }
}

#[pymethods]
impl IrKernel {
    #[getter]
    fn nondeterminism(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.2.clone().map(|error| raise(error).into_value(py).into_any())
    }

    #[getter]
    fn checks_collisions(&self) -> bool {
        !self.0.checked_sets.is_empty()
    }

    fn whole_text(&self) -> String {
        self.1.to_string()
    }

    /// Whether it accesses memory through addresses of its own.
    fn has_raw_accesses(&self) -> bool {
        let accesses = self.0.walk(self.0.body).into_iter().filter_map(|inst| self.0.insts[inst].op.access());
        accesses.into_iter().any(|access| access.base.is_some())
    }

    fn sites(&self) -> Vec<(ir::Site, u64, u64, Option<u64>)> {
        ferrion_runtime::tuning::sites_of(&self.0).map(|it| (it.id, it.min, it.max, it.extent)).collect()
    }

    /// The number and text of each line that it was traced from.
    fn lines(&self) -> Vec<(u32, &str)> {
        self.0.locations.values().map(|at| (at.line, at.text.as_str())).collect()
    }

    /// The line and the cause of each rule that limits a tuned block size.
    fn size_limits(&self) -> Vec<(u32, &str)> {
        let errors = self.0.tile_rules.iter().map(|rule| &rule.error);
        errors.map(|error| (error.location.as_ref().map_or(0, |at| at.line), error.cause.as_str())).collect()
    }

    /// The positions of the tensors that it writes.
    fn written(&self) -> Vec<usize> {
        ferrion_runtime::Signature::of(&self.0).written().to_vec()
    }
}

/// Raises `error` as the class of `ferrion.exc` that its kind names.
pub fn raise(error: ir::Error) -> PyErr {
    Python::attach(|py| {
        let location = error.location.map(|at| (at.file, at.line, at.column, at.text));
        let arguments = (error.kind.name(), error.cause, error.remedy, location);
        match py.import("ferrion.exc").and_then(|exc| exc.call_method1("_from_native", arguments)) {
            Ok(exception) => PyErr::from_value(exception),
            Err(failure) => failure,
        }
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Python's levels are asked each time, since a program may change them.
    _ = pyo3_log::Logger::new(module.py(), pyo3_log::Caching::Loggers)?.install();
    module.add_class::<IrKernel>()?;
    backend::register(module)?;
    program::register(module)?;
    derive::register(module)?;
    dispatch::register(module)?;
    graph::register(module)?;
    ranks::register(module)?;
    triton::register(module)?;
    export::register(module)?;
    machine::register(module)?;
    tuning::register(module)?;
    builder::register(module)?;
    Ok(())
}
