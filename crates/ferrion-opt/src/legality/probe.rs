//! Computes single lanes of a kernel, for one program and one turn of each loop, without any data.
//!
//! Index arithmetic gives numbers. What depends on memory gives a hash of how it is computed, so that two
//! lanes can still be seen to agree or to differ.

use super::Subject;
use ferrion_ir::algebra::evaluate;
use ferrion_ir::{
    Access, Axis, BinaryOp, DType, Definition, GridDim, Inst, Number, Op, PrimaryMap, Region, Size, Step,
    Symbol, Value,
};
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// A lane is followed through so many instructions, which bounds the stack and the time.
const DEPTH: u32 = 96;
const FUEL: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Known(Number),
    /// Two lanes with this hash have one value.
    Same(u64),
    /// Two lanes with this hash may differ, since it covers only part of what they are made from.
    Sampled(u64),
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Term {
    pub fn number(self) -> Option<Number> {
        if let Term::Known(number) = self { Some(number) } else { None }
    }

    pub fn int(self) -> Option<i64> {
        self.number().map(|number| number.as_int() as i64)
    }

    pub fn is_sampled(self) -> bool {
        matches!(self, Term::Sampled(_))
    }

    pub fn of(kind: impl Hash, parts: &[Term]) -> Term {
        let hash = hash((kind, parts));
        if parts.iter().any(|part| part.is_sampled()) { Term::Sampled(hash) } else { Term::Same(hash) }
    }

    fn sampled(kind: impl Hash, parts: &[Term]) -> Term {
        Term::of((kind, parts), &[Term::Sampled(0)])
    }

    /// Both conditions.
    pub fn and(self, other: Term) -> Term {
        match (self.number().map(Number::as_bool), other.number().map(Number::as_bool)) {
            (Some(false), _) | (_, Some(true)) => self,
            (_, Some(false)) | (Some(true), _) => other,
            _ => Term::of("and", &[self, other]),
        }
    }
}

/// A launch with its block sizes chosen.
pub struct Setting<'a> {
    pub of: &'a Subject<'a>,
    pub scalars: &'a [u64],
    pub lengths: PrimaryMap<Symbol, u64>,
}

impl Setting<'_> {
    pub fn length(&self, axis: Axis) -> i64 {
        match axis {
            Axis::Fixed(length) => length as i64,
            Axis::Symbol(symbol) => self.lengths[symbol] as i64,
        }
    }

    pub fn step(&self, dim: usize) -> i64 {
        match self.of.kernel.grid[dim].step {
            Step::Tile(axis) => self.length(axis),
            Step::Index(step) => step.at_launch(self.scalars),
        }
    }

    pub fn programs(&self, dim: usize) -> i64 {
        let dim = GridDim { step: Step::Index(Size::Const(self.step(dim))), ..self.of.kernel.grid[dim] };
        dim.count(self.scalars).min(i64::MAX as u64) as i64
    }
}

/// An element of memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Element {
    /// Its address, with 0 for the indices that depend on data.
    pub address: i128,
    /// Those indices.
    pub rest: Option<Term>,
}

pub struct Probe<'a> {
    setting: &'a Setting<'a>,
    program: Vec<i64>,
    /// A loop that is not here is in its first turn.
    pub turns: Vec<(Inst, i64)>,
    known: HashMap<(Value, Vec<i64>), Term>,
    depth: u32,
}

impl<'a> Probe<'a> {
    pub fn new(setting: &'a Setting<'a>, program: &[i64]) -> Self {
        Probe { setting, program: program.to_vec(), turns: Vec::new(), known: HashMap::default(), depth: 0 }
    }

    pub fn lane(&mut self, value: Value, lane: &[i64]) -> Term {
        let key = (value, lane.to_vec());
        if let Some(&term) = self.known.get(&key) {
            return term;
        }
        if self.depth == DEPTH || self.known.len() >= FUEL {
            return Term::Sampled(0);
        }
        self.depth += 1;
        let term = match self.setting.of.kernel.values[value].definition {
            Definition::Result(inst, slot) => self.result(inst, slot, lane),
            Definition::Param(region, at) => self.param(region, at, lane),
        };
        self.depth -= 1;
        self.known.insert(key, term);
        term
    }

    /// `None` if an index is outside the tensor.
    pub fn element(&mut self, access: &Access, lane: &[i64]) -> Option<Element> {
        let Setting { of, scalars, .. } = *self.setting;
        let tensor = &of.kernel.tensors[access.tensor];
        let mut element = Element { address: of.address(access.tensor).into(), rest: None };
        for ((&index, size), stride) in access.indices.iter().zip(&tensor.sizes).zip(&tensor.strides) {
            let bytes = i128::from(stride.at_launch(scalars)) * i128::from(tensor.dtype.bytes());
            let index = self.lane(index, lane);
            match index.int() {
                Some(at) if (0..size.at_launch(scalars)).contains(&at) => {
                    element.address += bytes * i128::from(at)
                }
                Some(_) => return None,
                None => {
                    element.rest =
                        Some(Term::of((bytes, element.rest), &[index, element.rest.unwrap_or(index)]))
                }
            }
        }
        Some(element)
    }

    /// What a load of this lane gives.
    pub fn held(&mut self, access: &Access, lane: &[i64]) -> Term {
        let base = access.base.map(|base| self.lane(base, lane));
        match self.element(access, lane) {
            Some(Element { address, rest }) => {
                Term::of(address, &Vec::from_iter(rest.into_iter().chain(base)))
            }
            None => Term::Sampled(0),
        }
    }

    fn param(&mut self, region: Region, at: usize, lane: &[i64]) -> Term {
        let of = self.setting.of;
        let owner = of.uses.owner(region).expect("the body has no parameters");
        let turn = self.turns.iter().find(|(inst, _)| *inst == owner).map_or(0, |&(_, turn)| turn);
        match of.kernel.insts[owner].op {
            Op::For { begin, step, .. } if at == 0 => {
                match [begin, step].map(|bound| self.lane(bound, &[])) {
                    [begin, _] if turn == 0 => begin,
                    [Term::Known(begin), Term::Known(step)] => Term::Known(Number::from_int(
                        begin.dtype(),
                        begin.as_int() + i128::from(turn) * step.as_int(),
                    )),
                    bounds => Term::of(turn, &bounds),
                }
            }
            Op::For { ref inits, .. } if turn == 0 => self.lane(inits[at - 1], lane),
            _ => Term::Sampled(0),
        }
    }

    fn result(&mut self, inst: Inst, slot: usize, lane: &[i64]) -> Term {
        let (setting, kernel) = (self.setting, self.setting.of.kernel);
        let (op, ty) = (&kernel.insts[inst].op, kernel.ty(kernel.insts[inst].results[slot]));
        let int = |value: i64| Term::Known(Number::from_int(ty.dtype, value.into()));
        let with = |dim: usize, at: i64| [&lane[..dim], &[at], &lane[dim + 1..]].concat();
        let yielded = |region: Region| kernel.regions[region].yields[slot];
        match *op {
            Op::Const(number) => Term::Known(number),
            Op::Param(scalar) => Term::Known(Number::from_bits(
                ty.dtype,
                Size::Param(scalar).at_launch(setting.scalars) as u64,
            )),
            Op::ProgramId(dim) => int(self.program[dim]),
            Op::Length(axis) => int(setting.length(axis)),
            Op::Iota => int(lane[0]),
            Op::View { source, ref dims } => {
                let own = |dim| dims.iter().position(|&named| named == Some(dim)).map_or(0, |at| lane[at]);
                self.lane(source, &Vec::from_iter((0..kernel.ty(source).rank()).map(own)))
            }
            Op::Reshape(source) => {
                let mut rest = ty.axes.iter().zip(lane).fold(0, |outer: i64, (&axis, at)| {
                    outer.wrapping_mul(setting.length(axis)).wrapping_add(*at)
                });
                let mut own = vec![0; kernel.ty(source).rank()];
                for (at, &axis) in own.iter_mut().zip(&kernel.ty(source).axes).rev() {
                    (*at, rest) = (rest % setting.length(axis), rest / setting.length(axis));
                }
                self.lane(source, &own)
            }
            Op::Gather { source, dim, index } => match self.lane(index, lane) {
                Term::Known(at) => self.lane(source, &with(dim, at.as_int() as i64)),
                index => Term::sampled("gather", &[index, self.lane(source, &with(dim, 0))]),
            },
            Op::Select { condition, on_true, on_false } => match self.lane(condition, lane) {
                Term::Known(choice) => self.lane(if choice.as_bool() { on_true } else { on_false }, lane),
                condition => {
                    Term::of("select", &[condition, self.lane(on_true, lane), self.lane(on_false, lane)])
                }
            },
            Op::If { condition, then, otherwise } => match self.lane(condition, &[]) {
                Term::Known(choice) => {
                    self.lane(yielded(if choice.as_bool() { then } else { otherwise }), lane)
                }
                condition => Term::sampled("if", &[condition]),
            },
            Op::Binary(BinaryOp::And, a, b) if ty.dtype == DType::Bool => {
                self.lane(a, lane).and(self.lane(b, lane))
            }
            _ if op.is_elementwise() => self.elementwise(op, ty.dtype, lane),
            Op::Load(ref access) => match access.mask.map(|mask| self.lane(mask, lane)) {
                Some(Term::Known(valid)) if !valid.as_bool() => int(0),
                None | Some(Term::Known(_)) => self.held(access, lane),
                Some(mask) => Term::of("masked", &[mask, self.held(access, lane)]),
            },
            Op::Reduce { ref inputs, dim, .. } => Term::sampled(
                "reduce",
                &[self.lane(inputs[slot], &[&lane[..dim], &[0], &lane[dim..]].concat())],
            ),
            Op::Scan { ref inputs, .. } => Term::sampled("scan", &[self.lane(inputs[slot], lane)]),
            Op::Dot { lhs, rhs, acc, .. } => {
                let mut factors =
                    [self.lane(lhs, &with(lane.len() - 1, 0)), self.lane(rhs, &with(lane.len() - 2, 0))];
                // `x @ x.T` is its own transpose.
                factors.sort_by_key(|&factor| hash(factor));
                Term::sampled(factors, &[self.lane(acc, lane)])
            }
            Op::For { body, .. } => Term::sampled("for", &[self.lane(yielded(body), lane)]),
            _ => Term::Sampled(0),
        }
    }

    fn elementwise(&mut self, op: &Op, dtype: DType, lane: &[i64]) -> Term {
        let operands = op.operands();
        let terms = Vec::from_iter(operands.iter().map(|&operand| self.lane(operand, lane)));
        let known = |value| terms[operands.iter().position(|&operand| operand == value)?].number();
        let is_zero = |value| known(value).is_some_and(|number: Number| number.as_float() == 0.0);
        match (evaluate(op, dtype, &known), op) {
            (Some(number), _) => Term::Known(number),
            // A factor of 0 masks an update, as in `row - factor * pivot_row`.
            (_, &Op::Binary(BinaryOp::Mul, a, b)) if is_zero(a) || is_zero(b) => {
                Term::Known(Number::zero(dtype))
            }
            (_, &Op::Binary(BinaryOp::Add | BinaryOp::Sub, _, b)) if is_zero(b) => terms[0],
            (_, &Op::Cast(source)) if dtype.is_float() && self.setting.of.kernel.dtype(source).is_float() => {
                terms[0]
            }
            (_, Op::Unary(op, _)) => Term::of(op.name(), &terms),
            (_, Op::Binary(op, ..)) => Term::of(op.name(), &terms),
            (_, Op::Compare(op, ..)) => Term::of(op.name(), &terms),
            _ => Term::of((dtype, std::mem::discriminant(op)), &terms),
        }
    }
}
