//! How long a loop's range is, in terms that the host can check at a launch.

use ferrion_ir::{Axis, BinaryOp, Condition, GridDim, Kernel, Op, Scalar, Size, Symbol, SymbolDef, Value};
use std::collections::BTreeMap;

/// How many instructions deep a bound is followed.
const DEPTH: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Atom {
    Param(Scalar),
    Length(Symbol),
    Other(Value),
}

/// A sum of sorted products, none with a factor of 0.
#[derive(Clone, Default)]
struct Sum(BTreeMap<Vec<Atom>, i128>);

impl Sum {
    fn term(factor: i128, atoms: Vec<Atom>) -> Sum {
        Sum::default().plus(factor, &Sum([(atoms, 1)].into()))
    }

    fn of_size(size: Size) -> Sum {
        match size {
            Size::Const(value) => Sum::term(value.into(), Vec::new()),
            Size::Param(scalar) => Sum::term(1, vec![Atom::Param(scalar)]),
        }
    }

    /// With `below`, a minimum stands for one of its operands: the first if that says `true`.
    fn of(kernel: &Kernel, value: Value, below: Option<bool>, depth: u32) -> Sum {
        let part = |value, below| Sum::of(kernel, value, below, depth - 1);
        let is_positive = |value| kernel.constant(value).is_some_and(|number| number.as_int() > 0);
        match kernel.op(value).filter(|_| depth > 0) {
            Some(Op::Const(number)) => Sum::term(number.as_int(), Vec::new()),
            Some(&Op::Param(scalar)) => Sum::of_size(Size::Param(scalar)),
            Some(&Op::Length(Axis::Symbol(symbol))) => match kernel.symbols[symbol] {
                SymbolDef::Given(length) => Sum::term(length.into(), Vec::new()),
                _ => Sum::term(1, vec![Atom::Length(symbol)]),
            },
            Some(&Op::Cast(a)) if kernel.dtype(a).is_signed_int() => part(a, below),
            Some(&Op::Binary(BinaryOp::Add, a, b)) => part(a, below).plus(1, &part(b, below)),
            Some(&Op::Binary(BinaryOp::Sub, a, b)) => part(a, below).plus(-1, &part(b, None)),
            Some(&Op::Binary(BinaryOp::Mul, a, b)) => {
                part(a, below.filter(|_| is_positive(b))).times(&part(b, below.filter(|_| is_positive(a))))
            }
            Some(&Op::Binary(BinaryOp::Min, a, b)) if below.is_some() => {
                part(if below == Some(true) { a } else { b }, below)
            }
            _ => Sum::term(1, vec![Atom::Other(value)]),
        }
    }

    fn plus(mut self, factor: i128, other: &Sum) -> Sum {
        for (atoms, theirs) in &other.0 {
            let own = self.0.entry(atoms.clone()).or_default();
            *own = own.saturating_add(theirs.saturating_mul(factor));
        }
        self.0.retain(|_, factor| *factor != 0);
        self
    }

    fn times(&self, other: &Sum) -> Sum {
        let pairs = self.0.iter().flat_map(|left| other.0.iter().map(move |right| (left, right)));
        pairs.fold(Sum::default(), |sum, ((left, &a), (right, &b))| {
            let mut atoms = [&left[..], right].concat();
            atoms.sort();
            sum.plus(a, &Sum::term(b, atoms))
        })
    }
}

/// `end - begin`, and then two sums that it does not exceed.
fn spans(kernel: &Kernel, begin: Value, end: Value) -> [Sum; 3] {
    let begin = Sum::of(kernel, begin, None, DEPTH - 2);
    [None, Some(true), Some(false)].map(|below| Sum::of(kernel, end, below, DEPTH).plus(-1, &begin))
}

/// Whether `begin..end` is one tuned tile, or a multiple of it.
pub fn is_one_tile(kernel: &Kernel, begin: Value, end: Value) -> bool {
    let is_tile =
        |span: &Sum| span.0.len() == 1 && span.0.keys().all(|atoms| matches!(atoms[..], [Atom::Length(_)]));
    spans(kernel, begin, end).iter().any(is_tile)
}

#[derive(Clone)]
pub struct Extent {
    terms: Vec<(i128, Vec<Scalar>)>,
    /// Otherwise the range may be shorter.
    pub is_exact: bool,
}

impl Extent {
    fn new(sum: &Sum, is_exact: bool) -> Option<Extent> {
        let scalar = |atom: &Atom| if let Atom::Param(scalar) = *atom { Some(scalar) } else { None };
        let term = |(atoms, &factor): (&Vec<Atom>, _)| {
            Some((factor, atoms.iter().map(scalar).collect::<Option<_>>()?))
        };
        Some(Extent { terms: sum.0.iter().map(term).collect::<Option<_>>()?, is_exact })
    }

    pub fn of_grid(dim: &GridDim) -> Extent {
        Extent::new(&Sum::of_size(dim.end).plus(-1, &Sum::of_size(dim.begin)), true)
            .expect("the host knows it")
    }

    pub fn of_loop(kernel: &Kernel, begin: Value, end: Value) -> Option<Extent> {
        spans(kernel, begin, end).iter().enumerate().find_map(|(at, span)| Extent::new(span, at == 0))
    }

    pub fn at_launch(&self, scalars: &[u64]) -> u64 {
        let times =
            |product: i128, &scalar| product.saturating_mul(Size::Param(scalar).at_launch(scalars).into());
        let terms = self.terms.iter().map(|(factor, scalars)| scalars.iter().fold(*factor, times));
        terms.fold(0, i128::saturating_add).clamp(0, i64::MAX.into()) as u64
    }

    pub fn is_constant(&self) -> bool {
        self.terms.iter().all(|(_, scalars)| scalars.is_empty())
    }

    pub fn at_most(&self, limit: u64) -> Condition {
        let negated = self.terms.iter().map(|(factor, scalars)| (-factor, scalars.clone()));
        Condition { terms: negated.chain([(limit.into(), Vec::new())]).collect(), multiple_of: None }
    }

    pub fn multiple_of(&self, divisor: u64) -> Condition {
        Condition { terms: self.terms.clone(), multiple_of: Some(divisor) }
    }
}
