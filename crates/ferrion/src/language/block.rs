//! Blocks, and the operations on them that are not elementwise.

use super::trace::{Trace, misuse, step};
use super::{Call, Items};
use ferrion_ir::builder::{self, Builder, Function, Operand};
use ferrion_ir::{DType, Result};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Constant(Operand),
    Parameter(usize),
    Traced {
        root: u64,
        operand: Operand,
    },
    /// The result of a step that failed, or that came after one.
    Lost,
}

/// A value in a kernel: a small immutable tensor that one program holds, or a number.
///
/// The arithmetic and bit operators work between blocks and with Rust's numbers. As in PyTorch, `/` always
/// gives floats and `%` takes the divisor's sign. Dimensions below 0 count from the end.
#[derive(Clone, Copy, Debug)]
pub struct Block(Kind);

macro_rules! constants {
    ($($type:ty: |$value:ident| $operand:expr;)*) => {$(
        impl From<$type> for Block {
            fn from($value: $type) -> Self {
                Block(Kind::Constant($operand))
            }
        }
    )*};
}

constants! {
    bool: |value| Operand::Bool(value);
    i32: |value| Operand::Int(value.into());
    i64: |value| Operand::Int(value.into());
    usize: |value| Operand::Int(value as i128);
    f32: |value| Operand::Float(value.into());
    f64: |value| Operand::Float(value);
}

impl Trace {
    pub(super) fn operand(&mut self, block: Block) -> Result<Operand> {
        match block.0 {
            Kind::Constant(operand) => Ok(operand),
            Kind::Parameter(index) => self.number(index),
            Kind::Traced { root, operand } => self.builder_of(root).map(|_| operand),
            Kind::Lost => Err(misuse("this value comes from a trace that failed")),
        }
    }

    pub(super) fn operands(&mut self, blocks: &[Block]) -> Result<Vec<Operand>> {
        blocks.iter().map(|&block| self.operand(block)).collect()
    }

    pub(super) fn wrap(&mut self, operand: impl Into<Operand>) -> Result<Block> {
        Ok(Block(Kind::Traced { root: self.root()?.id, operand: operand.into() }))
    }
}

/// One step that makes a block from `inputs`.
#[track_caller]
fn build<T: Into<Operand>>(
    inputs: &[Block],
    work: impl FnOnce(&mut Builder, &[Operand]) -> Result<T>,
) -> Block {
    Block::or_lost(step(|trace| {
        let operands = trace.operands(inputs)?;
        let made = work(trace.builder()?, &operands)?;
        trace.wrap(made)
    }))
}

/// A block of `f32` zeros. Each item of `shape` is a length or a [`super::Tile`].
#[track_caller]
pub fn zeros(shape: impl Items<Block>) -> Block {
    full(shape, 0.0, DType::F32)
}

/// A block with `value` in every element.
#[track_caller]
pub fn full(shape: impl Items<Block>, value: impl Into<Block>, dtype: DType) -> Block {
    let inputs = [vec![value.into()], shape.items()].concat();
    build(&inputs, |builder, operands| builder.full(&operands[1..], operands[0], Some(dtype)))
}

/// The integers from 0 up to `length`.
#[track_caller]
pub fn arange(length: usize) -> Block {
    build(&[length.into()], |builder, stop| builder.arange(Operand::Int(0), stop[0], Operand::Int(1), None))
}

/// `total + lhs @ rhs`, in the dtype of `total`.
#[track_caller]
pub fn dot(lhs: Block, rhs: Block, total: Block) -> Block {
    build(&[lhs, rhs, total], |builder, operands| {
        let [lhs, rhs, total] = [0, 1, 2].map(|index| builder.as_block(operands[index]));
        builder.dot(lhs, rhs, Some(total), None)
    })
}

/// The elementwise function that PyTorch calls `name`, for those that have no method: `apply("atan2", &[y, x])`.
#[track_caller]
pub fn apply(name: &str, operands: &[Block]) -> Block {
    if operands.len() <= 2
        && Function::from_name(name).is_some_and(|function| function.arity() == operands.len())
    {
        return operands.iter().fold(Call::new(name), |call, &operand| call.with(operand)).block();
    }
    build(operands, |builder, operands| match Function::from_name(name) {
        Some(function) if function.arity() == operands.len() => builder.apply(function, operands),
        Some(function) => {
            Err(misuse(format!("`{name}` takes {} operands, not {}", function.arity(), operands.len())))
        }
        None => Err(misuse(format!("there is no elementwise function {name:?}"))),
    })
}

macro_rules! along_a_dimension {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self, dim: i64) -> Block {
            Call::new(stringify!($name)).with(self).with(dim).block()
        }
    )*};
}

impl Block {
    pub(crate) fn parameter(index: usize) -> Block {
        Block(Kind::Parameter(index))
    }

    pub(super) fn or_lost(block: Option<Block>) -> Block {
        block.unwrap_or(Block(Kind::Lost))
    }

    #[track_caller]
    fn map(self, work: impl FnOnce(&mut Builder, builder::Block) -> Result<builder::Block>) -> Block {
        build(&[self], |builder, operands| {
            let block = builder.as_block(operands[0]);
            work(builder, block)
        })
    }

    /// The same numbers in another dtype.
    #[track_caller]
    pub fn to(self, dtype: DType) -> Block {
        build(&[self], |builder, operands| Ok(builder.to(operands[0], dtype)))
    }

    /// The same numbers, through which no gradient passes.
    #[track_caller]
    pub fn detach(self) -> Block {
        self.map(|builder, block| Ok(builder.detach(block)))
    }

    /// `on_true` where this block of booleans holds, and `on_false` elsewhere.
    #[track_caller]
    pub fn select(self, on_true: impl Into<Block>, on_false: impl Into<Block>) -> Block {
        build(&[self, on_true.into(), on_false.into()], |builder, all| builder.select(all[0], all[1], all[2]))
    }

    /// `self @ rhs`, summed in `f32`, or in `i32` for bytes, and left in that dtype.
    #[track_caller]
    pub fn matmul(self, rhs: Block) -> Block {
        build(&[self, rhs], |builder, operands| {
            let [lhs, rhs] = [0, 1].map(|index| builder.as_block(operands[index]));
            builder.dot(lhs, rhs, None, None)
        })
    }

    /// The last two dimensions exchanged.
    #[track_caller]
    pub fn t(self) -> Block {
        self.map(|builder, block| builder.transpose(block, -2, -1))
    }

    /// Dimension `d` of the result is dimension `order[d]` of this block.
    #[track_caller]
    pub fn permute(self, order: &[i64]) -> Block {
        self.map(|builder, block| builder.permute(block, order))
    }

    /// A new dimension of length 1 at `dim`.
    #[track_caller]
    pub fn unsqueeze(self, dim: i64) -> Block {
        self.map(|builder, block| builder.unsqueeze(block, dim))
    }

    /// The same elements in row-major order. One length may be -1.
    #[track_caller]
    pub fn reshape(self, shape: impl Items<Block>) -> Block {
        build(&[vec![self], shape.items()].concat(), |builder, operands| {
            let block = builder.as_block(operands[0]);
            builder.reshape(block, &operands[1..])
        })
    }

    along_a_dimension! {
        /// The sum along `dim`. Like every reduction, it leaves out the lanes past the end of a tile.
        sum;
        /// The product along `dim`.
        prod;
        /// The greatest value along `dim`.
        amax;
        /// The least value along `dim`.
        amin;
        /// The mean along `dim`.
        mean;
        /// The first position in the block of the greatest value along `dim`.
        argmax;
        /// The running sum along `dim`.
        cumsum;
        /// The softmax along `dim`.
        softmax;
    }
}
