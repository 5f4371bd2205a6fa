//! Which accesses to global memory must keep their order.

use super::Context;
use ferrion_ir::{Access, AtomicOp, Inst, MemoryOrder, Op};

pub fn is_same_place(a: &Access, b: &Access) -> bool {
    a.tensor == b.tensor && a.indices == b.indices && a.base.is_none() && b.base.is_none()
}

impl Context<'_> {
    pub fn may_overlap(&self, a: &Access, b: &Access) -> bool {
        let kernel = self.kernel;
        let spreads_to = |a: &Access, b: &Access| {
            kernel.multicast.contains(&a.tensor) && kernel.shared.contains(&b.tensor)
        };
        a.base.or(b.base).is_some()
            || kernel.tensors[a.tensor].alias_set == kernel.tensors[b.tensor].alias_set
            || spreads_to(a, b)
            || spreads_to(b, a)
    }

    /// The operation of `inst`, if it is an atomic that orders nothing and whose old values nothing reads.
    pub fn blind_update(&self, inst: Inst) -> Option<AtomicOp> {
        match *self.op(inst) {
            Op::Atomic { op, order: MemoryOrder::Relaxed, expected: None, .. } => {
                (self.uses.count(self.result(inst)) == 0 && op != AtomicOp::Exchange).then_some(op)
            }
            _ => None,
        }
    }

    /// Whether the order of two accesses cannot matter.
    pub fn commute(&self, a: Inst, b: Inst) -> bool {
        let both_load = [a, b].iter().all(|&inst| matches!(self.op(inst), Op::Load(_)));
        both_load || (self.blind_update(a).is_some() && self.blind_update(a) == self.blind_update(b))
    }

    /// Whether each turn of the loop `around` makes the access in a place of its own.
    pub fn moves_on(&self, access: &Access, around: Inst) -> bool {
        let Op::For { step, body, .. } = *self.op(around) else { return false };
        let counter = self.kernel.regions[body].params[0];
        access.indices.iter().any(|&index| {
            let Some((affine, step)) = self.indices[index].affine.as_ref().zip(self.plain_step(step)) else {
                return false;
            };
            let (low, high) = affine.spread(&self.kernel.ty(index).lengths());
            let pace =
                affine.terms.get(&counter).map_or(0, |&factor| i128::from(factor).abs() * i128::from(step));
            high - low < pace
                && affine.terms.keys().all(|&term| term == counter || !self.is_inside(body, term))
        })
    }

    /// Whether the effects of the turns of the loop `around` may come in any order.
    pub fn has_unordered_turns(&self, around: Inst) -> bool {
        let inner = self.kernel.walk(self.op(around).regions()[0]);
        inner.iter().all(|&inst| match self.op(inst) {
            Op::Store(access, _) | Op::Atomic { access, .. } => {
                // A sum of floats that a program makes in places of its own repeats exactly.
                let is_scattered = access.indices.iter().any(|&index| self.indices[index].affine.is_none());
                let keeps_rounding = self.kernel.tensors[access.tensor].dtype.is_float()
                    && (self.kernel.deterministic || !is_scattered);
                let is_apart = |&other: &Inst| {
                    self.op(other).access().is_none_or(|theirs| {
                        !self.may_overlap(access, theirs)
                            || (self.commute(inst, other) && !keeps_rounding)
                            || (is_same_place(access, theirs) && self.moves_on(access, around))
                    })
                };
                (matches!(self.op(inst), Op::Store(..)) || self.blind_update(inst).is_some())
                    && inner.iter().all(is_apart)
            }
            op => !op.has_effect() || matches!(op, Op::Assert { .. }),
        })
    }

    /// Whether the store or blind update `inst` may take effect at any time until the launch ends.
    pub fn is_unordered(&self, inst: Inst) -> bool {
        let Some(access) = self.op(inst).access() else { return false };
        let is_apart = |&other: &Inst| match self.op(other) {
            _ if other == inst || self.is_in_watch(other) => true,
            Op::Fence => false,
            // A count may tell other programs that the data is there, and a sum of floats does not.
            Op::Atomic { value, .. }
                if self.blind_update(other).is_none()
                    || !(self.kernel.dtype(*value).is_float() || self.blind_update(inst).is_some()) =>
            {
                false
            }
            op => {
                op.access().is_none_or(|other| !self.may_overlap(access, other)) || self.commute(inst, other)
            }
        };
        let repeats_apart = |around: Inst| self.is_program_loop(around) || self.moves_on(access, around);
        self.order.iter().all(is_apart)
            && (self.commute(inst, inst) || self.loops_around(inst).into_iter().all(repeats_apart))
    }
}
