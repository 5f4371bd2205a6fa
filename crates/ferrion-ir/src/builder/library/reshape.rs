//! Reshapes, which are row-major over all the lanes of a block. The masks of the axes that a reshape merges
//! or splits are reshaped with it.

use crate::builder::core::axes::Monomial;
use crate::builder::rules::masks::Mask;
use crate::builder::{Block, Builder, Index, Operand};
use crate::{Axis, BinaryOp, DType, ErrorKind, Result};
use std::ops::Range;

/// Dimensions before and after a reshape that hold the same elements.
struct Group {
    from: Range<usize>,
    to: Range<usize>,
}

impl Group {
    fn is_plain(&self) -> bool {
        self.from.len() == 1 && self.to.len() == 1
    }
}

impl Builder {
    /// As `torch.reshape`: one length may be -1.
    pub fn reshape(&mut self, block: Block, shape: &[Operand]) -> Result<Block> {
        let unknown = |length: &Operand| *length == Operand::Int(-1);
        if shape.iter().filter(|length| unknown(length)).count() > 1 {
            return Err(self.misuse("only one length of a reshape can be -1"));
        }
        let known: Vec<Operand> = shape.iter().copied().filter(|length| !unknown(length)).collect();
        let (own, mut axes) = (self.axes_of(block.value), self.axes_for(&known)?);
        if let Some(dim) = shape.iter().position(unknown) {
            let lanes = self.quotient(&own, &axes).or_else(|| {
                own.iter().chain(&axes).for_each(|&axis| _ = self.settle(axis));
                self.quotient(&own, &axes)
            });
            let lanes = lanes.ok_or_else(|| self.cannot_reshape(&own, &axes))?;
            axes.insert(dim, self.axis_of_lanes(&lanes)?);
        }
        self.reshape_to(block, &axes)
    }

    /// The lanes of `whole` over those of `part`. A dynamic length may remain only alone.
    fn quotient(&self, whole: &[Axis], part: &[Axis]) -> Option<Monomial> {
        let dynamic: Vec<Axis> = whole.iter().copied().filter(|&axis| self.covered(axis).is_some()).collect();
        let (whole, divisor) = (self.product(whole), self.product(part));
        let quotient =
            whole.over(&divisor).or_else(|| self.resolved(&whole).over(&self.resolved(&divisor)))?;
        let is_apart =
            |&axis: &Axis| self.monomial(axis) == quotient || quotient.over(&self.monomial(axis)).is_none();
        dynamic.iter().all(is_apart).then_some(quotient)
    }

    fn cannot_reshape(&self, from: &[Axis], to: &[Axis]) -> crate::Error {
        let cause = format!("cannot reshape {} to {}", self.describe(from), self.describe(to));
        let remedy = "Both shapes must have the same number of elements at every block size.";
        self.error(ErrorKind::ShapeMismatch, cause, remedy)
    }

    pub(crate) fn reshape_to(&mut self, block: Block, target: &[Axis]) -> Result<Block> {
        let own = self.axes_of(block.value);
        let units: Vec<usize> = (0..own.len()).filter(|&dim| self.is_unit(own[dim])).collect();
        let block = self.drop_dims(block, &units);
        let places: Vec<usize> = (0..target.len()).filter(|&dim| !self.is_unit(target[dim])).collect();
        let to: Vec<Axis> = places.iter().map(|&dim| target[dim]).collect();
        let from = self.axes_of(block.value);

        let same = from.len() == to.len() && from.iter().zip(&to).all(|(&a, &b)| self.matches(a, b));
        if same {
            from.iter().zip(&to).for_each(|(&a, &b)| _ = self.unify(a, b));
            return Ok(self.spread_block(block, &places, target));
        }
        let groups = self.groups(&from, &to).or_else(|| {
            from.iter().chain(&to).for_each(|&axis| _ = self.settle(axis));
            self.groups(&from, &to)
        });
        let groups = groups.ok_or_else(|| self.cannot_reshape(&own, target))?;
        let regrouped = self.regroup(block, &to, &groups)?;
        Ok(self.spread_block(regrouped, &places, target))
    }

    /// The smallest groups. `None` if the sizes differ, or if a dynamic axis would be merged or split: its
    /// spare lanes would lie among the elements.
    fn groups(&self, from: &[Axis], to: &[Axis]) -> Option<Vec<Group>> {
        let lanes = |axes: &[Axis]| self.resolved(&self.product(axes));
        let (mut groups, mut start) = (Vec::new(), (0, 0));
        while start != (from.len(), to.len()) {
            let mut ends =
                (start.0 + 1..=from.len()).flat_map(|a| (start.1 + 1..=to.len()).map(move |b| (a, b)));
            let end = ends.find(|&(a, b)| lanes(&from[start.0..a]) == lanes(&to[start.1..b]))?;
            let group = Group { from: start.0..end.0, to: start.1..end.1 };
            let mut members = from[group.from.clone()].iter().chain(&to[group.to.clone()]);
            if !group.is_plain() && members.any(|&axis| self.covered(axis).is_some()) {
                return None;
            }
            groups.push(group);
            start = end;
        }
        Some(groups)
    }

    fn regroup(&mut self, block: Block, to: &[Axis], groups: &[Group]) -> Result<Block> {
        let from = self.axes_of(block.value);
        let to: Vec<Axis> = to.iter().map(|&axis| self.canonical(axis)).collect();
        let changes = |group: &&Group| from[group.from.clone()] != to[group.to.clone()];
        let changed: Vec<usize> =
            groups.iter().filter(changes).flat_map(|group| group.from.clone()).collect();
        let mut masks = self.masks_along(block, &changed)?;
        masks.extend(self.padding(block).into_iter().filter(|mask| !mask.touches(&changed)));

        let carry = |mask: Mask| {
            let touched = groups.iter().filter(|group| mask.dims.iter().any(|dim| group.from.contains(dim)));
            let old: Vec<usize> = touched.clone().flat_map(|group| group.from.clone()).collect();
            let dims: Vec<usize> = touched.flat_map(|group| group.to.clone()).collect();
            let places: Vec<usize> =
                mask.dims.iter().map(|dim| old.partition_point(|own| own < dim)).collect();
            let old: Vec<Axis> = old.iter().map(|&dim| from[dim]).collect();
            let spread = self.spread(mask.value, &places, &old);
            Mask { value: self.relayout(spread, &dims.iter().map(|&dim| to[dim]).collect::<Vec<_>>()), dims }
        };
        let masks: Vec<Mask> = masks.into_iter().map(carry).collect();
        let value = self.relayout(block.value, &to);
        Ok(self.padded(value, masks))
    }

    /// Merges the dimensions from `first` to `last`.
    pub fn flatten(&mut self, block: Block, first: i64, last: i64) -> Result<Block> {
        let block = if self.rank(block) == 0 { self.insert_axis(block, 0, Axis::UNIT) } else { block };
        let mut axes = self.axes_of(block.value);
        let (first, last) = (self.dim(first, axes.len())?, self.dim(last, axes.len())?);
        if first > last {
            return Err(self.misuse("flatten's first dimension comes after its last"));
        }
        let mut merged: Vec<Axis> = axes.drain(first..=last).collect();
        if merged.iter().filter(|&&axis| !self.is_unit(axis)).count() > 1 {
            merged.iter_mut().for_each(|axis| *axis = self.settle(*axis));
        }
        axes.insert(first, self.axis_of_lanes(&self.product(&merged))?);
        self.reshape_to(block, &axes)
    }

    /// As `Tensor.view(dtype)`. Between sizes, the last dimension grows or shrinks, little-endian.
    pub fn reinterpret(&mut self, block: Block, dtype: DType) -> Result<Block> {
        let storage = |dtype: DType| if dtype == DType::Bool { DType::U8 } else { dtype };
        let own = storage(self.dtype(block));
        let mut bits = self.to(block, own);
        if own.bytes() != dtype.bytes() {
            self.dim(-1, self.rank(block))?;
            bits.value = self.bitcast(bits.value, unsigned(own));
            let resize = if own.bytes() > dtype.bytes() { Self::split_words } else { Self::join_words };
            bits = resize(self, bits, unsigned(dtype))?;
        }
        bits.value = self.bitcast(bits.value, storage(dtype));
        Ok(self.to(bits, dtype))
    }

    fn split_words(&mut self, words: Block, part: DType) -> Result<Block> {
        let (word, rank) = (self.dtype(words), self.rank(words));
        let repeated = self.insert_axis(words, rank, Axis::Fixed((word.bytes() / part.bytes()).into()));
        let place = self.positions(DType::I32, &self.axes_of(repeated.value), rank);
        let value = self.formula([repeated.value, place], |[words, place]| {
            (words >> (place * i64::from(part.bits())).to(word)).to(part)
        });
        self.flatten(Block { value, ..repeated }, -2, -1)
    }

    fn join_words(&mut self, parts: Block, word: DType) -> Result<Block> {
        let part = self.dtype(parts);
        let count = word.bytes() / part.bytes();
        let mut shape = self.shape(parts);
        shape.pop();
        shape.extend([Operand::Int(-1), Operand::Int(count.into())]);
        let grouped = self.reshape(parts, &shape)?;
        let (mut words, mut pieces) = (self.int(word, 0), Vec::new());
        for place in 0..count {
            let piece = self.subscript(grouped, &[Index::Ellipsis, Index::At(Operand::Int(place.into()))])?;
            let shifted =
                self.formula([piece.value], |[piece]| piece.to(word) << i64::from(place * part.bits()));
            words = self.binary(BinaryOp::Or, words, shifted);
            pieces.push(piece);
        }
        Ok(self.derived(words, &pieces))
    }
}

fn unsigned(dtype: DType) -> DType {
    match dtype.bytes() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::U64,
    }
}
