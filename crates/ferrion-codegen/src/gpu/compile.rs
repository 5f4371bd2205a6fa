//! The whole pipeline, from a traced kernel to a plan.

use super::choices::Choices;
use super::decide::Context;
use super::lower::{Lowered, lower};
use super::print::{Declaration, print};
use super::transform::{legalise, linearise, skew};
use super::{Plan, Target};
use crate::Schedule;
use crate::passes::{pad, prepare, roll_all, rollable_axes, simplify, slice_length};
use ferrion_ir::{Axis, Error, ErrorKind, Kernel, Result};

/// A block with more lanes than this would not stay in one multiprocessor's registers, so its rows are looped over.
pub const RESIDENT_LANES: u64 = 1 << 15;
const CHUNK_LANES: u64 = 1 << 13;
/// Far past the 255 registers that a thread has: such a kernel would be slow, and slow to compile.
const MOST_LANES_PER_THREAD: u64 = 2048;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_SHARED_BYTES: u32 = 1024;

pub fn compile(kernel: &Kernel, schedule: &Schedule, target: &Target) -> Result<Plan> {
    plan(kernel, schedule, target).map_err(|error| error.at(&kernel.locations[kernel.loc]))
}

fn plan(kernel: &Kernel, schedule: &Schedule, target: &Target) -> Result<Plan> {
    let prepared = prepare(&roll_all(kernel, &chunks(kernel, schedule)?), schedule)?;
    let mut tiles = legalise(&pad(&prepared), target);
    let choices = Choices::new(&tiles, schedule, target)?;
    check_sizes(&tiles, &choices)?;
    if choices.skew {
        tiles = skew(&tiles);
    }
    let tiles = simplify(&linearise(&tiles, &choices));
    let Lowered { program, threads, shared_bytes, tensor_maps } = lower_to_fit(&tiles, &choices, target)?;
    let declaration = Declaration { threads, cluster: choices.cluster, tensor_maps: tensor_maps.len() };
    let (entry, source) = print(&program, target, &declaration);
    let architecture =
        format!("--gpu-architecture=sm_{}{}", target.capability, if target.is_hopper() { "a" } else { "" });
    Ok(Plan {
        source,
        entry,
        options: vec![architecture, "--std=c++17".into(), "--minimal".into()],
        threads,
        shared_bytes,
        tensor_maps,
        grid: prepared.grid,
        cluster: choices.cluster,
        resident_blocks: choices.resident_blocks,
        program,
    })
}

/// The schedule's chunk for each axis that can be looped over, or one of ours where a whole axis would not fit.
pub fn chunks(kernel: &Kernel, schedule: &Schedule) -> Result<Vec<Option<u64>>> {
    let lengths = kernel.symbol_lengths(&|site| schedule.block_sizes.get(&site).copied())?;
    let lanes = |axis: &Axis| match *axis {
        Axis::Fixed(length) => length.next_power_of_two(),
        Axis::Symbol(symbol) => lengths[symbol].next_power_of_two(),
    };
    let chunk = |(position, axis): (usize, Axis)| {
        schedule.reduction_loops.get(position).copied().flatten().or_else(|| {
            let blocks = kernel.values.values().filter(|value| value.ty.axes.contains(&axis));
            let largest =
                blocks.map(|value| value.ty.axes.iter().map(lanes).fold(1, u64::saturating_mul)).max()?;
            let across = largest / slice_length(kernel, axis)?.next_power_of_two();
            (largest > RESIDENT_LANES).then(|| (CHUNK_LANES / across).max(16))
        })
    };
    Ok(rollable_axes(kernel).into_iter().enumerate().map(chunk).collect())
}

fn check_sizes(kernel: &Kernel, choices: &Choices) -> Result<()> {
    let most = MOST_LANES_PER_THREAD * u64::from(choices.threads());
    for inst in kernel.walk(kernel.body) {
        if let Some(ty) =
            kernel.insts[inst].results.iter().map(|&result| kernel.ty(result)).find(|ty| ty.elements() > most)
        {
            let cause = format!(
                "a block of {:?} is too large for {} warps, which take {most} elements",
                ty.lengths(),
                choices.warps
            );
            let remedy = "Choose smaller block sizes or more warps, or tile the long dimension.";
            return Err(Error::new(ErrorKind::InvalidConfig, cause).remedy(remedy).at(kernel.location(inst)));
        }
    }
    Ok(())
}

/// Stages and buffers are wishes: they are cut until the blocks fit.
fn lower_to_fit(kernel: &Kernel, wanted: &Choices, target: &Target) -> Result<Lowered> {
    let share = (target.shared_bytes + RESERVED_SHARED_BYTES) / wanted.blocks_per_multiprocessor
        - RESERVED_SHARED_BYTES;
    let mut choices = wanted.clone();
    loop {
        let context = Context::new(kernel, target, &choices);
        let lowered = lower(&context, &context.decide())?;
        match choices.leaner() {
            _ if lowered.shared_bytes <= share => return Ok(lowered),
            Some(leaner) => choices = leaner,
            None if lowered.shared_bytes <= target.shared_bytes => return Ok(lowered),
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
