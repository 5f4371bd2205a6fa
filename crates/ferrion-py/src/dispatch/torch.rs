//! What a launch needs from PyTorch: from its libraries for plain tensors, and else through Python.

use super::libtorch::{Libtorch, Plain};
use ferrion_ir::DType;
use ferrion_runtime::cuda::Stream;
use ferrion_runtime::{Device, TensorArgument};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyInt, PyString, PyType};
use pyo3::{ffi, intern};
use smallvec::SmallVec;

/// Each dtype with PyTorch's name and number for it. Packed formats count as bytes.
const DTYPES: [(DType, &str, i32); 17] = [
    (DType::F32, "float32", 6),
    (DType::BF16, "bfloat16", 15),
    (DType::F16, "float16", 5),
    (DType::I64, "int64", 4),
    (DType::I32, "int32", 3),
    (DType::Bool, "bool", 11),
    (DType::I8, "int8", 1),
    (DType::U8, "uint8", 0),
    (DType::F8E4M3, "float8_e4m3fn", 24),
    (DType::F8E5M2, "float8_e5m2", 23),
    (DType::F64, "float64", 7),
    (DType::I16, "int16", 2),
    (DType::U16, "uint16", 27),
    (DType::U32, "uint32", 28),
    (DType::U64, "uint64", 29),
    (DType::U8, "float8_e8m0fnu", 44),
    (DType::U8, "float4_e2m1fn_x2", 45),
];

/// Elements. A larger allocation may fail, which PyTorch reports best, and its cost no longer shows.
const SMALL: i64 = 1 << 20;

pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyAny>,
    dtype_and_device: [Py<PyAny>; 2],
    /// The classes whose instances are all made at import, and never freed.
    constants: Vec<Py<PyAny>>,
    library: Option<Libtorch>,
    tracer_keys: Vec<Py<PyAny>>,
    dtypes: Vec<(DType, Py<PyAny>)>,
    thread_count: Py<PyAny>,
    pub empty_like: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_deterministic: Py<PyAny>,
    /// A build without CUDA has none. Triton's launcher then finds the stream itself.
    raw_stream: Option<Py<PyAny>>,
    example_of: Py<PyAny>,
    /// `torch._C`.
    internals: Py<PyAny>,
    /// The globals of `torch.autograd.profiler`.
    profiler: Py<PyDict>,
    /// The globals of `torch.autograd.forward_ad`.
    forward_mode: Py<PyDict>,
}

impl Torch {
    #[inline]
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let (torch, libtorch) = (py.import("torch")?, py.import("ferrion._libtorch")?);
            let member = |name: &str| torch.getattr(name).map(Bound::unbind);
            let constants = ["dtype", "layout", "memory_format"];
            Ok(Torch {
                tensor: torch.getattr("Tensor")?.cast_into::<PyType>()?.unbind(),
                parameter: py.import("torch.nn")?.getattr("Parameter")?.unbind(),
                dtype_and_device: [member("dtype")?, member("device")?],
                constants: constants.into_iter().map(member).collect::<PyResult<_>>()?,
                library: libtorch.call_method0("find")?.extract::<Option<_>>()?.map(Libtorch::new),
                tracer_keys: libtorch.getattr("TRACER_KEYS")?.extract()?,
                dtypes: (DTYPES.iter().map(|&(dtype, name, _)| Ok((dtype, member(name)?))))
                    .collect::<PyResult<_>>()?,
                thread_count: member("get_num_threads")?,
                empty_like: torch
                    .getattr("_C")?
                    .getattr("_VariableFunctions")?
                    .getattr("empty_like")?
                    .unbind(),
                is_grad_enabled: member("is_grad_enabled")?,
                is_deterministic: torch.getattr("_C")?.getattr("_get_deterministic_algorithms")?.unbind(),
                raw_stream: torch.getattr("_C")?.getattr_opt("_cuda_getCurrentRawStream")?.map(Bound::unbind),
                example_of: py.import("ferrion._tensors")?.getattr("example_of")?.unbind(),
                internals: member("_C")?,
                profiler: py.import("torch.autograd.profiler")?.dict().unbind(),
                forward_mode: py.import("torch.autograd.forward_ad")?.dict().unbind(),
            })
        })
    }

    #[inline]
    pub fn is_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: both are live objects, and the second is a type.
        unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), self.tensor.as_ptr().cast()) != 0 }
    }

    /// Whether it is a tensor or a parameter, and of no subclass, which might answer for itself.
    #[inline]
    pub fn is_plain_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        [self.tensor.as_ptr(), self.parameter.as_ptr()].contains(&object.get_type_ptr().cast())
    }

    pub fn is_dtype_or_device(&self, object: &Bound<'_, PyAny>) -> bool {
        self.dtype_and_device.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    /// Whether it is a dtype, a layout or a memory format, which its address identifies.
    pub fn is_constant(&self, object: &Bound<'_, PyAny>) -> bool {
        self.constants.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast())
    }

    #[inline]
    fn plain<'a>(&'a self, object: &'a Bound<'_, PyAny>) -> Option<Plain<'a>> {
        // SAFETY: it is a tensor.
        self.library.as_ref().filter(|_| self.is_tensor(object)).and_then(|it| unsafe { it.plain(object) })
    }

    /// `None` for anything but a strided tensor whose storage holds all its elements as they are, of a dtype and
    /// on a device that kernels can use.
    #[inline]
    pub fn tensor(&self, object: &Bound<'_, PyAny>) -> Option<TensorArgument> {
        let (tensor, (storage_bytes, offset)) = match self.plain(object) {
            Some(plain) => {
                let (code, (sizes, strides)) = (plain.dtype(), plain.sizes_and_strides());
                let tensor = TensorArgument {
                    address: plain.address(),
                    device: plain.gpu().map_or(Device::Cpu, Device::Cuda),
                    dtype: DTYPES.iter().find(|entry| entry.2 == code)?.0,
                    sizes: copy(sizes),
                    strides: copy(strides),
                };
                (tensor, plain.storage())
            }
            None => self.is_tensor(object).then(|| self.read_attributes(object).ok())???,
        };
        let (bytes, before) = (tensor.bytes(), offset * u64::from(tensor.dtype.bytes()));
        let fits = bytes.start != before && (bytes.end - bytes.start).saturating_add(before) <= storage_bytes;
        (fits || bytes.is_empty()).then_some(tensor)
    }

    /// The same of the plain tensor inside the wrappers of `torch.func`. No kernel may run on it.
    #[cold]
    pub fn wrapped_tensor(&self, object: &Bound<'_, PyAny>) -> Option<TensorArgument> {
        self.is_tensor(object).then_some(())?;
        self.tensor(&self.example_of.bind(object.py()).call1((object,)).ok()?)
    }

    /// Gives `read` the element type and device as one number, then the sizes and the strides. It costs less than
    /// [`Torch::tensor`], and passes some tensors that kernels cannot use.
    #[inline]
    pub fn glance<T>(
        &self,
        object: &Bound<'_, PyAny>,
        read: impl FnOnce(u64, &[i64], &[i64]) -> T,
    ) -> Option<T> {
        let kind =
            |gpu: Option<u32>, dtype: u64| gpu.map_or(0, |ordinal| u64::from(ordinal) + 1) << 32 | dtype;
        if let Some(plain) = self.plain(object) {
            let (sizes, strides) = plain.sizes_and_strides();
            return Some(read(kind(plain.gpu(), plain.dtype() as u64), sizes, strides));
        }
        let tensor = self.tensor(object)?;
        let gpu = if let Device::Cuda(ordinal) = tensor.device { Some(ordinal) } else { None };
        Some(read(kind(gpu, tensor.dtype as u64), &tensor.sizes, &tensor.strides))
    }

    #[cold]
    fn read_attributes(&self, object: &Bound<'_, PyAny>) -> PyResult<Option<(TensorArgument, (u64, u64))>> {
        let py = object.py();
        let actual = object.getattr(intern!(py, "dtype"))?;
        let Some(&(dtype, _)) = self.dtypes.iter().find(|(_, dtype)| actual.is(dtype)) else {
            return Ok(None);
        };
        // A fake tensor claims a device, but its storage does not.
        let storage = object.call_method0(intern!(py, "untyped_storage"))?;
        let place = storage.getattr(intern!(py, "device"))?;
        let device = match &*place.getattr(intern!(py, "type"))?.cast::<PyString>()?.to_cow()? {
            "cuda" | "xpu" => Device::Cuda(place.getattr(intern!(py, "index"))?.extract()?),
            "cpu" => Device::Cpu,
            _ => return Ok(None),
        };
        if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(None);
        }
        // Taking the value of a symbolic size would pin it.
        let number = |number: Bound<'_, PyAny>| number.cast_into::<PyInt>()?.extract::<i64>();
        let numbers =
            |tuple: Bound<'_, PyAny>| tuple.try_iter()?.map(|n| number(n?)).collect::<PyResult<_>>();
        let tensor = TensorArgument {
            device,
            dtype,
            sizes: numbers(object.getattr(intern!(py, "shape"))?)?,
            strides: numbers(object.call_method0(intern!(py, "stride"))?)?,
            address: object.call_method0(intern!(py, "data_ptr"))?.extract()?,
        };
        let bytes = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        Ok(Some((tensor, (bytes, object.call_method0(intern!(py, "storage_offset"))?.extract()?))))
    }

    /// `torch.empty_like(object)` for a small contiguous tensor, where nothing can tell the difference.
    #[inline]
    pub fn allocate_like<'py>(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        // PyTorch then fills what it allocates.
        let is_deterministic = self.is_deterministic.bind(object.py()).call0().ok()?.is_truthy().ok()?;
        let plain = self.plain(object).filter(|_| self.is_plain_tensor(object) && !is_deterministic)?;
        let (sizes, strides) = plain.sizes_and_strides();
        let next = |count: i64, (&size, &stride): (&i64, &i64)| {
            (stride == count).then(|| count.saturating_mul(size))
        };
        let count = sizes.iter().zip(strides).rev().try_fold(1, next)?;
        (1..=SMALL).contains(&count).then(|| plain.allocate_like(object.py()))?
    }

    pub fn current_stream(&self, py: Python<'_>, ordinal: u32) -> PyResult<Stream> {
        let Some(raw_stream) = &self.raw_stream else { return Ok(Stream::default()) };
        Ok(Stream(raw_stream.bind(py).call1((ordinal,))?.extract()?))
    }

    /// Whether a dispatch mode, `torch.jit.trace` or `torch.func` is watching this thread.
    #[inline]
    pub fn is_traced(&self, py: Python<'_>) -> bool {
        let ask = |key: &Py<PyAny>| {
            let name = intern!(py, "_dispatch_tls_is_dispatch_key_included");
            self.internals.bind(py).call_method1(name, (key,)).and_then(|on| on.is_truthy()).unwrap_or(true)
        };
        self.library.as_ref().map_or_else(|| self.tracer_keys.iter().any(ask), Libtorch::is_traced)
    }

    pub fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether any of `tensors` may have a derivative, in either mode.
    #[inline]
    pub fn may_differentiate(&self, py: Python<'_>, tensors: &[Bound<'_, PyAny>]) -> PyResult<bool> {
        for tensor in tensors {
            let requires_grad = match self.plain(tensor) {
                Some(plain) => plain.requires_grad(),
                None => tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?,
            };
            if requires_grad {
                if self.is_grad_enabled(py)? {
                    return Ok(true);
                }
                break;
            }
        }
        let level = self.forward_mode.bind(py).get_item(intern!(py, "_current_level"))?;
        level.map_or(Ok(true), |level| Ok(level.extract::<i64>()? >= 0))
    }

    /// Tells autograd that `tensor` has changed.
    #[inline]
    pub fn note_write(&self, tensor: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        let Some(tensor) = &tensor else { return Ok(()) };
        let py = tensor.py();
        match self.plain(tensor) {
            Some(plain) => plain.bump_version(),
            None => {
                drop(self.internals.bind(py).call_method1(intern!(py, "_increment_version"), ((tensor,),))?)
            }
        }
        Ok(())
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
