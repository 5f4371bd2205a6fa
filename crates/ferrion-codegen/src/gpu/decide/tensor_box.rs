//! Accesses that the tensor memory accelerator can make: boxes of a tensor. It cuts them off at the tensor's edges,
//! and leaves any other mask to the threads. The limits are those of `cuTensorMapEncodeTiled`.

use super::Context;
use crate::gpu::TensorMap;
use crate::gpu::layout::{SharedLayout, VECTOR_BYTES};
use ferrion_ir::{BinaryOp, CompareOp, DType, Inst, Op, Size, Value};
use ferrion_opt::analysis::{Affine, lesser_of, size_multiple};

const MOST_DIMS: usize = 5;
const MOST_SIDE_BITS: usize = 8;

/// One dimension of the map.
#[derive(Clone, Debug)]
pub struct BoxDim {
    /// The coordinate of the block's first element.
    pub origin: Affine,
    /// The block's dimension that runs along it.
    pub along: Option<usize>,
    /// Whether the map alone keeps out an origin that 32 bits may not hold, and any at all if `size` is 0.
    pub may_be_wide: bool,
    pub may_be_empty: bool,
    pub size: Size,
    pub stride: Size,
}

/// What a mask asks of an index.
#[derive(Clone, Copy, PartialEq)]
enum Limit {
    NotNegative,
    /// Below a size that is known to be above 0.
    Below(Size),
    BelowAny(Size),
}

#[derive(Clone, Debug)]
pub struct TensorBox {
    /// Innermost first.
    pub dims: Vec<BoxDim>,
    pub map: TensorMap,
    /// The block's bits that one copy covers.
    pub covered: u32,
    /// The access's mask, if the copies do not heed it.
    pub mask: Option<Value>,
}

/// The lesser of two sizes, if that is known.
fn lesser(first: Option<Size>, second: Size) -> Option<Size> {
    match (first.unwrap_or(second), second) {
        (Size::Const(a), Size::Const(b)) => Some(Size::Const(a.min(b))),
        (a, b) => (a == b).then_some(a),
    }
}

impl Context<'_> {
    /// The dimensions of a map whose edges stand for the mask of the access `inst`, which is dense along `inner`.
    pub fn box_dims(&self, inst: Inst, inner: usize) -> Option<Vec<BoxDim>> {
        self.dims_of_map(inst, inner, false)
    }

    /// A map that `ignores_mask` covers the whole tensor, which keeps any box from reaching outside it.
    fn dims_of_map(&self, inst: Inst, inner: usize, ignores_mask: bool) -> Option<Vec<BoxDim>> {
        let access = self.op(inst).access()?;
        (access.base.is_none() && !self.kernel.multicast.contains(&access.tensor)).then_some(())?;
        let tensor = &self.kernel.tensors[access.tensor];
        let (shape, element_bytes) = (self.shape(self.accessed(inst)), tensor.dtype.bytes());
        let is_aligned = |multiple: u64| multiple.saturating_mul(element_bytes.into()) >= VECTOR_BYTES.into();
        let mut limits = Vec::new();
        if let Some(mask) = access.mask.filter(|_| !ignores_mask) {
            self.limits(inst, mask, &mut limits)?;
        }
        let mut dims = Vec::new();
        for ((&index, &size), &stride) in access.indices.iter().zip(&tensor.sizes).zip(&tensor.strides) {
            let affine = self.indices[index].affine.as_ref()?;
            let along = affine.steps.iter().position(|&step| step != 0);
            if affine.steps.iter().map(|step| step.unsigned_abs()).sum::<u64>() > 1
                || affine.steps.contains(&-1)
            {
                return None;
            }
            let own: Vec<Limit> =
                limits.extract_if(.., |(limited, _)| limited == affine).map(|x| x.1).collect();
            // A load finds zeros anywhere outside the map, but a store must start within it.
            let is_load = matches!(self.op(inst), Op::Load(_));
            let mut end = None;
            for &limit in &own {
                match limit {
                    Limit::NotNegative if is_load => {}
                    Limit::BelowAny(limit) if is_load && limit == size => end = lesser(end, limit)?.into(),
                    Limit::Below(limit) => end = lesser(end, limit)?.into(),
                    _ => return None,
                }
            }
            let (low, high) = self.indices[index].range;
            let dim = BoxDim {
                origin: affine.origin(),
                along,
                may_be_wide: (ignores_mask || !own.is_empty())
                    && (i32::try_from(low).is_err() || i32::try_from(high).is_err()),
                may_be_empty: own.contains(&Limit::BelowAny(size))
                    || (ignores_mask && size.constant().is_none()),
                size: end.unwrap_or(size),
                stride,
            };
            if along == Some(inner) {
                let starts_well = is_aligned(self.indices[index].dims[inner].start_multiple);
                (stride == Size::Const(1) && starts_well).then_some(())?;
                dims.insert(0, dim);
            } else if size != Size::Const(1) || along.is_some() || !own.is_empty() {
                (stride != Size::Const(0) && is_aligned(size_multiple(self.kernel, stride))).then_some(())?;
                dims.push(dim);
            }
        }
        let is_run_once =
            |d: usize| shape.mask(d) == 0 || dims.iter().filter(|dim| dim.along == Some(d)).count() == 1;
        let is_countable = |dim: &BoxDim| match dim.size {
            Size::Const(size) => (1..=i32::MAX.into()).contains(&size),
            Size::Param(size) => self.kernel.scalars[size].dtype == DType::I32 || !tensor.wide,
        };
        let possible = limits.is_empty()
            && tensor.alignment >= VECTOR_BYTES
            && (1..=MOST_DIMS).contains(&dims.len())
            && (0..shape.rank()).all(is_run_once)
            && dims.iter().all(is_countable);
        possible.then_some(dims)
    }

    /// The copies that make the access `inst` to or from `layout`, each of at most `row_bits` bits of rows.
    pub fn tensor_box(&self, inst: Inst, layout: &SharedLayout, row_bits: usize) -> Option<TensorBox> {
        let access = self.op(inst).access().filter(|_| layout.width >= VECTOR_BYTES)?;
        let (dims, mask) = match self.box_dims(inst, layout.inner) {
            Some(dims) => (dims, None),
            None => (self.dims_of_map(inst, layout.inner, true)?, access.mask),
        };
        let (shape, dtype) = (self.shape(self.accessed(inst)), self.kernel.tensors[access.tensor].dtype);
        let element_bytes = dtype.bytes();
        let mut covered = 0;
        let mut side = |dim: &BoxDim| {
            let most = match dim.along {
                Some(d) if d == layout.inner && layout.outer.is_none() && layout.swizzle_bytes() == 0 => {
                    MOST_SIDE_BITS
                }
                Some(d) if d == layout.inner => (layout.width / element_bytes).ilog2() as usize,
                along if along == layout.outer => row_bits.min(MOST_SIDE_BITS),
                _ => 0,
            };
            let bases = dim.along.map(|d| shape.bases(d)).unwrap_or_default();
            covered |= bases.iter().take(most).sum::<u32>();
            1 << bases.len().min(most)
        };
        let map = TensorMap {
            tensor: access.tensor,
            element_bytes,
            sum: matches!(self.op(inst), Op::Atomic { .. }).then_some(dtype),
            sizes: dims.iter().map(|dim| dim.size).collect(),
            strides: dims[1..].iter().map(|dim| dim.stride).collect(),
            box_sizes: dims.iter().map(&mut side).collect(),
            swizzle_bytes: layout.swizzle_bytes(),
        };
        // Each copy must start where the swizzle's pattern does.
        let starts_well = element_bytes << covered.count_ones() >= 8 * layout.width;
        starts_well.then_some(TensorBox { dims, map, covered, mask })
    }

    /// Splits `mask` into limits on affine indices, which the host must know.
    fn limits(&self, inst: Inst, mask: Value, limits: &mut Vec<(Affine, Limit)>) -> Option<()> {
        let first = limits.len();
        match self.kernel.op(mask)? {
            Op::Binary(BinaryOp::And, a, b) => {
                self.limits(inst, *a, limits)?;
                self.limits(inst, *b, limits)?;
            }
            Op::View { source, dims } => {
                self.limits(inst, *source, limits)?;
                for (index, _) in &mut limits[first..] {
                    index.steps = dims.iter().map(|dim| dim.map_or(0, |dim| index.steps[dim])).collect();
                }
            }
            Op::Compare(CompareOp::Lt, index, limit) => {
                let size =
                    self.positive_size(inst, *limit).or_else(|| self.binding_end(inst, *index, *limit));
                let limit = size.map(Limit::Below).or_else(|| self.size(*limit).map(Limit::BelowAny))?;
                limits.push((self.indices[*index].affine.clone()?, limit));
            }
            Op::Compare(CompareOp::Ge, index, least) if self.indices[*least].constant() == Some(0) => {
                limits.push((self.indices[*index].affine.clone()?, Limit::NotNegative));
            }
            _ => return None,
        }
        Some(())
    }

    /// For the tile `index` of a loop that ends at `limit`, the lesser of a size and of an end that no tile
    /// straddles: that size. A causal loop over a ragged length is one.
    fn binding_end(&self, inst: Inst, index: Value, limit: Value) -> Option<Size> {
        let (end, _) = self.root_of(limit);
        let [a, b] = lesser_of(self.kernel, end)?;
        let counter = self.loops_around(inst).into_iter().find_map(|around| match *self.op(around) {
            Op::For { end: own, step, body, .. } if own == end && self.indices[step].range.0 > 0 => {
                Some(self.kernel.regions[body].params[0])
            }
            _ => None,
        })?;
        let affine = self.indices[index].affine.as_ref()?;
        let offset =
            affine.add_scaled(&Affine::of_scalar(counter), -1).filter(|offset| offset.terms.is_empty())?;
        let reach = offset.spread(&self.kernel.ty(index).lengths()).1 + i128::from(offset.constant);
        let is_whole =
            |end: Value| reach < self.indices[counter].multiple.min(self.indices[end].multiple).into();
        [(a, b), (b, a)]
            .into_iter()
            .find_map(|(whole, size)| self.positive_size(inst, size).filter(|_| is_whole(whole)))
    }

    /// The constant or the parameter that is in every lane of `value`.
    fn size(&self, value: Value) -> Option<Size> {
        let affine = self.indices[value]
            .affine
            .as_ref()
            .filter(|affine| affine.steps.iter().all(|&step| step == 0))?;
        let Some((&term, &coefficient)) = affine.terms.first_key_value() else {
            return Some(Size::Const(affine.constant));
        };
        let &Op::Param(scalar) = self.kernel.op(term)? else { return None };
        (coefficient == 1 && affine.constant == 0 && affine.terms.len() == 1).then_some(Size::Param(scalar))
    }

    /// `limit` as a size, if it is a positive constant, or the end of a loop from 0 that is running at `inst`.
    fn positive_size(&self, inst: Inst, limit: Value) -> Option<Size> {
        self.size(limit).filter(|&size| {
            let ends_loop = |&around: &Inst| {
                matches!(*self.op(around), Op::For { begin, end, step, .. }
                    if self.size(end) == Some(size) && self.indices[begin].range.0 >= 0 && self.indices[step].range.0 > 0)
            };
            match size {
                Size::Const(size) => size > 0,
                Size::Param(scalar) => {
                    self.choices.positive.contains(&scalar) || self.loops_around(inst).iter().any(ends_loop)
                }
            }
        })
    }
}
