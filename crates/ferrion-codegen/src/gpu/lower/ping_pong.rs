//! Two warpgroups take turns at issuing a pair of dots, so that one's other work runs under the other's dots.

use super::Lowering;
use crate::gpu::decide::{Residence, Unit};
use crate::gpu::roles::Meeting;
use crate::gpu::thread::{Expr, Stmt, WARPGROUP};
use ferrion_ir::{Inst, Op, Value};

const TURN_BARRIER: u32 = Meeting::Turns as u32;

impl Lowering<'_> {
    /// Whether `dot` is the first and whether it is the last of two dots that are issued back to back in a loop.
    pub(super) fn turn_ends(&self, dot: Inst) -> (bool, bool) {
        let pairs = self.turn_pairs();
        (pairs.iter().any(|pair| pair.0 == dot), pairs.iter().any(|pair| pair.1 == dot))
    }

    fn turn_pairs(&self) -> Vec<(Inst, Inst)> {
        let cx = self.cx;
        let is_wgmma = |inst: &Inst| self.decided.dots.get(inst).is_some_and(|plan| plan.unit == Unit::Wgmma);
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
            let is_flat = insts.iter().all(|&inst| cx.op(inst).regions().is_empty());
            let at = work.iter().position(is_wgmma).filter(|_| is_flat && !self.overlaps_turns(inst))?;
            work.get(at + 1).filter(|next| is_wgmma(next)).map(|&next| (work[at], next))
        };
        let takes_turns = cx.choices.ping_pong && cx.choices.threads() == 2 * WARPGROUP;
        cx.order.iter().filter(|_| takes_turns).filter_map(pair).collect()
    }

    fn turn_barrier(&self, other: bool) -> Expr {
        ((self.warp.clone() >> 2) ^ u32::from(other)) + TURN_BARRIER
    }

    pub(super) fn take_turn(&mut self) {
        self.code.push(Stmt::Barrier { id: self.turn_barrier(false), threads: 2 * WARPGROUP });
        self.has_turn = true;
    }

    pub(super) fn pass_turn(&mut self) {
        if std::mem::take(&mut self.has_turn) {
            self.code.push(Stmt::BarrierArrive { id: self.turn_barrier(true), threads: 2 * WARPGROUP });
        }
    }

    /// Emits `fill` with the first turn given to the first warpgroup, and the last one taken back.
    pub(super) fn taking_turns(&mut self, fill: impl FnOnce(&mut Self)) {
        let [id, threads] = [TURN_BARRIER, 2 * WARPGROUP];
        let is_first = self.warp.clone().below(4);
        let takes_turns = Expr::bool(!self.turn_pairs().is_empty());
        self.when(takes_turns.clone() & !is_first.clone(), |this| {
            this.code.push(Stmt::BarrierArrive { id: Expr::int(id), threads })
        });
        fill(self);
        self.when(takes_turns & is_first, |this| {
            this.code.push(Stmt::Barrier { id: Expr::int(id), threads })
        });
    }
}
