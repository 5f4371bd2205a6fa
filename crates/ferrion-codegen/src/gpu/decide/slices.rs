//! The parts of a kernel that can run ahead of the rest: addresses, and the control flow that leads to them.

use super::Context;
use ferrion_ir::{Definition, Inst, Op, Region, Value};
use std::collections::BTreeSet;

/// Some of a kernel's instructions, and which results of the loops and branches among them count.
#[derive(Default)]
pub struct Slice {
    pub insts: BTreeSet<Inst>,
    pub results: BTreeSet<Value>,
}

impl Slice {
    pub fn extend(&mut self, other: Slice) {
        self.insts.extend(other.insts);
        self.results.extend(other.results);
    }
}

/// What computes `values` from loop indices and whatever lies outside `within`, if it has no effect and `allowed`
/// takes each result. A carried value counts as its loop's result, and the loop must lie in `within`.
pub(super) fn slice(
    context: &Context<'_>,
    within: Region,
    mut values: Vec<Value>,
    allowed: impl Fn(Value) -> bool,
) -> Option<Slice> {
    let (kernel, mut found) = (context.kernel, Slice::default());
    while let Some(value) = values.pop() {
        match kernel.values[value].definition {
            _ if !context.is_inside(within, value) => {}
            Definition::Param(region, index) => {
                let around = context.uses.owner(region)?;
                (matches!(context.op(around), Op::For { .. }) && (index == 0 || region != within))
                    .then_some(())?;
                values.extend(index.checked_sub(1).map(|slot| kernel.insts[around].results[slot]));
            }
            Definition::Result(inst, slot) => {
                let yielded = |region: Region| kernel.regions[region].yields[slot];
                let operands = match *context.op(inst) {
                    Op::For { begin, end, step, ref inits, body } => {
                        vec![begin, end, step, inits[slot], yielded(body)]
                    }
                    Op::If { condition, then, otherwise } => {
                        vec![condition, yielded(then), yielded(otherwise)]
                    }
                    Op::Load(ref access) if !context.may_fetch_ahead(access) => return None,
                    Op::Dot { .. } => return None,
                    ref op => (op.regions().is_empty() && !op.has_effect()).then(|| op.operands())?,
                };
                allowed(value).then_some(())?;
                found.insts.insert(inst);
                if found.results.insert(value) {
                    values.extend(operands);
                }
            }
        }
    }
    Some(found)
}

/// What `inst` and its regions read from outside.
pub(super) fn inputs(context: &Context<'_>, inst: Inst) -> Vec<Value> {
    let (kernel, regions) = (context.kernel, context.op(inst).regions());
    let inner = regions.iter().flat_map(|&region| kernel.walk(region));
    let read = inner.chain([inst]).flat_map(|inst| {
        let op = context.op(inst);
        let yields =
            op.regions().into_iter().flat_map(|region| kernel.regions[region].yields.iter().copied());
        yields.chain(op.operands())
    });
    read.filter(|&value| !regions.iter().any(|&region| context.is_inside(region, value))).collect()
}

/// What the producer must run in order to come to `inst` with the scalars that are `needed`.
pub(super) fn skeleton_for(context: &Context<'_>, inst: Inst, mut needed: Vec<Value>) -> Option<Slice> {
    let (kernel, owners) = (context.kernel, context.owners(inst));
    for &owner in &owners {
        match *context.op(owner) {
            Op::For { begin, end, step, .. } => needed.extend([begin, end, step]),
            Op::If { condition, .. } => needed.push(condition),
            _ => return None,
        }
    }
    let mut skeleton = slice(context, kernel.body, needed, |value| kernel.ty(value).elements() == 1)?;
    skeleton.insts.extend(owners.into_iter().chain([inst]));
    Some(skeleton)
}
