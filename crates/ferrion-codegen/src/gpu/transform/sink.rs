//! Moves elementwise work on loaded values below a dot that does not need it, so that the dot is issued first and
//! the wait for memory runs under it.

use ferrion_ir::{Inst, Kernel, Op, SecondaryMap, Value};

pub fn sink_below_dots(mut kernel: Kernel) -> Kernel {
    for region in kernel.regions.keys() {
        let mut insts = kernel.regions[region].insts.clone();
        let Some(dot) = insts.iter().position(|&inst| matches!(kernel.insts[inst].op, Op::Dot { .. })) else {
            continue;
        };
        let mut is_loaded: SecondaryMap<Value, bool> = SecondaryMap::new();
        for data in insts[..dot].iter().map(|&inst| &kernel.insts[inst]) {
            let loaded = matches!(data.op, Op::Load(_))
                || data.op.operands().iter().any(|&operand| is_loaded[operand]);
            data.results.iter().for_each(|&result| is_loaded[result] = loaded);
        }
        let mut is_needed: SecondaryMap<Value, bool> = SecondaryMap::new();
        let mut sunk: Vec<Inst> = Vec::new();
        for &inst in insts[..=dot].iter().rev() {
            let data = &kernel.insts[inst];
            if !data.op.regions().is_empty() {
                break;
            }
            let is_light = data.op.is_elementwise() || matches!(data.op, Op::View { .. } | Op::Assert { .. });
            let waits = data.op.operands().iter().any(|&operand| is_loaded[operand]);
            if is_light && waits && !data.results.iter().any(|&result| is_needed[result]) {
                sunk.insert(0, inst);
            } else {
                data.op.operands().into_iter().for_each(|operand| is_needed[operand] = true);
            }
        }
        insts.retain(|inst| !sunk.contains(inst));
        let after = dot + 1 - sunk.len();
        insts.splice(after..after, sunk);
        kernel.regions[region].insts = insts;
    }
    kernel
}
