//! Reductions and scans, and the statistics made of them. They count valid lanes only, compute narrow floats
//! in `F32`, and round once.

use super::{Array, Dims, Ignored};
use crate::DType;
use crate::builder::{Along, Function as F, Operand, Reduction, Reduction::*};

library! {
    fn sum(input, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        input.map(|b, block| b.reduce(Sum, block, Along { dims: &dim, keep: keepdim }, dtype))
    }
    composite prod(input, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        input.map(|b, block| b.reduce(Prod, block, Along { dims: &dim, keep: keepdim }, dtype))
    }
    fn any(input, dim: Option<Dims>, keepdim: bool) { input.truth(Any, dim, keepdim) }
    fn all(input, dim: Option<Dims>, keepdim: bool) { input.truth(All, dim, keepdim) }
    composite amax(input, dim: Dims, keepdim: bool) { input.reduce(Max, &dim, keepdim) }
    composite amin(input, dim: Dims, keepdim: bool) { input.reduce(Min, &dim, keepdim) }
    composite aminmax(input; dim: Dims, keepdim: bool) -> [Self; 2] {
        [Min, Max].map(|kind| input.reduce(kind, &dim, keepdim))
    }
    composite max(input, dim: i64, keepdim: bool) -> [Self; 2] {
        input.pair(|b, block| b.extreme(Max, block, dim, keepdim))
    }
    composite min(input, dim: i64, keepdim: bool) -> [Self; 2] {
        input.pair(|b, block| b.extreme(Min, block, dim, keepdim))
    }
    fn argmax(input, dim: Option<i64>, keepdim: bool) { input.position_of(Max, dim, keepdim) }
    fn argmin(input, dim: Option<i64>, keepdim: bool) { input.position_of(Min, dim, keepdim) }
    fn count_nonzero(input, dim: Dims) { input.to(DType::Bool).reduce(Sum, &dim, false) }
    fn nansum(input, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        input.masked_fill(input.is_nan(), input.like(0)).sum(dim, keepdim, dtype)
    }
    fn equal(input, other) {
        let differs = |dim| {
            input.size(dim).ne(other.size(dim)).is_seen() && input.length(dim) != other.length(dim)
        };
        let is_alike = input.rank() == other.rank() && !(0..input.rank()).any(differs);
        if is_alike { input.eq(other).everywhere() } else { input.like(false) }
    }
    fn allclose(input, other, rtol = 1e-5, atol = 1e-8, equal_nan: bool) {
        input.isclose(other, rtol, atol, equal_nan).everywhere()
    }
    fn trace(input) { input.diagonal(0, 0, 1).reduce(Sum, &[], false) }

    fn hl_scan(input, kind: &str, dim: i64, reverse: bool, dtype: Option<DType>) {
        let kind = input.choose("kind", kind, &[("sum", Sum), ("prod", Prod)]);
        input.map(|b, block| b.scan(kind, block, dim, reverse, dtype))
    }
    fn cumsum(input, dim: i64; dtype: Option<DType>) { input.hl_scan("sum", dim, false, dtype) }
    composite cumprod(input, dim: i64; dtype: Option<DType>) { input.hl_scan("prod", dim, false, dtype) }
    composite cummax(input, dim: i64) -> [Self; 2] {
        input.pair(|b, block| b.running_extreme(Max, block, dim))
    }
    composite cummin(input, dim: i64) -> [Self; 2] {
        input.pair(|b, block| b.running_extreme(Min, block, dim))
    }
    composite logcumsumexp(input, dim: i64) { input.map(|b, block| b.log_cumsum_exp(block, dim)) }

    fn mean(input, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        let input = input.to(dtype);
        input.widened().average(&dim, keepdim).to(input.float_dtype())
    }
    fn nanmean(input, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        let wide = input.to(dtype).widened();
        let numbers = wide.eq(wide).reduce(Sum, &dim, keepdim);
        (wide.nansum(dim, keepdim, None) / numbers).to(input.to(dtype).float_dtype())
    }
    composite var(input, dim: Dims, keepdim: bool; correction = 1) {
        input.spread(&dim, keepdim, correction, false)[0]
    }
    composite std(input, dim: Dims, keepdim: bool; correction = 1) {
        input.spread(&dim, keepdim, correction, true)[0]
    }
    composite var_mean(input, dim: Dims, keepdim: bool; correction = 1) -> [Self; 2] {
        input.spread(&dim, keepdim, correction, false)
    }
    composite std_mean(input, dim: Dims, keepdim: bool; correction = 1) -> [Self; 2] {
        input.spread(&dim, keepdim, correction, true)
    }
    composite logsumexp(input, dim: Dims, keepdim: bool) {
        let wide = input.widened();
        let [kept, peak] = [true, keepdim].map(|keep| {
            let peak = wide.reduce(Max, &dim, keep);
            peak.abs().eq(f64::INFINITY).then(0, peak)
        });
        ((wide - kept).exp().reduce(Sum, &dim, keepdim).log() + peak).to(input.float_dtype())
    }
    composite softmax(input, dim: Option<i64>, dtype: Option<DType>; _stacklevel: Ignored) {
        input.to(dtype).exponentiated(dim, |_, weights, total| weights * total.apply(F::Reciprocal, []))
    }
    composite log_softmax(input, dim: Option<i64>, dtype: Option<DType>; _stacklevel: Ignored) {
        input.to(dtype).exponentiated(dim, |shifted, _, total| shifted - total.log())
    }
    composite softmin(input, dim: Option<i64>; dtype: Option<DType>, _stacklevel: Ignored) {
        (-input).softmax(dim, dtype, Ignored)
    }

    composite norm(input, p: f64 = 2, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        let (input, wide) = (input.to(dtype), input.to(dtype).widened());
        let size = if p == 2.0 { wide } else { wide.abs() };
        let norm = match p {
            f64::INFINITY => size.reduce(Max, &dim, keepdim),
            f64::NEG_INFINITY => size.reduce(Min, &dim, keepdim),
            0.0 => size.to(DType::Bool).sum(dim, keepdim, Some(wide.dtype())),
            _ => size.power(p).reduce(Sum, &dim, keepdim).power(p.recip()),
        };
        norm.to(input.float_dtype())
    }
    composite linalg_vector_norm(x, ord: f64 = 2, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        x.norm(ord, dim, keepdim, dtype)
    }
    /// Without `ord`, the Frobenius norm.
    composite linalg_matrix_norm(
        input, ord: Option<f64>, dim: Dims = [-2, -1], keepdim: bool; dtype: Option<DType>
    ) {
        let [rows, columns] = dim[..] else { return input.require(false, "a matrix has two dimensions") };
        let Some(ord) = ord else { return input.norm(2.0, dim, keepdim, dtype) };
        input.require(ord.abs() == 1.0 || ord.is_infinite(), "`ord` must be \"fro\", 1, -1, inf or -inf");
        let sums = input.norm(1.0, vec![if ord.is_infinite() { columns } else { rows }], true, dtype);
        if ord > 0.0 { sums.reduce(Max, &dim, keepdim).relu() } else { sums.reduce(Min, &dim, keepdim) }
    }
    composite linalg_norm(input, ord: Option<f64>, dim: Dims, keepdim: bool; dtype: Option<DType>) {
        let dim = if dim.is_empty() { (0..input.rank()).collect() } else { dim };
        match ord {
            Some(_) if dim.len() > 1 => input.linalg_matrix_norm(ord, dim, keepdim, dtype),
            _ => input.norm(ord.unwrap_or(2.0), dim, keepdim, dtype),
        }
    }
    composite dist(input, other, p: f64 = 2) { (input - other).norm(p, Vec::new(), false, None) }
    composite cdist(x1, x2, p: f64 = 2, _compute_mode: Ignored) {
        (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, vec![-1], false, None)
    }
    composite pairwise_distance(x1, x2, p: f64 = 2, eps = 1e-6, keepdim: bool) {
        (x1 - x2 + eps).norm(p, vec![-1], keepdim, None)
    }
    composite normalize(input, p: f64 = 2, dim: Dims = 1, eps = 1e-12) {
        input / input.norm(p, dim, true, None).at_least(eps)
    }
    composite cosine_similarity(x1, x2, dim: i64 = 1, eps = 1e-8) {
        let both = Array::broadcast_tensors(vec![x1, x2]);
        (both[0].normalize(2.0, vec![dim], eps) * both[1].normalize(2.0, vec![dim], eps)).total(dim)
    }
    composite renorm(input, p: f64, dim: i64, maxnorm) {
        let others = (0..input.rank()).filter(|&other| other != input.dim(dim)).collect();
        let norms = input.norm(p, others, true, None);
        input * norms.gt(maxnorm).then(maxnorm / (norms + 1e-7), 1.0)
    }
}

impl Array<'_> {
    fn truth(self, kind: Reduction, dims: Option<Dims>, keep: bool) -> Self {
        // Unlike other reductions, these take an empty list as no dimension.
        let reduced = if dims == Some(Vec::new()) {
            self.to(DType::Bool)
        } else {
            self.reduce(kind, &dims.unwrap_or_default(), keep)
        };
        reduced.to(if self.dtype() == DType::U8 { DType::U8 } else { DType::Bool })
    }

    /// Whether this holds in every lane, as a number.
    fn everywhere(self) -> Self {
        let all = self.reduce(All, &[], false);
        self.build(|b| b.truth(all.operand))
    }

    fn position_of(self, kind: Reduction, dim: Option<i64>, keep: bool) -> Self {
        match dim {
            Some(dim) => self.pair(|b, block| b.extreme(kind, block, dim, keep))[1],
            None => {
                self.flat().position_of(kind, Some(0), false).with_rank(if keep { self.rank() } else { 0 })
            }
        }
    }

    pub fn average(self, dims: &[i64], keep: bool) -> Self {
        self.map(|b, wide| b.average(wide, Along { dims, keep }, Operand::Int(0)))
    }

    /// The variance, or its `root`, and the mean.
    pub fn spread(self, dims: &[i64], keep: bool, correction: Self, root: bool) -> [Self; 2] {
        let (wide, correction) = (self.widened(), self.build(|b| b.item(correction.operand, DType::F64)));
        let centred = wide - wide.average(dims, true);
        let variance = (centred * centred)
            .map(|b, squares| b.average(squares, Along { dims, keep }, correction.operand));
        [if root { variance.sqrt() } else { variance }, wide.average(dims, keep)]
            .map(|each| each.to(self.float_dtype()))
    }

    /// Gives `finish` the lanes less their maximum, the exponentials of those, and their sum.
    fn exponentiated(self, dim: Option<i64>, finish: impl FnOnce(Self, Self, Self) -> Self) -> Self {
        let (wide, dim) = (self.widened(), dim.unwrap_or((!matches!(self.rank(), 0 | 1 | 3)).into()));
        let shifted = wide - wide.reduce(Max, &[dim], true);
        let weights = shifted.exp();
        finish(shifted, weights, weights.reduce(Sum, &[dim], true)).to(self.float_dtype())
    }
}
