//! Arithmetic on two 16-bit floats at once, and small integers turned into such pairs by their bits.
//!
//! The tile IR widens a narrow float, computes in float32 and rounds. For one sum or product of narrow numbers that
//! is what the packed instruction gives, since float32 has more than twice their digits. An integer of a few bits,
//! put into the mantissa of 128.0 in bf16 or of 1024.0 in f16, gives the float of its sum with that number. So a
//! pair of 4-bit weights is unpacked, centred and scaled by four instructions.
//!
//! The blocks in between are emitted all the same, and the CUDA compiler drops them.

use super::Lowering;
use super::registers::Registers;
use crate::gpu::Feature;
use crate::gpu::decide::Residence;
use crate::gpu::layout::Layout;
use crate::gpu::thread::{Expr, Node, Packed};
use ferrion_ir::{BinaryOp, DType, Number, Op, Value};

/// Both dtypes hold every integer up to this.
const EXACT: i128 = 256;

/// A block, as the registers of a layout see it.
type Seen = (Value, Layout);

fn packed(op: Packed, words: [Expr; 3]) -> Expr {
    Expr::new(DType::U32, Node::Packed(op, words))
}

fn twice(bits: u64) -> Expr {
    Number::from_bits(DType::U32, bits | bits << 16).into()
}

fn constant(dtype: DType, number: f64) -> Expr {
    twice(Number::from_float(dtype, number).bits())
}

/// `a + sign * b`.
fn add(dtype: DType, a: Expr, sign: f64, b: Expr) -> Expr {
    packed(Packed::MultiplyAdd(dtype), [b, constant(dtype, sign), a])
}

impl Lowering<'_> {
    /// Computes the block `value`, if it is a 16-bit float that packed instructions can give.
    pub(super) fn compute_pairs(&mut self, name: &str, value: Value, layout: &Layout) -> Option<Registers> {
        let dtype = self.cx.kernel.dtype(value);
        let has_instruction =
            dtype == DType::F16 || (dtype == DType::BF16 && self.cx.target.has(Feature::PairConversions));
        (has_instruction && !layout.registers.is_empty()).then_some(())?;
        let seen = (value, layout.clone());
        self.rounded_pair(&seen, &Expr::int(0))?;
        let target = self.declare(name, dtype, layout, true);
        self.unroll(self.code.length(target.var), |this, word| {
            let pair = this.rounded_pair(&seen, &(word.clone() * 2)).expect("every word has one form");
            this.code.set_element(target.var, word, pair);
        });
        Some(target)
    }

    fn root(&self, (value, layout): &Seen) -> Seen {
        let (root, map) = self.cx.root_of(*value);
        (root, layout.through(&map))
    }

    /// Whether [`Self::element`] can give it with nothing more emitted.
    fn is_at_hand(&self, seen: &Seen) -> bool {
        let (root, layout) = self.root(seen);
        match self.cx.kernel.op(root).filter(|_| self.cx.residence[root] != Residence::Stored) {
            Some(op) => op.operands().into_iter().all(|operand| self.is_at_hand(&(operand, layout.clone()))),
            None => self.held(root, &layout).is_some(),
        }
    }

    /// The elements at `register` and the next of a cast to a narrow float, without that cast.
    fn rounded_pair(&self, seen: &Seen, register: &Expr) -> Option<Expr> {
        let (kernel, dtype) = (self.cx.kernel, self.cx.kernel.dtype(seen.0));
        let &Op::Cast(wide) = kernel.op(seen.0)? else { return None };
        self.integer_pair(seen, dtype, register).or_else(|| {
            let &Op::Binary(op, a, b) = kernel.op(wide).filter(|_| self.cx.uses.count(wide) == 1)? else {
                return None;
            };
            (kernel.dtype(wide) == DType::F32).then_some(())?;
            let [a, b] = [a, b].map(|operand| self.exact_pair(&(operand, seen.1.clone()), dtype, register));
            match op {
                BinaryOp::Add => Some(add(dtype, a?, 1.0, b?)),
                BinaryOp::Sub => Some(add(dtype, a?, -1.0, b?)),
                BinaryOp::Mul => Some(packed(Packed::MultiplyAdd(dtype), [a?, b?, constant(dtype, -0.0)])),
                _ => None,
            }
        })
    }

    /// The same of a float32 block whose numbers `dtype` is known to hold.
    fn exact_pair(&self, seen: &Seen, dtype: DType, register: &Expr) -> Option<Expr> {
        let (kernel, (value, layout)) = (self.cx.kernel, self.root(seen));
        let narrow = match *kernel.op(value)? {
            Op::Const(number) => {
                return (number.cast(dtype).cast(DType::F32) == number)
                    .then(|| twice(number.cast(dtype).bits()));
            }
            Op::Cast(narrow) if kernel.dtype(narrow) == dtype => self.root(&(narrow, layout)),
            _ => return self.integer_pair(seen, dtype, register),
        };
        if let Some(held) = self.held(narrow.0, &narrow.1) {
            return Some(self.word(held, &narrow.1, register.clone()));
        }
        self.is_at_hand(&narrow).then(|| {
            let parts = || (0..2).map(|part| self.element(narrow.0, &narrow.1, register.clone() + part));
            self.rounded_pair(&narrow, register)
                .unwrap_or_else(|| Expr::new(DType::U32, Node::Pack(parts().collect())))
        })
    }

    /// The integers and the constant whose sum a block is, if that is small in every step.
    fn small_integer(&self, seen: &Seen) -> Option<(Seen, i128)> {
        let (kernel, (value, layout)) = (self.cx.kernel, self.root(seen));
        let (dtype, of) =
            (kernel.dtype(value), |operand: Value| self.small_integer(&(operand, layout.clone())));
        let is_exact = if dtype.is_float() { dtype.bytes() > 1 } else { self.cx.indices[value].exact };
        let deeper = match kernel.op(value).filter(|_| is_exact) {
            Some(&Op::Cast(source)) => of(source),
            Some(&Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), a, b)) => {
                let term = kernel.constant(b).map(|it| it.cast(DType::F64).as_float());
                let term = term.filter(|term| term.fract() == 0.0 && term.abs() <= EXACT as f64);
                let sign = if op == BinaryOp::Add { 1 } else { -1 };
                term.and_then(|term| of(a).map(|(integer, offset)| (integer, offset + sign * term as i128)))
            }
            _ => None,
        };
        let is_small = |((integer, _), offset): &(Seen, i128)| {
            let (low, high) = self.cx.indices[*integer].range;
            [low, high, low + offset, high + offset].iter().all(|end| end.abs() <= EXACT)
        };
        let own = (value, layout.clone());
        deeper
            .filter(is_small)
            .or_else(|| (dtype.is_int() && self.is_at_hand(&own)).then_some((own, 0)).filter(is_small))
    }

    fn integer_pair(&self, seen: &Seen, dtype: DType, register: &Expr) -> Option<Expr> {
        let (integer, offset) = self.small_integer(seen)?;
        let (low, high) = self.cx.indices[integer.0].range;
        // With its sign bit flipped, a signed number of so many bits is an unsigned one plus `sign`.
        let (bits, sign) = (1..=8u32).find_map(|bits| {
            let sign = if low < 0 { 1 << (bits - 1) } else { 0 };
            (low + sign >= 0 && high + sign < 1 << bits).then_some((bits, sign))
        })?;
        let [(first, at), (second, next)] = [0, 1].map(|part| {
            let (word, byte, shift) = self.field(&integer, register.clone() + part, 0..bits);
            (word >> shift as u32, byte.cast(DType::U32))
        });
        let bytes = packed(Packed::Permute, [first, second, at + (next + 4) * 256]);
        let base: i128 = if dtype == DType::F16 { 1024 } else { 128 };
        let magic = Number::from_int(dtype, base).bits();
        let placed = |mask: i128, flip: i128| {
            packed(Packed::AndXor, [bytes.clone(), twice(mask as u64), twice(magic | flip as u64)])
        };
        if 1 << bits > base {
            // The sign bit turns 128.0 into 256.0.
            return (sign > 0 && offset == 0).then(|| add(dtype, placed(base - 1, 0), -1.0, placed(sign, 0)));
        }
        let bias = (base + sign - offset) as f64;
        let is_held = Number::from_float(dtype, bias).as_float() == bias;
        is_held.then(|| add(dtype, placed((1 << bits) - 1, sign), -1.0, constant(dtype, bias)))
    }

    /// A word, a byte of it and a shift: the `wanted` bits of an integer lie so much higher than in that byte.
    fn field(&self, seen: &Seen, register: Expr, wanted: std::ops::Range<u32>) -> (Expr, Expr, i32) {
        let (kernel, (value, layout)) = (self.cx.kernel, self.root(seen));
        let (dtype, ones) = (kernel.dtype(value), (1u64 << wanted.end) - (1 << wanted.start));
        let count =
            |value| kernel.constant(value).map(Number::as_int).filter(|count| (0..32).contains(count));
        let source = match kernel.op(value) {
            Some(&Op::Select { condition, on_true, on_false })
                if self.cx.residence[condition] == Residence::Formula =>
            {
                let holds = self.element(condition, &layout, register.clone()).constant();
                holds.map(|holds| (if holds.as_bool() { on_true } else { on_false }, 0))
            }
            Some(&Op::Binary(BinaryOp::And, a, b)) => {
                kernel.constant(b).filter(|mask| mask.bits() & ones == ones).map(|_| (a, 0))
            }
            Some(&Op::Binary(BinaryOp::Shr, a, b)) => count(b).map(|count| (a, count as i32)),
            Some(&Op::Binary(BinaryOp::Shl, a, b)) => count(b).map(|count| (a, -count as i32)),
            Some(&Op::Cast(a)) if kernel.dtype(a).is_int() => Some((a, 0)),
            _ => None,
        };
        let deeper = source.and_then(|(source, shift)| {
            let moved = wanted.start.checked_add_signed(shift)?..wanted.end.checked_add_signed(shift)?;
            let (width, source) =
                (kernel.dtype(source).bits().min(dtype.bits()).min(32), (source, layout.clone()));
            (moved.end.max(wanted.end) <= width && self.is_at_hand(&source)).then(|| {
                let (word, byte, further) = self.field(&source, register.clone(), moved);
                (word, byte, further + shift)
            })
        });
        deeper.unwrap_or_else(|| match self.held(value, &layout).filter(|held| held.packing > 1) {
            Some(held) => {
                let own = held.layout.registers_of(&layout).of(&register);
                (
                    self.code.element(held.var, held.word_of(&own)),
                    own.field(held.packing - 1, 0) * dtype.bytes(),
                    0,
                )
            }
            None => (self.element(value, &layout, register).cast(DType::U32), Expr::int(0), 0),
        })
    }
}
