//! Formulas written as for one element. A [`Lane`] stands for a whole block, and its operators add
//! instructions. The lanes of a formula have the same axes, or none; constants take their partner's dtype.

use crate::builder::Builder;
use crate::{BinaryOp, CompareOp, DType, Number, UnaryOp, Value};
use std::cell::RefCell;
use std::ops;

/// Lends the builder to lanes and arrays, without the lifetime of its borrow in their type.
pub(crate) trait Lender {
    fn lend(&self, borrower: &mut dyn FnMut(&mut Builder));
}

impl Lender for RefCell<&mut Builder> {
    fn lend(&self, borrower: &mut dyn FnMut(&mut Builder)) {
        borrower(&mut self.borrow_mut());
    }
}

impl dyn Lender + '_ {
    pub fn ask<T>(&self, question: impl FnOnce(&mut Builder) -> T) -> T {
        let (mut question, mut answer) = (Some(question), None);
        self.lend(&mut |builder| answer = question.take().map(|question| question(builder)));
        answer.expect("a lender calls its borrower")
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Lane<'a> {
    lender: &'a dyn Lender,
    pub value: Value,
}

/// A lane, or a constant that becomes one beside `partner`.
pub(crate) trait Term<'a>: Copy {
    fn beside(self, partner: Lane<'a>) -> Lane<'a>;
}

impl<'a> Term<'a> for Lane<'a> {
    fn beside(self, _: Lane<'a>) -> Lane<'a> {
        self
    }
}

impl<'a> Term<'a> for f64 {
    fn beside(self, partner: Lane<'a>) -> Lane<'a> {
        let number = Number::from_float(partner.dtype(), self);
        partner.build(|b| b.constant(number))
    }
}

impl<'a> Term<'a> for i64 {
    fn beside(self, partner: Lane<'a>) -> Lane<'a> {
        let dtype = partner.dtype();
        partner.build(|b| b.int(dtype, self.into()))
    }
}

impl Builder {
    /// Runs `formula` on the lanes of `values`.
    pub(crate) fn with_lanes<T>(&mut self, values: &[Value], formula: impl FnOnce(&[Lane<'_>]) -> T) -> T {
        let lender = RefCell::new(self);
        formula(&values.iter().map(|&value| Lane { lender: &lender, value }).collect::<Vec<_>>())
    }

    pub(crate) fn formula<const N: usize>(
        &mut self,
        values: [Value; N],
        formula: impl for<'a> FnOnce([Lane<'a>; N]) -> Lane<'a>,
    ) -> Value {
        self.with_lanes(&values, |lanes| formula(std::array::from_fn(|at| lanes[at])).value)
    }
}

macro_rules! methods {
    (unary: $($name:ident $op:ident),*) => {
        $(pub fn $name(self) -> Self { self.unary(UnaryOp::$op) })*
    };
    ($kind:ident $enum:ident: $($name:ident $op:ident),*) => {
        $(pub fn $name(self, other: impl Term<'a>) -> Self { self.$kind($enum::$op, other) })*
    };
}

impl<'a> Lane<'a> {
    fn ask<T>(self, question: impl FnOnce(&mut Builder) -> T) -> T {
        self.lender.ask(question)
    }

    fn build(self, build: impl FnOnce(&mut Builder) -> Value) -> Self {
        Lane { value: self.ask(build), ..self }
    }

    pub fn dtype(self) -> DType {
        self.ask(|b| b.dtype_of(self.value))
    }

    pub fn is_float(self) -> bool {
        self.dtype().is_float()
    }

    /// The number in every lane, if it is a constant.
    pub fn constant(self) -> Option<f64> {
        self.ask(|b| b.kernel.constant(self.value)).map(Number::as_float)
    }

    /// A constant of this lane's dtype.
    pub fn like(self, constant: impl Term<'a>) -> Self {
        constant.beside(self)
    }

    /// Zeros with this lane's dtype and axes.
    pub fn zeros(self) -> Self {
        let zero = self.like(0);
        self.build(|b| b.splat(zero.value, &b.axes_of(self.value)))
    }

    pub fn to(self, dtype: DType) -> Self {
        self.build(|b| b.cast(self.value, dtype))
    }

    pub fn bitcast(self, dtype: DType) -> Self {
        self.build(|b| b.bitcast(self.value, dtype))
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.build(|b| b.unary(op, self.value))
    }

    pub fn binary(self, op: BinaryOp, other: impl Term<'a>) -> Self {
        let other = other.beside(self);
        self.build(|b| b.binary(op, self.value, other.value))
    }

    fn compare(self, op: CompareOp, other: impl Term<'a>) -> Self {
        let other = other.beside(self);
        self.build(|b| b.compare(op, self.value, other.value))
    }

    /// `on_true` where this `Bool` lane holds, else `on_false`.
    pub fn then(self, on_true: Self, on_false: impl Term<'a>) -> Self {
        let on_false = on_false.beside(on_true);
        self.build(|b| b.choose(self.value, on_true.value, on_false.value))
    }

    /// This lane, but `other` where `condition` holds.
    pub fn unless(self, condition: Self, other: impl Term<'a>) -> Self {
        condition.then(other.beside(self), self)
    }

    /// Runs `body` `count` times in a real loop, on the `I32` turn and the state.
    pub fn iterate<const N: usize>(
        self,
        count: i64,
        state: [Self; N],
        body: impl FnOnce(Self, [Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let lane = |value| Lane { value, ..self };
        let (turn, inside) = self.ask(|b| {
            let count = b.int(DType::I32, count.into());
            b.begin_repeat(count, state.map(|lane| lane.value))
        });
        let successors = body(lane(turn), inside.map(lane)).map(|lane| lane.value);
        self.ask(|b| b.end_repeat(successors)).map(lane)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    methods!(unary: abs Abs, round Round, sqrt Sqrt, exp Exp, exp2 Exp2, expm1 Expm1, log Log,
        log1p Log1p, sin Sin, cos Cos, tanh Tanh, erf Erf, erfc Erfc);
    methods!(binary BinaryOp: min Min, max Max);
    methods!(compare CompareOp: eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge);
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, T: Term<'a>> ops::$trait<T> for Lane<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }

        impl<'a> ops::$trait<Lane<'a>> for f64 {
            type Output = Lane<'a>;
            fn $method(self, lane: Lane<'a>) -> Lane<'a> {
                lane.like(self).binary(BinaryOp::$op, lane)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And, BitOr bitor Or,
    BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl ops::Neg for Lane<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl ops::Not for Lane<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
