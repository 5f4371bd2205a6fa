//! Expressions in nested scopes, each with bounds on its value.

use super::{Care, Expr, ExprData, Language, Node, Ty};
use cranelift_entity::{PrimaryMap, SecondaryMap};
use ferrion_ir::algebra::{
    Folded, Interval, Known, binary_range, fits, fold_binary, fold_compare, hull, whole_range,
};
use ferrion_ir::{BinaryOp, CompareOp, DType, Number};
use std::collections::HashMap;

struct Scope<L: Language> {
    block: Vec<L::Stmt>,
    known: HashMap<(Node<L::Own>, Ty), Expr>,
}

pub struct Builder<L: Language> {
    pub language: L,
    pub exprs: PrimaryMap<Expr, ExprData<L::Own>>,
    intervals: SecondaryMap<Expr, Interval>,
    /// The index of the scope that holds each expression.
    depths: SecondaryMap<Expr, usize>,
    scopes: Vec<Scope<L>>,
    /// While it is set, scalars are computed as far out as their operands allow, but not outside this scope.
    pub floor: Option<usize>,
}

impl<L: Language> Builder<L> {
    /// With one scope open.
    pub fn new(language: L) -> Self {
        let (exprs, intervals, depths, scopes) = Default::default();
        let mut builder = Builder { language, exprs, intervals, depths, scopes, floor: None };
        builder.open();
        builder
    }

    pub fn open(&mut self) {
        self.scopes.push(Scope { block: Vec::new(), known: HashMap::new() });
    }

    pub fn close(&mut self) -> Vec<L::Stmt> {
        self.scopes.pop().expect("a scope is open").block
    }

    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    pub fn depth_of(&self, expr: Expr) -> usize {
        self.depths[expr]
    }

    pub fn push(&mut self, stmt: L::Stmt) {
        let depth = self.depth();
        self.scopes[depth].block.push(stmt);
    }

    pub fn ty(&self, expr: Expr) -> Ty {
        self.exprs[expr].ty
    }

    pub fn dtype(&self, expr: Expr) -> DType {
        self.ty(expr).dtype()
    }

    /// Bounds on every lane.
    pub fn interval(&self, expr: Expr) -> Interval {
        self.intervals[expr]
    }

    /// Records bounds that hold wherever `expr` is in scope.
    pub fn bound(&mut self, expr: Expr, (least, most): Interval) {
        let known = &mut self.intervals[expr];
        *known = (known.0.max(least), known.1.min(most).max(least));
    }

    /// Names an expression that has no name yet.
    pub fn suggest(&mut self, expr: Expr, name: &str) {
        self.exprs[expr].name.get_or_insert_with(|| name.to_owned());
    }

    /// The number in every lane, if it is a constant.
    pub fn constant(&self, expr: Expr) -> Option<Number> {
        match self.exprs[expr].node {
            Node::Const(number) => Some(number),
            Node::Splat(scalar) => self.constant(scalar),
            _ => None,
        }
    }

    pub fn as_int(&self, expr: Expr) -> Option<i128> {
        self.constant(expr).filter(|number| !number.dtype().is_float()).map(Number::as_int)
    }

    pub(super) fn known(&self, expr: Expr) -> Known {
        Known::new(self.dtype(expr), self.constant(expr)).within(self.intervals[expr])
    }

    fn add_expr(&mut self, node: Node<L::Own>, ty: Ty, depth: usize) -> Expr {
        let interval = self.infer_interval(&node, ty.dtype());
        let expr = self.exprs.push(ExprData { node, ty, name: None });
        (self.intervals[expr], self.depths[expr]) = (interval, depth);
        expr
    }

    fn infer_interval(&self, node: &Node<L::Own>, dtype: DType) -> Interval {
        let of = |expr: Expr| self.intervals[expr];
        let exact = match *node {
            Node::Const(number) => Some((number.as_int(), number.as_int())),
            Node::Cast(a) if matches!(self.ty(a), Ty::Pointer(_)) => None,
            Node::Splat(a) | Node::Cast(a) => Some(of(a)),
            Node::Binary(op, _, a, b) => binary_range(op, dtype, of(a), of(b)),
            Node::Select(_, a, b) => Some(hull(of(a), of(b))),
            _ => None,
        };
        exact.filter(|&interval| fits(interval, dtype)).unwrap_or(whole_range(dtype))
    }

    fn computed_at(&mut self, depth: usize, node: Node<L::Own>, ty: Ty) -> Expr {
        let expr = self.add_expr(node, ty, depth);
        self.scopes[depth].block.push(L::definition(expr));
        expr
    }

    /// An expression that is computed here and now, however many like it there are.
    pub fn pinned(&mut self, node: impl Into<Node<L::Own>>, ty: Ty) -> Expr {
        self.computed_at(self.depth(), node.into(), ty)
    }

    /// An expression that is computed as far out as it can be, however many like it there are.
    pub fn hoisted(&mut self, node: impl Into<Node<L::Own>>, ty: Ty) -> Expr {
        let node = node.into();
        let depth = match self.floor {
            Some(floor) if !ty.is_vector() => {
                node.operands().iter().map(|&a| self.depths[a]).fold(floor, usize::max)
            }
            _ => self.depth(),
        };
        self.computed_at(depth, node, ty)
    }

    /// An expression that depends on its operands alone.
    pub fn pure(&mut self, node: impl Into<Node<L::Own>>, ty: Ty) -> Expr {
        let key = (node.into(), ty);
        if let Some(&expr) = self.scopes.iter().rev().find_map(|scope| scope.known.get(&key)) {
            return expr;
        }
        let node = key.0.clone();
        let is_literal = match node {
            Node::Splat(scalar) => self.constant(scalar).is_some(),
            _ => node.operands().is_empty(),
        };
        let expr = if is_literal { self.add_expr(node, ty, 0) } else { self.hoisted(node, ty) };
        self.scopes[self.depths[expr]].known.insert(key, expr);
        expr
    }

    /// A parameter, a variable, or the index of the loop whose scope has just been opened.
    pub fn name(&mut self, ty: Ty, name: &str) -> Expr {
        let expr = self.add_expr(Node::Name, ty, self.depth());
        self.suggest(expr, name);
        expr
    }

    pub fn literal(&mut self, number: Number) -> Expr {
        self.pure(Node::Const(number), Ty::Scalar(number.dtype()))
    }

    pub fn int(&mut self, dtype: DType, value: impl Into<i128>) -> Expr {
        self.literal(Number::from_int(dtype, value.into()))
    }

    /// A vector stays as it is.
    pub fn splat(&mut self, expr: Expr) -> Expr {
        if self.ty(expr).is_vector() {
            expr
        } else {
            self.pure(Node::Splat(expr), Ty::Vector(self.dtype(expr)))
        }
    }

    /// Makes both operands vectors if one is.
    fn alike(&mut self, a: Expr, b: Expr) -> (Expr, Expr) {
        if self.ty(a).is_vector() || self.ty(b).is_vector() { (self.splat(a), self.splat(b)) } else { (a, b) }
    }

    /// Integers wrap. [`Self::divide`] and [`Self::shift`] take the operands that C does not.
    pub fn binary(&mut self, op: BinaryOp, a: Expr, b: Expr) -> Expr {
        let is_exact = binary_range(op, self.dtype(a), self.intervals[a], self.intervals[b]).is_some();
        self.binary_with(op, if is_exact { Care::Relaxed } else { Care::Full }, a, b)
    }

    pub fn binary_with(&mut self, op: BinaryOp, care: Care, a: Expr, b: Expr) -> Expr {
        use BinaryOp::*;
        let commutes = matches!(op, Add | Mul | And | Or | Xor);
        let (a, b) = if commutes && self.constant(a).is_some() { (b, a) } else { (a, b) };
        match fold_binary(op, self.known(a), self.known(b), a == b) {
            Some(Folded::Left) => a,
            Some(Folded::Right) => b,
            Some(Folded::Constant(number)) => self.literal(number),
            None => {
                let (a, b) = self.alike(a, b);
                self.pure(Node::Binary(op, care, a, b), self.ty(a))
            }
        }
    }

    /// `a op constant`
    pub fn with_int(&mut self, op: BinaryOp, a: Expr, constant: impl Into<i128>) -> Expr {
        let b = self.int(self.dtype(a), constant);
        self.binary(op, a, b)
    }

    /// `sum + a * factor`
    pub fn add_scaled(&mut self, sum: Expr, a: Expr, factor: impl Into<i128>) -> Expr {
        let term = self.with_int(BinaryOp::Mul, a, factor);
        self.binary(BinaryOp::Add, sum, term)
    }

    pub fn and(&mut self, a: Expr, b: Expr) -> Expr {
        self.binary(BinaryOp::And, a, b)
    }

    pub fn not(&mut self, a: Expr) -> Expr {
        self.with_int(BinaryOp::Xor, a, -1)
    }

    pub fn compare(&mut self, op: CompareOp, a: Expr, b: Expr) -> Expr {
        if let Some(outcome) = fold_compare(op, self.known(a), self.known(b)) {
            return self.literal(Number::from_bool(outcome));
        }
        let (a, b) = self.alike(a, b);
        self.pure(Node::Compare(op, a, b), self.ty(a).with_dtype(DType::Bool))
    }

    /// `a op constant`
    pub fn compare_int(&mut self, op: CompareOp, a: Expr, constant: impl Into<i128>) -> Expr {
        let b = self.int(self.dtype(a), constant);
        self.compare(op, a, b)
    }

    pub fn select(&mut self, condition: Expr, a: Expr, b: Expr) -> Expr {
        match self.constant(condition) {
            Some(truth) => return if truth.as_bool() { a } else { b },
            None if a == b => return a,
            None => {}
        }
        let a = if self.ty(condition).is_vector() { self.splat(a) } else { a };
        let (a, b) = self.alike(a, b);
        self.pure(Node::Select(condition, a, b), self.ty(a))
    }

    /// C's conversion between two numeric types.
    pub fn cast(&mut self, expr: Expr, dtype: DType) -> Expr {
        let (from, ty) = (self.dtype(expr), self.ty(expr).with_dtype(dtype));
        match (self.constant(expr), &self.exprs[expr].node) {
            _ if from == dtype => expr,
            (Some(number), _) => self.literal(number.cast(dtype)),
            (_, &Node::Cast(source)) if self.ty(source) == ty && self.survives(source, from) => source,
            _ => self.pure(Node::Cast(expr), ty),
        }
    }

    /// Whether an integer comes back unchanged from a cast to `dtype`.
    fn survives(&self, expr: Expr, dtype: DType) -> bool {
        let is_wide_enough = dtype.is_int() && dtype.bits() >= self.dtype(expr).bits();
        self.dtype(expr).is_int() && (is_wide_enough || fits(self.intervals[expr], dtype))
    }
}
