//! Code generation, as a pure function: a kernel, a schedule and a target in; source text and a launch
//! plan out. This crate knows no driver, no files and no Python.

pub mod analysis;
pub mod cpu;
pub mod gpu;
pub mod passes;
mod remark;
mod schedule;

pub use remark::Remark;
pub use schedule::{BlockSizes, Schedule};
