"""Small constructors for the syntax that the rewrites add."""

from __future__ import annotations

import ast
from typing import TypeVar

PREFIX = "_ferrion_"
"""Begins every name that the rewrites add."""

_Node = TypeVar("_Node", bound=ast.AST)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def method_call(owner: str, method: str, *arguments: ast.expr | int | str) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), nodes, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def at(node: _Node, place: ast.stmt | ast.expr) -> _Node:
    """Puts `node`, and all its parts that have no place yet, where `place` begins."""
    pending: list[ast.AST] = [node]
    while pending:
        part = pending.pop()
        if not hasattr(part, "lineno"):
            if "lineno" in part._attributes:
                vars(part).update(lineno=place.lineno, end_lineno=place.lineno)
                vars(part).update(col_offset=place.col_offset, end_col_offset=place.col_offset)
            pending.extend(ast.iter_child_nodes(part))
    return node


def statements(text: str, place: ast.stmt) -> list[ast.stmt]:
    """Parses `text`, which holds nothing of the user's but identifiers."""
    parsed = ast.parse(text).body
    for statement in parsed:
        for part in ast.walk(statement):
            vars(part).pop("lineno", None)
    return [at(statement, place) for statement in parsed]
