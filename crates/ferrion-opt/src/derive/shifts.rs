//! Proves that a maximum is only a shift, as in a softmax: what the kernel writes would be the same if any other
//! number stood in its place. Its gradient is then 0, and need not find the lane that it came from.
//!
//! Add `d` to the maximum, and follow how each later value changes.

use super::activity::Marked;
use super::emit::lanes;
use crate::analysis::Rescaling;
use ferrion_ir::{BinaryOp, Combine, DType, Kernel, Number, Op, Region, UnaryOp, Value};
use std::collections::HashMap;
use std::f64::consts::LN_2;

/// `number * factor * d`, where the block's dimensions walk these of `d`.
#[derive(Clone)]
struct Rate {
    number: f64,
    factor: Option<Value>,
    dims: Vec<Option<usize>>,
}

#[derive(Clone)]
enum Change {
    None,
    /// It is 0, which any factor leaves so.
    Zero,
    /// It gains the rate.
    Shift(Rate),
    /// It is multiplied by `exp` of the rate.
    Scale(Rate),
    Unknown,
}

struct Walk<'a> {
    kernel: &'a Kernel,
    /// The values through which no gradient passes.
    idle: &'a Marked,
    given: HashMap<Value, Change>,
    found: HashMap<Value, Change>,
    /// Kernels write `log2(e)` with nine digits.
    tolerance: f64,
}

/// `sums` are divided by the exponential of `maximum`.
pub fn is_shift(kernel: &Kernel, idle: &Marked, maximum: Value, sums: &[(Value, &Rescaling)]) -> bool {
    let is_walked = |value: Value, dim: usize| lanes(kernel, kernel.ty(value).axes[dim]) != Some(1);
    let dims =
        Vec::from_iter((0..kernel.ty(maximum).rank()).map(|dim| is_walked(maximum, dim).then_some(dim)));
    let mut given =
        HashMap::from([(maximum, Change::Shift(Rate { number: 1.0, factor: None, dims: dims.clone() }))]);
    for &(sum, it) in sums {
        let dims = it.dims.iter().map(|dim| dims[(*dim)?]).collect();
        given.insert(sum, Change::Scale(Rate { number: -it.rate, factor: it.factor, dims }));
    }
    let tolerance = if kernel.dtype(maximum) == DType::F64 { 1e-14 } else { 3e-7 };
    Walk { kernel, idle, given, found: HashMap::new(), tolerance }.region(kernel.body)
}

impl Change {
    fn is_fixed(&self) -> bool {
        matches!(self, Change::None | Change::Zero)
    }

    fn map(self, change: impl FnOnce(Rate) -> Option<Rate>) -> Change {
        match self {
            Change::Shift(rate) => change(rate).map_or(Change::Unknown, Change::Shift),
            Change::Scale(rate) => change(rate).map_or(Change::Unknown, Change::Scale),
            other => other,
        }
    }

    fn times(self, number: f64) -> Change {
        self.map(|rate| Some(Rate { number: rate.number * number, ..rate }))
    }

    /// In a block whose dimension `d` was this one's `dims[d]`. Lanes with different shifts must not meet.
    fn moved(self, dims: impl Iterator<Item = Option<usize>>) -> Change {
        self.map(|rate| {
            let dims = Vec::from_iter(dims.map(|dim| rate.dims[dim?]));
            (dims.iter().flatten().count() == rate.dims.iter().flatten().count())
                .then_some(Rate { dims, ..rate })
        })
    }
}

impl Walk<'_> {
    fn get(&self, value: Value) -> Change {
        match self.given.get(&value).or(self.found.get(&value)) {
            Some(change) => change.clone(),
            None if self.number(value) == Some(0.0) => Change::Zero,
            None => Change::None,
        }
    }

    fn number(&self, value: Value) -> Option<f64> {
        self.kernel.constant(value).map(Number::as_float)
    }

    fn sum(&self, a: Rate, b: Rate, kind: fn(Rate) -> Change) -> Change {
        let number = a.number + b.number;
        match () {
            _ if (a.factor, &a.dims) != (b.factor, &b.dims) => Change::Unknown,
            _ if number.abs() <= self.tolerance * a.number.abs() => Change::None,
            _ => kind(Rate { number, ..a }),
        }
    }

    /// One of the two.
    fn either(&self, a: Change, b: Change) -> Change {
        use Change::*;
        match (a.clone(), b.clone().times(-1.0)) {
            (Zero, None | Zero | Scale(_)) => b,
            (None | Scale(_), Zero) | (None, None) => a,
            (Shift(x), Shift(y)) | (Scale(x), Scale(y))
                if self.sum(x.clone(), y.clone(), Shift).is_fixed() =>
            {
                a
            }
            _ => Unknown,
        }
    }

    fn add(&self, a: Change, b: Change) -> Change {
        use Change::*;
        match (a, b) {
            (Shift(a), Shift(b)) => self.sum(a, b, Shift),
            (shift @ Shift(_), None | Zero) | (None | Zero, shift @ Shift(_)) => shift,
            (a, b) => self.either(a, b),
        }
    }

    fn multiply(&self, a: Change, b: Change) -> Change {
        use Change::*;
        match (a, b) {
            (Zero, _) | (_, Zero) => Zero,
            (Scale(a), Scale(b)) => self.sum(a, b, Scale),
            (own @ (None | Scale(_)), None) | (None, own @ Scale(_)) => own,
            _ => Unknown,
        }
    }

    /// A shift times a constant or a scalar.
    fn stretched(&self, shift: Value, by: Value) -> Option<Change> {
        let Change::Shift(rate) = self.get(shift) else { return None };
        if let Some(number) = self.number(by) {
            return Some(Change::Shift(rate).times(number));
        }
        let scalar = if let Some(&Op::View { source, .. }) = self.kernel.op(by) { source } else { by };
        let is_factor =
            self.kernel.ty(scalar).rank() == 0 && rate.factor.is_none() && self.get(by).is_fixed();
        is_factor.then_some(Change::Shift(Rate { factor: Some(scalar), ..rate }))
    }

    /// Whether `condition` finds the rows that have seen no lane, by their maximum or by their sum.
    fn is_guard(&self, condition: Value) -> bool {
        match self.kernel.op(condition) {
            Some(&(Op::View { source, .. } | Op::Unary(UnaryOp::Not, source))) => self.is_guard(source),
            Some(&Op::Compare(_, tested, limit)) => match self.kernel.op(tested) {
                Some(&Op::Unary(UnaryOp::Abs, tested)) => self.is_extreme(tested, limit),
                _ => self.is_extreme(tested, limit),
            },
            _ => false,
        }
    }

    /// Whether the constant `number` is one that no change moves `value` to or from.
    fn is_extreme(&self, value: Value, number: Value) -> bool {
        match self.get(value) {
            Change::Shift(_) => self.number(number).is_some_and(f64::is_infinite),
            Change::Scale(_) => self.number(number) == Some(0.0),
            _ => false,
        }
    }

    fn change(&self, op: &Op, rank: usize) -> Change {
        use {BinaryOp as B, Change::*, UnaryOp as U};
        let negated = |change: Change| if let Shift(_) = change { change.times(-1.0) } else { change };
        match *op {
            Op::Cast(a) => self.get(a),
            Op::View { source, ref dims } => self.get(source).moved(dims.iter().copied()),
            Op::Unary(op, a) => match (op, self.get(a)) {
                (U::Neg, change) => negated(change),
                (U::Exp, Shift(rate)) => Scale(rate),
                (U::Exp2, Shift(rate)) => Scale(rate).times(LN_2),
                (U::Log, Scale(rate)) => Shift(rate),
                (U::Log2, Scale(rate)) => Shift(rate).times(LN_2.recip()),
                _ => Unknown,
            },
            Op::Binary(B::Add, a, b) => self.add(self.get(a), self.get(b)),
            Op::Binary(B::Sub, a, b) => self.add(self.get(a), negated(self.get(b))),
            Op::Binary(B::Mul, a, b) => self
                .stretched(a, b)
                .or(self.stretched(b, a))
                .unwrap_or(self.multiply(self.get(a), self.get(b))),
            Op::Binary(B::Div, a, b) => match (self.get(a), self.number(b)) {
                (shift @ Shift(_), Some(number)) => shift.times(number.recip()),
                (change, _) => self.multiply(change, self.get(b).times(-1.0)),
            },
            Op::Binary(B::Max | B::Min, a, b) => self.either(self.get(a), self.get(b)),
            Op::Select { condition, on_true, on_false } => {
                let is_fill = |kept, fill| {
                    self.is_extreme(kept, fill) || self.number(fill).is_some() && self.is_guard(condition)
                };
                let kept = [(on_true, on_false), (on_false, on_true)]
                    .into_iter()
                    .find(|&(kept, fill)| is_fill(kept, fill));
                kept.map_or_else(
                    || self.either(self.get(on_true), self.get(on_false)),
                    |(kept, _)| self.get(kept),
                )
            }
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(op) } => match (op, self.get(inputs[0])) {
                (B::Add, change @ Scale(_)) | (B::Max | B::Min, change) => {
                    change.moved((0..=rank).filter(|&own| own != dim).map(Some))
                }
                _ => Unknown,
            },
            Op::Dot { lhs, rhs, acc, .. } => {
                let side = |value: Value, inner| {
                    self.get(value).moved((0..rank).map(|dim| (dim != inner).then_some(dim)))
                };
                self.add(self.get(acc), self.multiply(side(lhs, rank - 1), side(rhs, rank - 2)))
            }
            _ => Unknown,
        }
    }

    /// Says whether nothing that the region writes changes.
    fn region(&mut self, region: Region) -> bool {
        let kernel = self.kernel;
        for data in kernel.regions[region].insts.iter().map(|&inst| &kernel.insts[inst]) {
            let yields = |walk: &Self, region: Region| {
                Vec::from_iter(kernel.regions[region].yields.iter().map(|&it| walk.get(it)))
            };
            let changes = match data.op {
                Op::Store(_, value) | Op::Atomic { value, .. } if !self.get(value).is_fixed() => {
                    return false;
                }
                Op::If { then, otherwise, .. } => {
                    if !(self.region(then) && self.region(otherwise)) {
                        return false;
                    }
                    yields(self, then)
                        .into_iter()
                        .zip(yields(self, otherwise))
                        .map(|(a, b)| self.either(a, b))
                        .collect()
                }
                Op::For { ref inits, body, .. } | Op::While { ref inits, body, .. } => {
                    let params = &kernel.regions[body].params;
                    let mut state = Vec::from_iter(inits.iter().map(|&init| self.get(init)));
                    loop {
                        self.found
                            .extend(params[params.len() - inits.len()..].iter().copied().zip(state.clone()));
                        if !self.region(body) {
                            return false;
                        }
                        let next = Vec::from_iter(
                            state.iter().zip(yields(self, body)).map(|(a, b)| self.either(a.clone(), b)),
                        );
                        let is_settled = next
                            .iter()
                            .map(std::mem::discriminant)
                            .eq(state.iter().map(std::mem::discriminant));
                        state = next;
                        if is_settled {
                            break state;
                        }
                    }
                }
                Op::Reduce { combine: Combine::Region(inner), .. }
                | Op::Scan { combine: Combine::Region(inner), .. } => {
                    let insts = kernel.walk(inner).into_iter().map(|inst| &kernel.insts[inst].op);
                    let mut read = insts.chain([&data.op]).flat_map(Op::operands);
                    vec![
                        if read.all(|it| self.get(it).is_fixed()) { Change::None } else { Change::Unknown };
                        data.results.len()
                    ]
                }
                ref op => {
                    let stops = matches!(op, Op::Compare(..) | Op::Detach(_));
                    let is_fixed = stops || op.operands().into_iter().all(|it| self.get(it).is_fixed());
                    let change = |&result: &Value| match op {
                        Op::View { source, .. } | Op::Cast(source) if is_fixed => self.get(*source),
                        _ if is_fixed => Change::None,
                        _ => self.change(op, kernel.ty(result).rank()),
                    };
                    data.results.iter().map(change).collect()
                }
            };
            for (&result, change) in data.results.iter().zip(changes) {
                match change {
                    _ if self.idle[result] => _ = self.found.remove(&result),
                    Change::None if self.number(result).is_some() => {}
                    change => _ = self.found.insert(result, change),
                }
            }
        }
        true
    }
}
