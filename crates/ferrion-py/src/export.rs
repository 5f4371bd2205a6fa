//! Hands `ferrion._export`'s description of a function to the runtime, which writes it as C.

use crate::backend::Executable;
use crate::{IrKernel, raise};
use ferrion_ir::{DType, Error, Number};
use ferrion_runtime::export::{self, Function, Layout, Parameter, Place, Scalar};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(free_scalars, module)?)?;
    module.add_function(wrap_pyfunction!(export_files, module)?)
}

#[pyfunction]
fn free_scalars(kernel: &IrKernel) -> Vec<usize> {
    export::free_scalars(&kernel.0)
}

/// A parameter's position, or `None` for the workspace, and an offset in bytes.
type Address = (Option<usize>, u64);
/// A name, a dtype, and for a tensor its sizes, strides and bytes.
type Described = (String, String, Option<(Vec<i64>, Vec<i64>, u64)>);

#[derive(FromPyObject)]
enum Step<'py> {
    Zero(Address, u64),
    Launch(
        Bound<'py, IrKernel>,
        Bound<'py, Executable>,
        Vec<Address>,
        Vec<(Bound<'py, PyAny>, Option<usize>)>,
    ),
}

/// The header, the source, its extension and the command that builds it.
#[pyfunction]
fn export_files(
    name: String,
    notes: Vec<String>,
    parameters: Vec<Described>,
    workspace_bytes: u64,
    steps: Vec<Step<'_>>,
) -> PyResult<(String, String, &'static str, Vec<String>)> {
    let parameters = parameters.into_iter().map(parameter).collect::<PyResult<_>>()?;
    let steps = steps.into_iter().map(step).collect::<PyResult<_>>()?;
    let files = Function { name, notes, parameters, workspace_bytes, steps }.files().map_err(raise)?;
    Ok((files.header, files.source, files.extension, files.command))
}

fn parameter((name, dtype, layout): Described) -> PyResult<Parameter> {
    let dtype = DType::from_name(&dtype).ok_or_else(|| raise(Error::internal("a parameter has no dtype")))?;
    Ok(Parameter {
        name,
        dtype,
        layout: layout.map(|(sizes, strides, bytes)| Layout { sizes, strides, bytes }),
    })
}

fn step(step: Step<'_>) -> PyResult<export::Step> {
    let place = |(parameter, offset)| Place { parameter, offset };
    Ok(match step {
        Step::Zero(address, bytes) => export::Step::Zero { place: place(address), bytes },
        Step::Launch(kernel, executable, tensors, scalars) => {
            let kernel = kernel.get().0.clone();
            let scalars = scalars.iter().zip(kernel.scalars.values()).map(|((value, parameter), facts)| {
                let number = match facts.dtype {
                    dtype if dtype.is_float() => Number::from_float(dtype, value.extract()?),
                    dtype => Number::from_int(dtype, value.extract::<i64>()?.into()),
                };
                Ok(Scalar { bits: number.bits(), parameter: *parameter })
            });
            export::Step::Launch(export::Launch {
                scalars: scalars.collect::<PyResult<_>>()?,
                tensors: tensors.into_iter().map(place).collect(),
                executable: executable.get().0.clone(),
                kernel,
            })
        }
    })
}
