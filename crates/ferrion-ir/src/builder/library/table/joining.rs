//! Joining blocks, and cutting them into pieces.

use super::{Array, Shape};
use crate::ErrorKind;
use crate::builder::{Index, Operand};

library! {
    fn stack(tensors: Vec<Self>, dim: i64 = 0) {
        let blocks: Vec<_> = tensors.iter().map(|each| each.block()).collect();
        tensors[0].build(|b| b.stack(&blocks, dim))
    }
    fn cat(tensors: Vec<Self>, dim: i64 = 0) {
        let blocks: Vec<_> = tensors.iter().map(|each| each.block()).collect();
        tensors[0].build(|b| b.cat(&blocks, dim))
    }
    fn hstack(tensors: Vec<Self>) {
        Array::cat(tensors.iter().map(|each| each.atleast_1d()).collect(), (tensors[0].rank() > 1).into())
    }
    fn vstack(tensors: Vec<Self>) { Array::cat(tensors.into_iter().map(Array::atleast_2d).collect(), 0) }
    fn dstack(tensors: Vec<Self>) { Array::cat(tensors.into_iter().map(Array::atleast_3d).collect(), 2) }
    fn column_stack(tensors: Vec<Self>) {
        let upright = |each: Self| if each.rank() > 1 { each } else { each.flat().unsqueeze(1) };
        Array::cat(tensors.into_iter().map(upright).collect(), 1)
    }

    fn chunk(input, chunks: i64, dim: i64 = 0) -> Vec<Self> {
        let block = input.block();
        let parts = input.attempt(|b| b.chunk(block, chunks.max(0) as u64, dim)).unwrap_or_default();
        parts.into_iter().map(|part| input.like(part)).collect()
    }
    fn select(input, dim: i64, index) { input.subscript(dim, Index::At(index.operand)) }
    fn unbind(input, dim: i64 = 0) -> Vec<Self> {
        input.steps(0..input.length(dim)).map(|at| input.select(dim, input.like(at))).collect()
    }
    fn narrow(input, dim: i64, start, length) {
        let may_wrap = start.is_block() || start.lt(0).is_seen();
        let start = if may_wrap { start.counted_in(input.count(dim)) } else { start };
        if start.is_block() {
            return input.index_select(dim, start + start.like(0).up_to(length));
        }
        if (start + length).gt(input.size(dim)).is_seen() || start.lt(0).is_seen() || length.lt(0).is_seen() {
            input.refuse(ErrorKind::InvalidIndexingType, "`narrow` leaves its dimension", "");
        }
        input.between(dim, Some(start.operand), Some((start + length).operand))
    }
    fn split(input, split_size: i64, dim: i64 = 0) -> Vec<Self> {
        let total = input.require(split_size > 0, "`split` needs a positive size").length(dim);
        let part = |at| input.slice(dim, Some(at * split_size), Some((at + 1) * split_size));
        input.steps(0..(total + split_size - 1) / split_size.max(1)).map(part).collect()
    }
    fn split_with_sizes(input, split_sizes: Shape, dim: i64 = 0) -> Vec<Self> {
        let total = split_sizes.iter().fold(input.like(0), |sum, &size| sum + size);
        if total.ne(input.size(dim)).constant() == true.into() {
            let cause = format!("the sizes of `split` do not add up to the length of dimension {dim}");
            input.refuse(ErrorKind::ShapeMismatch, cause, "");
        }
        let mut end = input.like(0);
        let part = |size| {
            let start = end;
            end = start + size;
            input.narrow(dim, start, input.like(size))
        };
        split_sizes.into_iter().map(part).collect()
    }
    fn tensor_split(input, sections: i64, dim: i64 = 0) -> Vec<Self> {
        let total = input.require(sections > 0, "`tensor_split` needs at least one section").length(dim);
        let cut = |part: i64| Some(part * (total / sections) + part.min(total % sections));
        input.steps(0..sections).map(|part| input.slice(dim, cut(part), cut(part + 1))).collect()
    }
    fn tensor_split_indices(input, indices: Shape, dim: i64 = 0) -> Vec<Self> {
        let cut = |at: usize| indices.get(at).copied();
        (0..=indices.len()).map(|at| input.between(dim, at.checked_sub(1).and_then(cut), cut(at))).collect()
    }
}

impl Array<'_> {
    fn between(self, dim: i64, start: Option<Operand>, stop: Option<Operand>) -> Self {
        self.subscript(dim, Index::Slice { start, stop, step: None })
    }

    /// A position in `count` elements, of which a negative one counts from the end.
    pub fn counted_in(self, count: Self) -> Self {
        let (is_negative, wrapped) = (self.lt(0), self + count);
        self.build(|b| b.select(is_negative.operand, wrapped.operand, self.operand))
    }
}
