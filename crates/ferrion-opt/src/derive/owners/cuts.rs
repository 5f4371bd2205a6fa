//! Finds the values that an order of levels would compute many times, or cannot compute at all.

use super::{Order, Owners, Term};
use crate::derive::emit::lanes;
use crate::derive::nest::{Levels, Nest, all_values};
use crate::derive::stash::Shape;
use ferrion_ir::{Op, SecondaryMap, Value};
use std::collections::{BTreeSet, HashSet};

/// A cut may be so many times as large as the kernel's largest tensor.
const MOST_GROWTH: i64 = 4;

/// What has gone into a value.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    has_load: bool,
    /// Lanes or turns were joined.
    is_heavy: bool,
    pub has_dot: bool,
}

pub struct Weights(pub SecondaryMap<Value, Weight>);

#[derive(Default)]
pub struct Frontier {
    pub cuts: BTreeSet<Value>,
    pub dots: BTreeSet<Value>,
    pub loads: BTreeSet<Value>,
    /// Whether one of the cuts can only be made by the home kernel.
    pub is_anchored: bool,
}

impl Weights {
    pub fn of(nest: &Nest) -> Weights {
        let (kernel, mut weights) = (&nest.kernel, SecondaryMap::<Value, Weight>::new());
        for value in all_values(kernel) {
            let op = kernel.op(value);
            let joins = |op: &Op| {
                matches!(
                    op,
                    Op::Reduce { .. } | Op::Scan { .. } | Op::Dot { .. } | Op::For { .. } | Op::While { .. }
                )
            };
            let own = Weight {
                has_load: matches!(op, Some(Op::Load(_))),
                is_heavy: op.is_some_and(joins),
                has_dot: matches!(op, Some(Op::Dot { .. })),
            };
            weights[value] =
                nest.sources(value).0.into_iter().map(|it| weights[it]).fold(own, |a, b| Weight {
                    has_load: a.has_load | b.has_load,
                    is_heavy: a.is_heavy | b.is_heavy,
                    has_dot: a.has_dot | b.has_dot,
                });
        }
        Weights(weights)
    }
}

impl Owners<'_> {
    /// Whether only the adjoint's own order of turns gives `value`.
    fn is_anchored(&self, value: Value, term: &Term<'_>) -> bool {
        let nest = self.nest;
        match nest.kernel.op(value) {
            Some(Op::For { body, .. }) => self.adjoint.reversed.contains_key(body),
            Some(_) => nest.is_unrepeatable(value),
            None => nest.carrier(value).is_some() && nest.uses.encloses(nest.home(value), term.region),
        }
    }

    pub(super) fn shape(&self, value: Value) -> Option<Shape> {
        let pool = self.pool.borrow();
        let most = pool.elements().max().unwrap_or(0).saturating_mul(MOST_GROWTH);
        Shape::of(self.nest, value)
            .ok()
            .filter(|shape| shape.elements(&pool) <= most && !self.nest.is_compared(value))
    }

    /// The levels for each of whose turns `order` would compute `value` again.
    fn repeating(&self, value: Value, order: &Order) -> Levels {
        let (nest, own) = (self.nest, &self.nest.of_value(value).levels);
        let depth = order.loops.iter().rposition(|level| own.contains(level)).unwrap_or(0);
        let has_turns = |level: &usize| {
            let level = &nest.levels[*level];
            !level.is_guard() && level.extent().is_none_or(|extent| self.pool.borrow().example(&extent) > 1)
        };
        order
            .grid
            .iter()
            .chain(&order.loops[..depth])
            .copied()
            .filter(|level| !own.contains(level))
            .filter(has_turns)
            .collect()
    }

    /// `None` if `term` cannot be computed in this order, or only at a great cost.
    pub(super) fn frontier(&self, term: &Term<'_>, order: &Order) -> Option<Frontier> {
        let (nest, kernel, mut frontier) = (self.nest, &self.nest.kernel, Frontier::default());
        let has_dots = self.weights.0[term.value].has_dot;
        let access = term.addition.iter().flat_map(|addition| kernel.insts[addition.inst].op.operands());
        let controls = term.levels.iter().flat_map(|&level| nest.levels[level].controls.clone());
        // With each value, whether a dot takes it as it is.
        let mut pending =
            Vec::from_iter(access.chain(controls).chain([term.value]).map(|value| (value, false)));
        let mut seen = HashSet::new();
        while let Some((value, is_operand)) = pending.pop() {
            if !seen.insert((value, is_operand)) {
                continue;
            }
            let (op, weight, home) = (kernel.op(value), self.weights.0[value], nest.home(value));
            let is_narrowed = matches!(op, Some(&Op::Cast(source)) if self.is_anchored(source, term) && kernel.dtype(value).is_narrow_float());
            if self.is_anchored(value, term) || is_narrowed {
                self.shape(value)?;
                frontier.cuts.insert(value);
                frontier.is_anchored = true;
                continue;
            }
            // A stored block holds 0 in its invalid lanes, so what fills those is selected after the load.
            let only_moves = match op {
                Some(&Op::Select { condition, on_true, on_false }) => {
                    [on_true, on_false].iter().any(|&arm| {
                        kernel
                            .constant(arm)
                            .is_some_and(|fill| fill.as_bool() || !self.weights.0[condition].has_load)
                    })
                }
                op => matches!(op, None | Some(Op::View { .. } | Op::Load(_) | Op::Detach(_))),
            };
            let is_own = term.addition.is_none() && value == term.value;
            if !only_moves
                && !is_own
                && nest.uses.encloses(home, term.region)
                && (weight.is_heavy || weight.has_load)
            {
                let repeating = self.repeating(value, order);
                let is_worse =
                    repeating.iter().any(|&level| nest.rungs(home).iter().all(|rung| rung.level != level));
                let is_in_loop = order.loops.iter().any(|level| nest.of_value(value).levels.contains(level));
                let only_converts =
                    matches!(op, Some(&Op::Cast(source)) if matches!(kernel.op(source), Some(Op::Load(_))));
                let is_block = kernel.ty(value).axes.iter().any(|&axis| lanes(kernel, axis) != Some(1));
                // Beside dots, even light work counts: it keeps an operand from going straight to the tensor cores.
                let hinders_dots = has_dots
                    && is_block
                    && is_in_loop
                    && (is_operand || !only_converts)
                    && repeating.iter().any(|&level| nest.levels[level].axis.is_some());
                if weight.is_heavy && is_worse || hinders_dots {
                    if kernel.dtype(value).is_float() && self.shape(value).is_some() {
                        frontier.cuts.insert(value);
                        continue;
                    }
                    (!is_worse || !matches!(op, Some(Op::Dot { .. } | Op::For { .. } | Op::While { .. })))
                        .then_some(())?;
                }
            }
            let (sources, steering) = nest.sources(value);
            frontier.loads.extend(matches!(op, Some(Op::Load(_))).then_some(value));
            if let Some(&Op::Dot { lhs, rhs, acc, .. }) = op {
                frontier.dots.insert(value);
                pending.extend([(lhs, true), (rhs, true), (acc, false)]);
            } else {
                pending.extend(sources.into_iter().map(|source| (source, is_operand && only_moves)));
                pending.extend(
                    steering
                        .into_iter()
                        .flat_map(|level| &nest.levels[level].controls)
                        .map(|&it| (it, false)),
                );
            }
        }
        Some(frontier)
    }
}
