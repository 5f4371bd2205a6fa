//! Judges a traced kernel, so that neither a tuned block size nor the order of programs reaches its result.
//!
//! `tiles` finds results that are made per tile, and `meetings` finds races. Most are cured by a tile that
//! covers its whole range, or divides it. The tuner is then held to such sizes, and a config with others is
//! refused; what no size cures is refused at once. `repeats` says why results may differ from run to run.

mod collisions;
mod extent;
mod meetings;
mod probe;
mod repeats;
mod rules;
mod tiles;
mod touch;

pub use collisions::collision_checks;

use crate::analysis::{Uses, written_alias_sets};
use ferrion_ir::builder::Builder;
use ferrion_ir::{
    Axis, EntityRef, Error, Inst, Kernel, Op, Result, SecondaryMap, Site, Step, Symbol, SymbolDef, Tensor,
    Value,
};
use meetings::Across;
use std::collections::{BTreeMap, BTreeSet};

/// The call that a kernel was traced from.
#[derive(Clone, Debug, Default)]
pub struct Example {
    /// As [`ferrion_ir::Number::bits`] gives them.
    pub scalars: Vec<u64>,
    /// Where each tensor starts. Only the distances within an alias set matter.
    pub addresses: Vec<u64>,
    /// The block sizes that host code has asked for, and may have sized buffers by.
    pub registered: BTreeMap<Site, u64>,
}

impl Example {
    pub fn new(builder: &Builder, addresses: Vec<u64>) -> Example {
        let scalars = builder.examples().values().map(|number| number.bits()).collect();
        Example { scalars, addresses, registered: BTreeMap::new() }
    }
}

pub struct Judged {
    /// With the rules and bounds of its block sizes, and the conditions under which those suffice.
    pub kernel: Kernel,
    /// Why its results may differ from run to run, if they may.
    pub nondeterminism: Option<Error>,
}

pub fn judge(mut kernel: Kernel, example: &Example) -> Result<Judged> {
    let subject = Subject::new(&kernel, example);
    let (rules, nondeterminism) = rules::Rules::of(&subject)?;
    rules.apply(&mut kernel)?;
    Ok(Judged { kernel, nondeterminism })
}

/// A kernel, with what all the checks need to know of it.
struct Subject<'a> {
    kernel: &'a Kernel,
    example: &'a Example,
    uses: Uses,
    order: Vec<Inst>,
    written: BTreeSet<u32>,
    /// Whether a program has waited for an atomic by then, as for a lock or a signal.
    after_wait: SecondaryMap<Inst, bool>,
}

impl<'a> Subject<'a> {
    fn new(kernel: &'a Kernel, example: &'a Example) -> Self {
        let (uses, order) = (Uses::of(kernel), kernel.walk(kernel.body));
        let (mut after_wait, mut has_waited) = (SecondaryMap::new(), false);
        for &inst in &order {
            let op = &kernel.insts[inst].op;
            let orders = |inst: Inst| {
                matches!(kernel.insts[inst].op, Op::Atomic { .. } | Op::Pause(_) | Op::Fence | Op::Asm(_))
            };
            has_waited |= matches!(op, Op::While { .. })
                && op.regions().into_iter().flat_map(|it| kernel.walk(it)).any(orders);
            after_wait[inst] = has_waited;
        }
        Subject { kernel, example, uses, order, written: written_alias_sets(kernel), after_wait }
    }

    fn address(&self, tensor: Tensor) -> u64 {
        self.example.addresses.get(tensor.index()).copied().unwrap_or(0)
    }

    fn uncast(&self, value: Value) -> Value {
        if let Some(&Op::Cast(source)) = self.kernel.op(value) { self.uncast(source) } else { value }
    }

    /// The axis whose length a loop steps by.
    fn length_of(&self, step: Value) -> Option<Axis> {
        if let Some(&Op::Length(axis)) = self.kernel.op(self.uncast(step)) { Some(axis) } else { None }
    }

    fn axis_of(&self, across: Across) -> Option<Axis> {
        match across {
            Across::Programs(dim) => {
                if let Step::Tile(axis) = self.kernel.grid[dim].step {
                    Some(axis)
                } else {
                    None
                }
            }
            Across::Tiles(inst) => {
                if let Op::For { step, .. } = self.kernel.insts[inst].op {
                    self.length_of(step)
                } else {
                    None
                }
            }
        }
    }

    /// Whether any block spans the lanes of `tile`.
    fn has_lanes(&self, tile: Symbol) -> bool {
        let results = self.order.iter().flat_map(|&inst| &self.kernel.insts[inst].results);
        let mut axes = results.flat_map(|&result| &self.kernel.ty(result).axes);
        axes.any(|&axis| tuned_symbols(self.kernel, axis).contains(&tile))
    }

    /// The tuned block size of a dimension of the grid, or of a loop.
    fn tile_of(&self, across: Across) -> Option<Symbol> {
        tuned_symbols(self.kernel, self.axis_of(across)?).first().copied()
    }
}

/// The tuned block sizes that an axis is made of.
pub(crate) fn tuned_symbols(kernel: &Kernel, axis: Axis) -> Vec<Symbol> {
    let Axis::Symbol(symbol) = axis else { return Vec::new() };
    match &kernel.symbols[symbol] {
        SymbolDef::Tuned { .. } => vec![symbol],
        SymbolDef::Product { factors, .. } => {
            factors.iter().flat_map(|&factor| tuned_symbols(kernel, Axis::Symbol(factor))).collect()
        }
        SymbolDef::Given(_) | SymbolDef::Covering { .. } => Vec::new(),
    }
}
