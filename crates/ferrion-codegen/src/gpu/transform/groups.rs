//! One persistent grid for grouped work. The turns of the [`Nest`] in all programs of a group are its *items*. Every
//! block walks over the groups, counts their items, and takes every `resident`th, counting on from group to group:
//!
//! ```text
//! next = block
//! for group:  items = turns(group) * programs in a group
//!             for item in range(next, items, resident):  the kernel, with one turn of each loop
//!             next = (next - items) mod resident
//! ```

use super::grid::{ProgramIds, apply, int, rank_in_cluster, split};
use crate::gpu::choices::Choices;
use crate::gpu::decide::Nest;
use ferrion_ir::{BinaryOp, CompareOp, DType, Inst, Op, Type, Value};
use ferrion_opt::passes::{Pass, Rewriter};

/// The turns of the outermost loop that are walked together, unless the schedule says.
const BAND: u32 = 16;

pub(super) struct Groups<'a> {
    pub nest: &'a Nest,
    pub choices: &'a Choices,
    /// Programs along each dimension of the grid, or clusters of them.
    pub counts: &'a [Value],
    pub cluster: Value,
    pub rank: Value,
    pub resident: u32,
}

impl Groups<'_> {
    pub fn deal(&self, rw: &mut Rewriter<'_>) {
        let (first, zero, one) = (rw.cast(self.cluster, DType::I64), int(rw, 0), int(rw, 1));
        if !self.nest.has_groups {
            self.group(rw, zero, first);
            return;
        }
        let counts = self.nest.group_dims.iter().map(|&dim| self.counts[dim]);
        let groups = counts.fold(one, |all, count| rw.binary(BinaryOp::Mul, all, count));
        let body = rw.build_region(vec![rw.ty(groups), rw.ty(first)], |rw, params| {
            rw.new.values[params[0]].name = Some("group".into());
            vec![self.group(rw, params[0], params[1])]
        });
        rw.emit(Op::For { begin: zero, end: groups, step: one, inits: vec![first], body }, rw.ty(first));
    }

    /// Runs the items of one group from `next` on, and gives the first item of the next group.
    fn group(&self, rw: &mut Rewriter<'_>, group: Value, next: Value) -> Value {
        let (kernel, nest) = (rw.old, self.nest);
        let mut ids = vec![int(rw, 0); self.counts.len()];
        split(rw, group, self.counts, &nest.group_dims, 1, &mut ids);
        self.run(rw, ids.clone(), None);

        // The dimensions of the items are the grid's, and then the loops'.
        let mut counts: Vec<Value> = self.counts.iter().map(|&count| rw.cast(count, DType::I64)).collect();
        let bounds: Vec<Vec<Value>> = nest.loops.iter().map(|&around| rw.op(around).operands()).collect();
        for (level, bounds) in bounds.iter().enumerate() {
            let [begin, end, step] = [0, 1, 2].map(|bound| rw.cast(bounds[bound], DType::I64));
            let (span, short) = (rw.binary(BinaryOp::Sub, end, begin), apply(rw, BinaryOp::Sub, step, 1));
            let reach = rw.binary(BinaryOp::Add, span, short);
            let turns = rw.binary(BinaryOp::FloorDiv, reach, step);
            // An outer turn has checks to make even if an inner loop is empty.
            counts.push(apply(rw, BinaryOp::Max, turns, u32::from(level > 0)));
        }
        let free = self.choices.order.iter().copied().filter(|dim| !nest.group_dims.contains(dim));
        let order: Vec<usize> = (kernel.grid.len()..counts.len()).chain(free.clone()).collect();
        let mut items = nest.guard.map_or(int(rw, 1), |guard| rw.get(guard));
        items = rw.cast(items, DType::I64);
        items = order.iter().fold(items, |all, &dim| rw.binary(BinaryOp::Mul, all, counts[dim]));

        let body = rw.build_region(vec![Type::scalar(DType::I64)], |rw, item| {
            rw.new.values[item[0]].name = Some("item".into());
            let band = if self.choices.grouping > 1 { self.choices.grouping } else { BAND };
            let mut place = counts.clone();
            split(rw, item[0], &counts, &order, band, &mut place);
            free.for_each(|dim| ids[dim] = rw.cast(place[dim], DType::I32));
            rank_in_cluster(rw, &mut ids, self.rank, self.choices);
            let index = |(bounds, &turn): (&Vec<Value>, &Value)| {
                let turn = rw.cast(turn, rw.new.dtype(bounds[0]));
                let distance = rw.binary(BinaryOp::Mul, turn, bounds[2]);
                rw.binary(BinaryOp::Add, bounds[0], distance)
            };
            let indices = bounds.iter().zip(&place[kernel.grid.len()..]).map(index).collect();
            self.run(rw, ids, Some(indices));
            Vec::new()
        });
        let step = rw.int_like(self.resident.into(), next);
        rw.emit_all(Op::For { begin: next, end: items, step, inits: Vec::new(), body }, Vec::new());
        let ahead = rw.binary(BinaryOp::Sub, next, items);
        rw.binary(BinaryOp::Mod, ahead, step)
    }

    fn run(&self, rw: &mut Rewriter<'_>, ids: Vec<Value>, indices: Option<Vec<Value>>) {
        let ids = ProgramIds { ids, cluster: self.cluster };
        rw.inline(
            &mut OneTurn { loops: &self.nest.loops, ids, indices, is_in_loop: false },
            rw.old.body,
            &[],
        );
    }
}

/// Copies the kernel with each loop at one index and no check outside them, or else without the loops.
struct OneTurn<'a> {
    loops: &'a [Inst],
    ids: ProgramIds,
    indices: Option<Vec<Value>>,
    is_in_loop: bool,
}

impl Pass for OneTurn<'_> {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let level = self.loops.iter().position(|&around| around == inst);
        match (rw.op(inst), level, &self.indices) {
            (_, Some(_), None) => {}
            (Op::For { end, body, .. }, Some(level), Some(indices)) => {
                let (index, outer) = (indices[level], std::mem::replace(&mut self.is_in_loop, true));
                let bounds = rw.old.insts[inst].op.operands();
                let [first, last] = [0, 1].map(|bound| rw.old.constant(bounds[bound]).map(|it| it.as_int()));
                if level == 0 || first.zip(last).is_some_and(|(first, last)| first < last) {
                    rw.inline(self, body, &[index]);
                } else {
                    let then = rw.build_region(Vec::new(), |rw, _| rw.inline(self, body, &[index]));
                    let otherwise = rw.build_region(Vec::new(), |_, _| Vec::new());
                    let condition = rw.compare(CompareOp::Lt, index, end);
                    rw.emit_all(Op::If { condition, then, otherwise }, Vec::new());
                }
                self.is_in_loop = outer;
            }
            (Op::Assert { .. }, _, Some(_)) if !self.is_in_loop => {}
            (Op::ProgramId(_) | Op::Slot(_), ..) => self.ids.inst(rw, inst),
            _ => {
                rw.copy(self, inst);
            }
        }
    }
}
