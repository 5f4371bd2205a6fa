//! Issues a program's loads together, so that it waits for memory once. The CUDA compiler moves none past a barrier
//! or past the branches of an exact division.

use crate::gpu::choices::Choices;
use ferrion_ir::{Inst, Kernel, Op, Value};
use ferrion_opt::analysis::written_alias_sets;

/// The registers that lifted loads may take in a thread. Where blocks wait for room, each costs some of them.
const WORDS_IN_A_SMALL_LAUNCH: u64 = 24;
const WORDS: u64 = 8;

pub fn lift_loads(mut kernel: Kernel, choices: &Choices) -> Kernel {
    if kernel.insts.values().any(|inst| matches!(inst.op, Op::Dot { .. })) || !kernel.shared.is_empty() {
        return kernel;
    }
    let (written, mut insts) = (written_alias_sets(&kernel), kernel.regions[kernel.body].insts.clone());
    let op = |inst: Inst| &kernel.insts[inst].op;
    let Some(first) = insts.iter().position(|&inst| matches!(op(inst), Op::Load(_))) else { return kernel };
    let (mut front, mut room) = (first + 1, if choices.is_small { WORDS_IN_A_SMALL_LAUNCH } else { WORDS });
    for at in (first + 1..insts.len())
        .take_while(|&at| op(kernel.regions[kernel.body].insts[at]).regions().is_empty())
    {
        let Op::Load(access) = op(insts[at]) else { continue };
        let ty = kernel.ty(kernel.insts[insts[at]].results[0]);
        let words = ((ty.elements() * u64::from(ty.dtype.bytes()) / 4) >> choices.thread_bits()).max(1);
        let stays = access.base.is_none() && !written.contains(&kernel.tensors[access.tensor].alias_set);
        let (mut needed, mut lifted): (Vec<Value>, _) = (access.operands().collect(), vec![insts[at]]);
        for &inst in insts[front..at].iter().rev() {
            if kernel.insts[inst].results.iter().any(|result| needed.contains(result)) {
                needed.extend(op(inst).operands());
                lifted.insert(0, inst);
            }
        }
        // An address that comes from memory would make the loads behind it wait.
        let is_index = |&inst: &Inst| {
            op(inst).is_elementwise()
                || matches!(
                    op(inst),
                    Op::View { .. } | Op::Iota | Op::Const(_) | Op::Param(_) | Op::ProgramId(_)
                )
        };
        let is_loaded =
            |&value: &Value| matches!(kernel.op(value), Some(Op::Load(_))) && kernel.ty(value).elements() > 1;
        if stays
            && words <= room
            && lifted[..lifted.len() - 1].iter().all(is_index)
            && !needed.iter().any(is_loaded)
        {
            insts.retain(|inst| !lifted.contains(inst));
            insts.splice(front..front, lifted.iter().copied());
            (front, room) = (front + lifted.len(), room - words);
        }
    }
    kernel.regions[kernel.body].insts = insts;
    kernel
}
