//! What a root loop compiles to: one or more launches, and a workspace through which they pass values.

use crate::legality::collision_checks;
use crate::passes::{Repack, Rewriter, Splittable, cut_grid, without_long_gathers};
use crate::{Schedule, Stages};
use ferrion_ir::{
    Access, Axis, DType, GridDim, Kernel, Result, ScalarParam, Size, Tensor, TensorParam, Value,
};

pub struct Plan {
    /// They run in this order, each under its own schedule. Each takes the root loop's tensors and scalars.
    /// Unless the workspace is empty, its buffers follow the tensors, and [`Workspace::programs`] the scalars.
    pub launches: Vec<(Kernel, Schedule)>,
    pub workspace: Workspace,
}

impl Plan {
    pub fn of(kernel: &Kernel, schedule: &Schedule, stages: &mut Stages) -> Result<Plan> {
        let mut plan = Self::main_launches(kernel, schedule, stages)?;
        let like = &plan.launches[0].0;
        let checks = Vec::from_iter(collision_checks(kernel).into_iter().map(|check| {
            (
                Kernel { tensors: like.tensors.clone(), scalars: like.scalars.clone(), ..check },
                Schedule { block_sizes: schedule.block_sizes.clone(), ..Schedule::default() },
            )
        }));
        plan.launches.splice(0..0, checks);
        Ok(plan)
    }

    fn main_launches(kernel: &Kernel, schedule: &Schedule, stages: &mut Stages) -> Result<Plan> {
        let mut plan = Plan { launches: Vec::new(), workspace: Workspace::default() };
        let shortened = without_long_gathers(kernel, &schedule.block_sizes, &mut plan.workspace)?;
        let shortened = shortened.map(|kernel| stages.after("gathers", kernel)).transpose()?;
        let kernel = shortened.as_ref().unwrap_or(kernel);
        if let Some(repack) = Repack::wanted(kernel, schedule).filter(|_| plan.workspace.is_empty()) {
            let [copy, reader] = repack.launches(kernel, &mut plan.workspace);
            let plain = Schedule { block_sizes: schedule.block_sizes.clone(), ..Schedule::default() };
            plan.launches = vec![(copy, plain), (stages.after("repack", reader)?, schedule.clone())];
            return Ok(plan);
        }
        let parts = schedule.loop_parts.unwrap_or(1);
        let wanted = schedule.whole_programs.filter(|_| parts > 1 && plan.workspace.is_empty());
        let halves = wanted.and_then(|wanted| cut_grid(kernel, &schedule.block_sizes, wanted.into()));
        let rest = halves.as_ref().map_or(kernel, |[_, rest]| rest);
        let Some(splittable) = (parts > 1).then(|| Splittable::of(rest, schedule).ok()).flatten() else {
            plan.launches.push((kernel.clone(), schedule.clone()));
            return Ok(plan);
        };
        let split = splittable.launches(schedule, parts, &mut plan.workspace)?;
        if let Some([mut first, _]) = halves {
            (first.tensors, first.scalars) = (split[0].0.tensors.clone(), split[0].0.scalars.clone());
            plan.launches.push((first, schedule.clone()));
        }
        for (kernel, schedule) in split {
            plan.launches.push((stages.after("split", kernel)?, schedule));
        }
        Ok(plan)
    }

    /// Why `kernel` stays whole whatever parts a schedule asks for, if it does.
    pub fn obstacle(kernel: &Kernel, schedule: &Schedule) -> Option<&'static str> {
        let schedule = Schedule { loop_parts: schedule.loop_parts.max(Some(2)), ..schedule.clone() };
        let shortened =
            without_long_gathers(kernel, &schedule.block_sizes, &mut Workspace::default()).ok()?;
        Splittable::of(shortened.as_ref().unwrap_or(kernel), &schedule).err()
    }
}

/// Memory that the caller lends to one run of a plan. A launch writes each part before a later one reads it,
/// so it needs no clearing and keeps nothing between runs: any stream or graph may bring its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    /// The root loop's grid, with its block sizes fixed. It has no dimension if all programs share the buffers.
    pub grid: Vec<GridDim>,
    /// Each buffer's bytes for one program of that grid, a multiple of 16. They lie one after another.
    pub buffers: Vec<u64>,
}

impl Workspace {
    /// Gives `kernel` a tensor that has a block of these `sizes` for each program of `grid`.
    pub(crate) fn add_buffer(
        &mut self,
        kernel: &mut Kernel,
        grid: &[GridDim],
        name: &str,
        dtype: DType,
        sizes: &[u64],
    ) -> Tensor {
        if self.is_empty() {
            kernel.scalars.push(ScalarParam { name: "programs".into(), dtype: DType::I64, multiple_of: 1 });
            self.grid = grid.to_vec();
        }
        let counted = Size::Param(kernel.scalars.keys().next_back().expect("the count is the last scalar"));
        let programs = grid.iter().try_fold(1u64, |all, dim| all.checked_mul(dim.static_count()?));
        let bytes = (sizes.iter().product::<u64>() * u64::from(dtype.bytes())).next_multiple_of(16);
        self.buffers.push(bytes);
        let (each, constant) = (bytes / u64::from(dtype.bytes()), |number: u64| Size::Const(number as i64));
        let strides = (1..=sizes.len()).map(|dim| sizes[dim..].iter().product());
        let alias_set = kernel.tensors.values().map(|tensor| tensor.alias_set + 1).max().unwrap_or(0);
        kernel.tensors.push(TensorParam {
            name: name.into(),
            dtype,
            sizes: [programs.map_or(counted, constant)]
                .into_iter()
                .chain(sizes.iter().copied().map(constant))
                .collect(),
            strides: [each].into_iter().chain(strides).map(constant).collect(),
            alignment: 16,
            wide: programs.is_none_or(|programs| programs.saturating_mul(each) > i32::MAX as u64),
            alias_set,
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    pub fn programs(&self, scalars: &[u64]) -> u64 {
        self.grid.iter().map(|dim| dim.count(scalars)).fold(1, u64::saturating_mul)
    }

    #[inline]
    pub fn bytes(&self, scalars: &[u64]) -> u64 {
        if self.is_empty() { 0 } else { self.programs(scalars).saturating_mul(self.buffers.iter().sum()) }
    }

    /// Where each buffer starts.
    pub fn offsets(&self, scalars: &[u64]) -> impl Iterator<Item = u64> {
        let programs = self.programs(scalars);
        self.buffers
            .iter()
            .scan(0, move |next, bytes| Some(std::mem::replace(next, *next + bytes * programs)))
    }
}

/// All of the block with these `axes` that a buffer has at the scalar indices `place`.
pub(crate) fn buffer_access(rw: &mut Rewriter<'_>, tensor: Tensor, place: &[Value], axes: &[Axis]) -> Access {
    let mut indices = Vec::from_iter(place.iter().map(|&index| rw.splat(index, axes)));
    indices.extend((0..axes.len()).map(|dim| rw.coordinate(DType::I32, axes, dim)));
    Access { tensor, indices, mask: None, base: None }
}
