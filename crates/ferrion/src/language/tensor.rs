//! A kernel's tensors, and their subscripts.

use super::trace::{Trace, current, foreign, step};
use super::{Block, Tile};
use ferrion_ir::builder::{self, Accessed};
use ferrion_ir::{AtomicOp, DType, Error, ErrorKind, MemoryOrder, Result};
use std::ops::{Range, RangeFull};

/// One item, or a tuple of up to six, each of which converts to `T`.
pub trait Items<T> {
    /// The items, in order.
    fn items(self) -> Vec<T>;
}

macro_rules! tuples {
    ($(($($type:ident $value:ident),*))*) => {$(
        impl<T, $($type: Into<T>),*> Items<T> for ($($type,)*) {
            fn items(self) -> Vec<T> {
                let ($($value,)*) = self;
                vec![$($value.into()),*]
            }
        }
    )*};
}

tuples!(() (A a) (A a, B b) (A a, B b, C c) (A a, B b, C c, D d) (A a, B b, C c, D d, E e) (A a, B b, C c, D d, E e, F f));

macro_rules! singles {
    ($($type:ty),*) => {$(
        impl<T: From<$type>> Items<T> for $type {
            fn items(self) -> Vec<T> {
                vec![self.into()]
            }
        }
    )*};
}

singles!(i32, usize, Block, Tile, super::BlockSize, RangeFull, Range<usize>);

/// In a subscript, a new dimension of length 1.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

#[derive(Clone, Copy, Debug)]
enum Kind {
    At(Block),
    Tile(Tile),
    Slice(Option<(usize, usize)>),
    NewAxis,
}

/// One item of a subscript: a [`Tile`], `..`, a range, an integer, a [`Block`] of integers or [`NewAxis`].
#[derive(Clone, Copy, Debug)]
pub struct Index(Kind);

macro_rules! indices {
    ($($type:ty: |$value:pat_param| $kind:expr;)*) => {$(
        impl From<$type> for Index {
            fn from($value: $type) -> Self {
                Index($kind)
            }
        }
    )*};
}

indices! {
    i32: |at| Kind::At(at.into());
    usize: |at| Kind::At(at.into());
    Block: |at| Kind::At(at);
    Tile: |tile| Kind::Tile(tile);
    RangeFull: |_| Kind::Slice(None);
    Range<usize>: |range| Kind::Slice(Some((range.start, range.end)));
    NewAxis: |_| Kind::NewAxis;
}

/// A tensor parameter. Its sizes and dtype are known when the kernel is traced.
#[derive(Clone, Copy, Debug)]
pub struct Tensor(usize);

impl Tensor {
    pub(crate) fn parameter(index: usize) -> Tensor {
        Tensor(index)
    }

    /// The length of a dimension.
    #[track_caller]
    pub fn size(self, dim: usize) -> usize {
        let size = step(|trace| {
            let sizes = &trace.tensors.get(self.0).ok_or_else(foreign)?.0.sizes;
            let cause = || format!("a tensor of rank {} has no dimension {dim}", sizes.len());
            sizes.get(dim).copied().ok_or_else(|| Error::new(ErrorKind::RankMismatch, cause()))
        });
        size.unwrap_or(1) as usize
    }

    /// The type of its elements.
    #[track_caller]
    pub fn dtype(self) -> DType {
        current(|trace| trace.tensors.get(self.0).map_or(DType::F32, |(tensor, _)| tensor.dtype))
    }

    /// The elements at `subscript`, with 0 in the lanes past the end of a tile.
    #[track_caller]
    pub fn load(self, subscript: impl Items<Index>) -> Block {
        self.load_masked(subscript.items(), None)
    }

    /// As [`Tensor::load`], with 0 also where `mask` is false.
    #[track_caller]
    pub fn load_where(self, subscript: impl Items<Index>, mask: Block) -> Block {
        self.load_masked(subscript.items(), Some(mask))
    }

    /// Writes `value`, converted to the tensor's dtype.
    #[track_caller]
    pub fn store(self, subscript: impl Items<Index>, value: impl Into<Block>) {
        self.store_masked(subscript.items(), value.into(), None);
    }

    /// As [`Tensor::store`], only where `mask` is true.
    #[track_caller]
    pub fn store_where(self, subscript: impl Items<Index>, value: impl Into<Block>, mask: Block) {
        self.store_masked(subscript.items(), value.into(), Some(mask));
    }

    /// Adds `value` atomically, and gives the old elements.
    #[track_caller]
    pub fn atomic_add(self, subscript: impl Items<Index>, value: impl Into<Block>) -> Block {
        let (subscript, value) = (subscript.items(), value.into());
        Block::or_lost(step(|trace| {
            let ((memory, subscript), value) = (self.access(trace, &subscript, true)?, trace.operand(value)?);
            let old = trace.builder()?.atomic(
                AtomicOp::Add,
                memory,
                &subscript,
                (value, None),
                MemoryOrder::Relaxed,
            )?;
            trace.wrap(old)
        }))
    }

    #[track_caller]
    fn load_masked(self, subscript: Vec<Index>, mask: Option<Block>) -> Block {
        Block::or_lost(step(|trace| {
            let (memory, subscript) = self.access(trace, &subscript, false)?;
            let mask = mask.map(|mask| trace.operand(mask)).transpose()?;
            let loaded = trace.builder()?.load(memory, &subscript, mask)?;
            trace.wrap(loaded)
        }))
    }

    #[track_caller]
    fn store_masked(self, subscript: Vec<Index>, value: Block, mask: Option<Block>) {
        step(|trace| {
            let ((memory, subscript), value) = (self.access(trace, &subscript, true)?, trace.operand(value)?);
            let mask = mask.map(|mask| trace.operand(mask)).transpose()?;
            trace.builder()?.store(memory, &subscript, value, mask)
        });
    }

    fn access(
        self,
        trace: &mut Trace,
        subscript: &[Index],
        is_written: bool,
    ) -> Result<(Accessed, Vec<builder::Index>)> {
        let memory = trace.tensor(self.0, is_written)?.into();
        let bound = |at: usize| Some(builder::Operand::Int(at as i128));
        let convert = |index: &Index| {
            Ok(match index.0 {
                Kind::At(block) => builder::Index::At(trace.operand(block)?),
                Kind::Tile(tile) => builder::Index::Tile(trace.tile(tile)?),
                Kind::Slice(None) => builder::Index::ALL,
                Kind::Slice(Some((start, stop))) => {
                    builder::Index::Slice { start: bound(start), stop: bound(stop), step: None }
                }
                Kind::NewAxis => builder::Index::NewAxis,
            })
        };
        Ok((memory, subscript.iter().map(convert).collect::<Result<_>>()?))
    }
}
