//! A schedule with every gap filled, and with what the kernel or the target cannot do taken out.

use super::decide::{Context, Nest, watching};
use super::roles::{MOST_THREADS, Roles};
use super::thread::WARP;
use super::transform::summing_loop;
use super::{Feature, Target};
use crate::Schedule;
use ferrion_ir::{Error, ErrorKind, Kernel, Op, Result, Scalar, Size, Step};
use ferrion_opt::analysis::Uses;
use ferrion_opt::passes::REPACK;

/// The names of this back end's options, and the values that each takes.
pub const WGMMA: &str = "gpu_wgmma";
pub const TMA: &str = "gpu_tma";
pub const SKEW: &str = "gpu_skew";
pub const PING_PONG: &str = "gpu_ping_pong";
pub const CLUSTER: &str = "gpu_cluster";
pub const STORE_BUFFERS: &str = "gpu_store_buffers";
pub const BLOCKS: &str = "gpu_blocks_per_sm";
pub const TEAM: &str = "gpu_blocks_per_program";
pub const MULTIPLIER: &str = "gpu_sm_multiplier";
pub const EARLY_START: &str = "gpu_early_start";
pub const BACKWARDS: &str = "gpu_backwards";
pub const MORE_ROWS: &str = "gpu_more_rows";
pub const MORE_COLUMNS: &str = "gpu_more_columns";
/// This concerns the Triton back end alone.
pub const TRITON: &str = "gpu_triton";
pub const CLUSTER_SIZES: [i64; 6] = [1, 2, 3, 4, 6, 8];
const OPTIONS: [(&str, &[i64]); 15] = [
    (TEAM, &CLUSTER_SIZES),
    (WGMMA, &[0, 1]),
    (TMA, &[0, 1]),
    (SKEW, &[0, 1]),
    (PING_PONG, &[0, 1]),
    (CLUSTER, &[1, 2]),
    (STORE_BUFFERS, &[0, 1, 2, 4]),
    (BLOCKS, &[1, 2, 3, 4, 6, 8]),
    (MULTIPLIER, &[1, 2, 4, 8, 16, 32, 64, 128]),
    (EARLY_START, &[0, 1]),
    (BACKWARDS, &[0, 1]),
    (MORE_ROWS, &[0, 16, 32, 64]),
    (MORE_COLUMNS, &[0, 16, 32, 64]),
    (REPACK, &[0, 1]),
    (TRITON, &[0, 1]),
];

/// The elements of a split sum pass through shared memory twice, and more would not fit.
pub const MOST_SPLIT_SUMS: u64 = 1 << 14;

/// NVRTC takes minutes over a thread that holds many more elements of one block, so it gets more warps instead.
const MANY_LANES_PER_THREAD: u64 = 512;
/// A scan repeats its combiner for each lane at every step between threads.
const MANY_SCANNED_LANES_PER_THREAD: u64 = 128;

#[derive(Clone, Debug)]
pub struct Choices {
    /// With a producer if the kernel may have one. It does only if it has rings to fill.
    pub roles: Roles,
    /// Slots for a load in an innermost loop, and for one further out.
    pub stages: u32,
    pub outer_stages: u32,
    /// Slots from which each warp stores through TMA; 0 for ordinary stores.
    pub store_buffers: u32,
    /// Whether a store may pass through shared memory to fill its sectors.
    pub coalesces_stores: bool,
    /// Whether contended atomics may go to a table in shared memory.
    pub has_tables: bool,
    /// How many blocks walk over the programs, if not one each.
    pub resident_blocks: Option<u32>,
    /// The loops whose turns those blocks walk over too.
    pub nest: Option<Nest>,
    /// Blocks of a cluster that run neighbouring programs and share their loads.
    pub cluster: u32,
    /// Blocks of a cluster that run one program as if they were one block.
    pub team: u32,
    /// Blocks of a cluster that share the turns of one program's sum. Of these three counts, two are 1.
    pub split: u32,
    /// The grid's dimensions, fastest first.
    pub order: Vec<usize>,
    pub grouping: u32,
    /// Whether the last program starts first, on what the kernel before it has left in L2.
    pub backwards: bool,
    pub skew: bool,
    pub ping_pong: bool,
    /// Whether the launch may start before the kernel ahead of it has ended.
    pub starts_early: bool,
    /// Whether all blocks run at once with room to spare, so that latency decides their time.
    pub is_small: bool,
    /// Parameters that are above 0 whenever a program runs.
    pub positive: Vec<Scalar>,
}

fn invalid(cause: String, remedy: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause).remedy(remedy)
}

fn check(kernel: &Kernel, schedule: &Schedule) -> Result<()> {
    let mut order = schedule.loop_order.clone();
    order.sort_unstable();
    if !order.is_empty() && !order.into_iter().eq(0..kernel.grid.len()) {
        return Err(invalid(
            format!("the loop order {:?} is not one of this loop", schedule.loop_order),
            "Name each dimension once.",
        ));
    }
    for (name, value) in schedule.options.iter().filter(|(name, _)| name.starts_with("gpu_")) {
        match OPTIONS.iter().find(|(known, _)| known == name) {
            Some((_, values)) if values.contains(value) => {}
            Some((_, values)) => {
                return Err(invalid(format!("{name} is {value}"), &format!("Choose one of {values:?}.")));
            }
            None => {
                return Err(invalid(
                    format!("there is no option {name:?}"),
                    &format!("There are {:?}.", OPTIONS.map(|x| x.0)),
                ));
            }
        }
    }
    Ok(())
}

pub fn option_names() -> impl Iterator<Item = &'static str> {
    OPTIONS.into_iter().map(|(name, _)| name)
}

fn is_unit(step: Step) -> bool {
    matches!(step, Step::Index(Size::Const(1)) | Step::Tile(ferrion_ir::Axis::UNIT))
}

/// Without `cp.async`, a load on its way takes registers, which hold one turn's.
pub fn most_stages(target: &Target) -> u32 {
    if target.has(Feature::AsyncCopies) { 16 } else { 2 }
}

/// How many blocks the schedule wants for each program. Programs that reach other ranks get one.
pub fn blocks_per_program(kernel: &Kernel, schedule: &Schedule, target: &Target) -> u32 {
    let reaches_ranks = || kernel.waits() || kernel.network_call().is_some();
    let wanted = schedule.options.get(TEAM).filter(|_| target.has(Feature::Clusters) && !reaches_ranks());
    wanted.map_or(1, |&blocks| blocks.clamp(1, 8) as u32)
}

/// How many of them act as one block: a power of two, and only in a kernel without dots.
pub fn team(kernel: &Kernel, schedule: &Schedule, target: &Target) -> u32 {
    let has_dots =
        kernel.walk(kernel.body).into_iter().any(|inst| matches!(kernel.insts[inst].op, Op::Dot { .. }));
    if has_dots { 1 } else { 1 << blocks_per_program(kernel, schedule, target).ilog2() }
}

impl Choices {
    /// `kernel` is padded.
    pub fn new(kernel: &Kernel, schedule: &Schedule, target: &Target) -> Result<Choices> {
        check(kernel, schedule)?;
        let insts = kernel.walk(kernel.body);
        let sums = insts.iter().filter_map(|&inst| match kernel.insts[inst].op {
            Op::Dot { acc, .. } => Some(kernel.ty(acc).elements()),
            _ => None,
        });
        let sums: u64 = sums.sum();
        let largest = insts
            .iter()
            .flat_map(|&inst| &kernel.insts[inst].results)
            .map(|&x| kernel.ty(x).elements())
            .max()
            .unwrap_or(1);
        let team = team(kernel, schedule, target);
        let largest = largest / u64::from(team);
        let warps = schedule.num_warps.unwrap_or(match sums {
            0 if largest > 16384 => 32,
            0 => (largest / 1024).clamp((largest / 128).clamp(1, 4), 16) as u32,
            1..16384 => 4,
            _ => 8,
        });

        let option =
            |name: &str, default: u32| schedule.options.get(name).map_or(default, |&value| value as u32);
        let for_dots = |name: &str| sums > 0 && option(name, 1) == 1;
        let scanned = insts.iter().filter_map(|&inst| match &kernel.insts[inst].op {
            Op::Scan { inputs, .. } => Some(kernel.ty(inputs[0]).elements() / u64::from(team)),
            _ => None,
        });
        let least_threads = scanned
            .map(|lanes| lanes / MANY_SCANNED_LANES_PER_THREAD)
            .fold(largest / MANY_LANES_PER_THREAD, u64::max);
        // Layouts deal bits to warps, so they take a power of two.
        let needed = (least_threads / u64::from(WARP)).min(WARP.into()) as u32;
        let warps = 1 << warps.max(needed).clamp(1, MOST_THREADS / WARP).ilog2();
        let roles = Roles::new(target, warps, option(BLOCKS, 1), for_dots(TMA), for_dots(WGMMA));
        let mut order: Vec<usize> = match &schedule.loop_order[..] {
            [] => (0..kernel.grid.len()).rev().collect(),
            order => order.to_vec(),
        };
        // Blocks that wait for other ranks must all be on the GPU at once, and be numbered alike everywhere.
        let waits = kernel.waits();
        // Such a kernel's first dimension says in what order data is due, which no timing on one rank shows.
        if waits && order.len() > 2 && is_unit(kernel.grid[0].step) {
            order.sort_by_key(|&dim| dim == 0);
        }
        let pairs_up = order
            .first()
            .and_then(|&dim| kernel.grid[dim].static_count())
            .is_some_and(|count| count.is_multiple_of(2));
        let splits = summing_loop(kernel, &Uses::of(kernel)).is_some_and(|around| {
            let sums = kernel.insts[around].results.iter().map(|&sum| kernel.ty(sum).elements());
            sums.sum::<u64>() <= MOST_SPLIT_SUMS
        });
        let split = if splits { blocks_per_program(kernel, schedule, target) } else { 1 };
        let shares_loads = roles.producer.is_some() && target.has(Feature::Multicast);
        let (has_watch, only_watches) = if waits { watching(kernel) } else { (false, true) };
        let cluster =
            if shares_loads && pairs_up && only_watches && split == 1 { option(CLUSTER, 1) } else { 1 };
        let stages = schedule
            .num_stages
            .unwrap_or(if sums > 0 { 4 } else { 1 })
            .clamp(1, if team > 1 { 1 } else { most_stages(target) });
        let positive = kernel.grid.iter().filter_map(|dim| match (dim.begin, dim.end, dim.step_size()) {
            (Size::Const(0..), Size::Param(end), Size::Const(1..)) => Some(end),
            _ => None,
        });
        let places = if has_watch { target.multiprocessors_while_waiting() } else { target.multiprocessors };
        let multiplier = if waits || sums > 0 { 1 } else { option(MULTIPLIER, 1) };
        let programs = kernel
            .grid
            .iter()
            .try_fold(1u64, |all, dim| Some((all * dim.static_count()?.min(1 << 20)).min(1 << 20)));
        let starts_early = target.has(Feature::EarlyStart) && option(EARLY_START, 1) == 1;
        Ok(Choices {
            roles,
            stages,
            outer_stages: stages.min(2),
            store_buffers: option(STORE_BUFFERS, 2),
            coalesces_stores: true,
            has_tables: true,
            resident_blocks: (waits || (schedule.persistent == Some(true) && team * split == 1))
                .then_some((places * roles.blocks_per_multiprocessor * multiplier).next_multiple_of(cluster)),
            nest: None,
            cluster,
            team,
            split,
            order,
            grouping: schedule.l2_grouping.unwrap_or(1).clamp(1, 1 << 16),
            backwards: option(BACKWARDS, 0) == 1 && !waits,
            skew: roles.wgmma && for_dots(SKEW) && split == 1,
            ping_pong: roles.wgmma && option(PING_PONG, 0) == 1 && split == 1,
            starts_early,
            is_small: programs
                .is_some_and(|it| it * u64::from(warps * team) <= u64::from(target.multiprocessors * 32)),
            positive: positive.collect(),
        })
    }

    /// The same with persistent blocks that walk over the turns of the kernel's [`Nest`], where that pays. Unless
    /// the schedule says whether blocks persist, they do for dots, which fill a multiprocessor with one block.
    pub fn dealing_turns(self, kernel: &Kernel, schedule: &Schedule, target: &Target) -> Choices {
        let multiplies = kernel.insts.values().any(|inst| matches!(inst.op, Op::Dot { .. }));
        let may_persist = schedule.persistent.unwrap_or(multiplies) && self.team * self.split == 1;
        let blocks =
            self.resident_blocks.unwrap_or(target.multiprocessors * self.roles.blocks_per_multiprocessor);
        let nest = may_persist.then(|| Context::new(kernel, target, &self).nest(blocks)).flatten();
        let Some(nest) = nest else { return self };
        let pairs_groups = self.order.first().is_some_and(|dim| nest.group_dims.contains(dim));
        let cluster = if pairs_groups { 1 } else { self.cluster };
        Choices { resident_blocks: Some(blocks.next_multiple_of(cluster)), nest: Some(nest), cluster, ..self }
    }

    /// The same with less shared memory, if anything is left to give.
    pub fn leaner(&self) -> Option<Choices> {
        let mut lean = self.clone();
        match () {
            () if self.stages > 4 => lean.stages -= 1,
            () if self.store_buffers > 2 => lean.store_buffers = 2,
            // `mma.sync` takes shallow turns, of which two do not hide a load.
            () if self.store_buffers > 1 && !self.roles.wgmma => lean.store_buffers = 1,
            () if self.stages > 2 => lean.stages -= 1,
            () if self.outer_stages > 1 => lean.outer_stages = 1,
            () if self.store_buffers > 0 => lean.store_buffers -= 1,
            () if self.coalesces_stores => lean.coalesces_stores = false,
            () if self.stages > 1 => lean.stages = 1,
            () if self.has_tables => lean.has_tables = false,
            () if self.has_tma() => lean.roles = self.roles.without_producer(),
            () => return None,
        }
        Some(lean)
    }

    pub fn has_tma(&self) -> bool {
        self.roles.producer.is_some()
    }

    /// The warps and the threads that run the kernel in one block.
    pub fn warps(&self) -> u32 {
        self.roles.consumers.warps
    }

    pub fn threads(&self) -> u32 {
        self.warps() * WARP
    }

    pub fn cluster_blocks(&self) -> u32 {
        self.cluster * self.team * self.split
    }

    /// A program's threads are numbered through its team.
    pub fn thread_bits(&self) -> usize {
        (self.threads() * self.team).ilog2() as usize
    }
}
