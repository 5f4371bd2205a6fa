//! Ties the parameters of a kernel's function to the values that a call passes for them.

use crate::{Block, Element, Tensor, View};
use ferrion_ir::{DType, Error, ErrorKind, Number, Result};
use ferrion_runtime::TensorArgument;
use smallvec::SmallVec;

/// A call's arguments. Only this crate can name it, which seals the traits below.
#[derive(Default)]
pub struct Call<'a> {
    pub(crate) tensors: SmallVec<[TensorArgument; 6]>,
    pub(crate) are_mutable: SmallVec<[bool; 6]>,
    pub(crate) numbers: SmallVec<[Number; 6]>,
    #[cfg(feature = "cudarc")]
    pub(crate) queues: crate::cuda::Queues<'a>,
    borrow: std::marker::PhantomData<&'a mut [u8]>,
}

/// The gradients of a call's tensors.
pub struct Given<'a> {
    pub(crate) call: Call<'a>,
    /// For each tensor, where `call` has its gradient.
    pub(crate) places: Vec<Option<usize>>,
}

impl<'a> Call<'a> {
    #[inline]
    pub(crate) fn of<P>(arguments: impl Arguments<'a, P>) -> Result<Self> {
        let mut call = Call::default();
        arguments.add_to(&mut call)?;
        Ok(call)
    }

    /// A call on the same stream, with tensors that may all be written.
    pub(crate) fn with(
        &self,
        tensors: impl IntoIterator<Item = TensorArgument>,
        numbers: impl IntoIterator<Item = Number>,
    ) -> Self {
        let mut call = Call {
            tensors: tensors.into_iter().collect(),
            numbers: numbers.into_iter().collect(),
            ..Call::default()
        };
        call.are_mutable.resize(call.tensors.len(), true);
        #[cfg(feature = "cudarc")]
        {
            call.queues.stream = self.queues.stream;
        }
        call
    }

    #[inline]
    fn borrow(&mut self, view: &View<'a>, may_write: bool) -> Result<()> {
        if self.tensors.first().is_some_and(|first| first.device != view.tensor.device) {
            return Err(Error::new(ErrorKind::DeviceMismatch, "the tensors are not all on one device"));
        }
        self.tensors.push(view.tensor.clone());
        self.are_mutable.push(view.is_mutable && may_write);
        #[cfg(feature = "cudarc")]
        self.queues.join(&view.queue)?;
        Ok(())
    }
}

/// How many parameters of each kind have been handed out.
#[derive(Default)]
pub struct Counts {
    tensors: usize,
    numbers: usize,
}

/// What a kernel's function can take: a [`Tensor`], or a [`Block`] for a number that is read at run time.
pub trait Parameter {
    #[doc(hidden)]
    fn next(counts: &mut Counts) -> Self;
}

impl Parameter for Tensor {
    fn next(counts: &mut Counts) -> Self {
        counts.tensors += 1;
        Tensor::parameter(counts.tensors - 1)
    }
}

impl Parameter for Block {
    fn next(counts: &mut Counts) -> Self {
        counts.numbers += 1;
        Block::parameter(counts.numbers - 1)
    }
}

/// A function whose parameters are the tuple `P`, of up to 12 [`Parameter`]s.
pub trait Signature<P>: Send + Sync + 'static {
    #[doc(hidden)]
    fn trace(&self, counts: &mut Counts);
}

/// What a call can pass for a parameter of type `P`.
pub trait Argument<'a, P> {
    #[doc(hidden)]
    fn add_to(self, call: &mut Call<'a>) -> Result<()>;
}

/// A tuple with an [`Argument`] for each parameter in `P`.
pub trait Arguments<'a, P> {
    #[doc(hidden)]
    fn add_to(self, call: &mut Call<'a>) -> Result<()>;
}

/// What [`crate::Kernel::gradient`] takes for a parameter of type `P`: `()`, or a tensor for a [`Tensor`].
pub trait Gradient<'a, P> {
    #[doc(hidden)]
    fn add_to(self, given: &mut Given<'a>) -> Result<()>;
}

/// A tuple with a [`Gradient`] for each parameter in `P`.
pub trait Gradients<'a, P> {
    #[doc(hidden)]
    fn add_to(self, given: &mut Given<'a>) -> Result<()>;
}

impl<'a, A: Argument<'a, Tensor>> Gradient<'a, Tensor> for A {
    fn add_to(self, given: &mut Given<'a>) -> Result<()> {
        given.places.push(Some(given.call.tensors.len()));
        Argument::add_to(self, &mut given.call)
    }
}

impl<'a> Gradient<'a, Tensor> for () {
    fn add_to(self, given: &mut Given<'a>) -> Result<()> {
        given.places.push(None);
        Ok(())
    }
}

impl<'a> Gradient<'a, Block> for () {
    fn add_to(self, _given: &mut Given<'a>) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuples {
    () => {};
    ($($parameter:ident $argument:ident $value:ident),+) => {
        impl<F: Fn($($parameter),+) + Send + Sync + 'static, $($parameter: Parameter),+> Signature<($($parameter,)+)> for F {
            fn trace(&self, counts: &mut Counts) {
                self($($parameter::next(counts)),+)
            }
        }

        impl<'a, $($parameter, $argument: Argument<'a, $parameter>),+> Arguments<'a, ($($parameter,)+)> for ($($argument,)+) {
            #[inline]
            fn add_to(self, call: &mut Call<'a>) -> Result<()> {
                let ($($value,)+) = self;
                $($value.add_to(call)?;)+
                Ok(())
            }
        }

        impl<'a, $($parameter, $argument: Gradient<'a, $parameter>),+> Gradients<'a, ($($parameter,)+)> for ($($argument,)+) {
            fn add_to(self, given: &mut Given<'a>) -> Result<()> {
                let ($($value,)+) = self;
                $($value.add_to(given)?;)+
                Ok(())
            }
        }

        tuples!(@rest $($parameter $argument $value),+);
    };
    (@rest $a:ident $b:ident $c:ident $(, $parameter:ident $argument:ident $value:ident)*) => {
        tuples!($($parameter $argument $value),*);
    };
}

tuples!(P0 A0 a, P1 A1 b, P2 A2 c, P3 A3 d, P4 A4 e, P5 A5 f, P6 A6 g, P7 A7 h, P8 A8 i, P9 A9 j, P10 A10 k, P11 A11 l);

impl<'a> Argument<'a, Tensor> for View<'a> {
    fn add_to(self, call: &mut Call<'a>) -> Result<()> {
        call.borrow(&self, true)?;
        #[cfg(feature = "cudarc")]
        call.queues.hold(self.queue);
        Ok(())
    }
}

impl<'a, 'v: 'a> Argument<'a, Tensor> for &'a View<'v> {
    fn add_to(self, call: &mut Call<'a>) -> Result<()> {
        call.borrow(self, false)
    }
}

impl<'a, 'v: 'a> Argument<'a, Tensor> for &'a mut View<'v> {
    fn add_to(self, call: &mut Call<'a>) -> Result<()> {
        call.borrow(self, true)
    }
}

macro_rules! sequences {
    ($($type:ty $(where $length:ident)?),*) => {$(
        impl<'a, T: Element $(, const $length: usize)?> Argument<'a, Tensor> for &'a $type {
            fn add_to(self, call: &mut Call<'a>) -> Result<()> {
                Argument::add_to(View::new(self, [self.len()])?, call)
            }
        }

        impl<'a, T: Element $(, const $length: usize)?> Argument<'a, Tensor> for &'a mut $type {
            fn add_to(self, call: &mut Call<'a>) -> Result<()> {
                let length = self.len();
                Argument::add_to(View::new_mut(self, [length])?, call)
            }
        }
    )*};
}

sequences!([T], Vec<T>, [T; N] where N);

#[cfg(feature = "ndarray")]
mod arrays {
    use super::*;
    use ndarray::{ArrayBase, Data, DataMut, Dimension};

    impl<'a, T: Element, S: Data<Elem = T>, D: Dimension> Argument<'a, Tensor> for &'a ArrayBase<S, D, T> {
        fn add_to(self, call: &mut Call<'a>) -> Result<()> {
            Argument::add_to(View::strided(self.as_ptr(), self.shape(), self.strides(), false)?, call)
        }
    }

    impl<'a, T: Element, S: DataMut<Elem = T>, D: Dimension> Argument<'a, Tensor> for &'a mut ArrayBase<S, D, T> {
        fn add_to(self, call: &mut Call<'a>) -> Result<()> {
            // This unshares the array, which may change its strides.
            let first = self.as_mut_ptr();
            Argument::add_to(View::strided(first, self.shape(), self.strides(), true)?, call)
        }
    }
}

macro_rules! numbers {
    ($($type:ty: |$value:ident| $number:expr;)*) => {$(
        impl<'a> Argument<'a, Block> for $type {
            fn add_to(self, call: &mut Call<'a>) -> Result<()> {
                let $value = self;
                call.numbers.push($number);
                Ok(())
            }
        }
    )*};
}

numbers! {
    bool: |value| Number::from_bool(value);
    i32: |value| Number::from_int(DType::I64, value.into());
    i64: |value| Number::from_int(DType::I64, value.into());
    usize: |value| Number::from_int(DType::I64, value as i128);
    f32: |value| Number::from_float(DType::F64, value.into());
    f64: |value| Number::from_float(DType::F64, value);
}
