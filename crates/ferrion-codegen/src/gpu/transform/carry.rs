//! Gathers in registers the updates of an atomic that are known to go to one place: those of the lanes along a
//! dimension, and those of the turns of a loop. In a persistent kernel that loop may be the one over programs.

use crate::Remark;
use crate::gpu::Target;
use crate::gpu::choices::Choices;
use crate::gpu::decide::Context;
use ferrion_ir::{BinaryOp, Combine, CompareOp, DType, Inst, Kernel, Number, Op, Value};
use ferrion_opt::passes::{Pass, Rewriter, simplify};

const MOST_LANES_PER_THREAD: u64 = 16;

/// `kernel` is simplified, so that what does not change in a loop stands outside it.
pub fn carry_updates(
    mut kernel: Kernel,
    target: &Target,
    choices: &Choices,
    remarks: &mut Vec<Remark>,
) -> Kernel {
    while kernel.insts.values().any(|inst| matches!(inst.op, Op::Atomic { .. })) {
        let context = Context::new(&kernel, target, choices);
        let gather = |&inst: &Inst| {
            let carried = Carry::of(&context, inst).map(|mut carry| Rewriter::run(&kernel, &mut carry));
            let reduced =
                || Lanes::of(&context, inst).map(|mut lanes| simplify(&Rewriter::run(&kernel, &mut lanes)));
            Some((inst, carried.or_else(reduced)?))
        };
        let Some((atomic, gathered)) = context.order.iter().find_map(gather) else { break };
        let remark = Remark::on(&kernel, atomic, (true, "the updates are gathered in registers".into()));
        remarks.extend((!remarks.contains(&remark)).then_some(remark));
        kernel = gathered;
    }
    kernel
}

/// How the updates of `atomic` are joined, and what that starts from. Narrow floats are joined in float32.
fn fold_of(context: &Context<'_>, atomic: Inst) -> Option<(BinaryOp, Number)> {
    let op = BinaryOp::from_name(context.blind_update(atomic)?.name())?;
    let dtype = context.kernel.dtype(context.accessed(atomic));
    Some((op, Number::identity(op, if dtype.is_narrow_float() { DType::F32 } else { dtype })?))
}

/// An atomic whose indices all repeat along `dim`.
struct Lanes {
    atomic: Inst,
    dim: usize,
    fold: (BinaryOp, Number),
}

impl Lanes {
    fn of(context: &Context<'_>, atomic: Inst) -> Option<Lanes> {
        let (fold, access) = (fold_of(context, atomic)?, context.op(atomic).access()?);
        let (kernel, shape) = (context.kernel, context.shape(context.accessed(atomic)));
        let repeats = |&dim: &usize| {
            let mut places = access.indices.iter().chain(&access.base);
            shape.mask(dim) != 0
                && places.all(
                    |&index| matches!(kernel.op(index), Some(Op::View { dims, .. }) if dims[dim].is_none()),
                )
        };
        (0..shape.rank()).find(repeats).map(|dim| Lanes { atomic, dim, fold })
    }
}

impl Pass for Lanes {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let mut update = rw.op(inst);
        let (Op::Atomic { access, value, .. }, true) = (&mut update, inst == self.atomic) else {
            rw.copy(self, inst);
            return;
        };
        let (dim, (op, identity), mut ty) = (self.dim, self.fold, rw.ty(*value));
        let (mut terms, identity) = (rw.cast(*value, identity.dtype()), rw.full(identity, &ty.axes));
        ty.axes.remove(dim);
        let reduce = |rw: &mut Rewriter<'_>, op: BinaryOp, block: Value| {
            let reduced = ty.with_dtype(rw.new.dtype(block));
            rw.emit(Op::Reduce { inputs: vec![block], dim, combine: Combine::Binary(op) }, reduced)
        };
        if let Some(mask) = &mut access.mask {
            terms = rw.select(*mask, terms, identity);
            *mask = reduce(rw, BinaryOp::Or, *mask);
        }
        for index in access.indices.iter_mut().chain(&mut access.base) {
            let Some(Op::View { source, mut dims }) = rw.new.op(*index).cloned() else {
                unreachable!("it repeats")
            };
            dims.remove(dim);
            *index = rw.view(source, dims, &ty.axes);
        }
        let total = reduce(rw, op, terms);
        *value = rw.cast(total, ty.dtype);
        rw.emit(update, ty);
    }
}

struct Carry {
    atomic: Inst,
    around: Inst,
    op: BinaryOp,
    identity: Number,
    mask_varies: bool,
    /// What has been gathered so far.
    total: Option<Value>,
}

impl Carry {
    fn of(context: &Context<'_>, atomic: Inst) -> Option<Carry> {
        let (op, identity) = fold_of(context, atomic)?;
        let around = *context.owners(atomic).first()?;
        let (&Op::For { step, body, .. }, access) = (context.op(around), context.op(atomic).access()?) else {
            return None;
        };
        let ty = context.kernel.ty(context.accessed(atomic));
        let stays = access.indices.iter().chain(&access.base).all(|&index| !context.is_inside(body, index));
        let fits = ty.elements() <= MOST_LANES_PER_THREAD << context.choices.thread_bits();
        let mask_varies = access.mask.is_some_and(|mask| context.is_inside(body, mask));
        let is_private = context.kernel.shared.is_empty() && context.is_unordered(atomic);
        (stays && fits && is_private && context.plain_step(step).is_some()).then_some(Carry {
            atomic,
            around,
            op,
            identity,
            mask_varies,
            total: None,
        })
    }
}

impl Pass for Carry {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        match (rw.op(inst), self.total) {
            (Op::Atomic { access, value, .. }, Some(total)) if inst == self.atomic => {
                let term = rw.cast(value, self.identity.dtype());
                let joined = rw.binary(self.op, total, term);
                let mask = access.mask.filter(|_| self.mask_varies);
                self.total = Some(mask.map_or(joined, |mask| rw.select(mask, joined, total)));
            }
            (Op::For { begin, end, step, mut inits, body }, _) if inst == self.around => {
                let ty = rw.old.ty(rw.old.insts[self.atomic].results[0]);
                let identity = rw.full(self.identity, &ty.axes);
                inits.push(identity);
                let types: Vec<_> = inits.iter().map(|&init| rw.ty(init)).collect();
                let body = rw.build_region([&[rw.ty(begin)], &types[..]].concat(), |rw, params| {
                    self.total = params.last().copied();
                    let mut yields = rw.inline(self, body, params);
                    yields.extend(self.total);
                    yields
                });
                let results = rw.emit_all(Op::For { begin, end, step, inits, body }, types);
                rw.bind_all(&rw.old.insts[inst].results, &results);

                // Where no turn has made the update, its indices may be out of range.
                let (mut update, total) = (rw.op(self.atomic), results[results.len() - 1]);
                let Op::Atomic { access, value, .. } = &mut update else { unreachable!("it is an atomic") };
                rw.loc = rw.old.insts[self.atomic].loc;
                access.mask = Some(if self.mask_varies {
                    rw.compare(CompareOp::Ne, total, identity)
                } else {
                    let has_run = rw.compare(CompareOp::Lt, begin, end);
                    let has_run = rw.splat(has_run, &ty.axes);
                    access.mask.map_or(has_run, |mask| rw.binary(BinaryOp::And, mask, has_run))
                });
                *value = rw.cast(total, ty.dtype);
                rw.emit(update, ty.clone());
            }
            _ => {
                rw.copy(self, inst);
            }
        }
    }
}
