//! The CUDA source for a GPU: each root loop's code in its own namespace, launched by the runtime API.

use super::{Device, Function, Launch, Step, too_many_programs};
use crate::cuda::MapShape;
use ferrion_codegen::gpu::{Compiled, TensorMap};
use ferrion_ir::{EntityRef, Error, Result};
use std::fmt::Display;

const LAUNCHER: &str = include_str!("launcher.cu");

pub fn device(function: &Function) -> Result<Device> {
    let mut definitions = String::from("#include <cuda.h>\n#include <stdio.h>\n#include <string.h>\n");
    let (mut statements, mut options) = (Vec::new(), Vec::new());
    for (index, step) in function.steps.iter().enumerate() {
        match step {
            Step::Zero { place, bytes } => statements.push(format!(
                "if (!error) error = ferrion_status(cudaMemsetAsync((void *){}, 0, {bytes}u, (cudaStream_t)stream));",
                function.address(*place)
            )),
            Step::Launch(launch) => {
                let plan = launch.cuda().expect("the caller has checked the device");
                let namespace = format!("{}_step{index}", function.name);
                let source = plan.source.replace("\nextern \"C\" __global__", "\n__global__");
                definitions += &format!("\nnamespace {namespace} {{\n{source}}}\n");
                statements.extend(run(function, launch, plan, &namespace)?);
                options.clone_from(&plan.options);
            }
        }
    }
    let architecture = (options.iter().find_map(|option| option.split_once("=sm_")))
        .ok_or_else(|| Error::internal("a plan names no architecture"))?
        .1;
    statements.insert(0, format!("error = ferrion_check_device({});", architecture.trim_end_matches('a')));
    let command = [
        "nvcc".into(),
        "-std=c++17".into(),
        format!("-gencode=arch=compute_{architecture},code=[sm_{architecture},compute_{architecture}]"),
    ];
    let arithmetic =
        options.iter().filter(|option| ["fmad", "ftz", "prec-", "fast"].iter().any(|it| option.contains(it)));
    Ok(Device {
        extension: "cu",
        command: command.into_iter().chain(arithmetic.cloned()).collect(),
        has_stream: true,
        definitions: format!("{definitions}\n{LAUNCHER}"),
        statements,
    })
}

fn run(function: &Function, launch: &Launch, plan: &Compiled, namespace: &str) -> Result<Vec<String>> {
    let scalars = launch.example_scalars();
    let blocks = i32::try_from(plan.blocks(&scalars)).map_err(|_| too_many_programs())?;
    if blocks == 0 {
        return Ok(Vec::new());
    }
    let Compiled { entry, threads, shared_bytes, cluster, .. } = plan;
    let mut lines = vec![
        format!("const void *kernel = (const void *){namespace}::{entry};"),
        function.arguments(launch),
        format!("error = ferrion_prepare(kernel, {shared_bytes}, {cluster});"),
    ];
    for (index, map) in plan.tensor_maps.iter().enumerate() {
        lines.extend(encode(index, map, &scalars)?);
    }
    let arguments = (0..launch.tensors.len() + scalars.len()).map(|index| format!("&arguments[{index}]"));
    let maps = (0..plan.tensor_maps.len()).map(|index| format!("&map{index}"));
    lines.push(format!("void *pointers[] = {};", list(arguments.chain(maps).chain(["0".into()]))));
    lines.push(format!(
        "if (!error) error = ferrion_status(cudaLaunchKernel(kernel, {blocks}, {threads}, pointers, {shared_bytes}, \
         (cudaStream_t)stream));"
    ));
    let inside = lines.into_iter().map(|line| format!("  {line}"));
    Ok(["if (!error) {".into()].into_iter().chain(inside).chain(["}".into()]).collect())
}

fn encode(index: usize, map: &TensorMap, scalars: &[u64]) -> Result<[String; 4]> {
    let MapShape { data_type, sizes, stride_bytes, swizzle } = MapShape::new(map, scalars)?;
    let (rank, tensor) = (map.sizes.len(), map.tensor.index());
    Ok([
        format!("alignas(128) CUtensorMap map{index};"),
        format!(
            "static const cuuint64_t sizes{index}[] = {}, strides{index}[] = {};",
            list(sizes),
            list(stride_bytes)
        ),
        format!("static const cuuint32_t box{index}[] = {};", list(&map.box_sizes)),
        format!(
            "if (!error) error = ferrion_encode(&map{index}, {data_type}, {rank}, arguments[{tensor}], \
             sizes{index}, strides{index}, box{index}, {swizzle});"
        ),
    ])
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("{{{}}}", Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", "))
}
