//! The indices that are not proved: their masks, and the lanes that they spoil.

use super::edit::UNIT;
use super::follow::Spoiled;
use super::guards::Guard;
use super::prove::Form;
use super::{Check, Checker, Position, Subject};
use crate::builder::Operand;
use crate::builder::rules::masks::Mask;
use crate::builder::rules::promote::fits_in;
use crate::{Access, Axis, BinaryOp, CompareOp, DType, Inst, Kernel, Op, Size, UnaryOp, Value};

/// How many sums and products an index is followed through, to find the tile that it runs along.
const PATTERN_DEPTH: u32 = 12;

impl Checker<'_> {
    /// For each index of `access`, whether it is proved to be at least 0, and to be below its size.
    pub(super) fn proved_sides(&mut self, inst: Inst, access: &Access) -> Vec<[bool; 2]> {
        let mut prover = self.prover(self.editor.before[inst]);
        let lane = access.indices.first().map_or(Vec::new(), |&index| prover.lane_of(index));
        if let Some(mask) = access.mask.filter(|_| !access.indices.is_empty()) {
            prover.assume(mask, &lane, true);
        }
        let sides = |(&index, &size): (&Value, &Size)| {
            let index = prover.exact(index, &lane);
            let room = prover.size(size).minus(&index).minus(&Form::of_int(1));
            [index, room].map(|goal| prover.is_natural(&goal))
        };
        let sides =
            access.indices.iter().zip(&self.editor.kernel.tensors[access.tensor].sizes).map(sides).collect();
        let conditions = prover.conditions;
        self.conditions.extend(conditions);
        sides
    }

    /// Both in a dtype that holds either.
    fn alike(&mut self, values: [Value; 2]) -> [Value; 2] {
        let is_narrow = values.iter().all(|&value| fits_in(self.editor.kernel.dtype(value), DType::I32));
        values.map(|value| self.editor.cast(value, if is_narrow { DType::I32 } else { DType::I64 }))
    }

    /// `0 <= index` and `index < size`, but for the sides that are `proved`.
    fn inside(&mut self, [index, size]: [Value; 2], proved: [bool; 2]) -> Vec<Value> {
        let zero = self.editor.int(self.editor.kernel.dtype(index), 0);
        let sides = [(CompareOp::Ge, zero), (CompareOp::Lt, size)].into_iter().zip(proved);
        sides
            .filter(|(_, proved)| !proved)
            .map(|((op, limit), _)| self.editor.compare(op, index, limit))
            .collect()
    }

    /// The lanes that an index spoils, where `sides` do not all hold and `guards` do.
    fn spoiled(&mut self, sides: &[Value], dims: &[usize], guards: Vec<Guard>, axes: &[Axis]) -> Spoiled {
        let value = sides.iter().fold(sides[0], |all, &side| self.editor.binary(BinaryOp::And, all, side));
        let spoiled = Spoiled::new(Mask { value, dims: dims.into() });
        self.discard(spoiled, guards, axes)
    }

    /// The guards of an access. A kernel may also write the zeros that `where` left in the rest of a tile, which
    /// it told from the others by their position.
    pub(super) fn lanes_that_count(&self, inst: Inst) -> Vec<Guard> {
        let kernel = &*self.editor.kernel;
        let op = &kernel.insts[inst].op;
        let is_by_position = |Guard { mask, is_of_axis, .. }: &Guard| {
            !is_of_axis
                && matches!(kernel.op(mask.value), Some(&Op::Compare(_, a, b)) if runs(kernel, a) || runs(kernel, b))
        };
        let written = if let Op::Store(_, value) = *op { self.nonzero(value) } else { Vec::new() };
        let masked =
            op.access().and_then(|access| access.mask).map_or(Vec::new(), |mask| self.guards(mask, true));
        masked.into_iter().chain(written.into_iter().filter(is_by_position)).collect()
    }

    /// Whether the user has masked every dimension of a loaded index, and with loaded bounds. That says which lanes
    /// are meant. Following the others through a long kernel could cost more than the kernel itself.
    pub(super) fn are_bounds_of(&self, guards: &[Guard], dims: &[usize]) -> bool {
        let own = || guards.iter().filter(|guard| !guard.is_of_axis).map(|guard| &guard.mask);
        own().any(|mask| self.loaded[mask.value])
            && dims.iter().all(|dim| *dim == UNIT || own().any(|mask| mask.dims.contains(dim)))
    }

    pub(super) fn subject(&self, inst: Inst, access: &Access, dim: usize) -> Subject {
        let tensor = &self.editor.kernel.tensors[access.tensor];
        let size = match tensor.sizes[dim] {
            Size::Const(size) => size.into(),
            Size::Param(scalar) => self.builder.scalar_examples[scalar].as_int(),
        };
        Subject {
            loc: self.loc(inst),
            name: format!("dimension {dim} of `{}`", tensor.name),
            size: Some(size),
        }
    }

    pub(super) fn check_access(&mut self, inst: Inst, checks: &mut Vec<(Subject, Check)>) {
        let Some(old) = self.editor.kernel.insts[inst].op.access().cloned() else { return };
        let mut new = old.clone();
        self.editor.loc = self.loc(inst);
        let sides = self.proved_sides(inst, &old).into_iter().enumerate();
        for (dim, proved) in sides.filter(|&(_, proved)| proved != [true; 2]) {
            if self.checked_before.contains(&(inst, dim)) {
                continue;
            }
            let axes = self.editor.axes(old.indices[dim]);
            let Mask { value: written, dims } = self.editor.unviewed(old.indices[dim]);
            let size = self.editor.size(self.editor.kernel.tensors[old.tensor].sizes[dim]);
            let [mut index, limit] = self.alike([written, size]);
            if !proved[0] && self.loaded[written] && !runs(self.editor.kernel, written) {
                let zero = self.editor.int(self.editor.kernel.dtype(index), 0);
                let is_negative = self.editor.compare(CompareOp::Lt, index, zero);
                let from_end = self.editor.binary(BinaryOp::Add, index, limit);
                index = self.editor.select(is_negative, from_end, index);
            }
            let sides = self.inside([index, limit], proved);
            let mut spread = |value| self.editor.spread_fully(&Mask { value, dims: dims.clone() }, &axes);
            new.indices[dim] = if index == written { old.indices[dim] } else { spread(index) };
            let conjuncts: Vec<Value> =
                new.mask.into_iter().chain(sides.iter().copied().map(spread)).collect();
            new.mask = conjuncts.into_iter().reduce(|a, b| self.editor.binary(BinaryOp::And, a, b));
            let guards = self.lanes_that_count(inst);
            let is_final = self.loaded[written] && self.are_bounds_of(&guards, &dims);
            let spoiled = self.spoiled(&sides, &dims, guards, &axes);
            checks.push((self.subject(inst, &old, dim), Check { inst, spoiled, index: written, is_final }));
        }
        self.accesses.extend((new != old).then_some((inst, new)));
    }

    pub(super) fn check_position(&mut self, position: &Position) -> Option<(Subject, Check)> {
        let resolved =
            |value| std::iter::successors(Some(value), |it| self.builder.replaced.get(it).copied()).last();
        let (length, valid) = (resolved(position.length)?, position.valid.and_then(resolved));
        let inst = self.editor.kernel.producer(position.value)?;
        let index = self.editor.unviewed(self.editor.kernel.insts[inst].op.operands()[0]);
        self.editor.loc = self.loc(inst);
        let operands = self.alike([index.value, length]);
        let sides = self.inside(operands, [false; 2]);
        let guards = valid.map_or(Vec::new(), |valid| self.guards(valid, true));
        let spoiled = self.spoiled(&sides, &index.dims, guards, &self.editor.axes(position.value));
        let name = format!("the dimension that {} picks from", position.what);
        let subject =
            Subject { loc: self.loc(inst), name, size: self.builder.example_int(Operand::Scalar(length)) };
        let is_proved = self.is_proved(self.editor.before[inst], spoiled.sound.value);
        (!is_proved).then_some((subject, Check { inst, spoiled, index: index.value, is_final: false }))
    }
}

/// Whether a tile or an `arange` runs along `index`.
pub(crate) fn runs(kernel: &Kernel, index: Value) -> bool {
    (0..kernel.ty(index).rank()).any(|dim| pattern(kernel, index, dim, PATTERN_DEPTH) == Some(true))
}

/// Whether `index` runs along `dim` in equal steps, or else is the same all along it; `None` if neither.
fn pattern(kernel: &Kernel, index: Value, dim: usize, depth: u32) -> Option<bool> {
    let inner = |value, dim| pattern(kernel, value, dim, depth.checked_sub(1)?);
    match *kernel.op(index)? {
        Op::Iota => Some(true),
        Op::View { source, ref dims } => dims[dim].map_or(Some(false), |dim| inner(source, dim)),
        Op::Cast(a) | Op::Unary(UnaryOp::Neg, a) => inner(a, dim),
        Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Shl, a, b) => {
            Some(inner(a, dim)? | inner(b, dim)?)
        }
        _ => None,
    }
}
