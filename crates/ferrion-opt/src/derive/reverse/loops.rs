//! The gradients of branches and loops.

use super::{Cotangent, Cotangents, Reverse};
use crate::analysis::Rescaling;
use crate::derive::emit::{Block, lanes, types, values};
use crate::derive::foldings::Folding;
use crate::derive::nest::Cursor;
use crate::derive::ties::{Running, reaches};
use ferrion_ir::{BinaryOp, DType, Inst, Op, Region, UnaryOp, Value};
use std::collections::BTreeSet;

/// A `for` or a `while`, the latter as the `for` that counts its turns.
pub(super) struct Loop<'e> {
    pub inst: Inst,
    pub body: Region,
    pub index: Option<Value>,
    pub bounds: [Block<'e>; 3],
    pub inits: &'e [Value],
    pub params: &'e [Value],
    pub yields: &'e [Value],
    pub results: &'e [Value],
}

/// A running extremum, found again so that it equals one of its lanes.
#[derive(Clone, Copy)]
struct Tally<'e> {
    extremum: Block<'e>,
    /// The lanes that share its gradient, and the index of the last turn that has any.
    count: Block<'e>,
    last: Block<'e>,
}

/// What each turn of a folding gets.
#[derive(Default)]
struct Shares<'e> {
    cotangents: Vec<(Value, Cotangent<'e>)>,
    /// With the gradient for each lane that ties.
    extrema: Vec<(Running, Tally<'e>, Cotangent<'e>)>,
    /// The final maximum, in the place of each running one.
    bindings: Vec<(Value, Block<'e>)>,
}

impl<'e> Loop<'e> {
    pub fn turns(&self) -> Block<'e> {
        let [begin, end, step] = self.bounds;
        if step.constant().is_some_and(|step| step.as_int() == 1) {
            return (end - begin).max(0.0);
        }
        (0.0 - (begin - end).floor_div(step)).max(0.0)
    }

    pub fn index_at(&self, turn: Block<'e>) -> Block<'e> {
        self.bounds[0] + turn * self.bounds[2]
    }
}

impl<'e> Reverse<'e> {
    pub(super) fn branch(&self, inst: Inst, given: Vec<Option<Cotangent<'e>>>, found: &mut Cotangents<'e>) {
        let Op::If { condition, then, otherwise } = self.old.insts[inst].op else { return };
        let condition = self.get(condition);
        let arms = [then, otherwise].map(|arm| {
            let mut inner = Cotangents::new();
            let region = self.e.build(Vec::new(), |_| {
                for (&value, cotangent) in self.old.regions[arm].yields.iter().zip(&given) {
                    cotangent.iter().for_each(|cotangent| self.pass(&mut inner, value, || cotangent.clone()));
                }
                self.copier.within(arm, || self.region(arm, &mut inner));
                Vec::new()
            });
            (region, inner)
        });
        self.e.loc.set(self.old.insts[inst].loc);
        let outer = BTreeSet::from_iter(arms.iter().flat_map(|(_, inner)| inner.keys().copied()));
        let mut yields = Vec::new();
        for (region, inner) in &arms {
            yields = outer.iter().map(|&value| self.packed(inner.get(&value).cloned(), value)).collect();
            self.e.kernel_mut().regions[*region].yields = values(&yields);
        }
        let op = Op::If { condition: condition.value, then: arms[0].0, otherwise: arms[1].0 };
        for (value, block) in outer.into_iter().zip(self.e.append(op, types(&yields))) {
            let unread =
                [!condition, condition].into_iter().zip(&arms).filter(|(_, arm)| !arm.1.contains_key(&value));
            self.pass(found, value, || self.unpacked(block).within(unread.map(|(other_runs, _)| other_runs)));
        }
    }

    fn as_loop(&self, inst: Inst) -> Option<Loop<'e>> {
        let (data, regions) = (&self.old.insts[inst], &self.old.regions);
        let (body, inits, bounds, index) = match data.op {
            Op::For { begin, end, step, ref inits, body } => {
                (body, inits, [begin, end, step].map(|bound| self.get(bound)), Some(regions[body].params[0]))
            }
            Op::While { ref inits, body, .. } => {
                let count = self.get(*data.results.last()?);
                (body, inits, [count.like(0.0), count, count.like(1.0)], None)
            }
            _ => return None,
        };
        let params = &regions[body].params[usize::from(index.is_some())..];
        Some(Loop {
            inst,
            body,
            index,
            bounds,
            inits,
            params,
            yields: &regions[body].yields,
            results: &data.results,
        })
    }

    /// Runs `emit` on a new copy of the loop's body at `index`.
    pub(super) fn turn<T>(&self, own: &Loop<'e>, index: Block<'e>, emit: impl FnOnce() -> T) -> T {
        self.copier.within(own.body, || {
            own.index.into_iter().for_each(|old| self.copier.bind(old, index));
            emit()
        })
    }

    pub(super) fn repeated(&self, inst: Inst, given: Vec<Option<Cotangent<'e>>>, found: &mut Cotangents<'e>) {
        let (Some(own), e, nest) = (self.as_loop(inst), self.e, &self.of.nest) else { return };
        if let Op::While { condition, .. } = self.old.insts[inst].op
            && self
                .old
                .walk(condition)
                .into_iter()
                .any(|it| self.old.insts[it].op.has_effect() && self.is_reached(it))
        {
            return self.refuse(crate::derive::no_derivative(
                self.old,
                inst,
                "a write in the condition of a `while`",
            ));
        }
        let folding = self.of.foldings.get(&inst);
        let shares =
            folding.map_or_else(Shares::default, |folding| self.shares(&own, folding, given.clone(), found));
        let is_carried = |&slot: &usize| {
            let is_active = self.active[own.params[slot]] || self.active[own.results[slot]];
            folding.is_none() && is_active && self.old.dtype(own.params[slot]).is_float()
        };
        let carried = Vec::from_iter((0..own.params.len()).filter(is_carried));
        let tape = self.of.checkpointed.contains(&inst).then(|| self.checkpoints(&own));
        let is_reversed =
            !carried.is_empty() || tape.is_some() || self.needs_order(inst) || own.index.is_none();
        let level = &nest.levels[nest.rungs(own.body).last().expect("a loop is a level").level];
        let has_dots =
            self.old.walk(own.body).into_iter().any(|it| matches!(self.old.insts[it].op, Op::Dot { .. }));

        let turns = own.turns();
        let bounds = if is_reversed { [turns.like(0.0), turns, turns.like(1.0)] } else { own.bounds };
        let inits =
            Vec::from_iter(carried.iter().map(|&slot| self.packed(given[slot].clone(), own.results[slot])));
        let mut outer = Vec::new();
        let results = e.repeat(bounds, &inits, |counter, state| {
            let (turn, region) = (turns - 1.0 - counter, e.region());
            let index = if is_reversed { own.index_at(turn) } else { counter };
            let cursor = Cursor { index, bounds: own.bounds, axis: level.axis };
            self.reversed.borrow_mut().extend(is_reversed.then(|| (region, cursor.counter())));
            let mut inner = Cotangents::new();
            for (&slot, block) in carried.iter().zip(state) {
                self.pass(&mut inner, own.yields[slot], || self.unpacked(block));
            }
            let depth = self.running.borrow().len();
            self.running.borrow_mut().extend(cursor.mask());
            let state = tape.as_ref().map(|tape| self.restore(&own, tape, turn));
            self.turn(&own, index, || {
                self.copier.bind_all(own.params, &state.unwrap_or_default());
                self.share(&shares, index, &mut inner);
                self.region(own.body, &mut inner);
                // A gradient that dots sum over the turns is added to memory in each, which leaves it free to move.
                while let Some(value) = inner.keys().copied().rfind(|&it| self.leads_to_load(it))
                    && let Some(producer) = self.old.producer(value)
                    && has_dots
                    && !is_reversed
                    && level.widest().is_some()
                {
                    self.inst(producer, &mut inner);
                }
            });
            self.running.borrow_mut().truncate(depth);
            e.loc.set(self.old.insts[inst].loc);
            let mut yields = Vec::from_iter(
                carried.iter().map(|&it| self.packed(inner.remove(&own.params[it]), own.params[it])),
            );
            for (value, cotangent) in inner.into_iter().filter(|(value, _)| !own.params.contains(value)) {
                let cotangent =
                    if cotangent.scale.is_inside(region) { cotangent.scaled() } else { cotangent };
                let cotangent = cotangent.applying(|mask| mask.is_inside(region));
                yields.push(e.add_param(region, cotangent.block.ty()) + cotangent.block);
                outer.push((value, cotangent));
            }
            yields
        });
        for (&slot, &block) in carried.iter().zip(&results) {
            self.pass(found, own.inits[slot], || self.unpacked(block));
        }
        for ((value, cotangent), &block) in outer.into_iter().zip(&results[carried.len()..]) {
            self.pass(found, value, || Cotangent { block, ..cotangent });
        }
    }

    /// Whether the gradient of `value` goes to one load, with no sum on the way.
    fn leads_to_load(&self, value: Value) -> bool {
        let Some(inst) = self.old.producer(value) else { return false };
        match self.old.insts[inst].op {
            Op::Load(_) => !self.needs_order(inst),
            Op::Cast(source) => self.leads_to_load(source),
            Op::View { source, ref dims } => {
                let mut repeated = dims.iter().zip(&self.old.ty(value).axes).filter(|(dim, _)| dim.is_none());
                repeated.all(|(_, &axis)| lanes(self.old, axis) == Some(1)) && self.leads_to_load(source)
            }
            Op::Binary(BinaryOp::Mul, a, b) if !self.active[a] => self.leads_to_load(b),
            Op::Binary(BinaryOp::Mul | BinaryOp::Div, a, b) | Op::Select { on_true: a, on_false: b, .. } => {
                !self.active[b] && self.leads_to_load(a)
            }
            _ => false,
        }
    }

    fn share(&self, shares: &Shares<'e>, index: Block<'e>, inner: &mut Cotangents<'e>) {
        shares.bindings.iter().for_each(|&(value, block)| self.copier.bind(value, block));
        shares
            .cotangents
            .iter()
            .for_each(|(value, cotangent)| self.pass(inner, *value, || cotangent.clone()));
        for &(running, Tally { extremum, last, .. }, ref each) in &shares.extrema {
            self.pass(inner, running.term, || {
                let hits =
                    if running.is_first { last.equals(index) } else { running.hits(&self.copier, extremum) };
                each.clone().times(running.count(&self.copier)).within([hits])
            });
        }
    }

    fn tallied(&self, own: &Loop<'e>, slot: usize, running: Running) -> Tally<'e> {
        let start = self.get(own.inits[slot]);
        let inits = [start, self.e.zeros(&start.ty()), own.bounds[1].splat(&start.axes())];
        let found = self.e.repeat(own.bounds, &inits, |index, state| {
            let joined = self.turn(own, index, || running.joined(&self.copier, state[0], state[1]));
            let last = index.splat(&start.axes()).or_else(joined.hits, state[2]);
            vec![joined.best, joined.tally(state[1], start.like(1.0)), last]
        });
        Tally { extremum: found[0], count: found[1], last: found[2] }
    }

    /// How many lanes tie for `result`, if that is a running extremum.
    pub(super) fn counted(&self, result: Value) -> Option<Block<'e>> {
        let own = self.as_loop(self.old.producer(result)?)?;
        let slot = own.results.iter().position(|&it| it == result)?;
        Some(self.tallied(&own, slot, self.of.foldings.get(&own.inst)?.running(slot)?).count)
    }

    /// Also passes on the gradients of the loop's initial values.
    fn shares(
        &self,
        own: &Loop<'e>,
        folding: &Folding,
        mut given: Vec<Option<Cotangent<'e>>>,
        found: &mut Cotangents<'e>,
    ) -> Shares<'e> {
        let mut shares = Shares::default();
        for &slot in &folding.sums {
            let Some(cotangent) = given[slot].take() else { continue };
            self.pass(found, own.inits[slot], || cotangent.clone());
            shares.cotangents.push((own.yields[slot], cotangent));
        }
        for (slot, rescaling) in &folding.rescaled {
            let (Some(cotangent), at) = (given[*slot].take(), rescaling.extremum) else { continue };
            let (maximum, rate) = (self.get(own.results[at]), self.rate(rescaling, own.results[at]));
            let (sum, start) = (self.get(own.results[*slot]).wide(), self.get(own.inits[at]));
            let spread = |block: Block<'e>| block.cast(sum.dtype()).view(rescaling.dims.clone(), &sum.axes());
            let of_maximum = |cotangent: Cotangent<'e>, by: Block<'e>| {
                self.unview(cotangent.times(by), &rescaling.dims, &maximum.axes())
                    .cast(maximum.dtype())
                    .times(rate)
            };
            let weight = ((start - maximum) * rate).unary(UnaryOp::Exp).or_else(start.differs(maximum), 1.0);
            let of_start = cotangent.clone().times(spread(weight));
            self.pass(found, own.inits[at], || {
                of_maximum(of_start.clone(), self.get(own.inits[*slot]).wide())
            });
            self.pass(found, own.inits[*slot], || of_start);
            if self.active[own.results[at]] {
                let term = of_maximum(cotangent.clone(), sum).times(rate.like(-1.0));
                given[at] = Some(given[at].take().map_or(term.clone(), |earlier| earlier.plus(term)));
            }
            let (shifted, cotangent) = match self.normalised(own, folding, rescaling) {
                Some(shifted) => {
                    let factor = ((shifted - maximum) * rate).unary(UnaryOp::Exp);
                    (shifted, cotangent.times(spread(factor.or_else(shifted.differs(maximum), 1.0))))
                }
                None => (maximum, cotangent),
            };
            shares.cotangents.push((own.yields[*slot], cotangent));
            let running =
                [own.params[at], own.yields[at]].into_iter().chain(folding.running(at).map(|it| it.join));
            shares.bindings.extend(running.map(|value| (value, shifted)));
        }
        for &(slot, running) in &folding.extrema {
            let Some((cotangent, running)) = given[slot].take().zip(running) else { continue };
            let (start, tally) = (self.get(own.inits[slot]), self.tallied(own, slot, running));
            let [of_start, each] = running.shares(start, tally.extremum, tally.count);
            self.pass(found, own.inits[slot], || {
                cotangent.clone().times(of_start).within([reaches(start, tally.extremum)])
            });
            shares.extrema.push((running, tally, cotangent.times(each)));
        }
        shares
    }

    fn rate(&self, rescaling: &Rescaling, maximum: Value) -> Block<'e> {
        let rate = self.e.constant(self.old.dtype(maximum), rescaling.rate);
        rescaling.factor.map_or(rate, |factor| rate * self.get(factor).cast(rate.dtype()))
    }

    /// The shift under which the weights sum to 1, for a loop with `F16` dots. Under the maximum, the gradient of a
    /// long row's sums would be too small for that dtype.
    fn normalised(&self, own: &Loop<'e>, folding: &Folding, rescaling: &Rescaling) -> Option<Block<'e>> {
        let is_half = |inst: Inst| matches!(self.old.insts[inst].op, Op::Dot { lhs, .. } if self.old.dtype(lhs) == DType::F16);
        self.old.walk(own.body).into_iter().any(is_half).then_some(())?;
        let result = own.results[rescaling.extremum];
        let is_total = |(slot, it): &&(usize, Rescaling)| {
            it.extremum == rescaling.extremum && self.old.ty(own.results[*slot]) == self.old.ty(result)
        };
        let (slot, of_total) = folding.rescaled.iter().find(is_total)?;
        let shift = self.get(own.results[*slot]).unary(UnaryOp::Log) / self.rate(of_total, result);
        Some(self.get(result) + shift.or_else(shift.is_finite(), 0.0))
    }
}
