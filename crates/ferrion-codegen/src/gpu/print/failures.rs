//! Failed assertions, reported as CUDA's own `assert` reports them.

use super::Printer;
use crate::gpu::thread::Expr;
use crate::text::string_literal;
use ferrion_ir::Error;

/// The kernel that reports what [`crate::gpu::thread::Program::defers_failure`] has left in memory.
pub const REPORTER: &str = "report_failure";

impl Printer<'_> {
    pub(super) fn fail(&mut self, number: &Expr) -> String {
        let program = self.program;
        let case = |(number, error): (usize, &Error)| {
            let at = error.location.clone().unwrap_or_default();
            let message = string_literal(&format!("{} at {}: {}", error.kind, at.text.trim(), error.cause));
            let (file, function) = (string_literal(&at.file), string_literal(&program.name));
            format!(
                "  if (number == {number}) __assertfail({message}, {file}, {}, {function}, 1);\n",
                at.line
            )
        };
        self.define("fail", || {
            let cases: String = program.failures.iter().enumerate().map(case).collect();
            format!("__device__ int failure = -1;\nDEVICE void fail(int number) {{\n{cases}}}")
        });
        let number = self.expr(number);
        if !program.defers_failure {
            // One line on stderr is enough.
            return format!("if (atomicCAS(&failure, -1, {number}) < 0) fail({number})");
        }
        let wait = self.call("wait_for_earlier_kernel", &[]);
        self.define(REPORTER, || {
            format!("extern \"C\" __global__ void {REPORTER}() {{ {wait}; fail(failure); }}")
        });
        format!("failure = {number}")
    }
}
