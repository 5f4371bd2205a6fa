//! Operations that move data between lanes, at lengths that vectors do not divide.

use crate::machine::{check, check_with, failures};
use crate::sketch::Sketch;
use ferrion_codegen::Schedule;
use ferrion_ir::{
    Access, AtomicOp, BinaryOp, Combine, CompareOp, DType, Error, ErrorKind, MemoryOrder, Number, Op,
    Precision, Type, Value,
};

fn dot(sketch: &mut Sketch, dtypes: [DType; 2], batch: &[u64], [m, k, n]: [u64; 3], transposed: [bool; 2]) {
    let lhs = sketch.input(dtypes[0], &[batch, &[m, k]].concat(), transposed[0]);
    let rhs = sketch.input(dtypes[0], &[batch, &[k, n]].concat(), transposed[1]);
    if dtypes[0] == DType::I8 {
        let bytes = sketch.data.iter_mut().rev().take(2).flatten().enumerate();
        bytes.for_each(|(at, byte)| *byte = Number::from_int(DType::I8, at as i128 * 37));
    }
    let lengths = [batch, &[m, n]].concat();
    let acc = if m % 2 == 0 {
        sketch.full(Number::zero(dtypes[1]), &lengths)
    } else {
        sketch.input(dtypes[1], &lengths, false)
    };
    let result = sketch.map(Op::Dot { lhs, rhs, acc, precision: Precision::Ieee }, dtypes[1], acc);
    sketch.output(result);
}

fn check_both_forms(sketch: &Sketch) {
    for flipped in [0, -1] {
        check_with(
            sketch,
            &Schedule { options: [("cpu_flipped_dots".into(), flipped)].into(), ..Schedule::default() },
            0.0,
        );
    }
}

#[test]
fn dots_of_any_shape_and_layout() {
    let mut sketch = Sketch::new("dots");
    let dtypes = [DType::F32; 2];
    dot(&mut sketch, dtypes, &[], [19, 7, 83], [false, false]);
    dot(&mut sketch, dtypes, &[], [16, 32, 16], [false, true]);
    dot(&mut sketch, dtypes, &[], [1, 21, 18], [true, true]);
    dot(&mut sketch, dtypes, &[], [1, 1, 1], [false, false]);
    dot(&mut sketch, dtypes, &[3], [5, 6, 2], [true, false]);
    check_both_forms(&sketch);
}

#[test]
fn dots_of_every_dtype() {
    use DType::*;
    let mut sketch = Sketch::new("dtypes of dots");
    for dtypes in [[BF16, F32], [I8, I32]] {
        dot(&mut sketch, dtypes, &[], [5, 20, 17], [false, false]);
        dot(&mut sketch, dtypes, &[], [2, 34, 5], [true, true]);
        dot(&mut sketch, dtypes, &[2], [2, 3, 2], [false, false]);
    }
    for dtypes in [[F16, F32], [F8E4M3, F32], [F64, F64], [I64, I64]] {
        dot(&mut sketch, dtypes, &[], [3, 5, 6], [false, true]);
    }
    check_both_forms(&sketch);
}

/// Composes the maps `x -> a x + b`, which is associative and does not commute.
fn composition(sketch: &mut Sketch) -> Combine {
    Combine::Region(sketch.nested(vec![Type::scalar(DType::I32); 4], |sketch, it| {
        let [a, b] =
            [it[0], it[1]].map(|left| sketch.map(Op::Binary(BinaryOp::Mul, left, it[2]), DType::I32, left));
        vec![a, sketch.map(Op::Binary(BinaryOp::Add, b, it[3]), DType::I32, b)]
    }))
}

fn reduce(sketch: &mut Sketch, input: Value, dim: usize, combine: Combine) {
    let mut ty = sketch.kernel.ty(input).clone();
    ty.axes.remove(dim);
    let result = sketch.op(Op::Reduce { inputs: vec![input], dim, combine }, ty);
    sketch.output(result);
}

#[test]
fn reductions_along_and_across_lanes() {
    let mut sketch = Sketch::new("reductions");
    let cases = [
        (DType::F32, BinaryOp::Add, [20, 301]),
        (DType::F32, BinaryOp::Max, [3, 5]),
        (DType::F64, BinaryOp::Min, [2, 19]),
        (DType::I8, BinaryOp::Add, [1, 70]),
        (DType::Bool, BinaryOp::Xor, [33, 2]),
    ];
    for (dtype, op, lengths) in cases {
        let loaded = sketch.input(dtype, &lengths, false);
        if op == BinaryOp::Max {
            sketch.data.last_mut().unwrap()[7] = Number::from_float(dtype, f64::NAN);
        }
        let stored = sketch.map(
            Op::Scan { inputs: vec![loaded], dim: 0, reverse: false, combine: Combine::Binary(op) },
            dtype,
            loaded,
        );
        for (input, dim) in [(loaded, 0), (loaded, 1), (stored, 0)] {
            reduce(&mut sketch, input, dim, Combine::Binary(op));
        }
    }
    for (lengths, dim) in [(&[37][..], 0), (&[3], 0), (&[9, 3], 1), (&[3, 9], 0)] {
        let combine = Combine::Region(sketch.nested(vec![Type::scalar(DType::I64); 2], |sketch, it| {
            let one = sketch.full(Number::from_int(DType::I64, 1), &[]);
            let sum = sketch.map(Op::Binary(BinaryOp::Add, it[0], it[1]), DType::I64, one);
            vec![sketch.map(Op::Binary(BinaryOp::Add, sum, one), DType::I64, one)]
        }));
        let input = sketch.input(DType::I64, lengths, false);
        reduce(&mut sketch, input, dim, combine);
    }
    check(&sketch);
}

#[test]
fn scans_keep_their_order() {
    let mut sketch = Sketch::new("scans");
    for (lengths, dim) in [(&[2, 37][..], 1), (&[5, 19], 0), (&[3], 0)] {
        for reverse in [false, true] {
            let inputs = Vec::from_iter((0..2).map(|_| sketch.input(DType::I32, lengths, false)));
            sketch
                .data
                .iter_mut()
                .nth_back(1)
                .unwrap()
                .iter_mut()
                .for_each(|it| *it = Number::from_int(DType::I32, it.as_int() | 1));
            let types = vec![sketch.kernel.ty(inputs[0]).clone(); 2];
            let sums =
                Op::Scan { inputs: vec![inputs[0]], dim, reverse, combine: Combine::Binary(BinaryOp::Add) };
            let combine = composition(&mut sketch);
            let results = [
                sketch.op(sums, types[0].clone()),
                sketch.ops(Op::Scan { inputs, dim, reverse, combine }, types)[1],
            ];
            results.into_iter().for_each(|result| sketch.output(result));
        }
    }
    check(&sketch);
}

#[test]
fn transposes_reshapes_and_gathers() {
    let mut sketch = Sketch::new("movement");
    for (dtype, lengths) in
        [(DType::F32, [32, 16]), (DType::BF16, [21, 18]), (DType::I64, [6, 7]), (DType::Bool, [6, 9])]
    {
        let block = sketch.input(dtype, &lengths, true);
        sketch.output(block);
        let reshaped = sketch.op(Op::Reshape(block), Type::fixed(dtype, &[lengths[0] * lengths[1] / 2, 2]));
        sketch.output(reshaped);
        let (index, last) = (
            sketch.input(DType::I32, &lengths, false),
            sketch.full(Number::from_int(DType::I32, 5), &lengths),
        );
        let index = sketch.map(Op::Binary(BinaryOp::Min, index, last), DType::I32, index);
        for dim in 0..2 {
            let gathered = sketch.map(Op::Gather { source: block, dim, index }, dtype, index);
            sketch.output(gathered);
        }
    }
    check(&sketch);
}

#[test]
fn no_index_leaves_its_tensor() {
    for dtype in [DType::I32, DType::I64] {
        let mut sketch = Sketch::new("wild indices");
        let (least, most) = dtype.int_range().unwrap();
        let wild =
            [3, -1, 21, 20, least, most, 1 << 30, 0, (1 << 32) + 5, 22].map(|it| Number::from_int(dtype, it));
        let (starts, lengths) = (sketch.given(&wild), [10, 19]);
        let iota = sketch.coordinate(1, &lengths);
        let (iota, rows) =
            (sketch.map(Op::Cast(iota), dtype, iota), sketch.view(starts, &[Some(0), None], &lengths));
        let ramps =
            [BinaryOp::Add, BinaryOp::Sub].map(|op| sketch.map(Op::Binary(op, rows, iota), dtype, iota));
        for (index, element, stride) in [
            (starts, DType::F32, 1),
            (ramps[0], DType::F32, 1),
            (ramps[0], DType::U8, 3),
            (ramps[1], DType::F64, 1),
        ] {
            let [from, to] = [(); 2].map(|()| Access {
                tensor: sketch.tensor(element, &[21], &[stride]),
                indices: vec![index],
                mask: None,
                base: None,
            });
            let loaded = sketch.map(Op::Load(from), element, index);
            sketch.output(loaded);
            sketch.ops(Op::Store(to, loaded), Vec::new());
        }
        let limit = sketch.full(Number::from_int(dtype, 9), &lengths);
        let mask = Some(sketch.map(Op::Compare(CompareOp::Lt, ramps[0], limit), DType::Bool, limit));
        let access = Access { mask, ..sketch.whole(DType::F32, &lengths, false) };
        let loaded = sketch.map(Op::Load(access), DType::F32, limit);
        sketch.output(loaded);
        check(&sketch);
    }
}

#[test]
fn atomics_apply_every_duplicate() {
    use {AtomicOp::*, DType::*};
    let mut sketch = Sketch::new("atomics");
    let index = sketch.input(I32, &[20], false);
    let of_integers = AtomicOp::ALL.iter().map(|&op| (op, I32));
    for (op, dtype) in of_integers.chain([
        (Add, F32),
        (Add, BF16),
        (Max, F64),
        (Min, I8),
        (CompareExchange, F32),
        (Exchange, F16),
    ]) {
        let access =
            Access { tensor: sketch.tensor(dtype, &[6], &[1]), indices: vec![index], mask: None, base: None };
        let (value, expected) = (
            sketch.input(dtype, &[20], false),
            (op == CompareExchange).then(|| sketch.input(dtype, &[20], false)),
        );
        let old =
            sketch.map(Op::Atomic { op, access, value, expected, order: MemoryOrder::AcqRel }, dtype, index);
        sketch.output(old);
    }
    check(&sketch);
}

#[test]
fn carried_blocks_change_all_at_once() {
    let mut sketch = Sketch::new("carried");
    let ty = Type::fixed(DType::I32, &[18, 18]);
    for bounds in [[0, 3, 1], [9, -2, -4], [0, 5, 0], [i32::MAX - 3, i32::MAX, 2]] {
        let inits = Vec::from_iter((0..4).map(|at| sketch.input(DType::I32, &[18, 18], at == 0)));
        let body =
            sketch.nested([vec![Type::scalar(DType::I32)], vec![ty.clone(); 4]].concat(), |sketch, it| {
                let (turned, index) = (
                    sketch.view(it[3], &[Some(1), Some(0)], &[18, 18]),
                    sketch.view(it[0], &[None; 2], &[18, 18]),
                );
                let sums = [(turned, it[3]), (it[4], index)]
                    .map(|(a, b)| sketch.op(Op::Binary(BinaryOp::Add, a, b), ty.clone()));
                vec![it[2], it[1], sums[0], sums[1]]
            });
        let [begin, end, step] = bounds.map(|bound| {
            let block = sketch.given(&[Number::from_int(DType::I32, bound.into())]);
            sketch.view(block, &[], &[])
        });
        let results = sketch.ops(Op::For { begin, end, step, inits, body }, vec![ty.clone(); 4]);
        results.into_iter().for_each(|result| sketch.output(result));
    }
    check(&sketch);
}

#[test]
fn an_assertion_sees_every_lane_and_no_more() {
    let lengths: [&[u64]; 3] = [&[], &[19], &[3, 21]];
    for failing in [None, Some(0), Some(1), Some(2)] {
        let mut sketch = Sketch::new("assertions");
        for (at, lengths) in lengths.into_iter().enumerate() {
            let condition = sketch.input(DType::Bool, lengths, false);
            sketch.data[at].fill(Number::from_bool(true));
            *sketch.data[at].last_mut().unwrap() = Number::from_bool(failing != Some(at));
            sketch.ops(
                Op::Assert { condition, kind: ErrorKind::AssertionFailed, message: at.to_string() },
                vec![],
            );
        }
        let expected = failing.map(|at| Error::new(ErrorKind::AssertionFailed, at.to_string()));
        failures(&sketch).into_iter().for_each(|found| assert_eq!(found, expected));
    }
}
