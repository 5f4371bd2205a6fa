//! Loops and branches. A carried value keeps one layout and one set of registers for the whole loop.

use super::Lowering;
use super::registers::Registers;
use crate::gpu::decide::Residence;
use crate::gpu::thread::{Care, Expr, Stmt};
use ferrion_ir::{BinaryOp, DType, Inst, Op, Region, Value};

impl Lowering<'_> {
    /// Emits the `For` instruction `inst` around what `fill` emits for an index.
    pub(super) fn counted(&mut self, inst: Inst, fill: impl FnOnce(&mut Self, Expr)) {
        let Op::For { begin, end, step, body, .. } = *self.cx.op(inst) else { return };
        let name = self.name(self.cx.kernel.regions[body].params[0]);
        let is_plain = self.cx.plain_step(step).is_some();
        let [begin, end, step] = [begin, end, step].map(|bound| self.scalar(bound));
        if is_plain {
            let index = self.code.var(&name, begin.dtype, None);
            let body = self.block(|this| fill(this, this.code.read(index)));
            return self.code.push(Stmt::For { index, begin, end, step, body });
        }
        let dtype = begin.dtype;
        let [begin, end, step] = [begin, end, step].map(|bound| bound.cast(DType::I64));
        let turns =
            begin.like(0) - (begin.clone() - end).binary(BinaryOp::FloorDiv, Care::Full, step.clone());
        let (end, turn) = (self.code.define("turns", turns), self.code.var("turn", DType::I64, None));
        let body = self.block(|this| fill(this, (begin + this.code.read(turn) * step).cast(dtype)));
        self.code.push(Stmt::For { index: turn, begin: end.like(0), step: end.like(1), end, body });
    }

    /// Registers for the carried `params`, starting as `inits`.
    pub(super) fn carry(&mut self, params: &[Value], inits: &[Value]) -> Vec<Registers> {
        let start = |(&param, &init): (&Value, &Value)| {
            self.fresh_copy(&self.name(param), init, &self.layout_of(param))
        };
        params.iter().zip(inits).map(start).collect()
    }

    pub(super) fn declare_all(&mut self, values: &[Value]) -> Vec<Registers> {
        let declare =
            |&x: &Value| self.declare(&self.name(x), self.cx.kernel.dtype(x), &self.layout_of(x), true);
        values.iter().map(declare).collect()
    }

    pub(super) fn bind_all(&mut self, values: &[Value], registers: &[Registers]) {
        values.iter().zip(registers).for_each(|(&value, registers)| self.bind(value, registers.clone()));
    }

    /// Assigns the yields of `region` to `targets`, all at once.
    fn yield_into(&mut self, region: Region, targets: &[Registers]) {
        self.assign_all(&self.cx.kernel.regions[region].yields, targets);
    }

    pub(super) fn assign_all(&mut self, values: &[Value], targets: &[Registers]) {
        let mut moves = Vec::new();
        for (&value, target) in values.iter().zip(targets) {
            if self.held(value, &target.layout).is_some_and(|held| held.var == target.var) {
                continue;
            }
            let source = self.in_threads(value, &target.layout);
            let is_overwritten = targets.iter().any(|other| other.var == source.var);
            moves.push((
                target,
                if is_overwritten { self.fresh_copy("next", value, &target.layout) } else { source },
            ));
        }
        moves.into_iter().for_each(|(target, source)| self.copy(target, &source));
    }

    /// Converts and stages, once before a loop, what its `body` reads from outside.
    fn hoist(&mut self, body: Region) {
        let (cx, decided) = (self.cx, self.decided);
        let is_outside = |value: Value| !cx.is_inside(body, cx.root_of(value).0);
        for inst in cx.kernel.walk(body).into_iter().filter(|inst| !decided.streams.unneeded.contains(inst)) {
            if let Some(product) = decided.dots.get(&inst) {
                for operand in [&product.rows, &product.columns]
                    .into_iter()
                    .filter(|operand| !cx.is_inside(body, operand.root))
                {
                    match &operand.shared {
                        Some(layout) => {
                            let buffer = self.stage(operand.root, layout);
                            self.before_reading(&[buffer]);
                        }
                        None => self.require(operand.root, &product.fragments(operand, true)),
                    }
                }
            } else if cx.op(inst).is_elementwise()
                && matches!(cx.residence[cx.result(inst)], Residence::Stored | Residence::Fused)
            {
                let layout = self.layout_of(cx.result(inst));
                let operands = cx.op(inst).operands().into_iter();
                operands.filter(|&x| is_outside(x)).for_each(|operand| self.require(operand, &layout));
            }
        }
    }

    pub(super) fn for_loop(&mut self, inst: Inst) {
        let Op::For { ref inits, body, .. } = *self.cx.op(inst) else { return };
        let (index, params) = self.cx.kernel.regions[body].params.split_first().expect("a loop has an index");
        self.retire_all();
        let overlapped = self.overlaps_turns(inst);
        if overlapped {
            self.load_early(inst, params);
        }
        let copies = self.start_copies(inst, overlapped);
        self.hoist(body);
        let carried = self.carry(params, inits);
        let delayed = overlapped.then(|| self.begin_overlap(body, &carried));
        self.counted(inst, |this, at| {
            this.turn_of_loop(Some(inst), |this| {
                this.scoped(body, |this| {
                    let landing = copies.as_ref().map(|copies| this.next_copies(copies, &at));
                    this.bind_scalar(*index, at);
                    this.bind_all(params, &carried);
                    this.instructions(body);
                    landing.into_iter().flatten().for_each(|stmt| this.code.push(stmt));
                    match &delayed {
                        Some(delayed) => this.overlap_with_next(delayed),
                        None => this.retire_all(),
                    }
                    this.yield_into(body, &carried);
                });
            });
        });
        delayed.into_iter().for_each(|delayed| self.end_overlap(&delayed, &carried));
        // Before the copies' slots are freed: racecheck reports a peer's store over a finished `cp.async`.
        if self.cx.is_split_loop(inst) {
            self.sum_over_cluster(&carried);
        }
        copies.into_iter().for_each(|copies| self.end_copies(copies));
        self.bind_all(&self.cx.kernel.insts[inst].results, &carried);
    }

    pub(super) fn while_loop(&mut self, inits: &[Value], test: Region, turn: Region, results: &[Value]) {
        let regions = &self.cx.kernel.regions;
        self.retire_all();
        let carried = self.carry(&regions[turn].params, inits);
        let goes_on = self.code.declare("goes_on", DType::Bool, None);
        let (mut head, mut on_leaving) = (Vec::new(), Vec::new());
        let body = self.block(|this| {
            this.turn_of_loop(None, |this| {
                head = this.block(|this| {
                    this.region_with(test, &carried, |this| {
                        let holds = this.scalar(regions[test].yields[0]);
                        this.code.set(goes_on, holds);
                    });
                });
                on_leaving = this.hazards.pending.clone();
                this.region_with(turn, &carried, |this| this.yield_into(turn, &carried));
                this.report_failure();
            });
        });
        on_leaving.retain(|touch| !matches!(touch, super::hazards::Touch::LoopStart(_)));
        self.hazards.merge(on_leaving);
        self.code.push(Stmt::While { head, condition: self.code.read(goes_on), body });
        self.bind_all(results, &carried);
    }

    fn region_with(&mut self, region: Region, arguments: &[Registers], finish: impl FnOnce(&mut Self)) {
        self.scoped(region, |this| {
            this.bind_all(&this.cx.kernel.regions[region].params, arguments);
            this.instructions(region);
            this.retire_all();
            finish(this);
        });
    }

    pub(super) fn branch(&mut self, condition: Value, arms: [Region; 2], results: &[Value]) {
        self.retire_all();
        let condition = self.scalar(condition);
        let merged = self.declare_all(results);
        let (before, mut after) = (self.hazards.pending.clone(), Vec::new());
        let [then, otherwise] = arms.map(|arm| {
            self.hazards.pending = before.clone();
            let body = self.block(|this| this.region_with(arm, &[], |this| this.yield_into(arm, &merged)));
            after.append(&mut self.hazards.pending);
            body
        });
        self.hazards.merge(after);
        self.code.push(Stmt::If { condition, then, otherwise });
        self.bind_all(results, &merged);
    }
}
