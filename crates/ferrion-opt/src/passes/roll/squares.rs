//! Sums a product with a whole square operand in chunks. Rolling cannot, since that operand has its axis twice.

use super::gathers::{formulas, recomputed};
use super::slice_length;
use crate::passes::masking::{counting_dtype, fill};
use crate::passes::{Pass, Rewriter, remove_dead_code};
use ferrion_ir::{Axis, BinaryOp, CompareOp, Inst, Kernel, Number, Op, SecondaryMap, SymbolDef, Value};

const CHUNK: u64 = 32;

/// It does so where the square operands of a dot are formulas of loads, and take at least `limit` bytes.
pub fn chunk_square_dots(kernel: Kernel, limit: u64) -> Kernel {
    let is_large = |inst: Inst| match kernel.insts[inst].op {
        Op::Dot { lhs, rhs, .. } => square_bytes(&kernel, lhs) + square_bytes(&kernel, rhs) >= limit,
        _ => false,
    };
    let dots = Vec::from_iter(kernel.walk(kernel.body).into_iter().filter(|&inst| is_large(inst)));
    if dots.is_empty() {
        return kernel;
    }
    remove_dead_code(Rewriter::run(&kernel, &mut Squares { dots, formulas: formulas(&kernel) }))
}

/// The padded size of `operand` if it is whole and square, and else 0.
fn square_bytes(kernel: &Kernel, operand: Value) -> u64 {
    let ty = kernel.ty(operand);
    let [.., rows, columns] = ty.axes[..] else { return 0 };
    let side = slice_length(kernel, rows).filter(|&side| rows == columns && side > CHUNK);
    side.map_or(0, |side| side.next_power_of_two().pow(2) * u64::from(ty.dtype.bytes()))
}

struct Squares {
    dots: Vec<Inst>,
    formulas: SecondaryMap<Value, u32>,
}

impl Squares {
    fn is_formula(&self, operand: Value, dim: usize) -> bool {
        self.formulas[operand] >> dim & 1 == 1
    }

    /// The lanes of the old `operand` from `start` along `dim`, with zeros from `end` on.
    fn chunk(
        &self,
        rw: &mut Rewriter<'_>,
        operand: Value,
        dim: usize,
        chunk: Axis,
        [start, end]: [Value; 2],
    ) -> Value {
        let mut ty = rw.old.ty(operand).clone();
        ty.axes[dim] = chunk;
        let lanes = rw.coordinate(rw.ty(start).dtype, &ty.axes, dim);
        let [start, end] = [start, end].map(|bound| rw.splat(bound, &ty.axes));
        let index = rw.binary(BinaryOp::Add, start, lanes);
        let lanes = match self.is_formula(operand, dim) {
            true => recomputed(rw, operand, dim, index),
            false => rw.emit(Op::Gather { source: rw.get(operand), dim, index }, ty.clone()),
        };
        let is_inside = rw.compare(CompareOp::Lt, index, end);
        fill(rw, lanes, is_inside, Number::zero(ty.dtype))
    }
}

impl Pass for Squares {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (old, data) = (rw.old, &rw.old.insts[inst]);
        let (&Op::Dot { lhs, rhs, acc, precision }, true) = (&data.op, self.dots.contains(&inst)) else {
            rw.copy(self, inst);
            return;
        };
        let last = old.ty(lhs).rank() - 1;
        let operands = [(lhs, last), (rhs, last - 1)];
        if operands.iter().any(|&(it, dim)| square_bytes(old, it) > 0 && !self.is_formula(it, dim)) {
            rw.copy(self, inst);
            return;
        }
        let length = slice_length(old, old.ty(lhs).axes[last]).expect("a square operand has this axis");
        let [begin, end, step] =
            [0, length, CHUNK].map(|it| rw.full(Number::from_int(counting_dtype(length), it.into()), &[]));
        let (chunk, ty) = (Axis::Symbol(rw.new.symbols.push(SymbolDef::Given(CHUNK))), old.ty(acc));
        let body = rw.build_region(vec![rw.ty(begin), ty.clone()], |rw, params| {
            let [lhs, rhs] = operands.map(|(it, dim)| self.chunk(rw, it, dim, chunk, [params[0], end]));
            vec![rw.emit(Op::Dot { lhs, rhs, acc: params[1], precision }, ty.clone())]
        });
        let sum = rw.emit(Op::For { begin, end, step, inits: vec![rw.get(acc)], body }, ty.clone());
        rw.bind(data.results[0], sum);
    }
}
