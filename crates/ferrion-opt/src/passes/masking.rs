//! Keeps surplus lanes out of accesses, reductions and scans, for the passes that add such lanes.

use super::{Pass, Rewriter};
use ferrion_ir::{Access, Axis, BinaryOp, Combine, CompareOp, DType, Number, Region, Type, Value};

/// Copies instructions as they are.
pub(super) struct Verbatim;

impl Pass for Verbatim {}

/// The dtype that can count the lanes of an axis, with room for one more block of them.
pub(super) fn counting_dtype(length: u64) -> DType {
    if length < 1 << 30 { DType::I32 } else { DType::I64 }
}

/// Whether each of `coordinates`, a block of rank 1, is below `length`; repeated over `axes` but for `dim`.
pub(super) fn below(
    rw: &mut Rewriter<'_>,
    coordinates: Value,
    length: u64,
    axes: &[Axis],
    dim: usize,
) -> Value {
    let length = rw.int_like(length.into(), coordinates);
    let valid = rw.compare(CompareOp::Lt, coordinates, length);
    rw.view(valid, (0..axes.len()).map(|d| (d == dim).then_some(0)).collect(), axes)
}

pub(super) fn restrict(rw: &mut Rewriter<'_>, access: &mut Access, valid: Value) {
    access.mask = Some(access.mask.map_or(valid, |mask| rw.binary(BinaryOp::And, mask, valid)));
}

/// `value` where `valid` holds, and `fill` elsewhere.
pub(super) fn fill(rw: &mut Rewriter<'_>, value: Value, valid: Value, fill: Number) -> Value {
    let fill = rw.full(fill, &rw.ty(value).axes);
    rw.select(valid, value, fill)
}

pub(super) fn identity(op: BinaryOp, dtype: DType) -> Number {
    Number::identity(op, dtype).expect("the verifier admits only combiners with an identity")
}

/// The new inputs and combiner of a reduction or scan that skips the lanes where `valid` is false.
/// A region has no known identity, so `valid` becomes a last input, and the operation gains a result.
pub(super) fn skip_invalid(
    rw: &mut Rewriter<'_>,
    mut inputs: Vec<Value>,
    valid: Value,
    old: Combine,
) -> (Vec<Value>, Combine) {
    match old {
        Combine::Binary(op) => (vec![fill(rw, inputs[0], valid, identity(op, rw.new.dtype(inputs[0])))], old),
        Combine::Region(region) => {
            inputs.push(valid);
            let parts: Vec<Type> = inputs.iter().map(|&input| Type::scalar(rw.new.dtype(input))).collect();
            let params = [&parts[..], &parts[..]].concat();
            (inputs, Combine::Region(rw.build_region(params, |rw, params| join_valid(rw, region, params))))
        }
    }
}

fn join_valid(rw: &mut Rewriter<'_>, combiner: Region, params: &[Value]) -> Vec<Value> {
    let count = params.len() / 2 - 1;
    let (left, left_valid) = (&params[..count], params[count]);
    let (right, right_valid) = (&params[count + 1..2 * count + 1], params[2 * count + 1]);
    let mut parts = rw.inline(&mut Verbatim, combiner, &[left, right].concat());
    for (part, (&left, &right)) in parts.iter_mut().zip(left.iter().zip(right)) {
        let from_left = rw.select(right_valid, *part, left);
        *part = rw.select(left_valid, from_left, right);
    }
    parts.push(rw.binary(BinaryOp::Or, left_valid, right_valid));
    parts
}
