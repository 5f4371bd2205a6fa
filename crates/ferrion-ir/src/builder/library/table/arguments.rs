//! From a call's arguments to the types of a formula's parameters, and from its results back.

use super::Array;
use crate::builder::core::lane::Lender;
use crate::builder::{Function, Operand};
use crate::{Argument, DType, ErrorKind, Result};

/// One integer or several.
pub(super) type Dims = Vec<i64>;
/// One length or several.
pub(super) type Shape = Vec<Operand>;
pub(super) struct Ignored;

/// A constant beyond this is no dimension or length of a block. It is cut, so that products of two cannot
/// overflow.
const FAR: f64 = (1u64 << 31) as f64;

/// The arguments that the formula has not taken yet.
pub(super) struct Call<'a> {
    name: &'static str,
    rest: std::slice::Iter<'a, Argument<Operand>>,
    /// Any array, to reach the builder with.
    anchor: Array<'a>,
}

impl<'a> Call<'a> {
    pub fn new(name: &'static str, arguments: &'a [Argument<Operand>], lender: &'a dyn Lender) -> Self {
        Call { name, rest: arguments.iter(), anchor: Array::new(lender) }
    }

    pub fn take<T: Parameter<'a>>(&mut self, parameter: &str) -> Result<T> {
        let argument = self.rest.next().unwrap_or(&Argument::None);
        T::read(argument, self.anchor).ok_or_else(|| {
            let cause = format!("`{}` needs {} as its `{parameter}`", self.name, T::WANTED);
            self.anchor.with(|b| b.error(ErrorKind::TypeInference, cause, ""))
        })
    }

    /// Calls the elementwise function of this name.
    pub fn apply(&mut self) -> Result<Argument<Operand>> {
        let function = Function::from_name(self.name).expect("the entry was made from the function");
        let operands =
            ["input", "other"][..function.arity()].iter().map(|name| Ok(self.take::<Array>(name)?.operand));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.anchor.with(|b| b.apply(function, &operands)).map(Argument::One)
    }
}

pub(super) trait Parameter<'a>: Sized {
    const WANTED: &'static str;
    fn read(argument: &'a Argument<Operand>, anchor: Array<'a>) -> Option<Self>;
}

macro_rules! parameters {
    ($($type:ty, $wanted:literal, |$given:pat_param, $anchor:pat_param| $read:expr;)*) => {$(
        impl<'a> Parameter<'a> for $type {
            const WANTED: &'static str = $wanted;
            fn read($given: &'a Argument<Operand>, $anchor: Array<'a>) -> Option<Self> {
                $read
            }
        }
    )*};
}

parameters! {
    Array<'a>, "a block or a number", |given, anchor| {
        if let &Argument::One(operand) = given { Some(anchor.like(operand)) } else { None }
    };
    f64, "a number", |given, anchor| {
        anchor.like(Array::read(given, anchor).filter(|given| !given.is_block())?.constant()).number()
    };
    i64, "an integer", |given, anchor| {
        let is_float = Array::read(given, anchor)?.dtype().is_float();
        f64::read(given, anchor).filter(|_| !is_float).map(|value| value.clamp(-FAR, FAR) as i64)
    };
    bool, "a bool", |given, anchor| Some(Option::<f64>::read(given, anchor)?.is_some_and(|flag| flag != 0.0));
    &'a str, "a string", |given, _| if let Argument::Text(text) = given { Some(text) } else { None };
    DType, "a dtype", |given, anchor| DType::from_name(Parameter::read(given, anchor)?);
    Ignored, "anything", |_, _| Some(Ignored);
    Dims, "integers", |given, anchor| flattened(given, anchor);
    Shape, "lengths", |given, anchor| flattened(given, anchor);
    Operand, "a length", |given, anchor| Array::read(given, anchor).map(Operand::from);
    Vec<Array<'a>>, "a block", |given, anchor| flattened(given, anchor).filter(|list| !list.is_empty());
}

fn flattened<'a, T: Parameter<'a>>(argument: &'a Argument<Operand>, anchor: Array<'a>) -> Option<Vec<T>> {
    Some(match argument {
        Argument::None => Vec::new(),
        Argument::List(items) => items
            .iter()
            .map(|item| flattened(item, anchor))
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect(),
        one => vec![T::read(one, anchor)?],
    })
}

impl<'a, T: Parameter<'a>> Parameter<'a> for Option<T> {
    const WANTED: &'static str = T::WANTED;
    fn read(argument: &'a Argument<Operand>, anchor: Array<'a>) -> Option<Self> {
        if *argument == Argument::None { Some(None) } else { T::read(argument, anchor).map(Some) }
    }
}

impl<T: Into<Operand>> From<T> for Argument<Operand> {
    fn from(one: T) -> Self {
        Argument::One(one.into())
    }
}

impl From<&str> for Argument<Operand> {
    fn from(text: &str) -> Self {
        Argument::Text(text.into())
    }
}

impl<T: Into<Operand>> From<Vec<T>> for Argument<Operand> {
    fn from(items: Vec<T>) -> Self {
        Argument::List(items.into_iter().map(Argument::from).collect())
    }
}

impl<T: Into<Operand>, const N: usize> From<[T; N]> for Argument<Operand> {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}
