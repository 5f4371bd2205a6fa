//! Runs a kernel for each member of a batch, as one more dimension of its grid.

use super::emit::Emitter;
use super::prepare::prepare;
use super::with_fixed_sizes;
use crate::BlockSizes;
use ferrion_ir::{
    DType, EntityRef, Error, ErrorKind, GridDim, Kernel, Op, Result, ScalarParam, Size, Step, Type,
};

/// The greatest power of two that a signature states of a stride.
const MOST_MULTIPLE: i64 = 16;
/// Taken for the size of the batch by the cost models.
const TYPICAL_BATCH: i64 = 8;

/// A tensor that has one of `strides` gains a first dimension. The new scalars are the size of the batch, and then
/// each such tensor's stride, which must have the power-of-two factor of the one given here.
pub fn batched(whole: &Kernel, block_sizes: &BlockSizes, strides: &[Option<i64>]) -> Result<Kernel> {
    let prepared = prepare(whole);
    let symbols = with_fixed_sizes(prepared.source, &prepared.grid, block_sizes)?.symbols;
    let mut kernel =
        Kernel { name: format!("{}_batched", whole.name), symbols, tile_rules: Vec::new(), ..whole.clone() };
    let mut add_scalar = |name: String, dtype, multiple_of, example| {
        let scalar = kernel.scalars.push(ScalarParam { name, dtype, multiple_of });
        kernel.examples.insert(scalar, example);
        Size::Param(scalar)
    };
    let size = add_scalar("batch".into(), DType::I32, 1, TYPICAL_BATCH);
    for (tensor, stride) in
        kernel.tensors.values_mut().zip(strides).filter_map(|(it, stride)| Some((it, (*stride)?)))
    {
        let multiple = 1 << (stride | MOST_MULTIPLE).trailing_zeros();
        tensor.sizes.insert(0, size);
        tensor
            .strides
            .insert(0, add_scalar(format!("{}_batch_stride", tensor.name), DType::I64, multiple, stride));
        tensor.wide = true;
    }
    kernel.grid.insert(0, GridDim { begin: Size::Const(0), end: size, step: Step::Index(Size::Const(1)) });

    let (uses, e) = (crate::analysis::Uses::of(whole), Emitter::editing(kernel));
    let member = e.at(whole.body, None, || e.pure(Op::ProgramId(0), Type::scalar(DType::I32)));
    for inst in whole.walk(whole.body) {
        let (data, (region, position)) = (&whole.insts[inst], uses.place(inst));
        let is_batched = data.op.access().is_some_and(|access| strides[access.tensor.index()].is_some());
        let problem = match (&data.op, data.op.access()) {
            (Op::Snippet(_) | Op::Network(..) | Op::Pause(_), _) => Some("reaches beyond its tensors"),
            (_, Some(access)) if access.base.is_some() && (is_batched || data.op.has_effect()) => {
                Some("uses a stack tensor")
            }
            (op, Some(_)) if op.has_effect() && !is_batched => {
                Some("writes a tensor that all members of the batch share")
            }
            _ => None,
        };
        if let Some(problem) = problem {
            let error =
                Error::new(ErrorKind::Unsupported, format!("a kernel cannot be batched where it {problem}"));
            return Err(error
                .remedy("Give the kernel a batch dimension of its own.")
                .at(whole.location(inst)));
        }
        let block =
            if let Op::Store(_, value) = data.op { Some(value) } else { data.results.first().copied() };
        let before = position
            .checked_sub(1)
            .map(|at| whole.regions[region].insts[at])
            .or_else(|| (region == whole.body).then(|| e.kernel().producer(member.value)).flatten());
        let index = block
            .filter(|_| is_batched)
            .map(|it| e.at(region, before, || member.splat(&whole.ty(it).axes).value));
        match &mut e.kernel_mut().insts[inst].op {
            Op::ProgramId(dim) => *dim += 1,
            Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } => {
                _ = access.indices.splice(0..0, index)
            }
            _ => {}
        }
    }
    Ok(e.finish())
}
