//! Keeping functions whole. While it builds, the builder sees their formulas as any other instructions, so
//! its rules need not know of composites. It notes each call, and at the end gathers the formula into an
//! [`Op::Composite`].

use crate::builder::{Builder, Operand};
use crate::{
    Argument, Composite, DType, EntityRef, Input, Inst, Kernel, Loc, Number, Op, Region, SecondaryMap, Value,
};
use std::ops::Range;

pub(crate) struct WholeCall {
    name: &'static str,
    arguments: Vec<(String, Argument<Input>)>,
    results: Vec<Value>,
    region: Region,
    /// What the builder added during the call, in any region.
    formula: Range<Inst>,
    loc: Loc,
}

impl Builder {
    /// Notes a call that has just ended, and whose formula began at `first`.
    pub(crate) fn keep_whole<'a>(
        &mut self,
        name: &'static str,
        arguments: impl Iterator<Item = (&'a str, &'a Argument<Operand>)>,
        results: &Argument<Operand>,
        first: Inst,
    ) {
        let results = results.leaves().into_iter().filter_map(|result| Some(result.block()?.value)).collect();
        let (region, formula) =
            (self.scopes[self.scopes.len() - 1].region, first..self.kernel.insts.next_key());
        let mut call = WholeCall { name, arguments: Vec::new(), results, region, formula, loc: self.loc };
        if call.results.iter().any(|&result| self.is_made_by(&call, result)) {
            call.arguments
                .extend(arguments.map(|(name, given)| (name.into(), given.map(|&one| self.input(one)))));
            // The composite must follow the masks too, which may be new.
            call.formula.end = self.kernel.insts.next_key();
            self.whole_calls.push(call);
        }
    }

    /// Otherwise the builder had the value already, or placed it before the loop in which it is constant.
    fn is_made_by(&self, call: &WholeCall, value: Value) -> bool {
        self.kernel.producer(value).is_some_and(|inst| call.formula.contains(&inst))
            && self.homes[value].is_some_and(|(_, region)| region == call.region)
    }

    fn input(&mut self, operand: Operand) -> Input {
        match operand {
            Operand::Bool(value) => Input::Constant(Number::from_bool(value)),
            Operand::Int(value) if value > i64::MAX.into() => {
                Input::Constant(Number::from_int(DType::U64, value))
            }
            Operand::Int(value) => Input::Constant(Number::from_int(DType::I64, value)),
            Operand::Float(value) => Input::Constant(Number::from_float(DType::F64, value)),
            Operand::Scalar(value) => Input::Operand { value, masks: Vec::new() },
            Operand::Block(block) => {
                let (axes, padding) = (self.axes_of(block.value), self.padding(block));
                // A jagged axis without its parent has no mask.
                let masks = (0..axes.len()).filter_map(|dim| self.dim_mask(&axes, dim).ok()?).chain(padding);
                Input::Operand {
                    value: block.value,
                    masks: masks.map(|mask| (mask.value, mask.dims)).collect(),
                }
            }
        }
    }

    /// Gives each noted call its composite, whose results the code after it reads.
    pub(crate) fn gather_composites(&self, kernel: &mut Kernel) {
        let mut gatherer = Gatherer::default();
        // Each result of a formula, its composite's, and the first instruction that reads the latter.
        let mut renamed = SecondaryMap::<Value, Option<(Value, Inst)>>::new();
        let (mut bodies, added) = (Vec::new(), self.kernel.insts.next_key()..kernel.insts.next_key());
        for call in &self.whole_calls {
            let body = kernel.add_region([]);
            let op =
                Op::Composite(Composite { name: call.name.into(), arguments: call.arguments.clone(), body });
            let types: Vec<_> = call.results.iter().map(|&result| kernel.ty(result).clone()).collect();
            let inst = kernel.append(call.region, op, types, call.loc);
            kernel.regions[call.region].insts.pop();
            for (&value, &result) in call.results.iter().zip(&kernel.insts[inst].results) {
                kernel.values[result].name = kernel.values[value].name.clone();
                if self.is_made_by(call, value) {
                    renamed[value] = Some((result, call.formula.end));
                }
            }
            for part in call.formula.start.index()..call.formula.end.index() {
                gatherer.owners[Inst::new(part)] = Some(Owner { inst, region: call.region, body });
            }
            bodies.push(body);
        }
        // What was added after the builder's last instruction may stand anywhere, so it keeps reading the
        // formula.
        let rename = |value: &mut Value, reader: Option<Inst>| match renamed[*value] {
            Some((result, from))
                if reader.is_none_or(|reader| reader >= from && !added.contains(&reader)) =>
            {
                *value = result
            }
            _ => {}
        };
        for (inst, data) in &mut kernel.insts {
            data.op.for_each_operand_mut(&mut |value| rename(value, Some(inst)));
        }
        kernel
            .regions
            .values_mut()
            .flat_map(|region| &mut region.yields)
            .for_each(|value| rename(value, None));
        for (call, body) in self.whole_calls.iter().zip(bodies) {
            kernel.regions[body].yields = call.results.clone();
        }
        gatherer.region(kernel, kernel.body, None);
    }
}

/// A composite, the region that it stands in, and its own.
#[derive(Clone, Copy, PartialEq)]
struct Owner {
    inst: Inst,
    region: Region,
    body: Region,
}

/// Walks backwards, and moves each instruction of a formula into its composite, unless other code reuses it.
#[derive(Default)]
struct Gatherer {
    owners: SecondaryMap<Inst, Option<Owner>>,
    read_outside: SecondaryMap<Value, bool>,
}

impl Gatherer {
    fn read(&mut self, kernel: &Kernel, values: &[Value], reader: Option<Owner>) {
        for &value in values {
            self.read_outside[value] |=
                kernel.producer(value).is_some_and(|inst| self.owners[inst] != reader);
        }
    }

    fn region(&mut self, kernel: &mut Kernel, region: Region, within: Option<Owner>) {
        self.read(kernel, &kernel.regions[region].yields, within);
        let (mut kept, mut open) = (Vec::new(), None);
        for inst in std::mem::take(&mut kernel.regions[region].insts).into_iter().rev() {
            let owner = self.owners[inst].filter(|owner| owner.region == region);
            if let Some(composite) = owner.filter(|_| owner != open) {
                self.read(kernel, &kernel.insts[composite.inst].op.operands(), None);
                self.read(kernel, &kernel.regions[composite.body].yields, owner);
                kept.push(composite.inst);
                open = owner;
            }
            let data = &kernel.insts[inst];
            let stays = data.op.has_effect() || data.results.iter().any(|&result| self.read_outside[result]);
            let (home, inner) = (owner.filter(|_| !stays), data.op.regions());
            self.read(kernel, &data.op.operands(), home.or(within));
            inner.into_iter().for_each(|inner| self.region(kernel, inner, home.or(within)));
            match home {
                Some(composite) => kernel.regions[composite.body].insts.insert(0, inst),
                None => kept.push(inst),
            }
        }
        kept.reverse();
        kernel.regions[region].insts = kept;
    }
}
