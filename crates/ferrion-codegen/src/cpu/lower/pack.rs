//! A dot's operands. One is read by vectors, so it has to lie along the lanes, and is packed unless it does.
//! The other is read one element at a time and broadcast, which can be done wherever it lies.

use super::Lowering;
use super::buffer::{Buffer, CROWDED_PITCH, Content, Panels, Source};
use super::dot::Dot;
use super::evaluate::Lanes;
use super::microkernel::Arithmetic;
use super::nest::{Extent, Sweep, with_coordinate};
use crate::cpu::layout::default_dim;
use crate::cpu::loops::in_memory;
use ferrion_ir::{BinaryOp, Inst, Value};

/// With no more rows than this, the vector operand is read too few times to pay for a copy.
pub const FEW_ROWS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Broadcast,
    Vector,
}

/// The broadcast operand, and the memory that a few of its rows at a time are copied to.
pub struct Strips {
    pub source: Source,
    pub strip: Buffer,
}

impl Dot {
    fn operand(&self, role: Role) -> Value {
        if role == Role::Vector { self.vector } else { self.broadcast }
    }
}

/// Whether each group of neighbours along `summed` can be read as one word.
fn has_words(buffer: &Buffer, arithmetic: Arithmetic, summed: usize) -> bool {
    let group = arithmetic.group() as i64;
    let fits = |(dim, &stride): (usize, &i64)| if dim == summed { stride == 1 } else { stride % group == 0 };
    group == 1 || buffer.strides.iter().enumerate().all(fits)
}

impl Lowering<'_> {
    /// Packs the operands that do not change while the loop `inst` runs. They are to be released after it.
    pub(super) fn pack_invariants(&mut self, inst: Inst) -> Vec<Buffer> {
        let (kernel, uses) = (self.kernel, &self.facts.uses);
        let mut packed = Vec::new();
        for inner in kernel.insts[inst].op.regions().into_iter().flat_map(|region| kernel.walk(region)) {
            let Some(dot) = self.describe(inner) else { continue };
            for role in [Role::Broadcast, Role::Vector] {
                let is_invariant = uses.encloses(uses.home(kernel, dot.operand(role)), uses.place(inst).0);
                if is_invariant && !self.packed.contains_key(&(inner, role)) {
                    let buffer = self.pack(&dot, role, true);
                    self.packed.insert((inner, role), buffer.borrowed());
                    packed.push(buffer);
                }
            }
        }
        packed
    }

    /// The operand as the micro-kernel reads it.
    pub(super) fn pack(&mut self, dot: &Dot, role: Role, is_reused: bool) -> Buffer {
        let (value, arithmetic) = (dot.operand(role), dot.arithmetic);
        let summed = if role == Role::Vector { dot.row_dim } else { dot.lane_dim };
        let source = self.operand_source(value, arithmetic, summed);
        let lengths = Vec::from_iter(source.extents.iter().map(|extent| extent.length));
        if let Content::Buffer(buffer) = &source.content
            && self.is_fit_to_read(dot, role, buffer, is_reused)
        {
            return buffer.clone();
        }
        // A load is prefetched, and a buffer is not.
        let is_far = matches!(&source.content, Content::Buffer(buffer) if buffer.is_far);
        let source =
            if is_far && arithmetic.group() == 1 { self.elements(value, arithmetic).0 } else { source };
        let along = source.along;
        let packed = if role == Role::Vector {
            self.allocate_panels(dot, lengths)
        } else {
            let along = along
                .or_else(|| default_dim(&lengths))
                .filter(|&dim| dim != summed || arithmetic.group() == 1);
            self.allocate(
                "packed",
                arithmetic.lane(),
                &lengths,
                along.or((lengths[dot.row_dim] > 1).then_some(dot.row_dim)),
            )
        };
        self.fill(&packed, &source);
        if let Content::Buffer(buffer) = &source.content {
            self.arena.release(buffer);
        }
        packed
    }

    /// An operand in the dtype that is multiplied, and the memory that already holds it so.
    fn elements(&mut self, value: Value, arithmetic: Arithmetic) -> (Source, Option<Buffer>) {
        let elements = Source { content: Content::Block(value, arithmetic.element), ..self.source(value) };
        (elements, self.in_place(value).filter(|buffer| buffer.dtype == arithmetic.element))
    }

    /// An operand with one lane's worth in each element.
    fn operand_source(&mut self, value: Value, arithmetic: Arithmetic, summed: usize) -> Source {
        let (elements, lying) = self.elements(value, arithmetic);
        if arithmetic.group() == 1 {
            return lying.into_iter().fold(elements, Source::found_in);
        }
        let mut words =
            Source { content: Content::Words(value, arithmetic.element, summed), ..elements.clone() };
        let Extent { length, end } = words.extents[summed];
        let end = end.map(|end| self.whole_vectors(end, arithmetic.group(), length / arithmetic.group()));
        words.extents[summed] = Extent { length: length / arithmetic.group(), end };
        if elements.along == Some(summed) {
            words.found_in(self.as_words(elements, lying, arithmetic, summed))
        } else {
            words
        }
    }

    fn is_fit_to_read(&self, dot: &Dot, role: Role, buffer: &Buffer, is_reused: bool) -> bool {
        if role == Role::Broadcast {
            let pitch = buffer.strides[dot.lane_dim].unsigned_abs() * u64::from(buffer.dtype.bytes());
            return pitch == 0
                || !pitch.is_multiple_of(2 * CROWDED_PITCH)
                || dot.lengths[dot.row_dim] <= FEW_ROWS;
        }
        buffer.has_vectors_along(dot.lane_dim)
            && (self.is_compact(dot, buffer) || !is_reused && dot.lengths[dot.row_dim] <= FEW_ROWS)
    }

    /// Whether the rows of the vector operand lie close together.
    pub(super) fn is_compact(&self, dot: &Dot, buffer: &Buffer) -> bool {
        buffer.strides[dot.row_dim].unsigned_abs() <= (4 * dot.tile_vectors + 1) * self.lanes
    }

    /// A block that is contiguous along `summed`, with each group of neighbours there read as one word.
    fn as_words(
        &mut self,
        source: Source,
        lying: Option<Buffer>,
        arithmetic: Arithmetic,
        summed: usize,
    ) -> Buffer {
        let elements = lying.filter(|it| has_words(it, arithmetic, summed)).unwrap_or_else(|| {
            let lengths = Vec::from_iter(source.extents.iter().map(|extent| extent.length));
            let buffer = self.allocate("elements", arithmetic.element, &lengths, Some(summed));
            self.fill(&buffer, &source);
            buffer
        });
        self.words_of(&elements, arithmetic, summed)
    }

    pub(super) fn words_of(&mut self, elements: &Buffer, arithmetic: Arithmetic, summed: usize) -> Buffer {
        let group = arithmetic.group() as i64;
        let (mut lengths, mut strides) =
            (elements.lengths.clone(), Vec::from_iter(elements.strides.iter().map(|stride| stride / group)));
        (lengths[summed], strides[summed]) = (lengths[summed] / arithmetic.group(), 1);
        let pointer = self.code.point_to(elements.pointer, in_memory(arithmetic.lane()));
        Buffer { pointer, dtype: arithmetic.lane(), ..elements.restrided(lengths, strides, self.lanes) }
    }

    /// Each panel is as wide as a tile, so that a micro-kernel reads one from end to end.
    fn allocate_panels(&mut self, dot: &Dot, lengths: Vec<u64>) -> Buffer {
        let width = dot.tile_vectors * self.lanes;
        let stride = width * lengths[dot.row_dim];
        let matrix = stride * lengths[dot.lane_dim].div_ceil(width);
        let mut strides = vec![matrix as i64; lengths.len()];
        (strides[dot.lane_dim], strides[dot.row_dim]) = (1, width as i64);
        let batch: u64 = lengths[..lengths.len() - 2].iter().product();
        let memory = self.reserve("panels", dot.arithmetic.lane(), matrix * batch);
        let panels = (lengths[dot.lane_dim] > width).then_some(Panels { width, stride });
        Buffer { lengths, strides, along: Some(dot.lane_dim), padded: true, panels, ..memory }
    }

    /// For a broadcast operand that has to be copied and lies by rows. Each strip then goes from the copy to
    /// the multipliers through the first cache alone.
    pub(super) fn strips(&mut self, dot: &Dot) -> Option<Strips> {
        let (source, lying) = self.elements(dot.broadcast, dot.arithmetic);
        if dot.lengths[dot.row_dim] == dot.tile_rows
            || lying.is_some_and(|it| has_words(&it, dot.arithmetic, dot.lane_dim))
            || source.along != Some(dot.lane_dim)
        {
            return None;
        }
        let mut lengths = vec![1; dot.lengths.len()];
        (lengths[dot.row_dim], lengths[dot.lane_dim]) = (dot.tile_rows, source.extents[dot.lane_dim].length);
        Some(Strips { strip: self.allocate("strip", dot.arithmetic.element, &lengths, source.along), source })
    }

    /// Copies `rows` rows of the broadcast operand from `first` on.
    pub(super) fn fill_strip(
        &mut self,
        dot: &Dot,
        Strips { source, strip }: &Strips,
        first: &[Lanes],
        rows: u64,
    ) {
        let (first_row, origin) = (self.plain(first[dot.row_dim]), self.origin(first.len()));
        self.count("i", Extent::whole(rows), 1, |this, row| {
            let read = Lanes::Plain(this.code.binary(BinaryOp::Add, first_row, row));
            let (read, written) = (
                with_coordinate(first, dot.row_dim, read),
                with_coordinate(&origin, dot.row_dim, Lanes::Plain(row)),
            );
            this.sweep(&read, dot.lane_dim, Sweep::plain(source.extents[dot.lane_dim]), &mut |this, at| {
                let value = this.read_source(source, at);
                this.write_buffer(strip, &with_coordinate(&written, dot.lane_dim, at[dot.lane_dim]), value);
            });
        });
    }
}
