//! The builder, as `_native/builder.pyi` declares it. Each method converts its arguments and makes one call.

mod control;
mod convert;
mod eager;
mod gradients;
mod low_level;
mod ranks;

use crate::{IrKernel, raise};
use convert::{ArgumentIn, BlockIn, In, IndexIn, Named, Out, TileRange, Value, blocks, operands, subscript};
use ferrion_ir::builder::{self, Accessed, Combiner, Function, Operand, Options, Printed, TileProperty};
use ferrion_ir::{self as ir, DType, EntityRef, Number};
use pyo3::prelude::*;
use std::collections::BTreeMap;

type Object = PyResult<Py<PyAny>>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    control::register(module)?;
    eager::register(module)?;
    gradients::register(module)?;
    low_level::register(module)?;
    ranks::register(module)?;
    module.add_function(wrap_pyfunction!(function_names, module)?)?;
    module.add_class::<Builder>()?;
    module.add_class::<Value>()?;
    module.add_class::<TileRange>()
}

#[pyfunction]
fn function_names() -> Vec<&'static str> {
    builder::function_names().into_iter().collect()
}

#[pyclass(module = "ferrion._native")]
pub struct Builder {
    inner: builder::Builder,
    /// The combine functions that are being traced.
    combiners: Vec<Combiner>,
}

#[derive(FromPyObject)]
enum PrintedIn {
    Text(String),
    Value(In),
}

/// A tensor parameter, and the addresses of a stack tensor.
#[derive(FromPyObject)]
struct MemoryIn(usize, Option<BlockIn>);

impl From<MemoryIn> for Accessed {
    fn from(MemoryIn(tensor, addresses): MemoryIn) -> Self {
        Accessed { tensor: ir::Tensor::new(tensor), addresses: addresses.map(|block| block.0) }
    }
}

fn dtype(named: Option<Named<DType>>) -> Option<DType> {
    named.map(|named| named.0)
}

impl Builder {
    fn run<T: Out>(&mut self, call: impl FnOnce(&mut builder::Builder) -> ir::Result<T>) -> Object {
        let result = call(&mut self.inner);
        let result = self.inner.check().and(result).map_err(raise)?;
        Python::attach(|py| result.out(&self.inner, py))
    }

    fn open_combiner(&mut self, combiner: ir::Result<Combiner>) -> Object {
        let combiner = combiner.map_err(raise)?;
        let sides = (combiner.left.clone(), combiner.right.clone());
        self.combiners.push(combiner);
        self.run(|_| Ok(sides))
    }

    fn combiner(&mut self) -> PyResult<Combiner> {
        self.combiners.pop().ok_or_else(|| raise(ir::Error::internal("no combine function is open")))
    }

    fn sizes(&mut self, sizes: &[In]) -> PyResult<Vec<ir::Size>> {
        let sizes = sizes.iter().map(|size| self.inner.host_size(size.0)).collect::<Option<_>>();
        sizes.ok_or_else(|| raise(ir::Error::internal("the host does not know a tensor's size")))
    }
}

#[pymethods]
impl Builder {
    #[new]
    #[pyo3(signature = (
        name, *, index_dtype = Named(DType::I32), dot_precision = Named(ir::Precision::Ieee), fast_math = false,
        few_capacities = false, rounded_lengths = false, wide_quotients = false
    ))]
    fn new(
        name: &str,
        index_dtype: Named<DType>,
        dot_precision: Named<ir::Precision>,
        fast_math: bool,
        few_capacities: bool,
        rounded_lengths: bool,
        wide_quotients: bool,
    ) -> Self {
        convert::begin_trace();
        let options = Options {
            index_dtype: index_dtype.0,
            dot_precision: dot_precision.0,
            fast_math,
            few_capacities,
            rounded_lengths,
            wide_quotients,
        };
        Builder { inner: builder::Builder::new(name, options), combiners: Vec::new() }
    }

    fn follow_pytorch(&mut self, default_float: Named<DType>, deterministic: bool) {
        self.inner.follow_pytorch(default_float.0, deterministic);
    }

    fn read_default_float(&self) -> bool {
        self.inner.read_default_float()
    }

    #[pyo3(signature = (addresses = Vec::new(), registered = BTreeMap::new()))]
    fn finish(&self, addresses: Vec<u64>, registered: BTreeMap<ir::Site, u64>) -> PyResult<IrKernel> {
        IrKernel::new(&self.inner, addresses, registered)
    }

    fn locate(&mut self, file: String, line: u32, column: u32, text: String) {
        self.inner.locate(ir::Location { file, line, column, text });
    }

    fn name(&mut self, value: In, name: &str) {
        self.inner.name(value.0, name);
    }

    #[pyo3(signature = (name, dtype, example, multiple_of = 1))]
    fn add_scalar(&mut self, name: &str, dtype: Named<DType>, example: In, multiple_of: u32) -> Object {
        let example = match example.0 {
            Operand::Bool(value) => Number::from_int(dtype.0, value.into()),
            Operand::Int(value) => Number::from_int(dtype.0, value),
            Operand::Float(value) => Number::from_float(dtype.0, value),
            _ => return Err(raise(ir::Error::internal("a parameter's example is not a number"))),
        };
        self.run(|b| Ok(b.add_scalar(name, example, multiple_of)))
    }

    #[expect(clippy::too_many_arguments, reason = "they are the fields of a tensor parameter")]
    fn add_tensor(
        &mut self,
        name: String,
        dtype: Named<DType>,
        sizes: Vec<In>,
        strides: Vec<In>,
        alignment: u32,
        wide: bool,
        alias_set: u32,
    ) -> PyResult<usize> {
        let (dtype, sizes, strides) = (dtype.0, self.sizes(&sizes)?, self.sizes(&strides)?);
        Ok(self
            .inner
            .add_tensor(ir::TensorParam { name, dtype, sizes, strides, alignment, wide, alias_set })
            .index())
    }

    fn set_alias_set(&mut self, tensor: usize, alias_set: u32) {
        if let Some(tensor) = self.inner.tensor_mut(ir::Tensor::new(tensor)) {
            tensor.alias_set = alias_set;
        }
    }

    fn specialize(&mut self, value: In) -> Object {
        self.run(|b| Ok(b.specialize(value.0)))
    }

    fn example(&mut self, value: In) -> Object {
        self.run(|b| Ok(b.example(value.0)))
    }

    fn pinned(&self) -> Vec<usize> {
        self.inner.pinned().map(EntityRef::index).collect()
    }

    fn equated(&self) -> Vec<(usize, usize)> {
        self.inner.equated().iter().map(|(a, b)| (a.index(), b.index())).collect()
    }

    fn tuned_block_size(&mut self, site: u32, minimum: u64, maximum: u64, extent: Option<u64>) -> Object {
        self.run(|b| Ok(b.tuned_block_size(site, minimum, maximum, extent)))
    }

    fn given_block_size(&mut self, size: In) -> Object {
        self.run(|b| b.given_block_size(size.0))
    }

    fn root_tile(&mut self, begin: In, end: In, block_size: In) -> Object {
        self.run(|b| b.root_tile(begin.0, end.0, block_size.0))
    }

    fn root_grid(&mut self, begin: In, end: In, step: In) -> Object {
        self.run(|b| b.root_grid(begin.0, end.0, step.0))
    }

    fn tile_property(&mut self, tile: &TileRange, name: Named<TileProperty>) -> Object {
        let tile = tile.tile()?;
        self.run(|b| Ok(b.tile_property(tile, name.0)))
    }

    fn begin_tile_loop(&mut self, begin: In, end: In, block_size: In, carried: Vec<In>) -> Object {
        self.run(|b| b.begin_tile_loop(begin.0, end.0, block_size.0, &operands(&carried)))
    }

    fn begin_jagged_loop(&mut self, lengths: In, block_size: In, carried: Vec<In>) -> Object {
        let lengths = self.inner.as_block(lengths.0);
        self.run(|b| b.begin_jagged_loop(lengths, block_size.0, &operands(&carried)))
    }

    fn begin_grid_loop(&mut self, begin: In, end: In, step: In, carried: Vec<In>) -> Object {
        self.run(|b| b.begin_grid_loop(begin.0, end.0, step.0, &operands(&carried)))
    }

    fn begin_while(&mut self, carried: Vec<In>) -> Object {
        self.run(|b| b.begin_while(&operands(&carried)))
    }

    fn begin_while_body(&mut self, condition: In) -> Object {
        self.run(|b| b.begin_while_body(condition.0))
    }

    fn end_loop(&mut self, successors: Vec<In>, names: Vec<String>) -> Object {
        self.run(|b| b.end_loop(&operands(&successors), &names))
    }

    fn begin_if(&mut self, condition: In) -> Object {
        self.run(|b| b.begin_if(condition.0))
    }

    fn begin_else(&mut self) -> Object {
        self.run(builder::Builder::begin_else)
    }

    fn end_if(&mut self, then: Vec<In>, otherwise: Vec<In>, names: Vec<String>) -> Object {
        self.run(|b| b.end_if(&operands(&then), &operands(&otherwise), &names))
    }

    fn truth(&mut self, value: In) -> Object {
        self.run(|b| b.truth(value.0))
    }

    fn require(&mut self, condition: In, message: String) -> Object {
        self.run(|b| b.assert(condition.0, message))
    }

    fn print(&mut self, parts: Vec<PrintedIn>) -> Object {
        let printed = |part| match part {
            PrintedIn::Text(text) => Printed::Text(text),
            PrintedIn::Value(value) => Printed::Value(value.0),
        };
        self.inner.print(parts.into_iter().map(printed).collect());
        self.run(|_| Ok(()))
    }

    fn load(&mut self, memory: MemoryIn, index: Vec<IndexIn>, mask: Option<In>) -> Object {
        self.run(|b| b.load(memory.into(), &subscript(&index), mask.map(|mask| mask.0)))
    }

    fn store(&mut self, memory: MemoryIn, index: Vec<IndexIn>, value: In, mask: Option<In>) -> Object {
        self.run(|b| b.store(memory.into(), &subscript(&index), value.0, mask.map(|mask| mask.0)))
    }

    fn atomic(
        &mut self,
        op: Named<ir::AtomicOp>,
        memory: MemoryIn,
        index: Vec<IndexIn>,
        value: In,
        expected: Option<In>,
        order: Named<ir::MemoryOrder>,
    ) -> Object {
        let values = (value.0, expected.map(|expected| expected.0));
        self.run(|b| b.atomic(op.0, memory.into(), &subscript(&index), values, order.0))
    }

    fn call(
        &mut self,
        name: &str,
        positional: Vec<ArgumentIn>,
        keywords: Vec<(String, ArgumentIn)>,
    ) -> Object {
        let positional: Vec<_> = positional.into_iter().map(|argument| argument.0).collect();
        let keywords: Vec<_> =
            keywords.into_iter().map(|(keyword, argument)| (keyword, argument.0)).collect();
        self.run(|b| b.call(name, &positional, &keywords))
    }

    fn apply(&mut self, function: Named<Function>, values: Vec<In>) -> Object {
        self.run(|b| b.apply(function.0, &operands(&values)))
    }

    fn result_dtype(&self, values: Vec<In>) -> &'static str {
        self.inner.result_dtype(&operands(&values)).name()
    }

    fn to(&mut self, value: In, dtype: Named<DType>) -> Object {
        self.run(|b| Ok(b.to(value.0, dtype.0)))
    }

    fn item(&mut self, value: In, like: Named<DType>) -> Object {
        self.run(|b| b.item(value.0, like.0))
    }

    fn shape(&mut self, value: In) -> Object {
        self.run(|b| Ok(b.shape(value.0)))
    }

    fn full(&mut self, shape: Vec<In>, fill: In, of: Option<Named<DType>>) -> Object {
        self.run(|b| b.full(&operands(&shape), fill.0, dtype(of)))
    }

    fn permute(&mut self, block: BlockIn, order: Vec<i64>) -> Object {
        self.run(|b| b.permute(block.0, &order))
    }

    fn transpose(&mut self, block: BlockIn, first: i64, second: i64) -> Object {
        self.run(|b| b.transpose(block.0, first, second))
    }

    fn subscript(&mut self, block: BlockIn, index: Vec<IndexIn>) -> Object {
        self.run(|b| b.subscript(block.0, &subscript(&index)))
    }

    fn begin_reduce(&mut self, inputs: Vec<In>, dim: Option<i64>, others: Vec<In>) -> Object {
        let inputs = blocks(&mut self.inner, &inputs);
        let combiner = self.inner.begin_reduce(&inputs, dim, &operands(&others));
        self.open_combiner(combiner)
    }

    fn end_reduce(&mut self, results: Vec<In>, dim: Option<i64>) -> Object {
        let combiner = self.combiner()?;
        self.run(|b| b.end_reduce(combiner, &operands(&results), dim))
    }

    fn begin_scan(&mut self, inputs: Vec<In>, dim: i64, reverse: bool) -> Object {
        let inputs = blocks(&mut self.inner, &inputs);
        let combiner = self.inner.begin_scan(&inputs, dim, reverse);
        self.open_combiner(combiner)
    }

    fn end_scan(&mut self, results: Vec<In>, dim: i64, reverse: bool) -> Object {
        let combiner = self.combiner()?;
        self.run(|b| b.end_scan(combiner, &operands(&results), dim, reverse))
    }

    fn matmul(&mut self, lhs: BlockIn, rhs: BlockIn, of: Option<Named<DType>>) -> Object {
        self.run(|b| b.matmul(lhs.0, rhs.0, dtype(of)))
    }
}
