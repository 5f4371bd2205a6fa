//! Computes a block at given coordinates, from the stored blocks and the tensors that it depends on.

use super::nest::with_coordinate;
use super::{Home, Lowering};
use crate::cpu::loops::Expr;
use ferrion_ir::{BinaryOp, CompareOp, DType, Number, Op, Value};

/// Longer steps are not tracked, which keeps the span of a ramp far inside 32 bits.
const LONGEST_STEP: i128 = 1 << 20;

/// What the lanes of one vector hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lanes {
    /// A vector, or a scalar that every lane holds.
    Plain(Expr),
    Ramp(Ramp),
}

/// `base + step * lane` in `I32` or `I64`, wrapping. Lanes count from the start of the loop's iteration,
/// across all of its unrolled copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ramp {
    pub base: Expr,
    pub step: i64,
}

impl Lowering<'_> {
    /// Coordinates are `I64`.
    pub(super) fn evaluate(&mut self, value: Value, at: &[Lanes]) -> Lanes {
        if let Home::Register(lanes) = self.homes[value] {
            return lanes;
        }
        let key = (value, at.to_vec());
        if let Some(&lanes) = self.body.computed.get(&key) {
            return lanes;
        }
        let lanes = match self.homes[value].clone() {
            Home::Memory(buffer) => Lanes::Plain(self.read_buffer(&buffer, at)),
            _ => self.compute(value, at),
        };
        self.body.computed.insert(key, lanes);
        lanes
    }

    pub(super) fn value_at(&mut self, value: Value, at: &[Lanes]) -> Expr {
        let lanes = self.evaluate(value, at);
        self.plain(lanes)
    }

    pub(super) fn scalar(&mut self, value: Value) -> Expr {
        self.value_at(value, &[])
    }

    pub(super) fn plain(&mut self, lanes: Lanes) -> Expr {
        match lanes {
            Lanes::Plain(expr) => expr,
            Lanes::Ramp(ramp) => {
                let (first, iota) = (self.first_lane(ramp), self.code.iota(self.code.dtype(ramp.base)));
                self.code.add_scaled(first, iota, ramp.step)
            }
        }
    }

    /// What the first lane of the current copy holds.
    pub(super) fn first_lane(&mut self, ramp: Ramp) -> Expr {
        self.code.with_int(BinaryOp::Add, ramp.base, ramp.step * self.body.first_lane as i64)
    }

    pub(super) fn origin(&mut self, rank: usize) -> Vec<Lanes> {
        vec![Lanes::Plain(self.code.index(0)); rank]
    }

    /// The element of `source` that a view of it has at `at`.
    pub(super) fn viewed_coordinates(
        &mut self,
        source: Value,
        dims: &[Option<usize>],
        at: &[Lanes],
    ) -> Vec<Lanes> {
        let mut inner = self.origin(self.kernel.ty(source).rank());
        dims.iter().zip(at).filter_map(|(dim, at)| dim.zip(Some(*at))).for_each(|(dim, at)| inner[dim] = at);
        inner
    }

    /// Applies the operation that defines `value`.
    pub(super) fn compute(&mut self, value: Value, at: &[Lanes]) -> Lanes {
        let kernel = self.kernel;
        let dtype = kernel.dtype(value);
        let expr = match *kernel.op(value).expect("a region's parameters are stored") {
            Op::Const(number) => self.code.number(number),
            Op::Param(scalar) => self.scalars[scalar],
            Op::ProgramId(dim) => self.code.tile_cast(DType::I64, dtype, self.program_ids[dim]),
            Op::Iota => return self.cast(DType::I64, dtype, at[0]),
            Op::View { source, ref dims } => {
                let inner = self.viewed_coordinates(source, dims, at);
                return self.evaluate(source, &inner);
            }
            Op::Reshape(source) | Op::Slot(source) => {
                let only = self.origin(kernel.ty(source).rank());
                return self.evaluate(source, &only);
            }
            Op::Gather { source, dim, index } => {
                let coordinate = self.gathered(index, kernel.ty(source).lengths()[dim], at);
                return self.evaluate(source, &with_coordinate(at, dim, coordinate));
            }
            Op::Unary(op, a) => {
                let a = self.value_at(a, at);
                self.code.tile_unary(op, dtype, a)
            }
            Op::Binary(op, a, b) => {
                let [a, b] = [a, b].map(|operand| self.evaluate(operand, at));
                if let Some(ramp) = self.ramp_binary(op, a, b) {
                    return ramp;
                }
                let [a, b] = [a, b].map(|lanes| self.plain(lanes));
                self.code.tile_binary(op, dtype, a, b)
            }
            Op::Compare(op, a, b) => {
                let [a, b] = [a, b].map(|operand| self.evaluate(operand, at));
                self.compare(op, a, b, self.facts.storage.addresses(value))
            }
            Op::Select { condition, on_true, on_false } => {
                let condition = self.value_at(condition, at);
                if let Some(truth) = self.code.constant(condition) {
                    return self.evaluate(if truth.as_bool() { on_true } else { on_false }, at);
                }
                let [a, b] = [on_true, on_false].map(|operand| self.value_at(operand, at));
                self.code.select(condition, a, b)
            }
            Op::Cast(a) => {
                let lanes = self.evaluate(a, at);
                return self.cast(kernel.dtype(a), dtype, lanes);
            }
            Op::Bitcast(a) => {
                let a = self.value_at(a, at);
                self.code.tile_bitcast(dtype, a)
            }
            Op::Load(ref access) => self.load(value, access, at),
            ref op => unreachable!("the result of `{op}` is stored"),
        };
        if let Some(name) = &kernel.values[value].name {
            self.code.suggest(expr, name);
        }
        Lanes::Plain(expr)
    }

    /// The coordinate that a gather reads along a dimension of `length`. It is never outside.
    fn gathered(&mut self, index: Value, length: u64, at: &[Lanes]) -> Lanes {
        if let Some(number) = self.kernel.constant(index) {
            return Lanes::Plain(self.code.index(number.as_int().clamp(0, (length - 1).into())));
        }
        let (lanes, (least, most)) = (self.evaluate(index, at), self.facts.indices[index].range);
        if let Lanes::Ramp(ramp) = lanes
            && (least >= 0 && most < length.into()
                || self.extremes(ramp).is_some_and(|extremes| {
                    let length = self.code.index(length);
                    self.spans_inside(extremes, length)
                }))
        {
            return Lanes::Ramp(Ramp { base: self.code.convert(ramp.base, DType::I64), ..ramp });
        }
        let index = self.plain(lanes);
        let index =
            self.code.convert(index, if self.code.ty(index).is_vector() { DType::I32 } else { DType::I64 });
        let index = self.code.with_int(BinaryOp::Max, index, 0);
        Lanes::Plain(self.code.with_int(BinaryOp::Min, index, length - 1))
    }

    /// A scalar as a ramp that does not rise.
    fn as_ramp(&self, lanes: Lanes) -> Option<Ramp> {
        match lanes {
            Lanes::Ramp(ramp) => Some(ramp),
            Lanes::Plain(base) => (!self.code.ty(base).is_vector()).then_some(Ramp { base, step: 0 }),
        }
    }

    pub(super) fn ramp_binary(&mut self, op: BinaryOp, a: Lanes, b: Lanes) -> Option<Lanes> {
        let (a, b) = (self.as_ramp(a)?, self.as_ramp(b)?);
        let dtype = self.code.dtype(a.base);
        let factor = |ramp: Ramp| self.code.as_int(ramp.base).filter(|_| ramp.step == 0);
        let step = match op {
            _ if a.step == 0 && b.step == 0 => return None,
            BinaryOp::Div | BinaryOp::FloorDiv | BinaryOp::Rem | BinaryOp::Mod if b.step == 0 => {
                return self.divide_ramp(op, a, b.base);
            }
            // What a division by a power of two has become.
            BinaryOp::Shr | BinaryOp::And => {
                let (op, divisor) = match (op, factor(b)?) {
                    (BinaryOp::Shr, count @ 0..31) => (BinaryOp::Div, 1 << count),
                    (BinaryOp::And, bits @ 0..0x7fff_ffff) if bits & (bits + 1) == 0 => {
                        (BinaryOp::Rem, bits + 1)
                    }
                    _ => return None,
                };
                let divisor = self.code.int(dtype, divisor);
                return self.divide_ramp(op, a, divisor);
            }
            BinaryOp::Add => i128::from(a.step + b.step),
            BinaryOp::Sub => i128::from(a.step - b.step),
            BinaryOp::Mul => i128::from(a.step + b.step) * factor(b).or(factor(a))?,
            BinaryOp::Shl => i128::from(a.step) << factor(b).filter(|count| (0..32).contains(count))?,
            _ => return None,
        };
        let base = self.code.tile_binary(op, dtype, a.base, b.base);
        match step.abs() {
            0 => Some(Lanes::Plain(base)),
            1..=LONGEST_STEP => Some(Lanes::Ramp(Ramp { base, step: step as i64 })),
            _ => None,
        }
    }

    /// The fast path takes every lane to have one quotient, as when a flat index stays within a row.
    fn divide_ramp(&mut self, op: BinaryOp, ramp: Ramp, divisor: Expr) -> Option<Lanes> {
        let span = i128::from(ramp.step) * i128::from(self.body.copies * self.lanes - 1);
        if span < 0 || self.code.interval(divisor).1 < 4 * span {
            return None;
        }
        let ([first, _], code) = (self.extremes(ramp)?, &mut self.code);
        let (dtype, divisor) = (code.dtype(divisor), code.convert(divisor, DType::I64));
        let divisor = code.with_int(BinaryOp::Max, divisor, 1);
        let [quotient, remainder] = [BinaryOp::Div, BinaryOp::Rem].map(|op| code.binary(op, first, divisor));
        let room = code.with_int(BinaryOp::Sub, divisor, span);
        let conditions =
            [code.compare_int(CompareOp::Ge, first, 0), code.compare(CompareOp::Lt, remainder, room)];
        let stays = code.and(conditions[0], conditions[1]);
        self.holds(stays).then(|| match op {
            BinaryOp::Div | BinaryOp::FloorDiv => Lanes::Plain(self.code.convert(quotient, dtype)),
            _ => Lanes::Ramp(Ramp { base: self.code.convert(remainder, dtype), ..ramp }),
        })
    }

    pub(super) fn cast(&mut self, from: DType, to: DType, lanes: Lanes) -> Lanes {
        match lanes {
            _ if from == to => lanes,
            Lanes::Ramp(ramp) if to == DType::I32 || to == DType::I64 && self.extremes(ramp).is_some() => {
                Lanes::Ramp(Ramp { base: self.code.convert(ramp.base, to), ..ramp })
            }
            _ => {
                let expr = self.plain(lanes);
                Lanes::Plain(self.code.tile_cast(from, to, expr))
            }
        }
    }

    /// The least and the greatest lane of this iteration as `I64`s, if the ramp does not wrap in it.
    pub(super) fn extremes(&mut self, ramp: Ramp) -> Option<[Expr; 2]> {
        let span = i128::from(ramp.step) * i128::from(self.body.copies * self.lanes - 1);
        let (least, most) = self.code.dtype(ramp.base).int_range()?;
        let has_room = self.code.within(ramp.base, least - span.min(0), most - span.max(0));
        self.holds(has_room).then(|| {
            let first = self.code.convert(ramp.base, DType::I64);
            let last = self.code.with_int(BinaryOp::Add, first, span);
            if span > 0 { [first, last] } else { [last, first] }
        })
    }

    /// A comparison that `is_mask` is expected to be true, and the fast path takes it to be.
    fn compare(&mut self, op: CompareOp, a: Lanes, b: Lanes, is_mask: bool) -> Expr {
        let ordered = match op {
            CompareOp::Lt | CompareOp::Le => Some([1, 0]),
            CompareOp::Gt | CompareOp::Ge => Some([0, 1]),
            CompareOp::Eq | CompareOp::Ne => None,
        };
        if let (true, Some(ends), Some(x), Some(y)) = (is_mask, ordered, self.as_ramp(a), self.as_ramp(b))
            && (x.step != 0 || y.step != 0)
            && let (Some(x), Some(y)) = (self.extremes(x), self.extremes(y))
        {
            let in_every_lane = self.code.compare(op, x[ends[0]], y[ends[1]]);
            if self.holds(in_every_lane) {
                return self.code.literal(Number::from_bool(true));
            }
        }
        let [a, b] = [a, b].map(|lanes| self.plain(lanes));
        self.code.tile_compare(op, a, b)
    }
}
