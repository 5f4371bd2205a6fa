//! Splits a kernel's long loops into parts, so that a kernel with few programs still fills the device.
//!
//! A split loop is a launch with `parts` programs for each of the root loop's. Each runs one range of the turns,
//! and leaves what it carries in the workspace. Whatever needs the loop's results merges those, in a later launch:
//!
//! | The kernel | Its launches |
//! |---|---|
//! | A sum, or an online softmax | The parts; the merge, with the rest of the program |
//! | A loop that only stores | The parts |
//! | A scan, whose stores show what it carries | Each part's total; each part again, from the totals before it |
//! | A softmax of a long slice | The maxima; the sums; the stores |
//!
//! No launch waits and no sum is atomic, so under one config the results repeat exactly.

mod carry;
mod launches;
mod memory;
mod merge;
mod ranges;
mod slices;
mod waves;

pub use carry::Carried;
pub(super) use ranges::program_number;
pub use slices::Slice;
pub(crate) use waves::cut_grid;
pub use waves::whole_rows;

use super::Rewriter;
use crate::analysis::{Indices, Merges, Uses};
use crate::{BlockSizes, Schedule};
use ferrion_ir::{BinaryOp, Inst, Kernel, Op, Value};
use memory::Memory;

/// Why a kernel stays whole.
pub type Obstacle = &'static str;

/// A kernel with the loops of its body that can be split.
pub struct Splittable {
    pub kernel: Kernel,
    pub loops: Vec<SplitLoop>,
    /// Whether what follows the last of them needs a launch of its own.
    pub has_tail: bool,
}

pub struct SplitLoop {
    pub around: Inst,
    pub carried: Vec<Carried>,
    /// Whether its effects depend on what it carries, so that it runs twice.
    pub is_scan: bool,
}

impl Splittable {
    /// A kernel without loops has its longest slice cut into one first.
    pub fn of(kernel: &Kernel, schedule: &Schedule) -> Result<Splittable, Obstacle> {
        let looped = match Slice::of(kernel) {
            Some(slice) => slice.looped(kernel, slice.chunk(kernel, schedule)),
            None => None,
        };
        Splittable::of_loops(looped.unwrap_or_else(|| kernel.clone()), &schedule.block_sizes)
    }

    pub fn of_loops(kernel: Kernel, sizes: &BlockSizes) -> Result<Splittable, Obstacle> {
        if !kernel.shared.is_empty() || kernel.waits() {
            return Err("the kernel meets other ranks");
        }
        let kernel = super::remove_dead_code(kernel);
        let fixed =
            kernel.specialise(&|site| sizes.get(&site).copied()).or(Err("its block sizes do not fit"))?;
        let (uses, indices) = (Uses::of(&kernel), Indices::of(&fixed));
        let memory = Memory { kernel: &fixed, uses: &uses, indices: &indices };
        let (mut loops, mut obstacle) = (Vec::new(), None);
        for &inst in &kernel.regions[kernel.body].insts {
            if matches!(kernel.insts[inst].op, Op::For { .. }) {
                match SplitLoop::of(&kernel, &memory, inst) {
                    Ok(split) => loops.push(split),
                    Err(cause) => obstacle = obstacle.or(Some(cause)),
                }
            }
        }
        // What stands between the loops may forbid the later ones only.
        while let Some(last) = loops.last() {
            let arounds = Vec::from_iter(loops.iter().map(|it| it.around));
            match memory.allows_launches(&arounds) {
                Ok(()) => {
                    let has_tail = memory.needs_tail(&arounds, !last.carried.is_empty());
                    return Ok(Splittable { kernel, loops, has_tail });
                }
                Err(cause) => obstacle = Some(cause),
            }
            loops.pop();
        }
        Err(obstacle.unwrap_or("it has no loop or long slice outside a branch"))
    }

    pub fn launch_count(&self) -> usize {
        self.loops.iter().map(|it| 1 + usize::from(it.is_scan)).sum::<usize>() + usize::from(self.has_tail)
    }
}

impl SplitLoop {
    fn of(kernel: &Kernel, memory: &Memory<'_>, around: Inst) -> Result<SplitLoop, Obstacle> {
        let Merges { carried: merges, is_watched } = Merges::of(kernel, memory.uses, around);
        let carried = (0..merges.len()).map(|slot| Carried::of(kernel, memory.uses, around, &merges, slot));
        let mut carried: Vec<Carried> = carried.collect::<Result<_, _>>()?;
        if is_watched {
            carried.iter_mut().for_each(|it| it.reduction = None);
        }
        memory.keeps_turns_apart(around, is_watched)?;
        Ok(SplitLoop { around, carried, is_scan: is_watched })
    }
}

/// `inst` and all that it contains.
pub(super) fn nest(kernel: &Kernel, inst: Inst) -> Vec<Inst> {
    let inside = kernel.insts[inst].op.regions().into_iter().flat_map(|region| kernel.walk(region));
    [inst].into_iter().chain(inside).collect()
}

/// Whether `op` does more than give values and check them.
fn acts(op: &Op) -> bool {
    op.has_effect() && !matches!(op, Op::Assert { .. })
}

fn apply(rw: &mut Rewriter<'_>, op: BinaryOp, a: Value, b: i128) -> Value {
    let b = rw.int_like(b, a);
    rw.binary(op, a, b)
}
