//! The back end for NVIDIA GPUs.

mod plan;
pub mod thread;

pub use plan::{Plan, Target, TensorMap};
