//! Rewrites of the tile IR that only the GPU needs.

mod grid;
mod legalise;
mod skew;

pub use grid::linearise;
pub use legalise::legalise;
pub use skew::skew;
