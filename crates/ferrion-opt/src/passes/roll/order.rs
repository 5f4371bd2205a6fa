//! Memory order: whether an outline's repeated, delayed and interleaved accesses see what they saw before.

use super::outline::{Step, nested};
use crate::analysis::written_alias_sets;
use ferrion_ir::{Axis, BinaryOp, Inst, Kernel, MemoryOrder, Op, Region, SecondaryMap, Type, Value};
use std::collections::{BTreeSet, HashMap};

pub(super) struct Order<'a> {
    kernel: &'a Kernel,
    axis: Axis,
    positions: SecondaryMap<Inst, usize>,
    /// For the result of a pure operation, the first value that is computed in the same way.
    twins: SecondaryMap<Value, Option<Value>>,
    written: BTreeSet<u32>,
    has_fence: bool,
}

/// A place where an outline runs an access.
struct Occurrence {
    inst: Inst,
    /// Counts the outline's steps in the order of the new program.
    step: usize,
    /// The kernel's own loops around it.
    loops: Vec<Inst>,
}

/// Whether no access may cross `op`, whatever its tensor.
fn is_fence(op: &Op) -> bool {
    match op {
        Op::Atomic { order, .. } => *order != MemoryOrder::Relaxed,
        Op::Asm(asm) => !asm.pure,
        Op::Fence | Op::Snippet(_) => true,
        _ => false,
    }
}

impl<'a> Order<'a> {
    pub fn of(kernel: &'a Kernel, axis: Axis) -> Self {
        let (positions, twins, written) =
            (SecondaryMap::new(), SecondaryMap::new(), written_alias_sets(kernel));
        let mut order = Order { kernel, axis, positions, twins, written, has_fence: false };
        let mut known: HashMap<(Op, &Type), Value> = HashMap::new();
        let insts = kernel.walk(kernel.body);
        order.has_fence = insts.iter().any(|&inst| is_fence(&kernel.insts[inst].op));
        for (position, inst) in insts.into_iter().enumerate() {
            order.positions[inst] = position;
            let mut op = kernel.insts[inst].op.clone();
            if let [result] = kernel.insts[inst].results[..]
                && !order.matters(inst)
            {
                op.for_each_operand_mut(&mut |operand| *operand = order.twin(*operand));
                order.twins[result] = Some(*known.entry((op, kernel.ty(result))).or_insert(result));
            }
        }
        order
    }

    fn twin(&self, value: Value) -> Value {
        self.twins[value].unwrap_or(value)
    }

    pub fn precedes(&self, a: Inst, b: Inst) -> bool {
        self.positions[a] < self.positions[b]
    }

    /// Puts `insts` in program order, each once.
    pub fn sort(&self, insts: &mut Vec<Inst>) {
        insts.sort_by_key(|&inst| self.positions[inst]);
        insts.dedup();
    }

    /// Whether it can matter when `inst` runs.
    pub fn matters(&self, inst: Inst) -> bool {
        let op = &self.kernel.insts[inst].op;
        is_fence(op)
            || op.access().is_some_and(|access| {
                let alias_set = self.kernel.tensors[access.tensor].alias_set;
                self.has_fence || access.base.is_some() || self.written.contains(&alias_set)
            })
    }

    fn conflict(&self, a: Inst, b: Inst) -> bool {
        let (x, y) = (&self.kernel.insts[a].op, &self.kernel.insts[b].op);
        let overlap = x.access().zip(y.access()).is_some_and(|(p, q)| {
            let [set, other] = [p, q].map(|access| self.kernel.tensors[access.tensor].alias_set);
            set == other || p.base.is_some() || q.base.is_some()
        });
        a != b && (is_fence(x) || is_fence(y) || overlap && (x.has_effect() || y.has_effect()))
    }

    fn accesses(&self, insts: &[Inst]) -> Vec<Inst> {
        let all = insts.iter().flat_map(|&inst| std::iter::once(inst).chain(nested(self.kernel, inst)));
        all.filter(|&inst| self.matters(inst)).collect()
    }

    /// The pairs from `these` and `those`, regions included, that must keep their order.
    pub fn conflicts(&self, these: &[Inst], those: &[Inst]) -> impl Iterator<Item = (Inst, Inst)> + use<> {
        let (these, those) = (self.accesses(these), self.accesses(those));
        let pairs = these.iter().flat_map(|&a| those.iter().map(move |&b| (a, b)));
        Vec::from_iter(pairs.filter(|&(a, b)| self.conflict(a, b))).into_iter()
    }

    /// Whether two accesses meet only within a chunk, so that they can share a loop.
    pub fn same_lanes(&self, a: Inst, b: Inst) -> bool {
        let (x, y) = (&self.kernel.insts[a].op, &self.kernel.insts[b].op);
        let Some((p, q)) = x.access().zip(y.access()) else { return false };
        let mut indices = p.indices.iter().zip(&q.indices);
        !(is_fence(x) || is_fence(y))
            && (p.tensor, p.base, q.base) == (q.tensor, None, None)
            && indices.any(|(&i, &j)| self.twin(i) == self.twin(j) && self.tells_lanes_apart(i))
    }

    /// Whether `index` depends on nothing but the coordinate along the axis, and differs for each.
    fn tells_lanes_apart(&self, index: Value) -> bool {
        let kernel = self.kernel;
        let is_splat = |value| matches!(kernel.op(value), Some(Op::View { source, .. }) if kernel.ty(*source).rank() == 0);
        let is_factor = |value| kernel.constant(value).is_some_and(|factor| factor.as_bool());
        match kernel.op(index) {
            Some(Op::Iota) => kernel.ty(index).axes == [self.axis],
            Some(Op::View { source, .. }) => self.tells_lanes_apart(*source),
            Some(Op::Cast(source)) => {
                kernel.dtype(index).bits() >= 32
                    && kernel.dtype(index).is_int()
                    && self.tells_lanes_apart(*source)
            }
            Some(&Op::Binary(op, a, b)) => [(a, b), (b, a)].into_iter().any(|(varying, other)| {
                let keeps = match op {
                    BinaryOp::Add | BinaryOp::Sub => is_splat(other),
                    BinaryOp::Mul => is_factor(other),
                    _ => false,
                };
                keeps && self.tells_lanes_apart(varying)
            }),
            _ => false,
        }
    }

    fn list(
        &self,
        steps: &SecondaryMap<Region, Vec<Step>>,
        region: Region,
        loops: &[Inst],
        found: &mut Vec<Occurrence>,
    ) {
        for step in &steps[region] {
            let number = found.len();
            let at = |inst| Occurrence { inst, step: number, loops: loops.to_vec() };
            match *step {
                Step::Loop { ref insts, .. } => found.extend(self.accesses(insts).into_iter().map(at)),
                Step::Once(inst) => {
                    found.extend(self.matters(inst).then(|| at(inst)));
                    let op = &self.kernel.insts[inst].op;
                    let repeats = matches!(op, Op::For { .. } | Op::While { .. });
                    let loops = [loops, repeats.then_some(inst).as_slice()].concat();
                    op.regions().into_iter().for_each(|inner| self.list(steps, inner, &loops, found));
                }
            }
        }
    }

    /// Whether the outline runs every two conflicting accesses in program order.
    pub fn is_kept(&self, steps: &SecondaryMap<Region, Vec<Step>>) -> bool {
        let mut found = Vec::new();
        self.list(steps, self.kernel.body, &[], &mut found);
        let in_order = |first: &Occurrence, second: &Occurrence| {
            // A load that has moved into a loop would see what the loop's earlier turns wrote.
            let moved_in =
                |&around: &Inst| self.precedes(first.inst, around) && second.loops.contains(&around);
            let together = first.step == second.step && self.same_lanes(first.inst, second.inst);
            (first.step < second.step || together) && !first.loops.iter().any(moved_in)
        };
        found.iter().all(|a| {
            let mut later =
                found.iter().filter(|b| self.precedes(a.inst, b.inst) && self.conflict(a.inst, b.inst));
            later.all(|b| in_order(a, b))
        })
    }
}
