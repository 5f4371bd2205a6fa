//! Kernels written in Rust, against plain loops, at sizes that tiles do not divide.
#![cfg(feature = "ndarray")]

use ferrion::ndarray::{Array1, Array2, Axis, s};
use ferrion::*;

fn untuned<P>(function: impl Signature<P>) -> Kernel<P> {
    Kernel::new(function).effort(Effort::None)
}

/// Small integers, so that sums are exact in any order.
fn matrix(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| ((row * 7 + column * 3) % 11) as f32 - 5.0)
}

fn matmul(a: Tensor, b: Tensor, out: Tensor) {
    tile((a.size(0), b.size(1)), |(rows, columns)| {
        let total = fold(a.size(1), zeros((rows, columns)), |total, inner| {
            dot(a.load((rows, inner)), b.load((inner, columns)), total)
        });
        out.store((rows, columns), total);
    });
}

#[test]
fn each_layout_gets_its_own_code() {
    let kernel = Kernel::new(matmul).config(r#"{"block_sizes": [16, 16, 16]}"#).unwrap();
    let (a, b) = (matrix(37, 37), matrix(37, 50));
    for a in [a.view(), a.t(), a.view()] {
        let mut out = Array2::<f32>::zeros((37, 49));
        kernel.run((&a, &b.slice(s![.., 1..]), &mut out)).unwrap();
        assert_eq!(out, a.dot(&b.slice(s![.., 1..])));
    }
    assert_eq!(kernel.configs().len(), 2);
}

#[test]
fn tuning_restores_what_the_kernel_updates_and_nothing_else() {
    fn add_to(total: Tensor, x: Tensor) {
        tile((x.size(0), x.size(1)), |at| total.store(at, total.load(at) + x.load(at)));
    }
    let (mut all, x) = (matrix(37, 100), matrix(37, 50));
    let mut expected = all.clone();
    expected.slice_mut(s![.., 10..60]).scaled_add(1.0, &x);
    Kernel::new(add_to).effort(Effort::Quick).run((&mut all.slice_mut(s![.., 10..60]), &x)).unwrap();
    assert_eq!(all, expected);
}

#[test]
fn numbers_are_read_at_run_time() {
    let kernel = untuned(|x: Tensor, scale: Block, limit: Block, skip: Block| {
        tile(x.size(0), |at| {
            when(!skip, || x.store_where(at, 1.0 - x.load(at) * scale, at.index().lt(limit)))
        });
    });
    let mut x = [1.0f32; 5];
    for (scale, limit, skip) in [(3.0, 4usize, false), (9.0, 5, true), (0.5, 2, false)] {
        kernel.run((&mut x, scale, limit, skip)).unwrap();
    }
    assert_eq!(x, [2.0, 2.0, -2.0, -2.0, 1.0]);
    assert_eq!(kernel.configs().len(), 1);
}

#[test]
fn root_loops_run_in_order_and_share_a_block_size() {
    let kernel = untuned(|x: Tensor, totals: Tensor| {
        let rows = span(x.size(0)).by_shared(BlockSize::new(x.size(0)));
        tile(rows, |rows| _ = totals.atomic_add(.., x.load((rows, ..)).sum(0)));
        tile(rows, |rows| x.store((rows, ..), x.load((rows, ..)) - totals.load((NewAxis, ..))));
    });
    let (mut x, mut totals) = (matrix(37, 5), Array1::<f32>::zeros(5));
    let expected = &x - &x.sum_axis(Axis(0));
    kernel.run((&mut x, &mut totals)).unwrap();
    assert_eq!(x, expected);
}

#[test]
fn loops_take_bounds_from_data_and_carry_tuples() {
    let kernel = untuned(|x: Tensor, starts: Tensor, out: Tensor| {
        tile(span(out.size(0)).by(1), |segment| {
            let (at, zero) = (segment.begin(), zeros(()));
            let (sum, top) = fold(starts.load(at)..starts.load(at + 1), (zero, zero), |(sum, top), part| {
                (sum + x.load(part).sum(0), top.maximum(x.load(part).amax(0)))
            });
            out.store(at, sum * 100 + top);
        });
    });
    let (x, mut out) = (Vec::from_iter((0..50).map(|x| x as f32)), [0i64; 3]);
    kernel.run((&x, &[0, 3, 3, 50], &mut out)).unwrap();
    assert_eq!(out, [302, 0, 122_249]);
}

#[test]
fn an_index_outside_its_tensor_is_an_error_and_touches_nothing() {
    let kernel = untuned(|x: Tensor, at: Tensor, out: Tensor| {
        tile(at.size(0), |tile| out.store(at.load(tile), x.load(at.load(tile)) + 1));
    });
    let (x, mut out) = ([1, 2, 3, 4, 5, 6], [0; 6]);
    kernel.run((&x[..3], &[0, -1][..], &mut out[..3])).unwrap();
    let error = kernel.run((&x[..3], &[4, 1 << 30][..], &mut out[..3])).unwrap_err();
    assert_eq!((error.kind, out), (ErrorKind::IndexOutOfRange, [2, 0, 4, 0, 0, 0]));
}

#[test]
fn the_first_mistake_comes_back_with_its_line() {
    let line = line!() + 3;
    let kernel = untuned(|x: Tensor| {
        tile(x.size(0), |rows| {
            let wrong = x.load((rows, 0..2)) + x.load((rows, 0..3));
            x.store(rows, fold(9, wrong.exp(), |value, _| value.sum(7)));
        });
    });
    let error = kernel.run((&mut matrix(4, 5),)).unwrap_err();
    assert_eq!((error.kind, error.location.map(|at| at.line)), (ErrorKind::ShapeMismatch, Some(line)));
}

#[test]
fn misuse_is_an_error() {
    let cause = |function: fn(Tensor)| untuned(function).run((&[0f32; 4][..],)).unwrap_err().cause;
    assert!(cause(|x| tile(4, |at| x.store(at, 1))).contains("read-only"));
    assert!(cause(|x| _ = x.load(0)).contains("only inside a loop"));
    assert!(cause(|_| ()).contains("has no loop"));
    assert!(cause(|x| tile(x.size(1), drop)).contains("no dimension 1"));
    assert!(cause(|x| tile(4, |at| _ = apply("exp", &[x.load(at); 2]))).contains("takes 1"));
    let leak = |x: Tensor| {
        let mut first = None;
        tile(4, |at| first = Some(at));
        tile(4, |_| _ = x.load(first.unwrap()));
    };
    assert!(cause(leak).contains("another root loop"));
    assert_eq!(View::new(&[0u8; 5], [2, 3]).err().unwrap().kind, ErrorKind::ShapeMismatch);
    let (a, mut out) = (matrix(4, 4), matrix(4, 4));
    let reversed = untuned(matmul).run((&a.slice(s![..;-1, ..]), &a, &mut out));
    assert_eq!(reversed.unwrap_err().kind, ErrorKind::Unsupported);
}
