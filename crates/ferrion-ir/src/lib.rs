//! The tile IR: what one root loop of a kernel computes, with nothing of how or where.
//!
//! A [`Kernel`] is structured SSA over blocks, kept in tables with typed indices. The language's implicit
//! rules (broadcasting, promotion, masks) are applied when it is built, so here everything is explicit.
//! This crate knows no target, no Python and no files.

pub mod algebra;
pub mod builder;
mod composite;
mod dtype;
mod error;
mod interpret;
mod kernel;
pub mod lanes;
mod memory;
mod number;
mod op;
pub mod program;
mod signature;
pub mod testing;
mod text;
mod types;
mod verify;

pub use composite::{Argument, Composite, Input};
pub use cranelift_entity::{EntityRef, PrimaryMap, SecondaryMap};
pub use dtype::DType;
pub use error::{Error, ErrorKind, Location, Result};
pub use interpret::interpret;
pub use kernel::{Definition, Inst, InstData, Kernel, Loc, Region, RegionData, Value, ValueData};
pub use memory::{Host, Memory, Span, pause};
pub use number::Number;
pub use op::*;
pub use signature::*;
pub use text::parse;
pub use types::{Axis, Site, Symbol, SymbolDef, Type};
pub use verify::verify;

/// Declares a fieldless enum whose variants each have a fixed spelling.
macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $text,)* }
            }

            pub fn from_name(text: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == text)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
pub(crate) use named_enum;
