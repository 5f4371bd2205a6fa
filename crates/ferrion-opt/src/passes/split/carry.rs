//! What a part carries through its turns: where each value starts, and what else the merge must be told.

use super::Obstacle;
use crate::analysis::{Merge, Uses};
use crate::passes::Rewriter;
use ferrion_ir::BinaryOp::{Add, Div, Max, Min, Mul, Sub};
use ferrion_ir::{Combine, CompareOp, DType, Inst, Kernel, Number, Op, Region, Type, UnaryOp, Value};
use std::collections::{HashMap, HashSet};

/// One carried value of a split loop.
pub struct Carried {
    pub merge: Merge,
    /// A reduction of the loop's result that each part can do for itself, so that it has less to hand on.
    pub reduction: Option<Inst>,
    pub shadows: Vec<Shadow>,
    /// Whether it is an extremum that later parts start at the farthest finite number. One that rescales a sum
    /// must: a part's first turns may be wholly masked, and `exp(-inf - -inf)` is NaN.
    starts_finite: bool,
}

/// A further value that a part carries beside one of the loop's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Shadow {
    /// An extremum as it would be without its finite start, for a kernel that asks whether it is infinite.
    Exact,
    /// The product of the `A` of a linear recurrence.
    Factor,
    /// The same from NaN. Where the recurrence may drop its state, this tells a 0 that ends a NaN from one that
    /// hands it on.
    Reach,
}

impl Carried {
    pub fn of(
        kernel: &Kernel,
        uses: &Uses,
        around: Inst,
        merges: &[Merge],
        slot: usize,
    ) -> Result<Self, Obstacle> {
        let Op::For { body, .. } = kernel.insts[around].op else { unreachable!("it is a loop") };
        let result = kernel.insts[around].results[slot];
        let (dtype, merge) = (kernel.dtype(result), merges[slot].clone());
        let starts_finite = merges.iter().any(|it| matches!(it, Merge::Rescaled(it) if it.extremum == slot));
        let shadows = match merge {
            _ if dtype.is_narrow_float() => return Err("a carried value is rounded to 16 bits or fewer"),
            Merge::Fold(_) if starts_finite => finite_start(kernel, uses, body, slot)
                .ok_or("the running extremum cannot start at a number")?,
            Merge::Fold(_) | Merge::Rescaled(_) | Merge::Payload { .. } => Vec::new(),
            Merge::Linear if dtype != DType::Bool => linear_shadows(kernel, body, slot)
                .ok_or("a recurrence passes through a branch or an inner loop")?,
            Merge::Linear | Merge::None => return Err("a carried value does not merge"),
        };
        let leads = starts_finite || merges.iter().any(|it| leader(it) == Some(slot));
        let reduction = uses.only_user(result).filter(|&user| {
            matches!(kernel.insts[user].op, Op::Reduce { combine: Combine::Binary(op), .. } if merge == Merge::Fold(op))
                && uses.place(user).0 == kernel.body
                && !leads
        });
        Ok(Carried { merge, reduction, shadows, starts_finite })
    }

    /// The value of the kernel that merging gives: the loop's `result`, or its reduction.
    pub fn merged_value(&self, kernel: &Kernel, result: Value) -> Value {
        self.reduction.map_or(result, |inst| kernel.insts[inst].results[0])
    }

    /// The first part starts from the loop's own `init`, and the others from an identity.
    pub(super) fn start(&self, rw: &mut Rewriter<'_>, init: Value, is_first: Value) -> Value {
        let Type { dtype, axes } = rw.ty(init);
        let later = match self.merge {
            Merge::Payload { .. } => return init,
            Merge::Fold(op) if self.starts_finite => {
                let largest = if dtype == DType::F32 { f32::MAX.into() } else { f64::MAX };
                let farthest =
                    rw.full(Number::from_float(dtype, if op == Max { -largest } else { largest }), &axes);
                rw.binary(op, init, farthest)
            }
            Merge::Fold(op) => rw.full(Number::identity(op, dtype).expect("a fold has one"), &axes),
            _ => rw.full(Number::zero(dtype), &axes),
        };
        // A constant start lets a product skip its first addition.
        let [own, identity] = [init, later].map(|value| rw.new.constant(value).map(Number::as_float));
        if own.is_some() && own == identity {
            return init;
        }
        let condition = rw.splat(is_first, &axes);
        rw.select(condition, init, later)
    }
}

fn leader(merge: &Merge) -> Option<usize> {
    if let Merge::Payload { extremum, .. } = *merge { Some(extremum) } else { None }
}

impl Shadow {
    pub(super) fn start(self, rw: &mut Rewriter<'_>, init: Value) -> Value {
        let Type { dtype, axes } = rw.ty(init);
        match self {
            Shadow::Exact => init,
            Shadow::Factor => rw.int_like(1, init),
            Shadow::Reach => rw.full(Number::from_float(dtype, f64::NAN), &axes),
        }
    }

    /// Its successor, at the end of a copy of the old `body`.
    pub(super) fn next(self, rw: &mut Rewriter<'_>, body: Region, slot: usize, own: Value) -> Value {
        if self != Shadow::Exact {
            return linear_part(rw, body, slot, own);
        }
        let (op, term) = direct_update(rw.old, body, slot).expect("`finite_start` has seen it");
        rw.binary(op, own, rw.get(term))
    }
}

/// The operation and the term, if a turn just joins one to the carried value.
fn direct_update(kernel: &Kernel, body: Region, slot: usize) -> Option<(ferrion_ir::BinaryOp, Value)> {
    let param = kernel.regions[body].params[slot + 1];
    match *kernel.op(kernel.regions[body].yields[slot])? {
        Op::Binary(op, a, b) if a == param || b == param => Some((op, if a == param { b } else { a })),
        _ => None,
    }
}

/// The shadows that an extremum needs to start at the farthest finite number, unless that could overflow.
fn finite_start(kernel: &Kernel, uses: &Uses, body: Region, slot: usize) -> Option<Vec<Shadow>> {
    let magnitude = |value: Value| kernel.constant(value).map(|number| number.as_float().abs());
    let mut pending = vec![kernel.regions[body].params[slot + 1], kernel.regions[body].yields[slot]];
    while let Some(value) = pending.pop() {
        for data in uses.users(value).iter().map(|&user| &kernel.insts[user]) {
            match data.op {
                Op::View { .. } | Op::Select { .. } => pending.extend(&data.results),
                Op::Binary(Max | Min | Sub, ..) | Op::Compare(..) => {}
                Op::Binary(Mul, a, b) if magnitude(a).or(magnitude(b)).is_some_and(|by| by <= 1.0) => {}
                _ => return None,
            }
        }
    }
    let is_guarded = kernel.walk(body).into_iter().any(|inst| {
        matches!(kernel.insts[inst].op, Op::Compare(_, a, b) if [a, b].map(magnitude).contains(&Some(f64::INFINITY)))
    });
    if is_guarded { direct_update(kernel, body, slot).map(|_| vec![Shadow::Exact]) } else { Some(Vec::new()) }
}

/// The shadows of a linear recurrence, if [`linear_part`] can follow it.
fn linear_shadows(kernel: &Kernel, body: Region, slot: usize) -> Option<Vec<Shadow>> {
    let data = &kernel.regions[body];
    let (mut reached, mut drops) = (HashSet::from([data.params[slot + 1]]), false);
    let reads = |reached: &HashSet<Value>, inst: Inst| {
        let mut read =
            super::nest(kernel, inst).into_iter().map(|inner| &kernel.insts[inner].op).flat_map(|op| {
                op.regions().into_iter().flat_map(|it| kernel.regions[it].yields.clone()).chain(op.operands())
            });
        read.any(|value| reached.contains(&value))
    };
    let mut opaque = HashSet::new();
    for &inst in &data.insts {
        let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
        if reads(&reached, inst) {
            if !op.regions().is_empty() || reads(&opaque, inst) {
                opaque.extend(results);
            }
            drops |= matches!(*op, Op::Select { on_true, on_false, .. } if reached.contains(&on_true) != reached.contains(&on_false));
            reached.extend(results);
        }
    }
    drops |= !reached.contains(&data.yields[slot]);
    let reach = (drops && kernel.dtype(data.yields[slot]).is_float()).then_some(Shadow::Reach);
    (!opaque.contains(&data.yields[slot])).then(|| [Shadow::Factor].into_iter().chain(reach).collect())
}

/// `A * start`, for a slot that the old `body` takes from `c` to `A * c + b`: its steps again, without the terms
/// that they add.
fn linear_part(rw: &mut Rewriter<'_>, body: Region, slot: usize, start: Value) -> Value {
    let (old, data) = (rw.old, &rw.old.regions[body]);
    let mut parts = HashMap::from([(data.params[slot + 1], start)]);
    for &inst in &data.insts {
        let (mut op, results) = (old.insts[inst].op.clone(), &old.insts[inst].results);
        let part = |value: Value| parts.get(&value).copied();
        if op.operands().into_iter().all(|operand| part(operand).is_none()) {
            continue;
        }
        let made = match op {
            Op::Dot { acc, .. } => part(acc),
            Op::Binary(Add | Sub, a, b) if part(b).is_none() => part(a),
            Op::Binary(Add, a, b) if part(a).is_none() => part(b),
            Op::Binary(Sub, a, b) if part(a).is_none() => {
                part(b).map(|b| rw.emit(Op::Unary(UnaryOp::Neg, b), rw.ty(b)))
            }
            Op::Select { condition, on_true, on_false } => {
                let [on_true, on_false] =
                    [on_true, on_false].map(|arm| part(arm).unwrap_or_else(|| rw.int_like(0, rw.get(arm))));
                Some(rw.select(rw.get(condition), on_true, on_false))
            }
            Op::Binary(Add | Sub | Mul | Div, ..)
            | Op::Unary(UnaryOp::Neg, _)
            | Op::Cast(_)
            | Op::View { .. }
            | Op::Reshape(_)
            | Op::Gather { .. }
            | Op::Reduce { combine: Combine::Binary(Add), .. } => {
                op.for_each_operand_mut(&mut |it| *it = part(*it).unwrap_or_else(|| rw.get(*it)));
                Some(rw.emit(op, old.ty(results[0]).clone()))
            }
            _ => None,
        };
        parts.extend(made.map(|made| (results[0], made)));
    }
    parts.get(&data.yields[slot]).copied().unwrap_or_else(|| rw.int_like(0, start))
}

/// What a part hands on of one carried value: the value, and then its factor and its reach.
pub(super) fn handed_on(rw: &mut Rewriter<'_>, carried: &Carried, mut last: Vec<Value>) -> Vec<Value> {
    if let Some(inst) = carried.reduction {
        let Op::Reduce { dim, combine, .. } = rw.old.insts[inst].op else {
            unreachable!("it is a reduction")
        };
        let ty = rw.old.ty(rw.old.insts[inst].results[0]).clone();
        return vec![rw.emit(Op::Reduce { inputs: last, dim, combine }, ty)];
    }
    match carried.shadows[..] {
        [Shadow::Exact] => _ = last.remove(0),
        [_, Shadow::Reach] => {
            let reaches = rw.compare(CompareOp::Ne, last[2], last[2]);
            last[2] = rw.cast(reaches, DType::I32);
        }
        _ => {}
    }
    last
}
