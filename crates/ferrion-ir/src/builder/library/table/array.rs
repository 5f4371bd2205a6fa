//! What the table's formulas compute with. An [`Array`] is a block or a number, and follows the language's
//! rules.
//!
//! Its methods return no `Result`. The builder keeps the first fault, later steps give their receiver back,
//! and the call fails at its end. So a formula must not panic, whatever ranks it meets.

use crate::builder::core::lane::Lender;
use crate::builder::rules::masks::Mask;
use crate::builder::{Along, Block, Builder, Function as F, Index, Operand, Reduction};
use crate::{DType, ErrorKind, Result};
use std::ops;

#[derive(Clone, Copy)]
pub(super) struct Array<'a> {
    lender: &'a dyn Lender,
    pub operand: Operand,
}

macro_rules! operands {
    ($($type:ty: |$value:ident| $operand:expr;)*) => {$(
        impl From<$type> for Operand {
            fn from($value: $type) -> Self {
                $operand
            }
        }
    )*};
}

operands! {
    Array<'_>: |array| array.operand;
    bool: |value| Operand::Bool(value);
    i64: |value| Operand::Int(value.into());
    f64: |value| Operand::Float(value);
}

/// Steps and faults.
impl<'a> Array<'a> {
    pub fn new(lender: &'a dyn Lender) -> Self {
        Array { lender, operand: Operand::Int(0) }
    }

    pub fn like(self, operand: impl Into<Operand>) -> Self {
        Array { operand: operand.into(), ..self }
    }

    pub fn with<T>(self, question: impl FnOnce(&mut Builder) -> T) -> T {
        self.lender.ask(question)
    }

    /// Takes a step, unless one has failed.
    pub fn attempt<T>(self, step: impl FnOnce(&mut Builder) -> Result<T>) -> Option<T> {
        self.with(|b| b.check().and_then(|()| step(b)).map_err(|error| b.fault = Some(error)).ok())
    }

    pub fn build<T: Into<Operand>>(self, step: impl FnOnce(&mut Builder) -> Result<T>) -> Self {
        self.attempt(step).map_or(self, |made| self.like(made))
    }

    pub fn map(self, step: impl FnOnce(&mut Builder, Block) -> Result<Block>) -> Self {
        let block = self.block();
        self.build(|b| step(b, block))
    }

    pub fn pair(self, step: impl FnOnce(&mut Builder, Block) -> Result<[Block; 2]>) -> [Self; 2] {
        let block = self.block();
        self.attempt(|b| step(b, block)).map_or([self; 2], |blocks| blocks.map(|block| self.like(block)))
    }

    pub fn refuse(self, kind: ErrorKind, cause: impl Into<String>, remedy: &str) -> Self {
        self.with(|b| b.fail(kind, cause.into(), remedy));
        self
    }

    /// Refuses a call as PyTorch would, unless it `is_right`.
    pub fn require(self, is_right: bool, cause: &str) -> Self {
        if is_right { self } else { self.refuse(ErrorKind::TorchOpTracing, cause, "") }
    }

    /// What the value of a keyword stands for.
    pub fn choose<T: Copy>(self, keyword: &str, given: &str, options: &[(&str, T)]) -> T {
        options.iter().find(|(name, _)| *name == given).map(|&(_, meaning)| meaning).unwrap_or_else(|| {
            let names: Vec<_> = options.iter().map(|(name, _)| name).collect();
            self.require(false, &format!("`{keyword}` must be one of {names:?}, not {given:?}"));
            options[0].1
        })
    }

    /// A loop whose length the user chose, which ends at the first fault.
    pub fn steps(self, range: ops::Range<i64>) -> impl Iterator<Item = i64> + 'a {
        range.take_while(move |_| self.with(|b| b.fault.is_none()))
    }
}

/// Questions.
impl Array<'_> {
    pub fn block(self) -> Block {
        self.with(|b| b.as_block(self.operand))
    }

    pub fn is_block(self) -> bool {
        self.operand.block().is_some()
    }

    pub fn dtype(self) -> DType {
        self.with(|b| b.default_dtype(self.operand))
    }

    /// The dtype of a float function of it.
    pub fn float_dtype(self) -> DType {
        if self.dtype().is_float() { self.dtype() } else { self.like(0.0).dtype() }
    }

    pub fn rank(self) -> i64 {
        self.with(|b| b.rank(self.operand)) as i64
    }

    /// A dimension, counted from the start.
    pub fn dim(self, dim: i64) -> i64 {
        self.attempt(|b| b.dim(dim, b.rank(self.operand))).unwrap_or(0) as i64
    }

    fn about_dim<T: Into<Operand>>(
        self,
        dim: i64,
        question: impl FnOnce(&mut Builder, Block, usize) -> T,
    ) -> Self {
        let (block, dim) = (self.block(), self.dim(dim) as usize);
        self.like(1).build(|b| Ok(question(b, block, dim)))
    }

    /// The length of a dimension, as it stands in a shape.
    pub fn size(self, dim: i64) -> Self {
        self.about_dim(dim, |b, block, dim| b.length(b.axes_of(block.value)[dim]))
    }

    /// The length that PyTorch would see: in a short tile, that of the valid lanes.
    pub fn count(self, dim: i64) -> Self {
        self.about_dim(dim, Builder::valid_extent)
    }

    /// `0, 1, 2, ...` along a dimension, with length 1 in the others.
    pub fn positions(self, dim: i64) -> Self {
        let iota =
            |b: &mut Builder, block: Block, dim| b.iota(b.options.index_dtype, b.axes_of(block.value)[dim]);
        self.about_dim(dim, |b, block, dim| Block::from(iota(b, block, dim)))
            .laid_along(self.dim(dim), self.rank())
    }

    pub fn shape(self) -> Vec<Operand> {
        self.with(|b| b.shape(self.operand))
    }

    /// The number, which is compiled in.
    pub fn constant(self) -> Operand {
        self.with(|b| b.specialize(self.operand)).unwrap_or_else(|| {
            let cause = "this number is not known until the kernel runs, but it is used as a constant";
            let remedy = "Use `torch` functions on it, and put `if` and `range` in the kernel's own body.";
            self.refuse(ErrorKind::NotAllowedOnDevice, cause, remedy);
            Operand::Int(1)
        })
    }

    /// The number, if it is a constant already.
    pub fn number(self) -> Option<f64> {
        match self.operand {
            Operand::Bool(value) => Some(value.into()),
            Operand::Int(value) => Some(value as f64),
            Operand::Float(value) => Some(value),
            _ => None,
        }
    }

    /// The length of a dimension, which is compiled in.
    pub fn length(self, dim: i64) -> i64 {
        self.like(self.size(dim).constant()).number().unwrap_or(1.0) as i64
    }

    /// Whether this condition holds in the traced call. Nothing is compiled in.
    pub fn is_seen(self) -> bool {
        self.with(|b| b.example(self.operand)) == Some(Operand::Bool(true))
    }
}

macro_rules! elementwise {
    ($($name:ident($($operand:ident),*) $function:ident)*) => {$(
        pub fn $name(self, $($operand: impl Into<Operand>),*) -> Self {
            self.apply(F::$function, [$(self.like($operand)),*])
        }
    )*};
}

/// The short forms of what most formulas need.
impl Array<'_> {
    pub fn apply<const N: usize>(self, function: F, others: [Self; N]) -> Self {
        let operands: Vec<_> = std::iter::once(self).chain(others).map(Operand::from).collect();
        self.build(|b| b.apply(function, &operands))
    }

    elementwise! {
        abs() Abs  exp() Exp  log() Log  sqrt() Sqrt  rsqrt() Rsqrt  relu() Relu  is_nan() IsNan
        eq(b) Eq  ne(b) Ne  lt(b) Lt  le(b) Le  gt(b) Gt  ge(b) Ge
        at_least(b) Maximum  at_most(b) Minimum  power(b) Pow  floor_divide(b) FloorDivide
    }

    pub fn to(self, dtype: impl Into<Option<DType>>) -> Self {
        let dtype = dtype.into().unwrap_or_else(|| self.dtype());
        self.build(|b| Ok(b.to(self.operand, dtype)))
    }

    /// In the dtype that float functions compute in.
    pub fn widened(self) -> Self {
        self.map(|b, block| Ok(b.as_wide_float(block).0))
    }

    /// `on_true` where this holds, else `on_false`.
    pub fn then(self, on_true: impl Into<Operand>, on_false: impl Into<Operand>) -> Self {
        self.map(|b, condition| {
            b.select(condition.into(), on_true.into(), on_false.into()).map(|made| b.as_block(made))
        })
    }

    pub fn reduce(self, kind: Reduction, dims: &[i64], keep: bool) -> Self {
        self.map(|b, block| b.reduce(kind, block, Along { dims, keep }, None))
    }

    /// The sum along one dimension.
    pub fn total(self, dim: i64) -> Self {
        self.reduce(Reduction::Sum, &[dim], false)
    }

    /// The integers from this one up to `stop`, in the index dtype.
    pub fn up_to(self, stop: impl Into<Operand>) -> Self {
        self.build(|b| b.arange(self.operand, stop.into(), Operand::Int(1), None))
    }

    /// A vector as dimension `dim` of `rank`, with length 1 in the others.
    pub fn laid_along(self, dim: i64, rank: i64) -> Self {
        (0..rank).filter(|&other| other != dim).fold(self, Array::unsqueeze)
    }

    /// With leading dimensions of length 1.
    pub fn with_rank(self, rank: i64) -> Self {
        self.steps(self.rank()..rank).fold(self.to(None), |block, _| block.unsqueeze(0))
    }

    /// `self[:, ..., index]`, with `index` at `dim`.
    pub fn subscript(self, dim: i64, index: Index) -> Self {
        let subscript = [vec![Index::ALL; self.dim(dim) as usize], vec![index]].concat();
        self.map(|b, block| b.subscript(block, &subscript))
    }

    pub fn slice(self, dim: i64, start: Option<i64>, stop: Option<i64>) -> Self {
        self.subscript(
            dim,
            Index::Slice { start: start.map(Operand::from), stop: stop.map(Operand::from), step: None },
        )
    }

    /// The user's index into `length` elements. A lane that is out of range raises, if it is used.
    pub fn checked(self, length: Self, function: &str) -> Self {
        self.map(|b, index| {
            let index = b.index_block(index.into(), length.operand)?;
            b.checked_position(index, length.operand, function)
        })
    }

    /// As a subscript by `positions` at `dim`, which are our own and need no check.
    pub fn lanes_at(self, dim: i64, positions: Self) -> Self {
        let (dim, positions) = (self.dim(dim) as usize, positions.block());
        self.map(|b, block| b.take(block, dim, positions))
    }

    /// As `gather`, for positions that need no check.
    pub fn pick(self, dim: i64, positions: Self) -> Self {
        let positions = positions.block();
        self.map(|b, block| b.gather(block, dim, positions))
    }

    /// This block, whose lanes are invalid wherever `condition` is false or invalid.
    pub fn valid_where(self, condition: Self) -> Self {
        let condition = condition.block();
        self.map(|b, block| {
            let both = b.broadcast(&[block, condition])?;
            let masks =
                [b.padding(both[0]), b.padding(both[1]), vec![Mask::whole(both[1].value, b.rank(both[0]))]];
            Ok(b.padded(both[0].value, masks.concat()))
        })
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),*) => {$(
        impl<T: Into<Operand>> ops::$trait<T> for Array<'_> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.apply(F::$function, [self.like(other)])
            }
        }

        impl<'a> ops::$trait<Array<'a>> for f64 {
            type Output = Array<'a>;
            fn $method(self, array: Array<'a>) -> Array<'a> {
                array.like(self).apply(F::$function, [array])
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Remainder, BitAnd bitand BitwiseAnd,
    BitOr bitor BitwiseOr, Shl shl LeftShift, Shr shr RightShift);

impl ops::Neg for Array<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(F::Neg, [])
    }
}

impl ops::Not for Array<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.apply(F::BitwiseNot, [])
    }
}
