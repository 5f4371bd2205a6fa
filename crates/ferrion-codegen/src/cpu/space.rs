//! The schedules that differ on a CPU: block sizes, and which way round each dot is computed. The rest of
//! a config is ignored.

use super::{Analysis, FLIPPED_DOTS, Target, cost, prepare};
use crate::{BlockSizes, Estimate, Schedule};
use ferrion_ir::{Kernel, Op, Site, SymbolDef};
use std::collections::BTreeMap;

const FIRST_GUESS: u64 = 64;
const LARGEST_BLOCK: u64 = 1 << 16;
const MOST_CANDIDATES: usize = 24;

/// The search stops once it has estimated this many instructions in all, so that long kernels start soon.
const SEARCH_BUDGET: usize = 40_000;

/// The least and the greatest block size worth trying at each site.
fn ranges(kernel: &Kernel, pinned: &BlockSizes) -> BTreeMap<Site, (u64, u64)> {
    let range = |symbol: &SymbolDef| {
        let SymbolDef::Tuned { site, min, max, extent } = *symbol else { return None };
        let most = extent.unwrap_or(max).clamp(1, LARGEST_BLOCK).next_power_of_two().min(max).max(min);
        Some((site, pinned.get(&site).map_or((min, most), |&size| (size, size))))
    };
    kernel.symbols.values().filter_map(range).collect()
}

/// Each size halved and doubled, and each doubled at the expense of another.
fn steps(ranges: &BTreeMap<Site, (u64, u64)>, sizes: &BlockSizes, factor: u64) -> Vec<BlockSizes> {
    let scaled = |sizes: &BlockSizes, site: Site, grows: bool| {
        let (size, (least, most)) = (*sizes.get(&site)?, ranges[&site]);
        let next = if grows { size.saturating_mul(factor).min(most) } else { size / factor }.max(least);
        (next != size).then(|| sizes.clone().into_iter().chain([(site, next)]).collect::<BlockSizes>())
    };
    let mut found = Vec::new();
    for &site in ranges.keys() {
        found.extend([true, false].into_iter().filter_map(|grows| scaled(sizes, site, grows)));
    }
    for &site in ranges.keys() {
        let others = ranges.keys().filter(|&&other| other != site);
        found.extend(others.filter_map(|&other| scaled(&scaled(sizes, site, true)?, other, false)));
    }
    found
}

fn schedule(block_sizes: BlockSizes) -> Schedule {
    Schedule { block_sizes, ..Schedule::default() }
}

pub fn estimate(kernel: &Kernel, target: &Target, schedule: &Schedule) -> Option<Estimate> {
    let prepared = prepare(kernel, schedule, &mut Default::default()).ok()?;
    Some(cost::launch(&Analysis::of(&prepared, schedule, target)))
}

/// Schedules worth trying, best first. Sites in `pinned` keep their size.
pub fn candidates(kernel: &Kernel, target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let ranges = ranges(kernel, pinned);
    let estimate = |sizes: &BlockSizes| {
        estimate(kernel, target, &schedule(sizes.clone())).map_or(f64::INFINITY, |it| it.seconds)
    };
    let most_estimates = (SEARCH_BUDGET / kernel.insts.len().max(1)).max(4);
    let mut best: BlockSizes =
        ranges.iter().map(|(&site, &(least, most))| (site, FIRST_GUESS.min(most).max(least))).collect();
    let mut estimates = BTreeMap::from([(best.clone(), estimate(&best))]);
    for factor in [16, 4, 2] {
        loop {
            let start = best.clone();
            for sizes in steps(&ranges, &start, factor) {
                if estimates.len() < most_estimates && !estimates.contains_key(&sizes) {
                    let seconds = estimate(&sizes);
                    estimates.insert(sizes.clone(), seconds);
                    if seconds < estimates[&best] {
                        best = sizes;
                    }
                }
            }
            if best == start {
                break;
            }
        }
    }
    let mut ranked = Vec::from_iter(estimates);
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    let worst = ranked[0].1 * 2.0;
    ranked.into_iter().take(MOST_CANDIDATES).take_while(|it| it.1 <= worst).map(|it| schedule(it.0)).collect()
}

/// The schedules one step away from `from`.
pub fn neighbours(kernel: &Kernel, _target: &Target, from: &Schedule) -> Vec<Schedule> {
    let resized = steps(&ranges(kernel, &BlockSizes::new()), &from.block_sizes, 2);
    let mut found =
        Vec::from_iter(resized.into_iter().map(|block_sizes| Schedule { block_sizes, ..from.clone() }));
    let dots =
        kernel.walk(kernel.body).into_iter().filter(|&inst| matches!(kernel.insts[inst].op, Op::Dot { .. }));
    for dot in 0..dots.count().min(4) {
        let mut flipped = from.clone();
        let bits = flipped.options.remove(FLIPPED_DOTS).unwrap_or(0) ^ (1 << dot);
        flipped.options.extend((bits != 0).then(|| (FLIPPED_DOTS.to_owned(), bits)));
        found.push(flipped);
    }
    found
}
