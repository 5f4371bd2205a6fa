//! The whole pipeline, from a traced kernel to CUDA source.

use super::choices::{Choices, team};
use super::decide::Context;
use super::lower::{Lowered, lower};
use super::print::{Declaration, print};
use super::transform::{
    carry_updates, cover_dots, flatten, legalise, lift_loads, linearise, sink_below_dots, skew,
    skip_zero_adds, split_sum, trim_scores, widen_loops,
};
use super::{Compiled, Target, remarks, stretch};
use crate::{Remark, Schedule};
use ferrion_ir::{Axis, Error, ErrorKind, Kernel, Op, Result};
use ferrion_opt::Stages;
use ferrion_opt::passes::{
    chunk_square_dots, cut, pad, prepare, remove_dead_code, roll, roll_all, rollable_axes, rollable_dot_axes,
    simplify, slice_length,
};

/// A block with more lanes than this would not stay in one multiprocessor's registers, so its rows are looped over.
pub const RESIDENT_LANES: u64 = 1 << 15;
const CHUNK_LANES: u64 = 1 << 13;
pub const SHORT_DOT_AXIS: u64 = 256;
const LONGEST_DOT_AXIS: u64 = 512;
const DOT_CHUNK: u64 = 64;
/// The shared memory that whole operands must leave for a tile of the other.
const LEAST_TILE_BYTES: u32 = 8192;
/// Far past the 255 registers that a thread has: such a kernel would be slow, and slow to compile.
const MOST_LANES_PER_THREAD: u64 = 1024;

pub fn compile(
    kernel: &Kernel,
    schedule: &Schedule,
    target: &Target,
    stages: &mut Stages,
) -> Result<Compiled> {
    run_passes(kernel, schedule, target, stages).map_err(|error| error.at(&kernel.locations[kernel.loc]))
}

/// The passes that fix the block sizes and leave only what a GPU can do. It gives each rollable axis's chunk too.
pub(crate) fn legal_tiles(
    kernel: &Kernel,
    schedule: &Schedule,
    target: &Target,
    stages: &mut Stages,
) -> Result<(Kernel, Vec<Option<u64>>)> {
    let schedule = &Schedule { block_sizes: stretch::tile_lengths(kernel, schedule), ..schedule.clone() };
    let chunks = chunks(kernel, schedule, team(kernel, schedule, target))?;
    let rolled = roll_large_dots(roll_long_dots(roll_all(kernel, &chunks), target), schedule, target)?;
    let mut tiles = stages.after("roll", rolled)?;
    tiles = stages.after("prepare", prepare(&tiles, schedule)?)?;
    tiles = stages.after("skip_zero_adds", skip_zero_adds(tiles))?;
    let lengths = stretch::lengths_to_cut(&tiles, target);
    tiles = stages.after("cut", cut(tiles, lengths))?;
    tiles = stages.after("pad", pad(&tiles))?;
    Ok((stages.after("legalise", legalise(&tiles, target))?, chunks))
}

fn run_passes(
    kernel: &Kernel,
    schedule: &Schedule,
    target: &Target,
    stages: &mut Stages,
) -> Result<Compiled> {
    kernel.require_no_snippet()?;
    let (mut tiles, chunks) = legal_tiles(kernel, schedule, target, stages)?;
    let grid = tiles.grid.clone();
    tiles = stages.after("trim_scores", trim_scores(tiles))?;
    tiles = stages.after("flatten", flatten(tiles))?;
    let mut choices = Choices::new(&tiles, schedule, target)?;
    let mut remarks = Vec::new();
    if let Some((wide, of_loops)) = widen_loops(&Context::new(&tiles, target, &choices)) {
        (tiles, remarks) = (stages.after("widen_loops", wide)?, of_loops);
    }
    check_sizes(&tiles, &choices)?;
    tiles = stages.after("lift_loads", lift_loads(&Context::new(&tiles, target, &choices)))?;
    choices = choices.dealing_turns(&tiles, schedule, target);
    if choices.roles.wgmma {
        tiles = stages.after("sink", sink_below_dots(tiles))?;
    }
    remarks.extend(remarks::of_rows(kernel, schedule, &chunks, &choices));
    remarks.extend(remarks::of_loops(&tiles, &choices, target));
    tiles = stages.after("linearise", linearise(&tiles, &choices))?;
    if choices.skew {
        tiles = stages.after("skew", skew(&tiles))?;
        tiles = stages.after("cover_dots", cover_dots(tiles))?;
    }
    tiles = stages.after("simplify", simplify(&tiles))?;
    tiles = stages.after("carry_updates", carry_updates(tiles, target, &choices, &mut remarks))?;
    match (choices.split > 1).then(|| split_sum(&tiles, choices.split)).flatten() {
        Some(split) => tiles = stages.after("split_sum", split)?,
        None => choices.split = 1,
    }
    let (Lowered { program, threads, shared_bytes, tensor_maps, .. }, of_lowering) =
        lower_to_fit(&tiles, &choices, target)?;
    remarks.extend(of_lowering);
    let cluster = choices.cluster_blocks();
    let declaration = Declaration { threads, cluster, tensor_maps: &tensor_maps };
    let (entry, source) = print(&program, target, &declaration);
    let architecture = format!("--gpu-architecture={}", target.architecture());
    Ok(Compiled {
        source,
        entry,
        options: vec![
            architecture,
            "--std=c++17".into(),
            "--minimal".into(),
            "--diag-suppress=177,550".into(),
        ],
        threads,
        shared_bytes,
        tensor_maps,
        grid,
        cluster,
        // The turns of one program may be work for every block.
        blocks_per_program: choices.nest.and(choices.resident_blocks).unwrap_or(choices.team * choices.split),
        resident_blocks: choices.resident_blocks,
        calls_network: tiles.network_call().is_some(),
        program,
        remarks,
    })
}

/// The schedule's chunk for each axis that can be looped over, or one of ours where a whole axis would not fit.
fn chunks(kernel: &Kernel, schedule: &Schedule, team: u32) -> Result<Vec<Option<u64>>> {
    let chunk = |(position, axis): (usize, Axis)| {
        let (lanes, across) = largest_block(kernel, schedule, axis)?;
        let ours = (lanes > RESIDENT_LANES * u64::from(team))
            .then(|| (CHUNK_LANES * u64::from(team) / across).max(16));
        Ok(schedule.reduction_loops.get(position).copied().flatten().or(ours))
    };
    rollable_axes(kernel).into_iter().enumerate().map(chunk).collect()
}

/// Loops over the whole dimensions of dots, as in `x[t, :] @ w[:, u]`, that are long whatever the block sizes.
pub fn roll_long_dots(kernel: Kernel, target: &Target) -> Kernel {
    let kernel = chunk_square_dots(kernel, room_for_whole_operands(target));
    rollable_dot_axes(&kernel).into_iter().fold(kernel, |kernel, axis| {
        if slice_length(&kernel, axis) > Some(LONGEST_DOT_AXIS) { roll_dot(kernel, axis) } else { kernel }
    })
}

/// The same for shorter ones, where an operand would not fit.
fn roll_large_dots(mut kernel: Kernel, schedule: &Schedule, target: &Target) -> Result<Kernel> {
    for axis in rollable_dot_axes(&kernel) {
        if largest_block(&kernel, schedule, axis)?.0 > RESIDENT_LANES
            && slice_length(&kernel, axis) > Some(SHORT_DOT_AXIS)
            || whole_operand_bytes(&kernel, axis) >= room_for_whole_operands(target)
        {
            kernel = roll_dot(kernel, axis);
        }
    }
    Ok(kernel)
}

fn room_for_whole_operands(target: &Target) -> u64 {
    (target.shared_bytes - LEAST_TILE_BYTES).into()
}

/// The most that a dot's operands with this `axis` take of shared memory, counting those that no block size shrinks.
fn whole_operand_bytes(kernel: &Kernel, axis: Axis) -> u64 {
    let bytes = |operand| {
        let ty = kernel.ty(operand);
        let lanes = ty.axes.iter().map(|&it| Some(slice_length(kernel, it)?.next_power_of_two()));
        let lanes = lanes.product::<Option<u64>>().filter(|_| ty.axes.contains(&axis));
        lanes.unwrap_or(0) * u64::from(ty.dtype.bytes())
    };
    let of_dots = kernel.walk(kernel.body).into_iter().map(|inst| match kernel.insts[inst].op {
        Op::Dot { lhs, rhs, .. } => bytes(lhs) + bytes(rhs),
        _ => 0,
    });
    of_dots.max().unwrap_or(0)
}

fn roll_dot(kernel: Kernel, axis: Axis) -> Kernel {
    roll(&kernel, axis, DOT_CHUNK).map_or(kernel, remove_dead_code)
}

/// The padded lanes of the largest block that has the slice `axis`, and its lanes across that axis.
fn largest_block(kernel: &Kernel, schedule: &Schedule, axis: Axis) -> Result<(u64, u64)> {
    let lengths = kernel.symbol_lengths(&|site| schedule.block_sizes.get(&site).copied())?;
    let lanes = |axis: &Axis| match *axis {
        Axis::Fixed(length) => length.next_power_of_two(),
        Axis::Symbol(symbol) => lengths[symbol].next_power_of_two(),
    };
    let blocks = kernel.values.values().filter(|value| value.ty.axes.contains(&axis));
    let largest =
        blocks.map(|value| value.ty.axes.iter().map(lanes).fold(1, u64::saturating_mul)).max().unwrap_or(1);
    Ok((largest, (largest / lanes(&axis)).max(1)))
}

fn check_sizes(kernel: &Kernel, choices: &Choices) -> Result<()> {
    let most = MOST_LANES_PER_THREAD * u64::from(choices.threads() * choices.team);
    for inst in kernel.walk(kernel.body) {
        if let Some(ty) =
            kernel.insts[inst].results.iter().map(|&result| kernel.ty(result)).find(|ty| ty.elements() > most)
        {
            let cause = format!(
                "a block of {:?} is too large for {} warps, which take {most} elements",
                ty.lengths(),
                choices.warps()
            );
            let remedy = "Choose smaller block sizes, or tile the long dimension.";
            return Err(Error::new(ErrorKind::InvalidConfig, cause).remedy(remedy).at(kernel.location(inst)));
        }
    }
    Ok(())
}

/// Stages and buffers are wishes: they are cut until the blocks fit.
fn lower_to_fit(kernel: &Kernel, wanted: &Choices, target: &Target) -> Result<(Lowered, Vec<Remark>)> {
    let blocks = wanted.roles.blocks_per_multiprocessor;
    let (share, must_share) = (target.shared_bytes_for_each(blocks), blocks > 1 && kernel.waits());
    let mut choices = wanted.clone();
    loop {
        let context = Context::new(kernel, target, &choices);
        let decisions = context.decide();
        let lowered = lower(&context, &decisions)?;
        let leaner = choices.leaner();
        if lowered.shared_bytes <= if leaner.is_some() || must_share { share } else { target.shared_bytes } {
            let remarks = context.remarks(&decisions, wanted, &lowered.tensor_stores);
            return Ok((lowered, remarks));
        }
        match leaner {
            Some(leaner) => choices = leaner,
            None if must_share => {
                let cause = format!(
                    "blocks that wait for other ranks must all be resident, and {} of {} bytes of shared memory \
                     do not fit on a multiprocessor",
                    blocks, lowered.shared_bytes
                );
                let remedy = "Lower gpu_blocks_per_sm, or choose smaller block sizes.";
                return Err(Error::new(ErrorKind::InvalidConfig, cause).remedy(remedy));
            }
            None => {
                let cause = format!(
                    "these block sizes need {} bytes of shared memory, and the GPU has {}",
                    lowered.shared_bytes, target.shared_bytes
                );
                return Err(Error::new(ErrorKind::InvalidConfig, cause).remedy("Choose smaller block sizes."));
            }
        }
    }
}
