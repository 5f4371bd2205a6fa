//! Reductions and scans. Along the lanes they end in shuffles; across them they are elementwise work.

use super::buffer::Buffer;
use super::evaluate::{Lanes, Ramp};
use super::nest::{Extent, Sweep, with_coordinate};
use super::{Home, Lowering};
use crate::cpu::layout::default_dim;
use crate::cpu::loops::{Expr, Own, Ty};
use ferrion_ir::{BinaryOp, Combine, CompareOp, DType, Inst, Number, Op, Value};

/// How many elements are combined with each other before they join the total, which hides its latency.
const GROUP: u64 = 4;

/// Sums longer than this many vectors are worth the larger code.
const SHORTEST_UNROLLED: u64 = 16;

/// One expression for each input.
type Tuple = Vec<Expr>;

#[derive(Clone, Copy)]
struct Fold<'f> {
    inputs: &'f [Value],
    outputs: &'f [Buffer],
    extents: &'f [Extent],
    dim: usize,
    combine: Combine,
    /// Set for a scan.
    reverse: Option<bool>,
    /// A block that the inputs are computed from, and that is written out on the way.
    kept: Option<(Value, &'f Buffer)>,
}

impl Lowering<'_> {
    /// Lowers a reduction or a scan, which also fills the buffer in `kept` with its block.
    pub(super) fn fold(&mut self, inst: Inst, kept: Option<(Value, &Buffer)>) {
        let (inputs, dim, reverse, combine) = match self.kernel.insts[inst].op {
            Op::Reduce { ref inputs, dim, combine } => (inputs, dim, None, combine),
            Op::Scan { ref inputs, dim, reverse, combine } => (inputs, dim, Some(reverse), combine),
            _ => unreachable!("only reductions and scans are folded"),
        };
        let results = &self.kernel.insts[inst].results;
        let lengths = self.kernel.ty(inputs[0]).lengths();
        let outputs: Vec<_> = results.iter().map(|&result| self.buffer_for(result)).collect();
        let extents = self.extents(&lengths, &self.facts.visited(inst));
        let fold = Fold { inputs, outputs: &outputs, extents: &extents, dim, combine, reverse, kept };
        let mut along = self.facts.layout.preferred_by_all(inputs).or_else(|| default_dim(&lengths));
        // A region has no identity to fill the spare lanes with.
        if along == Some(dim) && lengths[dim] < self.lanes && matches!(combine, Combine::Region(_)) {
            let mut others = lengths.clone();
            others[dim] = 1;
            along = default_dim(&others);
        }
        let mut roots = inputs.to_vec();
        roots.extend(kept.and_then(|(block, _)| self.kernel.op(block)).map(Op::operands).unwrap_or_default());
        let leaves = self.facts.storage.leaves(self.kernel, &roots);
        let reads_tensors = leaves.iter().any(|&(leaf, _)| {
            matches!(self.homes[leaf], Home::Fused) && matches!(self.kernel.op(leaf), Some(Op::Load(_)))
        });
        self.with_transposed(inputs, &extents, along, |this| match along {
            Some(along) if along == dim && reverse.is_some() => this.scan_along_lanes(fold),
            Some(along) if along == dim => this.reduce_along_lanes(fold),
            Some(along) if reads_tensors => this.fold_row_by_row(fold, along),
            _ => this.fold_in_registers(fold, along),
        });
        results.iter().zip(outputs).for_each(|(&result, buffer)| self.settle(result, buffer));
    }

    fn inputs_at(&mut self, fold: Fold, at: &[Lanes]) -> Tuple {
        if let Some((block, buffer)) = fold.kept {
            let value = self.value_at(block, at);
            self.write_buffer(buffer, at, value);
        }
        fold.inputs.iter().map(|&input| self.value_at(input, at)).collect()
    }

    /// `at` has the axes of the inputs.
    fn output_coordinates(fold: Fold, at: &[Lanes]) -> Vec<Lanes> {
        let mut at = at.to_vec();
        if fold.reverse.is_none() {
            at.remove(fold.dim);
        }
        at
    }

    fn write_outputs(&mut self, fold: Fold, at: &[Lanes], values: &[Expr]) {
        for (buffer, &value) in fold.outputs.iter().zip(values) {
            self.write_buffer(buffer, &Self::output_coordinates(fold, at), value);
        }
    }

    fn combine(&mut self, fold: Fold, left: &[Expr], right: &[Expr]) -> Tuple {
        let region = match fold.combine {
            Combine::Binary(op) => {
                return vec![self.code.tile_binary(op, self.kernel.dtype(fold.inputs[0]), left[0], right[0])];
            }
            Combine::Region(region) => &self.kernel.regions[region],
        };
        for (&param, &expr) in region.params.iter().zip(left.iter().chain(right)) {
            self.homes[param] = Home::Register(Lanes::Plain(expr));
        }
        for &inst in &region.insts {
            let result = self.kernel.insts[inst].results[0];
            self.homes[result] = Home::Register(self.compute(result, &[]));
        }
        region.yields.iter().map(|&value| self.scalar(value)).collect()
    }

    fn combine_all(&mut self, fold: Fold, parts: &[Tuple]) -> Tuple {
        if let [only] = parts {
            return only.clone();
        }
        let (left, right) = parts.split_at(parts.len() / 2);
        let (left, right) = (self.combine_all(fold, left), self.combine_all(fold, right));
        self.combine(fold, &left, &right)
    }

    fn choose(&mut self, condition: Expr, a: &[Expr], b: &[Expr]) -> Tuple {
        a.iter().zip(b).map(|(&a, &b)| self.code.select(condition, a, b)).collect()
    }

    fn shuffle(&mut self, tuple: &[Expr], source_of: impl Fn(u64) -> u64) -> Tuple {
        let order: Vec<_> = (0..self.lanes).map(source_of).collect();
        let one = |&expr: &Expr| {
            let vector = self.code.splat(expr);
            self.code.pure(Own::Shuffle(vector, order.clone()), self.code.ty(vector))
        };
        tuple.iter().map(one).collect()
    }

    /// Variables for the running totals. They start at the identity if there is one.
    fn totals(&mut self, fold: Fold, as_vectors: bool) -> Vec<Expr> {
        let declare = |&input: &Value| {
            let dtype = self.kernel.dtype(input);
            let identity =
                if let Combine::Binary(op) = fold.combine { Number::identity(op, dtype) } else { None };
            let start = self.code.number(identity.unwrap_or(Number::zero(dtype)));
            let start = if as_vectors { self.code.splat(start) } else { start };
            self.code.declare(start, "total")
        };
        fold.inputs.iter().map(declare).collect()
    }

    fn read_all(&mut self, variables: &[Expr]) -> Tuple {
        variables.iter().map(|&variable| self.code.read(variable)).collect()
    }

    fn assign_all(&mut self, variables: &[Expr], values: &[Expr]) {
        variables.iter().zip(values).for_each(|(&variable, &value)| self.code.assign(variable, value));
    }

    /// Joins `next` to totals that began as [`Self::totals`] has them.
    fn join(&mut self, fold: Fold, is_first: Expr, so_far: &[Expr], next: &[Expr]) -> Tuple {
        let joined = self.combine(fold, so_far, next);
        if matches!(fold.combine, Combine::Binary(_)) { joined } else { self.choose(is_first, next, &joined) }
    }

    fn group(fold: Fold, steps: u64) -> u64 {
        let is_plain = fold.reverse.is_none() && matches!(fold.combine, Combine::Binary(_));
        if is_plain && steps >= SHORTEST_UNROLLED { GROUP } else { 1 }
    }

    /// The coordinate along the folded dimension at a step.
    fn coordinate(&mut self, fold: Fold, step: Expr) -> Lanes {
        let last = self.code.index(fold.extents[fold.dim].length - 1);
        Lanes::Plain(if fold.reverse == Some(true) {
            self.code.binary(BinaryOp::Sub, last, step)
        } else {
            step
        })
    }

    fn starts_at(&mut self, coordinate: Lanes, first: u64) -> Expr {
        let (Lanes::Plain(base) | Lanes::Ramp(Ramp { base, .. })) = coordinate;
        self.code.compare_int(CompareOp::Eq, base, first)
    }

    fn reduce_along_lanes(&mut self, fold: Fold) {
        let length = fold.extents[fold.dim].length;
        let sweep =
            Sweep { copies: Self::group(fold, length / self.lanes), ..Sweep::plain(fold.extents[fold.dim]) };
        self.rows(fold.extents, &[fold.dim], &mut |this, row| {
            let totals = this.totals(fold, true);
            this.sweep(row, fold.dim, sweep, &mut |this, at| {
                let parts = this.each_copy(|this| this.inputs_at(fold, at));
                let (next, is_first) = (this.combine_all(fold, &parts), this.starts_at(at[fold.dim], 0));
                let so_far = this.read_all(&totals);
                let mut joined = this.join(fold, is_first, &so_far, &next);
                if let Some(live) = this.live_lanes() {
                    joined = this.choose(live, &joined, &so_far);
                }
                this.assign_all(&totals, &joined);
            });
            let mut total = this.read_all(&totals);
            for distance in (0..length.min(this.lanes).next_power_of_two().ilog2()).rev() {
                let partner = this.shuffle(&total, |lane| lane ^ (1 << distance));
                total = this.combine(fold, &total, &partner);
            }
            let first_lane = |&expr: &Expr| match this.code.ty(expr) {
                Ty::Vector(dtype) => this.code.pure(Own::FirstLane(expr), Ty::Scalar(dtype)),
                _ => expr,
            };
            let total: Tuple = total.iter().map(first_lane).collect();
            this.write_outputs(fold, row, &total);
        });
    }

    fn scan_along_lanes(&mut self, fold: Fold) {
        let (length, lanes, reverse) =
            (fold.extents[fold.dim].length, self.lanes, fold.reverse == Some(true));
        self.rows(fold.extents, &[fold.dim], &mut |this, row| {
            let carries = this.totals(fold, true);
            this.sweep(
                row,
                fold.dim,
                Sweep { reverse, ..Sweep::plain(fold.extents[fold.dim]) },
                &mut |this, at| {
                    let inputs = this.inputs_at(fold, at);
                    let scanned = this.scan_vector(fold, inputs);
                    let is_first =
                        this.starts_at(at[fold.dim], if reverse { (length - 1) / lanes * lanes } else { 0 });
                    let so_far = this.read_all(&carries);
                    let joined = this.join(fold, is_first, &so_far, &scanned);
                    this.write_outputs(fold, at, &joined);
                    // The same as the last lane of `joined`, but the shuffle does not wait for the carry.
                    let last = this.shuffle(&scanned, |_| if reverse { 0 } else { lanes - 1 });
                    let carried = this.join(fold, is_first, &so_far, &last);
                    this.assign_all(&carries, &carried);
                },
            );
        });
    }

    /// Hillis and Steele's scan within one vector.
    fn scan_vector(&mut self, fold: Fold, mut values: Tuple) -> Tuple {
        let (lanes, reverse) = (self.lanes, fold.reverse == Some(true));
        let iota = self.code.iota(DType::I32);
        let whole = self.code.int(DType::I32, lanes);
        let left = if reverse { self.lanes_left() } else { None };
        let valid = left.map_or(whole, |left| self.code.binary(BinaryOp::Min, left, whole));
        for distance in (0..lanes.ilog2()).map(|level| 1 << level) {
            let earlier = self
                .shuffle(&values, |lane| (lane + if reverse { distance } else { lanes - distance }) % lanes);
            let has_earlier = if reverse {
                let end = self.code.with_int(BinaryOp::Sub, valid, distance);
                self.code.compare(CompareOp::Lt, iota, end)
            } else {
                self.code.compare_int(CompareOp::Ge, iota, distance)
            };
            let joined = self.combine(fold, &earlier, &values);
            values = self.choose(has_earlier, &joined, &values);
        }
        values
    }

    fn rows_at_once(fold: Fold) -> u64 {
        let length = fold.extents[fold.dim].length;
        if length.is_multiple_of(GROUP) { Self::group(fold, length) } else { 1 }
    }

    /// The coordinates of the rows that are taken together from the step `first` on.
    fn members(&mut self, fold: Fold, first: Expr) -> Vec<Lanes> {
        let member = |member: u64| {
            let step = self.code.with_int(BinaryOp::Add, first, member);
            self.coordinate(fold, step)
        };
        (0..Self::rows_at_once(fold)).map(member).collect()
    }

    fn combine_rows(&mut self, fold: Fold, at: &[Lanes], rows: &[Lanes]) -> Tuple {
        let parts =
            Vec::from_iter(rows.iter().map(|&row| self.inputs_at(fold, &with_coordinate(at, fold.dim, row))));
        self.combine_all(fold, &parts)
    }

    /// Takes one vector, or one element, all the way along the folded dimension.
    fn fold_in_registers(&mut self, fold: Fold, along: Option<usize>) {
        let mut outer = fold.extents.to_vec();
        outer[fold.dim] = Extent::whole(1);
        self.nest(&outer, along, &mut |this, column| {
            let totals = this.totals(fold, along.is_some());
            this.count("i", fold.extents[fold.dim], Self::rows_at_once(fold), |this, first| {
                let members = this.members(fold, first);
                let (next, is_first) =
                    (this.combine_rows(fold, column, &members), this.starts_at(Lanes::Plain(first), 0));
                let so_far = this.read_all(&totals);
                let joined = this.join(fold, is_first, &so_far, &next);
                this.assign_all(&totals, &joined);
                if fold.reverse.is_some() {
                    this.write_outputs(fold, &with_coordinate(column, fold.dim, members[0]), &joined);
                }
            });
            if fold.reverse.is_none() {
                let total = this.read_all(&totals);
                this.write_outputs(fold, column, &total);
            }
        });
    }

    /// Keeps the totals in the outputs, so that tensors are read in the order in which they lie.
    fn fold_row_by_row(&mut self, fold: Fold, along: usize) {
        self.rows(fold.extents, &[fold.dim, along], &mut |this, row| {
            this.count("i", fold.extents[fold.dim], Self::rows_at_once(fold), |this, step| {
                let before = this.code.with_int(BinaryOp::Sub, step, 1);
                let before = this.code.with_int(BinaryOp::Max, before, 0);
                let before = this.coordinate(fold, before);
                let is_first = this.starts_at(Lanes::Plain(step), 0);
                let members = this.members(fold, step);
                this.sweep(row, along, Sweep::plain(fold.extents[along]), &mut |this, at| {
                    let next = this.combine_rows(fold, at, &members);
                    let previous = Self::output_coordinates(fold, &with_coordinate(at, fold.dim, before));
                    let so_far: Tuple =
                        fold.outputs.iter().map(|buffer| this.read_buffer(buffer, &previous)).collect();
                    let joined = this.combine(fold, &so_far, &next);
                    let joined = this.choose(is_first, &next, &joined);
                    this.write_outputs(fold, &with_coordinate(at, fold.dim, members[0]), &joined);
                });
            });
        });
    }
}
