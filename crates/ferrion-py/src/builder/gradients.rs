//! The user's say in a derivative. Each function takes the builder first.

use super::convert::{BlockIn, In, blocks, operands};
use super::{Builder, Object};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(detach, module)?)?;
    module.add_function(wrap_pyfunction!(begin_rule, module)?)?;
    module.add_function(wrap_pyfunction!(end_rule, module)?)
}

#[pyfunction]
fn detach(builder: &mut Builder, block: BlockIn) -> Object {
    builder.run(|b| Ok(b.detach(block.0)))
}

#[pyfunction]
fn begin_rule(builder: &mut Builder, outputs: Vec<In>) -> Object {
    let outputs = blocks(&mut builder.inner, &outputs);
    builder.run(|b| b.begin_rule(&outputs))
}

#[pyfunction]
fn end_rule(builder: &mut Builder, inputs: Vec<In>, gradients: Vec<In>, outputs: Vec<In>) -> Object {
    let [inputs, outputs] = [inputs, outputs].map(|values| blocks(&mut builder.inner, &values));
    builder.run(|b| b.end_rule(&inputs, &operands(&gradients), &outputs))
}
