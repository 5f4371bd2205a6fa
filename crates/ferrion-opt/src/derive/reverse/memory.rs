//! The gradients of loads, stores and atomics.
//!
//! A group's *seed* is the gradient of its contents after the launch. Its *shadow* ends as that of its contents
//! before. Where every element is written at most once and not read again, stores only load the seed. Otherwise the
//! shadow starts as the seed and follows the memory back in time: a store takes an element's gradient and clears it.

use super::{Cotangent, Cotangents, Reverse};
use crate::derive::activity::Marked;
use crate::derive::emit::{Block, all, values};
use crate::derive::nest::{Kind, LevelId, Nest};
use crate::derive::places::Place;
use crate::derive::pool::Role;
use crate::derive::{Subject, no_derivative};
use ferrion_ir::{Access, AtomicOp, Inst, MemoryOrder, Op, Size, Tensor};

/// What the adjoint does with the gradient of one group.
#[derive(Clone, Copy)]
pub struct Gradient {
    /// Whether the adjoint has a use for its writes.
    is_reached: bool,
    /// Whether the shadow follows the memory back in time.
    pub is_in_order: bool,
    pub has_shadow: bool,
    pub starts_as_seed: bool,
}

/// The dimensions of the grid along which a store writes the same again, if it writes nothing else twice.
fn idle_levels(nest: &Nest, store: Inst) -> Option<Vec<LevelId>> {
    let (place, access) = (Place::of(nest, store), nest.kernel.insts[store].op.access()?);
    let mut steering = &place.moving | &nest.floor(nest.uses.place(store).0);
    steering.extend(access.mask.iter().flat_map(|&mask| &nest.of_value(mask).levels));
    let is_idle =
        |level: &LevelId| matches!(nest.levels[*level].kind, Kind::Grid(_)) && !steering.contains(level);
    place.repeats().filter(|levels| levels.iter().all(is_idle))
}

impl Gradient {
    pub fn of(subject: &Subject, active: &Marked, group: usize, is_seeded: bool) -> Gradient {
        let (nest, group) = (&subject.nest, &subject.request.groups[group]);
        let (kernel, op) = (&nest.kernel, |inst: &Inst| &nest.kernel.insts[*inst].op);
        let own = kernel
            .walk(kernel.body)
            .into_iter()
            .filter(|it| op(it).access().is_some_and(|it| group.members.contains(&it.tensor)));
        let (loads, writes): (Vec<Inst>, Vec<Inst>) = own.partition(|inst| matches!(op(inst), Op::Load(_)));
        let loaded =
            Vec::from_iter(loads.iter().map(|&load| kernel.insts[load].results[0]).filter(|&it| active[it]));
        let is_read_back = loaded.iter().any(|&value| nest.is_unrepeatable(value));
        let only_adds = writes.iter().all(|write| matches!(op(write), Op::Atomic { op: AtomicOp::Add, .. }));
        let stores_once = || {
            let places = Vec::from_iter(writes.iter().map(|&write| Place::of(nest, write)));
            let set = |place: &Place<'_>| kernel.tensors[place.tensor].alias_set;
            let is_alone = |at: usize| {
                places[..at].iter().all(|it| set(it) != set(&places[at]) || it.is_apart(&places[at]))
            };
            writes
                .iter()
                .all(|write| matches!(op(write), Op::Store(..)) && idle_levels(nest, *write).is_some())
                && (0..places.len()).all(is_alone)
        };
        let is_in_order = is_read_back || is_seeded && !only_adds && !stores_once();
        let has_shadow = is_in_order || !loaded.is_empty() || group.is_wanted && is_seeded && !only_adds;
        Gradient { is_reached: is_seeded || is_read_back, is_in_order, has_shadow, starts_as_seed: is_seeded }
    }
}

impl<'e> Reverse<'e> {
    fn gradient(&self, inst: Inst) -> Option<Gradient> {
        Some(self.gradients[self.of.request.group_of(self.old.insts[inst].op.access()?.tensor)?])
    }

    pub(super) fn is_reached(&self, access: Inst) -> bool {
        self.gradient(access).is_some_and(|gradient| gradient.is_reached)
    }

    fn gradients_within(&self, inst: Inst) -> impl Iterator<Item = (&Op, Gradient)> {
        let inside = self.old.insts[inst].op.regions().into_iter().flat_map(|region| self.old.walk(region));
        inside.filter_map(|inner| Some((&self.old.insts[inner].op, self.gradient(inner)?)))
    }

    /// Whether its regions write what has a gradient.
    pub(super) fn writes_within(&self, inst: Inst) -> bool {
        self.gradients_within(inst).any(|(op, gradient)| op.has_effect() && gradient.is_reached)
    }

    pub(super) fn needs_order(&self, inst: Inst) -> bool {
        self.gradient(inst)
            .into_iter()
            .chain(self.gradients_within(inst).map(|it| it.1))
            .any(|it| it.is_in_order)
    }

    fn mirrored(&self, access: &Access, role: fn(Tensor) -> Role) -> Access {
        let request = &self.of.request;
        let group = request.group_of(access.tensor).expect("only a group has a gradient");
        let tensor = self.pool.borrow_mut().mirror(&request.groups[group], access.tensor, role);
        Access { tensor, base: None, ..self.copier.access(access) }
    }

    pub(super) fn read(&self, load: Inst, mut given: Cotangent<'e>) {
        let Op::Load(ref access) = self.old.insts[load].op else { return };
        let Access { tensor, indices, mask, .. } = self.mirrored(access, Role::Shadow);
        let (strides, axes) = (self.pool.borrow().tensors[tensor].strides.clone(), given.block.axes());
        let index = |(index, stride): (_, Size)| match stride {
            Size::Const(0) => self.e.zeros(&self.e.block(index).ty()),
            _ => self.e.block(index),
        };
        let mut indices = Vec::from_iter(indices.into_iter().zip(strides).map(index));
        let mut masks = mask.map_or(Vec::new(), |mask| self.e.block(mask).conjuncts());
        let mut is_safe = true;
        // Lanes that all name one element are summed first.
        for dim in (0..axes.len()).rev() {
            if indices.iter().all(|index| !index.varies(dim)) {
                let (gone, kept): (Vec<_>, Vec<_>) = masks.into_iter().partition(|mask| mask.varies(dim));
                is_safe &= gone.iter().all(|&mask| Some(mask) == self.axis_mask(&given.block.axes(), dim));
                given = self.sum(given.within(gone), dim);
                [indices, masks] =
                    [indices, kept].map(|all| all.into_iter().map(|it| it.without(dim)).collect());
            }
        }
        if !is_safe {
            masks.extend(self.pool.borrow().inside(tensor, &indices));
        }
        let value = given.settled(&masks);
        let access =
            Access { tensor, indices: values(&indices), mask: all(masks).map(Block::id), base: None };
        let op = Op::Atomic {
            op: AtomicOp::Add,
            access,
            value: value.value,
            expected: None,
            order: MemoryOrder::Relaxed,
        };
        let old = self.e.append(op, vec![value.ty()])[0];
        self.additions.borrow_mut().extend(self.e.kernel().producer(old.value));
    }

    pub(super) fn write(&self, inst: Inst, found: &mut Cotangents<'e>) {
        let (nest, e, op) = (&self.of.nest, self.e, &self.old.insts[inst].op);
        let (Op::Store(access, value) | Op::Atomic { access, value, .. }) = op else { return };
        let Some(gradient) = self.gradient(inst).filter(|gradient| gradient.is_reached) else { return };
        let replaces = match op {
            _ if access.base.is_some() && self.active[*value] => {
                return self.refuse(no_derivative(self.old, inst, "a store through a stack tensor"));
            }
            Op::Store(..) | Op::Atomic { op: AtomicOp::Exchange, .. } => true,
            Op::Atomic { op: AtomicOp::Add, .. } => false,
            _ => return self.refuse(no_derivative(self.old, inst, "an atomic that does not add")),
        };
        let ty = self.old.ty(*value).clone();
        let shadow = (gradient.has_shadow && (replaces || gradient.is_in_order))
            .then(|| self.mirrored(access, Role::Shadow));
        let mut masks = Vec::from_iter(access.mask.map(|mask| self.get(mask)));
        let clear = |shadow: Access| _ = e.append(Op::Store(shadow, e.zeros(&ty).value), Vec::new());
        let taken = match shadow {
            Some(shadow) if gradient.is_in_order => {
                let is_shared = |level: &LevelId| matches!(nest.levels[*level].kind, Kind::Grid(_));
                // Of several programs or lanes that write one element, only one may take its gradient.
                if replaces
                    && Place::of(nest, inst).repeats().is_none_or(|levels| levels.iter().any(is_shared))
                {
                    let (value, order) = (e.zeros(&ty).value, MemoryOrder::Relaxed);
                    e.append(
                        Op::Atomic { op: AtomicOp::Exchange, access: shadow, value, expected: None, order },
                        vec![ty.clone()],
                    )[0]
                } else {
                    let taken = e.append(Op::Load(shadow.clone()), vec![ty.clone()])[0];
                    replaces.then(|| clear(shadow));
                    taken
                }
            }
            shadow => {
                shadow.into_iter().for_each(clear);
                let idle = idle_levels(nest, inst).filter(|_| replaces).unwrap_or_default();
                let rungs = nest.rungs(self.old.body).iter().filter(|rung| idle.contains(&rung.level));
                masks
                    .extend(rungs.filter_map(|rung| Some(nest.cursor(rung, &|it| self.get(it))?.is_first())));
                e.place(Op::Load(self.mirrored(access, Role::Seed)), ty, e.region())
            }
        };
        self.pass(found, *value, || Cotangent::of(taken).within(masks));
    }
}
