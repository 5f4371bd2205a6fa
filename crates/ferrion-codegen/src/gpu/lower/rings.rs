//! Rings of slots, which the producer fills through TMA and the consumers read.
//!
//! Each slot has two mbarriers. `full` completes when the slot's bytes have arrived, and `empty` when every
//! consumer warp, in every block that shares the copy, has given it up.

use super::Lowering;
use super::shared::{Buffer, shared_address};
use crate::gpu::decide::{BoxDim, Ring, Stream, TensorBox, Unit};
use crate::gpu::layout::{BitMap, Layout, Shape};
use crate::gpu::roles::Meeting;
use crate::gpu::thread::{Care, Expr, Space, Special, Stmt, Var, WARP};
use ferrion_ir::{BinaryOp, DType, Inst, Number};
use std::ops::Range;

const MBARRIER_BYTES: u32 = 8;
/// An aligned coordinate from which a whole block lies outside its tensor, and within 32 bits.
const FAR: i64 = (1 << 31) - (1 << 21);

pub struct RingState {
    slots: Range<u32>,
    barriers: u32,
    depth: u32,
    /// Each role counts for itself, in its own threads.
    slot: Var,
    phase: Var,
}

/// Shared memory that a region has to give up.
#[derive(Clone, Debug)]
pub enum Hold {
    Range(Range<u32>),
    Slot { ring: usize, slot: Expr, addresses: Vec<Expr> },
}

impl Hold {
    pub fn covers(&self, buffer: &Buffer) -> bool {
        match self {
            Hold::Range(range) => buffer.range.as_ref() == Some(range),
            Hold::Slot { addresses, .. } => addresses.contains(&buffer.address),
        }
    }
}

impl RingState {
    fn full(&self, slot: Expr) -> Expr {
        shared_address(self.barriers) + slot * MBARRIER_BYTES
    }

    fn empty(&self, slot: Expr) -> Expr {
        shared_address(self.barriers + self.depth * MBARRIER_BYTES) + slot * MBARRIER_BYTES
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn shares_rings(&self) -> bool {
        self.decided.streams.rings.iter().any(|ring| ring.blocks > 1)
    }

    pub(super) fn set_up_rings(&mut self) {
        let (rings, roles) = (&self.decided.streams.rings, &self.decided.roles);
        for ring in rings {
            let slots = self.arena.reserve(Ring::slot_offsets(&ring.turns[0]).1.saturating_mul(ring.depth));
            let [slot, phase] = ["next_slot", "phase"].map(|name| self.code.variable(name, Expr::int(0)));
            self.rings.push(RingState { slots, barriers: 0, depth: ring.depth, slot, phase });
        }
        self.rings
            .iter_mut()
            .for_each(|ring| ring.barriers = self.arena.reserve(2 * MBARRIER_BYTES * ring.depth).start);
        self.when(self.thread.clone().equals(self.cx.choices.threads()), |this| {
            rings.iter().flat_map(|ring| ring.turns.iter().flatten()).flat_map(|it| &it.tensor_box).for_each(
                |copy| {
                    this.map_number(copy);
                },
            );
            (0..this.tensor_maps.len()).for_each(|map| this.code.push(Stmt::PrefetchMap(map)));
        });
        self.when(self.thread.clone().equals(0), |this| {
            for (number, ring) in rings.iter().enumerate() {
                this.unroll(ring.depth, |this, slot| {
                    let state = &this.rings[number];
                    this.code.push(Stmt::MbarrierInit { address: state.full(slot.clone()), count: 1 });
                    this.code
                        .push(Stmt::MbarrierInit { address: state.empty(slot), count: ring.releases(roles) });
                });
            }
            this.code.push(Stmt::MbarrierInitFence);
        });
        let of_block = Stmt::Barrier { id: Expr::int(Meeting::Block as u32), threads: roles.threads() };
        self.code.push(if self.shares_rings() { Stmt::ClusterBarrier } else { of_block });
    }

    /// After the kernel's last loop, the slots that only loops filled can hold other things.
    pub(super) fn free_loop_rings(&mut self) {
        for (ring, state) in self.decided.streams.rings.iter().zip(&self.rings) {
            if ring.turns.iter().all(|turn| !self.cx.loops_around(turn[0].load).is_empty()) {
                self.arena.free(state.slots.clone());
            }
        }
    }

    /// The ring of the turn that `load` begins, and that turn.
    fn turn_of(
        &self,
        load: Inst,
        member: impl Fn(&[Stream]) -> Option<&Stream>,
    ) -> Option<(usize, &'a [Stream])> {
        let mut turns = self
            .decided
            .streams
            .rings
            .iter()
            .enumerate()
            .flat_map(|(ring, x)| x.turns.iter().map(move |turn| (ring, &turn[..])));
        turns.find(|(_, turn)| member(turn).is_some_and(|stream| stream.load == load))
    }

    /// Issues a turn's copies at its last load, where all their coordinates are known.
    pub(super) fn fill_slot(&mut self, load: Inst) {
        let Some((ring, turn)) = self.turn_of(load, <[Stream]>::last) else { return };
        self.mark_line(load);
        let (offsets, slot_bytes) = Ring::slot_offsets(turn);
        let state = &self.rings[ring];
        let (slot, barrier) = (self.code.read(state.slot), state.full(self.code.read(state.slot)));
        self.code.push(Stmt::MbarrierWait {
            address: state.empty(slot.clone()),
            parity: self.code.read(state.phase) ^ 1,
        });
        let bytes = turn.iter().map(|stream| stream.layout.bytes).sum();
        self.code.push(Stmt::MbarrierArrive { address: barrier.clone(), bytes, peer: None });
        let start = shared_address(state.slots.start) + slot * slot_bytes;
        for (stream, offset) in turn.iter().zip(offsets) {
            let copy = stream.tensor_box.as_ref().expect("a produced stream has a box");
            let (map, shape) = (self.map_number(copy), self.cx.shape(self.cx.result(stream.load)));
            let mut rest: Vec<u32> =
                shape.all().into_iter().filter(|basis| basis & copy.covered == 0).collect();
            let own_half =
                stream.layout.outer.and_then(|outer| shape.bases(outer).pop()).filter(|_| stream.multicast);
            rest.retain(|&basis| Some(basis) != own_half);
            let own = Expr::from(Special::ClusterRank) * own_half.unwrap_or(0);
            let origin = self.box_origin(copy);
            self.unroll(1 << rest.len(), |this, piece| {
                let position = BitMap(rest).of(&piece) + own;
                this.code.push(Stmt::TensorLoad {
                    map,
                    coordinates: box_coordinates(copy, &shape, &origin, &position),
                    shared: start.clone() + offset + stream.layout.plain.of(&position),
                    barrier: barrier.clone(),
                    multicast: stream.multicast.then_some(0b11),
                });
            });
        }
        let state = &self.rings[ring];
        self.code.advance(state.slot, Some(state.phase), state.depth);
    }

    pub(super) fn map_number(&mut self, copy: &TensorBox) -> usize {
        self.tensor_maps.iter().position(|map| *map == copy.map).unwrap_or_else(|| {
            self.tensor_maps.push(copy.map.clone());
            self.tensor_maps.len() - 1
        })
    }

    pub(super) fn box_origin(&mut self, copy: &TensorBox) -> Vec<Expr> {
        copy.dims.iter().map(|dim| self.coordinate(dim)).collect()
    }

    fn coordinate(&mut self, dim: &BoxDim) -> Expr {
        let dtype = if dim.may_be_wide { DType::I64 } else { DType::I32 };
        let int = |value: i64| Expr::from(Number::from_int(dtype, value.into()));
        let mut origin = self.affine(&dim.origin, dtype);
        if dim.may_be_wide {
            origin = origin.binary(BinaryOp::Max, Care::Full, int(-FAR)).binary(
                BinaryOp::Min,
                Care::Full,
                int(FAR),
            );
        }
        // The map of an empty tensor has one element, which is not there.
        let is_empty =
            if dim.may_be_empty { self.size(dim.size, dtype).equals(0) } else { Expr::bool(false) };
        is_empty.select(int(-FAR), origin).cast(DType::I32)
    }

    /// Waits for the turn that `load` begins.
    pub(super) fn acquire(&mut self, load: Inst) {
        let Some((ring, turn)) = self.turn_of(load, <[Stream]>::first) else { return };
        self.settle_ring(ring);
        let (offsets, slot_bytes) = Ring::slot_offsets(turn);
        let state = &self.rings[ring];
        let slot = self.code.define("slot", self.code.read(state.slot));

        self.code.push(Stmt::MbarrierWait {
            address: state.full(slot.clone()),
            parity: self.code.read(state.phase),
        });
        self.code.advance(state.slot, Some(state.phase), state.depth);
        let start = shared_address(state.slots.start) + slot.clone() * slot_bytes;
        self.bind_slot(turn, &offsets, &start);
        let until = Ring::last_read(self.cx, turn);
        let addresses = offsets.iter().map(|&offset| start.clone() + offset).collect();
        self.scope().holds.push((until, Hold::Slot { ring, slot, addresses }));
    }

    /// Writes zeros over the lanes of what has arrived for `load` that its mask leaves out, if TMA did not.
    pub(super) fn clear_masked(&mut self, load: Inst) {
        let Some(mask) = self.decided.streams.of(load).and_then(Stream::mask) else { return };
        let run = self.cx.contiguity(load);
        // A thread deals with lanes for which the mask is the same, as far as it can.
        let (vector, mut rest) = (run.uniform_vector, run.order());
        rest.drain(..vector);
        let dims = &self.cx.indices[mask].dims;
        rest.sort_by_key(|&basis| run.shape.dim_of(basis).is_some_and(|dim| dims[dim].step == Some(0)));
        let layout = Layout::deal(&rest, 0, self.cx.choices.thread_bits(), |_| 0);
        self.require(mask, &layout);
        let buffer = self.buffers(self.cx.result(load)).next().expect("it has arrived").clone();
        let zeros = match run.element_bytes << vector {
            1 => vec![Number::zero(DType::U8).into()],
            2 => vec![Number::zero(DType::U16).into()],
            bytes => vec![Expr::from(Number::zero(DType::U32)); bytes as usize / 4],
        };
        let condition = !self.holds_everywhere(mask).unwrap_or(Expr::bool(false));
        let then = self.arm(|this| {
            let bytes = layout.through(&buffer.layout.offsets());
            let place = this.addressing(&buffer.address, &bytes.threads, &bytes.registers);
            this.unroll(layout.register_count(), |this, register| {
                let is_left_out = this.is_owner(&layout) & !this.element(mask, &layout, register.clone());
                let (address, predicate) = (place(&register), is_left_out.as_predicate());
                this.code.push(Stmt::Store { space: Space::Shared, address, predicate, values: zeros });
            });
            this.code.push(Stmt::ProxyFence);
            this.barrier();
        });
        self.code.push(Stmt::If { condition, then, otherwise: Vec::new() });
    }

    /// Gives up what this scope holds until `position` or before.
    pub(super) fn release_until(&mut self, position: usize) {
        let due: Vec<(usize, Hold)> =
            self.scope().holds.extract_if(.., |(until, _)| *until <= position).collect();
        for (_, hold) in due {
            self.scope().buffers.retain(|(_, buffer)| !hold.covers(buffer));
            self.give_up_when_done(hold);
        }
    }

    pub(super) fn give_up(&mut self, hold: Hold) {
        match hold {
            Hold::Range(range) => self.arena.free(range),
            Hold::Slot { ring, slot, .. } => self.release_slot(ring, slot),
        }
    }

    pub(super) fn release_slot(&mut self, ring: usize, slot: Expr) {
        let is_only_for_wgmma = |stream: &Stream| {
            let value = self.cx.result(stream.load);
            self.cx.readers(value).into_iter().all(|reader| {
                reader.and_then(|dot| self.decided.dots.get(&dot)).is_some_and(|product| {
                    let sides =
                        [&product.rows, &product.columns].into_iter().filter(|operand| operand.root == value);
                    let layouts: Vec<_> = sides.map(|operand| operand.shared.as_ref()).collect();
                    product.unit == Unit::Wgmma
                        && !layouts.is_empty()
                        && layouts.iter().all(|&x| x == Some(&stream.layout))
                })
            })
        };
        if !self.decided.streams.rings[ring].turns.iter().flatten().all(is_only_for_wgmma) {
            self.code.push(Stmt::ProxyFence);
            self.code.push(Stmt::WarpBarrier);
        }
        let blocks = self.decided.streams.rings[ring].blocks;
        let (address, peer) =
            (self.rings[ring].empty(slot), (blocks > 1).then(|| self.thread.clone() % WARP));
        self.when(self.lane().below(blocks), |this| {
            this.code.push(Stmt::MbarrierArrive { address, bytes: 0, peer })
        });
    }
}

/// The map's coordinates of the block's element at `position`.
pub fn box_coordinates(copy: &TensorBox, shape: &Shape, origin: &[Expr], position: &Expr) -> Vec<Expr> {
    let along = |dim: Option<usize>| dim.map_or(Expr::int(0), |dim| shape.coordinate(dim).of(position));
    copy.dims.iter().zip(origin).map(|(dim, origin)| origin.clone() + along(dim.along)).collect()
}
