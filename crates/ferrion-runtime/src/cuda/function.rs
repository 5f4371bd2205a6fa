//! A kernel that is loaded on a GPU, and its launch.

use super::driver::{self, EncodedMap, Handle};
use super::nvshmem::Nvshmem;
use super::{Gpu, Stream};
use crate::Key;
use ferrion_codegen::gpu::{Compiled, TensorMap};
use ferrion_ir::{EntityRef, Error, ErrorKind, Result};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::sync::{Arc, Mutex, PoisonError};

const MAX_BLOCKS: u64 = i32::MAX as u64;
const MAX_PORTABLE_CLUSTER: u32 = 8;
const MAX_MAP_RANK: usize = 5;

/// Functions that a CUDA graph may hold, by GPU and binary. They stay loaded, since a graph can outlive
/// everything that Ferrion knows of.
static KEPT: Mutex<BTreeMap<(u32, Key), Arc<Function>>> = Mutex::new(BTreeMap::new());

pub struct Function {
    gpu: &'static Gpu,
    binary: Key,
    module: Handle,
    entry: Handle,
    reporter: Option<Handle>,
}

impl Function {
    /// Loads the cubin `image`, which was built from `compiled` and has the key `binary`.
    pub fn load(gpu: &'static Gpu, compiled: &Compiled, binary: Key, image: &[u8]) -> Result<Arc<Function>> {
        let kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner).get(&(gpu.ordinal, binary)).cloned();
        if let Some(function) = kept {
            return Ok(function);
        }
        let (driver, attempt) = (gpu.driver, "load the kernel");
        gpu.beside_capture(|| {
            // SAFETY: the image is a whole cubin, which the driver copies.
            let module =
                driver.ask(attempt, |out| unsafe { (driver.load_module)(out, image.as_ptr().cast()) })?;
            let mut function = Function { gpu, binary, module, entry: Handle::default(), reporter: None };
            let find = |name: &str| {
                let name = CString::new(name).map_err(|_| Error::internal("an entry's name has a NUL"))?;
                // SAFETY: the module is loaded and the name is a C string.
                driver.ask(attempt, |out| unsafe { (driver.function)(out, module, name.as_ptr()) })
            };
            function.entry = find(&compiled.entry)?;
            function.reporter = compiled.reporter().map(find).transpose()?;
            function.configure(compiled)?;
            if compiled.calls_network {
                Nvshmem::get()?.introduce(module)?;
                // NVSHMEM goes on writing to the modules that it knows.
                let function = Arc::new(function);
                function.keep();
                return Ok(function);
            }
            Ok(Arc::new(function))
        })
    }

    fn configure(&self, compiled: &Compiled) -> Result<()> {
        let (driver, attempt) = (self.gpu.driver, "configure the kernel");
        let set = |attribute, value: u32| {
            // SAFETY: the function is loaded.
            let status = unsafe { (driver.set_function_attribute)(self.entry, attribute, value as c_int) };
            driver.check(status, attempt)
        };
        if compiled.shared_bytes > 0 {
            set(driver::FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES, compiled.shared_bytes)?;
        }
        if compiled.cluster > MAX_PORTABLE_CLUSTER {
            set(driver::FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        }
        // SAFETY: the function is loaded, and the call writes one int.
        let most = driver.ask(attempt, |out| unsafe {
            (driver.function_attribute)(out, driver::FUNCTION_MAX_THREADS_PER_BLOCK, self.entry)
        })?;
        if compiled.threads > most as u32 {
            let cause =
                format!("the kernel's registers allow {most} threads in a block, not {}", compiled.threads);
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
        if blocks > MAX_BLOCKS {
            let cause = format!("the loop has {blocks} programs, and a GPU runs at most {MAX_BLOCKS}");
            return Err(Error::new(ErrorKind::LimitExceeded, cause).remedy("Choose larger block sizes."));
        }
        let driver = self.gpu.driver;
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
            let (grid, block, shared) = (blocks as c_uint, compiled.threads, compiled.shared_bytes);
            let (list, extra) = (parameters.as_mut_ptr(), std::ptr::null_mut());
            // SAFETY: there is one pointer per parameter of the entry, and the driver copies what they point to.
            let status = unsafe {
                (driver.launch)(self.entry, grid, 1, 1, block, 1, 1, shared, Handle(stream.0), list, extra)
            };
            driver.check(status, "launch the kernel")?;
            let Some(reporter) = self.reporter else { return Ok(()) };
            let config = driver::LaunchConfig {
                grid: [1; 3],
                block: [1; 3],
                shared_bytes: 0,
                stream: Handle(stream.0),
                attributes: &driver::START_EARLY,
                attribute_count: 1,
            };
            // SAFETY: the reporter has no parameters, and the driver copies the config.
            let status = unsafe { (driver.launch_with)(&config, reporter, extra, extra) };
            driver.check(status, "launch the kernel")
        })
    }

    fn encode(&self, map: &TensorMap, address: u64, scalars: &[u64]) -> Result<EncodedMap> {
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

fn pointer_to<T>(value: &T) -> *mut c_void {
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
        let data_type = [(1, 0), (2, 1), (4, 2), (8, 4)].into_iter().find(|pair| pair.0 == map.element_bytes);
        let swizzle = [0, 32, 64, 128].into_iter().position(|bytes| bytes == map.swizzle_bytes);
        let consistent = rank <= MAX_MAP_RANK && map.strides.len() + 1 == rank && map.box_sizes.len() == rank;
        let (Some((_, data_type)), Some(swizzle), true) = (data_type, swizzle, consistent) else {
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
