//! Atomics on global memory.

use super::Lowering;
use super::global::Places;
use crate::gpu::Feature;
use crate::gpu::decide::Contiguity;
use crate::gpu::layout::Layout;
use crate::gpu::thread::{Expr, Stmt, Var};
use ferrion_ir::{AtomicOp, DType, Inst, MemoryOrder, Number, Op, Value};

impl Lowering<'_> {
    pub(super) fn atomic(&mut self, inst: Inst) {
        let (run, layout) = (self.cx.contiguity(inst), self.layout_of(self.cx.result(inst)));
        let by_threads = |this: &mut Self| this.update(inst, &run, &layout);
        // The copy engine keeps no order among one program's sums.
        let may_copy = self.adds_vectors(inst) && !self.cx.kernel.deterministic;
        if !(may_copy && self.tensor_store(inst, &run, &layout, by_threads)) {
            by_threads(self);
        }
    }

    /// Whether `inst` is a sum that the hardware can make of many elements at once.
    fn adds_vectors(&self, inst: Inst) -> bool {
        self.cx.target.has(Feature::VectorAtomics)
            && self.cx.kernel.shared.is_empty()
            && self.cx.blind_update(inst) == Some(AtomicOp::Add)
            && matches!(self.cx.kernel.dtype(self.cx.result(inst)), DType::F32 | DType::F16 | DType::BF16)
    }

    fn update(&mut self, inst: Inst, run: &Contiguity, layout: &Layout) {
        let Op::Atomic { value, expected, order, .. } = *self.cx.op(inst) else { return };
        let (result, places) = (self.cx.result(inst), self.places(inst, run, layout));
        let layout = &places.layout;
        [value].into_iter().chain(expected).for_each(|operand| self.require(operand, layout));
        // One thread releases or acquires for the whole program, so the others meet it at a barrier.
        if matches!(order, MemoryOrder::Release | MemoryOrder::AcqRel) {
            self.barrier();
        }
        self.touch_global(inst, layout);
        let (dtype, is_read) = (self.cx.kernel.dtype(result), self.cx.uses.count(result) > 0);
        if self.adds_vectors(inst) && places.vector > 0 {
            return self.add_vectors(inst, value, &places);
        }
        let olds = is_read.then(|| self.declare("old", dtype, layout, false));
        self.unroll(layout.register_count(), |this, register| {
            let old = is_read.then(|| this.code.variable("old", Number::zero(dtype).into()));
            this.update_lane(inst, &places, &register, old);
            if let Some((olds, old)) = olds.as_ref().zip(old) {
                this.code.set_element(olds.var, register, this.code.read(old));
            }
        });
        if matches!(order, MemoryOrder::Acquire | MemoryOrder::AcqRel) {
            self.fence_aliases();
            self.barrier();
        }
        if let Some(olds) = olds {
            let everywhere = if layout.copy_mask() == 0 { olds } else { self.exchange(&olds, layout) };
            self.bind(result, everywhere);
        }
    }

    fn update_lane(&mut self, inst: Inst, places: &Places<'_>, register: &Expr, old: Option<Var>) {
        let Op::Atomic { op, value, expected, order, .. } = *self.cx.op(inst) else { return };
        self.when(self.is_owner(&places.layout) & self.lane_mask(places, register), |this| {
            let of = |operand| this.element(operand, &places.layout, register.clone());
            let (address, value, expected) = (this.address(places, register), of(value), expected.map(of));
            this.code.push(Stmt::Atomic { op, order, address, value, expected, old });
        });
    }

    fn add_vectors(&mut self, inst: Inst, value: Value, places: &Places<'_>) {
        let (layout, length) = (&places.layout, 1 << places.vector);
        self.unroll(layout.register_count() / length, |this, group| {
            let first = group * length;
            this.when(this.is_owner(layout) & this.mask(places, &first), |this| {
                let values =
                    (0..length).map(|lane| this.element(value, layout, first.clone() + lane)).collect();
                this.code.push(Stmt::AddVector { address: this.address(places, &first), values });
            });
        });
        self.for_cut_vectors(places, |this, first| {
            this.unroll(length, |this, lane| this.update_lane(inst, places, &(first + lane), None));
        });
    }
}
