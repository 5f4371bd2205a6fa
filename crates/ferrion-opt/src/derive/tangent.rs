//! Forward mode: the kernel with a tangent beside each active value.

use super::activity::Marked;
use super::copy::{Copier, Verbatim};
use super::emit::{Block, Emitter, types, values, widened};
use super::partials::{self, Ties};
use super::pool::{Pool, Role};
use super::prepare::prepare;
use super::{Request, Slot, Step, no_derivative, refusal, require_own_writes, with_fixed_sizes};
use crate::analysis::Uses;
use ferrion_ir::{Access, AtomicOp, BinaryOp, Combine, DType, Inst, Kernel, Op, Region, Result, Type, Value};
use std::collections::HashMap;

struct Forward<'e> {
    request: &'e Request,
    old: &'e Kernel,
    e: &'e Emitter,
    copier: Copier<'e>,
    pool: Pool,
    active: Marked,
    tangents: HashMap<Value, Block<'e>>,
}

/// The launch that does all that the kernel does, and the same to the tangents, which are its [`Slot::Seed`]s.
/// Every written group needs one. Of `request`, only the groups and the block sizes matter.
pub fn tangent(whole: &Kernel, request: &Request) -> Result<Step> {
    require_own_writes(whole)?;
    let prepared = prepare(whole);
    let old = with_fixed_sizes(prepared.source, &prepared.grid, &request.block_sizes)?;
    let (uses, e) = (Uses::of(&old), Emitter::new(&old));
    let active = request.activity(&old).active(&old, &|tensor| request.group_of(tensor).is_some());
    let mut copier = Copier::new(&old, &uses, &e, &Verbatim);
    copier.keeps_rules = true;
    let mut forward =
        Forward { request, old: &old, e: &e, copier, pool: Pool::of(&old), active, tangents: HashMap::new() };
    forward.region(old.body)?;
    let sealed = forward.pool.seal(Kernel { name: format!("{}_tangent", old.name), ..e.finish() }, false)?;
    Ok(super::step(sealed, &mut |tensor| match forward.pool.roles[tensor] {
        Role::Seed(member) => Slot::Seed(member),
        _ => Slot::Primal(tensor),
    }))
}

impl<'e> Forward<'e> {
    fn is_active(&self, value: Value) -> bool {
        self.active[value] && self.old.dtype(value).is_float()
    }

    fn wide(&self, value: Value) -> Type {
        self.old.ty(value).with_dtype(widened(self.old.dtype(value)))
    }

    fn of(&self, value: Value) -> Block<'e> {
        self.tangents.get(&value).copied().unwrap_or_else(|| self.e.zeros(&self.wide(value)))
    }

    /// `values`, and then the tangents of those at `slots`.
    fn with_tangents(&self, values: &[Value], slots: &[usize]) -> Vec<Block<'e>> {
        self.copier
            .get_all(values)
            .into_iter()
            .chain(slots.iter().map(|&slot| self.of(values[slot])))
            .collect()
    }

    /// The opposite.
    fn bind(&mut self, values: &[Value], slots: &[usize], blocks: &[Block<'e>]) {
        self.copier.bind_all(values, blocks);
        self.tangents
            .extend(slots.iter().map(|&slot| values[slot]).zip(blocks[values.len()..].iter().copied()));
    }

    fn mirrored(&mut self, access: &Access) -> Option<Access> {
        let group = &self.request.groups[self.request.group_of(access.tensor)?];
        Some(Access { tensor: self.pool.mirror(group, access.tensor, Role::Seed), ..access.clone() })
    }

    fn region(&mut self, region: Region) -> Result<()> {
        self.old.regions[region].insts.iter().try_for_each(|&inst| self.inst(inst))
    }

    /// A copy of `region`. Its parameters are an index if `has_index`, and then sets of `count` values. The tangents
    /// of those at `slots` follow each set. With `yields_set` it yields one too.
    fn inner(
        &mut self,
        region: Region,
        count: usize,
        slots: &[usize],
        has_index: bool,
        yields_set: bool,
    ) -> Result<Region> {
        let (data, e) = (&self.old.regions[region], self.e);
        let (index, sets) = data.params.split_at(usize::from(has_index));
        let of_set = |set: &[Value]| {
            Vec::from_iter(
                set.iter()
                    .map(|&it| self.old.ty(it).clone())
                    .chain(slots.iter().map(|&slot| self.wide(set[slot]))),
            )
        };
        let params = index
            .iter()
            .map(|&it| self.old.ty(it).clone())
            .chain(sets.chunks(count.max(1)).flat_map(of_set))
            .collect();
        let mut outcome = Ok(());
        let new = e.build(params, |params| {
            self.copier.confine(region);
            self.copier.bind_all(index, &params);
            for (set, blocks) in
                sets.chunks(count.max(1)).zip(params[index.len()..].chunks((count + slots.len()).max(1)))
            {
                self.bind(set, slots, blocks);
            }
            outcome = self.region(region);
            if outcome.is_ok() {
                self.with_tangents(&data.yields, if yields_set { slots } else { &[] })
            } else {
                Vec::new()
            }
        });
        outcome.map(|()| new)
    }

    fn inst(&mut self, inst: Inst) -> Result<()> {
        let (data, e) = (&self.old.insts[inst], self.e);
        let results = &data.results;
        e.loc.set(data.loc);
        let is_reached = results.iter().any(|&result| self.is_active(result));
        refusal(self.old, inst, &self.active).filter(|_| is_reached).map_or(Ok(()), Err)?;
        match data.op {
            Op::For { .. } | Op::While { .. } | Op::If { .. } => self.nested(inst),
            Op::Scan { combine: Combine::Region(_), .. } if is_reached => self.nested(inst),
            ref op if op.has_effect() || op.access().is_some() => self.effect(inst),
            Op::Rule { .. } if is_reached => self.rule(inst),
            _ if is_reached => {
                let tangent = self.pure(inst).map(|tangent| tangent.splat(&self.old.ty(results[0]).axes));
                self.tangents.extend(tangent.map(|tangent| (results[0], tangent)));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn nested(&mut self, inst: Inst) -> Result<()> {
        let (data, regions) = (&self.old.insts[inst], &self.old.regions);
        let (count, mut op) = (data.results.len(), self.copier.op(inst));
        let has_index = matches!(data.op, Op::For { .. });
        let is_active = |slot: &usize| {
            let params = data.op.regions().into_iter().flat_map(|it| {
                regions[it].params[usize::from(has_index)..].iter().skip(*slot).step_by(count)
            });
            params.chain([&data.results[*slot]]).any(|&value| self.is_active(value))
        };
        let slots = Vec::from_iter((0..count).filter(is_active));
        if let Op::For { inits: new, .. } | Op::While { inits: new, .. } | Op::Scan { inputs: new, .. } =
            &mut op
        {
            let operands = data.op.operands();
            *new = values(&self.with_tangents(&operands[operands.len() - count..], &slots));
        }
        for region in op.regions_mut() {
            let is_condition = matches!(data.op, Op::While { condition, .. } if condition == *region);
            *region = self.inner(*region, count, &slots, has_index, !is_condition)?;
        }
        let own = data.results.iter().map(|&result| self.old.ty(result).clone());
        self.e.loc.set(data.loc);
        let blocks =
            self.e.append(op, own.chain(slots.iter().map(|&slot| self.wide(data.results[slot]))).collect());
        self.bind(&data.results, &slots, &blocks);
        Ok(())
    }

    fn effect(&mut self, inst: Inst) -> Result<()> {
        let (data, e, op) = (&self.old.insts[inst], self.e, self.copier.op(inst));
        let results =
            e.append(op.clone(), data.results.iter().map(|&result| self.old.ty(result).clone()).collect());
        self.copier.bind_all(&data.results, &results);
        let Some(access) = op.access().filter(|_| op.has_effect() || self.is_active(data.results[0])) else {
            return Ok(());
        };
        let Some(access) = self.mirrored(access) else { return Ok(()) };
        match data.op {
            Op::Load(_) => {
                _ = self
                    .tangents
                    .insert(data.results[0], e.append(Op::Load(access), types(&results))[0].wide())
            }
            Op::Store(_, value) | Op::Atomic { value, .. } if access.base.is_some() => {
                if self.is_active(value) {
                    return Err(no_derivative(self.old, inst, "a store through a stack tensor"));
                }
            }
            Op::Store(_, value) => {
                _ = e.append(Op::Store(access, self.of(value).cast(self.old.dtype(value)).value), Vec::new())
            }
            Op::Atomic { op: op @ (AtomicOp::Add | AtomicOp::Exchange), value, order, .. } => {
                let value = self.of(value).cast(self.old.dtype(value)).value;
                e.append(Op::Atomic { op, access, value, expected: None, order }, types(&results));
            }
            _ => return Err(no_derivative(self.old, inst, "an atomic that does not add")),
        }
        Ok(())
    }

    /// A rule that treats each lane by itself multiplies by slopes, and so serves tangents as well as gradients.
    fn rule(&mut self, inst: Inst) -> Result<()> {
        let (old, data) = (self.old, &self.old.insts[inst]);
        let Op::Rule { ref inputs, backward, .. } = data.op else { return Ok(()) };
        let mut linear = old.regions[backward].params.clone();
        for inner in old.walk(backward).into_iter().map(|inner| &old.insts[inner]) {
            if inner.op.operands().iter().any(|operand| linear.contains(operand)) {
                if !inner.op.is_elementwise() {
                    return Err(no_derivative(old, inst, "a rule that mixes lanes in forward mode"));
                }
                linear.extend(&inner.results);
            }
        }
        for (at, &result) in data.results.iter().enumerate() {
            let term = |(slot, input): (usize, &Value)| {
                let given = *self.tangents.get(input).filter(|given| given.axes() == old.ty(result).axes)?;
                let argument = |(own, &it): (usize, &Value)| {
                    if own == at { given.cast(old.dtype(it)) } else { self.e.zeros(old.ty(it)) }
                };
                let arguments = Vec::from_iter(data.results.iter().enumerate().map(argument));
                Some(self.copier.call(backward, &arguments)[slot].cast(widened(old.dtype(result))))
            };
            let tangent = inputs.iter().enumerate().filter_map(term).reduce(|a, b| a + b);
            self.tangents.extend(tangent.map(|tangent| (result, tangent)));
        }
        Ok(())
    }

    fn pure(&self, inst: Inst) -> Option<Block<'e>> {
        let (data, known) = (&self.old.insts[inst], |value: Value| self.tangents.get(&value).copied());
        let ty = self.wide(data.results[0]);
        match data.op {
            Op::View { source, ref dims } => Some(known(source)?.view(dims.clone(), &ty.axes)),
            Op::Reshape(source) => Some(known(source)?.reshaped(&ty.axes)),
            Op::Gather { source, dim, index } => Some(known(source)?.gather(dim, self.copier.get(index))),
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(BinaryOp::Add) } => {
                Some(known(inputs[0])?.reduce(BinaryOp::Add, dim))
            }
            Op::Reduce { combine: Combine::Binary(op), .. } => {
                let ties = Ties::of(&self.copier, inst, op);
                Some(ties.reduced(known(ties.input)?.masked([ties.hits]), BinaryOp::Add) / ties.count)
            }
            Op::Scan { ref inputs, dim, reverse, combine } => Some(
                self.e.pure(Op::Scan { inputs: vec![known(inputs[0])?.value], dim, reverse, combine }, ty),
            ),
            Op::Dot { lhs, rhs, acc, precision } => {
                let dtype =
                    Some(self.old.dtype(lhs)).filter(|dtype| dtype.bytes() > 1).unwrap_or(DType::BF16);
                let pairs =
                    [(known(lhs), Some(self.copier.get(rhs))), (Some(self.copier.get(lhs)), known(rhs))];
                let pairs = pairs.into_iter().filter_map(|(a, b)| Some([a?.cast(dtype), b?.cast(dtype)]));
                pairs.fold(known(acc), |sum, pair| Some(self.e.dot(pair, sum, precision)))
            }
            _ => partials::tangent(&self.copier, inst, &known),
        }
    }
}
