//! One root loop, ready to run on one engine.

use crate::cuda::nvrtc::{Cubin, Nvrtc};
use crate::cuda::{Function, Gpu, Stream};
use crate::{Cache, Device, Engine, Key, Kind, cpu, staging, without_panic};
use ferrion_codegen::{self as codegen, Schedule, gpu};
use ferrion_ir::{Host, Kernel, Memory, Result};
use std::sync::Arc;

/// Where a launch runs, and on what.
pub struct Launch<'a> {
    pub device: Device,
    /// For a GPU.
    pub stream: Stream,
    /// For the CPU: the most threads to use.
    pub threads: usize,
    /// The address of each tensor's first element.
    pub tensors: &'a [u64],
    pub scalars: &'a [u64],
}

#[expect(clippy::large_enum_variant, reason = "an executable is made once and kept behind an `Arc`")]
enum Code {
    Cuda(gpu::Plan, Arc<Function>),
    Cpu(codegen::cpu::Plan, cpu::Program),
    Interpreted(Kernel),
    Simulated(Kernel, gpu::Plan),
}

pub struct Executable {
    code: Code,
    cubin: Option<Cubin>,
}

impl Executable {
    pub fn build(engine: Engine, kernel: &Kernel, schedule: &Schedule, cache: &Cache) -> Result<Executable> {
        without_panic(|| {
            let (code, cubin) = match engine {
                Engine::Cuda(gpu) => {
                    let plan = gpu::compile(kernel, schedule, &gpu.target)?;
                    let cubin = Nvrtc::get()?.build(&plan, cache)?;
                    let function = Function::load(gpu, &plan, cubin.key, &cubin.image)?;
                    (Code::Cuda(plan, function), Some(cubin))
                }
                Engine::Cpu(target, compiler) => {
                    let plan = codegen::cpu::compile(kernel, schedule, &target)?;
                    let program = build_for_cpu(&plan, compiler, cache)?;
                    (Code::Cpu(plan, program), None)
                }
                Engine::Interpreter => (
                    Code::Interpreted(kernel.specialise(&|site| schedule.block_sizes.get(&site).copied())?),
                    None,
                ),
                Engine::Simulator { target, nvrtc } => {
                    let plan = gpu::compile(kernel, schedule, &target)?;
                    let cubin = nvrtc.then(|| Nvrtc::get()?.build(&plan, cache)).transpose()?;
                    (Code::Simulated(kernel.clone(), plan), cubin)
                }
            };
            Ok(Executable { code, cubin })
        })
        .map_err(|error| error.at(&kernel.locations[kernel.loc]))
    }

    /// CUDA C++, C, or the tile IR that the interpreter runs.
    pub fn source(&self) -> String {
        match &self.code {
            Code::Cuda(plan, _) | Code::Simulated(_, plan) => plan.source.clone(),
            Code::Cpu(plan, _) => plan.source.clone(),
            Code::Interpreted(kernel) => kernel.to_string(),
        }
    }

    pub fn gpu_plan(&self) -> Option<&gpu::Plan> {
        match &self.code {
            Code::Cuda(plan, _) | Code::Simulated(_, plan) => Some(plan),
            Code::Cpu(..) | Code::Interpreted(_) => None,
        }
    }

    pub fn cpu_plan(&self) -> Option<&codegen::cpu::Plan> {
        match &self.code {
            Code::Cpu(plan, _) => Some(plan),
            _ => None,
        }
    }

    pub fn cubin(&self) -> Option<&Cubin> {
        self.cubin.as_ref()
    }

    /// Executables with the same identity do the same at the same speed.
    pub fn identity(&self) -> Key {
        let launch = self.gpu_plan().map(|plan| (plan.threads, plan.shared_bytes, plan.resident_blocks));
        Key::of(&[&self.source(), &format!("{launch:?}")])
    }

    /// Call this before any launch that a CUDA graph might capture.
    pub fn keep_loaded(&self) {
        if let Code::Cuda(_, function) = &self.code {
            function.keep();
        }
    }

    /// On a GPU this queues the kernel; otherwise it returns when the kernel has ended.
    ///
    /// # Safety
    /// [`crate::Signature::admit`] must have admitted the arguments, on the device that this was built for,
    /// and their memory must stay valid until the kernel ends.
    #[inline]
    pub unsafe fn launch(&self, launch: &Launch, host: &mut dyn Host) -> Result<()> {
        let Launch { tensors, scalars, .. } = *launch;
        // SAFETY: each callee asks what the caller has promised.
        without_panic(|| unsafe {
            match &self.code {
                Code::Cuda(plan, function) => function.launch(plan, tensors, scalars, launch.stream),
                Code::Cpu(_, program) => program.launch(tensors, scalars, launch.threads),
                Code::Interpreted(kernel) => {
                    on_host(kernel, launch, |memory| ferrion_ir::interpret(kernel, memory, scalars, host))
                }
                Code::Simulated(kernel, plan) => {
                    on_host(kernel, launch, |memory| gpu::simulate(plan, memory, scalars, host))
                }
            }
        })
    }
}

fn build_for_cpu(plan: &codegen::cpu::Plan, compiler: &cpu::Compiler, cache: &Cache) -> Result<cpu::Program> {
    let key = Key::of(&[compiler.identity(), &format!("{:?}", plan.options), &plan.source]);
    let library = match cache.load(Kind::Binary, key) {
        Some(library) => library,
        None => {
            let library = compiler.build(plan)?;
            cache.store(Kind::Binary, key, &format!("{} for the CPU", plan.entry), &library);
            library
        }
    };
    // SAFETY: the key holds all that the library depends on, the instruction set included.
    unsafe { cpu::Program::load(plan, &library) }
}

/// Runs `run` on the launch's tensors, or on copies of them if they are on a GPU.
///
/// # Safety
/// As for [`Executable::launch`].
unsafe fn on_host(kernel: &Kernel, launch: &Launch, run: impl FnOnce(&Memory) -> Result<()>) -> Result<()> {
    let run = |addresses: &[u64]| {
        // SAFETY: these are the caller's tensors, or copies that are laid out alike.
        run(&unsafe { Memory::from_addresses(&kernel.tensors, addresses, launch.scalars) })
    };
    match launch.device {
        Device::Cpu => run(launch.tensors),
        // SAFETY: the caller vouches for the tensors.
        Device::Cuda(ordinal) => unsafe { staging::on_copies(Gpu::get(ordinal)?, kernel, launch, run) },
    }
}
