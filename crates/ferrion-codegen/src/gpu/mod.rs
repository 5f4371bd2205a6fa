//! The back end for NVIDIA GPUs.

mod choices;
mod compile;
mod decide;
mod layout;
mod lower;
mod plan;
mod print;
mod remarks;
mod simulate;
mod space;
pub mod thread;
mod transform;

pub use compile::compile;
pub use plan::{Compiled, Target, TensorMap};
pub use simulate::simulate;
pub use space::{candidates, neighbours};
