//! Several ranks in the simulator.

use ferrion_runtime::simulator::journal::{self, Shared, Whereabouts};
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(watch_part, module)?)?;
    module.add_function(wrap_pyfunction!(watch_multicast, module)?)?;
    module.add_function(wrap_pyfunction!(forget_memory, module)?)?;
    module.add_function(wrap_pyfunction!(take_contents_as_known, module)?)
}

fn asking(function: Py<PyAny>) -> Whereabouts {
    Arc::new(move || {
        Python::attach(|py| function.call0(py).and_then(|answer| answer.extract(py)).unwrap_or_default())
    })
}

#[pyfunction]
fn watch_part(
    addresses: (u64, u64),
    path: PathBuf,
    name: String,
    owner: u64,
    own_bytes: usize,
    whereabouts: Py<PyAny>,
) -> u64 {
    journal::watch(
        addresses.0..addresses.1,
        Shared::Part { path, name, owner, own_bytes },
        asking(whereabouts),
    )
}

#[pyfunction]
fn watch_multicast(addresses: (u64, u64), starts: Vec<u64>, whereabouts: Py<PyAny>) -> u64 {
    journal::watch(addresses.0..addresses.1, Shared::Multicast(starts), asking(whereabouts))
}

#[pyfunction]
fn forget_memory(number: u64) {
    journal::forget(number);
}

#[pyfunction]
fn take_contents_as_known(start: u64) {
    journal::take_contents_as_known(start);
}
