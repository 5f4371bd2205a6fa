//! Sizes as polynomials, so that `768 * n` is known to be `n` rows of 768.

use ferrion_ir::builder::gcd;
use ferrion_ir::program::{Expr, Function};
use ferrion_ir::{DType, Number};
use std::cell::RefCell;
use std::collections::BTreeSet;

/// A polynomial in the unknowns of [`Sizes`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count {
    /// Each product's sorted unknowns and its factor, by rising degree.
    terms: Vec<(Vec<usize>, i64)>,
    constant: i64,
}

impl From<i64> for Count {
    fn from(constant: i64) -> Count {
        Count { terms: Vec::new(), constant }
    }
}

impl Count {
    fn of(terms: impl IntoIterator<Item = (Vec<usize>, i64)>) -> Count {
        let mut terms = Vec::from_iter(terms);
        terms.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
        let mut sum = Count::default();
        for (unknowns, factor) in terms {
            match sum.terms.last_mut() {
                _ if unknowns.is_empty() => sum.constant = sum.constant.saturating_add(factor),
                Some(last) if last.0 == unknowns => last.1 = last.1.saturating_add(factor),
                _ => sum.terms.push((unknowns, factor)),
            }
        }
        sum.terms.retain(|term| term.1 != 0);
        sum
    }

    fn all_terms(&self) -> impl Iterator<Item = (Vec<usize>, i64)> {
        (self.constant != 0).then(|| (Vec::new(), self.constant)).into_iter().chain(self.terms.clone())
    }

    pub fn constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn is(&self, constant: i64) -> bool {
        self.constant() == Some(constant)
    }

    pub fn plus(&self, other: &Count) -> Count {
        match (self.constant(), other.constant()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            _ => Count::of(self.all_terms().chain(other.all_terms())),
        }
    }

    pub fn minus(&self, other: &Count) -> Count {
        self.plus(&other.times(&(-1).into()))
    }

    pub fn times(&self, other: &Count) -> Count {
        if let (Some(a), Some(b)) = (self.constant(), other.constant()) {
            return a.saturating_mul(b).into();
        }
        Count::of(self.all_terms().flat_map(|(ours, a)| {
            other.all_terms().map(move |(mut unknowns, b)| {
                unknowns.extend(&ours);
                unknowns.sort_unstable();
                (unknowns, a.saturating_mul(b))
            })
        }))
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Count>) -> Count {
        factors.into_iter().fold(1.into(), |product, factor| product.times(factor))
    }

    /// The quotient, if it is a polynomial with no remainder.
    pub fn over(&self, divisor: &Count) -> Option<Count> {
        if let (Some(a), Some(b)) = (self.constant(), divisor.constant()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        let (leading, by) = divisor.all_terms().last()?;
        let (mut rest, mut quotient) = (self.clone(), Count::default());
        while let Some((mut unknowns, factor)) = rest.all_terms().last() {
            for unknown in &leading {
                unknowns.remove(unknowns.iter().position(|other| other == unknown)?);
            }
            let part = Count::of([(unknowns, (factor % by == 0).then_some(factor / by)?)]);
            (rest, quotient) = (rest.minus(&part.times(divisor)), quotient.plus(&part));
        }
        Some(quotient)
    }

    /// The greatest power of two, up to `most`, that is known to divide it.
    pub fn multiple(&self, most: u32) -> u32 {
        self.all_terms().fold(most.into(), |all, term| gcd(all, term.1.unsigned_abs())) as u32
    }

    /// Whether it is at most `other`, whatever the unknowns are.
    pub fn never_exceeds(&self, other: &Count) -> bool {
        other.minus(self).all_terms().all(|term| term.1 >= 0)
    }
}

/// The unknowns, with their values in the example, and what has been assumed of them.
pub struct Sizes {
    examples: Vec<Number>,
    unknowns: RefCell<Vec<(Expr, i64)>>,
    not_negative: RefCell<BTreeSet<Count>>,
    others: RefCell<Vec<Expr>>,
}

impl Sizes {
    pub fn new(examples: Vec<Number>) -> Sizes {
        let (unknowns, not_negative, others) = Default::default();
        Sizes { examples, unknowns, not_negative, others }
    }

    pub fn count(&self, expr: &Expr) -> Count {
        match expr {
            Expr::Number(number) => (number.as_int() as i64).into(),
            Expr::Apply(Function::Add, both) => self.count(&both[0]).plus(&self.count(&both[1])),
            Expr::Apply(Function::Sub, both) => self.count(&both[0]).minus(&self.count(&both[1])),
            Expr::Apply(Function::Mul, both) => self.count(&both[0]).times(&self.count(&both[1])),
            Expr::Apply(Function::Pow, both) => match self.count(&both[1]).constant() {
                Some(power @ 0..=8) => Count::product(&vec![self.count(&both[0]); power as usize]),
                _ => self.unknown(expr),
            },
            _ => self.unknown(expr),
        }
    }

    fn unknown(&self, expr: &Expr) -> Count {
        let mut unknowns = self.unknowns.borrow_mut();
        let position = unknowns.iter().position(|(known, _)| known == expr).unwrap_or_else(|| {
            unknowns.push((expr.clone(), self.value(expr).as_int() as i64));
            unknowns.len() - 1
        });
        Count::of([(vec![position], 1)])
    }

    /// In the example.
    pub fn value(&self, expr: &Expr) -> Number {
        expr.evaluate(&self.examples).unwrap_or(Number::zero(DType::I64))
    }

    pub fn expr(&self, count: &Count) -> Expr {
        let (unknowns, apply) = (self.unknowns.borrow(), |function, a, b| Expr::Apply(function, vec![a, b]));
        let term = |(those, factor): (Vec<usize>, i64)| {
            let factors = those.into_iter().map(|at| unknowns[at].0.clone());
            let factors = factors.chain((factor != 1).then(|| factor.into()));
            factors.reduce(|a, b| apply(Function::Mul, a, b)).unwrap_or(1.into())
        };
        count.all_terms().map(term).reduce(|a, b| apply(Function::Add, a, b)).unwrap_or(0.into())
    }

    pub fn example(&self, count: &Count) -> i64 {
        let unknowns = self.unknowns.borrow();
        let term = |(those, factor): &(Vec<usize>, i64)| {
            those.iter().fold(*factor, |product, &at| product.saturating_mul(unknowns[at].1))
        };
        count.terms.iter().map(term).fold(count.constant, i64::saturating_add)
    }

    /// The same, for estimates.
    pub fn about(&self, count: &Count) -> f64 {
        self.example(count) as f64
    }

    /// Whether `low <= high` in the example. If so, the program holds only where it does.
    pub fn at_most(&self, low: &Count, high: &Count) -> bool {
        let holds = self.example(low) <= self.example(high);
        if holds && !low.never_exceeds(high) {
            self.not_negative.borrow_mut().insert(high.minus(low));
        }
        holds
    }

    /// Makes a condition of something that holds in the example.
    pub fn assume(&self, holds: Expr) {
        let mut others = self.others.borrow_mut();
        if !others.contains(&holds) {
            others.push(holds);
        }
    }

    /// The quotient, rounded up.
    pub fn parts(&self, count: &Count, length: &Count) -> Count {
        let padded = count.plus(length).minus(&1.into());
        count.over(length).unwrap_or_else(|| match (padded.constant(), length.constant()) {
            (Some(padded), Some(length)) => (padded / length).into(),
            _ => self.unknown(&Expr::Apply(Function::FloorDiv, vec![self.expr(&padded), self.expr(length)])),
        })
    }

    pub fn conditions(&self) -> Vec<Expr> {
        let at_least_zero = |count: &Count| Expr::Apply(Function::Le, vec![0.into(), self.expr(count)]);
        self.not_negative.borrow().iter().map(at_least_zero).chain(self.others.borrow().clone()).collect()
    }
}
