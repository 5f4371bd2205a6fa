//! A product of matrices: `cargo run --release --example matmul [cuda]`.

mod common;

use common::{Array, Outcome};
use ferrion::{Kernel, Tensor, dot, fold, tile, zeros};

fn matmul(a: Tensor, b: Tensor, out: Tensor) {
    tile((a.size(0), b.size(1)), |(rows, columns)| {
        let total = fold(a.size(1), zeros((rows, columns)), |total, inner| {
            dot(a.load((rows, inner)), b.load((inner, columns)), total)
        });
        out.store((rows, columns), total);
    });
}

fn main() -> Outcome {
    let (m, k, n) = if common::on_gpu() { (4096, 4096, 4096) } else { (300, 200, 250) };
    let (a, b) = (Array::random(&[m, k], 1), Array::random(&[k, n], 2));
    let kernel = Kernel::new(matmul);
    // SAFETY: the three tensors' sizes agree.
    let out = common::run(&[&a, &b], &[m, n], |inputs, out| unsafe {
        kernel.launch((&inputs[0], &inputs[1], out))
    })?;
    out.check(|row| {
        let add =
            |sums: Vec<f32>, (inner, x)| sums.iter().zip(b.row(inner)).map(|(sum, y)| sum + x * y).collect();
        a.row(row).into_iter().enumerate().fold(vec![0.0; n], add)
    });
    println!("{}", kernel.configs()[0]);
    Ok(())
}
