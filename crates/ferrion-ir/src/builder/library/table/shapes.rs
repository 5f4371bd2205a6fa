//! Making blocks, and views, reshapes and repetitions.

use super::{Array, Dims, Ignored, Shape};
use crate::builder::Operand;
use crate::{DType, ErrorKind};

library! {
    fn full(size: Shape, fill_value, dtype: Option<DType>) {
        fill_value.build(|b| b.full(&size, fill_value.operand, dtype))
    }
    fn full_like(input, fill_value, dtype: Option<DType>) {
        input.map(|b, like| b.full_like(like, fill_value.operand, dtype))
    }
    fn fill(input, value) { input.full_like(value, None) }
    /// Integers have the index dtype.
    fn hl_arange(start, end, step, dtype: Option<DType>) {
        start.build(|b| b.arange(start.operand, end.operand, step.operand, dtype))
    }
    fn arange(start, end, step, dtype: Option<DType>) {
        let block = start.hl_arange(end, step, dtype);
        if dtype.is_some() || block.dtype().is_float() { block } else { block.to(DType::I64) }
    }
    fn linspace(start, end, steps: i64, dtype: Option<DType>) {
        let lanes = start.require(steps >= 0, "`linspace` takes no negative `steps`").like(0).up_to(steps);
        let points = start + lanes.to(DType::F64) * ((end - start) / (steps - 1).max(1));
        points.to(dtype.unwrap_or_else(|| start.like(0.0).dtype()))
    }
    fn eye(n, m: Option<Self>, dtype: Option<DType>) {
        let [rows, columns] = [n, m.unwrap_or(n)].map(|length| n.like(0).up_to(length));
        rows.unsqueeze(1).eq(columns.unsqueeze(0)).to(dtype.unwrap_or_else(|| n.like(0.0).dtype()))
    }
    fn one_hot(tensor, num_classes = -1) {
        if num_classes.lt(0).is_seen() {
            let cause = "without `num_classes`, the shape of `one_hot` depends on data";
            return tensor.refuse(ErrorKind::DataDependentOutputShape, cause, "Pass `num_classes`.");
        }
        let classes = tensor.like(0).up_to(num_classes);
        tensor.checked(classes.count(0), "one_hot").unsqueeze(-1).eq(classes).to(DType::I64)
    }

    fn view_dtype(input, dtype: DType) { input.map(|b, block| b.reinterpret(block, dtype)) }
    fn reshape(input, shape: Shape) { input.map(|b, block| b.reshape(block, &shape)) }
    fn flatten(input, start_dim: i64 = 0, end_dim: i64 = -1) {
        input.map(|b, block| b.flatten(block, start_dim, end_dim))
    }
    fn unflatten(input, dim: i64, sizes: Shape) {
        let size = |own| if own == input.dim(dim) { sizes.clone() } else { vec![input.size(own).operand] };
        input.reshape((0..input.rank().max(1)).flat_map(size).collect())
    }
    fn permute(input, dims: Dims) { input.map(|b, block| b.permute(block, &dims)) }
    fn transpose(input, dim0: i64, dim1: i64) { input.map(|b, block| b.transpose(block, dim0, dim1)) }
    fn swapaxes(input, axis0: i64, axis1: i64) { input.transpose(axis0, axis1) }
    fn adjoint(input) { input.transpose(-2, -1) }
    fn t(input) {
        if input.rank() > 2 {
            let cause = format!("`t` takes at most 2 dimensions, not {}", input.rank());
            input.refuse(ErrorKind::RankMismatch, cause, "Use `transpose`.");
        }
        input.transpose(0, -1)
    }
    fn movedim(input, source: Dims, destination: Dims) {
        input.require(source.len() == destination.len(), "`movedim` needs one destination for each source");
        let [sources, places] = [source, destination].map(|dims| dims.into_iter().map(|dim| input.dim(dim)));
        let mut moves: Vec<_> = places.zip(sources).collect();
        moves.sort_unstable();
        let mut order: Dims = (0..input.rank()).filter(|dim| moves.iter().all(|m| m.1 != *dim)).collect();
        for (to, from) in moves {
            order.insert((to as usize).min(order.len()), from);
        }
        input.permute(order)
    }
    fn unsqueeze(input, dim: i64) { input.map(|b, block| b.unsqueeze(block, dim)) }
    fn squeeze(input, dim: Option<Dims>) { input.map(|b, block| b.squeeze(block, dim.as_deref())) }
    fn expand(input, size: Shape) { input.map(|b, block| b.expand(block, &size)) }
    fn broadcast_tensors(tensors: Vec<Self>) -> Vec<Self> {
        let blocks: Vec<_> = tensors.iter().map(|each| each.block()).collect();
        let blocks = tensors[0].attempt(|b| b.broadcast(&blocks)).unwrap_or(blocks);
        blocks.into_iter().map(|block| tensors[0].like(block)).collect()
    }
    fn meshgrid(tensors: Vec<Self>; indexing: &str = "ij") -> Vec<Self> {
        let rank = tensors.len() as i64;
        let swaps = tensors[0].choose("indexing", indexing, &[("ij", false), ("xy", rank > 1)]);
        let place = |dim: i64| if swaps && dim < 2 { 1 - dim } else { dim };
        let laid = (0..).zip(tensors).map(|(dim, each)| each.flat().laid_along(place(dim), rank));
        Array::broadcast_tensors(laid.collect())
    }
    fn atleast_1d(input) { input.with_rank(1) }
    fn atleast_2d(input) { input.with_rank(2) }
    fn atleast_3d(input) { if input.rank() < 3 { input.with_rank(2).unsqueeze(-1) } else { input } }
    fn repeat(input, repeats: Shape) {
        let block = input.with_rank(repeats.len() as i64);
        let dims = block.rank() - repeats.len() as i64..;
        dims.zip(repeats).fold(block, |block, (dim, count)| block.repeated(dim, input.like(count), false))
    }
    fn repeat_interleave(input, repeats, dim: Option<i64>; _output_size: Ignored) {
        if repeats.is_block() {
            let cause = "with a block of counts, the shape of `repeat_interleave` depends on data";
            return input.refuse(ErrorKind::DataDependentOutputShape, cause, "Pass one constant count.");
        }
        let block = if dim.is_none() { input.flat() } else { input };
        block.repeated(block.dim(dim.unwrap_or(0)), repeats, true)
    }
}

impl Array<'_> {
    pub fn flat(self) -> Self {
        self.flatten(0, -1)
    }

    pub fn moved(self, source: i64, destination: i64) -> Self {
        self.movedim(vec![source], vec![destination])
    }

    /// Without a dimension of length 1, unless it is to be kept.
    pub fn dropped(self, dim: i64, keep: bool) -> Self {
        if keep { self } else { self.squeeze(Some(vec![dim])) }
    }

    /// Repeats a dimension as a whole, or each of its lanes in place.
    pub fn repeated(self, dim: i64, count: Self, each_lane: bool) -> Self {
        let new = dim + i64::from(each_lane);
        let sizes = (0..=self.rank()).map(|own| if own == new { count.operand } else { Operand::Int(-1) });
        match count.operand {
            Operand::Int(0) => self.slice(dim, None, Some(0)),
            Operand::Int(1) => self,
            _ => self.unsqueeze(new).expand(sizes.collect()).flatten(dim, dim + 1),
        }
    }
}
