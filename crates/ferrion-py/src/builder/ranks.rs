//! The parts of the protocols between ranks. Each function takes the builder first.

use super::convert::{In, IndexIn, Named, subscript};
use super::{Builder, MemoryIn, Object};
use ferrion_ir::{AtomicOp, EntityRef, MemoryOrder, NetworkCall, Tensor};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(share, module)?)?;
    module.add_function(wrap_pyfunction!(multicast, module)?)?;
    module.add_function(wrap_pyfunction!(fence, module)?)?;
    module.add_function(wrap_pyfunction!(pause, module)?)?;
    module.add_function(wrap_pyfunction!(network, module)?)?;
    module.add_function(wrap_pyfunction!(place_in_grid, module)?)?;
    module.add_function(wrap_pyfunction!(grid_bounds, module)?)?;
    module.add_function(wrap_pyfunction!(atomic_where, module)?)
}

#[pyfunction]
fn share(builder: &mut Builder, tensor: usize) {
    builder.inner.share(Tensor::new(tensor));
}

#[pyfunction]
fn multicast(builder: &mut Builder, tensor: usize) {
    builder.inner.multicast(Tensor::new(tensor));
}

#[pyfunction]
fn fence(builder: &mut Builder) {
    builder.inner.fence();
}

#[pyfunction]
fn pause(builder: &mut Builder, nanoseconds: In) -> Object {
    builder.run(|b| Ok(b.pause(nanoseconds.0)))
}

#[pyfunction]
fn network(builder: &mut Builder, call: Named<NetworkCall>, arguments: Vec<In>) -> Object {
    let arguments: Vec<_> = arguments.into_iter().map(|argument| argument.0).collect();
    builder.run(|b| Ok(b.network(call.0, &arguments)))
}

#[pyfunction]
fn place_in_grid(builder: &mut Builder) -> Object {
    builder.run(|b| Ok(b.place_in_grid()))
}

#[pyfunction]
fn grid_bounds(builder: &mut Builder) -> Object {
    builder.run(|b| Ok(b.grid_bounds()))
}

#[pyfunction]
fn atomic_where(
    builder: &mut Builder,
    op: Named<AtomicOp>,
    memory: MemoryIn,
    index: Vec<IndexIn>,
    values: (In, Option<In>),
    order: Named<MemoryOrder>,
    mask: Option<In>,
) -> Object {
    let (values, mask) = ((values.0.0, values.1.map(|expected| expected.0)), mask.map(|mask| mask.0));
    builder.run(|b| b.atomic_where(op.0, memory.into(), &subscript(&index), values, order.0, mask))
}
