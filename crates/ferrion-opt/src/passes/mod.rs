//! Rewrites of the tile IR that every back end can use. Each takes a kernel and returns a new one.

mod cut;
mod dead_code;
mod exits;
mod masking;
mod pad;
mod repack;
mod rewrite;
mod roll;
mod simplify;
mod split;

pub use cut::{cut, pieces};
pub use dead_code::remove_dead_code;
pub use pad::pad;
pub use repack::{REPACK, Repack};
pub use rewrite::{Pass, Rewriter};
pub use roll::{
    chunk_square_dots, roll, roll_all, rollable_axes, rollable_dot_axes, slice_length, without_long_gathers,
};
pub use simplify::simplify;
pub(crate) use split::cut_grid;
pub use split::{Slice, SplitLoop, Splittable, whole_rows};

use crate::Schedule;
use ferrion_ir::{Kernel, Result};

/// Fixes the block sizes and simplifies with them known.
pub fn prepare(kernel: &Kernel, schedule: &Schedule) -> Result<Kernel> {
    let kernel = simplify(&kernel.specialise(&|site| schedule.block_sizes.get(&site).copied())?);
    kernel.foresee_failure()?;
    Ok(exits::exit_early(kernel))
}
