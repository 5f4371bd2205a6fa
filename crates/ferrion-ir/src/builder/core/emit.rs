//! Instructions, with none of the language's rules but one: a scalar operand is repeated to fit the others.
//!
//! Pure instructions are reused, constant scalars fold, and a scalar goes to the outermost region that has
//! its operands, so a parameter or a length made inside a loop is still good after it.

use crate::algebra::{self, Folded, Known};
use crate::builder::{Builder, MAX_ELEMENTS, MAX_INSTRUCTIONS, MAX_RANK, Operand};
use crate::{Axis, BinaryOp, Combine, CompareOp, DType, ErrorKind, Number, Op, Region, Type, UnaryOp, Value};
use std::collections::HashSet;

impl Builder {
    pub(crate) fn dtype_of(&self, value: Value) -> DType {
        self.kernel.dtype(value)
    }

    pub(crate) fn axes_of(&self, value: Value) -> Vec<Axis> {
        self.kernel.ty(value).axes.iter().map(|&axis| self.canonical(axis)).collect()
    }

    pub(crate) fn type_of(&self, value: Value) -> Type {
        Type::new(self.dtype_of(value), self.axes_of(value))
    }

    /// The place in `scopes` of the region that defines `value`; `None` once that region is closed.
    pub(crate) fn depth(&self, value: Value) -> Option<usize> {
        let (depth, region) = self.homes[value]?;
        self.scopes.get(depth).is_some_and(|scope| scope.region == region).then_some(depth)
    }

    pub(crate) fn fail(&mut self, kind: ErrorKind, cause: String, remedy: &str) {
        if self.fault.is_none() {
            self.fault = Some(self.error(kind, cause, remedy));
        }
    }

    /// As `depth`, for a value that is being used.
    pub(crate) fn reach(&mut self, value: Value) -> usize {
        self.depth(value).or(self.is_eager.then_some(self.scopes.len() - 1)).unwrap_or_else(|| {
            let name = self.kernel.values[value].name.as_ref().map_or("a value".into(), |n| format!("`{n}`"));
            self.fail(
                ErrorKind::CantCombineTypes,
                format!("{name} is used after the loop or branch that made it has ended"),
                "Bind a block to a variable before the loop or branch, and assign to that variable inside.",
            );
            self.scopes.len() - 1
        })
    }

    fn check_limits(&mut self, types: &[Type]) {
        if self.kernel.insts.len() >= MAX_INSTRUCTIONS && !self.is_eager {
            let cause = format!("the loop traces to more than {MAX_INSTRUCTIONS} instructions");
            self.fail(
                ErrorKind::LimitExceeded,
                cause,
                "Write long unrolled loops with `range` or `hl.tile`.",
            );
        }
        for ty in types {
            let lanes = ty.axes.iter().filter_map(|&axis| self.static_lanes(axis));
            if ty.rank() > MAX_RANK || lanes.fold(1, u64::saturating_mul) > MAX_ELEMENTS {
                let cause = format!(
                    "a block of shape {} is past the limit of {MAX_RANK} dimensions and {MAX_ELEMENTS} elements",
                    self.describe(&ty.axes)
                );
                self.fail(ErrorKind::LimitExceeded, cause, "Walk the long dimensions with `hl.tile`.");
            }
        }
    }

    fn place(&mut self, depth: usize, op: Op, types: Vec<Type>) -> Vec<Value> {
        self.check_limits(&types);
        let region = self.scopes[depth].region;
        let inst = self.kernel.append(region, op, types, self.loc);
        let results = self.kernel.insts[inst].results.clone();
        results.iter().for_each(|&result| self.homes[result] = Some((depth, region)));
        results
    }

    /// Adds an instruction that is neither moved nor reused.
    pub(crate) fn append(&mut self, op: Op, types: Vec<Type>) -> Vec<Value> {
        for operand in op.operands() {
            self.reach(operand);
        }
        self.place(self.scopes.len() - 1, op, types)
    }

    /// A region that is about to be opened inside the current one.
    pub(crate) fn new_region(&mut self, types: Vec<Type>) -> (Region, Vec<Value>) {
        let region = self.kernel.add_region(types);
        let params = self.kernel.regions[region].params.clone();
        params.iter().for_each(|&param| self.homes[param] = Some((self.scopes.len(), region)));
        (region, params)
    }

    /// A pure instruction with one result.
    pub(crate) fn emit(&mut self, op: Op, ty: Type) -> Value {
        let operands = op.operands();
        let outermost = operands.iter().map(|&operand| self.reach(operand)).max().unwrap_or(0);
        let folded = algebra::evaluate(&op, ty.dtype, &|value| self.scalar_constant(value));
        let op = folded.filter(|_| ty.rank() == 0).map_or(op, Op::Const);
        let key = (op, ty);
        if let Some(&value) = self.known.get(&key).filter(|&&value| self.depth(value).is_some()) {
            return value;
        }
        let (op, ty) = key.clone();
        let scalar = ty.rank() == 0 && operands.iter().all(|&operand| self.kernel.ty(operand).rank() == 0);
        let example = self.example_of(&op, ty.dtype).filter(|_| scalar);
        let depth = if scalar { outermost } else { self.scopes.len() - 1 };
        let value = self.place(depth, op, vec![ty])[0];
        self.known.insert(key, value);
        self.examples.extend(example.map(|example| (value, example)));
        self.track_polynomial(value);
        value
    }

    /// `value` in the current region, computed again if it is pure and what it needs is still in reach.
    pub(crate) fn recompute(&mut self, value: Value, fuel: &mut u32) -> Option<Value> {
        if self.depth(value).is_some() {
            return Some(value);
        }
        *fuel = fuel.checked_sub(1)?;
        let is_pure = |op: &&Op| {
            op.access().is_none() && op.regions().is_empty() && !op.has_effect() && !matches!(op, Op::Asm(_))
        };
        let (mut op, mut complete) = (self.kernel.op(value).filter(is_pure)?.clone(), true);
        op.for_each_operand_mut(&mut |operand| match self.recompute(*operand, fuel) {
            Some(again) => *operand = again,
            None => complete = false,
        });
        complete.then(|| self.emit(op, self.type_of(value)))
    }

    /// Whether `value` is computed from one for which `is_source` gives true. False ends the search there.
    pub(crate) fn depends_on(&self, value: Value, is_source: &dyn Fn(Value) -> Option<bool>) -> bool {
        let (mut pending, mut seen) = (vec![value], HashSet::new());
        while let Some(value) = pending.pop() {
            match is_source(value) {
                Some(true) => return true,
                None if seen.insert(value) => {
                    pending.extend(self.kernel.op(value).into_iter().flat_map(Op::operands))
                }
                _ => {}
            }
        }
        false
    }

    pub(crate) fn scalar_constant(&self, value: Value) -> Option<Number> {
        match self.kernel.op(value) {
            Some(Op::Const(number)) => Some(*number),
            _ => None,
        }
    }

    /// A scalar as an operand: a constant where its value is settled.
    pub(crate) fn weak(&self, value: Value) -> Operand {
        let settled = self.polynomials.get(&value).and_then(|polynomial| polynomial.constant());
        (self.scalar_constant(value).map(Operand::from))
            .or(settled.map(Operand::Int))
            .unwrap_or(Operand::Scalar(value))
    }

    pub(crate) fn constant(&mut self, number: Number) -> Value {
        self.emit(Op::Const(number), Type::scalar(number.dtype()))
    }

    pub(crate) fn int(&mut self, dtype: DType, value: i128) -> Value {
        self.constant(Number::from_int(dtype, value))
    }

    pub(crate) fn iota(&mut self, dtype: DType, axis: Axis) -> Value {
        self.emit(Op::Iota, Type::new(dtype, [axis]))
    }

    /// Each lane's position along `dim`, in a block with these axes.
    pub(crate) fn positions(&mut self, dtype: DType, axes: &[Axis], dim: usize) -> Value {
        let iota = self.iota(dtype, axes[dim]);
        self.spread(iota, &[dim], axes)
    }

    pub(crate) fn view(&mut self, source: Value, dims: Vec<Option<usize>>, axes: &[Axis]) -> Value {
        let axes: Vec<Axis> = axes.iter().map(|&axis| self.canonical(axis)).collect();
        let (source, dims) = match self.kernel.op(source) {
            Some(Op::View { source, dims: inner }) => {
                (*source, dims.iter().map(|dim| dim.and_then(|dim| inner[dim])).collect())
            }
            _ => (source, dims),
        };
        if axes == self.axes_of(source) && dims.iter().enumerate().all(|(at, &dim)| dim == Some(at)) {
            return source;
        }
        self.emit(Op::View { source, dims }, Type::new(self.dtype_of(source), axes))
    }

    /// A block with `axes`, whose dimension `places[d]` walks dimension `d` of `source`, or repeats it if it
    /// has one lane.
    pub(crate) fn spread(&mut self, source: Value, places: &[usize], axes: &[Axis]) -> Value {
        let mut dims = vec![None; axes.len()];
        for (dim, (axis, &place)) in self.axes_of(source).into_iter().zip(places).enumerate() {
            if self.static_lanes(axis) != Some(1) || self.static_lanes(axes[place]) == Some(1) {
                dims[place] = Some(dim);
            }
        }
        self.view(source, dims, axes)
    }

    /// Repeats a scalar over `axes`; any other block is left as it is.
    pub(crate) fn splat(&mut self, value: Value, axes: &[Axis]) -> Value {
        if self.kernel.ty(value).rank() == 0 { self.spread(value, &[], axes) } else { value }
    }

    pub(crate) fn alike<const N: usize>(&mut self, values: [Value; N]) -> ([Value; N], Vec<Axis>) {
        let axes = values.iter().map(|&value| self.axes_of(value)).max_by_key(Vec::len).unwrap_or_default();
        (values.map(|value| self.splat(value, &axes)), axes)
    }

    pub(crate) fn unary(&mut self, op: UnaryOp, value: Value) -> Value {
        self.emit(Op::Unary(op, value), self.type_of(value))
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        let dtype = self.dtype_of(a);
        let ([a, b], axes) = self.alike([a, b]);
        let [left, right] = [a, b].map(|operand| Known::new(dtype, self.kernel.constant(operand)));
        match algebra::fold_binary(op, left, right, a == b) {
            Some(Folded::Left) => a,
            Some(Folded::Right) => b,
            Some(Folded::Constant(number)) => {
                let constant = self.constant(number);
                self.splat(constant, &axes)
            }
            None => self.emit(Op::Binary(op, a, b), Type::new(dtype, axes)),
        }
    }

    pub(crate) fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Value {
        let ([a, b], axes) = self.alike([a, b]);
        self.emit(Op::Compare(op, a, b), Type::new(DType::Bool, axes))
    }

    pub(crate) fn choose(&mut self, condition: Value, on_true: Value, on_false: Value) -> Value {
        let ([condition, on_true, on_false], axes) = self.alike([condition, on_true, on_false]);
        match self.kernel.constant(condition) {
            Some(number) if number.as_bool() => on_true,
            Some(_) => on_false,
            None => {
                let ty = Type::new(self.dtype_of(on_true), axes);
                self.emit(Op::Select { condition, on_true, on_false }, ty)
            }
        }
    }

    pub(crate) fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let widens = matches!(dtype, DType::F32 | DType::F64);
        let value = widens.then(|| self.unrounded(value)).flatten().unwrap_or(value);
        self.retype(Op::Cast(value), value, dtype)
    }

    pub(crate) fn bitcast(&mut self, value: Value, dtype: DType) -> Value {
        self.retype(Op::Bitcast(value), value, dtype)
    }

    fn retype(&mut self, op: Op, value: Value, dtype: DType) -> Value {
        if self.dtype_of(value) == dtype {
            value
        } else {
            self.emit(op, Type::new(dtype, self.axes_of(value)))
        }
    }

    /// The same elements over other axes.
    pub(crate) fn relayout(&mut self, value: Value, axes: &[Axis]) -> Value {
        if self.axes_of(value) == axes {
            return value;
        }
        self.emit(Op::Reshape(value), Type::new(self.dtype_of(value), axes))
    }

    /// A reduction that counts every lane.
    pub(crate) fn fold(&mut self, op: BinaryOp, value: Value, dim: usize) -> Value {
        let mut ty = self.type_of(value);
        ty.axes.remove(dim);
        self.emit(Op::Reduce { inputs: vec![value], dim, combine: Combine::Binary(op) }, ty)
    }
}
