//! Broadcasting. Operands align on the right, as in PyTorch; one that does not fit there is placed by the
//! identity of its axes, so `x[i, j] + b[i]` adds `b` down the rows.

use crate::builder::{Block, Builder, Operand};
use crate::{Axis, Result};

impl Builder {
    /// The axis that both broadcast to.
    pub(crate) fn meet(&mut self, a: Axis, b: Axis) -> Option<Axis> {
        if !self.matches(a, b) {
            // A dynamic length of 1 broadcasts only for as long as it stays 1.
            for axis in [a, b] {
                if self.covered(axis).is_some() && self.matches(axis, Axis::UNIT) {
                    self.settle(axis);
                }
            }
        }
        match (self.is_unit(a), self.is_unit(b)) {
            (true, true) if a == Axis::UNIT => Some(b),
            (_, true) => Some(a),
            (true, false) => Some(b),
            (false, false) => self.unify(a, b),
        }
    }

    /// The dimension of `target` on which each of `axes` lies.
    fn places(&self, axes: &[Axis], target: &[Axis]) -> Vec<usize> {
        let offset = target.len() - axes.len();
        // A tile axis that has its own place does not take that of a slice which happens to be as long.
        let is_chance =
            |a: Axis, b: Axis| a != b && target.contains(&a) && !(self.is_slice(a) && self.is_slice(b));
        let fits = |(&a, &b): (&Axis, &Axis)| {
            a == Axis::UNIT
                || b == Axis::UNIT
                || (self.is_unit(a) || self.is_unit(b) || self.matches(a, b)) && !is_chance(a, b)
        };
        if offset == 0 || axes.iter().zip(&target[offset..]).all(fits) {
            return (offset..target.len()).collect();
        }
        let mut free: Vec<usize> = (0..target.len()).collect();
        let mut places = vec![None; axes.len()];
        for exact in [true, false] {
            for (place, &axis) in places.iter_mut().zip(axes).rev() {
                let suits =
                    |&dim: &usize| if exact { axis == target[dim] } else { self.matches(axis, target[dim]) };
                if place.is_none() && axis != Axis::UNIT {
                    *place = free.iter().rposition(suits).map(|at| free.remove(at));
                }
            }
        }
        places.iter_mut().rev().filter(|place| place.is_none()).for_each(|place| *place = free.pop());
        places.into_iter().flatten().collect()
    }

    /// The axes that all `shapes` broadcast to, and where each lies in them.
    pub(crate) fn common_axes(&mut self, shapes: &[Vec<Axis>]) -> Result<(Vec<Axis>, Vec<Vec<usize>>)> {
        let mut order: Vec<usize> = (0..shapes.len()).collect();
        order.sort_by_key(|&at| std::cmp::Reverse(shapes[at].len()));
        let mut common = order.first().map_or_else(Vec::new, |&at| shapes[at].clone());
        let mut all_places = vec![Vec::new(); shapes.len()];
        for at in order {
            let before = common.clone();
            all_places[at] = self.places(&shapes[at], &common);
            for (&axis, &place) in shapes[at].iter().zip(&all_places[at]) {
                let met = self.meet(common[place], axis);
                common[place] = met.ok_or_else(|| self.mismatch("cannot broadcast", &before, &shapes[at]))?;
            }
        }
        Ok((common.into_iter().map(|axis| self.canonical(axis)).collect(), all_places))
    }

    /// The blocks over their common axes.
    pub fn broadcast(&mut self, blocks: &[Block]) -> Result<Vec<Block>> {
        let (axes, mut blocks) = self.align(blocks)?;
        blocks.iter_mut().for_each(|block| block.value = self.splat(block.value, &axes));
        Ok(blocks)
    }

    /// As `broadcast`, but blocks of rank 0 stay so.
    pub(crate) fn align(&mut self, blocks: &[Block]) -> Result<(Vec<Axis>, Vec<Block>)> {
        let mut blocks = blocks.to_vec();
        let mut shapes: Vec<_> = blocks.iter().map(|block| self.axes_of(block.value)).collect();
        for at in 0..if self.options.rounded_lengths { blocks.len() } else { 0 } {
            blocks[at] = shapes.iter().try_fold(blocks[at], |block, other| self.trim(block, other))?;
            shapes[at] = self.axes_of(blocks[at].value);
        }
        let (axes, places) = self.common_axes(&shapes)?;
        let placed = blocks.iter().zip(places).map(|(&block, places)| {
            if places.is_empty() { block } else { self.spread_block(block, &places, &axes) }
        });
        let placed = placed.collect();
        Ok((axes, placed))
    }

    /// `block` over exactly the axes `target`. `what` begins the error.
    pub(crate) fn fit(&mut self, block: Block, target: &[Axis], what: &str) -> Result<Block> {
        let block = self.trim(block, target)?;
        let axes = self.axes_of(block.value);
        if axes.len() > target.len() {
            return Err(self.mismatch(what, &axes, target));
        }
        let places = self.places(&axes, target);
        for (&axis, &place) in axes.iter().zip(&places) {
            if self.meet(target[place], axis).is_none() || self.is_unit(target[place]) && !self.is_unit(axis)
            {
                return Err(self.mismatch(what, &axes, target));
            }
        }
        Ok(self.spread_block(block, &places, target))
    }

    /// As `Tensor.expand`: a length of -1 keeps a dimension.
    pub fn expand(&mut self, block: Block, shape: &[Operand]) -> Result<Block> {
        let own = self.axes_of(block.value);
        let mut axes = Vec::new();
        for (dim, &length) in shape.iter().enumerate() {
            let kept = (dim + own.len()).checked_sub(shape.len()).filter(|_| length == Operand::Int(-1));
            axes.push(kept.map_or_else(|| self.axis(length), |dim| Ok(own[dim]))?);
        }
        let axes = self.keep_tile_axes(&own, axes);
        self.fit(block, &axes, "cannot expand")
    }

    /// Where a constant in `new` restates the block size of the same dimension of `old`, the tile's axis
    /// stays, and its mask with it.
    fn keep_tile_axes(&self, old: &[Axis], mut new: Vec<Axis>) -> Vec<Axis> {
        for (new, &old) in new.iter_mut().rev().zip(old.iter().rev()) {
            if new.fixed().is_some() && new.fixed() == self.static_lanes(old) && self.bound(old).is_none() {
                *new = old;
            }
        }
        new
    }
}
