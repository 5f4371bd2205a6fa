//! Helion pads every slice to a power of two, so its kernels add `x[t, :]` to a block whose length is
//! `next_power_of_2` of the slice's. Where the two meet, the longer one gives its first lanes. So does a
//! tile of that size, when it covers the slice's length in one step.

use super::masks::Mask;
use crate::builder::{Block, Builder, Operand};
use crate::{Axis, Result};

impl Builder {
    /// The right-aligned dimensions of `axes` whose length is that in `others` rounded up, with the latter.
    fn rounded_dims(&self, axes: &[Axis], others: &[Axis]) -> Vec<(usize, Axis)> {
        let is_rounded = |&(dim, other): &(usize, Axis)| {
            let exact = self.example_length(other).filter(|_| self.is_slice(other));
            let Some((long, exact)) = self.static_lanes(axes[dim]).map(i128::from).zip(exact) else {
                return false;
            };
            let is_padded = || match self.running_tile(axes[dim]) {
                Some(tile) => self.tiles[tile].range == [Operand::Int(0), Operand::Int(exact)],
                None => self.options.rounded_lengths && axes[dim].fixed().is_some(),
            };
            long.count_ones() == 1 && long / 2 < exact && exact < long && is_padded()
        };
        let pairs = (0..axes.len()).rev().zip(others.iter().rev().copied());
        pairs.filter(is_rounded).collect()
    }

    /// `block` without the lanes that rounding added to the lengths of `exact`.
    pub(crate) fn trim(&mut self, mut block: Block, exact: &[Axis]) -> Result<Block> {
        for (dim, axis) in self.rounded_dims(&self.axes_of(block.value), exact) {
            let axis = self.settle(axis);
            let first = self.progression(Operand::Int(0), 1, axis);
            block = self.take(block, dim, first.into())?;
        }
        Ok(block)
    }

    /// `block` with the rounded lengths of `rounded`. The added lanes are invalid.
    pub(crate) fn extend(&mut self, mut block: Block, rounded: &[Axis]) -> Result<Block> {
        if self.rank(block) != rounded.len() || !self.options.rounded_lengths {
            return Ok(block);
        }
        for (dim, axis) in self.rounded_dims(rounded, &self.axes_of(block.value)) {
            let axis = self.settle(axis);
            let length = self.length(axis);
            let mask = Mask { value: self.prefix_mask(rounded[dim], length), dims: vec![0] };
            let (positions, zero) = (self.progression(Operand::Int(0), 1, rounded[dim]), Operand::Int(0));
            let zero = self.convert(zero, self.dtype_of(positions));
            let positions = self.choose(mask.value, positions, zero);
            let positions = self.padded(positions, [mask]);
            block = self.take(block, dim, positions)?;
        }
        Ok(block)
    }
}
