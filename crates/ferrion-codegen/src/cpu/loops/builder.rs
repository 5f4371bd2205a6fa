//! Builds a function of the loop IR. It folds constants, shares equal expressions, and keeps an interval
//! for every integer, from which comparisons that cannot fail become constants too.

use super::{Block, Expr, ExprData, Function, Node, Place, Spread, Stmt, Ty, in_register};
use cranelift_entity::{PrimaryMap, SecondaryMap};
use ferrion_ir::{BinaryOp, CompareOp, DType, Number};
use std::collections::HashMap;

/// Inclusive bounds on every lane.
pub type Interval = (i128, i128);

#[derive(Default)]
struct Scope {
    block: Block,
    known: HashMap<(Node, Ty), Expr>,
}

pub struct Builder {
    lanes: u64,
    exprs: PrimaryMap<Expr, ExprData>,
    intervals: SecondaryMap<Expr, Interval>,
    /// The index of the scope that holds each expression.
    depths: SecondaryMap<Expr, usize>,
    scopes: Vec<Scope>,
    /// While it is set, scalars are computed as far out as their operands allow, but not outside this scope.
    pub floor: Option<usize>,
}

impl Builder {
    pub fn new(lanes: u64) -> Self {
        let (exprs, intervals, depths) = Default::default();
        Builder { lanes, exprs, intervals, depths, scopes: vec![Scope::default()], floor: None }
    }

    pub fn finish(mut self, name: String, params: Vec<Expr>) -> Function {
        Function { name, params, body: self.close(), exprs: self.exprs }
    }

    pub fn open(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn close(&mut self) -> Block {
        self.scopes.pop().unwrap_or_default().block
    }

    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    pub fn depth_of(&self, expr: Expr) -> usize {
        self.depths[expr]
    }

    pub fn push(&mut self, stmt: Stmt) {
        let depth = self.depth();
        self.scopes[depth].block.push(stmt);
    }

    pub fn ty(&self, expr: Expr) -> Ty {
        self.exprs[expr].ty
    }

    pub fn dtype(&self, expr: Expr) -> DType {
        self.ty(expr).dtype()
    }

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

    pub fn rename(&mut self, expr: Expr, name: &str) {
        self.exprs[expr].name = Some(name.to_owned());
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

    fn add_expr(&mut self, node: Node, ty: Ty, depth: usize) -> Expr {
        let interval = self.infer_interval(&node, ty.dtype());
        let expr = self.exprs.push(ExprData { node, ty, name: None });
        (self.intervals[expr], self.depths[expr]) = (interval, depth);
        expr
    }

    fn computed_at(&mut self, depth: usize, node: Node, ty: Ty) -> Expr {
        let expr = self.add_expr(node, ty, depth);
        self.scopes[depth].block.push(Stmt::Let(expr));
        expr
    }

    /// An expression that is computed here and now, however many like it there are.
    pub fn pinned(&mut self, node: Node, ty: Ty) -> Expr {
        self.computed_at(self.depth(), node, ty)
    }

    fn outermost_depth(&self, node: &Node, ty: Ty) -> usize {
        match self.floor {
            Some(floor) if !ty.is_vector() => {
                node.operands().iter().map(|&a| self.depths[a]).fold(floor, usize::max)
            }
            _ => self.depth(),
        }
    }

    /// An expression that depends on its operands alone.
    pub fn pure(&mut self, node: Node, ty: Ty) -> Expr {
        let key = (node, ty);
        if let Some(&expr) = self.scopes.iter().rev().find_map(|scope| scope.known.get(&key)) {
            return expr;
        }
        let node = key.0.clone();
        let expr = match node {
            Node::Const(_) | Node::Text(_) | Node::Iota => self.add_expr(node, ty, 0),
            Node::Splat(scalar) if self.constant(scalar).is_some() => self.add_expr(node, ty, 0),
            _ => self.computed_at(self.outermost_depth(&node, ty), node, ty),
        };
        self.scopes[self.depths[expr]].known.insert(key, expr);
        expr
    }

    /// A parameter of the function, or the index of the loop whose scope has just been opened.
    pub fn name(&mut self, ty: Ty, name: &str) -> Expr {
        let expr = self.add_expr(Node::Name, ty, self.depth());
        self.suggest(expr, name);
        expr
    }

    pub fn declare(&mut self, value: Expr, name: &str) -> Expr {
        let variable = self.name(self.ty(value), name);
        self.push(Stmt::Declare(variable, value));
        variable
    }

    pub fn read(&mut self, variable: Expr) -> Expr {
        self.pinned(Node::Read(variable), self.ty(variable))
    }

    pub fn assign(&mut self, variable: Expr, value: Expr) {
        let value = if self.ty(variable).is_vector() { self.splat(value) } else { value };
        self.push(Stmt::Assign(variable, value));
    }

    /// Opens the body of a loop, and gives its index.
    pub fn open_loop(&mut self, name: &str, begin: Expr, end: Expr, step: u64) -> Expr {
        self.open();
        let index = self.name(Ty::Scalar(DType::I64), name);
        let (first, latest_first) = self.intervals[begin];
        let mut last = (self.intervals[end].1 - 1).max(first);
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
        let node = Node::Load(place);
        self.computed_at(self.outermost_depth(&node, ty), node, ty)
    }

    pub fn store(&mut self, place: Place, value: Expr) {
        let value = if place.spread == Spread::One { value } else { self.splat(value) };
        self.push(Stmt::Store(place, value));
    }

    pub fn offset(&mut self, pointer: Expr, index: Expr) -> Expr {
        if self.as_int(index) == Some(0) {
            pointer
        } else {
            self.pure(Node::Offset(pointer, index), self.ty(pointer))
        }
    }

    /// `number` has a dtype that registers hold.
    pub fn literal(&mut self, number: Number) -> Expr {
        self.pure(Node::Const(number), Ty::Scalar(number.dtype()))
    }

    pub fn int(&mut self, dtype: DType, value: impl Into<i128>) -> Expr {
        self.literal(Number::from_int(dtype, value.into()))
    }

    pub fn index(&mut self, value: impl Into<i128>) -> Expr {
        self.int(DType::I64, value)
    }

    pub fn iota(&mut self, dtype: DType) -> Expr {
        self.pure(Node::Iota, Ty::Vector(dtype))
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

    pub fn binary(&mut self, op: BinaryOp, a: Expr, b: Expr) -> Expr {
        use BinaryOp::*;
        if let (Some(x), Some(y)) = (self.constant(a), self.constant(b)) {
            return self.literal(x.binary(op, y));
        }
        let commutes = matches!(op, Add | Mul | And | Or | Xor);
        let (a, b) = if commutes && self.constant(a).is_some() { (b, a) } else { (a, b) };
        let is_bool = self.dtype(a) == DType::Bool;
        let (x, y) = (self.intervals[a], self.intervals[b]);
        match (op, self.as_int(b)) {
            (Add | Sub | Or | Xor | Shl | Shr, Some(0)) | (Mul | Div, Some(1)) => return a,
            (Mul | And, Some(0)) => return b,
            (And, Some(1)) if is_bool => return a,
            (Or, Some(1)) if is_bool => return b,
            (Div, Some(divisor)) if x.0 >= 0 && x.1 < divisor => return self.int(self.dtype(a), 0),
            (Rem, Some(divisor)) if x.0 >= 0 && x.1 < divisor => return a,
            (Min | Max, _) if self.dtype(a).is_int() && x.1 <= y.0 => return if op == Min { a } else { b },
            (Min | Max, _) if self.dtype(a).is_int() && y.1 <= x.0 => return if op == Min { b } else { a },
            (And | Or, _) if a == b => return a,
            _ => {}
        }
        let (a, b) = self.alike(a, b);
        self.pure(Node::Binary(op, a, b), self.ty(a))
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

    pub fn compare(&mut self, op: CompareOp, a: Expr, b: Expr) -> Expr {
        let decided = match (self.constant(a), self.constant(b)) {
            (Some(x), Some(y)) => Some(x.compare(op, y)),
            _ if self.dtype(a).is_int() => decide(op, self.intervals[a], self.intervals[b]),
            _ => None,
        };
        if let Some(outcome) = decided {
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

    /// C's conversion between two numeric types that registers hold.
    pub fn convert(&mut self, expr: Expr, dtype: DType) -> Expr {
        self.convert_terms(expr, dtype, 3)
    }

    /// Widens a sum term by term, `depth` levels down, so that addresses stay linear in the loop indices.
    fn convert_terms(&mut self, expr: Expr, dtype: DType, depth: u32) -> Expr {
        let ty = self.ty(expr);
        if ty.dtype() == dtype {
            return expr;
        }
        if let Some(number) = self.constant(expr) {
            return self.literal(number.cast(dtype));
        }
        let widens = ty == Ty::Scalar(DType::I32) && dtype == DType::I64;
        match self.exprs[expr].node {
            Node::Cast(source)
                if widens
                    && self.ty(source) == Ty::Scalar(dtype)
                    && fits(self.intervals[source], DType::I32) =>
            {
                source
            }
            Node::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul), a, b)
                if widens
                    && depth > 0
                    && self.exact_interval(op, a, b).is_some_and(|x| fits(x, DType::I32)) =>
            {
                let [a, b] = [a, b].map(|term| self.convert_terms(term, dtype, depth - 1));
                self.binary(op, a, b)
            }
            _ => self.pure(Node::Cast(expr), ty.with_dtype(dtype)),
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

    fn infer_interval(&self, node: &Node, dtype: DType) -> Interval {
        let Some(whole) = dtype.int_range() else { return (i128::MIN, i128::MAX) };
        let hull = |a: Interval, b: Interval| (a.0.min(b.0), a.1.max(b.1));
        let exact = match *node {
            Node::Const(number) => Some((number.as_int(), number.as_int())),
            Node::Iota => Some((0, i128::from(self.lanes) - 1)),
            Node::Cast(a) if matches!(self.ty(a), Ty::Pointer(_)) => None,
            Node::Splat(a) | Node::Cast(a) => Some(self.intervals[a]),
            Node::Binary(op, a, b) => self.exact_interval(op, a, b),
            Node::Select(_, a, b) => Some(hull(self.intervals[a], self.intervals[b])),
            _ => None,
        };
        exact.filter(|&interval| fits(interval, dtype)).unwrap_or(whole)
    }

    /// The bounds of an integer operation over whole numbers.
    fn exact_interval(&self, op: BinaryOp, a: Expr, b: Expr) -> Option<Interval> {
        let (a, b) = (self.intervals[a], self.intervals[b]);
        let corners = |f: fn(i128, i128) -> Option<i128>| {
            let all = [f(a.0, b.0)?, f(a.0, b.1)?, f(a.1, b.0)?, f(a.1, b.1)?];
            Some((all.into_iter().min()?, all.into_iter().max()?))
        };
        match op {
            BinaryOp::Add => corners(i128::checked_add),
            BinaryOp::Sub => corners(i128::checked_sub),
            BinaryOp::Mul => corners(i128::checked_mul),
            BinaryOp::Min => corners(|x, y| Some(x.min(y))),
            BinaryOp::Max => corners(|x, y| Some(x.max(y))),
            BinaryOp::Div if b.0 > 0 => corners(i128::checked_div),
            BinaryOp::Shr if b.0 >= 0 && b.1 < 64 => corners(|x, y| Some(x >> y)),
            BinaryOp::Rem if a.0 >= 0 && b.0 > 0 => Some((0, a.1.min(b.1 - 1))),
            BinaryOp::And if b.0 >= 0 => Some((0, b.1)),
            _ => None,
        }
    }
}

fn fits((least, most): Interval, dtype: DType) -> bool {
    dtype.int_range().is_some_and(|range| range.0 <= least && most <= range.1)
}

fn decide(op: CompareOp, a: Interval, b: Interval) -> Option<bool> {
    let outcome = |holds: bool, fails: bool| (holds || fails).then_some(holds);
    match op {
        CompareOp::Lt => outcome(a.1 < b.0, a.0 >= b.1),
        CompareOp::Le => outcome(a.1 <= b.0, a.0 > b.1),
        CompareOp::Gt => decide(CompareOp::Lt, b, a),
        CompareOp::Ge => decide(CompareOp::Le, b, a),
        CompareOp::Eq => outcome(a.0 == a.1 && a == b, a.1 < b.0 || b.1 < a.0),
        CompareOp::Ne => decide(CompareOp::Eq, a, b).map(|equal| !equal),
    }
}
