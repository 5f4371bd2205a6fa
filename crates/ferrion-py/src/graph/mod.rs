//! Whole graphs, for `torch.compile`: they are fused into a program, whose kernels are built and then
//! replayed.

mod capture;
mod describe;
mod kernels;
mod replay;

use crate::program::Program;
use crate::{IrKernel, raise};
use ferrion_ir::Op;
use ferrion_opt::fuse::{self, Fused, Machine};
use ferrion_runtime::{Cache, Key, Kind, without_panic};
use pyo3::prelude::*;

/// A launch's kernel, and its statements.
type Origin = (usize, Vec<usize>);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<replay::GraphReplay>()?;
    module.add_function(wrap_pyfunction!(fuse_graph, module)?)?;
    module.add_function(wrap_pyfunction!(kernels::build_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(is_self_contained, module)?)?;
    module.add_function(wrap_pyfunction!(load_graph, module)?)?;
    module.add_function(wrap_pyfunction!(store_graph, module)?)
}

/// Gives the program, and for each launch its kernel and its statements.
#[pyfunction]
fn fuse_graph(
    py: Python<'_>,
    description: describe::Description<'_>,
    is_gpu: bool,
    processors: u64,
) -> PyResult<(Program, Vec<Origin>)> {
    let graph = description.graph()?;
    let machine = if is_gpu { Machine::gpu(processors) } else { Machine::cpu(processors) };
    let Fused { program, origins } =
        py.detach(|| without_panic(|| fuse::fuse(&graph, machine))).map_err(raise)?;
    Ok((Program(program), origins))
}

/// Whether it only loads and stores its own tensors, so that a graph may rewrite it.
#[pyfunction]
fn is_self_contained(kernel: &IrKernel) -> bool {
    let kernel = &kernel.0;
    let is_plain = |op: &Op| {
        op.access().is_none_or(|access| access.base.is_none()) && !matches!(op, Op::Snippet(_) | Op::Print(_))
    };
    kernel.shared.is_empty()
        && kernel.walk(kernel.body).into_iter().all(|inst| is_plain(&kernel.insts[inst].op))
}

#[pyfunction]
fn load_graph(key: &str) -> Option<String> {
    String::from_utf8(Cache::from_environment().load(Kind::Graph, Key::of(&[key]))?).ok()
}

#[pyfunction]
fn store_graph(key: &str, label: &str, text: &str) {
    Cache::from_environment().store(Kind::Graph, Key::of(&[key]), label, text.as_bytes());
}
