//! Two warpgroups pass a baton, and issue a pair of dots only while they hold it, so that one's other work
//! runs under the other's dots.

use super::Lowering;
use crate::gpu::decide::{Residence, Unit};
use crate::gpu::roles::Meeting;
use crate::gpu::thread::{Expr, Stmt, WARPGROUP};
use ferrion_ir::{Inst, Op, Value};

const BATON_BARRIER: u32 = Meeting::Baton as u32;

impl Lowering<'_> {
    /// Whether `dot` is the first and whether it is the last of two dots that are issued back to back in a loop.
    pub(super) fn pair_ends(&self, dot: Inst) -> (bool, bool) {
        let pairs = self.dot_pairs();
        (pairs.iter().any(|pair| pair.0 == dot), pairs.iter().any(|pair| pair.1 == dot))
    }

    fn dot_pairs(&self) -> Vec<(Inst, Inst)> {
        let cx = self.cx;
        let is_wgmma =
            |inst: &Inst| self.decided.dots.get(inst).is_some_and(|product| product.unit == Unit::Wgmma);
        let is_work = |&inst: &Inst| {
            let is_light = |&value: &Value| {
                cx.residence[value] != Residence::Stored || cx.kernel.ty(value).elements() == 1
            };
            !self.decided.streams.is_streamed(inst) && !cx.kernel.insts[inst].results.iter().all(is_light)
        };
        let pair = |&inst: &Inst| {
            let Op::For { body, .. } = *cx.op(inst) else { return None };
            let insts = &cx.kernel.regions[body].insts;
            let work: Vec<Inst> = insts.iter().copied().filter(is_work).collect();
            // A mask in shared memory takes a barrier, at which the baton's holder would wait for the other.
            let is_masked = |inst: Inst| self.decided.streams.of(inst).is_some_and(|it| it.mask().is_some());
            let is_flat = insts.iter().all(|&inst| cx.op(inst).regions().is_empty() && !is_masked(inst));
            let at = work.iter().position(is_wgmma).filter(|_| is_flat && !self.overlaps_turns(inst))?;
            work.get(at + 1).filter(|next| is_wgmma(next)).map(|&next| (work[at], next))
        };
        let alternates = cx.choices.ping_pong && cx.choices.threads() == 2 * WARPGROUP;
        cx.order.iter().filter(|_| alternates).filter_map(pair).collect()
    }

    fn baton_barrier(&self, other: bool) -> Expr {
        ((self.warp.clone() >> 2) ^ u32::from(other)) + BATON_BARRIER
    }

    pub(super) fn take_baton(&mut self) {
        self.code.push(Stmt::Barrier { id: self.baton_barrier(false), threads: 2 * WARPGROUP });
        self.has_baton = true;
    }

    pub(super) fn pass_baton(&mut self) {
        if std::mem::take(&mut self.has_baton) {
            self.code.push(Stmt::BarrierArrive { id: self.baton_barrier(true), threads: 2 * WARPGROUP });
        }
    }

    /// Emits `fill` with the baton given to the first warpgroup, and taken back at the end.
    pub(super) fn with_baton(&mut self, fill: impl FnOnce(&mut Self)) {
        let [id, threads] = [BATON_BARRIER, 2 * WARPGROUP];
        let is_first = self.warp.clone().below(4);
        let alternates = Expr::bool(!self.dot_pairs().is_empty());
        self.when(alternates.clone() & !is_first.clone(), |this| {
            this.code.push(Stmt::BarrierArrive { id: Expr::int(id), threads })
        });
        fill(self);
        self.when(alternates & is_first, |this| this.code.push(Stmt::Barrier { id: Expr::int(id), threads }));
    }
}
