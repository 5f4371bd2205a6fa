//! Atomics take no mask, so kernels add `where(wanted, value, 0)`. Here that becomes a mask.

use ferrion_ir::{AtomicOp, BinaryOp, Inst, Kernel, MemoryOrder, Op};
use ferrion_opt::analysis::Uses;
use ferrion_opt::passes::{Pass, Rewriter};

/// Leaves out the lanes of a relaxed `atomic_add` that choose 0, if nothing reads the old values.
pub fn skip_zero_adds(kernel: Kernel) -> Kernel {
    let has_atomics = kernel.insts.values().any(|inst| matches!(inst.op, Op::Atomic { .. }));
    if has_atomics { Rewriter::run(&kernel, &mut SkipZeroAdds { uses: Uses::of(&kernel) }) } else { kernel }
}

struct SkipZeroAdds {
    uses: Uses,
}

impl Pass for SkipZeroAdds {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let mut op = rw.op(inst);
        if let Op::Atomic { op: AtomicOp::Add, order: MemoryOrder::Relaxed, access, value, .. } = &mut op
            && self.uses.count(rw.old.insts[inst].results[0]) == 0
            && let Some(&Op::Select { condition, on_true, on_false }) = rw.new.op(*value)
            && rw.new.constant(on_false).is_some_and(|number| !number.as_bool())
        {
            access.mask =
                Some(access.mask.map_or(condition, |mask| rw.binary(BinaryOp::And, mask, condition)));
            *value = on_true;
            rw.replace(self, inst, op);
        } else {
            rw.copy(self, inst);
        }
    }
}
