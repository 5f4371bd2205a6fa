"""Finds a function's definition in its file, and checks that it is still the code that was imported."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import linecache
from collections.abc import Container, Iterator
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.Lambda

_NAMING = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_BY_CONTEXT = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "LOAD_BUILD_CLASS")
"""Whether these appear depends on the rest of the file."""


def find_definition(function: FunctionType) -> Definition | None:
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno and compiles_to(node, code):
                return node
    return None


def compile_like(definition: Definition, code: CodeType) -> CodeType:
    """Compiles `definition` in a scope that has the variables which `code` captures."""
    outer = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body[0]
    assert isinstance(outer, ast.FunctionDef)
    if isinstance(definition, ast.Lambda):
        outer.body = [ast.copy_location(ast.Expr(definition), definition)]
    else:
        # Under its own name it would capture itself.
        outer.body = [definition := copy.copy(definition)]
        definition.name = "<definition>"
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.Module([outer], []), code.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(2):
        compiled = [each for each in compiled.co_consts if isinstance(each, CodeType)][-1]
    return compiled.replace(co_name=code.co_name)  # type: ignore[no-any-return]


def compiles_to(definition: Definition, code: CodeType) -> bool:
    try:
        compiled = compile_like(definition, code)
    except SyntaxError:
        return False
    asserts = (node for node in ast.walk(definition) if isinstance(node, ast.Assert))
    # pytest rewrites these on import, which also moves the jumps and returns around them.
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    first, second = (list(_steps(each, skipped)) for each in (compiled, code))
    return list(dict.fromkeys(first)) == list(dict.fromkeys(second)) if skipped else first == second


def _steps(code: CodeType, skipped: Container[int]) -> Iterator[tuple[object, ...]]:
    """What `code` does, less what depends on the code around its definition."""
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    for each in dis.get_instructions(code):
        line = lines.get(each.offset)
        if line in skipped or line is None or each.opname in _BY_CONTEXT or each.opname == "MAKE_CELL":
            continue
        if each.opcode in dis.hasconst:
            constant = code.co_consts[each.arg or 0]
            if isinstance(constant, CodeType):
                yield from _steps(constant, skipped)
            elif not (isinstance(constant, str) and "<locals>" in constant):
                yield line, type(constant), constant
        elif each.opcode in _NAMING:
            yield line, "STORE" in each.opname, each.argval
        elif each.opcode not in _JUMPS:
            yield line, each.opname.replace("CALL_METHOD", "CALL_FUNCTION"), each.arg
        elif not skipped:
            yield line, each.opname, lines.get(each.argval)
