//! Analyses and rewrites of the tile IR that serve every target. This crate knows a target only by its numbers.

pub mod analysis;
pub mod derive;
pub mod fuse;
pub mod legality;
pub mod passes;
mod plan;
mod schedule;
mod stages;

pub use plan::{Plan, Workspace};
pub use schedule::{BlockSizes, Schedule};
pub use stages::{Stage, Stages};
