//! An NVIDIA GPU, through NVRTC and the driver.

use super::{Backend, Code, Generated, Launch};
use crate::Cache;
use crate::cuda::nvrtc::{Cubin, Nvrtc};
use crate::cuda::{Function, Gpu};
use ferrion_codegen::gpu::{self, Compiled};
use ferrion_codegen::{BlockSizes, Schedule};
use ferrion_ir::{Host, Kernel, Result};
use ferrion_opt::Stages;
use std::sync::Arc;

pub struct Cuda {
    pub gpu: &'static Gpu,
    /// The GPU's, or a part of it.
    pub target: gpu::Target,
}

impl Backend for Cuda {
    fn name(&self) -> String {
        self.gpu.name.clone()
    }

    fn compiler(&self) -> Result<String> {
        Ok(format!("NVRTC {:?}", Nvrtc::for_target(&self.target)?.version))
    }

    fn identity(&self) -> Result<String> {
        Ok(format!("{} {:?} {}", self.name(), self.target, self.compiler()?))
    }

    fn is_native(&self) -> bool {
        true
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn candidates(&self, kernel: &Kernel, pinned: &BlockSizes) -> Vec<Schedule> {
        gpu::candidates(kernel, &self.target, pinned)
    }

    fn neighbours(&self, kernel: &Kernel, schedule: &Schedule) -> Vec<Schedule> {
        gpu::neighbours(kernel, &self.target, schedule)
    }

    fn estimate(&self, kernel: &Kernel, schedule: &Schedule) -> Option<ferrion_codegen::Estimate> {
        gpu::estimate(kernel, &self.target, schedule)
    }

    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
        cache: &Cache,
        stages: &mut Stages,
    ) -> Result<Box<dyn Code>> {
        let compiled = gpu::compile(kernel, schedule, &self.target, stages)?;
        let cubin = Nvrtc::for_target(&self.target)?.build(&compiled, cache)?;
        let function = Function::load(self.gpu, &compiled, cubin.key, &cubin.image)?;
        Ok(Box::new(Loaded { compiled, cubin, function }))
    }
}

struct Loaded {
    compiled: Compiled,
    cubin: Cubin,
    function: Arc<Function>,
}

impl Code for Loaded {
    fn generated(&self) -> Generated<'_> {
        Generated::Cuda(&self.compiled)
    }

    fn cubin(&self) -> Option<&Cubin> {
        Some(&self.cubin)
    }

    fn keep_loaded(&self) {
        self.function.keep();
    }

    unsafe fn launch(&self, launch: &Launch, _host: &mut dyn Host) -> Result<()> {
        // SAFETY: it asks what the caller has promised.
        unsafe { self.function.launch(&self.compiled, launch.tensors, launch.scalars, launch.stream) }
    }
}
