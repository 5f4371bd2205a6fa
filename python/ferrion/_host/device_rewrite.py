"""Rewrites a root loop so that running it as Python traces it.

The result is module-level code: device variables are entries of a dict, which the tracer reads and replaces
where paths part and meet. Bodies stay inline and keep the user's line numbers. With `c` for the tracer's
`Control` object and `k` for a statement's number:

    for t in f(a): ...    ->  for t in c.loop(k, f, a): ...       (a real loop yields once)
    while p: ...          ->  for _ in c.while_loop(k, lambda: p): ...
    if p: A else: B       ->  if c.begin_if(k, p): A
                              if c.begin_else(): B
                              c.end_if()
"""

from __future__ import annotations
import __future__

import ast
from collections.abc import Mapping
from types import CodeType

from .. import exc
from .._trace.questions import Questions
from .._trace.root import CONTROL, Join
from .names import Liveness, Names, bound_by, read_by
from .source import Source
from .syntax import PREFIX, at, load, method_call, store, thunk

MAX_NESTING = 16

_TORCH_SCAN = "._higher_order_ops.associative_scan"
_REFUSED: dict[type[ast.stmt], tuple[type[exc.Base], str, str]] = {
    ast.Return: (exc.NotAllowedOnDevice, "return", "Put the rest of the body under an `if`."),
    ast.With: (exc.StatementNotSupported, "with", "Move it to host code."),
    ast.Try: (exc.StatementNotSupported, "try", "Move it to host code."),
    ast.Match: (exc.StatementNotSupported, "match", "Use `if` and `elif`."),
    ast.ClassDef: (exc.StatementNotSupported, "class", "Define the class outside the kernel."),
    ast.Global: (exc.GlobalMutation, "global", "Store the value into a tensor."),
    ast.Nonlocal: (exc.ClosureMutation, "nonlocal", "Return the new value instead."),
}


def _is_in_place(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
    )


def _write_through(node: ast.expr) -> None:
    """Has the updates in `x[t].add_(1).relu_()` or `out=x[t]` reach `x`."""
    if isinstance(node, ast.Subscript):
        node.value = at(method_call(CONTROL, "target", node.value), node)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_in_place(node):
        _write_through(node.func.value)


class DeviceRewriter(Questions):
    """`site_of` numbers the function's loops; `protected` holds the host variables that may not be bound."""

    def __init__(
        self, source: Source, root: ast.For, site_of: Mapping[ast.AST, int], protected: Names
    ) -> None:
        self._source = source
        self._site_of = site_of
        self._protected = protected
        self._liveness = Liveness([root])
        self._depth = 0
        self.joins: list[Join] = []
        self.refusals: list[exc.Base] = []
        self.code = self._compile(root)

    def _compile(self, root: ast.For) -> CodeType:
        module = ast.Module(self._block([root]), [])
        flags = __future__.annotations.compiler_flag
        code: CodeType = compile(module, self._source.file, "exec", flags, dont_inherit=True)
        return code

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [at(new, statement) for statement in statements for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if type(node) in _REFUSED:
            error, keyword, remedy = _REFUSED[type(node)]
            return [self._refuse(error(f"`{keyword}` is not allowed in device code", remedy), node)]
        if isinstance(node, (ast.For, ast.While)):
            return self._loop(node)
        if isinstance(node, ast.If):
            return self._if(node)
        if isinstance(node, (ast.Break, ast.Continue)):
            return [ast.Expr(method_call(CONTROL, "jump", type(node).__name__.lower())), node]
        if isinstance(node, ast.FunctionDef):
            for inner in ast.walk(node):
                if isinstance(inner, (ast.Nonlocal, ast.Global)):
                    return self._statement(inner)
            return [Questions().visit(node)]
        if isinstance(node, ast.Assert):
            return [self._assert(node)] if __debug__ else [ast.Pass()]
        if isinstance(node, ast.AnnAssign):
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            return self._statement(ast.copy_location(plain, node))
        return self._simple(node)

    def _assert(self, node: ast.Assert) -> ast.stmt:
        """A message that is no literal is known only if the condition fails while tracing."""
        is_literal = isinstance(node.msg, ast.Constant) and isinstance(node.msg.value, str)
        text = (
            ast.literal_eval(node.msg) if node.msg and is_literal else f"`{ast.unparse(node.test)}` is false"
        )
        message = thunk(self.visit(node.msg) if node.msg else ast.Constant(text))
        return ast.Expr(method_call(CONTROL, "require", self.visit(node.test), text, message))

    def _simple(self, node: ast.stmt) -> list[ast.stmt]:
        names = bound_by([node])
        checks = self._check_binding(names, node)
        rewritten = self.visit(node)
        if isinstance(node, ast.Expr) and _is_in_place(node.value):
            _write_through(node.value)
        if isinstance(node, ast.AugAssign) and checks:
            return checks
        if names:
            checks.append(ast.Expr(method_call(CONTROL, "name", *sorted(names))))
        return [rewritten, *checks]

    def _check_binding(self, names: Names, node: ast.stmt) -> list[ast.stmt]:
        cause = "device code assigns to `{}`, a variable of the host"
        clashes = sorted(names & self._protected)
        return [
            self._refuse(exc.CannotModifyHostVariableOnDevice(cause.format(name)), node) for name in clashes
        ]

    def _refuse(self, error: exc.Base, node: ast.stmt | ast.expr) -> ast.Expr:
        """A statement that raises `error` when it is reached; under a false constant anything may stand."""
        error.location = self._source.locate(node)
        self.refusals.append(error)
        return ast.Expr(method_call(CONTROL, "refuse", len(self.refusals) - 1))

    def _join(self, node: ast.For | ast.While | ast.If) -> int:
        bound = bound_by([node])
        live = bound & self._liveness.at_join[node]
        if isinstance(node, ast.For):
            live -= bound_by([node.target])
        unpacks = isinstance(node, ast.For) and not isinstance(node.target, ast.Name)
        read = read_by([node]) | self._liveness.captured
        self.joins.append(
            Join(sorted(bound), sorted(live), sorted(read), self._site_of.get(node, 0), unpacks)
        )
        return len(self.joins) - 1

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        if node.orelse:
            return [self._refuse(exc.DeviceLoopElseBlock("a device loop cannot have an `else`"), node)]
        if self._depth == MAX_NESTING:
            cause = f"device loops are nested more than {MAX_NESTING} deep"
            raise exc.LimitExceeded(cause, "Merge some of them.", self._source.locate(node))
        join = self._join(node)
        checks = []
        if isinstance(node, ast.While):
            target: ast.expr = store(PREFIX + "nothing")
            items: ast.expr = at(
                method_call(CONTROL, "while_loop", join, thunk(self.visit(node.test))), node.test
            )
        else:
            target, items = node.target, at(self._items(join, self.visit(node.iter)), node.iter)
            checks = self._check_binding(bound_by([target]), node)
        self._depth += 1
        body = self._block(node.body)
        self._depth -= 1
        if isinstance(node, ast.For):
            body.insert(0, ast.Expr(method_call(CONTROL, "name", *sorted(bound_by([target])))))
        return [*checks, ast.For(target, items, body, []), ast.Expr(method_call(CONTROL, "end_loop"))]

    def _items(self, join: int, iterable: ast.expr) -> ast.expr:
        if not isinstance(iterable, ast.Call):
            return method_call(CONTROL, "unroll", iterable)
        call = method_call(CONTROL, "loop", join, iterable.func, *iterable.args)
        call.keywords = iterable.keywords
        return call

    def _if(self, node: ast.If) -> list[ast.stmt]:
        begin = at(method_call(CONTROL, "begin_if", self._join(node), self.visit(node.test)), node.test)
        return [
            ast.If(begin, self._block(node.body), []),
            ast.If(method_call(CONTROL, "begin_else"), self._block(node.orelse) or [ast.Pass()], []),
            ast.Expr(method_call(CONTROL, "end_if")),
        ]

    # Expressions for which Python would ask a run-time value for its truth.

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "all_of" if isinstance(node.op, ast.And) else "any_of"
        return at(method_call(CONTROL, method, *(thunk(self.visit(each)) for each in node.values)), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return at(method_call(CONTROL, "negate", self.visit(node.operand)), node)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.joins.append(Join([], [], [], 0))
        join = len(self.joins) - 1
        arms = (thunk(self.visit(arm)) for arm in (node.body, node.orelse))
        return at(method_call(CONTROL, "choose", join, self.visit(node.test), *arms), node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) == 1:
            is_membership = isinstance(node.ops[0], (ast.In, ast.NotIn))
            return self._contains(node) if is_membership else super().visit_Compare(node)
        links: list[ast.expr] = []
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            left, right = PREFIX + "left", PREFIX + "right"
            compare = thunk(self.visit(at(ast.Compare(load(left), [operator], [load(right)]), node)))
            compare.args.args = [ast.arg(left), ast.arg(right)]
            links.append(ast.Tuple([compare, thunk(self.visit(operand))], ast.Load()))
        return at(method_call(CONTROL, "chain", self.visit(node.left), *links), node)

    def _contains(self, node: ast.Compare) -> ast.expr:
        test = at(
            method_call(CONTROL, "contains", self.visit(node.left), self.visit(node.comparators[0])), node
        )
        return at(method_call(CONTROL, "negate", test), node) if isinstance(node.ops[0], ast.NotIn) else test

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        for keyword in node.keywords:
            if keyword.arg == "out":
                _write_through(keyword.value)
        # These names are also types, so they cannot simply be shadowed as `min` and `print` are.
        if self._source.calls(node, int, float, bool) and len(node.args) == 1 and not node.keywords:
            return at(method_call(CONTROL, "convert", node.func, *node.args), node)
        if self._source.calls(node, print):
            node.args = [self._text(each) if isinstance(each, ast.JoinedStr) else each for each in node.args]
        # Unlike PyTorch's other functions, this one cannot be overridden for a proxy.
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func).endswith(_TORCH_SCAN):
            node.func = at(method_call(CONTROL, "torch_scan").func, node)
        return node

    def _text(self, node: ast.JoinedStr) -> ast.expr:
        parts = [
            method_call(CONTROL, "formatted", part.value, part.conversion, part.format_spec or "")
            if isinstance(part, ast.FormattedValue)
            else part
            for part in node.values
        ]
        return at(method_call(CONTROL, "text", *parts), node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        error = exc.NotAllowedOnDevice("`:=` is not allowed in device code", "Use an assignment statement.")
        return at(self._refuse(error, node).value, node)
