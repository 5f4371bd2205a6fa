//! The GPU's cost model under other constants, for `benchmarks/cost_model/fit.py`.

use crate::{IrKernel, raise};
use ferrion_codegen::Schedule;
use ferrion_codegen::gpu::{Case, Constants, Target};
use ferrion_runtime::config::Config;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::collections::BTreeSet;

/// Kernels under configs, on an H100.
#[pyclass(module = "ferrion._native")]
#[derive(Default)]
pub struct CostCases(Vec<Option<Case>>);

#[pymethods]
impl CostCases {
    #[new]
    fn new() -> Self {
        CostCases::default()
    }

    /// `kernel` is its function's only root loop.
    fn add(&mut self, kernel: &IrKernel, configs: Vec<String>) -> PyResult<()> {
        let sites = BTreeSet::from_iter(ferrion_runtime::tuning::sites_of(&kernel.0).map(|site| site.id));
        let schedule = |text: &String| {
            let config = Config::parse(text).map_err(raise)?;
            let block_sizes =
                sites.iter().copied().zip(config.block_sizes.clone().unwrap_or_default()).collect();
            let mut schedules = [Schedule { block_sizes, ..Schedule::default() }];
            config.apply(&mut schedules, &[kernel.0.grid.len()]);
            Ok(schedules[0].clone())
        };
        let schedules = configs.iter().map(schedule).collect::<PyResult<Vec<_>>>()?;
        self.0.extend(Case::of(&kernel.0, &Target::H100, &schedules));
        Ok(())
    }

    /// The time of each; NaN where the config does not fit.
    fn seconds(&self, constants: Vec<f64>) -> PyResult<Vec<f64>> {
        let constants = Constants::from_values(&constants)
            .ok_or_else(|| PyValueError::new_err("the extension was built from other constants"))?;
        Ok(self.0.iter().map(|case| case.as_ref().map_or(f64::NAN, |it| it.seconds(&constants))).collect())
    }
}
