//! Passes a thread program's indices and masks through the scalar builder.
//!
//! The lowering writes a formula out wherever it is used. Here each becomes a variable if it is needed twice, or if
//! it can leave a loop; divisions and shifts become C's own; and the rest is written back as it was.

use super::{Care, Expr, Node, Special, Stmt, Var, VarData};
use crate::scalar::{self, Builder, Expr as Shared, Language, Operation, Ty};
use ferrion_ir::algebra::Interval;
use ferrion_ir::{BinaryOp, CompareOp, DType, Number, PrimaryMap, SecondaryMap, UnaryOp};

/// A formula of no more operations reads better where it is used, and costs the CUDA compiler nothing to find.
const SHORT: u32 = 4;

pub fn share(vars: &mut PrimaryMap<Var, VarData>, mut body: Vec<Stmt>) -> Vec<Stmt> {
    let (mut assigned, mut code) = (SecondaryMap::new(), Builder::new(Threads { is_unrolled: false }));
    find_assigned(&mut body, &mut assigned);
    code.floor = Some(0);
    let (names, written) = Default::default();
    let mut reader = Reader { code, assigned, names, written, moment: None };
    body.into_iter().for_each(|stmt| reader.stmt(stmt));
    let items = reader.code.close();
    let mut writer = Writer { code: reader.code, vars, written: reader.written };
    writer.weigh();
    writer.count_uses(&items, 0);
    writer.body(items)
}

fn find_assigned(body: &mut [Stmt], assigned: &mut SecondaryMap<Var, bool>) {
    for stmt in body {
        stmt.written().into_iter().for_each(|var| assigned[var] = true);
        stmt.parts_mut().1.into_iter().for_each(|inner| find_assigned(inner, assigned));
    }
}

struct Threads {
    is_unrolled: bool,
}

/// What is not arithmetic on integers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Opaque {
    /// The expression, with a blank for each operand.
    form: Expr,
    operands: Vec<Shared>,
    /// Stands for the statement, unless the value is the same throughout the kernel. It keeps a read in its place.
    moment: Option<Shared>,
}

impl Operation for Opaque {
    fn operands(&self) -> Vec<Shared> {
        self.operands.iter().copied().chain(self.moment).collect()
    }
}

enum Item {
    Definition(Shared),
    /// A statement, with what replaces each of its expressions and bodies.
    Stmt(Stmt, Vec<Shared>, Vec<Vec<Item>>),
}

impl Language for Threads {
    type Own = Opaque;
    type Stmt = Item;

    fn definition(expr: Shared) -> Item {
        Item::Definition(expr)
    }

    /// Where many registers meet one divisor, they multiply by its reciprocal. That is short by less than 1.
    fn quotient(code: &mut Builder<Self>, dividend: Shared, divisor: Shared) -> Shared {
        use BinaryOp::*;
        let is_repeated = code.language.is_unrolled && code.depth_of(divisor) < code.depth_of(dividend);
        if !is_repeated || code.dtype(dividend) != DType::U32 {
            return code.binary(Div, dividend, divisor);
        }
        let most = code.int(DType::U32, u32::MAX);
        let reciprocal = code.binary(Div, most, divisor);
        let [a, b] = [dividend, reciprocal].map(|factor| code.cast(factor, DType::U64));
        let product = code.binary(Mul, a, b);
        let estimate = code.with_int(Shr, product, 32);
        let estimate = code.cast(estimate, DType::U32);
        let taken = code.binary(Mul, estimate, divisor);
        let rest = code.binary(Sub, dividend, taken);
        let is_short = code.compare(CompareOp::Ge, rest, divisor);
        let correction = code.cast(is_short, DType::U32);
        code.binary(Add, estimate, correction)
    }
}

/// From the thread IR into the builder.
struct Reader {
    code: Builder<Threads>,
    assigned: SecondaryMap<Var, bool>,
    /// The variables that never change while they are in scope.
    names: SecondaryMap<Var, Option<Shared>>,
    written: SecondaryMap<Shared, Written>,
    moment: Option<Shared>,
}

impl Reader {
    fn stmt(&mut self, mut stmt: Stmt) {
        let outer = (self.code.floor, self.code.language.is_unrolled);
        let bodies = Vec::from_iter(stmt.parts_mut().1.into_iter().map(std::mem::take));
        let is_while = matches!(stmt, Stmt::While { .. });
        let mut roots = if is_while { Vec::new() } else { self.roots(&mut stmt) };
        if let Stmt::Let(var, _) = stmt {
            self.fix(var, self.code.dtype(roots[0]), self.code.interval(roots[0]), false);
        }
        let mut blocks = Vec::new();
        for body in bodies {
            self.code.open();
            match stmt {
                Stmt::Unroll { counter, count, .. } => {
                    self.fix(counter, DType::I32, (0, i128::from(count) - 1), true);
                    self.code.language.is_unrolled = true;
                }
                Stmt::For { index, .. } => {
                    let (first, end) = (self.code.interval(roots[0]).0, self.code.interval(roots[1]).1);
                    self.fix(index, self.code.dtype(roots[0]), (first, end - 1), false);
                }
                // Each role's warps have registers of their own, and a rare path should cost the others nothing.
                Stmt::If { .. } if !outer.1 => self.code.floor = Some(self.code.depth()),
                _ => {}
            }
            body.into_iter().for_each(|inner| self.stmt(inner));
            if is_while && blocks.is_empty() {
                roots = self.roots(&mut stmt);
            }
            blocks.push(self.code.close());
        }
        (self.code.floor, self.code.language.is_unrolled) = outer;
        self.code.push(Item::Stmt(stmt, roots, blocks));
    }

    fn roots(&mut self, stmt: &mut Stmt) -> Vec<Shared> {
        self.moment = None;
        stmt.parts_mut().0.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn fix(&mut self, var: Var, dtype: DType, range: Interval, is_static: bool) {
        if !self.assigned[var] {
            let name = self.code.name(Ty::Scalar(dtype), "");
            self.code.bound(name, range);
            self.names[var] = Some(name);
            self.written[name] =
                Written { expr: Some(Expr::new(dtype, Node::Var(var))), is_static, ..Written::default() };
        }
    }

    fn expr(&mut self, expr: &Expr) -> Shared {
        use BinaryOp::*;
        let is_whole = |expr: &Expr| !expr.dtype.is_float();
        let operands = Vec::from_iter(expr.node.operands().into_iter().map(|operand| self.expr(operand)));
        let is_integral = is_whole(expr) && expr.node.operands().into_iter().all(is_whole);
        let code = &mut self.code;
        let shared = match (&*expr.node, &operands[..]) {
            (&Node::Const(number), _) => code.literal(number),
            (&Node::Var(var), _) if self.names[var].is_some() => self.names[var].expect("it has a name"),
            _ if !is_integral => self.opaque(expr, operands),
            (Node::Unary(UnaryOp::Not, ..), &[a]) => code.not(a),
            (&Node::Binary(op, care, ..), &[a, b]) => match (op, care) {
                (Div | Rem | FloorDiv | Mod, _) => code.divide(op, a, b),
                (Shl | Shr, Care::Full) => code.shift(op, expr.dtype, a, b),
                (Add | Sub | Mul | Shl, Care::Relaxed) => code.binary_with(op, care, a, b),
                _ => code.binary(op, a, b),
            },
            (&Node::Compare(op, ..), &[a, b]) => code.compare(op, a, b),
            (Node::Select(..), &[condition, a, b]) => code.select(condition, a, b),
            (Node::Cast(_), &[a]) => code.cast(a, expr.dtype),
            _ => self.opaque(expr, operands),
        };
        if expr.is_natural() {
            self.code.bound(shared, (0, i128::MAX));
        }
        shared
    }

    fn opaque(&mut self, expr: &Expr, operands: Vec<Shared>) -> Shared {
        let (form, ty) = (expr.with_operands(|| Expr::bool(false)), Ty::Scalar(expr.dtype));
        let moment = (!matches!(*expr.node, Node::Special(_) | Node::Param(_) | Node::Address(_)))
            .then(|| *self.moment.get_or_insert_with(|| self.code.name(ty, "")));
        let shared = self.code.pure(Opaque { form, operands, moment }, ty);
        if let Node::Special(special) = *expr.node {
            self.code.bound(shared, (0, if special == Special::ThreadId { 1023 } else { i128::MAX }));
        }
        shared
    }
}

#[derive(Clone, Default)]
struct Written {
    /// What stands for it in the thread IR.
    expr: Option<Expr>,
    /// Whether it is a constant once loops are unrolled.
    is_static: bool,
    /// Its operations on integers, written out in full.
    weight: u32,
    uses: u32,
    /// The deepest scope that needs it.
    reach: usize,
}

/// From the builder back into the thread IR.
struct Writer<'a> {
    code: Builder<Threads>,
    vars: &'a mut PrimaryMap<Var, VarData>,
    written: SecondaryMap<Shared, Written>,
}

impl Writer<'_> {
    fn weigh(&mut self) {
        for (shared, data) in self.code.exprs.iter().filter(|(_, it)| it.node != scalar::Node::Name) {
            let operands = data.node.operands();
            let own = match data.node {
                scalar::Node::Own(_) => continue,
                scalar::Node::Const(_) | scalar::Node::Cast(_) => 0,
                scalar::Node::Binary(BinaryOp::Div | BinaryOp::Rem, ..) => 1 + SHORT,
                _ => 1,
            };
            self.written[shared].is_static = operands.iter().all(|&it| self.written[it].is_static);
            self.written[shared].weight =
                operands.iter().map(|&it| self.written[it].weight).fold(own, u32::saturating_add);
        }
    }

    fn needs_variable(&self, shared: Shared) -> bool {
        let Written { is_static, weight, uses, reach, .. } = self.written[shared];
        if let scalar::Node::Own(opaque) = &self.code.exprs[shared].node {
            // Within an arm of another, a choice is a branch that the CUDA compiler repeats for each register.
            return uses > 1 && matches!(*opaque.form.node, Node::Select(..));
        }
        !is_static && weight > SHORT && (uses > 1 || reach > self.code.depth_of(shared))
    }

    /// Goes backwards, so that each use is seen before the definition.
    fn count_uses(&mut self, items: &[Item], depth: usize) {
        for item in items.iter().rev() {
            let (operands, uses, reach) = match *item {
                Item::Definition(shared) => {
                    let Written { uses, reach, .. } = self.written[shared];
                    let operands = self.code.exprs[shared].node.operands();
                    if self.needs_variable(shared) { (operands, 1, depth) } else { (operands, uses, reach) }
                }
                Item::Stmt(_, ref roots, ref blocks) => {
                    blocks.iter().rev().for_each(|block| self.count_uses(block, depth + 1));
                    (roots.clone(), 1, depth)
                }
            };
            for operand in operands {
                let written = &mut self.written[operand];
                (written.uses, written.reach) = (written.uses.saturating_add(uses), written.reach.max(reach));
            }
        }
    }

    fn body(&mut self, items: Vec<Item>) -> Vec<Stmt> {
        items.into_iter().filter_map(|item| self.stmt(item)).collect()
    }

    fn stmt(&mut self, item: Item) -> Option<Stmt> {
        match item {
            Item::Definition(shared) if self.needs_variable(shared) => {
                let (value, dtype) = (self.expr(shared), self.code.dtype(shared));
                let name = if dtype == DType::Bool {
                    "holds"
                } else if dtype.is_int() {
                    "i"
                } else {
                    "v"
                }
                .into();
                let var = self.vars.push(VarData { name, dtype, length: None });
                self.written[shared].expr = Some(Expr::new(dtype, Node::Var(var)));
                Some(Stmt::Let(var, value))
            }
            Item::Definition(_) => None,
            Item::Stmt(mut stmt, roots, blocks) => {
                let (exprs, bodies) = stmt.parts_mut();
                bodies.into_iter().zip(blocks).for_each(|(body, block)| *body = self.body(block));
                exprs.into_iter().zip(roots).for_each(|(expr, root)| *expr = self.expr(root));
                Some(stmt)
            }
        }
    }

    fn expr(&self, shared: Shared) -> Expr {
        if let Some(expr) = &self.written[shared].expr {
            return expr.clone();
        }
        let (dtype, of) = (self.code.dtype(shared), |operand| self.expr(operand));
        match self.code.exprs[shared].node {
            scalar::Node::Const(number) => number.into(),
            scalar::Node::Binary(BinaryOp::Xor, _, a, b)
                if self.code.constant(b) == Some(Number::from_int(dtype, -1)) =>
            {
                !of(a)
            }
            scalar::Node::Binary(op, care, a, b) => Expr::new(dtype, Node::Binary(op, care, of(a), of(b))),
            scalar::Node::Compare(op, a, b) => of(a).compare(op, of(b)),
            scalar::Node::Select(condition, a, b) => of(condition).select(of(a), of(b)),
            scalar::Node::Cast(a) => of(a).cast(dtype),
            scalar::Node::Own(ref opaque) => {
                let mut operands = opaque.operands.iter();
                opaque.form.with_operands(|| of(*operands.next().expect("each blank has an operand")))
            }
            _ => unreachable!("the reader makes no other expression"),
        }
    }
}
