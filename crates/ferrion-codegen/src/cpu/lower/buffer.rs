//! Blocks in memory: where they lie, and how they are filled.

use super::evaluate::Lanes;
use super::nest::{Extent, with_coordinate};
use super::transpose::is_worth_transposing;
use super::{Home, Lowering};
use crate::cpu::layout::{SHORTEST_VECTOR, access_stride, default_dim};
use crate::cpu::loops::{Expr, Own, Place, Spread, Ty, in_memory};
use ferrion_ir::{BinaryOp, DType, Op, Value};
use std::collections::BTreeMap;

pub const CACHE_LINE: u64 = 64;

/// Rows this many bytes apart would crowd into a few sets of the cache, so a line is put between them.
pub const CROWDED_PITCH: u64 = 512;

/// One thread's scratch memory, handed out at compile time.
#[derive(Default)]
pub struct Arena {
    /// The start of each piece in use, with its end and how many owners it has.
    taken: BTreeMap<u64, (u64, u32)>,
    peak: u64,
}

impl Arena {
    fn take(&mut self, bytes: u64) -> u64 {
        let bytes = bytes.max(1).next_multiple_of(CACHE_LINE);
        let mut start = 0;
        for (&next, &(end, _)) in &self.taken {
            if start + bytes <= next {
                break;
            }
            start = end;
        }
        self.taken.insert(start, (start + bytes, 1));
        self.peak = self.peak.max(start + bytes);
        start
    }

    /// The memory stays taken until it has been released once more.
    pub fn share(&mut self, buffer: &Buffer) {
        if let Some((_, owners)) = buffer.allocation.and_then(|start| self.taken.get_mut(&start)) {
            *owners += 1;
        }
    }

    pub fn release(&mut self, buffer: &Buffer) {
        if let Some((_, owners)) = buffer.allocation.and_then(|start| self.taken.get_mut(&start)) {
            *owners -= 1;
            self.taken.retain(|_, (_, owners)| *owners > 0);
        }
    }

    pub fn peak(&self) -> u64 {
        self.peak
    }
}

/// The vector dimension is cut into strips of `width`, which lie `stride` elements apart.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub width: u64,
    pub stride: u64,
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub pointer: Expr,
    pub dtype: DType,
    pub lengths: Vec<u64>,
    pub strides: Vec<i64>,
    /// The dimension that is best walked by vectors.
    pub along: Option<usize>,
    /// Whether that dimension is contiguous and has room for whole vectors.
    pub padded: bool,
    pub panels: Option<Panels>,
    /// Whether it is part of a tensor that does not fit the core's caches.
    pub is_far: bool,
    /// Its place in the arena, unless it only looks at memory that something else owns.
    pub allocation: Option<u64>,
}

impl Buffer {
    pub fn borrowed(&self) -> Buffer {
        Buffer { allocation: None, ..self.clone() }
    }

    /// The same memory, if that is laid out so, as a block of other lengths and strides.
    pub fn restrided(&self, lengths: Vec<u64>, strides: Vec<i64>, lanes: u64) -> Buffer {
        let contiguous =
            (0..lengths.len()).rfind(|&dim| strides[dim] == 1 && lengths[dim] >= SHORTEST_VECTOR);
        let padded = contiguous.is_some_and(|dim| lengths[dim].is_multiple_of(lanes));
        let along = contiguous.or_else(|| default_dim(&lengths));
        Buffer { lengths, strides, along, padded, ..self.clone() }
    }

    /// Of a buffer without gaps, in row-major order.
    pub fn reshaped(&self, lengths: Vec<u64>, lanes: u64) -> Buffer {
        let strides = (1..=lengths.len()).map(|dim| lengths[dim..].iter().product::<u64>() as i64).collect();
        self.restrided(lengths, strides, lanes)
    }

    /// Whether whole vectors can be moved along `dim` without a mask.
    pub fn has_vectors_along(&self, dim: usize) -> bool {
        self.padded && self.along == Some(dim)
    }
}

/// Something that a buffer can be filled from.
#[derive(Clone)]
pub struct Source {
    pub content: Content,
    /// The part of it that is needed.
    pub extents: Vec<Extent>,
    /// The dimension along which it is much the cheapest to read.
    pub along: Option<usize>,
}

#[derive(Clone)]
pub enum Content {
    /// A block, cast to a dtype.
    Block(Value, DType),
    Buffer(Buffer),
    /// A block, cast to a narrow dtype, with the neighbours along a dimension joined into `U32` words.
    Words(Value, DType, usize),
}

impl Source {
    /// The same elements, from a buffer that holds them.
    pub fn found_in(self, buffer: Buffer) -> Source {
        Source { along: buffer.along, content: Content::Buffer(buffer), ..self }
    }
}

impl Lowering<'_> {
    pub(super) fn reserve(&mut self, name: &str, dtype: DType, elements: u64) -> Buffer {
        let start = self.arena.take(elements * u64::from(dtype.bytes()));
        let offset = self.code.index(start);
        let bytes = self.code.pinned(Own::Offset(self.scratch, offset), Ty::Pointer(DType::U8));
        let pointer = self.code.point_to(bytes, in_memory(dtype));
        self.code.suggest(pointer, name);
        let (lengths, strides) = (vec![elements], vec![1]);
        Buffer {
            pointer,
            dtype,
            lengths,
            strides,
            along: None,
            padded: false,
            panels: None,
            is_far: false,
            allocation: Some(start),
        }
    }

    pub(super) fn allocate(
        &mut self,
        name: &str,
        dtype: DType,
        lengths: &[u64],
        along: Option<usize>,
    ) -> Buffer {
        let mut strides = vec![1; lengths.len()];
        let mut extent = along.map_or(1, |dim| lengths[dim].next_multiple_of(self.lanes));
        for dim in (0..lengths.len()).rev().filter(|&dim| Some(dim) != along) {
            if lengths[dim] > 1 && (extent * u64::from(dtype.bytes())).is_multiple_of(CROWDED_PITCH) {
                extent += CACHE_LINE / u64::from(dtype.bytes());
            }
            strides[dim] = extent as i64;
            extent *= lengths[dim];
        }
        Buffer {
            lengths: lengths.to_vec(),
            strides,
            along,
            padded: true,
            ..self.reserve(name, dtype, extent)
        }
    }

    pub(super) fn allocate_dense(&mut self, value: Value) -> Buffer {
        let ty = self.kernel.ty(value);
        self.reserve(&self.name_of(value, "block"), ty.dtype, ty.elements())
            .reshaped(ty.lengths(), self.lanes)
    }

    /// A new buffer for a value, or the one whose place it takes.
    pub(super) fn buffer_for(&mut self, value: Value) -> Buffer {
        let ty = self.kernel.ty(value);
        self.destinations.remove(&value).unwrap_or_else(|| {
            self.allocate(
                &self.name_of(value, "block"),
                ty.dtype,
                &ty.lengths(),
                self.facts.vector_dim(value),
            )
        })
    }

    /// The memory that already holds a block at even strides: a buffer, or the inside of a tensor.
    pub(super) fn in_place(&mut self, value: Value) -> Option<Buffer> {
        let (kernel, indices) = (self.kernel, &self.facts.indices);
        let lengths = kernel.ty(value).lengths();
        match (&self.homes[value], kernel.op(value)) {
            (Home::Memory(buffer), _) => Some(buffer.borrowed()),
            (Home::Fused, Some(Op::View { source, dims })) => {
                let source = self.in_place(*source)?;
                let strides = dims.iter().map(|dim| dim.map_or(0, |dim| source.strides[dim])).collect();
                Some(match dims.iter().position(|&dim| dim.is_some() && dim == source.along) {
                    Some(dim) => Buffer { lengths, strides, along: Some(dim), ..source },
                    None => source.restrided(lengths, strides, self.lanes),
                })
            }
            (Home::Fused, Some(Op::Load(access))) if access.mask.is_none() && access.base.is_none() => {
                let tensor = &kernel.tensors[access.tensor];
                let is_inside = access.indices.iter().zip(&tensor.sizes).all(|(&index, size)| {
                    let (least, most) = indices[index].range;
                    least >= 0 && size.constant().is_some_and(|size| most < size.min(1 << 30).into())
                });
                let stride =
                    |dim| access_stride(kernel, indices, access, dim).filter(|stride| stride.abs() < 1 << 20);
                let strides = (0..lengths.len()).map(stride).collect::<Option<_>>().filter(|_| is_inside)?;
                let pointer = self.first_element(access, lengths.len());
                let (dtype, along, padded, panels, allocation) = (tensor.dtype, None, false, None, None);
                let buffer = Buffer {
                    pointer,
                    dtype,
                    lengths: vec![],
                    strides: vec![],
                    along,
                    padded,
                    panels,
                    is_far: !self.facts.fits_cache(access.tensor),
                    allocation,
                };
                Some(buffer.restrided(lengths, strides, self.lanes))
            }
            _ => None,
        }
    }

    pub(super) fn buffer_place(&mut self, buffer: &Buffer, at: &[Lanes]) -> Place {
        let mut index = self.code.index(0);
        let mut offsets = self.code.int(DType::I32, 0);
        let (mut step, mut has_room) = (None, true);
        for (dim, (&coordinate, &stride)) in at.iter().zip(&buffer.strides).enumerate() {
            let first = match coordinate {
                _ if stride == 0 => continue,
                Lanes::Ramp(ramp) => {
                    step = Some(step.unwrap_or(0) + ramp.step * stride);
                    has_room &= buffer.has_vectors_along(dim) && self.is_position(ramp);
                    self.first_lane(ramp)
                }
                Lanes::Plain(vector) if self.code.ty(vector).is_vector() => {
                    offsets = self.code.add_scaled(offsets, vector, stride);
                    continue;
                }
                Lanes::Plain(scalar) => self.code.convert(scalar, DType::I64),
            };
            index = match buffer.panels.filter(|_| buffer.along == Some(dim)) {
                Some(panels) => {
                    let [panel, inside] =
                        [BinaryOp::Div, BinaryOp::Rem].map(|op| self.code.with_int(op, first, panels.width));
                    let index = self.code.add_scaled(index, panel, panels.stride);
                    self.code.binary(BinaryOp::Add, index, inside)
                }
                None => self.code.add_scaled(index, first, stride),
            };
        }
        let is_scattered = self.code.ty(offsets).is_vector();
        if step.is_none() && !is_scattered {
            return Place { pointer: buffer.pointer, index, spread: Spread::One, mask: None };
        }
        let step = step.unwrap_or(0);
        let mask = if step == 1 && has_room && !is_scattered { None } else { self.live_lanes() };
        let distance = self.code.index(step);
        let spread = self
            .code
            .spread(buffer.pointer, distance, mask.is_some())
            .filter(|_| !is_scattered)
            .unwrap_or_else(|| {
                let iota = self.code.iota(DType::I32);
                let offsets = self.code.add_scaled(offsets, iota, step);
                Spread::Offsets(self.code.splat(offsets))
            });
        Place { pointer: buffer.pointer, index, spread, mask }
    }

    pub(super) fn address(&mut self, buffer: &Buffer, at: &[Lanes]) -> Expr {
        let place = self.buffer_place(buffer, at);
        self.code.offset(place.pointer, place.index)
    }

    pub(super) fn read_place(&mut self, place: Place, dtype: DType) -> Expr {
        let loaded = self.code.load(place);
        if dtype == DType::Bool { self.code.tile_cast(DType::U8, dtype, loaded) } else { loaded }
    }

    pub(super) fn write_place(&mut self, place: Place, dtype: DType, value: Expr) {
        let value = if dtype == DType::Bool { self.code.tile_cast(dtype, DType::U8, value) } else { value };
        self.code.store(place, value);
    }

    pub(super) fn read_buffer(&mut self, buffer: &Buffer, at: &[Lanes]) -> Expr {
        let place = self.buffer_place(buffer, at);
        self.read_place(place, buffer.dtype)
    }

    pub(super) fn write_buffer(&mut self, buffer: &Buffer, at: &[Lanes], value: Expr) {
        let place = self.buffer_place(buffer, at);
        self.write_place(place, buffer.dtype, value);
    }

    pub(super) fn source(&mut self, value: Value) -> Source {
        let extents = self.extents(&self.kernel.ty(value).lengths(), &self.facts.needed(value));
        Source {
            content: Content::Block(value, self.kernel.dtype(value)),
            extents,
            along: self.facts.firm_dim(value),
        }
    }

    pub(super) fn copy(&mut self, buffer: &Buffer, value: Value) {
        let source = self.source(value);
        self.fill(buffer, &source);
    }

    pub(super) fn read_source(&mut self, source: &Source, at: &[Lanes]) -> Expr {
        let element = |this: &mut Self, value: Value, dtype: DType, at: &[Lanes]| {
            let expr = this.value_at(value, at);
            this.code.tile_cast(this.kernel.dtype(value), dtype, expr)
        };
        match source.content {
            Content::Block(value, dtype) => element(self, value, dtype, at),
            Content::Buffer(ref buffer) => self.read_buffer(buffer, at),
            Content::Words(value, dtype, dim) => {
                let (group, word) = (32 / dtype.bits(), self.plain(at[dim]));
                let mut joined = self.code.int(DType::I32, 0);
                for part in 0..group {
                    let position = self.code.index(part);
                    let position = Lanes::Plain(self.code.add_scaled(position, word, group));
                    let bits = element(self, value, dtype, &with_coordinate(at, dim, position));
                    let bits = self.code.with_int(BinaryOp::And, bits, (1 << dtype.bits()) - 1);
                    let bits = self.code.with_int(BinaryOp::Shl, bits, part * dtype.bits());
                    joined = self.code.binary(BinaryOp::Or, joined, bits);
                }
                joined
            }
        }
    }

    pub(super) fn fill(&mut self, buffer: &Buffer, source: &Source) {
        if let Some(dims) = buffer.along.zip(source.along)
            && buffer.padded
            && is_worth_transposing(buffer.dtype, &buffer.lengths, dims)
        {
            return self.fill_transposed(buffer, source, dims);
        }
        let roots = if let Content::Block(value, _) = source.content { vec![value] } else { Vec::new() };
        self.with_transposed(&roots, &source.extents, buffer.along, |this| {
            this.nest(&source.extents, buffer.along, &mut |this, at| {
                let value = this.read_source(source, at);
                this.write_buffer(buffer, at, value);
            });
        });
    }
}
