//! Side tables about a kernel. None of them changes it.

mod affine;
pub mod gradients;
mod indices;
mod merges;
mod uses;

pub use affine::Affine;
pub use indices::{ANY_MULTIPLE, DimFacts, Facts, Indices, lesser_of, size_multiple};
pub use merges::{Merge, Merges, Rescaling, extremum_of, replacement};
pub use uses::{Uses, written_alias_sets};
