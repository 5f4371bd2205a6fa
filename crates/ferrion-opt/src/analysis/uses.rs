//! Who reads each value, and where each instruction stands.

use ferrion_ir::{Definition, Inst, Kernel, Op, Region, SecondaryMap, Value};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Uses {
    users: SecondaryMap<Value, Vec<Inst>>,
    yielded: SecondaryMap<Value, Vec<(Region, usize)>>,
    places: SecondaryMap<Inst, Option<(Region, usize)>>,
    owners: SecondaryMap<Region, Option<Inst>>,
}

impl Uses {
    pub fn of(kernel: &Kernel) -> Uses {
        let mut uses = Uses::default();
        uses.visit(kernel, kernel.body);
        uses
    }

    fn visit(&mut self, kernel: &Kernel, region: Region) {
        for (position, &inst) in kernel.regions[region].insts.iter().enumerate() {
            let op = &kernel.insts[inst].op;
            self.places[inst] = Some((region, position));
            op.operands().into_iter().for_each(|operand| self.users[operand].push(inst));
            for inner in op.regions() {
                self.owners[inner] = Some(inst);
                self.visit(kernel, inner);
            }
        }
        for (index, &value) in kernel.regions[region].yields.iter().enumerate() {
            self.yielded[value].push((region, index));
        }
    }

    /// The instructions that have `value` as an operand, once per operand, in program order.
    pub fn users(&self, value: Value) -> &[Inst] {
        &self.users[value]
    }

    /// The regions that yield `value`, with its position among their yields.
    pub fn yields(&self, value: Value) -> &[(Region, usize)] {
        &self.yielded[value]
    }

    pub fn count(&self, value: Value) -> usize {
        self.users[value].len() + self.yielded[value].len()
    }

    /// The instruction that is the one use of `value`.
    pub fn only_user(&self, value: Value) -> Option<Inst> {
        self.users[value].first().copied().filter(|_| self.count(value) == 1)
    }

    /// The region that holds a live instruction, and its position there.
    pub fn place(&self, inst: Inst) -> (Region, usize) {
        self.places[inst].expect("the instruction is live")
    }

    /// The instruction that holds `region`; `None` for the kernel's body.
    pub fn owner(&self, region: Region) -> Option<Inst> {
        self.owners[region]
    }

    /// The region in which `value` is defined.
    pub fn home(&self, kernel: &Kernel, value: Value) -> Region {
        match kernel.values[value].definition {
            Definition::Result(inst, _) => self.place(inst).0,
            Definition::Param(region, _) => region,
        }
    }

    /// The instruction of `region` that is `inst` or contains it.
    pub fn ancestor_in(&self, region: Region, mut inst: Inst) -> Option<Inst> {
        while self.place(inst).0 != region {
            inst = self.owner(self.place(inst).0)?;
        }
        Some(inst)
    }

    /// Whether `inner` is `outer` or lies inside it.
    pub fn encloses(&self, outer: Region, inner: Region) -> bool {
        inner == outer || self.owner(inner).is_some_and(|owner| self.ancestor_in(outer, owner).is_some())
    }
}

/// The alias sets that may be written during a launch. A write through an address may reach any of them. What
/// other ranks write can be seen only after an atomic or a fence.
pub fn written_alias_sets(kernel: &Kernel) -> BTreeSet<u32> {
    let mut written = BTreeSet::new();
    for inst in kernel.walk(kernel.body) {
        if matches!(kernel.insts[inst].op, Op::Atomic { .. } | Op::Fence) {
            written.extend(kernel.shared.iter().map(|&tensor| kernel.tensors[tensor].alias_set));
        }
        if let Op::Snippet(snippet) = &kernel.insts[inst].op {
            written.extend(snippet.tensors.iter().map(|&tensor| kernel.tensors[tensor].alias_set));
        }
        if let Op::Store(access, _) | Op::Atomic { access, .. } = &kernel.insts[inst].op {
            match access.base {
                Some(_) if kernel.shared.contains(&access.tensor) => {
                    written.extend(kernel.shared.iter().map(|&tensor| kernel.tensors[tensor].alias_set));
                }
                Some(_) => written.extend(kernel.tensors.values().map(|tensor| tensor.alias_set)),
                None => written.extend([kernel.tensors[access.tensor].alias_set]),
            }
        }
    }
    written
}
