//! The cost model: how long a profile takes in each way of running it.
//!
//! A kernel is bound by the memory bus, by some unit of the multiprocessors, or by latency that too few resident
//! blocks fail to hide. The rates that differ most between GPUs are the target's. The numbers here are an H100's:
//! its manuals give the rates, and the rest was fitted to timings of the benchmarks' candidates.

use super::profile::{DotProfile, Profile};
use crate::gpu::choices::{BLOCKS, TEAM, most_stages};
use crate::gpu::decide::{fills_wgmma, part_registers};
use crate::gpu::layout::LINE_BYTES;
use crate::gpu::roles::{REGISTER_FILE, Roles};
use crate::gpu::thread::{WARP, WARPGROUP};
use crate::gpu::{Feature, Target};
use crate::{BlockSizes, Schedule};

// Rates, for each multiprocessor and cycle.
const SPECIAL_OPERATIONS: f64 = 16.0;
const SHARED_BYTES: f64 = 128.0;
const PEER_BYTES: f64 = 32.0;
/// Multiply-adds of 16-bit operands.
const WGMMA_PRODUCTS: f64 = 2048.0;
/// Warp instructions.
const SCHEDULERS: f64 = 4.0;
/// A warp issues an instruction every few cycles at best, so it takes this many to keep those busy.
const BUSY_WARPS: f64 = 8.0;
/// One block alone draws this many times a multiprocessor's share of the memory bus.
const BURST: f64 = 3.0;

// Delays, in cycles.
const MEMORY_LATENCY: f64 = 1100.0;
const REDUCTION_LATENCY: f64 = 150.0;
const BLOCK_START: f64 = 500.0;
const SPLIT_LATENCY: f64 = 5000.0;
const TURN_OVERHEAD: f64 = 60.0;
/// Per warp and turn of a loop in which one dot waits for another.
const CHAIN_STALL: f64 = 45.0;
/// A turn that fetches nothing ahead waits as if this share of a turn were on its way.
const LEAST_LEAD: f64 = 0.7;

// Instructions of each thread.
const PROGRAM_INSTRUCTIONS: f64 = 30.0;
const REDUCTION_INSTRUCTIONS: f64 = 10.0;
/// More for a reduction, each time that the warps double.
const CROSSING_INSTRUCTIONS: f64 = 4.0;
/// To bring a row's and a column's element from shared memory for ordinary multiply-adds.
const OPERAND_INSTRUCTIONS: f64 = 4.0;

// Registers of each thread.
const ADDRESS_REGISTERS: f64 = 24.0;
const SKEW_REGISTERS: f64 = 8.0;
/// What ptxas fills without spilling, and what is left of that beside the state of rings and a loop over programs.
const USABLE_REGISTERS: f64 = 248.0;
const PERSISTENT_REGISTERS: f64 = 228.0;
/// The count of live words is rough, so a schedule that is over the limit by this factor is still worth a try.
const REGISTER_DOUBT: f64 = 1.25;

// Stages.
/// What is worth having on its way, in a loop of chained dots and in one of plain dots.
const CHAINED_BYTES_AHEAD: f64 = (128 << 10) as f64;
const PLAIN_BYTES_AHEAD: f64 = (192 << 10) as f64;
/// A loop without dots fetches ahead from this many turns on, of this many bytes, in this many stages.
const LEAST_FETCHED_TURNS: f64 = 4.0;
const LEAST_FETCHED_BYTES: f64 = 2048.0;
const MOST_PLAIN_STAGES: f64 = 3.0;

// Factors by which something takes longer.
/// Operands in rows of under a cache line.
const SHORT_ROWS: f64 = 1.03;
/// With warps side by side along a row, one dot's result reaches the next through shared memory.
const CHAIN_THROUGH_SHARED: f64 = 2.0;
/// Dots that wait for loads which nothing has fetched ahead.
const UNFETCHED: f64 = 1.4;
/// Plain dots with one, two and three stages, in a block that has its multiprocessor to itself.
const FEW_STAGES: [f64; 3] = [1.9, 1.4, 1.12];
/// Dots on more than two warpgroups.
const CROWDED: f64 = 1.15;
/// Blocks in lockstep use the bus a little worse than blocks that come and go.
const LOCKSTEP: f64 = 1.04;

// Shares by which something takes longer.
/// Memory in lines that are used only in part.
const SCATTERED: f64 = 0.25;
/// Of one block's run, for which the last blocks leave the memory bus idle.
const TAIL: f64 = 0.15;
/// Other things being equal, a thread does a little worse for each register over `LIGHT_REGISTERS`, for each
/// instruction in its code, and for each warp that its block has fewer than there are schedulers.
const PER_REGISTER: f64 = 3e-4;
const LIGHT_REGISTERS: f64 = 96.0;
const PER_INSTRUCTION: f64 = 1e-5;
const PER_MISSING_WARP: f64 = 0.01;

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

impl Way {
    /// What the lowering will make of the warps.
    fn roles(self, profile: &Profile, target: &Target) -> Roles {
        let multiplies = !profile.dots.is_empty();
        Roles::new(target, self.warps, self.resident.unwrap_or(1), multiplies, multiplies)
    }
}

fn live_registers(profile: &Profile, warps: u32) -> f64 {
    profile.live_words / f64::from(WARP * warps) + ADDRESS_REGISTERS
}

pub fn fits(profile: &Profile, target: &Target, warps: u32) -> bool {
    let limit = Roles::new(target, warps, 1, false, false).consumers.registers;
    live_registers(profile, warps) <= f64::from(limit).min(USABLE_REGISTERS) * REGISTER_DOUBT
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
        .filter(|&warps| warps == 1 || f64::from(WARP / 2 * warps) <= profile.largest)
    {
        let plain = Way { warps, stages: 1, resident: None };
        let stages_in = |blocks: u32, turn_bytes: f64, most: f64| {
            ((room(blocks) / turn_bytes).clamp(1.0, most) as u32).min(most_stages(target))
        };
        if !profile.dots.is_empty() {
            let most = if profile.chains_dots {
                (CHAINED_BYTES_AHEAD / profile.streamed_bytes).clamp(2.0, 4.0)
            } else {
                (PLAIN_BYTES_AHEAD / profile.streamed_bytes).clamp(3.0, 8.0)
            };
            for blocks in [1, 2].into_iter().filter(|_| warps <= 16) {
                let stages = stages_in(blocks, profile.streamed_bytes, most.min(profile.turns.max(2.0)));
                let persists = profile.has_dots()
                    && plain.roles(profile, target).producer.is_some()
                    && programs > f64::from(target.multiprocessors * blocks);
                ways.push(Way { warps, stages, resident: persists.then_some(blocks) });
            }
            continue;
        }
        ways.push(plain);
        if profile.team > 1 {
            continue;
        }
        if profile.turns >= LEAST_FETCHED_TURNS && profile.streamed_bytes >= LEAST_FETCHED_BYTES {
            ways.push(Way { stages: stages_in(1, profile.streamed_bytes, MOST_PLAIN_STAGES), ..plain });
        } else if profile.turns == 0.0 && fills_registers && !profile.is_rolled {
            let stages = stages_in(1, profile.loaded_bytes, MOST_PLAIN_STAGES);
            ways.push(Way { warps, stages, resident: Some(1) });
        }
    }
    let rate = |way: Way| Estimate {
        schedule: schedule(profile, sizes, way),
        seconds: cycles(profile, target, way) / target.generation().rates.cycles_per_second,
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

/// The registers in which a thread sums one part of a promoted `wgmma`; 0 if there is none.
fn promoted_registers(profile: &Profile, roles: &Roles) -> f64 {
    let own = |dot: &DotProfile| dot.rows * dot.columns / f64::from(WARP * roles.consumers.warps);
    let room = part_registers(roles, profile.dots.iter().map(own).sum::<f64>() as u32);
    let promoted = profile.dots.iter().filter(|dot| dot.is_promoted && roles.wgmma);
    promoted.map(own).fold(0.0, f64::max).min(room.into())
}

/// The cycles for which a dot keeps a multiprocessor's tensor cores or shared memory busy.
fn dot_cycles(dot: &DotProfile, profile: &Profile, target: &Target, roles: &Roles) -> f64 {
    let (warps, splits_rows) = (f64::from(roles.consumers.warps), profile.chains_dots);
    let step_bytes = dot.depth * dot.element_bytes;
    if !dot.on_tensor_cores {
        let per_thread = (dot.rows * dot.columns / (f64::from(WARP) * warps)).max(1.0);
        return dot.count * dot.depth * warps * (per_thread + OPERAND_INSTRUCTIONS * per_thread.sqrt())
            / SCHEDULERS;
    }
    // A wgmma takes 64 rows and 8 to 256 columns on four warps, and an mma.sync 16 rows and 8 columns on one.
    let (long, short) =
        if dot.rows >= 64.0 || splits_rows { (dot.rows, dot.columns) } else { (dot.columns, dot.rows) };
    let (products, traffic) = if roles.wgmma && fills_wgmma(long as u64, short as u64) {
        let widest = if dot.is_promoted { 2.0 * promoted_registers(profile, roles) } else { 256.0 };
        let width = (short / (warps * 16.0 / long).max(1.0)).min(widest).clamp(8.0, 256.0);
        let instructions = (long * short / (64.0 * width)).max(warps / 4.0);
        (instructions * 64.0 * width / WGMMA_PRODUCTS, instructions * (64.0 + width))
    } else {
        let area = (dot.rows.max(16.0) * dot.columns.max(8.0) / warps).max(128.0);
        let rows =
            if splits_rows { (dot.rows / warps).max(16.0) } else { area.sqrt().min(dot.rows.max(16.0)) };
        (warps * area / target.generation().rates.mma_products, warps * (rows + area / rows))
    };
    dot.count
        * if step_bytes < LINE_BYTES.into() { SHORT_ROWS } else { 1.0 }
        * blend(&[
            products * step_bytes / 2.0,
            (traffic + dot.rows + dot.columns) * step_bytes / SHARED_BYTES,
        ])
}

/// The same for all of a program's dots, with the stalls between them. `issue` is its other work.
fn tensor_cycles(profile: &Profile, target: &Target, way: Way, issue: f64, resident: f64) -> f64 {
    let (warps, roles) = (f64::from(way.warps), way.roles(profile, target));
    let mut cycles: f64 = profile.dots.iter().map(|dot| dot_cycles(dot, profile, target, &roles)).sum();
    // It takes a second warpgroup to keep the tensor cores busy while one works on what they gave it.
    let unhidden = if warps * resident < BUSY_WARPS { issue } else { 0.0 };
    if !profile.dots.is_empty() && !profile.has_dots() {
        // Multiply-adds share the schedulers with all other work, and each warp has one of them.
        cycles = cycles * (SCHEDULERS / (warps * resident)).max(1.0) + issue;
    }
    if profile.chains_dots {
        cycles +=
            profile.turns * CHAIN_STALL * (2.0 * warps.max(profile.dots[0].rows / 16.0) - warps) + unhidden;
        cycles *=
            if profile.dots.iter().any(|dot| dot.rows < 16.0 * warps) { CHAIN_THROUGH_SHARED } else { 1.0 };
        cycles *= if way.stages == 1 && profile.turns > 2.0 { UNFETCHED } else { 1.0 };
    } else if profile.dots.iter().any(|dot| dot.is_promoted) {
        cycles += unhidden;
    }
    cycles * if way.warps > 8 { CROWDED } else { 1.0 }
}

/// How much longer a loop of plain dots takes because too few of its loads are on their way.
fn starvation(profile: &Profile, way: Way, resident: f64) -> f64 {
    match way.stages {
        _ if profile.dots.is_empty() || profile.chains_dots || profile.turns <= 2.0 => 1.0,
        stages @ 1..=3 if resident < 2.0 => FEW_STAGES[stages as usize - 1],
        1 => UNFETCHED,
        _ => 1.0,
    }
}

/// What the blocks of one program spend on sending each other their sums, of 4 bytes each.
fn cluster_cycles(profile: &Profile, warps: f64) -> f64 {
    match profile.team {
        1 => 0.0,
        // To the block that adds it up, and from there to the first.
        _ if profile.split_sums > 0.0 => SPLIT_LATENCY + 2.0 * profile.split_sums * 4.0 / PEER_BYTES,
        // Every warp tells every block.
        team => profile.reduced_lanes * 4.0 * warps * f64::from(team) / PEER_BYTES,
    }
}

/// The largest of `costs`, and a little of the others, as nothing overlaps perfectly.
fn blend(costs: &[f64]) -> f64 {
    costs.iter().map(|cost| cost.powi(4)).sum::<f64>().powf(0.25)
}

/// How a block sits on a multiprocessor.
struct Occupancy {
    registers: f64,
    /// The factor by which it wants more registers or shared memory than it can have; at least 1.
    excess: f64,
    blocks: f64,
}

fn occupancy(profile: &Profile, target: &Target, way: Way) -> Occupancy {
    let (roles, generation) = (way.roles(profile, target), target.generation());
    let threads = f64::from(WARP * way.warps);
    // A skewed loop keeps one dot's operand, two elements to a word, while it computes the next.
    let skewed = if profile.chains_dots {
        profile.dots[0].rows * profile.dots[0].columns / (2.0 * threads) + SKEW_REGISTERS
    } else {
        0.0
    };
    let usable = if way.resident.is_some() && roles.producer.is_some() {
        PERSISTENT_REGISTERS
    } else {
        USABLE_REGISTERS
    };
    let limit = f64::from(roles.consumers.registers).min(usable);
    let streams = if profile.turns > 0.0 || !profile.dots.is_empty() {
        profile.streamed_bytes
    } else {
        profile.loaded_bytes
    };
    let on_their_way =
        if way.stages > 1 && !target.has(Feature::AsyncCopies) { streams / 4.0 / threads } else { 0.0 };
    let registers =
        live_registers(profile, way.warps) + skewed + promoted_registers(profile, &roles) + on_their_way;
    let shared = profile.staged_bytes
        + if way.stages > 1 || !profile.dots.is_empty() { f64::from(way.stages) * streams } else { 0.0 };
    let excess =
        (registers / limit).max(shared / f64::from(target.shared_bytes / way.resident.unwrap_or(1))).max(1.0);
    // Beside wgmma, registers go to whole warpgroups.
    let with_producer = match roles.producer {
        Some(_) if profile.has_dots() => threads + f64::from(WARPGROUP),
        _ => roles.threads().into(),
    };
    let fitting = (f64::from(REGISTER_FILE) / (registers.min(limit) * with_producer))
        .min(f64::from(generation.resident_threads) / threads)
        .min(generation.resident_blocks.into())
        .min(f64::from(target.shared_bytes) / shared);
    Occupancy { registers, excess, blocks: way.resident.map_or(fitting.floor().max(1.0), f64::from) }
}

fn cycles(profile: &Profile, target: &Target, way: Way) -> f64 {
    let (warps, stages, rates) = (f64::from(way.warps), f64::from(way.stages), &target.generation().rates);
    let (threads, Occupancy { registers, excess, blocks }) =
        (f64::from(WARP) * warps, occupancy(profile, target, way));
    let each = (profile.programs() * f64::from(profile.team)
        / f64::from(target.multiprocessors_in_clusters(profile.team)))
    .ceil();
    let resident = blocks.min(each);

    let fixed = profile.scalar_operations
        + PROGRAM_INSTRUCTIONS
        + profile.reductions * (REDUCTION_INSTRUCTIONS + CROSSING_INSTRUCTIONS * warps.log2());
    let issue = (profile.lane_operations + fixed * threads) / rates.lane_operations;
    let issue = blend(&[issue, profile.special_operations / SPECIAL_OPERATIONS])
        * (BUSY_WARPS / (warps * resident)).max(1.0);
    let tensor = tensor_cycles(profile, target, way, issue, resident);
    // A rolled row is read again for each reduction, and written once.
    let passes = if profile.is_rolled { 1.0 + profile.reductions.clamp(1.0, 2.0) / 2.0 } else { 1.0 };
    let cache = passes * (profile.cache_bytes + profile.scattered_bytes) / rates.cache_bytes;
    let busy = blend(&[issue, blend(&[tensor, cache]) * starvation(profile, way, resident)]);

    let is_fed = way.resident.is_some() && way.stages > 1;
    let wait = profile.turns * (MEMORY_LATENCY / (stages - 1.0).max(LEAST_LEAD) + TURN_OVERHEAD)
        + if is_fed { 0.0 } else { BLOCK_START + MEMORY_LATENCY };
    let own_transfer = (profile.loaded_bytes
        + profile.streamed_bytes * if way.stages > 1 { 1.0 } else { profile.turns })
        / (BURST * rates.memory_bytes);
    let serial = profile.reductions * if profile.team > 1 { MEMORY_LATENCY } else { REDUCTION_LATENCY }
        + cluster_cycles(profile, warps)
        + if is_fed { 0.0 } else { own_transfer };
    let alone = if way.stages > 1 { blend(&[wait, busy]) } else { wait + busy } + serial;
    let memory = passes
        * profile.memory_bytes
        * (1.0 + SCATTERED * profile.scattered_bytes / profile.cache_bytes.max(1.0))
        / (rates.memory_bytes * f64::from(target.multiprocessors));
    let rounds = if way.resident.is_some() { (each / resident).ceil() } else { (each / resident).max(1.0) };
    let tail = if way.resident.is_some() || each <= resident { 0.0 } else { TAIL * memory / rounds };
    let memory = memory * if way.resident.is_some() { LOCKSTEP } else { 1.0 };
    let code = profile.lane_operations / (threads * profile.turns.max(1.0));
    let bulk = PER_REGISTER * (registers - LIGHT_REGISTERS).max(0.0) + PER_INSTRUCTION * code;
    let bulk = if profile.dots.is_empty() { bulk } else { 0.0 };
    let unwieldy = 1.0 + bulk + PER_MISSING_WARP * (SCHEDULERS - warps).max(0.0);
    (blend(&[memory, each * busy, rounds * alone]) + tail) * unwieldy * excess.powi(3)
}
