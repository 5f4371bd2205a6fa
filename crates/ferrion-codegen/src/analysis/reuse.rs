//! Tensors that a launch streams through without coming back.

use super::Uses;
use ferrion_ir::{Kernel, Op, SecondaryMap, Tensor, Value};
use std::collections::BTreeSet;

/// What an index can move with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Counter {
    Program(usize),
    Loop(Value),
}

/// The tensors of a specialised kernel that have one load, whose place moves with every loop around it.
pub fn read_once(kernel: &Kernel) -> Vec<Tensor> {
    let uses = Uses::of(kernel);
    let mut moves_with: SecondaryMap<Value, BTreeSet<Counter>> = SecondaryMap::new();
    let mut loads: Vec<(Tensor, bool)> = Vec::new();
    for inst in kernel.walk(kernel.body) {
        let data = &kernel.insts[inst];
        let of = |values: &[Value]| -> BTreeSet<Counter> {
            values.iter().flat_map(|&x| &moves_with[x]).copied().collect()
        };
        match &data.op {
            Op::ProgramId(dim) => moves_with[data.results[0]] = [Counter::Program(*dim)].into(),
            Op::For { begin, body, .. } => {
                let index = kernel.regions[*body].params[0];
                moves_with[index] = &of(&[*begin]) | &[Counter::Loop(index)].into();
            }
            Op::Load(access) => {
                let owners = std::iter::successors(Some(inst), |&inner| uses.owner(uses.place(inner).0));
                let loops = owners.filter_map(|owner| match kernel.insts[owner].op {
                    Op::For { body, .. } => Some(Counter::Loop(kernel.regions[body].params[0])),
                    _ => None,
                });
                let programs =
                    (0..kernel.grid.len()).filter(|&dim| kernel.grid[dim].static_count() != Some(1));
                let counters: BTreeSet<Counter> = programs.map(Counter::Program).chain(loops).collect();
                loads.push((access.tensor, counters.is_subset(&of(&access.indices))));
            }
            op if op.is_elementwise() || matches!(op, Op::View { .. }) => {
                moves_with[data.results[0]] = of(&op.operands())
            }
            _ => {}
        }
    }
    let is_only = |tensor: Tensor| loads.iter().filter(|(other, _)| *other == tensor).count() == 1;
    loads.iter().filter(|&&(tensor, moves)| moves && is_only(tensor)).map(|&(tensor, _)| tensor).collect()
}
