//! Splits a loop whose carried values merge, so that a kernel with few programs still fills the device.
//!
//! The first launch has `parts` programs for each of the root loop's. Each runs one range of the loop's turns, and
//! leaves what it carries in the workspace. The second launch merges those in order, and runs the rest of the
//! program. No launch waits and no sum is atomic, so under one config the results repeat exactly.

mod merge;
mod ranges;

use super::{Pass, Rewriter, remove_dead_code};
use crate::analysis::{Merge, Merges, Uses};
use crate::{Plan, Schedule, Workspace};
use ferrion_ir::{
    Access, BinaryOp, DType, GridDim, Inst, Kernel, Op, Result, ScalarParam, Size, Step, Tensor, TensorParam,
    Type, Value,
};

/// A loop that can be split.
pub struct Splittable {
    pub around: Inst,
    merges: Vec<Merge>,
}

impl Splittable {
    /// The kernel's first loop, if its carried values merge and nothing is written before it ends.
    pub fn of(kernel: &Kernel) -> Option<Splittable> {
        let op = |inst: Inst| &kernel.insts[inst].op;
        let around =
            *kernel.regions[kernel.body].insts.iter().find(|&&it| matches!(op(it), Op::For { .. }))?;
        let Op::For { step, body, .. } = *op(around) else { return None };
        let ascends = matches!(kernel.op(step), Some(Op::Length(_)))
            || kernel.constant(step).is_some_and(|step| step.as_int() > 0);
        let before = kernel.walk(kernel.body).into_iter().take_while(|&inst| inst != around);
        let is_pure = before
            .chain(kernel.walk(body))
            .all(|it| !op(it).has_effect() || matches!(op(it), Op::Assert { .. }));
        if !ascends || !is_pure || !kernel.shared.is_empty() || kernel.waits() {
            return None;
        }
        let uses = Uses::of(kernel);
        let Merges { carried: merges, is_watched } = Merges::of(kernel, &uses, around);
        let is_handled = |(merge, &result): (&Merge, &Value)| match merge {
            _ if kernel.dtype(result).is_narrow_float() => false,
            Merge::Fold(_) => true,
            Merge::Rescaled(rescaling) => merge::may_start_finite(kernel, &uses, body, rescaling.extremum),
            Merge::Payload { .. } | Merge::Linear | Merge::None => false,
        };
        let all_handled = merges.iter().zip(&kernel.insts[around].results).all(is_handled);
        (all_handled && !is_watched && !merges.is_empty()).then_some(Splittable { around, merges })
    }

    pub fn plan(&self, kernel: &Kernel, schedule: &Schedule, parts: u32) -> Result<Plan> {
        let fixed = kernel.specialise(&|site| schedule.block_sizes.get(&site).copied())?;
        let mut kernel = kernel.clone();
        let (buffers, workspace) = add_buffers(&mut kernel, &fixed, self.around, parts);
        let split = Split { of: self, parts, buffers };

        let mut in_parts = Schedule { loop_parts: None, ..schedule.clone() };
        if in_parts.loop_order.is_empty() {
            in_parts.loop_order.extend((0..kernel.grid.len()).rev());
        }
        in_parts.loop_order.push(kernel.grid.len());
        let merging = Schedule { block_sizes: schedule.block_sizes.clone(), ..Schedule::default() };
        Ok(Plan {
            launches: vec![(split.parts(&kernel), in_parts), (split.rest(&kernel), merging)],
            workspace,
        })
    }
}

/// Gives `kernel` a tensor for each carried value, indexed by program, part and lane.
fn add_buffers(kernel: &mut Kernel, fixed: &Kernel, around: Inst, parts: u32) -> (Vec<Tensor>, Workspace) {
    let counted =
        kernel.scalars.push(ScalarParam { name: "programs".into(), dtype: DType::I64, multiple_of: 1 });
    let programs = fixed.grid.iter().try_fold(1u64, |all, dim| all.checked_mul(dim.static_count()?));
    let mut workspace = Workspace { grid: fixed.grid.clone(), buffers: Vec::new() };
    let add = |&result: &Value| {
        let ty = fixed.ty(result);
        let sizes = [vec![parts.into()], ty.lengths()].concat();
        let bytes = (u64::from(parts) * ty.elements() * u64::from(ty.dtype.bytes())).next_multiple_of(16);
        workspace.buffers.push(bytes);
        let each = bytes / u64::from(ty.dtype.bytes());
        let strides = (1..=sizes.len()).map(|dim| sizes[dim..].iter().product());
        let constant = |number: u64| Size::Const(number as i64);
        let alias_set = kernel.tensors.values().map(|tensor| tensor.alias_set + 1).max().unwrap_or(0);
        kernel.tensors.push(TensorParam {
            name: format!("partial_{}", fixed.values[result].name.as_deref().unwrap_or("result")),
            dtype: ty.dtype,
            sizes: [programs.map_or(Size::Param(counted), constant)]
                .into_iter()
                .chain(sizes.iter().copied().map(constant))
                .collect(),
            strides: [each].into_iter().chain(strides).map(constant).collect(),
            alignment: 16,
            wide: programs.is_none_or(|programs| programs.saturating_mul(each) > i32::MAX as u64),
            alias_set,
        })
    };
    (fixed.insts[around].results.iter().map(add).collect(), workspace)
}

struct Split<'a> {
    of: &'a Splittable,
    parts: u32,
    buffers: Vec<Tensor>,
}

struct Unchanged;

impl Pass for Unchanged {}

impl Split<'_> {
    /// The first launch.
    fn parts(&self, kernel: &Kernel) -> Kernel {
        let around = self.of.around;
        let mut rw = Rewriter::new(kernel);
        let last = Size::Const(self.parts.into());
        rw.new.grid.push(GridDim { begin: Size::Const(0), end: last, step: Step::Index(Size::Const(1)) });
        self.copy(&mut rw, true);
        let Op::For { begin, end, step, inits, body } = rw.op(around) else { unreachable!("it is a loop") };
        let part = rw.emit(Op::ProgramId(kernel.grid.len()), rw.ty(begin));
        let [begin, end] = ranges::Ranges::new(&mut rw, [begin, end, step], self.parts).bounds(&mut rw, part);
        let inits = merge::starts(&mut rw, &self.of.merges, &inits, part);
        let body = rw.copy_region(&mut Unchanged, body);
        let new = rw.replace(&Unchanged, around, Op::For { begin, end, step, inits, body });
        let program = ranges::program_number(&mut rw);
        for (slot, state) in rw.new.insts[new].results.clone().into_iter().enumerate() {
            let access = self.access(&mut rw, slot, [program, part]);
            rw.emit_all(Op::Store(access, state), Vec::new());
        }
        remove_dead_code(rw.new)
    }

    /// The second launch.
    fn rest(&self, kernel: &Kernel) -> Kernel {
        let results = &kernel.insts[self.of.around].results;
        let mut rw = Rewriter::new(kernel);
        rw.new.name += "_merge";
        self.copy(&mut rw, true);
        let Op::For { begin, end, step, .. } = rw.op(self.of.around) else { unreachable!("it is a loop") };
        let used = ranges::Ranges::new(&mut rw, [begin, end, step], self.parts).used(&mut rw);
        let program = ranges::program_number(&mut rw);
        let types = Vec::from_iter(results.iter().map(|&result| kernel.ty(result).clone()));
        let load = |rw: &mut Rewriter<'_>, part: Value| {
            let load = |(slot, ty): (usize, &Type)| {
                let access = self.access(rw, slot, [program, part]);
                rw.emit(Op::Load(access), ty.clone())
            };
            Vec::from_iter(types.iter().enumerate().map(load))
        };
        let [zero, one] = [0, 1].map(|number| rw.int_like(number, used));
        let inits = load(&mut rw, zero);
        let body = rw.build_region([&[rw.ty(used)], &types[..]].concat(), |rw, params| {
            let next = load(rw, params[0]);
            merge::merged(rw, &self.of.merges, &params[1..], &next)
        });
        let merged = rw.emit_all(Op::For { begin: one, end: used, step: one, inits, body }, types.clone());
        rw.bind_all(results, &merged);
        self.copy(&mut rw, false);
        remove_dead_code(rw.new)
    }

    /// Copies what stands before the loop, or else what stands after it.
    fn copy(&self, rw: &mut Rewriter<'_>, before: bool) {
        let mut halves = rw.old.regions[rw.old.body].insts.split(|&inst| inst == self.of.around);
        for &inst in halves.nth(usize::from(!before)).unwrap_or_default() {
            rw.loc = rw.old.insts[inst].loc;
            rw.copy(&mut Unchanged, inst);
        }
        rw.loc = rw.old.insts[self.of.around].loc;
    }

    fn access(&self, rw: &mut Rewriter<'_>, slot: usize, place: [Value; 2]) -> Access {
        let axes = &rw.old.ty(rw.old.insts[self.of.around].results[slot]).axes;
        let mut indices = place.map(|index| rw.splat(index, axes)).to_vec();
        indices.extend((0..axes.len()).map(|dim| rw.coordinate(DType::I32, axes, dim)));
        Access { tensor: self.buffers[slot], indices, mask: None, base: None }
    }
}

fn apply(rw: &mut Rewriter<'_>, op: BinaryOp, a: Value, b: i128) -> Value {
    let b = rw.int_like(b, a);
    rw.binary(op, a, b)
}
