//! Rounds every axis up to a power of two.
//!
//! The added lanes compute along with the rest and may hold anything. They are kept out of whatever
//! crosses lanes or touches memory. Only `print` shows them, as zeros.

use super::masking::{below, counting_dtype, fill, identity, restrict, skip_invalid};
use super::{Pass, Rewriter, simplify};
use ferrion_ir::{Axis, BinaryOp, Combine, Inst, Kernel, Number, Op, PrintPart, SecondaryMap, Type, Value};

/// `kernel` is specialised. If anything changes, the result is simplified.
pub fn pad(kernel: &Kernel) -> Kernel {
    let mut results = kernel.walk(kernel.body).into_iter().flat_map(|inst| &kernel.insts[inst].results);
    if results.all(|&result| ragged_dims(kernel.ty(result)).is_empty()) {
        return kernel.clone();
    }
    simplify(&Rewriter::run(kernel, &mut Pad { paddings: SecondaryMap::new() }))
}

fn ragged_dims(ty: &Type) -> Vec<usize> {
    let lengths = ty.lengths();
    (0..lengths.len()).filter(|&dim| !lengths[dim].is_power_of_two()).collect()
}

fn padded(lengths: &[u64]) -> Vec<u64> {
    lengths.iter().map(|length| length.next_power_of_two()).collect()
}

struct Pad {
    /// For each old value and dimension, the number in all the lanes added there, if that is known.
    paddings: SecondaryMap<Value, Vec<Option<Number>>>,
}

impl Pass for Pad {
    fn retype(&self, ty: &Type) -> Type {
        Type::fixed(ty.dtype, &padded(&ty.lengths()))
    }

    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (old, data) = (rw.old, &rw.old.insts[inst]);
        if let [result] = data.results[..] {
            let dims = 0..old.ty(result).rank();
            self.paddings[result] = dims.map(|dim| self.derive_padding(old, &data.op, result, dim)).collect();
        }
        match &data.op {
            Op::Load(_) | Op::Atomic { .. } => self.access(rw, inst, old.ty(data.results[0])),
            Op::Store(_, value) => self.access(rw, inst, old.ty(*value)),
            Op::Reduce { inputs, dim, combine } | Op::Scan { inputs, dim, combine, reverse: true }
                if self.disturbs(old, inputs[0], *dim, *combine) =>
            {
                self.combination(rw, inst);
            }
            &Op::Dot { lhs, rhs, acc, precision } => {
                // Both sides, since 0 times a stray infinity is NaN.
                let inner = old.ty(lhs).rank() - 1;
                let (lhs, rhs) = (self.zeroed(rw, lhs, inner), self.zeroed(rw, rhs, inner - 1));
                rw.replace(self, inst, Op::Dot { lhs, rhs, acc: rw.get(acc), precision });
            }
            Op::Reshape(source) => {
                let result = data.results[0];
                let value =
                    reshape(rw, rw.get(*source), &old.ty(*source).lengths(), &old.ty(result).lengths());
                rw.bind(result, value);
            }
            Op::Assert { condition, kind, message } => {
                let condition = filled(rw, *condition, Number::from_bool(true));
                rw.replace(self, inst, Op::Assert { condition, kind: *kind, message: message.clone() });
            }
            Op::Print(parts) => {
                let parts = parts.iter().map(|part| printed(rw, part)).collect();
                rw.replace(self, inst, Op::Print(parts));
            }
            _ => _ = rw.copy(self, inst),
        }
    }
}

/// Which lanes of the padded form of the old type `ty` are real along `dim`.
fn valid(rw: &mut Rewriter<'_>, ty: &Type, dim: usize) -> Value {
    let (length, axes) = (ty.lengths()[dim], Type::fixed(ty.dtype, &padded(&ty.lengths())).axes);
    let coordinates = rw.emit(Op::Iota, Type::new(counting_dtype(length), [axes[dim]]));
    below(rw, coordinates, length, &axes, dim)
}

/// The padded form of `old`, with `number` in the added lanes.
fn filled(rw: &mut Rewriter<'_>, old: Value, number: Number) -> Value {
    let ty = rw.old.ty(old);
    ragged_dims(ty).into_iter().fold(rw.get(old), |value, dim| {
        let valid = valid(rw, ty, dim);
        fill(rw, value, valid, number)
    })
}

fn printed(rw: &mut Rewriter<'_>, part: &PrintPart) -> PrintPart {
    let PrintPart::Value(old) = *part else { return part.clone() };
    PrintPart::Value(filled(rw, old, Number::zero(rw.old.dtype(old))))
}

impl Pad {
    fn padding(&self, kernel: &Kernel, value: Value, dim: usize) -> Option<Number> {
        self.paddings[value].get(dim).copied().flatten().or_else(|| match kernel.op(value)? {
            Op::View { source, .. } if kernel.ty(*source).rank() == 0 => kernel.constant(*source),
            _ => None,
        })
    }

    fn derive_padding(&self, kernel: &Kernel, op: &Op, result: Value, dim: usize) -> Option<Number> {
        let of = |value: &Value| self.padding(kernel, *value, dim);
        match op {
            Op::Load(_) => Some(Number::zero(kernel.dtype(result))),
            Op::View { source, dims } => self.padding(kernel, *source, dims[dim]?),
            Op::Cast(a) => of(a).filter(|a| a.bits() == 0).map(|a| a.cast(kernel.dtype(result))),
            // Only what every target computes exactly.
            Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul), a, b) => {
                Some(of(a)?.binary(*op, of(b)?))
            }
            Op::Select { on_true, on_false, .. } => of(on_true).filter(|&a| Some(a) == of(on_false)),
            _ => None,
        }
    }

    /// Whether the lanes added along `dim` would change a reduction of `input`.
    fn disturbs(&self, kernel: &Kernel, input: Value, dim: usize, combine: Combine) -> bool {
        let harmless = match combine {
            Combine::Binary(op) => {
                self.padding(kernel, input, dim) == Some(identity(op, kernel.dtype(input)))
            }
            Combine::Region(_) => false,
        };
        !harmless && ragged_dims(kernel.ty(input)).contains(&dim)
    }

    fn zeroed(&self, rw: &mut Rewriter<'_>, old: Value, dim: usize) -> Value {
        if !self.disturbs(rw.old, old, dim, Combine::Binary(BinaryOp::Add)) {
            return rw.get(old);
        }
        let valid = valid(rw, rw.old.ty(old), dim);
        fill(rw, rw.get(old), valid, Number::zero(rw.old.dtype(old)))
    }

    fn access(&self, rw: &mut Rewriter<'_>, inst: Inst, block: &Type) {
        let mut op = rw.op(inst);
        if let Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } = &mut op {
            for dim in ragged_dims(block) {
                let valid = valid(rw, block, dim);
                restrict(rw, access, valid);
            }
        }
        rw.replace(self, inst, op);
    }

    fn combination(&self, rw: &mut Rewriter<'_>, inst: Inst) {
        let data = &rw.old.insts[inst];
        let mut op = rw.op(inst);
        let (Op::Reduce { inputs, dim, combine } | Op::Scan { inputs, dim, combine, .. }) = &mut op else {
            unreachable!("called for reductions and scans")
        };
        let valid = valid(rw, rw.old.ty(data.op.operands()[0]), *dim);
        (*inputs, *combine) = skip_invalid(rw, inputs.clone(), valid, *combine);
        let result = self.retype(rw.old.ty(data.results[0]));
        let types = inputs.iter().map(|&input| result.with_dtype(rw.new.dtype(input))).collect();
        let results = rw.emit_all(op, types);
        rw.bind_all(&data.results, &results);
    }
}

/// Splits two shapes into the shortest runs of dimensions that hold the same elements, leaving out 1s.
fn groups(from: &[u64], to: &[u64]) -> Vec<[Vec<u64>; 2]> {
    let mut rest = [from, to].map(|shape| shape.iter().copied().filter(|&length| length != 1));
    let mut groups = Vec::new();
    while let Some(first) = rest[0].next() {
        let mut group = [vec![first], Vec::new()];
        loop {
            let [a, b]: [u64; 2] = [0, 1].map(|side| group[side].iter().product());
            let shorter = usize::from(b < a);
            let Some(length) = (a != b).then(|| rest[shorter].next()).flatten() else { break };
            group[shorter].push(length);
        }
        groups.push(group);
    }
    groups
}

/// Reshapes `value`, the padded form of a block of shape `from`, to the padded form of `to`.
fn reshape(rw: &mut Rewriter<'_>, value: Value, from: &[u64], to: &[u64]) -> Value {
    let dtype = rw.new.dtype(value);
    let result = Type::fixed(dtype, &padded(to));
    let groups = groups(from, to);
    // Padding only the outermost dimension of a group leaves its real elements together, at the front.
    let packed = |shape: &Vec<u64>| shape[1..].iter().all(|length| length.is_power_of_two());
    if groups.iter().flatten().all(packed) {
        return rw.emit(Op::Reshape(value), result);
    }
    let flat = |shape: &[u64]| padded(shape).iter().product();
    let mut lengths: Vec<u64> = groups.iter().map(|[from, _]| flat(from)).collect();
    let mut value = rw.emit(Op::Reshape(value), Type::fixed(dtype, &lengths));
    for (dim, [from, to]) in groups.iter().enumerate().filter(|(_, group)| !group.iter().all(packed)) {
        lengths[dim] = flat(to);
        let lane = rw.emit(Op::Iota, Type::new(counting_dtype(lengths[dim]), [Axis::Fixed(lengths[dim])]));
        let element = restride(rw, lane, &padded(to), to);
        let position = restride(rw, element, from, &padded(from));
        let ty = Type::fixed(dtype, &lengths);
        let index =
            rw.view(position, (0..lengths.len()).map(|d| (d == dim).then_some(0)).collect(), &ty.axes);
        value = rw.emit(Op::Gather { source: value, dim, index }, ty);
    }
    rw.emit(Op::Reshape(value), result)
}

/// Takes row-major positions in shape `from` to the positions of the same coordinates in shape `to`.
fn restride(rw: &mut Rewriter<'_>, position: Value, from: &[u64], to: &[u64]) -> Value {
    let mut sum = rw.int_like(0, position);
    for dim in 0..from.len() {
        let stride = |shape: &[u64]| shape[dim + 1..].iter().product::<u64>();
        let steps = [(BinaryOp::Div, stride(from)), (BinaryOp::Rem, from[dim]), (BinaryOp::Mul, stride(to))];
        let term = steps.into_iter().fold(position, |value, (op, operand)| {
            let operand = rw.int_like(operand.into(), value);
            rw.binary(op, value, operand)
        });
        sum = rw.binary(BinaryOp::Add, sum, term);
    }
    sum
}
