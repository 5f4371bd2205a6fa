//! Turns a graph of tensor operations into a program of few launches.
//!
//! A [`Graph`] is a list of statements over flat buffers. Each writes a formula of other buffers' elements,
//! or launches a ready kernel, such as a product or a user's own. Views are only offsets and strides. For `y
//! = (x @ w).relu(); z = y.sum(1)`:
//!
//! | Stage | Does | Gives |
//! |---|---|---|
//! | `inline` | Puts cheap statements in their readers | the product; `relu` and `sum` as one |
//! | `merge` | Joins groups if `cost` says so | `relu` joins the product if `y` is a result |
//! | `loops`, `splice` | Write a group's own kernel, or its formulas into the ready one | two kernels |
//! | `memory` | Lets temporaries share memory | the program |
//!
//! Sizes are expressions of the graph's variables. Each decision follows their example values, and whatever
//! it relies on becomes a condition of the program.

mod body;
mod cost;
mod count;
mod emit;
mod formula;
mod group;
mod index;
mod inline;
mod loops;
mod memory;
mod merge;
mod ports;
mod splice;

pub use cost::Machine;
pub use formula::Formula;

use count::{Count, Sizes};
use ferrion_ir::program::{Buffer, Expr, Program, Variable, VariableData, View, Work};
use ferrion_ir::{AtomicOp, BinaryOp, DType, Kernel, Location, Number, PrimaryMap, Result};
use std::sync::Arc;

#[derive(Default)]
pub struct Graph {
    /// No integer among them is negative, unless only numbers read it.
    pub variables: PrimaryMap<Variable, VariableData>,
    pub examples: Vec<Number>,
    pub conditions: Vec<Expr>,
    /// The caller's tensors, each at the start of a given buffer.
    pub parameters: Vec<View>,
    pub buffers: PrimaryMap<Buffer, Storage>,
    pub formulas: Vec<Formula>,
    /// They mean what they would if they ran in this order. None is empty, and none reads a buffer that it
    /// writes, unless it is a launch.
    pub statements: Vec<Statement>,
    pub results: Vec<View>,
}

pub struct Storage {
    pub dtype: DType,
    pub elements: Expr,
    /// For a buffer of the caller's, what divides its address.
    pub given: Option<u32>,
    /// Whether no element is written twice, so that its writes need no order.
    pub is_pieced: bool,
}

pub struct Statement {
    pub name: String,
    pub location: Location,
    pub action: Action,
}

pub enum Action {
    Write(Write),
    Launch(Launch),
}

/// For each position in `sizes`, the first being the slowest, it writes `value` to `target`.
pub struct Write {
    pub sizes: Vec<Expr>,
    pub target: Place,
    pub value: Element,
    /// Joins the values along so many of the last dimensions, in which the target's strides are 0.
    pub reduction: Option<(BinaryOp, usize)>,
    /// Joins each value with the old one, in no fixed order.
    pub combine: Option<AtomicOp>,
}

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub tensors: Vec<View>,
    pub scalars: Vec<Expr>,
    /// The config that its user gave it, in any spelling.
    pub config: Option<String>,
}

/// An element of a buffer, for each position of a statement.
pub struct Place {
    pub buffer: Buffer,
    pub offset: Expr,
    pub strides: Vec<Expr>,
    pub picks: Vec<Pick>,
}

/// A step that the data decides: `index * stride`. The launch fails unless the index is below `bound`.
pub struct Pick {
    pub index: Element,
    pub bound: Expr,
    pub stride: Expr,
    /// Whether a negative index counts from the end.
    pub wraps: bool,
}

/// A number for each position of a statement.
pub enum Element {
    Load(Place),
    Number(Expr, DType),
    /// The sum of the coordinates times these strides, as an `I64`.
    Position(Vec<Expr>),
    /// One of [`Graph::formulas`].
    Apply(usize, Vec<Element>),
    /// It always rounds. The conversion of a statement's value to its buffer's dtype may be left out.
    Convert(Box<Element>, DType),
}

pub struct Fused {
    /// Each step allocates or launches.
    pub program: Program,
    /// For each launch, its kernel and the statements that it computes. One that is computed twice is listed
    /// twice.
    pub origins: Vec<(usize, Vec<usize>)>,
}

struct Memory {
    dtype: DType,
    elements: Count,
    alignment: u32,
    is_given: bool,
    /// Whether the caller sees it afterwards.
    is_kept: bool,
    is_pieced: bool,
}

/// What all stages share.
struct Context<'a> {
    graph: &'a Graph,
    machine: Machine,
    sizes: Sizes,
    buffers: PrimaryMap<Buffer, Memory>,
}

/// What a buffer of the program's own is aligned to, at least.
const ALIGNMENT: u32 = 16;

pub fn fuse(graph: &Graph, machine: Machine) -> Result<Fused> {
    let sizes = Sizes::new(graph.examples.clone());
    let memory = |storage: &Storage| Memory {
        dtype: storage.dtype,
        elements: sizes.count(&storage.elements),
        alignment: storage.given.unwrap_or(ALIGNMENT),
        is_given: storage.given.is_some(),
        is_kept: storage.given.is_some(),
        is_pieced: storage.is_pieced,
    };
    let mut buffers: PrimaryMap<Buffer, Memory> = graph.buffers.values().map(memory).collect();
    graph.results.iter().for_each(|view| buffers[view.buffer].is_kept = true);
    let mut context = Context { graph, machine, sizes, buffers };
    let groups = inline::groups(&mut context);
    let groups = merge::merge(&context, groups);
    let launches = groups.iter().map(|group| group.emit(&context)).collect();
    let program = memory::program(&context, &groups, launches);
    program.verify()?;
    let kernels = program.steps.iter().filter_map(|step| match step.work {
        Work::Launch { kernel, .. } => Some(kernel),
        _ => None,
    });
    let origins = kernels.zip(groups.iter().map(|group| group.origins().into_iter().collect())).collect();
    Ok(Fused { program, origins })
}
