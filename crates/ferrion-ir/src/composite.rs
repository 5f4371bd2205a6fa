//! Composite operations: functions such as `softmax` or `sort`, kept whole.
//!
//! A derivative needs the function, since that of its formula may lose PyTorch's stability and its rule for
//! ties. Every other stage needs only the formula. So a composite holds both, and [`Kernel::expanded`] leaves
//! the latter:
//!
//! ```text
//! v4: f32[b0] = composite softsign(input v3 valid v2 [0]) {
//!   v5: f32[b0] = abs v3
//!   ...
//!   yield v8
//! }
//! ```

use crate::{Kernel, Number, Op, Region, SecondaryMap, Value};
use std::convert::Infallible;

/// An argument of a function of the library, or its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Argument<T> {
    None,
    One(T),
    /// A keyword's value, or the name of a dtype.
    Text(String),
    List(Vec<Argument<T>>),
}

impl<T> Argument<T> {
    pub fn try_map<U, E>(&self, convert: &mut impl FnMut(&T) -> Result<U, E>) -> Result<Argument<U>, E> {
        Ok(match self {
            Argument::None => Argument::None,
            Argument::One(one) => Argument::One(convert(one)?),
            Argument::Text(text) => Argument::Text(text.clone()),
            Argument::List(items) => {
                Argument::List(items.iter().map(|item| item.try_map(convert)).collect::<Result<_, E>>()?)
            }
        })
    }

    pub fn map<U>(&self, mut convert: impl FnMut(&T) -> U) -> Argument<U> {
        let Ok(mapped) = self.try_map(&mut |one| Ok::<_, Infallible>(convert(one)));
        mapped
    }

    pub fn leaves(&self) -> Vec<&T> {
        match self {
            Argument::One(one) => vec![one],
            Argument::List(items) => items.iter().flat_map(Argument::leaves).collect(),
            Argument::None | Argument::Text(_) => Vec::new(),
        }
    }

    fn for_each_leaf_mut(&mut self, visit: &mut impl FnMut(&mut T)) {
        match self {
            Argument::One(one) => visit(one),
            Argument::List(items) => items.iter_mut().for_each(|item| item.for_each_leaf_mut(visit)),
            Argument::None | Argument::Text(_) => {}
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// A `Bool`, `I64`, `U64` or `F64`.
    Constant(Number),
    /// A lane is valid where all the masks hold. Each is a `Bool` block, with the dimensions of `value` that
    /// it walks.
    Operand { value: Value, masks: Vec<(Value, Vec<usize>)> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Composite {
    /// The function's name in the builder's library, which is PyTorch's.
    pub name: String,
    /// One for each of its parameters, by name, with the defaults filled in.
    pub arguments: Vec<(String, Argument<Input>)>,
    /// The formula. It has no parameters, touches no memory, and yields the results.
    pub body: Region,
}

impl Composite {
    pub(crate) fn for_each_operand_mut(&mut self, visit: &mut dyn FnMut(&mut Value)) {
        for (_, argument) in &mut self.arguments {
            argument.for_each_leaf_mut(&mut |input| {
                if let Input::Operand { value, masks } = input {
                    visit(value);
                    masks.iter_mut().for_each(|(mask, _)| visit(mask));
                }
            });
        }
    }
}

impl Kernel {
    /// The kernel with each composite replaced by its formula, and without what only derivatives read, as analyses and back ends take it.
    pub fn expanded(mut self) -> Kernel {
        self.expand(self.body, false, &mut SecondaryMap::new());
        self.sweep();
        self
    }

    /// The kernel with only its composites replaced. Values, instructions and regions keep their numbers.
    pub fn inlined(mut self) -> Kernel {
        self.expand(self.body, true, &mut SecondaryMap::new());
        self.sweep();
        self
    }

    fn expand(
        &mut self,
        region: Region,
        keeps_rules: bool,
        yielded: &mut SecondaryMap<Value, Option<Value>>,
    ) {
        for inst in std::mem::take(&mut self.regions[region].insts) {
            let op = &mut self.insts[inst].op;
            op.for_each_operand_mut(&mut |value| *value = yielded[*value].unwrap_or(*value));
            op.regions().into_iter().for_each(|inner| self.expand(inner, keeps_rules, yielded));
            let values = match self.insts[inst].op {
                Op::Composite(Composite { body, .. }) => {
                    let formula = std::mem::take(&mut self.regions[body]);
                    self.regions[region].insts.extend(formula.insts);
                    formula.yields
                }
                Op::Detach(value) if !keeps_rules => vec![value],
                Op::Rule { ref outputs, .. } if !keeps_rules => outputs.clone(),
                _ => {
                    self.regions[region].insts.push(inst);
                    continue;
                }
            };
            for (&result, value) in self.insts[inst].results.iter().zip(values) {
                yielded[result] = Some(value);
            }
        }
        self.regions[region].yields.iter_mut().for_each(|value| *value = yielded[*value].unwrap_or(*value));
    }

    /// Drops unused instructions, such as masks that no access asked for.
    pub(crate) fn sweep(&mut self) {
        self.sweep_region(self.body, &mut SecondaryMap::new());
    }

    fn sweep_region(&mut self, region: Region, used: &mut SecondaryMap<Value, bool>) {
        self.regions[region].yields.iter().for_each(|&value| used[value] = true);
        let mut kept = Vec::new();
        for inst in std::mem::take(&mut self.regions[region].insts).into_iter().rev() {
            let data = &self.insts[inst];
            let regions = data.op.regions();
            let may_act = data.op.has_effect()
                || !regions.is_empty() && !matches!(data.op, Op::Composite(_) | Op::Rule { .. });
            if may_act || data.results.iter().any(|&result| used[result]) {
                data.op.operands().into_iter().for_each(|value| used[value] = true);
                regions.into_iter().for_each(|inner| self.sweep_region(inner, used));
                kept.push(inst);
            }
        }
        kept.reverse();
        self.regions[region].insts = kept;
    }
}
