//! Derivatives of kernels, and their batched forms. The results are ordinary kernels.
//!
//! Reverse mode takes these steps:
//!
//! | Module | Does |
//! |---|---|
//! | `prepare` | Respells composites, so that their formulas have PyTorch's derivatives |
//! | `activity`, `foldings`, `shifts` | Find the values that have a gradient, and the loops that need no tape |
//! | `reverse` | Writes the adjoint, which adds to gradients by atomics, and learns what the forward must save |
//! | `owners` | Shares those additions among kernels whose programs own what they write |
//!
//! `tangent` is forward mode, and `batch` adds a dimension to the grid. All take a kernel that is still whole, with
//! the block sizes and rules that [`crate::legality::judge`] gave it: see [`as_judged`].

mod activity;
mod batch;
mod copy;
mod emit;
mod foldings;
mod nest;
mod owners;
mod partials;
mod places;
mod pool;
mod prepare;
mod reverse;
mod shifts;
mod sizes;
mod stash;
mod tangent;
mod ties;

pub use batch::batched;
pub use tangent::tangent;

use crate::BlockSizes;
use crate::passes::remove_dead_code;
use activity::{Activity, Marked};
use emit::Emitter;
use ferrion_ir::program::Expr;
use ferrion_ir::{
    DType, Error, ErrorKind, Inst, Kernel, Location, Op, Result, Symbol, SymbolDef, Tensor, Value,
};
use foldings::Folding;
use nest::{Counter, Nest, all_values};
use pool::{Pool, Role, Sealed};
use prepare::{Prepared, prepare};
use reverse::{Adjoint, Missing, Saver, loaded, tidy};
use stash::Stash;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

/// Float tensors that share one gradient buffer, as the views of one tensor do. Those that overlap a written one
/// must be in its group.
#[derive(Clone, Debug)]
pub struct Group {
    pub members: Vec<Tensor>,
    /// Whether its contents before the launch need a gradient, or have a tangent.
    pub is_wanted: bool,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Each member's gradient has its strides, its alignment and its place among the others. No member overlaps
    /// itself, but by a stride of 0. The first covers the buffer.
    Whole,
    /// The same, but none need cover the buffer.
    Part,
    /// It has one member, whose gradient is contiguous.
    Contiguous,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// They hold every float tensor that is written or wanted.
    pub groups: Vec<Group>,
    /// The forward's.
    pub block_sizes: BlockSizes,
    /// 0 for a CPU.
    pub multiprocessors: u32,
    /// Whether gradients must repeat exactly.
    pub deterministic: bool,
    /// Whether the gradient is to be differentiated in turn. The forward then saves nothing.
    pub differentiable: bool,
}

/// A buffer to allocate. Variable `n` of an expression is the forward's scalar `n`.
#[derive(Clone, Debug, PartialEq)]
pub struct Scratch {
    pub name: String,
    pub dtype: DType,
    pub sizes: Vec<Expr>,
    pub strides: Vec<Expr>,
    /// When it must start as zeros.
    pub zeroed: Expr,
    /// The loop whose turns it holds.
    pub tape_of: Option<Location>,
}

/// Where a launch finds a tensor. A `Tensor` here is one of the forward kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// As the forward left it.
    Primal(Tensor),
    /// Its view of the gradient that its group is given, which is only read; or of its group's tangent.
    Seed(Tensor),
    /// Its view of one of [`Backward::shadows`].
    Shadow(usize, Tensor),
    Saved(usize),
    Scratch(usize),
}

/// One launch. Steps that share their kernel must run it under one schedule.
#[derive(Clone, Debug)]
pub struct Step {
    /// It is still whole.
    pub kernel: Arc<Kernel>,
    pub tensors: Vec<Slot>,
    pub scalars: Vec<Expr>,
}

/// A new buffer that is laid out like a group.
#[derive(Clone, Debug)]
pub struct Shadow {
    pub group: usize,
    /// When it must start as zeros. Without this, it starts as a copy of the group's seed.
    pub zeroed: Option<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gradient {
    None,
    Seed,
    Shadow(usize),
}

#[derive(Clone, Debug)]
pub struct Backward {
    pub scratch: Vec<Scratch>,
    pub shadows: Vec<Shadow>,
    pub steps: Vec<Step>,
    /// For each group, that of its contents before the forward launch.
    pub gradients: Vec<Gradient>,
}

/// A kernel with all that is known of it before any seed is.
struct Subject {
    request: Request,
    plain: Kernel,
    nest: Nest,
    activity: Activity,
    varied: Marked,
    foldings: HashMap<Inst, Folding>,
    statistics: HashSet<Value>,
    checkpointed: BTreeSet<Inst>,
}

/// The reverse mode of one root loop.
pub struct Derivative {
    /// It takes the place of the kernel, under the kernel's own schedule, if anything must be saved.
    pub forward: Option<Step>,
    pub saved: Vec<Scratch>,
    /// The forward's tensors that a backward may read.
    pub reads: Vec<Tensor>,
    subject: Subject,
    pool: Pool,
    stashes: BTreeMap<Value, Stash>,
}

impl Request {
    fn group_of(&self, tensor: Tensor) -> Option<usize> {
        self.groups.iter().position(|group| group.members.contains(&tensor))
    }

    fn activity(&self, kernel: &Kernel) -> Activity {
        Activity::of(kernel, &|tensor| {
            self.group_of(tensor).is_some_and(|group| self.groups[group].is_wanted)
        })
    }
}

/// `whole`, with what legality has found for its expansion.
pub fn as_judged(whole: &Kernel, judged: &Kernel) -> Kernel {
    let Kernel { symbols, tile_rules, conditions, checked_sets, .. } = judged;
    Kernel {
        symbols: symbols.clone(),
        tile_rules: tile_rules.clone(),
        conditions: conditions.clone(),
        checked_sets: checked_sets.clone(),
        ..whole.clone()
    }
}

/// Gives `symbols`, which are tuned, the forward's sizes.
fn fix(kernel: &mut Kernel, symbols: impl IntoIterator<Item = Symbol>, sizes: &BlockSizes) -> Result<()> {
    for symbol in symbols {
        if let SymbolDef::Tuned { site, .. } = kernel.symbols[symbol] {
            let size = sizes
                .get(&site)
                .ok_or_else(|| Error::internal("a block size of the forward kernel is not given"))?;
            kernel.symbols[symbol] = SymbolDef::Given(*size);
        }
    }
    Ok(())
}

/// `source`, in which the block sizes that bear on its meaning are the forward's.
fn with_fixed_sizes(mut source: Kernel, grid: &[Counter], sizes: &BlockSizes) -> Result<Kernel> {
    let rules = std::mem::take(&mut source.tile_rules);
    let is_ruled = |it: &SymbolDef| matches!(it, SymbolDef::Tuned { site, .. } if rules.iter().any(|rule| rule.site == *site));
    let mut symbols = BTreeSet::from_iter(source.symbols.iter().filter(|it| is_ruled(it.1)).map(|it| it.0));
    loop {
        fix(&mut source, symbols, sizes)?;
        let nest = Nest::of(source, grid, &HashMap::new());
        (symbols, source) = (nest.meaningful_sizes(), nest.kernel);
        if symbols.is_empty() {
            return Ok(source);
        }
    }
}

fn no_derivative(kernel: &Kernel, inst: Inst, what: &str) -> Error {
    let remedy = "Stop the gradient with `.detach()`, give the helper that computes this a rule of its own, or register a backward kernel.";
    let error =
        Error::new(ErrorKind::NoDerivative, format!("a gradient reaches {what}, which has no derivative"));
    error.remedy(remedy).at(kernel.location(inst))
}

/// The error for an instruction whose float result has a derivative that it cannot give.
fn refusal(kernel: &Kernel, inst: Inst, active: &Marked) -> Option<Error> {
    let (inst, what) = match kernel.insts[inst].op {
        Op::Asm(_) => (inst, "inline PTX"),
        Op::Bitcast(_) => (inst, "a bit cast"),
        Op::Cast(source) if active[source] && !kernel.dtype(source).is_float() => {
            (inst, "the bits of a float")
        }
        Op::Atomic { .. } => (inst, "the old value of an atomic"),
        Op::Load(ref access) if access.base.is_some() => (inst, "a load through a stack tensor"),
        _ => return None,
    };
    Some(no_derivative(kernel, inst, what))
}

/// Refuses the kernels whose writes are not all in their IR.
fn require_own_writes(kernel: &Kernel) -> Result<()> {
    if let Some(inst) = kernel.snippet() {
        return Err(no_derivative(kernel, inst, "Triton code"));
    }
    let first = kernel.regions[kernel.body].insts.first().copied().filter(|_| !kernel.shared.is_empty());
    let reaching = kernel.walk(kernel.body).into_iter().find(|&inst| {
        kernel.insts[inst].op.access().is_some_and(|access| kernel.shared.contains(&access.tensor))
    });
    kernel
        .network_call()
        .or(reaching)
        .or(first)
        .map_or(Ok(()), |inst| Err(no_derivative(kernel, inst, "memory that other ranks share")))
}

fn step(sealed: Sealed, slot: &mut dyn FnMut(Tensor) -> Slot) -> Step {
    Step {
        kernel: Arc::new(sealed.kernel),
        tensors: sealed.tensors.into_iter().map(slot).collect(),
        scalars: sealed.scalars,
    }
}

/// What the adjoint uses of all that it lacks.
fn lacking(adjoint: &Adjoint, saver: &Saver<'_>) -> (Kernel, Vec<Missing>) {
    let live = tidy(adjoint.kernel.clone(), &adjoint.checkpoints);
    let values = HashSet::<Value>::from_iter(all_values(&live));
    (live, saver.missing.take().into_iter().filter(|it| values.contains(&it.0)).map(|it| it.1).collect())
}

impl Derivative {
    /// It does not fail for want of a derivative: only [`Derivative::backward`] knows what a gradient reaches.
    pub fn new(whole: &Kernel, request: Request) -> Result<Derivative> {
        let Prepared { plain, source, grid, statistics } = prepare(whole);
        let mut activity = request.activity(&source);
        let foldings = foldings::find(&source, &plain.clone().expanded(), &mut activity);
        let (varied, checkpointed) = (activity.varied(), BTreeSet::new());
        let mut source = with_fixed_sizes(source, &grid, &request.block_sizes)?;
        ties::settle_tiles(&mut source, &varied, &|_, inst| foldings.contains_key(&inst));
        let nest = Nest::of(source, &grid, &HashMap::new());
        let mut subject =
            Subject { request, plain, nest, activity, varied, foldings, statistics, checkpointed };
        let seeded = vec![true; subject.request.groups.len()];
        // Each round that lacks something fixes a block size or checkpoints a loop.
        loop {
            let pool = RefCell::new(Pool::of(&subject.nest.kernel));
            let saver = Saver::new(&subject, &pool, None);
            let (live, missing) = lacking(&reverse::adjoint(&subject, &saver, &pool, &seeded), &saver);
            let (mut stashes, read) = (saver.stashes.take(), loaded(&live));
            stashes.retain(|_, stash| read.contains(&stash.tensor));
            let (mut source, mut has_changed) = (subject.nest.kernel.clone(), false);
            for missing in missing {
                match missing {
                    Missing::Sizes(symbols) => fix(&mut source, symbols, &subject.request.block_sizes)?,
                    Missing::Checkpoints(inst) => has_changed |= subject.checkpointed.insert(inst),
                    Missing::Refusal(_) => {}
                }
            }
            if source.symbols != subject.nest.kernel.symbols {
                subject.nest = Nest::of(
                    with_fixed_sizes(source, &grid, &subject.request.block_sizes)?,
                    &grid,
                    &HashMap::new(),
                );
            } else if !has_changed {
                return Derivative::saving(subject, pool.into_inner(), stashes, read);
            }
        }
    }

    fn saving(
        subject: Subject,
        pool: Pool,
        stashes: BTreeMap<Value, Stash>,
        read: BTreeSet<Tensor>,
    ) -> Result<Derivative> {
        let reads = read.into_iter().filter(|&tensor| pool.roles[tensor] == Role::Primal).collect();
        let mut derivative = Derivative { forward: None, saved: Vec::new(), reads, subject, pool, stashes };
        let Derivative { subject, pool, stashes, .. } = &derivative;
        if subject.request.differentiable {
            derivative.reads = derivative.inputs();
        } else if !stashes.is_empty() {
            let plain = Kernel { symbols: subject.nest.kernel.symbols.clone(), ..subject.plain.clone() };
            let kernel = Kernel { tile_rules: Vec::new(), ..derivative.with_saves(plain) };
            derivative.forward = Some(step(pool.seal(kernel, true)?, &mut |tensor| {
                derivative.slot(tensor).expect("it is saved")
            }));
            let scratch = |stash: &Stash| {
                if let Role::Scratch(it) = &derivative.pool.roles[stash.tensor] {
                    Some(it.clone())
                } else {
                    None
                }
            };
            derivative.saved = derivative.stashes.values().filter_map(scratch).collect();
        }
        Ok(derivative)
    }

    /// The tensors that the forward loads and does not write.
    pub fn inputs(&self) -> Vec<Tensor> {
        let kernel = &self.subject.plain;
        let written = crate::analysis::written_alias_sets(kernel);
        loaded(kernel)
            .into_iter()
            .filter(|&tensor| !written.contains(&kernel.tensors[tensor].alias_set))
            .collect()
    }

    fn with_saves(&self, kernel: Kernel) -> Kernel {
        let e = Emitter::editing(kernel);
        self.stashes.iter().for_each(|(&value, stash)| stash.fill(&self.subject.nest, &e, value));
        e.finish()
    }

    fn slot(&self, tensor: Tensor) -> Option<Slot> {
        match self.pool.roles.get(tensor)? {
            Role::Primal => Some(Slot::Primal(tensor)),
            _ if self.subject.request.differentiable => None,
            _ => self.stashes.values().position(|stash| stash.tensor == tensor).map(Slot::Saved),
        }
    }

    /// The kernel that computes again what the forward would have saved.
    fn recomputation(&self) -> Result<Kernel> {
        let nest = &self.subject.nest;
        let mut kernel = self.with_saves(nest.kernel.clone());
        let is_new = |inst: &Inst| nest.kernel.insts.get(*inst).is_none_or(|data| !data.op.has_effect());
        kernel.regions.values_mut().for_each(|region| region.insts.retain(is_new));
        let is_lost = |value: &Value| nest.kernel.values.is_valid(*value) && nest.is_unrepeatable(*value);
        let lost = self.stashes.keys().copied().find(is_lost);
        let kernel = match lost {
            None => remove_dead_code(kernel),
            Some(_) => kernel,
        };
        let Some(inst) =
            lost.or(all_values(&kernel).into_iter().find(is_lost)).and_then(|it| nest.kernel.producer(it))
        else {
            return Ok(Kernel { name: format!("{}_again", kernel.name), ..kernel });
        };
        let cause = "a second derivative needs what this line read from memory that the kernel writes";
        let error = Error::new(ErrorKind::NoDerivative, cause)
            .remedy("Write to another tensor than the one that is read.");
        Err(error.at(nest.kernel.location(inst)))
    }

    /// `seeded` says of each group whether its contents after the launch have a gradient.
    pub fn backward(&self, seeded: &[bool]) -> Result<Backward> {
        let (subject, request, pool) =
            (&self.subject, &self.subject.request, RefCell::new(self.pool.clone()));
        require_own_writes(&subject.nest.kernel)?;
        let saver = Saver::new(subject, &pool, Some(self.stashes.clone()));
        let adjoint = reverse::adjoint(subject, &saver, &pool, seeded);
        adjoint.refusal.clone().map_or(Ok(()), Err)?;
        match lacking(&adjoint, &saver).1.into_iter().next() {
            Some(Missing::Refusal(error)) => return Err(error),
            Some(_) => return Err(Error::internal("a gradient needs more than all gradients together")),
            None => {}
        }
        let owners::Kernels { mut launches, zeroed } = owners::distribute(request, &adjoint, &pool)?;
        if request.differentiable && !self.stashes.is_empty() {
            launches.insert(0, (self.recomputation()?, false));
        }

        let pool = pool.into_inner();
        let mut backward =
            Backward { scratch: Vec::new(), shadows: Vec::new(), steps: Vec::new(), gradients: Vec::new() };
        let mut shadows = Vec::new();
        for (group, (gradient, zeroed)) in adjoint.gradients.iter().zip(zeroed).enumerate() {
            shadows.push(backward.shadows.len());
            backward.gradients.push(match request.groups[group].is_wanted {
                true if gradient.has_shadow => Gradient::Shadow(shadows[group]),
                true if gradient.starts_as_seed => Gradient::Seed,
                _ => Gradient::None,
            });
            backward.shadows.extend(gradient.has_shadow.then(|| Shadow {
                group,
                zeroed: (!gradient.starts_as_seed).then(|| pool.resolved(&zeroed)),
            }));
        }
        let mut numbered = Vec::new();
        for (kernel, runs_twice) in launches {
            let sealed = pool.seal(Kernel { deterministic: request.deterministic, ..kernel }, false)?;
            let step = step(sealed, &mut |tensor| match &pool.roles[tensor] {
                Role::Seed(member) => Slot::Seed(*member),
                Role::Shadow(member) => {
                    Slot::Shadow(request.group_of(*member).map_or(0, |group| shadows[group]), *member)
                }
                role => self.slot(tensor).unwrap_or_else(|| {
                    if let (Role::Scratch(scratch), false) = (role, numbered.contains(&tensor)) {
                        numbered.push(tensor);
                        backward.scratch.push(scratch.clone());
                    }
                    Slot::Scratch(numbered.iter().position(|&own| own == tensor).unwrap_or(0))
                }),
            });
            if runs_twice {
                backward.add_first_run(&step, &adjoint);
            }
            backward.steps.push(step);
        }
        Ok(backward)
    }
}

impl Backward {
    /// The run that only finds the greatest terms. It walks back through copies of the shadows that need order.
    fn add_first_run(&mut self, second: &Step, adjoint: &Adjoint) {
        let (mut first, mut copies) = (second.clone(), HashMap::new());
        for (param, scalar) in second.kernel.scalars.values().zip(&mut first.scalars) {
            if param.name == owners::SECOND_RUN && *scalar == sizes::truth(true) {
                *scalar = sizes::truth(false);
            }
        }
        for slot in &mut first.tensors {
            if let Slot::Shadow(shadow, _) = slot
                && adjoint.gradients[self.shadows[*shadow].group].is_in_order
            {
                *shadow = *copies.entry(*shadow).or_insert_with_key(|&original| {
                    self.shadows.push(self.shadows[original].clone());
                    self.shadows.len() - 1
                });
            }
        }
        self.steps.push(first);
    }
}
