//! The back end for CPUs.

mod plan;

pub use plan::{Isa, Plan, Target};

use crate::{BlockSizes, Schedule};
use ferrion_ir::{Error, ErrorKind, Kernel, Result, SymbolDef};

pub fn compile(_kernel: &Kernel, _schedule: &Schedule, _target: &Target) -> Result<Plan> {
    Err(Error::new(ErrorKind::Unsupported, "this build cannot lower kernels for the CPU"))
}

/// Schedules worth trying, best first. Sites in `pinned` keep their size.
pub fn candidates(kernel: &Kernel, _target: &Target, pinned: &BlockSizes) -> Vec<Schedule> {
    let sizes = kernel.symbols.values().filter_map(|symbol| match *symbol {
        SymbolDef::Tuned { site, min, max, .. } => {
            Some((site, pinned.get(&site).copied().unwrap_or(32.clamp(min, max))))
        }
        _ => None,
    });
    vec![Schedule { block_sizes: sizes.collect(), ..Schedule::default() }]
}

/// The schedules one step away from `schedule`.
pub fn neighbours(_kernel: &Kernel, _target: &Target, _schedule: &Schedule) -> Vec<Schedule> {
    Vec::new()
}
