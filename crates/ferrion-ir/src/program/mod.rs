//! A program: all that one call of a kernel's function does, its launches and the work around them.
//!
//! The caller gives a value to each variable, and memory to each given buffer. Sizes are expressions of the
//! variables, and the steps mean what host code did only where the conditions hold.
//!
//! ```
//! use ferrion_ir::program::{Work, parse};
//! use ferrion_ir::{DType, Number};
//!
//! let program = parse(r#"
//!     program "twice_the_length"
//!     variable n0 "rows": i64
//!     buffer m0 "x" given bytes mul(n0, 4)
//!     buffer m1 "" bytes mul(n0, 8)
//!     parameter "x" m0: f32[n0] strides [1] offset 0
//!     require le(n0, 100)
//!     allocate m1
//!     fill m1: f32[mul(n0, 2)] strides [1] offset 0 with 0.5
//!     result m1: f32[2, n0] strides [n0, 1] offset 0
//! "#)?;
//! let work = program.work_at(&[Number::from_int(DType::I64, 3)])?;
//! assert!(matches!(work[0], Work::Allocate { bytes: 24, .. }));
//! assert!(program.work_at(&[Number::from_int(DType::I64, 101)]).is_err());
//! # Ok::<(), ferrion_ir::Error>(())
//! ```

mod evaluate;
mod expr;
mod interpret;
mod text;
mod verify;

pub use expr::{Expr, Function};
pub use interpret::interpret;
pub use text::parse;

use crate::{DType, EntityRef, Kernel, Location, Op, PrimaryMap};
use cranelift_entity::entity_impl;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variable(u32);
entity_impl!(Variable, "n");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Buffer(u32);
entity_impl!(Buffer, "m");

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The user's function. Like all names here, it is any text.
    pub name: String,
    pub variables: PrimaryMap<Variable, VariableData>,
    pub buffers: PrimaryMap<Buffer, BufferData>,
    pub parameters: Vec<(String, Parameter)>,
    /// In order: one may guard the divisions of the next.
    pub conditions: Vec<Condition>,
    pub kernels: Vec<Arc<Kernel>>,
    pub steps: Vec<Step>,
    pub results: Vec<View>,
}

/// A number that may change from call to call: a size, an argument or a seed.
#[derive(Clone, Debug)]
pub struct VariableData {
    pub name: String,
    /// `Bool`, `I64` or `F64`.
    pub dtype: DType,
}

/// One storage. Distinct buffers share no memory.
#[derive(Clone, Debug)]
pub struct BufferData {
    pub name: String,
    pub bytes: Expr,
    /// Whether it is older than the call. Any other is made by exactly one step.
    pub is_given: bool,
}

/// A tensor. `S` is the type of its sizes: expressions, or their values at one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View<S = Expr> {
    pub buffer: Buffer,
    pub dtype: DType,
    /// In elements, as are the strides.
    pub offset: S,
    pub sizes: Vec<S>,
    pub strides: Vec<S>,
}

#[derive(Clone, Debug)]
pub enum Parameter {
    Tensor(View),
    Number(Variable),
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub holds: Expr,
    /// The host code that relies on it.
    pub location: Location,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub work: Work,
    pub location: Location,
}

/// `S` is the type of sizes, and `V` that of other numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work<S = Expr, V = Expr> {
    /// Makes a buffer, whose contents are unspecified. `bytes` repeats its size.
    Allocate { buffer: Buffer, bytes: S },
    /// The value is cast to the view's dtype.
    Fill { view: View<S>, value: V },
    /// Runs one of [`Program::kernels`]. The scalars are cast to the dtypes of its parameters.
    Launch { kernel: usize, tensors: Vec<View<S>>, scalars: Vec<V> },
    /// Work that only the front end can do, such as a PyTorch operator. It may read all `operands`, writes
    /// those at the positions `written`, and makes the buffers of `results`.
    Opaque { name: String, operands: Vec<View<S>>, written: Vec<usize>, results: Vec<View<S>> },
}

/// How a step uses a view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Use {
    pub reads: bool,
    pub writes: bool,
}

impl Program {
    /// The views that `work` takes, which leaves out those that it makes.
    pub fn uses<'a, S, V>(&self, work: &'a Work<S, V>) -> Vec<(&'a View<S>, Use)> {
        match work {
            Work::Allocate { .. } => Vec::new(),
            Work::Fill { view, .. } => vec![(view, Use { reads: false, writes: true })],
            Work::Launch { kernel, tensors, .. } => {
                tensors.iter().zip(tensor_uses(&self.kernels[*kernel])).collect()
            }
            Work::Opaque { operands, written, .. } => (operands.iter().enumerate())
                .map(|(at, view)| (view, Use { reads: true, writes: written.contains(&at) }))
                .collect(),
        }
    }

    /// The buffers that some step writes, having got them from the caller or from an earlier step.
    pub fn written(&self) -> BTreeSet<Buffer> {
        let uses = self.steps.iter().flat_map(|step| self.uses(&step.work));
        uses.filter(|(_, how)| how.writes).map(|(view, _)| view.buffer).collect()
    }
}

/// How a kernel uses each of its tensors.
pub fn tensor_uses(kernel: &Kernel) -> Vec<Use> {
    let mut uses = vec![Use::default(); kernel.tensors.len()];
    for op in kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst].op) {
        if let Some(access) = op.access() {
            let how = &mut uses[access.tensor.index()];
            how.reads |= !matches!(op, Op::Store(..));
            how.writes |= match *op {
                // That is how a wait polls.
                Op::Atomic { op: crate::AtomicOp::Or, value, .. } => {
                    kernel.constant(value).is_none_or(|it| it.as_bool())
                }
                _ => !matches!(op, Op::Load(_)),
            };
        } else if let Op::Snippet(snippet) = op {
            snippet
                .tensors
                .iter()
                .for_each(|tensor| uses[tensor.index()] = Use { reads: true, writes: true });
        }
    }
    uses
}

#[cfg(test)]
mod tests;
