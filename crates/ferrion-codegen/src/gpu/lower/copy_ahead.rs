//! The `cp.async` pipeline of a loop: each turn waits for its own slot and starts filling a later one. What
//! that instruction cannot copy, a turn starts by loading into registers, and ends by storing.

use super::Lowering;
use super::hazards::Touch;
use super::registers::Registers;
use super::shared::{Buffer, Transfer, shared_address};
use crate::gpu::Feature;
use crate::gpu::decide::{Residence, Ring, Stream};
use crate::gpu::layout::Layout;
use crate::gpu::thread::{Expr, Stmt, Var};
use ferrion_ir::{Inst, Op, Region, Value};
use std::ops::Range;

pub struct Copies {
    around: Inst,
    range: Range<u32>,
    /// How many turns ahead the copies run.
    lead: u32,
    reading: Var,
    writing: Var,
    end: Expr,
    step: Expr,
}

impl Lowering<'_> {
    /// Starts the copies of the first turns. If dots run on into the next turn, their slot is left alone longer.
    pub(super) fn start_copies(&mut self, around: Inst, overlapped: bool) -> Option<Copies> {
        let (streams, _) = self.decided.streams.copied.get(&around)?;
        let Op::For { begin, end, step, .. } = *self.cx.op(around) else { return None };
        let stages = self.cx.choices.stages;
        let range = self.arena.allocate(Ring::slot_offsets(streams).1.saturating_mul(stages));
        self.touch(Touch::Shared { range: range.clone(), writes: true });
        let lead = stages - 1 - u32::from(overlapped);
        let [reading, writing] =
            [("reading", 0), ("writing", lead)].map(|(name, slot)| self.code.variable(name, Expr::int(slot)));
        let [begin, end, step] = [begin, end, step].map(|bound| self.scalar(bound));
        let copies = Copies { around, range, lead, reading, writing, end, step };
        for stream in streams {
            let (layout, body) = (self.copy_layout(stream), self.cx.op(around).regions()[0]);
            self.cx
                .op(stream.load)
                .operands()
                .into_iter()
                .for_each(|x| self.require_from_outside(body, x, &layout));
        }
        self.code.comment("Start copying the first turns.");
        self.unroll(lead, |this, turn| {
            this.turn_of_loop(None, |this| {
                let landing = this.copy_turn(&copies, &begin, turn.clone(), turn);
                landing.into_iter().for_each(|stmt| this.code.push(stmt));
            });
        });
        Some(copies)
    }

    /// Brings to `layout`, once, the blocks that `value` is made of from outside `body`: a gather's row numbers, say.
    fn require_from_outside(&mut self, body: Region, value: Value, layout: &Layout) {
        let (root, map) = self.cx.root_of(value);
        match self.cx.kernel.op(root) {
            _ if !self.cx.is_inside(body, root) => self.require(value, layout),
            Some(op) if self.cx.residence[root] != Residence::Stored => {
                op.operands()
                    .into_iter()
                    .for_each(|x| self.require_from_outside(body, x, &layout.through(&map)));
            }
            _ => {}
        }
    }

    /// Whole vectors, even if some threads are then left with nothing to copy.
    fn copy_layout(&self, stream: &Stream) -> Layout {
        let (run, thread_bits) = (self.cx.contiguity(stream.load), self.cx.choices.thread_bits());
        if stream.is_relayed {
            return run.coalesced(thread_bits);
        }
        let mut layout = Layout::deal(&run.order()[run.uniform_vector..], 0, thread_bits, |_| 0);
        layout.registers.splice(..0, run.bases[..run.uniform_vector].iter().copied());
        layout
    }

    /// Copies into `slot` what the loop reads `turns` turns after the index `from`, and returns the statements
    /// that finish the copies.
    fn copy_turn(&mut self, copies: &Copies, from: &Expr, turns: Expr, slot: Expr) -> Vec<Stmt> {
        let (streams, addresses) = &self.decided.streams.copied[&copies.around];
        let body = self.cx.op(copies.around).regions()[0];
        let region = &self.cx.kernel.regions[body];
        let (offsets, slot_bytes) = Ring::slot_offsets(streams);
        let index = from.clone() + turns.cast(from.dtype) * copies.step.clone();
        let (skipping, is_due) = (self.hazards.pending.clone(), index.clone().below(copies.end.clone()));
        let relays = streams.iter().any(|stream| stream.is_relayed);
        let slot = if relays { self.code.define("filling", slot) } else { slot };
        let base =
            |stream: usize| shared_address(copies.range.start + offsets[stream]) + slot.clone() * slot_bytes;
        let declare = |stream: &Stream| {
            let (value, run) = (self.cx.result(stream.load), self.cx.contiguity(stream.load));
            // Packing single elements into words would wait for them.
            let (dtype, layout) = (self.cx.kernel.dtype(value), self.copy_layout(stream));
            let is_packed = run.element_bytes << run.arrange(&layout).1 >= 4;
            stream.is_relayed.then(|| self.declare("ahead", dtype, &layout, is_packed))
        };
        let ahead: Vec<Option<Registers>> = streams.iter().map(declare).collect();
        self.when(is_due.clone(), |this| {
            this.scoped(body, |this| {
                this.bind_scalar(region.params[0], index);
                region.insts.iter().filter(|inst| addresses.contains(inst)).for_each(|&inst| this.inst(inst));
                for (number, stream) in streams.iter().enumerate() {
                    this.mark_line(stream.load);
                    match &ahead[number] {
                        Some(target) => this.load_block(stream, target),
                        None => this.copy_block(stream, &base(number)),
                    }
                }
            });
        });
        self.hazards.merge(skipping);
        if self.cx.target.has(Feature::AsyncCopies) {
            self.code.push(Stmt::AsyncCommit);
        }
        self.block(|this| {
            this.when(Expr::bool(relays) & is_due, |this| {
                for (number, (stream, source)) in streams.iter().zip(&ahead).enumerate() {
                    let Some(source) = source else { continue };
                    let (base, offsets) = (base(number), stream.layout.offsets());
                    this.write_shared(source, Transfer::whole(&base, &offsets, &source.layout));
                }
            });
        })
    }

    fn load_block(&mut self, stream: &Stream, target: &Registers) {
        if target.packing == 1 && target.dtype.bytes() < 4 {
            let places = self.places(stream.load, &self.cx.contiguity(stream.load), &target.layout);
            let space = self.space(places.access);
            return self.fill(target, |this, register| this.load_lane(&places, space, &register));
        }
        self.load(stream.load, &target.layout);
        let loaded = self.in_threads(self.cx.result(stream.load), &target.layout);
        self.copy(target, &loaded);
    }

    fn wait_for_copies(&mut self, pending: u32) {
        if self.cx.target.has(Feature::AsyncCopies) {
            self.code.push(Stmt::AsyncWait { pending });
        }
    }

    fn copy_block(&mut self, stream: &Stream, base: &Expr) {
        let mut run = self.cx.contiguity(stream.load);
        run.vector = run.uniform_vector;
        let layout = self.copy_layout(stream);
        let places = self.places(stream.load, &run, &layout);
        let bytes = places.layout.through(&stream.layout.offsets());
        let place = self.addressing(base, &bytes.threads, &bytes.registers);
        self.when(self.is_owner(&layout), |this| {
            this.unroll(layout.register_count() >> run.vector, |this, group| {
                let register = group * (1 << run.vector);
                let (global, predicate) =
                    (this.address(&places, &register), this.mask(&places, &register).as_predicate());
                this.code.push(Stmt::AsyncCopy {
                    shared: place(&register),
                    global,
                    bytes: run.element_bytes << run.vector,
                    predicate,
                });
            });
        });
    }

    /// Begins a turn, and returns the statements that must end it.
    pub(super) fn next_copies(&mut self, copies: &Copies, index: &Expr) -> Vec<Stmt> {
        self.wait_for_copies(copies.lead - 1);
        if self.has_wgmma() {
            self.code.push(Stmt::ProxyFence);
        }
        self.barrier();
        let landing = self.copy_turn(copies, index, Expr::int(copies.lead), self.code.read(copies.writing));
        let (streams, _) = &self.decided.streams.copied[&copies.around];
        let (offsets, slot_bytes) = Ring::slot_offsets(streams);
        let slot = self
            .code
            .define("slot", shared_address(copies.range.start) + self.code.read(copies.reading) * slot_bytes);
        self.bind_slot(streams, &offsets, &slot);
        [copies.reading, copies.writing]
            .into_iter()
            .for_each(|slot| self.code.advance(slot, None, self.cx.choices.stages));
        landing
    }

    pub(super) fn bind_slot(&mut self, streams: &[Stream], offsets: &[u32], slot: &Expr) {
        for (stream, &offset) in streams.iter().zip(offsets) {
            let value = self.cx.result(stream.load);
            let dtype = self.cx.kernel.dtype(value);
            self.scope().buffers.push((
                value,
                Buffer { address: slot.clone() + offset, dtype, layout: stream.layout.clone(), range: None },
            ));
        }
    }

    pub(super) fn end_copies(&mut self, copies: Copies) {
        self.wait_for_copies(0);
        self.hazards.leave(Touch::Shared { range: copies.range.clone(), writes: true });
        self.arena.free(copies.range);
    }
}
