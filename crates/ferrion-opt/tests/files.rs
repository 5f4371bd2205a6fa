//! File tests of the text form, the verifier and the passes: `tests/files/*.ir`.
//!
//! A file is one kernel, with commands in comments. Each command is followed by its output, in lines that
//! begin with `//>`. `FERRION_BLESS=1 cargo test` rewrites those lines.
//!
//! | Command | Output |
//! |---|---|
//! | `//! reject LINE` | the error that the kernel gets with `LINE` in the command's place |
//! | `//! scalars N ...` | none; sets the integer scalars for the commands below |
//! | `//! interpret` | what the kernel prints |
//! | `//! rollable` | the axes that can be cut |
//! | `//! check PASS ...` | the number of loops after the passes |
//! | `//! show PASS ...` | the kernel's body after the passes |
//!
//! The passes are `prepare`, `pad`, `roll=CHUNK` and `roll_dots=CHUNK`. Their result must verify, survive the
//! text form, and leave in memory what the original does. Every tuned block size is 4.

use ferrion_ir::testing::{Buffers, Random};
use ferrion_ir::{Kernel, Op, interpret, parse, verify};
use ferrion_opt::passes::{pad, roll, roll_all, rollable_axes, rollable_dot_axes, simplify};
use std::path::PathBuf;

fn files() -> Vec<(PathBuf, String)> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files")).unwrap();
    let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn input_lines(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.trim_start().starts_with("//>")).collect()
}

fn specialised(kernel: &Kernel) -> Kernel {
    kernel.specialise(&|_| Some(4)).unwrap()
}

fn run(kernel: &Kernel, scalars: &[u64]) -> (Buffers, Vec<String>) {
    let (mut buffers, mut printed) = (Buffers::random(kernel, scalars, 1), Vec::new());
    interpret(&specialised(kernel), &buffers.memory(), scalars, &mut printed).unwrap();
    (buffers, printed)
}

fn transform(original: &Kernel, passes: &str, scalars: &[u64]) -> Kernel {
    let mut kernel = original.clone();
    for pass in passes.split_whitespace() {
        kernel = match pass.split_once('=') {
            None if pass == "prepare" => simplify(&specialised(&kernel)),
            None if pass == "pad" => pad(&specialised(&kernel)),
            Some(("roll", chunk)) => roll_all(&kernel, &[chunk.parse().ok(); 4]),
            Some(("roll_dots", chunk)) => rollable_dot_axes(&kernel)
                .into_iter()
                .fold(kernel, |kernel, axis| roll(&kernel, axis, chunk.parse().unwrap()).unwrap_or(kernel)),
            _ => panic!("there is no pass `{pass}`"),
        };
        verify(&kernel).unwrap_or_else(|error| panic!("after {pass}: {error}\n{kernel}"));
        let text = format!("{kernel:#}");
        assert_eq!(format!("{:#}", parse(&text).unwrap()), text);
        if let Some(difference) = run(&kernel, scalars).0.difference(&run(original, scalars).0, 1e-6) {
            panic!("after {pass}, {difference}\n{kernel}");
        }
    }
    kernel
}

fn output(lines: &[&str], at: usize, scalars: &mut Vec<u64>) -> Option<String> {
    let command = lines[at].trim_start().strip_prefix("//! ")?;
    let (name, rest) = command.split_once(' ').unwrap_or((command, ""));
    let kernel = parse(&lines.join("\n")).unwrap_or_else(|error| panic!("{error}"));
    Some(match name {
        "reject" => {
            let error =
                parse(&[&lines[..at], &[rest], &lines[at + 1..]].concat().join("\n")).expect_err(rest);
            assert!(error.location.is_some(), "{error}");
            error.cause.split(", in `").next()?.into()
        }
        "scalars" => {
            *scalars = rest.split_whitespace().map(|n| n.parse::<i64>().unwrap() as u64).collect();
            return None;
        }
        "interpret" => run(&kernel, scalars).1.join("\n"),
        "rollable" => format!("{:?}", Vec::from_iter(rollable_axes(&kernel).iter().map(ToString::to_string))),
        "check" => {
            let kernel = transform(&kernel, rest, scalars);
            let is_loop = |&inst: &_| matches!(kernel.insts[inst].op, Op::For { .. });
            format!("loops: {}", kernel.walk(kernel.body).into_iter().filter(is_loop).count())
        }
        "show" => {
            transform(&kernel, rest, scalars).to_string().split_once("\n{\n")?.1.strip_suffix("}\n")?.into()
        }
        _ => panic!("there is no command `{name}`"),
    })
}

#[test]
fn each_file_has_its_commands_output() {
    let mut stale = Vec::new();
    for (path, text) in files() {
        println!("{}", path.display());
        let (lines, mut scalars, mut expected) = (input_lines(&text), Vec::new(), String::new());
        for (at, line) in lines.iter().enumerate() {
            expected += &format!("{line}\n");
            let indent = &line[..line.len() - line.trim_start().len()];
            let output = output(&lines, at, &mut scalars).unwrap_or_default();
            expected.extend(output.lines().map(|line| format!("{indent}//> {line}\n")));
        }
        if std::env::var_os("FERRION_BLESS").is_some() {
            std::fs::write(path, expected).unwrap();
        } else if !expected.lines().eq(text.lines()) {
            stale.push(path);
        }
    }
    assert!(stale.is_empty(), "the output changed in {stale:#?}; run with FERRION_BLESS=1 and read the diff");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    for (_, text) in files() {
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
    let (texts, mut random, mut accepted) = (Vec::from_iter(files().into_iter().map(code)), Random(7), 0);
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
