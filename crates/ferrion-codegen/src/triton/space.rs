//! The schedules that are worth trying: the native cost model's, in the choices that Triton has.

use super::{CHOSEN, FLATTEN, Target};
use crate::gpu::choices::{BLOCKS, STORE_BUFFERS, TEAM, TMA};
use crate::gpu::{self, Feature};
use crate::{BlockSizes, Schedule};
use ferrion_ir::{Inst, Kernel, Op};
use std::collections::BTreeSet;

pub fn candidates(kernel: &Kernel, target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let mut native = gpu::candidates(kernel, &target.model, pinned);
    // Their block sizes were rated for a cluster, which Triton would not form.
    native.sort_by_key(|schedule| schedule.options.contains_key(TEAM));
    let halves_warps = target.warp_lanes > 32 && !has_dots(kernel);
    for schedule in native.iter_mut().filter(|_| halves_warps) {
        schedule.num_warps = schedule.num_warps.map(|warps| warps.div_ceil(2));
    }
    distinct(native, target)
}

pub fn neighbours(kernel: &Kernel, target: &Target, schedule: &Schedule) -> Vec<Schedule> {
    let mut native = schedule.clone();
    native.options.retain(|name, _| name != CHOSEN);
    let toggled = |name: &str| {
        let mut other = native.clone();
        other.options.insert(name.into(), (native.options.get(name) == Some(&0)).into());
        other
    };
    let mut found = Vec::new();
    if has_dots(kernel) {
        found.extend(target.model.has(Feature::Tma).then(|| toggled(TMA)));
        found.extend((native.persistent == Some(true)).then(|| toggled(FLATTEN)));
    }
    found.extend(gpu::neighbours(kernel, &target.model, &native));
    let mut found = distinct(found, target);
    found.retain(|other| other != schedule);
    found
}

fn distinct(mut schedules: Vec<Schedule>, target: &Target) -> Vec<Schedule> {
    for schedule in &mut schedules {
        schedule.options.retain(|name, _| [TMA, STORE_BUFFERS, BLOCKS, FLATTEN].contains(&name.as_str()));
        schedule.num_warps = schedule.num_warps.map(|warps| warps.min(target.most_warps()));
        schedule.num_stages = schedule.num_stages.map(|stages| stages.min(target.most_stages()));
    }
    let mut seen = BTreeSet::new();
    schedules.retain(|schedule| seen.insert(schedule.clone()));
    schedules
}

fn has_dots(kernel: &Kernel) -> bool {
    kernel.walk(kernel.body).into_iter().any(|inst| matches!(kernel.insts[inst].op, Op::Dot { .. }))
}

/// As many of the `wanted` stages as leave room for the loads of each. It saves compiling some that cannot fit.
pub fn fitting_stages(kernel: &Kernel, target: &Target, wanted: u32) -> u32 {
    let loaded = |inst: &Inst| match &kernel.insts[*inst] {
        data if matches!(data.op, Op::Load(_)) => {
            let ty = kernel.ty(data.results[0]);
            ty.elements() * u64::from(ty.dtype.bytes())
        }
        _ => 0,
    };
    let in_one_turn = |inst: Inst| {
        let Op::For { body, .. } = kernel.insts[inst].op else { return None };
        let is_innermost = kernel.walk(body).iter().all(|&it| !matches!(kernel.insts[it].op, Op::For { .. }));
        is_innermost.then(|| kernel.regions[body].insts.iter().map(loaded).sum::<u64>())
    };
    let bytes = kernel.walk(kernel.body).into_iter().filter_map(in_one_turn).max().unwrap_or(0);
    let room = u64::from(target.model.shared_bytes).checked_div(bytes).unwrap_or(1);
    wanted.min(target.most_stages()).min(room.clamp(2, 8) as u32).max(1)
}
