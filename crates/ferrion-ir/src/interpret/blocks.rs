//! The operations that move elements between lanes, on row-major blocks.

use super::Block;
use crate::{BinaryOp, DType, Number, lanes};

/// A block seen as lines along one of its dimensions.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    outer: usize,
    pub length: usize,
    inner: usize,
}

impl Cut {
    pub fn new(shape: &[usize], dim: usize) -> Self {
        let (outer, inner) = (shape[..dim].iter().product(), shape[dim + 1..].iter().product());
        Cut { outer, length: shape[dim], inner }
    }

    /// Each line's position before and after the dimension, in row-major order.
    pub fn lines(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.outer).flat_map(move |outer| (0..self.inner).map(move |inner| (outer, inner)))
    }

    pub fn position(self, (outer, inner): (usize, usize), lane: usize) -> usize {
        (outer * self.length + lane) * self.inner + inner
    }
}

pub(super) fn view(source: &[u64], from: &[usize], dims: &[Option<usize>], to: &[usize], out: &mut [u64]) {
    let stride = |dim: &Option<usize>| dim.map_or(0, |dim| from[dim + 1..].iter().product());
    copy_strided(source, &dims.iter().map(stride).collect::<Vec<_>>(), to, out);
}

fn copy_strided(source: &[u64], strides: &[usize], shape: &[usize], out: &mut [u64]) {
    match strides {
        _ if strides.iter().all(|&stride| stride == 0) => out.fill(source[0]),
        [1] => out.copy_from_slice(&source[..out.len()]),
        [stride] => out.iter_mut().enumerate().for_each(|(lane, out)| *out = source[lane * stride]),
        _ => {
            for (lane, part) in out.chunks_exact_mut(out.len() / shape[0]).enumerate() {
                copy_strided(&source[lane * strides[0]..], &strides[1..], &shape[1..], part);
            }
        }
    }
}

pub(super) fn gather(source: &[u64], index: &[u64], [from, to]: [Cut; 2], out: &mut [u64]) {
    for line in to.lines() {
        for at in (0..to.length).map(|lane| to.position(line, lane)) {
            let inside = index[at] < from.length as u64;
            out[at] = if inside { source[from.position(line, index[at] as usize)] } else { 0 };
        }
    }
}

/// Reduces by halves, which keeps the rounding error of a long sum small.
pub(super) fn fold(op: BinaryOp, dtype: DType, source: &[u64], cut: Cut) -> Block {
    let mut result = Vec::with_capacity(cut.outer * cut.inner);
    let (mut rest, mut joined) = (Vec::new(), Vec::new());
    for slab in source.chunks_exact(cut.length * cut.inner) {
        slab.clone_into(&mut rest);
        while rest.len() > cut.inner {
            let half = rest.len() / cut.inner / 2 * cut.inner;
            let kept = rest.len() - half;
            joined.resize(half, 0);
            lanes::binary(op, dtype, &rest[..half], &rest[kept..], &mut joined);
            rest[..half].copy_from_slice(&joined);
            rest.truncate(kept);
        }
        result.extend_from_slice(&rest);
    }
    result
}

/// `acc + lhs @ rhs`. Floats are summed in `f64` and rounded once.
pub(super) fn dot(operands: [(DType, &[u64]); 3], rhs_shape: &[usize], out: &mut [u64]) {
    let dtype = operands[2].0;
    if dtype.is_float() {
        let widen = |(dtype, block): (DType, &[u64])| -> Vec<f64> {
            block.iter().map(|&bits| Number::from_bits(dtype, bits).as_float()).collect()
        };
        let [lhs, rhs, mut acc] = operands.map(widen);
        multiply(&lhs, &rhs, &mut acc, rhs_shape, |sum, a, b| sum + a * b);
        out.iter_mut().zip(acc).for_each(|(out, sum)| *out = Number::from_float(dtype, sum).bits());
    } else {
        let mut acc = operands[2].1.to_vec();
        multiply(operands[0].1, operands[1].1, &mut acc, rhs_shape, |s, a, b| {
            s.wrapping_add(a.wrapping_mul(b))
        });
        lanes::bitcast(dtype, &acc, out);
    }
}

#[inline(always)]
fn multiply<T: Copy>(lhs: &[T], rhs: &[T], acc: &mut [T], rhs_shape: &[usize], add: impl Fn(T, T, T) -> T) {
    let (k, n) = (rhs_shape[rhs_shape.len() - 2], rhs_shape[rhs_shape.len() - 1]);
    let rows_per_batch = acc.len() / n / (rhs.len() / (k * n));
    for (row, (sums, factors)) in acc.chunks_exact_mut(n).zip(lhs.chunks_exact(k)).enumerate() {
        for (&a, others) in factors.iter().zip(rhs[row / rows_per_batch * k * n..].chunks_exact(n)) {
            for (sum, &b) in sums.iter_mut().zip(others) {
                *sum = add(*sum, a, b);
            }
        }
    }
}

/// A block as nested lists.
pub(super) fn render(dtype: DType, block: &[u64], shape: &[usize]) -> String {
    let Some((length, rest)) = shape.split_first() else {
        let number = Number::from_bits(dtype, block[0]);
        return match dtype {
            DType::Bool => number.as_int().to_string(),
            _ => number.to_string(),
        };
    };
    let parts: Vec<_> =
        block.chunks_exact(block.len() / length).map(|part| render(dtype, part, rest)).collect();
    format!("[{}]", parts.join(", "))
}
