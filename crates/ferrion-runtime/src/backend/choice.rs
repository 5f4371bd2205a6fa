//! Which back end serves a device, for a front end that may have Triton.

use super::triton::{Both, Installation, Place, Triton};
use super::{Backend, Mode, cuda::Cuda};
use crate::Device;
use crate::cuda::Gpu;
use ferrion_codegen::gpu::{self, Feature};
use ferrion_codegen::triton::Target;
use ferrion_ir::{Error, ErrorKind, Result};
use std::sync::Arc;

/// The interpreter takes its time by the program, so it is printed for a GPU that wants few of them.
const INTERPRETED: gpu::Target = gpu::Target { multiprocessors: 2, ..gpu::Target::H100 };

/// The setting `codegen`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codegen {
    Auto,
    Native,
    Triton,
}

/// A GPU that only Triton's launcher can run a kernel on.
pub struct ForeignGpu {
    pub name: String,
    pub target: Target,
    /// The arguments of Triton's `GPUTarget`, as JSON.
    pub gpu_target: String,
}

pub struct Request<'a> {
    pub mode: Mode,
    pub device: Device,
    /// How many threads CPU kernels should plan for.
    pub threads: usize,
    /// Multiprocessors that no kernel should plan for.
    pub reserved: u32,
    pub codegen: Codegen,
    pub has_snippets: bool,
    /// Whether Triton is to interpret, as under `TRITON_INTERPRET=1`.
    pub interprets: bool,
    /// Whether the device is not the CPU and not NVIDIA's.
    pub is_foreign: bool,
    /// The next two are called only if Triton is wanted.
    pub find_triton: &'a dyn Fn() -> Result<Arc<Installation>>,
    pub describe_gpu: &'a dyn Fn() -> Result<ForeignGpu>,
}

impl Request<'_> {
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        let only_triton_can = self.has_snippets
            || matches!(self.mode, Mode::Amd { .. })
            || (self.is_foreign && self.mode == Mode::Native);
        let is_asked_for = self.codegen == Codegen::Triton && self.mode != Mode::Interpret;
        if is_asked_for || (only_triton_can && self.codegen != Codegen::Native) {
            return Ok(Arc::new(self.triton()?));
        }
        let (native, target): (Arc<dyn Backend>, _) = match (self.mode, self.device) {
            (Mode::Native, _) if self.is_foreign => return Err(Mode::needs_triton()),
            (Mode::Native, Device::Cuda(ordinal)) => {
                let gpu = Gpu::get(ordinal)?;
                (Arc::new(Cuda { gpu, target: self.unreserved(gpu.target) }), Some(gpu.target))
            }
            // A simulator that compiles shows what the GPU itself would be given.
            (Mode::Simulate { target, nvrtc: true }, _) => (self.mode.backend(self.device, 1)?, Some(target)),
            _ => (self.mode.backend(self.device, self.threads)?, None),
        };
        let has_tcgen05 = target.is_some_and(|it| it.has(Feature::Multicast) && !it.has(Feature::Wgmma));
        if has_tcgen05 && self.codegen == Codegen::Auto && !self.interprets && (self.find_triton)().is_ok() {
            return Ok(Arc::new(Both { native, triton: self.triton()? }));
        }
        Ok(native)
    }

    fn unreserved(&self, target: gpu::Target) -> gpu::Target {
        gpu::Target { multiprocessors: target.multiprocessors.saturating_sub(self.reserved).max(1), ..target }
    }

    fn triton(&self) -> Result<Triton> {
        let installation = (self.find_triton)();
        if let (Mode::Native | Mode::Interpret, Err(missing)) = (self.mode, &installation) {
            return Err(missing.clone());
        }
        let nvidia = |name: String, gpu: gpu::Target| ForeignGpu {
            name,
            target: Target::nvidia(gpu),
            gpu_target: format!("[\"cuda\", {}, 32]", gpu.machine),
        };
        let interpreted = |name: &str| format!("{name} in Triton's interpreter");
        let checked = |compiles: bool| Place::Interpreter { compiles: compiles && installation.is_ok() };
        let (gpu, place) = match (self.mode, self.device) {
            (Mode::Simulate { target, nvrtc }, _) => {
                (nvidia(interpreted(&target.name()), target), checked(nvrtc))
            }
            (Mode::Amd { name, target, compiles }, _) => {
                let gpu_target = format!("[\"hip\", \"{name}\", {}]", target.warp_lanes);
                (ForeignGpu { name: interpreted(name), target, gpu_target }, checked(compiles))
            }
            _ if self.interprets || self.mode == Mode::Interpret => {
                (nvidia("Triton's interpreter".into(), INTERPRETED), checked(false))
            }
            (_, Device::Cpu) => {
                let error = Error::new(
                    ErrorKind::Unsupported,
                    "Triton compiles only for GPUs, and these tensors are on the CPU",
                );
                return Err(error.remedy(
                    "Pass GPU tensors, or set TRITON_INTERPRET=1 to run it in Triton's interpreter.",
                ));
            }
            (_, Device::Cuda(ordinal)) if self.is_foreign => {
                ((self.describe_gpu)()?, Place::Elsewhere(ordinal))
            }
            (_, Device::Cuda(ordinal)) => {
                let gpu = Gpu::get(ordinal)?;
                (nvidia(gpu.name.clone(), gpu.target), Place::Nvidia(gpu))
            }
        };
        let target = Target { model: self.unreserved(gpu.target.model), ..gpu.target };
        Ok(Triton { name: gpu.name, target, gpu_target: gpu.gpu_target, place, installation })
    }
}
