//! Builds, loads and runs kernels on this machine's CPU.

mod compiler;
mod host;
mod memory;
mod program;
mod threads;

pub use compiler::Compiler;
pub use host::{supported_isas, target};
pub use program::Program;
