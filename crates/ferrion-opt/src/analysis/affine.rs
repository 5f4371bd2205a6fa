//! Integer blocks as sums: `constant + Σ coefficient * scalar + Σ step * lane coordinate`.

use ferrion_ir::Value;
use std::collections::BTreeMap;

/// It equals its block modulo the size of the block's dtype, as integers wrap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affine {
    pub constant: i64,
    /// Scalars that are not sums themselves. No coefficient is 0.
    pub terms: BTreeMap<Value, i64>,
    /// One per dimension.
    pub steps: Vec<i64>,
}

impl Affine {
    pub fn constant(constant: i64) -> Self {
        Affine { constant, ..Affine::default() }
    }

    pub fn of_scalar(value: Value) -> Self {
        Affine { terms: BTreeMap::from([(value, 1)]), ..Affine::default() }
    }

    /// `self + factor * other`, unless a coefficient overflows.
    pub fn add_scaled(&self, other: &Affine, factor: i64) -> Option<Affine> {
        let combine = |ours: i64, theirs: i64| ours.checked_add(theirs.checked_mul(factor)?);
        let mut sum = self.clone();
        sum.constant = combine(self.constant, other.constant)?;
        for (&value, &coefficient) in &other.terms {
            let entry = sum.terms.entry(value).or_insert(0);
            *entry = combine(*entry, coefficient)?;
        }
        sum.terms.retain(|_, coefficient| *coefficient != 0);
        sum.steps.resize(self.steps.len().max(other.steps.len()), 0);
        for (ours, &theirs) in sum.steps.iter_mut().zip(&other.steps) {
            *ours = combine(*ours, theirs)?;
        }
        Some(sum)
    }

    pub fn scaled(&self, factor: i64) -> Option<Affine> {
        Affine::default().add_scaled(self, factor)
    }

    /// The value in the first lane, as a scalar.
    pub fn origin(&self) -> Affine {
        Affine { steps: Vec::new(), ..self.clone() }
    }

    /// The least and the greatest distance of a lane from the first, in a block of these lengths.
    pub fn spread(&self, lengths: &[u64]) -> (i128, i128) {
        let reaches = self.steps.iter().zip(lengths).map(|(&step, &n)| i128::from(step) * i128::from(n - 1));
        reaches.fold((0, 0), |(low, high), reach| (low + reach.min(0), high + reach.max(0)))
    }
}
