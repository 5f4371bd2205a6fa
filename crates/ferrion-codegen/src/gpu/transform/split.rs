//! Deals the turns of a long sum to the blocks of a cluster.
//!
//! Each block runs the loop over every `blocks`th turn. The lowering then adds up what they carry, and the first
//! block alone runs the rest.

use ferrion_ir::{BinaryOp, CompareOp, DType, Inst, Kernel, Number, Op, Size, Type, Value};
use ferrion_opt::analysis::{Merge, Merges, Uses};
use ferrion_opt::passes::{Pass, Rewriter};

/// The loop whose turns may run anywhere in any order, if it is the kernel's only one and holds all of its dots.
pub fn summing_loop(kernel: &Kernel, uses: &Uses) -> Option<Inst> {
    let op = |inst: Inst| &kernel.insts[inst].op;
    let around =
        *kernel.regions[kernel.body].insts.iter().find(|&&inst| matches!(op(inst), Op::For { .. }))?;
    let place = |inst: Inst| uses.ancestor_in(kernel.body, inst).map(|top| uses.place(top).1);
    let (mut has_dots, position) = (false, place(around));
    for inst in kernel.walk(kernel.body) {
        let is_dot = matches!(op(inst), Op::Dot { .. });
        let is_work = is_dot || matches!(op(inst), Op::For { .. } | Op::While { .. });
        let is_effect = op(inst).has_effect() && !matches!(op(inst), Op::Assert { .. });
        if (is_work && place(inst) != position) || (is_effect && place(inst) <= position) {
            return None;
        }
        has_dots |= is_dot;
    }
    let sums = &kernel.insts[around].results;
    let are_words = sums.iter().all(|&sum| matches!(kernel.dtype(sum), DType::F32 | DType::I32));
    let only_adds = || {
        let merges = Merges::of(kernel, uses, around);
        !merges.is_watched && merges.carried.iter().all(|merge| *merge == Merge::Fold(BinaryOp::Add))
    };
    (has_dots && !sums.is_empty() && are_words && only_adds()).then_some(around)
}

/// `kernel` is linearised, with clusters of one block. `None` if it has no such sum, with a constant step.
pub fn split_sum(kernel: &Kernel, blocks: u32) -> Option<Kernel> {
    let around = summing_loop(kernel, &Uses::of(kernel))?;
    let Op::For { step, .. } = kernel.insts[around].op else { return None };
    let step = kernel.constant(step).map(Number::as_int).filter(|step| (1..=1 << 16).contains(step))?;
    let insts = &kernel.regions[kernel.body].insts;
    let (before, after) = insts.split_at(insts.iter().position(|&inst| inst == around)?);

    let mut rewriter = Rewriter::new(kernel);
    let rw = &mut rewriter;
    copy_all(rw, before);
    rw.loc = kernel.insts[around].loc;
    let rank = rw.emit(Op::ProgramId(1), Type::scalar(DType::I32));
    let zero = rw.int_like(0, rank);
    let is_first = rw.compare(CompareOp::Eq, rank, zero);
    let Op::For { begin, end, inits, body, .. } = rw.op(around) else { return None };
    let [turn, round] = [step, step * i128::from(blocks)].map(|length| rw.int_like(length, begin));
    let rank = rw.cast(rank, rw.new.dtype(begin));
    let skipped = rw.binary(BinaryOp::Mul, rank, turn);
    let begin = rw.binary(BinaryOp::Add, begin, skipped);
    let inits = inits.into_iter().map(|init| counted_once(rw, init, is_first)).collect();
    let body = rw.copy_region(&mut Unchanged, body);
    rw.replace(&Unchanged, around, Op::For { begin, end, step: round, inits, body });
    let [then, otherwise] = [&after[1..], &[]].map(|insts| {
        rw.build_region(Vec::new(), |rw, _| {
            copy_all(rw, insts);
            Vec::new()
        })
    });
    rw.emit_all(Op::If { condition: is_first, then, otherwise }, Vec::new());
    rewriter.new.grid[1].end = Size::Const(blocks.into());
    Some(rewriter.new)
}

/// What a sum starts from: `init` in the first block, and 0 in the others.
fn counted_once(rw: &mut Rewriter<'_>, init: Value, is_first: Value) -> Value {
    if rw.new.constant(init).is_some_and(|start| !start.as_bool()) {
        return init;
    }
    let (condition, zero) = (rw.splat(is_first, &rw.ty(init).axes), rw.int_like(0, init));
    rw.select(condition, init, zero)
}

struct Unchanged;

impl Pass for Unchanged {}

fn copy_all(rw: &mut Rewriter<'_>, insts: &[Inst]) {
    for &inst in insts {
        rw.loc = rw.old.insts[inst].loc;
        rw.copy(&mut Unchanged, inst);
    }
}
