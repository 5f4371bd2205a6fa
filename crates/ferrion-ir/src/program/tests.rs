use super::*;
use crate::{Number, SecondaryMap};

/// Adds `x` to a new tensor that is filled with a given number.
const SHIFT: &str = r#"program "shift"
variable n0 "length": i64
variable n1 "amount": f64
buffer m0 "x" given bytes mul(n0, 4)
buffer m1 "" bytes mul(4, n0)
parameter "x" m0: f32[n0] strides [1] offset 0
parameter "amount" n1
require eq(mod(n0, 2), 1)
allocate m1
fill m1: f32[n0] strides [1] offset 0 with div(n1, 2.0)
launch 0 [m0: f32[n0] strides [1] offset 0, m1: f32[n0] strides [1] offset 0] scalars [n0]
result m1: f32[n0] strides [1] offset 0

kernel "shift"
tensor t0 "x": f32[s0] strides [1] align 4 alias 0
tensor t1 "out": f32[s0] strides [1] align 4 alias 1
scalar s0 "length": i32
grid 0 to s0 step 1
{
  v0: i32 = program_id 0
  v1: f32 = load t0[v0]
  v2: f32 = load t1[v0]
  v3: f32 = add v1, v2
  store t1[v0] value v3
}
"#;

fn shift(program: &Program, x: &[f32]) -> crate::Result<Vec<u8>> {
    let values = [Number::from_int(DType::I64, x.len() as i128), Number::from_float(DType::F64, 20.0)];
    let mut buffers = SecondaryMap::new();
    buffers[Buffer::new(0)] = bytes(x);
    interpret(program, &values, &|_| None, &mut buffers, &mut Vec::new())?;
    Ok(buffers[program.results[0].buffer].clone())
}

fn bytes(numbers: &[f32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

#[test]
fn one_program_serves_every_size_for_which_it_holds() {
    let program = parse(SHIFT).unwrap();
    assert_eq!(program.to_string(), SHIFT);
    assert_eq!(shift(&program, &[1.0]).unwrap(), bytes(&[11.0]));
    assert_eq!(shift(&program, &[1.0, 2.0, 3.0]).unwrap(), bytes(&[11.0, 12.0, 13.0]));
    assert_eq!(shift(&program, &[1.0, 2.0]).unwrap_err().location.unwrap().line, 8);
}

#[test]
fn each_mistake_is_refused_before_anything_runs() {
    for (right, wrong, cause) in [
        ("allocate m1\n", "", "before it is made"),
        ("allocate m1", "allocate m0", "exists already"),
        ("eq(mod(n0, 2), 1)", "mod(n0, 2)", "not of dtype bool"),
        ("mod(n0, 2)", "mod(n1, 2)", "not of dtype bool"),
        ("mod(n0, 2)", "mod(n0, 0)", "has no value"),
        ("scalars [n0]", "scalars []", "no kernel 0"),
        ("scalars [n0]", "scalars [add(n0, 1)]", "not laid out"),
        ("offset 0 with", "offset 1 with", "leaves its buffer"),
        ("allocate m1", "opaque \"sum\" [] writes [] makes [m1: u8[] strides [] offset 0]", "cannot do sum"),
    ] {
        let error = parse(&SHIFT.replace(right, wrong)).and_then(|it| shift(&it, &[1.0])).unwrap_err();
        assert!(error.cause.contains(cause), "{wrong}: {error}");
    }
}

#[test]
fn arithmetic_is_pythons() {
    for (text, value) in [
        ("floordiv(-7, 2)", "-4"),
        ("floordiv(7, -2)", "-4"),
        ("mod(7, -2)", "-1"),
        ("max(1, 0.5)", "1.0"),
        ("next_power_of_2(ceil(div(9, 2)))", "8"),
        ("select(lt(1, 1.5), pow(2, 62), 0)", "4611686018427387904"),
    ] {
        let program = parse(&format!("program \"\"\nrequire eq({text}, 0)")).unwrap();
        let Expr::Apply(_, operands) = &program.conditions[0].holds else { panic!("it is a comparison") };
        assert_eq!(operands[0].evaluate(&[]).unwrap().to_string(), value);
    }
}
