//! Fences and pauses, which a program makes with all of its threads.

use super::Lowering;
use crate::gpu::thread::{Expr, Stmt};
use ferrion_ir::{DType, Number, Value};

impl Lowering<'_> {
    /// Each thread's fence then covers the earlier accesses of all, and precedes its own later ones.
    pub(super) fn fence(&mut self) {
        self.barrier();
        self.code.push(Stmt::Fence);
    }

    /// One thread reads the clock for all, or they would part ways at the deadline.
    pub(super) fn pause(&mut self, nanoseconds: Value, result: Value) {
        let (nanoseconds, layout) = (self.scalar(nanoseconds), self.uniform());
        let clock = self.code.variable("clock", Number::zero(DType::I64).into());
        self.when(self.is_owner(&layout), |this| this.code.push(Stmt::Pause { nanoseconds, clock }));
        let own = self.declare("now", DType::I64, &layout, false);
        self.code.set_element(own.var, Expr::int(0), self.code.read(clock));
        let everywhere = self.exchange(&own, &layout);
        self.bind(result, everywhere);
    }
}
