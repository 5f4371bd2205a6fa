//! Forward mode: the kernel with a tangent beside each active value.

use super::activity::{Activity, Marked};
use super::copy::{Copier, Verbatim};
use super::emit::{Block, Emitter, types, values, widened};
use super::partials;
use super::pool::{Pool, Role};
use super::prepare::prepare;
use super::ties::{Running, Ties, settle_tiles, tile_of};
use super::{Request, Slot, Step, no_derivative, refusal, require_own_writes, with_fixed_sizes};
use crate::analysis::Uses;
use ferrion_ir::{Access, AtomicOp, BinaryOp, Combine, DType, Inst, Kernel, Op, Region, Result, Type, Value};
use std::collections::HashMap;

/// What goes along with a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Tangent,
    /// With an extremum over tiles: the lanes that tie for it so far, and the sum of their tangents.
    Count,
    Sum,
}

/// The parts of a loop's, a branch's or a scan's values, each with its value's slot.
type Parts = [(usize, Part)];

struct Forward<'e> {
    request: &'e Request,
    old: &'e Kernel,
    e: &'e Emitter,
    copier: Copier<'e>,
    pool: Pool,
    active: Marked,
    activity: Activity,
    parts: HashMap<(Value, Part), Block<'e>>,
    /// By its join: each extremum over tiles, with its start, and its value before and after a turn.
    running: HashMap<Value, (Running, [Value; 3])>,
}

/// The launch that does all that the kernel does, and the same to the tangents, which are its [`Slot::Seed`]s.
/// Every written group needs one. Of `request`, only the groups and the block sizes matter.
pub fn tangent(whole: &Kernel, request: &Request) -> Result<Step> {
    require_own_writes(whole)?;
    let prepared = prepare(whole);
    let mut old = with_fixed_sizes(prepared.source, &prepared.grid, &request.block_sizes)?;
    let activity = request.activity(&old);
    settle_tiles(&mut old, &activity.varied(), &|kernel, inst| {
        let Op::For { ref inits, body, .. } = kernel.insts[inst].op else { return false };
        (0..inits.len()).any(|slot| Running::of(kernel, &activity, body, slot).is_some())
    });
    let (uses, e) = (Uses::of(&old), Emitter::new(&old));
    let active = activity.active(&old, &|tensor| request.group_of(tensor).is_some());
    let mut copier = Copier::new(&old, &uses, &e, &Verbatim);
    copier.keeps_rules = true;
    let (pool, (parts, running)) = (Pool::of(&old), Default::default());
    let mut forward = Forward { request, old: &old, e: &e, copier, pool, active, activity, parts, running };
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

    fn known(&self, value: Value) -> Option<Block<'e>> {
        self.parts.get(&(value, Part::Tangent)).copied()
    }

    fn set(&mut self, value: Value, tangent: Option<Block<'e>>) {
        self.parts.extend(tangent.map(|tangent| ((value, Part::Tangent), tangent)));
    }

    fn part(&self, value: Value, part: Part) -> Block<'e> {
        self.parts.get(&(value, part)).copied().unwrap_or_else(|| self.e.zeros(&self.wide(value)))
    }

    fn of(&self, value: Value) -> Block<'e> {
        self.part(value, Part::Tangent)
    }

    /// `values`, and then their parts.
    fn with_parts(&self, values: &[Value], parts: &Parts) -> Vec<Block<'e>> {
        let parts = parts.iter().map(|&(slot, part)| self.part(values[slot], part));
        self.copier.get_all(values).into_iter().chain(parts).collect()
    }

    fn types(&self, values: &[Value], parts: &Parts) -> Vec<Type> {
        let own = values.iter().map(|&value| self.old.ty(value).clone());
        own.chain(parts.iter().map(|&(slot, _)| self.wide(values[slot]))).collect()
    }

    fn bind(&mut self, values: &[Value], parts: &Parts, blocks: &[Block<'e>]) {
        self.copier.bind_all(values, blocks);
        let keys = parts.iter().map(|&(slot, part)| (values[slot], part));
        self.parts.extend(keys.zip(blocks[values.len()..].iter().copied()));
    }

    fn mirrored(&mut self, access: &Access) -> Option<Access> {
        let group = &self.request.groups[self.request.group_of(access.tensor)?];
        Some(Access { tensor: self.pool.mirror(group, access.tensor, Role::Seed), ..access.clone() })
    }

    fn region(&mut self, region: Region) -> Result<()> {
        self.old.regions[region].insts.iter().try_for_each(|&inst| self.inst(inst))
    }

    /// A copy of `region`. Its parameters are an index if `has_index`, and then sets of `count` values. Their parts
    /// follow each set. With `yields_set` it yields one too.
    fn inner(
        &mut self,
        region: Region,
        count: usize,
        parts: &Parts,
        has_index: bool,
        yields_set: bool,
    ) -> Result<Region> {
        let (data, e) = (&self.old.regions[region], self.e);
        let (index, sets) = data.params.split_at(usize::from(has_index));
        let of_sets = sets.chunks(count.max(1)).flat_map(|set| self.types(set, parts));
        let params = self.types(index, &[]).into_iter().chain(of_sets).collect();
        let mut outcome = Ok(());
        let new = e.build(params, |params| {
            self.copier.confine(region);
            self.copier.bind_all(index, &params);
            for (set, blocks) in
                sets.chunks(count.max(1)).zip(params[index.len()..].chunks((count + parts.len()).max(1)))
            {
                self.bind(set, parts, blocks);
            }
            outcome = self.region(region);
            if outcome.is_ok() {
                self.with_parts(&data.yields, if yields_set { parts } else { &[] })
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
                let tangent = self.joined(results[0]).or_else(|| self.pure(inst));
                self.set(results[0], tangent.map(|tangent| tangent.splat(&self.old.ty(results[0]).axes)));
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
        let mut parts = Vec::from_iter((0..count).filter(is_active).map(|slot| (slot, Part::Tangent)));
        if let Op::For { inits: new, .. } | Op::While { inits: new, .. } | Op::Scan { inputs: new, .. } =
            &mut op
        {
            let operands = data.op.operands();
            *new = values(&self.with_parts(&operands[operands.len() - count..], &parts));
        }
        if let (&Op::For { ref inits, body, .. }, Op::For { inits: new, .. }) = (&data.op, &mut op)
            && tile_of(self.old, inst).is_some()
        {
            for (slot, _) in parts.clone() {
                let Some(running) = Running::of(self.old, &self.activity, body, slot) else { continue };
                let states = [inits[slot], regions[body].params[slot + 1], regions[body].yields[slot]];
                self.running.insert(running.join, (running, states));
                parts.extend([(slot, Part::Count), (slot, Part::Sum)]);
                new.extend([self.e.zeros(&self.wide(inits[slot])).value; 2]);
            }
        }
        for region in op.regions_mut() {
            let is_condition = matches!(data.op, Op::While { condition, .. } if condition == *region);
            *region = self.inner(*region, count, &parts, has_index, !is_condition)?;
        }
        self.e.loc.set(data.loc);
        let blocks = self.e.append(op, self.types(&data.results, &parts));
        self.bind(&data.results, &parts, &blocks);
        Ok(())
    }

    /// The tangent of `join`, if that joins a tile to an extremum.
    fn joined(&mut self, join: Value) -> Option<Block<'e>> {
        let (running, [start, before, after]) = *self.running.get(&join)?;
        let joined = running.joined(&self.copier, self.copier.get(before), self.part(before, Part::Count));
        let count = joined.tally(self.part(before, Part::Count), joined.best.like(1.0));
        let sum = joined.tally(self.part(before, Part::Sum), self.of(running.term));
        self.parts.extend([((after, Part::Count), count), ((after, Part::Sum), sum)]);
        let [of_start, each] = running.shares(self.copier.get(start), joined.best, count);
        Some((of_start * self.of(start)).masked([of_start.gt(0.0)]) + each * sum)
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
                self.set(data.results[0], Some(e.append(Op::Load(access), types(&results))[0].wide()))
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
                let given = self.known(*input).filter(|given| given.axes() == old.ty(result).axes)?;
                let argument = |(own, &it): (usize, &Value)| {
                    if own == at { given.cast(old.dtype(it)) } else { self.e.zeros(old.ty(it)) }
                };
                let arguments = Vec::from_iter(data.results.iter().enumerate().map(argument));
                Some(self.copier.call(backward, &arguments)[slot].cast(widened(old.dtype(result))))
            };
            let tangent = inputs.iter().enumerate().filter_map(term).reduce(|a, b| a + b);
            self.set(result, tangent);
        }
        Ok(())
    }

    fn pure(&self, inst: Inst) -> Option<Block<'e>> {
        let (data, known) = (&self.old.insts[inst], |value: Value| self.known(value));
        let ty = self.wide(data.results[0]);
        match data.op {
            Op::View { source, ref dims } => Some(known(source)?.view(dims.clone(), &ty.axes)),
            Op::Reshape(source) => Some(known(source)?.reshaped(&ty.axes)),
            Op::Gather { source, dim, index } => Some(known(source)?.gather(dim, self.copier.get(index))),
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(BinaryOp::Add) } => {
                Some(known(inputs[0])?.reduce(BinaryOp::Add, dim))
            }
            Op::Reduce { combine: Combine::Binary(op), .. } => {
                let ties =
                    Ties::of(&self.copier, inst, op, &|it| self.parts.get(&(it, Part::Count)).copied());
                let weighted = known(ties.input)? * ties.weights;
                Some(ties.reduced(weighted.masked([ties.hits]), BinaryOp::Add) / ties.count)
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
