//! Where approximate division and exponentials cannot be seen, and where a fused multiply-add could be.
//!
//! The approximations are within a few units in the last place of `f32`. A result that only ever reaches memory by way of a
//! 16-bit float loses thirteen bits or more on the way, so it may use them. So may `exp(a - b)` that is only
//! summed, as in a log-sum-exp: its error is of the size that rounding the difference has already made.

use super::{Context, Residence};
use ferrion_ir::{BinaryOp, Combine, DType, Definition, Inst, Op, SecondaryMap, UnaryOp, Value};
use std::collections::HashSet;

pub(super) fn exact_values(context: &Context<'_>) -> SecondaryMap<Value, bool> {
    let kernel = context.kernel;
    let mut exact = SecondaryMap::new();
    if kernel.fast_math {
        return exact;
    }
    let mut pending: Vec<Value> = Vec::new();
    for &inst in &context.order {
        let op = context.op(inst);
        let jumps = match op {
            Op::Unary(op, _) => {
                matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Trunc | UnaryOp::Round)
            }
            Op::Binary(op, ..) => *op == BinaryOp::Rem,
            Op::Cast(_) => {
                !matches!(kernel.dtype(context.result(inst)), DType::F16 | DType::BF16 | DType::F32)
            }
            Op::Compare(..) | Op::Bitcast(_) | Op::Asm(_) => true,
            _ => op.has_effect(),
        };
        if jumps {
            pending.extend(op.operands());
        }
    }
    while let Some(value) = pending.pop() {
        if !matches!(kernel.dtype(value), DType::F32 | DType::F64)
            || std::mem::replace(&mut exact[value], true)
        {
            continue;
        }
        let inst = match kernel.values[value].definition {
            Definition::Result(inst, _) => Some(inst),
            Definition::Param(region, _) => context.uses.owner(region),
        };
        if let Some(op) = inst.map(|inst| context.op(inst)) {
            pending.extend(op.operands());
            pending.extend(op.regions().into_iter().flat_map(|region| &kernel.regions[region].yields));
        }
    }
    for &inst in &context.order {
        if let Op::Unary(UnaryOp::Exp, power) = *context.op(inst)
            && matches!(kernel.op(power), Some(Op::Binary(BinaryOp::Sub, ..)))
            && is_only_summed(context, context.result(inst))
        {
            exact[context.result(inst)] = false;
        }
    }
    keep_subnormals(context, &mut exact);
    exact
}

/// The approximate exponential and reciprocal give 0 for a subnormal, which a logarithm, a root or a quotient would
/// bring back into range. That is not so once a constant is added, or in a sum or a quotient of `exp(a - peak)`.
fn keep_subnormals(context: &Context<'_>, exact: &mut SecondaryMap<Value, bool>) {
    use {BinaryOp::*, UnaryOp::*};
    let (kernel, mut seen) = (context.kernel, HashSet::new());
    let is_constant = |value| kernel.constant(value).is_some_and(|number| number.as_bool());
    let roots = context.order.iter().flat_map(|&inst| match *context.op(inst) {
        Op::Unary(Log | Log2 | Log10 | Sqrt | Rsqrt, a) | Op::Binary(Pow, a, _) => vec![(a, false)],
        Op::Binary(Div, a, b) if !is_constant(b) => vec![(a, true), (b, true)],
        _ => Vec::new(),
    });
    let mut pending = Vec::from_iter(roots);
    while let Some((value, is_relative)) = pending.pop() {
        let Some(op) =
            kernel.op(value).filter(|_| kernel.dtype(value).is_float() && seen.insert((value, is_relative)))
        else {
            continue;
        };
        match *op {
            Op::Unary(Exp | Exp2, power) => {
                exact[value] |= !is_relative || !matches!(kernel.op(power), Some(Op::Binary(Sub, ..)))
            }
            Op::Binary(Div, a, _) if is_constant(a) => exact[value] |= !is_relative,
            Op::Binary(Add | Sub, a, b) if is_constant(a) || is_constant(b) => {}
            Op::Reduce { ref inputs, .. } => pending.extend(inputs.iter().map(|&input| (input, true))),
            _ if op.is_elementwise() || matches!(op, Op::View { .. }) => {
                pending.extend(op.operands().into_iter().map(|operand| (operand, is_relative)));
            }
            _ => {}
        }
    }
}

fn is_only_summed(context: &Context<'_>, value: Value) -> bool {
    match context.uses.only_user(value).map(|user| (user, context.op(user))) {
        Some((user, Op::Select { .. })) => is_only_summed(context, context.result(user)),
        Some((_, op)) => matches!(op, Op::Reduce { combine: Combine::Binary(BinaryOp::Add), .. }),
        None => false,
    }
}

/// How many operations away a minus sign, a peak or an exponential is looked for.
const STEPS: u32 = 6;

impl Context<'_> {
    /// Whether `value` is a sum of floats whose terms may be meant to cancel exactly.
    ///
    /// Fused, `x * c - peak` is not 0 where `peak` is that product but its rounding error. That may be negative under
    /// a square root, or so large that its exponential overflows. So products are rounded first, as in eager PyTorch,
    /// in every difference however it is spelled, and in a sum that goes straight to a function which would magnify
    /// the error. Running totals, polynomials and `scale * x + bias` stay fused.
    pub fn must_not_fuse(&self, value: Value) -> bool {
        match self.kernel.op(value).filter(|_| self.kernel.dtype(value).is_float()) {
            Some(Op::Binary(BinaryOp::Sub, ..)) => true,
            Some(&Op::Binary(BinaryOp::Add, a, b)) => {
                let is_difference = self.is_negated(a, STEPS) != self.is_negated(b, STEPS);
                // A constant is no one's peak, but it may be the edge of a domain.
                let has_constant = [a, b].iter().any(|&term| self.kernel.constant(term).is_some());
                match self.magnifier(value) {
                    Some(Magnifier::Step) => true,
                    Some(Magnifier::Edge) => is_difference || !has_constant,
                    Some(Magnifier::Exponential) => !has_constant,
                    None => is_difference && !has_constant || self.must_match_elsewhere(value),
                }
            }
            _ => false,
        }
    }

    /// `[score, scale, peak, best]`, if `value` is the power in `exp(score * scale - peak)`, in a kernel with dots, and
    /// `peak` is `best * scale` or the greater of that and another. `best` has the shape that `peak` is a view of.
    pub fn shifted_score(&self, value: Value) -> Option<[Value; 4]> {
        use BinaryOp::*;
        let (kernel, root) = (self.kernel, |value| self.root_of(value).0);
        let both_ways = |wanted: BinaryOp, value: Value| match kernel.op(value) {
            Some(&Op::Binary(op, a, b)) if op == wanted => vec![(a, b), (b, a)],
            _ => Vec::new(),
        };
        let Op::Binary(Sub, product, peak) = *kernel.op(value)? else { return None };
        let is_power =
            matches!(self.op(self.uses.only_user(value)?), Op::Unary(UnaryOp::Exp | UnaryOp::Exp2, _));
        (is_power && kernel.dtype(value) == DType::F32 && self.residence[product] == Residence::Fused)
            .then_some(())?;
        let (score, scale) =
            both_ways(Mul, product).into_iter().find(|it| kernel.ty(root(it.1)).rank() == 0)?;
        let unscaled =
            |value| both_ways(Mul, value).into_iter().find(|it| root(it.1) == root(scale)).map(|it| it.0);
        let is_greatest = |&best: &Value| {
            matches!(kernel.op(root(best)), Some(Op::Reduce { combine: Combine::Binary(Max), .. }))
        };
        let mut rivals = both_ways(Max, root(peak)).into_iter();
        let best =
            unscaled(root(peak)).or_else(|| rivals.find_map(|it| unscaled(it.0).filter(is_greatest)))?;
        self.order
            .iter()
            .any(|&inst| matches!(self.op(inst), Op::Dot { .. }))
            .then_some([score, scale, peak, best])
    }

    /// Scores such as `scale * x + bias` may be fused if their peak is taken from those very values. Where a kernel
    /// works the peak out apart from them, all its scores and peaks have to be rounded alike.
    fn must_match_elsewhere(&self, sum: Value) -> bool {
        let is_exponential = |user| matches!(self.op(user), Op::Unary(UnaryOp::Exp | UnaryOp::Exp2, _));
        let is_shifted = |value| {
            self.reaches(value, STEPS, &|user| {
                matches!(self.op(user), Op::Binary(BinaryOp::Sub, ..))
                    && self.reaches(self.result(user), 2, &is_exponential)
            })
        };
        let gives_peak = |value| {
            self.reaches(value, STEPS, &|user| {
                matches!(
                    self.op(user),
                    Op::Reduce { combine: Combine::Binary(BinaryOp::Max | BinaryOp::Min), .. }
                )
            })
        };
        let lacks_peak = |&inst: &Inst| {
            let Op::Binary(BinaryOp::Add, a, b) = *self.op(inst) else { return false };
            let is_product = |term| {
                matches!(
                    self.kernel.op(self.root_of(term).0),
                    Some(Op::Binary(BinaryOp::Mul | BinaryOp::Div, ..))
                )
            };
            (is_product(a) || is_product(b))
                && is_shifted(self.result(inst))
                && !gives_peak(self.result(inst))
        };
        // A peak that a loop carries is shifted after the loop.
        let is_carried_peak = || {
            self.reaches(sum, STEPS, &|user| {
                matches!(self.op(user), Op::Binary(BinaryOp::Max | BinaryOp::Min, ..))
            })
        };
        (is_shifted(sum) || gives_peak(sum) || is_carried_peak()) && self.order.iter().any(lacks_peak)
    }

    /// Whether `value` comes to a wanted instruction, in so many steps that scale, shift or select it.
    fn reaches(&self, value: Value, steps: u32, is_wanted: &dyn Fn(Inst) -> bool) -> bool {
        use BinaryOp::*;
        let passes = |user| match *self.op(user) {
            Op::Binary(op, ..) => matches!(op, Add | Sub | Mul | Div | Min | Max),
            ref op => {
                matches!(op, Op::Unary(UnaryOp::Neg, _) | Op::Select { .. } | Op::Cast(_) | Op::View { .. })
            }
        };
        self.uses.users(value).iter().any(|&user| {
            is_wanted(user)
                || steps > 1 && passes(user) && self.reaches(self.result(user), steps - 1, is_wanted)
        })
    }

    /// Whether `value` is a choice, or what casts and views make of one.
    pub fn is_chosen(&self, value: Value) -> bool {
        match self.kernel.op(self.root_of(value).0) {
            Some(&Op::Cast(a) | &Op::Unary(UnaryOp::Neg, a)) => self.is_chosen(a),
            op => matches!(op, Some(Op::Select { .. } | Op::If { .. })),
        }
    }

    /// Whether `value` is written with a minus sign, among the factors within `depth` operations.
    fn is_negated(&self, value: Value, depth: u32) -> bool {
        let of = |operand| self.is_negated(operand, depth - 1);
        match self.kernel.op(self.root_of(value).0).filter(|_| depth > 0) {
            Some(Op::Const(number)) => number.as_float() < 0.0,
            Some(&Op::Unary(UnaryOp::Neg, a)) => !of(a),
            Some(&Op::Binary(BinaryOp::Mul | BinaryOp::Div, a, b)) => of(a) != of(b),
            Some(&Op::Cast(a)) => of(a),
            _ => false,
        }
    }

    /// The function that alone reads `value`, perhaps scaled, if it makes much of a small error.
    fn magnifier(&self, value: Value) -> Option<Magnifier> {
        use {BinaryOp::*, UnaryOp::*};
        let user = self.uses.only_user(value)?;
        match *self.op(user) {
            Op::Unary(Exp | Exp2 | Expm1, _) => Some(Magnifier::Exponential),
            Op::Unary(Sqrt | Rsqrt | Log | Log2 | Log10, _) | Op::Binary(Pow, ..) => Some(Magnifier::Edge),
            Op::Unary(Floor | Ceil | Trunc | Round, _) | Op::Compare(..) | Op::Binary(Rem, ..) => {
                Some(Magnifier::Step)
            }
            Op::Cast(_) if !self.kernel.dtype(self.result(user)).is_float() => Some(Magnifier::Step),
            Op::Unary(Neg, _)
            | Op::Binary(Mul | Div, ..)
            | Op::Select { .. }
            | Op::Cast(_)
            | Op::View { .. } => self.magnifier(self.result(user)),
            _ => None,
        }
    }
}

enum Magnifier {
    Exponential,
    /// It is not defined below 0.
    Edge,
    Step,
}
