//! Operands, subscripts and names, between Python and the builder.

use crate::raise;
use ferrion_ir::builder::{self, Block, Index, Operand};
use ferrion_ir::{self as ir, Argument, ErrorKind};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyFloat, PyList, PySlice, PyString};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

thread_local! {
    /// Numbers the newest builder of this thread, so that a value kept from another trace is refused.
    static TRACE: Cell<u64> = const { Cell::new(0) };
}

pub fn begin_trace() {
    static TRACES: AtomicU64 = AtomicU64::new(1);
    TRACE.set(TRACES.fetch_add(1, Ordering::Relaxed));
}

fn check_trace(trace: u64) -> PyResult<()> {
    if trace == TRACE.get() {
        return Ok(());
    }
    let error = ir::Error::new(ErrorKind::NotAllowedOnDevice, "this value belongs to another root loop");
    Err(raise(error.remedy("Pass data between root loops through a tensor.")))
}

/// A block or a run-time scalar.
#[pyclass(frozen, module = "ferrion._native")]
pub struct Value {
    operand: Operand,
    trace: u64,
    #[pyo3(get)]
    dtype: &'static str,
    #[pyo3(get)]
    rank: usize,
}

#[pymethods]
impl Value {
    #[getter]
    fn is_scalar(&self) -> bool {
        self.operand.block().is_none()
    }
}

/// One dimension of a tile loop.
#[pyclass(frozen, module = "ferrion._native")]
pub struct TileRange {
    tile: builder::Tile,
    trace: u64,
}

impl TileRange {
    pub fn tile(&self) -> PyResult<builder::Tile> {
        check_trace(self.trace).map(|()| self.tile)
    }
}

/// An operand from Python: a `Value` or a number.
#[derive(Clone, Copy)]
pub struct In(pub Operand);

impl<'py> FromPyObject<'_, 'py> for In {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(In(if let Ok(value) = object.cast::<Value>() {
            check_trace(value.get().trace)?;
            value.get().operand
        } else if object.is_instance_of::<PyBool>() {
            Operand::Bool(object.extract()?)
        } else if object.is_instance_of::<PyFloat>() {
            Operand::Float(object.extract()?)
        } else {
            let wide = || object.extract::<u64>().map(i128::from);
            Operand::Int(object.extract::<i64>().map(i128::from).or_else(|_| wide()).map_err(|_| {
                raise(ir::Error::new(
                    ErrorKind::TypeInference,
                    "a constant must be a number of at most 64 bits",
                ))
            })?)
        }))
    }
}

pub fn operands(inputs: &[In]) -> Vec<Operand> {
    inputs.iter().map(|input| input.0).collect()
}

pub fn blocks(builder: &mut builder::Builder, inputs: &[In]) -> Vec<Block> {
    inputs.iter().map(|input| builder.as_block(input.0)).collect()
}

/// An operand that must be a block.
#[derive(Clone, Copy)]
pub struct BlockIn(pub Block);

impl<'py> FromPyObject<'_, 'py> for BlockIn {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let block = object.extract::<In>()?.0.block();
        block.map(BlockIn).ok_or_else(|| PyTypeError::new_err("expected a block, not a number"))
    }
}

/// An argument of a function of the library.
pub struct ArgumentIn(pub Argument<Operand>);

impl<'py> FromPyObject<'_, 'py> for ArgumentIn {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(ArgumentIn(if object.is_none() {
            Argument::None
        } else if object.is_instance_of::<PyString>() {
            Argument::Text(object.extract()?)
        } else if object.is_instance_of::<PyList>() {
            Argument::List(object.extract::<Vec<ArgumentIn>>()?.into_iter().map(|item| item.0).collect())
        } else {
            Argument::One(object.extract::<In>()?.0)
        }))
    }
}

pub struct IndexIn(Index);

impl<'py> FromPyObject<'_, 'py> for IndexIn {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let bound =
            |name| Ok::<_, PyErr>(object.getattr(name)?.extract::<Option<In>>()?.map(|bound| bound.0));
        Ok(IndexIn(if object.is_none() {
            Index::NewAxis
        } else if object.is_instance_of::<PyEllipsis>() {
            Index::Ellipsis
        } else if object.is_instance_of::<PySlice>() {
            Index::Slice { start: bound("start")?, stop: bound("stop")?, step: bound("step")? }
        } else if let Ok(tile) = object.cast::<TileRange>() {
            Index::Tile(tile.get().tile()?)
        } else {
            Index::At(object.extract::<In>()?.0)
        }))
    }
}

pub fn subscript(items: &[IndexIn]) -> Vec<Index> {
    items.iter().map(|item| item.0).collect()
}

/// A variant of one of the IR's enums, by its spelling.
#[derive(Clone, Copy)]
pub struct Named<T>(pub T);

macro_rules! named {
    ($($name:ty = $what:literal),*) => {$(
        impl<'py> FromPyObject<'_, 'py> for Named<$name> {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                let text: String = object.extract()?;
                <$name>::from_name(&text).map(Named).ok_or_else(|| {
                    let names: Vec<_> = <$name>::ALL.iter().map(|variant| variant.name()).collect();
                    let error = ir::Error::new(ErrorKind::InvalidApiUsage, format!("{text:?} is not {}", $what));
                    raise(error.remedy(format!("Use one of {}.", names.join(", "))))
                })
            }
        }
    )*};
}

named!(
    ir::DType = "a dtype",
    ir::Precision = "a dot precision",
    ir::AtomicOp = "an atomic operation",
    ir::MemoryOrder = "a memory order",
    ir::NetworkCall = "a call to another node",
    builder::Distribution = "a distribution",
    builder::ScaledFormat = "a format of a scaled product",
    builder::Function = "an elementwise function",
    builder::TileProperty = "a property of a tile"
);

/// A result of the builder, which becomes a Python object.
pub trait Out {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

impl Out for Operand {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Operand::Bool(value) => value.into_py_any(py),
            Operand::Int(value) => value.into_py_any(py),
            Operand::Float(value) => value.into_py_any(py),
            operand => {
                let (dtype, rank) = (builder.dtype(operand).name(), builder.rank(operand));
                Value { operand, trace: TRACE.get(), dtype, rank }.into_py_any(py)
            }
        }
    }
}

impl Out for Argument<Operand> {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Argument::None => Ok(py.None()),
            Argument::One(operand) => operand.out(builder, py),
            Argument::Text(text) => text.into_py_any(py),
            Argument::List(items) => items.out(builder, py),
        }
    }
}

impl Out for Block {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Operand::Block(self).out(builder, py)
    }
}

impl Out for builder::Tile {
    fn out(self, _: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        TileRange { tile: self, trace: TRACE.get() }.into_py_any(py)
    }
}

impl Out for () {
    fn out(self, _: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Ok(py.None())
    }
}

impl<T: Out> Out for Option<T> {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.map_or(Ok(py.None()), |inner| inner.out(builder, py))
    }
}

impl<T: Out> Out for Vec<T> {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.into_iter().map(|item| item.out(builder, py)).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
    }
}

impl<T: Out, const N: usize> Out for [T; N] {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Vec::from(self).out(builder, py)
    }
}

impl<A: Out, B: Out> Out for (A, B) {
    fn out(self, builder: &builder::Builder, py: Python<'_>) -> PyResult<Py<PyAny>> {
        (self.0.out(builder, py)?, self.1.out(builder, py)?).into_py_any(py)
    }
}
