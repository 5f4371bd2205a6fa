//! Folds constants, shares equal instructions, moves invariants out of loops, does elementwise work before
//! a broadcast rather than after it, and drops the masks and assertions that are always true.

use super::{Pass, Rewriter, remove_dead_code};
use crate::analysis::{Indices, Uses, written_alias_sets};
use ferrion_ir::algebra::{self, Folded, Known};
use ferrion_ir::{
    Axis, BinaryOp, Combine, DType, Inst, Kernel, Number, Op, Region, SecondaryMap, Type, Value,
};
use std::collections::{BTreeSet, HashMap};

/// `kernel` is specialised.
pub fn simplify(kernel: &Kernel) -> Kernel {
    let mut pass = Simplify {
        uses: Uses::of(kernel),
        written: written_alias_sets(kernel),
        indices: Indices::default(),
        scopes: Vec::new(),
        depths: SecondaryMap::new(),
    };
    let mut rewriter = Rewriter::new(kernel);
    pass.scopes.push(Scope { region: rewriter.region, is_loop: false, known: HashMap::new() });
    rewriter.inline(&mut pass, kernel.body, &[]);
    remove_dead_code(rewriter.new)
}

struct Scope {
    region: Region,
    is_loop: bool,
    known: HashMap<(Op, Type), Value>,
}

struct Simplify {
    /// Of the old kernel; the rest is about the new one.
    uses: Uses,
    written: BTreeSet<u32>,
    indices: Indices,
    scopes: Vec<Scope>,
    depths: SecondaryMap<Value, usize>,
}

impl Pass for Simplify {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let results = &rw.old.insts[inst].results;
        let mut op = rw.op(inst);
        if let Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } = &mut op {
            access.mask = access.mask.filter(|&mask| rw.new.constant(mask) != Some(Number::from_bool(true)));
        }
        if let Op::Assert { condition, .. } = &mut op {
            if rw.new.constant(*condition) == Some(Number::from_bool(true)) {
                return;
            }
            if let Some(&Op::View { source, .. }) = rw.new.op(*condition) {
                *condition = source;
            }
        }
        if let Some(values) = self.without_control_flow(rw, &op) {
            return rw.bind_all(results, &values);
        }
        if let [result] = results[..]
            && op.regions().is_empty()
            && !op.has_effect()
        {
            let op = self.accumulating_dot(rw, inst).unwrap_or(op);
            let value = self.emit(rw, op, rw.old.ty(result).clone());
            return rw.bind(result, value);
        }
        let bounds = if let Op::For { begin, end, step, .. } = op { Some([begin, end, step]) } else { None };
        let is_loop = matches!(op, Op::For { .. } | Op::While { .. });
        for region in op.regions_mut() {
            *region = self.region(rw, *region, is_loop, bounds);
        }
        let copy = rw.replace(self, inst, op);
        self.define(&rw.new, copy, self.scopes.len() - 1);
    }
}

impl Simplify {
    fn define(&mut self, kernel: &Kernel, inst: Inst, depth: usize) {
        self.indices.define(kernel, inst);
        kernel.insts[inst].results.iter().for_each(|&result| self.depths[result] = depth);
    }

    fn region(
        &mut self,
        rw: &mut Rewriter<'_>,
        old: Region,
        is_loop: bool,
        bounds: Option<[Value; 3]>,
    ) -> Region {
        let types = rw.old.regions[old].params.iter().map(|&param| rw.old.ty(param).clone()).collect();
        rw.build_region(types, |rw, params| {
            for &param in params {
                self.indices.define_param(&rw.new, param);
                self.depths[param] = self.scopes.len();
            }
            if let Some(bounds) = bounds {
                self.indices.define_loop(&rw.new, params[0], bounds);
            }
            self.scopes.push(Scope { region: rw.region, is_loop, known: HashMap::new() });
            let yields = rw.inline(self, old, params);
            self.scopes.pop();
            yields
        })
    }

    /// The results of a branch that is decided, or of a loop that runs once or never.
    fn without_control_flow(&mut self, rw: &mut Rewriter<'_>, op: &Op) -> Option<Vec<Value>> {
        match op {
            Op::If { condition, then, otherwise } => {
                let arm = if rw.new.constant(*condition)?.as_bool() { then } else { otherwise };
                Some(rw.inline(self, *arm, &[]))
            }
            Op::For { begin, end, step, inits, body } => {
                let step = self.indices[*step].constant().filter(|&step| step > 0)?;
                let span = self.indices[*end]
                    .affine
                    .as_ref()?
                    .add_scaled(self.indices[*begin].affine.as_ref()?, -1)?;
                if !span.terms.is_empty() || i128::from(span.constant) > step {
                    return None;
                }
                let runs = self.indices.decide(&rw.new, ferrion_ir::CompareOp::Lt, *begin, *end)?;
                Some(if runs {
                    rw.inline(self, *body, &[&[*begin], &inits[..]].concat())
                } else {
                    inits.clone()
                })
            }
            _ => None,
        }
    }

    /// `c + a @ b` as one dot. Not for fp8, whose tensor cores sum with less precision than the addition.
    fn accumulating_dot(&self, rw: &Rewriter<'_>, inst: Inst) -> Option<Op> {
        let Op::Binary(BinaryOp::Add, a, b) = rw.old.insts[inst].op else { return None };
        [(a, b), (b, a)].into_iter().find_map(|(product, addend)| {
            let Op::Dot { lhs, rhs, acc, precision } = *rw.old.op(product)? else { return None };
            let alone = self.uses.only_user(product).is_some()
                && self.uses.home(rw.old, product) == self.uses.place(inst).0;
            let fp8 = matches!(rw.old.dtype(lhs), DType::F8E4M3 | DType::F8E5M2);
            (alone && !fp8 && !rw.old.constant(acc)?.as_bool()).then(|| Op::Dot {
                lhs: rw.get(lhs),
                rhs: rw.get(rhs),
                acc: rw.get(addend),
                precision,
            })
        })
    }

    /// Emits an operation with one result and no effect, as far out as it can stand.
    fn emit(&mut self, rw: &mut Rewriter<'_>, op: Op, ty: Type) -> Value {
        if let Some(value) = self.fold(rw, &op, &ty) {
            return value;
        }
        let innermost = self.scopes.len() - 1;
        let (shared, depth) = match &op {
            Op::Load(access) => {
                let alias_set = rw.new.tensors[access.tensor].alias_set;
                (access.base.is_none() && !self.written.contains(&alias_set), innermost)
            }
            _ => {
                let free = ty.rank() == 0 || matches!(op, Op::Iota | Op::View { .. });
                let branch = self.scopes.iter().rposition(|scope| !scope.is_loop).filter(|_| !free);
                (true, op.operands().iter().map(|&x| self.depths[x]).chain(branch).max().unwrap_or(0))
            }
        };
        let key = (op, ty);
        if let Some(&value) = self.scopes.iter().find_map(|scope| scope.known.get(&key)) {
            return value;
        }
        let inst = rw.new.append(self.scopes[depth].region, key.0.clone(), [key.1.clone()], rw.loc);
        let mut value = rw.new.insts[inst].results[0];
        self.define(&rw.new, inst, depth);
        if let Some(constant) = self.indices[value].constant().filter(|_| rw.new.constant(value).is_none()) {
            value = self.full(rw, Number::from_int(key.1.dtype, constant), &key.1.axes);
        }
        if shared {
            self.scopes[depth].known.insert(key, value);
        }
        value
    }

    fn view(
        &mut self,
        rw: &mut Rewriter<'_>,
        source: Value,
        dims: Vec<Option<usize>>,
        axes: &[Axis],
    ) -> Value {
        let ty = Type::new(rw.new.dtype(source), axes);
        self.emit(rw, Op::View { source, dims }, ty)
    }

    fn full(&mut self, rw: &mut Rewriter<'_>, number: Number, axes: &[Axis]) -> Value {
        let scalar = self.emit(rw, Op::Const(number), Type::scalar(number.dtype()));
        self.view(rw, scalar, vec![None; axes.len()], axes)
    }

    fn fold(&mut self, rw: &mut Rewriter<'_>, op: &Op, ty: &Type) -> Option<Value> {
        if let Some(number) = constant_result(&rw.new, &self.indices, op, ty.dtype) {
            return Some(self.full(rw, number, &ty.axes));
        }
        let folded = match *op {
            Op::View { source, ref dims } => self.fold_view(rw, source, dims, ty),
            Op::Reshape(source) => {
                let dims = unit_reshape(rw.new.ty(source), ty)?;
                Some(self.view(rw, source, dims, &ty.axes))
            }
            Op::Binary(op, a, b) => self.fold_binary(rw, op, a, b, ty),
            Op::Select { on_true, on_false, .. } if on_true == on_false => Some(on_true),
            Op::Select { condition, on_true, on_false } => {
                rw.new.constant(condition).map(|holds| if holds.as_bool() { on_true } else { on_false })
            }
            Op::Cast(source) | Op::Bitcast(source) if rw.new.dtype(source) == ty.dtype => Some(source),
            Op::Cast(wide) => match rw.new.op(wide) {
                Some(&Op::Cast(source))
                    if rw.new.dtype(source) == ty.dtype && holds(rw.new.dtype(wide), ty.dtype) =>
                {
                    Some(source)
                }
                _ => None,
            },
            Op::Reduce { ref inputs, dim, combine: Combine::Binary(_) }
                if rw.new.ty(inputs[0]).axes[dim] == Axis::UNIT =>
            {
                let dims = (0..=ty.rank()).filter(|&d| d != dim).map(Some).collect();
                Some(self.view(rw, inputs[0], dims, &ty.axes))
            }
            _ => None,
        };
        folded.or_else(|| self.before_broadcast(rw, op, ty))
    }

    fn fold_view(
        &mut self,
        rw: &mut Rewriter<'_>,
        source: Value,
        dims: &[Option<usize>],
        ty: &Type,
    ) -> Option<Value> {
        if let Some(Op::View { source: inner, dims: inner_dims }) = rw.new.op(source) {
            let composed = dims.iter().map(|dim| inner_dims[(*dim)?]).collect();
            return Some(self.view(rw, *inner, composed, &ty.axes));
        }
        let in_place = |(d, dim): (usize, &Option<usize>)| *dim == Some(d) || ty.axes[d] == Axis::UNIT;
        if rw.new.ty(source) == ty && dims.iter().enumerate().all(in_place) {
            return Some(source);
        }
        let plain: Vec<_> =
            dims.iter().zip(&ty.axes).map(|(dim, axis)| dim.filter(|_| *axis != Axis::UNIT)).collect();
        (plain != dims).then(|| self.view(rw, source, plain, &ty.axes))
    }

    fn fold_binary(
        &mut self,
        rw: &mut Rewriter<'_>,
        op: BinaryOp,
        a: Value,
        b: Value,
        ty: &Type,
    ) -> Option<Value> {
        let [left, right] =
            [a, b].map(|x| Known::new(ty.dtype, rw.new.constant(x)).within(self.indices[x].range));
        let by_loops = || {
            (matches!(op, BinaryOp::Min | BinaryOp::Max) && ty.dtype.is_int()).then_some(())?;
            let a_is_less = self.indices.decide(&rw.new, ferrion_ir::CompareOp::Le, a, b)?;
            Some(if a_is_less == (op == BinaryOp::Min) { Folded::Left } else { Folded::Right })
        };
        Some(match algebra::fold_binary(op, left, right, a == b).or_else(by_loops) {
            Some(Folded::Left) => a,
            Some(Folded::Right) => b,
            Some(Folded::Constant(number)) => self.full(rw, number, &ty.axes),
            None => {
                let (op, operand) = algebra::cheaper_division(op, left, right)?;
                let operand = operand.map_or(b, |number| self.full(rw, number, &ty.axes));
                self.emit(rw, Op::Binary(op, a, operand), ty.clone())
            }
        })
    }

    /// An elementwise operation or a load whose operands all repeat along a dimension, done without it.
    fn before_broadcast(&mut self, rw: &mut Rewriter<'_>, op: &Op, ty: &Type) -> Option<Value> {
        let is_load = matches!(op, Op::Load(_));
        if !op.is_elementwise() && !is_load {
            return None;
        }
        let mut varies = vec![false; ty.rank()];
        for operand in op.operands() {
            let Op::View { dims, .. } = rw.new.op(operand)? else { return None };
            varies.iter_mut().zip(dims).for_each(|(varies, dim)| *varies |= dim.is_some());
        }
        let kept: Vec<usize> = (0..ty.rank()).filter(|&d| varies[d]).collect();
        let axes: Vec<Axis> = kept.iter().map(|&d| ty.axes[d]).collect();
        let small = Type::new(ty.dtype, &axes[..]);
        if kept.len() == ty.rank() || (is_load && !kept.is_empty() && small.elements() == ty.elements()) {
            return None;
        }
        let mut op = op.clone();
        op.for_each_operand_mut(&mut |operand| {
            if let Some(Op::View { source, dims }) = rw.new.op(*operand) {
                *operand = self.view(rw, *source, kept.iter().map(|&d| dims[d]).collect(), &axes);
            }
        });
        let value = self.emit(rw, op, small);
        let dims = (0..ty.rank()).map(|d| kept.iter().position(|&k| k == d)).collect();
        Some(self.view(rw, value, dims, &ty.axes))
    }
}

/// The number that `op` gives in every lane, if that is known.
fn constant_result(kernel: &Kernel, indices: &Indices, op: &Op, dtype: DType) -> Option<Number> {
    let constant = |value: &Value| kernel.constant(*value);
    Some(match op {
        Op::Compare(op, a, b) if kernel.dtype(*a).is_int() => {
            Number::from_bool(indices.decide(kernel, *op, *a, *b)?)
        }
        Op::Reshape(source) | Op::Gather { source, .. } => constant(source)?,
        Op::Load(access) if !constant(access.mask.as_ref()?)?.as_bool() => Number::zero(dtype),
        _ => algebra::evaluate(op, dtype, &|value| kernel.constant(value))?,
    })
}

/// Whether every number of `narrow` is also one of `wide`.
fn holds(wide: DType, narrow: DType) -> bool {
    match (wide.int_range(), narrow.int_range()) {
        (Some(wide), Some(narrow)) => wide.0 <= narrow.0 && narrow.1 <= wide.1,
        (None, None) => !wide.is_narrow_float() && wide.bits() >= narrow.bits(),
        _ => false,
    }
}

/// The view that a reshape is, if it only adds and removes dimensions of length 1.
fn unit_reshape(from: &Type, to: &Type) -> Option<Vec<Option<usize>>> {
    let mut sources = (0..from.rank()).filter(|&d| from.axes[d] != Axis::UNIT);
    let dim = |&axis: &Axis| match axis {
        Axis::UNIT => Some(None),
        _ => sources.next().filter(|&d| from.axes[d] == axis).map(Some),
    };
    to.axes.iter().map(dim).collect()
}
