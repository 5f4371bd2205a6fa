//! The C source for a CPU: the root loops' code, run by OpenMP's threads.

use super::{Device, Function, Launch, Step, too_many_programs};
use ferrion_codegen::cpu::Compiled;
use ferrion_ir::{Error, ErrorKind, Result};
use std::collections::HashSet;

const RUNNER: &str = include_str!("runner.c");
const OUTLINED: &str = "static OUTLINED void ";

pub fn device(function: &Function) -> Result<Device> {
    let (mut definitions, mut statements, mut options) = (String::new(), Vec::new(), Vec::new());
    let mut defined = HashSet::new();
    for (index, step) in function.steps.iter().enumerate() {
        match step {
            Step::Zero { place, bytes } => statements
                .push(format!("if (!error) memset((void *){}, 0, {bytes}u);", function.address(*place))),
            Step::Launch(launch) => {
                let plan = launch.c().ok_or_else(|| {
                    Error::new(ErrorKind::Unsupported, "an interpreted kernel has no code to export")
                })?;
                definitions += &set_apart(plan, index, &mut defined);
                statements.extend(run(function, launch, plan, index)?);
                options.clone_from(&plan.options);
            }
        }
    }
    let features = options.iter().filter_map(|option| option.strip_prefix("-m"));
    let supported = features.filter(|name| name.starts_with("avx") || *name == "fma");
    statements.splice(
        0..0,
        supported.map(|name| {
            format!("if (!__builtin_cpu_supports(\"{name}\")) return \"this CPU lacks {name}\";")
        }),
    );
    options.retain(|option| option != "-lm");
    // Without some of the options the code would build, and give other results.
    let preface = "#ifndef FERRION_OPTIONS\n#error \"build this file with the options that its header lists\"\n\
                   #endif\n#include <stdlib.h>\n#include <string.h>\n\n";
    let command = ["cc", "-DFERRION_OPTIONS", "-fopenmp"].map(String::from).into_iter().chain(options);
    Ok(Device {
        extension: "c",
        command: command.collect(),
        has_stream: false,
        definitions: format!("{preface}{definitions}\n{RUNNER}"),
        statements,
    })
}

fn run(function: &Function, launch: &Launch, plan: &Compiled, index: usize) -> Result<[String; 5]> {
    let scalars = launch.example_scalars();
    let counts: Vec<u64> = plan.grid.iter().map(|dim| dim.count(&scalars)).collect();
    let programs = counts.iter().try_fold(1i64, |all, &count| all.checked_mul(count.try_into().ok()?));
    let programs = programs.ok_or_else(too_many_programs)?;
    let counts: String = counts.iter().map(|count| format!("{count}, ")).collect();
    let (entry, tensors) = (own_name(&plan.entry, index), launch.tensors.len());
    let Compiled { program_cycles, scratch_bytes, .. } = plan;
    Ok([
        "if (!error) {".into(),
        format!("  {}", function.arguments(launch)),
        format!("  static const int64_t counts[] = {{{counts}0}};"),
        format!(
            "  error = ferrion_run((ferrion_entry){entry}, arguments, {tensors}, counts, {programs}, \
             {program_cycles}.0, {scratch_bytes}u);"
        ),
        "}".into(),
    ])
}

fn own_name(name: &str, index: usize) -> String {
    format!("{name}_step{index}")
}

/// A plan's source, fit to follow others in one file: its own functions are private and renamed, and the
/// library's definitions appear only if `defined` lacks them.
fn set_apart<'a>(plan: &'a Compiled, index: usize, defined: &mut HashSet<&'a str>) -> String {
    let entry = format!("void {}(", plan.entry);
    let (mut names, mut text) = (vec![plan.entry.as_str()], String::new());
    for item in top_level_items(&plan.source) {
        if item.starts_with(&entry) {
            text += "static ";
        } else if let Some(rest) = item.strip_prefix(OUTLINED) {
            names.extend(rest.split('(').next());
        } else if !defined.insert(item.trim_end()) {
            continue;
        }
        text += item;
    }
    let define = names.iter().map(|name| format!("#define {name} {}\n", own_name(name, index)));
    let undefine = names.iter().map(|name| format!("#undef {name}\n"));
    define.chain([text]).chain(undefine).collect()
}

/// Cuts generated C before each line that starts in the first column, outside any definition or `#if`.
fn top_level_items(source: &str) -> Vec<&str> {
    let (mut items, mut start, mut end, mut conditions) = (Vec::new(), 0, 0, 0);
    for line in source.split_inclusive('\n') {
        let so_far = &source[start..end];
        let is_open = conditions > 0
            || so_far.ends_with("\\\n")
            || (so_far.lines().next().is_some_and(|first| first.ends_with('{')) && !so_far.contains("\n}"));
        if !is_open && !line.starts_with([' ', '\n', '}']) && end > start {
            items.push(so_far);
            start = end;
        }
        conditions += i32::from(line.starts_with("#if")) - i32::from(line.starts_with("#endif"));
        end += line.len();
    }
    items.push(&source[start..]);
    items
}
