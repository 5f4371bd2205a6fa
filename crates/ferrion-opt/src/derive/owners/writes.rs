//! Decides how each addition reaches memory, and which gradients must start as zeros.

use super::staging::{Kind, Staging};
use super::{Addition, Launch, Owners};
use crate::derive::emit::{Block, all};
use crate::derive::nest::LevelId;
use crate::derive::pool::Pool;
use crate::derive::{Layout, sizes};
use ferrion_ir::program::{Expr, Function};
use ferrion_ir::{Access, AtomicOp, Error, ErrorKind, Kernel, MemoryOrder, Op, Result, Tensor};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Store,
    /// A load and a store, of elements that no other program touches.
    Add,
    Atomic,
}

/// Terms that go to the same elements at once.
pub struct Write {
    pub terms: Vec<usize>,
    /// What each is multiplied by here.
    factors: Vec<f64>,
    mode: Mode,
    /// The buffer that it goes to, if not straight to the gradient.
    staging: Option<Staging>,
    /// Whether it must happen in both runs of a kernel that has two, each on a shadow of its own.
    is_in_order: bool,
}

/// What has been written so far.
pub struct Writer<'a> {
    of: &'a Owners<'a>,
    /// For each group, the additions that went straight to its shadow, and when that needs no zeros.
    direct: Vec<Vec<&'a Addition<'a>>>,
    covered: Vec<Expr>,
    /// By the shadow's view: one of its additions, and its buffers.
    stagings: BTreeMap<Tensor, (&'a Addition<'a>, Vec<Staging>)>,
}

pub fn commit(mode: Mode, access: Access, value: Block<'_>, pool: &Pool) {
    let (e, dtype) = (value.e, pool.tensors[access.tensor].dtype);
    let ty = value.ty().with_dtype(dtype);
    match mode {
        Mode::Store => e.append(Op::Store(access, value.cast(dtype).value), Vec::new()),
        Mode::Add => {
            let sum = e.append(Op::Load(access.clone()), vec![ty])[0].wide() + value;
            e.append(Op::Store(access, sum.cast(dtype).value), Vec::new())
        }
        Mode::Atomic => atomic(AtomicOp::Add, access, value.cast(dtype)),
    };
}

pub fn atomic(op: AtomicOp, access: Access, value: Block<'_>) -> Vec<Block<'_>> {
    value.e.append(
        Op::Atomic { op, access, value: value.value, expected: None, order: MemoryOrder::Relaxed },
        vec![value.ty()],
    )
}

pub fn restricted(access: &Access, condition: Block<'_>, like: Block<'_>) -> Access {
    let masks = access
        .mask
        .map(|mask| like.e.block(mask))
        .into_iter()
        .chain([like.e.block(condition.value).splat(&like.axes())]);
    Access { mask: all(masks).map(Block::id), ..access.clone() }
}

impl Write {
    pub fn is_exact(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.kind == Kind::Exact)
    }

    /// `part` is the program's, and `is_second` says which run this is of a kernel that has two.
    pub fn emit<'e>(
        &self,
        mut access: Access,
        values: &[Block<'e>],
        part: Option<Block<'e>>,
        is_second: Option<Block<'e>>,
        pool: &Pool,
    ) {
        let values = values.iter().zip(&self.factors).map(|(&value, &factor)| value * factor);
        let Some(value) = values.reduce(|a, b| a + b) else { return };
        if let Some(staging) = &self.staging {
            access.tensor = staging.tensors[0];
            match (&staging.kind, part, is_second) {
                (Kind::Exact, _, Some(is_second)) => return staging.add_exactly(&access, value, is_second),
                (Kind::Parts(_), Some(part), _) => access.indices.insert(0, part.splat(&value.axes()).value),
                _ => {}
            }
        }
        if let Some(is_second) = is_second.filter(|_| self.mode != Mode::Store && !self.is_in_order) {
            access = restricted(&access, is_second, value);
        }
        commit(self.mode, access, value, pool);
    }
}

impl<'a> Writer<'a> {
    pub fn new(of: &'a Owners<'a>) -> Self {
        let groups = of.request.groups.len();
        Writer {
            of,
            direct: vec![Vec::new(); groups],
            covered: vec![sizes::truth(false); groups],
            stagings: BTreeMap::new(),
        }
    }

    fn addition(&self, term: usize) -> &'a Addition<'a> {
        self.of.terms[term].addition.as_ref().expect("it is no cut")
    }

    pub fn decide(&mut self, launch: &Launch) -> Result<Vec<Write>> {
        let (of, mut merged) = (self.of, Vec::<Vec<usize>>::new());
        for &term in launch.terms.iter().filter(|&&term| of.terms[term].addition.is_some()) {
            let is_same = |terms: &&mut Vec<usize>| {
                launch.order.is_some()
                    && of.terms[terms[0]].summed == of.terms[term].summed
                    && self.addition(terms[0]).place.is_same(&self.addition(term).place)
            };
            match merged.iter_mut().find(is_same) {
                Some(terms) => terms.push(term),
                None => merged.push(vec![term]),
            }
        }
        merged.iter().map(|terms| self.write(launch, terms, &merged)).collect()
    }

    fn write(&mut self, launch: &Launch, terms: &[usize], all: &[Vec<usize>]) -> Result<Write> {
        let (of, term, own) = (self.of, &self.of.terms[terms[0]], self.addition(terms[0]));
        let (nest, gradient) = (of.nest, of.adjoint.gradients[own.group]);
        let others = all.iter().filter(|other| other[0] != terms[0]).map(|other| self.addition(other[0]));
        let meeting = Vec::from_iter(
            others.filter(|other| other.group == own.group && !other.place.is_apart(&own.place)),
        );
        let parts = launch.order.as_ref().and_then(|order| order.parts.as_ref());
        let (outside, programs): (Vec<LevelId>, Vec<LevelId>) = match &launch.order {
            Some(order) => {
                (order.outside(term), order.grid.iter().copied().chain(parts.map(|it| it.0)).collect())
            }
            None => {
                (term.levels.clone(), nest.rungs(nest.kernel.body).iter().map(|rung| rung.level).collect())
            }
        };
        let is_once = meeting.is_empty() && own.place.is_distinct(&outside);
        let is_private = own.place.is_distinct(&programs)
            && meeting.iter().all(|other| own.place.agrees(&other.place, &programs));
        let runs_whole = |&level: &LevelId| match &launch.order {
            Some(order) => {
                let is_causal = nest.levels[level].causal.is_some() && order.keeps_bounds(nest, level);
                nest.levels[level].extent().is_some() && !is_causal && order.followers(nest, level).is_empty()
            }
            // An empty loop that the index leaves out would write nothing.
            None => nest.levels[level].range.is_some(),
        };
        let covers = own
            .place
            .covers()
            .filter(|_| outside.iter().all(runs_whole) && self.is_unconditional(launch, terms[0]));
        let is_narrow = of.pool.borrow().tensors[own.place.tensor].dtype.is_narrow_float();
        let adding = if is_private { Mode::Add } else { Mode::Atomic };
        let (mode, kind) = match parts.filter(|(level, _)| term.summed.contains(level)) {
            _ if gradient.is_in_order && !is_private && of.request.deterministic => {
                return Err(self.unrepeatable(own));
            }
            _ if gradient.is_in_order => (adding, None),
            Some((_, count)) if is_once => (Mode::Store, Some(Kind::Parts(count.clone()))),
            None if is_once => (self.first_or_later(own, covers.clone()), None),
            _ if !is_private && of.request.deterministic => (Mode::Atomic, Some(Kind::Exact)),
            _ => (adding, (is_narrow && !launch.is_late).then_some(Kind::Wide(own.factor))),
        };
        let staging = kind.map(|kind| self.staging(own, kind, covers, all));
        self.direct[own.group].extend(staging.is_none().then_some(own));
        let later = if let Some(Staging { kind: Kind::Wide(factor), .. }) = staging { factor } else { 1.0 };
        let factors = terms.iter().map(|&term| self.addition(term).factor / later).collect();
        Ok(Write { terms: terms.to_vec(), factors, mode, staging, is_in_order: gradient.is_in_order })
    }

    /// Whether the mask of its write only masks axes.
    fn is_unconditional(&self, launch: &Launch, term: usize) -> bool {
        let (nest, conditions) = (self.of.nest, &self.addition(term).place.conditions);
        conditions.iter().all(|condition| launch.order.is_some() && self.of.is_summed(condition.value, term))
            && self.addition(term).place.moving.iter().all(|&level| !nest.levels[level].is_guard())
    }

    /// For a write that names each element once. `covers` is when it names all of its view.
    fn first_or_later(&mut self, own: &Addition<'_>, covers: Option<Expr>) -> Mode {
        let (group, pool) = (&self.of.request.groups[own.group], self.of.pool.borrow());
        let is_first = self.direct[own.group].iter().all(|earlier| earlier.place.is_apart(&own.place));
        if !is_first || self.of.adjoint.gradients[own.group].starts_as_seed {
            return Mode::Add;
        }
        if let Some(covers) = covers.filter(|_| group.layout != Layout::Part) {
            let [view, whole] =
                [own.member, group.members[0]].map(|member| sizes::elements(&pool.tensors[member]));
            self.covered[own.group] =
                sizes::apply(Function::And, [covers, sizes::apply(Function::Eq, [view, whole])]);
        }
        Mode::Store
    }

    fn staging(
        &mut self,
        own: &'a Addition<'a>,
        kind: Kind,
        covers: Option<Expr>,
        launch: &[Vec<usize>],
    ) -> Staging {
        let mut pool = self.of.pool.borrow_mut();
        // Parts are stored and not added to, so only the writes of one launch share theirs.
        let stagings = &mut self.stagings.entry(own.place.tensor).or_insert((own, Vec::new())).1;
        let key = if let Kind::Parts(_) = kind { launch[0][0] } else { 0 };
        let is_wide = |kind: &Kind| matches!(kind, Kind::Wide(_));
        if let Some(known) =
            stagings.iter().find(|it| it.kind == kind && it.key == key || is_wide(&it.kind) && is_wide(&kind))
        {
            return known.clone();
        }
        let covers = covers.filter(|_| matches!(kind, Kind::Parts(_))).unwrap_or(sizes::truth(false));
        stagings.push(Staging::new(
            &mut pool,
            own.place.tensor,
            kind,
            key,
            sizes::apply(Function::Not, [covers]),
        ));
        stagings[stagings.len() - 1].clone()
    }

    fn unrepeatable(&self, own: &Addition<'_>) -> Error {
        let kernel = &self.of.nest.kernel;
        let cause = format!(
            "gradients must repeat exactly under `torch.use_deterministic_algorithms`, but several programs or lanes \
             may read one element of `{}`, which the kernel also writes",
            kernel.tensors[own.member].name
        );
        Error::new(ErrorKind::NotDeterministic, cause)
            .remedy("Write to another tensor.")
            .at(kernel.location(own.inst))
    }

    /// The kernels that move the buffers into the gradients, and when each group's shadow must start as zeros.
    pub fn finish(mut self) -> (Vec<Kernel>, Vec<Expr>) {
        let mut launches = Vec::<Vec<(&Addition<'_>, Mode, Vec<Staging>)>>::new();
        for (own, stagings) in std::mem::take(&mut self.stagings).into_values() {
            let is_first = self.direct[own.group].is_empty();
            let mode = if is_first { self.first_or_later(own, Some(sizes::truth(true))) } else { Mode::Add };
            self.direct[own.group].push(own);
            let pool = self.of.pool.borrow();
            let shape = |addition: &Addition<'_>| sizes::distinct_sizes(&pool.tensors[addition.place.tensor]);
            let is_alike = |others: &&mut Vec<(&Addition<'_>, _, _)>| {
                mode == Mode::Store
                    && others.iter().all(|it| it.0.group != own.group && shape(it.0) == shape(own))
            };
            match launches.iter_mut().find(is_alike) {
                Some(others) => others.push((own, mode, stagings)),
                None => launches.push(vec![(own, mode, stagings)]),
            }
        }
        let kernels = launches.into_iter().map(|outputs| {
            let name =
                super::name(&self.of.nest.kernel, outputs.iter().map(|it| it.0.member).collect(), "_sum");
            let outputs = Vec::from_iter(
                outputs.into_iter().map(|(own, mode, stagings)| (own.place.tensor, mode, stagings)),
            );
            Kernel {
                name,
                ..super::staging::gather(&self.of.nest.kernel, &mut self.of.pool.borrow_mut(), &outputs)
            }
        });
        (
            kernels.collect(),
            self.covered.into_iter().map(|covered| sizes::apply(Function::Not, [covered])).collect(),
        )
    }
}
