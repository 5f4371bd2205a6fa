//! Keeps every access inside its tensor. It is the builder's last step, since only then is it known which lanes
//! the kernel discards.
//!
//! An index that cannot be proved to lie inside (`prove`) masks its access (`indices`), and is asserted
//! where its lanes are used (`follow`), unless it can be checked before its loop (`ranges`). An assertion that sizes alone break is an error at once (`foresee`).

mod edit;
mod follow;
mod foresee;
mod guards;
mod indices;
mod prove;
mod ranges;

pub(crate) use indices::runs;

use super::{Block, Builder, Operand};
use crate::{Access, Condition, Inst, Kernel, Loc, Op, Region, Result, SecondaryMap, SymbolDef, Value};
use edit::{Editor, Gap, User};
use follow::{Extent, Spoiled};
use foresee::Foresight;
use prove::Prover;
use ranges::Visited;
use std::collections::{BTreeMap, HashMap, HashSet};

const REMEDY: &str = "Keep the index in range, or discard those lanes with `torch.where` or an `extra_mask`.";

/// A user's index into a block.
pub(crate) struct Position {
    /// A copy of the index, which only what is picked with it reads.
    pub value: Value,
    pub length: Value,
    pub valid: Option<Value>,
    what: String,
}

/// What an error says of an index. The copies that unrolling makes have one, and are followed together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    loc: Loc,
    /// Such as "dimension 0 of `x`".
    name: String,
    /// In the traced call.
    size: Option<i128>,
}

/// An index that may be out of range.
struct Check {
    /// The access, or the loop before which it is checked.
    inst: Inst,
    index: Value,
    spoiled: Spoiled,
    /// Whether it is wrong whatever becomes of the spoiled lanes.
    is_final: bool,
}

struct Checker<'a> {
    builder: &'a Builder,
    editor: Editor<'a>,
    /// The values that come from memory, and those that come from an index that may be out of range.
    loaded: SecondaryMap<Value, bool>,
    suspect: SecondaryMap<Value, bool>,
    used: HashMap<(Value, Extent), bool>,
    /// For the body of a loop, what was checked before the loop; and the dimensions of accesses that it was for.
    settled: SecondaryMap<Region, Vec<Value>>,
    checked_before: HashSet<(Inst, usize)>,
    /// While such a check is weighed, the positions of its access. `used` holds only for them.
    visited: Option<Visited>,
    /// Each new assertion's subject, and the indices that it checks.
    asserted: HashMap<Inst, (Subject, Vec<Value>)>,
    /// Changes to old instructions. They wait, so that a check is not taken for a mask of the user's.
    accesses: Vec<(Inst, Access)>,
    conditions: Vec<Condition>,
}

impl Builder {
    /// `index`, whose lanes must lie in `0..length` unless what is computed from them is discarded.
    pub(crate) fn checked_position(&mut self, index: Block, length: Operand, what: &str) -> Result<Block> {
        let valid = self.valid_lanes(index);
        let length = self.convert(length, self.weak_int_dtype(&[length]));
        let value = self.append(Op::Cast(index.value), vec![self.type_of(index.value)])[0];
        self.positions.push(Position { value, length, valid, what: what.into() });
        Ok(Block { value, ..index })
    }

    pub(crate) fn check_indices(&self, kernel: &mut Kernel) -> Result<()> {
        let order = kernel.walk(kernel.body);
        let mut checker = Checker {
            builder: self,
            editor: Editor::new(kernel),
            loaded: SecondaryMap::new(),
            suspect: SecondaryMap::new(),
            used: HashMap::new(),
            settled: SecondaryMap::new(),
            checked_before: HashSet::new(),
            visited: None,
            asserted: HashMap::new(),
            accesses: Vec::new(),
            conditions: Vec::new(),
        };
        checker.run(&order);
        let Checker { editor, asserted, accesses, conditions, .. } = checker;
        editor.finish();
        for (inst, new) in accesses {
            if let Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } =
                &mut kernel.insts[inst].op
            {
                *access = new;
            }
        }
        kernel.require(conditions);
        if asserted.is_empty() { Ok(()) } else { self.foresee(kernel, &asserted) }
    }

    /// Raises what the traced call would, with the least block sizes and with the greatest.
    fn foresee(&self, kernel: &Kernel, asserted: &HashMap<Inst, (Subject, Vec<Value>)>) -> Result<()> {
        let [least, greatest] = [false, true].map(|is_greatest| {
            let size = |wanted| {
                kernel.symbols.values().find_map(|symbol| match *symbol {
                    SymbolDef::Tuned { site, min, max, .. } if site == wanted => {
                        Some(if is_greatest { max } else { min })
                    }
                    _ => None,
                })
            };
            let lengths = kernel.symbol_lengths(&size);
            lengths.map_or(Vec::new(), |lengths| {
                Foresight { kernel, scalars: &self.scalar_examples, lengths }.failures()
            })
        });
        let is_certain =
            |inst: &Inst| asserted.contains_key(inst) && greatest.iter().any(|(other, ..)| other == inst);
        let Some((inst, mut error, witness)) = least.into_iter().find(|(inst, ..)| is_certain(inst)) else {
            return Ok(());
        };
        let (Subject { name, size, .. }, indices) = &asserted[&inst];
        let positions =
            witness.iter().filter(|((value, _), _)| indices.contains(value)).map(|(_, it)| it.as_int());
        if let Some(size) = *size
            && let Some(position) = positions.filter(|position| !(0..size).contains(position)).min()
        {
            (error.cause, error.remedy) =
                (format!("the index reaches {position} in {name}, of size {size}"), REMEDY.into());
        }
        Err(error)
    }
}

impl Checker<'_> {
    fn run(&mut self, order: &[Inst]) {
        let kernel = &*self.editor.kernel;
        let reads = order.iter().filter(|&&inst| kernel.insts[inst].op.access().is_some());
        self.loaded = self.reached(reads.flat_map(|&inst| kernel.insts[inst].results.clone()).collect());
        let (mut checks, mut clamps) = (Vec::new(), Vec::new());
        for &inst in order {
            match self.editor.kernel.insts[inst].op {
                Op::For { .. } => clamps.extend(self.check_loop(inst, &mut checks).map(|end| (inst, end))),
                _ => self.check_access(inst, &mut checks),
            }
        }
        self.builder.positions.iter().for_each(|position| checks.extend(self.check_position(position)));

        self.assert_all(checks);
        for (inst, clamped) in clamps {
            if let Op::For { end, .. } = &mut self.editor.kernel.insts[inst].op {
                *end = clamped;
            }
        }
    }

    fn assert_all(&mut self, checks: Vec<(Subject, Check)>) {
        self.suspect = self.reached(checks.iter().filter_map(|(_, check)| self.origin(check.inst)).collect());
        self.visited = None;
        self.used.clear();
        // One index often serves two loads, and if one of them is used, the other need not be followed.
        let key = |this: &Self, check: &Check| {
            (check.spoiled.sound.value, this.editor.region_at(this.editor.before[check.inst]))
        };
        let (mut direct, mut groups) = (HashSet::new(), BTreeMap::<Subject, Vec<Check>>::new());
        for (subject, check) in checks {
            if check.is_final
                || self.origin(check.inst).is_none_or(|it| self.is_used(it, check.spoiled.extent))
            {
                direct.insert(key(self, &check));
            }
            groups.entry(subject).or_default().push(check);
        }
        for (subject, checks) in groups {
            let (mut assertions, mut origins) = (Vec::new(), Vec::new());
            for check in &checks {
                match self.origin(check.inst).filter(|_| !direct.contains(&key(self, check))) {
                    Some(origin) => origins.push((origin, check.spoiled.clone())),
                    None => assertions.push((
                        self.editor.before[check.inst],
                        check.spoiled.sound.value,
                        vec![check.index],
                    )),
                }
            }
            self.editor.loc = subject.loc;
            let indices = || checks.iter().map(|check| check.index).collect();
            assertions.extend(self.follow(&origins).into_iter().map(|(gap, sound)| (gap, sound, indices())));
            let message = format!("an index is out of range for {}. {REMEDY}", subject.name);
            for (gap, sound, indices) in assertions {
                if !self.is_proved(gap, sound)
                    && let Some(inst) = self.editor.assert(gap, sound, &message)
                {
                    self.asserted.insert(inst, (subject.clone(), indices));
                }
            }
        }
    }

    fn loc(&self, inst: Inst) -> Loc {
        self.editor.kernel.insts[inst].loc
    }

    /// The value whose lanes a bad index of `inst` spoils; `None` if it is wrong whatever follows.
    fn origin(&self, inst: Inst) -> Option<Value> {
        let data = &self.editor.kernel.insts[inst];
        matches!(data.op, Op::Load(_) | Op::Cast(_)).then(|| data.results[0])
    }

    /// The values that are computed from `pending`. A loop's index is not computed from its bounds.
    fn reached(&self, mut pending: Vec<Value>) -> SecondaryMap<Value, bool> {
        let (kernel, mut reached) = (&*self.editor.kernel, SecondaryMap::new());
        while let Some(value) = pending.pop() {
            if std::mem::replace(&mut reached[value], true) {
                continue;
            }
            for &user in &self.editor.users[value] {
                pending.extend(match user {
                    User::Yield(region, at) => {
                        self.editor.owners[region].map_or(Vec::new(), |it| self.slot_values(it, at))
                    }
                    User::Operand(inst, at) => match kernel.insts[inst].op {
                        Op::For { .. } => {
                            at.checked_sub(3).map_or(Vec::new(), |slot| self.slot_values(inst, slot))
                        }
                        Op::While { .. } => self.slot_values(inst, at),
                        _ => kernel.insts[inst].results.clone(),
                    },
                });
            }
        }
        reached
    }

    /// A prover that knows what holds at `gap`.
    fn prover(&self, gap: Gap) -> Prover<'_> {
        let kernel = &*self.editor.kernel;
        let mut prover = Prover::new(self.builder, kernel);
        for (owner, region) in Vec::from_iter(self.editor.enclosing(gap)).into_iter().rev() {
            if let Op::If { condition, then, .. } = kernel.insts[owner].op {
                prover.assume(condition, &Vec::new(), region == then);
            }
            self.settled[region].iter().for_each(|&fact| prover.assume(fact, &Vec::new(), true));
        }
        prover
    }

    fn is_proved(&mut self, gap: Gap, condition: Value) -> bool {
        let mut prover = self.prover(gap);
        let lane = prover.lane_of(condition);
        prover.holds(condition, &lane).map(|conditions| self.conditions.extend(conditions)).is_some()
    }
}
