//! Assertions. A branch at each would keep loads from being issued together, so a thread only notes the first
//! that has failed, and tests that note when its work is done.

use super::Lowering;
use crate::gpu::decide::Context;
use crate::gpu::thread::{Care, Expr, Stmt};
use ferrion_ir::{BinaryOp, Error, Inst, Op, Value};

/// The error of `inst`, if it is an assertion.
fn error(cx: &Context<'_>, inst: Inst) -> Option<Error> {
    let Op::Assert { kind, message, .. } = cx.op(inst) else { return None };
    Some(Error::new(*kind, message).at(cx.kernel.location(inst)))
}

/// The errors of all assertions, in program order and each once.
pub fn failures(cx: &Context<'_>) -> Vec<Error> {
    let mut failures = Vec::new();
    for error in cx.order.iter().filter_map(|&inst| error(cx, inst)) {
        if !failures.contains(&error) {
            failures.push(error);
        }
    }
    failures
}

impl Lowering<'_> {
    pub(super) fn assert(&mut self, inst: Inst, condition: Value) {
        let (error, failed) = (error(self.cx, inst), self.failed.expect("the kernel has assertions"));
        let number = self.failures.iter().take_while(|&other| Some(other) != error.as_ref()).count();
        // A view shows every lane of its source, and no other.
        let (root, _) = self.cx.root_of(condition);
        let layout = self.layout_of(root);
        self.require(root, &layout);
        let holds = self.code.variable("holds", Expr::bool(true));
        self.unroll(layout.register_count(), |this, register| {
            this.code.set(holds, this.code.read(holds) & this.element(root, &layout, register));
        });
        let first = self.code.read(failed).binary(BinaryOp::Min, Care::Relaxed, Expr::int(number as u32));
        self.code.set(failed, self.code.read(holds).select(self.code.read(failed), first));
    }

    /// Fails the launch if one of this thread's assertions has failed.
    pub(super) fn report_failure(&mut self) {
        let Some(failed) = self.failed.map(|failed| self.code.read(failed)) else { return };
        self.when(failed.clone().below(self.failures.len() as u32), |this| {
            this.code.push(Stmt::Fail(failed))
        });
    }

    /// Whether the kernel must make no call: ptxas runs the `wgmma`s of one that does one at a time, and a
    /// producer that has given up its registers has too few. But a `while` may never end after a failure in it.
    pub(super) fn defers_failure(&self) -> bool {
        let cx = self.cx;
        let is_in_while = |&inst: &Inst| {
            matches!(cx.op(inst), Op::Assert { .. })
                && cx.loops_around(inst).into_iter().any(|around| matches!(cx.op(around), Op::While { .. }))
        };
        let hands_over = self.decided.roles.hands_registers_over();
        self.failed.is_some() && (self.has_wgmma() || hands_over) && !cx.order.iter().any(is_in_while)
    }
}
