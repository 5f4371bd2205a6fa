//! Random numbers, inline PTX and Triton, and packed formats. Each function takes the builder first.

use super::convert::{BlockIn, In, Named, blocks, operands};
use super::{Builder, Object, dtype};
use ferrion_ir::builder::{Distribution, Scaled, ScaledFormat};
use ferrion_ir::{Asm, DType, EntityRef, Snippet, Tensor};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(random, module)?)?;
    module.add_function(wrap_pyfunction!(random_offsets, module)?)?;
    module.add_function(wrap_pyfunction!(own_seed, module)?)?;
    module.add_function(wrap_pyfunction!(inline_asm, module)?)?;
    module.add_function(wrap_pyfunction!(snippet, module)?)?;
    module.add_function(wrap_pyfunction!(unpack_fp4, module)?)?;
    module.add_function(wrap_pyfunction!(load_groups, module)?)?;
    module.add_function(wrap_pyfunction!(dot_scaled, module)?)
}

#[pyfunction]
fn random(builder: &mut Builder, distribution: Named<Distribution>, seed: In, offsets: In) -> Object {
    builder.run(|b| b.random(distribution.0, seed.0, offsets.0))
}

#[pyfunction]
fn random_offsets(builder: &mut Builder, shape: Vec<In>) -> Object {
    builder.run(|b| b.random_offsets(&operands(&shape)))
}

#[pyfunction]
fn own_seed(builder: &mut Builder, seed: In, shape: Vec<In>) -> Object {
    builder.run(|b| b.own_seed(seed.0, &operands(&shape)))
}

#[pyfunction]
fn inline_asm(
    builder: &mut Builder,
    text: String,
    constraints: String,
    arguments: Vec<In>,
    results: Vec<Named<DType>>,
    pure: bool,
    pack: u32,
) -> Object {
    let asm = Asm { text, constraints, arguments: Vec::new(), pack, pure };
    let arguments = blocks(&mut builder.inner, &arguments);
    let results: Vec<DType> = results.into_iter().map(|named| named.0).collect();
    builder.run(|b| b.inline_asm(asm, &arguments, &results))
}

#[pyfunction]
fn snippet(
    builder: &mut Builder,
    source: String,
    function: String,
    tensors: Vec<usize>,
    arguments: Vec<BlockIn>,
    like: Vec<BlockIn>,
) -> Object {
    let tensors = tensors.into_iter().map(Tensor::new).collect();
    let [arguments, like] = [arguments, like].map(|blocks| Vec::from_iter(blocks.into_iter().map(|it| it.0)));
    builder.run(|b| {
        Ok(b.snippet(Snippet { source, function, tensors, arguments: Vec::new() }, &arguments, &like))
    })
}

#[pyfunction]
fn unpack_fp4(builder: &mut Builder, bytes: BlockIn) -> Object {
    builder.run(|b| Ok(b.unpack_fp4(bytes.0)))
}

#[pyfunction]
fn load_groups(builder: &mut Builder, tensor: usize, groups: BlockIn, mask: Option<In>) -> Object {
    builder.run(|b| b.load_groups(Tensor::new(tensor), groups.0, mask.map(|mask| mask.0)))
}

#[derive(FromPyObject)]
struct ScaledIn(BlockIn, BlockIn, Named<ScaledFormat>);

impl From<ScaledIn> for Scaled {
    fn from(ScaledIn(data, scale, format): ScaledIn) -> Self {
        Scaled { data: data.0, scale: scale.0, format: format.0 }
    }
}

#[pyfunction]
fn dot_scaled(
    builder: &mut Builder,
    lhs: ScaledIn,
    rhs: ScaledIn,
    acc: Option<BlockIn>,
    of: Option<Named<DType>>,
) -> Object {
    builder.run(|b| b.dot_scaled(lhs.into(), rhs.into(), acc.map(|acc| acc.0), dtype(of)))
}
