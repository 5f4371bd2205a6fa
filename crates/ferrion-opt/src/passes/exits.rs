//! Ends a loop once it has nothing left to do.
//!
//! `break` is traced as a carried flag and a branch around the body, so that every analysis sees an ordinary
//! `for`. Run like that, a search through a long range would still make all of its turns. Here the loop becomes a
//! `while` that also tests the flag.

use super::{Pass, Rewriter};
use ferrion_ir::{BinaryOp, CompareOp, DType, Definition, Inst, Kernel, Number, Op, Region, Type, Value};

pub fn exit_early(kernel: Kernel) -> Kernel {
    let ends_early = |inst| exit_of(&kernel, inst).is_some();
    if kernel.walk(kernel.body).into_iter().any(ends_early) {
        Rewriter::run(&kernel, &mut Exits)
    } else {
        kernel
    }
}

/// If `inst` is such a loop, its step, and the carried value without which a turn changes nothing.
fn exit_of(kernel: &Kernel, inst: Inst) -> Option<(i128, usize)> {
    let Op::For { step, body, .. } = kernel.insts[inst].op else { return None };
    let step = kernel.constant(step).map(Number::as_int).filter(|&step| step != 0)?;
    let (carried, yields) = (&kernel.regions[body].params[1..], &kernel.regions[body].yields);
    let is_exit = |&flag: &Value| {
        let stays = |(&next, &old): (&Value, &Value)| without(kernel, flag, next) == old;
        *kernel.ty(flag) == Type::scalar(DType::Bool)
            && yields.iter().zip(carried).all(stays)
            && is_idle(kernel, flag, body)
    };
    Some((step, carried.iter().position(is_exit)?))
}

/// What `value` is while `flag` is false.
fn without(kernel: &Kernel, flag: Value, value: Value) -> Value {
    let Definition::Result(inst, at) = kernel.values[value].definition else { return value };
    let is_flag =
        |it| it == flag || matches!(kernel.op(it), Some(&Op::View { source, .. }) if source == flag);
    match kernel.insts[inst].op {
        Op::If { condition, otherwise, .. } if condition == flag => {
            without(kernel, flag, kernel.regions[otherwise].yields[at])
        }
        Op::Select { condition, on_true, on_false } => {
            let otherwise = without(kernel, flag, on_false);
            if is_flag(condition) || without(kernel, flag, on_true) == otherwise { otherwise } else { value }
        }
        Op::Binary(BinaryOp::And, a, b) if a == flag || b == flag => flag,
        _ if kernel.constant(value) == Some(Number::from_bool(false)) && kernel.ty(value).rank() == 0 => flag,
        _ => value,
    }
}

fn is_idle(kernel: &Kernel, flag: Value, region: Region) -> bool {
    kernel.regions[region].insts.iter().all(|&inst| match &kernel.insts[inst].op {
        &Op::If { condition, otherwise, .. } if condition == flag => is_idle(kernel, flag, otherwise),
        op => !op.has_effect() && op.regions().into_iter().all(|inner| is_idle(kernel, flag, inner)),
    })
}

struct Exits;

impl Pass for Exits {
    fn inst(&mut self, rewriter: &mut Rewriter<'_>, inst: Inst) {
        let (Some((stride, flag)), Op::For { begin, end, step, inits, body }) =
            (exit_of(rewriter.old, inst), rewriter.op(inst))
        else {
            rewriter.copy(self, inst);
            return;
        };
        // The index is computed from a count of turns, so what divides it is still known.
        let [first, last] = [begin, end].map(|bound| rewriter.cast(bound, DType::I64));
        let [zero, one, spare, wide_step] =
            [0, 1, stride - stride.signum(), stride].map(|number| rewriter.int_like(number, first));
        let span = rewriter.binary(BinaryOp::Sub, last, first);
        let span = rewriter.binary(BinaryOp::Add, span, spare);
        let count = rewriter.binary(BinaryOp::Div, span, wide_step);

        let inits: Vec<Value> = inits.into_iter().chain([zero]).collect();
        let (types, turn): (Vec<Type>, _) =
            (inits.iter().map(|&init| rewriter.ty(init)).collect(), inits.len() - 1);
        let condition = rewriter.build_region(types.clone(), |rewriter, params| {
            let has_turn = rewriter.compare(CompareOp::Lt, params[turn], count);
            vec![rewriter.binary(BinaryOp::And, params[flag], has_turn)]
        });
        let body = rewriter.build_region(types.clone(), |rewriter, params| {
            let turns = rewriter.cast(params[turn], rewriter.new.dtype(step));
            let offset = rewriter.binary(BinaryOp::Mul, turns, step);
            let mut arguments = vec![rewriter.binary(BinaryOp::Add, begin, offset)];
            arguments.extend(&params[..turn]);
            arguments[1 + flag] = rewriter.full(Number::from_bool(true), &[]);
            let mut yields = rewriter.inline(self, body, &arguments);
            yields.push(rewriter.binary(BinaryOp::Add, params[turn], one));
            yields
        });
        let results = rewriter.emit_all(Op::While { inits, condition, body }, types);
        rewriter.bind_all(&rewriter.old.insts[inst].results, &results);
    }
}
