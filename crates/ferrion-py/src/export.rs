//! Hands the programs that `ferrion._export` recorded to the runtime, which writes them as C.

use crate::backend::Executable;
use crate::program::Program;
use crate::{IrKernel, raise};
use ferrion_ir::EntityRef;
use ferrion_ir::program::Variable;
use ferrion_runtime::export::{self, Function};
use pyo3::prelude::*;
use std::collections::BTreeSet;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Case>()?;
    module.add_function(wrap_pyfunction!(free_scalars, module)?)?;
    module.add_function(wrap_pyfunction!(export_names, module)?)?;
    module.add_function(wrap_pyfunction!(export_files, module)?)
}

#[pyclass(frozen, module = "ferrion._native")]
struct Case(Arc<export::Case>);

#[pymethods]
impl Case {
    #[new]
    fn new(
        program: &Program,
        sizes: usize,
        executables: Vec<PyRef<'_, Executable>>,
        refusal: Option<String>,
    ) -> PyResult<Case> {
        let executables = Vec::from_iter(executables.iter().map(|executable| executable.0.clone()));
        Ok(Case(Arc::new(export::Case::new(program.0.clone(), sizes, &executables, refusal).map_err(raise)?)))
    }

    fn holds(&self, sizes: Vec<i64>) -> bool {
        self.0.holds(&sizes)
    }

    fn landmarks(&self) -> BTreeSet<i64> {
        self.0.landmarks()
    }
}

#[pyfunction]
fn free_scalars(kernel: &IrKernel) -> Vec<usize> {
    export::free_scalars(&kernel.0)
}

#[pyfunction]
fn export_names(name: &str, chose: bool) -> PyResult<(String, String)> {
    export::names(name, chose).map_err(raise)
}

/// The header, the source, its extension and the command that builds it.
#[pyfunction]
fn export_files(
    names: (String, String),
    notes: Vec<String>,
    cases: Vec<PyRef<'_, Case>>,
    general: &Case,
    seed: Option<usize>,
) -> PyResult<(String, String, &'static str, Vec<String>)> {
    let ((name, file), cases) = (names, cases.iter().map(|case| case.0.clone()).collect());
    let function =
        Function { name, file, notes, cases, general: general.0.clone(), seed: seed.map(Variable::new) };
    let files = function.files().map_err(raise)?;
    Ok((files.header, files.source, files.extension, files.command))
}
