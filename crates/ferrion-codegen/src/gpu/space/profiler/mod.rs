//! What can be said of a traced kernel whatever its block sizes. `count` makes a profile of that, without compiling.

mod count;
mod extents;
mod reaches;

use crate::Schedule;
use crate::gpu::Target;
use crate::gpu::compile::{SHORT_DOT_AXIS, roll_long_dots};
use crate::gpu::transform::summing_loop;
use extents::Walk;
use ferrion_ir::{Axis, Inst, Kernel, Op, SecondaryMap, Site, Size, SymbolDef, Value};
use ferrion_opt::Workspace;
use ferrion_opt::analysis::Uses;
use ferrion_opt::passes::{
    SplitLoop, Splittable, remove_dead_code, rollable_axes, rollable_dot_axes, slice_length,
    without_long_gathers,
};
use reaches::{Reach, reaches};
use std::collections::BTreeMap;

pub struct Profiler {
    kernel: Kernel,
    target: Target,
    uses: Uses,
    rollable: Vec<Axis>,
    summing_loop: Option<Inst>,
    /// The loops that are split, if it is, and the launches of that.
    split: Vec<SplitLoop>,
    launches: u32,
    has_dots: bool,
    walks: BTreeMap<Inst, Walk>,
    reaches: BTreeMap<Inst, Reach>,
    /// Blocks that take no registers: views, indices, masks, and what goes straight to a dot.
    is_free: SecondaryMap<Value, bool>,
    /// Those of them that come from no loaded block.
    is_formula: SecondaryMap<Value, bool>,
    /// The dimensions of each block along which it varies, and whether a dot went into it.
    varies: SecondaryMap<Value, u32>,
    from_dot: SecondaryMap<Value, bool>,
}

impl Profiler {
    pub fn new(kernel: &Kernel, target: &Target) -> Profiler {
        // The block sizes decide only how large the buffers are.
        let least = kernel.symbols.values().filter_map(|symbol| match *symbol {
            SymbolDef::Tuned { site, min, .. } => Some((site, min)),
            _ => None,
        });
        let shortened = without_long_gathers(kernel, &least.collect(), &mut Workspace::default());
        let kernel = shortened.ok().flatten().unwrap_or_else(|| kernel.clone());
        Profiler::of(roll_long_dots(remove_dead_code(kernel), target), target)
    }

    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// Whether memory runs along the tiles of `site` in an operand of a dot.
    pub fn runs_along(&self, site: Site) -> bool {
        let is_tiled = |axis: Axis| {
            matches!(axis, Axis::Symbol(symbol)
                if matches!(self.kernel.symbols[symbol], SymbolDef::Tuned { site: own, .. } if own == site))
        };
        self.kernel.walk(self.kernel.body).into_iter().map(|inst| &self.kernel.insts[inst]).any(|data| {
            let Op::Load(access) = &data.op else { return false };
            let (block, strides) = (data.results[0], &self.kernel.tensors[access.tensor].strides);
            let dim = self
                .kernel
                .ty(block)
                .axes
                .iter()
                .position(|&axis| is_tiled(axis))
                .filter(|_| self.is_free[block]);
            let mut dense =
                access.indices.iter().zip(strides).filter(|(_, stride)| **stride == Size::Const(1));
            dim.is_some_and(|dim| dense.any(|(&index, _)| self.varies[index] >> dim & 1 == 1))
        })
    }

    pub fn has_boxes_for_operands(&self) -> bool {
        let is_operand =
            |inst: Inst| self.kernel.insts[inst].results.iter().any(|&block| self.is_free[block]);
        self.reaches.iter().all(|(&inst, reach)| reach.is_box || !is_operand(inst))
    }

    /// Of the kernel as `schedule` splits it, if it can.
    pub fn split(&self, schedule: &Schedule) -> Option<Profiler> {
        let splittable = Splittable::of(&self.kernel, schedule).ok()?;
        let launches = splittable.launch_count() as u32;
        Some(Profiler { split: splittable.loops, launches, ..Profiler::of(splittable.kernel, &self.target) })
    }

    fn of(kernel: Kernel, target: &Target) -> Profiler {
        let uses = Uses::of(&kernel);
        let (mut is_free, mut varies, mut from_dot) =
            (SecondaryMap::new(), SecondaryMap::with_default(u32::MAX), SecondaryMap::new());
        let mut is_formula: SecondaryMap<Value, bool> = SecondaryMap::new();
        for inst in kernel.walk(kernel.body) {
            let (op, operands) = (&kernel.insts[inst].op, kernel.insts[inst].op.operands());
            for &result in &kernel.insts[inst].results {
                let is_view = matches!(op, Op::View { .. } | Op::Reshape(_));
                let of_formulas = operands.iter().all(|&x| is_formula[x] || kernel.ty(x).rank() == 0);
                is_formula[result] = of_formulas && (is_view || op.is_elementwise() || *op == Op::Iota);
                is_free[result] = is_formula[result]
                    || is_view
                    || (matches!(op, Op::Load(_)) && feeds_only_dots(&kernel, &uses, result));
                from_dot[result] = matches!(op, Op::Dot { .. }) || operands.iter().any(|&x| from_dot[x]);
                varies[result] = match op {
                    Op::View { source, dims } => {
                        let moves = |(d, dim): (usize, &Option<usize>)| {
                            u32::from(dim.is_some_and(|dim| varies[*source] >> dim & 1 == 1)) << d
                        };
                        dims.iter().enumerate().map(moves).sum()
                    }
                    _ if op.is_elementwise() => operands.iter().fold(0, |all, &x| all | varies[x]),
                    _ => u32::MAX,
                };
            }
        }
        let mut rollable = rollable_dot_axes(&kernel);
        rollable.retain(|&axis| slice_length(&kernel, axis) > Some(SHORT_DOT_AXIS));
        rollable.extend(rollable_axes(&kernel));
        Profiler {
            rollable,
            target: *target,
            split: Vec::new(),
            launches: 1,
            has_dots: kernel
                .walk(kernel.body)
                .iter()
                .any(|&it| matches!(kernel.insts[it].op, Op::Dot { .. })),
            walks: kernel
                .walk(kernel.body)
                .into_iter()
                .filter_map(|it| Some((it, Walk::of(&kernel, it)?)))
                .collect(),
            reaches: reaches(&kernel, target).unwrap_or_default(),
            summing_loop: summing_loop(&kernel, &uses),
            kernel,
            uses,
            is_free,
            is_formula,
            varies,
            from_dot,
        }
    }
}

fn feeds_only_dots(kernel: &Kernel, uses: &Uses, value: Value) -> bool {
    uses.users(value).iter().all(|&user| match kernel.insts[user].op {
        Op::View { .. } | Op::Reshape(_) => feeds_only_dots(kernel, uses, kernel.insts[user].results[0]),
        Op::Dot { acc, .. } => acc != value,
        _ => false,
    })
}
