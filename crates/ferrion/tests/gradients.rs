//! Gradients of kernels written in Rust, against formulas and finite differences.
#![cfg(feature = "ndarray")]

use ferrion::ndarray::{Array2, s};
use ferrion::*;

fn untuned<P>(function: impl Signature<P>) -> Kernel<P> {
    Kernel::new(function).effort(Effort::None)
}

/// Small integers, so that sums are exact in any order.
fn matrix(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| ((row * 7 + column * 3) % 11) as f32 - 5.0)
}

#[test]
fn a_product_gives_the_gradients_that_are_asked_for() {
    let kernel = untuned(|a: Tensor, b: Tensor, out: Tensor| {
        tile((a.size(0), b.size(1)), |(rows, columns)| {
            let total = fold(a.size(1), zeros((rows, columns)), |total, inner| {
                dot(a.load((rows, inner)), b.load((inner, columns)), total)
            });
            out.store((rows, columns), total);
        });
    });
    let (a, b, seed) = (matrix(19, 37), matrix(19, 50), matrix(37, 49));
    let (a, b) = (a.t(), b.slice(s![.., 1..]));
    let (mut out, mut da, mut db) = (matrix(37, 49), matrix(37, 19), matrix(19, 49));
    kernel.gradient((&a, &b, &mut out), (&mut da, (), &seed)).unwrap();
    assert_eq!((&out, &da), (&a.dot(&b), &seed.dot(&b.t())));
    kernel.gradient((&a, &b, &mut out), (&mut da, &mut db, &seed)).unwrap();
    assert_eq!((da, db), (seed.dot(&b.t()), a.t().dot(&seed)));
}

#[test]
fn gradients_pass_through_root_loops_that_update_their_tensors() {
    let kernel = untuned(|x: Tensor, weight: Tensor, scale: Block, out: Tensor| {
        tile(x.size(0), |at| out.store(at, x.load(at).sin() * weight.load(at)));
        tile(x.size(0), |at| x.store(at, x.load(at) * out.load(at) * scale));
        tile(x.size(0), |at| {
            let grown = fold(span(5).by(1), x.load(at), |value, _| (value * weight.load(at)).tanh());
            out.store(at, grown + out.load(at) * out.load(at));
        });
    });
    let numbers = |phase: f64| Vec::from_iter((0..37).map(|at| (f64::from(at) + phase).sin()));
    let (x, weight, x_seed, out_seed) = (numbers(0.0), numbers(1.0), numbers(2.0), numbers(3.5));
    // The second element starts at an address that derived kernels do not expect.
    let (mut dx, mut dweight) = (x_seed.clone(), [9.0; 38]);
    let gradients = (&mut dx, &mut dweight[1..], (), &out_seed);
    kernel.gradient((&mut x.clone(), &weight, 1.5, &mut [0.0; 37]), gradients).unwrap();
    let losses = |dx: f64, dweight: f64| {
        let moved = |all: &[f64], by: f64| Vec::from_iter(all.iter().map(|it| it + by));
        let (mut x, mut out) = (moved(&x, dx), [0.0; 37]);
        kernel.run((&mut x, &moved(&weight, dweight), 1.5, &mut out)).unwrap();
        Vec::from_iter((0..37).map(|at| x[at] * x_seed[at] + out[at] * out_seed[at]))
    };
    for (found, (x, weight)) in [(&dx[..], (1e-6, 0.0)), (&dweight[1..], (0.0, 1e-6))] {
        let (above, below) = (losses(x, weight), losses(-x, -weight));
        assert!((0..37).all(|at| (found[at] - (above[at] - below[at]) / 2e-6).abs() < 1e-7), "{found:?}");
    }
}

#[test]
fn a_stopped_gradient_is_zero_and_misuse_is_an_error() {
    let kernel = untuned(|x: Tensor, out: Tensor| tile(x.size(0), |at| out.store(at, x.load(at).detach())));
    let (x, mut out, mut dx) = ([1f32; 4], [0f32; 4], [7f32; 4]);
    kernel.gradient((&x, &mut out), (&mut dx, &x)).unwrap();
    assert_eq!(dx, [0.0; 4]);
    let cause = |result: Result<()>| result.unwrap_err().cause;
    assert!(cause(kernel.gradient((&x, &mut out), (&dx, &x))).contains("read-only"));
    assert!(
        cause(kernel.gradient((&x, &mut out), (&mut dx, ()))).contains("no tensor that the kernel writes")
    );
    assert!(cause(kernel.gradient((&x, &mut out), (&mut dx[..3], &x))).contains("its sizes"));
    assert!(cause(kernel.gradient((&x, &mut out), (&mut dx, &[1f64; 4]))).contains("its dtype"));
}
