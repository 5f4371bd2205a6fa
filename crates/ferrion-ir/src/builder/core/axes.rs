//! Lengths and axes: which axis a length stands for, and when two axes are one.

use crate::builder::{Builder, MAX_ELEMENTS, Operand};
use crate::{
    Axis, BinaryOp, Error, ErrorKind, Op, Result, Scalar, Site, Size, Symbol, SymbolDef, Type, Value,
};

/// `numerator * factors / denominator` in lowest terms. The factors are sorted, and none is a product.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Monomial {
    numerator: u64,
    denominator: u64,
    factors: Vec<Symbol>,
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Monomial {
    fn new(numerator: u64, denominator: u64, mut factors: Vec<Symbol>) -> Self {
        let common = gcd(numerator, denominator);
        factors.sort();
        Monomial { numerator: numerator / common, denominator: denominator / common, factors }
    }

    pub fn whole(count: u64) -> Self {
        Monomial::new(count, 1, Vec::new())
    }

    pub fn times(&self, other: &Self) -> Self {
        Monomial::new(
            self.numerator.saturating_mul(other.numerator),
            self.denominator.saturating_mul(other.denominator),
            [&self.factors[..], &other.factors].concat(),
        )
    }

    /// The quotient, if some choice of block sizes makes it whole.
    pub fn over(&self, divisor: &Self) -> Option<Self> {
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        let quotient = Monomial::new(
            self.numerator.saturating_mul(divisor.denominator),
            Some(self.denominator.saturating_mul(divisor.numerator)).filter(|&d| d > 0)?,
            factors,
        );
        (quotient.denominator == 1 || !quotient.factors.is_empty()).then_some(quotient)
    }

    /// The sum, if the two differ only by a constant factor.
    pub fn plus(&self, other: &Self) -> Option<Self> {
        let numerator = (self.numerator.saturating_mul(other.denominator))
            .saturating_add(other.numerator.saturating_mul(self.denominator));
        let denominator = self.denominator.saturating_mul(other.denominator);
        (self.factors == other.factors).then(|| Monomial::new(numerator, denominator, self.factors.clone()))
    }

    fn as_count(&self) -> Option<u64> {
        (self.factors.is_empty() && self.denominator == 1).then_some(self.numerator)
    }
}

impl Builder {
    /// The block size that the config chooses at `site`, as a scalar that stands for its axis.
    pub fn tuned_block_size(&mut self, site: Site, min: u64, max: u64, extent: Option<u64>) -> Operand {
        let at_site = |def: &SymbolDef| matches!(def, SymbolDef::Tuned { site: own, .. } if *own == site);
        let found = self.kernel.symbols.iter().find(|(_, def)| at_site(def)).map(|(symbol, _)| symbol);
        let symbol =
            found.unwrap_or_else(|| self.kernel.symbols.push(SymbolDef::Tuned { site, min, max, extent }));
        self.length(Axis::Symbol(symbol))
    }

    /// A block size that the kernel states: a new axis for a constant, else the axis that it stands for.
    pub fn given_block_size(&mut self, size: Operand) -> Result<Operand> {
        let axis = self.axis(size)?;
        let axis = match self.settle(axis) {
            Axis::Fixed(length) => Axis::Symbol(self.kernel.symbols.push(SymbolDef::Given(length))),
            axis if self.bound(axis).is_none() => axis,
            _ => return Err(self.error(ErrorKind::InvalidTileRange, "a block size must be positive", "")),
        };
        Ok(self.length(axis))
    }

    /// The true lengths of a block's dimensions.
    pub fn shape(&mut self, operand: impl Into<Operand>) -> Vec<Operand> {
        self.axes(operand.into()).into_iter().map(|axis| self.length(axis)).collect()
    }

    pub(crate) fn axes(&self, operand: Operand) -> Vec<Axis> {
        operand.value().map_or_else(Vec::new, |value| self.axes_of(value))
    }

    pub(crate) fn canonical(&self, mut axis: Axis) -> Axis {
        while let Some(&joined) = self.symbol_of(axis).and_then(|symbol| self.joined.get(&symbol)) {
            axis = joined;
        }
        axis
    }

    fn symbol_of(&self, axis: Axis) -> Option<Symbol> {
        match axis {
            Axis::Symbol(symbol) => Some(symbol),
            Axis::Fixed(_) => None,
        }
    }

    /// The true length of an axis that always has spare lanes.
    pub(crate) fn bound(&self, axis: Axis) -> Option<Operand> {
        self.bounds.get(&self.symbol_of(self.canonical(axis))?).copied()
    }

    pub(crate) fn length(&mut self, axis: Axis) -> Operand {
        match self.canonical(axis) {
            Axis::Fixed(length) => Operand::Int(length.into()),
            axis => self.bound(axis).unwrap_or_else(|| Operand::Scalar(self.lane_count(axis))),
        }
    }

    /// How many lanes an axis has, spare ones included.
    pub(crate) fn lane_count(&mut self, axis: Axis) -> Value {
        match self.canonical(axis) {
            Axis::Fixed(length) => self.int(self.options.index_dtype, length.into()),
            axis => self.emit(Op::Length(axis), Type::scalar(self.options.index_dtype)),
        }
    }

    /// The lane count, where neither the config nor a later assumption can change it.
    pub(crate) fn static_lanes(&self, axis: Axis) -> Option<u64> {
        match self.canonical(axis) {
            Axis::Fixed(length) => Some(length),
            Axis::Symbol(symbol) => match self.kernel.symbols[symbol] {
                SymbolDef::Given(length) => Some(length),
                _ => None,
            },
        }
    }

    /// Whether the axis has one lane, which is valid, and so broadcasts.
    pub(crate) fn is_unit(&self, axis: Axis) -> bool {
        self.static_lanes(axis) == Some(1) && self.bound(axis).is_none() && !self.is_jagged(axis)
    }

    pub(crate) fn monomial(&self, axis: Axis) -> Monomial {
        match self.canonical(axis) {
            Axis::Fixed(length) => Monomial::whole(length),
            Axis::Symbol(symbol) => match &self.kernel.symbols[symbol] {
                SymbolDef::Product { numerator, denominator, factors } => {
                    Monomial::new(*numerator, *denominator, factors.clone())
                }
                _ => Monomial::new(1, 1, vec![symbol]),
            },
        }
    }

    pub(crate) fn product(&self, axes: &[Axis]) -> Monomial {
        axes.iter().fold(Monomial::whole(1), |product, &axis| product.times(&self.monomial(axis)))
    }

    /// The same number, with constants for the axes whose lane count is static.
    pub(crate) fn resolved(&self, monomial: &Monomial) -> Monomial {
        let start = Monomial::new(monomial.numerator, monomial.denominator, Vec::new());
        monomial.factors.iter().map(|&factor| Axis::Symbol(factor)).fold(start, |product, axis| {
            product.times(&self.static_lanes(axis).map_or_else(|| self.monomial(axis), Monomial::whole))
        })
    }

    /// The axis with that many lanes.
    pub(crate) fn axis_of_lanes(&mut self, lanes: &Monomial) -> Result<Axis> {
        if let (1, 1, &[symbol]) = (lanes.numerator, lanes.denominator, &lanes.factors[..]) {
            return Ok(self.canonical(Axis::Symbol(symbol)));
        }
        let Monomial { numerator, denominator, factors } = self.resolved(lanes);
        match (numerator, denominator, &factors[..]) {
            (0, ..) => return Ok(self.bounded_axis(Operand::Int(0), 1)),
            (length, 1, []) => return Ok(Axis::Fixed(length)),
            (1, 1, &[symbol]) => return Ok(Axis::Symbol(symbol)),
            _ if factors.is_empty() || !denominator.is_power_of_two() => {
                let cause = format!("an axis cannot have {} lanes", self.describe_monomial(lanes));
                let remedy = "Block sizes are powers of two, so divide them only by powers of two.";
                return Err(self.error(ErrorKind::ShapeMismatch, cause, remedy));
            }
            _ => self.make_divisible(&factors, denominator),
        }
        let definition = SymbolDef::Product { numerator, denominator, factors };
        let found = self.kernel.symbols.iter().find(|(_, def)| **def == definition).map(|(symbol, _)| symbol);
        Ok(Axis::Symbol(found.unwrap_or_else(|| self.kernel.symbols.push(definition))))
    }

    /// Raises the least block size of the last factor, until every config gives a multiple of `divisor`.
    fn make_divisible(&mut self, factors: &[Symbol], divisor: u64) {
        let least = |symbol: &Symbol| match self.kernel.symbols[*symbol] {
            SymbolDef::Tuned { min, .. } => min.max(1),
            _ => 1,
        };
        let missing = divisor.div_ceil(factors.iter().map(least).fold(1, u64::saturating_mul));
        if let Some(SymbolDef::Tuned { min, max, .. }) = factors.last().map(|&f| &mut self.kernel.symbols[f])
        {
            *min = (*min).max(1).saturating_mul(missing);
            *max = (*max).max(*min);
        }
    }

    /// An axis of `capacity` lanes, of which the first `length` are valid. Equal lengths share it.
    pub(crate) fn bounded_axis(&mut self, length: Operand, capacity: u64) -> Axis {
        let same = |(&symbol, &bound): (&Symbol, &Operand)| {
            let fits = self.kernel.symbols[symbol] == SymbolDef::Given(capacity);
            (fits && self.polynomial(bound) == self.polynomial(length)).then_some(symbol)
        };
        let found = self.bounds.iter().filter_map(same).min();
        let symbol = found.unwrap_or_else(|| self.kernel.symbols.push(SymbolDef::Given(capacity)));
        self.bounds.entry(symbol).or_insert(length);
        Axis::Symbol(symbol)
    }

    fn covering_axis(&mut self, length: Scalar, example: u64) -> Axis {
        if let Some(axis) = self.find_covering(length) {
            return self.canonical(axis);
        }
        let exact = example.next_power_of_two();
        let capacity = match exact {
            _ if !self.options().few_capacities => exact,
            ..=16 => 16,
            // The next power of four.
            _ => (exact << (exact.ilog2() % 2)).max(256),
        };
        let symbol = self.kernel.symbols.push(SymbolDef::Covering { length, capacity });
        let bound = self.size_operand(Size::Param(length));
        self.bounds.insert(symbol, bound);
        Axis::Symbol(symbol)
    }

    /// A product of block sizes, if that is what `length` is. Parameters among its factors are pinned.
    fn block_monomial(&mut self, length: Operand) -> Option<Monomial> {
        let polynomial = self.polynomial(length)?;
        let mut sum: Option<Monomial> = None;
        for (atoms, coefficient) in polynomial.terms() {
            let mut term = Monomial::whole(coefficient.try_into().ok()?);
            for &atom in atoms {
                term = term.times(&self.atom_monomial(atom)?);
            }
            sum = Some(sum.map_or(Some(term.clone()), |sum| sum.plus(&term))?);
        }
        sum
    }

    fn atom_monomial(&mut self, atom: Value) -> Option<Monomial> {
        if let Some(&Op::Length(axis)) = self.kernel.op(atom) {
            return Some(self.monomial(axis));
        }
        if let Some(count) = self.specialize_int(Operand::Scalar(atom)) {
            return Some(Monomial::whole(count.try_into().ok()?));
        }
        let &Op::Binary(op @ (BinaryOp::FloorDiv | BinaryOp::Shr), a, b) = self.kernel.op(atom)? else {
            return None;
        };
        let divisor = self.block_monomial(self.weak(b))?;
        let divisor = match op {
            BinaryOp::Shr => Monomial::whole(1u64.checked_shl(divisor.as_count()?.try_into().ok()?)?),
            _ => divisor,
        };
        self.block_monomial(self.weak(a))?.over(&divisor)
    }

    /// The axis that a length stands for.
    pub(crate) fn axis(&mut self, length: Operand) -> Result<Axis> {
        self.try_axis(length)?.ok_or_else(|| self.length_varies())
    }

    pub(crate) fn length_varies(&self) -> Error {
        self.error(
            ErrorKind::ShapeSpecializingAllocation,
            "the length of a block's dimension must not depend on data or on the position in a loop",
            "Use a tile, a constant, a size of a tensor, or a product of block sizes.",
        )
    }

    pub(crate) fn try_axis(&mut self, length: Operand) -> Result<Option<Axis>> {
        let example = match self.example(length) {
            Some(Operand::Int(count)) => Some(self.valid_length(count)?),
            Some(_) => return Err(self.misuse("the length of a dimension must be an integer")),
            None => None,
        };
        if let (Some(scalar), Some(example)) = (self.as_param(length), example)
            && !self.pinned.contains(&scalar)
        {
            return Ok(Some(self.covering_axis(scalar, example)));
        }
        let bounded =
            self.bounds.iter().filter(|(_, bound)| **bound == length).map(|(&symbol, _)| symbol).min();
        if let (Some(symbol), None) = (bounded, example) {
            return Ok(Some(Axis::Symbol(symbol)));
        }
        let lanes = self.block_monomial(length).or_else(|| {
            self.specialize(length)?;
            example.map(Monomial::whole)
        });
        lanes.map(|lanes| self.axis_of_lanes(&lanes)).transpose()
    }

    fn valid_length(&self, count: i128) -> Result<u64> {
        match u64::try_from(count) {
            Ok(length @ ..=MAX_ELEMENTS) => Ok(length),
            _ if count < 0 => Err(self.misuse(format!("a dimension cannot have the length {count}"))),
            _ => Err(self.error(
                ErrorKind::LimitExceeded,
                format!("a dimension of {count} elements is past the limit of {MAX_ELEMENTS} for a block"),
                "Walk it with `hl.tile`.",
            )),
        }
    }

    /// The length of a slice axis in the traced call.
    pub(crate) fn example_length(&self, axis: Axis) -> Option<i128> {
        match self.bound(axis).map(|bound| self.example(bound)) {
            None => self.static_lanes(axis).map(i128::from),
            Some(Some(Operand::Int(length))) => Some(length),
            Some(_) => None,
        }
    }

    pub(crate) fn is_slice(&self, axis: Axis) -> bool {
        axis.fixed().is_some() || self.bound(axis).is_some()
    }

    /// Whether [`Builder::unify`] would succeed. Two tile axes never match, whatever their lengths.
    pub(crate) fn matches(&self, a: Axis, b: Axis) -> bool {
        let (a, b) = (self.canonical(a), self.canonical(b));
        let lengths = (self.example_length(a), self.example_length(b));
        a == b || lengths.0.is_some() && lengths.0 == lengths.1 && (self.is_slice(a) || self.is_slice(b))
    }

    /// The axis that `a` and `b` both are, given assumptions that hold in the traced call.
    pub(crate) fn unify(&mut self, a: Axis, b: Axis) -> Option<Axis> {
        if !self.matches(a, b) {
            return None;
        }
        let (a, b) = (self.canonical(a), self.canonical(b));
        if let (Some(first), Some(second), Axis::Symbol(symbol)) = (self.covered(a), self.covered(b), b) {
            if a != b {
                self.equated.push((first, second));
                self.joined.insert(symbol, a);
            }
            return Some(a);
        }
        let (a, b) = (self.settle(a), self.settle(b));
        Some(if a.fixed().is_some() { b } else { a })
    }

    pub(crate) fn mismatch(&self, what: &str, a: &[Axis], b: &[Axis]) -> Error {
        let cause = format!("{what}: {} does not match {}", self.describe(a), self.describe(b));
        let remedy = "Axes must be the same or have length 1: add a dimension with `[:, None]`, or let two loops \
                      share one `hl.register_block_size`.";
        self.error(ErrorKind::ShapeMismatch, cause, remedy)
    }

    pub(crate) fn describe(&self, axes: &[Axis]) -> String {
        let names: Vec<_> = axes.iter().map(|&axis| self.describe_monomial(&self.monomial(axis))).collect();
        format!("[{}]", names.join(", "))
    }

    fn describe_monomial(&self, monomial: &Monomial) -> String {
        let constant = (monomial.numerator != 1 || monomial.factors.is_empty()).then_some(monomial.numerator);
        let factors = monomial.factors.iter().map(|&symbol| self.describe_symbol(symbol));
        let product =
            constant.map(|c| c.to_string()).into_iter().chain(factors).collect::<Vec<_>>().join("*");
        if monomial.denominator == 1 { product } else { format!("{product}/{}", monomial.denominator) }
    }

    fn describe_symbol(&self, symbol: Symbol) -> String {
        let axis = Axis::Symbol(symbol);
        if self.bound(axis).is_some() {
            return self.example_length(axis).map_or("a run-time length".into(), |length| length.to_string());
        }
        let length = self.known.get(&(Op::Length(axis), Type::scalar(self.options.index_dtype)));
        let name = length.and_then(|&value| self.kernel.values[value].name.clone());
        name.unwrap_or_else(|| format!("tile{}", symbol.as_u32()))
    }
}
