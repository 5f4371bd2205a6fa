//! Finds an assertion that is certain to fail, before anything runs. It computes the condition in single lanes: the
//! first and the last, of the first and the last programs and turns. What depends on memory stays unknown.

use super::prove::viewed;
use crate::{
    Axis, Error, Inst, Kernel, Number, Op, PrimaryMap, Region, Scalar, Size, Step, Symbol, SymbolDef,
};
use crate::{Value, algebra};
use std::collections::HashMap;

/// For one assertion: how many lanes are tried, and how many instructions are computed for each.
const MOST_TRIALS: usize = 256;
const MOST_INSTRUCTIONS: usize = 400;

/// The values that were computed on the way to a failure, by lane.
pub(super) type Witness = HashMap<(Value, Vec<u64>), Number>;

pub(super) struct Foresight<'a> {
    pub kernel: &'a Kernel,
    /// Empty if the launch is not known.
    pub scalars: &'a PrimaryMap<Scalar, Number>,
    pub lengths: PrimaryMap<Symbol, u64>,
}

/// One lane of one turn of one program. Its choices are the digits of a counter, each with its base.
struct Trial<'a> {
    of: &'a Foresight<'a>,
    choices: Vec<(usize, usize)>,
    made: usize,
    programs: HashMap<usize, i128>,
    values: Witness,
    begun: usize,
}

impl Kernel {
    /// Refuses a specialised kernel in which an assertion fails whatever the arguments are.
    pub fn foresee_failure(&self) -> crate::Result<()> {
        let foresight = Foresight { kernel: self, scalars: &PrimaryMap::new(), lengths: PrimaryMap::new() };
        foresight.failures().first().map_or(Ok(()), |(_, error, _)| Err(error.clone()))
    }
}

impl Foresight<'_> {
    pub fn failures(&self) -> Vec<(Inst, Error, Witness)> {
        let mut found = Vec::new();
        self.search(self.kernel.body, &[], &mut found);
        found
    }

    fn search(&self, region: Region, around: &[(Inst, Region)], found: &mut Vec<(Inst, Error, Witness)>) {
        for &inst in &self.kernel.regions[region].insts {
            let op = &self.kernel.insts[inst].op;
            if let Op::Assert { condition, kind, message } = op {
                let error = || Error::new(*kind, message).at(self.kernel.location(inst));
                found.extend(self.witness(*condition, around).map(|witness| (inst, error(), witness)));
            }
            for inner in op.regions() {
                self.search(inner, &[around, &[(inst, inner)]].concat(), found);
            }
        }
    }

    fn witness(&self, condition: Value, around: &[(Inst, Region)]) -> Option<Witness> {
        let mut choices = Vec::new();
        for _ in 0..MOST_TRIALS {
            let (programs, values) = (HashMap::new(), HashMap::new());
            let mut trial = Trial { of: self, choices, made: 0, programs, values, begun: 0 };
            if trial.fails(condition, around)? {
                return Some(trial.values);
            }
            choices = trial.choices;
            choices.truncate(choices.iter().rposition(|&(digit, base)| digit + 1 < base)? + 1);
            choices.last_mut()?.0 += 1;
        }
        None
    }

    fn size(&self, size: Size) -> Option<i128> {
        match size {
            Size::Const(value) => Some(value.into()),
            Size::Param(scalar) => self.scalars.get(scalar).map(|number| number.as_int()),
        }
    }

    fn lanes(&self, axis: Axis) -> i128 {
        match axis {
            Axis::Fixed(length) => length.into(),
            Axis::Symbol(symbol) => self.lengths[symbol].into(),
        }
    }

    fn grid(&self, dim: usize) -> Option<[i128; 3]> {
        let dim = self.kernel.grid[dim];
        let step = match dim.step {
            Step::Tile(axis) => self.lanes(axis),
            Step::Index(step) => self.size(step)?,
        };
        Some([self.size(dim.begin)?, self.size(dim.end)?, step])
    }
}

fn turns([begin, end, step]: [i128; 3]) -> i128 {
    (end - begin + step - step.signum()).checked_div(step).unwrap_or(0)
}

impl Trial<'_> {
    fn choose(&mut self, mut options: Vec<i128>) -> i128 {
        options.sort_unstable();
        options.dedup();
        if self.made == self.choices.len() {
            self.choices.push((0, options.len()));
        }
        self.made += 1;
        options[self.choices[self.made - 1].0]
    }

    fn fails(&mut self, condition: Value, around: &[(Inst, Region)]) -> Option<bool> {
        let (of, kernel) = (self.of, self.of.kernel);
        let mut ranges: Vec<[i128; 3]> =
            (0..kernel.grid.len()).map(|dim| of.grid(dim)).collect::<Option<_>>()?;
        ranges.iter().all(|&range| turns(range) > 0).then_some(())?;
        for &(owner, region) in around {
            match kernel.insts[owner].op {
                Op::If { condition, then, .. }
                    if self.value(condition, &[])?.as_bool() == (region == then) => {}
                Op::If { .. } => return Some(false),
                Op::For { begin, end, step, .. } => {
                    let [begin, end, step] = [begin, end, step].map(|bound| self.value(bound, &[]));
                    let range = [begin?, end?, step?].map(Number::as_int);
                    if turns(range) <= 0 {
                        return Some(false);
                    }
                    let at = range[0] + range[2] * self.choose(vec![0, turns(range) - 1]);
                    let index = kernel.regions[region].params[0];
                    self.values.insert((index, Vec::new()), Number::from_int(kernel.dtype(index), at));
                    ranges.push(range);
                }
                _ => return None,
            }
        }
        let coordinate = |&axis: &Axis| {
            let lanes = of.lanes(axis);
            let tiled = ranges.iter().filter(|range| range[2] == lanes).map(|[begin, end, _]| end - begin);
            let covered = kernel.symbols.values().filter_map(|symbol| match *symbol {
                SymbolDef::Covering { length, capacity } if lanes == capacity.into() => {
                    of.size(Size::Param(length))
                }
                _ => None,
            });
            let last = tiled.chain(covered).chain([1, lanes]).map(|length| (length - 1).rem_euclid(lanes));
            self.choose(last.collect()) as u64
        };
        let lane: Vec<u64> = kernel.ty(condition).axes.iter().map(coordinate).collect();
        Some(!self.value(condition, &lane)?.as_bool())
    }

    fn value(&mut self, value: Value, lane: &[u64]) -> Option<Number> {
        if let Some(&number) = self.values.get(&(value, lane.to_vec())) {
            return Some(number);
        }
        self.begun += 1;
        let (of, kernel, dtype) = (self.of, self.of.kernel, self.of.kernel.dtype(value));
        let number = match *kernel.op(value).filter(|_| self.begun < MOST_INSTRUCTIONS)? {
            Op::Const(number) => number,
            Op::Param(scalar) => *of.scalars.get(scalar)?,
            Op::Length(axis) => Number::from_int(dtype, of.lanes(axis)),
            Op::Iota => Number::from_int(dtype, lane[0].into()),
            Op::ProgramId(dim) => {
                let known = self.programs.get(&dim).copied();
                let program = known.or_else(|| Some(self.choose(vec![0, turns(of.grid(dim)?) - 1])))?;
                self.programs.insert(dim, program);
                Number::from_int(dtype, program)
            }
            Op::View { source, ref dims } => {
                self.value(source, &viewed(lane, dims, kernel.ty(source).rank(), 0))?
            }
            ref op if op.is_elementwise() => {
                op.operands().into_iter().try_for_each(|operand| self.value(operand, lane).map(drop))?;
                algebra::evaluate(op, dtype, &|operand| self.values.get(&(operand, lane.to_vec())).copied())?
            }
            _ => return None,
        };
        self.values.insert((value, lane.to_vec()), number);
        Some(number)
    }
}
