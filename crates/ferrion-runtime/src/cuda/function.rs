//! A kernel that is loaded on a GPU, and its launch.

use super::driver::{self, EncodedMap, Handle};
use super::nvshmem::Nvshmem;
use super::{Gpu, Stream};
use crate::Key;
use ferrion_codegen::gpu::{Compiled, TensorMap};
use ferrion_ir::{DType, EntityRef, Error, ErrorKind, Result};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::sync::{Arc, Mutex, PoisonError};

const MAX_BLOCKS: u64 = i32::MAX as u64;
const MAX_PORTABLE_CLUSTER: u32 = 8;
const MAX_MAP_RANK: usize = 5;
/// The first driver whose graphs can hold a launch that starts early.
const EARLY_START_VERSION: c_int = 12_030;

/// Functions that a CUDA graph may hold, by GPU and binary. They stay loaded, since a graph can outlive
/// everything that Ferrion knows of.
static KEPT: Mutex<BTreeMap<(u32, Key), Arc<Function>>> = Mutex::new(BTreeMap::new());

pub struct Function {
    gpu: &'static Gpu,
    binary: Key,
    module: Handle,
    entry: Handle,
    reporter: Option<Handle>,
    starts_early: bool,
}

impl Function {
    /// Loads the cubin `image`, which was built from `compiled` and has the key `binary`.
    pub fn load(gpu: &'static Gpu, compiled: &Compiled, binary: Key, image: &[u8]) -> Result<Arc<Function>> {
        let function = Function::load_with(gpu, binary, image, &compiled.entry, |function| {
            let driver = gpu.driver;
            function.reporter = compiled.reporter().map(|name| function.find(name)).transpose()?;
            // SAFETY: the call writes one int.
            let version = driver.ask("read the driver's version", |out| unsafe { (driver.version)(out) })?;
            function.starts_early = compiled.program.starts_early() && version >= EARLY_START_VERSION;
            function.configure(compiled.threads, compiled.shared_bytes, compiled.cluster)?;
            if compiled.calls_network { Nvshmem::get()?.introduce(function.module) } else { Ok(()) }
        })?;
        // NVSHMEM goes on writing to the modules that it knows.
        if compiled.calls_network {
            function.keep();
        }
        Ok(function)
    }

    /// Loads a cubin that another compiler has built.
    pub fn load_entry(
        gpu: &'static Gpu,
        binary: Key,
        image: &[u8],
        entry: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Arc<Function>> {
        Function::load_with(gpu, binary, image, entry, |function| {
            function.configure(threads, shared_bytes, 1)
        })
    }

    fn load_with(
        gpu: &'static Gpu,
        binary: Key,
        image: &[u8],
        entry: &str,
        finish: impl FnOnce(&mut Function) -> Result<()>,
    ) -> Result<Arc<Function>> {
        let kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner).get(&(gpu.ordinal, binary)).cloned();
        if let Some(function) = kept {
            return Ok(function);
        }
        let driver = gpu.driver;
        gpu.beside_capture(|| {
            // SAFETY: the image is a whole cubin, which the driver copies.
            let module = driver
                .ask("load the kernel", |out| unsafe { (driver.load_module)(out, image.as_ptr().cast()) })?;
            let mut function = Function {
                gpu,
                binary,
                module,
                entry: Handle::default(),
                reporter: None,
                starts_early: false,
            };
            function.entry = function.find(entry)?;
            finish(&mut function)?;
            Ok(Arc::new(function))
        })
    }

    fn find(&self, name: &str) -> Result<Handle> {
        let name = CString::new(name).map_err(|_| Error::internal("an entry's name has a NUL"))?;
        let driver = self.gpu.driver;
        // SAFETY: the module is loaded and the name is a C string.
        driver.ask("load the kernel", |out| unsafe { (driver.function)(out, self.module, name.as_ptr()) })
    }

    fn configure(&self, threads: u32, shared_bytes: u32, cluster: u32) -> Result<()> {
        let (driver, attempt) = (self.gpu.driver, "configure the kernel");
        let set = |attribute, value: u32| {
            // SAFETY: the function is loaded.
            let status = unsafe { (driver.set_function_attribute)(self.entry, attribute, value as c_int) };
            driver.check(status, attempt)
        };
        if shared_bytes > 0 {
            set(driver::FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)?;
        }
        if cluster > MAX_PORTABLE_CLUSTER {
            set(driver::FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        }
        // SAFETY: the function is loaded, and the call writes one int.
        let most = driver.ask(attempt, |out| unsafe {
            (driver.function_attribute)(out, driver::FUNCTION_MAX_THREADS_PER_BLOCK, self.entry)
        })?;
        if threads > most as u32 {
            let cause = format!("the kernel's registers allow {most} threads in a block, not {threads}");
            return Err(Error::new(ErrorKind::InvalidConfig, cause).remedy("Lower num_warps."));
        }
        Ok(())
    }

    /// Leaves the function loaded for the life of the process.
    pub fn keep(self: &Arc<Self>) {
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        // Two threads can load one binary at once; the one that is displaced must not be unloaded either.
        if let Some(other) = kept.insert((self.gpu.ordinal, self.binary), self.clone())
            && !Arc::ptr_eq(&other, self)
        {
            std::mem::forget(other);
        }
    }

    /// Queues the kernel on `stream`.
    ///
    /// # Safety
    /// `compiled` must be the one that was loaded, and the arguments must be what its kernel's signature states,
    /// in memory of this GPU.
    pub unsafe fn launch(
        &self,
        compiled: &Compiled,
        tensors: &[u64],
        scalars: &[u64],
        stream: Stream,
    ) -> Result<()> {
        let blocks = compiled.blocks(scalars);
        if blocks == 0 {
            return Ok(());
        }
        self.gpu.within(|| {
            let mut maps: SmallVec<[EncodedMap; 6]> = SmallVec::new();
            for map in &compiled.tensor_maps {
                maps.push(self.encode(map, tensors[map.tensor.index()], scalars)?);
            }
            // A scalar narrower than 64 bits is read from its low bytes, which come first.
            let mut parameters: SmallVec<[*mut c_void; 32]> = SmallVec::new();
            parameters.extend(tensors.iter().map(pointer_to));
            parameters.extend(scalars.iter().map(pointer_to));
            parameters.extend(maps.iter().map(pointer_to));
            // SAFETY: there is one pointer per parameter of the entry.
            unsafe { self.queue(blocks, compiled.threads, compiled.shared_bytes, &mut parameters, stream) }
        })
    }

    /// Queues the entry, and then its reporter.
    ///
    /// # Safety
    /// The GPU's context must be current, and `parameters` must point to a valid argument for each of the entry's.
    pub(super) unsafe fn queue(
        &self,
        blocks: u64,
        threads: u32,
        shared_bytes: u32,
        parameters: &mut [*mut c_void],
        stream: Stream,
    ) -> Result<()> {
        if blocks > MAX_BLOCKS {
            let cause = format!("the loop has {blocks} programs, and a GPU runs at most {MAX_BLOCKS}");
            return Err(Error::new(ErrorKind::LimitExceeded, cause).remedy("Choose larger block sizes."));
        }
        let (driver, none) = (self.gpu.driver, std::ptr::null_mut());
        let launch = |entry: Handle, [blocks, threads, shared_bytes]: [u32; 3], parameters| {
            let config = driver::LaunchConfig {
                grid: [blocks, 1, 1],
                block: [threads, 1, 1],
                shared_bytes,
                stream: Handle(stream.0),
                attributes: &driver::START_EARLY,
                attribute_count: self.starts_early.into(),
            };
            // SAFETY: the caller vouches for the parameters, and the driver copies them and the config.
            driver
                .check(unsafe { (driver.launch_with)(&config, entry, parameters, none) }, "launch the kernel")
        };
        if blocks > 0 {
            launch(self.entry, [blocks as c_uint, threads, shared_bytes], parameters.as_mut_ptr())?;
            self.reporter.map_or(Ok(()), |reporter| launch(reporter, [1, 1, 0], none))?;
        }
        Ok(())
    }

    /// The GPU's context must be current.
    pub(super) fn encode(&self, map: &TensorMap, address: u64, scalars: &[u64]) -> Result<EncodedMap> {
        const NO_INTERLEAVE: c_uint = 0;
        const PROMOTE_TO_128_BYTES: c_uint = 2;
        const FILL_WITH_ZEROS: c_uint = 0;
        let shape = MapShape::new(map, scalars)?;
        // An empty tensor has no address, but the driver wants one.
        let address = if address == 0 { 4096 } else { address };
        // SAFETY: each array has room for `rank` entries, and the driver only reads them.
        self.gpu.driver.ask("encode a tensor map", |out| unsafe {
            (self.gpu.driver.encode_tensor_map)(
                out,
                shape.data_type,
                map.sizes.len() as u32,
                address,
                shape.sizes.as_ptr(),
                shape.stride_bytes.as_ptr(),
                map.box_sizes.as_ptr(),
                [1u32; MAX_MAP_RANK].as_ptr(),
                NO_INTERLEAVE,
                shape.swizzle,
                PROMOTE_TO_128_BYTES,
                FILL_WITH_ZEROS,
            )
        })
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        // SAFETY: nothing else refers to the module.
        let unload = || driver.check(unsafe { (driver.unload_module)(self.module) }, "unload a kernel");
        // It fails only when the context has gone, and the module with it.
        let _ = self.gpu.beside_capture(unload);
    }
}

pub(super) fn pointer_to<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// A tensor map's description in the driver's terms.
#[derive(Debug, PartialEq)]
pub(crate) struct MapShape {
    pub data_type: c_uint,
    pub sizes: [u64; MAX_MAP_RANK],
    pub stride_bytes: [u64; MAX_MAP_RANK - 1],
    pub swizzle: c_uint,
}

impl MapShape {
    pub fn new(map: &TensorMap, scalars: &[u64]) -> Result<MapShape> {
        let rank = map.sizes.len();
        // The values of CUtensorMapDataType and CUtensorMapSwizzle.
        let data_type = match (map.sum, map.element_bytes) {
            (Some(DType::F16), _) => Some(6),
            (Some(DType::F32), _) => Some(7),
            (Some(DType::BF16), _) => Some(9),
            (None, bytes @ (1 | 2 | 4)) => Some(bytes.ilog2()),
            (None, 8) => Some(4),
            _ => None,
        };
        let swizzle = [0, 32, 64, 128].into_iter().position(|bytes| bytes == map.swizzle_bytes);
        let consistent = rank <= MAX_MAP_RANK && map.strides.len() + 1 == rank && map.box_sizes.len() == rank;
        let (Some(data_type), Some(swizzle), true) = (data_type, swizzle, consistent) else {
            return Err(Error::internal(format!("the driver cannot encode {map:?}")));
        };
        let mut sizes = [1; MAX_MAP_RANK];
        for (slot, size) in sizes.iter_mut().zip(&map.sizes) {
            *slot = size.at_launch(scalars).max(1) as u64;
        }
        let mut stride_bytes = [0; MAX_MAP_RANK - 1];
        for (dim, stride) in map.strides.iter().enumerate() {
            let bytes = stride.at_launch(scalars) as u64 * u64::from(map.element_bytes);
            // The stride of a dimension of one element means nothing, yet must be a multiple of 16.
            stride_bytes[dim] = if sizes[dim + 1] == 1 { bytes.next_multiple_of(16).max(16) } else { bytes };
        }
        Ok(MapShape { data_type, sizes, stride_bytes, swizzle: swizzle as c_uint })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferrion_ir::{Scalar, Size, Tensor};

    #[test]
    fn tensor_map_is_described_in_bytes_innermost_first() {
        let map = TensorMap {
            tensor: Tensor::new(0),
            element_bytes: 2,
            sum: None,
            sizes: vec![Size::Const(64), Size::Param(Scalar::new(0)), Size::Const(0)],
            strides: vec![Size::Param(Scalar::new(1)), Size::Const(3)],
            box_sizes: vec![64, 128, 1],
            swizzle_bytes: 128,
        };
        let expected =
            MapShape { data_type: 1, sizes: [64, 300, 1, 1, 1], stride_bytes: [144, 16, 0, 0], swizzle: 3 };
        assert_eq!(MapShape::new(&map, &[300, 72]).unwrap(), expected);
    }
}
