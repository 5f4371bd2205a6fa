//! What a trace asks about its tensors and its kernel, to state a signature and guards.

use crate::IrKernel;
use ferrion_ir::{DType, Op};
use ferrion_runtime::{Device, TensorArgument, facts};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<TensorFacts>()?;
    module.add_function(wrap_pyfunction!(alias_sets, module)?)?;
    module.add_function(wrap_pyfunction!(has_float32_product, module)?)?;
    module.add_function(wrap_pyfunction!(vector_multiples, module)?)
}

#[pyclass(frozen, get_all, module = "ferrion._native")]
struct TensorFacts {
    start: u64,
    stop: u64,
    alignment: u32,
    is_wide: bool,
    needs_wide_indices: bool,
}

#[pymethods]
impl TensorFacts {
    #[new]
    fn new(address: u64, is_cpu: bool, element_bytes: u32, sizes: Vec<i64>, strides: Vec<i64>) -> Self {
        // Only the size of the dtype matters, and none that kernels can use is larger than these.
        let dtype =
            [DType::U8, DType::U16, DType::U32].into_iter().find(|each| each.bytes() == element_bytes);
        let tensor = TensorArgument {
            address,
            device: if is_cpu { Device::Cpu } else { Device::Cuda(0) },
            dtype: dtype.unwrap_or(DType::U64),
            sizes: sizes.into(),
            strides: strides.into(),
        };
        TensorFacts {
            start: address,
            stop: tensor.bytes().end,
            alignment: tensor.alignment(),
            is_wide: tensor.is_wide(),
            needs_wide_indices: tensor.needs_wide_indices(),
        }
    }
}

#[pyfunction]
fn alias_sets(tensors: Vec<PyRef<'_, TensorFacts>>) -> Vec<u32> {
    facts::alias_sets(&Vec::from_iter(tensors.iter().map(|tensor| tensor.start..tensor.stop)))
}

#[pyfunction]
fn vector_multiples(element_bytes: u32) -> (u32, u32) {
    facts::vector_multiples(element_bytes).into()
}

/// Whether the precision that `kernel` was traced with has a bearing on it.
#[pyfunction]
fn has_float32_product(kernel: &IrKernel) -> bool {
    let kernel = &kernel.0;
    let is_one =
        |inst| matches!(kernel.insts[inst].op, Op::Dot { lhs, .. } if kernel.dtype(lhs) == DType::F32);
    kernel.walk(kernel.body).into_iter().any(is_one)
}
