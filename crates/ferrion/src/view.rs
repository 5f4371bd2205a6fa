//! Borrowed memory with a shape: what a call passes for a [`crate::Tensor`].

use ferrion_ir::{DType, Error, ErrorKind, Result};
use ferrion_runtime::{Device, TensorArgument};
use std::marker::PhantomData;

mod sealed {
    pub trait Sealed {}
}

/// A type that tensors can hold.
pub trait Element: Copy + sealed::Sealed {
    /// What kernels call it.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool = Bool, i8 = I8, i16 = I16, i32 = I32, i64 = I64, u8 = U8, u16 = U16, u32 = U32, u64 = U64);
elements!(half::f16 = F16, half::bf16 = BF16, f32 = F32, f64 = F64);

/// A tensor's memory, borrowed for `'a`. A kernel may write only to a view of a mutable borrow, and only if
/// it is passed by value or as `&mut`.
pub struct View<'a> {
    pub(crate) tensor: TensorArgument,
    pub(crate) is_mutable: bool,
    #[cfg(feature = "cudarc")]
    pub(crate) queue: Option<crate::cuda::Queue<'a>>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> View<'a> {
    /// `data` in row-major order. It is an error unless `sizes` multiply to its length.
    pub fn new<T: Element>(data: &'a [T], sizes: impl AsRef<[usize]>) -> Result<Self> {
        View::dense::<T>(data.as_ptr() as u64, data.len(), sizes.as_ref(), false)
    }

    /// As [`View::new`], for a tensor that the kernel may write.
    pub fn new_mut<T: Element>(data: &'a mut [T], sizes: impl AsRef<[usize]>) -> Result<Self> {
        View::dense::<T>(data.as_mut_ptr() as u64, data.len(), sizes.as_ref(), true)
    }

    /// The same memory with two dimensions exchanged.
    pub fn transpose(mut self, one: usize, other: usize) -> Result<Self> {
        let rank = self.tensor.sizes.len();
        if one.max(other) >= rank {
            let cause = format!("a view of rank {rank} has no dimension {}", one.max(other));
            return Err(Error::new(ErrorKind::RankMismatch, cause));
        }
        self.tensor.sizes.swap(one, other);
        self.tensor.strides.swap(one, other);
        Ok(self)
    }

    pub(crate) fn dense<T: Element>(
        address: u64,
        length: usize,
        sizes: &[usize],
        is_mutable: bool,
    ) -> Result<Self> {
        let mut strides = smallvec::smallvec![0; sizes.len()];
        let mut elements = Some(1i64);
        for (stride, &size) in strides.iter_mut().zip(sizes).rev() {
            *stride = elements.unwrap_or(0);
            elements = elements.zip(i64::try_from(size).ok()).and_then(|(all, size)| all.checked_mul(size));
        }
        if elements != Some(length as i64) {
            let cause = format!("{length} elements cannot have the sizes {sizes:?}");
            return Err(Error::new(ErrorKind::ShapeMismatch, cause));
        }
        let sizes = sizes.iter().map(|&size| size as i64).collect();
        let tensor = TensorArgument { address, device: Device::Cpu, dtype: T::DTYPE, sizes, strides };
        Ok(View::of(tensor, is_mutable))
    }

    pub(crate) fn of(tensor: TensorArgument, is_mutable: bool) -> Self {
        View {
            tensor,
            is_mutable,
            #[cfg(feature = "cudarc")]
            queue: None,
            borrow: PhantomData,
        }
    }

    #[cfg(feature = "ndarray")]
    pub(crate) fn strided<T: Element>(
        first: *const T,
        sizes: &[usize],
        strides: &[isize],
        is_mutable: bool,
    ) -> Result<Self> {
        if sizes.iter().zip(strides).any(|(&size, &stride)| stride < 0 && size > 1) {
            return Err(Error::new(ErrorKind::Unsupported, "an array has a negative stride")
                .remedy("Copy it first, with `as_standard_layout`."));
        }
        let tensor = TensorArgument {
            address: first as u64,
            device: Device::Cpu,
            dtype: T::DTYPE,
            sizes: sizes.iter().map(|&size| size as i64).collect(),
            strides: strides.iter().map(|&stride| stride.max(0) as i64).collect(),
        };
        Ok(View::of(tensor, is_mutable))
    }
}
