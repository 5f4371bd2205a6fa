//! Cuts a slice axis into a loop over chunks, so that no block holds a whole row.
//!
//! A value is *wide* if it has the axis. Wide values are never kept: each loop computes the ones that it
//! needs again, a chunk at a time. The loops exist for the *sinks*, which are the reductions along the axis
//! and the writes of wide values. A softmax becomes three loops: the maximum, the sum and the store.

mod emit;
mod order;
mod plan;

use super::remove_dead_code;
use ferrion_ir::{Axis, Kernel, SymbolDef};
use plan::Plan;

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

/// The slice axes of an unspecialised kernel that [`roll`] can cut, in order of first use.
pub fn rollable_axes(kernel: &Kernel) -> Vec<Axis> {
    let kernel = remove_dead_code(kernel.clone());
    let mut axes = Vec::new();
    for &result in kernel.walk(kernel.body).into_iter().flat_map(|inst| &kernel.insts[inst].results) {
        for &axis in &kernel.ty(result).axes {
            if slice_length(&kernel, axis).is_some() && !axes.contains(&axis) {
                axes.push(axis);
            }
        }
    }
    axes.retain(|&axis| Plan::of(&kernel, axis).is_some());
    axes
}

/// Cuts `axis` of an unspecialised kernel into chunks of `chunk` lanes, which get a new `Given` symbol.
/// It gives `None` if the axis cannot be cut, or if one chunk would hold it.
pub fn roll(kernel: &Kernel, axis: Axis, chunk: u64) -> Option<Kernel> {
    let length = slice_length(kernel, axis).filter(|&length| (1..length).contains(&chunk))?;
    let kernel = remove_dead_code(kernel.clone());
    Some(emit::emit(&Plan::of(&kernel, axis)?, length, chunk))
}

/// Rolls each of [`rollable_axes`] that has a chunk in `chunks`, as [`crate::Schedule::reduction_loops`] lists them.
pub fn roll_all(kernel: &Kernel, chunks: &[Option<u64>]) -> Kernel {
    let axes = if chunks.iter().any(Option::is_some) { rollable_axes(kernel) } else { Vec::new() };
    axes.into_iter().zip(chunks).fold(kernel.clone(), |kernel, (axis, chunk)| {
        chunk.and_then(|chunk| roll(&kernel, axis, chunk)).unwrap_or(kernel)
    })
}
