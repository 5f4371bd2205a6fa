//! Reshapes that cut a tile into a fixed number of parts, as `reshape(2, -1)` does. Which lanes fall into which part
//! depends on the block size, so the kernel must treat all parts alike.

use super::Walk;
use ferrion_ir::{Axis, Inst, Op, Symbol, SymbolDef, Value};
use std::collections::HashMap;

/// What has become of the parts.
#[derive(Clone, Copy, PartialEq)]
enum Parts {
    /// This dimension counts them.
    Along(usize),
    /// This instruction has picked one.
    Picked(Inst),
}

impl Walk<'_> {
    /// The dimension that counts the parts, if `value` is such a reshape.
    fn parts_dim(&self, value: Value, tile: Symbol) -> Option<usize> {
        let kernel = self.of.kernel;
        let &Op::Reshape(source) = kernel.op(value)? else { return None };
        let fixed = |axis: &Axis| match *axis {
            Axis::Fixed(length) => length,
            Axis::Symbol(symbol) => match kernel.symbols[symbol] {
                SymbolDef::Given(length) | SymbolDef::Covering { capacity: length, .. } => length,
                _ => 1,
            },
        };
        let before = |value: Value| {
            let axes = &kernel.ty(value).axes;
            let at = axes.iter().position(|&axis| self.is_along(axis, tile))?;
            Some((axes[..at].iter().map(fixed).product::<u64>(), at, axes[at]))
        };
        let ((had, _, whole), (has, at, _)) = (before(source)?, before(value)?);
        let dim = (0..at).rfind(|&dim| fixed(&kernel.ty(value).axes[dim]) > 1)?;
        (has > had && whole == Axis::Symbol(tile)).then_some(dim)
    }

    /// Whether `value` cuts the tile into parts that are then told apart, or whose lanes meet.
    pub(super) fn tells_parts_apart(&self, value: Value, tile: Symbol) -> bool {
        let (kernel, uses) = (self.of.kernel, &self.of.uses);
        if self.parts_dim(value, tile).is_none() {
            return false;
        }
        let mut known = HashMap::<Value, Parts>::new();
        for data in self.of.order.iter().map(|&inst| (inst, &kernel.insts[inst])) {
            let (inst, op, result) = (data.0, &data.1.op, data.1.results.first().copied());
            let found = Vec::from_iter(op.operands().into_iter().filter_map(|it| known.get(&it).copied()));
            let own = result.and_then(|result| self.parts_dim(result, tile));
            let is_mask = result.is_some_and(|result| kernel.dtype(result) == ferrion_ir::DType::Bool);
            let Some(&parts) = found.first() else {
                known.extend(result.zip(own.filter(|_| !is_mask).map(Parts::Along)));
                continue;
            };
            let has_tile = |value: Value| self.has_axis(value, tile);
            let next = match (op, parts) {
                (Op::View { dims, .. }, Parts::Along(dim)) => {
                    dims.iter().position(|&it| it == Some(dim)).map(Parts::Along)
                }
                (&Op::Gather { dim, index, .. }, Parts::Along(own)) if dim == own => {
                    match kernel.ty(index).axes[dim] {
                        Axis::UNIT => Some(Parts::Picked(inst)),
                        _ => return true,
                    }
                }
                (&Op::Reduce { dim, .. }, Parts::Along(own)) if dim != own => {
                    Some(Parts::Along(own - usize::from(dim < own)))
                }
                (&Op::Reduce { combine, .. }, Parts::Along(_)) => {
                    let user = result.and_then(|it| uses.only_user(it)).map(|user| &kernel.insts[user].op);
                    match result.is_some_and(has_tile) {
                        true if !matches!(user, Some(Op::Reduce { combine: next, .. }) if *next == combine) =>
                        {
                            return true;
                        }
                        _ => None,
                    }
                }
                (&Op::Reshape(source), Parts::Along(dim)) => match kernel.ty(source).axes.get(dim + 1) {
                    Some(&axis) if self.is_along(axis, tile) => None,
                    _ => return true,
                },
                (&(Op::Store(_, value) | Op::Atomic { value, .. }), _) if has_tile(value) => None,
                (Op::Dot { .. }, Parts::Picked(_)) => None,
                (Op::Load(_), _) => Some(parts),
                (Op::View { .. } | Op::Reduce { .. }, Parts::Picked(_)) => Some(parts),
                (_, _) if op.is_elementwise() => {
                    let varies = |it: &Value| match (parts, kernel.op(*it)) {
                        (Parts::Along(dim), Some(Op::View { dims, .. })) => dims[dim].is_some(),
                        _ => false,
                    };
                    let is_foreign =
                        |it: &Value| !known.contains_key(it) && varies(it) && !self.is_reshaped_mask(*it);
                    if op.operands().iter().any(is_foreign)
                        || found.iter().any(|other| !self.is_same_part(*other, parts))
                    {
                        return true;
                    }
                    Some(parts)
                }
                _ => return true,
            };
            known.extend(result.zip(next));
            if result.is_some_and(|it| !uses.yields(it).is_empty())
                && matches!(next, Some(Parts::Along(_)))
                && !result.is_some_and(has_tile)
            {
                return true;
            }
        }
        false
    }

    fn is_reshaped_mask(&self, view: Value) -> bool {
        let kernel = self.of.kernel;
        let Some(&Op::View { source, .. }) = kernel.op(view) else { return false };
        matches!(kernel.op(source), Some(Op::Reshape(_) | Op::Reduce { .. }))
            && kernel.dtype(source) == ferrion_ir::DType::Bool
    }

    fn is_same_part(&self, a: Parts, b: Parts) -> bool {
        let index = |inst: Inst| self.constant(self.of.kernel.insts[inst].op.operands()[1]);
        match (a, b) {
            (Parts::Picked(a), Parts::Picked(b)) => a == b || index(a).is_some() && index(a) == index(b),
            _ => a == b,
        }
    }
}
