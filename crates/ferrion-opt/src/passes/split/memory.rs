//! Whether each load still sees what it saw, when turns run side by side and what precedes a loop runs again.

use super::{Obstacle, acts, nest};
use crate::analysis::{Affine, Indices, Uses};
use ferrion_ir::{Access, Inst, Kernel, MemoryOrder, Op, Region, Size};

/// `kernel` is specialised.
pub struct Memory<'a> {
    pub kernel: &'a Kernel,
    pub uses: &'a Uses,
    pub indices: &'a Indices,
}

impl Memory<'_> {
    fn op(&self, inst: Inst) -> &Op {
        &self.kernel.insts[inst].op
    }

    fn nests(&self, insts: &[Inst]) -> Vec<Inst> {
        insts.iter().flat_map(|&inst| nest(self.kernel, inst)).collect()
    }

    fn loads(&self, insts: &[Inst]) -> Vec<Inst> {
        self.nests(insts).into_iter().filter(|&inst| matches!(self.op(inst), Op::Load(_))).collect()
    }

    /// Whether `write` writes what `other` may touch.
    fn disturbs(&self, write: Inst, other: Inst) -> bool {
        let set = |access: &Access| self.kernel.tensors[access.tensor].alias_set;
        let overlap = |(a, b): (&Access, &Access)| set(a) == set(b) || a.base.is_some() || b.base.is_some();
        acts(self.op(write)) && self.op(write).access().zip(self.op(other).access()).is_some_and(overlap)
    }

    fn conflict(&self, these: &[Inst], those: &[Inst]) -> bool {
        let accesses = these.iter().filter(|&&inst| self.op(inst).access().is_some());
        accesses.into_iter().any(|&a| those.iter().any(|&b| self.disturbs(a, b) || self.disturbs(b, a)))
    }

    /// Whether its only effects are writes, which order nothing else and give nothing back.
    fn only_writes(&self, insts: &[Inst]) -> bool {
        insts.iter().all(|&inst| match self.op(inst) {
            Op::Atomic { order: MemoryOrder::Relaxed, .. } => {
                self.uses.count(self.kernel.insts[inst].results[0]) == 0
            }
            op => matches!(op, Op::Store(..)) || !acts(op),
        })
    }

    /// No turn of the loop `around` may touch what another writes. One that `runs_twice` does so first without
    /// its effects, so no turn of it may read what it has written itself.
    pub fn keeps_turns_apart(&self, around: Inst, runs_twice: bool) -> Result<(), Obstacle> {
        let Op::For { step, body, .. } = *self.op(around) else { unreachable!("it is a loop") };
        let step = self.indices[step]
            .constant()
            .filter(|&by| by > 0 || by < 0 && self.kernel.constant(step).is_some());
        let step = step.ok_or("the loop's step is known only at run time")?;
        let inside = self.kernel.walk(body);
        self.only_writes(&inside).then_some(()).ok_or("the loop has effects other than writes")?;
        for &write in inside.iter().filter(|&&inst| acts(self.op(inst))) {
            let met = Vec::from_iter(inside.iter().copied().filter(|&other| self.disturbs(write, other)));
            let tensor = &self.kernel.tensors[self.op(write).access().expect("it writes").tensor];
            let mut dims = (0..tensor.sizes.len()).filter(|&dim| tensor.strides[dim] != Size::Const(0));
            if !dims.any(|dim| self.moves_on(&met, dim, body, step) == Some(true)) {
                return Err("two turns may touch one element");
            }
            let position = |inst: Inst| self.uses.ancestor_in(body, inst).map(|top| self.uses.place(top).1);
            let reads_back = |&inst: &Inst| !acts(self.op(inst)) && position(inst) >= position(write);
            if runs_twice && met.iter().any(reads_back) {
                return Err("a turn reads what it has written");
            }
        }
        Ok(())
    }

    /// Whether all of `accesses` reach one tensor, and along `dim` one stretch that each turn leaves behind.
    fn moves_on(&self, accesses: &[Inst], dim: usize, body: Region, step: i128) -> Option<bool> {
        let first = self.op(accesses[0]).access()?;
        let Affine { terms, .. } = self.indices[*first.indices.get(dim)?].affine.as_ref()?;
        let counter = self.kernel.regions[body].params[0];
        let is_steady = |value| value == counter || self.is_invariant(value, body);
        let (mut low, mut high) = (i128::MAX, i128::MIN);
        for &inst in accesses {
            let access =
                self.op(inst).access().filter(|it| it.tensor == first.tensor && it.base.is_none())?;
            let index = self.indices[access.indices[dim]].affine.as_ref().filter(|it| it.terms == *terms)?;
            let (least, most) = index.spread(&self.kernel.ty(access.indices[dim]).lengths());
            (low, high) =
                (low.min(least + i128::from(index.constant)), high.max(most + i128::from(index.constant)));
        }
        Some(
            terms.keys().copied().all(is_steady)
                && high - low < (i128::from(*terms.get(&counter)?) * step).abs(),
        )
    }

    fn is_invariant(&self, value: ferrion_ir::Value, body: Region) -> bool {
        let is_pure =
            |op: &&Op| op.is_elementwise() || matches!(op, Op::Const(_) | Op::Param(_) | Op::ProgramId(_));
        !self.uses.encloses(body, self.uses.home(self.kernel, value))
            || (self.kernel.op(value).filter(is_pure))
                .is_some_and(|op| op.operands().into_iter().all(|operand| self.is_invariant(operand, body)))
    }

    /// The stretches of the kernel's body before, between and after `loops`.
    fn stretches(&self, loops: &[Inst]) -> Vec<&[Inst]> {
        self.kernel.regions[self.kernel.body].insts.split(|inst| loops.contains(inst)).collect()
    }

    /// Whether the first part can do the writes of `stretch` beside the parts of the loop `around`, while all
    /// parts compute its values.
    fn runs_beside(&self, stretch: &[Inst], around: Inst) -> bool {
        let is_plain = |&inst: &Inst| {
            let is_unused = |&result| self.uses.count(result) == 0;
            self.kernel.insts[inst].results.iter().all(is_unused)
                || !nest(self.kernel, inst).into_iter().any(|inner| acts(self.op(inner)))
        };
        let all = self.nests(stretch);
        stretch.iter().all(is_plain)
            && self.only_writes(&all)
            && !self.conflict(&all, &nest(self.kernel, around))
    }

    pub fn allows_launches(&self, loops: &[Inst]) -> Result<(), Obstacle> {
        let stretches = self.stretches(loops);
        for (at, &around) in loops.iter().enumerate() {
            if !self.runs_beside(stretches[at], around) {
                return Err("what stands before the loop must run before it");
            }
            // Later launches load these again.
            let later = self.nests(&[&stretches[at..loops.len()].concat(), &loops[at..]].concat());
            if self.conflict(&self.loads(stretches[at]), &later) {
                return Err("the kernel overwrites what it has loaded before the loop");
            }
        }
        Ok(())
    }

    /// What follows a loop that carries nothing can often join its launch.
    pub fn needs_tail(&self, loops: &[Inst], last_carries: bool) -> bool {
        let stretches = self.stretches(loops);
        let tail = stretches[loops.len()];
        let (all, others) =
            (self.nests(tail), [self.nests(&stretches[..loops.len()].concat()), self.loads(tail)]);
        all.iter().any(|&inst| self.op(inst).has_effect())
            && (last_carries
                || !self.runs_beside(tail, loops[loops.len() - 1])
                || self.conflict(&all, &others.concat()))
    }
}
