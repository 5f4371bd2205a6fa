//! Orders the dots of a loop so that one is in flight while the threads work on another's result.
//!
//! In attention's backward, `s = q @ k` is followed at once by `dp = g @ v`, which runs under the exponentials. And
//! `dk += ds @ q`, which no one waits for, is put off until it can run under the storing of `dq`.

use ferrion_ir::{Inst, Kernel, Op, Value};
use ferrion_opt::analysis::{Uses, written_alias_sets};
use std::collections::BTreeSet;

pub fn cover_dots(mut kernel: Kernel) -> Kernel {
    let (uses, written) = (Uses::of(&kernel), written_alias_sets(&kernel));
    for inst in kernel.walk(kernel.body) {
        if let Op::For { body, .. } = kernel.insts[inst].op {
            let insts = kernel.regions[body].insts.clone();
            kernel.regions[body].insts =
                Turn { kernel: &kernel, uses: &uses, written: &written, insts }.covered();
        }
    }
    kernel
}

struct Turn<'a> {
    kernel: &'a Kernel,
    uses: &'a Uses,
    written: &'a BTreeSet<u32>,
    insts: Vec<Inst>,
}

impl Turn<'_> {
    fn op(&self, inst: Inst) -> &Op {
        &self.kernel.insts[inst].op
    }

    fn is_dot(&self, inst: Inst) -> bool {
        matches!(self.op(inst), Op::Dot { .. })
    }

    fn covered(mut self) -> Vec<Inst> {
        if self.insts.iter().any(|&inst| !self.op(inst).regions().is_empty()) {
            return self.insts;
        }
        // The earlier dots that nothing waits for, and that run under nothing yet.
        let (mut spare, mut covers): (Vec<Inst>, Vec<Inst>) = Default::default();
        let mut at = 0;
        while let Some(offset) = self.insts[at..].iter().position(|&inst| self.is_dot(inst)) {
            let dot = self.insts[at + offset];
            at += offset + 1;
            let users = self.uses.users(self.kernel.insts[dot].results[0]);
            let waits = self.insts[at..].iter().position(|inst| users.contains(inst));
            match waits.map(|wait| self.insts[at..=at + wait].iter().copied().find(|&it| self.is_dot(it))) {
                None => spare.extend((!covers.contains(&dot)).then_some(dot)),
                Some(Some(cover)) => covers.push(cover),
                Some(None) => {
                    let moved = self.independent_dot(at).or_else(|| spare.pop().map(|dot| vec![dot]));
                    let moved = moved.unwrap_or_default();
                    covers.extend(moved.last());
                    at -= self.insts[..at].iter().filter(|inst| moved.contains(inst)).count();
                    self.insts.retain(|inst| !moved.contains(inst));
                    self.insts.splice(at..at, moved);
                }
            }
        }
        self.insts
    }

    /// The first dot from position `from` on that needs nothing there but loads and indices, after those.
    fn independent_dot(&self, from: usize) -> Option<Vec<Inst>> {
        let kernel = self.kernel;
        let is_light = |inst: Inst| match self.op(inst) {
            Op::Load(access) => {
                access.base.is_none() && !self.written.contains(&kernel.tensors[access.tensor].alias_set)
            }
            Op::View { .. } => true,
            op => op.is_elementwise() && !kernel.dtype(kernel.insts[inst].results[0]).is_float(),
        };
        let latest = kernel.insts[self.insts[from - 1]].results[0];
        (from..self.insts.len()).filter(|&at| self.is_dot(self.insts[at])).find_map(|at| {
            let (mut needed, mut moved): (Vec<Value>, _) =
                (self.op(self.insts[at]).operands(), vec![self.insts[at]]);
            for &inst in self.insts[from..at].iter().rev() {
                if kernel.insts[inst].results.iter().any(|result| needed.contains(result)) {
                    is_light(inst).then_some(())?;
                    needed.extend(self.op(inst).operands());
                    moved.insert(0, inst);
                }
            }
            (!needed.contains(&latest)).then_some(moved)
        })
    }
}
