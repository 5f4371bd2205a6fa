//! A GPU's code, run on the host.

pub mod journal;

use super::staging::on_host;
use super::{Backend, Code, Generated, Launch};
use crate::Cache;
use crate::cuda::nvrtc::{Cubin, Nvrtc};
use ferrion_codegen::gpu::{self, Compiled, Target};
use ferrion_codegen::{BlockSizes, Schedule};
use ferrion_ir::{Host, Kernel, Result};
use ferrion_opt::Stages;

pub struct Simulator {
    pub target: Target,
    pub nvrtc: bool,
}

impl Backend for Simulator {
    fn name(&self) -> String {
        format!("simulated {}", self.target.name())
    }

    fn compiler(&self) -> Result<String> {
        Ok("none".into())
    }

    fn identity(&self) -> Result<String> {
        Ok(format!("{} {:?}", self.name(), self.target))
    }

    fn is_native(&self) -> bool {
        false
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
        let cubin = self.nvrtc.then(|| Nvrtc::get()?.build(&compiled, cache)).transpose()?;
        Ok(Box::new(Simulated { kernel: kernel.clone(), compiled, cubin }))
    }
}

struct Simulated {
    kernel: Kernel,
    compiled: Compiled,
    cubin: Option<Cubin>,
}

impl Code for Simulated {
    fn generated(&self) -> Generated<'_> {
        Generated::Cuda(&self.compiled)
    }

    fn cubin(&self) -> Option<&Cubin> {
        self.cubin.as_ref()
    }

    unsafe fn launch(&self, launch: &Launch, host: &mut dyn Host) -> Result<()> {
        // SAFETY: it asks what the caller has promised.
        unsafe {
            on_host(&self.kernel, launch, |memory| {
                journal::as_rank(|rank| {
                    gpu::simulate::simulate_as(rank, &self.compiled, memory, launch.scalars, host)
                })
            })
        }
    }
}
