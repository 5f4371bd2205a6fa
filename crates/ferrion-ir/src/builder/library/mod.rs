//! Functions on blocks, composed from the rules.

mod bessel;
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
pub(super) mod table;
pub(super) mod whole;

pub use functions::Function;
pub use packed::{Scaled, ScaledFormat};
pub use reduce::{Along, Combiner, Reduction};
pub(crate) use table::composite_parameters;
pub use table::function_names;
