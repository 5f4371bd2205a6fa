//! The recorder's native side: it is told of launches, and its recordings are lowered to the IR's programs.

use crate::backend::Executable;
use crate::{IrKernel, raise};
use ferrion_ir::program::{
    self as ir, Buffer, BufferData, Condition, Expr, Function, Parameter, Step, Variable, VariableData, Work,
};
use ferrion_ir::{DType, EntityRef, Error, Location, Number};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyTuple};
use std::cell::RefCell;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Program>()?;
    module.add_function(wrap_pyfunction!(observe_launches, module)?)
}

thread_local! {
    /// Is told of each launch on this thread, and says whether it has taken that over.
    static OBSERVER: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

/// Sets this thread's observer, and gives the one before.
#[pyfunction]
fn observe_launches(observer: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
    OBSERVER.replace(observer)
}

#[inline]
pub fn is_observed() -> bool {
    OBSERVER.with_borrow(Option::is_some)
}

/// Whether a recorder has taken this launch over.
#[inline]
pub fn is_taken_over(
    trace: &Py<PyAny>,
    executable: &Arc<ferrion_runtime::Executable>,
    inputs: &Bound<'_, PyTuple>,
) -> PyResult<bool> {
    let py = inputs.py();
    match OBSERVER.with_borrow(|observer| observer.as_ref().map(|observer| observer.clone_ref(py))) {
        Some(observer) => observer.call1(py, (trace, Executable(executable.clone()), inputs))?.is_truthy(py),
        None => Ok(false),
    }
}

#[pyclass(frozen, module = "ferrion._native")]
pub struct Program(pub ir::Program);

type Value<'py> = Bound<'py, PyAny>;
/// A buffer, a dtype, an offset, sizes and strides.
pub type View<'py> = (usize, String, Value<'py>, Vec<Value<'py>>, Vec<Value<'py>>);
pub type Place = Option<(String, u32, u32, String)>;

#[derive(FromPyObject)]
enum Lowered<'py> {
    #[pyo3(transparent)]
    Allocate(usize),
    Fill(View<'py>, Value<'py>),
    Launch(Bound<'py, IrKernel>, Vec<View<'py>>, Vec<Value<'py>>),
    Opaque(String, Vec<View<'py>>, Vec<usize>, Vec<View<'py>>),
}

#[derive(FromPyObject)]
enum Given<'py> {
    #[pyo3(transparent)]
    Tensor(View<'py>),
    Number(String, usize),
}

#[pymethods]
impl Program {
    #[new]
    fn new(
        name: String,
        variables: Vec<(String, String)>,
        buffers: Vec<(String, Value<'_>, bool)>,
        parameters: Vec<(String, Given<'_>)>,
        conditions: Vec<(Value<'_>, Place)>,
        steps: Vec<(Lowered<'_>, Place)>,
        results: Vec<View<'_>>,
    ) -> PyResult<Program> {
        let mut program = ir::Program { name, results: views(results)?, ..ir::Program::default() };
        for (name, kind) in variables {
            program.variables.push(VariableData { name, dtype: dtype(&kind)? });
        }
        for (name, bytes, is_given) in buffers {
            program.buffers.push(BufferData { name, bytes: expr(&bytes)?, is_given });
        }
        for (name, given) in parameters {
            let parameter = match given {
                Given::Tensor(tensor) => Parameter::Tensor(view(tensor)?),
                Given::Number(_variable, index) => Parameter::Number(Variable::new(index)),
            };
            program.parameters.push((name, parameter));
        }
        for (holds, place) in conditions {
            program.conditions.push(Condition { holds: expr(&holds)?, location: location(place) });
        }
        for (lowered, place) in steps {
            let work = work(lowered, &mut program)?;
            program.steps.push(Step { work, location: location(place) });
        }
        program.verify().map_err(raise)?;
        Ok(Program(program))
    }

    /// Reads what [`Program::with_lines`] gave.
    #[staticmethod]
    fn parse(text: &str) -> PyResult<Program> {
        ir::parse(text).map(Program).map_err(raise)
    }

    /// Its text, with the users' lines in its kernels.
    fn with_lines(&self) -> String {
        format!("{:#}", self.0)
    }

    #[getter]
    fn kernel_names(&self) -> Vec<&str> {
        self.0.kernels.iter().map(|kernel| kernel.name.as_str()).collect()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

fn work(lowered: Lowered<'_>, program: &mut ir::Program) -> PyResult<Work> {
    Ok(match lowered {
        Lowered::Allocate(index) => {
            let buffer = Buffer::new(index);
            Work::Allocate { buffer, bytes: known(program.buffers.get(buffer), "buffer")?.bytes.clone() }
        }
        Lowered::Fill(tensor, value) => Work::Fill { view: view(tensor)?, value: expr(&value)? },
        Lowered::Launch(kernel, tensors, scalars) => {
            program.kernels.push(kernel.get().0.clone());
            let kernel = program.kernels.len() - 1;
            Work::Launch { kernel, tensors: views(tensors)?, scalars: exprs(&scalars)? }
        }
        Lowered::Opaque(name, operands, written, results) => {
            Work::Opaque { name, operands: views(operands)?, written, results: views(results)? }
        }
    })
}

fn view((buffer, kind, offset, sizes, strides): View<'_>) -> PyResult<ir::View> {
    let (buffer, dtype, offset) = (Buffer::new(buffer), dtype(&kind)?, expr(&offset)?);
    Ok(ir::View { buffer, dtype, offset, sizes: exprs(&sizes)?, strides: exprs(&strides)? })
}

pub fn views(all: Vec<View<'_>>) -> PyResult<Vec<ir::View>> {
    all.into_iter().map(view).collect()
}

/// A number, `("variable", index)` or `(function, *operands)`.
pub fn expr(value: &Value<'_>) -> PyResult<Expr> {
    if let Ok(tuple) = value.cast::<PyTuple>() {
        let name: String = tuple.get_item(0)?.extract()?;
        if name == "variable" {
            return Ok(Expr::Variable(Variable::new(tuple.get_item(1)?.extract()?)));
        }
        let operands: Vec<_> = tuple.iter().skip(1).collect();
        Ok(Expr::Apply(known(Function::from_name(&name), "function")?, exprs(&operands)?))
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Ok(Expr::Number(Number::from_bool(flag.is_true())))
    } else if let Ok(float) = value.cast::<PyFloat>() {
        Ok(Expr::Number(Number::from_float(DType::F64, float.value())))
    } else {
        value.extract::<i64>().map(Expr::from)
    }
}

pub fn exprs(values: &[Value<'_>]) -> PyResult<Vec<Expr>> {
    values.iter().map(expr).collect()
}

pub fn dtype(name: &str) -> PyResult<DType> {
    known(DType::from_name(name), "dtype")
}

pub fn location(place: Place) -> Location {
    place.map_or_else(Location::default, |(file, line, column, text)| Location { file, line, column, text })
}

pub fn known<T>(found: Option<T>, what: &str) -> PyResult<T> {
    found.ok_or_else(|| raise(Error::internal(format!("a recording names an unknown {what}"))))
}
