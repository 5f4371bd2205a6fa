//! Where a program's threads must meet so that memory follows source order.
//!
//! Triton deals a block's lanes to threads as it likes, and orders nothing in global memory. So any two accesses
//! that may touch one element, of which one writes, get a barrier between them.

use crate::gpu::decide::{Context, is_same_place};
use ferrion_ir::{Access, Inst, MemoryOrder, Op, Region};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Barriers {
    pub before: BTreeSet<Inst>,
    pub after: BTreeSet<Inst>,
    /// The loops that have one at the end of each turn.
    pub between_turns: BTreeSet<Inst>,
}

impl Barriers {
    pub fn of(cx: &Context<'_>) -> Barriers {
        let mut barriers = Barriers::default();
        barriers.walk(cx, cx.kernel.body, &mut BTreeSet::new());
        barriers
    }

    /// Whether the body of the loop `around` has any. Triton must then fetch nothing ahead in it.
    pub fn are_within(&self, cx: &Context<'_>, around: Inst) -> bool {
        let has_one =
            |inst: &Inst| [&self.before, &self.after, &self.between_turns].iter().any(|it| it.contains(inst));
        self.between_turns.contains(&around) || inside(cx, around).iter().any(has_one)
    }

    /// `pending` has the accesses that may have been made since the last barrier.
    fn walk(&mut self, cx: &Context<'_>, region: Region, pending: &mut BTreeSet<Inst>) {
        use MemoryOrder::{AcqRel, Acquire, Release};
        for &inst in &cx.kernel.regions[region].insts {
            // One thread releases or acquires for the whole program.
            let (releases, acquires) = match cx.op(inst) {
                Op::Atomic { order, .. } => {
                    (matches!(order, Release | AcqRel), matches!(order, Acquire | AcqRel))
                }
                Op::Snippet(snippet) => (!snippet.tensors.is_empty(), !snippet.tensors.is_empty()),
                op => (*op == Op::Fence, false),
            };
            // A barrier ahead of a loop spares each of its turns one.
            let is_loop = matches!(cx.op(inst), Op::For { .. } | Op::While { .. });
            let next = if is_loop { inside(cx, inst) } else { vec![inst] };
            if releases || pending.iter().any(|&a| next.iter().any(|&b| conflict(cx, a, b).is_some())) {
                self.before.insert(inst);
                pending.clear();
            }
            pending.extend(cx.op(inst).access().filter(|access| !cx.is_read_only(access)).map(|_| inst));
            if is_loop {
                self.walk_loop(cx, inst, &next, pending);
            } else if let Op::If { then, otherwise, .. } = *cx.op(inst) {
                let mut other = pending.clone();
                self.walk(cx, then, pending);
                self.walk(cx, otherwise, &mut other);
                pending.extend(other);
            }
            if acquires {
                self.after.insert(inst);
                pending.clear();
            }
        }
    }

    fn walk_loop(&mut self, cx: &Context<'_>, around: Inst, body: &[Inst], pending: &mut BTreeSet<Inst>) {
        let mut own = BTreeSet::new();
        for region in cx.op(around).regions() {
            self.walk(cx, region, &mut own);
            // The loop may end after its condition.
            pending.extend(&own);
        }
        let meet = |late: Inst, early: Inst| {
            conflict(cx, late, early).is_some_and(|(a, b)| !(is_same_place(a, b) && cx.moves_on(a, around)))
        };
        let has_programs = cx.is_program_loop(around);
        if !has_programs && own.iter().any(|&late| body.iter().any(|&early| meet(late, early))) {
            self.between_turns.insert(around);
        }
    }
}

fn inside(cx: &Context<'_>, around: Inst) -> Vec<Inst> {
    cx.op(around).regions().into_iter().flat_map(|region| cx.kernel.walk(region)).collect()
}

/// The accesses of two instructions, if their order may matter.
fn conflict<'a>(cx: &Context<'a>, first: Inst, second: Inst) -> Option<(&'a Access, &'a Access)> {
    let (a, b) = cx.op(first).access().zip(cx.op(second).access())?;
    (cx.may_overlap(a, b) && !cx.is_read_only(a) && !cx.is_read_only(b) && !cx.commute(first, second))
        .then_some((a, b))
}
