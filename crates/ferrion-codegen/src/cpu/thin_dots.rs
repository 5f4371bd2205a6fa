//! A dot with one row or one column reads each element of its other operand once, so packing that would cost
//! more than multiplying it. It becomes a sum of products, which reads the operand however it lies.

use ferrion_ir::{BinaryOp, Combine, Inst, Kernel, Op, Type};
use ferrion_opt::passes::{Pass, Rewriter};

pub fn as_sums(kernel: Kernel) -> Kernel {
    if kernel.walk(kernel.body).into_iter().any(|inst| single_dim(&kernel, inst).is_some()) {
        Rewriter::run(&kernel, &mut ThinDots)
    } else {
        kernel
    }
}

/// The dimension of a dot's result, its rows or its columns, that has length 1.
fn single_dim(kernel: &Kernel, inst: Inst) -> Option<usize> {
    let Op::Dot { acc, .. } = kernel.insts[inst].op else { return None };
    let lengths = kernel.ty(acc).lengths();
    (lengths.len() - 2..lengths.len()).rfind(|&dim| lengths[dim] == 1)
}

struct ThinDots;

impl Pass for ThinDots {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (Some(single), Op::Dot { lhs, rhs, acc, .. }) = (single_dim(rw.old, inst), rw.op(inst)) else {
            rw.copy(self, inst);
            return;
        };
        let Type { dtype, axes } = rw.ty(acc);
        // The matrix is summed along the dimension where the result has one lane, and the vector along the other.
        let other = 2 * axes.len() - 3 - single;
        let (matrix, vector) = if single > other { (lhs, rhs) } else { (rhs, lhs) };
        let [matrix, vector] = [matrix, vector].map(|operand| rw.cast(operand, dtype));
        let mut ty = rw.ty(matrix);
        let walked = |dim: usize| (dim != other).then_some(if dim == single { other } else { dim });
        let vector = rw.view(vector, (0..axes.len()).map(walked).collect(), &ty.axes);
        let products = rw.binary(BinaryOp::Mul, matrix, vector);
        ty.axes.remove(single);
        let combine = Combine::Binary(BinaryOp::Add);
        let sums = rw.emit(Op::Reduce { inputs: vec![products], dim: single, combine }, ty);
        let kept = |dim: usize| (dim != single).then(|| dim - usize::from(dim > single));
        let sums = rw.view(sums, (0..axes.len()).map(kept).collect(), &axes);
        let result = rw.binary(BinaryOp::Add, acc, sums);
        rw.bind(rw.old.insts[inst].results[0], result);
    }
}
