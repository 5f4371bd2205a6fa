//! Gives a kernel that reads a long slice whole, as in `x[tile, :]`, the loops to split.

use crate::passes::{roll, rollable_axes, rollable_dot_axes, slice_length};
use crate::{BlockSizes, Schedule};
use ferrion_ir::{Axis, Kernel, Op, Type};

/// The lanes of a turn's largest block, which leave room for several programs on a multiprocessor.
const CHUNK_LANES: u64 = 1 << 12;
const LEAST_CHUNK: u64 = 16;
/// A cache line of 16-bit numbers.
const DOT_CHUNK: u64 = 64;

#[derive(Clone, Copy)]
pub struct Slice {
    pub axis: Axis,
    pub length: u64,
    /// In a schedule's `reduction_loops`; the slices of dots have none.
    position: Option<usize>,
}

impl Slice {
    /// The longest one that can be cut, unless the kernel has loops of its own that do not just give longer blocks.
    pub fn of(kernel: &Kernel) -> Option<Slice> {
        let loops = kernel.regions[kernel.body].insts.iter().map(|&inst| &kernel.insts[inst]);
        let loops = Vec::from_iter(loops.filter(|data| matches!(data.op, Op::For { .. })));
        let is_long = |axis: &Axis| slice_length(kernel, *axis) > Some(CHUNK_LANES);
        if !loops
            .iter()
            .all(|data| data.results.iter().any(|&result| kernel.ty(result).axes.iter().any(is_long)))
        {
            return None;
        }
        let plain =
            rollable_axes(kernel).into_iter().enumerate().map(|(position, axis)| (Some(position), axis));
        let all = plain.chain(rollable_dot_axes(kernel).into_iter().map(|axis| (None, axis)));
        all.filter(|(_, axis)| {
            loops.iter().all(|data| data.results.iter().all(|&it| kernel.ty(it).axes.contains(axis)))
        })
        .filter_map(|(position, axis)| Some(Slice { axis, length: slice_length(kernel, axis)?, position }))
        .max_by_key(|slice| slice.length)
    }

    /// The length of a turn: the schedule's, or else one that gives each part a turn.
    pub fn chunk(&self, kernel: &Kernel, schedule: &Schedule) -> u64 {
        let each = 1 << (self.length / u64::from(schedule.loop_parts.unwrap_or(1))).max(1).ilog2();
        let Some(position) = self.position else { return DOT_CHUNK.min(each) };
        let usual =
            || (CHUNK_LANES / lanes_across(kernel, &schedule.block_sizes, self.axis)).max(LEAST_CHUNK);
        schedule.reduction_loops.get(position).copied().flatten().unwrap_or_else(|| usual().min(each))
    }

    pub fn looped(&self, kernel: &Kernel, chunk: u64) -> Option<Kernel> {
        roll(kernel, self.axis, chunk)
    }
}

pub(super) fn length(kernel: &Kernel, sizes: &BlockSizes, axis: Axis) -> Option<u64> {
    match axis {
        Axis::Fixed(length) => Some(length),
        Axis::Symbol(symbol) => Some(kernel.symbol_lengths(&|site| sizes.get(&site).copied()).ok()?[symbol]),
    }
}

/// The padded lanes and the type of the largest block that has `axis`.
pub(super) fn largest_result<'a>(
    kernel: &'a Kernel,
    sizes: &BlockSizes,
    axis: Axis,
) -> Option<(u64, &'a Type)> {
    let lengths = kernel.symbol_lengths(&|site| sizes.get(&site).copied()).ok()?;
    let padded = |axis: &Axis| match *axis {
        Axis::Fixed(length) => length.next_power_of_two(),
        Axis::Symbol(symbol) => lengths[symbol].next_power_of_two(),
    };
    let results = kernel.walk(kernel.body).into_iter().flat_map(|inst| &kernel.insts[inst].results);
    let types = results.map(|&result| kernel.ty(result)).filter(|ty| ty.axes.contains(&axis));
    types.map(|ty| (ty.axes.iter().map(padded).fold(1, u64::saturating_mul), ty)).max_by_key(|found| found.0)
}

/// The lanes of that block for each of the axis's own.
pub(super) fn lanes_across(kernel: &Kernel, sizes: &BlockSizes, axis: Axis) -> u64 {
    let found = largest_result(kernel, sizes, axis).zip(length(kernel, sizes, axis));
    found.map_or(1, |((lanes, _), length)| (lanes / length.next_power_of_two()).max(1))
}
