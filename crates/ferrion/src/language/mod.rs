//! The kernel language as Rust functions. Each hands its operands to the IR's builder, which has the rules.

mod block;
mod call;
mod loops;
mod operators;
mod tensor;
pub(crate) mod trace;

pub use block::{Block, apply, arange, dot, full, zeros};
pub use call::{Call, Passed};
pub use loops::{BlockSize, Carried, Span, Spans, Tile, fold, span, tile, when};
pub use tensor::{Index, Items, NewAxis, Tensor};
