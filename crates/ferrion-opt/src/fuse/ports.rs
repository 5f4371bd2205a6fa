//! What a ready kernel does with its tensors, as far as prologues and epilogues need to know.

use super::Context;
use super::body::{Body, Level, Store, Term};
use super::count::Count;
use super::group::Ready;
use super::index::{Digit, Index};
use crate::analysis::Uses;
use ferrion_ir::{
    Axis, BinaryOp, CompareOp, Definition, EntityRef, Inst, Kernel, Op, Size, Step, SymbolDef, Value,
};

/// The tile that a tuned axis is taken to have.
const USUAL_TILE: f64 = 128.0;
/// The turns of a loop whose end is not known.
const USUAL_TURNS: f64 = 8.0;
/// How much a formula in a product's operand costs, where it keeps that from being streamed.
const UNSTREAMED: f64 = 4.0;

/// What makes an index take each value below an extent once.
#[derive(Clone, Copy, PartialEq)]
enum Walker {
    Grid(usize),
    Loop(Inst),
    Lanes(Value),
}

pub struct Ports<'a> {
    context: &'a Context<'a>,
    ready: &'a Ready<'a>,
    kernel: &'a Kernel,
    uses: Uses,
}

/// The block that `value` repeats, with the dimensions of `value` that it has.
pub fn unrepeated(kernel: &Kernel, value: Value) -> (Value, Vec<usize>) {
    let axes = &kernel.ty(value).axes;
    if let Some(Op::View { source, dims }) = kernel.op(value) {
        let walked: Vec<usize> = (0..dims.len()).filter(|&dim| dims[dim].is_some()).collect();
        let is_in_order = dims.iter().flatten().copied().eq(0..walked.len());
        if is_in_order && walked.iter().map(|&dim| &axes[dim]).eq(&kernel.ty(*source).axes) {
            let (inner, own) = unrepeated(kernel, *source);
            return (inner, own.into_iter().map(|dim| walked[dim]).collect());
        }
    }
    (value, (0..axes.len()).collect())
}

impl<'a> Ports<'a> {
    pub fn of(context: &'a Context<'a>, ready: &'a Ready<'a>) -> Self {
        let kernel = &*ready.launch.kernel;
        Ports { context, ready, kernel, uses: Uses::of(kernel) }
    }

    /// A body over the tensor's dimensions with nothing in it, and the tensor's address there.
    pub fn frame(&self, tensor: usize) -> (Body, Index) {
        let (view, count) = (&self.ready.launch.tensors[tensor], |expr| self.context.sizes.count(expr));
        let body = Body::new(view.sizes.iter().map(count).collect());
        let terms = Index::variables(&body.extents).into_iter().zip(view.strides.iter().map(count));
        let address = Index::sum(terms, count(&view.offset));
        (body, address)
    }

    /// The epilogue that only stores, if the kernel stores each element of the tensor once and never reads
    /// it.
    pub fn plain_epilogue(&self, tensor: usize) -> Option<Body> {
        let [inst] = self.accesses(tensor)[..] else { return None };
        let ((mut body, address), view) = (self.frame(tensor), &self.ready.launch.tensors[tensor]);
        self.stores_each_element(inst, &body.extents).then_some(())?;
        let value = body.add(Term::Stored, view.dtype);
        body.stores.push(Store { buffer: view.buffer, address, value, level: Level::Lane, combine: None });
        Some(body)
    }

    /// The seconds that the kernel's loads of `tensor` would take longer, if they were `prologue`.
    pub fn prologue_seconds(&self, tensor: usize, prologue: &Body) -> f64 {
        let (context, lanes) = (self.context, self.context.lanes(prologue));
        let traffic =
            |load| context.bytes(prologue, load) * context.slowness(load) * context.machine.cached_byte();
        let (_, address) = self.frame(tensor);
        let before = traffic((self.ready.launch.tensors[tensor].buffer, &address));
        let after = prologue.loads().map(traffic).sum::<f64>()
            + context.operations(prologue) * context.machine.operation;
        let each = |inst: Inst| {
            let Op::Load(access) = &self.kernel.insts[inst].op else { return f64::INFINITY };
            let loaded = self.kernel.insts[inst].results[0];
            let is_scalar = |variable: usize| unrepeated(self.kernel, access.indices[variable]).1.is_empty();
            let is_plain = |it: &Digit| it.whole_variable().is_some() || it.variable().is_some_and(is_scalar);
            let is_box = match &prologue.terms[..] {
                [(Term::Load(_, address), _)] => address.parts.iter().all(|(digit, _)| is_plain(digit)),
                _ => false,
            };
            let is_hindered = context.machine.streams_operands && !is_box && self.feeds_dot(loaded);
            let after = if is_hindered { UNSTREAMED * after.max(before) } else { after };
            (after - before) * (self.lanes_loaded(inst, loaded) / lanes).max(1.0)
        };
        self.accesses(tensor).into_iter().map(each).sum()
    }

    fn accesses(&self, tensor: usize) -> Vec<Inst> {
        let names_it =
            |inst: &Inst| self.kernel.insts[*inst].op.access().is_some_and(|it| it.tensor.index() == tensor);
        self.kernel.walk(self.kernel.body).into_iter().filter(names_it).collect()
    }

    fn feeds_dot(&self, value: Value) -> bool {
        self.uses.users(value).iter().map(|&user| &self.kernel.insts[user]).any(|user| match user.op {
            Op::Dot { acc, .. } => acc != value,
            Op::View { .. } | Op::Reshape(_) | Op::Cast(_) | Op::Select { .. } => {
                self.feeds_dot(user.results[0])
            }
            _ => false,
        })
    }

    fn around(&self, inst: Inst) -> Vec<Inst> {
        let outer = |inst: &Inst| self.uses.owner(self.uses.place(*inst).0);
        std::iter::successors(outer(&inst), outer).collect()
    }

    /// About how many lanes `inst` loads in a launch.
    fn lanes_loaded(&self, inst: Inst, loaded: Value) -> f64 {
        let (kernel, about) = (self.kernel, |count: Count| self.context.sizes.about(&count));
        let lanes = |axis: Axis| match axis {
            Axis::Fixed(length) => length as f64,
            Axis::Symbol(symbol) => match kernel.symbols[symbol] {
                SymbolDef::Given(length) => length as f64,
                SymbolDef::Covering { length, .. } => about(self.size(Size::Param(length))),
                SymbolDef::Tuned { extent, .. } => extent.map_or(USUAL_TILE, |it| USUAL_TILE.min(it as f64)),
                SymbolDef::Product { .. } => USUAL_TILE,
            },
        };
        let programs = kernel.grid.iter().map(|dim| {
            let step = match dim.step {
                Step::Tile(axis) => lanes(axis),
                Step::Index(step) => about(self.size(step)),
            };
            about(self.size(dim.end).minus(&self.size(dim.begin))) / step
        });
        let turns = self.around(inst).into_iter().map(|around| match kernel.insts[around].op {
            Op::For { end, step, .. } => {
                let step = match kernel.op(step) {
                    Some(Op::Length(axis)) => Some(lanes(*axis)),
                    _ => self.count(step).map(about),
                };
                self.count(end).zip(step).map_or(USUAL_TURNS, |(end, step)| about(end) / step)
            }
            Op::While { .. } => USUAL_TURNS,
            _ => 1.0,
        });
        programs.chain(turns).chain(kernel.ty(loaded).axes.iter().map(|&axis| lanes(axis))).product()
    }

    fn size(&self, size: Size) -> Count {
        match size {
            Size::Const(size) => size.into(),
            Size::Param(scalar) => self.context.sizes.count(&self.ready.launch.scalars[scalar.index()]),
        }
    }

    /// The size that is in every lane of `value`.
    fn count(&self, value: Value) -> Option<Count> {
        match *self.kernel.op(value)? {
            Op::Const(number) if number.dtype().is_int() => Some((number.as_int() as i64).into()),
            Op::Param(scalar) if self.kernel.dtype(value).is_int() => Some(self.size(Size::Param(scalar))),
            Op::View { source, .. } => self.count(source),
            _ => None,
        }
    }

    /// The lanes of an axis whose length does not depend on the config.
    fn fixed_lanes(&self, axis: Axis) -> Option<Count> {
        match axis {
            Axis::Fixed(length) => Some((length as i64).into()),
            Axis::Symbol(symbol) => match self.kernel.symbols[symbol] {
                SymbolDef::Given(length) => Some((length as i64).into()),
                _ => None,
            },
        }
    }

    fn is_length(&self, value: Value, axis: Axis) -> bool {
        self.kernel.op(value) == Some(&Op::Length(axis))
            || self.count(value).is_some_and(|count| self.fixed_lanes(axis) == Some(count))
    }

    /// If `index` takes each value from 0 once: what walks it, and up to where.
    fn walker(&self, index: Value) -> Option<(Walker, Count)> {
        let (kernel, (index, _)) = (self.kernel, unrepeated(self.kernel, index));
        let (start, axis) = match (kernel.op(index), &kernel.ty(index).axes[..]) {
            (_, []) => (index, Axis::UNIT),
            (Some(Op::Iota), &[axis]) => {
                let covered = match axis {
                    Axis::Symbol(symbol) => match kernel.symbols[symbol] {
                        SymbolDef::Covering { length, .. } => Some(self.size(Size::Param(length))),
                        _ => None,
                    },
                    Axis::Fixed(_) => None,
                };
                return Some((Walker::Lanes(index), covered.or(self.fixed_lanes(axis))?));
            }
            (Some(&Op::Binary(BinaryOp::Add, start, lanes)), &[axis])
                if kernel.op(lanes) == Some(&Op::Iota) =>
            {
                (unrepeated(kernel, start).0, axis)
            }
            _ => return None,
        };
        let is_single = |axis: Axis| self.fixed_lanes(axis).is_some_and(|lanes| lanes.is(1));
        if let Definition::Param(region, 0) = kernel.values[start].definition {
            let around = self.uses.owner(region)?;
            let Op::For { begin, end, step, .. } = kernel.insts[around].op else { return None };
            let walks = self.count(begin)?.is(0) && self.is_length(step, axis);
            return walks.then_some((Walker::Loop(around), self.count(end)?));
        }
        let program = match *kernel.op(start)? {
            Op::Binary(BinaryOp::Mul, program, length) if self.is_length(length, axis) => program,
            _ if is_single(axis) => start,
            _ => return None,
        };
        let &Op::ProgramId(at) = kernel.op(program)? else { return None };
        let dim = kernel.grid[at];
        let steps = match dim.step {
            Step::Tile(own) => own == axis || is_single(own) && is_single(axis),
            Step::Index(step) => self.size(step).is(1) && is_single(axis),
        };
        (steps && self.size(dim.begin).is(0)).then(|| (Walker::Grid(at), self.size(dim.end)))
    }

    /// Whether `mask` only cuts off the lanes that pass the end of their walk.
    fn cuts_only_ends(&self, mask: Value) -> bool {
        match self.kernel.op(mask) {
            Some(&Op::View { source, .. }) => self.cuts_only_ends(source),
            Some(&Op::Binary(BinaryOp::And, a, b)) => self.cuts_only_ends(a) && self.cuts_only_ends(b),
            Some(&Op::Compare(CompareOp::Lt, index, limit)) => {
                self.walker(index).is_some_and(|(_, extent)| self.count(limit) == Some(extent))
            }
            _ => false,
        }
    }

    fn stores_each_element(&self, inst: Inst, extents: &[Count]) -> bool {
        let Op::Store(access, _) = &self.kernel.insts[inst].op else { return false };
        let (mut walkers, mut dims) = (Vec::new(), Vec::new());
        for (&index, extent) in access.indices.iter().zip(extents).filter(|(_, extent)| !extent.is(1)) {
            let own = unrepeated(self.kernel, index).1;
            match self.walker(index) {
                Some((walker, end)) if end == *extent && own.iter().all(|dim| !dims.contains(dim)) => {
                    if walkers.contains(&walker) && !matches!(walker, Walker::Lanes(_)) {
                        return false;
                    }
                    walkers.push(walker);
                    dims.extend(own);
                }
                _ => return false,
            }
        }
        let is_used =
            |at: usize| walkers.contains(&Walker::Grid(at)) || self.size(self.kernel.grid[at].end).is(1);
        (0..self.kernel.grid.len()).all(is_used)
            && self.around(inst).into_iter().all(|around| walkers.contains(&Walker::Loop(around)))
            && access.base.is_none()
            && access.mask.is_none_or(|mask| self.cuts_only_ends(mask))
    }
}
