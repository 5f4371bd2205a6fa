//! The few entry points of the CUDA driver that Ferrion calls, declared as in `cuda.h` and loaded at run time.

use ferrion_ir::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

/// A `CUcontext`, `CUmodule`, `CUfunction`, `CUstream` or `CUevent`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub usize);

/// A `CUresult`.
#[repr(transparent)]
#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(c_int);

/// A `CUtensorMap`.
#[repr(C, align(128))]
#[derive(Clone, Copy, Default)]
pub struct EncodedMap([u64; 16]);

/// A `CUlaunchAttribute` whose value is one int.
#[repr(C, align(8))]
pub struct LaunchAttribute([c_int; 18]);

/// Programmatic stream serialisation: the kernel may start before the one ahead of it in the stream has ended.
pub const START_EARLY: LaunchAttribute = {
    let mut words = [0; 18];
    (words[0], words[2]) = (6, 1);
    LaunchAttribute(words)
};

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig<'a> {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: &'a LaunchAttribute,
    pub attribute_count: c_uint,
}

pub const DEVICE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const DEVICE_MEMORY_CLOCK_RATE: c_int = 36;
pub const DEVICE_GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
pub const DEVICE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const DEVICE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
pub const FUNCTION_MAX_THREADS_PER_BLOCK: c_int = 0;
pub const FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: c_int = 14;
pub const CAPTURE_MODE_RELAXED: c_int = 2;

library! {
    Driver {
        init = c"cuInit" (c_uint) -> Status;
        version = c"cuDriverGetVersion" (*mut c_int) -> Status;
        error_name = c"cuGetErrorName" (Status, *mut *const c_char) -> Status;
        error_text = c"cuGetErrorString" (Status, *mut *const c_char) -> Status;
        device_count = c"cuDeviceGetCount" (*mut c_int) -> Status;
        device = c"cuDeviceGet" (*mut c_int, c_int) -> Status;
        device_name = c"cuDeviceGetName" (*mut c_char, c_int, c_int) -> Status;
        device_attribute = c"cuDeviceGetAttribute" (*mut c_int, c_int, c_int) -> Status;
        retain_primary_context = c"cuDevicePrimaryCtxRetain" (*mut Handle, c_int) -> Status;
        current_context = c"cuCtxGetCurrent" (*mut Handle) -> Status;
        push_context = c"cuCtxPushCurrent_v2" (Handle) -> Status;
        pop_context = c"cuCtxPopCurrent_v2" (*mut Handle) -> Status;
        exchange_capture_mode = c"cuThreadExchangeStreamCaptureMode" (*mut c_int) -> Status;
        load_module = c"cuModuleLoadData" (*mut Handle, *const c_void) -> Status;
        unload_module = c"cuModuleUnload" (Handle) -> Status;
        function = c"cuModuleGetFunction" (*mut Handle, Handle, *const c_char) -> Status;
        function_attribute = c"cuFuncGetAttribute" (*mut c_int, c_int, Handle) -> Status;
        set_function_attribute = c"cuFuncSetAttribute" (Handle, c_int, c_int) -> Status;
        synchronize = c"cuStreamSynchronize" (Handle) -> Status;
        copy_to_host = c"cuMemcpyDtoHAsync_v2" (*mut c_void, u64, usize, Handle) -> Status;
        copy_to_device = c"cuMemcpyHtoDAsync_v2" (u64, *const c_void, usize, Handle) -> Status;
        copy_on_device = c"cuMemcpyDtoDAsync_v2" (u64, u64, usize, Handle) -> Status;
        set_bytes = c"cuMemsetD8Async" (u64, u8, usize, Handle) -> Status;
        create_event = c"cuEventCreate" (*mut Handle, c_uint) -> Status;
        record_event = c"cuEventRecord" (Handle, Handle) -> Status;
        elapsed = c"cuEventElapsedTime" (*mut f32, Handle, Handle) -> Status;
        destroy_event = c"cuEventDestroy_v2" (Handle) -> Status;
        create_stream = c"cuStreamCreate" (*mut Handle, c_uint) -> Status;
        destroy_stream = c"cuStreamDestroy_v2" (Handle) -> Status;
        is_capturing = c"cuStreamIsCapturing" (Handle, *mut c_int) -> Status;
        begin_capture = c"cuStreamBeginCapture_v2" (Handle, c_int) -> Status;
        end_capture = c"cuStreamEndCapture" (Handle, *mut Handle) -> Status;
        instantiate_graph = c"cuGraphInstantiateWithFlags" (*mut Handle, Handle, u64) -> Status;
        launch_graph = c"cuGraphLaunch" (Handle, Handle) -> Status;
        destroy_graph = c"cuGraphDestroy" (Handle) -> Status;
        destroy_instance = c"cuGraphExecDestroy" (Handle) -> Status;
        launch_with = c"cuLaunchKernelEx" (*const LaunchConfig<'_>, Handle, *mut *mut c_void, *mut *mut c_void) -> Status;
        encode_tensor_map = c"cuTensorMapEncodeTiled" (
            *mut EncodedMap,
            c_uint, // data type
            u32, // rank
            u64, // address
            *const u64, // sizes
            *const u64, // strides in bytes, without the innermost
            *const u32, // box
            *const u32, // element strides
            c_uint, // interleave
            c_uint, // swizzle
            c_uint, // L2 promotion
            c_uint // fill
        ) -> Status;
    }
}

impl Driver {
    pub fn get() -> Result<&'static Driver> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Driver::start).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Driver> {
        Driver::open("libcuda.so.1".as_ref()).map_err(|problem| {
            Error::new(ErrorKind::MissingDependency, format!("the CUDA driver cannot be loaded: {problem}"))
                .remedy("Install NVIDIA's driver, version 525 or later. In a container, pass the GPU in.")
        })
    }

    fn start() -> Result<Driver> {
        let driver = Driver::load()?;
        // SAFETY: cuInit takes only flags, which must be 0.
        driver.check(unsafe { (driver.init)(0) }, "start the CUDA driver")?;
        Ok(driver)
    }

    /// The newest CUDA that it supports, as major and minor. Asking does not start it, so a fork stays safe.
    pub fn cuda_version() -> Result<(u32, u32)> {
        let driver = Driver::load()?;
        // SAFETY: the call writes one int.
        let version = driver.ask("read the driver's version", |out| unsafe { (driver.version)(out) })? as u32;
        Ok((version / 1000, version % 1000 / 10))
    }

    #[inline]
    pub fn check(&self, status: Status, attempt: &str) -> Result<()> {
        if status == Status(0) { Ok(()) } else { Err(self.error(status, attempt)) }
    }

    /// Runs a call that has one output parameter.
    pub fn ask<T: Default>(&self, attempt: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
        let mut answer = T::default();
        self.check(call(&raw mut answer), attempt)?;
        Ok(answer)
    }

    #[cold]
    fn error(&self, status: Status, attempt: &str) -> Error {
        let [name, text] = [self.error_name, self.error_text].map(|describe| {
            let mut text = std::ptr::null();
            // SAFETY: the driver stores a static C string, or null for a status that it does not know.
            unsafe {
                let _ = describe(status, &raw mut text);
                if text.is_null() {
                    status.0.to_string()
                } else {
                    CStr::from_ptr(text).to_string_lossy().into()
                }
            }
        });
        let remedy = match name.as_str() {
            "CUDA_ERROR_OUT_OF_MEMORY" => "Free some GPU memory, for example with torch.cuda.empty_cache().",
            "CUDA_ERROR_NOT_INITIALIZED" => {
                "CUDA does not survive fork: start worker processes with the 'spawn' method."
            }
            "CUDA_ERROR_ASSERT" => {
                "An earlier kernel's check has failed, and has printed its line on stderr."
            }
            "CUDA_ERROR_ILLEGAL_ADDRESS" | "CUDA_ERROR_MISALIGNED_ADDRESS" | "CUDA_ERROR_LAUNCH_FAILED" => {
                "An earlier kernel has faulted. Run with FERRION_SIMULATE=sm_90 on CPU tensors to find the \
                 line."
            }
            _ => "",
        };
        Error::new(ErrorKind::DeviceError, format!("could not {attempt}: {text} ({name})")).remedy(remedy)
    }
}
