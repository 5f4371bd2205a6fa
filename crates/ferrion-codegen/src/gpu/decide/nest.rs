//! Grouped work: programs whose outer loops have independent turns, in numbers that differ from group to group, as
//! in `for e in grid(experts): for t in tile(offsets[e], offsets[e + 1])`. Each such turn is as good as a program.

use super::{Context, Residence};
use ferrion_ir::{Inst, Op, Region, Value};
use std::collections::BTreeSet;

/// Every block walks over all the groups, which takes about 100 cycles for each.
const MOST_GROUPS: u64 = 512;
/// What stands outside the loops is repeated for each turn, so its blocks must be small.
const MOST_REPEATED_ELEMENTS: u64 = 1024;

#[derive(Clone, Debug)]
pub struct Nest {
    /// Outermost first. Their bounds stand in the kernel's body.
    pub loops: Vec<Inst>,
    /// The condition of a branch around them.
    pub guard: Option<Value>,
    /// The dimensions of the grid that those follow. A group is the programs that agree along them.
    pub group_dims: Vec<usize>,
    /// Whether there may be more than one group.
    pub has_groups: bool,
}

impl Context<'_> {
    /// The kernel's nest, if so many `blocks` would share its turns better than its programs.
    pub fn nest(&self, blocks: u32) -> Option<Nest> {
        let kernel = self.kernel;
        let (mut next, mut guard, mut loops) = (self.sole_control(kernel.body), None, Vec::new());
        if let Op::If { condition, then, otherwise } = *self.op(next?) {
            (kernel.insts[next?].results.is_empty() && kernel.regions[otherwise].insts.is_empty())
                .then_some(())?;
            (next, guard) = (self.sole_control(then), Some(condition));
        }
        while let Some(around) = next.filter(|&around| self.has_independent_turns(around)) {
            loops.push(around);
            next = self.sole_control(self.op(around).regions()[0]);
        }
        let body = self.op(*loops.first()?).regions()[0];
        let checks = self.order.iter().copied().filter(|&inst| {
            matches!(self.op(inst), Op::Assert { .. }) && self.uses.ancestor_in(body, inst).is_none()
        });
        let bounds: Vec<Value> = loops.iter().flat_map(|&around| self.op(around).operands()).collect();
        let is_loaded = self.sources(bounds.clone()).iter().any(|&inst| matches!(self.op(inst), Op::Load(_)));
        let checked = checks.flat_map(|check| self.op(check).operands());
        let of_group = self.sources(checked.chain(bounds).chain(guard).collect());
        let follows = |&dim: &usize| of_group.iter().any(|&inst| *self.op(inst) == Op::ProgramId(dim));
        let group_dims: Vec<usize> = self.choices.order.iter().copied().filter(follows).collect();
        let count = |dims: &[usize]| {
            dims.iter().try_fold(1u64, |all, &dim| Some(all.saturating_mul(kernel.grid[dim].static_count()?)))
        };
        let (groups, programs) = (count(&group_dims), count(&self.choices.order));
        let pays = is_loaded || programs.is_some_and(|programs| programs < blocks.into());
        let has_groups = groups.is_none_or(|groups| groups > 1);
        (pays && groups.is_none_or(|groups| groups <= MOST_GROUPS)).then_some(Nest {
            loops,
            guard,
            group_dims,
            has_groups,
        })
    }

    /// The one loop or branch of `region`, if all else in it may be repeated at little cost.
    fn sole_control(&self, region: Region) -> Option<Inst> {
        let (controls, others): (Vec<Inst>, Vec<Inst>) =
            self.kernel.regions[region].insts.iter().partition(|&&inst| !self.op(inst).regions().is_empty());
        let is_small = |&value: &Value| {
            self.residence[value] != Residence::Stored
                || self.kernel.ty(value).elements() <= MOST_REPEATED_ELEMENTS
        };
        let is_light = |inst: Inst| match self.op(inst) {
            Op::Assert { .. } => true,
            Op::Load(access) if !self.is_read_only(access) => false,
            op => {
                !op.has_effect()
                    && !matches!(op, Op::Dot { .. })
                    && self.kernel.insts[inst].results.iter().all(is_small)
            }
        };
        (controls.len() == 1 && others.into_iter().all(is_light)).then(|| controls[0])
    }

    fn has_independent_turns(&self, around: Inst) -> bool {
        let Op::For { begin, end, step, ref inits, .. } = *self.op(around) else { return false };
        inits.is_empty()
            && self.plain_step(step).is_some()
            && [begin, end, step].iter().all(|&bound| self.uses.home(self.kernel, bound) == self.kernel.body)
            && self.has_unordered_turns(around)
    }

    /// The instructions that `values` come from.
    fn sources(&self, mut values: Vec<Value>) -> BTreeSet<Inst> {
        let mut found = BTreeSet::new();
        while let Some(value) = values.pop() {
            if let Some(inst) = self.kernel.producer(value).filter(|&inst| found.insert(inst)) {
                values.extend(self.op(inst).operands());
            }
        }
        found
    }
}
