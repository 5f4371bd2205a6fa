//! Which values get registers of their own.

use super::Context;
use crate::gpu::layout::BitMap;
use ferrion_ir::{DType, Inst, Kernel, Op, Region, SecondaryMap, Value};
use ferrion_opt::analysis::Uses;

/// Bounds the expression that is repeated at each use of a formula, or built from fused operations.
const MOST_OPERATIONS: u32 = 16;
/// Wrapping and checking an index repeats it several times.
const MOST_INDEX_OPERATIONS: u32 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residence {
    /// Computed where it stands, into registers.
    #[default]
    Stored,
    /// A cheap function of scalars and coordinates, as indices and masks are. It has no layout: each use
    /// evaluates it for the elements that it needs.
    Formula,
    /// An index or a mask that is a cheap function of loaded blocks. It has no layout either: each use has those
    /// blocks loaded as it needs them, which takes no barrier.
    Index,
    /// A view or a reshape of a block that has a layout.
    Alias,
    /// Computed inside the expression of its one user.
    Fused,
}

pub(super) fn residences(kernel: &Kernel, uses: &Uses, order: &[Inst]) -> SecondaryMap<Value, Residence> {
    let mut residence = SecondaryMap::new();
    let mut operations: SecondaryMap<Value, u32> = SecondaryMap::new();
    let only_indexes = only_indexing(kernel, uses, order);
    let mut is_loaded: SecondaryMap<Value, bool> = SecondaryMap::new();
    for &inst in order {
        let (op, [result]) = (&kernel.insts[inst].op, &kernel.insts[inst].results[..]) else { continue };
        let operands = op.operands();
        let is_scalar = |value: Value| kernel.ty(value).elements() == 1;
        let needs_no_layout = operands.iter().all(|&x| is_scalar(x) || residence[x] == Residence::Formula);
        let size = operands.iter().map(|&x| operations[x]).sum::<u32>() + u32::from(op.is_elementwise());
        let is_cheap = op.is_elementwise() && size <= MOST_OPERATIONS && !is_scalar(*result);
        let of_loads =
            operands.iter().all(|&x| is_scalar(x) || residence[x] == Residence::Formula || is_loaded[x]);
        let is_index = op.is_elementwise() && only_indexes[*result] && !is_scalar(*result) && of_loads;
        residence[*result] = match op {
            Op::Const(_) | Op::Param(_) | Op::Iota => Residence::Formula,
            Op::View { .. } | Op::Reshape(_) if needs_no_layout => Residence::Formula,
            Op::View { .. } | Op::Reshape(_) => Residence::Alias,
            _ if is_cheap && needs_no_layout => Residence::Formula,
            _ if is_index && size <= MOST_INDEX_OPERATIONS && needs_no_layout => Residence::Formula,
            _ if is_index && size <= MOST_INDEX_OPERATIONS => Residence::Index,
            _ if op.is_elementwise() && size <= MOST_OPERATIONS / 2 && fuses(kernel, uses, inst) => {
                Residence::Fused
            }
            _ => Residence::Stored,
        };
        operations[*result] = if residence[*result] == Residence::Stored { 0 } else { size };
        is_loaded[*result] = match residence[*result] {
            Residence::Index | Residence::Alias => of_loads,
            _ => matches!(op, Op::Load(_)),
        };
    }
    residence
}

/// The integers and masks that only say where an access goes, or are asserted.
fn only_indexing(kernel: &Kernel, uses: &Uses, order: &[Inst]) -> SecondaryMap<Value, bool> {
    let mut only_indexes: SecondaryMap<Value, bool> = SecondaryMap::new();
    for &value in order.iter().rev().flat_map(|&inst| &kernel.insts[inst].results) {
        let indexes = |&user: &Inst| match &kernel.insts[user].op {
            Op::Assert { .. } => true,
            op if op.is_elementwise() || matches!(op, Op::View { .. }) => {
                let result = kernel.insts[user].results[0];
                // A check of lanes that may yet be discarded is carried out of its loop, and asserted there.
                let is_carried_check = kernel.dtype(result) == DType::Bool && !uses.yields(result).is_empty();
                only_indexes[result] || (is_carried_check && kernel.dtype(value) == DType::Bool)
            }
            op => op.access().is_some_and(|access| access.operands().any(|operand| operand == value)),
        };
        only_indexes[value] = !kernel.dtype(value).is_float()
            && uses.yields(value).is_empty()
            && uses.users(value).iter().all(indexes);
    }
    only_indexes
}

/// Whether the one user of `inst` is elementwise, on the same line, and reached with no register changed.
fn fuses(kernel: &Kernel, uses: &Uses, inst: Inst) -> bool {
    let Some(user) = uses.only_user(kernel.insts[inst].results[0]) else { return false };
    let ((region, from), (user_region, to)) = (uses.place(inst), uses.place(user));
    let is_plain = |between: &Inst| {
        let op = &kernel.insts[*between].op;
        op.regions().is_empty() && !matches!(op, Op::Dot { .. })
    };
    region == user_region
        && to - from <= MOST_OPERATIONS as usize
        && kernel.insts[user].op.is_elementwise()
        && kernel.insts[user].loc == kernel.insts[inst].loc
        && kernel.regions[region].insts[from..to].iter().all(is_plain)
}

impl Context<'_> {
    /// What a view or a reshape shows, and the map from its positions to that block's.
    pub fn source_of(&self, value: Value) -> Option<(Value, BitMap)> {
        let shape = self.shape(value);
        match self.kernel.op(value)? {
            Op::View { source, dims } => Some((*source, shape.view_of(&self.shape(*source), dims))),
            Op::Reshape(source) => Some((*source, BitMap::identity(shape.bits()))),
            _ => None,
        }
    }

    /// The same, through any number of them.
    pub fn root_of(&self, value: Value) -> (Value, BitMap) {
        match self.source_of(value) {
            None => (value, BitMap::identity(self.shape(value).bits())),
            Some((source, map)) => {
                let (root, rest) = self.root_of(source);
                (root, map.then(&rest))
            }
        }
    }

    /// The instructions that read the storage of `value`: its users, seen through aliases and fused operations.
    /// A yield is `None`.
    pub fn readers(&self, value: Value) -> Vec<Option<Inst>> {
        let mut readers = vec![None; self.uses.yields(value).len()];
        for &user in self.uses.users(value) {
            match self.kernel.insts[user].results[..] {
                [result] if self.residence[result] != Residence::Stored => {
                    readers.extend(self.readers(result))
                }
                _ => readers.push(Some(user)),
            }
        }
        readers
    }

    /// The position in `region` after which nothing in it reads `value`; its length if a yield does.
    pub fn last_read(&self, region: Region, value: Value) -> usize {
        let position = |reader: Option<Inst>| match reader {
            Some(inst) => self.uses.ancestor_in(region, inst).map(|inst| self.uses.place(inst).1),
            None => Some(self.kernel.regions[region].insts.len()),
        };
        self.readers(value).into_iter().filter_map(position).max().unwrap_or(0)
    }
}
