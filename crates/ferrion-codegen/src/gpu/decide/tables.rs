//! Atomics that would meet at a few addresses, as a histogram's do, go to a table in shared memory. The block starts
//! the table with a region, and at the end makes one atomic for each entry that has changed.

use super::Context;
use ferrion_ir::{AtomicOp, BinaryOp, DType, Inst, Number, Op, Region, Size};
use ferrion_opt::analysis::Affine;
use std::collections::BTreeMap;

/// A table pays if each entry is updated so often on average.
const LEAST_UPDATES: u64 = 2;
/// Assumed of a loop whose length only the launch knows.
const UNKNOWN_TURNS: u64 = 32;
/// The first entries of a tensor whose size only the launch knows. The others are updated in global memory.
const MOST_GUESSED_ENTRIES: u64 = 4096;
/// With more entries, vectors of floats are added as fast in global memory.
const MOST_ENTRIES_BESIDE_VECTORS: u64 = 1024;
/// What each thread is to clear and to read of a table's copies.
const WORDS_PER_THREAD: u64 = 32;

#[derive(Clone, Debug)]
pub struct Table {
    pub region: Region,
    /// For each dimension of the tensor, the first index that the table has, and how many.
    pub window: Vec<(Affine, u32)>,
    /// Whether the tensor may be larger than the window.
    pub may_miss: bool,
    /// Each entry stands so many times, for the lanes of a warp to update banks of their own.
    pub copies: u32,
    pub op: AtomicOp,
    /// What an entry starts as. It has 32 bits: the low half of a 64-bit sum, whose carries go to the tensor.
    pub identity: Number,
    /// The number that each update adds, if entries only count those.
    pub unit: Option<Number>,
}

impl Table {
    pub fn entries(&self) -> u32 {
        self.window.iter().map(|(_, extent)| extent).product()
    }
}

pub(super) fn find(context: &Context<'_>) -> BTreeMap<Inst, Table> {
    let insts =
        context.order.iter().copied().filter(|_| context.choices.has_tables && context.choices.team == 1);
    insts.filter_map(|inst| Some((inst, table(context, inst)?))).collect()
}

fn table(context: &Context<'_>, inst: Inst) -> Option<Table> {
    let (kernel, op) = (context.kernel, context.blind_update(inst)?);
    let (access, value) = (context.op(inst).access()?, context.accessed(inst));
    (access.base.is_none() && kernel.shared.is_empty() && context.is_unordered(inst)).then_some(())?;
    let (dtype, adds) = (kernel.dtype(value), op == AtomicOp::Add);
    // Shared memory adds floats only in a loop of exchanges.
    let mut counts = context.owners(inst).into_iter().map(|owner| turns(context, owner));
    let most_updates = counts.try_fold(kernel.ty(value).elements(), |all, turns| all.checked_mul(turns?));
    let can_count =
        dtype.is_float() || (dtype.bytes() == 8 && most_updates.is_some_and(|most| most < 1 << 30));
    let unit = kernel.constant(value).filter(|_| adds && can_count);
    let held = match dtype {
        DType::I32 | DType::U32 => dtype,
        _ if unit.is_some() => DType::U32,
        DType::I64 | DType::U64 if adds => DType::U32,
        DType::F32 | DType::F16 | DType::BF16 if adds && !kernel.deterministic => DType::F32,
        _ => return None,
    };
    let identity =
        if adds { Number::zero(held) } else { Number::identity(BinaryOp::from_name(op.name())?, held)? };

    let choices = context.choices;
    let room = context.target.shared_bytes_for_each(choices.roles.blocks_per_multiprocessor) / 4 * 3 / 4;
    let has_vectors = held == DType::F32 && context.contiguity(inst).vector > 0;
    let most = if has_vectors { MOST_ENTRIES_BESIDE_VECTORS } else { room.into() };
    // The regions around `inst`, and how many updates each makes. The outermost whose window fits serves best.
    let (mut updates, mut regions) = (kernel.ty(value).elements(), Vec::new());
    for inner in std::iter::once(inst).chain(context.owners(inst)) {
        updates = updates.saturating_mul(turns(context, inner).unwrap_or(UNKNOWN_TURNS));
        regions.push((context.uses.place(inner).0, updates));
    }
    regions.into_iter().rev().find_map(|(region, updates)| {
        let most = most.min(updates / LEAST_UPDATES);
        let (window, may_miss) = window(context, inst, region, most)?;
        let table = Table { region, window, may_miss, copies: 1, op, identity, unit };
        let words = most.min(WORDS_PER_THREAD * u64::from(choices.threads())) / u64::from(table.entries());
        Some(Table { copies: 1 << words.clamp(1, 32).ilog2(), ..table })
    })
}

/// How often `inst` runs its regions at most, if its bounds say.
fn turns(context: &Context<'_>, inst: Inst) -> Option<u64> {
    match *context.op(inst) {
        Op::For { begin, end, step, .. } => {
            let span = u32::try_from(context.indices[end].constant()? - context.indices[begin].range.0).ok();
            Some(span.filter(|&span| span <= i32::MAX as u32)?.div_ceil(context.plain_step(step)?).into())
        }
        Op::While { .. } => None,
        _ => Some(1),
    }
}

/// The part of its tensor that `inst` can reach in one run of `region`, if it has at most `most` elements.
fn window(
    context: &Context<'_>,
    inst: Inst,
    region: Region,
    most: u64,
) -> Option<(Vec<(Affine, u32)>, bool)> {
    let (kernel, access) = (context.kernel, context.op(inst).access()?);
    let lengths = kernel.ty(context.accessed(inst)).lengths();
    let stays = |affine: &&Affine| {
        affine.steps.iter().all(|&step| step >= 0)
            && affine.terms.keys().all(|&term| context.uses.encloses(context.uses.home(kernel, term), region))
    };
    let mut window = Vec::new();
    for (&index, size) in access.indices.iter().zip(&kernel.tensors[access.tensor].sizes) {
        window.push(match (context.indices[index].affine.as_ref().filter(stays), *size) {
            (Some(affine), _) => (affine.origin(), Some(u32::try_from(affine.spread(&lengths).1 + 1).ok()?)),
            (None, Size::Const(size)) => {
                (Affine::default(), Some(u32::try_from(size).ok().filter(|&it| it > 0)?))
            }
            (None, Size::Param(_)) => (Affine::default(), None),
        });
    }
    let is_scattered = access.indices.iter().any(|&index| context.indices[index].affine.is_none());
    let known =
        window.iter().filter_map(|it| it.1).fold(1, |all: u64, extent| all.saturating_mul(extent.into()));
    let guessed = match window.iter().filter(|it| it.1.is_none()).count() {
        0 => None,
        1 if known == 1 => Some(most.min(MOST_GUESSED_ENTRIES) as u32),
        _ => return None,
    };
    let window = window.into_iter().map(|(origin, extent)| (origin, extent.or(guessed).unwrap_or(1)));
    (known <= most && is_scattered).then(|| (window.collect(), guessed.is_some()))
}
