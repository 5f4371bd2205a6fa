//! Runs several turns of a narrow loop at once, as the lanes of a new first dimension.
//!
//! ```text
//! for j in range(first, last):  total += values[j] * x[columns[j]]
//! ```
//! leaves all threads but one idle, and waits for two loads in each turn. Widened, each thread takes turns of its
//! own and keeps its own `total`, and those are summed after the loop.

use crate::Remark;
use crate::gpu::decide::Context;
use ferrion_ir::{Axis, BinaryOp, Combine, CompareOp, Inst, Kernel, Number, Op, SecondaryMap, Type, Value};
use ferrion_opt::analysis::{Merge, Merges};
use ferrion_opt::passes::{Pass, Rewriter, simplify};
use std::collections::BTreeMap;

/// What a thread holds of a widened block that is no scalar in each turn: four vectors on their way.
const LANES_PER_THREAD: u64 = 16;
/// Rows of sparse matrices are often no longer.
const MOST_TURNS_OF_BLOCKS: u64 = 16;

/// `None` if no loop gains.
pub fn widen_loops(context: &Context<'_>) -> Option<(Kernel, Vec<Remark>)> {
    let loops: BTreeMap<Inst, Wide> =
        context.order.iter().filter_map(|&inst| Some((inst, Wide::of(context, inst)?))).collect();
    let remark = |(&inst, wide): (&Inst, &Wide)| {
        Remark::on(
            context.kernel,
            inst,
            (true, format!("the threads share {} turns of the loop", wide.turns)),
        )
    };
    let remarks: Vec<Remark> = loops.iter().map(remark).collect();
    (!loops.is_empty()).then(|| (simplify(&Rewriter::run(context.kernel, &mut Widen(loops))), remarks))
}

struct Wide {
    turns: u64,
    /// How each carried value gathers its terms.
    folds: Vec<BinaryOp>,
}

impl Wide {
    fn of(context: &Context<'_>, around: Inst) -> Option<Wide> {
        let &Op::For { begin, end, step, body, .. } = context.op(around) else { return None };
        let (kernel, step) = (context.kernel, context.plain_step(step).filter(|&step| step <= 1 << 10)?);
        let (region, mut is_loaded) = (&kernel.regions[body], SecondaryMap::<Value, bool>::new());
        let (mut widest, mut loads, mut gathers) = (1, false, false);
        for &inst in &region.insts {
            let op = context.op(inst);
            let is_known = op.is_elementwise() || op.access().is_some();
            let is_plain = matches!(op, Op::Reduce { combine: Combine::Binary(_), .. });
            (is_known || is_plain || matches!(op, Op::View { .. } | Op::Reshape(_) | Op::Assert { .. }))
                .then_some(())?;
            let of_loads = op.operands().iter().any(|&operand| is_loaded[operand]);
            loads |= matches!(op, Op::Load(_));
            gathers |= op.access().is_some_and(|access| access.indices.iter().any(|&index| is_loaded[index]));
            for &result in &kernel.insts[inst].results {
                is_loaded[result] = of_loads || matches!(op, Op::Load(_));
                widest = widest.max(kernel.ty(result).elements());
            }
        }
        let threads = 1 << context.choices.thread_bits();
        let turns =
            match region.params.iter().map(|&param| kernel.ty(param).elements()).fold(widest, u64::max) {
                1 if loads => threads,
                widest if gathers => {
                    (threads * LANES_PER_THREAD / widest).min(MOST_TURNS_OF_BLOCKS.max(threads / widest))
                }
                _ => return None,
            };
        let span = context.indices[end].range.1 - context.indices[begin].range.0;
        let turns = turns.min((span.clamp(0, 1 << 20) as u64).div_ceil(step.into()).next_power_of_two());
        (turns > 1 && context.has_unordered_turns(around)).then_some(())?;
        let Merges { carried, is_watched } = Merges::of(kernel, &context.uses, around);
        let fold = |(merge, &param): (&Merge, &Value)| match *merge {
            Merge::Fold(op) if !is_watched && !kernel.dtype(param).is_narrow_float() => Some(op),
            _ => None,
        };
        Some(Wide { turns, folds: carried.iter().zip(&region.params[1..]).map(fold).collect::<Option<_>>()? })
    }
}

struct Widen(BTreeMap<Inst, Wide>);

impl Pass for Widen {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let Some((wide, Op::For { begin, end, step, inits, body })) =
            self.0.get(&inst).map(|it| (it, rw.op(inst)))
        else {
            rw.copy(self, inst);
            return;
        };
        let axis = Axis::Fixed(wide.turns);
        let start = |(&op, &init): (&BinaryOp, &Value)| {
            let ty = widened(&rw.ty(init), axis);
            rw.full(Number::identity(op, ty.dtype).expect("a fold has an identity"), &ty.axes)
        };
        let starts: Vec<Value> = wide.folds.iter().zip(&inits).map(start).collect();
        let types: Vec<Type> = starts.iter().map(|&start| rw.ty(start)).collect();
        let body = rw.build_region([&[rw.ty(begin)], &types[..]].concat(), |rw, params| {
            let (turn, left) =
                (rw.coordinate(rw.new.dtype(begin), &[axis], 0), rw.binary(BinaryOp::Sub, end, params[0]));
            let [first, step, left] = [params[0], step, left].map(|scalar| rw.splat(scalar, &[axis]));
            let distance = rw.binary(BinaryOp::Mul, turn, step);
            let mut turns = Turns { valid: rw.compare(CompareOp::Lt, distance, left), axis };
            let index = rw.binary(BinaryOp::Add, first, distance);
            let yields = rw.inline(&mut turns, body, &[&[index], &params[1..]].concat());
            let keep = |(next, &carried): (Value, &Value)| {
                let valid = turns.valid_in(rw, &rw.ty(carried).axes);
                rw.select(valid, next, carried)
            };
            yields.into_iter().zip(&params[1..]).map(keep).collect()
        });
        let turns = rw.int_like(wide.turns.into(), step);
        let step = rw.binary(BinaryOp::Mul, step, turns);
        let parts = rw.emit_all(Op::For { begin, end, step, inits: starts, body }, types);
        for (slot, (&op, init)) in wide.folds.iter().zip(inits).enumerate() {
            let total = rw.emit(
                Op::Reduce { inputs: vec![parts[slot]], dim: 0, combine: Combine::Binary(op) },
                rw.ty(init),
            );
            let total = rw.binary(op, init, total);
            rw.bind(rw.old.insts[inst].results[slot], total);
        }
    }
}

fn widened(ty: &Type, axis: Axis) -> Type {
    Type::new(ty.dtype, [&[axis], &ty.axes[..]].concat())
}

/// Copies a loop's body with a first dimension for its turns.
struct Turns {
    axis: Axis,
    valid: Value,
}

impl Turns {
    fn valid_in(&self, rw: &mut Rewriter<'_>, axes: &[Axis]) -> Value {
        rw.view(self.valid, (0..axes.len()).map(|dim| (dim == 0).then_some(0)).collect(), axes)
    }
}

impl Pass for Turns {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (mut op, mut axes) = (rw.old.insts[inst].op.clone(), vec![self.axis]);
        op.for_each_operand_mut(&mut |operand| {
            let (ty, new) = (rw.old.ty(*operand), rw.get(*operand));
            axes = widened(ty, self.axis).axes;
            let dims = [None].into_iter().chain((0..ty.rank()).map(Some));
            *operand =
                if rw.new.ty(new).rank() > ty.rank() { new } else { rw.view(new, dims.collect(), &axes) };
        });
        match &mut op {
            Op::View { dims, .. } => {
                *dims = [Some(0)].into_iter().chain(dims.iter().map(|it| it.map(|dim| dim + 1))).collect()
            }
            Op::Reduce { dim, .. } => *dim += 1,
            Op::Assert { condition, .. } => {
                let (valid, holds) = (self.valid_in(rw, &axes), rw.full(Number::from_bool(true), &axes));
                *condition = rw.select(valid, *condition, holds);
            }
            Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } => {
                let valid = self.valid_in(rw, &axes);
                access.mask = Some(access.mask.map_or(valid, |mask| rw.binary(BinaryOp::And, mask, valid)));
            }
            _ => {}
        }
        rw.replace(self, inst, op);
    }

    fn retype(&self, ty: &Type) -> Type {
        widened(ty, self.axis)
    }
}
