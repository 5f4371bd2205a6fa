//! The schedules that are worth trying, best first.

mod constants;
mod estimate;
mod model;
mod profile;
mod profiler;
mod ways;

pub use constants::Constants;
pub use model::{Case, expectation};

use super::choices::{BLOCKS, CLUSTER, PING_PONG, SKEW, STORE_BUFFERS, TEAM, most_stages};
use super::{Feature, Target, stretch};
use crate::{BlockSizes, Schedule};
use ferrion_ir::{Axis, Kernel, Op, Site, Step, Symbol, SymbolDef};
use ferrion_opt::passes::{REPACK, Repack};
use model::{Model, Work, reading_copy};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use ways::{Rated, cluster_sizes, rate, rate_stretched, split_as, splits};

/// How many sets of block sizes the model looks around before it stops.
const EXPANSIONS: usize = 40;
const MOST_CANDIDATES: usize = 96;
/// Each further way of the same block sizes is ranked as if it took this much longer, so that a search sees many.
const REPETITION: f64 = 1.02;
/// Another split is tried unless the model has it this many times slower.
const SPLIT_DOUBT: f64 = 1.5;
/// The best schedule that splits nothing has this rank or a better one: some callers can lend no workspace.
const LATEST_WHOLE: usize = 7;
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

pub fn candidates(kernel: &Kernel, target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let plain = ranked(kernel, target, pinned);
    let Some(repack) = Repack::of(kernel) else { return plain };
    let mut dense = ranked(&reading_copy(kernel, &repack), target, pinned);
    dense.retain(|schedule| schedule.loop_parts.is_none());
    dense.iter_mut().for_each(|schedule| _ = schedule.options.insert(REPACK.into(), 1));
    let seconds = |best: Option<&Schedule>| Some(expectation(kernel, target, best?)?.seconds);
    let pays = seconds(dense.first()).zip(seconds(plain.first())).is_some_and(|(dense, plain)| dense < plain);
    // The other kind has its best tried too.
    let (mut all, others) = if pays { (dense, plain) } else { (plain, dense) };
    let at = all.len().min(LATEST_WHOLE / 2);
    let whole = others.into_iter().find(|schedule| schedule.loop_parts.is_none());
    all.splice(at..at, whole);
    all
}

fn ranked(kernel: &Kernel, target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let (ranges, model) = (ranges(kernel, pinned), Model::new(kernel, target));
    let groups = groups(kernel, &ranges);
    let all_near = |size: u64| {
        ranges.iter().map(|(&site, range)| (site, size.clamp(*range.start(), *range.end()))).collect()
    };
    let least = model.whole.profile(&all_near(1), 1, 1).unwrap_or_default();
    let mut rated: BTreeMap<BlockSizes, (Vec<Rated>, bool)> = BTreeMap::new();
    let mut pending: Vec<BlockSizes> = [1, 16, 64, 1024].map(all_near).into();
    for _ in 0..EXPANSIONS {
        for sizes in pending.drain(..) {
            rated.entry(sizes).or_insert_with_key(|sizes| (rate(&model, sizes, &least), false));
        }
        let best = |ways: &[Rated]| ways.iter().map(|way| way.cycles).fold(f64::INFINITY, f64::min);
        let open = rated.iter_mut().filter(|(_, (_, expanded))| !expanded);
        let Some((sizes, (_, expanded))) = open.min_by(|a, b| best(&a.1.0).total_cmp(&best(&b.1.0))) else {
            break;
        };
        *expanded = true;
        pending = nearby(sizes, &groups, &ranges);
    }
    let is_free = |site: &Option<Site>| site.is_none_or(|site| !pinned.contains_key(&site));
    let expanded =
        rated.iter().filter(|(_, (_, expanded))| *expanded && model.stretchable.iter().all(is_free));
    let stretched = Vec::from_iter(expanded.flat_map(|(sizes, _)| rate_stretched(&model, sizes, &least)));
    let mut all = Vec::new();
    for mut ways in rated.into_values().map(|(ways, _)| ways).chain(stretched) {
        ways.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
        all.extend(
            ways.into_iter().zip(0..).map(|(way, nth)| (way.cycles * REPETITION.powi(nth), way.schedule)),
        );
    }
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    if let Some(whole) = all.iter().position(|(_, schedule)| schedule.loop_parts.is_none()) {
        all[whole.min(LATEST_WHOLE)..=whole].rotate_right(1);
    }
    let mut schedules = Vec::from_iter(all.into_iter().take(MOST_CANDIDATES).map(|(_, schedule)| schedule));
    if schedules.is_empty() {
        schedules.push(Schedule { block_sizes: all_near(16), ..Schedule::default() });
    }
    schedules
}

/// Schedules one step from `schedule`, the likeliest gains first.
pub fn neighbours(kernel: &Kernel, target: &Target, schedule: &Schedule) -> Vec<Schedule> {
    let dense = Repack::wanted(kernel, schedule).map(|repack| reading_copy(kernel, &repack));
    let model = Model::new(dense.as_ref().unwrap_or(kernel), target);
    let Some(case) = model.case(schedule) else { return Vec::new() };
    let (profile, team) = (&case.work.profile, case.work.profile.team);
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
    let (warps, stages) = (case.way.warps, case.way.stages);
    let is_stretched = stretch::OPTIONS.iter().any(|name| schedule.options.contains_key(*name));
    if let Some(alone) = model.whole.profile(&schedule.block_sizes, 1, 1).filter(|_| !is_stretched) {
        let time = |work: &Work| work.time(target, case.way, &Constants::FITTED).cycles;
        let mut others = splits(&model, &schedule.block_sizes, &alone);
        others.push(Work { whole: None, profile: alone });
        others.retain(|work| {
            dense.is_none()
                && work.profile.parts != profile.parts
                && time(work) < SPLIT_DOUBT * time(&case.work)
        });
        others.sort_by(|a, b| time(a).total_cmp(&time(b)));
        others.iter().take(2).for_each(|work| vary(&|s| split_as(s, work)));
    }
    let has_room = profile.parts == 1 && profile.programs() * 2.0 <= f64::from(target.multiprocessors);
    if target.has(Feature::Clusters) && has_room {
        cluster_sizes(profile)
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
    if ways::has_tiny_programs(profile, case.way) {
        vary(&ways::persist_in_crowds);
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
    if schedule.loop_order.len() > 2 {
        vary(&|s| s.loop_order.swap(0, 1));
    }
    let ranges = ranges(kernel, &BlockSizes::new());
    for sizes in nearby(&schedule.block_sizes, &groups(kernel, &ranges), &ranges) {
        let mut resized = schedule.clone();
        stretch::state_lengths(&mut resized, &sizes, model.stretchable);
        let Some(other) = model.case(&resized).filter(|it| estimate::fits(&it.work.profile, target, warps))
        else {
            continue;
        };
        // As many blocks as before.
        let parts = f64::from(profile.parts) * profile.programs() / other.work.profile.programs();
        let loop_parts = schedule.loop_parts.map(|_| parts.clamp(1.0, ways::MOST_PARTS) as u32);
        vary(&|s| *s = Schedule { loop_parts, ..resized.clone() });
    }
    found
}
