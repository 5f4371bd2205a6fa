//! Replaces what the GPU has no instruction for.

use crate::gpu::{Feature, Target};
use ferrion_ir::{DType, Inst, Kernel, Op};
use ferrion_opt::passes::{Pass, Rewriter};

/// Accesses to `Bool` tensors become accesses to bytes, which make vectors. Without fp8 tensor cores, an
/// fp8 dot is widened to f16, which holds every such number.
pub fn legalise(kernel: &Kernel, target: &Target) -> Kernel {
    let mut legal = Rewriter::run(kernel, &mut Legalise { has_fp8: target.has(Feature::Fp8) });
    legal
        .tensors
        .values_mut()
        .filter(|tensor| tensor.dtype == DType::Bool)
        .for_each(|tensor| tensor.dtype = DType::U8);
    legal
}

struct Legalise {
    has_fp8: bool,
}

impl Pass for Legalise {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (mut op, results) = (rw.op(inst), &rw.old.insts[inst].results);
        let on_bools = op.access().is_some_and(|access| rw.old.tensors[access.tensor].dtype == DType::Bool);
        let (widened, dtype) = match &mut op {
            Op::Dot { lhs, rhs, .. }
                if !self.has_fp8 && matches!(rw.new.dtype(*lhs), DType::F8E4M3 | DType::F8E5M2) =>
            {
                (vec![lhs, rhs], DType::F16)
            }
            Op::Load(_) if on_bools => (vec![], DType::U8),
            Op::Store(_, value) if on_bools => (vec![value], DType::U8),
            Op::Atomic { value, expected, .. } if on_bools => {
                ([value].into_iter().chain(expected).collect(), DType::U8)
            }
            _ => {
                rw.copy(self, inst);
                return;
            }
        };
        widened.into_iter().for_each(|operand| *operand = rw.cast(*operand, dtype));
        let types = results
            .iter()
            .map(|&result| rw.old.ty(result).with_dtype(if on_bools { dtype } else { rw.old.dtype(result) }));
        for (&result, value) in results.iter().zip(rw.emit_all(op, types.collect())) {
            let value = rw.cast(value, rw.old.dtype(result));
            rw.bind(result, value);
        }
    }
}
