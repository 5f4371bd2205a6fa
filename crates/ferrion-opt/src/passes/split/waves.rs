//! Stream-K: the programs that fill whole waves run as they are, and only the rest are split.
//!
//! 144 tiles take two waves on 132 multiprocessors. With 128 of them whole and the other 16 in 8 parts each, they
//! take one wave and an eighth, and only those 16 pass through the workspace.

use super::apply;
use crate::BlockSizes;
use crate::passes::{Pass, Rewriter};
use ferrion_ir::{BinaryOp, Inst, Kernel, Op, Size};

/// Where to cut a grid with these `counts`, so that the most programs come first, and at most `wanted`: a
/// dimension, the steps along it, and the programs that they hold.
pub fn whole_rows(counts: &[u64], wanted: u64) -> Option<(usize, u64, u64)> {
    let all =
        counts.iter().try_fold(1u64, |all, &count| all.checked_mul(count)).filter(|&all| all > wanted)?;
    let cut = |(dim, &count): (usize, &u64)| (dim, wanted / (all / count), wanted - wanted % (all / count));
    counts.iter().enumerate().map(cut).filter(|cut| cut.1 > 0).max_by_key(|cut| cut.2)
}

/// The kernel over its first programs and over the rest, if its grid is known.
pub fn cut_grid(kernel: &Kernel, sizes: &BlockSizes, wanted: u64) -> Option<[Kernel; 2]> {
    let grid = kernel.specialise(&|site| sizes.get(&site).copied()).ok()?.grid;
    let counts: Vec<u64> = grid.iter().map(|dim| dim.static_count()).collect::<Option<_>>()?;
    let (dim, steps, _) = whole_rows(&counts, wanted)?;
    let edge = Size::Const(grid[dim].begin.constant()? + steps as i64 * grid[dim].step_size().constant()?);
    let (mut first, mut rest) = (kernel.clone(), Rewriter::run(kernel, &mut Onwards { dim, steps }));
    (first.grid[dim].end, rest.grid[dim].begin) = (edge, edge);
    Some([first, rest])
}

struct Onwards {
    dim: usize,
    steps: u64,
}

impl Pass for Onwards {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        rw.copy(self, inst);
        if rw.old.insts[inst].op == Op::ProgramId(self.dim) {
            let result = rw.old.insts[inst].results[0];
            let moved = apply(rw, BinaryOp::Add, rw.get(result), self.steps.into());
            rw.bind(result, moved);
        }
    }
}
