//! Dots. One operand is read by vectors, so it has to lie along the lanes, and is packed unless it does.
//! The other is read one element at a time and broadcast, which can be done wherever it lies.

use super::buffer::{Buffer, CROWDED_PITCH, Content, Panels, Source};
use super::evaluate::Lanes;
use super::microkernel::{Ahead, Arithmetic, Microkernel, even_share};
use super::nest::{Extent, Sweep, with_coordinate};
use super::{Home, Lowering};
use crate::cpu::layout::default_dim;
use crate::cpu::loops::{Callee, Expr, Stmt, in_memory};
use ferrion_ir::{BinaryOp, CompareOp, Inst, Op, Value};

/// With no more rows than this, the vector operand is read too few times to pay for a copy.
pub const FEW_ROWS: u64 = 16;

/// Such an operand is read this many rows at a time, from end to end, so that the prefetcher can follow.
const ROWS_FOLLOWED: u64 = 8;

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

/// What the micro-kernels read and write: `c += a · b`.
struct Operands {
    a: Buffer,
    b: Buffer,
    c: Buffer,
    /// If set, `a` has room for one tile's rows only, and is filled from here.
    unpacked: Option<Source>,
    /// Whether `c` is taken to be zero.
    overwrites: bool,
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
        let arithmetic = self.facts.arithmetic(lhs, acc);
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
        buffer.has_vectors_along(dot.lane_dim)
            && (self.is_compact(dot, buffer) || !is_reused && dot.lengths[dot.row_dim] <= FEW_ROWS)
    }

    /// Whether the rows of the vector operand lie close together.
    fn is_compact(&self, dot: &Dot, buffer: &Buffer) -> bool {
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

    /// The broadcast operand, and a buffer for a few of its rows, if it has to be copied and lies by rows.
    /// Each strip then goes from the copy to the multipliers through the first cache alone.
    fn strips(&mut self, dot: &Dot) -> Option<(Buffer, Source)> {
        if dot.arithmetic.group() > 1 || dot.lengths[dot.row_dim] == dot.tile_rows {
            return None;
        }
        let source = self.operand_source(dot.broadcast, dot.arithmetic, dot.lane_dim);
        if !matches!(source.content, Content::Block(..)) || source.along != Some(dot.lane_dim) {
            return None;
        }
        let mut lengths = vec![1; dot.lengths.len()];
        (lengths[dot.row_dim], lengths[dot.lane_dim]) = (dot.tile_rows, source.extents[dot.lane_dim].length);
        Some((self.allocate("strip", dot.arithmetic.lane(), &lengths, source.along), source))
    }

    pub(super) fn dot(&mut self, inst: Inst) {
        let dot = self.describe(inst).expect("the layout gives every dot a form");
        let result = self.kernel.insts[inst].results[0];
        let (a, unpacked) = if let Some(packed) = self.packed.remove(&(inst, Role::Broadcast)) {
            (packed, None)
        } else if let Some((strip, source)) = self.strips(&dot) {
            (strip, Some(source))
        } else {
            (self.pack(&dot, Role::Broadcast, false), None)
        };
        let b =
            self.packed.remove(&(inst, Role::Vector)).unwrap_or_else(|| self.pack(&dot, Role::Vector, false));
        let c = self.buffer_for(result);
        let depth = b.lengths[dot.row_dim];
        let in_slices = !self.is_compact(&dot, &b)
            && self.facts.streamed_load(dot.vector, dot.lane_dim).is_some()
            && self.facts.visited(inst)[dot.lengths.len() - 1].is_none()
            && unpacked.is_none()
            && depth > 2 * ROWS_FOLLOWED
            && depth.is_multiple_of(ROWS_FOLLOWED);
        let overwrites = !in_slices && self.kernel.constant(dot.acc).is_some_and(|start| start.bits() == 0);
        let is_there = matches!(&self.homes[dot.acc], Home::Memory(acc) if acc.pointer == c.pointer);
        if !overwrites && !is_there {
            let start = self.source(dot.acc);
            // A buffer that is read while it is written has to be walked lane for lane.
            self.fill(&c, &Source { along: start.along.filter(|_| c.allocation.is_some()), ..start });
        }
        let operands = Operands { a, b, c, unpacked, overwrites };
        match &operands.unpacked {
            Some(source) => self.with_turned(&[dot.broadcast], &source.extents, source.along, |this| {
                this.multiply(inst, &dot, &operands)
            }),
            None if in_slices => self.multiply_in_slices(inst, &dot, &operands),
            None => self.multiply(inst, &dot, &operands),
        }
        [operands.a, operands.b].iter().for_each(|operand| self.arena.release(operand));
        self.homes[result] = Home::Memory(operands.c);
    }

    /// The micro-kernel for a whole tile, and its number of steps if only a launch knows that.
    fn whole_tile(&mut self, inst: Inst, dot: &Dot, operands: &Operands) -> (Microkernel, Option<Expr>) {
        let Operands { a, b, c, .. } = operands;
        let group = dot.arithmetic.group();
        let steps = self.facts.visited(inst)[dot.lengths.len() - 1].map(|limit| {
            let raised = self.code.with_int(BinaryOp::Add, self.valid_lanes[&limit], group - 1);
            self.code.with_int(BinaryOp::Div, raised, group)
        });
        let is_invariant = self.facts.uses.home(self.kernel, dot.broadcast) != self.facts.uses.place(inst).0;
        let streamed = self.facts.streamed_load(dot.broadcast, dot.lane_dim);
        let ahead = streamed.filter(|_| !is_invariant && dot.lengths[dot.row_dim] > FEW_ROWS).map(|load| {
            let calls = dot.lengths[dot.lane_dim].div_ceil(dot.tile_vectors * self.lanes);
            let step_bytes = group * u64::from(self.kernel.dtype(load).bytes());
            Ahead { rows: dot.tile_rows.div_ceil(calls), step_bytes }
        });
        let microkernel = Microkernel {
            arithmetic: dot.arithmetic,
            rows: dot.tile_rows,
            vectors: dot.tile_vectors,
            steps: steps.is_none().then_some(b.lengths[dot.row_dim]),
            a_row: a.strides[dot.row_dim],
            a_step: a.strides[dot.lane_dim],
            b_step: b.strides[dot.row_dim],
            c_row: c.strides[dot.row_dim],
            overwrites: operands.overwrites,
            ahead,
        };
        (microkernel, steps)
    }

    fn multiply_in_slices(&mut self, inst: Inst, dot: &Dot, operands: &Operands) {
        self.count("k", Extent::whole(operands.b.lengths[dot.row_dim]), ROWS_FOLLOWED, |this, first| {
            let [a, b] = [(&operands.a, dot.lane_dim), (&operands.b, dot.row_dim)].map(|(whole, summed)| {
                let distance = this.code.with_int(BinaryOp::Mul, first, whole.strides[summed]);
                let mut slice =
                    Buffer { pointer: this.code.offset(whole.pointer, distance), ..whole.borrowed() };
                slice.lengths[summed] = ROWS_FOLLOWED;
                slice
            });
            this.multiply(
                inst,
                dot,
                &Operands { a, b, c: operands.c.borrowed(), unpacked: None, overwrites: false },
            );
        });
    }

    fn multiply(&mut self, inst: Inst, dot: &Dot, operands: &Operands) {
        let (row_dim, lane_dim, lanes) = (dot.row_dim, dot.lane_dim, self.lanes);
        let (whole, steps) = self.whole_tile(inst, dot, operands);
        let needed = self.facts.needed(self.kernel.insts[inst].results[0]);
        let [rows_end, columns_end] =
            [row_dim, lane_dim].map(|dim| needed[dim].map(|it| self.valid_lanes[&it]));
        let columns = (dot.lengths[lane_dim].next_multiple_of(lanes), columns_end);
        let extents = self.extents(&dot.lengths, &needed);
        self.rows(&extents, &[row_dim, lane_dim], &mut |this, batch| {
            this.pieces("row", (dot.lengths[row_dim], rows_end), dot.tile_rows, &mut |this, row, rows| {
                let at_row = with_coordinate(batch, row_dim, Lanes::Plain(row));
                let a = match &operands.unpacked {
                    Some(source) => this.fill_strip(dot, &operands.a, source, &at_row, rows),
                    None => this.address(&operands.a, &at_row),
                };
                this.pieces("column", columns, dot.tile_vectors * lanes, &mut |this, column, width| {
                    let [b, c] = [(&operands.b, batch), (&operands.c, &at_row)].map(|(buffer, at)| {
                        this.address(buffer, &with_coordinate(at, lane_dim, Lanes::Plain(column)))
                    });
                    let wanted = whole.ahead.filter(|_| rows == dot.tile_rows);
                    let addresses = wanted.and_then(|it| this.rows_ahead(dot, &at_row, column, it.rows));
                    let ahead = wanted.filter(|_| addresses.is_some());
                    let function =
                        this.microkernel(Microkernel { rows, vectors: width / lanes, ahead, ..whole });
                    let arguments = [a, b, c].into_iter().chain(steps).chain(addresses.unwrap_or_default());
                    this.code.push(Stmt::Call(Callee::Function(function), arguments.collect()));
                });
            });
        });
    }

    /// Copies `rows` rows of the broadcast operand from `first` on, and gives their address.
    fn fill_strip(&mut self, dot: &Dot, strip: &Buffer, source: &Source, first: &[Lanes], rows: u64) -> Expr {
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
        strip.pointer
    }

    /// The addresses of `count` rows of the strip after that at `first`: the share of the call for `column`.
    fn rows_ahead(&mut self, dot: &Dot, first: &[Lanes], column: Expr, count: u64) -> Option<Vec<Expr>> {
        let call = self.code.with_int(BinaryOp::Div, column, dot.tile_vectors * self.lanes);
        let first_row = self.plain(first[dot.row_dim]);
        let address = |member: u64| {
            let code = &mut self.code;
            let row = code.index(dot.tile_rows + member);
            let row = code.add_scaled(row, call, count);
            let row = code.with_int(BinaryOp::Min, row, 2 * dot.tile_rows - 1);
            let row = code.binary(BinaryOp::Add, first_row, row);
            // A row's index may be read from memory, so it has to be one of the block's.
            let row = code.with_int(BinaryOp::Min, row, dot.lengths[dot.row_dim] - 1);
            self.origin_address(dot.broadcast, &with_coordinate(first, dot.row_dim, Lanes::Plain(row)))
        };
        (0..count).map(address).collect()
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
