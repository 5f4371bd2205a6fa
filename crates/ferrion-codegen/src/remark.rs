//! What a back end tells `ferrion explain` of its decisions.

use ferrion_ir::{Inst, Kernel};

/// A fast path that a line of the kernel took, or why it did not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remark {
    pub line: u32,
    pub taken: bool,
    pub text: String,
}

/// Whether a fast path was taken, and what to say of it.
pub(crate) type Verdict = (bool, String);

impl Remark {
    pub(crate) fn on(kernel: &Kernel, inst: Inst, (taken, text): Verdict) -> Remark {
        Remark { line: kernel.location(inst).line, taken, text }
    }
}
