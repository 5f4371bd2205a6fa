//! Launches a cubin that Triton has compiled, without Triton's launcher.

use super::driver::EncodedMap;
use super::function::pointer_to;
use super::nvrtc::Cubin;
use super::{Function, Gpu, Stream};
use crate::backend::Metadata;
use ferrion_codegen::gpu::TensorMap;
use ferrion_codegen::triton::{Compiled, Descriptor};
use ferrion_ir::{EntityRef, Result};
use smallvec::SmallVec;
use std::ffi::c_void;
use std::sync::Arc;

pub(crate) struct Foreign {
    gpu: &'static Gpu,
    function: Arc<Function>,
    threads: u32,
    shared_bytes: u32,
    /// One for each descriptor.
    maps: Vec<TensorMap>,
    hidden_parameters: usize,
}

impl Foreign {
    pub fn load(
        gpu: &'static Gpu,
        compiled: &Compiled,
        cubin: &Cubin,
        metadata: &Metadata,
    ) -> Result<Foreign> {
        let Metadata { threads, shared_bytes, hidden_parameters, .. } = *metadata;
        let function =
            Function::load_entry(gpu, cubin.key, &cubin.image, &compiled.entry, threads, shared_bytes)?;
        let map = |(descriptor, (sides, swizzle_bytes)): (&Descriptor, &(Vec<u32>, u32))| TensorMap {
            tensor: descriptor.tensor,
            element_bytes: descriptor.element_bytes,
            sum: None,
            sizes: descriptor.sizes.iter().rev().copied().collect(),
            strides: descriptor.strides.iter().rev().skip(1).copied().collect(),
            box_sizes: sides.iter().rev().copied().collect(),
            swizzle_bytes: *swizzle_bytes,
        };
        let maps = compiled.descriptors.iter().zip(&metadata.boxes).map(map).collect();
        Ok(Foreign { gpu, function, threads, shared_bytes, maps, hidden_parameters })
    }

    pub fn keep(&self) {
        self.function.keep();
    }

    /// # Safety
    /// As for [`Function::launch`].
    pub unsafe fn launch(
        &self,
        compiled: &Compiled,
        tensors: &[u64],
        scalars: &[u64],
        stream: Stream,
    ) -> Result<()> {
        let blocks = compiled.blocks(scalars);
        let mut encoded: SmallVec<[(EncodedMap, SmallVec<[i64; 10]>); 4]> = SmallVec::new();
        for (map, descriptor) in self.maps.iter().zip(&compiled.descriptors).filter(|_| blocks > 0) {
            let map = self.gpu.within(|| self.function.encode(map, tensors[map.tensor.index()], scalars))?;
            let sizes = descriptor.sizes.iter().chain(&descriptor.strides);
            encoded.push((map, sizes.map(|size| size.at_launch(scalars)).collect()));
        }
        // A number narrower than 64 bits is read from its low bytes, which come first.
        let mut parameters: SmallVec<[*mut c_void; 64]> =
            tensors.iter().chain(scalars).map(pointer_to).collect();
        for (map, numbers) in &encoded {
            parameters.push(pointer_to(map));
            parameters.extend(numbers.iter().map(pointer_to));
        }
        parameters.extend((0..self.hidden_parameters).map(|_| pointer_to(&0u64)));
        // SAFETY: the worker has counted the entry's parameters, and the caller vouches for their values.
        self.gpu.within(|| unsafe {
            self.function.queue(blocks, self.threads, self.shared_bytes, &mut parameters, stream)
        })
    }
}
