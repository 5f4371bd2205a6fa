//! The loop IR: loops over scalars, vectors and pointers, close enough to C that printing decides nothing.
//!
//! Every vector has the target's lane count, whatever its dtype. Registers hold only `Bool` and the types
//! of 32 and 64 bits: a narrower integer is extended to `I32`, and a narrow float is its bits in an `I32`.
//! No expression can trap, so any may be computed ahead of the test that guards its use.

mod arithmetic;
mod builder;

pub use arithmetic::{in_memory, in_register};
pub use builder::Builder;

use cranelift_entity::{PrimaryMap, entity_impl};
use ferrion_ir::{AtomicOp, BinaryOp, CompareOp, DType, MemoryOrder, Number, UnaryOp};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Expr(u32);
entity_impl!(Expr, "e");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ty {
    Scalar(DType),
    Vector(DType),
    /// To an integer type, `F32` or `F64`.
    Pointer(DType),
}

impl Ty {
    pub fn dtype(self) -> DType {
        let (Ty::Scalar(dtype) | Ty::Vector(dtype) | Ty::Pointer(dtype)) = self;
        dtype
    }

    pub fn is_vector(self) -> bool {
        matches!(self, Ty::Vector(_))
    }

    fn with_dtype(self, dtype: DType) -> Ty {
        if self.is_vector() { Ty::Vector(dtype) } else { Ty::Scalar(dtype) }
    }
}

/// Where the lanes of an access lie, relative to its pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Spread {
    /// There is one, and the access is scalar.
    One,
    Contiguous,
    /// Every other element, and the elements in descending order. Neither takes a mask or 64-bit elements.
    Alternate,
    Backward,
    /// An `I64` scalar: the distance in elements from each lane to the next. It takes no mask.
    Even(Expr),
    /// An `I32` vector of distances in elements.
    Offsets(Expr),
    /// A `U64` vector of addresses. The pointer gives only the type.
    Addresses(Expr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub pointer: Expr,
    /// An `I64` count of elements that is added to the pointer.
    pub index: Expr,
    pub spread: Spread,
    /// Where it is false no memory is touched, and a load gives 0.
    pub mask: Option<Expr>,
}

/// A multiply-add instruction. The pairs and quads treat each 32-bit lane as a group of narrow elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Product {
    Fused,
    Bf16Pairs,
    I16Pairs,
    I8Quads,
    /// The first operand's bytes are unsigned.
    U8I8Quads,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Const(Number),
    Text(String),
    /// A function's parameter, a loop's index or a variable. Only `Read` and `Assign` may name a variable.
    Name,
    Read(Expr),
    /// `0, 1, 2, ...`
    Iota,
    Splat(Expr),
    FirstLane(Expr),
    AnyLane(Expr),
    /// For each lane, the lane of the operand that it takes.
    Shuffle(Expr, Vec<u64>),
    /// Floats only.
    Unary(UnaryOp, Expr),
    /// As in C with wrapping, but that `Min` and `Max` pass NaN on. Divisors and shift counts are valid.
    Binary(BinaryOp, Expr, Expr),
    Compare(CompareOp, Expr, Expr),
    /// The condition may be a scalar when the rest are vectors.
    Select(Expr, Expr, Expr),
    /// As in C, pointers included.
    Cast(Expr),
    Bitcast(Expr),
    /// From the bits of a narrow float to `F32`.
    Widen(DType, Expr),
    Narrow(DType, Expr),
    /// `a * b + c`
    MultiplyAdd(Product, [Expr; 3]),
    Offset(Expr, Expr),
    Load(Place),
    /// A relaxed load.
    Peek(Expr),
    /// Takes a pointer to an integer, the value and, for a compare-exchange, the expected one. It gives
    /// the old value. There is no `Min` or `Max`.
    Atomic(AtomicOp, MemoryOrder, Vec<Expr>),
    /// Writes a scalar or a text as characters at a pointer, and gives the pointer past them.
    Append(Expr, Expr),
    /// As the tile IR's operation.
    Pause(Expr),
}

impl Place {
    pub fn operands(&self) -> Vec<Expr> {
        let lanes = match self.spread {
            Spread::One | Spread::Contiguous | Spread::Alternate | Spread::Backward => None,
            Spread::Even(lanes) | Spread::Offsets(lanes) | Spread::Addresses(lanes) => Some(lanes),
        };
        [self.pointer, self.index].into_iter().chain(lanes).chain(self.mask).collect()
    }
}

impl Node {
    pub fn operands(&self) -> Vec<Expr> {
        match *self {
            Node::Const(_) | Node::Text(_) | Node::Name | Node::Iota => Vec::new(),
            Node::Read(a)
            | Node::Splat(a)
            | Node::FirstLane(a)
            | Node::AnyLane(a)
            | Node::Shuffle(a, _)
            | Node::Unary(_, a)
            | Node::Cast(a)
            | Node::Bitcast(a)
            | Node::Widen(_, a)
            | Node::Narrow(_, a)
            | Node::Pause(a)
            | Node::Peek(a) => vec![a],
            Node::Binary(_, a, b) | Node::Compare(_, a, b) | Node::Offset(a, b) | Node::Append(a, b) => {
                vec![a, b]
            }
            Node::Select(a, b, c) | Node::MultiplyAdd(_, [a, b, c]) => vec![a, b, c],
            Node::Load(place) => place.operands(),
            Node::Atomic(_, _, ref operands) => operands.clone(),
        }
    }

    pub fn has_effect(&self) -> bool {
        matches!(self, Node::Atomic(..) | Node::Append(..) | Node::Pause(_))
    }
}

#[derive(Clone, Debug)]
pub struct ExprData {
    pub node: Node,
    pub ty: Ty,
    /// Any text; the printer makes an identifier of it.
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    /// An earlier entry of [`Module::functions`].
    Function(usize),
    /// `(from, pitch, to, pitch, rows)`: a square of 32-bit elements, of which only `rows` are written.
    Transpose,
    /// `(addresses, values, mask)`: a relaxed atomic addition of `F32` in each lane.
    AddAtomically,
    /// `(pointer)`, which need not be valid.
    Prefetch,
    /// `(begin, end)`: characters to standard output.
    Write,
    /// `()`: a sequentially consistent fence.
    Fence,
}

pub type Block = Vec<Stmt>;

#[derive(Clone, Debug)]
pub enum Stmt {
    /// Any text.
    Comment(String),
    /// Where an expression is computed. Names and literals have none.
    Let(Expr),
    Declare(Expr, Expr),
    Assign(Expr, Expr),
    Store(Place, Expr),
    /// The index is an `I64` that counts up.
    For {
        index: Expr,
        begin: Expr,
        end: Expr,
        step: u64,
        body: Block,
    },
    Forever(Block),
    Break,
    /// From the entry.
    Return(usize),
    If {
        condition: Expr,
        then: Block,
        otherwise: Block,
    },
    Call(Callee, Vec<Expr>),
}

impl Stmt {
    /// The expressions that the statement itself reads, and the blocks inside it.
    pub fn parts(&self) -> (Vec<Expr>, Vec<&Block>) {
        match self {
            Stmt::Comment(_) | Stmt::Let(_) | Stmt::Break | Stmt::Return(_) => (Vec::new(), Vec::new()),
            Stmt::Declare(_, value) | Stmt::Assign(_, value) => (vec![*value], Vec::new()),
            Stmt::Store(place, value) => ([place.operands(), vec![*value]].concat(), Vec::new()),
            Stmt::For { begin, end, body, .. } => (vec![*begin, *end], vec![body]),
            Stmt::Forever(body) => (Vec::new(), vec![body]),
            Stmt::If { condition, then, otherwise } => (vec![*condition], vec![then, otherwise]),
            Stmt::Call(_, arguments) => (arguments.clone(), Vec::new()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Function {
    /// Any text.
    pub name: String,
    pub params: Vec<Expr>,
    pub body: Block,
    pub exprs: PrimaryMap<Expr, ExprData>,
}

#[derive(Clone, Debug)]
pub struct Module {
    pub functions: Vec<Function>,
    pub entry: Function,
}
