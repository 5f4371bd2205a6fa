//! The eager mode. Each method runs what the builder has made since the last.

use super::convert::{BlockIn, In};
use super::{Builder, Object};
use crate::raise;
use ferrion_ir::builder::{self, Block};
use ferrion_ir::{self as ir, Host, Memory, Site};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use std::collections::BTreeMap;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Eager>()
}

type Lanes<'py> = (Bound<'py, PyByteArray>, Vec<usize>, Vec<usize>);

/// One program. Whoever adds a tensor to its builder adds the address here, and keeps the tensor alive.
#[pyclass(module = "ferrion._native")]
struct Eager {
    inner: builder::Eager,
    addresses: Vec<u64>,
}

impl Eager {
    fn run<T>(
        &mut self,
        builder: &mut Builder,
        call: impl FnOnce(&mut builder::Eager, &mut builder::Builder, &Memory, &mut dyn Host) -> ir::Result<T>,
    ) -> PyResult<T> {
        if builder.inner.tensors().len() != self.addresses.len() {
            return Err(raise(ir::Error::internal("a tensor has no address")));
        }
        // SAFETY: the addresses are those of live tensors on the CPU, with the builder's sizes and strides.
        let memory = unsafe { Memory::from_addresses(builder.inner.tensors(), &self.addresses, &[]) };
        // Python itself prints in this mode.
        call(&mut self.inner, &mut builder.inner, &memory, &mut Vec::new()).map_err(raise)
    }
}

#[pymethods]
impl Eager {
    #[new]
    fn new(builder: &mut Builder, block_sizes: BTreeMap<Site, u64>, program: Vec<u64>) -> Self {
        builder.inner.make_eager();
        Eager { inner: builder::Eager::new(block_sizes, program), addresses: Vec::new() }
    }

    fn add_address(&mut self, address: u64) {
        self.addresses.push(address);
    }

    fn set_block_size(&mut self, site: Site, size: u64) {
        self.inner.block_sizes.insert(site, size);
    }

    fn set_turn(&mut self, turn: i64) {
        self.inner.turn = turn;
    }

    fn programs(&mut self, builder: &Builder) -> PyResult<Vec<u64>> {
        self.inner.programs(&builder.inner).map_err(raise)
    }

    fn catch_up(&mut self, builder: &mut Builder) -> PyResult<bool> {
        self.run(builder, |eager, b, memory, host| eager.catch_up(b, memory, host).map(|_| eager.has_turn))
    }

    fn end_turn(&mut self, builder: &mut Builder, changes: Vec<(BlockIn, BlockIn)>) -> Object {
        let changes: Vec<[Block; 2]> = changes.into_iter().map(|(old, next)| [old.0, next.0]).collect();
        let carried =
            self.run(builder, |eager, b, memory, host| eager.end_turn(b, &changes, memory, host))?;
        builder.run(|_| Ok(carried))
    }

    fn read<'py>(
        &mut self,
        py: Python<'py>,
        builder: &mut Builder,
        value: In,
    ) -> PyResult<Option<Lanes<'py>>> {
        let lanes = self.run(builder, |eager, b, memory, host| eager.read(b, value.0, memory, host))?;
        Ok(lanes.map(|lanes| (PyByteArray::new(py, &lanes.bytes), lanes.shape, lanes.valid)))
    }

    fn decide(&mut self, builder: &mut Builder, value: In) -> PyResult<bool> {
        self.run(builder, |eager, b, memory, host| eager.decide(b, value.0, memory, host))
    }
}
