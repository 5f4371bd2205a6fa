"""Rewrites the expressions of device code for which Python would ask a run-time value for its truth or its
number. They become calls of `_trace/expressions.py`.
"""

from __future__ import annotations

import ast

from .. import exc
from .._trace.libraries import is_library
from .._trace.questions import Questions
from .._trace.root import CONTROL, MISSING
from .source import Source
from .syntax import PREFIX, at, load, method_call, thunk, walk

_TORCH_SCAN = "._higher_order_ops.associative_scan"
_PURE_METHODS = ("abs", "all", "amax", "amin", "any", "item", "size", "sum", "to")
"""Those that conditions commonly call. Any other may be a helper's."""


def is_in_place(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
    )


def write_through(node: ast.expr) -> None:
    """Has the updates in `x[t].add_(1).relu_()` or `out=x[t]` reach `x`."""
    if isinstance(node, ast.Subscript):
        node.value = at(method_call(CONTROL, "target", node.value), node)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and is_in_place(node):
        write_through(node.func.value)


class ExpressionRewriter(Questions):
    def __init__(self, source: Source) -> None:
        self._source = source

    def refusal(self, error: exc.Base) -> ast.expr:
        """It raises `error` when it is reached; under a false constant anything may stand."""
        return method_call(CONTROL, "refuse", type(error).__name__, error.cause, error.remedy)

    def assertion(self, node: ast.Assert) -> ast.expr:
        text = f"`{ast.unparse(node.test)}` is false"
        is_plain = isinstance(node.msg, (ast.Constant, ast.Name, ast.Attribute, ast.JoinedStr))
        message = self._text(self.visit(node.msg)) if node.msg else ast.Constant(text)
        return method_call(CONTROL, "require", self.visit(node.test), text, thunk(message), is_plain)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "all_of" if isinstance(node.op, ast.And) else "any_of"
        may_act = self._any_may_act(node.values[1:])
        operands = (thunk(self.visit(each)) for each in node.values)
        return at(method_call(CONTROL, method, may_act, *operands), node)

    def _any_may_act(self, nodes: list[ast.expr]) -> bool:
        return any(self._may_act(part) for each in nodes for part in walk(each))

    def _may_act(self, node: ast.AST) -> bool:
        """Whether it is a call that may write memory or fail: of a helper, a store or an atomic."""
        if not isinstance(node, ast.Call):
            return False
        if (callee := self._source.resolve(node.func)) is MISSING:
            return getattr(node.func, "attr", None) not in _PURE_METHODS
        return not is_library(callee) or getattr(callee, "__name__", "").startswith(("atomic_", "store"))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return at(method_call(CONTROL, "negate", self.visit(node.operand)), node)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = (thunk(self.visit(arm)) for arm in (node.body, node.orelse))
        return at(method_call(CONTROL, "choose", self.visit(node.test), *arms), node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) == 1:
            is_membership = isinstance(node.ops[0], (ast.In, ast.NotIn))
            return self._contains(node) if is_membership else super().visit_Compare(node)
        links: list[ast.expr] = []
        may_act = self._any_may_act(node.comparators[1:])
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            left, right = PREFIX + "left", PREFIX + "right"
            compare = thunk(self.visit(at(ast.Compare(load(left), [operator], [load(right)]), node)))
            compare.args.args = [ast.arg(left), ast.arg(right)]
            links.append(ast.Tuple([compare, thunk(self.visit(operand))], ast.Load()))
        return at(method_call(CONTROL, "chain", may_act, self.visit(node.left), *links), node)

    def _contains(self, node: ast.Compare) -> ast.expr:
        test = at(
            method_call(CONTROL, "contains", self.visit(node.left), self.visit(node.comparators[0])), node
        )
        return at(method_call(CONTROL, "negate", test), node) if isinstance(node.ops[0], ast.NotIn) else test

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if folded := self._fold(node):
            return folded
        function, is_print = node.func, self._source.calls(node, print)
        for keyword in node.keywords:
            if keyword.arg == "out":
                write_through(keyword.value)
        if isinstance(function, ast.Attribute):
            # Unlike PyTorch's other functions, this one cannot be overridden for a proxy.
            if function.attr == "associative_scan" and ast.unparse(function).endswith(_TORCH_SCAN):
                node.func = at(method_call(CONTROL, "torch_scan").func, node)
            # In a chain of methods, Python too places each call on the line of its name.
            if function.end_lineno not in (None, node.lineno):
                node.lineno = function.end_lineno or 0
                node.col_offset = max((function.end_col_offset or 0) - len(function.attr.encode()), 0)
        self.generic_visit(node)
        if is_print:
            node.args = list(map(self._text, node.args))
        node.func = at(method_call(CONTROL, "callee", node.func), node)
        return node

    def _fold(self, node: ast.Call) -> ast.expr | None:
        """`any` or `all` of a generator expression whose items may act. Each is computed only if needed."""
        match node:
            case ast.Call(args=[ast.GeneratorExp(item) as items], keywords=[]) if self._any_may_act([item]):
                if (is_any := self._source.calls(node, any)) or self._source.calls(node, all):
                    items.elt = at(thunk(item), item)
                    return at(method_call(CONTROL, "fold", is_any, self.visit(items)), node)
        return None

    def _text(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.JoinedStr):
            return node
        parts = [
            method_call(CONTROL, "formatted", part.value, part.conversion, part.format_spec or "")
            if isinstance(part, ast.FormattedValue)
            else part
            for part in node.values
        ]
        return at(method_call(CONTROL, "text", *parts), node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        error = exc.NotAllowedOnDevice("`:=` is not allowed in device code", "Use an assignment statement.")
        return at(self.refusal(error), node)
