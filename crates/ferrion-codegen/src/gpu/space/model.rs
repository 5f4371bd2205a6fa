//! What the cost model makes of a whole schedule, with its splitting.

use super::constants::Constants;
use super::estimate::{Run, Time, Way};
use super::profile::Profile;
use super::profiler::Profiler;
use crate::gpu::choices::{BLOCKS, blocks_per_program, most_stages};
use crate::gpu::{Feature, Target, stretch};
use crate::{BlockSizes, Estimate, Schedule};
use ferrion_ir::{Kernel, Site};
use ferrion_opt::Workspace;
use ferrion_opt::passes::{Repack, Slice, whole_rows};
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

/// One kernel on one GPU.
pub struct Model<'a> {
    kernel: &'a Kernel,
    pub target: &'a Target,
    pub whole: Profiler,
    /// The sites of a product's rows and columns, if they can be stretched.
    pub stretchable: [Option<Site>; 2],
    slice: OnceCell<Option<Slice>>,
    /// The kernel as it is split, for each length into which its slice is cut.
    split: RefCell<BTreeMap<u64, Option<Profiler>>>,
}

/// The launches of a schedule, counted.
#[derive(Clone)]
pub struct Work {
    /// The programs that are not split, where others are.
    pub whole: Option<Profile>,
    pub profile: Profile,
}

impl<'a> Model<'a> {
    pub fn new(kernel: &'a Kernel, target: &'a Target) -> Self {
        Model {
            kernel,
            target,
            whole: Profiler::new(kernel, target),
            stretchable: stretch::sites(kernel),
            slice: OnceCell::new(),
            split: RefCell::default(),
        }
    }

    /// `None` if the kernel cannot be split.
    pub fn in_parts(&self, sizes: &BlockSizes, parts: u32, team: u32) -> Option<Profile> {
        let schedule =
            Schedule { block_sizes: sizes.clone(), loop_parts: Some(parts), ..Schedule::default() };
        let slice = self.slice.get_or_init(|| Slice::of(self.whole.kernel()));
        let chunk = slice.map_or(0, |slice| slice.chunk(self.whole.kernel(), &schedule));
        let mut split = self.split.borrow_mut();
        let profiler = split.entry(chunk).or_insert_with(|| self.whole.split(&schedule));
        profiler.as_ref()?.profile(sizes, team, parts)
    }

    /// With up to `wanted` of the programs whole, and the rest in parts.
    pub fn with_whole(&self, whole: &Profile, in_parts: &Profile, wanted: u32) -> Option<Work> {
        let is_static =
            self.kernel.grid.iter().all(|dim| dim.begin.constant().and(dim.end.constant()).is_some());
        let counts = Vec::from_iter(whole.grid.iter().map(|&count| count as u64));
        let (dim, steps, _) = whole_rows(&counts, wanted.into()).filter(|_| is_static)?;
        Some(Work {
            whole: Some(whole.cut_to(dim, steps as f64)),
            profile: in_parts.cut_to(dim, whole.grid[dim] - steps as f64),
        })
    }

    /// `None` if the block sizes do not fit the kernel.
    pub fn case(&self, schedule: &Schedule) -> Option<Case> {
        let sizes = &stretch::tile_lengths(self.kernel, schedule);
        let team = blocks_per_program(self.kernel, schedule, self.target);
        let whole = self.whole.profile(sizes, team, 1)?;
        let parts = schedule.loop_parts.filter(|&parts| parts > 1);
        let work = match parts.and_then(|parts| self.in_parts(sizes, parts, team)) {
            Some(profile) => {
                (schedule.whole_programs.and_then(|wanted| self.with_whole(&whole, &profile, wanted)))
                    .unwrap_or(Work { whole: None, profile })
            }
            None => Work { whole: None, profile: whole },
        };
        let stages = schedule.num_stages.unwrap_or(if work.profile.dots.is_empty() { 1 } else { 4 });
        let blocks = schedule.options.get(BLOCKS).map_or(1, |&blocks| blocks.clamp(1, 8) as u32);
        let way = Way {
            warps: 1 << schedule.num_warps.unwrap_or(4).clamp(1, 32).ilog2(),
            stages: stages.clamp(
                1,
                if team > 1 && work.profile.dots.is_empty() { 1 } else { most_stages(self.target) },
            ),
            blocks,
            persists: schedule.persistent == Some(true) && team == 1,
        };
        Some(Case { work, way, target: *self.target })
    }
}

impl Work {
    pub fn time(&self, target: &Target, way: Way, constants: &Constants) -> Time {
        let time = Run::new(&self.profile, target, way).time(constants);
        let Some(whole) = &self.whole else { return time };
        let first = Run::new(whole, target, way).time(constants);
        Time { cycles: first.cycles + time.cycles - constants.launch + constants.further_launch, ..first }
    }
}

/// One kernel under one schedule: all that its time depends on, but for the constants.
pub struct Case {
    pub(super) work: Work,
    pub(super) way: Way,
    target: Target,
}

impl Case {
    /// For each of `schedules` whose block sizes fit.
    pub fn of(kernel: &Kernel, target: &Target, schedules: &[Schedule]) -> Vec<Option<Case>> {
        let model = Model::new(kernel, target);
        schedules.iter().map(|schedule| model.case(schedule)).collect()
    }

    pub fn seconds(&self, constants: &Constants) -> f64 {
        self.work.time(&self.target, self.way, constants).cycles
            / self.target.generation().rates.cycles_per_second
    }
}

/// Dense multiply-adds of 16-bit operands in a cycle of a multiprocessor, from the H100's data sheet.
const WGMMA_PRODUCTS: f64 = 2048.0;
/// The same of float32 operands, off the tensor cores.
const SCALAR_PRODUCTS: f64 = 128.0;
/// A guess at how many times its bytes a scattered copy moves: it writes them once, and reads a sector for a few.
const SCATTERED_COPY: f64 = 8.0;

pub fn reading_copy(kernel: &Kernel, repack: &Repack) -> Kernel {
    let [_, reader] = repack.launches(kernel, &mut Workspace::default());
    reader
}

pub fn expectation(kernel: &Kernel, target: &Target, schedule: &Schedule) -> Option<Estimate> {
    let repack = Repack::wanted(kernel, schedule);
    let dense = repack.as_ref().map(|repack| reading_copy(kernel, repack));
    let model = Model::new(dense.as_ref().unwrap_or(kernel), target);
    let (case, profile) = (model.case(schedule)?, model.whole.profile(&schedule.block_sizes, 1, 1)?);
    let rates = &target.generation().rates;
    let cycles = rates.cycles_per_second * f64::from(target.multiprocessors);
    let peak = if target.has(Feature::Wgmma) { WGMMA_PRODUCTS } else { rates.mma_products };
    let (mut flops, mut compute_seconds) = (0.0, 0.0);
    for dot in &profile.dots {
        let products = profile.programs() * profile.fill * dot.count * dot.rows * dot.columns * dot.depth;
        flops += 2.0 * products;
        compute_seconds += products
            / cycles
            / if dot.on_tensor_cores { peak * 2.0 / dot.element_bytes } else { SCALAR_PRODUCTS };
    }
    let bytes = profile.read_bytes + profile.written_bytes;
    let copying = repack.map_or(0.0, |repack| {
        let launch = Constants::FITTED.further_launch / rates.cycles_per_second;
        launch + SCATTERED_COPY * repack.bytes as f64 / target.memory_bytes_per_second()
    });
    Some(Estimate {
        seconds: case.seconds(&Constants::FITTED) + copying,
        bytes,
        memory_seconds: bytes / target.memory_bytes_per_second(),
        flops,
        compute_seconds,
        limit: case.work.time(target, case.way, &Constants::FITTED).limit,
    })
}
