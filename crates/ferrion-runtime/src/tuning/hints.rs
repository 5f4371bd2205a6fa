//! Helion's keys that change what the others mean. A config that was tuned with them is slow without.

use super::Outline;
use crate::config::Config;
use ferrion_codegen::{BlockSizes, Schedule};
use ferrion_ir::{Axis, Kernel, Op, Step, SymbolDef};

/// A tile may leave this share of the lanes along an axis empty.
const MOST_WASTE: f64 = 0.125;

fn has(kernel: &Kernel, wanted: impl Fn(&Op) -> bool) -> bool {
    kernel.walk(kernel.body).into_iter().any(|inst| wanted(&kernel.insts[inst].op))
}

/// `flatten_loops` makes a tile a run of as many elements as its block sizes multiply to. This gives the sizes of
/// the tile that is most like that, for a function of one elementwise loop.
pub fn flattened(config: &Config, outline: &Outline, sizes: &BlockSizes) -> Option<BlockSizes> {
    let [kernel] = &outline.roots[..] else { return None };
    let mixes_lanes = |op: &Op| {
        !op.regions().is_empty()
            || matches!(op, Op::Reduce { .. } | Op::Scan { .. } | Op::Dot { .. } | Op::Gather { .. })
    };
    (config.tunable("flatten_loops")?.get(0)?.as_bool()? && !has(kernel, mixes_lanes)).then_some(())?;
    let site_of = |step| {
        let Step::Tile(Axis::Symbol(symbol)) = step else { return None };
        let SymbolDef::Tuned { site, .. } = kernel.symbols[symbol] else { return None };
        outline.sites.iter().find(|it| it.id == site && !it.registered)
    };
    let sites: Vec<_> = kernel.grid.iter().map(|dim| site_of(dim.step)).collect::<Option<_>>()?;
    let mut left = sites.iter().try_fold(1u64, |all, site| all.checked_mul(*sizes.get(&site.id)?))?;
    let mut flat = sizes.clone();
    for (at, site) in sites.iter().enumerate().rev() {
        let extent = site.extent?.max(1);
        let fits = |&size: &u64| {
            at == 0 || extent.next_multiple_of(size) as f64 <= extent as f64 * (1.0 + MOST_WASTE)
        };
        let size =
            (0..=left.min(extent.next_power_of_two()).ilog2()).rev().map(|bits| 1 << bits).find(fits)?;
        kernel.check_block_size(site.id, Some(size)).ok()?;
        flat.insert(site.id, size);
        left /= size;
    }
    Some(flat)
}

/// `num_sm_multiplier` asks for that many persistent blocks on each multiprocessor. With dots, one of ours would
/// fill it, so each program gets a block instead.
pub fn multiply_blocks(config: &Config, kernel: &Kernel, schedule: &mut Schedule) {
    let wanted = config.tunable("num_sm_multiplier").and_then(serde_json::Value::as_u64);
    let Some(wanted @ 2..) = wanted.filter(|_| schedule.persistent == Some(true)) else { return };
    if has(kernel, |op| matches!(op, Op::Dot { .. })) {
        schedule.persistent = Some(false);
    } else {
        schedule.options.entry("gpu_sm_multiplier".into()).or_insert(1 << wanted.min(128).ilog2());
    }
}
