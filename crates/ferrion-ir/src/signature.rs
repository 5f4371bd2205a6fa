//! What a launch passes in, and the facts about it that the code may rely on. Whoever launches a kernel
//! must check every fact stated here.

use crate::{Axis, DType, Error, Site};
use cranelift_entity::entity_impl;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tensor(u32);
entity_impl!(Tensor, "t");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scalar(u32);
entity_impl!(Scalar, "s");

/// An integer that the host knows at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    Const(i64),
    Param(Scalar),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorParam {
    /// The user's name for it: any text, so never pasted into code as it is.
    pub name: String,
    pub dtype: DType,
    pub sizes: Vec<Size>,
    /// In elements, never negative.
    pub strides: Vec<Size>,
    /// A power of two that divides the first element's address: 16, or else the element size.
    pub alignment: u32,
    /// Whether an element's offset may pass `i32::MAX`.
    pub wide: bool,
    /// Tensors whose memory may overlap have the same number here.
    pub alias_set: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScalarParam {
    pub name: String,
    /// `Bool`, `I32`, `I64`, `F32` or `F64`.
    pub dtype: DType,
    /// A power of two that divides the value; 1 when nothing is known.
    pub multiple_of: u32,
}

/// A fact about a sum of products of integer scalars, as whole numbers: that one tensor is as long as another, say.
/// Arguments for which it fails need another trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub terms: Vec<(i128, Vec<Scalar>)>,
    /// What divides the sum. Without it, the sum is at least 0.
    pub multiple_of: Option<u64>,
}

/// The block sizes at one site that keep the kernel's result right.
#[derive(Clone, Debug)]
pub struct TileRule {
    pub site: Site,
    pub legal: Vec<u64>,
    /// Whether Ferrion may choose a size itself. The symbol's bounds then admit only those that it may choose.
    pub is_automatic: bool,
    /// The least and the greatest size as the kernel declares them. They bound a size that the user states.
    pub declared: (u64, u64),
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// A tile loop: the step is the axis's length.
    Tile(Axis),
    /// A grid loop: any step but 0.
    Index(Size),
}

/// One dimension of the root loop. It has as many programs as Python's `range(begin, end, step)` has items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GridDim {
    pub begin: Size,
    pub end: Size,
    pub step: Step,
}

impl Size {
    pub fn constant(self) -> Option<i64> {
        match self {
            Size::Const(value) => Some(value),
            Size::Param(_) => None,
        }
    }

    /// The value at a launch. `scalars` holds each scalar parameter as [`crate::Number::bits`] gives it.
    #[inline]
    pub fn at_launch(self, scalars: &[u64]) -> i64 {
        match self {
            Size::Const(value) => value,
            Size::Param(scalar) => scalars[scalar.0 as usize] as i64,
        }
    }
}

impl Condition {
    /// `scalars` is as for [`Size::at_launch`].
    #[inline]
    pub fn holds(&self, scalars: &[u64]) -> bool {
        let times =
            |product: i128, &scalar| product.checked_mul(Size::Param(scalar).at_launch(scalars).into());
        let sum = (self.terms.iter()).try_fold(0i128, |sum, (factor, scalars)| {
            sum.checked_add(scalars.iter().try_fold(*factor, times)?)
        });
        sum.is_some_and(|sum| self.multiple_of.map_or(sum >= 0, |by| sum.checked_rem(by.into()) == Some(0)))
    }
}

impl GridDim {
    /// The step of a dimension of a specialised kernel.
    pub fn step_size(&self) -> Size {
        match self.step {
            Step::Tile(axis) => Size::Const(axis.fixed().expect("the kernel is specialised") as i64),
            Step::Index(step) => step,
        }
    }

    /// How many programs a dimension of a specialised kernel has at a launch.
    pub fn count(&self, scalars: &[u64]) -> u64 {
        let span = i128::from(self.end.at_launch(scalars)) - i128::from(self.begin.at_launch(scalars));
        let step = i128::from(self.step_size().at_launch(scalars));
        if step == 0 { 0 } else { ((span + step - step.signum()) / step).max(0) as u64 }
    }

    /// The same, when it does not depend on the launch.
    pub fn static_count(&self) -> Option<u64> {
        let sizes = [self.begin, self.end, self.step_size()];
        sizes.iter().all(|size| size.constant().is_some()).then(|| self.count(&[]))
    }
}
