//! Loads, stores and atomics. An access is masked by every axis of its result.

use super::indexing::Selection;
use super::masks::{Mask, distinct};
use super::promote::widened;
use crate::builder::{Block, Builder, Index, Operand};
use crate::{
    Access, AtomicOp, Axis, BinaryOp, DType, Error, ErrorKind, MemoryOrder, Op, Result, Tensor, Type,
    UnaryOp, Value,
};

/// A host tensor, or a stack of buffers that are laid out like it.
#[derive(Clone, Copy, Debug)]
pub struct Accessed {
    pub tensor: Tensor,
    /// The buffers' addresses. Their axes come first in the result of an access.
    pub addresses: Option<Block>,
}

impl From<Tensor> for Accessed {
    fn from(tensor: Tensor) -> Self {
        Accessed { tensor, addresses: None }
    }
}

impl Builder {
    pub fn load(
        &mut self,
        memory: Accessed,
        subscript: &[Index],
        extra_mask: Option<Operand>,
    ) -> Result<Block> {
        let selection = self.selection(memory, subscript, None)?;
        let (access, masks) = self.access(memory, &selection, extra_mask)?;
        let ty = Type::new(self.kernel.tensors[memory.tensor].dtype, selection.axes);
        let value = self.append(Op::Load(access), vec![ty])[0];
        self.zeroed.insert(value, masks);
        Ok(self.padded(value, selection.padding))
    }

    pub fn store(
        &mut self,
        memory: Accessed,
        subscript: &[Index],
        value: Operand,
        extra_mask: Option<Operand>,
    ) -> Result<()> {
        let selection = self.selection(memory, subscript, Some(value))?;
        let mut value = self.stored(memory, value, &selection.axes)?;
        let (mut access, _) = self.access(memory, &selection, extra_mask)?;
        // Two lanes of a scatter may name one element, and one that only writes the old value back must not
        // undo the other. Other stores are left whole, which keeps their wide accesses.
        let scatters = subscript.iter().any(|index| matches!(index, Index::At(at) if self.rank(*at) > 0));
        if scatters && let Some((changes, new)) = self.changed_lanes(&access, value.value) {
            self.restrict(&mut access, changes);
            value.value = new;
        }
        // The subscript alone says which elements are written, so a kernel may fill a padded buffer with a
        // reshaped tile. But the lanes that only the tile's padding adds must not leave the tensor.
        if let Some(valid) = self.conjunction(&self.padding(value), &selection.axes) {
            let inside = self.is_inside(&access);
            let safe = self.binary(BinaryOp::Or, valid, inside);
            self.restrict(&mut access, safe);
        }
        self.append(Op::Store(access, value.value), Vec::new());
        Ok(())
    }

    fn restrict(&mut self, access: &mut Access, lanes: Value) {
        access.mask = Some(access.mask.map_or(lanes, |mask| self.binary(BinaryOp::And, mask, lanes)));
    }

    /// If `value` chooses between new values and what `access` holds: where it chooses the new, and those.
    fn changed_lanes(&mut self, access: &Access, value: Value) -> Option<(Value, Value)> {
        let &Op::Select { condition, on_true, on_false } = self.kernel.op(self.before_cast(value))? else {
            return None;
        };
        let (changes, new) = if self.is_held_by(access, on_false) {
            (condition, on_true)
        } else if self.is_held_by(access, on_true) {
            (self.unary(UnaryOp::Not, condition), on_false)
        } else {
            return None;
        };
        Some((changes, self.cast(new, self.dtype_of(value))))
    }

    fn before_cast(&self, value: Value) -> Value {
        if let Some(&Op::Cast(source)) = self.kernel.op(value) { source } else { value }
    }

    /// Whether `value` is a load of `access`, perhaps widened, after which nothing can have been written.
    fn is_held_by(&self, access: &Access, value: Value) -> bool {
        let loaded = self.before_cast(value);
        let is_load = matches!(self.kernel.op(loaded), Some(Op::Load(own)) if own == access);
        let is_exact = loaded == value || self.dtype_of(value) == widened(self.dtype_of(loaded));
        let insts = &self.kernel.regions[self.scopes[self.scopes.len() - 1].region].insts;
        let is_quiet = |op: &Op| !op.has_effect() && op.regions().is_empty();
        let mut since = insts.iter().rev().take_while(|&&inst| is_quiet(&self.kernel.insts[inst].op));
        is_load
            && is_exact
            && !self.kernel.multicast.contains(&access.tensor)
            && since.any(|&inst| Some(inst) == self.kernel.producer(loaded))
    }

    fn is_inside(&mut self, access: &Access) -> Value {
        let mut inside = self.int(DType::Bool, 1);
        for (&index, size) in access.indices.iter().zip(self.kernel.tensors[access.tensor].sizes.clone()) {
            let size = self.size_operand(size);
            let dtype = self.weak_int_dtype(&[size, Operand::Scalar(index)]);
            let values = [inside, self.cast(index, dtype), self.convert(size, dtype)];
            inside = self.formula(values, |[inside, index, size]| inside & index.ge(0) & index.lt(size));
        }
        inside
    }

    /// Gives the old values. Only `CompareExchange` takes `expected`.
    pub fn atomic(
        &mut self,
        op: AtomicOp,
        memory: Accessed,
        subscript: &[Index],
        (value, expected): (Operand, Option<Operand>),
        order: MemoryOrder,
    ) -> Result<Block> {
        self.atomic_where(op, memory, subscript, (value, expected), order, None)
    }

    /// The same, and 0 where `extra_mask` is false.
    pub fn atomic_where(
        &mut self,
        op: AtomicOp,
        memory: Accessed,
        subscript: &[Index],
        (value, expected): (Operand, Option<Operand>),
        order: MemoryOrder,
        extra_mask: Option<Operand>,
    ) -> Result<Block> {
        let mut selection = self.selection(memory, subscript, Some(value))?;
        let dtype = self.kernel.tensors[memory.tensor].dtype;
        if expected.is_some() != (op == AtomicOp::CompareExchange) {
            return Err(self.misuse("atomic_cas, and no other atomic, takes an expected value"));
        }
        if matches!(op, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor) && dtype.is_float() {
            return Err(self.misuse(format!("atomic_{op} takes an integer tensor, not {dtype}")));
        }
        let op = match (op, dtype) {
            (AtomicOp::Add | AtomicOp::Max, DType::Bool) => AtomicOp::Or,
            (AtomicOp::Min, DType::Bool) => AtomicOp::And,
            _ => op,
        };
        let value = self.stored(memory, value, &selection.axes)?;
        selection.padding.extend(self.padding(value));
        let value = value.value;
        let expected = expected.map(|expected| self.stored(memory, expected, &selection.axes)).transpose()?;
        let expected = expected.map(|block| block.value);
        let (access, masks) = self.access(memory, &selection, extra_mask)?;
        let ty = Type::new(dtype, selection.axes);
        let old = self.append(Op::Atomic { op, access, value, expected, order }, vec![ty])[0];
        self.zeroed.insert(old, masks);
        Ok(self.padded(old, selection.padding))
    }

    fn selection(
        &mut self,
        memory: Accessed,
        subscript: &[Index],
        written: Option<Operand>,
    ) -> Result<Selection> {
        let tensor =
            self.kernel.tensors.get(memory.tensor).ok_or_else(|| Error::internal("no such tensor"))?;
        let sizes = tensor.sizes.clone();
        // A block that has a stated tile's axis twice is a matrix, and is written as one.
        let axes = written.map_or(Vec::new(), |written| self.axes(written));
        let repeated = (0..axes.len()).filter(|&dim| axes[..dim].contains(&axes[dim])).map(|dim| axes[dim]);
        let apart = repeated.filter(|&axis| self.static_lanes(axis).is_some()).collect();
        let mut selection = Selection { apart, ..Selection::default() };
        if let Some(addresses) = memory.addresses {
            if !matches!(self.dtype(addresses), DType::U64 | DType::I64) {
                let cause =
                    format!("the addresses of a stack tensor must be uint64, not {}", self.dtype(addresses));
                return Err(self.error(ErrorKind::InvalidApiUsage, cause, ""));
            }
            selection.axes = self.axes_of(addresses.value);
            selection.padding = self.padding(addresses);
        }
        self.select_from(&sizes, subscript, &mut selection)?;
        Ok(selection)
    }

    /// `value` with the tensor's dtype and the axes of the subscript.
    fn stored(&mut self, memory: Accessed, value: Operand, target: &[Axis]) -> Result<Block> {
        let block = self.to(value, self.kernel.tensors[memory.tensor].dtype);
        let (axes, rank) = (self.axes_of(block.value), target.len());
        let surplus: Vec<usize> = (0..axes.len().saturating_sub(rank)).collect();
        if (1..rank).contains(&axes.len()) || !surplus.iter().all(|&dim| self.is_unit(axes[dim])) {
            let (value, target) = (self.describe(&axes), self.describe(target));
            let cause = format!("a block of shape {value} cannot be stored to a subscript of shape {target}");
            let remedy = "Give it the subscript's rank, as with `[None, :]` or a reduction.";
            return Err(self.error(ErrorKind::RankMismatch, cause, remedy));
        }
        let block = self.drop_dims(block, &surplus);
        self.fit(block, target, "cannot store")
    }

    /// The access, and the masks in it.
    fn access(
        &mut self,
        memory: Accessed,
        selection: &Selection,
        extra_mask: Option<Operand>,
    ) -> Result<(Access, Vec<Mask>)> {
        let axes = &selection.axes;
        let mut masks = Vec::new();
        for dim in 0..axes.len() {
            masks.extend(match selection.tiles.iter().find(|(at, _)| *at == dim) {
                Some(&(_, tile)) => {
                    self.tiles[tile].mask.map(|mask| self.place_mask(mask, axes, dim)).transpose()?
                }
                None => self.dim_mask(axes, dim)?,
            });
        }
        let masks = distinct(masks.into_iter().chain(selection.padding.iter().cloned()));
        let extra = extra_mask.map(|mask| self.extra_mask(mask, axes)).transpose()?;
        let conditions = [self.conjunction(&masks, axes), extra.map(|block| block.value)];
        let mask = conditions.into_iter().flatten().reduce(|a, b| self.binary(BinaryOp::And, a, b));

        let indices =
            selection.indices.iter().map(|(index, places)| self.spread(*index, places, axes)).collect();
        let base = memory.addresses.map(|addresses| {
            let places: Vec<usize> = (0..self.rank(addresses)).collect();
            let addresses = self.cast(addresses.value, DType::U64);
            self.spread(addresses, &places, axes)
        });
        Ok((Access { tensor: memory.tensor, indices, mask, base }, masks))
    }

    fn extra_mask(&mut self, mask: Operand, axes: &[Axis]) -> Result<Block> {
        let mask = self.to(mask, DType::Bool);
        let own = self.axes_of(mask.value);
        let surplus = 0..own.len().saturating_sub(axes.len());
        let surplus: Vec<usize> = surplus.filter(|&dim| self.is_unit(own[dim])).collect();
        let mask = self.drop_dims(mask, &surplus);
        self.fit(mask, axes, "extra_mask does not fit the subscript")
    }
}
