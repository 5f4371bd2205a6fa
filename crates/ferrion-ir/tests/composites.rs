//! The library's functions stay whole in a traced kernel, and mean what their expansion does.

use ferrion_ir::builder::{Builder, Function, Index, Operand, Options};
use ferrion_ir::testing::Buffers;
use ferrion_ir::{Argument, DType, Kernel, Op, Size, TensorParam, interpret, parse};

/// Stores `body(x[rows, :])` for a tuned tile of rows.
fn traced(body: impl FnOnce(&mut Builder, Operand) -> Operand) -> Kernel {
    let mut b = Builder::new("rows", Options::default());
    let [x, out] = [0, 1].map(|alias_set| {
        let [sizes, strides] = [[7, 5], [5, 1]].map(|list| list.map(Size::Const).into());
        let (name, dtype) = (format!("t{alias_set}"), DType::F32);
        b.add_tensor(TensorParam { name, dtype, sizes, strides, alignment: 4, wide: false, alias_set })
    });
    let block_size = b.tuned_block_size(0, 1, 8, None);
    let rows = Index::Tile(b.root_tile(Operand::Int(0), Operand::Int(7), block_size).unwrap());
    let block = b.load(x.into(), &[rows, Index::ALL], None).unwrap();
    let result = body(&mut b, block.into());
    b.store(out.into(), &[rows, Index::ALL], result, None).unwrap();
    b.finish_whole().unwrap()
}

fn call(b: &mut Builder, name: &str, arguments: &[Operand]) -> Operand {
    let arguments: Vec<_> = arguments.iter().copied().map(Argument::One).collect();
    *b.call(name, &arguments, &[]).unwrap().leaves()[0]
}

fn composites(kernel: &Kernel) -> Vec<&str> {
    let name =
        |inst| if let Op::Composite(whole) = &kernel.insts[inst].op { Some(&*whole.name) } else { None };
    kernel.walk(kernel.body).into_iter().filter_map(name).collect()
}

fn run(kernel: &Kernel) -> Buffers {
    let mut buffers = Buffers::random(kernel, &[], 1);
    interpret(&kernel.specialise(&|_| Some(4)).unwrap(), &buffers.memory(), &[], &mut Vec::new()).unwrap();
    buffers
}

fn softmax() -> Kernel {
    traced(|b, x| call(b, "softmax", &[x, Operand::Int(0)]))
}

#[test]
fn calls_stay_whole_through_the_text_form_and_expand_to_the_same_meaning() {
    let whole = traced(|b, x| {
        let sorted = call(b, "sort", &[x]);
        let activated = call(b, "gelu", &[sorted]);
        let weights = call(b, "softmax", &[activated, Operand::Int(1)]);
        // This reuses a part of the softmax's formula.
        let peak = call(b, "amax", &[activated, Operand::Int(1), Operand::Bool(true)]);
        let shifted = b.apply(Function::Sub, &[weights, peak]).unwrap();
        call(b, "layer_norm", &[shifted, Operand::Int(5)])
    });
    assert_eq!(composites(&whole), ["sort", "gelu", "softmax", "layer_norm"]);
    let text = whole.to_string();
    assert_eq!(parse(&text).unwrap().to_string(), text);
    let expanded = whole.clone().expanded();
    ferrion_ir::verify(&expanded).unwrap();
    assert!(composites(&expanded).is_empty());
    run(&expanded).assert_close(&run(&whole), 0.0);
}

#[test]
fn a_composite_has_its_arguments_and_masks_and_holds_its_formula() {
    let text = softmax().to_string();
    let (before, formula) = text.split_once("composite softmax(input v").unwrap();
    assert!(
        formula.lines().next().unwrap().ends_with("[0], dim 0, dtype none, _stacklevel none) {"),
        "{text}"
    );
    assert!(!before.contains("reduce") && formula.split_once("yield").unwrap().0.contains("exp"), "{text}");
}

#[test]
fn an_unused_call_is_dropped() {
    let kernel = traced(|b, x| [call(b, "softmax", &[x, Operand::Int(1)]), x][1]);
    assert!(composites(&kernel).is_empty() && !kernel.to_string().contains("exp"));
}

#[test]
fn the_verifier_checks_the_name_the_arguments_and_the_masks() {
    let text = softmax().to_string();
    for (right, wrong, cause) in [
        ("composite softmax", "composite sum", "no composite `sum`"),
        (", dtype none", "", "the arguments must be input, dim, dtype"),
        ("[0], dim", "[1], dim", "must be bool[5]"),
        ("[0], dim", "[2], dim", "has no dimensions [2]"),
    ] {
        let error = parse(&text.replace(right, wrong)).unwrap_err();
        assert!(error.cause.contains(cause), "{error}");
    }
}
