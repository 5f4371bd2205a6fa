//! The four ways to run a kernel, behind one interface.

use crate::cuda::Gpu;
use crate::cuda::nvrtc::Nvrtc;
use crate::environment::{flag, variable};
use crate::{Device, cpu, without_panic};
use ferrion_codegen::{self as codegen, BlockSizes, Schedule, gpu};
use ferrion_ir::{Error, ErrorKind, Kernel, Result, SymbolDef};

/// What the user asks for, whatever the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Native,
    Interpret,
    Simulate(gpu::Target),
}

impl Mode {
    pub fn from_environment() -> Result<Mode> {
        match variable("SIMULATE") {
            _ if flag("INTERPRET") => Ok(Mode::Interpret),
            Some(name) if flag("SIMULATE") => Mode::from_name(&name),
            _ => Ok(Mode::Native),
        }
    }

    /// `sm_90/4` is that GPU with 4 multiprocessors, on which a persistent block gets several small tiles.
    pub fn from_name(name: &str) -> Result<Mode> {
        if let Some((gpu, count)) = name.split_once('/')
            && let (Mode::Simulate(target), Ok(multiprocessors @ 1..=1024)) =
                (Mode::from_name(gpu)?, count.parse())
        {
            return Ok(Mode::Simulate(gpu::Target { multiprocessors, ..target }));
        }
        match name {
            "native" => Ok(Mode::Native),
            "interpreter" => Ok(Mode::Interpret),
            "sm_80" => Ok(Mode::Simulate(gpu::Target::A100)),
            "sm_90" | "sm_90a" => Ok(Mode::Simulate(gpu::Target::H100)),
            _ => Err(Error::new(ErrorKind::InvalidConfig, format!("there is no simulator for {name:?}"))
                .remedy("Set FERRION_SIMULATE to sm_80 or sm_90.")),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Engine {
    Cuda(&'static Gpu),
    Cpu(codegen::cpu::Target, &'static cpu::Compiler),
    Interpreter,
    /// With `nvrtc`, each kernel is also compiled, to show that its source is sound.
    Simulator {
        target: gpu::Target,
        nvrtc: bool,
    },
}

impl Engine {
    /// `threads` is how many threads CPU kernels should plan for.
    pub fn new(mode: Mode, device: Device, threads: usize) -> Result<Engine> {
        Ok(match (mode, device) {
            (Mode::Interpret, _) => Engine::Interpreter,
            (Mode::Simulate(target), _) => Engine::Simulator { target, nvrtc: flag("SIMULATE_NVRTC") },
            (Mode::Native, Device::Cpu) => Engine::Cpu(cpu::target(threads)?, cpu::Compiler::find()?),
            (Mode::Native, Device::Cuda(ordinal)) => Engine::Cuda(Gpu::get(ordinal)?),
        })
    }

    /// Whether its times say anything about a config.
    pub fn is_native(&self) -> bool {
        matches!(self, Engine::Cuda(_) | Engine::Cpu(..))
    }

    /// The hardware, as a table of tuned configs names it.
    pub fn name(&self) -> String {
        match self {
            Engine::Cuda(gpu) => gpu.name.clone(),
            Engine::Cpu(target, _) => format!("CPU {}", target.isa.name()),
            Engine::Interpreter => "interpreter".into(),
            Engine::Simulator { target, .. } => format!("simulated sm_{}", target.capability),
        }
    }

    /// The name and version of what turns its source into machine code.
    pub fn compiler(&self) -> Result<String> {
        Ok(match self {
            Engine::Cuda(_) => Nvrtc::get().map(|nvrtc| format!("NVRTC {:?}", nvrtc.version))?,
            Engine::Cpu(_, compiler) => compiler.identity().into(),
            Engine::Interpreter | Engine::Simulator { .. } => "none".into(),
        })
    }

    /// Everything about the hardware and its compiler that a tuned config depends on.
    pub fn identity(&self) -> Result<String> {
        let target = match self {
            Engine::Cuda(Gpu { target, .. }) | Engine::Simulator { target, .. } => format!("{target:?}"),
            Engine::Cpu(target, _) => format!("{target:?}"),
            Engine::Interpreter => String::new(),
        };
        Ok(format!("{} {target} {}", self.name(), self.compiler()?))
    }

    /// The cost model's ranking, best first and never empty. Sites in `pinned` keep their size.
    pub fn candidates(&self, kernel: &Kernel, pinned: &BlockSizes) -> Result<Vec<Schedule>> {
        without_panic(|| {
            let ranked = match self {
                Engine::Cuda(Gpu { target, .. }) | Engine::Simulator { target, .. } => {
                    gpu::candidates(kernel, target, pinned)
                }
                Engine::Cpu(target, _) => codegen::cpu::candidates(kernel, target, pinned),
                Engine::Interpreter => interpreter_schedules(kernel, pinned),
            };
            if ranked.is_empty() {
                Err(Error::internal("the cost model gave no schedule"))
            } else {
                Ok(ranked)
            }
        })
    }

    pub fn neighbours(&self, kernel: &Kernel, schedule: &Schedule) -> Result<Vec<Schedule>> {
        without_panic(|| {
            Ok(match self {
                Engine::Cuda(Gpu { target, .. }) | Engine::Simulator { target, .. } => {
                    gpu::neighbours(kernel, target, schedule)
                }
                Engine::Cpu(target, _) => codegen::cpu::neighbours(kernel, target, schedule),
                Engine::Interpreter => Vec::new(),
            })
        })
    }
}

/// Tiles that are large enough to hide the cost of each operation, then others in case those do not fit.
fn interpreter_schedules(kernel: &Kernel, pinned: &BlockSizes) -> Vec<Schedule> {
    let with_size = |wanted: u64, within_extent: bool| {
        let sizes = kernel.symbols.values().filter_map(|symbol| match *symbol {
            SymbolDef::Tuned { site, min, max, extent } => {
                let whole = extent.filter(|_| within_extent).map_or(max, u64::next_power_of_two);
                Some((site, pinned.get(&site).copied().unwrap_or(wanted.min(whole).min(max).max(min))))
            }
            _ => None,
        });
        Schedule { block_sizes: sizes.collect(), ..Schedule::default() }
    };
    vec![with_size(32, true), with_size(32, false), with_size(256, false), with_size(1, true)]
}
