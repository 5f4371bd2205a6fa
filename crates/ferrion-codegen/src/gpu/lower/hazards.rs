//! Barriers, placed where an access could meet one that another thread made since the last barrier.

use super::Lowering;
use crate::gpu::layout::Layout;
use crate::gpu::thread::{Expr, Stmt};
use ferrion_ir::{Access, Inst, MemoryOrder, Op};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub enum Touch {
    Shared {
        range: Range<u32>,
        writes: bool,
    },
    Global {
        inst: Inst,
        layout: Layout,
    },
    /// Stands until a barrier has certainly been passed in the loop at this depth.
    LoopStart(usize),
}

#[derive(Default)]
pub struct Hazards {
    pub pending: Vec<Touch>,
    /// For each open loop, what its body touches before its first barrier.
    exposed: Vec<Vec<Touch>>,
}

impl Hazards {
    /// Adds what is pending on another path to here.
    pub fn merge(&mut self, other: Vec<Touch>) {
        other.into_iter().for_each(|touch| self.leave(touch));
    }

    /// Records an access that needs no barrier before it.
    pub fn leave(&mut self, touch: Touch) {
        if !self.pending.contains(&touch) {
            self.pending.push(touch);
        }
    }
}

impl Lowering<'_> {
    pub(super) fn barrier(&mut self) {
        self.pass_baton();
        let id = Expr::int(self.decided.roles.meeting() as u32);
        let of_block = Stmt::Barrier { id, threads: self.cx.choices.threads() };
        self.code.push(if self.cx.choices.team > 1 { Stmt::ClusterBarrier } else { of_block });
        self.hazards.pending.clear();
    }

    /// Emits a barrier if `touch` needs one, and records it.
    pub(super) fn touch(&mut self, touch: Touch) {
        if self.hazards.pending.iter().any(|earlier| self.conflict(earlier, &touch, None)) {
            self.barrier();
        }
        for (depth, exposed) in self.hazards.exposed.iter_mut().enumerate() {
            if self.hazards.pending.contains(&Touch::LoopStart(depth)) {
                exposed.push(touch.clone());
            }
        }
        self.hazards.leave(touch);
    }

    pub(super) fn touch_global(&mut self, inst: Inst, layout: &Layout) {
        if !self.cx.op(inst).access().is_some_and(|access| self.cx.is_read_only(access)) {
            self.touch(Touch::Global { inst, layout: layout.clone() });
        }
    }

    /// Emits the body of a loop with `fill`, and a barrier at its end if one turn could meet the next.
    pub(super) fn turn_of_loop(&mut self, around: Option<Inst>, fill: impl FnOnce(&mut Self)) {
        let (before, start) = (self.hazards.pending.clone(), Touch::LoopStart(self.hazards.exposed.len()));
        self.hazards.exposed.push(Vec::new());
        self.hazards.pending.push(start.clone());
        fill(self);
        let exposed = self.hazards.exposed.pop().unwrap_or_default();
        let meets_next = |late: &Touch| {
            !before.contains(late) && exposed.iter().any(|early| self.conflict(late, early, Some(around)))
        };
        if self.hazards.pending.iter().any(meets_next) {
            self.barrier();
        }
        self.hazards.pending.retain(|touch| *touch != start);
        self.hazards.merge(before);
    }

    /// `across` is given when the two are in different turns of a loop, with the loop if it is a `For`.
    fn conflict(&self, earlier: &Touch, later: &Touch, across: Option<Option<Inst>>) -> bool {
        match (earlier, later) {
            (Touch::Shared { range: a, writes: first }, Touch::Shared { range: b, writes: second }) => {
                (*first || *second) && a.start < b.end && b.start < a.end
            }
            (Touch::Global { inst: a, layout: first }, Touch::Global { inst: b, layout: second }) => {
                let Some((x, y)) = self.cx.op(*a).access().zip(self.cx.op(*b).access()) else { return false };
                let alias_set = |access: &Access| self.cx.kernel.tensors[access.tensor].alias_set;
                if self.commute(*a, *b)
                    || (x.base.is_none() && y.base.is_none() && alias_set(x) != alias_set(y))
                {
                    return false;
                }
                let same_place =
                    x.tensor == y.tensor && x.indices == y.indices && x.base.is_none() && y.base.is_none();
                match across {
                    Some(Some(around)) if self.cx.is_program_loop(around) => false,
                    Some(around) => !(same_place && around.is_some_and(|around| self.moves_on(x, around))),
                    None => !(same_place && first.threads == second.threads && self.is_private(*a, x, first)),
                }
            }
            _ => false,
        }
    }

    /// Whether the order of two accesses cannot matter.
    fn commute(&self, a: Inst, b: Inst) -> bool {
        let blind_update = |inst: Inst| match *self.cx.op(inst) {
            Op::Atomic { op, order: MemoryOrder::Relaxed, expected: None, .. } => {
                (self.cx.uses.count(self.cx.result(inst)) == 0 && op != ferrion_ir::AtomicOp::Exchange)
                    .then_some(op)
            }
            _ => None,
        };
        let both_load = [a, b].iter().all(|&inst| matches!(self.cx.op(inst), Op::Load(_)));
        both_load || (blind_update(a).is_some() && blind_update(a) == blind_update(b))
    }

    /// Whether each address of the access belongs to one thread: every dimension has an index to itself.
    fn is_private(&self, inst: Inst, access: &Access, layout: &Layout) -> bool {
        let shape = self.cx.shape(self.cx.accessed(inst));
        let has_own_index = |dim: usize| {
            access
                .indices
                .iter()
                .filter_map(|&index| self.cx.indices[index].affine.as_ref())
                .any(|affine| affine.steps.iter().enumerate().all(|(d, &step)| (step != 0) == (d == dim)))
        };
        layout.copy_mask() == 0 && (0..shape.rank()).all(|dim| shape.mask(dim) == 0 || has_own_index(dim))
    }

    /// Whether each turn of the loop `around` makes the access in a place of its own.
    fn moves_on(&self, access: &Access, around: Inst) -> bool {
        let Op::For { step, body, .. } = *self.cx.op(around) else { return false };
        let counter = self.cx.kernel.regions[body].params[0];
        access.indices.iter().any(|&index| {
            let Some((affine, step)) = self.cx.indices[index].affine.as_ref().zip(self.cx.plain_step(step))
            else {
                return false;
            };
            let (low, high) = affine.spread(&self.cx.kernel.ty(index).lengths());
            let pace =
                affine.terms.get(&counter).map_or(0, |&factor| i128::from(factor).abs() * i128::from(step));
            high - low < pace
                && affine.terms.keys().all(|&term| term == counter || !self.cx.is_inside(body, term))
        })
    }
}
