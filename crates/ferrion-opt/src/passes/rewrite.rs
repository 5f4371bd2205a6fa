//! Copies a kernel instruction by instruction, so that a pass only says what it does differently.

use ferrion_ir::{
    Axis, BinaryOp, CompareOp, DType, Inst, Kernel, Loc, Number, Op, PrimaryMap, Region, RegionData,
    SecondaryMap, Type, Value,
};

pub trait Pass {
    /// Emits what replaces the old `inst`, and binds its results.
    fn inst(&mut self, rewriter: &mut Rewriter<'_>, inst: Inst) {
        rewriter.copy(self, inst);
    }

    /// The type that a copied result or region parameter gets.
    fn retype(&self, ty: &Type) -> Type {
        ty.clone()
    }
}

pub struct Rewriter<'a> {
    pub old: &'a Kernel,
    pub new: Kernel,
    /// Where instructions go, and the line that they get.
    pub region: Region,
    pub loc: Loc,
    successors: SecondaryMap<Value, Option<Value>>,
}

impl<'a> Rewriter<'a> {
    /// Starts a kernel with the signature of `old` and an empty body.
    pub fn new(old: &'a Kernel) -> Self {
        let mut regions = PrimaryMap::new();
        let body = regions.push(RegionData::default());
        let new =
            Kernel { body, regions, insts: PrimaryMap::new(), values: PrimaryMap::new(), ..old.clone() };
        Rewriter { old, new, region: body, loc: old.loc, successors: SecondaryMap::new() }
    }

    pub fn run(old: &'a Kernel, pass: &mut impl Pass) -> Kernel {
        let mut rewriter = Rewriter::new(old);
        rewriter.inline(pass, old.body, &[]);
        rewriter.new
    }

    /// The new value that stands for an old one.
    pub fn get(&self, old: Value) -> Value {
        self.successors[old].expect("a value is bound before it is used")
    }

    pub fn get_all(&self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self.get(value)).collect()
    }

    pub fn bind(&mut self, old: Value, new: Value) {
        self.successors[old] = Some(new);
        if self.new.values[new].name.is_none() {
            self.new.values[new].name.clone_from(&self.old.values[old].name);
        }
    }

    pub fn bind_all(&mut self, old: &[Value], new: &[Value]) {
        old.iter().zip(new).for_each(|(&old, &new)| self.bind(old, new));
    }

    /// The operation of the old `inst` with new operands. Its regions are still the old ones.
    pub fn op(&self, inst: Inst) -> Op {
        let mut op = self.old.insts[inst].op.clone();
        op.for_each_operand_mut(&mut |operand| *operand = self.get(*operand));
        op
    }

    /// Passes over the instructions of the old `region` here, with `arguments` for its parameters, and
    /// returns its yields.
    pub fn inline(
        &mut self,
        pass: &mut (impl Pass + ?Sized),
        region: Region,
        arguments: &[Value],
    ) -> Vec<Value> {
        let (data, loc) = (&self.old.regions[region], self.loc);
        self.bind_all(&data.params, arguments);
        for &inst in &data.insts {
            self.loc = self.old.insts[inst].loc;
            pass.inst(self, inst);
        }
        self.loc = loc;
        self.get_all(&data.yields)
    }

    /// A new region. `fill` gets its parameters, emits its instructions and returns its yields.
    pub fn build_region(
        &mut self,
        params: Vec<Type>,
        fill: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>,
    ) -> Region {
        let region = self.new.add_region(params);
        let outer = std::mem::replace(&mut self.region, region);
        let params = self.new.regions[region].params.clone();
        self.new.regions[region].yields = fill(self, &params);
        self.region = outer;
        region
    }

    pub fn copy_region(&mut self, pass: &mut (impl Pass + ?Sized), region: Region) -> Region {
        let types =
            self.old.regions[region].params.iter().map(|&param| pass.retype(self.old.ty(param))).collect();
        self.build_region(types, |rewriter, params| rewriter.inline(pass, region, params))
    }

    /// Copies the old `inst`, passing over its regions.
    pub fn copy(&mut self, pass: &mut (impl Pass + ?Sized), inst: Inst) -> Inst {
        let mut op = self.op(inst);
        for region in op.regions_mut() {
            *region = self.copy_region(pass, *region);
        }
        self.replace(pass, inst, op)
    }

    /// Emits `op`, which is in new values and regions, and binds the results of the old `inst` to its own.
    pub fn replace(&mut self, pass: &(impl Pass + ?Sized), inst: Inst, op: Op) -> Inst {
        let old = &self.old.insts[inst].results;
        let types = old.iter().map(|&result| pass.retype(self.old.ty(result)));
        let copy = self.new.append(self.region, op, types, self.loc);
        self.bind_all(old, &self.new.insts[copy].results.clone());
        copy
    }

    pub fn emit_all(&mut self, op: Op, types: Vec<Type>) -> Vec<Value> {
        let inst = self.new.append(self.region, op, types, self.loc);
        self.new.insts[inst].results.clone()
    }

    pub fn emit(&mut self, op: Op, ty: Type) -> Value {
        self.emit_all(op, vec![ty])[0]
    }

    pub fn ty(&self, new: Value) -> Type {
        self.new.ty(new).clone()
    }

    pub fn view(&mut self, source: Value, dims: Vec<Option<usize>>, axes: &[Axis]) -> Value {
        self.emit(Op::View { source, dims }, Type::new(self.new.dtype(source), axes))
    }

    /// A scalar in every lane.
    pub fn splat(&mut self, scalar: Value, axes: &[Axis]) -> Value {
        if axes.is_empty() { scalar } else { self.view(scalar, vec![None; axes.len()], axes) }
    }

    pub fn full(&mut self, number: Number, axes: &[Axis]) -> Value {
        let scalar = self.emit(Op::Const(number), Type::scalar(number.dtype()));
        self.splat(scalar, axes)
    }

    /// An integer in every lane of a block like `like`.
    pub fn int_like(&mut self, value: i128, like: Value) -> Value {
        let ty = self.ty(like);
        self.full(Number::from_int(ty.dtype, value), &ty.axes)
    }

    /// Each lane's coordinate along `dim`.
    pub fn coordinate(&mut self, dtype: DType, axes: &[Axis], dim: usize) -> Value {
        let iota = self.emit(Op::Iota, Type::new(dtype, [axes[dim]]));
        self.view(iota, (0..axes.len()).map(|d| (d == dim).then_some(0)).collect(), axes)
    }

    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.emit(Op::Binary(op, a, b), self.ty(a))
    }

    pub fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Value {
        self.emit(Op::Compare(op, a, b), self.new.ty(a).with_dtype(DType::Bool))
    }

    pub fn select(&mut self, condition: Value, on_true: Value, on_false: Value) -> Value {
        self.emit(Op::Select { condition, on_true, on_false }, self.ty(on_true))
    }

    pub fn cast(&mut self, value: Value, dtype: DType) -> Value {
        if self.new.dtype(value) == dtype {
            return value;
        }
        self.emit(Op::Cast(value), self.new.ty(value).with_dtype(dtype))
    }
}
