//! The back end for NVIDIA GPUs.

mod plan;
mod simulate;
pub mod thread;

pub use plan::{Plan, Target, TensorMap};
pub use simulate::simulate;
