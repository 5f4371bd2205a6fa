"""Rewrites the questions that Python answers without asking the object: `is`, `__class__` and patterns.

Left alone, they would be answered for the stand-in and not for its value.
"""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from .. import exc
from .definitions import compile_like, find_definition

IS, TYPE, SUBJECT = "_ferrion_is", "_ferrion_type", "_ferrion_subject"
"""The builtins that rewritten code calls."""


def _call(name: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Call(ast.copy_location(ast.Name(name, ast.Load()), place), [*arguments], []), place
    )


class Questions(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if not any(isinstance(each, (ast.Is, ast.IsNot)) for each in node.ops):
            return node
        tests: list[ast.expr] = []
        for left, operator, right in zip(
            [node.left, *node.comparators], node.ops, node.comparators, strict=False
        ):
            test = _call(IS, node, left, right)
            if not isinstance(operator, ast.Is):
                is_negated = isinstance(operator, ast.IsNot)
                test = ast.UnaryOp(ast.Not(), test) if is_negated else ast.Compare(left, [operator], [right])
            tests.append(ast.copy_location(test, node))
        return tests[0] if len(tests) == 1 else ast.copy_location(ast.BoolOp(ast.And(), tests), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        is_asked = node.attr == "__class__" and isinstance(node.ctx, ast.Load)
        return _call(TYPE, node, node.value) if is_asked else node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        self.generic_visit(node)
        if any(isinstance(each, (ast.MatchClass, ast.MatchSingleton)) for each in ast.walk(node)):
            node.subject = _call(SUBJECT, node.subject, node.subject)
        return node


class Reading(NamedTuple):
    """What a helper's code does, the functions that it defines included."""

    globals: tuple[str, ...]
    asks: bool
    """Whether it has to be rewritten."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            # What it assigns may well be a variable of `code`.
            own = set(code.co_cellvars)
            yield from (
                each
                for each in _instructions(inner)
                if each.opname != "STORE_DEREF" or each.argval not in own
            )


@functools.lru_cache(maxsize=1024)
def read(code: CodeType) -> Reading:
    names, asks, follows_none = [], False, False
    for each in _instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(each.argval)
        elif each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise exc.GlobalMutation(f"`{code.co_name}` assigns to the global `{each.argval}`")
        elif each.opname == "STORE_DEREF" and each.argval in code.co_freevars:
            raise exc.ClosureMutation(f"`{code.co_name}` assigns to `{each.argval}`, which it captures")
        asks |= each.opname == "MATCH_CLASS" or (each.opname == "IS_OP" and not follows_none)
        asks |= each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval == "__class__"
        follows_none = each.opname == "LOAD_CONST" and each.argval is None
    return Reading(tuple(dict.fromkeys(names)), asks)


def answering_code(function: FunctionType) -> CodeType:
    """The code of a helper, rewritten if it asks such a question."""
    code = function.__code__
    # The methods that `dataclasses` writes have no source, and ask only about its own markers.
    if not read(code).asks or (code.co_filename == "<string>" and code.co_name.startswith("__")):
        return code
    if (definition := find_definition(function)) is None:
        cause = (
            f"`{code.co_name}` asks for an identity or a class, and its source is missing or has been edited"
        )
        raise exc.Untraceable(cause, "Compare with `==`, or import its module again.")
    return compile_like(Questions().visit(definition), code)
