"""Turns the user's Triton code into text that stands by itself: one function, and all that it calls.

Each name that the text defines ends in a tag, a digest of that text, so that two snippets never clash.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from .. import exc

Read = Callable[[dict[str, Any], str], Any]
"""Gives the value of a name among a module's globals."""

_TAG = "_ferrion_tag"
_LAUNCH_HINT = re.compile(r"(\w+\.)*gdc_(wait|launch_dependents)\(\)")
_IMPORTED = {"triton": "triton", "tl": "triton.language", "libdevice": "triton.language.extra.libdevice"}
"""What every printed module has."""


class Snippet(NamedTuple):
    source: str
    function: str


def parse(text: str) -> list[ast.stmt]:
    try:
        statements = ast.parse(textwrap.dedent(text).strip()).body
    except (SyntaxError, ValueError) as error:
        raise exc.InvalidAPIUsage(f"the Triton code does not parse: {error}") from None
    if not statements:
        raise exc.InvalidAPIUsage("the Triton code is empty")
    return statements


def only_hints_at_launch(statements: Sequence[ast.stmt]) -> bool:
    return all(_LAUNCH_HINT.fullmatch(ast.unparse(statement)) for statement in statements)


def is_jitted(value: object) -> bool:
    return _is_tritons(type(value)) and inspect.isfunction(getattr(value, "fn", None))


def _is_tritons(value: object) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] == "triton"


class Collector:
    """Gathers the definitions of one snippet."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._definitions: list[str] = []
        self._names: dict[int, str] = {}
        """By the identity of what each stands for."""

    def function(self, jitted: Any) -> str:
        """Defines a `@triton.jit` function, and gives its new name."""
        return self._name(jitted.fn.__name__, jitted) or ""

    def module(self, text: str, namespace: dict[str, Any]) -> str:
        """Defines what `text` does, and gives the new name of its first function."""
        statements = parse(text)
        functions = [each for each in statements if isinstance(each, ast.FunctionDef)]
        if not functions:
            raise exc.InvalidAPIUsage("the Triton code defines no function")
        assigned = _assigned([each for each in statements if isinstance(each, (ast.Assign, ast.AnnAssign))])
        own = {name: name + _TAG for name in [*assigned, *(each.name for each in functions)]}
        for statement in statements:
            local = _assigned([statement]) if isinstance(statement, ast.FunctionDef) else ()
            statement = _Renamer(self, namespace, local, own).visit(statement)
            if isinstance(statement, ast.FunctionDef):
                self._define(statement, own[statement.name], "jit")
            else:
                self._definitions.append(ast.unparse(statement))
        return functions[0].name

    def finish(
        self,
        statements: list[ast.stmt],
        parameters: Sequence[str],
        count: int | None,
        namespace: dict[str, Any],
    ) -> Snippet:
        """A function that runs `statements`. The last gives a tuple of `count` results, or else one."""
        if count != 0:
            *statements, last = statements
            if not isinstance(last, ast.Expr):
                raise exc.InvalidAPIUsage("with `output_like`, Triton code must end in an expression")
            ending = f"return {ast.unparse(last)}"
            if count:
                ending = f"""
                    results = {ast.unparse(last)}
                    tl.static_assert(len(results) == {count}, "`output_like` asks for {count} results")
                    return {", ".join(f"results[{at}]" for at in range(count))}"""
            statements += parse(ending)
        function = parse(f"def snippet({', '.join(parameters)}): pass")[0]
        assert isinstance(function, ast.FunctionDef)
        function.body = statements
        self._define(
            _Renamer(self, namespace, _assigned([function])).visit(function), f"snippet{_TAG}", "jit"
        )
        source = "\n\n\n".join(self._definitions)
        tag = "_h" + hashlib.sha256(source.encode()).hexdigest()[:6]
        return Snippet(source.replace(_TAG, tag), f"snippet{tag}")

    def global_name(self, namespace: dict[str, Any], name: str) -> str | None:
        """The new name of a global that Triton code can use."""
        return self._name(name, self._read(namespace, name)) if name in namespace else None

    def module_at(self, namespace: dict[str, Any], name: str) -> dict[str, Any] | None:
        """The globals of the user's own module of this name."""
        is_own = isinstance(namespace.get(name), ModuleType) and not _is_tritons(namespace[name])
        return self._read(namespace, name).__dict__ if is_own else None

    def _name(self, name: str, value: Any) -> str | None:
        if isinstance(value, ModuleType) and _IMPORTED.get(name) == value.__name__:
            return name
        if id(value) in self._names:
            return self._names[id(value)]
        new = f"{name}{_TAG}"
        new = f"{name}_{len(self._names)}{_TAG}" if new in self._names.values() else new
        is_constant = type(value).__name__ in ("constexpr", "dtype") and _is_tritons(type(value))
        if is_constant or isinstance(value, (bool, int, float, str)):
            definition = f"{new} = tl.constexpr({literal(getattr(value, 'value', value))})"
        elif isinstance(value, ModuleType) and _is_tritons(value):
            definition = f"import {value.__name__} as {new}"
        elif _is_tritons(inner := getattr(value, "fn", value)) and hasattr(inner, "__name__"):
            definition = f"from {inner.__module__} import {inner.__name__} as {new}"
        elif is_jitted(value):
            self._names[id(value)] = new
            self._copy(value, new)
            return new
        else:
            return None
        self._names[id(value)] = new
        self._definitions.append(definition)
        return new

    def _copy(self, jitted: Any, name: str) -> None:
        function = jitted.fn
        tree = parse(inspect.getsource(function))[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.decorator_list = []
        cells = inspect.getclosurevars(function).nonlocals
        own = {name: new for name, value in cells.items() if (new := self._name(name, value))}
        tree = _Renamer(self, function.__globals__, _assigned([tree]), own).visit(tree)
        self._define(tree, name, "constexpr_function" if "Constexpr" in type(jitted).__name__ else "jit")

    def _define(self, function: ast.FunctionDef, name: str, decorator: str) -> None:
        function.name, function.decorator_list, function.returns = name, [], None
        self._definitions.append(f"@triton.{decorator}\n{ast.unparse(function)}")


def literal(value: Any) -> str:
    """A constant, as Triton code spells it."""
    return f'float("{value}")' if isinstance(value, float) and value - value != 0 else repr(value)


def _assigned(statements: Sequence[ast.stmt]) -> set[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


class _Renamer(ast.NodeTransformer):
    """Gives each global that a function reads its new name. `own` has those that are defined already."""

    def __init__(
        self,
        collector: Collector,
        namespace: dict[str, Any],
        local: Collection[str],
        own: Mapping[str, str] | None = None,
    ) -> None:
        self._collector, self._namespace, self._local = collector, namespace, local
        self._own = {"tl_math": "tl.math", **(own or {})}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._local:
            node.id = (
                self._own.get(node.id) or self._collector.global_name(self._namespace, node.id) or node.id
            )
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id not in self._local:
            module = self._collector.module_at(self._namespace, node.value.id)
            if name := module and self._collector.global_name(module, node.attr):
                return ast.Name(name, ast.Load())
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        """Only this annotation means something to a function that a kernel calls."""
        is_constant = node.annotation is not None and "constexpr" in ast.unparse(node.annotation)
        node.annotation = ast.Name("tl.constexpr", ast.Load()) if is_constant else None
        return node
