//! Cuts a slice axis into a loop over chunks, so that no block holds a whole row.
//!
//! A value is *wide* if it has the axis. Wide values are never kept: each loop computes the ones that it
//! needs again, a chunk at a time. The loops exist for the *sinks*, which are the reductions and dots along
//! the axis and the writes of wide values. A softmax becomes three loops: the maximum, the sum and the store.

mod emit;
mod gathers;
mod order;
mod outline;
mod squares;

pub use gathers::without_long_gathers;
pub use squares::chunk_square_dots;

use super::remove_dead_code;
use ferrion_ir::{Axis, Kernel, Op, SymbolDef};
use outline::Outline;

/// How many lanes a slice axis has; `None` for any other axis.
pub fn slice_length(kernel: &Kernel, axis: Axis) -> Option<u64> {
    match axis {
        Axis::Fixed(length) => Some(length).filter(|&length| length > 1),
        Axis::Symbol(symbol) => match kernel.symbols[symbol] {
            SymbolDef::Covering { capacity, .. } => Some(capacity),
            _ => None,
        },
    }
}

/// The slice axes of an unspecialised kernel that [`roll`] can cut, in order of first use. As in a config's
/// `reduction_loops`, those of a dot are left out.
pub fn rollable_axes(kernel: &Kernel) -> Vec<Axis> {
    cuttable_axes(kernel, false)
}

/// The slice axes of dots that [`roll`] can cut, for operands that would not fit otherwise.
pub fn rollable_dot_axes(kernel: &Kernel) -> Vec<Axis> {
    cuttable_axes(kernel, true)
}

fn cuttable_axes(kernel: &Kernel, of_dots: bool) -> Vec<Axis> {
    let kernel = remove_dead_code(kernel.clone());
    let (mut axes, mut dot_axes) = (Vec::new(), Vec::new());
    for data in kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]) {
        if let Op::Dot { lhs, rhs, .. } = data.op {
            dot_axes.extend([lhs, rhs].iter().flat_map(|&operand| kernel.ty(operand).axes.clone()));
        }
        for &axis in data.results.iter().flat_map(|&result| &kernel.ty(result).axes) {
            if slice_length(&kernel, axis).is_some() && !axes.contains(&axis) {
                axes.push(axis);
            }
        }
    }
    axes.retain(|&axis| dot_axes.contains(&axis) == of_dots && Outline::of(&kernel, axis).is_some());
    axes
}

/// Cuts `axis` of an unspecialised kernel into chunks of `chunk` lanes, which get a new `Given` symbol.
/// It gives `None` if the axis cannot be cut, or if one chunk would hold it.
pub fn roll(kernel: &Kernel, axis: Axis, chunk: u64) -> Option<Kernel> {
    cut(kernel, axis, slice_length(kernel, axis)?, chunk)
}

/// The same for any axis, whose `length` the caller has settled.
pub(super) fn cut(kernel: &Kernel, axis: Axis, length: u64, chunk: u64) -> Option<Kernel> {
    (1..length).contains(&chunk).then_some(())?;
    let kernel = remove_dead_code(kernel.clone());
    Some(emit::emit(&Outline::of(&kernel, axis)?, length, chunk))
}

/// Rolls each of [`rollable_axes`] that has a chunk in `chunks`, as [`crate::Schedule::reduction_loops`] lists them.
pub fn roll_all(kernel: &Kernel, chunks: &[Option<u64>]) -> Kernel {
    let axes = if chunks.iter().any(Option::is_some) { rollable_axes(kernel) } else { Vec::new() };
    axes.into_iter().zip(chunks).fold(kernel.clone(), |kernel, (axis, chunk)| {
        chunk.and_then(|chunk| roll(&kernel, axis, chunk)).unwrap_or(kernel)
    })
}
