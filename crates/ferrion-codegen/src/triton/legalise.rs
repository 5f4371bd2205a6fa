//! Takes every axis of one lane out of the types, and replaces what Triton has no operation for.
//!
//! Triton finds a matrix instruction, a pipeline or a vector only in blocks of the plainest rank, and its
//! analyses lose track at a reshape. So `[1, 128, 64]` becomes `[128, 64]`, and `[1]` a scalar.

use ferrion_ir::{
    Axis, BinaryOp, Combine, CompareOp, DType, Inst, Kernel, Number, Op, Precision, Type, Value,
};
use ferrion_opt::analysis::Indices;
use ferrion_opt::passes::{Pass, Rewriter};

/// The least bytes and elements along the summed dimension of `tl.dot`.
const LEAST_DEPTH_BYTES: u64 = 32;
const LEAST_DEPTH: u64 = 16;

/// `kernel` is padded.
pub fn legalise(kernel: &Kernel) -> Kernel {
    Rewriter::run(kernel, &mut Legalise { indices: Indices::of(kernel) })
}

/// Whether the fence `inst` is there only to keep the passes from moving anything across a snippet.
pub fn guards_snippet(kernel: &Kernel, inst: Inst) -> bool {
    let mut effects = kernel.walk(kernel.body);
    effects.retain(|&it| kernel.insts[it].op.has_effect());
    let is_snippet = |it: Inst| matches!(kernel.insts[it].op, Op::Snippet(_));
    effects.windows(2).any(|pair| pair.contains(&inst) && pair.iter().copied().any(is_snippet))
}

struct Legalise {
    indices: Indices,
}

/// Where dimension `dim` of `ty` stands once those of one lane have gone.
fn position(ty: &Type, dim: usize) -> usize {
    ty.axes[..dim].iter().filter(|&&axis| axis != Axis::UNIT).count()
}

fn squeezed(ty: &Type) -> Type {
    Type::new(ty.dtype, Vec::from_iter(ty.axes.iter().copied().filter(|&axis| axis != Axis::UNIT)))
}

fn reshaped(rw: &mut Rewriter<'_>, value: Value, axes: &[Axis]) -> Value {
    let ty = Type::new(rw.new.dtype(value), axes);
    if *rw.new.ty(value) == ty { value } else { rw.emit(Op::Reshape(value), ty) }
}

/// The view of the old type `from` as `to`, of a `source` and a result that are both squeezed.
fn view(rw: &mut Rewriter<'_>, source: Value, from: &Type, dims: &[Option<usize>], to: &Type) -> Value {
    let kept = dims.iter().zip(&to.axes).filter(|(_, axis)| **axis != Axis::UNIT);
    let dims = kept.map(|(dim, _)| dim.map(|dim| position(from, dim))).collect();
    if squeezed(to).rank() == 0 { source } else { rw.view(source, dims, &squeezed(to).axes) }
}

impl Pass for Legalise {
    fn retype(&self, ty: &Type) -> Type {
        squeezed(ty)
    }

    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (old, data) = (rw.old, &rw.old.insts[inst]);
        let result = || old.ty(data.results[0]);
        let value = match data.op {
            Op::Iota if result().elements() == 1 => rw.full(Number::zero(result().dtype), &[]),
            Op::View { source, ref dims } => view(rw, rw.get(source), old.ty(source), dims, result()),
            Op::Reshape(source) => reshaped(rw, rw.get(source), &squeezed(result()).axes),
            Op::Gather { source, dim, index } => gather(rw, source, dim, index),
            Op::Dot { lhs, rhs, acc, precision } => dot(rw, [lhs, rhs, acc], precision),
            Op::Cast(source) if old.dtype(source).is_narrow_float() || result().dtype.is_narrow_float() => {
                let wide = rw.cast(rw.get(source), DType::F32);
                rw.cast(wide, result().dtype)
            }
            Op::Reduce { ref inputs, dim, combine } | Op::Scan { ref inputs, dim, combine, .. } => {
                return self.combination(rw, inst, inputs, dim, combine);
            }
            Op::For { step, .. } if self.indices[step].range.0 <= 0 => return self.counted_loop(rw, inst),
            Op::Snippet(_) => return snippet(rw, inst),
            Op::Fence if guards_snippet(old, inst) => return,
            _ => {
                rw.copy(self, inst);
                return;
            }
        };
        rw.bind(data.results[0], value);
    }
}

impl Legalise {
    fn combination(
        &mut self,
        rw: &mut Rewriter<'_>,
        inst: Inst,
        inputs: &[Value],
        along: usize,
        by: Combine,
    ) {
        let ty = rw.old.ty(inputs[0]);
        if ty.axes[along] == Axis::UNIT {
            return rw.bind_all(&rw.old.insts[inst].results, &rw.get_all(inputs));
        }
        let mut op = rw.op(inst);
        if let Op::Reduce { dim, combine, .. } | Op::Scan { dim, combine, .. } = &mut op {
            *dim = position(ty, along);
            if let Combine::Region(region) = by {
                *combine = Combine::Region(rw.copy_region(self, region));
            }
        }
        rw.replace(self, inst, op);
    }

    /// Triton takes a step that is not a constant for a positive one. This loop counts its turns.
    fn counted_loop(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let Op::For { begin, end, step, inits, body } = rw.op(inst) else { return };
        let dtype = rw.new.dtype(begin);
        let [begin, end, step] = [begin, end, step].map(|bound| rw.cast(bound, DType::I64));
        let [zero, one] = [0, 1].map(|number| rw.int_like(number, begin));
        let backwards = rw.binary(BinaryOp::Sub, begin, end);
        let rounded = rw.binary(BinaryOp::FloorDiv, backwards, step);
        let turns = rw.binary(BinaryOp::Sub, zero, rounded);
        let types = [zero].iter().chain(&inits).map(|&value| rw.ty(value)).collect();
        let body = rw.build_region(types, |rw, params| {
            let walked = rw.binary(BinaryOp::Mul, params[0], step);
            let index = rw.binary(BinaryOp::Add, begin, walked);
            let index = rw.cast(index, dtype);
            rw.inline(self, body, &[&[index], &params[1..]].concat())
        });
        rw.replace(self, inst, Op::For { begin: zero, end: turns, step: one, inits, body });
    }
}

/// A snippet sees its blocks in their own shapes.
fn snippet(rw: &mut Rewriter<'_>, inst: Inst) {
    let (old, data) = (rw.old, &rw.old.insts[inst]);
    let mut op = data.op.clone();
    op.for_each_operand_mut(&mut |value| *value = reshaped(rw, rw.get(*value), &old.ty(*value).axes));
    let values = rw.emit_all(op, data.results.iter().map(|&result| old.ty(result).clone()).collect());
    for (&result, value) in data.results.iter().zip(values) {
        let value = reshaped(rw, value, &squeezed(old.ty(result)).axes);
        rw.bind(result, value);
    }
}

/// Triton gathers through shared memory, so an index out of range must not stay so.
fn gather(rw: &mut Rewriter<'_>, source: Value, dim: usize, index: Value) -> Value {
    let (from, to) = (rw.old.ty(source), rw.old.ty(index));
    let with_dim = |ty: &Type| -> Vec<Axis> {
        let kept = ty.axes.iter().enumerate().filter(|&(d, &axis)| d == dim || axis != Axis::UNIT);
        kept.map(|(_, &axis)| axis).collect()
    };
    let index = rw.cast(rw.get(index), DType::I32);
    let last = rw.int_like((from.lengths()[dim] - 1).into(), index);
    let index = rw.binary(BinaryOp::And, index, last);
    let held = if from.dtype == DType::Bool { DType::U8 } else { from.dtype };
    let source = rw.cast(rw.get(source), held);
    let (source, index) = (reshaped(rw, source, &with_dim(from)), reshaped(rw, index, &with_dim(to)));
    let op = Op::Gather { source, dim: position(from, dim), index };
    let gathered = rw.emit(op, Type::new(held, with_dim(to)));
    let gathered = reshaped(rw, gathered, &squeezed(to).axes);
    rw.cast(gathered, from.dtype)
}

/// The operands are old values.
fn dot(rw: &mut Rewriter<'_>, [lhs, rhs, acc]: [Value; 3], precision: Precision) -> Value {
    let (left, right, sum) = (rw.old.ty(lhs), rw.old.ty(rhs), rw.old.ty(acc));
    let [lhs, rhs, acc] = [lhs, rhs, acc].map(|operand| rw.get(operand));
    let (batch, depth) = (sum.rank() - 2, left.lengths()[sum.rank() - 1]);
    let is_thin = depth == 1 || sum.axes[batch..].contains(&Axis::UNIT);
    if is_thin {
        // All the products fit in a block no larger than an operand or the result.
        let all = Type::new(sum.dtype, [&left.axes[..], &sum.axes[batch + 1..]].concat());
        let leading = || (0..batch).map(Some);
        let [row, column] = [batch, batch + 1].map(Some);
        let (lhs, rhs) = (rw.cast(lhs, sum.dtype), rw.cast(rhs, sum.dtype));
        let lhs = view(rw, lhs, left, &Vec::from_iter(leading().chain([row, column, None])), &all);
        let rhs = view(rw, rhs, right, &Vec::from_iter(leading().chain([None, row, column])), &all);
        let products = rw.binary(BinaryOp::Mul, lhs, rhs);
        let total = if depth == 1 { products } else { summed(rw, products, position(&all, batch + 1)) };
        return rw.binary(BinaryOp::Add, acc, total);
    }
    let inner = rw.new.ty(lhs).rank() - 1;
    if left.dtype.is_int() && left.dtype != DType::I8 {
        return dot_by_turns(rw, [lhs, rhs, acc], inner, depth);
    }
    let least = LEAST_DEPTH.max(LEAST_DEPTH_BYTES / u64::from(left.dtype.bytes()));
    let [lhs, rhs] = [(lhs, inner), (rhs, inner - 1)].map(|(operand, dim)| deepened(rw, operand, dim, least));
    rw.emit(Op::Dot { lhs, rhs, acc, precision }, rw.ty(acc))
}

fn summed(rw: &mut Rewriter<'_>, value: Value, dim: usize) -> Value {
    let mut ty = rw.ty(value);
    ty.axes.remove(dim);
    rw.emit(Op::Reduce { inputs: vec![value], dim, combine: Combine::Binary(BinaryOp::Add) }, ty)
}

/// `value` where the coordinate along `dim` is the scalar `wanted`, and 0 elsewhere.
fn only_at(rw: &mut Rewriter<'_>, value: Value, dim: usize, wanted: Value) -> Value {
    let ty = rw.ty(value);
    let (coordinate, wanted) = (rw.coordinate(DType::I32, &ty.axes, dim), rw.splat(wanted, &ty.axes));
    let (is_wanted, zero) =
        (rw.compare(CompareOp::Eq, coordinate, wanted), rw.full(Number::zero(ty.dtype), &ty.axes));
    rw.select(is_wanted, value, zero)
}

/// `value`, repeated along a new dimension `dim`.
fn repeated(rw: &mut Rewriter<'_>, value: Value, dim: usize, axis: Axis) -> Value {
    let mut axes = rw.ty(value).axes;
    let mut dims = Vec::from_iter((0..axes.len()).map(Some));
    axes.insert(dim, axis);
    dims.insert(dim, None);
    rw.view(value, dims, &axes)
}

/// `value` with zeros after it along `dim`, up to `least` lanes.
fn deepened(rw: &mut Rewriter<'_>, value: Value, dim: usize, least: u64) -> Value {
    let mut ty = rw.ty(value);
    let copies = least / ty.lengths()[dim];
    if copies <= 1 {
        return value;
    }
    let (all, first) =
        (repeated(rw, value, dim, Axis::Fixed(copies)), rw.full(Number::zero(DType::I32), &[]));
    let padded = only_at(rw, all, dim, first);
    ty.axes[dim] = Axis::Fixed(least);
    rw.emit(Op::Reshape(padded), ty)
}

/// A dot of integers that Triton does not multiply, as a loop over outer products.
fn dot_by_turns(rw: &mut Rewriter<'_>, [lhs, rhs, acc]: [Value; 3], inner: usize, depth: u64) -> Value {
    let ty = rw.ty(acc);
    let [begin, end, step] = [0, depth, 1].map(|it| rw.full(Number::from_int(DType::I32, it.into()), &[]));
    let body = rw.build_region(vec![Type::scalar(DType::I32), ty.clone()], |rw, params| {
        let [column, row] = [(lhs, inner), (rhs, inner - 1)].map(|(operand, dim)| {
            let chosen = only_at(rw, operand, dim, params[0]);
            let line = summed(rw, chosen, dim);
            repeated(rw, line, dim, ty.axes[dim])
        });
        let products = rw.binary(BinaryOp::Mul, column, row);
        vec![rw.binary(BinaryOp::Add, params[1], products)]
    });
    rw.emit(Op::For { begin, end, step, inits: vec![acc], body }, ty)
}
