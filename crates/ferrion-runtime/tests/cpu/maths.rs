//! The error bounds that `docs/cpu.md` states. `FERRION_MATHS_SAMPLES` sets how many inputs are tried.

use crate::machine::run_compiled;
use crate::sketch::Sketch;
use ferrion_codegen::Schedule;
use ferrion_ir::testing::Random;
use ferrion_ir::{BinaryOp, DType, Number, Op, UnaryOp};

/// Each function with its greatest error, in units of the last place.
const BOUNDS: [(UnaryOp, f64); 18] = [
    (UnaryOp::Exp, 1.5),
    (UnaryOp::Exp2, 3.0),
    (UnaryOp::Expm1, 4.0),
    (UnaryOp::Log, 1.5),
    (UnaryOp::Log2, 2.5),
    (UnaryOp::Log1p, 2.0),
    (UnaryOp::Tanh, 2.0),
    (UnaryOp::Erf, 2.0),
    (UnaryOp::Erfc, 6.0),
    (UnaryOp::Sin, 2.0),
    (UnaryOp::Cos, 2.0),
    (UnaryOp::Tan, 4.0),
    (UnaryOp::Log10, 1.0),
    (UnaryOp::Asin, 3.0),
    (UnaryOp::Acos, 2.0),
    (UnaryOp::Atan, 2.5),
    (UnaryOp::Sinh, 3.0),
    (UnaryOp::Cosh, 2.0),
];

const BINARY_BOUNDS: [(BinaryOp, f64); 3] =
    [(BinaryOp::Pow, 1.0), (BinaryOp::Atan2, 3.0), (BinaryOp::Rem, 0.0)];

/// Against the C library, which has an error of its own.
const FLOAT64_BOUNDS: [(UnaryOp, f64); 3] = [(UnaryOp::Exp, 2.0), (UnaryOp::Log, 2.0), (UnaryOp::Tanh, 4.0)];

/// Any pattern of bits, ranges where the functions change, and the neighbours of the zeros of sin and cos.
fn inputs(dtype: DType, seed: u64) -> Vec<Number> {
    let count = std::env::var("FERRION_MATHS_SAMPLES").map_or(20_000, |count| count.parse().unwrap());
    let (mut random, reach) = (Random(seed), if dtype == DType::F32 { 160.0 } else { 800.0 });
    let edges =
        [0.0, -0.0, 1.0, -1.0, 1e-45, 5e-324, 3.4e38, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 88.7, 89.4];
    let sample = |turn: usize| {
        let unit = (random.bits() as i64) as f64 / i64::MAX as f64;
        let value = match turn % 5 {
            0 => return Number::from_bits(dtype, random.bits() >> (64 - dtype.bits())),
            1 => unit * 2.0,
            2 => unit * 10.0,
            3 => unit * reach,
            _ => (unit * 45_000.0).round() * std::f64::consts::FRAC_PI_2,
        };
        Number::from_float(dtype, value)
    };
    edges.map(|edge| Number::from_float(dtype, edge)).into_iter().chain((0..count).map(sample)).collect()
}

fn error_in_ulps(found: Number, exact: f64) -> f64 {
    let (rounded, value) = (Number::from_float(found.dtype(), exact), found.as_float());
    if !rounded.as_float().is_finite() || exact == 0.0 {
        let is_same = found.bits() == rounded.bits() || value.is_nan() && exact.is_nan();
        return if is_same { 0.0 } else { f64::INFINITY };
    }
    let (least, digits) = if found.dtype() == DType::F32 { (-126.0, 23) } else { (-1022.0, 52) };
    let power = exact.abs().log2().floor().max(least).exp2();
    if value.is_nan() { f64::INFINITY } else { (value - exact).abs() / power * 2f64.powi(digits) }
}

fn check_bounds(dtype: DType, unary: &[(UnaryOp, f64)], binary: &[(BinaryOp, f64)]) {
    let (xs, mut ys) = (inputs(dtype, 3), inputs(dtype, 4));
    ys.rotate_left(1);
    ys.iter_mut().step_by(7).for_each(|y| *y = y.unary(UnaryOp::Round));
    let mut sketch = Sketch::new("maths");
    let (x, y) = (sketch.given(&xs), sketch.given(&ys));
    let wide = Vec::from_iter(xs.iter().zip(&ys).map(|(x, y)| [x, y].map(|it| it.cast(DType::F64))));
    let mut cases = Vec::new();
    for &(op, bound) in unary {
        cases.push((
            Op::Unary(op, x),
            op.name(),
            bound,
            Vec::from_iter(wide.iter().map(|[x, _]| x.unary(op))),
        ));
    }
    for &(op, bound) in binary {
        let exact = Vec::from_iter(wide.iter().map(|[x, y]| x.binary(op, *y)));
        cases.push((Op::Binary(op, x, y), op.name(), bound, exact));
    }
    for (op, ..) in &cases {
        let result = sketch.map(op.clone(), dtype, x);
        sketch.output(result);
    }
    let mut broken = Vec::new();
    for (isa, data) in run_compiled(&sketch, &Schedule::default()) {
        for ((_, name, bound, exact), found) in cases.iter().zip(&data[2..]) {
            let errors =
                found.iter().zip(exact).map(|(&found, exact)| error_in_ulps(found, exact.as_float()));
            let (at, worst) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            println!("{isa:?} {dtype} {name}: {worst:.2} ulp at {}, {}", xs[at], ys[at]);
            broken.extend((worst > *bound).then_some((isa, name)));
        }
    }
    assert!(broken.is_empty(), "{broken:?}");
}

#[test]
fn float32_functions_keep_their_bounds() {
    check_bounds(DType::F32, &BOUNDS, &BINARY_BOUNDS);
}

#[test]
fn float64_functions_keep_their_bounds() {
    check_bounds(DType::F64, &FLOAT64_BOUNDS, &[]);
}
