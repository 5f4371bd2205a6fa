//! What each part starts from, and how two parts' results become one.

use crate::analysis::{Merge, Rescaling, Uses};
use crate::passes::Rewriter;
use ferrion_ir::BinaryOp::{Add, Max, Min, Mul, Sub};
use ferrion_ir::{CompareOp, DType, Kernel, Number, Op, Region, UnaryOp, Value};

/// Whether the extremum that rescales a sum may start at the farthest finite number. It must in the later parts:
/// their first turns may be wholly masked, and `exp(-inf - -inf)` is NaN. That number must then not overflow,
/// nor be told from the infinity that it stands for.
pub fn may_start_finite(kernel: &Kernel, uses: &Uses, body: Region, extremum: usize) -> bool {
    let magnitude = |value: Value| kernel.constant(value).map(|number| number.as_float().abs());
    let mut pending = vec![kernel.regions[body].params[extremum + 1], kernel.regions[body].yields[extremum]];
    while let Some(value) = pending.pop() {
        for data in uses.users(value).iter().map(|&user| &kernel.insts[user]) {
            match data.op {
                Op::View { .. } => pending.extend(&data.results),
                Op::Binary(Max | Min | Sub, ..) => {}
                Op::Binary(Mul, a, b)
                    if magnitude(a).or(magnitude(b)).is_some_and(|factor| factor <= 1.0) => {}
                _ => return false,
            }
        }
    }
    kernel.walk(body).into_iter().all(|inst| match kernel.insts[inst].op {
        Op::Compare(_, a, b) => ![a, b].map(magnitude).contains(&Some(f64::INFINITY)),
        _ => true,
    })
}

/// The first part starts from the loop's own `inits`, and the others from identities.
pub fn starts(rw: &mut Rewriter<'_>, merges: &[Merge], inits: &[Value], part: Value) -> Vec<Value> {
    let zero = rw.int_like(0, part);
    let is_first = rw.compare(CompareOp::Eq, part, zero);
    let start = |(slot, (merge, &init)): (usize, (&Merge, &Value))| {
        let ty = rw.ty(init);
        let rescales = merges.iter().any(|other| matches!(other, Merge::Rescaled(it) if it.extremum == slot));
        let later = match *merge {
            Merge::Fold(op) if rescales => {
                let largest = if ty.dtype == DType::F32 { f32::MAX.into() } else { f64::MAX };
                let farthest = Number::from_float(ty.dtype, if op == Max { -largest } else { largest });
                let farthest = rw.full(farthest, &ty.axes);
                rw.binary(op, init, farthest)
            }
            Merge::Fold(op) => rw.full(Number::identity(op, ty.dtype).expect("a fold has one"), &ty.axes),
            _ => rw.full(Number::zero(ty.dtype), &ty.axes),
        };
        // A constant start lets a product skip its first addition.
        let [own, identity] = [init, later].map(|value| rw.new.constant(value).map(Number::as_float));
        if own.is_some() && own == identity {
            return init;
        }
        let condition = rw.splat(is_first, &ty.axes);
        rw.select(condition, init, later)
    };
    merges.iter().zip(inits).enumerate().map(start).collect()
}

/// The state after the turns of `earlier` and then those of `later`.
pub fn merged(rw: &mut Rewriter<'_>, merges: &[Merge], earlier: &[Value], later: &[Value]) -> Vec<Value> {
    let fold = |rw: &mut Rewriter<'_>, slot: usize| match merges[slot] {
        Merge::Fold(op) => rw.binary(op, earlier[slot], later[slot]),
        _ => unreachable!("only folds and the sums that they rescale are split"),
    };
    let merge = |(slot, merge): (usize, &Merge)| {
        let Merge::Rescaled(rescaling) = merge else { return fold(rw, slot) };
        let extremum = fold(rw, rescaling.extremum);
        let [a, b] = [earlier, later]
            .map(|state| rescaled(rw, rescaling, state[slot], [state[rescaling.extremum], extremum]));
        rw.binary(Add, a, b)
    };
    merges.iter().enumerate().map(merge).collect()
}

fn rescaled(rw: &mut Rewriter<'_>, rescaling: &Rescaling, sum: Value, [own, merged]: [Value; 2]) -> Value {
    let ty = rw.ty(own);
    let (distance, rate) = (rw.binary(Sub, own, merged), Number::from_float(ty.dtype, rescaling.rate));
    let rate = rw.full(rate, &ty.axes);
    let mut exponent = rw.binary(Mul, distance, rate);
    if let Some(factor) = rescaling.factor {
        let factor = rw.cast(rw.get(factor), ty.dtype);
        let factor = rw.splat(factor, &ty.axes);
        exponent = rw.binary(Mul, exponent, factor);
    }
    let weight = rw.emit(Op::Unary(UnaryOp::Exp, exponent), ty);
    let weight = rw.cast(weight, rw.new.dtype(sum));
    let weight = rw.view(weight, rescaling.dims.clone(), &rw.ty(sum).axes);
    rw.binary(Mul, sum, weight)
}
