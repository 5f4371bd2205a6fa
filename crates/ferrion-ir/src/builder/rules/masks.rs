//! Which lanes of a block are valid.
//!
//! Most masks belong to an axis: a tile axis has one while its loop runs, a dynamic slice axis always. When
//! a reshape or a slice takes such an axis apart, its mask moves to the block as [`Padding`], and follows
//! the block through later operations.

use crate::builder::{Block, Builder, Operand};
use crate::{Axis, BinaryOp, CompareOp, DType, ErrorKind, Number, Op, Result, UnaryOp, Value};

/// How many instructions are looked through to show that invalid lanes are already 0.
const ZERO_SEARCH: u32 = 64;
/// How many instructions a mask may have, if it is to be computed again after a loop.
const MASK_SIZE: u32 = 1024;

/// A `Bool` block whose dimension `d` walks dimension `dims[d]` of the block that it masks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mask {
    pub value: Value,
    pub dims: Vec<usize>,
}

impl Mask {
    pub fn moved(&self, place: impl Fn(usize) -> usize) -> Mask {
        Mask { value: self.value, dims: self.dims.iter().map(|&dim| place(dim)).collect() }
    }

    /// A mask with all the axes of its block.
    pub fn whole(value: Value, rank: usize) -> Mask {
        Mask { value, dims: (0..rank).collect() }
    }

    pub fn touches(&self, dims: &[usize]) -> bool {
        self.dims.iter().any(|dim| dims.contains(dim))
    }
}

/// A list of masks, kept by the builder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Padding(usize);

impl Padding {
    pub const NONE: Padding = Padding(0);
}

impl Builder {
    /// The masks that a block carries, without those of loops that have ended.
    pub(crate) fn padding(&self, block: Block) -> Vec<Mask> {
        self.paddings[block.padding.0]
            .iter()
            .filter(|mask| self.depth(mask.value).is_some())
            .cloned()
            .collect()
    }

    pub(crate) fn padded(&mut self, value: Value, masks: impl IntoIterator<Item = Mask>) -> Block {
        let masks = distinct(masks);
        if masks.is_empty() {
            return value.into();
        }
        self.paddings.push(masks);
        Block { value, padding: Padding(self.paddings.len() - 1) }
    }

    /// `value`, invalid wherever one of `sources` is. They have its axes, or none.
    pub(crate) fn derived(&mut self, value: Value, sources: &[Block]) -> Block {
        let masks: Vec<_> = sources.iter().flat_map(|&source| self.padding(source)).collect();
        self.padded(value, masks)
    }

    /// The result of a loop that has just ended. It keeps the padding of `initial` and of `last`, its value
    /// at the end of the body, as far as that does not vary from turn to turn.
    pub(crate) fn carried_out(&mut self, value: Value, initial: Block, last: Block) -> Block {
        let mut masks = self.padding(initial);
        for mask in self.paddings[last.padding.0].clone() {
            masks.extend(self.recompute(mask.value, &mut { MASK_SIZE }).map(|value| Mask { value, ..mask }));
        }
        self.padded(value, masks)
    }

    /// What a carried block becomes at the end of a turn: `next`, but `old` in the lanes that are invalid in this
    /// turn of the innermost loop, if that is a tile loop.
    pub(crate) fn where_valid(&mut self, next: Block, old: Value) -> Value {
        let (depth, axes) = (self.scopes.len() - 1, self.axes_of(next.value));
        let own = self.running_tiles().next().filter(|&tile| self.tiles[tile].scope.0 == depth);
        let Some((axis, Some(valid))) = own.map(|tile| (self.tiles[tile].axis, self.tiles[tile].mask)) else {
            return next.value;
        };
        let mut masks = self.padding(next);
        masks.retain(|mask| self.depends_on(mask.value, &|value| (value == valid).then_some(true)));
        let dims = (0..axes.len()).filter(|&dim| axes[dim] == axis);
        masks.extend(dims.filter_map(|dim| self.place_mask(valid, &axes, dim).ok()));
        if let Some(&Op::Binary(BinaryOp::Add, a, b)) = self.kernel.op(next.value)
            && (a == old || b == old)
        {
            masks.retain(|mask| {
                !self.is_zero_outside(if a == old { b } else { a }, mask, &mut { ZERO_SEARCH })
            });
        }
        self.conjunction(&masks, &axes).map_or(next.value, |valid| self.choose(valid, next.value, old))
    }

    /// As `spread`, with the padding.
    pub(crate) fn spread_block(&mut self, block: Block, places: &[usize], axes: &[Axis]) -> Block {
        let value = self.spread(block.value, places, axes);
        let mut masks = self.padding(block);
        // A tile axis that becomes the fixed axis of its length leaves its mask behind.
        for (dim, axis) in self.axes_of(block.value).into_iter().enumerate() {
            if axis != self.canonical(axes[places[dim]]) && !self.is_jagged(axis) {
                masks.extend(self.axis_mask(axis).map(|value| Mask { value, dims: vec![dim] }));
            }
        }
        self.padded(value, masks.iter().map(|mask| mask.moved(|dim| places[dim])))
    }

    /// The block without the dimensions `dropped`, each of which has one lane.
    pub(crate) fn drop_dims(&mut self, block: Block, dropped: &[usize]) -> Block {
        let without = |this: &mut Self, value: Value, dims: &[usize]| {
            let axes = this.axes_of(value);
            let kept: Vec<usize> = (0..dims.len()).filter(|&at| !dropped.contains(&dims[at])).collect();
            let axes: Vec<Axis> = kept.iter().map(|&at| axes[at]).collect();
            let value = this.view(value, kept.iter().copied().map(Some).collect(), &axes);
            Mask { value, dims: kept.iter().map(|&at| shifted(dims[at], dropped)).collect() }
        };
        let value = without(self, block.value, &(0..self.rank(block)).collect::<Vec<_>>()).value;
        let masks = self.padding(block);
        let masks: Vec<_> = masks.iter().map(|mask| without(self, mask.value, &mask.dims)).collect();
        self.padded(value, masks)
    }

    /// `iota < length`.
    pub(crate) fn prefix_mask(&mut self, axis: Axis, length: Operand) -> Value {
        let dtype = self.position_dtype(&[length]);
        let (iota, length) = (self.iota(dtype, axis), self.convert(length, dtype));
        self.compare(CompareOp::Lt, iota, length)
    }

    /// The mask of an axis. That of a jagged axis also has its parents' axes, before its own.
    fn axis_mask(&mut self, axis: Axis) -> Option<Value> {
        match self.bound(axis) {
            Some(length) => {
                let mask = self.prefix_mask(axis, length);
                self.axis_masks.insert(mask);
                Some(mask)
            }
            None => self.running_tile(axis).and_then(|tile| self.tiles[tile].mask),
        }
    }

    /// Places the mask of dimension `dim` in a block with these axes.
    pub(crate) fn place_mask(&self, value: Value, axes: &[Axis], dim: usize) -> Result<Mask> {
        let own = self.axes_of(value);
        let mut dims = Vec::new();
        for &parent in &own[..own.len() - 1] {
            let free = |at: &usize| *at != dim && !dims.contains(at) && self.canonical(axes[*at]) == parent;
            dims.push((0..axes.len()).find(free).ok_or_else(|| {
                let cause = format!(
                    "a block of shape {} has a jagged axis without its parent {}",
                    self.describe(axes),
                    self.describe(&[parent])
                );
                let remedy = "Index with both tiles, as in `x[starts[:, None] + jagged.index[None, :]]`.";
                self.error(ErrorKind::InvalidJaggedTileUsage, cause, remedy)
            })?);
        }
        dims.push(dim);
        Ok(Mask { value, dims })
    }

    pub(crate) fn dim_mask(&mut self, axes: &[Axis], dim: usize) -> Result<Option<Mask>> {
        self.axis_mask(axes[dim]).map(|value| self.place_mask(value, axes, dim)).transpose()
    }

    /// Every mask of `block` that depends on one of `dims`.
    pub(crate) fn masks_along(&mut self, block: Block, dims: &[usize]) -> Result<Vec<Mask>> {
        let axes = self.axes_of(block.value);
        let mut masks = Vec::new();
        for dim in 0..axes.len() {
            if dims.contains(&dim) {
                masks.extend(self.dim_mask(&axes, dim)?);
            } else if self.is_jagged(axes[dim]) {
                masks.extend(self.dim_mask(&axes, dim).ok().flatten());
            }
        }
        masks.extend(self.padding(block));
        masks.retain(|mask| mask.touches(dims));
        Ok(distinct(masks))
    }

    /// Which lanes of `block` are valid; `None` if all are. A jagged axis without its parent has no mask.
    pub(crate) fn valid_lanes(&mut self, block: Block) -> Option<Value> {
        let axes = self.axes_of(block.value);
        let masks = (0..axes.len()).filter_map(|dim| self.dim_mask(&axes, dim).ok()?).collect();
        self.conjunction(&[masks, self.padding(block)].concat(), &axes)
    }

    /// Where all the masks hold, in a block with these axes.
    pub(crate) fn conjunction(&mut self, masks: &[Mask], axes: &[Axis]) -> Option<Value> {
        let spread: Vec<Value> = masks.iter().map(|mask| self.spread(mask.value, &mask.dims, axes)).collect();
        spread.into_iter().reduce(|all, next| self.binary(BinaryOp::And, all, next))
    }

    /// `value`, with `fill` wherever one of the masks is false.
    pub(crate) fn fill_invalid(&mut self, value: Value, masks: &[Mask], fill: Value) -> Value {
        let fills_zero = self.kernel.constant(fill).is_some_and(|number| number.bits() == 0);
        let needed = |mask: &&Mask| !fills_zero || !self.is_zero_outside(value, mask, &mut { ZERO_SEARCH });
        let needed: Vec<Mask> = masks.iter().filter(needed).cloned().collect();
        let Some(valid) = self.conjunction(&needed, &self.axes_of(value)) else { return value };
        let filled = self.choose(valid, value, fill);
        if fills_zero {
            self.zeroed.insert(filled, needed);
        }
        filled
    }

    fn is_zero_outside(&self, value: Value, mask: &Mask, fuel: &mut u32) -> bool {
        use {BinaryOp as B, UnaryOp as U};
        if self.zeroed.get(&value).is_some_and(|masks| masks.contains(mask)) {
            return true;
        }
        let Some(op) = self.kernel.op(value).filter(|_| *fuel > 0) else { return false };
        *fuel -= 1;
        let mut zero = |value: Value| self.is_zero_outside(value, mask, fuel);
        let finite = |value: Value| {
            let constant = self.kernel.constant(value).map(Number::as_float);
            !self.dtype_of(value).is_float() || constant.is_some_and(f64::is_finite)
        };
        match *op {
            Op::Const(number) => !number.as_bool(),
            Op::Cast(a) | Op::Detach(a) | Op::Unary(U::Neg | U::Abs | U::Sqrt | U::Tanh | U::Round, a) => {
                zero(a)
            }
            Op::Binary(B::Mul | B::And, a, b) if finite(a) || finite(b) => {
                finite(b) && zero(a) || finite(a) && zero(b)
            }
            Op::Binary(B::Add | B::Sub | B::Mul | B::Min | B::Max | B::Or | B::Xor, a, b)
            | Op::Select { on_true: a, on_false: b, .. } => zero(a) && zero(b),
            Op::Binary(B::Shl | B::Shr, a, _) => zero(a),
            Op::View { source, ref dims } => match mask.dims.iter().map(|&dim| dims[dim]).collect() {
                Some(dims) => self.is_zero_outside(source, &Mask { value: mask.value, dims }, fuel),
                None => self.kernel.constant(source).is_some_and(|number| !number.as_bool()),
            },
            _ => false,
        }
    }

    /// The padding of a block that is left when `dims` are reduced away. A lane is valid if any that went
    /// into it was.
    pub(crate) fn reduced_padding(&mut self, block: Block, dims: &[usize]) -> Vec<Mask> {
        let mut masks = self.padding(block);
        masks.retain(|mask| mask.dims.iter().any(|dim| !dims.contains(dim)));
        for mask in &mut masks {
            while let Some(at) = mask.dims.iter().position(|dim| dims.contains(dim)) {
                mask.value = self.fold(BinaryOp::Or, mask.value, at);
                mask.dims.remove(at);
            }
            *mask = mask.moved(|dim| shifted(dim, dims));
        }
        masks
    }

    /// How many lanes of an axis are valid, if they are its first ones in every row.
    pub(crate) fn valid_count(&mut self, axis: Axis) -> Operand {
        match self.running_tile(axis).map(|tile| (self.tiles[tile].end, self.tiles[tile].begin)) {
            Some((end, begin)) => self.integer(BinaryOp::Sub, end, begin),
            None => self.length(axis),
        }
    }

    /// How many valid lanes go into each result of a reduction along `dims`: a scalar, or a block with the
    /// result's axes.
    pub(crate) fn count_along(&mut self, block: Block, dims: &[usize], dtype: DType) -> Result<Value> {
        let axes = self.axes_of(block.value);
        if dims.iter().any(|&dim| self.is_jagged(axes[dim])) {
            let remedy = "Sum over the jagged tile, and divide by the lengths after the loop.";
            let cause = "a mean or a variance over a jagged axis would cover only one tile of each row";
            return Err(self.error(ErrorKind::InvalidJaggedTileUsage, cause, remedy));
        }
        let masks = self.masks_along(block, dims)?;
        let irregular = self.padding(block).iter().any(|mask| mask.touches(dims))
            || masks.iter().any(|mask| mask.dims.len() > 1);
        if irregular && let Some(valid) = self.conjunction(&masks, &axes) {
            let ones = self.cast(valid, self.options.index_dtype);
            let count = self.fold_all(BinaryOp::Add, ones, dims);
            return Ok(self.cast(count, dtype));
        }
        let mut count = Operand::Int(1);
        for &dim in dims {
            let valid = self.valid_count(axes[dim]);
            count = self.integer(BinaryOp::Mul, count, valid);
        }
        Ok(self.convert(count, dtype))
    }
}

/// The number that `dim` has once the dimensions `removed` are gone.
pub(crate) fn shifted(dim: usize, removed: &[usize]) -> usize {
    dim - removed.iter().filter(|&&other| other < dim).count()
}

pub(crate) fn distinct(masks: impl IntoIterator<Item = Mask>) -> Vec<Mask> {
    let mut found = Vec::new();
    for mask in masks {
        if !found.contains(&mask) {
            found.push(mask);
        }
    }
    found
}
