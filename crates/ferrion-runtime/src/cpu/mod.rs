//! Builds, loads and runs kernels on this machine's CPU.

mod compiler;
mod function;
mod host;
mod memory;
mod threads;

pub use compiler::Compiler;
pub use function::Function;
pub use host::{supported_isas, target};
