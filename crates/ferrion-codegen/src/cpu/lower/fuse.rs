//! Two ways to spare a stored block a trip through the caches. It takes the memory of an operand that it is
//! the last to read, and a reduction of it is done in the loop that computes it.

use super::buffer::Buffer;
use super::{Home, Lowering};
use ferrion_ir::{Combine, Inst, Op, Value};

impl Lowering<'_> {
    /// The buffer of an operand that nothing reads after the elementwise `result` has, lane for lane.
    pub(super) fn inherit_buffer(&mut self, result: Value) -> Option<Buffer> {
        let (kernel, facts) = (self.kernel, self.facts);
        let inst = kernel.producer(result).filter(|_| !self.destinations.contains_key(&result))?;
        let op = Some(&kernel.insts[inst].op).filter(|op| op.is_elementwise())?;
        let (region, position) = facts.uses.place(inst);
        let leaves = facts.storage.leaves(kernel, &op.operands());
        let buffer = leaves.iter().find_map(|&(leaf, _)| {
            let Home::Memory(buffer) = &self.homes[leaf] else { return None };
            let ends_here = facts.uses.place(kernel.producer(leaf)?).0 == region
                && facts.storage.last_use(leaf) == position
                && !leaves.contains(&(leaf, false));
            let is_alike = buffer.dtype == kernel.dtype(result)
                && facts.vector_dim(result).is_some_and(|dim| buffer.has_vectors_along(dim));
            (ends_here && is_alike && buffer.allocation.is_some()).then(|| buffer.clone())
        })?;
        self.arena.share(&buffer);
        Some(buffer)
    }

    /// A later reduction that can run now, and visits every lane that is needed of the stored `block`.
    pub(super) fn reduction_of(&self, block: Value) -> Option<Inst> {
        let (kernel, facts) = (self.kernel, self.facts);
        let inst = kernel.producer(block).filter(|&inst| kernel.insts[inst].op.is_elementwise())?;
        let (region, position) = facts.uses.place(inst);
        let is_ready =
            |leaf: Value| kernel.constant(leaf).is_some() || !matches!(self.homes[leaf], Home::Fused);
        let insts = &kernel.regions[region].insts;
        insts[position..=facts.storage.last_use(block).min(insts.len() - 1)].iter().copied().find(|&later| {
            let Op::Reduce { ref inputs, combine: Combine::Binary(_), .. } = kernel.insts[later].op else {
                return false;
            };
            let leaves = facts.storage.leaves(kernel, inputs);
            leaves.contains(&(block, true))
                && leaves.iter().all(|&leaf| leaf == (block, true) || is_ready(leaf.0))
                && facts.visited(later) == facts.needed(block)
                && facts.vector_dim(inputs[0]) == facts.vector_dim(block)
        })
    }
}
