//! The softmax of each row: `cargo run --release --example softmax [cuda]`.

mod common;

use common::{Array, Outcome};
use ferrion::{DType, Kernel, Tensor, tile};

fn softmax(x: Tensor, out: Tensor) {
    tile(x.size(0), |rows| out.store((rows, ..), x.load((rows, ..)).to(DType::F32).softmax(1)));
}

fn main() -> Outcome {
    let x = Array::random(if common::on_gpu() { &[16384, 4096] } else { &[300, 1000] }, 1);
    let kernel = Kernel::new(softmax);
    // SAFETY: both tensors have the sizes that the loop covers.
    let out = common::run(&[&x], &x.sizes, |inputs, out| unsafe { kernel.launch((&inputs[0], out)) })?;
    out.check(|row| {
        let total: f32 = x.row(row).iter().map(|x| x.exp()).sum();
        x.row(row).iter().map(|x| x.exp() / total).collect()
    });
    println!("{}", kernel.configs()[0]);
    Ok(())
}
