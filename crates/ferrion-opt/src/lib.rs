//! Analyses and rewrites of the tile IR that serve every target. This crate knows a target only by its numbers.

pub mod analysis;
pub mod passes;
mod schedule;

pub use schedule::{BlockSizes, Schedule};
