//! The schedules that are worth trying, best first.

mod estimate;
mod profile;

use super::choices::{
    BLOCKS, CLUSTER, CLUSTER_SIZES, MOST_SPLIT_SUMS, PING_PONG, SKEW, STORE_BUFFERS, TEAM,
    blocks_per_program, most_stages,
};
use super::compile::RESIDENT_LANES;
use super::{Feature, Target};
use crate::{BlockSizes, Schedule};
use estimate::{Estimate, estimate};
use ferrion_ir::{Axis, Kernel, Op, Site, Step, Symbol, SymbolDef};
use profile::{Profile, Profiler};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// How many sets of block sizes the model looks around before it stops.
const EXPANSIONS: usize = 40;
const MOST_CANDIDATES: usize = 96;
const MOST_LONE_SITES: usize = 8;
const INNER_GROUPS: usize = 3;
const LARGEST_BLOCK: u64 = 1 << 15;
/// A scan starts anew in each tile. Helion's default tile holds a range this short, and kernels count on that.
const SHORT_SCAN: u64 = 32;

/// The block sizes that each site may take.
fn ranges(kernel: &Kernel, pinned: &BlockSizes) -> BTreeMap<Site, RangeInclusive<u64>> {
    let scanned: Vec<Axis> = (kernel.insts.values())
        .filter_map(|inst| match inst.op {
            Op::Scan { ref inputs, dim, .. } => Some(kernel.ty(inputs[0]).axes[dim]),
            _ => None,
        })
        .collect();
    let range = |(symbol, definition): (Symbol, &SymbolDef)| {
        let &SymbolDef::Tuned { site, min, max, extent } = definition else { return None };
        let covering = extent.map_or(LARGEST_BLOCK, |extent| extent.min(LARGEST_BLOCK).next_power_of_two());
        let most = covering.min(max).max(min);
        let is_whole = covering <= SHORT_SCAN && scanned.contains(&Axis::Symbol(symbol));
        let least = if is_whole { most } else { min };
        Some((site, pinned.get(&site).map_or(least..=most, |&size| size..=size)))
    };
    kernel.symbols.iter().filter_map(range).collect()
}

/// The sites whose sizes move together. Each is alone, unless there are so many that the pairs of them could not
/// all be tried: then inner loops of like lengths go together.
fn groups(kernel: &Kernel, ranges: &BTreeMap<Site, RangeInclusive<u64>>) -> Vec<Vec<Site>> {
    let tiles_grid = |site: Site| {
        kernel.grid.iter().any(|dim| {
            matches!(dim.step, Step::Tile(Axis::Symbol(symbol))
                if matches!(kernel.symbols[symbol], SymbolDef::Tuned { site: own, .. } if own == site))
        })
    };
    let (alone, mut inner): (Vec<Site>, Vec<Site>) =
        ranges.keys().partition(|&&site| ranges.len() <= MOST_LONE_SITES || tiles_grid(site));
    inner.sort_by_key(|site| ranges[site].end());
    let together = inner.chunks(inner.len().div_ceil(INNER_GROUPS).max(1));
    alone.chunks(1).chain(together).map(<[Site]>::to_vec).collect()
}

/// `sizes` with one group doubled, one halved, or both.
fn nearby(
    sizes: &BlockSizes,
    groups: &[Vec<Site>],
    ranges: &BTreeMap<Site, RangeInclusive<u64>>,
) -> Vec<BlockSizes> {
    let moved = |sizes: &BlockSizes, group: Option<&Vec<Site>>, change: fn(u64) -> u64| {
        let mut moved = sizes.clone();
        for site in group.into_iter().flatten() {
            let size = change(*sizes.get(site)?);
            moved.extend(ranges[site].contains(&size).then_some((*site, size)));
        }
        (group.is_none() || moved != *sizes).then_some(moved)
    };
    let all = || groups.iter().map(Some).chain([None]);
    let moves = all().flat_map(|up| all().map(move |down| (up, down))).filter(|(up, down)| up != down);
    moves.filter_map(|(up, down)| moved(&moved(sizes, up, |size| size * 2)?, down, |size| size / 2)).collect()
}

/// How many blocks can share a program.
fn cluster_sizes(profile: &Profile) -> impl Iterator<Item = u32> {
    let sizes = CLUSTER_SIZES.into_iter().map(|blocks| blocks as u32);
    sizes.filter(|blocks| blocks.is_power_of_two() || !profile.dots.is_empty())
}

/// `least` is the profile of the smallest block sizes. Rows that are long even then get ways of their own.
fn rate(profiler: &Profiler, sizes: &BlockSizes, target: &Target, least: &Profile) -> Vec<Estimate> {
    let Some(alone) = profiler.profile(sizes, 1) else { return Vec::new() };
    let is_idle = |team: u32| alone.programs() * f64::from(team) <= f64::from(target.multiprocessors);
    let has_long_rows = least.is_rolled && least.dots.is_empty();
    // Otherwise smaller blocks make as many programs as a team could, at no cost.
    let has_few_rows = least.reductions > 0.0 && least.programs() <= 8.0 * f64::from(target.multiprocessors);
    let pays = |shared: &Profile| match shared.dots.is_empty() {
        true if has_long_rows && !shared.is_rolled => true,
        true => has_few_rows && is_idle(shared.team) && shared.largest >= 2048.0,
        false => (1.0..=MOST_SPLIT_SUMS as f64).contains(&shared.split_sums) && shared.turns >= 4.0,
    };
    let teams = cluster_sizes(&alone)
        .filter(|&team| team > 1 && target.has(Feature::Clusters) && (has_long_rows || is_idle(team)));
    let in_teams: Vec<Profile> =
        teams.filter_map(|team| profiler.profile(sizes, team)).filter(pays).collect();
    let fills_registers = least.largest >= RESIDENT_LANES as f64 / 2.0;
    in_teams
        .into_iter()
        .chain([alone])
        .flat_map(|profile| estimate(&profile, sizes, target, fills_registers))
        .collect()
}

pub fn candidates(kernel: &Kernel, target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let (ranges, profiler) = (ranges(kernel, pinned), Profiler::new(kernel, target));
    let groups = groups(kernel, &ranges);
    let all_near = |size: u64| {
        ranges.iter().map(|(&site, range)| (site, size.clamp(*range.start(), *range.end()))).collect()
    };
    let least = profiler.profile(&all_near(1), 1).unwrap_or_default();
    let mut rated: BTreeMap<BlockSizes, (Vec<Estimate>, bool)> = BTreeMap::new();
    let mut pending: Vec<BlockSizes> = [1, 16, 64, 1024].map(all_near).into();
    for _ in 0..EXPANSIONS {
        for sizes in pending.drain(..) {
            rated.entry(sizes).or_insert_with_key(|sizes| (rate(&profiler, sizes, target, &least), false));
        }
        let best = |estimates: &[Estimate]| estimates.iter().map(|x| x.seconds).fold(f64::INFINITY, f64::min);
        let open = rated.iter_mut().filter(|(_, (_, expanded))| !expanded);
        let Some((sizes, (_, expanded))) = open.min_by(|a, b| best(&a.1.0).total_cmp(&best(&b.1.0))) else {
            break;
        };
        *expanded = true;
        pending = nearby(sizes, &groups, &ranges);
    }
    let mut estimates: Vec<Estimate> = rated.into_values().flat_map(|(estimates, _)| estimates).collect();
    estimates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let mut schedules: Vec<Schedule> =
        estimates.into_iter().take(MOST_CANDIDATES).map(|x| x.schedule).collect();
    if schedules.is_empty() {
        schedules.push(Schedule { block_sizes: all_near(16), ..Schedule::default() });
    }
    schedules
}

/// Schedules one step from `schedule`, the likeliest gains first.
pub fn neighbours(kernel: &Kernel, target: &Target, schedule: &Schedule) -> Vec<Schedule> {
    let profiler = Profiler::new(kernel, target);
    let team = blocks_per_program(kernel, schedule, target);
    let Some(profile) = profiler.profile(&schedule.block_sizes, team) else { return Vec::new() };
    let mut found = Vec::new();
    let mut vary = |change: &dyn Fn(&mut Schedule)| {
        found.push(schedule.clone());
        found.last_mut().into_iter().for_each(change);
    };
    let toggle = |name: &'static str, values: [i64; 2]| {
        move |s: &mut Schedule| {
            let now = s.options.get(name).copied().unwrap_or(values[0]);
            s.options.insert(name.into(), values[usize::from(now == values[0])]);
        }
    };
    let (warps, stages) = (schedule.num_warps.unwrap_or(4), schedule.num_stages.unwrap_or(1));
    if target.has(Feature::Clusters) && profile.programs() * 2.0 <= f64::from(target.multiprocessors) {
        cluster_sizes(&profile)
            .filter(|&blocks| blocks != team && (team / 2..=team * 2).contains(&blocks))
            .for_each(|blocks| vary(&|s| s.options.extend([(TEAM.into(), blocks.into())])));
    }
    if profile.has_dots() && target.has(Feature::Tma) && team == 1 {
        if target.has(Feature::Multicast) {
            vary(&toggle(CLUSTER, [1, 2]));
        }
        vary(&|s| s.persistent = Some(s.persistent != Some(true)));
        vary(&toggle(STORE_BUFFERS, [2, 0]));
        if profile.chains_dots && target.has(Feature::Wgmma) {
            vary(&toggle(PING_PONG, [0, 1]));
            vary(&toggle(SKEW, [1, 0]));
        }
    }
    if profile.dot_dims.len() == 2 {
        let grouping = schedule.l2_grouping.unwrap_or(1);
        [grouping * 2, grouping / 2]
            .into_iter()
            .filter(|&g| g > 0)
            .for_each(|g| vary(&|s| s.l2_grouping = Some(g)));
    }
    [warps * 2, warps / 2]
        .into_iter()
        .filter(|w| (1..=32).contains(w))
        .for_each(|w| vary(&|s| s.num_warps = Some(w)));
    if profile.streamed_bytes > 0.0 || profile.is_rolled || schedule.persistent == Some(true) {
        [stages + 1, stages - 1]
            .into_iter()
            .filter(|n| (1..=most_stages(target)).contains(n))
            .for_each(|n| vary(&|s| s.num_stages = Some(n)));
    }
    if schedule.persistent == Some(true) {
        vary(&toggle(BLOCKS, [1, 2]));
    }
    if kernel.grid.len() > 1 {
        vary(&|s| {
            s.loop_order = if s.loop_order.is_empty() {
                (0..kernel.grid.len()).collect()
            } else {
                s.loop_order.iter().rev().copied().collect()
            }
        });
    }
    let ranges = ranges(kernel, &BlockSizes::new());
    for sizes in nearby(&schedule.block_sizes, &groups(kernel, &ranges), &ranges) {
        if profiler.profile(&sizes, team).is_some_and(|profile| estimate::fits(&profile, target, warps)) {
            vary(&|s| s.block_sizes = sizes.clone());
        }
    }
    found
}

pub fn expectation(_: &Kernel, _: &Target, _: &Schedule) -> Option<crate::Estimate> {
    None
}
