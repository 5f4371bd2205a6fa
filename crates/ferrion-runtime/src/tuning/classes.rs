//! Classes of sizes. Code for dynamic shapes is right for all sizes, but one config suits only those of a class.

use ferrion_ir::{Kernel, Op, Scalar, Size, Value};
use std::collections::BTreeSet;

/// Calls whose tensors all have fewer elements than this are of one class.
pub const LARGE: u64 = 1 << 16;

/// The class of one size: those up to the same power of two.
#[inline]
pub fn size_class(size: i64) -> u32 {
    u64::BITS - (size.max(1) as u64 - 1).leading_zeros()
}

/// The parameters that are a tensor's size, or that end a loop.
pub fn size_parameters(kernel: &Kernel) -> Vec<Scalar> {
    fn parameter(kernel: &Kernel, value: Value) -> Option<Size> {
        match *kernel.op(value)? {
            Op::Param(scalar) => Some(Size::Param(scalar)),
            Op::Cast(source) => parameter(kernel, source),
            _ => None,
        }
    }
    let ends = kernel.walk(kernel.body).into_iter().filter_map(|inst| match kernel.insts[inst].op {
        Op::For { end, .. } => parameter(kernel, end),
        _ => None,
    });
    let sizes = kernel.tensors.values().flat_map(|tensor| tensor.sizes.iter().copied());
    let all = sizes.chain(kernel.grid.iter().map(|dim| dim.end)).chain(ends);
    let scalars = all.filter_map(|size| if let Size::Param(scalar) = size { Some(scalar) } else { None });
    BTreeSet::from_iter(scalars).into_iter().collect()
}

/// The class of the call that `kernel` was traced in.
pub fn traced_class(kernel: &Kernel) -> Vec<u32> {
    let example = |size: Size| kernel.example(size).unwrap_or(1);
    let elements =
        |sizes: &[Size]| sizes.iter().fold(1u64, |all, &size| all.saturating_mul(example(size) as u64));
    let is_large = kernel.tensors.values().any(|tensor| elements(&tensor.sizes) >= LARGE);
    let class = |scalar| size_class(example(Size::Param(scalar)));
    size_parameters(kernel).into_iter().filter(|_| is_large).map(class).collect()
}
