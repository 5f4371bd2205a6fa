//! The branch that each warp takes for its role. One thread of the producer runs the kernel's skeleton and fills
//! the rings; the consumers run the kernel.

use super::Lowering;
use crate::gpu::roles::Role;
use crate::gpu::thread::{Expr, Shuffle, Stmt};
use ferrion_ir::{Op, Region};

impl Lowering<'_> {
    /// Emits the whole kernel.
    pub(super) fn roles(&mut self) {
        let roles = self.decided.roles;
        if self.has_wgmma() || roles.producer.is_some() {
            self.warp = self.code.define("warp", self.warp.clone().shuffle(Shuffle::Index, Expr::int(0)));
        }
        let Some(producer) = roles.producer else { return self.consume() };
        self.set_up_rings();
        let mut then = self.play("The producer.", producer, |this| {
            this.when(this.thread.clone().equals(this.cx.choices.threads()), |this| {
                this.produce(this.cx.kernel.body, None);
                this.report_failure();
            });
        });
        let otherwise = self.play("The consumers.", roles.consumers, Self::consume);
        then.extend(vec![Stmt::ClusterBarrier; self.cluster_meetings]);
        self.code.push(Stmt::If {
            condition: !self.warp.clone().below(roles.consumers.warps),
            then,
            otherwise,
        });
        // No block may leave while its peer can still signal it.
        if self.shares_rings() {
            self.code.push(Stmt::ClusterBarrier);
        }
    }

    fn play(&mut self, title: &str, role: Role, fill: impl FnOnce(&mut Self)) -> Vec<Stmt> {
        self.block(|this| {
            this.code.comment(title);
            let at_launch = this.decided.roles.launch_registers;
            if role.registers != at_launch {
                this.code
                    .push(Stmt::SetRegisters { increase: role.registers > at_launch, count: role.registers });
            }
            fill(this);
        })
    }

    /// The consumers wait for every thread of the cluster, outside any loop. A producer comes when it is done.
    pub(super) fn meet_cluster(&mut self) {
        self.code.push(Stmt::ClusterBarrier);
        self.cluster_meetings += 1;
    }

    fn consume(&mut self) {
        let body = self.cx.kernel.body;
        self.with_baton(|this| {
            this.scoped(body, |this| {
                this.instructions(body);
                this.retire_all();
            });
        });
        if !self.tensor_stores.is_empty() {
            self.when(self.lane().equals(0), |this| this.code.push(Stmt::BulkWait { pending: 0 }));
        }
        self.report_failure();
    }

    fn produce(&mut self, region: Region, index: Option<Expr>) {
        let data = &self.cx.kernel.regions[region];
        self.scoped(region, |this| {
            index.into_iter().for_each(|index| this.bind_scalar(data.params[0], index));
            for &inst in data.insts.iter().filter(|inst| this.decided.streams.skeleton.contains(inst)) {
                match *this.cx.op(inst) {
                    Op::For { body, .. } => this.counted(inst, |this, index| this.produce(body, Some(index))),
                    Op::If { condition, then, otherwise } => {
                        let condition = this.scalar(condition);
                        let [then, otherwise] =
                            [then, otherwise].map(|arm| this.block(|this| this.produce(arm, None)));
                        this.code.push(Stmt::If { condition, then, otherwise });
                    }
                    _ if this.decided.streams.is_streamed(inst) => this.fill_slot(inst),
                    _ => this.inst(inst),
                }
            }
        });
    }
}
