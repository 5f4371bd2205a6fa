//! Picking lanes from blocks and joining blocks: subscripts, gathers, `stack` and `cat`.

use crate::builder::core::axes::Monomial;
use crate::builder::core::lane::Lane;
use crate::builder::rules::masks::Mask;
use crate::builder::rules::promote::{promote, widened};
use crate::builder::{Block, Builder, Index, Operand};
use crate::{Axis, BinaryOp, CompareOp, DType, ErrorKind, Op, Result, Type, Value};

/// A longer row of 32-bit words may not fit a GPU's shared memory.
const LONG_ROW: i128 = 1 << 15;
const FEW_PICKS: u64 = 8;
/// How many instructions an index is looked through.
const SEARCH_DEPTH: u32 = 8;

impl Builder {
    /// `block[subscript]`. Each item acts on its own dimension.
    pub fn subscript(&mut self, block: Block, subscript: &[Index]) -> Result<Block> {
        let (mut block, mut dim) = (block, 0);
        let is_ranked = |index: &&Index| matches!(index, Index::At(operand) if self.rank(*operand) > 0);
        if subscript.iter().filter(is_ranked).count() > 1 {
            let cause = "a block takes at most one index block in a subscript";
            return Err(self.error(ErrorKind::InvalidIndexingType, cause, "Use `torch.gather`."));
        }
        for index in self.complete(subscript, self.rank(block))? {
            let after = self.rank(block) - dim - usize::from(index != Index::NewAxis);
            block = match index {
                Index::NewAxis => self.insert_axis(block, dim, Axis::UNIT),
                Index::ALL | Index::Ellipsis => block,
                Index::Tile(tile) => self.subscript_by_tile(block, dim, tile)?,
                Index::At(at) => self.subscript_at(block, dim, at)?,
                Index::Slice { start, stop, step } => {
                    self.subscript_by_slice(block, dim, [start, stop, step])?
                }
            };
            dim = self.rank(block) - after;
        }
        Ok(block)
    }

    /// A negative position counts from the last valid lane.
    fn subscript_at(&mut self, block: Block, dim: usize, at: Operand) -> Result<Block> {
        let axis = self.axes_of(block.value)[dim];
        let length = self.subscripted_length(block, dim, at.value().is_none())?;
        let mut positions = self.index_block(at, length)?;
        self.check_position(at, positions.value, length)?;
        // Positions are left as they are where possible, since the back ends read their pattern.
        let may_be_negative = match at {
            Operand::Block(block) => !self.is_natural(block.value, SEARCH_DEPTH),
            _ => matches!(at, Operand::Int(..0) | Operand::Scalar(_)),
        };
        if may_be_negative {
            self.refuse_jagged(axis, at.value().is_none(), "a position from the end")?;
            let (dtype, count) = (self.dtype(positions), self.valid_extent(block, dim));
            let values = [self.convert(at, dtype), self.convert(count, dtype)];
            positions.value = self.formula(values, |[at, count]| at.lt(0).then(at + count, at));
        }
        let is_apart = self.rank(at) > 0 && !self.axes(at).contains(&axis);
        let limit = match at.block() {
            None => self.valid_count(axis),
            // A fixed pattern over all lanes, as in `v[arange(8) ^ 1]`, passes invalid ones on as such.
            Some(index) if is_apart && self.is_pattern(index.value, SEARCH_DEPTH) => length,
            Some(_) => self.valid_extent(block, dim),
        };
        if self.scalar_constant(positions.value).is_none() || self.running_tile(axis).is_some() {
            positions = self.checked_position(positions, limit, "a subscript")?;
        }
        self.take(block, dim, positions)
    }

    fn subscript_by_slice(
        &mut self,
        block: Block,
        dim: usize,
        [start, stop, step]: [Option<Operand>; 3],
    ) -> Result<Block> {
        let constant = [start, stop].into_iter().flatten().all(|bound| bound.value().is_none());
        let length = self.subscripted_length(block, dim, constant)?;
        let mut positions = self.slice(length, start, stop, step)?;
        let [before_start, before_stop] =
            [start, stop].map(|bound| bound.filter(|bound| matches!(bound, Operand::Int(..0))));
        if !constant {
            positions = self.checked_position(positions, length, "a slice")?;
        } else if before_start.or(before_stop).is_some() && self.is_short(block, dim) {
            if before_start.is_some() && stop != before_stop {
                let cause = "in a tile, a slice that starts from the end must also stop from the end";
                return Err(self.error(
                    ErrorKind::InvalidIndexingType,
                    cause,
                    "Choose lanes with `torch.where`.",
                ));
            }
            self.refuse_jagged(self.axes_of(block.value)[dim], true, "a slice from the end")?;
            // The slice was cut from all lanes. Its negative bounds count from the last valid one.
            let (count, dtype) = (self.valid_extent(block, dim), self.dtype(positions));
            let [start, stop] = [before_start, before_stop].map(|bound| bound.unwrap_or(Operand::Int(0)));
            let [start, stop, count, lanes] =
                [start, stop, count, length].map(|each| self.convert(each, dtype));
            if before_start.is_some() {
                positions.value = self
                    .formula([positions.value, start, count, lanes], |[at, start, count, lanes]| {
                        at + ((count + start).max(0) - (lanes + start).max(0))
                    });
            }
            let valid = self.formula([positions.value, stop, count], |[at, stop, count]| at.lt(count + stop));
            positions = self.padded(positions.value, [Mask::whole(valid, 1)]);
        }
        self.take(block, dim, positions)
    }

    /// Each row of a jagged axis has its own last lane.
    fn refuse_jagged(&self, axis: Axis, applies: bool, what: &str) -> Result<()> {
        if !applies || !self.is_jagged(axis) {
            return Ok(());
        }
        let cause = format!("{what} has no meaning along a jagged tile, whose rows end at different lanes");
        Err(self.error(
            ErrorKind::InvalidJaggedTileUsage,
            cause,
            "Compute positions from the lengths, and load those.",
        ))
    }

    /// One past the last valid lane along `dim`, where that is the same in every row.
    pub(crate) fn valid_extent(&mut self, block: Block, dim: usize) -> Operand {
        let axis = self.axes_of(block.value)[dim];
        let mut masks = self.padding(block);
        masks.retain(|mask| mask.dims == [dim]);
        let masks: Vec<_> = masks.iter().map(|mask| mask.moved(|_| 0)).collect();
        let count = self.valid_count(axis);
        let Some(valid) = self.conjunction(&masks, &[axis]) else { return count };
        let iota = self.iota(self.options.index_dtype, axis);
        let ends = self.formula([valid, iota], |[valid, iota]| valid.then(iota + 1, 0));
        let end = self.fold(BinaryOp::Max, ends, 0);
        self.integer(BinaryOp::Min, Operand::Scalar(end), count)
    }

    /// Whether `dim` has a constant number of lanes, of which the last may be invalid.
    pub(crate) fn is_short(&mut self, block: Block, dim: usize) -> bool {
        let axis = self.axes_of(block.value)[dim];
        self.static_lanes(axis).is_some()
            && self.bound(axis).is_none()
            && (self.running_tile(axis).is_some()
                || self.padding(block).iter().any(|mask| mask.dims == [dim]))
    }

    /// Whether `value` is plainly made of lane numbers, by operations that keep it from being negative.
    fn is_natural(&self, value: Value, depth: u32) -> bool {
        use BinaryOp::{Add, And, FloorDiv, Max, Min, Mod, Mul, Shr, Xor};
        let natural = |value| depth > 0 && self.is_natural(value, depth - 1);
        match self.kernel.op(value) {
            Some(Op::Iota | Op::Length(_)) => true,
            Some(Op::Const(number)) => number.as_int() >= 0,
            Some(&(Op::View { source, .. } | Op::Reshape(source) | Op::Cast(source))) => natural(source),
            Some(&Op::Binary(Add | Mul | FloorDiv | Min | Shr | Xor, a, b)) => natural(a) && natural(b),
            Some(&Op::Binary(Max | And, a, b)) => natural(b) || natural(a),
            Some(&Op::Binary(Mod, _, divisor)) => natural(divisor),
            _ => false,
        }
    }

    /// Whether `value` is plainly made of lane numbers and constants alone.
    fn is_pattern(&self, value: Value, depth: u32) -> bool {
        self.kernel.op(value).is_some_and(|op| {
            let is_lanewise = op.is_elementwise() || matches!(op, Op::View { .. } | Op::Reshape(_));
            matches!(op, Op::Iota | Op::Length(_) | Op::Const(_))
                || is_lanewise
                    && depth > 0
                    && op.operands().into_iter().all(|part| self.is_pattern(part, depth - 1))
        })
    }

    /// A tile indexes a whole dimension by position, and leaves its own axis as it is.
    fn subscript_by_tile(&mut self, block: Block, dim: usize, tile: crate::builder::Tile) -> Result<Block> {
        if self.axes_of(block.value)[dim] == self.tiles[tile].axis {
            return Ok(block);
        }
        let length = self.subscripted_length(block, dim, true)?;
        let positions = self.checked_position(self.tiles[tile].index.into(), length, "a subscript")?;
        self.take(block, dim, positions)
    }

    /// What a constant position means in a tuned axis would depend on the config.
    fn subscripted_length(&mut self, block: Block, dim: usize, constant: bool) -> Result<Operand> {
        let axis = self.axes_of(block.value)[dim];
        let length = self.length(axis);
        if constant && self.example(length).is_none() {
            let cause =
                format!("dimension {dim} of this block is {}, whose length varies", self.describe(&[axis]));
            let remedy =
                "Subscript it only with `:` and `None`, or load those elements from the host tensor.";
            return Err(self.error(ErrorKind::InvalidIndexingType, cause, remedy));
        }
        Ok(length)
    }

    fn check_position(&mut self, written: Operand, position: Value, length: Operand) -> Result<()> {
        let Operand::Int(written) = written else { return Ok(()) };
        let (position, length) = (self.specialize_int(self.weak(position)), self.specialize_int(length));
        match position.zip(length) {
            Some((position, length)) if !(0..length).contains(&position) => {
                let cause = format!("index {written} is out of range for a dimension of length {length}");
                Err(self.error(ErrorKind::InvalidIndexingType, cause, ""))
            }
            _ => Ok(()),
        }
    }

    /// As [`Op::Gather`]. That needs a whole row at once, so a few lanes of a long one are found by a
    /// reduction, which a back end can run in chunks.
    pub(crate) fn pick(&mut self, source: Value, dim: usize, index: Value) -> Value {
        let (row, picked, dtype) = (self.axes_of(source)[dim], self.axes_of(index), self.dtype_of(source));
        let is_few = self.static_lanes(picked[dim]).is_some_and(|lanes| lanes <= FEW_PICKS);
        if !(is_few && self.is_slice(row) && self.example_length(row) > Some(LONG_ROW)) {
            return self.emit(Op::Gather { source, dim, index }, Type::new(dtype, picked));
        }
        let (wide, last) = (widened(dtype), picked.len());
        // Floats stay floats, so that a gradient passes. Adding -0.0 changes none of them.
        let (held, join) = match wide {
            _ if wide.is_float() => (wide, BinaryOp::Add),
            _ => (if wide.bytes() == 8 { DType::I64 } else { DType::I32 }, BinaryOp::Or),
        };
        let source = self.cast(source, held);
        let (axes, mut places) = ([&picked[..], &[row]].concat(), (0..last).collect::<Vec<_>>());
        let index = self.spread(index, &places, &axes);
        places[dim] = last;
        let values =
            [self.spread(source, &places, &axes), index, self.positions(self.dtype_of(index), &axes, last)];
        let hits = self.formula(values, |[source, index, position]| index.eq(position).then(source, -0.0));
        let found = self.fold(join, hits, last);
        self.cast(found, dtype)
    }

    /// Replaces dimension `dim` by the axes of `positions`.
    pub(crate) fn take(&mut self, block: Block, dim: usize, positions: Block) -> Result<Block> {
        let (own, new) = (self.axes_of(block.value), self.axes_of(positions.value));
        let flat = self.axis_of_lanes(&self.product(&new))?;
        let flat_positions = match new.len() {
            0 => self.splat(positions.value, &[flat]),
            _ => self.relayout(positions.value, &[flat]),
        };
        let take = |b: &mut Self, value: Value, dim: usize| {
            let mut axes = b.axes_of(value);
            axes[dim] = flat;
            let index = b.spread(flat_positions, &[dim], &axes);
            let picked = b.pick(value, dim, index);
            if new.is_empty() {
                return b.drop_dims(picked.into(), &[dim]).value;
            }
            axes.splice(dim..=dim, new.iter().copied());
            b.relayout(picked, &axes)
        };

        let moved = |own: usize| if own > dim { own + new.len() - 1 } else { own };
        let mut masks = self.padding(block);
        if self.covered(own[dim]).is_none() {
            masks.extend(self.dim_mask(&own, dim)?);
        }
        for mask in &mut masks {
            let at = mask.dims.iter().position(|&own| own == dim);
            *mask = mask.moved(moved);
            if let Some(at) = at {
                mask.value = take(self, mask.value, at);
                mask.dims.splice(at..=at, dim..dim + new.len());
            }
        }
        masks.extend(self.padding(positions).iter().map(|mask| mask.moved(|own| dim + own)));
        let value = take(self, block.value, dim);
        Ok(self.padded(value, masks))
    }

    /// As `torch.gather`, without a check of the index; dimensions of length 1 also broadcast.
    pub(crate) fn gather(&mut self, source: Block, dim: i64, index: Block) -> Result<Block> {
        let (own, mut axes) = (self.axes_of(source.value), self.axes_of(index.value));
        if own.len() != axes.len() {
            let (source, index) = (self.describe(&own), self.describe(&axes));
            let cause = format!("gather needs a source and an index of one rank, not {source} and {index}");
            return Err(self.error(ErrorKind::RankMismatch, cause, ""));
        }
        let dim = self.dim(dim, own.len())?;
        let mut source = source;
        for other in (0..own.len()).filter(|&other| other != dim) {
            let shorter = matches!((axes[other], own[other]), (Axis::Fixed(a), Axis::Fixed(b)) if a < b);
            if shorter {
                let first = self.progression(Operand::Int(0), 1, axes[other]);
                source = self.take(source, other, first.into())?;
            } else {
                let met = self.meet(axes[other], own[other]);
                axes[other] = met.ok_or_else(|| self.mismatch("cannot gather", &axes, &own))?;
            }
        }
        let places: Vec<usize> = (0..own.len()).collect();
        let index = self.index_block(index.into(), Operand::Int(0))?;
        let index = self.spread_block(index, &places, &axes);
        axes[dim] = own[dim];
        let source = self.spread_block(source, &places, &axes);
        let (along, mut masks): (Vec<_>, Vec<_>) =
            self.padding(source).into_iter().partition(|mask| mask.touches(&[dim]));
        if let Some(valid) = self.conjunction(&along, &axes) {
            masks.push(Mask::whole(self.pick(valid, dim, index.value), axes.len()));
        }
        masks.extend(self.padding(index));
        let value = self.pick(source.value, dim, index.value);
        Ok(self.padded(value, masks))
    }

    /// Reverses the valid lanes of a dimension.
    pub fn flip(&mut self, block: Block, dim: i64) -> Result<Block> {
        self.shuffle(block, dim, Operand::Int(0), |[count, iota, _]| count - 1 - iota)
    }

    /// Rotates the valid lanes of a dimension.
    pub fn roll(&mut self, block: Block, dim: i64, shift: Operand) -> Result<Block> {
        let shift = self.loop_bound(shift)?;
        self.shuffle(block, dim, shift, |[count, iota, shift]| (iota - shift).binary(BinaryOp::Mod, count))
    }

    fn shuffle(
        &mut self,
        block: Block,
        dim: i64,
        shift: Operand,
        source: impl for<'a> FnOnce([Lane<'a>; 3]) -> Lane<'a>,
    ) -> Result<Block> {
        let dim = self.dim(dim, self.rank(block))?;
        let axis = self.axes_of(block.value)[dim];
        self.refuse_jagged(axis, true, "a flip or a roll")?;
        let (dtype, count) = (self.position_dtype(&[shift]), self.valid_extent(block, dim));
        let values = [self.convert(count, dtype), self.iota(dtype, axis), self.convert(shift, dtype)];
        let positions = self.formula(values, source);
        let is_padded = count != self.valid_count(axis);
        let mask = is_padded.then(|| Mask::whole(self.prefix_mask(axis, count), 1));
        let positions = self.padded(positions, mask);
        self.take(block, dim, positions)
    }

    fn promote_all(&mut self, blocks: &[Block], what: &str) -> Result<Vec<Block>> {
        let dtype = blocks.iter().map(|&block| self.dtype(block)).reduce(promote);
        let dtype = dtype.ok_or_else(|| self.misuse(format!("{what} needs at least one block")))?;
        Ok(blocks.iter().map(|&block| self.to(block, dtype)).collect())
    }

    /// As `torch.stack`; the blocks also broadcast.
    pub fn stack(&mut self, blocks: &[Block], dim: i64) -> Result<Block> {
        let blocks = self.promote_all(blocks, "stack")?;
        let blocks = self.broadcast(&blocks)?;
        let dim = self.dim(dim, self.rank(blocks[0]) + 1)?;
        let axis = Axis::Fixed(blocks.len() as u64);
        let parts: Vec<Block> = blocks.iter().map(|&block| self.insert_axis(block, dim, axis)).collect();
        let (axes, iota) = (self.axes_of(parts[0].value), self.iota(DType::I32, axis));
        let mut value = parts[parts.len() - 1].value;
        for (at, part) in parts.iter().enumerate().rev().skip(1) {
            let at = self.int(DType::I32, at as i128);
            let here = self.compare(CompareOp::Eq, iota, at);
            let here = self.spread(here, &[dim], &axes);
            value = self.choose(here, part.value, value);
        }
        Ok(self.derived(value, &parts))
    }

    /// As `torch.cat`.
    pub fn cat(&mut self, blocks: &[Block], dim: i64) -> Result<Block> {
        let mut blocks = self.promote_all(blocks, "cat")?;
        let first = self.axes_of(blocks[0].value);
        let dim = self.dim(dim, first.len())?;
        let mut shapes: Vec<Vec<Axis>> = blocks.iter().map(|block| self.axes_of(block.value)).collect();
        if let Some(other) = shapes.iter().find(|axes| axes.len() != first.len()) {
            return Err(self.mismatch("cannot concatenate", &first, other));
        }
        let lengths: Vec<Axis> =
            shapes.iter_mut().map(|axes| std::mem::replace(&mut axes[dim], Axis::UNIT)).collect();
        let (mut axes, _) = self.common_axes(&shapes)?;
        let places: Vec<usize> = (0..axes.len()).collect();
        for (block, &length) in blocks.iter_mut().zip(&lengths) {
            axes[dim] = self.settle(length);
            *block = self.spread_block(*block, &places, &axes);
        }
        let is_empty = |block: &Block| self.bound(self.axes_of(block.value)[dim]) == Some(Operand::Int(0));
        let filled: Vec<Block> = blocks.iter().copied().filter(|block| !is_empty(block)).collect();
        match filled[..] {
            [] => Ok(blocks[0]),
            [only] => Ok(only),
            _ => self.cat_aligned(&filled, dim),
        }
    }

    fn cat_aligned(&mut self, blocks: &[Block], dim: usize) -> Result<Block> {
        let lengths: Vec<Axis> = blocks.iter().map(|block| self.axes_of(block.value)[dim]).collect();
        let lanes = |axis: Axis| self.resolved(&self.monomial(axis));
        let total = lengths[1..].iter().try_fold(lanes(lengths[0]), |sum, &axis| sum.plus(&lanes(axis)));
        let total: Monomial = total.ok_or_else(|| {
            let cause =
                format!("the lengths {} do not add up to a product of block sizes", self.describe(&lengths));
            self.error(ErrorKind::ShapeMismatch, cause, "Store the parts separately.")
        })?;
        let mut axes = self.axes_of(blocks[0].value);
        axes[dim] = self.axis_of_lanes(&total)?;

        let dtype = self.options.index_dtype;
        let (iota, mut offset) = (self.iota(dtype, axes[dim]), self.int(dtype, 0));
        let (mut value, mut valid, mut masked) = (None, self.int(DType::Bool, 1), false);
        for (&block, &length) in blocks.iter().zip(&lengths) {
            let count = self.lane_count(length);
            let inside = self.formula([iota, offset, count], |[iota, offset, count]| {
                (iota - offset).max(0).min(count - 1)
            });
            let part = self.take(block, dim, inside.into())?;
            let reached = self.compare(CompareOp::Ge, iota, offset);
            let reached = self.spread(reached, &[dim], &axes);
            value = Some(value.map_or(part.value, |before| self.choose(reached, part.value, before)));
            let own = self.conjunction(&self.padding(part), &axes);
            masked |= own.is_some();
            let own = own.unwrap_or_else(|| self.int(DType::Bool, 1));
            valid = self.choose(reached, own, valid);
            offset = self.binary(BinaryOp::Add, offset, count);
        }
        let mask = masked.then(|| Mask::whole(valid, axes.len()));
        Ok(self.padded(value.unwrap_or(blocks[0].value), mask))
    }

    /// As `torch.chunk`. A tile axis must divide evenly.
    pub fn chunk(&mut self, block: Block, chunks: u64, dim: i64) -> Result<Vec<Block>> {
        let dim = self.dim(dim, self.rank(block))?;
        if chunks == 0 {
            return Err(self.misuse("chunk needs a positive number of chunks"));
        }
        let axis = self.settle(self.axes_of(block.value)[dim]);
        let lengths = match self.static_lanes(axis) {
            Some(total) => {
                let size = total.div_ceil(chunks);
                (0..total.div_ceil(size)).map(|at| Axis::Fixed(size.min(total - at * size))).collect()
            }
            None => {
                let part = self.monomial(axis).over(&Monomial::whole(chunks));
                let part =
                    part.ok_or_else(|| self.misuse(format!("cannot cut this block into {chunks} chunks")))?;
                vec![self.axis_of_lanes(&part)?; chunks.min(crate::builder::MAX_INSTRUCTIONS as u64) as usize]
            }
        };
        let mut offset = Operand::Int(0);
        let cut = |part: Axis| {
            self.check()?;
            let (positions, length) = (self.progression(offset, 1, part), self.length(part));
            offset = self.integer(BinaryOp::Add, offset, length);
            self.take(block, dim, positions.into())
        };
        lengths.into_iter().map(cut).collect()
    }
}
