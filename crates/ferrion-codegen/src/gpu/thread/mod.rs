//! The thread IR: the program that every thread of a block runs. The printer turns it into CUDA C++ and
//! the simulator runs it, so all decisions are made before it exists.
//!
//! Variables are scalars or arrays of registers. An array's index must be constant once every
//! [`Stmt::Unroll`] is unrolled. Global addresses are `U64`; shared addresses are `I32`, in bytes. Control
//! flow may diverge, but all lanes of a warp reach a shuffle, a barrier or a matrix instruction together.
//! Each hardware statement means what the PTX instruction named beside it does.

mod expr;
mod share;
mod stmt;

pub use expr::{Care, Expr, Node, Packed, Shuffle, Space, Special};
pub use share::share;
pub use stmt::{Mma, Stmt, Wgmma, WgmmaLhs};

use cranelift_entity::{PrimaryMap, entity_impl};
use ferrion_ir::{DType, Error, Loc, Location, Scalar, ScalarParam, Tensor, TensorParam};

pub const WARP: u32 = 32;
pub const WARPGROUP: u32 = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var(u32);
entity_impl!(Var, "r");

#[derive(Clone, Debug)]
pub struct VarData {
    /// A hint for the printer: any text, and not unique.
    pub name: String,
    pub dtype: DType,
    /// `None` for a scalar.
    pub length: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub name: String,
    pub tensors: PrimaryMap<Tensor, TensorParam>,
    pub scalars: PrimaryMap<Scalar, ScalarParam>,
    pub locations: PrimaryMap<Loc, Location>,
    pub vars: PrimaryMap<Var, VarData>,
    pub body: Vec<Stmt>,
    /// How many blocks must fit on a multiprocessor, as `__launch_bounds__` takes it. Each thread starts
    /// with `65536 / (threads * min_blocks)` registers at most, rounded down to a multiple of 8.
    pub min_blocks: u32,
    /// Whether atomics and fences reach other GPUs and the host.
    pub system_scope: bool,
    /// What [`Stmt::Fail`] reports, by number.
    pub failures: Vec<Error>,
    /// Whether it only leaves the number in memory, for a second kernel to report.
    pub defers_failure: bool,
}

impl Program {
    /// Whether it waits by itself for the kernel ahead of it in the stream, so that it may be launched early.
    pub fn starts_early(&self) -> bool {
        self.body.iter().any(|stmt| matches!(stmt, Stmt::WaitForEarlierKernel))
    }
}
