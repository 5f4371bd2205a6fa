//! The error bounds that `docs/cpu.md` states. `FERRION_MATHS_SAMPLES` sets how many inputs are tried.

use crate::machine::run_compiled;
use crate::sketch::Sketch;
use ferrion_codegen::Schedule;
use ferrion_ir::testing::Random;
use ferrion_ir::{DType, Number, Op, UnaryOp};

/// Each function with its greatest error, in units of the last place.
const BOUNDS: [(UnaryOp, f64); 10] = [
    (UnaryOp::Exp, 1.5),
    (UnaryOp::Exp2, 3.0),
    (UnaryOp::Expm1, 4.0),
    (UnaryOp::Log, 1.5),
    (UnaryOp::Log2, 2.5),
    (UnaryOp::Log1p, 2.0),
    (UnaryOp::Tanh, 2.0),
    (UnaryOp::Erf, 2.0),
    (UnaryOp::Sin, 2.0),
    (UnaryOp::Cos, 2.0),
];

/// Any pattern of bits, ranges where the functions change, and the neighbours of the zeros of sin and cos.
fn inputs(count: usize) -> Vec<f32> {
    let mut random = Random(3);
    let mut inputs =
        vec![0.0, -0.0, 1.0, -1.0, 1e-45, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, 88.8];
    inputs.extend((0..count).map(|turn| {
        let unit = (random.bits() as i64) as f64 / i64::MAX as f64;
        match turn % 5 {
            0 => f32::from_bits(random.bits() as u32),
            1 => (unit * 2.0) as f32,
            2 => (unit * 10.0) as f32,
            3 => (unit * 160.0) as f32,
            _ => ((unit * 45_000.0).round() * std::f64::consts::FRAC_PI_2) as f32,
        }
    }));
    inputs
}

fn error_in_ulps(found: f64, exact: f64) -> f64 {
    let rounded = exact as f32;
    if !rounded.is_finite() || exact == 0.0 {
        let is_same = (found as f32).to_bits() == rounded.to_bits() || found.is_nan() && exact.is_nan();
        return if is_same { 0.0 } else { f64::INFINITY };
    }
    let ulp = 2f64.powi((exact.abs().log2().floor() as i32).max(-126) - 23);
    if found.is_nan() { f64::INFINITY } else { (found - exact).abs() / ulp }
}

#[test]
fn vector_functions_keep_their_bounds() {
    let inputs =
        inputs(std::env::var("FERRION_MATHS_SAMPLES").map_or(20_000, |count| count.parse().unwrap()));
    let mut sketch = Sketch::new("maths");
    let x = sketch.given(&Vec::from_iter(inputs.iter().map(|&x| Number::from_float(DType::F32, x.into()))));
    for (op, _) in BOUNDS {
        let y = sketch.map(Op::Unary(op, x), DType::F32, x);
        sketch.output(y);
    }
    let mut broken = Vec::new();
    for (isa, data) in run_compiled(&sketch, &Schedule::default()) {
        for ((op, bound), found) in BOUNDS.into_iter().zip(&data[1..]) {
            let exact = |x: f32| Number::from_float(DType::F64, x.into()).unary(op).as_float();
            let errors = inputs.iter().zip(found).map(|(&x, y)| (error_in_ulps(y.as_float(), exact(x)), x));
            let (worst, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            println!("{isa:?} {op}: {worst:.2} ulp at {at:e}");
            broken.extend((worst > bound).then_some((isa, op)));
        }
    }
    assert!(broken.is_empty(), "{broken:?}");
}
