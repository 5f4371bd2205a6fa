//! The rewrites of the tile IR in words, for `ferrion explain`. `decide/remarks.rs` has those of the lowering.

use super::choices::Choices;
use super::transform::can_skew;
use super::{Feature, Target};
use crate::{Remark, Schedule};
use ferrion_ir::{Axis, Inst, Kernel, Op};
use ferrion_opt::passes::{rollable_axes, slice_length};

/// For each axis that is reduced, whether it stays whole. `chunks` is what the traced `kernel` is rolled by.
pub fn of_rows(
    kernel: &Kernel,
    schedule: &Schedule,
    chunks: &[Option<u64>],
    choices: &Choices,
) -> Vec<Remark> {
    let remark = |(position, axis): (usize, Axis)| {
        let reduction = kernel.walk(kernel.body).into_iter().find(|&inst| {
            matches!(&kernel.insts[inst].op, Op::Reduce { inputs, dim, .. } if kernel.ty(inputs[0]).axes[*dim] == axis)
        })?;
        let length = slice_length(kernel, axis)?;
        let verdict = match chunks[position].filter(|&chunk| chunk < length) {
            None if choices.team > 1 => {
                (true, format!("rows of {length} are read once, by a cluster of {} blocks", choices.team))
            }
            None => (true, format!("rows of {length} are read once")),
            Some(chunk) => {
                let cause = match schedule.reduction_loops.get(position) {
                    Some(Some(_)) => "reduction_loops says so",
                    _ => "the block would not fit in registers",
                };
                (false, format!("rows of {length} are read once per pass, in chunks of {chunk}: {cause}"))
            }
        };
        Some(Remark::on(kernel, reduction, verdict))
    };
    let axes = if chunks.is_empty() { Vec::new() } else { rollable_axes(kernel) };
    axes.into_iter().enumerate().filter_map(remark).collect()
}

/// The loops whose turns are dealt to all blocks, and for each loop with several dots, whether it will be skewed.
pub fn of_loops(kernel: &Kernel, choices: &Choices, target: &Target) -> Vec<Remark> {
    let remark = |inst: Inst| {
        let Op::For { body, .. } = kernel.insts[inst].op else { return None };
        let dots = kernel.regions[body]
            .insts
            .iter()
            .filter(|&&inst| matches!(kernel.insts[inst].op, Op::Dot { .. }));
        let last = *dots.skip(1).last()?;
        let missed = |cause: &str| (false, format!("the loop's dots wait for each other: {cause}"));
        let verdict = match () {
            () if !can_skew(kernel, inst) => missed(
                "to be skewed, it must have no store, branch or inner loop, and its last dot must add to a \
                 carried sum what it makes of the one before",
            ),
            () if !choices.skew => missed("skewing needs wgmma and gpu_skew=1"),
            () => (true, "the loop is skewed: this dot runs under the next turn's elementwise work".into()),
        };
        Some(Remark::on(kernel, last, verdict))
    };
    let dealt = choices.nest.iter().flat_map(|nest| &nest.loops).map(|&inst| {
        Remark::on(
            kernel,
            inst,
            (true, "the loop's turns are dealt to the blocks of one persistent grid".into()),
        )
    });
    let loops = kernel.walk(kernel.body).into_iter().filter(|_| target.has(Feature::Wgmma));
    dealt.chain(loops.filter_map(remark)).collect()
}
