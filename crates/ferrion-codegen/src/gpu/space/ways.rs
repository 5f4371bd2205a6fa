//! The ways to run a kernel at given block sizes that are worth rating.

use super::constants::Constants;
use super::estimate::Way;
use super::model::{Model, Work};
use super::profile::{LEAST_FETCHED_BYTES, Profile};
use crate::gpu::choices::{BACKWARDS, BLOCKS, CLUSTER_SIZES, MOST_SPLIT_SUMS, MULTIPLIER, TEAM, most_stages};
use crate::gpu::compile::RESIDENT_LANES;
use crate::gpu::decide::LEAST_PANEL_BYTES;
use crate::gpu::layout::LINE_BYTES;
use crate::gpu::thread::WARP;
use crate::gpu::{Feature, Target, stretch};
use crate::{BlockSizes, Schedule};

/// What is worth having on its way, in a loop of chained dots and in one of plain dots.
const CHAINED_BYTES_AHEAD: f64 = (192 << 10) as f64;
const PLAIN_BYTES_AHEAD: f64 = (192 << 10) as f64;
/// A loop without dots fetches ahead from this many turns on, in this many stages.
const LEAST_FETCHED_TURNS: f64 = 4.0;
const MOST_PLAIN_STAGES: f64 = 3.0;
/// The most that a config may state.
pub const MOST_PARTS: f64 = 1024.0;
/// A split that saves less than a launch takes is not rated.
const LEAST_SPLIT_CYCLES: f64 = 8000.0;
/// Splitting the last wave takes two more kernels and a workspace, so it must promise to gain this much.
const LAST_WAVE_DOUBT: f64 = 1.08;
/// A transposed right operand whose stretched tile has narrow panels is this much slower than the model expects.
const NARROW_PANEL_DOUBT: f64 = 1.25;
/// A workspace larger than this would cost more memory than a user expects of a call.
const MOST_WORKSPACE_BYTES: f64 = (64 << 20) as f64;

/// Half of an H100's L2 cache, and the factor by which a reduction at least reads more than it writes.
const CACHE_BYTES: f64 = 25e6;
const REDUCED: f64 = 16.0;
/// About a hundred for each multiprocessor.
const MANY_PROGRAMS: f64 = 16384.0;
/// About six waves.
const FEW_PROGRAMS: f64 = 800.0;

/// A `wgmma` has at most 256 columns.
const STRETCHED_SIZES: [u64; 3] = [32, 64, 128];
const MOST_STRETCHED_ROWS: f64 = 256.0;
const LEAST_TURNED_TURNS: f64 = 32.0;

pub struct Rated {
    pub schedule: Schedule,
    pub cycles: f64,
}

/// How many blocks can share a program.
pub fn cluster_sizes(profile: &Profile) -> impl Iterator<Item = u32> {
    let sizes = CLUSTER_SIZES.into_iter().map(|blocks| blocks as u32);
    sizes.filter(|blocks| blocks.is_power_of_two() || !profile.dots.is_empty())
}

/// `least` is the profile of the smallest block sizes. Rows that are long even then get ways of their own.
pub fn rate(model: &Model<'_>, sizes: &BlockSizes, least: &Profile) -> Vec<Rated> {
    let Some(alone) = model.whole.profile(sizes, 1, 1) else { return Vec::new() };
    let fills_registers = least.largest >= RESIDENT_LANES as f64 / 2.0;
    let rated = |work: Work| rate_work(model, &work, sizes, fills_registers);
    let unsplit = teams(model, sizes, &alone, least).into_iter().chain([alone.clone()]);
    let mut found = Vec::from_iter(unsplit.flat_map(|profile| rated(Work { whole: None, profile })));
    if alone.dealt == 1.0 && found.iter().all(|it| it.cycles > LEAST_SPLIT_CYCLES) {
        found.extend(splits(model, sizes, &alone).into_iter().flat_map(rated));
    }
    found
}

/// The same for `sizes` with a product's tile stretched, where one `wgmma` can then take both of its pieces.
pub fn rate_stretched(model: &Model<'_>, sizes: &BlockSizes, least: &Profile) -> Vec<Vec<Rated>> {
    let mut found = Vec::new();
    for (side, site) in model.stretchable.into_iter().enumerate().filter(|_| model.target.has(Feature::Wgmma))
    {
        let Some((site, &size)) = site.and_then(|site| Some((site, sizes.get(&site)?))) else { continue };
        let is_transposed = model.whole.runs_along(site);
        for more in [16, 32, 64].into_iter().filter(|&more| more < size && STRETCHED_SIZES.contains(&size)) {
            let lengths = BlockSizes::from_iter(sizes.clone().into_iter().chain([(site, size + more)]));
            let Some(alone) = model.whole.profile(&lengths, 1, 1) else { continue };
            let [dot] = alone.dots[..] else { continue };
            let is_one_operand = match is_transposed {
                true => dot.element_bytes == 2.0 && 2 * more >= LEAST_PANEL_BYTES.into(),
                false => dot.depth * dot.element_bytes <= LINE_BYTES.into(),
            };
            // The transposed product is slow to store.
            let is_worth_it = side == 1 || alone.turns >= LEAST_TURNED_TURNS;
            let is_plain = dot.on_tensor_cores && !dot.is_promoted && model.whole.has_boxes_for_operands();
            if !(is_plain && is_one_operand && is_worth_it && dot.rows <= MOST_STRETCHED_ROWS) {
                continue;
            }
            let mut ways = Vec::new();
            for profile in teams(model, &lengths, &alone, least).into_iter().chain([alone]) {
                ways.extend(rate_work(model, &Work { whole: None, profile }, &lengths, false));
            }
            ways.retain(|it| it.schedule.num_warps.is_some_and(|n| n >= 4 && f64::from(16 * n) <= dot.rows));
            if side == 1 && is_transposed && 2 * more < LINE_BYTES.into() {
                ways.iter_mut().for_each(|it| it.cycles *= NARROW_PANEL_DOUBT);
            }
            found.push(ways);
        }
    }
    found
}

fn rate_work(model: &Model<'_>, work: &Work, lengths: &BlockSizes, fills_registers: bool) -> Vec<Rated> {
    let rate = |way: Way| {
        let mut schedule = schedule(work, way);
        stretch::state_lengths(&mut schedule, lengths, model.stretchable);
        let doubt = if work.whole.is_some() { LAST_WAVE_DOUBT } else { 1.0 };
        Rated { schedule, cycles: doubt * work.time(model.target, way, &Constants::FITTED).cycles }
    };
    let widest = work.whole.as_ref().unwrap_or(&work.profile);
    ways(widest, model.target, fills_registers).into_iter().map(rate).collect()
}

/// The clusters that may pay.
fn teams(model: &Model<'_>, sizes: &BlockSizes, alone: &Profile, least: &Profile) -> Vec<Profile> {
    let multiprocessors = f64::from(model.target.multiprocessors);
    let is_idle = |team: u32| alone.programs() * f64::from(team) <= multiprocessors;
    let has_long_rows = least.is_rolled && least.dots.is_empty();
    // Otherwise smaller blocks make as many programs as a team could, at no cost.
    let has_few_rows = least.reductions > 0.0 && least.programs() <= 8.0 * multiprocessors;
    let pays = |shared: &Profile| match shared.dots.is_empty() {
        true if has_long_rows && !shared.is_rolled => true,
        true => has_few_rows && is_idle(shared.team) && shared.largest >= 1024.0,
        false => (1.0..=MOST_SPLIT_SUMS as f64).contains(&shared.split_sums) && shared.turns >= 4.0,
    };
    let teams = cluster_sizes(alone)
        .filter(|&team| team > 1 && model.target.has(Feature::Clusters) && (has_long_rows || is_idle(team)));
    teams.filter_map(|team| model.whole.profile(sizes, team, 1)).filter(pays).collect()
}

/// The splits that fill a whole number of waves, and that of the last wave alone.
pub fn splits(model: &Model<'_>, sizes: &BlockSizes, alone: &Profile) -> Vec<Work> {
    let (programs, multiprocessors) = (alone.programs(), f64::from(model.target.multiprocessors));
    let waves: &[f64] = if alone.has_dots() { &[1.0, 2.0, 3.0] } else { &[1.0, 2.0, 4.0, 8.0, 16.0] };
    // Fewer parts often make ranges of the same length.
    let in_parts = |wanted: f64| {
        let profile =
            model.in_parts(sizes, Some(wanted.min(MOST_PARTS) as u32).filter(|&parts| parts > 1)?, 1)?;
        let each = (profile.split_turns / f64::from(profile.parts)).ceil();
        match (profile.split_turns / each).ceil() as u32 {
            parts if parts == profile.parts => Some(profile),
            parts => model.in_parts(sizes, parts, 1).filter(|_| parts > 1),
        }
    };
    let mut profiles =
        Vec::from_iter(waves.iter().filter_map(|waves| in_parts(waves * multiprocessors / programs)));
    profiles.dedup_by_key(|profile| profile.parts);
    let mut found = Vec::from_iter(profiles.into_iter().map(|profile| Work { whole: None, profile }));
    let whole = programs - programs % multiprocessors;
    if alone.has_dots()
        && !alone.is_uneven
        && let Some(cut) = model.with_whole(alone, alone, whole as u32)
    {
        let rest = in_parts(multiprocessors / cut.profile.programs());
        found.extend(rest.and_then(|rest| model.with_whole(alone, &rest, whole as u32)));
    }
    found.retain(|work| work.profile.handed_bytes * work.profile.blocks() <= MOST_WORKSPACE_BYTES);
    found
}

/// If one row `fills_registers`, no second block can hide its loads, so persistent blocks that fetch ahead are tried.
fn ways(profile: &Profile, target: &Target, fills_registers: bool) -> Vec<Way> {
    let stages_in = |blocks: u32, turn_bytes: f64, most: f64| {
        let room = f64::from(target.shared_bytes / blocks) - profile.staged_bytes;
        ((room / turn_bytes).clamp(1.0, most) as u32).min(most_stages(target))
    };
    let mut ways = Vec::new();
    let fills = |&warps: &u32| warps == 1 || f64::from(WARP / 2 * warps) <= profile.largest;
    for warps in [1, 2, 4, 8, 16, 32].into_iter().filter(fills) {
        let plain = Way { warps, stages: 1, blocks: 1, persists: false };
        if !profile.dots.is_empty() {
            let most = if profile.chains_dots {
                (CHAINED_BYTES_AHEAD / profile.streamed_bytes).clamp(2.0, 4.0)
            } else {
                (PLAIN_BYTES_AHEAD / profile.streamed_bytes).clamp(3.0, 8.0)
            };
            for blocks in [1, 2].into_iter().filter(|_| warps <= 16) {
                let stages = stages_in(blocks, profile.streamed_bytes, most.min(profile.turns.max(2.0)));
                // Under TMA, two blocks of two stages each wait for their loads at once, and take a quarter longer.
                if blocks > 1
                    && stages < 3
                    && target.has(Feature::Tma)
                    && profile.relayed_words == 0.0
                    && profile.has_dots()
                    && !profile.chains_dots
                    && profile.turns > 4.0
                {
                    continue;
                }
                let persists = profile.has_dots()
                    && plain.roles(profile, target).producer.is_some()
                    && profile.blocks() > f64::from(target.multiprocessors * blocks);
                let is_shared = profile.team == 1 && profile.blocks() > f64::from(target.multiprocessors);
                let way = Way { warps, stages, blocks: if is_shared { blocks } else { 1 }, persists };
                ways.push(way);
                ways.extend((persists && profile.is_ragged).then_some(Way { persists: false, ..way }));
            }
            continue;
        }
        ways.push(plain);
        if profile.team > 1 {
            continue;
        }
        if profile.bins > 0.0 && profile.blocks() > f64::from(2 * target.multiprocessors) {
            let stages = stages_in(2, profile.loaded_bytes.max(profile.streamed_bytes), MOST_PLAIN_STAGES);
            ways.push(Way { warps, stages, blocks: 2, persists: true });
        }
        if profile.turns >= LEAST_FETCHED_TURNS && profile.streamed_bytes >= LEAST_FETCHED_BYTES {
            ways.push(Way { stages: stages_in(1, profile.streamed_bytes, MOST_PLAIN_STAGES), ..plain });
        } else if profile.turns == 0.0 && fills_registers && !profile.is_rolled {
            let stages = stages_in(1, profile.loaded_bytes, MOST_PLAIN_STAGES);
            ways.push(Way { stages, persists: true, ..plain });
        }
    }
    ways.dedup();
    ways
}

/// Whether starting its blocks may take longer than running them.
pub fn has_tiny_programs(profile: &Profile, way: Way) -> bool {
    way.warps == 1 && profile.dots.is_empty() && profile.team == 1 && profile.blocks() > MANY_PROGRAMS
}

/// As many persistent blocks as a multiprocessor holds.
pub fn persist_in_crowds(schedule: &mut Schedule) {
    schedule.persistent = Some(true);
    schedule.options.insert(MULTIPLIER.into(), 32);
}

/// Gives `schedule` the splitting of `work`.
pub fn split_as(schedule: &mut Schedule, work: &Work) {
    schedule.loop_parts = Some(work.profile.parts).filter(|&parts| parts > 1);
    schedule.whole_programs = work.whole.as_ref().map(|whole| whole.programs() as u32);
    schedule.options.remove(TEAM);
    schedule.options.extend((work.profile.team > 1).then(|| (TEAM.into(), work.profile.team.into())));
}

/// All but the block sizes.
fn schedule(work: &Work, way: Way) -> Schedule {
    let mut schedule =
        Schedule { num_warps: Some(way.warps), num_stages: Some(way.stages), ..Schedule::default() };
    split_as(&mut schedule, work);
    schedule.persistent = way.persists.then_some(true);
    schedule.options.extend((way.blocks > 1).then(|| (BLOCKS.into(), way.blocks.into())));
    if work.profile.largest <= 1.0 && has_tiny_programs(&work.profile, way) {
        persist_in_crowds(&mut schedule);
    }
    // A reduction then starts on what the kernel before has left in the L2 cache, and leaves the start of its
    // tensor there for the next.
    let Profile { read_bytes, written_bytes, parts, .. } = work.profile;
    if work.profile.dots.is_empty() && parts == 1 && read_bytes > CACHE_BYTES.max(REDUCED * written_bytes) {
        schedule.options.insert(BACKWARDS.into(), 1);
    }
    // Programs along a dot's rows and columns share its operands, so they run together, in near-square bands.
    let profile = &work.profile;
    if !profile.dot_dims.is_empty() && profile.grid.len() > 1 {
        let others = (0..profile.grid.len()).rev().filter(|dim| !profile.dot_dims.contains(dim));
        schedule.loop_order = profile.dot_dims.iter().copied().chain(others).collect();
        // With few waves, it matters more that the longest programs of all start first.
        if profile.is_uneven && profile.dot_dims.len() == 1 && profile.programs() < FEW_PROGRAMS {
            schedule.loop_order.rotate_left(1);
        }
        if profile.dot_dims.len() == 2 {
            schedule.l2_grouping = Some(if profile.dots[0].columns > profile.dots[0].rows { 16 } else { 8 });
        }
    }
    schedule
}
