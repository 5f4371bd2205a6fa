//! The text form. `Display` writes it and [`parse`] reads it back, keeping the numbers of the values.
//!
//! ```
//! let kernel = ferrion_ir::parse(r#"
//!     kernel "row_sums"
//!     tensor t0 "x": f32[s0, 5] strides [5, 1] align 16 alias 0
//!     tensor t1 "out": f32[s0] strides [1] align 16 alias 1
//!     scalar s0 "rows": i32
//!     symbol b0 = tuned site 0 min 1 max 64
//!     grid 0 to s0 tile b0
//!     {
//!       v0: i32 = program_id 0
//!       v1: i32 = length b0
//!       v2: i32 = mul v0, v1
//!       v3: i32[b0] = view v2 [_]
//!       v4: i32[b0] = iota
//!       v5 "row": i32[b0] = add v3, v4
//!       v6: i32[5] = iota
//!       v7: i32[b0, 5] = view v5 [0, _]
//!       v8: i32[b0, 5] = view v6 [_, 0]
//!       v9: f32[b0, 5] = load t0[v7, v8]  // The interpreter masks the rows past the end.
//!       v10: f32[b0] = reduce v9 dim 1 add
//!       store t1[v5] value v10
//!     }
//! "#).unwrap();
//! assert_eq!(ferrion_ir::parse(&kernel.to_string()).unwrap().to_string(), kernel.to_string());
//! ```
//!
//! `{:#}` also writes the source locations. In a text without them, each instruction's is its own line.

mod composite;
pub(crate) mod lex;
mod parse;
mod print;

pub use parse::parse;
pub(crate) use print::{list, summary};
