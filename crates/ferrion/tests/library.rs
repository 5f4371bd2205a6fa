//! PyTorch's functions, called by name from Rust kernels, against plain loops.

use ferrion::*;

const X: [f32; 15] = [0.5, -1.0, 2.0, 0.0, 1.5, 3.0, 1.0, -2.0, 0.25, 4.0, -0.5, -1.5, -0.25, -3.0, -1.0];

/// A function of rows and their labels.
type OfRow = fn(Block, Block) -> Block;

/// One number for each row of `X`.
fn of_rows(labels: [i64; 3], function: OfRow) -> Result<[f32; 3]> {
    let kernel = Kernel::new(move |x: Tensor, labels: Tensor, out: Tensor| {
        tile(x.size(0), |rows| out.store(rows, function(x.load((rows, ..)), labels.load(rows))));
    });
    let mut out = [0.0; 3];
    kernel.effort(Effort::None).run((View::new(&X, [3, 5])?, &labels, &mut out))?;
    Ok(out)
}

fn cross_entropy(x: Block, labels: Block) -> Block {
    Call::new("cross_entropy").with(x).with(labels).keyword("reduction", "none").block()
}

#[test]
fn a_loss_takes_keywords_and_checks_its_labels() {
    let labels = [4, 0, 2];
    for ((row, label), found) in X.chunks(5).zip(labels).zip(of_rows(labels, cross_entropy).unwrap()) {
        let expected = row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[label as usize];
        assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
    }
    assert_eq!(of_rows([4, 5, 2], cross_entropy).unwrap_err().kind, ErrorKind::IndexOutOfRange);
}

#[test]
fn functions_take_lists_and_dtypes_and_give_several_results() {
    let found = of_rows([0; 3], |x, _| {
        let [median, position] = Call::new("median").with(x).with(1).blocks();
        let both = Call::new("stack").with([median, position]).block();
        Call::new("sum").with(both).with([0]).keyword("dtype", DType::F64).block()
    });
    assert_eq!(found.unwrap(), [0.5, 2.0, 3.0]);
}

#[test]
fn a_wrong_call_names_its_fault_and_line() {
    let faults: [(OfRow, _); 3] = [
        (|x, _| Call::new("inverse").with(x).block(), "has no meaning"),
        (|x, _| Call::new("sort").with(x).block(), "has 2 results, not 1"),
        (|x, _| Call::new("mean").with(x).keyword("axis", 1).block(), "takes no `axis`"),
    ];
    for (function, cause) in faults {
        let error = of_rows([0; 3], function).unwrap_err();
        assert!(error.cause.contains(cause) && error.location.unwrap().file.ends_with("library.rs"));
    }
}
