//! Dots. One operand is read by vectors, so it has to lie along the lanes, and is packed unless it does.
//! The other is read one element at a time and broadcast, which can be done wherever it lies.

use super::buffer::{Buffer, CROWDED_PITCH, Content, Panels, Source};
use super::evaluate::Lanes;
use super::microkernel::{Arithmetic, Microkernel, even_share};
use super::nest::{Extent, with_coordinate};
use super::{Home, Lowering};
use crate::cpu::layout::default_dim;
use crate::cpu::loops::{Callee, Expr, Stmt, in_memory};
use ferrion_ir::{BinaryOp, CompareOp, Inst, Op, Value};

/// With no more rows than this, the vector operand is read too few times to pay for a copy.
const FEW_ROWS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Broadcast,
    Vector,
}

/// A dot, seen with its lanes along `lane_dim` of the result and its rows along `row_dim`. The vector
/// operand is summed along `row_dim`, and the broadcast one along `lane_dim`.
struct Dot {
    broadcast: Value,
    vector: Value,
    acc: Value,
    lane_dim: usize,
    row_dim: usize,
    lengths: Vec<u64>,
    arithmetic: Arithmetic,
    /// The size of the part that stays in registers.
    tile_rows: u64,
    tile_vectors: u64,
}

impl Dot {
    fn operand(&self, role: Role) -> Value {
        if role == Role::Vector { self.vector } else { self.broadcast }
    }
}

impl Lowering<'_> {
    fn describe(&self, inst: Inst) -> Option<Dot> {
        let data = &self.kernel.insts[inst];
        let Op::Dot { lhs, rhs, acc, .. } = data.op else { return None };
        let lengths = self.kernel.ty(acc).lengths();
        let (last, lane_dim) = (lengths.len() - 1, self.facts.layout.preferred(data.results[0])?);
        let (broadcast, vector, row_dim) =
            if lane_dim == last { (lhs, rhs, last - 1) } else { (rhs, lhs, last) };
        let depth = self.kernel.ty(lhs).lengths()[last];
        let arithmetic =
            Arithmetic::choose(self.facts.target, self.kernel.dtype(lhs), self.kernel.dtype(acc), depth);
        let (rows, tile_vectors) =
            arithmetic.largest_tile(self.facts.target.isa, lengths[lane_dim].div_ceil(self.lanes));
        let tile_rows = even_share(lengths[row_dim], rows);
        Some(Dot { broadcast, vector, acc, lane_dim, row_dim, lengths, arithmetic, tile_rows, tile_vectors })
    }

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
    fn pack(&mut self, dot: &Dot, role: Role, is_reused: bool) -> Buffer {
        let (value, arithmetic) = (dot.operand(role), dot.arithmetic);
        let summed = if role == Role::Vector { dot.row_dim } else { dot.lane_dim };
        let source = self.operand_source(value, arithmetic, summed);
        let lengths = Vec::from_iter(source.extents.iter().map(|extent| extent.length));
        if let Content::Buffer(buffer) = &source.content
            && self.is_fit_to_read(dot, role, buffer, is_reused)
        {
            return buffer.clone();
        }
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

    /// An operand with one lane's worth in each element.
    fn operand_source(&mut self, value: Value, arithmetic: Arithmetic, summed: usize) -> Source {
        let elements = Source { content: Content::Block(value, arithmetic.element), ..self.source(value) };
        let lying = self.in_place(value).filter(|buffer| buffer.dtype == arithmetic.element);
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
        let is_compact =
            buffer.strides[dot.row_dim].unsigned_abs() <= (4 * dot.tile_vectors + 1) * self.lanes;
        buffer.has_vectors_along(dot.lane_dim)
            && (is_compact || !is_reused && dot.lengths[dot.row_dim] <= FEW_ROWS)
    }

    /// A block that is contiguous along `summed`, with each group of neighbours there read as one word.
    fn as_words(
        &mut self,
        source: Source,
        lying: Option<Buffer>,
        arithmetic: Arithmetic,
        summed: usize,
    ) -> Buffer {
        let group = arithmetic.group() as i64;
        let has_words = |buffer: &Buffer| {
            buffer
                .strides
                .iter()
                .enumerate()
                .all(|(dim, &stride)| if dim == summed { stride == 1 } else { stride % group == 0 })
        };
        let elements = lying.filter(has_words).unwrap_or_else(|| {
            let lengths = Vec::from_iter(source.extents.iter().map(|extent| extent.length));
            let buffer = self.allocate("elements", arithmetic.element, &lengths, Some(summed));
            self.fill(&buffer, &source);
            buffer
        });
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

    pub(super) fn dot(&mut self, inst: Inst) {
        let dot = self.describe(inst).expect("the layout gives every dot a form");
        let result = self.kernel.insts[inst].results[0];
        let [a, b] = [Role::Broadcast, Role::Vector]
            .map(|role| self.packed.remove(&(inst, role)).unwrap_or_else(|| self.pack(&dot, role, false)));
        let c = self.buffer_for(result);
        let overwrites = self.kernel.constant(dot.acc).is_some_and(|start| start.bits() == 0);
        let is_there = matches!(&self.homes[dot.acc], Home::Memory(acc) if acc.pointer == c.pointer);
        if !overwrites && !is_there {
            let start = self.source(dot.acc);
            // A buffer that is read while it is written has to be walked lane for lane.
            self.fill(&c, &Source { along: start.along.filter(|_| c.allocation.is_some()), ..start });
        }
        self.multiply(inst, &dot, [&a, &b, &c], overwrites);
        [a, b].iter().for_each(|operand| self.arena.release(operand));
        self.homes[result] = Home::Memory(c);
    }

    fn multiply(&mut self, inst: Inst, dot: &Dot, [a, b, c]: [&Buffer; 3], overwrites: bool) {
        let (row_dim, lane_dim, lanes) = (dot.row_dim, dot.lane_dim, self.lanes);
        let needed = self.facts.needed(self.kernel.insts[inst].results[0]);
        let valid = |this: &Self, limit: Option<Value>| limit.map(|limit| this.valid_lanes[&limit]);
        let steps = valid(self, self.facts.visited(inst)[needed.len() - 1]).map(|valid| {
            let raised = self.code.with_int(BinaryOp::Add, valid, dot.arithmetic.group() - 1);
            self.code.with_int(BinaryOp::Div, raised, dot.arithmetic.group())
        });
        let whole = Microkernel {
            arithmetic: dot.arithmetic,
            rows: dot.tile_rows,
            vectors: dot.tile_vectors,
            steps: steps.is_none().then_some(b.lengths[row_dim]),
            a_row: a.strides[row_dim],
            a_step: a.strides[lane_dim],
            b_step: b.strides[row_dim],
            c_row: c.strides[row_dim],
            overwrites,
        };
        let width = dot.lengths[lane_dim].next_multiple_of(lanes);
        let [rows_end, columns_end] = [row_dim, lane_dim].map(|dim| valid(self, needed[dim]));
        let extents = self.extents(&dot.lengths, &needed);
        self.rows(&extents, &[row_dim, lane_dim], &mut |this, batch| {
            this.pieces("row", (dot.lengths[row_dim], rows_end), dot.tile_rows, &mut |this, row, rows| {
                this.pieces(
                    "column",
                    (width, columns_end),
                    dot.tile_vectors * lanes,
                    &mut |this, column, columns| {
                        let at_row = with_coordinate(batch, row_dim, Lanes::Plain(row));
                        let pointers = [
                            this.address(a, &at_row),
                            this.address(b, &with_coordinate(batch, lane_dim, Lanes::Plain(column))),
                            this.address(c, &with_coordinate(&at_row, lane_dim, Lanes::Plain(column))),
                        ];
                        let function =
                            this.microkernel(Microkernel { rows, vectors: columns / lanes, ..whole });
                        this.code.push(Stmt::Call(
                            Callee::Function(function),
                            pointers.into_iter().chain(steps).collect(),
                        ));
                    },
                );
            });
        });
    }

    /// Visits the start and the size of each piece that begins before `end`: the whole ones in a loop, and
    /// then what is left.
    fn pieces(
        &mut self,
        name: &str,
        (total, end): (u64, Option<Expr>),
        size: u64,
        visit: &mut dyn FnMut(&mut Self, Expr, u64),
    ) {
        let (rest, end) =
            (total % size, end.filter(|_| total > size).unwrap_or_else(|| self.code.index(total)));
        let [first, last] = [0, total - rest].map(|start| self.code.index(start));
        let whole = [first, self.code.binary(BinaryOp::Min, end, last)];
        self.between(name, whole, size, |this, start| visit(this, start, size));
        if rest > 0 {
            let is_needed = self.code.compare(CompareOp::Lt, last, end);
            self.when(is_needed, |this| visit(this, last, rest));
        }
    }

    fn microkernel(&mut self, microkernel: Microkernel) -> usize {
        *self.microkernels.entry(microkernel).or_insert_with(|| {
            self.functions.push(microkernel.build(self.lanes));
            self.functions.len() - 1
        })
    }
}
