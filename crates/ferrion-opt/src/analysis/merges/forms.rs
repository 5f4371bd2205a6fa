//! Each value of a loop's body as a function of one carried value, and perhaps of one carried extremum.

use super::{Rescaling, State, extremum_of};
use ferrion_ir::{
    Axis, BinaryOp, Combine, CompareOp, Inst, Kernel, Number, Op, Region, SymbolDef, UnaryOp, Value,
};
use std::collections::HashMap;

/// `(old * m + new * m') * factor`, where `m` is the extremum before the turn and `m'` after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Exponent {
    old: f64,
    new: f64,
    factor: Option<Value>,
    /// For each dimension of the block, the extremum's that it walks.
    dims: Vec<Option<usize>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    Term,
    /// The carried value, joined with terms by this operation.
    Own(Option<BinaryOp>),
    /// A term times the carried value, plus a term.
    Linear,
    /// The exponent, plus a term unless it is `bare`.
    Shift {
        exponent: Exponent,
        bare: bool,
    },
    /// `exp` of the exponent, times a term unless it is `bare`.
    Weight {
        exponent: Exponent,
        bare: bool,
    },
    /// The carried value times `exp(own)`, plus a term times `exp(rest)`.
    Scaled {
        own: Exponent,
        rest: Option<Exponent>,
    },
    Other,
}

impl Exponent {
    fn times(&self, number: f64) -> Exponent {
        Exponent { old: self.old * number, new: self.new * number, ..self.clone() }
    }

    fn plus(&self, other: &Exponent) -> Option<Exponent> {
        let sum = Exponent { old: self.old + other.old, new: self.new + other.new, ..self.clone() };
        (self.factor == other.factor && self.dims == other.dims).then_some(sum)
    }

    /// In a block whose dimension `d` was this one's `dims[d]`. Lanes of the extremum must not be mixed.
    fn moved(&self, dims: &[Option<usize>]) -> Option<Exponent> {
        let dims = Vec::from_iter(dims.iter().map(|dim| dim.and_then(|dim| self.dims[dim])));
        let is_whole = dims.iter().flatten().count() == self.dims.iter().flatten().count();
        is_whole.then(|| Exponent { dims, ..self.clone() })
    }
}

impl Form {
    /// What the yield of a rescaled sum says of it.
    pub fn rescaling(self, extremum: usize) -> Option<Rescaling> {
        let Form::Scaled { own, rest } = self else { return None };
        let telescopes =
            own.old == -own.new && rest.is_none_or(|rest| rest == Exponent { old: 0.0, ..own.clone() });
        telescopes.then_some(Rescaling { extremum, rate: own.old, factor: own.factor, dims: own.dims })
    }

    fn is_linear(&self) -> bool {
        matches!(self, Form::Term | Form::Linear | Form::Own(None | Some(BinaryOp::Add | BinaryOp::Mul)))
    }

    fn moved(self, dims: &[Option<usize>]) -> Option<Form> {
        Some(match self {
            Form::Shift { exponent, bare } => Form::Shift { exponent: exponent.moved(dims)?, bare },
            Form::Weight { exponent, bare } => Form::Weight { exponent: exponent.moved(dims)?, bare },
            Form::Scaled { own, rest: None } => Form::Scaled { own: own.moved(dims)?, rest: None },
            Form::Scaled { own, rest: Some(rest) } => {
                Form::Scaled { own: own.moved(dims)?, rest: Some(rest.moved(dims)?) }
            }
            form => form,
        })
    }

    /// A weight, times a term and summed over the dimensions that `dims` leaves out.
    fn summed(self, dims: &[Option<usize>]) -> Option<Form> {
        let Form::Weight { exponent, .. } = self else { return None };
        Some(Form::Weight { exponent: exponent.moved(dims)?, bare: false })
    }

    /// One of the two, as a term chooses.
    fn either(self, other: Form) -> Option<Form> {
        match (self, other) {
            (Form::Own(a), Form::Own(b)) if a.is_none() || b.is_none() || a == b => Some(Form::Own(a.or(b))),
            (a, b) => (a.is_linear() && b.is_linear()).then_some(Form::Linear),
        }
    }

    /// For an operation that commutes.
    fn joined(self, op: BinaryOp, other: Form) -> Option<Form> {
        self.clone().joined_in_order(op, other.clone()).or_else(|| other.joined_in_order(op, self))
    }

    fn joined_in_order(self, op: BinaryOp, other: Form) -> Option<Form> {
        use BinaryOp::{Add, Mul};
        use Form::*;
        Some(match (op, self, other) {
            (_, Term, Term) => Term,
            (_, Own(own), Term) if own.is_none_or(|own| own == op) => Own(Some(op)),
            (Add, a, b) if a != Term && a.is_linear() && b.is_linear() => Linear,
            (Mul, a, Term) if a.is_linear() => Linear,
            (Add, Shift { exponent, .. }, Term) => Shift { exponent, bare: false },
            (Mul, Weight { exponent, .. }, Term) => Weight { exponent, bare: false },
            (Add, Shift { exponent: a, bare }, Shift { exponent: b, bare: also }) => {
                Shift { exponent: a.plus(&b)?, bare: bare && also }
            }
            (Mul, Weight { exponent: a, bare }, Weight { exponent: b, bare: also }) => {
                Weight { exponent: a.plus(&b)?, bare: bare && also }
            }
            (Add, Weight { exponent: a, .. }, Weight { exponent: b, .. }) if a == b => {
                Weight { exponent: a, bare: false }
            }
            (Mul, Own(None), Weight { exponent, bare: true }) => Scaled { own: exponent, rest: None },
            (Add, Scaled { own, rest }, Weight { exponent, .. })
                if rest.as_ref().is_none_or(|rest| *rest == exponent) =>
            {
                Scaled { own, rest: Some(exponent) }
            }
            _ => return None,
        })
    }

    fn negated(self) -> Option<Form> {
        match self {
            Form::Shift { exponent, bare } => Some(Form::Shift { exponent: exponent.times(-1.0), bare }),
            Form::Own(_) => self.is_linear().then_some(Form::Linear),
            form => form.joined(BinaryOp::Mul, Form::Term),
        }
    }
}

pub struct Forms<'a> {
    state: &'a State<'a>,
    known: HashMap<Value, Form>,
    /// For a linear form, the dimensions along which it repeats the carried value, as bits. A scan adds its
    /// carry to a whole chunk, and takes the next one from the last lane.
    repeats: HashMap<Value, u32>,
}

impl<'a> Forms<'a> {
    /// The form of what the body yields for `slot`.
    pub fn of(state: &'a State<'a>, slot: usize, extremum: Option<usize>) -> Form {
        let mut known = HashMap::from([(state.params[slot], Form::Own(None))]);
        if let Some(extremum) = extremum {
            let axes = &state.kernel.ty(state.params[extremum]).axes;
            let dims =
                Vec::from_iter((0..axes.len()).map(|dim| (!is_unit(state.kernel, axes[dim])).then_some(dim)));
            for (value, old, new) in [(state.params[extremum], 1.0, 0.0), (state.yields[extremum], 0.0, 1.0)]
            {
                let exponent = Exponent { old, new, factor: None, dims: dims.clone() };
                known.insert(value, Form::Shift { exponent, bare: true });
            }
        }
        let mut forms = Forms { state, known, repeats: HashMap::new() };
        forms.visit(state.body);
        forms.get(state.yields[slot])
    }

    fn get(&self, value: Value) -> Form {
        if self.state.reads[value] {
            self.known.get(&value).cloned().unwrap_or(Form::Other)
        } else {
            Form::Term
        }
    }

    fn visit(&mut self, region: Region) {
        let kernel = self.state.kernel;
        for &inst in &kernel.regions[region].insts {
            let yielded =
                |forms: &Self, region: Region, slot: usize| forms.get(kernel.regions[region].yields[slot]);
            let results = &kernel.insts[inst].results;
            if !results.iter().any(|&result| self.state.reads[result]) {
                continue;
            }
            let forms = match kernel.insts[inst].op {
                Op::If { condition, then, otherwise } if !self.state.reads[condition] => {
                    self.visit(then);
                    self.visit(otherwise);
                    let arms = |slot| yielded(self, then, slot).either(yielded(self, otherwise, slot));
                    (0..results.len()).map(arms).collect()
                }
                Op::For { begin, end, step, ref inits, body }
                    if ![begin, end, step].iter().any(|&bound| self.state.reads[bound]) =>
                {
                    // Only one slot may hold the carried value, so that no turn can pass it to another.
                    let Some(held) = inits.iter().position(|&init| matches!(self.get(init), Form::Own(_)))
                    else {
                        continue;
                    };
                    self.known.insert(kernel.regions[body].params[held + 1], self.get(inits[held]));
                    self.visit(body);
                    let last = yielded(self, body, held).either(self.get(inits[held]));
                    (0..results.len()).map(|slot| last.clone().filter(|_| slot == held)).collect()
                }
                _ => {
                    let repeats = self.repeats(inst);
                    self.repeats.extend(repeats.map(|dims| (results[0], dims)));
                    vec![repeats.and_then(|_| self.form(inst))]
                }
            };
            for (&result, form) in results.iter().zip(forms) {
                self.known.entry(result).or_insert(form.unwrap_or(Form::Other));
            }
        }
    }

    /// `None` if `inst` mixes lanes of the carried value.
    fn repeats(&self, inst: Inst) -> Option<u32> {
        let (kernel, data) = (self.state.kernel, &self.state.kernel.insts[inst]);
        let own =
            data.op.operands().into_iter().filter(|&it| matches!(self.get(it), Form::Own(_) | Form::Linear));
        let mut all = own.map(|operand| self.repeats.get(&operand).copied().unwrap_or(0));
        let Some(dims) = all.next() else { return Some(0) };
        let axes = &kernel.ty(data.results[0]).axes;
        let repeats = |dim: usize| dims >> dim & 1 == 1;
        match data.op {
            Op::View { dims: ref sources, .. } => {
                let is_new = |dim: usize| sources[dim].map_or(!is_unit(kernel, axes[dim]), repeats);
                Some((0..axes.len()).map(|dim| u32::from(is_new(dim)) << dim).sum())
            }
            Op::Gather { dim, .. } => {
                (repeats(dim) && is_unit(kernel, axes[dim])).then_some(dims & !(1 << dim))
            }
            Op::Reduce { dim, .. } => {
                repeats(dim).then_some(dims & ((1 << dim) - 1) | dims >> (dim + 1) << dim)
            }
            Op::Reshape(_) => (dims == 0).then_some(0),
            _ => all.all(|other| other == dims).then_some(dims),
        }
    }

    fn form(&self, inst: Inst) -> Option<Form> {
        use BinaryOp::{Add, Div, Mul, Sub};
        let (kernel, result) = (self.state.kernel, self.state.kernel.insts[inst].results[0]);
        let ty = kernel.ty(result);
        match kernel.insts[inst].op {
            Op::Cast(a) => {
                let from = kernel.dtype(a);
                let is_exact = from.is_int() && ty.dtype.is_int() && from.bytes() < ty.dtype.bytes();
                (from.is_float() && ty.dtype.is_float() || is_exact).then(|| self.get(a))
            }
            Op::View { source, ref dims } => {
                let form = self.get(source).moved(dims)?;
                let is_admitted = match form {
                    Form::Shift { .. } | Form::Weight { .. } => return Some(form),
                    Form::Own(_) | Form::Linear => true,
                    _ => dims.iter().zip(&ty.axes).all(|(dim, &axis)| dim.is_some() || is_unit(kernel, axis)),
                };
                (is_admitted && dims.iter().flatten().is_sorted()).then_some(form)
            }
            Op::Gather { source, index, .. } if !self.state.reads[index] => {
                Some(self.get(source)).filter(|form| matches!(form, Form::Own(_) | Form::Linear))
            }
            Op::Reduce { ref inputs, combine: Combine::Binary(Add), .. }
                if self.get(inputs[0]).is_linear() =>
            {
                Some(Form::Linear)
            }
            Op::Reshape(a) => Some(self.get(a)).filter(|form| matches!(form, Form::Own(_) | Form::Linear)),
            Op::Unary(UnaryOp::Neg, a) => self.get(a).negated(),
            Op::Unary(op @ (UnaryOp::Exp | UnaryOp::Exp2), a) => {
                let Form::Shift { exponent, bare } = self.get(a) else { return None };
                let rate = if op == UnaryOp::Exp { 1.0 } else { std::f64::consts::LN_2 };
                Some(Form::Weight { exponent: exponent.times(rate), bare })
            }
            Op::Binary(Sub, a, b) => self.get(a).joined(Add, self.get(b).negated()?),
            Op::Binary(Div, a, b) if ty.dtype.is_float() && !self.state.reads[b] => {
                let number = kernel.constant(b).map(|number| number.as_float().recip());
                self.scaled_shift(a, number, None).or_else(|| self.get(a).joined(Mul, Form::Term))
            }
            Op::Binary(Mul, a, b) => {
                let scaled =
                    |a, b| self.scaled_shift(a, kernel.constant(b).map(Number::as_float), self.scalar(b));
                scaled(a, b).or_else(|| scaled(b, a)).or_else(|| self.get(a).joined(Mul, self.get(b)))
            }
            Op::Binary(op, a, b) => Number::identity(op, ty.dtype).and(self.get(a).joined(op, self.get(b))),
            Op::Select { condition, on_true, on_false } => {
                self.choice(result, condition, [on_true, on_false])
            }
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(Add) } => {
                self.get(inputs[0]).summed(&Vec::from_iter((0..=ty.rank()).filter(|&at| at != dim).map(Some)))
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let without = |inner| Vec::from_iter((0..ty.rank()).map(|dim| (dim != inner).then_some(dim)));
                let product = match (self.get(lhs), self.get(rhs)) {
                    (Form::Term, Form::Term) => Form::Term,
                    (weight, Form::Term) => weight.summed(&without(ty.rank() - 1))?,
                    (Form::Term, weight) => weight.summed(&without(ty.rank() - 2))?,
                    _ => return None,
                };
                let starts_at_zero = kernel.constant(acc).is_some_and(|start| !start.as_bool());
                if starts_at_zero { Some(product) } else { self.get(acc).joined(Add, product) }
            }
            _ => None,
        }
    }

    /// The scalar from outside the loop that fills `value`.
    fn scalar(&self, value: Value) -> Option<Value> {
        let State { kernel, uses, body, .. } = *self.state;
        let scalar = if let Op::View { source, .. } = *kernel.op(value)? { source } else { value };
        (kernel.ty(scalar).rank() == 0 && !uses.encloses(body, uses.home(kernel, scalar))).then_some(scalar)
    }

    fn scaled_shift(&self, value: Value, number: Option<f64>, scalar: Option<Value>) -> Option<Form> {
        let Form::Shift { exponent, bare } = self.get(value) else { return None };
        let exponent = match number {
            Some(number) => exponent.times(number),
            None => Exponent { factor: Some(scalar.filter(|_| exponent.factor.is_none())?), ..exponent },
        };
        Some(Form::Shift { exponent, bare })
    }

    fn choice(&self, result: Value, condition: Value, arms: [Value; 2]) -> Option<Form> {
        let kernel = self.state.kernel;
        let number = |value: Value| kernel.constant(value).map(Number::as_float);
        if !self.state.reads[condition] {
            let masked = |[kept, fill]: [Value; 2]| match (self.get(kept), number(fill)?) {
                (Form::Weight { exponent, .. }, 0.0) => Some(Form::Weight { exponent, bare: false }),
                (Form::Shift { exponent, .. }, f64::NEG_INFINITY) => {
                    Some(Form::Shift { exponent, bare: false })
                }
                _ => None,
            };
            let either = || self.get(arms[0]).either(self.get(arms[1]));
            return masked(arms).or_else(|| masked([arms[1], arms[0]])).or_else(either);
        }
        if let Some(&own) = arms.iter().find(|&&arm| self.get(arm) == Form::Own(None)) {
            let (term, taken, wins) = self.state.replacement(result, own, own)?;
            return (term == taken).then_some(Form::Own(Some(extremum_of(wins))));
        }
        // A guard such as `where(m == -inf, 0, m)` changes nothing once the extremum has seen a number.
        let &Op::Compare(op, tested, limit) = kernel.op(condition)? else { return None };
        let [kept, fill] = match op {
            CompareOp::Eq => [arms[1], arms[0]],
            CompareOp::Ne | CompareOp::Gt | CompareOp::Lt => arms,
            _ => return None,
        };
        let is_guard = number(limit)?.is_infinite()
            && number(fill).is_some()
            && matches!(self.get(tested), Form::Shift { .. });
        Some(self.get(kept))
            .filter(|form| is_guard && matches!(form, Form::Shift { .. } | Form::Weight { .. }))
    }
}

fn is_unit(kernel: &Kernel, axis: Axis) -> bool {
    match axis {
        Axis::Fixed(length) => length == 1,
        Axis::Symbol(symbol) => kernel.symbols[symbol] == SymbolDef::Given(1),
    }
}
