//! Keeps every access inside its tensor. It is the builder's last step, since only then is it known which lanes
//! the kernel discards.
//!
//! An index that cannot be proved to lie inside (`prove`) masks its access, so it touches nothing, and is asserted
//! where its lanes are used (`follow`). An assertion that sizes alone break is an error at once (`foresee`).

mod edit;
mod follow;
mod foresee;
mod guards;
mod prove;

use super::rules::masks::Mask;
use super::rules::promote::fits_in;
use super::{Block, Builder, Operand};
use crate::{Access, Axis, BinaryOp, CompareOp, Condition, DType, Inst, Kernel, Loc, Op, Region, Result};
use crate::{SecondaryMap, Size, SymbolDef, UnaryOp, Value};
use edit::{Editor, Gap, User};
use follow::{Extent, Spoiled, relevant};
use foresee::Foresight;
use guards::Guard;
use prove::Prover;
use std::collections::{HashMap, HashSet};

const REMEDY: &str = "Keep the index in range, or discard those lanes with `torch.where` or an `extra_mask`.";
/// How many sums and products an index is followed through, to find the tile that it runs along.
const PATTERN_DEPTH: u32 = 12;

/// A user's index into a block.
pub(crate) struct Position {
    /// A copy of the index, which only what is picked with it reads.
    value: Value,
    length: Value,
    valid: Option<Value>,
    what: String,
}

/// An index that may be out of range.
struct Check {
    /// The access, or the loop before which its index is checked.
    inst: Inst,
    loc: Loc,
    spoiled: Spoiled,
    /// The index and its limit, to name them in an error.
    operands: [Value; 2],
    /// What the index is for, as in "dimension 0 of `x`".
    subject: String,
}

struct Checker<'a> {
    builder: &'a Builder,
    editor: Editor<'a>,
    /// The values that come from memory, and those that come from an index that may be out of range.
    loaded: SecondaryMap<Value, bool>,
    suspect: SecondaryMap<Value, bool>,
    used: HashMap<(Value, Extent), bool>,
    /// For the body of a loop, what was checked before the loop.
    settled: SecondaryMap<Region, Vec<Value>>,
    /// Changes to old instructions. They wait, so that a check is not taken for a mask of the user's.
    accesses: Vec<(Inst, Access)>,
    conditions: Vec<Condition>,
}

impl Builder {
    /// `index`, whose lanes must lie in `0..length` unless what is computed from them is discarded.
    pub(crate) fn checked_position(&mut self, index: Block, length: Operand, what: &str) -> Result<Block> {
        let valid = self.valid_lanes(index);
        let length = self.convert(length, self.weak_int_dtype(&[length]));
        let value = self.append(Op::Cast(index.value), vec![self.type_of(index.value)])[0];
        self.positions.push(Position { value, length, valid, what: what.into() });
        Ok(Block { value, ..index })
    }

    pub(crate) fn check_indices(&self, kernel: &mut Kernel) -> Result<()> {
        let order = kernel.walk(kernel.body);
        let mut checker = Checker {
            builder: self,
            editor: Editor::new(kernel),
            loaded: SecondaryMap::new(),
            suspect: SecondaryMap::new(),
            used: HashMap::new(),
            settled: SecondaryMap::new(),
            accesses: Vec::new(),
            conditions: Vec::new(),
        };
        let asserted = checker.run(&order);
        let Checker { editor, accesses, conditions, .. } = checker;
        editor.finish();
        for (inst, new) in accesses {
            if let Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } =
                &mut kernel.insts[inst].op
            {
                *access = new;
            }
        }
        kernel.require(conditions);
        if asserted.is_empty() { Ok(()) } else { self.foresee(kernel, &asserted) }
    }

    /// Raises what the traced call would, with the least block sizes and with the greatest.
    fn foresee(&self, kernel: &Kernel, asserted: &HashMap<Inst, ([Value; 2], String)>) -> Result<()> {
        let [least, greatest] = [false, true].map(|is_greatest| {
            let size = |wanted| {
                kernel.symbols.values().find_map(|symbol| match *symbol {
                    SymbolDef::Tuned { site, min, max, .. } if site == wanted => {
                        Some(if is_greatest { max } else { min })
                    }
                    _ => None,
                })
            };
            let lengths = kernel.symbol_lengths(&size);
            lengths.map_or(Vec::new(), |lengths| {
                Foresight { kernel, scalars: &self.scalar_examples, lengths }.failures()
            })
        });
        let is_certain =
            |inst: &Inst| asserted.contains_key(inst) && greatest.iter().any(|(other, ..)| other == inst);
        let Some((inst, mut error, witness)) = least.into_iter().find(|(inst, ..)| is_certain(inst)) else {
            return Ok(());
        };
        let ([index, limit], subject) = &asserted[&inst];
        let values = |wanted: Value| {
            witness.iter().filter(move |((value, _), _)| *value == wanted).map(|(_, it)| it.as_int())
        };
        let size = self.examples.get(limit).copied().or(kernel.constant(*limit)).map(|it| it.as_int());
        let size = size.or_else(|| values(*limit).next()).or_else(|| match *kernel.op(*limit)? {
            Op::Param(scalar) => Some(self.scalar_examples[scalar].as_int()),
            _ => None,
        });
        if let Some(size) = size
            && let Some(position) = values(*index).filter(|position| !(0..size).contains(position)).min()
        {
            error.cause = format!("the index reaches {position} in {subject}, of size {size}");
            error.remedy = REMEDY.into();
        }
        Err(error)
    }
}

impl Checker<'_> {
    /// Gives each assertion's operands and subject.
    fn run(&mut self, order: &[Inst]) -> HashMap<Inst, ([Value; 2], String)> {
        let kernel = &*self.editor.kernel;
        let reads = order.iter().filter(|&&inst| kernel.insts[inst].op.access().is_some());
        self.loaded = self.reached(reads.flat_map(|&inst| kernel.insts[inst].results.clone()).collect());
        let (mut checks, mut clamps) = (Vec::new(), Vec::new());
        for &inst in order {
            match self.editor.kernel.insts[inst].op {
                Op::For { .. } => clamps.extend(self.check_loop(inst, &mut checks).map(|end| (inst, end))),
                _ => self.check_access(inst, &mut checks),
            }
        }
        self.builder.positions.iter().for_each(|position| checks.extend(self.check_position(position)));

        let origins: Vec<Option<Value>> = checks.iter().map(|check| self.origin(check.inst)).collect();
        self.suspect = self.reached(origins.iter().flatten().copied().collect());
        self.used.clear();
        // One index often serves two loads, and if one of them is used, the other need not be followed.
        let key = |this: &Self, check: &Check| {
            (check.spoiled.sound.value, this.editor.region_at(this.editor.before[check.inst]))
        };
        let mut direct = HashSet::new();
        for (check, origin) in checks.iter().zip(&origins) {
            if origin.is_none_or(|origin| self.is_used(origin, check.spoiled.extent)) {
                direct.insert(key(self, check));
            }
        }
        let mut asserted = HashMap::new();
        for (check, origin) in checks.iter().zip(origins) {
            self.editor.loc = check.loc;
            let assertions = match origin.filter(|_| !direct.contains(&key(self, check))) {
                Some(origin) => self.follow(check, origin),
                None => vec![(self.editor.before[check.inst], check.spoiled.sound.value)],
            };
            let message = format!("an index is out of range for {}. {REMEDY}", check.subject);
            for (gap, sound) in assertions {
                if !self.is_proved(gap, sound) {
                    let inst = self.editor.assert(gap, sound, &message);
                    asserted.extend(inst.map(|inst| (inst, (check.operands, check.subject.clone()))));
                }
            }
        }
        for (inst, clamped) in clamps {
            if let Op::For { end, .. } = &mut self.editor.kernel.insts[inst].op {
                *end = clamped;
            }
        }
        asserted
    }

    fn loc(&self, inst: Inst) -> Loc {
        self.editor.kernel.insts[inst].loc
    }

    /// The value whose lanes a bad index of `inst` spoils; `None` if it is wrong whatever follows.
    fn origin(&self, inst: Inst) -> Option<Value> {
        let data = &self.editor.kernel.insts[inst];
        matches!(data.op, Op::Load(_) | Op::Cast(_)).then(|| data.results[0])
    }

    /// The values that are computed from `pending`. A loop's index is not computed from its bounds.
    fn reached(&self, mut pending: Vec<Value>) -> SecondaryMap<Value, bool> {
        let (kernel, mut reached) = (&*self.editor.kernel, SecondaryMap::new());
        while let Some(value) = pending.pop() {
            if std::mem::replace(&mut reached[value], true) {
                continue;
            }
            for &user in &self.editor.users[value] {
                pending.extend(match user {
                    User::Yield(region, at) => {
                        self.editor.owners[region].map_or(Vec::new(), |it| self.slot_values(it, at))
                    }
                    User::Operand(inst, at) => match kernel.insts[inst].op {
                        Op::For { .. } => {
                            at.checked_sub(3).map_or(Vec::new(), |slot| self.slot_values(inst, slot))
                        }
                        Op::While { .. } => self.slot_values(inst, at),
                        _ => kernel.insts[inst].results.clone(),
                    },
                });
            }
        }
        reached
    }

    /// A prover that knows what holds at `gap`.
    fn prover(&self, gap: Gap) -> Prover<'_> {
        let kernel = &*self.editor.kernel;
        let mut prover = Prover::new(self.builder, kernel);
        for (owner, region) in Vec::from_iter(self.editor.enclosing(gap)).into_iter().rev() {
            if let Op::If { condition, then, .. } = kernel.insts[owner].op {
                prover.assume(condition, &Vec::new(), region == then);
            }
            self.settled[region].iter().for_each(|&fact| prover.assume(fact, &Vec::new(), true));
        }
        prover
    }

    fn is_proved(&mut self, gap: Gap, condition: Value) -> bool {
        let mut prover = self.prover(gap);
        let lane = prover.lane_of(condition);
        prover.holds(condition, &lane).map(|conditions| self.conditions.extend(conditions)).is_some()
    }

    /// For each index of `access`, whether it is proved to be at least 0, and to be below its size.
    fn proved_sides(&mut self, inst: Inst, access: &Access) -> Vec<[bool; 2]> {
        let mut prover = self.prover(self.editor.before[inst]);
        let lane = access.indices.first().map_or(Vec::new(), |&index| prover.lane_of(index));
        if let Some(mask) = access.mask.filter(|_| !access.indices.is_empty()) {
            prover.assume(mask, &lane, true);
        }
        let sides = |(&index, &size): (&Value, &Size)| {
            let index = prover.exact(index, &lane);
            let room = prover.size(size).minus(&index).minus(&prove::Form::of_int(1));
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

    /// The lanes that an index spoils, where `sides` do not all hold and `mask` does.
    fn spoiled(&mut self, sides: &[Value], dims: &[usize], guards: Vec<Guard>, axes: &[Axis]) -> Spoiled {
        let value = sides.iter().fold(sides[0], |all, &side| self.editor.binary(BinaryOp::And, all, side));
        let spoiled =
            Spoiled { sound: Mask { value, dims: dims.into() }, extent: Extent::along(dims.iter().copied()) };
        self.discard(spoiled, guards, axes)
    }

    /// The guards of an access. A kernel may also write the zeros that `where` left in the rest of a tile, which
    /// it told from the others by their position.
    fn lanes_that_count(&self, inst: Inst) -> Vec<Guard> {
        let kernel = &*self.editor.kernel;
        let op = &kernel.insts[inst].op;
        let is_by_position = |Guard { mask, is_of_axis, .. }: &Guard| {
            let runs = |side| mask.dims.len() == 1 && self.pattern(side, 0, PATTERN_DEPTH) == Some(true);
            !is_of_axis && matches!(kernel.op(mask.value), Some(&Op::Compare(_, a, b)) if runs(a) || runs(b))
        };
        let written = if let Op::Store(_, value) = *op { self.nonzero(value) } else { Vec::new() };
        let masked =
            op.access().and_then(|access| access.mask).map_or(Vec::new(), |mask| self.guards(mask, true));
        masked.into_iter().chain(written.into_iter().filter(is_by_position)).collect()
    }

    fn subject(&self, access: &Access, dim: usize) -> String {
        format!("dimension {dim} of `{}`", self.editor.kernel.tensors[access.tensor].name)
    }

    fn check_access(&mut self, inst: Inst, checks: &mut Vec<Check>) {
        let Some(old) = self.editor.kernel.insts[inst].op.access().cloned() else { return };
        let mut new = old.clone();
        self.editor.loc = self.loc(inst);
        for (dim, mut proved) in
            self.proved_sides(inst, &old).into_iter().enumerate().filter(|(_, it)| *it != [true; 2])
        {
            let (axes, Mask { value: written, dims }) =
                (self.editor.axes(old.indices[dim]), self.editor.unviewed(old.indices[dim]));
            let size = self.editor.size(self.editor.kernel.tensors[old.tensor].sizes[dim]);
            let [mut index, limit] = self.alike([written, size]);
            if !proved[0]
                && self.loaded[written]
                && !(0..dims.len()).any(|dim| self.pattern(written, dim, PATTERN_DEPTH) == Some(true))
            {
                let zero = self.editor.int(self.editor.kernel.dtype(index), 0);
                let is_negative = self.editor.compare(CompareOp::Lt, index, zero);
                let from_end = self.editor.binary(BinaryOp::Add, index, limit);
                (index, proved) = (self.editor.select(is_negative, from_end, index), [false, proved[1]]);
            }
            let sides = self.inside([index, limit], proved);
            let mut spread = |value| self.editor.spread_fully(&Mask { value, dims: dims.clone() }, &axes);
            new.indices[dim] = if index == written { old.indices[dim] } else { spread(index) };
            let conjuncts: Vec<Value> =
                new.mask.into_iter().chain(sides.iter().copied().map(spread)).collect();
            new.mask = conjuncts.into_iter().reduce(|a, b| self.editor.binary(BinaryOp::And, a, b));
            let spoiled = self.spoiled(&sides, &dims, self.lanes_that_count(inst), &axes);
            checks.push(Check {
                inst,
                loc: self.loc(inst),
                spoiled,
                operands: [written, size],
                subject: self.subject(&old, dim),
            });
        }
        self.accesses.extend((new != old).then_some((inst, new)));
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

    fn check_position(&mut self, position: &Position) -> Option<Check> {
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
        let subject = format!("the dimension that {} picks from", position.what);
        let check = Check { inst, loc: self.loc(inst), spoiled, operands: [index.value, length], subject };
        (!self.is_proved(self.editor.before[inst], check.spoiled.sound.value)).then_some(check)
    }

    /// Checks before a loop the indices that run through its whole range, as `t` and `start + t.index` do. Gives an
    /// end that keeps the loop from running if one fails, so that its accesses need no more masks.
    fn check_loop(&mut self, owner: Inst, checks: &mut Vec<Check>) -> Option<Value> {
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
                if !(offset.iter().chain([&begin, &end]).any(|&it| self.loaded[it])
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
                let (spoiled, subject) =
                    (Spoiled { sound, extent: Extent::default() }, self.subject(&access, dim));
                checks.push(Check {
                    inst: owner,
                    loc: self.loc(inst),
                    spoiled,
                    operands: [index.value, size],
                    subject,
                });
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
