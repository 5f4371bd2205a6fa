//! The back end for NVIDIA GPUs.

mod plan;

pub use plan::{Plan, Target, TensorMap};
