//! How the values that a loop carries merge.
//!
//! Cut a loop's turns into two ranges, and run the second from identities instead of the first one's results.
//! A [`Merge`] says how the two final states `a` and `b` give that of the whole loop. In
//!
//! ```text
//! higher = max(peak, scores.amax(1))
//! total = total * exp(peak - higher) + exp(scores - higher[:, None]).sum(1)
//! peak = higher
//! ```
//!
//! `peak` is a [`Merge::Fold`] by `Max`, and `total` is [`Merge::Rescaled`] by it. Roundings are ignored.

mod forms;

use super::Uses;
use ferrion_ir::{BinaryOp, CompareOp, Inst, InstData, Kernel, Op, Region, SecondaryMap, Value};
use forms::{Form, Forms};

/// A *term* is a value that reads nothing that the loop carries.
#[derive(Clone, Debug, PartialEq)]
pub enum Merge {
    /// Each turn joins terms to it by an operation that commutes: `Add`, `Mul`, `Min`, `Max`, `And`, `Or` or
    /// `Xor`. It merges as `a op b`, in any order, and [`ferrion_ir::Number::identity`] starts it.
    Fold(BinaryOp),
    /// It takes a term whenever the carried value `extremum` improves, as the position of a maximum does. It
    /// merges as `b` where `b`'s extremum `wins` against `a`'s, and else as `a`.
    Payload {
        extremum: usize,
        wins: CompareOp,
    },
    /// A sum that is kept divided by `exp(rate * m)`, where `m` is a carried extremum. With `m` merged, it is
    /// `a * exp(rate * (a.m - m)) + b * exp(rate * (b.m - m))`. It starts at 0.
    Rescaled(Rescaling),
    /// `c = A * c + b` in each lane, for terms `A` and `b`. It merges as `product of b's A * a + b`.
    Linear,
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rescaling {
    /// Which carried value is `m`.
    pub extremum: usize,
    /// `ln 2` where the loop uses `exp2`.
    pub rate: f64,
    /// A scalar from outside the loop that multiplies `rate`.
    pub factor: Option<Value>,
    /// The [`Op::View`] that gives `m` the axes of the sum.
    pub dims: Vec<Option<usize>>,
}

#[derive(Clone, Debug)]
pub struct Merges {
    /// One for each carried value.
    pub carried: Vec<Merge>,
    /// Whether an effect in the loop depends on a carried value, which makes the loop a scan.
    pub is_watched: bool,
}

impl Merges {
    /// `around` is an [`Op::For`]. The cost is the size of its body times the number of carried values.
    pub fn of(kernel: &Kernel, uses: &Uses, around: Inst) -> Merges {
        let Op::For { body, .. } = kernel.insts[around].op else { panic!("only a `for` has turns") };
        let state = State::of(kernel, uses, body);
        let slots = 0..state.params.len();
        let mut carried = Vec::from_iter(slots.clone().map(|slot| match Forms::of(&state, slot, None) {
            Form::Own(op) => op.map_or(Merge::Linear, Merge::Fold),
            Form::Linear | Form::Term => Merge::Linear,
            _ => Merge::None,
        }));
        for extremum in slots.clone() {
            let Merge::Fold(BinaryOp::Max | BinaryOp::Min) = carried[extremum] else { continue };
            for slot in slots.clone() {
                if carried[slot] == Merge::None {
                    let rescaled = || Forms::of(&state, slot, Some(extremum)).rescaling(extremum);
                    let merge = state.payload(slot, extremum).or_else(|| rescaled().map(Merge::Rescaled));
                    carried[slot] = merge.unwrap_or(Merge::None);
                }
            }
        }
        Merges { carried, is_watched: state.is_watched }
    }
}

/// A loop's body, and what in it depends on the carried values.
struct State<'a> {
    kernel: &'a Kernel,
    uses: &'a Uses,
    body: Region,
    params: &'a [Value],
    yields: &'a [Value],
    reads: SecondaryMap<Value, bool>,
    is_watched: bool,
}

impl<'a> State<'a> {
    fn of(kernel: &'a Kernel, uses: &'a Uses, body: Region) -> Self {
        let (params, yields) = (&kernel.regions[body].params[1..], &kernel.regions[body].yields[..]);
        let (mut reads, mut is_watched, mut pending) = (SecondaryMap::new(), false, params.to_vec());
        while let Some(value) = pending.pop() {
            if std::mem::replace(&mut reads[value], true) {
                continue;
            }
            // What steers a loop or a branch reaches all that it does.
            let mut steered = Vec::new();
            for &user in uses.users(value) {
                match &kernel.insts[user].op {
                    Op::For { begin, end, step, inits, .. } if ![begin, end, step].contains(&&value) => {
                        let slots = (0..inits.len()).filter(|&slot| inits[slot] == value);
                        slots.for_each(|slot| pending.extend(slot_values(kernel, user, slot)));
                    }
                    _ => steered.push(user),
                }
            }
            for &(region, slot) in uses.yields(value).iter().filter(|&&(region, _)| region != body) {
                let owner = uses.owner(region).expect("the kernel's body yields nothing");
                match kernel.insts[owner].op {
                    Op::For { .. } | Op::If { .. } => pending.extend(slot_values(kernel, owner, slot)),
                    _ => steered.push(owner),
                }
            }
            for inst in steered {
                let InstData { op, results, .. } = &kernel.insts[inst];
                let mut inside = op.regions().into_iter().flat_map(|region| kernel.walk(region));
                is_watched |= op.has_effect() || inside.any(|inner| kernel.insts[inner].op.has_effect());
                pending.extend(results);
            }
        }
        State { kernel, uses, body, params, yields, reads, is_watched }
    }

    /// A [`replacement`] by terms.
    fn replacement(&self, value: Value, carried: Value, kept: Value) -> Option<(Value, Value, CompareOp)> {
        replacement(self.kernel, value, carried, kept).filter(|it| !self.reads[it.0] && !self.reads[it.1])
    }

    fn payload(&self, slot: usize, extremum: usize) -> Option<Merge> {
        let (best, next) = (self.params[extremum], self.yields[extremum]);
        let (term, _, wins) = self.replacement(self.yields[slot], best, self.params[slot])?;
        let improves = match *self.kernel.op(next)? {
            Op::Binary(op, a, b) => op == extremum_of(wins) && [[best, term], [term, best]].contains(&[a, b]),
            _ => self.replacement(next, best, best).is_some_and(|(compared, taken, op)| {
                [compared, taken] == [term; 2] && extremum_of(op) == extremum_of(wins)
            }),
        };
        improves.then_some(Merge::Payload { extremum, wins })
    }
}

/// The result of a loop or a branch at `slot`, and the loop's parameter for it.
fn slot_values(kernel: &Kernel, inst: Inst, slot: usize) -> Vec<Value> {
    let result = kernel.insts[inst].results[slot];
    match kernel.insts[inst].op {
        Op::For { body, .. } => vec![result, kernel.regions[body].params[slot + 1]],
        _ => vec![result],
    }
}

/// For `where(term > carried, taken, kept)` in any spelling: the term, what is taken, and the comparison of the
/// term with `carried` under which it is.
pub fn replacement(
    kernel: &Kernel,
    value: Value,
    carried: Value,
    kept: Value,
) -> Option<(Value, Value, CompareOp)> {
    use CompareOp::{Ge, Gt, Le, Lt};
    let &Op::Select { condition, on_true, on_false } = kernel.op(value)? else { return None };
    let &Op::Compare(op, a, b) = kernel.op(condition)? else { return None };
    let at = [Lt, Le, Gt, Ge].iter().position(|&own| own == op)?;
    let (term, at) = if b == carried { (a, at) } else { (a == carried).then_some((b, at ^ 2))? };
    let (taken, at) =
        if on_false == kept { (on_true, at) } else { (on_true == kept).then_some((on_false, at ^ 3))? };
    Some((term, taken, [Lt, Le, Gt, Ge][at]))
}

pub fn extremum_of(wins: CompareOp) -> BinaryOp {
    if matches!(wins, CompareOp::Gt | CompareOp::Ge) { BinaryOp::Max } else { BinaryOp::Min }
}
