//! Functions on blocks, composed from the rules.

pub(super) mod dot;
pub(super) mod elementwise;
pub(super) mod formulas;
pub(super) mod functions;
pub(super) mod packed;
pub(super) mod reduce;
pub(super) mod reshape;
pub(super) mod select;
pub(super) mod shape;
pub(super) mod sort;
pub(super) mod special;
pub(super) mod statistics;
pub(super) mod whole;

pub use functions::Function;
pub use packed::{Scaled, ScaledFormat};
pub use reduce::{Along, Combiner, Reduction};

pub(crate) fn composite_parameters(_name: &str) -> Option<Vec<&'static str>> {
    None
}
