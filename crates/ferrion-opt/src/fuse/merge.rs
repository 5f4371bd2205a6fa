//! Joins groups, greedily and in order. Only near groups join, which keeps the time linear and lifetimes
//! short.

use super::Context;
use super::body::{Body, COLUMN, Level, ROW, Store};
use super::count::Count;
use super::group::{Group, Ready};
use super::index::Index;
use super::inline::fills_buffer;
use super::ports::Ports;
use ferrion_ir::SecondaryMap;
use ferrion_ir::program::Buffer;
use std::collections::BTreeSet;

/// How far apart two groups may stand, if they share a buffer and if they do not.
const WINDOW: usize = 48;
const NEIGHBOURS: usize = 6;

/// What may be joined. Each round takes what the earlier ones left, since their gains are greater.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// Formulas that share much memory, but for sums in bands that would keep another from being an epilogue.
    Formulas,
    Epilogues,
    /// Also those that only save a launch.
    Rest,
}

struct Merger<'c, 'a> {
    context: &'c Context<'a>,
    /// A group that has joined another is `None`.
    groups: Vec<Option<Group<'a>>>,
    joined: Vec<usize>,
    /// The groups that must run before each, under the numbers that they had at first.
    after: Vec<BTreeSet<usize>>,
    order: Vec<usize>,
    places: Vec<usize>,
    readers: SecondaryMap<Buffer, BTreeSet<usize>>,
    writers: SecondaryMap<Buffer, BTreeSet<usize>>,
}

pub fn merge<'a>(context: &Context<'a>, groups: Vec<Group<'a>>) -> Vec<Group<'a>> {
    let mut merger = Merger::new(context, groups);
    merger.sweep();
    for round in [Round::Formulas, Round::Epilogues, Round::Rest] {
        for later in 0..merger.groups.len() {
            while merger.join_best(later, round).is_some() {}
        }
        if round == Round::Epilogues {
            (0..merger.groups.len()).for_each(|group| merger.add_prologues(group));
            merger.sweep();
        }
    }
    merger.order.iter().filter_map(|&group| merger.groups[group].take()).collect()
}

impl<'c, 'a> Merger<'c, 'a> {
    fn new(context: &'c Context<'a>, groups: Vec<Group<'a>>) -> Self {
        let numbers = Vec::from_iter(0..groups.len());
        let mut merger = Merger {
            context,
            groups: vec![None; groups.len()],
            joined: numbers.clone(),
            after: Vec::new(),
            order: numbers.clone(),
            places: numbers,
            readers: SecondaryMap::new(),
            writers: SecondaryMap::new(),
        };
        for (number, group) in groups.into_iter().enumerate() {
            let mut after =
                BTreeSet::from_iter(group.reads().into_iter().flat_map(|it| merger.writers[it].clone()));
            for buffer in group.writes() {
                after.extend(&merger.readers[buffer]);
                after.extend(merger.writers[buffer].iter().filter(|_| !context.buffers[buffer].is_pieced));
            }
            merger.after.push(after);
            merger.replace(number, Some(group));
        }
        merger
    }

    fn replace(&mut self, number: usize, group: Option<Group<'a>>) {
        if let Some(old) = &self.groups[number] {
            old.reads().into_iter().for_each(|buffer| _ = self.readers[buffer].remove(&number));
            old.writes().into_iter().for_each(|buffer| _ = self.writers[buffer].remove(&number));
        }
        if let Some(new) = &group {
            new.reads().into_iter().for_each(|buffer| _ = self.readers[buffer].insert(number));
            new.writes().into_iter().for_each(|buffer| _ = self.writers[buffer].insert(number));
        }
        self.groups[number] = group;
    }

    fn is_needed(&self, buffer: Buffer, apart_from: &[usize]) -> bool {
        self.context.buffers[buffer].is_kept || self.readers[buffer].iter().any(|it| !apart_from.contains(it))
    }

    /// Drops the stores and the groups that nothing needs.
    fn sweep(&mut self) {
        for number in self.order.clone().into_iter().rev() {
            let Some(mut group) = self.groups[number].clone() else { continue };
            if let Group::Formulas(body) = &mut group {
                body.prune(|buffer| self.is_needed(buffer, &[]));
            }
            let is_live = group.writes().into_iter().any(|buffer| self.is_needed(buffer, &[]));
            self.replace(number, is_live.then_some(group));
        }
    }

    fn before(&self, group: usize) -> impl Iterator<Item = usize> {
        self.after[group].iter().map(|&first| {
            let mut number = first;
            while self.joined[number] != number {
                number = self.joined[number];
            }
            number
        })
    }

    /// The groups between the two that `later` needs, or `None` if one of those needs `earlier`.
    fn between(&self, earlier: usize, later: usize) -> Option<BTreeSet<usize>> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![later]);
        while let Some(group) = pending.pop() {
            for needed in self.before(group).filter(|&needed| needed != group) {
                if needed == earlier && group != later {
                    return None;
                }
                if self.places[needed] > self.places[earlier] && found.insert(needed) {
                    pending.push(needed);
                }
            }
        }
        Some(found)
    }

    fn join_best(&mut self, later: usize, round: Round) -> Option<()> {
        let Some(Group::Formulas(body)) = &self.groups[later] else { return None };
        let place = self.places[later];
        let sharing =
            body.loads().flat_map(|(buffer, _)| self.writers[buffer].iter().chain(&self.readers[buffer]));
        let is_near = |other: &&usize| (place.saturating_sub(WINDOW)..place).contains(&self.places[**other]);
        let mut candidates = BTreeSet::from_iter(sharing.filter(is_near).copied());
        if round == Round::Rest && self.context.seconds(body) < 2.0 * self.context.machine.launch {
            let alive =
                self.order[..place].iter().rev().take(WINDOW).filter(|&&it| self.groups[it].is_some());
            candidates.extend(alive.take(NEIGHBOURS));
        }
        let offers = candidates.into_iter().filter_map(|earlier| {
            let (gain, group) = self.offer(earlier, later, round).filter(|(gain, _)| *gain > 0.0)?;
            Some((gain, group, earlier, self.between(earlier, later)?))
        });
        let (_, group, earlier, needed) = offers.max_by(|a, b| a.0.total_cmp(&b.0))?;

        self.replace(earlier, None);
        self.replace(later, Some(group));
        self.joined[earlier] = later;
        let after = std::mem::take(&mut self.after[earlier]);
        self.after[later].extend(after);
        let start = self.places[earlier];
        self.order[start..=place].sort_by_key(|group| (!needed.contains(group), *group != later));
        (start..=place).for_each(|at| self.places[self.order[at]] = at);
        Some(())
    }

    /// The seconds that joining them saves, and the group that they make.
    fn offer(&self, earlier: usize, later: usize, round: Round) -> Option<(f64, Group<'a>)> {
        let (context, Some(Group::Formulas(second))) = (self.context, &self.groups[later]) else {
            return None;
        };
        let pruned = |mut body: Body| {
            body.prune(|buffer| self.is_needed(buffer, &[earlier, later]));
            body
        };
        match self.groups[earlier].as_ref()? {
            Group::Formulas(first) => {
                let feeds = second.loads().any(|(buffer, _)| self.writers[buffer].contains(&earlier));
                let is_elementwise = first.extents.len().min(second.extents.len()) == 1;
                if round != Round::Rest && is_elementwise && (first.has_bands() || second.has_bands()) {
                    return None;
                }
                (round != Round::Epilogues).then_some(())?;
                let body = pruned(joined(context, first, second, false)?);
                let gain = context.seconds(first) + context.seconds(second) - context.seconds(&body);
                let least = if feeds || round == Round::Rest { 0.0 } else { 1.5 * context.machine.launch };
                (gain > least).then_some((gain, Group::Formulas(body)))
            }
            Group::Ready(ready) if round != Round::Formulas && second.extents.len() == 1 => {
                let (tensor, first) = self.epilogue(earlier, ready, second)?;
                let body = pruned(joined(context, &first, second, true)?);
                let gain = context.epilogue_seconds(&first) + context.seconds(second)
                    - context.epilogue_seconds(&body);
                let mut ready = ready.clone();
                ready.ports[tensor] = Some(body);
                Some((gain, Group::Ready(ready)))
            }
            Group::Ready(_) => None,
        }
    }

    /// The tensor of the ready kernel whose epilogue `second` could join, and that epilogue so far.
    fn epilogue(&self, number: usize, ready: &Ready<'a>, second: &Body) -> Option<(usize, Body)> {
        let is_read = |buffer: Buffer| second.loads().any(|load| load.0 == buffer);
        let feeds = |&tensor: &usize| match &ready.ports[tensor] {
            Some(body) => body.stores.iter().any(|store| is_read(store.buffer)),
            None => is_read(ready.launch.tensors[tensor].buffer),
        };
        let tensor = (0..ready.ports.len()).filter(|&tensor| ready.uses[tensor].writes).find(feeds)?;
        let mut rest = ready.clone();
        rest.ports[tensor] = Some(Body::default());
        let (rest, buffer) = (Group::Ready(rest), ready.launch.tensors[tensor].buffer);
        let (reads, writes) = (rest.reads(), rest.writes());
        let disturbs = |written: Buffer| {
            reads.contains(&written) || writes.contains(&written) && !self.context.buffers[written].is_pieced
        };
        if writes.iter().any(|&it| is_read(it)) || second.stores.iter().any(|store| disturbs(store.buffer)) {
            return None;
        }
        let is_alone = !disturbs(buffer) && self.writers[buffer].iter().all(|&writer| writer == number);
        let plain = || Ports::of(self.context, ready).plain_epilogue(tensor).filter(|_| is_alone);
        Some((tensor, ready.ports[tensor].clone().or_else(plain)?))
    }

    /// Lets a ready kernel compute the elements that it loads, where that is faster.
    fn add_prologues(&mut self, number: usize) {
        let Some(Group::Ready(mut ready)) = self.groups[number].clone() else { return };
        for tensor in 0..ready.ports.len() {
            if !ready.uses[tensor].writes
                && let Some((source, prologue)) = self.prologue(&ready, tensor)
            {
                ready.ports[tensor] = Some(prologue);
                let after = self.after[source].clone();
                self.after[number].extend(after);
            }
        }
        self.replace(number, Some(Group::Ready(ready)));
    }

    fn prologue(&self, ready: &Ready<'a>, tensor: usize) -> Option<(usize, Body)> {
        let (context, buffer) = (self.context, ready.launch.tensors[tensor].buffer);
        let source = *self.writers[buffer].first().filter(|_| self.writers[buffer].len() == 1)?;
        let Some(Group::Formulas(formula)) = &self.groups[source] else { return None };
        let stays = |read: Buffer| self.writers[read].iter().all(|&it| self.places[it] < self.places[source]);
        let is_possible = fills_buffer(context, formula)
            && !context.buffers[buffer].is_given
            && formula.loads().all(|load| stays(load.0));
        is_possible.then_some(())?;
        let ports = Ports::of(context, ready);
        let (mut body, address) = ports.frame(tensor);
        let value = body.inline(formula, address.clone(), &context.sizes);
        body.stores.push(Store { buffer, address, value, level: Level::Lane, combine: None });
        body.prune(|_| true);
        // The formula's own launch goes only if all its readers do the same.
        let readers = &self.readers[buffer];
        let can_go = !context.buffers[buffer].is_kept
            && readers.iter().all(|&reader| matches!(self.groups[reader], Some(Group::Ready(_))));
        let saved = if can_go { context.seconds(formula) / readers.len() as f64 } else { 0.0 };
        (ports.prologue_seconds(tensor, &body) < saved).then_some((source, body))
    }
}

/// One body that does `first` and then `second`, over the variables of the one that has more. Those of an
/// epilogue always stay.
fn joined(context: &Context<'_>, first: &Body, second: &Body, is_epilogue: bool) -> Option<Body> {
    let first_leads = is_epilogue || first.extents.len() >= second.extents.len();
    let (leader, follower) = if first_leads { (first, second) } else { (second, first) };
    let own = Index::variables(&leader.extents);
    placements(context, leader, follower, is_epilogue).into_iter().find_map(|(variables, per_row)| {
        let mut sides = [(leader, &own, false), (follower, &variables, per_row)];
        sides.rotate_left(usize::from(!first_leads));
        let mut body = Body::new(leader.extents.clone());
        for (side, variables, per_row) in sides {
            body.append(side, variables, per_row, &context.sizes)?;
        }
        keeps_order(context, &body, first.stores.len()).then_some(body)
    })
}

/// The ways to give `follower`'s variables by `leader`'s, each with whether it then runs once for each row.
fn placements(
    context: &Context<'_>,
    leader: &Body,
    follower: &Body,
    is_epilogue: bool,
) -> Vec<(Vec<Index>, bool)> {
    let own = Index::variables(&leader.extents);
    let [extent] = &follower.extents[..] else {
        return Vec::from_iter((leader.extents == follower.extents).then_some((own, false)));
    };
    let per_row = *extent != Count::product(&leader.extents);
    if per_row && (is_epilogue || *extent != leader.extents[ROW]) {
        return Vec::new();
    }
    let mut found = vec![if per_row { own[ROW].clone() } else { Index::flat(&own, &leader.extents) }];
    // Any buffer that both walk whole says which positions belong together.
    let is_whole = |access: &(Buffer, &Index)| access.1.distinct() == *extent && access.1.is_dense();
    for (buffer, ours) in follower.accesses().filter(is_whole) {
        for (_, theirs) in leader.accesses().filter(|access| access.0 == buffer).filter(is_whole) {
            let reads_column = theirs.digits().iter().any(|digit| digit.variable() == Some(COLUMN));
            if ours.offset == theirs.offset && !(per_row && reads_column) {
                found.push(ours.solve(theirs, &context.sizes));
            }
        }
    }
    found.reverse();
    found.dedup();
    found.into_iter().map(|position| (vec![position], per_row)).collect()
}

/// Whether the stores from `split` on may happen while other programs still do the rest.
fn keeps_order(context: &Context<'_>, body: &Body, split: usize) -> bool {
    let (earlier, later) = body.stores.split_at(split);
    later.iter().all(|store| {
        let mut loads = body.loads().filter(|load| load.0 == store.buffer);
        (context.buffers[store.buffer].is_pieced || earlier.iter().all(|other| other.buffer != store.buffer))
            && loads.all(|(_, address)| store.is_plain() && *address == store.address)
    })
}
