//! Software prefetch. A tile that is read in several passes comes from memory in the first, and the bus
//! would idle during the others. So the second pass asks for the tile that the next iteration will read.
//! A tile of short rows, which the hardware cannot follow, asks for it in the first.
//! Likewise a dot asks for the next few rows of its broadcast operand while it multiplies these.

use super::evaluate::Lanes;
use super::{Home, Lowering};
use crate::cpu::loops::{Callee, Expr, Place, Spread, Stmt};
use ferrion_ir::{Access, BinaryOp, DType, Inst, Op, Value};

impl Lowering<'_> {
    /// Where the element `at` of `value` comes from, if [`crate::cpu::Analysis::streamed_load`] has a load for
    /// it. The address need not be valid.
    pub(super) fn origin_address(&mut self, value: Value, at: &[Lanes]) -> Option<Expr> {
        match self.kernel.op(value).filter(|_| matches!(self.homes[value], Home::Fused))? {
            Op::View { source, dims } => {
                let inner = self.viewed_coordinates(*source, dims, at);
                self.origin_address(*source, &inner)
            }
            &Op::Cast(source) | &Op::Select { on_true: source, .. } => self.origin_address(source, at),
            Op::Load(access) => {
                self.body = Default::default();
                let place = self.access_place(access, at);
                let address = self.code.offset(place.pointer, place.index);
                Some(self.code.point_to(address, DType::U8))
            }
            _ => None,
        }
    }

    /// Called for each vector that is loaded for `block`.
    pub(super) fn prefetch_for_load(&mut self, block: Value, access: &Access, place: Place) {
        let passes = self.passes.entry(block).or_default();
        if passes.last() != Some(&self.sweeps) {
            passes.push(self.sweeps);
        }
        let pass = if self.facts.has_short_rows(access, block) { 1 } else { 2 };
        if passes.len() == pass
            && self.facts.is_worth_prefetching(access, block, self.facts.target.l2_bytes / 4)
            && let Some(inst) = self.kernel.producer(block)
        {
            self.prefetch_next_tile(inst, place);
        }
    }

    /// Asks for what the access `inst` will find at `place` in the next turn of the loop around it.
    pub(super) fn prefetch_next_tile(&mut self, inst: Inst, place: Place) {
        let Some(advance) = self.facts.advance(inst) else { return };
        let mut distance = self.code.index(0);
        for (rate, stride) in advance.rates {
            let stride = self.size(stride);
            distance = self.code.add_scaled(distance, stride, rate);
        }
        if let Some(step) = advance.step {
            let step = self.scalar(step);
            let step = self.code.convert(step, DType::I64);
            distance = self.code.binary(BinaryOp::Mul, distance, step);
        }
        if place.spread == Spread::Contiguous && place.mask.is_none() && self.code.as_int(distance) != Some(0)
        {
            let index = self.code.binary(BinaryOp::Add, place.index, distance);
            let address = self.code.offset(place.pointer, index);
            self.code.push(Stmt::Call(Callee::Prefetch, vec![address]));
        }
    }
}
