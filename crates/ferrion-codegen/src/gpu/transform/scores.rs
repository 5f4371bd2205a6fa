//! Spares a block of scores, between two dots, the copies that its masks would need and one multiplication.
//!
//! ```text
//! s = dot(q, k) * scale;  peak = max(where(valid, s, -inf));  p = exp(s - peak)
//! total += sum(where(valid, p, 0));  acc = dot(where(valid, half(p), 0), v, acc)
//! ```
//! keeps both `s` and `p` beside their masked forms. Lanes that a later mask drops may as well be the masked ones.
//! A positive scale keeps the order of the scores, so it can wait until the subtraction, into which it is fused:
//! ```text
//! s = where(valid, dot(q, k), -inf);  peak = max(s) * scale;  p = where(valid, exp(s * scale - peak), 0)
//! total += sum(p);  acc = dot(half(p), v, acc)
//! ```

use ferrion_ir::{BinaryOp, Combine, DType, Inst, Kernel, Number, Op, Value};
use ferrion_opt::analysis::Uses;
use ferrion_opt::passes::{Pass, Rewriter, remove_dead_code};
use std::collections::BTreeMap;

/// How far from a block its next mask is looked for.
const STEPS: u32 = 4;

pub fn trim_scores(mut kernel: Kernel) -> Kernel {
    if !kernel.insts.values().any(|inst| matches!(inst.op, Op::Dot { .. })) {
        return kernel;
    }
    read_masked(&mut kernel);
    let (uses, mut trim) = (Uses::of(&kernel), Trim::default());
    for inst in kernel.walk(kernel.body) {
        trim.put_off(&kernel, &uses, inst);
    }
    remove_dead_code(Rewriter::run(&kernel, &mut trim))
}

/// The mask, the block and the constant of a choice between those.
fn masking(kernel: &Kernel, op: &Op) -> Option<(Value, Value, Number)> {
    let &Op::Select { condition, on_true, on_false } = op else { return None };
    Some((condition, on_true, kernel.constant(on_false)?))
}

/// Lets the later readers of a block read its masked form, if that mask is to drop those lanes of their results.
fn read_masked(kernel: &mut Kernel) {
    let uses = Uses::of(kernel);
    for inst in kernel.walk(kernel.body) {
        let Some((mask, block, _)) = masking(kernel, &kernel.insts[inst].op) else { continue };
        let (masked, (region, position)) = (kernel.insts[inst].results[0], uses.place(inst));
        for &user in uses.users(block).iter() {
            let follows = uses.place(user).0 == region && uses.place(user).1 > position;
            if follows && is_dropped(kernel, &uses, user, mask, STEPS) {
                let op = &mut kernel.insts[user].op;
                op.for_each_operand_mut(&mut |operand| {
                    *operand = if *operand == block { masked } else { *operand }
                });
            }
        }
    }
}

/// Whether `inst` works lane by lane, for nothing but choices by `mask` that are so many steps away at most.
fn is_dropped(kernel: &Kernel, uses: &Uses, inst: Inst, mask: Value, steps: u32) -> bool {
    let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
    let drops = |&user: &Inst| {
        masking(kernel, &kernel.insts[user].op).is_some_and(|(own, ..)| own == mask && results[0] != mask)
            || (steps > 0 && is_dropped(kernel, uses, user, mask, steps - 1))
    };
    op.is_elementwise() && uses.yields(results[0]).is_empty() && uses.users(results[0]).iter().all(drops)
}

#[derive(Default)]
struct Trim {
    /// Products that are put off, with their scores.
    products: BTreeMap<Inst, Value>,
    /// The maxima and differences that make up for them, with the scale.
    users: BTreeMap<Inst, Number>,
}

impl Trim {
    fn put_off(&mut self, kernel: &Kernel, uses: &Uses, inst: Inst) -> Option<()> {
        let Op::Binary(BinaryOp::Mul, a, b) = kernel.insts[inst].op else { return None };
        let (score, scale) =
            [(a, b), (b, a)].into_iter().find_map(|(a, b)| Some((a, kernel.constant(b)?)))?;
        (scale.dtype() == DType::F32 && scale.as_float() > 0.0 && scale.as_float().is_finite())
            .then_some(())?;
        let mut scaled = kernel.insts[inst].results[0];
        while let Some(user) = uses.only_user(scaled) {
            masking(kernel, &kernel.insts[user].op)
                .filter(|(.., fill)| fill.as_float() == f64::NEG_INFINITY)?;
            scaled = kernel.insts[user].results[0];
        }
        let &[peak, difference] = uses.users(scaled) else { return None };
        let suits =
            matches!(kernel.insts[peak].op, Op::Reduce { combine: Combine::Binary(BinaryOp::Max), .. })
                && matches!(kernel.insts[difference].op, Op::Binary(BinaryOp::Sub, a, _) if a == scaled)
                && uses.yields(scaled).is_empty();
        suits.then(|| {
            self.products.insert(inst, score);
            self.users.extend([(peak, scale), (difference, scale)]);
        })
    }
}

impl Pass for Trim {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (op, results) = (rw.op(inst), &rw.old.insts[inst].results);
        let scaled = |rw: &mut Rewriter<'_>, value: Value, scale: Number| {
            let scale = rw.full(scale, &rw.ty(value).axes);
            rw.binary(BinaryOp::Mul, value, scale)
        };
        let is_masked_already = |kernel: &Kernel, (mask, block, fill): (Value, Value, Number)| {
            let source = if let Some(&Op::Cast(source)) = kernel.op(block) { source } else { block };
            let (own, _, filled) = masking(kernel, kernel.op(source)?)?;
            (own == mask && filled.cast(fill.dtype()) == fill).then_some(block)
        };
        let value = match (&op, self.products.get(&inst), self.users.get(&inst)) {
            (_, Some(&score), _) => rw.get(score),
            (&Op::Binary(op, score, peak), _, Some(&scale)) => {
                let score = scaled(rw, score, scale);
                rw.binary(op, score, peak)
            }
            (_, _, Some(&scale)) => {
                let best = rw.emit(op, rw.old.ty(results[0]).clone());
                scaled(rw, best, scale)
            }
            _ => match masking(&rw.new, &op).and_then(|choice| is_masked_already(&rw.new, choice)) {
                Some(block) => block,
                None => {
                    rw.copy(self, inst);
                    return;
                }
            },
        };
        rw.bind(results[0], value);
    }
}
