//! Loops and branches of the tile IR, and the values that they carry.

use super::buffer::Buffer;
use super::evaluate::Lanes;
use super::{Home, Lowering};
use crate::cpu::loops::{Expr, Stmt};
use ferrion_ir::{BinaryOp, CompareOp, DType, Inst, Number, Op, Region, Value};

/// Where a value that crosses the edge of a region is kept.
#[derive(Clone)]
enum Slot {
    Variable(Expr),
    Buffer(Buffer),
}

impl Lowering<'_> {
    fn slots(&mut self, results: &[Value], yields: &[Value]) -> Vec<Slot> {
        let slot = |(&result, &yielded): (&Value, &Value)| {
            let name = self.name_of(result, &self.name_of(yielded, "carried"));
            if self.kernel.ty(result).rank() > 0 {
                let buffer = self.buffer_for(result);
                self.code.rename(buffer.pointer, &name);
                return Slot::Buffer(buffer);
            }
            let zero = self.code.number(Number::zero(self.kernel.dtype(result)));
            Slot::Variable(self.code.declare(zero, &name))
        };
        results.iter().zip(yields).map(slot).collect()
    }

    fn put(&mut self, slots: &[Slot], values: &[Value]) {
        for (slot, &value) in slots.iter().zip(values) {
            match slot {
                Slot::Buffer(buffer) => self.copy(buffer, value),
                Slot::Variable(variable) => {
                    let value = self.scalar(value);
                    self.code.assign(*variable, value);
                }
            }
        }
    }

    fn take(&mut self, slots: &[Slot], values: &[Value]) {
        for (slot, &value) in slots.iter().zip(values) {
            self.homes[value] = match slot {
                Slot::Variable(variable) => Home::Register(Lanes::Plain(self.code.read(*variable))),
                Slot::Buffer(buffer) => Home::Memory(buffer.clone()),
            };
        }
    }

    pub(super) fn branch(&mut self, condition: Value, arms: [Region; 2], results: &[Value]) {
        let (condition, slots) =
            (self.scalar(condition), self.slots(results, &self.kernel.regions[arms[0]].yields));
        let [then, otherwise] = arms.map(|arm| {
            self.block(|this| this.region(arm, |this| this.put(&slots, &this.kernel.regions[arm].yields)))
        });
        self.code.push(Stmt::If { condition, then, otherwise });
        self.take(&slots, results);
    }

    pub(super) fn repeat(&mut self, inst: Inst) {
        let kernel = self.kernel;
        let data = &kernel.insts[inst];
        let (Op::For { body, .. } | Op::While { body, .. }) = data.op else { return };
        let slots = self.slots(&data.results, &kernel.regions[body].yields);
        let packed = self.pack_invariants(inst);
        match data.op {
            Op::For { begin, end, step, ref inits, body } => {
                self.put(&slots, inits);
                let counter = kernel.regions[body].params[0];
                self.counted([begin, end, step], &self.name_of(counter, "index"), |this, index| {
                    this.homes[counter] =
                        Home::Register(Lanes::Plain(this.code.convert(index, kernel.dtype(counter))));
                    this.iteration(body, &slots);
                });
            }
            Op::While { ref inits, condition, body } => {
                self.put(&slots, inits);
                let forever = self.block(|this| {
                    this.take(&slots, &kernel.regions[condition].params);
                    this.region(condition, |this| {
                        let goes_on = this.scalar(kernel.regions[condition].yields[0]);
                        this.break_unless(goes_on);
                    });
                    this.give_up_if_told();
                    this.iteration(body, &slots);
                });
                self.code.push(Stmt::Forever(forever));
            }
            _ => unreachable!("only loops are repeated"),
        }
        packed.iter().for_each(|buffer| self.arena.release(buffer));
        self.take(&slots, &data.results);
    }

    pub(super) fn break_unless(&mut self, goes_on: Expr) {
        let condition = self.code.not(goes_on);
        self.code.push(Stmt::If { condition, then: vec![Stmt::Break], otherwise: Vec::new() });
    }

    /// Loops over Python's `range`, with an `I64` index.
    fn counted(&mut self, bounds: [Value; 3], name: &str, body: impl FnOnce(&mut Self, Expr)) {
        let [begin, end, step] = bounds.map(|bound| {
            let bound = self.scalar(bound);
            self.code.convert(bound, DType::I64)
        });
        let cannot_overflow = |step: &i128| *step > 0 && self.code.interval(end).1 + step <= i64::MAX.into();
        if let Some(step) = self.code.as_int(step).filter(cannot_overflow) {
            return self.between(name, [begin, end], step as u64, body);
        }
        let code = &mut self.code;
        let (zero, rises) = (code.index(0), code.compare_int(CompareOp::Gt, step, 0));
        let (low, high) = (code.select(rises, begin, end), code.select(rises, end, begin));
        let backwards = code.binary(BinaryOp::Sub, zero, step);
        let [span, stride] = [code.binary(BinaryOp::Sub, high, low), code.select(rises, step, backwards)]
            .map(|distance| code.convert(distance, DType::U64));
        let last = code.with_int(BinaryOp::Sub, span, 1);
        let last = code.tile_binary(BinaryOp::Div, DType::U64, last, stride);
        let last = code.with_int(BinaryOp::Min, last, i64::MAX - 1);
        let last = code.convert(last, DType::I64);
        let trips = code.with_int(BinaryOp::Add, last, 1);
        let (is_ordered, moves) =
            (code.compare(CompareOp::Lt, low, high), code.compare_int(CompareOp::Ne, step, 0));
        let runs = code.and(is_ordered, moves);
        let trips = code.select(runs, trips, zero);
        self.between("trip", [zero, trips], 1, |this, trip| {
            let distance = this.code.binary(BinaryOp::Mul, trip, step);
            let index = this.code.binary(BinaryOp::Add, begin, distance);
            body(this, index);
        });
    }

    fn iteration(&mut self, body: Region, slots: &[Slot]) {
        let data = &self.kernel.regions[body];
        let carried = &data.params[data.params.len() - slots.len()..];
        self.take(slots, carried);
        let mut replaced = Vec::new();
        for ((slot, &param), &next) in slots.iter().zip(carried).zip(&data.yields) {
            match slot {
                _ if next == param => {}
                Slot::Buffer(buffer) if self.can_overwrite(param, next, buffer) => {
                    self.destinations.insert(next, buffer.borrowed());
                }
                _ => replaced.push((slot.clone(), param, next)),
            }
        }
        self.region(body, |this| this.replace(&replaced));
    }

    /// Whether `next` can be computed straight into the buffer of `param`, which it succeeds.
    fn can_overwrite(&self, param: Value, next: Value, buffer: &Buffer) -> bool {
        let (kernel, facts) = (self.kernel, self.facts);
        let Some(inst) = kernel.producer(next) else { return false };
        let (region, position) = facts.uses.place(inst);
        let (same_lane, any_lane) = match kernel.insts[inst].op {
            Op::Dot { lhs, rhs, acc, .. } => (vec![acc], vec![lhs, rhs]),
            ref op if op.is_elementwise() => (op.operands(), Vec::new()),
            _ => return false,
        };
        region == facts.uses.home(kernel, param)
            && facts.storage.last_use(param) <= position
            && buffer.along == facts.vector_dim(next)
            && !self.destinations.contains_key(&next)
            && !facts.storage.leaves(kernel, &same_lane).contains(&(param, false))
            && facts.storage.leaves(kernel, &any_lane).iter().all(|leaf| leaf.0 != param)
    }

    /// Gives each slot its next value, all as if at once.
    fn replace(&mut self, replaced: &[(Slot, Value, Value)]) {
        let mut staged = Vec::new();
        for (_, _, next) in replaced {
            let ty = self.kernel.ty(*next);
            let is_replaced = |leaf: &(Value, bool)| replaced.iter().any(|(_, param, _)| *param == leaf.0);
            let in_danger =
                ty.rank() > 0 && self.facts.storage.leaves(self.kernel, &[*next]).iter().any(is_replaced);
            staged.push(in_danger.then(|| {
                let copy = self.allocate("next", ty.dtype, &ty.lengths(), self.facts.vector_dim(*next));
                self.copy(&copy, *next);
                copy
            }));
        }
        for ((slot, _, next), copy) in replaced.iter().zip(staged) {
            if let (Slot::Buffer(buffer), Some(copy)) = (slot, copy) {
                let source = self.source(*next).found_in(copy.clone());
                self.fill(buffer, &source);
                self.arena.release(&copy);
            } else {
                self.put(std::slice::from_ref(slot), &[*next]);
            }
        }
    }
}
