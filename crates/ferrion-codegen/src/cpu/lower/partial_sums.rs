//! A small tensor that programs only add to, such as a histogram. An atomic takes several nanoseconds even when
//! no other thread competes, so each run of programs sums into a copy of its own and adds that at its end.

use super::Lowering;
use super::nest::Extent;
use crate::cpu::layout::contiguous_dim;
use crate::cpu::loops::{Expr, Own, Place, Spread, Ty};
use crate::scalar::unsigned;
use ferrion_ir::{Access, AtomicOp, BinaryOp, CompareOp, DType, MemoryOrder, Number, Tensor, Value};

/// What changes no sum, and so marks an element to which nothing was added.
fn untouched(dtype: DType) -> Number {
    Number::from_float(dtype, -0.0)
}

impl Lowering<'_> {
    /// Runs `programs` with the copies in the place of their tensors.
    pub(super) fn with_partial_sums(&mut self, programs: impl FnOnce(&mut Self)) {
        let mut displaced = Vec::new();
        for (&tensor, &span) in &self.facts.partial_sums {
            let dtype = self.kernel.tensors[tensor].dtype;
            let copy = self.reserve("partial", dtype, span.next_multiple_of(self.lanes)).pointer;
            self.count("v", Extent::whole(span), self.lanes, |this, index| {
                let start = this.code.number(untouched(dtype));
                this.code
                    .store(Place { pointer: copy, index, spread: Spread::Contiguous, mask: None }, start);
            });
            displaced.push((tensor, span, std::mem::replace(&mut self.tensors[tensor], copy)));
        }
        programs(self);
        displaced.into_iter().for_each(|(tensor, span, pointer)| self.hand_in(tensor, span, pointer));
    }

    fn hand_in(&mut self, tensor: Tensor, span: u64, total: Expr) {
        let dtype = self.kernel.tensors[tensor].dtype;
        self.count("i", Extent::whole(span), 1, |this, index| {
            let part = this.code.load(Place {
                pointer: this.tensors[tensor],
                index,
                spread: Spread::One,
                mask: None,
            });
            let bits = this.code.tile_bitcast(unsigned(dtype), part);
            let is_touched = this.code.compare_int(CompareOp::Ne, bits, untouched(dtype).bits());
            this.when(is_touched, |this| {
                let pointer = this.code.offset(total, index);
                this.update((AtomicOp::Add, MemoryOrder::Relaxed), dtype, pointer, &[part]);
            });
        });
    }

    pub(super) fn add_to_partial_sum(&mut self, access: &Access, value: Value) {
        let (dtype, lengths) = (self.kernel.dtype(value), self.kernel.ty(value).lengths());
        let add = |this: &mut Self, place: Place, term: Expr| {
            let ty = if place.spread == Spread::One { Ty::Scalar(dtype) } else { Ty::Vector(dtype) };
            let so_far = this.code.pinned(Own::Load(place), ty);
            let sum = this.code.binary(BinaryOp::Add, so_far, term);
            this.code.store(place, sum);
        };
        // Elsewhere two lanes of a vector may have one address.
        if contiguous_dim(self.kernel, &self.facts.indices, access, &lengths).is_some() {
            return self.write_by_vectors(access, value, add);
        }
        let extents = self.extents(&lengths, &self.facts.stored_lanes(access.mask, value));
        self.nest(&extents, None, &mut |this, at| {
            let (term, place) = (this.value_at(value, at), this.access_place(access, at));
            add(this, place, term);
        });
    }
}
