//! Attention that never stores its scores: `cargo run --release --example attention [cuda]`.

mod common;

use common::{Array, Outcome};
use ferrion::{DType, Kernel, Tensor, dot, fold, full, span, tile, zeros};

fn attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor) {
    let width = q.size(2);
    let scale = std::f64::consts::LOG2_E / (width as f64).sqrt();
    tile((span(q.size(0)).by(1), q.size(1)), |(head, rows)| {
        let head = head.begin();
        let queries = q.load((head, rows, ..));
        let start = (full(rows, f32::NEG_INFINITY, DType::F32), zeros(rows), zeros((rows, width)));
        let (_, weight, mixed) = fold(k.size(1), start, |(top, weight, mixed), keys| {
            let scores = queries.matmul(k.load((head, keys, ..)).t());
            let new_top = top.maximum(scores.amax(1) * scale);
            let shares = (scores * scale - new_top.unsqueeze(1)).exp2();
            let shrink = (top - new_top).exp2();
            let weight = weight * shrink + shares.sum(1);
            let mixed = dot(shares.to(v.dtype()), v.load((head, keys, ..)), mixed * shrink.unsqueeze(1));
            (new_top, weight, mixed)
        });
        out.store((head, rows, ..), mixed / weight.unsqueeze(1));
    });
}

fn main() -> Outcome {
    let sizes @ [_, length, width] = if common::on_gpu() { [32, 4096, 128] } else { [3, 200, 64] };
    let [q, k, v] = [1, 2, 3].map(|seed| Array::random(&sizes, seed));
    let kernel = Kernel::new(attention);
    // SAFETY: all four tensors have the same sizes.
    let out =
        common::run(&[&q, &k, &v], &sizes, |x, out| unsafe { kernel.launch((&x[0], &x[1], &x[2], out)) })?;
    out.check(|row| {
        let (mut mixed, mut weight) = (vec![0.0; width], 0.0);
        for key in (row / length * length..).take(length) {
            let score: f32 = q.row(row).iter().zip(k.row(key)).map(|(a, b)| a * b).sum();
            let share = (score / (width as f32).sqrt()).exp();
            weight += share;
            mixed.iter_mut().zip(v.row(key)).for_each(|(sum, value)| *sum += share * value);
        }
        mixed.iter().map(|sum| sum / weight).collect()
    });
    println!("{}", kernel.configs()[0]);
    Ok(())
}
