//! Prints a thread program as CUDA C++. It makes no decisions, and includes no headers: each hardware
//! instruction that the program uses gets a small function of inline PTX in front of the kernel.

mod expr;
mod failures;
mod helpers;
mod instructions;
mod stmt;

pub use failures::REPORTER;

use super::thread::{Program, Var};
use super::{Feature, Target, TensorMap};
use crate::text;
use ferrion_ir::{DType, EntityRef, Scalar, Tensor};
use std::fmt::Write;

/// The macros under which the library's functions do without a feature.
const SOFTWARE: [(Feature, &str); 2] = [(Feature::PairConversions, "NO_PAIRS"), (Feature::Fp8, "NO_FP8")];

struct Printer<'a> {
    program: &'a Program,
    target: &'a Target,
    cluster: u32,
    starts_early: bool,
    tensor_maps: &'a [TensorMap],
    /// Functions by name, each after those that it calls.
    helpers: Vec<(String, String)>,
    body: String,
    depth: usize,
}

/// What the kernel's declaration says beyond its program.
pub struct Declaration<'a> {
    pub threads: u32,
    pub cluster: u32,
    pub tensor_maps: &'a [TensorMap],
}

/// The entry's name and the source.
pub fn print(program: &Program, target: &Target, declaration: &Declaration<'_>) -> (String, String) {
    let mut printer = Printer {
        program,
        target,
        cluster: declaration.cluster,
        starts_early: program.starts_early(),
        tensor_maps: declaration.tensor_maps,
        helpers: Vec::new(),
        body: String::new(),
        depth: 1,
    };
    printer.statements(&program.body);
    let entry = text::entry(&program.name);
    let tensors = program
        .tensors
        .iter()
        .map(|(tensor, x)| format!("{}* {}", type_name(x.dtype), printer.tensor_name(tensor)));
    let scalars = program
        .scalars
        .iter()
        .map(|(scalar, x)| format!("{} {}", type_name(x.dtype), printer.scalar_name(scalar)));
    let maps =
        (0..declaration.tensor_maps.len()).map(|map| format!("const __grid_constant__ TensorMap map{map}"));
    let parameters: Vec<String> = tensors.chain(scalars).chain(maps).collect();

    let mut source = String::from(helpers::PRELUDE);
    for (feature, name) in SOFTWARE {
        if !target.has(feature) && printer.helpers.iter().any(|(_, text)| text.contains(name)) {
            let _ = writeln!(source, "#define {name}");
        }
    }
    printer.helpers.iter().for_each(|(_, text)| source.extend([text, "\n"]));
    let cluster = if declaration.cluster > 1 {
        format!(" __cluster_dims__({}, 1, 1)", declaration.cluster)
    } else {
        String::new()
    };
    let bounds = format!("__launch_bounds__({}, {}){cluster}", declaration.threads, program.min_blocks);
    let _ = write!(
        source,
        "\nextern \"C\" __global__ void {bounds} {entry}(\n    {}) {{\n{}}}\n",
        parameters.join(",\n    "),
        printer.body
    );
    (entry, source)
}

fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::I32 => "int",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => dtype.name(),
    }
}

impl Printer<'_> {
    fn var_name(&self, var: Var) -> String {
        text::identifier(&self.program.vars[var].name, var.index())
    }

    fn tensor_name(&self, tensor: Tensor) -> String {
        text::identifier(&self.program.tensors[tensor].name, tensor)
    }

    fn scalar_name(&self, scalar: Scalar) -> String {
        text::identifier(&self.program.scalars[scalar].name, scalar)
    }

    /// Makes sure that the function `name` is defined, by `text` if it is not yet.
    fn define(&mut self, name: &str, text: impl FnOnce() -> String) {
        if !self.helpers.iter().any(|(known, _)| known == name) {
            self.helpers.push((name.into(), text()));
        }
    }

    fn line(&mut self, text: &str) {
        let _ = writeln!(self.body, "{:width$}{text}", "", width = 2 * self.depth);
    }
}
