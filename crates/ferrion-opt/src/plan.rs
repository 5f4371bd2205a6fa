//! What a root loop compiles to: one or more launches, and a workspace through which they pass values.

use crate::passes::Splittable;
use crate::{Schedule, Stages};
use ferrion_ir::{GridDim, Kernel, Result};

pub struct Plan {
    /// They run in this order, each under its own schedule. Each takes the root loop's tensors and scalars.
    /// Unless the workspace is empty, its buffers follow the tensors, and [`Workspace::programs`] the scalars.
    pub launches: Vec<(Kernel, Schedule)>,
    pub workspace: Workspace,
}

impl Plan {
    pub fn of(kernel: &Kernel, schedule: &Schedule, stages: &mut Stages) -> Result<Plan> {
        let parts = schedule.loop_parts.unwrap_or(1);
        let Some(splittable) = (parts > 1).then(|| Splittable::of(kernel)).flatten() else {
            return Ok(Plan {
                launches: vec![(kernel.clone(), schedule.clone())],
                workspace: Workspace::default(),
            });
        };
        let Plan { launches, workspace } = splittable.plan(kernel, schedule, parts)?;
        let checked =
            launches.into_iter().map(|(kernel, schedule)| Ok((stages.after("split", kernel)?, schedule)));
        Ok(Plan { launches: checked.collect::<Result<_>>()?, workspace })
    }
}

/// Memory that the caller lends to one run of a plan. A launch writes each part before a later one reads it,
/// so it needs no clearing and keeps nothing between runs: any stream or graph may bring its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    /// The root loop's grid, with its block sizes fixed.
    pub grid: Vec<GridDim>,
    /// Each buffer's bytes for one program of that grid, a multiple of 16. They lie one after another.
    pub buffers: Vec<u64>,
}

impl Workspace {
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
