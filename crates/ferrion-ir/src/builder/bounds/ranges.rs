//! Checks before a loop the indices that move through it in equal steps, as `start + k` and
//! `(starts[:, None] + k.index) * width` do. Such an index is inside if it is at both ends of its range. A loop
//! that fails the check does not run, so its accesses need no more masks.

use super::follow::{Extent, Spoiled, relevant};
use super::guards::Guard;
use super::{Check, Checker, Subject, runs};
use crate::builder::Operand;
use crate::builder::rules::masks::Mask;
use crate::{Axis, BinaryOp, Combine, CompareOp, DType, Inst, Op, Value};

/// How many sums, products and views an index is followed through.
const LINE_DEPTH: u32 = 12;

/// A loop, and the values that take each position of its range: its tile's index, or a counter that goes by ones.
struct Range {
    owner: Inst,
    bounds: [Value; 2],
    runners: Vec<Value>,
    /// The tile's own. That of a jagged tile has the rows' dimensions too.
    mask: Option<Value>,
}

/// The positions that an access visits. They are those below each of `limits`, in a loop with these bounds.
/// Another loop or mask with the same ones can discard none of its lanes.
#[derive(Clone, PartialEq)]
pub(super) struct Visited {
    bounds: [Value; 2],
    limits: Vec<Value>,
}

/// `base + step * factor * runner`, in `I64`. The base is known before the loop.
struct Line {
    base: Mask,
    step: i32,
    /// A scalar that fits 32 bits, beside a step of 1 or -1.
    factor: Option<Value>,
}

impl Checker<'_> {
    /// Gives an end that keeps the loop from running if a check fails.
    pub(super) fn check_loop(&mut self, owner: Inst, checks: &mut Vec<(Subject, Check)>) -> Option<Value> {
        let Op::For { begin, end, step, body, .. } = self.editor.kernel.insts[owner].op else { return None };
        let counter = self.editor.kernel.regions[body].params[0];
        let tile = self.builder.tiles.values().find(|tile| tile.begin == Operand::Scalar(counter));
        let by_ones = self.editor.kernel.constant(step).is_some_and(|step| step.as_int() == 1);
        let range = Range {
            owner,
            bounds: [begin, end],
            runners: tile.map(|tile| tile.index).into_iter().chain(by_ones.then_some(counter)).collect(),
            mask: tile.and_then(|tile| tile.mask),
        };
        let mut all = None;
        for inst in self.editor.kernel.regions[body].insts.clone() {
            let Some(access) = self.editor.kernel.insts[inst].op.access().cloned() else { continue };
            self.editor.loc = self.loc(inst);
            for (dim, &index) in access.indices.iter().enumerate() {
                let Some(spoiled) = self.check_ends(&range, inst, dim) else { continue };
                let holds = self.editor.everywhere(spoiled.sound.value);
                all = Some(all.map_or(holds, |all| self.editor.binary(BinaryOp::And, all, holds)));
                self.checked_before.insert((inst, dim));
                let index = self.editor.unviewed(index).value;
                checks.push((
                    self.subject(inst, &access, dim),
                    Check { inst: owner, spoiled, index, is_final: true },
                ));
            }
        }
        let (all, dtype) = (all?, self.editor.kernel.dtype(end));
        let unlimited = self.editor.int(dtype, dtype.int_range()?.1);
        let limit = self.editor.select(all, unlimited, begin);
        Some(self.editor.binary(BinaryOp::Min, end, limit))
    }

    /// The lanes, but for the loop's own dimension, in which an index of `inst` leaves its tensor. `None` if it
    /// has to be checked at the access, or not at all.
    fn check_ends(&mut self, range: &Range, inst: Inst, dim: usize) -> Option<Spoiled> {
        let access = self.editor.kernel.insts[inst].op.access()?.clone();
        let (index, axes) =
            (self.editor.unviewed(access.indices[dim]), self.editor.axes(access.indices[dim]));
        let may_count_from_the_end = self.loaded[index.value] && !runs(self.editor.kernel, index.value);
        let is_from_memory =
            [index.value, range.bounds[0], range.bounds[1]].iter().any(|&it| self.loaded[it]);
        if may_count_from_the_end || !is_from_memory {
            return None;
        }
        let mut along = None;
        let line = self.line(range, &index, &axes, &mut along, LINE_DEPTH).filter(|line| line.step != 0)?;
        let guards = access.mask.map_or(Vec::new(), |mask| self.guards(mask, true));
        let (limits, fixed) = self.sorted_guards(range, &guards, along)?;
        let walks_the_loop = |part: &Mask| along.is_some_and(|along| part.dims.contains(&along));
        if limits.iter().chain([&line.base]).chain(fixed.iter().map(|it| &it.mask)).any(walks_the_loop)
            || self.lanes_that_count(inst) != guards
            || self.proved_sides(inst, &access)[dim] == [true; 2]
        {
            return None;
        }
        let visited = Visited { bounds: range.bounds, limits: limits.iter().map(|it| it.value).collect() };
        if self.visited.replace(visited.clone()) != Some(visited) {
            self.used.clear();
        }
        let is_final = self.are_bounds_of(&guards, &index.dims);
        let extent = relevant(guards, Extent::along(index.dims)).1;
        (is_final || self.origin(inst).is_none_or(|origin| self.is_used(origin, extent))).then_some(())?;

        let size = self.editor.size(self.editor.kernel.tensors[access.tensor].sizes[dim]);
        let (inside, never) = self.ends_inside(range, &line, &limits, size, &axes);
        if inside.dims.is_empty() && limits.is_empty() && fixed.iter().all(|guard| guard.is_of_axis) {
            self.settled[self.editor.region_at(self.editor.before[inst])].push(inside.value);
        }
        let sound = self.editor.joined(&inside, &never, &axes, |e, a, b| e.binary(BinaryOp::Or, a, b));
        Some(self.discard(Spoiled::new(sound), fixed, &axes))
    }

    /// Whether the line lies in `0..size` at the first and the last position, and whether there are none.
    fn ends_inside(
        &mut self,
        range: &Range,
        line: &Line,
        limits: &[Mask],
        size: Value,
        axes: &[Axis],
    ) -> (Mask, Mask) {
        let editor = &mut self.editor;
        let [first, mut end, size] =
            [range.bounds[0], range.bounds[1], size].map(|it| Mask::whole(editor.cast(it, DType::I64), 0));
        for limit in limits {
            let limit = Mask { value: editor.cast(limit.value, DType::I64), dims: limit.dims.clone() };
            end = editor.joined(&end, &limit, axes, |e, a, b| e.binary(BinaryOp::Min, a, b));
        }
        let [zero, one, step] = [0, 1, line.step].map(|it| Mask::whole(editor.int(DType::I64, it.into()), 0));
        let mut apply = |op, a: &Mask, b: &Mask| editor.joined(a, b, axes, |e, a, b| e.binary(op, a, b));
        let slope = line.factor.map_or(step.clone(), |it| apply(BinaryOp::Mul, &step, &Mask::whole(it, 0)));
        let last = apply(BinaryOp::Sub, &end, &one);
        // The base stands alone on its side, since it may be any number.
        let [low, high] = [&zero, &size].map(|side| {
            [&first, &last].map(|at| {
                let distance = apply(BinaryOp::Mul, at, &slope);
                apply(BinaryOp::Sub, side, &distance)
            })
        });
        let mut tests = vec![(CompareOp::Ge, &low[0]), (CompareOp::Lt, &high[1])];
        if line.step < 0 || line.factor.is_some() {
            tests.extend([(CompareOp::Ge, &low[1]), (CompareOp::Lt, &high[0])]);
        }
        let mut inside = Mask::whole(editor.int(DType::Bool, 1), 0);
        for (op, side) in tests {
            let holds = editor.joined(&line.base, side, axes, |e, a, b| e.compare(op, a, b));
            inside = editor.joined(&inside, &holds, axes, |e, a, b| e.binary(BinaryOp::And, a, b));
        }
        (inside, editor.joined(&first, &end, axes, |e, a, b| e.compare(CompareOp::Ge, a, b)))
    }

    /// The limits of the guards that say `runner < limit`, and the guards that are known before the loop. `None`
    /// if there are others, or if nothing keeps a tile's lanes within the range.
    fn sorted_guards(
        &self,
        range: &Range,
        guards: &[Guard],
        along: Option<usize>,
    ) -> Option<(Vec<Mask>, Vec<Guard>)> {
        let (mut limits, mut fixed) = (Vec::new(), Vec::new());
        let is_own =
            |guard: &Guard| Some(guard.mask.value) == range.mask && guard.mask.dims.last() == along.as_ref();
        for guard in guards.iter().filter(|guard| !(guard.is_of_axis && is_own(guard))) {
            if self.is_before(range, guard.mask.value) {
                fixed.push(guard.clone());
            } else {
                let (runner, limit) = self.upper_limit(guard)?;
                let is_along = runner.dims == Vec::from_iter(along);
                (is_along && range.runners.contains(&runner.value) && self.is_before(range, limit.value))
                    .then(|| limits.push(limit))?;
            }
        }
        (along.is_none() || range.mask.is_none() || guards.iter().any(is_own)).then_some((limits, fixed))
    }

    /// The two sides of a guard that says `a < b`.
    fn upper_limit(&self, guard: &Guard) -> Option<(Mask, Mask)> {
        let kernel = &*self.editor.kernel;
        let &Op::Compare(CompareOp::Lt, a, b) = kernel.op(guard.mask.value).filter(|_| guard.truth)? else {
            return None;
        };
        let [a, b] = [a, b].map(|value| self.bare(&Mask { value, dims: guard.mask.dims.clone() }));
        kernel.dtype(b.value).is_signed_int().then_some((a, b))
    }

    /// `part` without its views and its widening to 64 bits.
    fn bare(&self, part: &Mask) -> Mask {
        let kernel = &*self.editor.kernel;
        match kernel.op(part.value) {
            Some(&Op::Cast(value))
                if [value, part.value].map(|it| kernel.dtype(it)) == [DType::I32, DType::I64] =>
            {
                self.bare(&Mask { value, dims: part.dims.clone() })
            }
            _ => self.editor.shown(part).map_or_else(|| part.clone(), |source| self.bare(&source)),
        }
    }

    fn is_before(&self, range: &Range, value: Value) -> bool {
        self.editor.after[value] <= self.editor.before[range.owner]
    }

    /// `part` as a line in the runner, which walks the dimension that is put into `along`. Narrow sums and products
    /// agree with the line modulo their width, so they equal it wherever it is a valid index.
    fn line(
        &mut self,
        range: &Range,
        part: &Mask,
        axes: &[Axis],
        along: &mut Option<usize>,
        depth: u32,
    ) -> Option<Line> {
        let dtype = self.editor.kernel.dtype(part.value);
        let narrow = self.bare(part);
        if !matches!(dtype, DType::I32 | DType::I64) {
            return None;
        } else if range.runners.contains(&narrow.value) {
            *along = narrow.dims.first().copied();
            return Some(Line {
                base: Mask::whole(self.editor.int(DType::I64, 0), 0),
                step: 1,
                factor: None,
            });
        } else if let Some(source) = self.editor.shown(part) {
            return self.line(range, &source, axes, along, depth.checked_sub(1)?);
        } else if self.is_before(range, narrow.value) {
            let base = Mask { value: self.editor.cast(narrow.value, DType::I64), ..narrow };
            return Some(Line { base, step: 0, factor: None });
        }
        let &Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul), a, b) =
            self.editor.kernel.op(part.value)?
        else {
            return None;
        };
        let [a, b] = [a, b].map(|value| {
            self.line(range, &Mask { value, dims: part.dims.clone() }, axes, along, depth.checked_sub(1)?)
        });
        let (a, b) = (a?, b?);
        let base = self.editor.joined(&a.base, &b.base, axes, |e, a, b| e.binary(op, a, b));
        let (moving, fixed) = match (a.step, b.step) {
            (0, 0) => return Some(Line { base, ..a }),
            (_, 0) => (a, b),
            (0, _) if op == BinaryOp::Sub => (Line { step: b.step.checked_neg()?, ..b }, a),
            (0, _) => (b, a),
            _ => return None,
        };
        if op == BinaryOp::Mul {
            self.scaled(range, Line { base, ..moving }, fixed.base)
        } else {
            Some(Line { base, ..moving })
        }
    }

    /// Multiplies the slope, as long as its product with a position cannot overflow.
    fn scaled(&self, range: &Range, line: Line, by: Mask) -> Option<Line> {
        let kernel = &*self.editor.kernel;
        let narrow = self.bare(&by).value;
        (kernel.dtype(range.bounds[1]) == DType::I32 && line.factor.is_none() && by.dims.is_empty())
            .then_some(())?;
        match kernel.constant(narrow) {
            Some(number) => {
                let step = line.step.checked_mul(number.as_int().try_into().ok()?)?;
                (step != 0).then_some(Line { step, ..line })
            }
            None => (kernel.dtype(narrow) == DType::I32 && line.step.abs() == 1)
                .then_some(Line { factor: Some(by.value), ..line }),
        }
    }

    /// Whether `guard` keeps some lane of each row that is [`Checker::visited`].
    pub(super) fn keeps_visited(&self, guard: &Guard) -> bool {
        let is_tile = |value| self.builder.tiles.values().any(|tile| tile.index == value);
        self.visited.as_ref().is_some_and(|visited| {
            self.upper_limit(guard)
                .is_some_and(|(a, b)| is_tile(a.value) && visited.limits.contains(&b.value))
        })
    }

    /// Whether `owner` is a loop that runs whenever the [`Checker::visited`] one has.
    pub(super) fn repeats_visited(&self, owner: Inst) -> bool {
        let Op::For { begin, end, step, .. } = self.editor.kernel.insts[owner].op else { return false };
        self.visited.as_ref().is_some_and(|it| it.bounds == [begin, end] && self.editor.counts_up(step))
    }
}

impl super::Editor<'_> {
    /// Whether every lane of `value` is true.
    fn everywhere(&mut self, mut value: Value) -> Value {
        let mut ty = self.kernel.ty(value).clone();
        while ty.axes.pop().is_some() {
            let combine = Combine::Binary(BinaryOp::And);
            value = self.emit(Op::Reduce { inputs: vec![value], dim: ty.rank(), combine }, ty.clone());
        }
        value
    }
}
