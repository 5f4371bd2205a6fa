//! Loops over a block.
//!
//! The innermost loop steps by whole vectors, and its body is lowered twice. The fast path takes for
//! granted each scalar condition that it asks for: that a mask is true in every lane, that indices are in
//! range, that the vector is full. The edge path assumes nothing, and runs when one of those fails. If all
//! of them are proven, it is left out.

use super::Lowering;
use super::evaluate::{Lanes, Ramp};
use crate::cpu::limits::Limit;
use crate::cpu::loops::{Block, Expr, Stmt};
use ferrion_ir::{BinaryOp, CompareOp, DType, Op, Value};
use std::collections::HashMap;

/// The loop body that is being lowered.
pub struct Body {
    pub computed: HashMap<(Value, Vec<Lanes>), Lanes>,
    /// How many vectors one iteration handles, and the first lane of the one being lowered.
    pub copies: u64,
    pub first_lane: u64,
    /// The coordinate of the iteration's first lane, and the length of the dimension.
    position: Option<(Expr, u64)>,
    /// On the fast path, its scope's depth and what it has assumed.
    assumptions: Option<(usize, Vec<Expr>)>,
}

impl Default for Body {
    fn default() -> Self {
        Body { computed: HashMap::new(), copies: 1, first_lane: 0, position: None, assumptions: None }
    }
}

/// How much of a dimension a loop covers.
#[derive(Clone, Copy)]
pub struct Extent {
    pub length: u64,
    /// Where it may stop: a positive `I64`, no more than the length. Where vectors or groups of rows walk it, it
    /// is the length or a multiple of the lane count.
    pub end: Option<Expr>,
}

impl Extent {
    pub fn whole(length: u64) -> Extent {
        Extent { length, end: None }
    }
}

/// A walk along one dimension by vectors.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub extent: Extent,
    /// Above 1, the body has to use [`Lowering::each_copy`].
    pub copies: u64,
    pub reverse: bool,
}

impl Sweep {
    pub fn plain(extent: Extent) -> Sweep {
        Sweep { extent, copies: 1, reverse: false }
    }
}

pub type Visit<'v, T> = &'v mut dyn FnMut(&mut T, &[Lanes]);

impl Lowering<'_> {
    pub(super) fn block(&mut self, build: impl FnOnce(&mut Self)) -> Block {
        self.code.open();
        build(self);
        self.code.close()
    }

    pub(super) fn when(&mut self, condition: Expr, build: impl FnOnce(&mut Self)) {
        match self.code.as_int(condition) {
            Some(0) => {}
            Some(_) => build(self),
            None => {
                let then = self.block(build);
                self.code.push(Stmt::If { condition, then, otherwise: Vec::new() });
            }
        }
    }

    pub(super) fn between(
        &mut self,
        name: &str,
        [begin, end]: [Expr; 2],
        step: u64,
        body: impl FnOnce(&mut Self, Expr),
    ) {
        match self.code.as_int(begin).zip(self.code.as_int(end)).map(|(begin, end)| end - begin) {
            Some(..=0) => {}
            Some(span) if span <= step.into() => body(self, begin),
            _ => {
                let index = self.code.open_loop(name, begin, end, step);
                body(self, index);
                self.code.close_loop(index, begin, end, step);
            }
        }
    }

    pub(super) fn end_of(&mut self, extent: Extent) -> Expr {
        extent.end.unwrap_or_else(|| self.code.index(extent.length))
    }

    pub(super) fn count(
        &mut self,
        name: &str,
        extent: Extent,
        step: u64,
        body: impl FnOnce(&mut Self, Expr),
    ) {
        let extent = if extent.length <= step { Extent::whole(extent.length) } else { extent };
        let bounds = [self.code.index(0), self.end_of(extent)];
        self.between(name, bounds, step, body);
    }

    /// Counts the lanes in which the comparison `limit` can be true, though never less than one.
    pub(super) fn count_valid_lanes(&mut self, limit: Value) {
        let Some(&Op::Compare(_, index, end)) = self.kernel.op(limit) else { return };
        let (length, origin) = (self.kernel.ty(limit).elements(), self.origin(1));
        self.body = Body::default();
        let [first, end] = [index, end].map(|operand| self.value_at(operand, &origin));
        let code = &mut self.code;
        let greatest = code.dtype(first).int_range().unwrap_or_default().1;
        let wraps = code.compare_int(CompareOp::Gt, first, greatest - i128::from(length - 1));
        let [first, end] = [first, end].map(|bound| code.convert(bound, DType::I64));
        let last = code.with_int(BinaryOp::Add, first, length - 1);
        let is_whole = code.compare(CompareOp::Lt, last, end);
        let is_whole = code.binary(BinaryOp::Or, is_whole, wraps);
        let least = code.with_int(BinaryOp::Add, first, 1);
        let end = code.binary(BinaryOp::Max, end, least);
        let (whole, part) = (code.index(length), code.binary(BinaryOp::Sub, end, first));
        let valid = code.select(is_whole, whole, part);
        code.bound(valid, (1, length.into()));
        code.suggest(valid, "valid");
        self.valid_lanes.insert(limit, valid);
    }

    /// Ends are rounded up to whole vectors along every dimension, so that a block covers what a loop of any
    /// layout reads of it.
    pub(super) fn extents(&mut self, lengths: &[u64], limit: &Limit) -> Vec<Extent> {
        let extent = |(&length, limit): (&u64, &Option<Value>)| {
            let end = limit
                .filter(|_| length > self.lanes)
                .map(|limit| self.whole_vectors(self.valid_lanes[&limit], 1, length));
            Extent { length, end }
        };
        lengths.iter().zip(limit).map(extent).collect()
    }

    /// The lanes of the vectors that hold `elements`, at `group` to a lane, but no more than `length`.
    pub(super) fn whole_vectors(&mut self, elements: Expr, group: u64, length: u64) -> Expr {
        let raised = self.code.with_int(BinaryOp::Add, elements, group * self.lanes - 1);
        let vectors = self.code.with_int(BinaryOp::Div, raised, group * self.lanes);
        let end = self.code.with_int(BinaryOp::Mul, vectors, self.lanes);
        self.code.with_int(BinaryOp::Min, end, length)
    }

    /// Loops over every dimension but those `skipped`, whose coordinates are 0. Inside, scalar loads move
    /// out of the loops that do not change them.
    pub(super) fn rows(&mut self, extents: &[Extent], skipped: &[usize], visit: Visit<Self>) {
        let outer_floor = self.code.floor;
        self.code.floor = outer_floor.or(Some(self.code.depth()));
        self.body = Body::default();
        self.rows_from(extents, skipped, &mut Vec::new(), visit);
        self.body = Body::default();
        self.code.floor = outer_floor;
    }

    fn rows_from(&mut self, extents: &[Extent], skipped: &[usize], at: &mut Vec<Lanes>, visit: Visit<Self>) {
        let Some(&extent) = extents.get(at.len()) else { return visit(self, at) };
        self.count(
            "i",
            if skipped.contains(&at.len()) { Extent::whole(1) } else { extent },
            1,
            |this, index| {
                at.push(Lanes::Plain(index));
                this.rows_from(extents, skipped, at, visit);
            },
        );
    }

    /// Visits every element: by vectors along one dimension, or else one by one.
    pub(super) fn nest(&mut self, extents: &[Extent], along: Option<usize>, visit: Visit<Self>) {
        self.rows(extents, along.as_slice(), &mut |this, at| match along {
            Some(dim) => this.sweep(at, dim, Sweep::plain(extents[dim]), visit),
            None => visit(this, at),
        });
    }

    /// Walks along `dim` from the row `at`, inside [`Self::rows`].
    pub(super) fn sweep(&mut self, at: &[Lanes], dim: usize, sweep: Sweep, visit: Visit<Self>) {
        let stride = sweep.copies * self.lanes;
        self.sweeps += 1;
        self.count("v", sweep.extent, stride, |this, index| {
            let last = this.code.index((sweep.extent.length - 1) / stride * stride);
            let base = if sweep.reverse { this.code.binary(BinaryOp::Sub, last, index) } else { index };
            let mut assumed = Vec::new();
            let fast = this.block(|this| {
                let end = this.end_of(sweep.extent);
                let latest = this.code.with_int(BinaryOp::Sub, end, stride);
                let full = this.code.compare(CompareOp::Le, base, latest);
                let assumptions =
                    Some((this.code.depth(), Vec::from_iter((sweep.copies > 1).then_some(full))));
                this.body = Body {
                    copies: sweep.copies,
                    position: Some((base, sweep.extent.length)),
                    assumptions,
                    ..Body::default()
                };
                visit(this, &with_coordinate(at, dim, Lanes::Ramp(Ramp { base, step: 1 })));
                assumed = std::mem::take(&mut this.body).assumptions.unwrap_or_default().1;
            });
            let condition = assumed.into_iter().reduce(|a, b| this.code.and(a, b));
            match condition.filter(|&condition| this.code.as_int(condition) != Some(1)) {
                Some(condition) => {
                    let otherwise = this.block(|this| this.edge(at, dim, sweep, base, visit));
                    this.code.push(Stmt::If { condition, then: fast, otherwise });
                }
                None => fast.into_iter().for_each(|stmt| this.code.push(stmt)),
            }
        });
    }

    fn edge(&mut self, at: &[Lanes], dim: usize, sweep: Sweep, base: Expr, visit: Visit<Self>) {
        let outer_floor = self.code.floor.replace(self.code.depth());
        let mut one_vector = |this: &mut Self, base| {
            this.body = Body { position: Some((base, sweep.extent.length)), ..Body::default() };
            visit(this, &with_coordinate(at, dim, Lanes::Ramp(Ramp { base, step: 1 })));
        };
        if sweep.copies == 1 {
            one_vector(self, base);
        } else {
            let end = self.code.with_int(BinaryOp::Add, base, sweep.copies * self.lanes);
            let last = self.end_of(sweep.extent);
            let end = self.code.binary(BinaryOp::Min, end, last);
            self.between("v", [base, end], self.lanes, one_vector);
        }
        self.body = Body::default();
        self.code.floor = outer_floor;
    }

    pub(super) fn each_copy<T>(&mut self, mut lower: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let copies = 0..self.body.copies;
        let lower_copy = |copy| {
            self.body.first_lane = copy * self.lanes;
            self.body.computed.clear();
            lower(self)
        };
        Vec::from_iter(copies.map(lower_copy))
    }

    /// Whether the code being lowered may rely on `condition`.
    pub(super) fn holds(&mut self, condition: Expr) -> bool {
        match (self.code.as_int(condition), &mut self.body.assumptions) {
            (Some(truth), _) => truth == 1,
            (None, Some((depth, assumed)))
                if self.code.depth_of(condition) < *depth && !self.code.ty(condition).is_vector() =>
            {
                if !assumed.contains(&condition) {
                    assumed.push(condition);
                }
                true
            }
            _ => false,
        }
    }

    /// How many lanes are left in the dimension, as an `I32`, unless the vector is known to be full.
    pub(super) fn lanes_left(&mut self) -> Option<Expr> {
        let (base, length) = self.body.position?;
        let span = self.body.copies * self.lanes;
        let full = self.code.compare_int(CompareOp::Le, base, i128::from(length) - i128::from(span));
        if length.is_multiple_of(self.lanes) || self.holds(full) {
            return None;
        }
        let length = self.code.index(length);
        let left = self.code.binary(BinaryOp::Sub, length, base);
        Some(self.code.convert(left, DType::I32))
    }

    /// Whether `ramp` is the coordinate of the loop itself, and so starts at a multiple of the lane count.
    pub(super) fn is_position(&self, ramp: Ramp) -> bool {
        self.body.position.is_some_and(|(base, _)| ramp == Ramp { base, step: 1 })
    }

    /// The lanes that lie inside the block, unless all do.
    pub(super) fn live_lanes(&mut self) -> Option<Expr> {
        let (left, iota) = (self.lanes_left()?, self.code.iota(DType::I32));
        Some(self.code.compare(CompareOp::Lt, iota, left))
    }
}

pub fn with_coordinate(at: &[Lanes], dim: usize, coordinate: Lanes) -> Vec<Lanes> {
    let mut at = at.to_vec();
    at[dim] = coordinate;
    at
}
