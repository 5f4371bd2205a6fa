//! Derivatives of traced kernels, as plain Python data. `_native/derive.pyi` describes it.

use crate::{IrKernel, raise};
use ferrion_ir::program::Expr;
use ferrion_ir::{DType, EntityRef, Error, Kernel, Tensor};
use ferrion_opt::BlockSizes;
use ferrion_opt::derive::{self, Gradient, Group, Layout, Request, Slot};
use ferrion_runtime::without_panic;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::sync::Arc;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Derivative>()?;
    module.add_class::<Backward>()?;
    module.add_function(wrap_pyfunction!(tangent, module)?)?;
    module.add_function(wrap_pyfunction!(batched, module)?)
}

type Object = Py<PyAny>;
type Groups = Vec<(Vec<usize>, bool, String)>;
type Scratch = (String, &'static str, Vec<Object>, Vec<Object>, Object, Option<(String, u32, u32, String)>);
type Step = (Py<IrKernel>, Vec<(&'static str, usize, usize)>, Vec<Object>);

#[pyclass(frozen, module = "ferrion._native")]
struct Derivative(derive::Derivative);

#[pyclass(frozen, get_all, module = "ferrion._native")]
struct Backward {
    scratch: Object,
    shadows: Object,
    steps: Object,
    gradients: Object,
}

#[pymethods]
impl Derivative {
    #[new]
    #[pyo3(signature = (kernel, block_sizes, groups, *, multiprocessors, deterministic, differentiable = false))]
    fn new(
        kernel: &IrKernel,
        block_sizes: BlockSizes,
        groups: Groups,
        multiprocessors: u32,
        deterministic: bool,
        differentiable: bool,
    ) -> PyResult<Self> {
        let request =
            Request { multiprocessors, deterministic, differentiable, ..request(block_sizes, groups)? };
        without_panic(|| derive::Derivative::new(&whole(kernel), request)).map(Derivative).map_err(raise)
    }

    #[getter]
    fn forward(&self, py: Python<'_>) -> PyResult<Option<Step>> {
        Ok(steps(py, self.0.forward.as_slice())?.pop())
    }

    #[getter]
    fn saved(&self, py: Python<'_>) -> PyResult<Vec<Scratch>> {
        scratch(py, &self.0.saved)
    }

    #[getter]
    fn reads(&self) -> Vec<usize> {
        self.0.reads.iter().map(|tensor| tensor.index()).collect()
    }

    #[getter]
    fn inputs(&self) -> Vec<usize> {
        self.0.inputs().iter().map(|tensor| tensor.index()).collect()
    }

    fn backward(&self, py: Python<'_>, seeded: Vec<bool>) -> PyResult<Backward> {
        let backward = without_panic(|| self.0.backward(&seeded)).map_err(raise)?;
        let shadow = |it: &derive::Shadow| {
            Ok((it.group, it.zeroed.as_ref().map_or("seed".into_py_any(py), |it| expr(py, it))?))
        };
        let gradient = |gradient: &Gradient| match gradient {
            Gradient::None => Ok(py.None()),
            Gradient::Seed => "seed".into_py_any(py),
            Gradient::Shadow(shadow) => shadow.into_py_any(py),
        };
        Ok(Backward {
            scratch: scratch(py, &backward.scratch)?.into_py_any(py)?,
            shadows: backward.shadows.iter().map(shadow).collect::<PyResult<Vec<_>>>()?.into_py_any(py)?,
            steps: steps(py, &backward.steps)?.into_py_any(py)?,
            gradients: backward
                .gradients
                .iter()
                .map(gradient)
                .collect::<PyResult<Vec<_>>>()?
                .into_py_any(py)?,
        })
    }
}

#[pyfunction]
fn tangent(py: Python<'_>, kernel: &IrKernel, block_sizes: BlockSizes, groups: Groups) -> PyResult<Step> {
    let request = request(block_sizes, groups)?;
    let step = without_panic(|| derive::tangent(&whole(kernel), &request)).map_err(raise)?;
    Ok(steps(py, &[step])?.remove(0))
}

#[pyfunction]
fn batched(kernel: &IrKernel, block_sizes: BlockSizes, strides: Vec<Option<i64>>) -> PyResult<IrKernel> {
    let batched = without_panic(|| derive::batched(&whole(kernel), &block_sizes, &strides)).map_err(raise)?;
    Ok(IrKernel(Arc::new(batched.clone().expanded()), batched, kernel.2.clone()))
}

fn whole(kernel: &IrKernel) -> Kernel {
    derive::as_judged(&kernel.1, &kernel.0)
}

fn request(block_sizes: BlockSizes, groups: Groups) -> PyResult<Request> {
    let group = |(members, is_wanted, layout): (Vec<usize>, bool, String)| {
        let layout = match &*layout {
            "whole" => Layout::Whole,
            "part" => Layout::Part,
            "contiguous" => Layout::Contiguous,
            _ => return Err(raise(Error::internal(format!("`{layout}` is no layout of a gradient")))),
        };
        Ok(Group { members: members.into_iter().map(Tensor::new).collect(), is_wanted, layout })
    };
    Ok(Request {
        groups: groups.into_iter().map(group).collect::<PyResult<_>>()?,
        block_sizes,
        ..Request::default()
    })
}

fn expr(py: Python<'_>, own: &Expr) -> PyResult<Object> {
    match own {
        Expr::Number(number) if number.dtype() == DType::Bool => number.as_bool().into_py_any(py),
        Expr::Number(number) if number.dtype().is_float() => number.as_float().into_py_any(py),
        Expr::Number(number) => (number.as_int() as i64).into_py_any(py),
        Expr::Variable(variable) => ("variable", variable.index()).into_py_any(py),
        Expr::Apply(function, operands) => {
            let items = [function.name().into_py_any(py)?].into_iter().chain(exprs(py, operands)?);
            PyTuple::new(py, Vec::from_iter(items))?.into_py_any(py)
        }
    }
}

fn exprs(py: Python<'_>, all: &[Expr]) -> PyResult<Vec<Object>> {
    all.iter().map(|each| expr(py, each)).collect()
}

fn scratch(py: Python<'_>, all: &[derive::Scratch]) -> PyResult<Vec<Scratch>> {
    let one = |it: &derive::Scratch| {
        let tape_of = it.tape_of.clone().map(|at| (at.file, at.line, at.column, at.text));
        Ok((
            it.name.clone(),
            it.dtype.name(),
            exprs(py, &it.sizes)?,
            exprs(py, &it.strides)?,
            expr(py, &it.zeroed)?,
            tape_of,
        ))
    };
    all.iter().map(one).collect()
}

fn steps(py: Python<'_>, all: &[derive::Step]) -> PyResult<Vec<Step>> {
    let mut found = Vec::<Step>::new();
    for step in all {
        let slot = |slot: &Slot| match *slot {
            Slot::Primal(tensor) => ("primal", 0, tensor.index()),
            Slot::Seed(tensor) => ("seed", 0, tensor.index()),
            Slot::Shadow(buffer, tensor) => ("shadow", buffer, tensor.index()),
            Slot::Saved(buffer) => ("saved", buffer, 0),
            Slot::Scratch(buffer) => ("scratch", buffer, 0),
        };
        let kernel =
            match found.iter().zip(all).find(|(_, earlier)| Arc::ptr_eq(&earlier.kernel, &step.kernel)) {
                Some(((kernel, ..), _)) => kernel.clone_ref(py),
                None => Py::new(
                    py,
                    IrKernel(Arc::new((*step.kernel).clone().expanded()), (*step.kernel).clone(), None),
                )?,
            };
        found.push((kernel, step.tensors.iter().map(slot).collect(), exprs(py, &step.scalars)?));
    }
    Ok(found)
}
