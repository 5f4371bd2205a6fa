//! Integer scalars in normal form, so that the length of `r : r + 2 * block` can be read off its bounds.

use crate::builder::{Builder, Operand};
use crate::{BinaryOp, DType, Op, UnaryOp, Value};
use std::collections::BTreeMap;

/// Larger forms are not worth their cost: such a value is an atom of its own.
const MAX_TERMS: usize = 16;
const MAX_DEGREE: usize = 6;

/// A sum of terms, each a sorted product of atoms with a coefficient that is not 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Polynomial<A = Value>(BTreeMap<Vec<A>, i128>);

impl<A> Default for Polynomial<A> {
    fn default() -> Self {
        Polynomial(BTreeMap::new())
    }
}

impl<A: Copy + Ord> Polynomial<A> {
    fn from_terms(terms: impl IntoIterator<Item = (Vec<A>, i128)>) -> Self {
        let mut sum = BTreeMap::new();
        for (atoms, coefficient) in terms {
            let entry = sum.entry(atoms).or_insert(0i128);
            *entry = entry.saturating_add(coefficient);
        }
        sum.retain(|_, coefficient| *coefficient != 0);
        Polynomial(sum)
    }

    pub fn of_atom(atom: A) -> Self {
        Self::from_terms([(vec![atom], 1)])
    }

    pub fn of_int(value: i128) -> Self {
        Self::from_terms([(Vec::new(), value)])
    }

    pub fn terms(&self) -> impl Iterator<Item = (&[A], i128)> {
        self.0.iter().map(|(atoms, &coefficient)| (atoms.as_slice(), coefficient))
    }

    /// The only term, or the empty product times 0.
    pub fn as_term(&self) -> Option<(&[A], i128)> {
        (self.0.len() <= 1).then(|| self.terms().next().unwrap_or((&[], 0)))
    }

    pub fn constant(&self) -> Option<i128> {
        self.as_term().filter(|(atoms, _)| atoms.is_empty()).map(|(_, coefficient)| coefficient)
    }

    pub fn as_atom(&self) -> Option<A> {
        match self.as_term()? {
            (&[atom], 1) => Some(atom),
            _ => None,
        }
    }

    pub fn coefficient(&self, atom: A) -> i128 {
        self.0.get([atom].as_slice()).copied().unwrap_or(0)
    }

    pub fn constant_term(&self) -> i128 {
        self.0.get([].as_slice()).copied().unwrap_or(0)
    }

    pub fn latest(&self) -> Option<A> {
        self.0.keys().filter_map(|atoms| atoms.last()).max().copied()
    }

    pub fn names(&self, atom: A) -> bool {
        self.0.keys().any(|atoms| atoms.contains(&atom))
    }

    /// `factor` and `rest`, such that this is `factor * atom + rest` and `rest` does not name `atom`.
    pub fn split(&self, atom: A) -> (Self, Self) {
        let (mut factor, mut rest) = (BTreeMap::new(), BTreeMap::new());
        for (atoms, coefficient) in self.terms() {
            match atoms.iter().position(|&own| own == atom) {
                Some(at) => factor.insert([&atoms[..at], &atoms[at + 1..]].concat(), coefficient),
                None => rest.insert(atoms.to_vec(), coefficient),
            };
        }
        (Polynomial(factor), Polynomial(rest))
    }

    pub fn minus(&self, other: &Self) -> Self {
        self.plus(-1, other)
    }

    /// `self + factor * other`.
    pub fn plus(&self, factor: i128, other: &Self) -> Self {
        let scaled = other.0.iter().map(|(atoms, c)| (atoms.clone(), c.saturating_mul(factor)));
        Self::from_terms(self.0.clone().into_iter().chain(scaled))
    }

    pub fn times(&self, other: &Self) -> Self {
        Self::from_terms(self.terms().flat_map(|(left, a)| {
            other.terms().map(move |(right, b)| {
                let mut atoms = [left, right].concat();
                atoms.sort();
                (atoms, a.saturating_mul(b))
            })
        }))
    }

    fn divided(&self, divisor: i128) -> Option<Self> {
        (divisor != 0 && self.terms().all(|(_, c)| c % divisor == 0))
            .then(|| Self::from_terms(self.terms().map(|(atoms, c)| (atoms.to_vec(), c / divisor))))
    }

    /// If so, nothing saturated on the way to it.
    pub fn is_small(&self) -> bool {
        let fits = |(atoms, c): (&[A], i128)| {
            atoms.len() <= MAX_DEGREE && c.unsigned_abs() >> if atoms.is_empty() { 80 } else { 40 } == 0
        };
        self.0.len() <= MAX_TERMS && self.terms().all(fits)
    }
}

impl Builder {
    pub(crate) fn polynomial_of(&self, value: Value) -> Polynomial {
        self.polynomials.get(&value).cloned().unwrap_or_else(|| Polynomial::of_atom(value))
    }

    /// The normal form of an integer constant or scalar.
    pub(crate) fn polynomial(&self, operand: Operand) -> Option<Polynomial> {
        match operand {
            Operand::Int(value) => Some(Polynomial::of_int(value)),
            Operand::Scalar(value) if self.dtype_of(value).is_int() => Some(self.polynomial_of(value)),
            _ => None,
        }
    }

    /// `a - b`, if both are integers and it is a constant.
    pub(crate) fn constant_difference(&self, a: Operand, b: Operand) -> Option<i128> {
        self.polynomial(a)?.plus(-1, &self.polynomial(b)?).constant()
    }

    pub(crate) fn track_polynomial(&mut self, value: Value) {
        let ty = self.kernel.ty(value);
        if ty.rank() == 0 && matches!(ty.dtype, DType::I32 | DType::I64) {
            let polynomial = self.derive_polynomial(value).filter(Polynomial::is_small);
            self.polynomials.extend(polynomial.map(|polynomial| (value, polynomial)));
        }
    }

    fn derive_polynomial(&self, value: Value) -> Option<Polynomial> {
        match *self.kernel.op(value)? {
            Op::Const(number) => Some(Polynomial::of_int(number.as_int())),
            Op::Cast(source) if self.dtype_of(source) == DType::I32 => Some(self.polynomial_of(source)),
            Op::Unary(UnaryOp::Neg, a) => Some(Polynomial::default().plus(-1, &self.polynomial_of(a))),
            Op::Binary(op, a, b) => {
                let (a, b) = (self.polynomial_of(a), self.polynomial_of(b));
                match op {
                    BinaryOp::Add => Some(a.plus(1, &b)),
                    BinaryOp::Sub => Some(a.plus(-1, &b)),
                    BinaryOp::Mul => Some(a.times(&b)),
                    BinaryOp::FloorDiv => a.divided(b.constant()?),
                    BinaryOp::Shl => {
                        let count = b.constant().filter(|count| (0..31).contains(count))?;
                        Some(a.times(&Polynomial::of_int(1 << count)))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// The scalar that a normal form stands for.
    pub(crate) fn materialize(&mut self, polynomial: &Polynomial) -> Operand {
        let mut sum = Operand::Int(0);
        for (atoms, coefficient) in polynomial.terms() {
            let term = (atoms.iter()).fold(Operand::Int(coefficient), |term, &atom| {
                self.integer(BinaryOp::Mul, term, Operand::Scalar(atom))
            });
            sum = self.integer(BinaryOp::Add, sum, term);
        }
        sum
    }

    /// Arithmetic on integer constants and scalars.
    pub(crate) fn integer(&mut self, op: BinaryOp, a: Operand, b: Operand) -> Operand {
        let dtype = self.weak_int_dtype(&[a, b]);
        let (a, b) = (self.convert(a, dtype), self.convert(b, dtype));
        let result = self.binary(op, a, b);
        self.weak(result)
    }
}
