//! The elements that one load, store or atomic touches during a launch.
//!
//! A *point* names one of its lanes: a program's place along each dimension of the grid, the turn of each
//! loop around it, and the lane's coordinates. Points for an address are guessed as if indices were linear,
//! and then confirmed by computing them, so that what is found is certain whatever the arithmetic.

use super::probe::{Element, Probe, Setting, Term};
use ferrion_ir::{Access, Inst, Number, Op, Region, Value};

/// An access at one point.
#[derive(Clone)]
pub struct Visit {
    pub point: Vec<i64>,
    /// How many values each coordinate can take there.
    pub counts: Vec<i64>,
    pub element: Option<Element>,
    /// Whether the access happens.
    pub reached: Term,
}

impl Visit {
    pub fn may_happen(&self) -> bool {
        self.element.is_some() && self.reached.number().is_none_or(Number::as_bool)
    }
}

pub struct Touch<'a> {
    setting: &'a Setting<'a>,
    pub inst: Inst,
    pub op: &'a Op,
    pub access: &'a Access,
    /// The regions that hold it, outermost first, each with its owner.
    around: Vec<(Inst, Region)>,
    pub loops: Vec<Inst>,
    pub samples: Vec<Visit>,
    /// A point in the middle, and its neighbour along each coordinate that has one.
    pub middle: Visit,
    pub steps: Vec<Option<Visit>>,
    slopes: Vec<i128>,
}

impl<'a> Touch<'a> {
    pub fn new(setting: &'a Setting<'a>, inst: Inst) -> Touch<'a> {
        let (kernel, uses) = (setting.of.kernel, &setting.of.uses);
        let op = &kernel.insts[inst].op;
        let holder = |inst: Inst| uses.owner(uses.place(inst).0).map(|owner| (owner, uses.place(inst).0));
        let mut around = Vec::from_iter(std::iter::successors(holder(inst), |&(owner, _)| holder(owner)));
        around.reverse();
        let is_loop = |&inst: &Inst| matches!(kernel.insts[inst].op, Op::For { .. });
        let loops = around.iter().map(|&(owner, _)| owner).filter(is_loop).collect();
        let middle =
            Visit { point: Vec::new(), counts: Vec::new(), element: None, reached: Term::Sampled(0) };
        let access = op.access().expect("it accesses memory");
        let mut touch = Touch {
            setting,
            inst,
            op,
            access,
            around,
            loops,
            samples: Vec::new(),
            middle,
            steps: Vec::new(),
            slopes: Vec::new(),
        };

        touch.middle = touch.visit(&|_, count| (count - 1) / 2);
        let Visit { point, counts, .. } = touch.middle.clone();
        let varying = Vec::from_iter((0..point.len()).filter(|&at| counts[at] > 1));
        touch.steps =
            (0..point.len()).map(|at| varying.contains(&at).then(|| touch.moved(&point, at, 1))).collect();
        let slope = |at: usize| {
            let between = |from: &Visit, to: &Visit| Some(to.element?.address - from.element?.address);
            // In a short last tile, the middle lane's neighbour may lie past the end.
            between(&touch.middle, touch.steps[at].as_ref()?).or_else(|| {
                let first = |turn| touch.visit(&|own, _| if own == at { turn } else { 0 });
                between(&first(0), &first(1))
            })
        };
        touch.slopes = (0..point.len()).map(|at| slope(at).unwrap_or(0)).collect();
        let programs = kernel.grid.len();
        let mut samples = vec![touch.visit(&|_, _| 0), touch.visit(&|_, _| 1), touch.middle.clone()];
        samples.push(touch.visit(&|_, count| count - 1));
        samples.push(touch.visit(&|at, count| if at < programs { 0 } else { count - 1 }));
        for far in [1, i64::MAX] {
            samples.extend(varying.iter().map(|&own| touch.visit(&|at, _| if at == own { far } else { 0 })));
        }
        for sample in samples.into_iter().filter(Visit::may_happen) {
            if touch.samples.iter().all(|seen| seen.point != sample.point) {
                touch.samples.push(sample);
            }
        }
        touch
    }

    /// The coordinates from here on are the lane's.
    pub fn first_lane(&self) -> usize {
        self.setting.of.kernel.grid.len() + self.loops.len()
    }

    fn block(&self) -> Value {
        match *self.op {
            Op::Store(_, value) => value,
            _ => self.setting.of.kernel.insts[self.inst].results[0],
        }
    }

    /// At the point whose coordinates `choose` gives, from each one's number and count. They are clamped.
    pub fn visit(&self, choose: &dyn Fn(usize, i64) -> i64) -> Visit {
        let (setting, kernel) = (self.setting, self.setting.of.kernel);
        let mut visit = Visit {
            point: Vec::new(),
            counts: Vec::new(),
            element: None,
            reached: Term::Known(Number::from_bool(true)),
        };
        let next = |visit: &mut Visit, count: i64| {
            visit.reached = visit.reached.and(Term::Known(Number::from_bool(count > 0)));
            visit.point.push(choose(visit.point.len(), count).min(count - 1).max(0));
            visit.counts.push(count);
        };
        (0..kernel.grid.len()).for_each(|dim| next(&mut visit, setting.programs(dim)));
        let mut probe = Probe::new(setting, &visit.point);
        for &(owner, region) in &self.around {
            let entered = match kernel.insts[owner].op {
                Op::For { begin, end, step, .. } => {
                    let bounds = [begin, end, step].map(|bound| probe.lane(bound, &[]));
                    let count = match bounds.map(|bound| bound.int().map(i128::from)) {
                        [_, _, Some(0)] => Some(0),
                        [Some(begin), Some(end), Some(step)] => {
                            Some((end - begin + step - step.signum()) / step)
                        }
                        _ => None,
                    };
                    next(&mut visit, count.map_or(1, |count| count.clamp(0, i64::MAX.into()) as i64));
                    probe.turns.extend(visit.point.last().map(|&turn| (owner, turn)));
                    if count.is_some() { continue } else { Term::of("for", &bounds) }
                }
                Op::If { condition, then, .. } => match probe.lane(condition, &[]) {
                    Term::Known(choice) => {
                        Term::Known(Number::from_bool(choice.as_bool() == (region == then)))
                    }
                    condition => Term::of(region == then, &[condition]),
                },
                _ => Term::Sampled(0),
            };
            visit.reached = visit.reached.and(entered);
        }
        kernel.ty(self.block()).axes.iter().for_each(|&axis| next(&mut visit, setting.length(axis)));
        let lane = &visit.point[self.first_lane()..];
        visit.element = probe.element(self.access, lane);
        visit.reached =
            self.access.mask.map_or(visit.reached, |mask| visit.reached.and(probe.lane(mask, lane)));
        visit
    }

    /// At `point`, but `distance` further along one coordinate.
    pub fn moved(&self, point: &[i64], along: usize, distance: i64) -> Visit {
        self.visit(&|at, _| point[at].saturating_add(if at == along { distance } else { 0 }))
    }

    /// By how many bytes the address grows along a coordinate.
    pub fn slope(&self, along: usize) -> i128 {
        self.slopes[along]
    }

    /// Whether it names another element than `visit` does, at some other value of one coordinate.
    pub fn moves(&self, visit: &Visit, along: usize) -> bool {
        let elsewhere = |to| self.visit(&|at, _| if at == along { to } else { visit.point[at] }).element;
        [0, 1, visit.counts[along] / 2, i64::MAX].into_iter().any(|to| elsewhere(to) != visit.element)
    }

    /// A visit of `element` that keeps the coordinates that `fixed` gives, if the guess finds one.
    pub fn solve(&self, element: Element, fixed: &dyn Fn(usize) -> Option<i64>) -> Option<Visit> {
        let Visit { point: middle, counts, .. } = &self.middle;
        let start = |at: usize| fixed(at).unwrap_or(if self.slope(at) < 0 { counts[at] - 1 } else { 0 });
        let mut point = Vec::from_iter((0..middle.len()).map(start));
        let mut rest = element.address - self.guess(&point)?;
        let mut free =
            Vec::from_iter((0..point.len()).filter(|&at| fixed(at).is_none() && self.slope(at) != 0));
        free.sort_by_key(|&at| -self.slope(at).abs());
        for at in free {
            let steps = (rest / self.slope(at).abs()).clamp(0, (counts[at] - 1).into());
            point[at] += (steps * self.slope(at).signum()) as i64;
            rest -= steps * self.slope(at).abs();
        }
        let visit = (rest == 0).then(|| self.visit(&|at, _| point[at]))?;
        (visit.element == Some(element) && visit.may_happen()).then_some(visit)
    }

    /// The address at `point`, if indices are linear.
    pub fn guess(&self, point: &[i64]) -> Option<i128> {
        let offset = |at: usize| self.slope(at).saturating_mul((point[at] - self.middle.point[at]).into());
        Some((0..point.len()).map(offset).fold(self.middle.element?.address, i128::saturating_add))
    }

    fn probe<'v>(&self, visit: &'v Visit) -> (Probe<'a>, &'v [i64]) {
        let (program, rest) = visit.point.split_at(self.setting.of.kernel.grid.len());
        let mut probe = Probe::new(self.setting, program);
        probe.turns = self.loops.iter().copied().zip(rest.iter().copied()).collect();
        (probe, &rest[self.loops.len()..])
    }

    /// What a store or an exchange writes.
    pub fn written(&self, visit: &Visit) -> Option<Term> {
        let (Op::Store(_, value) | Op::Atomic { value, op: ferrion_ir::AtomicOp::Exchange, .. }) = *self.op
        else {
            return None;
        };
        let (mut probe, lane) = self.probe(visit);
        Some(probe.lane(value, lane))
    }

    /// Whether it writes something else than what the element held.
    pub fn changes(&self, visit: &Visit) -> bool {
        let (mut probe, lane) = self.probe(visit);
        self.written(visit) != Some(probe.held(self.access, lane))
    }

    /// Whether a load's lane is surely used, rather than discarded by a `where` or a mask.
    pub fn is_used(&self, visit: &Visit) -> bool {
        let (kernel, uses) = (self.setting.of.kernel, &self.setting.of.uses);
        let (mut probe, lane) = self.probe(visit);
        let mut holds = |condition: Value| probe.lane(condition, lane).number().map(Number::as_bool);
        let (mut seen, mut next) = (vec![self.block()], 0);
        while let Some(&value) = seen.get(next) {
            next += 1;
            for data in uses.users(value).iter().map(|&user| &kernel.insts[user]) {
                match data.op {
                    Op::Select { condition, on_true, on_false }
                        if condition != value
                            && on_true != on_false
                            && holds(condition) != Some(on_true == value) => {}
                    Op::Store(Access { mask: Some(mask), .. }, _)
                        if holds(mask) != Some(true) && mask != value => {}
                    ref op if !op.is_elementwise() || seen.len() > 64 => return true,
                    _ => seen.extend(data.results.first().filter(|result| !seen.contains(result))),
                }
            }
            if !uses.yields(value).is_empty() {
                return true;
            }
        }
        false
    }
}
