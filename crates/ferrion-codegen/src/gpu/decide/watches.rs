//! A *watch* is a loop that waits for a flag by reading it, and gives nothing. Any one thread may run it, and run it
//! early, so the producer can wait for data and then fetch it while the consumers work on what came before.

use super::Context;
use ferrion_ir::{AtomicOp, Inst, Kernel, MemoryOrder, Op};
use ferrion_opt::analysis::Uses;
use std::collections::BTreeSet;

/// Whether `op` is an atomic that only reads.
fn is_poll(kernel: &Kernel, op: &Op) -> bool {
    matches!(*op, Op::Atomic { op: AtomicOp::Or, order: MemoryOrder::Relaxed | MemoryOrder::Acquire, value, .. }
        if kernel.constant(value).is_some_and(|bits| !bits.as_bool()))
}

fn inside(kernel: &Kernel, inst: Inst) -> Vec<Inst> {
    kernel.insts[inst].op.regions().into_iter().flat_map(|region| kernel.walk(region)).collect()
}

pub(super) fn find(kernel: &Kernel, uses: &Uses, order: &[Inst]) -> Vec<Inst> {
    let is_watch = |&inst: &Inst| {
        let (data, inner) = (&kernel.insts[inst], || inside(kernel, inst).into_iter());
        let suits = |part: Inst| {
            let (op, results) = (&kernel.insts[part].op, &kernel.insts[part].results);
            // What it writes, under a condition, is the news that it has given up.
            let gives_up = uses.owner(uses.place(part).0) != Some(inst);
            op.operands().iter().chain(results).all(|&value| kernel.ty(value).elements() == 1)
                && match op {
                    Op::Atomic { order: MemoryOrder::Relaxed, .. } | Op::Store(..) | Op::Fence
                        if gives_up =>
                    {
                        true
                    }
                    Op::Pause(_) | Op::Assert { .. } => true,
                    _ => !op.has_effect() || is_poll(kernel, op),
                }
        };
        matches!(data.op, Op::While { .. })
            && data.results.iter().all(|&result| uses.count(result) == 0 && kernel.ty(result).elements() == 1)
            && inner().any(|part| matches!(kernel.insts[part].op, Op::Pause(_)))
            && inner().all(suits)
    };
    let mut watches: Vec<Inst> = order.iter().copied().filter(is_watch).collect();
    let nested: Vec<Inst> = watches.iter().flat_map(|&watch| inside(kernel, watch)).collect();
    watches.retain(|watch| !nested.contains(watch));
    watches
}

/// The alias sets that the kernel writes itself, if it learns of all other writes through `watches`.
pub(super) fn unwatched_alias_sets(kernel: &Kernel, watches: &[Inst]) -> Option<BTreeSet<u32>> {
    let watching: BTreeSet<Inst> = watches.iter().flat_map(|&watch| inside(kernel, watch)).collect();
    let (mut written, mut flags) = (BTreeSet::new(), BTreeSet::new());
    for inst in kernel.walk(kernel.body) {
        let op = &kernel.insts[inst].op;
        let alias_set = op.access().map(|access| kernel.tensors[access.tensor].alias_set);
        match op {
            Op::Atomic { order: MemoryOrder::Acquire, .. } if watching.contains(&inst) => {
                flags.extend(alias_set)
            }
            _ if watching.contains(&inst) => {}
            Op::Fence | Op::Atomic { order: MemoryOrder::Acquire | MemoryOrder::AcqRel, .. } => return None,
            Op::Store(access, _) if access.base.is_some() || kernel.multicast.contains(&access.tensor) => {
                return None;
            }
            Op::Store(..) | Op::Atomic { .. } => written.extend(alias_set),
            _ => {}
        }
    }
    (!watches.is_empty() && flags.is_disjoint(&written)).then_some(written)
}

impl Context<'_> {
    pub fn is_in_watch(&self, inst: Inst) -> bool {
        !self.watches.is_empty() && self.loops_around(inst).iter().any(|around| self.watches.contains(around))
    }

    /// Whether what `load` reads may change during the launch.
    pub fn is_watched(&self, load: Inst) -> bool {
        self.op(load).access().is_some_and(|access| !self.is_read_only(access))
    }
}

/// Whether `kernel` has a watch, and whether it waits in no other way.
pub fn watching(kernel: &Kernel) -> (bool, bool) {
    let (uses, order) = (Uses::of(kernel), kernel.walk(kernel.body));
    let watching: Vec<Inst> =
        find(kernel, &uses, &order).into_iter().flat_map(|it| inside(kernel, it)).collect();
    let meets = |inst: &Inst| matches!(kernel.insts[*inst].op, Op::Pause(_) | Op::Slot(_));
    (!watching.is_empty(), order.iter().filter(|inst| meets(inst)).all(|inst| watching.contains(inst)))
}
