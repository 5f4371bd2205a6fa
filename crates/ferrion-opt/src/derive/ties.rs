//! How the lanes that tie for a maximum or a minimum share its derivative, in both modes.
//!
//! A loop over tiles must give what it would with one tile, `maximum(start, row.amax())`: the lanes of the whole
//! row share evenly, and leave half to a start that ties with them. So each turn counts the lanes that it brings.
//! After `row.max(1)`, the first of them gets all. A loop that is written in some other way gets tiles of a fixed
//! size, so that no config decides the shares.

use super::activity::{Activity, Marked};
use super::copy::Copier;
use super::emit::{Block, lanes};
use crate::analysis::{extremum_of, replacement};
use ferrion_ir::{Axis, BinaryOp, Combine, CompareOp, Inst, Kernel, Op, Region, SymbolDef, Value};

/// How many instructions may stand between a tile's extremum and the running one.
const DEPTH: u32 = 4;
/// The fixed tile of a loop with dots, which must fit wherever the forward does, and that of any other.
const SETTLED_SIZES: [u64; 2] = [16, 128];

/// The lanes that a reduction takes its result from.
pub struct Ties<'e> {
    pub input: Value,
    /// The reduced dimensions, in the order in which they are reduced.
    dims: Vec<usize>,
    pub hits: Block<'e>,
    /// How many elements each lane stands for. It is 1, unless a loop has carried the lanes from tile to tile.
    pub weights: Block<'e>,
    /// The weights of the hits, summed. It is at least 1.
    pub count: Block<'e>,
}

/// An extremum that a loop carries. Each turn gives `join = op(carried, term)` or a `where` to that effect, in the
/// lanes of `mask`.
#[derive(Clone, Copy)]
pub struct Running {
    op: BinaryOp,
    pub term: Value,
    pub join: Value,
    mask: Option<Value>,
    /// The share of a start that ties with some lanes.
    of_start: f64,
    /// Whether the first lane that ties gets all.
    pub is_first: bool,
}

/// What one turn does to a running extremum.
pub struct Joined<'e> {
    pub best: Block<'e>,
    /// Where the earlier turns' lanes still tie, and where this turn's do.
    keeps: Block<'e>,
    pub hits: Block<'e>,
    count: Block<'e>,
}

/// The axis of the tiles that `inst` loops over, if it is such a loop.
pub fn tile_of(kernel: &Kernel, inst: Inst) -> Option<Axis> {
    let Op::For { step, body, .. } = kernel.insts[inst].op else { return None };
    if let Some(&Op::Length(axis)) = kernel.op(step) {
        return Some(axis);
    }
    let stated = kernel.constant(step)?.as_int().try_into().ok();
    let iotas = kernel.regions[body].insts.iter().map(|&it| &kernel.insts[it]).filter(|it| it.op == Op::Iota);
    iotas
        .map(|it| kernel.ty(it.results[0]).axes[0])
        .find(|&it| matches!(it, Axis::Symbol(_)) && lanes(kernel, it) == stated)
}

pub fn reaches<'e>(value: Block<'e>, extremum: Block<'e>) -> Block<'e> {
    value.equals(extremum) | value.differs(value)
}

/// Fixes the tuned size of each loop that carries something made from an extremum of its tiles, unless it `is_shared`
/// by the rules here.
pub fn settle_tiles(kernel: &mut Kernel, varied: &Marked, is_shared: &dyn Fn(&Kernel, Inst) -> bool) {
    for inst in kernel.walk(kernel.body) {
        let (Some(tile @ Axis::Symbol(symbol)), &Op::For { body, .. }) =
            (tile_of(kernel, inst), &kernel.insts[inst].op)
        else {
            continue;
        };
        let SymbolDef::Tuned { min, max, .. } = kernel.symbols[symbol] else { continue };
        let ops = Vec::from_iter(kernel.walk(body).into_iter().map(|inner| &kernel.insts[inner].op));
        let is_extremum = |op: &&Op| match **op {
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(BinaryOp::Max | BinaryOp::Min) } => {
                varied[inputs[0]] && kernel.ty(inputs[0]).axes[dim] == tile
            }
            _ => false,
        };
        let carries = kernel.regions[body].params.iter().any(|&param| varied[param]);
        if carries && ops.iter().any(is_extremum) && !is_shared(kernel, inst) {
            let size = SETTLED_SIZES[usize::from(!ops.iter().any(|op| matches!(op, Op::Dot { .. })))];
            kernel.symbols[symbol] = SymbolDef::Given(size.clamp(min, max));
        }
    }
}

/// Whether `value` is made from the first extremum of a row, as `prepare` respells that: a sum of one lane and -0s.
fn takes_first(kernel: &Kernel, value: Value, depth: u32) -> bool {
    match kernel.op(value).filter(|_| depth > 0) {
        Some(Op::Reduce { inputs, combine: Combine::Binary(BinaryOp::Add), .. }) => {
            let Some(&Op::Select { on_false, .. }) = kernel.op(inputs[0]) else { return false };
            kernel.constant(on_false).is_some_and(|fill| fill.as_float().to_bits() == (-0f64).to_bits())
        }
        Some(op) if op.is_elementwise() || matches!(op, Op::View { .. }) => {
            op.operands().into_iter().any(|operand| takes_first(kernel, operand, depth - 1))
        }
        _ => false,
    }
}

impl<'e> Ties<'e> {
    /// `inst` reduces by `op`. The reductions of one call over several dimensions count as one. `counted` gives the
    /// lanes that tie for the result of a loop.
    pub fn of(
        copier: &Copier<'e>,
        mut inst: Inst,
        op: BinaryOp,
        counted: &dyn Fn(Value) -> Option<Block<'e>>,
    ) -> Self {
        let (old, loc, mut dims) = (copier.old, copier.old.insts[inst].loc, Vec::new());
        let (mut input, mut axes) = (old.insts[inst].results[0], Vec::new());
        while let Op::Reduce { ref inputs, dim, combine } = old.insts[inst].op
            && combine == Combine::Binary(op)
            && old.insts[inst].loc == loc
            && old.insts[inst].results[0] == input
        {
            dims.insert(0, dim);
            input = inputs[0];
            axes.push(old.ty(input).axes[dim]);
            inst = old.producer(input).unwrap_or(inst);
        }
        let x = copier.get(input);
        let mut ties = Ties { input, dims, hits: x, weights: x.like(1.0), count: x };
        ties.hits = reaches(x, ties.spread(ties.reduced(x, op)));
        match old.op(input) {
            Some(&Op::Select { condition, on_false, .. })
                if old.constant(on_false).is_some_and(|fill| fill.as_float().is_infinite()) =>
            {
                ties.hits = ties.hits & copier.get(condition);
            }
            Some(Op::For { .. }) if tile_of(old, inst).is_some_and(|tile| axes.contains(&tile)) => {
                ties.weights = counted(input).map_or(ties.weights, |count| count.max(1.0));
            }
            _ => {}
        }
        let count = ties.reduced(ties.hits.cast(x.dtype()) * ties.weights, BinaryOp::Add);
        Ties { count: count.max(1.0), ..ties }
    }

    pub fn reduced(&self, block: Block<'e>, op: BinaryOp) -> Block<'e> {
        self.dims.iter().fold(block, |block, &dim| block.reduce(op, dim))
    }

    /// A block with the result's axes, repeated over the input's.
    pub fn spread(&self, block: Block<'e>) -> Block<'e> {
        let axes = self.hits.axes();
        let mut kept = Vec::from_iter(0..axes.len());
        self.dims.iter().for_each(|&dim| _ = kept.remove(dim));
        block.view((0..axes.len()).map(|dim| kept.iter().position(|&own| own == dim)).collect(), &axes)
    }
}

impl Running {
    /// For what the `for` with this `body` carries at `slot`.
    pub fn of(kernel: &Kernel, activity: &Activity, body: Region, slot: usize) -> Option<Running> {
        let (carried, next) = (kernel.regions[body].params[slot + 1], kernel.regions[body].yields[slot]);
        let parts = |join: Value| match *kernel.op(join)? {
            Op::Binary(op @ (BinaryOp::Max | BinaryOp::Min), a, b) => {
                Some((op, if a == carried { b } else { (b == carried).then_some(a)? }, 0.5))
            }
            _ => {
                let (term, _, wins) =
                    replacement(kernel, join, carried, carried).filter(|it| it.0 == it.1)?;
                let is_strict = matches!(wins, CompareOp::Gt | CompareOp::Lt);
                Some((extremum_of(wins), term, f64::from(u8::from(is_strict))))
            }
        };
        let (join, mask) = match *kernel.op(next)? {
            Op::Select { condition, on_true, on_false } if on_false == carried && parts(next).is_none() => {
                (on_true, Some(condition))
            }
            _ => (next, None),
        };
        let (op, term, of_start) = parts(join)?;
        let is_first = takes_first(kernel, term, DEPTH);
        (!activity.after(vec![carried])[term]).then_some(Running { op, term, join, mask, of_start, is_first })
    }

    /// The share of the loop's start, and that of each of the `count` lanes of its turns that tie for `best`.
    pub fn shares<'e>(&self, start: Block<'e>, best: Block<'e>, count: Block<'e>) -> [Block<'e>; 2] {
        let of_start = count.like(self.of_start).or_else(count.gt(0.0), 1.0).masked([reaches(start, best)]);
        [of_start, (1.0 - of_start) / count.max(1.0)]
    }

    /// `carried` is the extremum before the turn that `copier` is in, and `earlier` lanes tie for it.
    pub fn joined<'e>(&self, copier: &Copier<'e>, carried: Block<'e>, earlier: Block<'e>) -> Joined<'e> {
        let best = carried.binary(self.op, copier.get(self.term));
        let best = self.mask.map_or(best, |mask| best.or_else(copier.get(mask), carried));
        let (keeps, hits) = (reaches(carried, best), self.hits(copier, best));
        let hits = if self.is_first { hits & !(keeps & earlier.gt(0.0)) } else { hits };
        Joined { best, keeps, hits, count: self.count(copier) }
    }

    /// Where this turn's term ties for `best`.
    pub fn hits<'e>(&self, copier: &Copier<'e>, best: Block<'e>) -> Block<'e> {
        self.mask.into_iter().fold(reaches(copier.get(self.term), best), |hits, mask| hits & copier.get(mask))
    }

    /// How many of this turn's lanes have the term's value.
    pub fn count<'e>(&self, copier: &Copier<'e>) -> Block<'e> {
        self.lanes(copier, self.term, DEPTH)
    }

    /// How many lanes `value` is the extremum of.
    fn lanes<'e>(&self, copier: &Copier<'e>, value: Value, depth: u32) -> Block<'e> {
        use BinaryOp::{Add, Div, Mul, Sub};
        let (old, inner) = (copier.old, |value| self.lanes(copier, value, depth - 1));
        let ty = old.ty(value);
        match old.producer(value).filter(|_| depth > 0).map(|inst| (inst, &old.insts[inst].op)) {
            Some((_, &Op::Cast(source))) if old.dtype(source).is_float() => inner(source).cast(ty.dtype),
            Some((_, Op::View { source, dims })) => inner(*source).view(dims.clone(), &ty.axes),
            Some((_, &Op::Binary(Add | Sub | Mul | Div, a, b))) => inner(a) * inner(b),
            Some((inst, &Op::Reduce { combine, .. })) if combine == Combine::Binary(self.op) => {
                Ties::of(copier, inst, self.op, &|_| None).count
            }
            _ => copier.e.constant(ty.dtype, 1.0).splat(&ty.axes),
        }
    }
}

impl<'e> Joined<'e> {
    /// A sum over the lanes that tie, given that of the earlier turns and what each of this turn's lanes adds.
    pub fn tally(&self, earlier: Block<'e>, each: Block<'e>) -> Block<'e> {
        earlier.masked([self.keeps]) + (self.count * each).masked([self.hits])
    }
}
