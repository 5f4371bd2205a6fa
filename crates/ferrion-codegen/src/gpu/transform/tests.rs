//! File tests of the GPU's passes: `tests/gpu/*.ir`. [`runner`] describes the files.
//!
//! The passes are `legalise`, `skip_zero_adds`, `sink`, `skew`, `simplify` and `linearise=OPTIONS`, and these
//! commands are added:
//!
//! | Command | Output |
//! |---|---|
//! | `//! split_sum BLOCKS` | the kernel's body after that pass, which only a cluster can run |
//! | `//! simulate TARGET OPTIONS` | the remarks, or the error. The simulator must agree with the interpreter. |
//!
//! Options are spelled `persistent,grouping:2,gpu_tma:0`. Every GPU has two multiprocessors.

#[path = "../../../../ferrion-opt/tests/runner/mod.rs"]
mod runner;

use super::{legalise, linearise, sink_below_dots, skew, skip_zero_adds, split_sum};
use crate::Schedule;
use crate::gpu::choices::Choices;
use crate::gpu::{Target, compile, simulate};
use ferrion_ir::testing::Buffers;
use ferrion_ir::{Kernel, interpret, verify};
use ferrion_opt::Stages;
use ferrion_opt::passes::simplify;

fn target(name: &str) -> Target {
    Target { multiprocessors: 2, ..Target::named(name).unwrap() }
}

fn schedule(options: &str) -> Schedule {
    let mut schedule = Schedule::default();
    for option in options.split(',').filter(|option| !option.is_empty()) {
        match option.split_once(':').map(|(name, value)| (name, value.parse::<u32>().unwrap())) {
            None => schedule.persistent = Some(option == "persistent"),
            Some(("grouping", rows)) => schedule.l2_grouping = Some(rows),
            Some((name, value)) => schedule.options.extend([(name.into(), value.into())]),
        }
    }
    schedule
}

fn linearised(kernel: &Kernel, options: &str) -> Kernel {
    linearise(kernel, &Choices::new(kernel, &schedule(options), &target("sm_90")).unwrap())
}

fn pass(name: &str, argument: &str, kernel: &Kernel) -> Option<Kernel> {
    Some(match name {
        "legalise" => legalise(kernel, &Target::A100),
        "skip_zero_adds" => skip_zero_adds(kernel.clone()),
        "sink" => sink_below_dots(kernel.clone()),
        "skew" => skew(kernel),
        "simplify" => simplify(kernel),
        "linearise" => linearised(kernel, argument),
        _ => return None,
    })
}

fn simulated(kernel: &Kernel, arguments: &str, scalars: &[u64]) -> String {
    let (name, options) = arguments.split_once(' ').unwrap_or((arguments, ""));
    let compiled = compile(kernel, &schedule(options), &target(name), &mut Stages::default()).unwrap();
    let [mut found, mut expected] = [0; 2].map(|_| Buffers::random(kernel, scalars, 1));
    let outcome = simulate(&compiled, &found.memory(), scalars, &mut Vec::new());
    assert_eq!(outcome, interpret(kernel, &expected.memory(), scalars, &mut Vec::new()));
    if let Err(error) = outcome {
        return format!("{}: {}, in `{}`", error.kind, error.cause, error.location.unwrap().text.trim());
    }
    found.assert_close(&expected, 1e-6);
    let remarks = compiled.remarks.iter().map(|remark| remark.text.as_str());
    let mut lines =
        Vec::from_iter(remarks.filter(|text| text.contains("ahead by") || text.starts_with("the ")));
    lines.dedup();
    lines.extend(compiled.reporter().map(|_| "a second kernel reports failures"));
    lines.join("\n")
}

fn command(name: &str, arguments: &str, kernel: &Kernel, scalars: &[u64]) -> Option<String> {
    match name {
        "simulate" => Some(simulated(kernel, arguments, scalars)),
        "split_sum" => {
            let split = split_sum(&simplify(&linearised(kernel, "")), arguments.parse().ok()?)?;
            verify(&split).unwrap();
            Some(split.to_string().split_once("\n{\n")?.1.strip_suffix("}\n")?.into())
        }
        _ => None,
    }
}

#[test]
fn each_file_has_its_commands_output() {
    runner::Suite { folder: concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gpu"), pass, command }.check();
}
