//! Fences, pauses and calls to other nodes, which a program makes with all of its threads.

use super::Lowering;
use crate::gpu::thread::{Expr, Stmt, Var};
use ferrion_ir::{DType, NetworkCall, Number, Value};

impl Lowering<'_> {
    /// Each thread's fence then covers the earlier accesses of all, and precedes its own later ones.
    pub(super) fn fence(&mut self) {
        self.barrier();
        self.code.push(Stmt::Fence);
    }

    /// One thread reads the clock for all, or they would part ways at the deadline.
    pub(super) fn pause(&mut self, nanoseconds: Value, result: Value) {
        let nanoseconds = self.scalar(nanoseconds);
        self.by_one_thread("clock", result, |clock| Stmt::Pause { nanoseconds, clock });
    }

    pub(super) fn network(&mut self, call: NetworkCall, arguments: &[Value], result: Value) {
        let arguments = arguments.iter().map(|&argument| self.scalar(argument)).collect();
        self.by_one_thread("answer", result, |answer| Stmt::Network { call, arguments, answer });
    }

    /// `statement` fills a variable, from which all threads get `result`.
    fn by_one_thread(&mut self, name: &str, result: Value, statement: impl FnOnce(Var) -> Stmt) {
        let layout = self.uniform();
        let filled = self.code.variable(name, Number::zero(DType::I64).into());
        self.when(self.is_owner(&layout), |this| this.code.push(statement(filled)));
        let own = self.declare(name, DType::I64, &layout, false);
        self.code.set_element(own.var, Expr::int(0), self.code.read(filled));
        let everywhere = self.exchange(&own, &layout);
        self.bind(result, everywhere);
    }
}
