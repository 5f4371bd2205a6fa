//! The conditions under which a lane counts: those of `where` and of masks, and those under which a factor is not 0.

use super::Checker;
use super::edit::UNIT;
use crate::builder::rules::masks::{Mask, shifted};
use crate::{BinaryOp, Combine, DType, Definition, Op, UnaryOp, Value};

/// How many parts a condition is split into.
const MOST_GUARDS: usize = 32;
/// How many instructions are looked through for the `where` that left a lane blank.
const BLANK_SEARCH: u32 = 64;

/// A lane is kept only where `mask` is `truth`.
#[derive(Clone, PartialEq)]
pub(super) struct Guard {
    pub mask: Mask,
    pub truth: bool,
    /// An axis has a valid lane, so its mask says nothing of the other dimensions.
    pub is_of_axis: bool,
}

/// The guards whose dimensions all have a place.
pub(super) fn placed(guards: Vec<Guard>, place: impl Fn(usize) -> Option<usize>) -> Vec<Guard> {
    let moved = |guard: Guard| {
        let dims = guard
            .mask
            .dims
            .iter()
            .map(|&dim| if dim == UNIT { Some(dim) } else { place(dim) })
            .collect::<Option<_>>()?;
        Some(Guard { mask: Mask { dims, ..guard.mask }, ..guard })
    };
    guards.into_iter().filter_map(moved).collect()
}

/// A block is blank wherever one of these fails; `None` if it is blank everywhere.
type Blanks = Option<Vec<Guard>>;

fn either(a: Blanks, b: Blanks) -> Blanks {
    Some([a?, b?].concat())
}

fn both(a: Blanks, b: Blanks) -> Blanks {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.into_iter().filter(|guard| b.contains(guard)).collect()),
        (a, b) => a.or(b),
    }
}

struct Search<'a, 'k> {
    checker: &'a Checker<'k>,
    /// Carried values that are taken to be 0, to show that they stay so.
    assumed: Vec<Value>,
    fuel: u32,
}

impl Checker<'_> {
    /// The parts of "`condition` is `truth`".
    pub(super) fn guards(&self, condition: Value, truth: bool) -> Vec<Guard> {
        let kernel = &*self.editor.kernel;
        let joins = |truth| if truth { BinaryOp::And } else { BinaryOp::Or };
        let mut pending = vec![(Mask::whole(condition, kernel.ty(condition).rank()), truth)];
        let mut guards = Vec::new();
        while let Some((mask, truth)) = pending.pop() {
            let part = |value| Mask { value, dims: mask.dims.clone() };
            let is_of_axis = truth && self.builder.axis_masks.contains(&mask.value);
            match kernel.op(mask.value) {
                Some(Op::View { .. }) => pending.extend(self.editor.shown(&mask).map(|it| (it, truth))),
                Some(&Op::Unary(UnaryOp::Not, a)) => pending.push((part(a), !truth)),
                Some(&Op::Binary(op, a, b))
                    if op == joins(truth) && guards.len() + pending.len() < MOST_GUARDS =>
                {
                    pending.extend([(part(b), truth), (part(a), truth)]);
                }
                Some(Op::Const(number)) if number.as_bool() == truth => {}
                _ => guards.push(Guard { mask, truth, is_of_axis }),
            }
        }
        guards
    }

    /// The guards outside which a `where` or a mask has left `value` 0.
    pub(super) fn nonzero(&self, value: Value) -> Vec<Guard> {
        Search { checker: self, assumed: Vec::new(), fuel: BLANK_SEARCH }
            .blanks(value, 0.0)
            .unwrap_or_default()
    }
}

impl Search<'_, '_> {
    /// `blank` is 0, or else the minus infinity that an exponential turns into 0.
    fn blanks(&mut self, value: Value, blank: f64) -> Blanks {
        use BinaryOp::{Add, Div, Mul, Sub};
        let (checker, kernel, is_zero) = (self.checker, &*self.checker.editor.kernel, blank == 0.0);
        if kernel.constant(value).is_some_and(|it| it.as_float() == blank)
            || is_zero && self.assumed.contains(&value)
        {
            return None;
        }
        let Definition::Result(inst, slot) = kernel.values[value].definition else { return Some(Vec::new()) };
        let Some(fuel) = self.fuel.checked_sub(1) else { return Some(Vec::new()) };
        self.fuel = fuel;
        match kernel.insts[inst].op {
            _ if is_zero && kernel.dtype(value) == DType::Bool => Some(checker.guards(value, true)),
            Op::Select { condition, on_true, on_false } => {
                match (self.blanks(on_true, blank), self.blanks(on_false, blank)) {
                    (kept, None) => either(kept, Some(checker.guards(condition, true))),
                    (None, kept) => either(kept, Some(checker.guards(condition, false))),
                    (a, b) => both(a, b),
                }
            }
            Op::View { source, ref dims } => Some(placed(self.blanks(source, blank)?, |dim| {
                dims.iter().position(|&own| own == Some(dim)).or(Some(UNIT))
            })),
            Op::Cast(a) | Op::Detach(a) | Op::Binary(Div, a, _) => self.blanks(a, blank),
            Op::Binary(Add | Sub | Mul, a, _) if !is_zero => self.blanks(a, blank),
            _ if !is_zero => Some(Vec::new()),
            Op::Unary(UnaryOp::Exp | UnaryOp::Exp2, a) => self.blanks(a, f64::NEG_INFINITY),
            Op::Binary(Mul, a, b) => either(self.blanks(a, blank), self.blanks(b, blank)),
            Op::Binary(Add | Sub, a, b) => both(self.blanks(a, blank), self.blanks(b, blank)),
            Op::Load(ref access) => Some(access.mask.map_or(Vec::new(), |mask| checker.guards(mask, true))),
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(_) } => {
                Some(placed(self.blanks(inputs[0], blank)?, |own| (own != dim).then(|| shifted(own, &[dim]))))
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let rank = kernel.ty(value).rank();
                let [rows, columns] = [(lhs, rank - 1), (rhs, rank - 2)].map(|(operand, inner)| {
                    Some(placed(self.blanks(operand, blank)?, |dim| (dim != inner).then_some(dim)))
                });
                both(either(rows, columns), self.blanks(acc, blank))
            }
            Op::For { ref inits, body, .. } => {
                self.assumed.push(kernel.regions[body].params[slot + 1]);
                let mut guards = both(
                    self.blanks(inits[slot], blank),
                    self.blanks(kernel.regions[body].yields[slot], blank),
                )?;
                guards.retain(|guard| checker.editor.after[guard.mask.value] <= checker.editor.before[inst]);
                Some(guards)
            }
            _ => Some(Vec::new()),
        }
    }
}
