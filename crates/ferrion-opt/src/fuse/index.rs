//! Addresses, as sums of digits times strides.
//!
//! A loop over a `[6, 4]` tensor has one variable `x`, below 24. Its coordinates are the digits `x / 4` and
//! `x % 4`, so a transposed operand is at `x / 4 + 6 * (x % 4)`. A contiguous one is at `4 * (x / 4) + x %
//! 4`, which is kept as `x`. Views of any kind thus leave only the cuts that some access needs.

use super::count::{Count, Sizes};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Variable(usize),
    /// A checked index, among the terms of a body.
    Term(usize),
    /// What cannot be cut digit by digit.
    Sum(Box<Index>),
}

/// `source / unit % extent`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digit {
    pub source: Source,
    pub unit: Count,
    pub extent: Count,
    /// Whether the quotient is below the extent by itself.
    pub is_top: bool,
}

impl Digit {
    pub fn whole_variable(&self) -> Option<usize> {
        self.variable().filter(|_| self.is_top && self.unit.is(1))
    }

    pub fn variable(&self) -> Option<usize> {
        if let Source::Variable(variable) = self.source { Some(variable) } else { None }
    }
}

/// No stride is negative, and neither is the offset.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Index {
    /// Each digit once, in order, with its stride.
    pub parts: Vec<(Digit, Count)>,
    pub offset: Count,
}

impl Index {
    pub fn of(source: Source, extent: &Count) -> Index {
        let digit = Digit { source, unit: 1.into(), extent: extent.clone(), is_top: true };
        Index { parts: Vec::from_iter((!extent.is(1)).then(|| (digit, 1.into()))), offset: 0.into() }
    }

    /// One variable for each extent.
    pub fn variables(extents: &[Count]) -> Vec<Index> {
        extents.iter().enumerate().map(|(at, extent)| Index::of(Source::Variable(at), extent)).collect()
    }

    fn new(mut parts: Vec<(Digit, Count)>, offset: Count) -> Index {
        parts.retain(|(digit, stride)| !digit.extent.is(1) && !stride.is(0));
        parts.sort();
        parts.dedup_by(|next, kept| {
            let is_same = next.0 == kept.0;
            kept.1 = if is_same { kept.1.plus(&next.1) } else { kept.1.clone() };
            is_same
        });
        let continues = |(low, stride): &(Digit, Count), (high, next): &(Digit, Count)| {
            low.source == high.source
                && high.unit == low.unit.times(&low.extent)
                && *next == stride.times(&low.extent)
        };
        let pair = (0..parts.len())
            .find_map(|low| Some((low, parts.iter().position(|high| continues(&parts[low], high))?)));
        if let Some((low, high)) = pair {
            parts[low].0.extent = parts[low].0.extent.times(&parts[high].0.extent);
            parts[low].0.is_top = parts[high].0.is_top;
            parts.remove(high);
            return Index::new(parts, offset);
        }
        for at in 0..parts.len() {
            if let (Digit { source: Source::Sum(sum), unit, is_top: true, .. }, stride) = &parts[at]
                && unit.is(1)
            {
                let whole = ((**sum).clone(), stride.clone());
                parts.remove(at);
                return Index::sum([whole, (Index { parts, offset }, 1.into())], 0.into());
            }
        }
        Index { parts, offset }
    }

    /// `offset`, and each index times its stride.
    pub fn sum(terms: impl IntoIterator<Item = (Index, Count)>, mut offset: Count) -> Index {
        let mut parts = Vec::new();
        for (index, stride) in terms {
            offset = offset.plus(&index.offset.times(&stride));
            parts.extend(index.parts.into_iter().map(|(digit, own)| (digit, own.times(&stride))));
        }
        Index::new(parts, offset)
    }

    /// The position of `coordinates` in a grid whose last dimension is the fastest.
    pub fn flat(coordinates: &[Index], extents: &[Count]) -> Index {
        let strides = (1..=extents.len()).map(|dim| Count::product(&extents[dim..]));
        Index::sum(coordinates.iter().cloned().zip(strides), 0.into())
    }

    /// The reverse.
    pub fn coordinates(&self, extents: &[Count], sizes: &Sizes) -> Vec<Index> {
        let (mut rest, mut found) = (self.clone(), vec![Index::default(); extents.len()]);
        for dim in (1..extents.len()).rev() {
            (rest, found[dim]) = rest.divide(&extents[dim], sizes);
        }
        found.first_mut().into_iter().for_each(|first| *first = rest.clone());
        found
    }

    /// A number above all its values.
    pub fn end(&self) -> Count {
        let reach = |(digit, stride): &(Digit, Count)| digit.extent.minus(&1.into()).times(stride);
        self.parts.iter().map(reach).fold(self.offset.plus(&1.into()), |sum, reach| sum.plus(&reach))
    }

    /// The quotient and the remainder.
    pub fn divide(&self, divisor: &Count, sizes: &Sizes) -> (Index, Index) {
        let (mut high, mut low) = (Vec::new(), Vec::new());
        for (digit, stride) in &self.parts {
            if let Some(stride) = stride.over(divisor) {
                high.push((digit.clone(), stride));
            } else if let Some(cut) = divisor.over(stride)
                && let Some(extent) = digit.extent.over(&cut)
            {
                let is_top = digit.is_top && extent.is(1);
                high.push((Digit { unit: digit.unit.times(&cut), extent, ..digit.clone() }, 1.into()));
                low.push((Digit { extent: cut, is_top, ..digit.clone() }, stride.clone()));
            } else {
                low.push((digit.clone(), stride.clone()));
            }
        }
        let whole = match (self.offset.constant(), divisor.constant()) {
            (Some(offset), Some(divisor)) => (offset / divisor).into(),
            _ => self.offset.over(divisor).unwrap_or_default(),
        };
        let low = Index::new(low, self.offset.minus(&whole.times(divisor)));
        if sizes.at_most(&low.end(), divisor) {
            return (Index::new(high, whole), low);
        }
        let (extent, source) = (sizes.parts(&low.end(), divisor), Source::Sum(Box::new(low)));
        high.push((Digit { source: source.clone(), unit: divisor.clone(), extent, is_top: true }, 1.into()));
        let rest = Digit { source, unit: 1.into(), extent: divisor.clone(), is_top: false };
        (Index::new(high, whole), Index::new(vec![(rest, 1.into())], 0.into()))
    }

    /// With these indices for its variables, and these numbers for its terms.
    pub fn substitute(&self, variables: &[Index], terms: &[usize], sizes: &Sizes) -> Index {
        let digit = |digit: &Digit| {
            let source = match &digit.source {
                Source::Variable(variable) => variables[*variable].clone(),
                Source::Sum(sum) => sum.substitute(variables, terms, sizes),
                Source::Term(term) => {
                    let renamed = Digit { source: Source::Term(terms[*term]), ..digit.clone() };
                    return Index { parts: vec![(renamed, 1.into())], offset: 0.into() };
                }
            };
            let high = if digit.unit.is(1) { source } else { source.divide(&digit.unit, sizes).0 };
            if digit.is_top { high } else { high.divide(&digit.extent, sizes).1 }
        };
        Index::sum(self.parts.iter().map(|part| (digit(&part.0), part.1.clone())), self.offset.clone())
    }

    /// Its digits, and those of the sums that they are cut from.
    pub fn digits(&self) -> Vec<&Digit> {
        let inner = self.parts.iter().filter_map(|(digit, _)| match &digit.source {
            Source::Sum(sum) => Some(sum.digits()),
            _ => None,
        });
        self.parts.iter().map(|part| &part.0).chain(inner.flatten()).collect()
    }

    pub fn terms(&self) -> impl Iterator<Item = usize> {
        let term = |digit: &Digit| if let Source::Term(term) = digit.source { Some(term) } else { None };
        self.digits().into_iter().filter_map(term)
    }

    /// The digit along which it names neighbouring elements.
    pub fn inner(&self) -> Option<&Digit> {
        self.parts.iter().find(|(_, stride)| stride.is(1)).map(|part| &part.0)
    }

    /// At most how many values it takes.
    pub fn distinct(&self) -> Count {
        Count::product(self.parts.iter().map(|(digit, _)| &digit.extent))
    }

    /// Whether it names each element of a range once, as the variables that it reads take all their values.
    pub fn is_dense(&self) -> bool {
        let mut stride = Count::from(1);
        for _ in &self.parts {
            let Some((digit, _)) = self.parts.iter().find(|part| part.1 == stride) else { return false };
            stride = stride.times(&digit.extent);
        }
        self.parts.iter().all(|(digit, _)| digit.variable().is_some() && self.has_all_of(&digit.source))
    }

    /// Whether its digits of `source` follow each other from the lowest to the top.
    fn has_all_of(&self, source: &Source) -> bool {
        let own = || self.parts.iter().map(|part| &part.0).filter(|digit| digit.source == *source);
        let (mut unit, mut is_top) = (Count::from(1), false);
        for _ in own() {
            let Some(digit) = own().find(|digit| digit.unit == unit) else { return false };
            (unit, is_top) = (unit.times(&digit.extent), digit.is_top);
        }
        is_top
    }

    /// For a dense index of one variable: the value of that at which it equals `address`, which has its
    /// offset.
    pub fn solve(&self, address: &Index, sizes: &Sizes) -> Index {
        let address = Index { offset: 0.into(), ..address.clone() };
        let part = |(digit, stride): &(Digit, Count)| {
            (address.divide(stride, sizes).0.divide(&digit.extent, sizes).1, digit.unit.clone())
        };
        Index::sum(self.parts.iter().map(part), 0.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(index: &Index, x: i64) -> i64 {
        let number = |count: &Count| count.constant().unwrap();
        let part = |(digit, stride): &(Digit, Count)| {
            let source = if let Source::Sum(sum) = &digit.source { at(sum, x) } else { x };
            let quotient = source / number(&digit.unit);
            assert!(!digit.is_top || quotient < number(&digit.extent));
            quotient % number(&digit.extent) * number(stride)
        };
        index.parts.iter().map(part).sum::<i64>() + number(&index.offset)
    }

    fn view(extents: &[i64], strides: &[i64], offset: i64, sizes: &Sizes) -> Index {
        let extents: Vec<Count> = extents.iter().map(|&extent| extent.into()).collect();
        let coordinates =
            Index::of(Source::Variable(0), &Count::product(&extents)).coordinates(&extents, sizes);
        Index::sum(coordinates.into_iter().zip(strides.iter().map(|&stride| stride.into())), offset.into())
    }

    #[test]
    fn views_compose_whether_or_not_their_cuts_agree() {
        let sizes = Sizes::new(Vec::new());
        let outer = [view(&[6, 4], &[1, 6], 0, &sizes), view(&[2, 3, 4], &[0, 9, 2], 1, &sizes)];
        let inner = [
            view(&[4, 6], &[1, 4], 0, &sizes),
            view(&[3, 5], &[7, 1], 3, &sizes),
            view(&[2, 2, 3], &[12, 3, 1], 6, &sizes),
        ];
        for (outer, inner) in outer.iter().flat_map(|outer| inner.iter().map(move |inner| (outer, inner))) {
            let composed = outer.substitute(std::slice::from_ref(inner), &[], &sizes);
            for x in 0..inner.distinct().constant().unwrap() {
                assert_eq!(at(&composed, x), at(outer, at(inner, x)));
            }
        }
    }

    #[test]
    fn a_transposition_and_its_solution_cancel() {
        let sizes = Sizes::new(Vec::new());
        let (plain, transposed) = (view(&[24], &[1], 0, &sizes), view(&[2, 3, 4], &[3, 1, 6], 0, &sizes));
        assert!(transposed.is_dense() && !view(&[6, 4], &[5, 1], 0, &sizes).is_dense());
        assert_eq!(transposed.substitute(&[transposed.solve(&plain, &sizes)], &[], &sizes), plain);
    }
}
