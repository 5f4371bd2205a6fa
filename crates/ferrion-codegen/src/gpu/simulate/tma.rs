//! Tensor maps and their copies (`cp.async.bulk.tensor`).

use super::access::{Data, Pointer};
use super::code::Reg;
use super::matrix::swizzle;
use super::shadow::{Access, Kind, PENDING, Unit};
use super::warp::{Warp, lanes_of};
use super::{Machine, Outcome, require};
use crate::gpu::TensorMap;
use ferrion_ir::{AtomicOp, Loc, Number, lanes};

/// One thread's TMA stores.
pub(super) struct BulkGroups {
    /// Its entry in the clocks, which counts the groups that have read their source.
    agent: u32,
    committed: u32,
    done: u32,
    /// The group and the line of the last store.
    last: (u32, Loc),
}

impl BulkGroups {
    pub fn unfinished(&self) -> Option<Loc> {
        (self.done < self.last.0).then_some(self.last.1)
    }
}

impl Warp {
    pub(super) fn bulk_commit(&mut self) {
        for lane in lanes_of(self.active) {
            self.bulk.entry(lane).and_modify(|groups| groups.committed += 1);
        }
    }

    pub(super) fn bulk_wait(&mut self, pending: u32) {
        for lane in lanes_of(self.active) {
            if let Some(groups) = self.bulk.get_mut(&lane) {
                groups.done = groups.done.max(groups.committed.saturating_sub(pending));
                let (agent, done) = (groups.agent, groups.done);
                self.update_clocks(1 << lane, |clock| clock.see(agent, done));
            }
        }
    }
}

/// Sixteen bytes of a box.
struct Piece {
    shared: u64,
    global: Pointer,
    /// How many of them, from the first on, lie within the tensor.
    inside: u32,
}

impl Piece {
    /// The reads of global memory that a load takes: the place, the size and the shift within the piece.
    fn parts(&self, element_bytes: u32) -> impl Iterator<Item = (Pointer, u32, u32)> {
        let bytes = if self.inside == 16 { 16 } else { element_bytes };
        let at = |offset: u32| Pointer { address: self.global.address + u64::from(offset), ..self.global };
        (0..self.inside).step_by(bytes as usize).map(move |offset| (at(offset), bytes, 8 * offset))
    }
}

impl<'a> Machine<'a> {
    /// The rules of `cuTensorMapEncodeTiled`.
    pub(super) fn check_tensor_map(&self, map: &TensorMap) -> Outcome {
        let (rank, name) = (map.sizes.len(), &self.compiled.program.tensors[map.tensor].name);
        let whole = (1..=5).contains(&rank) && map.box_sizes.len() == rank && map.strides.len() == rank - 1;
        require!(
            whole && matches!(map.element_bytes, 1 | 2 | 4 | 8),
            "the tensor map of `{name}` is malformed"
        );
        let strides = map
            .strides
            .iter()
            .map(|stride| stride.at_launch(self.scalars).saturating_mul(map.element_bytes.into()));
        let aligned = self.memory.span(map.tensor).address().is_multiple_of(16);
        require!(
            aligned && strides.clone().all(|stride| stride % 16 == 0),
            "misaligned: the tensor map of `{name}` needs multiples of 16 bytes"
        );
        let fits = strides.into_iter().all(|stride| (0..1 << 40).contains(&stride))
            && map.sizes.iter().all(|size| size.at_launch(self.scalars) <= 1 << 32)
            && map.box_sizes.iter().all(|side| (1..=256).contains(side));
        require!(fits, "a size, a stride or the box of the tensor map of `{name}` is out of range");
        let (row, width) = (map.box_sizes[0] * map.element_bytes, map.swizzle_bytes);
        let suits =
            if width == 0 { row.is_multiple_of(16) } else { matches!(width, 32 | 64 | 128) && row == width };
        require!(suits, "the box of `{name}` has rows of {row} bytes and a swizzle of {width}");
        Ok(())
    }

    /// The box that a lane names, by its shared address and then its coordinates.
    fn pieces(
        &self,
        warp: &Warp,
        lane: usize,
        map: usize,
        arguments: &[Reg],
    ) -> Outcome<(&'a TensorMap, Vec<i64>, Vec<Piece>)> {
        let map =
            self.compiled.tensor_maps.get(map).ok_or_else(|| format!("there is no tensor map {map}"))?;
        let value = |&reg: &Reg| warp.read(reg, 1 << lane).map(|lanes| lanes[lane] as i64);
        let (shared, origin) =
            (value(&arguments[0])? as u64, arguments[1..].iter().map(value).collect::<Outcome<Vec<_>>>()?);
        let element = i64::from(map.element_bytes);
        require!(
            origin.len() == map.sizes.len(),
            "a tensor map of rank {} gets {} coordinates",
            map.sizes.len(),
            origin.len()
        );
        require!(
            shared.is_multiple_of(128),
            "misaligned: a box in shared memory must start at a multiple of 128 bytes"
        );
        require!(
            origin[0] * element % 16 == 0,
            "misaligned: a box starts at column {}, not at 16 bytes",
            origin[0]
        );
        let size = |dim: usize| map.sizes[dim].at_launch(self.scalars).max(1);
        let (base, elements) =
            (self.memory.span(map.tensor).address(), map.box_sizes.iter().product::<u32>());
        let piece = |position: i64| {
            let (mut rest, mut offset, mut inside) = (position, 0i64, 16);
            for (dim, &side) in map.box_sizes.iter().enumerate() {
                let coordinate = origin[dim] + rest % i64::from(side);
                rest /= i64::from(side);
                offset = offset.wrapping_add(coordinate.wrapping_mul(if dim == 0 {
                    1
                } else {
                    map.strides[dim - 1].at_launch(self.scalars)
                }));
                inside = match dim {
                    _ if !(0..size(dim)).contains(&coordinate) => 0,
                    0 => ((size(0) - coordinate) * element).min(16) as u32,
                    _ => inside,
                };
            }
            let shared =
                swizzle(shared.wrapping_add((position * element) as u64), map.swizzle_bytes.max(16).into());
            let address = base.wrapping_add(offset.wrapping_mul(element) as u64);
            Piece { shared, global: Pointer { address, tensor: Some(map.tensor) }, inside }
        };
        let pieces = (0..elements.into()).step_by(16 / element as usize).map(piece).collect();
        Ok((map, origin, pieces))
    }

    pub(super) fn tensor_load(
        &mut self,
        warp: &mut Warp,
        map: usize,
        multicast: Option<u16>,
        arguments: &[Reg],
    ) -> Outcome {
        for lane in lanes_of(warp.active) {
            let (map, _, pieces) = self.pieces(warp, lane, map, &arguments[1..])?;
            let barrier = warp.read(arguments[0], warp.active)?[lane];
            for block in lanes_of(multicast.map_or(1 << warp.block, u32::from)) {
                let (loc, mbarrier) = (self.loc, self.mbarrier(warp, lane, block, barrier)?);
                let (agent, phase) = (mbarrier.agent, mbarrier.phases + 1);
                mbarrier.complete_copy(warp, lane, 16 * pieces.len() as u32, loc)?;
                let [read, write] = [Kind::Read, Kind::Write]
                    .map(|kind| Access::by(warp, lane, kind, loc).through(Unit::Tma, agent, phase));
                for piece in &pieces {
                    let mut data: Data = 0;
                    for (at, bytes, shift) in piece.parts(map.element_bytes) {
                        data |= self.global(block, at, bytes, read, 0)? << shift;
                    }
                    self.shared(block, piece.shared, 16, write, data)?;
                }
            }
        }
        warp.time += 1;
        Ok(())
    }

    pub(super) fn tensor_store(&mut self, warp: &mut Warp, map: usize, arguments: &[Reg]) -> Outcome {
        for lane in lanes_of(warp.active) {
            let (map, origin, pieces) = self.pieces(warp, lane, map, arguments)?;
            require!(
                origin.iter().all(|&coordinate| coordinate >= 0),
                "out of bounds: a TMA store starts at {origin:?}"
            );
            let new =
                || BulkGroups { agent: self.new_agent(), committed: 0, done: 0, last: (0, Loc::UNKNOWN) };
            let groups = warp.bulk.entry(lane).or_insert_with(new);
            groups.last = (groups.committed + 1, self.loc);
            let (agent, group) = (groups.agent, groups.committed + 1);
            let read = Access::by(warp, lane, Kind::Read, self.loc).through(Unit::Tma, agent, group);
            // The thread IR waits only for the reads, so nothing is ever known of the writes.
            let kind = if map.sum.is_some() { Kind::Atomic } else { Kind::Write };
            let write = Access::by(warp, lane, kind, self.loc).through(Unit::Tma, agent, PENDING);
            for piece in pieces.iter().filter(|piece| piece.inside > 0) {
                // Unlike a load, a store is cut off only between pieces.
                require!(
                    piece.inside == 16,
                    "out of bounds: a TMA store fills the 16 bytes in which a row ends"
                );
                let data = self.shared(warp.block, piece.shared, 16, read, 0)?;
                self.global(warp.block, piece.global, 16, write, data)?;
                let Some(dtype) = map.sum else { continue };
                let span = self.memory.span(map.tensor);
                for offset in (0..16).step_by(dtype.bytes() as usize) {
                    let value = Number::from_bits(dtype, (data >> (8 * offset)) as u64);
                    let add = |old| lanes::atomic(AtomicOp::Add, old, value, None);
                    span.update(piece.global.address - span.address() + offset, dtype, add);
                }
            }
        }
        Ok(())
    }
}
