//! Reads plain tensors through the functions that `ferrion._libtorch` has found in PyTorch's libraries.

use pyo3::ffi;
use pyo3::prelude::*;
use std::collections::HashMap;
use std::ffi::c_void;

/// An `at::Tensor`, which is one pointer to its `TensorImpl`.
type Handle = *const *const u8;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

#[derive(FromPyObject)]
pub struct Found {
    functions: HashMap<String, usize>,
    tensor_offset: usize,
    keys_offset: usize,
    plain_keys: u64,
    versioned_key: u64,
    tracer_keys: [u16; 4],
}

pub struct Libtorch {
    data_ptr: Getter<usize>,
    dim: Getter<i64>,
    sizes: Getter<*const i64>,
    strides: Getter<*const i64>,
    dtype: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    storage_size: Getter<i64>,
    storage_offset: Getter<i64>,
    requires_grad: unsafe extern "C" fn(*const u8) -> bool,
    bump_version: unsafe extern "C" fn(Handle),
    is_included: unsafe extern "C" fn(u16) -> bool,
    has_function_mode: unsafe extern "C" fn() -> bool,
    empty_strided: unsafe extern "C" fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> i32,
    wrap: unsafe extern "C" fn(Handle) -> *mut ffi::PyObject,
    delete: unsafe extern "C" fn(Handle) -> i32,
    found: Found,
}

/// A dense tensor on the CPU or a GPU, for which none of the functions can fail. It must not be kept while
/// Python code runs.
#[derive(Clone, Copy)]
pub struct Plain<'a> {
    library: &'a Libtorch,
    handle: Handle,
    keys: u64,
}

impl Libtorch {
    pub fn new(found: Found) -> Libtorch {
        macro_rules! with {
            ($($name:ident)*) => {
                Libtorch {
                    // SAFETY: each symbol has the signature that its field states.
                    $($name: unsafe { function(found.functions[stringify!($name)]) },)*
                    found,
                }
            };
        }
        with!(data_ptr dim sizes strides dtype device_type device_index storage_size storage_offset requires_grad
            bump_version is_included has_function_mode empty_strided wrap delete)
    }

    /// # Safety
    /// `tensor` must be an instance of `torch.Tensor`.
    #[inline]
    pub unsafe fn plain<'a>(&'a self, tensor: &'a Bound<'_, PyAny>) -> Option<Plain<'a>> {
        // SAFETY: these are the offsets at which every tensor has the two.
        let (handle, keys) = unsafe {
            let handle: Handle = tensor.as_ptr().byte_add(self.found.tensor_offset).cast();
            (handle, *(*handle).add(self.found.keys_offset).cast::<u64>())
        };
        (keys != 0 && keys & !self.found.plain_keys == 0).then_some(Plain { library: self, handle, keys })
    }

    #[inline]
    pub fn is_traced(&self) -> bool {
        // SAFETY: it reads this thread's own state.
        self.found.tracer_keys.iter().any(|&key| unsafe { (self.is_included)(key) })
    }
}

/// # Safety
/// `F` must be the type of the function at `address`.
unsafe fn function<F>(address: usize) -> F {
    // SAFETY: a function pointer is an address.
    unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<c_void>(address)) }
}

impl<'a> Plain<'a> {
    #[inline]
    fn get<T>(self, getter: Getter<T>, mut value: T) -> T {
        // SAFETY: the tensor is alive, and the getter writes one `T`.
        unsafe { getter(self.handle, &raw mut value) };
        value
    }

    #[inline]
    fn numbers(self, getter: Getter<*const i64>, rank: usize) -> &'a [i64] {
        match self.get(getter, std::ptr::null()) {
            first if first.is_null() => &[],
            // SAFETY: the array has one entry per dimension, and stays as it is until Python code runs.
            first => unsafe { std::slice::from_raw_parts(first, rank) },
        }
    }

    #[inline]
    pub fn sizes_and_strides(self) -> (&'a [i64], &'a [i64]) {
        let rank = self.get(self.library.dim, 0) as usize;
        (self.numbers(self.library.sizes, rank), self.numbers(self.library.strides, rank))
    }

    /// Its `c10::ScalarType`.
    #[inline]
    pub fn dtype(self) -> i32 {
        self.get(self.library.dtype, -1)
    }

    /// `None` for the CPU, whose `c10::DeviceType` is 0.
    #[inline]
    pub fn gpu(self) -> Option<u32> {
        (self.get(self.library.device_type, 0) != 0).then(|| self.get(self.library.device_index, 0) as u32)
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.get(self.library.data_ptr, 0) as u64
    }

    /// The bytes of its storage, and the elements of that which come before it.
    #[inline]
    pub fn storage(self) -> (u64, u64) {
        (self.get(self.library.storage_size, 0) as u64, self.get(self.library.storage_offset, 0) as u64)
    }

    /// A new tensor of its dtype, device, sizes and strides, unless a mode would want to see it made.
    #[inline]
    pub fn allocate_like(self, py: Python<'_>) -> Option<Bound<'_, PyAny>> {
        let (library, (sizes, strides)) = (self.library, self.sizes_and_strides());
        let (device, index) = (self.get(library.device_type, 0), self.get(library.device_index, 0));
        let (rank, mut made) = (sizes.len() as i64, std::ptr::null());
        // SAFETY: the first call reads this thread's state. The second reads `rank` sizes and strides, and gives a
        // tensor that is ours to delete once Python has its own reference.
        unsafe {
            (!(library.has_function_mode)() && !library.is_traced()).then_some(())?;
            let (sizes, strides) = (sizes.as_ptr(), strides.as_ptr());
            let status =
                (library.empty_strided)(rank, sizes, strides, self.dtype(), device, index, &raw mut made);
            (status == 0).then_some(())?;
            let object = (library.wrap)(made);
            (library.delete)(made);
            Bound::from_owned_ptr_or_err(py, object).ok()
        }
    }

    #[inline]
    pub fn requires_grad(self) -> bool {
        // SAFETY: the tensor is alive.
        unsafe { (self.library.requires_grad)(*self.handle) }
    }

    #[inline]
    pub fn bump_version(self) {
        if self.keys & self.library.found.versioned_key != 0 {
            // SAFETY: the tensor is alive, and has a version counter.
            unsafe { (self.library.bump_version)(self.handle) }
        }
    }
}
