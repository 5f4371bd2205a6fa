//! What the loop IR adds to the scalar builder: variables, loops, and memory.

use super::{Builder, Expr, Function, Loops, Node, Own, Place, Spread, Stmt, Ty, in_register};
use ferrion_ir::algebra::binary_range;
use ferrion_ir::{BinaryOp, DType};

impl Builder {
    pub fn with_lanes(lanes: u64) -> Self {
        Builder::new(Loops { lanes })
    }

    pub fn finish(mut self, name: String, params: Vec<Expr>) -> Function {
        Function { name, params, body: self.close(), exprs: self.exprs }
    }

    pub fn rename(&mut self, expr: Expr, name: &str) {
        self.exprs[expr].name = Some(name.to_owned());
    }

    pub fn declare(&mut self, value: Expr, name: &str) -> Expr {
        let variable = self.name(self.ty(value), name);
        self.push(Stmt::Declare(variable, value));
        variable
    }

    pub fn read(&mut self, variable: Expr) -> Expr {
        self.pinned(Own::Read(variable), self.ty(variable))
    }

    pub fn assign(&mut self, variable: Expr, value: Expr) {
        let value = if self.ty(variable).is_vector() { self.splat(value) } else { value };
        self.push(Stmt::Assign(variable, value));
    }

    /// Opens the body of a loop, and gives its index.
    pub fn open_loop(&mut self, name: &str, begin: Expr, end: Expr, step: u64) -> Expr {
        self.open();
        let index = self.name(Ty::Scalar(DType::I64), name);
        let (first, latest_first) = self.interval(begin);
        let mut last = (self.interval(end).1 - 1).max(first);
        if first == latest_first {
            last -= (last - first) % i128::from(step);
        }
        self.bound(index, (first, last));
        index
    }

    pub fn close_loop(&mut self, index: Expr, begin: Expr, end: Expr, step: u64) {
        let body = self.close();
        self.push(Stmt::For { index, begin, end, step, body });
    }

    /// For lanes that lie `step` elements apart, if there is a better way than a gather.
    pub fn spread(&self, pointer: Expr, step: Expr, is_masked: bool) -> Option<Spread> {
        let can_shuffle = self.dtype(pointer).bytes() < 8;
        match self.as_int(step) {
            Some(1) => Some(Spread::Contiguous),
            _ if is_masked => None,
            Some(2) if can_shuffle => Some(Spread::Alternate),
            Some(-1) if can_shuffle => Some(Spread::Backward),
            _ => Some(Spread::Even(step)),
        }
    }

    /// A scalar load may move out as far as the floor, so nothing inside that may write its place.
    pub fn load(&mut self, place: Place) -> Expr {
        let dtype = in_register(self.dtype(place.pointer));
        let ty = if place.spread == Spread::One { Ty::Scalar(dtype) } else { Ty::Vector(dtype) };
        self.hoisted(Own::Load(place), ty)
    }

    pub fn store(&mut self, place: Place, value: Expr) {
        let value = if place.spread == Spread::One { value } else { self.splat(value) };
        self.push(Stmt::Store(place, value));
    }

    pub fn offset(&mut self, pointer: Expr, index: Expr) -> Expr {
        if self.as_int(index) == Some(0) {
            pointer
        } else {
            self.pure(Own::Offset(pointer, index), self.ty(pointer))
        }
    }

    pub fn index(&mut self, value: impl Into<i128>) -> Expr {
        self.int(DType::I64, value)
    }

    pub fn iota(&mut self, dtype: DType) -> Expr {
        let iota = self.pure(Own::Iota, Ty::Vector(dtype));
        self.bound(iota, (0, i128::from(self.language.lanes) - 1));
        iota
    }

    /// C's conversion between two numeric types that registers hold.
    pub fn convert(&mut self, expr: Expr, dtype: DType) -> Expr {
        self.convert_terms(expr, dtype, 3)
    }

    /// Widens a sum term by term, `depth` levels down, so that addresses stay linear in the loop indices.
    fn convert_terms(&mut self, expr: Expr, dtype: DType, depth: u32) -> Expr {
        let widens = self.ty(expr) == Ty::Scalar(DType::I32) && dtype == DType::I64 && depth > 0;
        match self.exprs[expr].node {
            Node::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul), _, a, b)
                if widens && binary_range(op, DType::I32, self.interval(a), self.interval(b)).is_some() =>
            {
                let [a, b] = [a, b].map(|term| self.convert_terms(term, dtype, depth - 1));
                self.binary(op, a, b)
            }
            _ => self.cast(expr, dtype),
        }
    }

    /// Takes a pointer or a `U64` address.
    pub fn point_to(&mut self, address: Expr, dtype: DType) -> Expr {
        if self.ty(address) == Ty::Pointer(dtype) {
            address
        } else {
            self.pure(Node::Cast(address), Ty::Pointer(dtype))
        }
    }
}
