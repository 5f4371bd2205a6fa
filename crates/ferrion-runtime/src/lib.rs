//! Builds, caches and launches kernels. This crate knows no Python.

pub mod cache;
pub mod cpu;
pub mod environment;

pub use cache::{Cache, Key, Kind};
