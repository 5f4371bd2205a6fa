//! The parts of loops that jumps need.

use super::convert::In;
use super::{Builder, Object};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(carry_out, module)?)
}

#[pyfunction]
fn carry_out(builder: &mut Builder, made: In, is_running: In) -> Object {
    builder.run(|b| b.carry_out(made.0, is_running.0))
}
