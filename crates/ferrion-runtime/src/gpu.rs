//! The GPU back end's entry points. Each is the back end's own where it has one, and refuses otherwise.
#![allow(dead_code, unused_imports)]

pub use ferrion_codegen::gpu::{Plan, Target};
pub use outer::{candidates, compile, neighbours, simulate};

mod outer {
    use super::{Plan, Target};
    use ferrion_codegen::{BlockSizes, Schedule};
    use ferrion_ir::{Error, ErrorKind, Host, Kernel, Memory, Result};

    pub fn compile(k: &Kernel, s: &Schedule, t: &Target) -> Result<Plan> {
        fn compile(_: &Kernel, _: &Schedule, _: &Target) -> Result<Plan> {
            Err(Error::new(ErrorKind::Unsupported, "this build has no GPU back end"))
        }
        {
            use ferrion_codegen::gpu::*;
            compile(k, s, t)
        }
    }

    pub fn candidates(k: &Kernel, t: &Target, p: &BlockSizes) -> Vec<Schedule> {
        fn candidates(k: &Kernel, _: &Target, p: &BlockSizes) -> Vec<Schedule> {
            crate::Engine::Interpreter.candidates(k, p).unwrap_or_default()
        }
        {
            use ferrion_codegen::gpu::*;
            candidates(k, t, p)
        }
    }

    pub fn neighbours(k: &Kernel, t: &Target, s: &Schedule) -> Vec<Schedule> {
        fn neighbours(_: &Kernel, _: &Target, _: &Schedule) -> Vec<Schedule> {
            Vec::new()
        }
        {
            use ferrion_codegen::gpu::*;
            neighbours(k, t, s)
        }
    }

    pub fn simulate(p: &Plan, m: &Memory, s: &[u64], h: &mut dyn Host) -> Result<()> {
        fn simulate(_: &Plan, _: &Memory, _: &[u64], _: &mut dyn Host) -> Result<()> {
            Err(Error::new(ErrorKind::Unsupported, "this build has no simulator"))
        }
        {
            use ferrion_codegen::gpu::*;
            simulate(p, m, s, h)
        }
    }
}
