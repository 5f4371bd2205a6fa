//! Scatters into a block. Each lane of the result is compared with every index.

use super::{Array, Ignored};
use crate::builder::{Function as F, Index, Operand, Reduction::*};

library! {
    composite scatter(input, dim: i64, index, src: Option<Self>; value: Option<Self>, reduce: Option<&str>) {
        let Some(src) = src.or(value) else { return input.require(false, "`scatter` needs `src`") };
        if let Some(reduce) = reduce {
            let reduce = input.choose("reduce", reduce, &[("add", "sum"), ("multiply", "prod")]);
            return input.scatter_reduce(dim, index, src, reduce, true);
        }
        input.scattered(dim, index, src, &|input, hits, values| {
            let last = hits.then(hits.positions(-1), -1).reduce(Max, &[-1], true);
            last.dropped(-1, false).ge(0).then(values.pick(-1, last.at_least(0)).dropped(-1, false), input)
        })
    }
    composite scatter_reduce(input, dim: i64, index, src, reduce: &str; include_self: bool = true) {
        let kinds = [("sum", Sum), ("mean", Sum), ("prod", Prod), ("amax", Max), ("amin", Min)];
        let (kind, dtype) = (input.choose("reduce", reduce, &kinds), input.dtype());
        let identity = kind.identity(dtype);
        input.scattered(dim, index, src, &|input, hits, values| {
            let mut total = hits.then(values, identity).reduce(kind, &[-1], false).to(dtype);
            if include_self {
                total = match kind {
                    Max => input.at_least(total),
                    Min => input.at_most(total),
                    Prod => input * total,
                    _ => input + total,
                };
            }
            if reduce == "mean" {
                let division = if dtype.is_float() { F::Div } else { F::FloorDivide };
                total = total.apply(division, [hits.total(-1) + i64::from(include_self)]).to(dtype);
            }
            hits.reduce(Any, &[-1], false).then(total, input)
        })
    }
    composite scatter_add(input, dim: i64, index, src) { input.scatter_reduce(dim, index, src, "sum", true) }
    composite index_reduce(input, dim: i64, index, source, reduce: &str; include_self: bool = true) {
        input.scatter_reduce(dim, index.naming_rows(source, dim), source, reduce, include_self)
    }
    composite index_add(input, dim: i64, index, source; alpha = 1) {
        let scaled = if alpha.number() == Some(1.0) { source } else { source * alpha };
        input.index_reduce(dim, index, scaled, "sum", true)
    }
    composite index_copy(input, dim: i64, index, source) {
        input.scatter(dim, index.naming_rows(source, dim), Some(source), None, None)
    }
    fn index_fill(input, dim: i64, index, value) {
        let index = index.counted_in(input.count(dim)).checked(input.count(dim), "index_fill");
        input.positions(dim).isin(index, Ignored, false).then(input.fill(value), input)
    }
}

impl Array<'_> {
    /// A vector of indices along `dim`, for each element of `source`.
    fn naming_rows(self, source: Self, dim: i64) -> Self {
        self.flat().laid_along(source.dim(dim), source.rank()).expand(source.shape())
    }

    /// Gives `merge` the input, whether each index names each of its lanes, and the values. In the latter
    /// two, a last dimension counts the indices. Where the index is shorter than the input in another
    /// dimension, the rest stays.
    fn scattered(self, dim: i64, index: Self, src: Self, merge: &dyn Fn(Self, Self, Self) -> Self) -> Self {
        let dim = self.dim(dim);
        let is_longer =
            |block: Self, own| own < index.rank() && block.size(own).gt(index.size(own)).is_seen();
        if let Some(other) = (0..self.rank()).find(|&other| other != dim && is_longer(self, other)) {
            let count = Some(index.length(other));
            let corner = self.slice(other, None, count).scattered(dim, index, src, merge);
            return self.slice_scatter(corner, other, None, count, 1);
        }
        let cut = |src: Self, own| {
            let stop: Option<Operand> = is_longer(src, own).then(|| index.size(own).into());
            src.subscript(own, Index::Slice { start: None, stop, step: None })
        };
        let src = (0..src.rank()).fold(src.to(self.dtype()), cut);
        let both = Array::broadcast_tensors(vec![index.checked(self.count(dim), "scatter"), src]);
        let [index, values] = [both[0], both[1]].map(|each| each.moved(dim, -1).unsqueeze(dim));
        merge(self, index.eq(self.positions(dim).unsqueeze(-1)), values)
    }
}
