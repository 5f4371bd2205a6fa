//! Elementwise formulas. Each is a traced kernel, whose instructions are copied onto blocks of any shape.

use ferrion_ir::{
    Axis, BinaryOp, DType, EntityRef, Error, Kernel, Number, Op, Region, Result, SecondaryMap, Type, UnaryOp,
    Value,
};
use std::sync::Arc;

use crate::passes::Rewriter;

// What operations cost, in additions.
const DIVISION: f64 = 4.0;
const SPECIAL_FUNCTION: f64 = 10.0;
const LOOP: f64 = 100.0;

pub struct Formula {
    kernel: Arc<Kernel>,
    scalars: Vec<Number>,
    pub(super) dtype: DType,
    /// About how many instructions a lane takes.
    pub(super) operations: f64,
}

impl Formula {
    /// `kernel` loads each of its tensors whole, but for the last, to which it stores. They are its operands.
    pub fn new(kernel: Arc<Kernel>, scalars: Vec<Number>) -> Result<Formula> {
        let insts = || kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]);
        let is_foreign = |op: &Op| match op {
            Op::Load(_) | Op::Store(..) | Op::View { .. } | Op::Const(_) | Op::Param(_) | Op::Iota => false,
            Op::For { .. } | Op::ProgramId(_) => false,
            _ => !op.is_elementwise(),
        };
        let last = kernel.tensors.values().last().filter(|_| !insts().any(|inst| is_foreign(&inst.op)));
        let dtype = last.ok_or_else(|| Error::internal("a formula is not elementwise"))?.dtype;
        let on_lanes = insts().filter(|inst| inst.results.iter().any(|&result| kernel.ty(result).rank() > 0));
        let operations = on_lanes.map(|inst| operations(&inst.op)).sum();
        Ok(Formula { kernel, scalars, dtype, operations })
    }

    /// The operands have the axes `axes`, as will the result.
    pub(super) fn emit(&self, rw: &mut Rewriter<'_>, operands: &[Value], axes: &[Axis]) -> Value {
        let mut copy = Copy { formula: self, operands, axes, values: SecondaryMap::new(), result: None };
        copy.region(rw, self.kernel.body, &[]);
        copy.result.expect("a formula stores its result")
    }
}

fn operations(op: &Op) -> f64 {
    use UnaryOp::*;
    match op {
        Op::Unary(Neg | Abs | Not | Floor | Ceil | Trunc | Round, _) => 1.0,
        Op::Unary(Sqrt | Rsqrt | Exp | Exp2, _) | Op::Binary(BinaryOp::Div, ..) => DIVISION,
        Op::Unary(..) | Op::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Rem, ..) => SPECIAL_FUNCTION,
        Op::Binary(BinaryOp::FloorDiv | BinaryOp::Mod, ..) => SPECIAL_FUNCTION,
        Op::For { .. } => LOOP,
        _ => f64::from(u8::from(op.is_elementwise())),
    }
}

struct Copy<'a> {
    formula: &'a Formula,
    operands: &'a [Value],
    axes: &'a [Axis],
    values: SecondaryMap<Value, Option<Value>>,
    result: Option<Value>,
}

impl Copy<'_> {
    fn get(&self, old: Value) -> Value {
        self.values[old].expect("a value is defined before it is used")
    }

    fn types(&self, old: &[Value]) -> Vec<Type> {
        let retype = |ty: &Type| Type::new(ty.dtype, if ty.rank() == 0 { &[] } else { self.axes });
        old.iter().map(|&value| retype(self.formula.kernel.ty(value))).collect()
    }

    fn region(&mut self, rw: &mut Rewriter<'_>, region: Region, arguments: &[Value]) -> Vec<Value> {
        let Formula { kernel, scalars, .. } = self.formula;
        let data = &kernel.regions[region];
        data.params.iter().zip(arguments).for_each(|(&old, &new)| self.values[old] = Some(new));
        for inst in data.insts.iter().map(|&inst| &kernel.insts[inst]) {
            let (mut op, types) = (inst.op.clone(), self.types(&inst.results));
            op.for_each_operand_mut(&mut |operand| *operand = self.get(*operand));
            let results = match op {
                Op::Load(access) => vec![self.operands[access.tensor.index()]],
                Op::Store(_, value) => {
                    self.result = Some(value);
                    continue;
                }
                Op::Param(scalar) => vec![rw.full(scalars[scalar.index()].cast(types[0].dtype), &[])],
                // Only the accesses read these.
                Op::Iota | Op::ProgramId(_) => vec![rw.full(Number::zero(types[0].dtype), &types[0].axes)],
                Op::View { source, .. } if rw.ty(source) == types[0] => vec![source],
                Op::View { source, .. } => vec![rw.splat(source, &types[0].axes)],
                _ => {
                    for inner in op.regions_mut() {
                        let (old, params) = (*inner, self.types(&kernel.regions[*inner].params));
                        *inner = rw.build_region(params, |rw, params| self.region(rw, old, params));
                    }
                    rw.emit_all(op, types)
                }
            };
            inst.results.iter().zip(results).for_each(|(&old, new)| self.values[old] = Some(new));
        }
        data.yields.iter().map(|&value| self.get(value)).collect()
    }
}
