//! Buffers in which a gradient is summed, and the kernel that moves them into it.

use super::writes::{Mode, atomic, commit, restricted};
use crate::derive::emit::{Block, Emitter, all, values, widened};
use crate::derive::nest::Cursor;
use crate::derive::pool::Pool;
use crate::derive::sizes;
use ferrion_ir::program::Expr;
use ferrion_ir::{
    Access, AtomicOp, Axis, BinaryOp, DType, GridDim, Kernel, Op, Size, Step, SymbolDef, Tensor, Type,
    UnaryOp,
};

/// The name of the scalar that is false in the first run of a kernel that adds in fixed point.
pub const SECOND_RUN: &str = "second_run";

/// A word of a fixed-point sum has so many bits below the greatest term's first, and so room for 2^27 terms.
const WORD: f64 = (1u64 << 35) as f64;
/// What a term of `-inf` adds to the first word of an infinite sum. One of `inf` adds 1.
const NEGATIVE: f64 = (1u64 << 32) as f64;
const LARGEST_BLOCK: u64 = 1 << 20;

#[derive(Clone, PartialEq)]
pub enum Kind {
    /// In `F32`, for a narrow gradient that many additions would round too often. The sum is multiplied by this.
    Wide(f64),
    /// With a first dimension for this many programs.
    Parts(Expr),
    /// In fixed point, where the order of additions does not matter. The kernel runs twice: first it finds each
    /// element's greatest term, and then it adds the terms as integers in units of that.
    Exact,
}

#[derive(Clone)]
pub struct Staging {
    pub kind: Kind,
    pub key: usize,
    /// In fixed point: the bits of the greatest terms, and then one word of the sum for each 32 bits of the float.
    pub tensors: Vec<Tensor>,
    dtype: DType,
}

fn bits_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::I64 } else { DType::I32 }
}

/// The dimensions of a tensor, the innermost first.
fn inner_first(pool: &Pool, tensor: Tensor) -> Vec<usize> {
    let strides = &pool.tensors[tensor].strides;
    let mut order = Vec::from_iter((0..strides.len()).rev());
    order.sort_by_key(|&dim| pool.example_of(strides[dim]));
    order
}

/// The power of two that a greatest term lies in, from its bits.
fn unit(bits: Block<'_>, dtype: DType) -> Block<'_> {
    let least = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let [exponent, least] =
        [f64::INFINITY, least].map(|number| bits.e.constant(dtype, number).bitcast(bits.dtype()));
    (bits & exponent).max(least).bitcast(dtype)
}

impl Staging {
    pub fn new(pool: &mut Pool, shadow: Tensor, kind: Kind, key: usize, zeroed: Expr) -> Staging {
        let (param, mut order) = (pool.tensors[shadow].clone(), inner_first(pool, shadow));
        let (dtype, mut lengths) = (
            widened(param.dtype),
            Vec::from_iter(sizes::distinct_sizes(&param).into_iter().map(sizes::of_size)),
        );
        let mut dtypes = vec![dtype];
        match &kind {
            Kind::Wide(_) => {}
            Kind::Parts(count) => {
                lengths.insert(0, count.clone());
                order = order.into_iter().map(|dim| dim + 1).chain([0]).collect();
            }
            Kind::Exact => {
                dtypes = [vec![bits_dtype(dtype)], vec![DType::I64; dtype.bytes() as usize / 4]].concat()
            }
        }
        let add = |dtype| {
            let tensor =
                pool.scratch(format!("{}_sum", param.name), dtype, lengths.clone(), Some(order.clone()));
            pool.zero_if(tensor, zeroed.clone());
            tensor
        };
        Staging { kind, key, tensors: dtypes.into_iter().map(add).collect(), dtype }
    }

    pub fn add_exactly<'e>(&self, access: &Access, value: Block<'e>, is_second: Block<'e>) {
        let to = |at: usize, when: Block<'e>| Access {
            tensor: self.tensors[at],
            ..restricted(access, when, value)
        };
        let bits = value.unary(UnaryOp::Abs).bitcast(bits_dtype(self.dtype));
        atomic(AtomicOp::Max, to(0, !is_second), bits);
        let unit = unit(value.e.append(Op::Load(to(0, is_second)), vec![bits.ty()])[0], self.dtype);
        let infinite = value
            .like(1.0)
            .or_else(value.gt(0.0), NEGATIVE)
            .masked([value.unary(UnaryOp::Abs).equals(f64::INFINITY)]);
        let mut rest = (value / unit * WORD).or_else(unit.is_finite(), infinite);
        for at in 1..self.tensors.len() {
            let whole = rest.unary(UnaryOp::Round);
            atomic(AtomicOp::Add, to(at, is_second), whole.cast(DType::I64));
            rest = (rest - whole) * WORD;
        }
    }

    /// The sums at the elements that `access` names in a block with these axes.
    fn total<'e>(&self, e: &'e Emitter, pool: &mut Pool, access: &Access, axes: &[Axis]) -> Block<'e> {
        let load = |at: usize, dtype| {
            e.pure(Op::Load(Access { tensor: self.tensors[at], ..access.clone() }), Type::new(dtype, axes))
        };
        match &self.kind {
            Kind::Wide(factor) => load(0, self.dtype) * *factor,
            Kind::Exact => {
                let (bits, first) = (load(0, bits_dtype(self.dtype)), load(1, DType::I64));
                let words = (1..self.tensors.len()).rev().map(|at| load(at, DType::I64).cast(self.dtype));
                let sum = words.fold(e.constant(self.dtype, 0.0), |lower, word| (lower + word) / WORD)
                    * unit(bits, self.dtype);
                let greatest = bits.bitcast(self.dtype);
                let [positive, negative] =
                    [first.modulo(NEGATIVE), first.floor_div(NEGATIVE)].map(|it| it.differs(0.0));
                let infinite = greatest.or_else(positive | !negative, 0.0) - greatest.or_else(negative, 0.0);
                sum.or_else(greatest.is_finite(), infinite)
            }
            Kind::Parts(count) => {
                let (size, ty) = (pool.size(count.clone()), Type::new(self.dtype, axes));
                let (axis, bounds) = tile(e, pool, size);
                e.repeat(bounds, &[e.zeros(&ty)], |index, sum| {
                    let (cursor, axes) =
                        (Cursor { index, bounds, axis: Some(axis) }, [&[axis], axes].concat());
                    let [part, valid] =
                        [cursor.position(), cursor.mask()].map(|it| it.map(|it| it.along(0, &axes)));
                    let spread = |&value| e.block(value).repeated(0, axis);
                    let indices =
                        values(&Vec::from_iter(part.into_iter().chain(access.indices.iter().map(spread))));
                    let mask = all(valid.into_iter().chain(access.mask.iter().map(spread))).map(Block::id);
                    let parts = Op::Load(Access { tensor: self.tensors[0], indices, mask, base: None });
                    vec![sum[0] + e.pure(parts, Type::new(self.dtype, axes)).reduce(BinaryOp::Add, 0)]
                })[0]
            }
        }
    }
}

/// A new tuned tile over `0..end`, and its bounds.
fn tile<'e>(e: &'e Emitter, pool: &Pool, end: Size) -> (Axis, [Block<'e>; 3]) {
    let (extent, dtype) = (Some(pool.example_of(end).max(1) as u64), pool.index_dtype());
    let site = e.kernel().symbols.len() as u32;
    let axis = Axis::Symbol(e.kernel_mut().symbols.push(SymbolDef::Tuned {
        site,
        min: 1,
        max: LARGEST_BLOCK,
        extent,
    }));
    (axis, [e.constant(dtype, 0.0), pool.value(e, end, dtype), e.length(axis, dtype)])
}

/// The kernel that writes the totals of some buffers to each of some gradients, which have one shape.
pub fn gather(like: &Kernel, pool: &mut Pool, outputs: &[(Tensor, Mode, Vec<Staging>)]) -> Kernel {
    let (e, lengths) = (Emitter::new(like), sizes::distinct_sizes(&pool.tensors[outputs[0].0]));
    e.kernel_mut().symbols.clear();
    e.kernel_mut().grid.clear();
    let walked = Vec::from_iter(
        inner_first(pool, outputs[0].0).into_iter().rev().filter(|&dim| lengths[dim] != Size::Const(1)),
    );
    let cursors = Vec::from_iter(walked.iter().enumerate().map(|(at, &dim)| {
        let (axis, bounds) = tile(&e, pool, lengths[dim]);
        e.kernel_mut().grid.push(GridDim {
            begin: Size::Const(0),
            end: lengths[dim],
            step: Step::Tile(axis),
        });
        Cursor::of_grid(&e, at, bounds, Some(axis))
    }));
    let axes = Vec::from_iter(cursors.iter().filter_map(|cursor| cursor.axis));
    let index = |dim: usize| {
        let own = walked
            .iter()
            .position(|&own| own == dim)
            .and_then(|at| Some(cursors[at].position()?.along(at, &axes)));
        own.unwrap_or(e.constant(DType::I32, 0.0).splat(&axes)).value
    };
    let mask =
        all(cursors.iter().enumerate().filter_map(|(at, cursor)| Some(cursor.mask()?.along(at, &axes))));
    for (tensor, mode, stagings) in outputs {
        let access = Access {
            tensor: *tensor,
            indices: (0..lengths.len()).map(index).collect(),
            mask: mask.map(Block::id),
            base: None,
        };
        let total = Vec::from_iter(stagings.iter().map(|it| it.total(&e, pool, &access, &axes)))
            .into_iter()
            .reduce(|a, b| a + b);
        total.into_iter().for_each(|total| commit(*mode, access.clone(), total, pool));
    }
    e.finish()
}
