//! Merges what the parts have handed on. Each block here has the parts along its first dimension, so that all
//! their loads are on their way at once.

use super::apply;
use crate::analysis::{Merge, Rescaling};
use crate::passes::Rewriter;
use ferrion_ir::BinaryOp::{self, Add, And, Max, Min, Mul, Sub};
use ferrion_ir::{Combine, CompareOp, DType, Number, Op, Type, UnaryOp, Value};

/// The state after the first `count` parts, of which there is at least one. `handed[slot]` is what
/// [`super::carry::handed_on`] gave.
pub fn merged(rw: &mut Rewriter<'_>, merges: &[&Merge], handed: &[Vec<Value>], count: Value) -> Vec<Value> {
    let mut parts = Parts { rw, count };
    let fold = |parts: &mut Parts<'_, '_>, slot: usize| match *merges[slot] {
        Merge::Fold(op) => parts.fold(op, handed[slot][0]),
        _ => unreachable!("an extremum is a fold"),
    };
    let merge = |slot: usize| match *merges[slot] {
        Merge::Rescaled(ref rescaling) => {
            let extremum = fold(&mut parts, rescaling.extremum);
            parts.rescaled(rescaling, handed[slot][0], handed[rescaling.extremum][0], extremum)
        }
        Merge::Payload { extremum, wins } => {
            let best = fold(&mut parts, extremum);
            parts.payload(wins, handed[slot][0], handed[extremum][0], best)
        }
        Merge::Linear => parts.linear(&handed[slot]),
        _ => fold(&mut parts, slot),
    };
    (0..merges.len()).map(merge).collect()
}

struct Parts<'r, 'a> {
    rw: &'r mut Rewriter<'a>,
    count: Value,
}

impl Parts<'_, '_> {
    fn numbers(&mut self, like: Value) -> Value {
        self.rw.coordinate(DType::I32, &self.rw.ty(like).axes, 0)
    }

    /// `merged`, again for each part.
    fn repeated(&mut self, merged: Value, like: Value) -> Value {
        let dims = [None].into_iter().chain((0..self.rw.ty(merged).rank()).map(Some)).collect();
        self.rw.view(merged, dims, &self.rw.ty(like).axes)
    }

    /// Reduces the lanes where `holds`.
    fn reduce(&mut self, op: BinaryOp, block: Value, holds: Value) -> Value {
        let Type { dtype, axes } = self.rw.ty(block);
        let identity = self.rw.full(Number::identity(op, dtype).expect("a fold has one"), &axes);
        let inputs = vec![self.rw.select(holds, block, identity)];
        self.rw
            .emit(Op::Reduce { inputs, dim: 0, combine: Combine::Binary(op) }, Type::new(dtype, &axes[1..]))
    }

    fn fold(&mut self, op: BinaryOp, block: Value) -> Value {
        let (numbers, count) = (self.numbers(block), self.rw.splat(self.count, &self.rw.ty(block).axes));
        let counts = self.rw.compare(CompareOp::Lt, numbers, count);
        self.reduce(op, block, counts)
    }

    /// Each lane from the part that `chosen` names there.
    fn pick(&mut self, block: Value, chosen: Value) -> Value {
        let numbers = self.numbers(block);
        let is_chosen = self.rw.compare(CompareOp::Eq, numbers, chosen);
        self.reduce(
            if self.rw.new.dtype(block) == DType::Bool { BinaryOp::Or } else { Max },
            block,
            is_chosen,
        )
    }

    fn rescaled(&mut self, rescaling: &Rescaling, sums: Value, own: Value, extremum: Value) -> Value {
        let (extremum, ty) = (self.repeated(extremum, own), self.rw.ty(own));
        let rw = &mut *self.rw;
        // Both are infinite where every part is masked.
        let (distance, is_same) = (rw.binary(Sub, own, extremum), rw.compare(CompareOp::Eq, own, extremum));
        let (zero, rate) =
            (rw.int_like(0, own), rw.full(Number::from_float(ty.dtype, rescaling.rate), &ty.axes));
        let distance = rw.select(is_same, zero, distance);
        let mut exponent = rw.binary(Mul, distance, rate);
        if let Some(factor) = rescaling.factor {
            let factor = rw.cast(rw.get(factor), ty.dtype);
            let factor = rw.splat(factor, &ty.axes);
            exponent = rw.binary(Mul, exponent, factor);
        }
        let weight = rw.emit(Op::Unary(UnaryOp::Exp, exponent), ty);
        let weight = rw.cast(weight, rw.new.dtype(sums));
        let dims = [Some(0)].into_iter().chain(rescaling.dims.iter().map(|dim| dim.map(|dim| dim + 1)));
        let weight = rw.view(weight, dims.collect(), &rw.ty(sums).axes);
        let weighted = scaled(rw, sums, weight);
        self.fold(Add, weighted)
    }

    /// That of the first part with the `best` extremum, or of the last if a tie wins.
    fn payload(&mut self, wins: CompareOp, payloads: Value, own: Value, best: Value) -> Value {
        let (best, numbers) = (self.repeated(best, own), self.numbers(own));
        let (is_best, is_nan) =
            (self.rw.compare(CompareOp::Eq, own, best), self.rw.compare(CompareOp::Ne, own, own));
        let is_best = self.rw.binary(BinaryOp::Or, is_best, is_nan);
        let op = if matches!(wins, CompareOp::Ge | CompareOp::Le) { Max } else { Min };
        let never = self.rw.int_like(if op == Max { 0 } else { i32::MAX.into() }, numbers);
        let candidates = self.rw.select(is_best, numbers, never);
        let chosen = self.fold(op, candidates);
        let chosen = self.repeated(chosen, payloads);
        self.pick(payloads, chosen)
    }

    fn linear(&mut self, handed: &[Value]) -> Value {
        let types = Vec::from_iter(handed.iter().map(|&block| self.rw.ty(block)));
        let side = Vec::from_iter(types.iter().map(|ty| Type::scalar(ty.dtype)));
        let combine = Combine::Region(self.rw.build_region([&side[..], &side].concat(), |rw, params| {
            let (earlier, later) = params.split_at(side.len());
            let mut kept = scaled(rw, earlier[0], later[1]);
            let reach = later.get(2).map(|&reaches| {
                let (reaches_here, zero) = (rw.cast(reaches, DType::Bool), rw.int_like(0, kept));
                kept = rw.select(reaches_here, kept, zero);
                rw.binary(And, earlier[2], reaches)
            });
            [rw.binary(Add, kept, later[0]), rw.binary(Mul, earlier[1], later[1])]
                .into_iter()
                .chain(reach)
                .collect()
        }));
        let states =
            self.rw.emit_all(Op::Scan { inputs: handed.to_vec(), dim: 0, reverse: false, combine }, types)[0];
        let last = apply(self.rw, Sub, self.count, 1);
        let last = self.rw.splat(last, &self.rw.ty(states).axes);
        self.pick(states, last)
    }
}

/// `value * factor`, but 0 stays 0: a factor for many turns may overflow where no single one would have.
fn scaled(rw: &mut Rewriter<'_>, value: Value, factor: Value) -> Value {
    let (zero, product) = (rw.int_like(0, value), rw.binary(Mul, value, factor));
    let is_zero = rw.compare(CompareOp::Eq, value, zero);
    rw.select(is_zero, zero, product)
}
