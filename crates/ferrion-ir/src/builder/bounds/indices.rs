//! The indices that are not proved: their masks, and the lanes that they spoil.

use super::follow::{Extent, Spoiled, relevant};
use super::guards::Guard;
use super::prove::Form;
use super::{Check, Checker, Position, Subject};
use crate::builder::Operand;
use crate::builder::rules::masks::Mask;
use crate::builder::rules::promote::fits_in;
use crate::{Access, Axis, BinaryOp, CompareOp, DType, Inst, Op, Size, UnaryOp, Value};

/// How many sums and products an index is followed through, to find the tile that it runs along.
const PATTERN_DEPTH: u32 = 12;

impl Checker<'_> {
    /// For each index of `access`, whether it is proved to be at least 0, and to be below its size.
    fn proved_sides(&mut self, inst: Inst, access: &Access) -> Vec<[bool; 2]> {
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
    fn lanes_that_count(&self, inst: Inst) -> Vec<Guard> {
        let kernel = &*self.editor.kernel;
        let op = &kernel.insts[inst].op;
        let is_by_position = |Guard { mask, is_of_axis, .. }: &Guard| {
            !is_of_axis
                && matches!(kernel.op(mask.value), Some(&Op::Compare(_, a, b)) if self.runs(a) || self.runs(b))
        };
        let written = if let Op::Store(_, value) = *op { self.nonzero(value) } else { Vec::new() };
        let masked =
            op.access().and_then(|access| access.mask).map_or(Vec::new(), |mask| self.guards(mask, true));
        masked.into_iter().chain(written.into_iter().filter(is_by_position)).collect()
    }

    fn subject(&self, inst: Inst, access: &Access, dim: usize) -> Subject {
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
            let axes = self.editor.axes(old.indices[dim]);
            let Mask { value: written, dims } = self.editor.unviewed(old.indices[dim]);
            let size = self.editor.size(self.editor.kernel.tensors[old.tensor].sizes[dim]);
            let [mut index, limit] = self.alike([written, size]);
            if !proved[0] && self.loaded[written] && !self.runs(written) {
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
            let spoiled = self.spoiled(&sides, &dims, self.lanes_that_count(inst), &axes);
            checks.push((self.subject(inst, &old, dim), Check { inst, spoiled, index: written }));
        }
        self.accesses.extend((new != old).then_some((inst, new)));
    }

    /// Whether a tile or an `arange` runs along `index`.
    fn runs(&self, index: Value) -> bool {
        (0..self.editor.kernel.ty(index).rank())
            .any(|dim| self.pattern(index, dim, PATTERN_DEPTH) == Some(true))
    }

    /// Whether `index` runs along `dim` in equal steps, or else is the same all along it; `None` if neither.
    fn pattern(&self, index: Value, dim: usize, depth: u32) -> Option<bool> {
        let inner = |value, dim| self.pattern(value, dim, depth.checked_sub(1)?);
        match *self.editor.kernel.op(index)? {
            Op::Iota => Some(true),
            Op::View { source, ref dims } => dims[dim].map_or(Some(false), |dim| inner(source, dim)),
            Op::Cast(a) | Op::Unary(UnaryOp::Neg, a) => inner(a, dim),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Shl, a, b) => {
                Some(inner(a, dim)? | inner(b, dim)?)
            }
            _ => None,
        }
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
        (!is_proved).then_some((subject, Check { inst, spoiled, index: index.value }))
    }

    /// Checks before a loop the indices that run through its whole range, as `t` and `start + t.index` do. Gives an
    /// end that keeps the loop from running if one fails, so that its accesses need no more masks.
    pub(super) fn check_loop(&mut self, owner: Inst, checks: &mut Vec<(Subject, Check)>) -> Option<Value> {
        let Op::For { begin, end, step, body, .. } = self.editor.kernel.insts[owner].op else { return None };
        let counter = self.editor.kernel.regions[body].params[0];
        let tile = self.builder.tiles.values().find(|tile| tile.begin == Operand::Scalar(counter));
        let is_jagged =
            tile.and_then(|tile| tile.mask).is_some_and(|mask| self.editor.kernel.ty(mask).rank() > 1);
        let by_ones = self.editor.kernel.constant(step).is_some_and(|step| step.as_int() == 1);
        let runners = [tile.filter(|_| !is_jagged).map(|tile| tile.index), by_ones.then_some(counter)];
        let mut all = None;
        for inst in self.editor.kernel.regions[body].insts.clone() {
            let Some(access) = self.editor.kernel.insts[inst].op.access().cloned() else { continue };
            let guards = self.lanes_that_count(inst);
            for (dim, &index) in
                access.indices.iter().enumerate().filter(|_| guards.iter().all(|it| it.is_of_axis))
            {
                let index = self.editor.unviewed(index);
                let Some(offset) = self.offset(index.value, &runners, owner) else { continue };
                let extent = relevant(guards.clone(), Extent::along(index.dims.clone())).1;
                let may_count_from_the_end = self.loaded[index.value] && !self.runs(index.value);
                if may_count_from_the_end
                    || !(offset.iter().chain([&begin, &end]).any(|&it| self.loaded[it])
                        && self.origin(inst).is_none_or(|origin| self.is_used(origin, extent))
                        && self.proved_sides(inst, &access)[dim] != [true; 2])
                {
                    continue;
                }
                let editor = &mut self.editor;
                editor.loc = editor.kernel.insts[inst].loc;
                let size = editor.size(editor.kernel.tensors[access.tensor].sizes[dim]);
                let zero = editor.int(DType::I64, 0);
                let [first, last, limit, offset] =
                    [begin, end, size, offset.unwrap_or(zero)].map(|it| editor.cast(it, DType::I64));
                let (least, most) =
                    (editor.binary(BinaryOp::Sub, zero, first), editor.binary(BinaryOp::Sub, limit, last));
                let (low, high) = (
                    editor.compare(CompareOp::Ge, offset, least),
                    editor.compare(CompareOp::Le, offset, most),
                );
                let (inside, never) =
                    (editor.binary(BinaryOp::And, low, high), editor.compare(CompareOp::Ge, begin, end));
                let sound = Mask::whole(editor.binary(BinaryOp::Or, inside, never), 0);
                all = Some(all.map_or(inside, |all| editor.binary(BinaryOp::And, all, inside)));
                self.settled[body].push(inside);
                let check = Check { inst: owner, spoiled: Spoiled::new(sound), index: index.value };
                checks.push((self.subject(inst, &access, dim), check));
            }
        }
        let dtype = self.editor.kernel.dtype(end);
        let (all, unlimited) = (all?, self.editor.int(dtype, dtype.int_range()?.1));
        let limit = self.editor.select(all, unlimited, begin);
        Some(self.editor.binary(BinaryOp::Min, end, limit))
    }

    /// If `index` is one of `runners`, the scalar from before the loop `owner` that is added to it, if any.
    fn offset(&self, index: Value, runners: &[Option<Value>], owner: Inst) -> Option<Option<Value>> {
        let kernel = &*self.editor.kernel;
        let runs = |value: Value| match kernel.op(value) {
            Some(&Op::Cast(narrow)) if kernel.dtype(value) == DType::I64 => runners.contains(&Some(narrow)),
            _ => runners.contains(&Some(value)),
        };
        if runs(index) {
            return Some(None);
        }
        let &Op::Binary(BinaryOp::Add, a, b) = kernel.op(index)? else { return None };
        let offset = self.editor.unviewed(if runs(a) { b } else { Some(a).filter(|_| runs(b))? });
        let is_outside =
            offset.dims.is_empty() && self.editor.after[offset.value] <= self.editor.before[owner];
        is_outside.then_some(Some(offset.value))
    }
}
