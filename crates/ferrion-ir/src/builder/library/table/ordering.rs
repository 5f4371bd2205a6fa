//! Sorting, order statistics and searching.

use super::{Array, Ignored};
use crate::builder::{Function as F, Operand, Reduction::*};
use crate::{Argument, DType};

library! {
    composite sort(input, dim: i64 = -1, descending: bool; _stable: Ignored) -> [Self; 2] {
        input.pair(|b, block| b.sort(block, dim, descending))
    }
    fn argsort(input, dim: i64 = -1, descending: bool; _stable: Ignored) {
        input.sort(dim, descending, Ignored)[1]
    }
    composite msort(input) { input.sort(0, false, Ignored)[0] }
    composite topk(input, k, dim: i64 = -1, largest: bool = true, _sorted: Ignored) -> [Self; 2] {
        input.pair(|b, block| b.top(block, k.operand, dim, largest))
    }
    composite kthvalue(input, k: i64, dim: i64 = -1, keepdim: bool) -> [Self; 2] {
        let rows = input.require(k > 0, "the `k` of `kthvalue` counts from 1").with_rank(1);
        let rank = input.like(k - 1).checked(rows.count(dim), "kthvalue").with_rank(rows.rank());
        let keep = keepdim && input.rank() > 0;
        let least = rows.topk(input.like(k), dim, false, Ignored);
        least.map(|each| each.pick(dim, rank.spanning(each, dim)).dropped(dim, keep))
    }
    composite median(input, dim: Option<i64>, keepdim: bool) -> Argument<Operand> {
        input.middle(dim, keepdim, false)
    }
    composite nanmedian(input, dim: Option<i64>, keepdim: bool) -> Argument<Operand> {
        input.middle(dim, keepdim, true)
    }
    composite quantile(input, q, dim: Option<i64>, keepdim: bool; interpolation: &str = "linear") {
        input.quantiles(q, dim, keepdim, interpolation, false)
    }
    composite nanquantile(input, q, dim: Option<i64>, keepdim: bool; interpolation: &str = "linear") {
        input.quantiles(q, dim, keepdim, interpolation, true)
    }
    composite mode(input, dim: i64 = -1, keepdim: bool) -> [Self; 2] {
        let sorted = input.sort(dim, false, Ignored);
        let rows = sorted[0].moved(dim, -1);
        // Counting only the equal lanes so far makes the end of the first longest run the winner.
        let runs = rows.unsqueeze(-1).eq(rows.unsqueeze(-2)).tril(input.like(0)).total(-1);
        let rank = runs.moved(-1, dim).argmax(Some(dim), true);
        sorted.map(|each| each.pick(dim, rank).dropped(dim, keepdim))
    }
    /// Edges are counted, so their order does not matter.
    fn searchsorted(
        sorted_sequence, input; out_int32: bool, right: bool, side: Option<&str>, _sorter: Ignored
    ) {
        input.require(!(right && side == Some("left")), "`side` and `right` disagree");
        let right = right | input.choose("side", side.unwrap_or("left"), &[("left", false), ("right", true)]);
        let values = input.unsqueeze(-1);
        let rows = if values.rank() > 1 { sorted_sequence.unsqueeze(-2) } else { sorted_sequence };
        let edges = rows.with_rank(values.rank());
        let beyond = if right { edges.gt(values) } else { edges.ge(values) };
        (!beyond).sum(vec![-1], false, Some(if out_int32 { DType::I32 } else { DType::I64 }))
    }
    fn bucketize(input, boundaries; out_int32: bool, right: bool) {
        boundaries.searchsorted(input, out_int32, right, None, Ignored)
    }
    fn isin(elements, test_elements; _assume_unique: Ignored, invert: bool) {
        let candidates = test_elements.flat().with_rank(elements.rank() + 1);
        let found = elements.unsqueeze(-1).eq(candidates).reduce(Any, &[-1], false);
        if invert { !found } else { found }
    }
}

impl Array<'_> {
    /// How many lanes along `dim` hold numbers, and whether any holds NaN.
    fn census(self, dim: i64) -> [Self; 2] {
        [self.eq(self).reduce(Sum, &[dim], true), self.ne(self).reduce(Any, &[dim], true)]
    }

    fn middle(self, dim: Option<i64>, keep: bool, skip_nan: bool) -> Argument<Operand> {
        let (rows, along) = dim.map_or_else(|| (self.flat(), 0), |dim| (self, dim));
        let [numbers, has_nan] = rows.census(along);
        let rank = (numbers - 1).at_least(0).floor_divide(2);
        let rank = if skip_nan { rank } else { has_nan.then(numbers, rank) };
        let found = rows.sort(along, false, Ignored).map(|each| each.pick(along, rank).dropped(along, keep));
        if dim.is_some() { found.into() } else { found[0].into() }
    }

    fn quantiles(self, q: Self, dim: Option<i64>, keep: bool, interpolation: &str, skip_nan: bool) -> Self {
        if q.rank() > 0 {
            let one = |q: Self| self.quantiles(q.reshape(Vec::new()), dim, keep, interpolation, skip_nan);
            let each: Vec<_> = q.unbind(0).into_iter().map(one).collect();
            return if each.is_empty() { self.require(false, "`q` is empty") } else { Array::stack(each, 0) };
        }
        let Some(dim) = dim else {
            let result = self.flat().quantiles(q, Some(0), false, interpolation, skip_nan);
            return result.with_rank(if keep { self.rank() } else { 0 });
        };
        let between = [F::Floor, F::Ceil];
        let roundings = [
            ("linear", between),
            ("midpoint", between),
            ("lower", [F::Floor; 2]),
            ("higher", [F::Ceil; 2]),
            ("nearest", [F::Round; 2]),
        ];
        let roundings = self.choose("interpolation", interpolation, &roundings);
        let [numbers, has_nan] = self.census(dim);
        self.require(q.number().is_none_or(|q| (0.0..=1.0).contains(&q)), "`q` must lie between 0 and 1");
        // At run time, such a `q` becomes an index that is out of range.
        let stray = (q.ge(0) & q.le(1)).then(0, 1).checked(self.like(1), "the `q` of quantile");
        let (rank, sorted) =
            ((numbers - 1).at_least(0).to(self.dtype()) * q, self.sort(dim, false, Ignored)[0]);
        let [low, high] =
            roundings.map(|rounding| sorted.pick(dim, rank.apply(rounding, []).to(DType::I64) + stray));
        let result = match interpolation {
            "linear" => low.lerp(high, rank.apply(F::Frac, [])),
            "midpoint" => low.lerp(high, self.like(0.5)),
            _ => low,
        };
        if skip_nan { result } else { result.masked_fill(has_nan, self.like(f64::NAN)) }.dropped(dim, keep)
    }
}
