//! File tests of the text form, the verifier, the analyses and the passes: `tests/files/*.ir`. [`runner`]
//! describes the files, and these commands are added here:
//!
//! | Command | Output |
//! |---|---|
//! | `//! rollable` | the axes that can be cut |
//! | `//! judge` | the block sizes that are legal, the conditions for that, and why results may not repeat |
//! | `//! merges` | how each loop's carried values merge |
//!
//! The passes are `expand`, `prepare`, `dead_code`, `cut`, `pad`, `squares`, `roll=CHUNK` and `roll_dots=CHUNK`.

mod runner;

use ferrion_ir::testing::Random;
use ferrion_ir::{Error, Kernel, Op, parse};
use ferrion_opt::analysis::{Merges, Uses};
use ferrion_opt::legality::{Example, Judged, judge};
use ferrion_opt::passes::{
    chunk_square_dots, cut, pad, remove_dead_code, roll, roll_all, rollable_axes, rollable_dot_axes, simplify,
};
use runner::{Suite, specialised};

const SUITE: Suite = Suite { folder: concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files"), pass, command };

fn pass(name: &str, argument: &str, kernel: &Kernel) -> Option<Kernel> {
    Some(match name {
        "prepare" => simplify(&specialised(kernel)),
        "expand" => kernel.clone().expanded(),
        "dead_code" => remove_dead_code(kernel.clone()),
        "cut" => cut(specialised(kernel), (1..64).collect()),
        "pad" => pad(&specialised(kernel)),
        "squares" => chunk_square_dots(kernel.clone(), 1),
        "roll" => roll_all(kernel, &[argument.parse().ok(); 4]),
        "roll_dots" => rollable_dot_axes(kernel).into_iter().fold(kernel.clone(), |kernel, axis| {
            roll(&kernel, axis, argument.parse().unwrap()).unwrap_or(kernel)
        }),
        _ => return None,
    })
}

fn command(name: &str, _arguments: &str, kernel: &Kernel, scalars: &[u64]) -> Option<String> {
    Some(match name {
        "rollable" => format!("{:?}", Vec::from_iter(rollable_axes(kernel).iter().map(ToString::to_string))),
        "judge" => judgement(kernel, scalars),
        "merges" => merges(kernel),
        _ => return None,
    })
}

fn judgement(kernel: &Kernel, scalars: &[u64]) -> String {
    let told = |error: &Error| format!("{}: {}", error.kind, error.cause);
    let Judged { kernel, nondeterminism } =
        match judge(kernel.clone(), &Example { scalars: scalars.to_vec(), ..Example::default() }) {
            Ok(judged) => judged,
            Err(error) => return told(&error),
        };
    let rules = kernel
        .tile_rules
        .iter()
        .map(|rule| format!("site {} takes {:?}\n  {}", rule.site, rule.legal, told(&rule.error)));
    let text = kernel.to_string();
    let header = text
        .lines()
        .filter(|line| line.starts_with("symbol") || line.starts_with("require"))
        .map(String::from);
    Vec::from_iter(header.chain(rules).chain(nondeterminism.iter().map(told))).join("\n")
}

fn merges(kernel: &Kernel) -> String {
    let (uses, mut lines) = (Uses::of(kernel), Vec::new());
    for inst in kernel.walk(kernel.body) {
        let Op::For { body, .. } = kernel.insts[inst].op else { continue };
        let merges = Merges::of(kernel, &uses, inst);
        for (&param, merge) in kernel.regions[body].params[1..].iter().zip(merges.carried) {
            let name = kernel.values[param].name.clone().unwrap_or(param.to_string());
            lines.push(format!("{name}: {merge:?}{}", if merges.is_watched { ", watched" } else { "" }));
        }
    }
    lines.join("\n")
}

#[test]
fn each_file_has_its_commands_output() {
    SUITE.check();
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    for (_, text) in SUITE.files() {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(format!("{:#}", parse(&saved).unwrap()), format!("{:#}", parse(&text).unwrap()));
    }
}

/// Replaces, drops, repeats or swaps a few words or lines.
fn mutate(text: &str, random: &mut Random) -> String {
    const ODD: [&str; 10] =
        ["0 ", "-1 ", "18446744073709551615 ", "v99999999999 ", "\"", "\"\\u{", "é", "{\n", "}\n", "@loc9"];
    let by_lines = random.below(4) == 0;
    let mut pieces = Vec::from_iter(text.split_inclusive(|c| c == '\n' || !by_lines && " [],".contains(c)));
    for _ in 0..=random.below(2) {
        let (a, b) = (random.below(pieces.len()), random.below(pieces.len()));
        let similar = (b..pieces.len()).find(|&b| pieces[b].bytes().last() == pieces[a].bytes().last());
        match random.below(8) {
            0 => pieces[a] = "",
            1 => pieces.insert(a, pieces[b]),
            2 => pieces.swap(a, b),
            3 => pieces[a] = ODD[b % ODD.len()],
            _ => pieces[a] = pieces[similar.unwrap_or(b)],
        }
    }
    pieces.concat()
}

/// `FERRION_FUZZ_TEXTS` sets how many texts are tried.
#[test]
fn no_text_makes_the_parser_panic() {
    let count = std::env::var("FERRION_FUZZ_TEXTS").map_or(3000, |count| count.parse().unwrap());
    let code = |(_, text): (_, String)| {
        Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.starts_with("//"))).join("\n")
    };
    let (texts, mut random, mut accepted) =
        (Vec::from_iter(SUITE.files().into_iter().map(code)), Random(7), 0);
    for turn in 0..count {
        if let Ok(kernel) = parse(&mutate(&texts[turn % texts.len()], &mut random)) {
            assert_eq!(parse(&kernel.to_string()).unwrap().to_string(), kernel.to_string());
            accepted += 1;
        }
    }
    assert!(0 < accepted && accepted < count, "the mutations must reach past the first error, and miss too");
    let deep = format!("kernel \"deep\"\n{{\n{}", "if v0 {\n".repeat(100_000));
    assert!(parse(&deep).unwrap_err().cause.contains("nest"));
}
