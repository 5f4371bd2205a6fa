//! Every elementwise operation at the edges of every dtype, on vectors and on scalars.

use crate::machine::{check, check_with};
use crate::sketch::Sketch;
use ferrion_codegen::Schedule;
use ferrion_ir::{Access, BinaryOp, CompareOp, DType, Number, Op, Type, UnaryOp, Value};

fn edges(dtype: DType) -> Vec<Number> {
    match dtype.int_range() {
        Some((least, most)) => {
            let bits = i128::from(dtype.bits());
            [0, 1, -1, 2, -7, 7, bits - 1, bits, least, most, most / 3]
                .map(|it| Number::from_int(dtype, it))
                .to_vec()
        }
        None => [0.0, -0.0, 1.0, -2.5, 0.3, 3.5, 1e-40, -7e4, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]
            .map(|it| Number::from_float(dtype, it))
            .to_vec(),
    }
}

/// Applies `build` to whole blocks, and in a loop to one element of each at a time.
fn on_vectors_and_scalars(
    sketch: &mut Sketch,
    inputs: &[Vec<Number>],
    build: impl Fn(&mut Sketch, &[Value]) -> Vec<Value>,
) {
    let blocks = Vec::from_iter(inputs.iter().map(|numbers| sketch.given(numbers)));
    build(sketch, &blocks).into_iter().for_each(|result| sketch.output(result));
    let length = inputs[0].len() as u64;
    let body = sketch.nested(vec![Type::scalar(DType::I32)], |sketch, index| {
        let at = |tensor| Access { tensor, indices: index.to_vec(), mask: None, base: None };
        let elements = Vec::from_iter(blocks.iter().map(|&block| {
            let tensor = sketch.kernel.op(block).and_then(Op::access).unwrap().tensor;
            sketch.op(Op::Load(at(tensor)), Type::scalar(sketch.kernel.dtype(block)))
        }));
        for result in build(sketch, &elements) {
            let tensor = sketch.tensor(sketch.kernel.dtype(result), &[length], &[1]);
            sketch.ops(Op::Store(at(tensor), result), Vec::new());
        }
        Vec::new()
    });
    let [begin, end, step] =
        [0, length, 1].map(|it| sketch.full(Number::from_int(DType::I32, it.into()), &[]));
    sketch.ops(Op::For { begin, end, step, inits: Vec::new(), body }, Vec::new());
}

fn every_pair(dtype: DType) -> [Vec<Number>; 2] {
    let edges = edges(dtype);
    [edges.iter().flat_map(|&it| vec![it; edges.len()]).collect(), edges.repeat(edges.len())]
}

fn arithmetic(sketch: &mut Sketch, dtype: DType, unary: &[UnaryOp], binary: &[BinaryOp]) {
    on_vectors_and_scalars(sketch, &every_pair(dtype), |sketch, operands| {
        let [a, b] = [operands[0], operands[1]];
        let mut results = Vec::from_iter(unary.iter().map(|&op| sketch.map(Op::Unary(op, b), dtype, a)));
        results.extend(binary.iter().map(|&op| sketch.map(Op::Binary(op, a, b), dtype, a)));
        let mut chosen = sketch.full(Number::zero(DType::I32), &sketch.kernel.ty(a).lengths());
        for &op in CompareOp::ALL {
            let condition = sketch.map(Op::Compare(op, a, b), DType::Bool, a);
            let bit = sketch.map(Op::Cast(condition), DType::I32, a);
            let doubled = sketch.map(Op::Binary(BinaryOp::Add, chosen, chosen), DType::I32, a);
            chosen = sketch.map(Op::Binary(BinaryOp::Or, doubled, bit), DType::I32, a);
        }
        let condition = sketch.map(Op::Compare(CompareOp::Lt, a, b), DType::Bool, a);
        results.extend([
            chosen,
            condition,
            sketch.map(Op::Select { condition, on_true: b, on_false: a }, dtype, a),
        ]);
        results
    });
}

#[test]
fn integer_arithmetic_wraps_and_never_traps() {
    let binary = Vec::from_iter(
        BinaryOp::ALL.iter().copied().filter(|op| !matches!(op, BinaryOp::Pow | BinaryOp::Atan2)),
    );
    for dtype in [DType::I8, DType::U16, DType::I32, DType::U32, DType::I64, DType::U64] {
        let mut sketch = Sketch::new(dtype.name());
        arithmetic(&mut sketch, dtype, &[UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Not], &binary);
        check(&sketch);
    }
}

#[test]
fn division_by_constants() {
    let mut sketch = Sketch::new("constant divisors");
    let a = sketch.given(&edges(DType::I32));
    for op in [BinaryOp::Div, BinaryOp::Rem, BinaryOp::FloorDiv, BinaryOp::Mod] {
        for divisor in [0, -1, 4, -3] {
            let b = sketch.full(Number::from_int(DType::I32, divisor), &sketch.kernel.ty(a).lengths());
            let result = sketch.map(Op::Binary(op, a, b), DType::I32, a);
            sketch.output(result);
        }
    }
    check(&sketch);
}

#[test]
fn logic() {
    let mut sketch = Sketch::new("logic");
    arithmetic(&mut sketch, DType::Bool, &[UnaryOp::Not], &[BinaryOp::And, BinaryOp::Or, BinaryOp::Xor]);
    check(&sketch);
}

#[test]
fn float_arithmetic_and_functions() {
    use BinaryOp::*;
    let unary = Vec::from_iter(UnaryOp::ALL.iter().copied().filter(|&op| op != UnaryOp::Not));
    for (dtype, tolerance) in [(DType::F32, 5e-7), (DType::F64, 1e-14)] {
        let mut sketch = Sketch::new(dtype.name());
        arithmetic(&mut sketch, dtype, &unary, &[Add, Sub, Mul, Div, Rem, Min, Max, Pow, Atan2]);
        check_with(&sketch, &Schedule::default(), tolerance);
    }
}

#[test]
fn casts_between_all_dtypes() {
    for group in DType::ALL.chunks(5) {
        let mut sketch = Sketch::new(&format!("casts from {group:?}"));
        for &from in group {
            // What a float gives in a type that it does not fit is unspecified.
            let fitting = [0.0, 0.7, 1.0, 2.5, 3.5, 100.0].map(|it| Number::from_float(from, it)).to_vec();
            let numbers = if from.is_float() { fitting } else { edges(from) };
            on_vectors_and_scalars(&mut sketch, &[numbers], |sketch, a| {
                let fits = |to: &&DType| **to != from && (from.is_float() || to.bits() > 8 || !to.is_float());
                DType::ALL.iter().filter(fits).map(|&to| sketch.map(Op::Cast(a[0]), to, a[0])).collect()
            });
        }
        check(&sketch);
    }
}

#[test]
fn narrow_floats_round_to_even_between_all_their_values() {
    let mut sketch = Sketch::new("narrow floats");
    for dtype in [DType::F8E4M3, DType::F8E5M2, DType::F16, DType::BF16] {
        let patterns = (0..1 << dtype.bits()).filter(|bits| dtype.bits() == 8 || (bits + 1) % 128 < 3);
        let mut wide = Vec::new();
        for bits in patterns.clone() {
            let [low, high] = [bits, bits + 1].map(|bits| Number::from_bits(dtype, bits).as_float() as f32);
            let middle = if high.is_finite() && low.is_finite() { low / 2.0 + high / 2.0 } else { low };
            let near =
                if middle.is_finite() { [middle.next_down(), middle, middle.next_up()] } else { [middle; 3] };
            wide.extend(near.into_iter().chain([low]).map(|it| Number::from_float(DType::F32, it.into())));
        }
        if dtype.bits() == 16 {
            wide.extend([65519.0, 65520.0, -1e9, 3.4e38].map(|it| Number::from_float(DType::F32, it)));
        }
        let narrow = Vec::from_iter(patterns.map(|bits| Number::from_bits(dtype, bits)));
        for (numbers, to) in [(narrow, DType::F32), (wide, dtype)] {
            on_vectors_and_scalars(&mut sketch, &[numbers], |sketch, a| {
                vec![sketch.map(Op::Cast(a[0]), to, a[0])]
            });
        }
    }
    check(&sketch);
}

#[test]
fn bit_casts() {
    use DType::*;
    let mut sketch = Sketch::new("bit casts");
    for (from, to) in
        [(I8, U8), (U8, I8), (BF16, I16), (I16, F16), (F32, I32), (U32, F32), (F64, U64), (I64, F64)]
    {
        on_vectors_and_scalars(&mut sketch, &[edges(from)], |sketch, a| {
            vec![sketch.map(Op::Bitcast(a[0]), to, a[0])]
        });
    }
    check(&sketch);
}
