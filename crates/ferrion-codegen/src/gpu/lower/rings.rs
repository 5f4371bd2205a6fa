//! Warp roles. One thread of a producer warp fills the rings through TMA; the other warps run the kernel.
//!
//! Each slot has two mbarriers. `full` completes when the slot's bytes have arrived, and `empty` when every
//! consumer warp, in every block that shares the copy, has given it up.

use super::Lowering;
use super::shared::{Buffer, shared_address};
use super::split::CLUSTER_BARRIERS;
use crate::gpu::decide::{Engine, Ring, Stream, TensorBox};
use crate::gpu::layout::{BitMap, Shape};
use crate::gpu::thread::{Care, Expr, Shuffle, Special, Stmt, Var, WARP};
use ferrion_ir::{BinaryOp, DType, Inst, Op, Region};
use ferrion_opt::analysis::Affine;
use std::ops::Range;

const MBARRIER_BYTES: u32 = 8;

pub struct RingState {
    slots: Range<u32>,
    barriers: u32,
    depth: u32,
    is_shared: bool,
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
    /// Emits the whole kernel, and returns how many threads it takes.
    pub(super) fn roles(&mut self) -> u32 {
        let choices = self.cx.choices;
        if self.has_wgmma() || !self.decided.streams.rings.is_empty() {
            self.warp = self.code.define("warp", self.warp.clone().shuffle(Shuffle::Index, Expr::int(0)));
        }
        if self.decided.streams.rings.is_empty() {
            self.consume();
            return choices.threads();
        }
        let (threads, registers) = choices.with_producer();
        self.set_up_rings(threads);
        let then = self.block(|this| {
            this.code.comment("The producer.");
            registers
                .iter()
                .for_each(|&[count, _]| this.code.push(Stmt::SetRegisters { increase: false, count }));
            this.when(this.thread.clone().equals(choices.threads()), |this| {
                this.produce(this.cx.kernel.body, None);
                this.report_failure();
            });
            if choices.split > 1 {
                (0..CLUSTER_BARRIERS).for_each(|_| this.code.push(Stmt::ClusterBarrier));
            }
        });
        let otherwise = self.block(|this| {
            this.code.comment("The consumers.");
            registers
                .iter()
                .for_each(|&[_, count]| this.code.push(Stmt::SetRegisters { increase: true, count }));
            this.consume();
        });
        self.code.push(Stmt::If { condition: !self.warp.clone().below(choices.warps), then, otherwise });
        // No block may leave while its peer can still signal it.
        if self.rings.iter().any(|ring| ring.is_shared) {
            self.code.push(Stmt::ClusterBarrier);
        }
        threads
    }

    fn consume(&mut self) {
        let body = self.cx.kernel.body;
        self.taking_turns(|this| {
            this.scoped(body, |this| {
                this.instructions(body);
                this.retire_all();
            });
        });
        if !self.tensor_stores.is_empty() {
            self.when(self.lane().equals(0), |this| this.code.push(Stmt::BulkWait { pending: 0 }));
        }
        self.report_failure();
    }

    fn set_up_rings(&mut self, threads: u32) {
        let rings = &self.decided.streams.rings;
        for ring in rings {
            let slots = self.arena.reserve(Ring::slot_offsets(&ring.turns[0]).1.saturating_mul(ring.depth));
            let [slot, phase] = ["next_slot", "phase"].map(|name| self.code.variable(name, Expr::int(0)));
            let is_shared = ring.turns[0].iter().any(|stream| stream.multicast);
            self.rings.push(RingState { slots, barriers: 0, depth: ring.depth, is_shared, slot, phase });
        }
        self.rings
            .iter_mut()
            .for_each(|ring| ring.barriers = self.arena.reserve(2 * MBARRIER_BYTES * ring.depth).start);
        self.when(self.thread.clone().equals(0), |this| {
            for ring in 0..this.rings.len() {
                this.unroll(this.rings[ring].depth, |this, slot| {
                    let state = &this.rings[ring];
                    let readers =
                        this.cx.choices.warps * if state.is_shared { this.cx.choices.cluster } else { 1 };
                    this.code.push(Stmt::MbarrierInit { address: state.full(slot.clone()), count: 1 });
                    this.code.push(Stmt::MbarrierInit { address: state.empty(slot), count: readers });
                });
            }
            this.code.push(Stmt::MbarrierInitFence);
        });
        let is_shared = self.rings.iter().any(|ring| ring.is_shared);
        self.code.push(if is_shared {
            Stmt::ClusterBarrier
        } else {
            Stmt::Barrier { id: Expr::int(0), threads }
        });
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

    fn produce(&mut self, region: Region, index: Option<Expr>) {
        let data = &self.cx.kernel.regions[region];
        self.scoped(region, |this| {
            index.into_iter().for_each(|index| this.bind_scalar(data.params[0], index));
            for &inst in data.insts.iter().filter(|inst| this.decided.streams.skeleton.contains(inst)) {
                match *this.cx.op(inst) {
                    Op::For { body, .. } => this.counted(inst, |this, index| this.produce(body, Some(index))),
                    Op::If { condition, then, otherwise } => {
                        let condition = this.scalar(condition);
                        let [then, otherwise] =
                            [then, otherwise].map(|arm| this.block(|this| this.produce(arm, None)));
                        this.code.push(Stmt::If { condition, then, otherwise });
                    }
                    _ if this.decided.streams.is_streamed(inst) => this.fill_slot(inst),
                    _ => this.inst(inst),
                }
            }
        });
    }

    /// Issues a turn's copies at its last load, where all their coordinates are known.
    fn fill_slot(&mut self, load: Inst) {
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
        let evaluate = |origin: &Affine| {
            origin.terms.iter().fold(Expr::int(origin.constant), |sum, (&term, &factor)| {
                let term =
                    self.scalar(term).cast(DType::I32).binary(BinaryOp::Mul, Care::Full, Expr::int(factor));
                sum.binary(BinaryOp::Add, Care::Full, term)
            })
        };
        copy.dims.iter().map(|dim| &dim.origin).map(evaluate).collect()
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
        let until = self.cx.last_read(self.cx.uses.place(load).0, self.cx.result(load));
        let addresses = offsets.iter().map(|&offset| start.clone() + offset).collect();
        self.scope().holds.push((until, Hold::Slot { ring, slot, addresses }));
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
                reader.and_then(|dot| self.decided.dots.get(&dot)).is_some_and(|plan| {
                    let sides =
                        [&plan.rows, &plan.columns].into_iter().filter(|operand| operand.root == value);
                    let layouts: Vec<_> = sides.map(|operand| operand.shared.as_ref()).collect();
                    plan.engine == Engine::Wgmma
                        && !layouts.is_empty()
                        && layouts.iter().all(|&x| x == Some(&stream.layout))
                })
            })
        };
        if !self.decided.streams.rings[ring].turns.iter().flatten().all(is_only_for_wgmma) {
            self.code.push(Stmt::ProxyFence);
            self.code.push(Stmt::WarpBarrier);
        }
        let state = &self.rings[ring];
        let (address, peer) = (state.empty(slot), state.is_shared.then(|| self.thread.clone() % WARP));
        let blocks = if state.is_shared { self.cx.choices.cluster } else { 1 };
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
