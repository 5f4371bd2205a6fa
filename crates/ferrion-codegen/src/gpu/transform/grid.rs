//! Numbers the programs, and deals them to blocks.
//!
//! Afterwards program id 0 is the cluster's number, and program id 1 the block's rank in it. A persistent kernel
//! is a loop over the cluster's programs, which later stages treat as any other loop.

use super::groups::Groups;
use crate::gpu::choices::Choices;
use ferrion_ir::{
    BinaryOp, CompareOp, DType, GridDim, Inst, Kernel, Number, Op, SecondaryMap, Size, Step, Type, Value,
};
use ferrion_opt::passes::{Pass, Rewriter};

pub fn linearise(kernel: &Kernel, choices: &Choices) -> Kernel {
    let mut rewriter = Rewriter::new(kernel);
    let rw = &mut rewriter;
    // Ranks may differ in their loops, but must deal their programs alike.
    let unevenness = if kernel.waits() { vec![None; kernel.grid.len()] } else { uneven_dims(kernel) };
    let mut counts: Vec<Value> = kernel.grid.iter().map(|dim| count(rw, dim)).collect();
    if let Some(&first) = choices.order.first() {
        counts[first] = apply(rw, BinaryOp::Div, counts[first], choices.cluster);
    }
    let one = int(rw, 1);
    let total = counts.iter().fold(one, |total, &count| rw.binary(BinaryOp::Mul, total, count));
    let [cluster, rank] = [0, 1].map(|dim| rw.emit(Op::ProgramId(dim), Type::scalar(DType::I32)));
    let run = |rw: &mut Rewriter<'_>, number: Value| {
        let mut ids = counts.clone();
        split(rw, number, &counts, &choices.order, choices.grouping / choices.cluster, &mut ids);
        for (dim, id) in ids.iter_mut().enumerate() {
            if unevenness[dim].map_or(choices.backwards, |trend| trend == Trend::Growing) {
                let last = apply(rw, BinaryOp::Sub, counts[dim], 1);
                *id = rw.binary(BinaryOp::Sub, last, *id);
            }
        }
        rank_in_cluster(rw, &mut ids, rank, choices);
        rw.inline(&mut ProgramIds { ids, cluster }, kernel.body, &[]);
    };
    let programs = kernel.grid.iter().try_fold(1u64, |all, dim| all.checked_mul(dim.static_count()?));
    let mut clusters = programs.map_or(i32::MAX as u64, |programs| programs / u64::from(choices.cluster));
    match (choices.resident_blocks.map(|blocks| blocks / choices.cluster), &choices.nest) {
        (None, _) => run(rw, cluster),
        (Some(resident), Some(nest)) => {
            clusters = resident.into();
            Groups { nest, choices, counts: &counts, cluster, rank, resident }.deal(rw);
        }
        (Some(resident), None) => {
            clusters = clusters.min(resident.into());
            persist(rw, [cluster, total], resident, unevenness.iter().any(Option::is_some), run);
        }
    }
    let dim = |count: u64| GridDim {
        begin: Size::Const(0),
        end: Size::Const(count as i64),
        step: Step::Index(Size::Const(1)),
    };
    rewriter.new.grid = vec![dim(clusters), dim(choices.cluster.into())];
    rewriter.new
}

/// Loops over every `resident`th program. Where programs differ in length, every other wave is dealt backwards,
/// so that the clusters' sums come out nearly equal.
fn persist(
    rw: &mut Rewriter<'_>,
    [cluster, total]: [Value; 2],
    resident: u32,
    alternates: bool,
    run: impl Fn(&mut Rewriter<'_>, Value),
) {
    let number = |rw: &mut Rewriter<'_>, wave: Value| {
        let (odd, last) = (apply(rw, BinaryOp::And, wave, 1), int(rw, resident - 1));
        let (backwards, zero) = (rw.binary(BinaryOp::Sub, last, cluster), int(rw, 0));
        let forwards = rw.compare(CompareOp::Eq, odd, zero);
        let (place, first) =
            (rw.select(forwards, cluster, backwards), apply(rw, BinaryOp::Mul, wave, resident));
        rw.binary(BinaryOp::Add, first, place)
    };
    let (begin, end, step) = if alternates {
        let whole = apply(rw, BinaryOp::Div, total, resident);
        let last = number(rw, whole);
        let has_last = rw.compare(CompareOp::Lt, last, total);
        let extra = rw.cast(has_last, DType::I32);
        (int(rw, 0), rw.binary(BinaryOp::Add, whole, extra), int(rw, 1))
    } else {
        (cluster, total, int(rw, resident))
    };
    let body = rw.build_region(vec![Type::scalar(DType::I32)], |rw, index| {
        rw.new.values[index[0]].name = Some(if alternates { "wave" } else { "program" }.into());
        let program = if alternates { number(rw, index[0]) } else { index[0] };
        run(rw, program);
        Vec::new()
    });
    rw.emit_all(Op::For { begin, end, step, inits: Vec::new(), body }, Vec::new());
}

/// From the coordinates of a cluster to those of its block of this `rank`.
pub(super) fn rank_in_cluster(rw: &mut Rewriter<'_>, ids: &mut [Value], rank: Value, choices: &Choices) {
    if choices.cluster > 1 {
        let first = apply(rw, BinaryOp::Mul, ids[choices.order[0]], choices.cluster);
        ids[choices.order[0]] = rw.binary(BinaryOp::Add, first, rank);
    }
}

/// Sets the coordinates of `number` along the dimensions of `order`, fastest first. A band of `group` along the
/// fastest is walked across the next one before the following band begins.
pub(super) fn split(
    rw: &mut Rewriter<'_>,
    number: Value,
    counts: &[Value],
    mut order: &[usize],
    group: u32,
    ids: &mut [Value],
) {
    let mut rest = number;
    if let [fast, slow, others @ ..] = order
        && group > 1
    {
        let plane = rw.binary(BinaryOp::Mul, counts[*fast], counts[*slow]);
        let (within, full) = (rw.binary(BinaryOp::Rem, number, plane), rw.int_like(group.into(), number));
        let group = rw.binary(BinaryOp::Min, full, counts[*fast]);
        let band_size = rw.binary(BinaryOp::Mul, counts[*slow], group);
        let (band, place) =
            (rw.binary(BinaryOp::Div, within, band_size), rw.binary(BinaryOp::Rem, within, band_size));
        let first = rw.binary(BinaryOp::Mul, band, group);
        let left = rw.binary(BinaryOp::Sub, counts[*fast], first);
        let height = rw.binary(BinaryOp::Min, left, group);
        let row = rw.binary(BinaryOp::Rem, place, height);
        ids[*fast] = rw.binary(BinaryOp::Add, first, row);
        ids[*slow] = rw.binary(BinaryOp::Div, place, height);
        (rest, order) = (rw.binary(BinaryOp::Div, number, plane), others);
    }
    for (position, &dim) in order.iter().enumerate() {
        ids[dim] =
            if position + 1 == order.len() { rest } else { rw.binary(BinaryOp::Rem, rest, counts[dim]) };
        rest = rw.binary(BinaryOp::Div, rest, counts[dim]);
    }
}

pub(super) fn int(rw: &mut Rewriter<'_>, value: u32) -> Value {
    rw.full(Number::from_int(DType::I32, value.into()), &[])
}

pub(super) fn apply(rw: &mut Rewriter<'_>, op: BinaryOp, a: Value, b: u32) -> Value {
    let b = rw.int_like(b.into(), a);
    rw.binary(op, a, b)
}

/// The programs along `dim`, of which a launch has at least one.
fn count(rw: &mut Rewriter<'_>, dim: &GridDim) -> Value {
    let [begin, end, step] = [dim.begin, dim.end, dim.step_size()].map(|size| match size {
        Size::Const(value) => rw.full(Number::from_int(DType::I64, value.into()), &[]),
        Size::Param(scalar) => {
            let value = rw.emit(Op::Param(scalar), Type::scalar(rw.old.scalars[scalar].dtype));
            rw.cast(value, DType::I64)
        }
    });
    let backwards = rw.binary(BinaryOp::Sub, begin, end);
    let (rounded, zero) = (rw.binary(BinaryOp::FloorDiv, backwards, step), rw.int_like(0, step));
    let count = rw.binary(BinaryOp::Sub, zero, rounded);
    let narrow = rw.cast(count, DType::I32);
    apply(rw, BinaryOp::Max, narrow, 1)
}

pub(super) struct ProgramIds {
    pub ids: Vec<Value>,
    pub cluster: Value,
}

impl Pass for ProgramIds {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let data = &rw.old.insts[inst];
        let id = match data.op {
            Op::ProgramId(dim) => self.ids[dim],
            Op::Slot(_) => self.cluster,
            _ => {
                rw.copy(self, inst);
                return;
            }
        };
        let id = rw.cast(id, rw.old.dtype(data.results[0]));
        rw.bind(data.results[0], id);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Trend {
    Growing,
    Shrinking,
}

/// For each dimension of the grid, whether only the end or only the begin of some loop follows it, as in a causal mask.
fn uneven_dims(kernel: &Kernel) -> Vec<Option<Trend>> {
    let mut follows: SecondaryMap<Value, u64> = SecondaryMap::new();
    let mut trends = vec![None; kernel.grid.len()];
    for inst in kernel.walk(kernel.body) {
        let data = &kernel.insts[inst];
        match data.op {
            Op::ProgramId(dim) if dim < 64 => follows[data.results[0]] = 1 << dim,
            Op::For { begin, end, .. } => {
                for (dim, trend) in trends
                    .iter_mut()
                    .enumerate()
                    .take(64)
                    .filter(|(dim, _)| (follows[begin] ^ follows[end]) >> dim & 1 == 1)
                {
                    *trend =
                        Some(if follows[end] >> dim & 1 == 1 { Trend::Growing } else { Trend::Shrinking });
                }
            }
            ref op if op.is_elementwise() => {
                follows[data.results[0]] = op.operands().iter().fold(0, |all, &x| all | follows[x])
            }
            _ => {}
        }
    }
    trends
}
