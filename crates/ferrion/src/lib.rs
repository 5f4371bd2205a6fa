//! Writes, tunes and runs tile kernels on CPUs and NVIDIA GPUs, with no Python.
//!
//! A kernel is a function over [`Tensor`]s whose loops are closures. A [`Kernel`] traces it once for each
//! kind of arguments, tunes it, and keeps the result in the cache that the Python front end uses too.
//!
//! ```
//! use ferrion::{Kernel, Tensor, View, dot, fold, tile, zeros};
//!
//! fn matmul(a: Tensor, b: Tensor, out: Tensor) {
//!     tile((a.size(0), b.size(1)), |(rows, columns)| {
//!         let total = fold(a.size(1), zeros((rows, columns)), |total, inner| {
//!             dot(a.load((rows, inner)), b.load((inner, columns)), total)
//!         });
//!         out.store((rows, columns), total);
//!     });
//! }
//!
//! let (a, b, mut out) = ([1.0f32; 6], [2.0f32; 12], [0.0f32; 8]);
//! let matmul = Kernel::new(matmul);
//! matmul.run((View::new(&a, [2, 3])?, View::new(&b, [3, 4])?, View::new_mut(&mut out, [2, 4])?))?;
//! assert_eq!(out, [6.0; 8]);
//! # Ok::<(), ferrion::Error>(())
//! ```
//!
//! # The language
//!
//! Promotion, broadcasting and masking follow the same rules as in Python, since one builder applies them.
//! The function runs only while it is traced, so Rust's own `if` and `for` act at compile time, and values
//! that it captures are constants. [`tile`], [`fold`] and [`when`] make the loops and branches that run.
//!
//! Operations return no `Result`. The first mistake is kept with its line, later operations do nothing, and
//! [`Kernel::run`] returns it. Calling one outside a kernel's function panics.
//!
//! # Features
//!
//! Both are on by default. `ndarray` lets references to arrays be arguments, and `cudarc` adds GPU buffers.
//! Neither needs CUDA to build.

#![warn(missing_docs)]

mod arguments;
#[cfg(feature = "cudarc")]
mod cuda;
mod kernel;
mod language;
mod tuning;
mod view;
mod workspace;

pub use arguments::{Argument, Arguments, Gradient, Gradients, Parameter, Signature};
#[cfg(feature = "cudarc")]
pub use cudarc;
pub use ferrion_ir::{DType, Error, ErrorKind, Precision, Result};
pub use ferrion_tune::Effort;
pub use half::{bf16, f16};
pub use kernel::Kernel;
pub use language::*;
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use view::{Element, View};

#[cfg(all(doctest, feature = "cudarc", feature = "ndarray"))]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
