//! The back end for NVIDIA GPUs.

mod choices;
mod compile;
mod compiled;
mod decide;
mod layout;
mod lower;
mod print;
mod remarks;
mod roles;
pub mod simulate;
mod space;
mod target;
pub mod thread;
mod transform;

pub use compile::compile;
pub use compiled::{Compiled, TensorMap};
pub use simulate::simulate;
pub use space::{candidates, expectation as estimate, neighbours};
pub use target::{Feature, Target};
