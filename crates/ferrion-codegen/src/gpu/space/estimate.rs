//! The cost model: how long a profile takes in each way of running it.
//!
//! A kernel is bound by the memory bus, by some unit of the multiprocessors, or by latency that too few resident
//! blocks fail to hide. The rates are an H100's; on other GPUs only the ranking matters.

use super::profile::{DotProfile, Profile};
use crate::gpu::Target;
use crate::gpu::choices::{BLOCKS, REGISTER_FILE, TEAM};

use crate::{BlockSizes, Schedule};

const CYCLES_PER_SECOND: f64 = 1.7e9;
/// Per multiprocessor and cycle.
const MEMORY_BYTES: f64 = 13.6;
const CACHE_BYTES: f64 = 42.0;
const LANE_OPERATIONS: f64 = 110.0;
const SPECIAL_OPERATIONS: f64 = 16.0;
const SHARED_BYTES: f64 = 128.0;
const PEER_BYTES: f64 = 32.0;
/// Multiply-adds of 16-bit operands.
const WGMMA_PRODUCTS: f64 = 2048.0;
const MMA_PRODUCTS: f64 = 1200.0;
/// In cycles.
const MEMORY_LATENCY: f64 = 1100.0;
const REDUCTION_LATENCY: f64 = 150.0;
const BLOCK_START: f64 = 500.0;
const SPLIT_LATENCY: f64 = 5000.0;
/// Per warp and turn of a loop in which one dot waits for another.
const CHAIN_STALL: f64 = 45.0;
/// A thread's code with this many run-time divisions takes NVRTC about 3 s, and with eight times as many a minute.
const MOST_DIVISIONS: f64 = 512.0;

pub struct Estimate {
    pub schedule: Schedule,
    pub seconds: f64,
}

/// One way of running a profile.
#[derive(Clone, Copy)]
struct Way {
    warps: u32,
    stages: u32,
    /// Blocks on each multiprocessor, if they are persistent.
    resident: Option<u32>,
}

fn registers(profile: &Profile, warps: u32) -> f64 {
    profile.live_words / f64::from(32 * warps) + 24.0
}

fn register_limit(warps: u32) -> f64 {
    f64::from(REGISTER_FILE / (32 * warps)).min(248.0)
}

pub fn fits(profile: &Profile, warps: u32) -> bool {
    registers(profile, warps) <= register_limit(warps) * 1.25
}

/// If one row `fills_registers`, no second block can hide its loads, so persistent blocks that fetch ahead are tried.
pub fn estimate(
    profile: &Profile,
    sizes: &BlockSizes,
    target: &Target,
    fills_registers: bool,
) -> Vec<Estimate> {
    let programs = profile.programs();
    let room = |blocks: u32| f64::from(target.shared_bytes / blocks) - profile.staged_bytes;
    let mut ways = Vec::new();
    for warps in [1, 2, 4, 8, 16, 32]
        .into_iter()
        .filter(|&warps| warps == 1 || f64::from(16 * warps) <= profile.largest)
    {
        let plain = Way { warps, stages: 1, resident: None };
        let stages_in =
            |blocks: u32, turn_bytes: f64, most: f64| (room(blocks) / turn_bytes).clamp(1.0, most) as u32;
        if !profile.dots.is_empty() {
            let most = if profile.chains_dots {
                (131_072.0 / profile.streamed_bytes).clamp(2.0, 4.0)
            } else {
                (196_608.0 / profile.streamed_bytes).clamp(3.0, 8.0)
            };
            for blocks in [1, 2].into_iter().filter(|_| warps <= 16) {
                let stages = stages_in(blocks, profile.streamed_bytes, most.min(profile.turns.max(2.0)));
                let persists = target.is_hopper()
                    && profile.has_dots()
                    && programs > f64::from(target.multiprocessors * blocks);
                ways.push(Way { warps, stages, resident: persists.then_some(blocks) });
            }
            continue;
        }
        ways.push(plain);
        if profile.team > 1 {
            continue;
        }
        if profile.turns >= 4.0 && profile.streamed_bytes >= 2048.0 {
            ways.push(Way { stages: stages_in(1, profile.streamed_bytes, 3.0), ..plain });
        } else if profile.turns == 0.0 && fills_registers && !profile.is_rolled {
            ways.push(Way { warps, stages: stages_in(1, profile.loaded_bytes, 3.0), resident: Some(1) });
        }
    }
    let rate = |way: Way| Estimate {
        schedule: schedule(profile, sizes, way),
        seconds: cycles(profile, target, way) / CYCLES_PER_SECOND,
    };
    let mut estimates: Vec<Estimate> = ways.into_iter().map(rate).collect();
    estimates.dedup_by(|a, b| a.schedule == b.schedule);
    estimates
}

fn schedule(profile: &Profile, sizes: &BlockSizes, way: Way) -> Schedule {
    let mut schedule = Schedule {
        block_sizes: sizes.clone(),
        num_warps: Some(way.warps),
        num_stages: Some(way.stages),
        ..Schedule::default()
    };
    schedule.options.extend((profile.team > 1).then(|| (TEAM.into(), profile.team.into())));
    if let Some(blocks) = way.resident {
        schedule.persistent = Some(true);
        schedule.options.extend((blocks > 1).then(|| (BLOCKS.into(), blocks.into())));
    }
    // Programs along a dot's rows and columns share its operands, so they run together, in near-square bands.
    if !profile.dot_dims.is_empty() && profile.grid.len() > 1 {
        let others = (0..profile.grid.len()).rev().filter(|dim| !profile.dot_dims.contains(dim));
        schedule.loop_order = profile.dot_dims.iter().copied().chain(others).collect();
        if profile.dot_dims.len() == 2 {
            schedule.l2_grouping = Some(if profile.dots[0].columns > profile.dots[0].rows { 16 } else { 8 });
        }
    }
    schedule
}

/// The cycles for which a dot keeps a multiprocessor's tensor cores or shared memory busy.
fn dot_cycles(dot: &DotProfile, target: &Target, warps: f64, splits_rows: bool) -> f64 {
    let step_bytes = dot.depth * dot.element_bytes;
    if !dot.on_tensor_cores {
        let per_thread = (dot.rows * dot.columns / (32.0 * warps)).max(1.0);
        return dot.count * dot.depth * warps * (per_thread + 4.0 * per_thread.sqrt()) / 4.0;
    }
    let (long, short) =
        if dot.rows >= 64.0 || splits_rows { (dot.rows, dot.columns) } else { (dot.columns, dot.rows) };
    let (products, traffic) = if target.is_hopper() && warps >= 4.0 && long >= 64.0 && short >= 8.0 {
        let width = (short / (warps * 16.0 / long).max(1.0)).clamp(8.0, 256.0);
        let instructions = (long * short / (64.0 * width)).max(warps / 4.0);
        (instructions * 64.0 * width / WGMMA_PRODUCTS, instructions * (64.0 + width))
    } else {
        let area = (dot.rows.max(16.0) * dot.columns.max(8.0) / warps).max(128.0);
        let rows =
            if splits_rows { (dot.rows / warps).max(16.0) } else { area.sqrt().min(dot.rows.max(16.0)) };
        (warps * area / MMA_PRODUCTS, warps * (rows + area / rows))
    };
    // Operands in rows of under a cache line are fetched a little less well.
    dot.count
        * if step_bytes < 128.0 { 1.03 } else { 1.0 }
        * blend(&[
            products * step_bytes / 2.0,
            (traffic + dot.rows + dot.columns) * step_bytes / SHARED_BYTES,
        ])
}

/// The same for all of a program's dots, with the stalls between them. `issue` is its other work.
fn tensor_cycles(profile: &Profile, target: &Target, way: Way, issue: f64, resident: f64) -> f64 {
    let warps = f64::from(way.warps);
    let mut cycles: f64 =
        profile.dots.iter().map(|dot| dot_cycles(dot, target, warps, profile.chains_dots)).sum();
    if profile.chains_dots {
        cycles += profile.turns * CHAIN_STALL * (2.0 * warps.max(profile.dots[0].rows / 16.0) - warps)
            + if warps * resident < 8.0 { issue } else { 0.0 };
        // With warps side by side along a row, one dot's result reaches the next through shared memory.
        cycles *= if profile.dots.iter().any(|dot| dot.rows < 16.0 * warps) { 2.0 } else { 1.0 };
        cycles *= if way.stages == 1 && profile.turns > 2.0 { 1.4 } else { 1.0 };
    }
    cycles * if way.warps > 8 { 1.15 } else { 1.0 }
}

/// How much longer a loop of plain dots takes because too few of its loads are on their way.
fn starvation(profile: &Profile, way: Way, resident: f64) -> f64 {
    match way.stages {
        _ if profile.dots.is_empty() || profile.chains_dots || profile.turns <= 2.0 => 1.0,
        stages @ 1..=3 if resident < 2.0 => [1.9, 1.4, 1.12][stages as usize - 1],
        1 => 1.4,
        _ => 1.0,
    }
}

/// What the blocks of one program spend on sending each other their sums.
fn cluster_cycles(profile: &Profile, warps: f64) -> f64 {
    match profile.team {
        1 => 0.0,
        _ if profile.split_sums > 0.0 => SPLIT_LATENCY + profile.split_sums * 8.0 / PEER_BYTES,
        // Every warp tells every block.
        team => profile.reduced_lanes * 4.0 * warps * f64::from(team) / PEER_BYTES,
    }
}

/// The largest of `costs`, and a little of the others, as nothing overlaps perfectly.
fn blend(costs: &[f64]) -> f64 {
    costs.iter().map(|cost| cost.powi(4)).sum::<f64>().powf(0.25)
}

fn cycles(profile: &Profile, target: &Target, way: Way) -> f64 {
    let (warps, stages) = (f64::from(way.warps), f64::from(way.stages));
    let (programs, multiprocessors) = (profile.programs(), f64::from(target.multiprocessors));
    let has_producer = target.is_hopper() && profile.has_dots();
    // A skewed loop keeps one dot's operand while it computes the next.
    let skewed = if profile.chains_dots {
        profile.dots[0].rows * profile.dots[0].columns / (64.0 * warps) + 8.0
    } else {
        0.0
    };
    let registers = registers(profile, way.warps) + skewed;
    let limit = way
        .resident
        .map_or(248.0, |blocks| register_limit(way.warps * blocks) - if has_producer { 20.0 } else { 0.0 })
        .min(register_limit(way.warps));
    let streams = if profile.turns > 0.0 || !profile.dots.is_empty() {
        profile.streamed_bytes
    } else {
        profile.loaded_bytes
    };
    let shared = profile.staged_bytes
        + if way.stages > 1 || !profile.dots.is_empty() { stages * streams } else { 0.0 };
    let excess =
        (registers / limit).max(shared / f64::from(target.shared_bytes / way.resident.unwrap_or(1))).max(1.0);

    let by_registers = f64::from(REGISTER_FILE)
        / (registers.min(limit) * 32.0 * (warps + if has_producer { 4.0 } else { 0.0 }));
    let fitting = by_registers
        .min(64.0 / warps)
        .min(32.0)
        .min(f64::from(target.shared_bytes) / shared)
        .floor()
        .max(1.0);
    let each = (programs * f64::from(profile.team)
        / f64::from(target.multiprocessors_in_clusters(profile.team)))
    .ceil();
    let resident = way.resident.map_or(fitting, f64::from).min(each);

    let fixed = profile.scalar_operations + 30.0 + profile.reductions * (10.0 + 4.0 * warps.log2());
    let issue = (profile.lane_operations + fixed * 32.0 * warps) / LANE_OPERATIONS;
    // One warp issues an instruction every few cycles at best, so a multiprocessor needs several.
    let issue = blend(&[issue, profile.special_operations / SPECIAL_OPERATIONS])
        * (8.0 / (warps * resident)).max(1.0);
    let tensor = tensor_cycles(profile, target, way, issue, resident);
    let passes = if profile.is_rolled { 1.0 + profile.reductions.clamp(1.0, 2.0) / 2.0 } else { 1.0 };
    let cache = passes * (profile.cache_bytes + profile.scattered_bytes) / CACHE_BYTES;
    let busy = blend(&[issue, blend(&[tensor, cache]) * starvation(profile, way, resident)]);

    let is_fed = way.resident.is_some() && way.stages > 1;
    let wait = profile.turns * (MEMORY_LATENCY / (stages - 1.0).max(0.7) + 60.0)
        + if is_fed { 0.0 } else { BLOCK_START + MEMORY_LATENCY };
    let own_transfer = (profile.loaded_bytes
        + profile.streamed_bytes * if way.stages > 1 { 1.0 } else { profile.turns })
        / (3.0 * MEMORY_BYTES);
    let serial = profile.reductions * if profile.team > 1 { MEMORY_LATENCY } else { REDUCTION_LATENCY }
        + cluster_cycles(profile, warps)
        + if is_fed { 0.0 } else { own_transfer };
    let alone = if way.stages > 1 { blend(&[wait, busy]) } else { wait + busy } + serial;
    let memory =
        passes * profile.memory_bytes * (1.0 + 0.25 * profile.scattered_bytes / profile.cache_bytes.max(1.0))
            / (MEMORY_BYTES * multiprocessors);
    let rounds = if way.resident.is_some() { (each / resident).ceil() } else { (each / resident).max(1.0) };
    // The last blocks leave the memory bus half idle for about as long as one of them runs.
    let tail = if way.resident.is_some() || each <= resident { 0.0 } else { 0.15 * memory / rounds };
    // Blocks in lockstep use the bus a little worse than blocks that come and go.
    let memory = memory * if way.resident.is_some() { 1.04 } else { 1.0 };
    // Other things being equal, threads with many registers or much code, or in small blocks, do a little worse.
    let code = profile.lane_operations / (32.0 * warps * profile.turns.max(1.0));
    let bulk = if profile.dots.is_empty() { 3e-4 * (registers - 96.0).max(0.0) + 1e-5 * code } else { 0.0 };
    let unwieldy = 1.0 + bulk + 0.01 * (4.0 - warps).max(0.0);
    let excess = excess.max(profile.written_divisions / (32.0 * warps * MOST_DIVISIONS));
    (blend(&[memory, each * busy, rounds * alone]) + tail) * unwieldy * excess.powi(3)
}
