//! Adds instructions to a finished kernel. A pure one goes directly after the last of its operands, so it is
//! outside every loop that it does not depend on, and can be shared by all who need it.

use crate::builder::rules::masks::Mask;
use crate::{Axis, BinaryOp, CompareOp, DType, ErrorKind, Inst, Kernel, Loc, Number, Op, Region};
use crate::{SecondaryMap, Size, Type, UnaryOp, Value};
use std::collections::{HashMap, HashSet};

/// A place between two instructions. They are numbered in program order.
pub(super) type Gap = usize;

/// In [`Mask::dims`], for a dimension of length 1 that walks none of the block's.
pub(super) const UNIT: usize = usize::MAX;

#[derive(Clone, Copy)]
pub(super) enum User {
    /// An instruction, and which of its operands.
    Operand(Inst, usize),
    Yield(Region, usize),
}

pub(super) struct Editor<'a> {
    pub kernel: &'a mut Kernel,
    /// The line that new instructions get.
    pub loc: Loc,
    /// Of the kernel as it was.
    pub users: SecondaryMap<Value, Vec<User>>,
    pub owners: SecondaryMap<Region, Option<Inst>>,
    pub before: SecondaryMap<Inst, Gap>,
    pub ends: SecondaryMap<Region, Gap>,
    /// The first place where each value is known.
    pub after: SecondaryMap<Value, Gap>,
    /// The region of each place, its new instructions, and the old one that follows them.
    gaps: Vec<(Region, Vec<Inst>, Option<Inst>)>,
    known: HashMap<(Op, Type), Value>,
    asserted: HashSet<(Value, Region)>,
}

impl<'a> Editor<'a> {
    pub fn new(kernel: &'a mut Kernel) -> Self {
        let body = kernel.body;
        let mut editor = Editor {
            kernel,
            loc: Loc::UNKNOWN,
            users: SecondaryMap::new(),
            owners: SecondaryMap::new(),
            before: SecondaryMap::new(),
            ends: SecondaryMap::new(),
            after: SecondaryMap::new(),
            gaps: Vec::new(),
            known: HashMap::new(),
            asserted: HashSet::new(),
        };
        editor.survey(body);
        editor
    }

    fn survey(&mut self, region: Region) {
        let data = self.kernel.regions[region].clone();
        data.params.iter().for_each(|&param| self.after[param] = self.gaps.len());
        for inst in data.insts {
            self.before[inst] = self.gaps.len();
            self.gaps.push((region, Vec::new(), Some(inst)));
            for (at, operand) in self.kernel.insts[inst].op.operands().into_iter().enumerate() {
                self.users[operand].push(User::Operand(inst, at));
            }
            for inner in self.kernel.insts[inst].op.regions() {
                self.owners[inner] = Some(inst);
                self.survey(inner);
            }
            self.kernel.insts[inst].results.iter().for_each(|&result| self.after[result] = self.gaps.len());
        }
        data.yields
            .iter()
            .enumerate()
            .for_each(|(at, &value)| self.users[value].push(User::Yield(region, at)));
        self.ends[region] = self.gaps.len();
        self.gaps.push((region, Vec::new(), None));
    }

    /// Puts the new instructions in their places.
    pub fn finish(self) {
        self.gaps.iter().for_each(|(region, ..)| self.kernel.regions[*region].insts.clear());
        for (region, new, old) in self.gaps {
            self.kernel.regions[region].insts.extend(new.into_iter().chain(old));
        }
    }

    pub fn region_at(&self, gap: Gap) -> Region {
        self.gaps[gap].0
    }

    /// The instructions around a place, from the innermost outwards, each with its region that holds the place.
    pub fn enclosing(&self, gap: Gap) -> impl Iterator<Item = (Inst, Region)> {
        let around = |gap: Gap| Some((self.owners[self.region_at(gap)]?, self.region_at(gap)));
        std::iter::successors(around(gap), move |&(owner, _)| around(self.before[owner]))
    }

    fn insert(&mut self, gap: Gap, op: Op, types: Option<Type>) -> Inst {
        let inst = self.kernel.append(self.region_at(gap), op, types, self.loc);
        self.gaps[gap].1.push(inst);
        inst
    }

    pub fn emit(&mut self, op: Op, ty: Type) -> Value {
        let key = (op, ty);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let gap = key.0.operands().into_iter().map(|operand| self.after[operand]).max().unwrap_or(0);
        let inst = self.insert(gap, key.0.clone(), Some(key.1.clone()));
        let value = self.kernel.insts[inst].results[0];
        self.after[value] = gap;
        self.known.insert(key, value);
        value
    }

    /// Fails the launch at `gap` unless `ok` holds. It goes before the loops in which `ok` does not change.
    pub fn assert(&mut self, mut gap: Gap, mut ok: Value, message: &str) -> Option<Inst> {
        while let Some(owner) = self.owners[self.region_at(gap)]
            && let Op::For { step, .. } = self.kernel.insts[owner].op
            && self.after[ok] <= self.before[owner]
            && self.counts_up(step)
        {
            (gap, ok) = (self.before[owner], self.unless_skipped(owner, ok));
        }
        let op = Op::Assert { condition: ok, kind: ErrorKind::IndexOutOfRange, message: message.into() };
        self.asserted.insert((ok, self.region_at(gap))).then(|| self.insert(gap, op, None))
    }

    /// `ok`, or true if `owner`, a `For` that counts up, has no turn.
    pub fn unless_skipped(&mut self, owner: Inst, ok: Value) -> Value {
        let Op::For { begin, end, .. } = self.kernel.insts[owner].op else { return ok };
        let never = self.compare(CompareOp::Ge, begin, end);
        self.binary(BinaryOp::Or, ok, never)
    }

    pub fn counts_up(&self, step: Value) -> bool {
        match self.kernel.op(step) {
            Some(&Op::Cast(source)) => self.counts_up(source),
            Some(Op::Const(number)) => number.as_int() > 0,
            op => matches!(op, Some(Op::Length(_))),
        }
    }

    pub fn axes(&self, value: Value) -> Vec<Axis> {
        self.kernel.ty(value).axes.clone()
    }

    pub fn int(&mut self, dtype: DType, value: i128) -> Value {
        self.emit(Op::Const(Number::from_int(dtype, value)), Type::scalar(dtype))
    }

    pub fn size(&mut self, size: Size) -> Value {
        match size {
            Size::Const(value) => {
                self.int(if i32::try_from(value).is_ok() { DType::I32 } else { DType::I64 }, value.into())
            }
            Size::Param(scalar) => {
                self.emit(Op::Param(scalar), Type::scalar(self.kernel.scalars[scalar].dtype))
            }
        }
    }

    pub fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let ty = self.kernel.ty(value).with_dtype(dtype);
        if ty == *self.kernel.ty(value) { value } else { self.emit(Op::Cast(value), ty) }
    }

    /// What `value` shows, if it is a view, with the dimensions of `value` that the former walks.
    pub fn unviewed(&self, value: Value) -> Mask {
        let whole = Mask::whole(value, self.kernel.ty(value).rank());
        let Some(Op::View { source, dims }) = self.kernel.op(value) else { return whole };
        let places =
            (0..self.kernel.ty(*source).rank()).map(|dim| dims.iter().position(|&it| it == Some(dim)));
        Mask { value: *source, dims: places.map(|place| place.unwrap_or(UNIT)).collect() }
    }

    /// What `part` shows, if it is a view, with the dimensions of the block that `part` walks.
    pub fn shown(&self, part: &Mask) -> Option<Mask> {
        let source = self.unviewed(part.value);
        (source.value != part.value).then(|| source.moved(|dim| part.dims.get(dim).copied().unwrap_or(UNIT)))
    }

    /// Joins two parts of a block with these axes, over the dimensions that either walks.
    pub fn joined(
        &mut self,
        a: &Mask,
        b: &Mask,
        axes: &[Axis],
        join: impl Fn(&mut Self, Value, Value) -> Value,
    ) -> Mask {
        let dims = Vec::from_iter((0..axes.len()).filter(|dim| a.dims.contains(dim) || b.dims.contains(dim)));
        let [a, b] = [a, b].map(|part| self.spread(part, &dims, axes));
        Mask { value: join(self, a, b), dims }
    }

    /// `part`, which walks some dimensions of a block with these axes, repeated over the others of `dims`.
    pub fn spread(&mut self, part: &Mask, dims: &[usize], axes: &[Axis]) -> Value {
        let ty = Type::new(self.kernel.dtype(part.value), Vec::from_iter(dims.iter().map(|&dim| axes[dim])));
        if part.dims == dims && ty == *self.kernel.ty(part.value) {
            return part.value;
        }
        let dims = dims.iter().map(|dim| part.dims.iter().position(|own| own == dim)).collect();
        self.emit(Op::View { source: part.value, dims }, ty)
    }

    pub fn spread_fully(&mut self, part: &Mask, axes: &[Axis]) -> Value {
        self.spread(part, &Vec::from_iter(0..axes.len()), axes)
    }

    /// `other` over the axes of `value`, if it is a scalar.
    fn beside(&mut self, other: Value, value: Value) -> Value {
        self.spread_fully(&Mask::whole(other, self.kernel.ty(other).rank()), &self.axes(value))
    }

    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        let b = self.beside(b, a);
        if a == b && op == BinaryOp::And {
            a
        } else {
            self.emit(Op::Binary(op, a, b), self.kernel.ty(a).clone())
        }
    }

    pub fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Value {
        let b = self.beside(b, a);
        self.emit(Op::Compare(op, a, b), self.kernel.ty(a).with_dtype(DType::Bool))
    }

    pub fn not(&mut self, value: Value) -> Value {
        self.emit(Op::Unary(UnaryOp::Not, value), self.kernel.ty(value).clone())
    }

    pub fn select(&mut self, condition: Value, on_true: Value, on_false: Value) -> Value {
        self.emit(Op::Select { condition, on_true, on_false }, self.kernel.ty(on_true).clone())
    }
}
