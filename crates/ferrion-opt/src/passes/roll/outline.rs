//! Decides which loops there are and what each computes.

use super::order::Order;
use ferrion_ir::{Axis, Combine, Inst, Kernel, Op, Region, SecondaryMap, Type, Value};
use std::collections::BTreeSet;

#[derive(Clone, Copy, Default, PartialEq)]
enum Role {
    /// It runs once. Its regions may hold loops of their own.
    #[default]
    Narrow,
    /// It gives wide values and has no effect, so it runs in each loop that needs them.
    Wide,
    Sink,
}

#[derive(Clone)]
pub(super) enum Step {
    Once(Inst),
    /// Sinks and the wide instructions that they need, in program order.
    Loop {
        insts: Vec<Inst>,
        backwards: bool,
    },
}

pub(super) struct Outline<'a> {
    pub kernel: &'a Kernel,
    pub axis: Axis,
    pub steps: SecondaryMap<Region, Vec<Step>>,
    roles: SecondaryMap<Inst, Role>,
    order: Order<'a>,
}

/// A sink that has no loop yet.
struct Pending {
    sink: Inst,
    /// The sink and its wide instructions.
    insts: Vec<Inst>,
    /// Which way it needs the chunks walked, if it cares.
    backwards: Option<bool>,
}

/// The part of a region that is put off, so that as many sinks as possible share a loop.
#[derive(Default)]
struct Backlog {
    sinks: Vec<Pending>,
    /// Narrow instructions that wait for the sinks' results.
    followers: Vec<Inst>,
    unavailable: BTreeSet<Value>,
}

/// The values that an instruction and its regions read.
fn reads(kernel: &Kernel, inst: Inst) -> Vec<Value> {
    let op = &kernel.insts[inst].op;
    let mut values = op.operands();
    for region in op.regions() {
        values.extend(kernel.regions[region].insts.iter().flat_map(|&inner| reads(kernel, inner)));
        values.extend(&kernel.regions[region].yields);
    }
    values
}

pub(super) fn nested(kernel: &Kernel, inst: Inst) -> Vec<Inst> {
    kernel.insts[inst].op.regions().into_iter().flat_map(|region| kernel.walk(region)).collect()
}

impl<'a> Outline<'a> {
    /// `kernel` has no dead code. It gives `None` if the axis cannot be cut.
    pub fn of(kernel: &'a Kernel, axis: Axis) -> Option<Self> {
        let (steps, roles) = (SecondaryMap::new(), SecondaryMap::new());
        let mut outline = Outline { kernel, axis, steps, roles, order: Order::of(kernel, axis) };
        for inst in kernel.walk(kernel.body) {
            outline.roles[inst] = outline.role(inst)?;
        }
        outline.schedule(kernel.body)?;
        outline.order.is_kept(&outline.steps).then_some(outline)
    }

    /// Where a value has the axis.
    pub fn dim(&self, value: Value) -> Option<usize> {
        self.kernel.ty(value).axes.iter().position(|&axis| axis == self.axis)
    }

    /// Whether `op` is a reduction, a scan or a dot along the axis.
    pub fn crosses_chunks(&self, op: &Op) -> bool {
        match op {
            Op::Reduce { inputs, dim, .. } | Op::Scan { inputs, dim, .. } => {
                self.dim(inputs[0]) == Some(*dim)
            }
            Op::Dot { lhs, .. } => self.kernel.ty(*lhs).axes.last() == Some(&self.axis),
            _ => false,
        }
    }

    fn role(&self, inst: Inst) -> Option<Role> {
        let (kernel, data) = (self.kernel, &self.kernel.insts[inst]);
        let is_wide = |value: &Value| self.dim(*value).is_some();
        if !data.results.iter().chain(&data.op.operands()).any(is_wide) {
            return Some(Role::Narrow);
        }
        let once =
            |&value: &Value| kernel.ty(value).axes.iter().filter(|&&axis| axis == self.axis).count() <= 1;
        let inner = || nested(kernel, inst).into_iter().map(|inner| &kernel.insts[inner].op);
        let by_chunks = match &data.op {
            Op::View { source, dims } => {
                self.dim(data.results[0]).and_then(|dim| dims[dim]) == self.dim(*source)
            }
            Op::Reshape(source) => self.reshape_keeps_axis(kernel.ty(*source), kernel.ty(data.results[0])),
            Op::Gather { source, dim, .. } => self.dim(*source) != Some(*dim),
            Op::Asm(asm) => asm.pure && asm.pack == 1,
            Op::Print(_) | Op::Snippet(_) => false,
            // The combiner is applied to whole chunks, lane by lane.
            op if self.crosses_chunks(op) => inner().all(|op| op.regions().is_empty()),
            Op::For { .. } | Op::While { .. } | Op::If { .. } => {
                let can_repeat = |op: &Op| !op.has_effect() || matches!(op, Op::Assert { .. });
                data.results.iter().all(is_wide)
                    && inner().all(|op| can_repeat(op) && !self.crosses_chunks(op))
            }
            _ => true,
        };
        let is_sink = data.op.has_effect() || !data.results.iter().any(is_wide);
        (by_chunks && data.results.iter().all(once)).then_some(if is_sink { Role::Sink } else { Role::Wide })
    }

    fn reshape_keeps_axis(&self, from: &Type, to: &Type) -> bool {
        let [from, to] =
            [from, to].map(|ty| Vec::from_iter(ty.axes.iter().filter(|&&axis| axis != Axis::UNIT)));
        let [from, to] = [&from, &to].map(|axes| Vec::from_iter(axes.split(|&&axis| axis == self.axis)));
        from.len() == 2 && to.len() == 2 && (from[0] == to[0] || from[1] == to[1])
    }

    fn pending(&self, sink: Inst) -> Option<Pending> {
        let (mut insts, mut stack) = (BTreeSet::from([sink]), vec![sink]);
        while let Some(inst) = stack.pop() {
            let inside = nested(self.kernel, inst);
            let wide = reads(self.kernel, inst).into_iter().filter(|&value| self.dim(value).is_some());
            for producer in wide.filter_map(|value| self.kernel.producer(value)) {
                // An atomic cannot be repeated for its result.
                (self.roles[producer] == Role::Wide).then_some(())?;
                if !inside.contains(&producer) && insts.insert(producer) {
                    stack.push(producer);
                }
            }
        }
        let ops = insts.iter().map(|&inst| &self.kernel.insts[inst].op).filter(|op| self.crosses_chunks(op));
        let ways = BTreeSet::from_iter(ops.filter_map(|op| match op {
            Op::Scan { reverse, .. } => Some(*reverse),
            // With no identity, the partials start as the first chunk, which must be full.
            Op::Reduce { combine: Combine::Region(_), .. } => Some(false),
            _ => None,
        }));
        (ways.len() <= 1).then(|| Pending {
            sink,
            insts: Vec::from_iter(insts),
            backwards: ways.first().copied(),
        })
    }

    fn schedule(&mut self, region: Region) -> Option<()> {
        let (kernel, mut backlog) = (self.kernel, Backlog::default());
        for &inst in &kernel.regions[region].insts {
            match self.roles[inst] {
                Role::Wide => {}
                Role::Sink => self.add_sink(region, &mut backlog, self.pending(inst)?),
                Role::Narrow => {
                    self.add_narrow(region, &mut backlog, inst);
                    kernel.insts[inst].op.regions().into_iter().try_for_each(|inner| self.schedule(inner))?;
                }
            }
        }
        self.flush(region, &mut backlog, true);
        Some(())
    }

    fn waits(&self, backlog: &Backlog, insts: &[Inst]) -> bool {
        insts
            .iter()
            .flat_map(|&inst| reads(self.kernel, inst))
            .any(|value| backlog.unavailable.contains(&value))
    }

    fn add_sink(&mut self, region: Region, backlog: &mut Backlog, new: Pending) {
        let clashes = |other: &Pending| {
            other.backwards.zip(new.backwards).is_some_and(|(a, b)| a != b)
                || self.order.conflicts(&other.insts, &new.insts).any(|(a, b)| !self.order.same_lanes(a, b))
        };
        let clash = backlog.sinks.iter().any(clashes);
        if clash || self.waits(backlog, &new.insts) {
            self.flush(region, backlog, clash);
        }
        backlog.unavailable.extend(&self.kernel.insts[new.sink].results);
        backlog.sinks.push(new);
    }

    fn add_narrow(&mut self, region: Region, backlog: &mut Backlog, inst: Inst) {
        let data = &self.kernel.insts[inst];
        let is_control_flow = matches!(data.op, Op::For { .. } | Op::While { .. } | Op::If { .. });
        if is_control_flow || data.op.has_effect() || self.order.matters(inst) {
            let clashes = |other: &Pending| self.order.conflicts(&other.insts, &[inst]).next().is_some();
            let all = is_control_flow || backlog.sinks.iter().any(clashes);
            if all || self.waits(backlog, &[inst]) {
                self.flush(region, backlog, all);
            }
        } else if self.waits(backlog, &[inst]) {
            backlog.unavailable.extend(&data.results);
            return backlog.followers.push(inst);
        }
        self.steps[region].push(Step::Once(inst));
    }

    /// Gives the backlog its loop. Unless `all` must go, a write in place stays behind for a later loop, since
    /// that loop may have to read the old elements again.
    fn flush(&mut self, region: Region, backlog: &mut Backlog, all: bool) {
        let (mut insts, mut backwards) = (Vec::new(), false);
        for pending in std::mem::take(&mut backlog.sinks).into_iter().rev() {
            let conflicts = |others| self.order.conflicts(&[pending.sink], others).collect::<Vec<_>>();
            let in_place = !conflicts(&pending.insts).is_empty();
            let awaited =
                conflicts(&insts).into_iter().any(|(write, other)| self.order.precedes(write, other));
            if !all && in_place && !awaited {
                backlog.sinks.insert(0, pending);
            } else {
                backwards |= pending.backwards == Some(true);
                insts.extend(pending.insts);
            }
        }
        self.order.sort(&mut insts);
        if !insts.is_empty() {
            self.steps[region].push(Step::Loop { insts, backwards });
        }
        self.steps[region].extend(backlog.followers.drain(..).map(Step::Once));
        backlog.unavailable.clear();
    }
}
