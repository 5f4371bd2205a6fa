//! Blocks that lie along one dimension and are wanted along another.

use super::buffer::{Buffer, Content, Source};
use super::evaluate::Lanes;
use super::nest::{Extent, Sweep, with_coordinate};
use super::{Home, Lowering};
use crate::cpu::layout::SHORTEST_VECTOR;
use crate::cpu::loops::{Callee, Expr, Stmt, in_register};
use ferrion_ir::{BinaryOp, DType, Value};
use std::collections::HashSet;

impl Lowering<'_> {
    /// Runs `body`, which walks `roots` along `along`, with a transposed copy of each operand that would
    /// otherwise have to be gathered.
    pub(super) fn with_transposed(
        &mut self,
        roots: &[Value],
        extents: &[Extent],
        along: Option<usize>,
        body: impl FnOnce(&mut Self),
    ) {
        let (mut pending, mut seen, mut displaced) = (roots.to_vec(), HashSet::new(), Vec::new());
        while let Some(value) = pending.pop() {
            if !seen.insert(value) {
                continue;
            }
            let (dtype, lengths) = (in_register(self.kernel.dtype(value)), self.kernel.ty(value).lengths());
            if let Some(dims) = along.zip(self.facts.firm_dim(value))
                && is_worth_transposing(dtype, &lengths, dims)
            {
                let copy = self.allocate("transposed", dtype, &lengths, along);
                let source = Source { extents: extents.to_vec(), ..self.source(value) };
                self.fill_transposed(&copy, &source, dims);
                displaced.push((value, std::mem::replace(&mut self.homes[value], Home::Memory(copy))));
            } else if let (Home::Fused, Some(op)) = (&self.homes[value], self.kernel.op(value))
                && op.is_elementwise()
            {
                pending.extend(op.operands());
            }
        }
        body(self);
        for (value, home) in displaced {
            if let Home::Memory(copy) = std::mem::replace(&mut self.homes[value], home) {
                self.arena.release(&copy);
            }
        }
    }

    /// Reads along `from` and writes along `to`, transposing squares of one vector's width in registers.
    pub(super) fn fill_transposed(&mut self, buffer: &Buffer, source: &Source, (to, from): (usize, usize)) {
        let (lanes, lengths) = (self.lanes, &buffer.lengths);
        let lying = match source.content {
            Content::Block(value, dtype) if dtype == self.kernel.dtype(value) => self.in_place(value),
            Content::Buffer(ref lying) => Some(lying.clone()),
            _ => None,
        };
        let lying = lying.filter(|it| {
            it.dtype.bytes() == 4 && it.has_vectors_along(from) && lengths[to].is_multiple_of(lanes)
        });
        let is_far = lying.as_ref().is_some_and(|it| it.is_far);
        let strip =
            lying.is_none().then(|| self.allocate("strip", buffer.dtype, &[lanes, lengths[from]], Some(1)));
        let left = |this: &mut Self, dim: usize, position: Expr| {
            let length = this.code.index(lengths[dim]);
            let left = this.code.binary(BinaryOp::Sub, length, position);
            this.code.with_int(BinaryOp::Min, left, lanes)
        };
        self.rows(&source.extents, &[to, from], &mut |this, at| {
            this.count("i", source.extents[to], lanes, |this, first_row| {
                let zero = this.code.index(0);
                if let Some(strip) = &strip {
                    let rows = left(this, to, first_row);
                    this.between("i", [zero, rows], 1, |this, row| {
                        let at = with_coordinate(
                            at,
                            to,
                            Lanes::Plain(this.code.binary(BinaryOp::Add, first_row, row)),
                        );
                        this.sweep(&at, from, Sweep::plain(source.extents[from]), &mut |this, at| {
                            let value = this.read_source(source, at);
                            this.write_buffer(strip, &[Lanes::Plain(row), at[from]], value);
                        });
                    });
                }
                this.count("v", source.extents[from], lanes, |this, column| {
                    let corner = with_coordinate(
                        &with_coordinate(at, to, Lanes::Plain(first_row)),
                        from,
                        Lanes::Plain(column),
                    );
                    let (read, pitch) = match (&lying, &strip) {
                        (Some(lying), _) => (this.address(lying, &corner), lying.strides[to]),
                        (None, Some(strip)) => (this.code.offset(strip.pointer, column), strip.strides[0]),
                        (None, None) => unreachable!("a strip is allocated if the source lies nowhere"),
                    };
                    if is_far {
                        this.prefetch_next_rows(read, pitch, lanes);
                    }
                    let (pitch, written) = (this.code.index(pitch), this.address(buffer, &corner));
                    let arguments = vec![
                        read,
                        pitch,
                        written,
                        this.code.index(buffer.strides[from]),
                        left(this, from, column),
                    ];
                    this.code.push(Stmt::Call(Callee::Transpose, arguments));
                });
            });
        });
        strip.iter().for_each(|strip| self.arena.release(strip));
    }
}

pub fn is_worth_transposing(dtype: DType, lengths: &[u64], (a, b): (usize, usize)) -> bool {
    a != b && dtype.bytes() == 4 && lengths[a].min(lengths[b]) >= SHORTEST_VECTOR
}
