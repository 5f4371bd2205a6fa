//! The CUDA source for a GPU: each launch's code in its own namespace, launched by the runtime API.

use super::expr::{apply, code, mul};
use super::{Device, Run, distinct, list, message};
use crate::Generated;
use crate::cuda::MapShape;
use ferrion_codegen::gpu::{Compiled, TensorMap};
use ferrion_ir::program::Function;
use ferrion_ir::{EntityRef, Error, Result, Size};

const PREFACE: &str = r#"#include <cuda.h>
#include <stdio.h>
#include <string.h>
#pragma nv_diag_suppress declared_but_not_referenced
// NVRTC declares this by itself.
extern "C" __device__ void __assertfail(const char *, const char *, unsigned, const char *, size_t);
"#;
const LAUNCHER: &str = include_str!("launcher.cu");

pub struct Cuda<'a> {
    function: &'a str,
    options: &'a [String],
    architecture: &'a str,
    kernels: Vec<&'a Compiled>,
}

impl<'a> Cuda<'a> {
    pub fn new(function: &'a str, first: &'a Compiled, all: &[Generated<'a>]) -> Result<Self> {
        let (_, architecture) = (first.options.iter().find_map(|option| option.split_once("=sm_")))
            .ok_or_else(|| Error::internal("a launch names no architecture"))?;
        let kernels = distinct(all.iter().filter_map(|it| compiled(it).ok()), |it| &it.source);
        Ok(Cuda { function, options: &first.options, architecture, kernels })
    }

    fn namespace(&self, index: usize) -> String {
        format!("{}_step{index}", self.function)
    }
}

fn compiled<'a>(generated: &Generated<'a>) -> Result<&'a Compiled> {
    match *generated {
        Generated::Cuda(compiled) => Ok(compiled),
        _ => Err(Error::internal("an export has launches for two devices")),
    }
}

impl Device for Cuda<'_> {
    fn extension(&self) -> &'static str {
        "cu"
    }

    fn command(&self) -> Vec<String> {
        let architecture = self.architecture;
        let code =
            format!("-gencode=arch=compute_{architecture},code=[sm_{architecture},compute_{architecture}]");
        let is_arithmetic =
            |option: &&String| ["fmad", "ftz", "prec-", "fast"].iter().any(|it| option.contains(it));
        let arithmetic = self.options.iter().filter(is_arithmetic).cloned();
        ["nvcc".into(), "-std=c++17".into(), code].into_iter().chain(arithmetic).collect()
    }

    fn has_stream(&self) -> bool {
        true
    }

    fn definitions(&self) -> String {
        let kernels = self.kernels.iter().enumerate().map(|(index, compiled)| {
            let source = compiled.source.replace("\nextern \"C\" __global__", "\n__global__");
            format!("\nnamespace {} {{\n{source}}}\n", self.namespace(index))
        });
        format!("{PREFACE}{}\n{LAUNCHER}", String::from_iter(kernels))
    }

    fn head(&self, result: &str, name: &str, _: &str, parameters: &str) -> String {
        format!("extern \"C\" {result}{name}({parameters})")
    }

    fn check(&self) -> Vec<String> {
        vec![attempt(&format!("ferrion_check_device({})", self.architecture.trim_end_matches('a')))]
    }

    fn zero(&self, address: &str, bytes: &str) -> String {
        attempt(&format!("ferrion_zero((void *){address}, (size_t){bytes}, stream)"))
    }

    fn run(&self, run: &Run) -> Result<Vec<String>> {
        let compiled = compiled(&run.generated())?;
        let Compiled { source, entry, threads, shared_bytes, cluster, tensor_maps, .. } = compiled;
        let index = self.kernels.iter().position(|it| it.source == *source).expect("every launch is defined");
        let namespace = self.namespace(index);
        let blocks = mul(run.programs(&compiled.grid), i64::from(compiled.blocks_per_program));
        let mut lines = vec![
            format!("const void *kernel = (const void *){namespace}::{entry};"),
            attempt(&format!("ferrion_prepare(kernel, {shared_bytes}, {cluster})")),
        ];
        for (index, map) in tensor_maps.iter().enumerate() {
            lines.extend(encode(index, map, run)?);
        }
        let arguments = (0..run.argument_count()).map(|index| format!("&arguments[{index}]"));
        let maps = (0..tensor_maps.len()).map(|index| format!("&map{index}"));
        lines.push(format!("void *pointers[] = {{{}}};", list(arguments.chain(maps).chain(["0".into()]))));
        let resident = compiled
            .resident_blocks
            .map(|most| apply(Function::Min, [blocks.clone(), i64::from(most).into()]));
        let early = compiled.program.starts_early();
        let launched = code(resident.as_ref().unwrap_or(&blocks));
        lines.push(attempt(&format!(
            "ferrion_launch(kernel, (unsigned){launched}, {threads}, pointers, {shared_bytes}, {early}, stream)"
        )));
        let report = |name| {
            attempt(&format!(
                "ferrion_launch((const void *){namespace}::{name}, 1, 1, 0, 0, {early}, stream)"
            ))
        };
        lines.extend(compiled.reporter().map(report));
        let (blocks, too_many) = (code(&blocks), message(self.function, "the loop has too many programs"));
        let check = format!("if ({blocks} > INT32_MAX) return {too_many};");
        Ok([check].into_iter().chain(super::block(&format!("if ({blocks} > 0)"), lines)).collect())
    }
}

/// Returns the message that `call` gives, if any.
fn attempt(call: &str) -> String {
    format!("if (const char *error = {call}) return error;")
}

fn encode(index: usize, map: &TensorMap, run: &Run) -> Result<[String; 4]> {
    // Its codes do not depend on the sizes.
    let MapShape { data_type, swizzle, .. } = MapShape::new(map, &vec![0; run.argument_count()])?;
    let (rank, tensor, bytes) = (map.sizes.len(), map.tensor.index(), map.element_bytes);
    let numbers = |sizes: &[Size]| {
        list(sizes.iter().map(|&size| format!("(cuuint64_t){}", code(&run.size(size)))).chain(["0".into()]))
    };
    Ok([
        format!("alignas(128) CUtensorMap map{index};"),
        format!(
            "cuuint64_t sizes{index}[] = {{{}}}, strides{index}[] = {{{}}};",
            numbers(&map.sizes),
            numbers(&map.strides)
        ),
        format!(
            "static const cuuint32_t box{index}[] = {{{}}};",
            list(map.box_sizes.iter().map(u32::to_string))
        ),
        attempt(&format!(
            "ferrion_encode(&map{index}, {data_type}, {bytes}, {rank}, arguments[{tensor}], sizes{index}, \
             strides{index}, box{index}, {swizzle})"
        )),
    ])
}
