//! What a launch needs from PyTorch, asked in the cheapest way that the installed version offers.

use ferrion_ir::DType;
use ferrion_runtime::cuda::Stream;
use ferrion_runtime::{Device, TensorArgument};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyType};
use pyo3::{ffi, intern};
use smallvec::SmallVec;
use std::ffi::{c_int, c_void};

const DL_CPU: i32 = 1;
const DL_CUDA: i32 = 2;

/// Each dtype with PyTorch's name for it and DLPack's type code. Packed formats count as bytes.
const DTYPES: [(DType, &str, u8); 17] = [
    (DType::F32, "float32", 2),
    (DType::BF16, "bfloat16", 4),
    (DType::F16, "float16", 2),
    (DType::I64, "int64", 0),
    (DType::I32, "int32", 0),
    (DType::Bool, "bool", 6),
    (DType::I8, "int8", 0),
    (DType::U8, "uint8", 1),
    (DType::F8E4M3, "float8_e4m3fn", 10),
    (DType::F8E5M2, "float8_e5m2", 12),
    (DType::F64, "float64", 2),
    (DType::I16, "int16", 0),
    (DType::U16, "uint16", 1),
    (DType::U32, "uint32", 1),
    (DType::U64, "uint64", 1),
    (DType::U8, "float8_e8m0fnu", 14),
    (DType::U8, "float4_e2m1fn_x2", 17),
];

/// `DLTensor` of `dlpack.h`.
#[repr(C)]
struct DlTensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type View = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

/// `DLPackExchangeAPI` of `dlpack.h`, major version 1.
#[repr(C)]
#[derive(Clone, Copy)]
struct Exchange {
    major: u32,
    minor: u32,
    unused: [usize; 4],
    view: Option<View>,
    current_stream: Option<unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int>,
}

pub struct Torch {
    tensor: Py<PyType>,
    dtype_and_device: [Py<PyAny>; 2],
    /// The classes whose instances are all made at import, and never freed.
    constants: Vec<Py<PyAny>>,
    exchange: Option<Exchange>,
    dtypes: Vec<(DType, Py<PyAny>)>,
    thread_count: Py<PyAny>,
    internals: Py<PyAny>,
    increment_version: Py<PyAny>,
    /// The globals of `torch.autograd.profiler`.
    profiler: Py<PyDict>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let tensor = torch.getattr("Tensor")?;
            let dtype = |&(dtype, name, _): &(DType, &str, u8)| Ok((dtype, torch.getattr(name)?.unbind()));
            Ok(Torch {
                dtype_and_device: [torch.getattr("dtype")?.unbind(), torch.getattr("device")?.unbind()],
                constants: (["dtype", "layout", "memory_format"].iter())
                    .map(|&name| Ok(torch.getattr(name)?.unbind()))
                    .collect::<PyResult<_>>()?,
                exchange: find_exchange(&tensor),
                tensor: tensor.cast_into::<PyType>()?.unbind(),
                dtypes: DTYPES.iter().map(dtype).collect::<PyResult<_>>()?,
                thread_count: torch.getattr("get_num_threads")?.unbind(),
                internals: torch.getattr("_C")?.unbind(),
                increment_version: torch.getattr("_C")?.getattr("_increment_version")?.unbind(),
                profiler: py.import("torch.autograd.profiler")?.dict().unbind(),
            })
        })
    }

    #[inline]
    pub fn is_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: both are live objects, and the second is a type.
        unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), self.tensor.as_ptr().cast()) != 0 }
    }

    pub fn is_dtype_or_device(&self, object: &Bound<'_, PyAny>) -> bool {
        self.dtype_and_device.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    /// Whether it is a dtype, a layout or a memory format, which its address identifies.
    pub fn is_constant(&self, object: &Bound<'_, PyAny>) -> bool {
        self.constants.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    /// `None` for anything but a strided tensor with memory of its own, of a dtype and on a device that
    /// kernels can use.
    #[inline]
    pub fn tensor(&self, object: &Bound<'_, PyAny>) -> Option<TensorArgument> {
        if !self.is_tensor(object) {
            return None;
        }
        let tensor = match self.exchange.and_then(|exchange| exchange.view) {
            Some(view) => with_view(view, object, argument)?,
            None => self.read_attributes(object).ok()??,
        };
        if tensor.address == 0 && !tensor.sizes.contains(&0) {
            return None;
        }
        // The imaginary part of a conjugate is negated lazily. Having no unit stride gives it away cheaply.
        let is_negated = || object.call_method0(intern!(object.py(), "is_neg"))?.is_truthy();
        (tensor.strides.contains(&1) || !is_negated().ok()?).then_some(tensor)
    }

    /// Gives `read` the element type and device as one number, then the sizes and the strides. It costs less than
    /// [`Torch::tensor`], and passes some tensors that kernels cannot use.
    #[inline]
    pub fn glance<T>(
        &self,
        object: &Bound<'_, PyAny>,
        read: impl FnOnce(u64, &[i64], &[i64]) -> T,
    ) -> Option<T> {
        let Some(view) = self.exchange.and_then(|exchange| exchange.view) else {
            let tensor = self.tensor(object)?;
            let device = match tensor.device {
                Device::Cpu => 0,
                Device::Cuda(ordinal) => u64::from(ordinal) + 1,
            };
            return Some(read(device << 32 | tensor.dtype as u64, &tensor.sizes, &tensor.strides));
        };
        self.is_tensor(object).then_some(())?;
        with_view(view, object, |found, sizes, strides| {
            let has_memory =
                matches!(found.device_type, DL_CPU | DL_CUDA) && (found.data != 0 || sizes.contains(&0));
            let device = (found.device_id as u64) << 8 | found.device_type as u64;
            let kind = device << 32 | u64::from(found.code) << 8 | u64::from(found.bits);
            has_memory.then(|| read(kind, sizes, strides))
        })
    }

    /// Subclasses may answer for themselves.
    #[inline]
    pub fn is_plain_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        object.get_type_ptr() == self.tensor.as_ptr().cast()
    }

    fn read_attributes(&self, object: &Bound<'_, PyAny>) -> PyResult<Option<TensorArgument>> {
        let py = object.py();
        let actual = object.getattr(intern!(py, "dtype"))?;
        let Some(&(dtype, _)) = self.dtypes.iter().find(|(_, dtype)| actual.is(dtype)) else {
            return Ok(None);
        };
        let device = if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Device::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Device::Cpu
        } else {
            return Ok(None);
        };
        let numbers =
            |tuple: Bound<'_, PyAny>| tuple.try_iter()?.map(|n| n?.extract::<i64>()).collect::<PyResult<_>>();
        Ok(Some(TensorArgument {
            address: object.call_method0(intern!(py, "data_ptr"))?.extract()?,
            device,
            dtype,
            sizes: numbers(object.getattr(intern!(py, "shape"))?)?,
            strides: numbers(object.call_method0(intern!(py, "stride"))?)?,
        }))
    }

    pub fn current_stream(&self, py: Python<'_>, ordinal: u32) -> PyResult<Stream> {
        let Some(current_stream) = self.exchange.and_then(|exchange| exchange.current_stream) else {
            let handle =
                self.internals.bind(py).call_method1(intern!(py, "_cuda_getCurrentRawStream"), (ordinal,))?;
            return Ok(Stream(handle.extract()?));
        };
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call writes one pointer, or sets a Python exception.
        match unsafe { current_stream(DL_CUDA, ordinal as i32, &raw mut handle) } {
            0 => Ok(Stream(handle as usize)),
            _ => Err(PyErr::fetch(py)),
        }
    }

    /// Tells autograd that `tensor` has changed.
    pub fn note_write(&self, tensor: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        tensor.map_or(Ok(()), |tensor| self.increment_version.bind(tensor.py()).call1(((tensor,),)).map(drop))
    }

    /// Runs `work`, as a span called `name` if PyTorch's profiler is on.
    #[inline]
    pub fn profiled<T>(&self, name: &Bound<'_, PyString>, work: impl FnOnce() -> T) -> PyResult<T> {
        let py = name.py();
        let profiler = self.profiler.bind(py);
        match profiler.get_item(intern!(py, "_is_profiler_enabled"))? {
            Some(enabled) if enabled.is_truthy()? => {
                let span = profiler.as_any().get_item("record_function")?.call1((name,))?;
                span.call_method0("__enter__")?;
                let result = work();
                span.call_method1("__exit__", (py.None(), py.None(), py.None())).map(|_| result)
            }
            _ => Ok(work()),
        }
    }

    pub fn thread_count(&self, py: Python<'_>) -> PyResult<usize> {
        self.thread_count.bind(py).call0()?.extract()
    }
}

/// PyTorch has this table from version 2.11.
fn find_exchange(tensor_type: &Bound<'_, PyAny>) -> Option<Exchange> {
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?;
    let name = c"dlpack_exchange_api".as_ptr();
    // SAFETY: a capsule of this name points to a static table, which starts with its major version.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name) != 0).then_some(())?;
        let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name);
        (*table.cast::<u32>() == 1).then(|| *table.cast::<Exchange>())
    }
}

/// Gives `read`, which must run no Python code, the tensor's description with its sizes and strides.
#[inline]
fn with_view<T>(
    view: View,
    tensor: &Bound<'_, PyAny>,
    read: impl FnOnce(&DlTensor, &[i64], &[i64]) -> Option<T>,
) -> Option<T> {
    // SAFETY: zeros are a valid `DlTensor`, and the call fills it in or sets a Python exception.
    let found = unsafe {
        let mut found = std::mem::zeroed();
        if view(tensor.as_ptr(), &raw mut found) != 0 {
            ffi::PyErr_Clear();
            return None;
        }
        found
    };
    let numbers = |first: *const i64| match found.ndim {
        0 => Some(&[][..]),
        _ if first.is_null() => None,
        // SAFETY: the array has one entry per dimension, and stays as it is until Python code runs.
        rank => Some(unsafe { std::slice::from_raw_parts(first, rank as usize) }),
    };
    read(&found, numbers(found.shape)?, numbers(found.strides)?)
}

#[inline]
fn argument(found: &DlTensor, sizes: &[i64], strides: &[i64]) -> Option<TensorArgument> {
    let device = match found.device_type {
        DL_CPU => Device::Cpu,
        DL_CUDA => Device::Cuda(found.device_id as u32),
        _ => return None,
    };
    let bits = u32::from(found.bits) * u32::from(found.lanes);
    let &(dtype, ..) = DTYPES.iter().find(|&&(dtype, _, code)| code == found.code && dtype.bits() == bits)?;
    let address = if found.data == 0 { 0 } else { found.data as u64 + found.byte_offset };
    Some(TensorArgument { address, device, dtype, sizes: copy(sizes), strides: copy(strides) })
}

/// A copy of fixed length needs no call of `memcpy`.
#[inline]
fn copy(numbers: &[i64]) -> SmallVec<[i64; 4]> {
    match numbers.len() {
        length @ ..=4 => SmallVec::from_buf_and_len(
            std::array::from_fn(|at| numbers.get(at).copied().unwrap_or(0)),
            length,
        ),
        _ => SmallVec::from_slice(numbers),
    }
}
