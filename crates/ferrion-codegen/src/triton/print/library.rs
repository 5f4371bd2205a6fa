//! The Triton functions that generated code may call. A module gets only those that it uses.

use std::collections::BTreeSet;

const TEXT: &str = include_str!("library.triton");

fn functions() -> impl DoubleEndedIterator<Item = (&'static str, &'static str)> {
    let name = |text: &'static str| Some((text.split_once("def ")?.1.split_once('(')?.0, text.trim_end()));
    Vec::from_iter(TEXT.split("\n\n\n").filter_map(name)).into_iter()
}

/// The definitions of `wanted` and of what they call. A function calls only earlier ones.
pub fn definitions(wanted: &BTreeSet<&'static str>) -> Vec<String> {
    let mut found: Vec<String> = Vec::new();
    for (name, text) in functions().rev() {
        let calls =
            |caller: &String| [' ', '('].iter().any(|before| caller.contains(&format!("{before}{name}(")));
        if wanted.contains(name) || found.iter().any(calls) {
            found.insert(0, text.into());
        }
    }
    found
}
