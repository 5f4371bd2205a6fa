//! Where approximate division and exponentials cannot be seen.
//!
//! They are within a few units in the last place of `f32`. A result that only ever reaches memory by way of a
//! 16-bit float loses thirteen bits or more on the way, so it may use them. So may `exp(a - b)` that is only
//! summed, as in a log-sum-exp: its error is of the size that rounding the difference has already made.

use super::Context;
use ferrion_ir::{BinaryOp, Combine, DType, Definition, Op, SecondaryMap, UnaryOp, Value};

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
    exact
}

fn is_only_summed(context: &Context<'_>, value: Value) -> bool {
    match context.uses.only_user(value).map(|user| (user, context.op(user))) {
        Some((user, Op::Select { .. })) => is_only_summed(context, context.result(user)),
        Some((_, op)) => matches!(op, Op::Reduce { combine: Combine::Binary(BinaryOp::Add), .. }),
        None => false,
    }
}
