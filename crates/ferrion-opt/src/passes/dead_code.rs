//! Removes what no effect depends on, carried values included.

use crate::analysis::Uses;
use ferrion_ir::{Definition, Inst, Kernel, Op, Region, SecondaryMap, Value};

struct Liveness<'a> {
    kernel: &'a Kernel,
    uses: Uses,
    insts: SecondaryMap<Inst, bool>,
    values: SecondaryMap<Value, bool>,
    pending: Vec<Value>,
}

impl Liveness<'_> {
    fn keep_inst(&mut self, inst: Inst) {
        if std::mem::replace(&mut self.insts[inst], true) {
            return;
        }
        let regions = &self.kernel.regions;
        match &self.kernel.insts[inst].op {
            Op::For { begin, end, step, .. } => self.pending.extend([begin, end, step]),
            Op::While { condition, .. } => self.pending.extend(&regions[*condition].yields),
            Op::If { condition, .. } => self.pending.push(*condition),
            op => {
                self.pending.extend(op.operands());
                self.pending.extend(op.regions().into_iter().flat_map(|region| &regions[region].yields));
            }
        }
        if let Some(owner) = self.uses.owner(self.uses.place(inst).0) {
            self.keep_inst(owner);
        }
    }

    fn keep_value(&mut self, value: Value) {
        if std::mem::replace(&mut self.values[value], true) {
            return;
        }
        let (inst, slot) = match self.kernel.values[value].definition {
            Definition::Result(inst, slot) => (inst, Some(slot)),
            Definition::Param(region, index) => {
                let owner = self.uses.owner(region).expect("the body has no parameters");
                (owner, index.checked_sub(matches!(self.kernel.insts[owner].op, Op::For { .. }).into()))
            }
        };
        self.keep_inst(inst);
        let (Some(slot), data) = (slot, &self.kernel.insts[inst]) else { return };
        let yielded = |region: &Region| self.kernel.regions[*region].yields[slot];
        match &data.op {
            Op::For { inits, body, .. } | Op::While { inits, body, .. } => {
                self.pending.extend([inits[slot], yielded(body), data.results[slot]]);
            }
            Op::If { then, otherwise, .. } => self.pending.extend([yielded(then), yielded(otherwise)]),
            _ => {}
        }
    }
}

pub fn remove_dead_code(mut kernel: Kernel) -> Kernel {
    let (insts, values) = (SecondaryMap::new(), SecondaryMap::new());
    let mut live = Liveness { kernel: &kernel, uses: Uses::of(&kernel), insts, values, pending: Vec::new() };
    let order = kernel.walk(kernel.body);
    order.iter().filter(|&&inst| kernel.insts[inst].op.has_effect()).for_each(|&inst| live.keep_inst(inst));
    while let Some(value) = live.pending.pop() {
        live.keep_value(value);
    }
    let Liveness { insts, values, .. } = live;
    for region in kernel.regions.values_mut() {
        region.insts.retain(|&inst| insts[inst]);
    }
    for inst in order.into_iter().filter(|&inst| insts[inst]) {
        let kept: Vec<bool> = kernel.insts[inst].results.iter().map(|&result| values[result]).collect();
        drop_slots(&mut kernel, inst, &kept);
    }
    kernel
}

/// Drops the results of a loop or a branch that are not `kept`, with all that feeds them.
fn drop_slots(kernel: &mut Kernel, inst: Inst, kept: &[bool]) {
    let thin = |list: &mut Vec<Value>| {
        let mut flags = std::iter::repeat_n(&true, list.len() - kept.len()).chain(kept);
        list.retain(|_| flags.next() == Some(&true));
    };
    let data = &mut kernel.insts[inst];
    if let Op::For { inits, .. } | Op::While { inits, .. } = &mut data.op {
        thin(inits);
    }
    let (taking, yielding) = match &data.op {
        Op::For { body, .. } => (vec![*body], vec![*body]),
        Op::While { condition, body, .. } => (vec![*condition, *body], vec![*body]),
        Op::If { then, otherwise, .. } => (vec![], vec![*then, *otherwise]),
        _ => return,
    };
    thin(&mut data.results);
    for (index, &result) in data.results.iter().enumerate() {
        kernel.values[result].definition = Definition::Result(inst, index);
    }
    yielding.into_iter().for_each(|region| thin(&mut kernel.regions[region].yields));
    for region in taking {
        thin(&mut kernel.regions[region].params);
        for (index, &param) in kernel.regions[region].params.iter().enumerate() {
            kernel.values[param].definition = Definition::Param(region, index);
        }
    }
}
