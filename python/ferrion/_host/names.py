"""Which names statements read and bind, and which are live: read later before they are bound again."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

Names = frozenset[str]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    starred = [argument for argument in (arguments.vararg, arguments.kwarg) if argument]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]


def bound_by(nodes: Iterable[ast.AST]) -> Names:
    """The names that `nodes` may bind in their own scope."""
    found: set[str] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                found.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, (ast.Lambda, ast.comprehension)):
            if isinstance(node, (ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
                found.add(node.name)
            pending.extend(ast.iter_child_nodes(node))
    return frozenset(found)


def read_by(nodes: Iterable[ast.AST]) -> Names:
    """The names of their own scope that `nodes` may read, also from functions that they define."""
    found: set[str] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                found.add(node.id)
        elif isinstance(node, _FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            found |= read_by(body) - bound_by(body) - {argument.arg for argument in parameters(node.args)}
            pending.extend(filter(None, [*node.args.defaults, *node.args.kw_defaults]))
            pending.extend(getattr(node, "decorator_list", ()))
        elif isinstance(node, _COMPREHENSIONS):
            found |= read_by(ast.iter_child_nodes(node)) - bound_by(each.target for each in node.generators)
            pending.append(node.generators[0].iter)
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
            pending.extend(ast.iter_child_nodes(node))
    return frozenset(found)


def surely_bound_by(statement: ast.stmt) -> Names:
    if isinstance(statement, ast.Assign):
        return bound_by(statement.targets)
    if isinstance(statement, (ast.AnnAssign, ast.AugAssign)) and statement.value:
        return bound_by([statement.target])
    if isinstance(statement, (ast.FunctionDef, ast.Import, ast.ImportFrom)):
        return bound_by([statement])
    return frozenset()


class Liveness:
    """`at_join[s]` holds the names live where the paths of `s` meet: after an `if`, at a loop's head."""

    def __init__(self, statements: Sequence[ast.stmt]) -> None:
        self.at_join: dict[ast.stmt, Names] = {}
        self._exposed: dict[ast.stmt, Names] = {}
        # A nested function may be called at any later point.
        functions = [node for each in statements for node in ast.walk(each) if isinstance(node, _FUNCTIONS)]
        self.captured = read_by(functions)
        self.at_entry = self._before(statements, frozenset(), frozenset())

    def _before(self, statements: Sequence[ast.stmt], live: Names, at_loop_head: Names) -> Names:
        for statement in reversed(statements):
            if isinstance(statement, ast.If):
                self.at_join[statement] = live | self.captured
                arms = (self._before(arm, live, at_loop_head) for arm in (statement.body, statement.orelse))
                live = read_by([statement.test]).union(*arms)
            elif isinstance(statement, (ast.For, ast.While)):
                live = self._before_loop(statement, live | read_by(statement.orelse))
            elif isinstance(statement, (ast.Break, ast.Continue)):
                live = at_loop_head
            else:
                live = (live - surely_bound_by(statement)) | read_by([statement])
        return live

    def _before_loop(self, loop: ast.For | ast.While, after: Names) -> Names:
        if loop not in self._exposed:
            exposed = self._before(loop.body, frozenset(), frozenset())
            if isinstance(loop, ast.For):
                self._exposed[loop] = exposed - bound_by([loop.target])
            else:
                self._exposed[loop] = exposed | read_by([loop.test])
        head = after | self._exposed[loop]
        self.at_join[loop] = head | self.captured
        self._before(loop.body, head, head)
        return head | read_by([loop.iter]) if isinstance(loop, ast.For) else head
