//! The loops whose turns can be differentiated each by itself, in any order and with no tape.
//!
//! A sum gives every turn the same gradient. So does a sum that is rescaled by a running maximum, once the final
//! maximum stands in for the running one: the factors telescope. That is all there is to FlashAttention's backward.

use super::activity::{Activity, Marked};
use super::nest::all_values;
use super::shifts::is_shift;
use super::ties::{Running, tile_of};
use crate::analysis::{Merge, Merges, Rescaling, Uses};
use ferrion_ir::{BinaryOp, Combine, Inst, Kernel, Op};
use std::collections::HashMap;

/// The varied values that a loop carries, by their slots.
#[derive(Default)]
pub struct Folding {
    pub sums: Vec<usize>,
    pub rescaled: Vec<(usize, Rescaling)>,
    /// `None` if it is written in some other way than [`Running`] knows.
    pub extrema: Vec<(usize, Option<Running>)>,
}

/// Also cuts from `activity` the paths that a gradient need not take. `expanded` has the loops of `kernel`.
pub fn find(kernel: &Kernel, expanded: &Kernel, activity: &mut Activity) -> HashMap<Inst, Folding> {
    let (varied, uses) = (activity.varied(), Uses::of(expanded));
    let loops = expanded
        .walk(expanded.body)
        .into_iter()
        .filter(|&it| matches!(expanded.insts[it].op, Op::For { .. }));
    let folding =
        |inst| Some((inst, Folding::of(kernel, inst, Merges::of(expanded, &uses, inst), activity, &varied)?));
    let mut foldings: HashMap<Inst, Folding> = loops.filter_map(folding).collect();

    // From the last: once a later maximum is known not to matter, an earlier one may be a shift too.
    let mut idle = Marked::new();
    for value in all_values(kernel).into_iter().rev().filter(|&value| varied[value]) {
        let Some(inst) = kernel.producer(value) else { continue };
        let results = &kernel.insts[inst].results;
        let sums = foldings.get(&inst).into_iter().flat_map(|folding| &folding.rescaled);
        let sums = Vec::from_iter(
            sums.filter(|it| results[it.1.extremum] == value).map(|it| (results[it.0], &it.1)),
        );
        let is_maximum = match kernel.insts[inst].op {
            Op::Binary(op, ..) | Op::Reduce { combine: Combine::Binary(op), .. } => op == BinaryOp::Max,
            _ => foldings.get(&inst).is_some_and(|it| it.extrema.iter().any(|it| results[it.0] == value)),
        };
        idle[value] = is_maximum && is_shift(kernel, &idle, value, &sums);
    }

    foldings.retain(|&inst, folding| {
        let results = &kernel.insts[inst].results;
        // Ties between the turns of a plain loop follow PyTorch's `maximum`, in order. Tiles must not show in them.
        let splits_evenly = |slot| tile_of(kernel, inst).is_some() || folding.rescales(slot);
        folding
            .extrema
            .iter()
            .all(|&(slot, running)| idle[results[slot]] || running.is_some() && splits_evenly(slot))
    });
    for (&inst, folding) in &foldings {
        let Op::For { ref inits, body, .. } = kernel.insts[inst].op else { continue };
        let (results, body) = (&kernel.insts[inst].results, &kernel.regions[body]);
        for &(slot, running) in &folding.extrema {
            activity.inputs[body.params[slot + 1]].clear();
            activity.inputs[body.yields[slot]].clear();
            running.iter().for_each(|it| activity.inputs[it.join].clear());
            activity.inputs[results[slot]] = running.iter().map(|it| it.term).chain([inits[slot]]).collect();
        }
        for (slot, Rescaling { extremum, .. }) in &folding.rescaled {
            activity.inputs[results[*slot]].extend([results[*extremum], inits[*extremum]]);
        }
    }
    idle.iter().filter(|(_, is_idle)| **is_idle).for_each(|(value, _)| activity.inputs[value].clear());
    foldings
}

impl Folding {
    fn of(
        kernel: &Kernel,
        inst: Inst,
        merges: Merges,
        activity: &Activity,
        varied: &Marked,
    ) -> Option<Folding> {
        let Op::For { body, .. } = kernel.insts[inst].op else { return None };
        let (params, mut folding) = (&kernel.regions[body].params[1..], Folding::default());
        for (slot, merge) in merges.carried.into_iter().enumerate().filter(|&(slot, _)| varied[params[slot]])
        {
            match merge {
                Merge::Fold(BinaryOp::Add) => folding.sums.push(slot),
                Merge::Rescaled(rescaling) if rescaling.factor.is_none_or(|it| !varied[it]) => {
                    folding.rescaled.push((slot, rescaling))
                }
                Merge::Fold(BinaryOp::Max | BinaryOp::Min) => {
                    folding.extrema.push((slot, Running::of(kernel, activity, body, slot)));
                }
                _ => return None,
            }
        }
        let is_empty = folding.sums.len() + folding.rescaled.len() + folding.extrema.len() == 0;
        // The merges were found without the user's rules, which may cut or bend a carried value's gradient.
        let ruled = kernel.walk(body).into_iter().map(|inner| &kernel.insts[inner].op);
        let ruled = Vec::from_iter(
            ruled.filter(|op| matches!(op, Op::Detach(_) | Op::Rule { .. })).flat_map(Op::operands),
        );
        let is_bent = !ruled.is_empty() && {
            let carried = activity.after(params.iter().copied().filter(|&param| varied[param]).collect());
            ruled.iter().any(|&operand| carried[operand])
        };
        (is_empty || !merges.is_watched && !is_bent).then_some(folding)
    }

    pub fn running(&self, slot: usize) -> Option<Running> {
        self.extrema.iter().find(|it| it.0 == slot)?.1
    }

    fn rescales(&self, slot: usize) -> bool {
        self.rescaled.iter().any(|(_, rescaling)| rescaling.extremum == slot)
    }
}
