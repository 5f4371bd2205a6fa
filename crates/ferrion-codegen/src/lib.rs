//! Code generation, as a pure function: a kernel, a schedule and a target in; source text and a launch
//! plan out. This crate knows no driver, no files and no Python.

pub mod analysis;
pub mod cpu;
pub mod gpu;
pub mod passes;
mod schedule;

pub use schedule::{BlockSizes, Schedule};
