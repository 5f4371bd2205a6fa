//! Why a kernel's results may differ from run to run. Unlike a race, that need not be certain.

use super::meetings::Meetings;
use super::touch::{Touch, Visit};
use ferrion_ir::{AtomicOp, Error, ErrorKind, Op};

pub struct Doubt {
    pub error: Error,
    /// The alias set, if it is only loaded indices that may meet there.
    pub scattered: Option<u32>,
}

impl Meetings<'_> {
    /// It ends with the first that no check at run time could settle.
    pub fn doubts(&self) -> Vec<Doubt> {
        let (kernel, mut doubts) = (self.setting.of.kernel, Vec::<Doubt>::new());
        let all = self.pairs().filter_map(|(write, other, is_first)| {
            let name = &kernel.tensors[write.access.tensor].name;
            let (cause, remedy) = match (write.op, other.op) {
                (Op::Atomic { .. }, Op::Atomic { .. }) => {
                    let why = self.order_matters(write)?;
                    let meet = || self.meetings(write, other).iter().any(|it| !self.are_apart(it).is_empty());
                    (scatters(write) || collides(write) || meet()).then_some(())?;
                    let remedy = "Sum in an inner loop, or store each program's part and merge the parts.";
                    (format!("atomics on `{name}` may meet at one element, and {why}"), remedy)
                }
                _ if self.may_race(write, other, is_first) => (
                    format!("several lanes may meet at one element of `{name}`"),
                    "Turn it into a gather: loop over the elements to write, and load what each needs.",
                ),
                _ => return None,
            };
            let cause = format!(
                "results must repeat exactly under `torch.use_deterministic_algorithms`, but {cause}"
            );
            let error = Error::new(ErrorKind::NotDeterministic, cause).remedy(remedy);
            let set = kernel.tensors[write.access.tensor].alias_set;
            Some(Doubt {
                error: error.at(kernel.location(write.inst)),
                scattered: (scatters(write) || scatters(other)).then_some(set),
            })
        });
        for doubt in all {
            let is_last = doubt.scattered.is_none();
            if doubts.iter().all(|known| known.scattered != doubt.scattered) {
                doubts.push(doubt);
            }
            if is_last {
                break;
            }
        }
        doubts
    }

    /// For two accesses of which one is no atomic.
    fn may_race(&self, write: &Touch, other: &Touch, is_first: bool) -> bool {
        let after_wait = &self.setting.of.after_wait;
        let differ = |a: &Visit, b: &Visit| write.written(a) != write.written(b);
        let conflicts =
            |visits| !self.are_apart(visits).is_empty() && self.conflicts(write, other, is_first, visits);
        let lanes_meet = if write.inst == other.inst {
            let middle = &write.middle;
            let repeats =
                |step: &Visit| middle.may_happen() && step.may_happen() && step.element == middle.element;
            scatters(write) && write.samples.windows(2).any(|pair| differ(&pair[0], &pair[1]))
                || unpinned(write)
                    .any(|step| step.reached.number().is_some() && repeats(step) && differ(step, middle))
        } else {
            scatters(write) || scatters(other)
        };
        let meetings = self.meetings(write, other);
        !after_wait[write.inst] && !after_wait[other.inst] && (lanes_meet || meetings.iter().any(conflicts))
    }

    fn order_matters(&self, atomic: &Touch) -> Option<&'static str> {
        let of = self.setting.of;
        let old = of.kernel.insts[atomic.inst].results[0];
        match *atomic.op {
            // The protocols between ranks count arrivals, and then add in a fixed order.
            _ if of.uses.count(old) > 0 && !of.kernel.waits() => {
                Some("the old values that they give depend on their order")
            }
            Op::Atomic { op: AtomicOp::Add, .. } if of.kernel.dtype(old).is_float() => {
                Some("a sum of floats depends on their order")
            }
            Op::Atomic { op: AtomicOp::Exchange | AtomicOp::CompareExchange, value, .. }
                if of.kernel.constant(value).is_none() =>
            {
                Some("the value that stays depends on their order")
            }
            _ => None,
        }
    }
}

/// The coordinates of programs and lanes along which no known index moves. Turns are in order.
fn unpinned<'t>(touch: &'t Touch) -> impl Iterator<Item = &'t Visit> {
    let turns = touch.first_lane() - touch.loops.len()..touch.first_lane();
    let steps =
        touch.steps.iter().enumerate().filter(move |&(at, _)| !turns.contains(&at) && touch.slope(at) == 0);
    steps.filter_map(|(_, step)| step.as_ref())
}

/// Whether only data keeps its lanes apart.
fn scatters(touch: &Touch) -> bool {
    let rest = |visit: &Visit| visit.element?.rest;
    unpinned(touch)
        .any(|step| rest(step).is_some_and(|own| own.is_sampled() || Some(own) != rest(&touch.middle)))
}

/// Whether its known indices fail to show that no two lanes name one element.
fn collides(touch: &Touch) -> bool {
    let is_linear = |visit: &Visit| visit.element.map(|element| element.address) == touch.guess(&visit.point);
    unpinned(touch).any(|step| step.may_happen() && touch.middle.may_happen())
        || !touch.samples.iter().all(is_linear)
}
