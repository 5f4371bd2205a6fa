//! Takes gathers off long slices. A gather needs its whole source at once, which no GPU holds of a vocabulary.
//!
//! A source that is a formula of loads is computed again at the gather's indices. Any other is stored in the
//! workspace, and the gather becomes a load. The slice can then be rolled and split as any other.

use crate::analysis::{Uses, written_alias_sets};
use crate::passes::masking::restrict;
use crate::passes::split::program_number;
use crate::passes::{Pass, Rewriter, remove_dead_code, slice_length};
use crate::plan::buffer_access;
use crate::{BlockSizes, Workspace};
use ferrion_ir::{
    Access, Axis, BinaryOp, CompareOp, Inst, Kernel, Op, Result, SecondaryMap, SymbolDef, Tensor, Type, Value,
};
use std::collections::{BTreeMap, HashMap};

/// A few lanes of a longer row are cheaper to compute again than to pass through shared memory.
const LONG: u64 = 1 << 12;
/// The longest row of 64-bit numbers that shared memory holds.
const TOO_LONG: u64 = 1 << 14;
/// The shared memory of the smallest GPU.
const TOO_MANY_BYTES: u64 = 64 << 10;

/// Whether `block` is that large whatever the tuned block sizes are.
fn is_too_large(kernel: &Kernel, block: Value) -> bool {
    let lanes = kernel.ty(block).axes.iter().map(|&axis| match axis {
        Axis::Symbol(symbol) => match kernel.symbols[symbol] {
            SymbolDef::Given(length) | SymbolDef::Covering { capacity: length, .. } => length,
            _ => 1,
        },
        Axis::Fixed(length) => length,
    });
    let bytes =
        lanes.map(u64::next_power_of_two).fold(kernel.dtype(block).bytes().into(), u64::saturating_mul);
    bytes > TOO_MANY_BYTES
}

/// `None` if `kernel` has no such gather.
pub fn without_long_gathers(
    kernel: &Kernel,
    sizes: &BlockSizes,
    workspace: &mut Workspace,
) -> Result<Option<Kernel>> {
    let length = |value: Value, dim: usize| slice_length(kernel, kernel.ty(value).axes[dim]).unwrap_or(0);
    let gathers = kernel.walk(kernel.body).into_iter().filter_map(|inst| match kernel.insts[inst].op {
        Op::Gather { source, dim, index } if length(source, dim) > LONG || is_too_large(kernel, source) => {
            Some((inst, source, dim, index))
        }
        _ => None,
    });
    let gathers = Vec::from_iter(gathers);
    if gathers.is_empty() {
        return Ok(None);
    }
    let (formulas, mut replaced, mut stored) = (formulas(kernel), SecondaryMap::new(), BTreeMap::new());
    for (inst, source, dim, index) in gathers {
        let (is_formula, is_too_long) = (formulas[source] >> dim & 1 == 1, length(source, dim) > TOO_LONG);
        replaced[inst] = is_too_long || is_formula && length(index, dim) <= LONG;
        stored.extend((is_too_long && !is_formula).then(|| (source, kernel.ty(source).axes[dim])));
    }
    let mut kernel = kernel.clone();
    let buffers = add_buffers(&mut kernel, sizes, &stored, workspace)?;
    Ok(Some(remove_dead_code(Rewriter::run(&kernel, &mut Gathers { replaced, buffers }))))
}

/// For each value, as bits, the dimensions along which any lane of it can be computed by itself.
pub(super) fn formulas(kernel: &Kernel) -> SecondaryMap<Value, u32> {
    let (mut found, written) = (SecondaryMap::<Value, u32>::new(), written_alias_sets(kernel));
    for data in kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]) {
        let of_operands = data.op.operands().into_iter().fold(u32::MAX, |all, operand| all & found[operand]);
        let dims = match &data.op {
            Op::Iota => 1,
            Op::View { source, dims } => {
                let is_formula = |dim: &Option<usize>| dim.is_none_or(|dim| found[*source] >> dim & 1 == 1);
                dims.iter().enumerate().map(|(at, dim)| u32::from(is_formula(dim)) << at).sum()
            }
            Op::Load(Access { tensor, base: None, .. })
                if !written.contains(&kernel.tensors[*tensor].alias_set) =>
            {
                of_operands
            }
            op if op.is_elementwise() => of_operands,
            _ => continue,
        };
        found[data.results[0]] = dims;
    }
    found
}

/// A buffer for each of `stored`, which names its long axis. One that nothing will read again serves the next.
fn add_buffers(
    kernel: &mut Kernel,
    sizes: &BlockSizes,
    stored: &BTreeMap<Value, Axis>,
    workspace: &mut Workspace,
) -> Result<BTreeMap<Value, Tensor>> {
    let (fixed, uses) = (kernel.specialise(&|site| sizes.get(&site).copied())?, Uses::of(kernel));
    let position = |inst: Inst| uses.ancestor_in(fixed.body, inst).map_or(0, |top| uses.place(top).1);
    let is_long = |kernel: &Kernel, value: Value| {
        kernel.ty(value).axes.iter().any(|axis| stored.values().any(|it| it == axis))
    };
    // A rolled kernel computes a long value again wherever it is used, and so reads its operands there.
    let mut last_reads = SecondaryMap::<Value, usize>::new();
    for &top in fixed.regions[fixed.body].insts.iter().rev() {
        let results =
            fixed.insts[top].results.iter().filter(|&&it| is_long(kernel, it) && !stored.contains_key(&it));
        let last = results.map(|&result| last_reads[result]).fold(position(top), usize::max);
        for inst in crate::passes::split::nest(&fixed, top) {
            let op = &fixed.insts[inst].op;
            let yields = op.regions().into_iter().flat_map(|region| fixed.regions[region].yields.clone());
            yields.chain(op.operands()).for_each(|value| last_reads[value] = last_reads[value].max(last));
        }
    }
    let (mut buffers, mut taken) = (BTreeMap::new(), Vec::<(Tensor, &Type, usize)>::new());
    for &value in stored.keys() {
        let (ty, home) = (fixed.ty(value), uses.home(&fixed, value));
        let born = fixed.producer(value).or(uses.owner(home)).map_or(0, position);
        let free = taken.iter().position(|&(_, own, last)| own == ty && last < born);
        let tensor = free.map(|at| taken.remove(at).0);
        let tensor = tensor
            .unwrap_or_else(|| workspace.add_buffer(kernel, &fixed.grid, "row", ty.dtype, &ty.lengths()));
        taken.push((tensor, ty, last_reads[value].max(born)));
        buffers.insert(value, tensor);
    }
    Ok(buffers)
}

struct Gathers {
    replaced: SecondaryMap<Inst, bool>,
    buffers: BTreeMap<Value, Tensor>,
}

impl Gathers {
    /// If the old `value` has a buffer, stores it there, and has all that follows load it.
    fn store(&self, rw: &mut Rewriter<'_>, value: Value) {
        let Some(&tensor) = self.buffers.get(&value) else { return };
        let (program, ty) = (program_number(rw), rw.old.ty(value));
        let access = buffer_access(rw, tensor, &[program], &ty.axes);
        rw.emit_all(Op::Store(access.clone(), rw.get(value)), Vec::new());
        let loaded = rw.emit(Op::Load(access), ty.clone());
        rw.bind(value, loaded);
    }
}

impl Pass for Gathers {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (old, data) = (rw.old, &rw.old.insts[inst]);
        if let Some(region) = old.regions.values().find(|region| region.insts.first() == Some(&inst)) {
            region.params.iter().for_each(|&param| self.store(rw, param));
        }
        if let (Op::Gather { source, dim, index }, true) = (&data.op, self.replaced[inst]) {
            let picked = if let Some(&tensor) = self.buffers.get(source) {
                let picks = Picks::new(rw, rw.get(*index), old.ty(*source).axes[*dim]);
                let program = program_number(rw);
                let mut access = buffer_access(rw, tensor, &[program], &picks.axes);
                (access.indices[dim + 1], access.mask) = (picks.index, Some(picks.inside));
                rw.emit(Op::Load(access), old.ty(data.results[0]).clone())
            } else {
                recomputed(rw, *source, *dim, rw.get(*index))
            };
            rw.bind(data.results[0], picked);
        } else {
            rw.copy(self, inst);
        }
        data.results.iter().for_each(|&result| self.store(rw, result));
    }
}

/// What a gather by the new `index` gives of the old `source`, which is a formula along `dim`.
pub(super) fn recomputed(rw: &mut Rewriter<'_>, source: Value, dim: usize, index: Value) -> Value {
    let axes = &rw.old.ty(source).axes;
    let places = (0..axes.len()).map(|own| if own == dim { Place::Picked } else { Place::Along(own) });
    Picks::new(rw, index, axes[dim]).of(rw, source, places.collect())
}

/// What a dimension of a formula's value is in the gather's result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Picked,
    Along(usize),
    /// It has one lane.
    Nowhere,
}

/// Computes formulas at the lanes that one gather picks.
struct Picks {
    index: Value,
    axes: Vec<Axis>,
    inside: Value,
    known: HashMap<(Value, Vec<Place>), Value>,
}

impl Picks {
    fn new(rw: &mut Rewriter<'_>, index: Value, row: Axis) -> Picks {
        let Type { dtype, axes } = rw.ty(index);
        let length = rw.emit(Op::Length(row), Type::scalar(dtype));
        let (zero, length) = (rw.int_like(0, index), rw.splat(length, &axes));
        let bounds = [rw.compare(CompareOp::Ge, index, zero), rw.compare(CompareOp::Lt, index, length)];
        Picks { index, axes, inside: rw.binary(BinaryOp::And, bounds[0], bounds[1]), known: HashMap::new() }
    }

    fn of(&mut self, rw: &mut Rewriter<'_>, value: Value, places: Vec<Place>) -> Value {
        if !places.contains(&Place::Picked) {
            let source = |dim| places.iter().position(|&place| place == Place::Along(dim));
            return rw.view(rw.get(value), (0..self.axes.len()).map(source).collect(), &self.axes);
        }
        if let Some(&known) = self.known.get(&(value, places.clone())) {
            return known;
        }
        let ty = Type::new(rw.old.dtype(value), &self.axes[..]);
        let picked = match rw.old.op(value).expect("it is a formula").clone() {
            Op::Iota => rw.cast(self.index, ty.dtype),
            Op::View { source, dims } => {
                let place = |dim| {
                    dims.iter().position(|&own| own == Some(dim)).map_or(Place::Nowhere, |at| places[at])
                };
                self.of(rw, source, (0..rw.old.ty(source).rank()).map(place).collect())
            }
            mut op => {
                op.for_each_operand_mut(&mut |operand| *operand = self.of(rw, *operand, places.clone()));
                if let Op::Load(access) = &mut op {
                    restrict(rw, access, self.inside);
                }
                rw.emit(op, ty)
            }
        };
        self.known.insert((value, places), picked);
        picked
    }
}
