//! Shared memory: its allocation, moving blocks in and out, and changes of layout.

use super::Lowering;
use super::hazards::Touch;
use super::registers::{Registers, packing};
use super::rings::Hold;
use crate::gpu::Feature;
use crate::gpu::layout::{BitMap, Layout, SharedLayout, exchange_offsets, matrix_form, vector_bits};
use crate::gpu::thread::{Expr, Node, Space, Special, Stmt};
use ferrion_ir::{DType, Value};
use std::collections::VecDeque;
use std::ops::Range;

/// Swizzle patterns repeat at this distance.
pub const TILE_ALIGNMENT: u32 = 1024;
/// An exchange of more than this goes in rounds, where it can.
const EXCHANGE_BYTES: u32 = 16 << 10;
/// The last few small scratch ranges are not reused, which saves the barrier that reuse would need.
const SMALL_SCRATCH_BYTES: u32 = 512;
const SMALL_SCRATCH_COUNT: usize = 3;

#[derive(Default)]
pub struct Arena {
    taken: Vec<Range<u32>>,
    cooling: VecDeque<Range<u32>>,
    size: u32,
}

impl Arena {
    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn allocate(&mut self, bytes: u32) -> Range<u32> {
        let is_free = |start: &u32| {
            self.taken.iter().all(|other| other.end <= *start || start.saturating_add(bytes) <= other.start)
        };
        let starts =
            self.taken.iter().map(|other| other.end).chain([0]).map(|start| Self::aligned(start, bytes));
        let start = starts.filter(is_free).min().unwrap_or(self.size);
        self.take(start, bytes)
    }

    /// Memory that nothing has used or will use, for what is written behind the barriers' back.
    pub fn reserve(&mut self, bytes: u32) -> Range<u32> {
        self.take(Self::aligned(self.size, bytes), bytes)
    }

    fn aligned(start: u32, bytes: u32) -> u32 {
        start
            .checked_next_multiple_of(bytes.clamp(16, TILE_ALIGNMENT).next_power_of_two())
            .unwrap_or(u32::MAX)
    }

    fn take(&mut self, start: u32, bytes: u32) -> Range<u32> {
        let range = start..start.saturating_add(bytes);
        self.size = self.size.max(range.end);
        self.taken.push(range.clone());
        range
    }

    pub fn free(&mut self, range: Range<u32>) {
        let due = if range.len() as u32 > SMALL_SCRATCH_BYTES {
            Some(range)
        } else {
            self.cooling.push_back(range);
            (self.cooling.len() > SMALL_SCRATCH_COUNT).then(|| self.cooling.pop_front()).flatten()
        };
        self.taken.retain(|other| Some(other) != due.as_ref());
    }
}

/// A block in shared memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub address: Expr,
    pub dtype: DType,
    pub layout: SharedLayout,
    /// `None` in a ring, which has its own synchronisation.
    pub range: Option<Range<u32>>,
}

/// Some consecutive registers of a layout, and where in shared memory each element belongs.
pub struct Transfer<'a> {
    pub address: &'a Expr,
    pub offsets: &'a BitMap,
    pub layout: &'a Layout,
    /// `1 << bits` registers, from `first` on.
    pub bits: usize,
    pub first: Expr,
}

impl<'a> Transfer<'a> {
    pub fn whole(address: &'a Expr, offsets: &'a BitMap, layout: &'a Layout) -> Self {
        Transfer { address, offsets, layout, bits: layout.registers.len(), first: Expr::int(0) }
    }
}

pub fn shared_address(offset: u32) -> Expr {
    Expr::from(Special::SharedBase) + offset
}

/// The registers' bases in the order of their offsets, so that neighbours in memory make vectors.
pub fn in_memory_order(layout: &Layout, offsets: &BitMap, element_bytes: u32) -> Layout {
    let with_offset = |bit: u32| {
        layout.registers.iter().copied().find(|&basis| offsets.apply(basis) == element_bytes << bit)
    };
    layout.leading_with(&(0..4).map_while(with_offset).collect::<Vec<_>>())
}

impl Lowering<'_> {
    /// A function from a register's number to its address. What the swizzle does not mix with the thread's
    /// part is added, so that it becomes an immediate.
    pub(super) fn addressing(
        &mut self,
        base: &Expr,
        threads: &[u32],
        registers: &[u32],
    ) -> impl Fn(&Expr) -> Expr + use<> {
        let mixed = BitMap(threads.to_vec()).reach();
        let [inside, outside] = [mixed, !mixed].map(|mask| BitMap(registers.to_vec()).masked(mask));
        let (base, own) = (base.clone(), self.code.define("place", self.of_thread(threads)));
        move |register| base.clone() + (own.clone() ^ inside.of(register)) + outside.of(register)
    }

    pub(super) fn write_shared(&mut self, source: &Registers, transfer: Transfer<'_>) {
        let Transfer { address, offsets, layout, bits, first } = transfer;
        let (size, parts) = (source.dtype.bytes(), packing(source.dtype));
        let bytes = layout.through(offsets);
        let vector = if source.dtype == DType::Bool { 0 } else { vector_bits(&bytes, size, bits) };
        let words = |this: &Self, from: &Expr, bits: usize| -> Vec<Expr> {
            (0..(1 << bits) / parts)
                .map(|word| this.word(source, layout, from.clone() + word * parts))
                .collect()
        };
        // Each block of a team keeps its own copy of shared memory.
        let space = if self.cx.choices.team > 1 { Space::Cluster } else { Space::Shared };
        let has_instruction = space == Space::Shared
            && self.cx.target.has(Feature::MatrixStores)
            && source.dtype != DType::Bool
            && layout.copy_mask() & 31 == 0;
        let owner = self.is_owner(layout);
        if let Some(form) =
            matrix_form(&bytes, size, bits).filter(|form| has_instruction && form.bits > vector)
        {
            let place = self.addressing(address, &form.rows.0, &bytes.registers);
            return self.when(owner, |this| {
                this.unroll(1 << (bits - form.bits), |this, group| {
                    let from = first + group * (1 << form.bits);
                    let values = words(this, &from, form.bits);
                    this.code.push(Stmt::StoreMatrix {
                        address: place(&from),
                        transposed: form.transposed,
                        values,
                    });
                });
            });
        }
        let vector = if size << vector < 4 { 0 } else { vector };
        let place = self.addressing(address, &bytes.threads, &bytes.registers);
        self.unroll(1 << (bits - vector), |this, group| {
            let from = first + group * (1 << vector);
            let values = if vector == 0 {
                vec![this.read(source, layout, from.clone())]
            } else {
                words(this, &from, vector)
            };
            this.code.push(Stmt::Store {
                space,
                address: place(&from),
                predicate: owner.as_predicate(),
                values,
            });
        });
    }

    /// Reads into the registers of `target` from number `into` on.
    pub(super) fn read_shared(&mut self, target: &Registers, into: Expr, transfer: Transfer<'_>) {
        let Transfer { address, offsets, layout, bits, first } = transfer;
        let (size, var) = (target.dtype.bytes(), target.var);
        let bytes = layout.through(offsets);
        let vector = if target.dtype == DType::Bool { 0 } else { vector_bits(&bytes, size, bits) };
        let form =
            matrix_form(&bytes, size, bits).filter(|form| target.dtype != DType::Bool && form.bits > vector);
        let step = match &form {
            Some(form) => form.bits,
            None if vector > 0 && size << vector >= 4 => vector,
            None => bits.min(target.packing.ilog2() as usize),
        };
        let place = self.addressing(
            address,
            form.as_ref().map_or(&bytes.threads, |form| &form.rows.0),
            &bytes.registers,
        );
        self.unroll(1 << (bits - step), |this, group| {
            let from = first + group.clone() * (1 << step);
            let (address, first) = (place(&from), target.word_of(&(into + group * (1 << step))));
            let space = Space::Shared;
            match form {
                Some(form) => {
                    this.code.push(Stmt::LoadMatrix {
                        address,
                        transposed: form.transposed,
                        into: var,
                        first,
                        count: form.matrices,
                    });
                }
                None if vector > 0 && size << vector >= 4 => {
                    let count = (1 << vector) / target.packing;
                    this.code.push(Stmt::Load { space, address, predicate: None, into: var, first, count });
                }
                None => {
                    let load = |part: u32| {
                        Expr::new(
                            target.dtype,
                            Node::Load { space, address: place(&(from.clone() + part)), predicate: None },
                        )
                    };
                    let packed = || Expr::new(DType::U32, Node::Pack((0..1 << step).map(load).collect()));
                    this.code.set_element(var, first, if target.packing == 1 { load(0) } else { packed() });
                }
            }
        });
    }

    /// `source` in the threads of `layout`. Only the first of its copies need hold the right values.
    pub(super) fn exchange(&mut self, source: &Registers, layout: &Layout) -> Registers {
        if self.is_alone {
            return source.clone();
        }
        let size = source.dtype.bytes();
        let in_vector = &layout.registers[..layout.registers.len().min((16 / size).ilog2() as usize)];
        let is_shared = |basis: &u32| source.layout.registers.contains(basis) && !in_vector.contains(basis);
        let mut rounds: Vec<u32> = layout.registers.iter().copied().filter(is_shared).collect();
        let whole = exchange_offsets(&source.layout, layout, size, &[]).1;
        rounds.drain(..rounds.len().saturating_sub((whole / EXCHANGE_BYTES).max(1).ilog2() as usize));
        let (offsets, bytes) = exchange_offsets(&source.layout, layout, size, &rounds);
        let rounds_last = |layout: &Layout| {
            let within = layout.registers.iter().filter(|&basis| *basis != 0 && !rounds.contains(basis));
            Layout { registers: within.chain(&rounds).copied().collect(), threads: layout.threads.clone() }
        };
        let (writer, reader) =
            (rounds_last(&in_memory_order(&source.layout, &offsets, size)), rounds_last(layout));
        let within_warps =
            writer.warps() == reader.warps() && !writer.warps().contains(&0) && self.cx.choices.team == 1;

        let range = self.arena.allocate(bytes);
        let (address, target) =
            (shared_address(range.start), self.declare("moved", source.dtype, &reader, true));
        let [writing, reading] = [true, false].map(|writes| Touch::Shared { range: range.clone(), writes });
        for round in 0..1 << rounds.len() {
            let part = |layout| {
                let all = Transfer::whole(&address, &offsets, layout);
                let bits = all.bits - rounds.len();
                Transfer { bits, first: Expr::int(round << bits), ..all }
            };
            if within_warps && round > 0 {
                self.code.push(Stmt::WarpBarrier)
            } else {
                self.touch(writing.clone())
            }
            self.write_shared(source, part(&writer));
            if within_warps {
                self.code.push(Stmt::WarpBarrier)
            } else {
                self.touch(reading.clone())
            }
            self.read_shared(&target, part(&reader).first, part(&reader));
        }
        self.arena.free(range);
        target
    }

    pub(super) fn buffers(&self, value: Value) -> impl Iterator<Item = &Buffer> {
        let all = self.scopes.iter().rev().flat_map(|scope| &scope.buffers);
        all.filter(move |(held, _)| *held == value).map(|(_, buffer)| buffer)
    }

    /// Emits the barrier that reading all of `buffers` needs.
    pub(super) fn before_reading(&mut self, buffers: &[Buffer]) {
        for range in buffers.iter().filter_map(|buffer| buffer.range.clone()) {
            self.touch(Touch::Shared { range, writes: false });
        }
        self.leave_reads(buffers);
    }

    /// Records reads that come after any barrier so far.
    pub(super) fn leave_reads(&mut self, buffers: &[Buffer]) {
        for range in buffers.iter().filter_map(|buffer| buffer.range.clone()) {
            self.hazards.leave(Touch::Shared { range, writes: false });
        }
    }

    pub(super) fn read_buffer(&mut self, name: &str, buffer: &Buffer, layout: &Layout) -> Registers {
        let offsets = buffer.layout.offsets();
        let layout = in_memory_order(layout, &offsets, buffer.dtype.bytes());
        self.before_reading(std::slice::from_ref(buffer));
        let target = self.declare(name, buffer.dtype, &layout, true);
        self.read_shared(&target, Expr::int(0), Transfer::whole(&buffer.address, &offsets, &layout));
        target
    }

    /// `value` in shared memory, where it stays until this region has last read it.
    pub(super) fn stage(&mut self, value: Value, layout: &SharedLayout) -> Buffer {
        if let Some(buffer) = self.buffers(value).find(|buffer| buffer.layout == *layout) {
            return buffer.clone();
        }
        let source = self.in_threads(value, &self.layout_of(value));
        let range = self.arena.allocate(layout.bytes);
        let (address, offsets) = (shared_address(range.start), layout.offsets());
        // The last turn's readers must be met somewhere. At the end of a turn, no dot would run meanwhile.
        if self.has_dots_in_flight() && self.hazards.turn_lacks_barrier() {
            self.barrier();
        }
        self.touch(Touch::Shared { range: range.clone(), writes: true });
        let order = in_memory_order(&source.layout, &offsets, source.dtype.bytes());
        self.write_shared(&source, Transfer::whole(&address, &offsets, &order));
        if self.has_wgmma() {
            self.code.push(Stmt::ProxyFence);
        }
        let buffer =
            Buffer { address, dtype: source.dtype, layout: layout.clone(), range: Some(range.clone()) };
        let region = self.scope().region;
        let until = self.cx.last_read(region, value);
        self.scope().buffers.push((value, buffer.clone()));
        self.scope().holds.push((until, Hold::Range(range)));
        buffer
    }
}
