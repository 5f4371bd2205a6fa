//! Making blocks, and viewing them with their dimensions moved, added or removed.

use crate::builder::{Block, Builder, Function, Operand};
use crate::{Axis, BinaryOp, CompareOp, DType, Result};

impl Builder {
    pub(crate) fn axes_for(&mut self, shape: &[Operand]) -> Result<Vec<Axis>> {
        shape.iter().map(|&length| self.axis(length)).collect()
    }

    /// As `torch.full`; without a dtype, the fill decides.
    pub fn full(&mut self, shape: &[Operand], fill: Operand, dtype: Option<DType>) -> Result<Block> {
        let axes = self.axes_for(shape)?;
        let fill = self.to(fill, dtype.unwrap_or_else(|| self.default_dtype(fill)));
        let units = self.axes_of(fill.value).into_iter().take_while(|&axis| self.is_unit(axis)).count();
        let fill = self.drop_dims(fill, &(0..units).collect::<Vec<_>>());
        self.fit(fill, &axes, "the fill value does not fit the shape")
    }

    /// As `torch.full_like`.
    pub fn full_like(&mut self, like: Block, fill: Operand, dtype: Option<DType>) -> Result<Block> {
        let fill = self.to(fill, dtype.unwrap_or(self.dtype(like)));
        let filled = self.fit(fill, &self.axes_of(like.value), "the fill value does not fit the shape")?;
        Ok(self.derived(filled.value, &[like]))
    }

    /// As `torch.arange`. The start may be a run-time value if the length simplifies. Without a dtype,
    /// integers take the index dtype.
    pub fn arange(
        &mut self,
        start: Operand,
        stop: Operand,
        step: Operand,
        dtype: Option<DType>,
    ) -> Result<Block> {
        let mut bounds = [start, stop, step];
        for bound in &mut bounds {
            *bound = self.item(*bound, self.dtype(*bound))?;
        }
        let [start, stop, step] = bounds;
        let span = self.apply(Function::Sub, &[stop, start])?;
        if self.specialize(step).is_some_and(|step| step == Operand::Int(0) || step == Operand::Float(0.0)) {
            return Err(self.misuse("the step of arange cannot be 0"));
        }
        if !self.weak_dtype(&bounds).is_float() {
            let step = self.require_int(step, "the step of arange")?;
            let positions = self.window(start, stop, step)?.ok_or_else(|| self.length_varies())?;
            return Ok(self.to(positions, dtype.unwrap_or(self.dtype(positions))));
        }
        let steps = self.apply(Function::Div, &[span, step])?;
        let steps = self.apply(Function::Ceil, &[steps])?;
        let count = self.item(steps, DType::I64)?;
        let count = self.integer(BinaryOp::Max, count, Operand::Int(0));
        let axis = self.axis(count)?;
        let iota = self.iota(DType::I32, axis);
        let values =
            [self.cast(iota, DType::F64), self.convert(start, DType::F64), self.convert(step, DType::F64)];
        let positions = self.formula(values, |[iota, start, step]| start + iota * step);
        Ok(self.to(Block::from(positions), dtype.unwrap_or_else(|| self.default_float())))
    }

    /// Dimension `d` of the result is dimension `order[d]` of the block.
    pub fn permute(&mut self, block: Block, order: &[i64]) -> Result<Block> {
        let rank = self.rank(block);
        if order.len() != rank {
            return Err(self.misuse(format!("{order:?} is not a permutation of {rank} dimensions")));
        }
        let order = self.dims(order, rank)?;
        Ok(self.reorder(block, &order))
    }

    pub(crate) fn reorder(&mut self, block: Block, order: &[usize]) -> Block {
        let own = self.axes_of(block.value);
        let axes: Vec<Axis> = order.iter().map(|&dim| own[dim]).collect();
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &dim)| places[dim] = place);
        self.spread_block(block, &places, &axes)
    }

    pub fn transpose(&mut self, block: Block, a: i64, b: i64) -> Result<Block> {
        let rank = self.rank(block);
        let mut order: Vec<usize> = (0..rank.max(1)).collect();
        order.swap(self.dim(a, rank.max(1))?, self.dim(b, rank.max(1))?);
        Ok(self.reorder(block, &order[..rank]))
    }

    pub fn unsqueeze(&mut self, block: Block, dim: i64) -> Result<Block> {
        let dim = self.dim(dim, self.rank(block) + 1)?;
        Ok(self.insert_axis(block, dim, Axis::UNIT))
    }

    /// Repeats the block along a new dimension.
    pub(crate) fn insert_axis(&mut self, block: Block, dim: usize, axis: Axis) -> Block {
        let mut axes = self.axes_of(block.value);
        let places: Vec<usize> = (0..axes.len()).map(|own| own + usize::from(own >= dim)).collect();
        axes.insert(dim, axis);
        self.spread_block(block, &places, &axes)
    }

    /// Drops those of `dims`, or of all dimensions, that have length 1.
    pub fn squeeze(&mut self, block: Block, dims: Option<&[i64]>) -> Result<Block> {
        let axes = self.axes_of(block.value);
        let mut dims =
            dims.map_or(Ok((0..axes.len()).collect()), |dims| self.dims(dims, axes.len().max(1)))?;
        dims.retain(|&dim| dim < axes.len() && self.is_unit(axes[dim]));
        Ok(self.drop_dims(block, &dims))
    }

    /// As `torch.tril`, or `torch.triu` if `upper`.
    pub fn triangle(&mut self, block: Block, diagonal: Operand, upper: bool) -> Result<Block> {
        let axes = self.axes_of(block.value);
        let dtype = self.options.index_dtype;
        let [rows, columns] =
            [self.dim(-2, axes.len())?, axes.len() - 1].map(|dim| self.positions(dtype, &axes, dim));
        let diagonal = self.loop_bound(diagonal)?;
        let diagonal = self.convert(diagonal, dtype);
        let edge = self.binary(BinaryOp::Add, rows, diagonal);
        let kept = self.compare(if upper { CompareOp::Ge } else { CompareOp::Le }, columns, edge);
        let zero = self.int(self.dtype(block), 0);
        Ok(Block { value: self.choose(kept, block.value, zero), ..block })
    }
}
