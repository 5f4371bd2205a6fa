//! [`Number`]'s arithmetic over many lanes at once, each held as [`Number::bits`]. The common cases have
//! loops of their own, which the tests hold to `Number`'s results.

use crate::{AtomicOp, BinaryOp, CompareOp, DType, Number, UnaryOp};

#[inline(always)]
fn map(a: &[u64], out: &mut [u64], f: impl Fn(u64) -> u64) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = f(a);
    }
}

#[inline(always)]
fn zip(a: &[u64], b: &[u64], out: &mut [u64], f: impl Fn(u64, u64) -> u64) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = f(a, b);
    }
}

#[inline(always)]
fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

#[inline(always)]
fn bits(value: f32) -> u64 {
    value.to_bits().into()
}

#[inline(always)]
fn wrap_i32(bits: u64) -> u64 {
    bits as i32 as u64
}

/// Turns patterns as they are in memory into [`Number::bits`].
pub fn extend(dtype: DType, lanes: &mut [u64]) {
    if dtype == DType::I32 {
        lanes.iter_mut().for_each(|lane| *lane = wrap_i32(*lane));
    } else if dtype.is_signed_int() || dtype == DType::Bool {
        lanes.iter_mut().for_each(|lane| *lane = Number::from_bits(dtype, *lane).bits());
    }
}

pub fn unary(op: UnaryOp, dtype: DType, a: &[u64], out: &mut [u64]) {
    match (dtype, op) {
        (DType::Bool, UnaryOp::Not) => map(a, out, |a| a ^ 1),
        _ => map(a, out, |a| Number::from_bits(dtype, a).unary(op).bits()),
    }
}

pub fn binary(op: BinaryOp, dtype: DType, a: &[u64], b: &[u64], out: &mut [u64]) {
    use {BinaryOp::*, DType::*};
    match (dtype, op) {
        (F32, Add) => zip(a, b, out, |a, b| bits(float(a) + float(b))),
        (F32, Sub) => zip(a, b, out, |a, b| bits(float(a) - float(b))),
        (F32, Mul) => zip(a, b, out, |a, b| bits(float(a) * float(b))),
        (F32, Div) => zip(a, b, out, |a, b| bits(float(a) / float(b))),
        (I32, Add) => zip(a, b, out, |a, b| wrap_i32(a.wrapping_add(b))),
        (I32, Sub) => zip(a, b, out, |a, b| wrap_i32(a.wrapping_sub(b))),
        (I32, Mul) => zip(a, b, out, |a, b| wrap_i32(a.wrapping_mul(b))),
        (I32, Shl) => zip(a, b, out, |a, b| if b < 32 { wrap_i32(a << b) } else { 0 }),
        (I32 | I64, Shr) => zip(a, b, out, |a, b| (a as i64 >> b.min(63)) as u64),
        (U32, Add) => zip(a, b, out, |a, b| a.wrapping_add(b) & 0xffff_ffff),
        (U32, Mul) => zip(a, b, out, |a, b| a.wrapping_mul(b) & 0xffff_ffff),
        (I64 | U64, Add) => zip(a, b, out, u64::wrapping_add),
        (I64 | U64, Sub) => zip(a, b, out, u64::wrapping_sub),
        (I64 | U64, Mul) => zip(a, b, out, u64::wrapping_mul),
        (_, And) if !dtype.is_float() => zip(a, b, out, |a, b| a & b),
        (_, Or) if !dtype.is_float() => zip(a, b, out, |a, b| a | b),
        (_, Xor) if !dtype.is_float() => zip(a, b, out, |a, b| a ^ b),
        _ => {
            zip(a, b, out, |a, b| Number::from_bits(dtype, a).binary(op, Number::from_bits(dtype, b)).bits())
        }
    }
}

#[inline(always)]
fn compare_as<T: PartialOrd>(op: CompareOp, a: &[u64], b: &[u64], out: &mut [u64], get: impl Fn(u64) -> T) {
    match op {
        CompareOp::Eq => zip(a, b, out, |a, b| (get(a) == get(b)).into()),
        CompareOp::Ne => zip(a, b, out, |a, b| (get(a) != get(b)).into()),
        CompareOp::Lt => zip(a, b, out, |a, b| (get(a) < get(b)).into()),
        CompareOp::Le => zip(a, b, out, |a, b| (get(a) <= get(b)).into()),
        CompareOp::Gt => zip(a, b, out, |a, b| (get(a) > get(b)).into()),
        CompareOp::Ge => zip(a, b, out, |a, b| (get(a) >= get(b)).into()),
    }
}

pub fn compare(op: CompareOp, dtype: DType, a: &[u64], b: &[u64], out: &mut [u64]) {
    match dtype {
        DType::F32 => compare_as(op, a, b, out, float),
        _ if dtype.is_signed_int() => compare_as(op, a, b, out, |bits| bits as i64),
        _ => {
            let number = |bits| Number::from_bits(dtype, bits);
            zip(a, b, out, |a, b| number(a).compare(op, number(b)).into());
        }
    }
}

pub fn select(condition: &[u64], on_true: &[u64], on_false: &[u64], out: &mut [u64]) {
    for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(on_true).zip(on_false) {
        *out = if condition != 0 { a } else { b };
    }
}

pub fn cast(from: DType, to: DType, a: &[u64], out: &mut [u64]) {
    use DType::*;
    match (from, to) {
        (_, I64 | U64) if !from.is_float() => map(a, out, |a| a),
        (_, I32) if !from.is_float() => map(a, out, wrap_i32),
        (BF16, F32) => map(a, out, |a| a << 16),
        _ => map(a, out, |a| Number::from_bits(from, a).cast(to).bits()),
    }
}

pub fn bitcast(to: DType, a: &[u64], out: &mut [u64]) {
    map(a, out, |a| Number::from_bits(to, a).bits());
}

/// What an atomic leaves in memory.
pub fn atomic(op: AtomicOp, old: Number, value: Number, expected: Option<Number>) -> Number {
    let op = match op {
        AtomicOp::Add => BinaryOp::Add,
        AtomicOp::Max => BinaryOp::Max,
        AtomicOp::Min => BinaryOp::Min,
        AtomicOp::And => BinaryOp::And,
        AtomicOp::Or => BinaryOp::Or,
        AtomicOp::Xor => BinaryOp::Xor,
        AtomicOp::Exchange => return value,
        AtomicOp::CompareExchange => return if expected == Some(old) { value } else { old },
    };
    old.binary(op, value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(found: u64, expected: Number) -> bool {
        let is_nan = |number: Number| number.as_float().is_nan();
        found == expected.bits() || is_nan(expected) && is_nan(Number::from_bits(expected.dtype(), found))
    }

    fn edges(dtype: DType) -> Vec<Number> {
        let ints = [0, 1, -1, 7, -7, 31, 32, 63, 64, 1 << 31, (1 << 31) - 1, 1 << 63];
        let floats = [0.3, -2.5, 1e30, f64::INFINITY, f64::NAN];
        let floats = floats.map(|value| Number::from_float(dtype, value));
        ints.map(|value| Number::from_int(dtype, value)).into_iter().chain(floats).collect()
    }

    #[test]
    fn the_fast_loops_agree_with_number() {
        let mut out = [0];
        for &dtype in DType::ALL {
            for a in edges(dtype) {
                for &to in DType::ALL {
                    cast(dtype, to, &[a.bits()], &mut out);
                    assert!(same(out[0], a.cast(to)), "{a:?} to {to}");
                }
                for b in edges(dtype) {
                    for &op in BinaryOp::ALL {
                        binary(op, dtype, &[a.bits()], &[b.bits()], &mut out);
                        assert!(same(out[0], a.binary(op, b)), "{a:?} {op} {b:?}");
                    }
                    for &op in CompareOp::ALL {
                        compare(op, dtype, &[a.bits()], &[b.bits()], &mut out);
                        assert_eq!(out[0], a.compare(op, b).into(), "{a:?} {op} {b:?}");
                    }
                }
            }
        }
    }
}
