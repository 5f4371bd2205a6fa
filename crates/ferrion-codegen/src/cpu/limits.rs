//! Where loops over a block can stop early.
//!
//! A limit is a mask such as `begin + iota < end`, which is false from some lane on. Past it, a store writes
//! nothing and a sum adds zeros, so those lanes need not be visited, nor computed for them. This keeps a
//! tile that hangs far over the end of its range about as cheap as the part of it that is valid.

use super::Analysis;
use ferrion_ir::{
    BinaryOp, Combine, CompareOp, DType, Inst, Kernel, Number, Op, Region, SecondaryMap, UnaryOp, Value,
};
use std::collections::HashMap;

/// For each dimension of a block, the comparison past which its lanes do not matter.
pub type Limit = Vec<Option<Value>>;

/// How far the search for a mask or for padding follows operands.
const DEEPEST: u32 = 12;

#[derive(Default)]
pub struct Limits {
    /// `None` while no user has been seen.
    needed: SecondaryMap<Value, Option<Limit>>,
    /// Positions in program order.
    order: SecondaryMap<Inst, usize>,
    /// What the next turn of a loop needs of the value that becomes this result.
    next_turn: HashMap<Value, Limit>,
}

fn either(a: &Limit, b: &Limit) -> Limit {
    a.iter().zip(b).map(|(a, b)| a.or(*b)).collect()
}

fn common(a: &Limit, b: &Limit) -> Limit {
    a.iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect()
}

fn unlimited(kernel: &Kernel, value: Value) -> Limit {
    vec![None; kernel.ty(value).rank()]
}

fn viewed(source: &Limit, dims: &[Option<usize>]) -> Limit {
    dims.iter().map(|dim| source[(*dim)?]).collect()
}

impl Analysis<'_> {
    /// Whether `value` can be a limit: it is true for a first stretch of lanes only, unless its index wraps.
    pub fn is_limit(&self, value: Value) -> bool {
        let Some(&Op::Compare(CompareOp::Lt, index, end)) = self.kernel.op(value) else { return false };
        let step = |operand: Value| self.indices[operand].dims[0].step;
        matches!(self.kernel.ty(value).lengths()[..], [length] if length > 1)
            && matches!(self.kernel.dtype(index), DType::I32 | DType::I64)
            && (step(index), step(end)) == (Some(1), Some(0))
    }

    /// The lanes of `value` that anything depends on.
    pub fn needed(&self, value: Value) -> Limit {
        self.limits.needed[value].clone().unwrap_or_else(|| unlimited(self.kernel, value))
    }

    /// The lanes that a store of `value` can write.
    pub fn stored_lanes(&self, mask: Option<Value>, value: Value) -> Limit {
        mask.map_or_else(
            || unlimited(self.kernel, value),
            |mask| self.padded(mask, Number::from_bool(false), DEEPEST),
        )
    }

    /// The lanes in which an assertion can fail.
    pub fn asserted_lanes(&self, condition: Value) -> Limit {
        self.padded(condition, Number::from_bool(true), DEEPEST)
    }

    /// The lanes of its inputs that a reduction, a scan or the left operand of a dot has to visit.
    pub fn visited(&self, inst: Inst) -> Limit {
        let data = &self.kernel.insts[inst];
        let mut limit = data
            .results
            .iter()
            .map(|&result| self.needed(result))
            .reduce(|a, b| common(&a, &b))
            .unwrap_or_default();
        let zeros = |value| self.padded(value, Number::zero(self.kernel.dtype(value)), DEEPEST);
        match data.op {
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(op) } => {
                let identity = Number::identity(op, self.kernel.dtype(inputs[0]));
                limit.insert(
                    dim,
                    identity.and_then(|identity| self.padded(inputs[0], identity, DEEPEST)[dim]),
                );
            }
            Op::Reduce { dim, .. } => limit.insert(dim, None),
            Op::Scan { dim, reverse: true, .. } => limit[dim] = None,
            Op::Dot { lhs, rhs, .. } => {
                let last = limit.len() - 1;
                limit[last] = zeros(lhs)[last].filter(|&depth| zeros(rhs)[last - 1] == Some(depth));
            }
            _ => {}
        }
        limit
    }

    /// The limits past which `value` is `padding`.
    fn padded(&self, value: Value, padding: Number, depth: u32) -> Limit {
        let (kernel, never) = (self.kernel, Number::from_bool(false));
        let is_zero = padding.bits() == 0;
        match kernel.op(value).filter(|_| depth > 0) {
            Some(Op::Compare(..)) if is_zero && self.is_limit(value) => vec![Some(value)],
            Some(Op::View { source, dims }) => viewed(&self.padded(*source, padding, depth - 1), dims),
            Some(&Op::Binary(BinaryOp::And, a, b)) if is_zero => {
                either(&self.padded(a, padding, depth - 1), &self.padded(b, padding, depth - 1))
            }
            Some(&Op::Binary(BinaryOp::Or, a, b)) if padding == Number::from_bool(true) => {
                either(&self.padded(a, padding, depth - 1), &self.padded(b, padding, depth - 1))
            }
            Some(&Op::Unary(UnaryOp::Not, a)) => self.padded(a, padding.unary(UnaryOp::Not), depth - 1),
            // Both, since 0 times infinity is NaN.
            Some(&Op::Binary(BinaryOp::Mul, a, b)) if is_zero && depth > DEEPEST / 2 => {
                common(&self.padded(a, padding, depth - 1), &self.padded(b, padding, depth - 1))
            }
            Some(&Op::Cast(a)) if is_zero => self.padded(a, Number::zero(kernel.dtype(a)), depth - 1),
            Some(Op::Load(access)) if is_zero => self.stored_lanes(access.mask, value),
            Some(&Op::Select { condition, on_false, .. }) if kernel.constant(on_false) == Some(padding) => {
                self.padded(condition, never, depth - 1)
            }
            _ => unlimited(kernel, value),
        }
    }

    pub fn find_limits(&mut self) {
        let insts = self.kernel.walk(self.kernel.body);
        if !insts.iter().flat_map(|&inst| &self.kernel.insts[inst].results).any(|&value| self.is_limit(value))
        {
            return;
        }
        insts.iter().enumerate().for_each(|(position, &inst)| self.limits.order[inst] = position);
        // A loop is first taken to need of each turn only what is needed of the last.
        loop {
            self.limits.needed.clear();
            self.pass_back_through(self.kernel.body);
            if !insts.iter().any(|&inst| self.check_turns(inst)) {
                return;
            }
        }
    }

    /// Whether a loop turns out to need more of what it carries than was thought.
    fn check_turns(&mut self, inst: Inst) -> bool {
        let data = &self.kernel.insts[inst];
        let Op::For { body, .. } = data.op else { return false };
        let mut grew = false;
        for (&result, &param) in data.results.iter().zip(&self.kernel.regions[body].params[1..]) {
            let assumed = self.carried(result);
            let needed = common(&assumed, self.limits.needed[param].as_ref().unwrap_or(&assumed));
            if needed != assumed {
                self.limits.next_turn.insert(result, needed);
                grew = true;
            }
        }
        grew
    }

    fn carried(&self, result: Value) -> Limit {
        let needed = self.needed(result);
        self.limits.next_turn.get(&result).map_or(needed.clone(), |next| common(next, &needed))
    }

    /// A limit counts only for a value that is defined where the limit is already known.
    fn need(&mut self, value: Value, limit: &Limit) {
        let kernel = self.kernel;
        let place = kernel.producer(value).or_else(|| self.uses.owner(self.uses.home(kernel, value)));
        let is_known = |&limit: &Value| {
            kernel.producer(limit).zip(place).is_some_and(|(limit, place)| {
                self.limits.order[limit] < self.limits.order[place]
                    && self.uses.encloses(self.uses.place(limit).0, self.uses.place(place).0)
            })
        };
        // The range of an integer may vouch for an address, so none is left unwritten.
        let may_be_partial = kernel.dtype(value).is_float()
            || !self.storage.is_stored(value)
            || matches!(kernel.op(value), Some(Op::Dot { .. }));
        let limit =
            limit.iter().map(|limit| limit.filter(|limit| may_be_partial && is_known(limit))).collect();
        let needed = &mut self.limits.needed[value];
        *needed = Some(needed.as_ref().map(|so_far| common(so_far, &limit)).unwrap_or(limit));
    }

    fn pass_back_through(&mut self, region: Region) {
        let kernel = self.kernel;
        for &inst in kernel.regions[region].insts.iter().rev() {
            self.pass_back(inst);
            kernel.insts[inst].op.regions().into_iter().for_each(|inner| self.pass_back_through(inner));
        }
    }

    /// Passes what is needed of an instruction's results on to its operands, and to what its regions yield.
    fn pass_back(&mut self, inst: Inst) {
        let kernel = self.kernel;
        let data = &kernel.insts[inst];
        let result = data.results.first().map(|&result| self.needed(result)).unwrap_or_default();
        let mut limited = Vec::new();
        match data.op {
            Op::View { source, ref dims } => {
                let of = |dim| result[dims.iter().position(|&it| it == Some(dim))?];
                limited.push((source, (0..kernel.ty(source).rank()).map(of).collect()));
            }
            Op::Select { condition, on_true, on_false } => {
                let chosen = either(&result, &self.padded(condition, Number::from_bool(false), DEEPEST));
                limited.extend([(condition, result.clone()), (on_true, chosen), (on_false, result)]);
            }
            ref op if op.is_elementwise() => {
                limited.extend(op.operands().into_iter().map(|it| (it, result.clone())))
            }
            Op::Store(ref access, value) => {
                limited.extend(access.operands().map(|it| (it, unlimited(kernel, it))));
                limited.push((value, self.stored_lanes(access.mask, value)));
            }
            Op::Assert { condition, .. } => limited.push((condition, self.asserted_lanes(condition))),
            Op::Reduce { ref inputs, .. } | Op::Scan { ref inputs, .. } => {
                limited.extend(inputs.iter().map(|&input| (input, self.visited(inst))));
            }
            Op::Dot { lhs, rhs, acc, .. } => {
                let (left, mut right, last) = (self.visited(inst), result.clone(), result.len() - 1);
                right[last - 1] = left[last];
                limited.extend([(lhs, left), (rhs, right), (acc, result)]);
            }
            Op::For { ref inits, body, .. } => {
                for (position, &result) in data.results.iter().enumerate() {
                    let carried = self.carried(result);
                    limited.extend(
                        [inits[position], kernel.regions[body].yields[position]]
                            .map(|it| (it, carried.clone())),
                    );
                }
            }
            ref op => {
                let yields =
                    op.regions().into_iter().flat_map(|region| kernel.regions[region].yields.clone());
                limited.extend(op.operands().into_iter().chain(yields).map(|it| (it, unlimited(kernel, it))));
            }
        }
        limited.into_iter().for_each(|(value, limit)| self.need(value, &limit));
    }
}
