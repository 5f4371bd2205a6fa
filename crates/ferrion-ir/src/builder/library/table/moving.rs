//! Moving lanes about: gathers, flips, diagonals and padding.

use super::{Array, Dims, Ignored, Shape};
use crate::builder::{Function as F, Operand};
use crate::{DType, ErrorKind};

#[derive(Clone, Copy, PartialEq)]
enum Pad {
    Constant,
    Reflect,
    Replicate,
    Circular,
}
use Pad::*;

library! {
    /// The rows that `embedding` loads.
    fn embedding_rows(input, count) { input.checked(count, "embedding") }
    fn index_select(input, dim: i64, index) {
        input.lanes_at(dim, index.checked(input.count(dim), "index_select").with_rank(1))
    }
    fn gather(input, dim: i64, index; _sparse_grad: Ignored) {
        input.pick(dim, index.checked(input.count(dim), "gather"))
    }
    fn take(input, index) { input.flat().select(0, index) }
    fn take_along_dim(input, indices, dim: Option<i64>) {
        let Some(dim) = dim else { return input.take(indices.flat()) };
        let count = input.count(dim);
        input.pick(dim, indices.counted_in(count).checked(count, "take_along_dim").spanning(input, dim))
    }
    fn slice_scatter(input, src, dim: i64 = 0, start: Option<i64>, end: Option<i64>, step: i64 = 1) {
        input.require(step > 0, "`slice_scatter` needs a positive step");
        let count = if input.is_short(dim) { input.count(dim) } else { input.like(input.length(dim)) };
        let bound = |given: i64| input.like(given).counted_in(count).at_least(0).at_most(count);
        let (first, stop) = (bound(start.unwrap_or(0)), end.map_or(count, bound));
        if stop.le(first).operand == true.into() {
            return input;
        }
        if (stop - first + (step - 1)).floor_divide(step).ne(src.count(dim)).operand == true.into() {
            input.refuse(ErrorKind::ShapeMismatch, "`src` does not have the length of the slice", "");
        }
        let offsets = input.like(0).up_to(input.size(dim)) - first;
        let is_new = offsets.ge(0) & offsets.lt(stop - first) & (offsets % step).eq(0);
        let new = src.lanes_at(dim, offsets.floor_divide(step).at_least(0).at_most(src.count(dim) - 1));
        is_new.laid_along(input.dim(dim), input.rank()).then(new.to(input.dtype()), input)
    }
    fn select_scatter(input, src, dim: i64, index) {
        let count = input.count(dim);
        let is_new = input.positions(dim).eq(index.counted_in(count).checked(count, "select_scatter"));
        is_new.then(src.unsqueeze(dim).to(input.dtype()), input)
    }

    fn flip(input, dims: Dims) {
        dims.into_iter().fold(input.to(None), |block, dim| block.map(|b, block| b.flip(block, dim)))
    }
    fn flipud(input) { input.flip(vec![0]) }
    fn fliplr(input) { input.flip(vec![1]) }
    fn rot90(input, k: i64 = 1, dims: Dims = [0, 1]) {
        let [first, second] = dims[..] else { return input.require(false, "`rot90` takes two dimensions") };
        (0..k.rem_euclid(4)).fold(input, |block, _| block.flip(vec![second]).transpose(first, second))
    }
    fn roll(input, shifts: Shape, dims: Dims) {
        input.require(shifts.len() == dims.len().max(1), "`roll` needs one shift for each dimension");
        if let ([shift], []) = (&shifts[..], &dims[..]) {
            return input.rolled_flat(*shift);
        }
        shifts.into_iter().zip(dims).fold(input, |x, (shift, dim)| x.map(|b, x| b.roll(x, dim, shift)))
    }
    fn tril(input, diagonal = 0) { input.map(|b, block| b.triangle(block, diagonal.operand, false)) }
    fn triu(input, diagonal = 0) { input.map(|b, block| b.triangle(block, diagonal.operand, true)) }
    fn diagonal(input, offset: i64 = 0, dim1: i64 = 0, dim2: i64 = 1) {
        let mut matrices = input.movedim(vec![dim1, dim2], vec![-2, -1]);
        if offset != 0 || !matrices.has_one_axis(-2, -1) {
            let (top, left) = ((-offset).max(0), offset.max(0));
            let count = (matrices.length(-2) - top).min(matrices.length(-1) - left).max(0);
            let rows = matrices.slice(-2, Some(top), Some(top + count));
            matrices = rows.slice(-1, Some(left), Some(left + count));
        }
        matrices.pick(-1, matrices.positions(-2).spanning(matrices, -1)).dropped(-1, false)
    }
    fn diag_embed(input, offset: i64 = 0, dim1: i64 = -2, dim2: i64 = -1) {
        let rows = input.padded(-1, [(-offset).max(0), offset.max(0)], Constant, input.like(0));
        let positions = input.like(0).up_to(rows.size(-1));
        let is_own = (positions.unsqueeze(1) + offset).eq(positions.unsqueeze(0));
        is_own.then(rows.unsqueeze(-1), false).movedim(vec![-2, -1], vec![dim1, dim2])
    }
    fn diag(input, diagonal: i64 = 0) {
        if input.rank() == 1 { input.diag_embed(diagonal, -2, -1) } else { input.diagonal(diagonal, 0, 1) }
    }
    fn diagflat(input, offset: i64 = 0) { input.flat().diag(offset) }
    fn pad(input, pad: Dims, mode: &str = "constant", value = 0) {
        let modes =
            [("constant", Constant), ("reflect", Reflect), ("replicate", Replicate), ("circular", Circular)];
        let mode = input.choose("mode", mode, &modes);
        input.require(pad.len().is_multiple_of(2), "`pad` takes two lengths for each dimension");
        (1..).zip(pad.as_chunks().0).fold(input, |x, (back, &ends)| x.padded(-back, ends, mode, value))
    }
    fn constant_pad_nd(input, pad: Dims, value = 0) { input.pad(pad, "constant", value) }
    fn diff(input, n: i64 = 1, dim: i64 = -1, prepend: Option<Self>, append: Option<Self>) {
        let parts: Vec<_> = [prepend, Some(input), append].into_iter().flatten().collect();
        let joined = if n == 0 { input } else { Array::cat(parts, dim) };
        let difference = if joined.dtype() == DType::Bool { F::BitwiseXor } else { F::Sub };
        let step = |x: Self, _| x.slice(dim, Some(1), None).apply(difference, [x.slice(dim, None, Some(-1))]);
        input.require(n >= 0, "`diff` takes no negative `n`").steps(0..n).fold(joined, step)
    }
    /// As `Tensor.unfold`. A window is valid if its last lane is.
    fn unfold(input, dimension: i64, size: i64, step: i64) {
        let (dim, last_start) = (input.dim(dimension), input.length(dimension) - size);
        input.require(step > 0 && size >= 0 && last_start >= 0, "the windows do not fit the dimension");
        let starts = input.like(0).hl_arange(input.like(last_start + 1), input.like(step), None);
        let fits = || (starts + size).le(input.count(dim));
        let starts = if input.is_short(dim) { starts.valid_where(fits()) } else { starts };
        input.lanes_at(dim, starts.unsqueeze(1) + input.like(0).up_to(size).unsqueeze(0)).moved(dim + 1, -1)
    }
}

impl Array<'_> {
    /// Whether a dimension has a constant number of lanes, of which the last may be invalid.
    fn is_short(self, dim: i64) -> bool {
        let (block, dim) = (self.block(), self.dim(dim) as usize);
        self.attempt(|b| Ok(b.is_short(block, dim))) == Some(true)
    }

    fn has_one_axis(self, first: i64, second: i64) -> bool {
        self.size(first).eq(self.size(second)).operand == true.into()
    }

    /// This index, repeated over those dimensions of `source` in which it has length 1, but for `dim`.
    pub fn spanning(self, source: Self, dim: i64) -> Self {
        let repeats = |own| own != source.dim(dim) && self.size(own).operand == Operand::Int(1);
        self.expand(
            (0..source.rank())
                .map(|own| if repeats(own) { source.size(own).operand } else { Operand::Int(-1) })
                .collect(),
        )
    }

    /// Rotates all valid lanes, in row-major order.
    fn rolled_flat(self, shift: Operand) -> Self {
        let flat = self.flat();
        let own =
            (0..self.rank()).fold(self.like(0), |place, dim| place * self.count(dim) + self.positions(dim));
        let (mut rest, mut lane, mut stride) = (own - shift, self.like(0), self.like(1));
        for dim in (0..self.rank()).rev() {
            lane = lane + rest % self.count(dim) * stride;
            (rest, stride) = (rest.floor_divide(self.count(dim)), stride * self.size(dim));
        }
        flat.lanes_at(0, lane.to(DType::I32))
    }

    /// A negative length at either end cuts. The padding of a short tile follows its last valid lane.
    fn padded(self, dim: i64, [before, after]: [i64; 2], mode: Pad, value: Self) -> Self {
        let (dim, is_short) = (self.dim(dim), self.is_short(dim));
        if mode == Constant && !(is_short && after > 0) {
            let margin = |size: i64| {
                let shape =
                    (0..self.rank()).map(|own| Operand::from(if own == dim { size } else { 1 })).collect();
                (size > 0).then(|| Array::full(shape, value, Some(self.dtype())))
            };
            let kept = self.slice(dim, (before < 0).then_some(-before), (after < 0).then_some(after));
            let parts: Vec<_> = [margin(before), Some(kept), margin(after)].into_iter().flatten().collect();
            return if parts.len() == 1 { kept } else { Array::cat(parts, dim) };
        }
        let lanes = self.length(dim);
        let reach = before.max(after);
        self.require(
            mode != Reflect || reach < lanes,
            &format!("cannot reflect {reach} lanes of a dimension of {lanes}"),
        );
        let (at, count) = (
            self.like(-before).up_to(lanes + after),
            if is_short { self.count(dim) } else { self.like(lanes) },
        );
        let at = if is_short { at.valid_where(at.lt(count + after)) } else { at };
        let (first, last) = ((-before).max(0), count - 1);
        let source = match mode {
            Reflect => (last - (last - at.abs()).abs()).checked(count, "pad"),
            Circular => (at - first) % (count - first + after.min(0)) + first,
            Constant | Replicate => at.at_least(0).at_most(last),
        };
        let lanes = self.lanes_at(dim, source);
        if mode == Constant {
            at.eq(source).laid_along(dim, self.rank()).then(lanes, value.to(self.dtype()))
        } else {
            lanes
        }
    }
}
