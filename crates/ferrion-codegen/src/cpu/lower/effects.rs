//! Assertions, and atomics and printing, which mostly go element by element.

use super::evaluate::Lanes;
use super::nest::Extent;
use super::{Home, Lowering};
use crate::cpu::loops::{Callee, Expr, Own, Stmt, Ty, in_register};
use crate::scalar::unsigned;
use ferrion_ir::{
    AtomicOp, BinaryOp, CompareOp, DType, Error, Inst, MemoryOrder, Number, Op, PrintPart, Value,
};

/// More than any number takes to print, with its separator.
const NUMBER_BYTES: u64 = 40;

impl Lowering<'_> {
    pub(super) fn atomic(&mut self, inst: Inst) {
        let data = &self.kernel.insts[inst];
        let Op::Atomic { op, ref access, value, expected, order } = data.op else { return };
        if self.facts.partial_sums.contains_key(&access.tensor) {
            return self.add_to_partial_sum(access, value);
        }
        let (result, dtype) = (data.results[0], self.kernel.dtype(value));
        let olds = (self.facts.uses.count(result) > 0).then(|| self.buffer_for(result));
        let lengths = self.kernel.ty(value).lengths();
        let extents =
            self.extents(&lengths, &self.facts.stored_lanes(access.mask.filter(|_| olds.is_none()), value));
        if (op, order, dtype, olds.is_none()) == (AtomicOp::Add, MemoryOrder::Relaxed, DType::F32, true)
            && self.facts.vector_dim(value).is_some()
        {
            return self.write_by_vectors(access, value, |this, place, value| {
                let every = this.code.literal(Number::from_bool(true));
                let arguments = [this.lane_addresses(place), value, place.mask.unwrap_or(every)];
                let arguments = arguments.map(|argument| this.code.splat(argument)).to_vec();
                this.code.push(Stmt::Call(Callee::AddAtomically, arguments));
            });
        }
        self.nest(&extents, None, &mut |this, at| {
            let place = this.access_place(access, at);
            let operands: Vec<_> =
                [value].into_iter().chain(expected).map(|operand| this.value_at(operand, at)).collect();
            let zero = this.code.number(Number::zero(dtype));
            let old = this.code.declare(zero, "old");
            let is_touched = place.mask.unwrap_or_else(|| this.code.literal(Number::from_bool(true)));
            this.when(is_touched, |this| {
                let pointer = this.code.offset(place.pointer, place.index);
                let found = this.update((op, order), dtype, pointer, &operands);
                let found = this.decode(dtype, found);
                this.code.assign(old, found);
            });

            if let Some(olds) = &olds {
                let old = this.code.read(old);
                this.write_buffer(olds, at, old);
            }
        });
        olds.into_iter().for_each(|olds| self.settle(result, olds));
    }

    /// Leaves the entry at the first vector in which `condition` fails.
    pub(super) fn assert(&mut self, condition: Value, failure: Error) {
        self.failures.push(failure);
        let (status, along) = (self.failures.len(), self.facts.vector_dim(condition));
        let extents =
            self.extents(&self.kernel.ty(condition).lengths(), &self.facts.asserted_lanes(condition));
        self.nest(&extents, along, &mut |this, at| {
            let holds = this.value_at(condition, at);
            let mut fails = this.code.not(holds);
            if this.code.ty(fails).is_vector() {
                fails = this.live_lanes().map_or(fails, |live| this.code.and(fails, live));
                fails = this.code.pure(Own::AnyLane(fails), Ty::Scalar(DType::Bool));
            }
            this.when(fails, |this| this.code.push(Stmt::Return(status)));
        });
    }

    /// Leaves the entry if the launch has been abandoned.
    pub(super) fn give_up_if_told(&mut self) {
        let position = self.code.index(self.kernel.grid.len() as u64);
        let word = self.code.offset(self.counts, position);
        let word = self.code.pinned(Own::Peek(word), Ty::Scalar(DType::I64));
        let is_abandoned = self.code.compare_int(CompareOp::Ne, word, 0);
        self.when(is_abandoned, |this| this.code.push(Stmt::Return(0)));
    }

    pub(super) fn fence(&mut self) {
        self.code.push(Stmt::Call(Callee::Fence, Vec::new()));
    }

    pub(super) fn pause(&mut self, nanoseconds: Value, clock: Value) {
        let nanoseconds = self.scalar(nanoseconds);
        let now = self.code.pinned(Own::Pause(nanoseconds), Ty::Scalar(DType::I64));
        self.homes[clock] = Home::Register(Lanes::Plain(now));
    }

    fn encode(&mut self, dtype: DType, value: Expr) -> Expr {
        if dtype == DType::Bool {
            self.code.tile_cast(dtype, DType::U8, value)
        } else {
            self.code.tile_bitcast(unsigned(dtype), value)
        }
    }

    fn decode(&mut self, dtype: DType, bits: Expr) -> Expr {
        if dtype == DType::Bool {
            self.code.tile_cast(DType::U8, dtype, bits)
        } else {
            self.code.tile_bitcast(dtype, bits)
        }
    }

    /// Applies an atomic to one element, and gives its old bits.
    pub(super) fn update(
        &mut self,
        (op, order): (AtomicOp, MemoryOrder),
        dtype: DType,
        pointer: Expr,
        operands: &[Expr],
    ) -> Expr {
        let (pointer, ty) =
            (self.code.point_to(pointer, unsigned(dtype)), Ty::Scalar(in_register(unsigned(dtype))));
        let arithmetic = match op {
            AtomicOp::Add if !dtype.is_int() => BinaryOp::Add,
            AtomicOp::Min => BinaryOp::Min,
            AtomicOp::Max => BinaryOp::Max,
            _ => {
                let bits = operands.iter().map(|&operand| self.encode(dtype, operand));
                let operands = [pointer].into_iter().chain(bits).collect();
                return self.code.pinned(Own::Atomic(op, order, operands), ty);
            }
        };
        let wide = match dtype {
            DType::Bool => DType::I32,
            _ if dtype.is_narrow_float() => DType::F32,
            _ => dtype,
        };
        let guess = self.code.pinned(Own::Peek(pointer), ty);
        let seen = self.code.declare(guess, "seen");
        let retry = self.block(|this| {
            let guess = this.code.read(seen);
            let [a, b] =
                [this.decode(dtype, guess), operands[0]].map(|part| this.code.tile_cast(dtype, wide, part));
            let wanted = this.code.tile_binary(arithmetic, wide, a, b);
            let wanted = this.code.tile_cast(wide, dtype, wanted);
            let operands = vec![pointer, this.encode(dtype, wanted), guess];
            let found = this.code.pinned(Own::Atomic(AtomicOp::CompareExchange, order, operands), ty);
            this.code.assign(seen, found);
            let has_lost = this.code.compare(CompareOp::Ne, found, guess);
            this.break_unless(has_lost);
        });
        self.code.push(Stmt::Forever(retry));
        self.code.read(seen)
    }

    /// The line is put together in scratch memory, so that those of two threads do not mix.
    pub(super) fn print(&mut self, parts: &[PrintPart]) {
        let bytes = |part: &PrintPart| match part {
            PrintPart::Text(text) => text.len() as u64,
            PrintPart::Value(value) => {
                self.kernel.ty(*value).elements() * (NUMBER_BYTES + 2 * self.kernel.ty(*value).rank() as u64)
            }
        };
        let line = self.reserve("line", DType::U8, parts.iter().map(bytes).sum::<u64>() + 1);
        let cursor = self.code.declare(line.pointer, "cursor");
        for part in parts {
            match part {
                PrintPart::Text(text) => self.append_text(cursor, text),
                PrintPart::Value(value) => self.append_block(cursor, *value, &[]),
            }
        }
        self.append_text(cursor, "\n");
        let end = self.code.read(cursor);
        self.code.push(Stmt::Call(Callee::Write, vec![line.pointer, end]));
        self.arena.release(&line);
    }

    fn append(&mut self, cursor: Expr, item: Expr) {
        let position = self.code.read(cursor);
        let end = self.code.pinned(Own::Append(position, item), Ty::Pointer(DType::U8));
        self.code.assign(cursor, end);
    }

    fn append_text(&mut self, cursor: Expr, text: &str) {
        let text = self.code.pure(Own::Text(text.to_owned()), Ty::Pointer(DType::U8));
        self.append(cursor, text);
    }

    fn append_block(&mut self, cursor: Expr, value: Value, at: &[Lanes]) {
        let ty = self.kernel.ty(value);
        let Some(&length) = ty.lengths().get(at.len()) else {
            self.body = Default::default();
            let element = self.value_at(value, at);
            let element = self.code.tile_cast(
                ty.dtype,
                if ty.dtype.is_narrow_float() { DType::F32 } else { ty.dtype },
                element,
            );
            return self.append(cursor, element);
        };
        self.append_text(cursor, "[");
        self.count("i", Extent::whole(length), 1, |this, index| {
            let condition = this.code.compare_int(CompareOp::Gt, index, 0);
            this.when(condition, |this| this.append_text(cursor, ", "));
            this.append_block(cursor, value, &[at, &[Lanes::Plain(index)]].concat());
        });
        self.append_text(cursor, "]");
    }
}
