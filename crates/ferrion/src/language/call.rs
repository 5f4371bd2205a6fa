//! Any of PyTorch's functions on blocks, by its name.

use super::Block;
use super::trace::{misuse, step};
use ferrion_ir::{Argument, DType};

/// A call of the function that PyTorch knows by this name, with PyTorch's parameters and defaults.
///
/// ```
/// use ferrion::{Call, Kernel, Tensor, View, tile};
///
/// let least_two = Kernel::new(|x: Tensor, out: Tensor| {
///     tile(x.size(0), |rows| {
///         let call = Call::new("topk").with(x.load((rows, ..))).with(2).keyword("largest", false);
///         let [values, _positions] = call.blocks();
///         out.store((rows, ..), values);
///     });
/// });
/// let mut out = [0.0f32; 2];
/// least_two.run((View::new(&[3.0f32, 1.0, 2.0], [1, 3])?, View::new_mut(&mut out, [1, 2])?))?;
/// assert_eq!(out, [1.0, 2.0]);
/// # Ok::<(), ferrion::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "`block` or `blocks` makes the call"]
pub struct Call<'a> {
    name: &'a str,
    positional: Vec<Argument<Block>>,
    keywords: Vec<(&'a str, Argument<Block>)>,
}

/// What a [`Call`] takes: a block, a number, a string, a dtype, or an array of those.
#[derive(Clone, Debug)]
pub struct Passed(Argument<Block>);

impl<T: Into<Block>> From<T> for Passed {
    fn from(value: T) -> Self {
        Passed(Argument::One(value.into()))
    }
}

impl From<&str> for Passed {
    fn from(text: &str) -> Self {
        Passed(Argument::Text(text.into()))
    }
}

impl From<DType> for Passed {
    fn from(dtype: DType) -> Self {
        dtype.name().into()
    }
}

impl<T: Into<Passed>, const N: usize> From<[T; N]> for Passed {
    fn from(items: [T; N]) -> Self {
        Passed(Argument::List(items.map(|item| item.into().0).into()))
    }
}

impl<'a> Call<'a> {
    /// A call with no arguments yet.
    pub fn new(name: &'a str) -> Self {
        Call { name, positional: Vec::new(), keywords: Vec::new() }
    }

    /// Adds the next positional argument.
    pub fn with(mut self, argument: impl Into<Passed>) -> Self {
        self.positional.push(argument.into().0);
        self
    }

    /// Adds an argument by its parameter's name.
    pub fn keyword(mut self, name: &'a str, argument: impl Into<Passed>) -> Self {
        self.keywords.push((name, argument.into().0));
        self
    }

    /// Calls a function that has one result.
    #[track_caller]
    pub fn block(self) -> Block {
        self.blocks::<1>()[0]
    }

    /// Calls a function that has `N` results.
    #[track_caller]
    pub fn blocks<const N: usize>(self) -> [Block; N] {
        let blocks = step(|trace| {
            let mut convert =
                |argument: &Argument<Block>| argument.try_map(&mut |&block| trace.operand(block));
            let positional = self.positional.iter().map(&mut convert).collect::<Result<Vec<_>, _>>()?;
            let keywords =
                self.keywords.iter().map(|(name, argument)| Ok((name.to_string(), convert(argument)?)));
            let keywords = keywords.collect::<ferrion_ir::Result<Vec<_>>>()?;
            let results = trace.builder()?.call(self.name, &positional, &keywords)?;
            let results = results
                .leaves()
                .into_iter()
                .map(|&result| trace.wrap(result))
                .collect::<Result<Vec<_>, _>>()?;
            let count = results.len();
            results.try_into().map_err(|_| misuse(format!("`{}` has {count} results, not {N}", self.name)))
        });
        blocks.unwrap_or([Block::or_lost(None); N])
    }
}
