//! Loads that are fetched ahead into shared memory.
//!
//! With TMA a producer warp runs the kernel's scalar skeleton and copies boxes into rings of slots, while the
//! other warps consume them. Elsewhere, and for gathers, all threads copy a few turns ahead with `cp.async`.

use super::rings::rings;
use super::slices::{Slice, inputs, skeleton_for, slice};
use super::{Context, Product, Residence, Ring, TensorBox, Unit};
use crate::gpu::Feature;
use crate::gpu::layout::SharedLayout;
use ferrion_ir::{Inst, Op, Region, Value};
use std::collections::{BTreeMap, BTreeSet};

/// A smaller load is not worth its synchronisation.
pub const LEAST_STREAMED_BYTES: u32 = 1024;
/// Beside dots there are too few warps to hide any load's latency.
const LEAST_BYTES_BESIDE_DOTS: u32 = 256;
/// Of the registers in which a thread holds a block on its way.
const MOST_RELAYED_BITS: usize = 6;
/// A larger block would take shared memory from the loop's own stages.
const MOST_EPILOGUE_BYTES: u32 = 1024;

#[derive(Clone, Debug)]
pub struct Stream {
    pub load: Inst,
    pub layout: SharedLayout,
    /// With a producer: the copies, and whether the cluster's blocks share them.
    pub tensor_box: Option<TensorBox>,
    pub multicast: bool,
    /// Without one: whether it passes through registers, since `cp.async` cannot copy it.
    pub is_relayed: bool,
}

#[derive(Default)]
pub struct Streams {
    pub rings: Vec<Ring>,
    /// What the producer runs.
    pub skeleton: Slice,
    /// For each loop, what its threads copy ahead, and the instructions of its body that give the addresses.
    pub copied: BTreeMap<Inst, (Vec<Stream>, BTreeSet<Inst>)>,
    /// Instructions that only the producer or those addresses need.
    pub unneeded: BTreeSet<Inst>,
}

impl Stream {
    /// The mask that the consumers must apply to what has arrived.
    pub fn mask(&self) -> Option<Value> {
        self.tensor_box.as_ref()?.mask
    }
}

impl Streams {
    pub(super) fn find(context: &Context<'_>, dots: &BTreeMap<Inst, Product>) -> Streams {
        let mut streams = Streams::default();
        let mut produced = Vec::new();
        let mut watching =
            context.watches.iter().map(|&watch| skeleton_for(context, watch, inputs(context, watch)));
        let mut watches = watching.try_fold(Slice::default(), |mut all, watch| {
            all.extend(watch?);
            Some(all)
        });
        for &load in &context.order {
            let Some(layout) = shared_layout(context, dots, load) else { continue };
            let mut stream = Stream { load, layout, tensor_box: None, multicast: false, is_relayed: false };
            let around = context.uses.owner(context.uses.place(load).0);
            let operand_of =
                |product: &Product| [product.rows.root, product.columns.root].contains(&context.result(load));
            let has_dots = |around: Inst| dots.keys().any(|&dot| context.loops_around(dot).contains(&around));
            let in_dot_loop =
                around.is_some_and(|around| !context.is_program_loop(around) && has_dots(around));
            let serves_dots =
                in_dot_loop || dots.values().any(operand_of) || follows_promoted_sum(context, dots, &stream);
            if let Some(skeleton) =
                serves_dots.then(|| produce(context, &mut stream, watches.is_some())).flatten()
            {
                streams.skeleton.extend(skeleton);
                produced.push(stream);
            } else if let Some(around) = around.filter(|_| in_dot_loop || dots.is_empty())
                && let Some(addresses) = copy_ahead(context, dots, around, &mut stream)
            {
                let (list, all_addresses) = streams.copied.entry(around).or_default();
                list.push(stream);
                all_addresses.extend(addresses);
            }
        }
        // A producer that never runs ahead only costs registers.
        if produced.iter().any(|stream| !context.loops_around(stream.load).is_empty()) {
            streams.rings = rings(context, dots, produced);
            let is_watched = streams.skeleton.insts.iter().any(|&inst| context.is_watched(inst));
            if let Some(watches) = watches.take().filter(|_| is_watched) {
                streams.skeleton.extend(watches);
                context.watches.iter().for_each(|&watch| streams.leave_to_producer(context, watch));
            }
        } else {
            streams.skeleton = Slice::default();
        }
        context.order.iter().for_each(|&inst| streams.check_ahead(context, inst));
        streams.find_unneeded(context);
        streams
    }

    /// Spares the consumers a watch if they wait for a load that follows it before they touch memory again.
    fn leave_to_producer(&mut self, context: &Context<'_>, watch: Inst) {
        let always_runs = |inst: Inst| {
            matches!(*context.op(inst), Op::For { begin, end, step, .. }
                if context.indices[begin].range.1 < context.indices[end].range.0 && context.plain_step(step).is_some())
        };
        let follows = |load: Inst| {
            let around = context.owners(load);
            self.of(load).is_some_and(|stream| stream.tensor_box.is_some())
                && context.loops_around(watch).iter().all(|outer| around.contains(outer))
                && std::iter::once(load).chain(around).all(|inner| {
                    let region = context.uses.place(inner).0;
                    context.uses.ancestor_in(region, watch).is_some()
                        || context.uses.owner(region).is_some_and(always_runs)
                })
        };
        let touches = |inst: Inst| {
            let op = context.op(inst);
            (op.has_effect() && !matches!(op, Op::Assert { .. })) || context.is_watched(inst)
        };
        let later = context.order.iter().copied().skip_while(|&inst| inst != watch);
        let mut later = later.filter(|&inst| !context.is_in_watch(inst));
        if later.find(|&inst| follows(inst) || touches(inst)).is_some_and(follows) {
            self.unneeded.extend([watch]);
            self.unneeded
                .extend(context.op(watch).regions().into_iter().flat_map(|it| context.kernel.walk(it)));
        }
    }

    /// Moves an assertion on indices to where they are loaded ahead, so that nothing has to load them again.
    fn check_ahead(&mut self, context: &Context<'_>, inst: Inst) {
        let Op::Assert { condition, .. } = *context.op(inst) else { return };
        if context.is_in_watch(inst) {
            return;
        }
        let (kernel, region) = (context.kernel, context.uses.place(inst).0);
        let around = context.uses.owner(region);
        let mut join = |ahead: &mut BTreeSet<Inst>, within: Region, most_elements: u64| {
            let is_at_hand = |value: Value| {
                let inst = kernel.producer(value).expect("a slice holds results");
                let op = context.op(inst);
                let is_cheap = op.is_elementwise() || context.residence[value] != Residence::Stored;
                op.regions().is_empty()
                    && kernel.ty(value).elements() <= most_elements
                    && (is_cheap || ahead.contains(&inst))
            };
            let Some(needed) = slice(context, within, vec![condition], is_at_hand) else { return false };
            ahead.extend(needed.insts.into_iter().chain([inst]));
            self.unneeded.insert(inst)
        };
        let is_produced =
            around.map_or(!self.rings.is_empty(), |around| self.skeleton.insts.contains(&around));
        if !(is_produced && join(&mut self.skeleton.insts, kernel.body, 1))
            && let Some((_, addresses)) = around.and_then(|around| self.copied.get_mut(&around))
        {
            join(addresses, region, u64::MAX);
        }
    }

    pub fn is_streamed(&self, inst: Inst) -> bool {
        self.of(inst).is_some()
    }

    pub fn of(&self, inst: Inst) -> Option<&Stream> {
        let produced = self.rings.iter().flat_map(|ring| ring.turns.iter().flatten());
        produced.chain(self.copied.values().flat_map(|(list, _)| list)).find(|stream| stream.load == inst)
    }

    fn find_unneeded(&mut self, context: &Context<'_>) {
        for &inst in context.order.iter().rev() {
            let (op, region) = (context.op(inst), context.uses.place(inst).0);
            let is_needed = |&result: &Value| {
                let reads = |&user: &Inst| {
                    let copies_ahead = self.copied.values().any(|(list, addresses)| {
                        addresses.contains(&user) || list.iter().any(|stream| stream.load == user)
                    });
                    let skips = self.unneeded.contains(&user)
                        || self.of(user).is_some_and(|stream| stream.mask() != Some(result));
                    !skips || (copies_ahead && context.uses.place(user).0 != region)
                };
                !context.uses.yields(result).is_empty() || context.uses.users(result).iter().any(reads)
            };
            if op.regions().is_empty()
                && !op.has_effect()
                && !context.kernel.insts[inst].results.iter().any(is_needed)
            {
                self.unneeded.insert(inst);
            }
        }
    }
}

/// Whether `stream` is a small load, such as a row of scales, after a loop whose promoted sum leaves no registers
/// to load it into beforehand.
pub(super) fn follows_promoted_sum(
    context: &Context<'_>,
    dots: &BTreeMap<Inst, Product>,
    stream: &Stream,
) -> bool {
    let (region, position) = context.uses.place(stream.load);
    let is_loop_before =
        |inst: Inst| matches!(context.op(inst), Op::For { .. }) && context.uses.place(inst).1 < position;
    stream.layout.bytes <= MOST_EPILOGUE_BYTES
        && dots.iter().any(|(&dot, product)| {
            product.part_registers.is_some()
                && context.uses.ancestor_in(region, dot).is_some_and(is_loop_before)
        })
}

/// How `load` would lie in shared memory, if a dot reads it there or it can be copied there as it is.
fn shared_layout(context: &Context<'_>, dots: &BTreeMap<Inst, Product>, load: Inst) -> Option<SharedLayout> {
    let Op::Load(access) = context.op(load) else { return None };
    let (value, run) = (context.result(load), context.contiguity(load));
    let inner = run.dim.filter(|_| context.may_fetch_ahead(access))?;
    let operands = dots
        .values()
        .flat_map(|product| [&product.rows, &product.columns])
        .filter(|operand| operand.root == value);
    let layout = operands.filter_map(|operand| operand.shared.clone()).next().unwrap_or_else(|| {
        let outer = (0..run.shape.rank()).rev().find(|&dim| dim != inner && run.shape.mask(dim) != 0);
        match outer {
            None if run.bases.len() >= 4 => SharedLayout::linear(&run.shape, run.element_bytes, inner),
            _ => SharedLayout::new(&run.shape, run.element_bytes, inner, outer.filter(|_| !dots.is_empty())),
        }
    });
    let is_operand = dots.values().any(|product| {
        product.unit != Unit::Scalar && [product.rows.root, product.columns.root].contains(&value)
    });
    let least = if dots.is_empty() { LEAST_STREAMED_BYTES } else { LEAST_BYTES_BESIDE_DOTS };
    let is_copied = run.dense && layout.inner == inner && (is_operand || layout.bytes >= least);
    (is_copied || is_read_in_shared(dots, value)).then_some(layout)
}

fn is_read_in_shared(dots: &BTreeMap<Inst, Product>, value: Value) -> bool {
    let mut operands = dots.values().flat_map(|product| [&product.rows, &product.columns]);
    operands.any(|operand| operand.root == value && operand.shared.is_some())
}

/// The instructions of the loop `around` that the addresses of `stream` need, if they can run turns ahead.
fn copy_ahead(
    context: &Context<'_>,
    dots: &BTreeMap<Inst, Product>,
    around: Inst,
    stream: &mut Stream,
) -> Option<BTreeSet<Inst>> {
    let Op::For { step, body, .. } = *context.op(around) else { return None };
    let run = context.contiguity(stream.load);
    let is_copied =
        run.dense && run.dim == Some(stream.layout.inner) && run.element_bytes << run.uniform_vector >= 4;
    let is_relayed = is_read_in_shared(dots, context.result(stream.load))
        && run.shape.bits() <= context.choices.thread_bits() + MOST_RELAYED_BITS;
    let is_ready =
        context.choices.stages > 1 && context.plain_step(step).is_some() && (is_copied || is_relayed);
    stream.is_relayed = !is_copied || !context.target.has(Feature::AsyncCopies);
    let operands = context.op(stream.load).operands();
    let moves = operands.iter().any(|&operand| context.is_inside(body, operand));
    // An address that itself comes from a large block would have to wait for it.
    let is_light = |value: Value| {
        let is_small =
            context.kernel.ty(value).elements() * 4 <= u64::from(stream.layout.bytes / run.element_bytes);
        context.kernel.op(value).is_some_and(|op| op.regions().is_empty())
            && (context.residence[value] != Residence::Stored || is_small)
    };
    let waits = context.watches.iter().any(|&watch| context.loops_around(watch).contains(&around));
    (is_ready && moves && !waits).then(|| Some(slice(context, body, operands, is_light)?.insts)).flatten()
}

/// Hands `stream` to the producer, if it can be, and returns what the producer must run for it.
fn produce(context: &Context<'_>, stream: &mut Stream, can_watch: bool) -> Option<Slice> {
    let whole = (context.choices.has_tma() && context.contiguity(stream.load).dense)
        .then(|| context.tensor_box(stream.load, &stream.layout, usize::MAX))
        .flatten()?;
    let needed = whole.dims.iter().flat_map(|dim| dim.origin.terms.keys().copied()).collect();
    let skeleton = skeleton_for(context, stream.load, needed)
        .filter(|skeleton| can_watch || !skeleton.insts.iter().any(|&inst| context.is_watched(inst)))?;
    let is_the_same_in_cluster = !skeleton.insts.iter().any(|&inst| *context.op(inst) == Op::ProgramId(1));
    let rows =
        stream.layout.outer.map_or(0, |outer| context.shape(context.result(stream.load)).bases(outer).len());
    // Each block of the cluster copies half of the rows for both.
    let half = (context.choices.cluster == 2 && is_the_same_in_cluster && rows > 0)
        .then(|| context.tensor_box(stream.load, &stream.layout, rows - 1))
        .flatten();
    stream.multicast = half.is_some();
    stream.tensor_box = half.or(Some(whole));
    Some(skeleton)
}
