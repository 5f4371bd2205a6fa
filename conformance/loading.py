"""Imports a checkout's examples and tests, less what only Helion's own compiler could satisfy."""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

_GENERATED_TEXT = re.compile(r"(^|_)codes?(\d*$|_(?!and_output))")
_TEXT_SOURCES = ("to_triton_code", "to_code", "check_example")


class UsesInternals(Exception):
    """A test looks inside Helion's compiler or tuner."""


class Internal:
    """Stands for anything of Helion's that Ferrion does not serve. It can be imported but not used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise UsesInternals(self._name)

    __call__ = __getitem__ = __iter__ = __bool__ = __mro_entries__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


def serve_internals(module: ModuleType) -> None:
    def missing(name: str) -> Internal:
        if name.startswith("__"):
            raise AttributeError(name)
        return Internal(f"{module.__name__}.{name}")

    vars(module)["__getattr__"] = missing


class _WithoutTextChecks(ast.NodeTransformer):
    """Drops each statement of a test that reads the generated source, or something made from it."""

    def __init__(self) -> None:
        self._tainted: set[str] = set()
        self._functions: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._functions.add(node.name)
        if any(ast.unparse(decorator).startswith("helion.") for decorator in node.decorator_list):
            return node
        outside = set(self._tainted)
        self.generic_visit(node)
        self._tainted = outside
        return node

    def _reads_text(self, node: ast.AST) -> bool:
        names = (
            each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
        )
        called = {id(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)}
        variables = (each for each in names if id(each) not in called and each.id not in self._functions)
        return any(each.id in self._tainted or _GENERATED_TEXT.search(each.id) for each in variables)

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node) if not isinstance(node, ast.expr) else node
        header = getattr(node, "iter", None) if isinstance(node, ast.For) else getattr(node, "test", None)
        simple = isinstance(node, (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign))
        bound = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        if (simple or header) and self._reads_text(header or node):
            self._tainted |= bound
            return ast.copy_location(ast.Pass(), node)
        if simple:
            self._tainted -= bound
        call = node.value if isinstance(node, ast.Assign) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_TEXT_SOURCES):
            self._tainted |= bound
        return super().visit(node)


class _OnTheCpu(ast.NodeTransformer):
    """Some files spell their device out."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.copy_location(ast.Constant("cpu"), node) if node.value == "cuda" else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        return node


class _CheckoutLoader(importlib.machinery.SourceFileLoader):
    on_cpu = False

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        if Path(self.path).name.startswith("test_"):
            tree = _WithoutTextChecks().visit(tree)
        elif self.on_cpu:
            tree = _OnTheCpu().visit(tree)
        return compile(tree, self.path, "exec", dont_inherit=True)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, checkout: Path, on_cpu: bool) -> None:
        self._checkout = checkout
        _CheckoutLoader.on_cpu = on_cpu
        sys.dont_write_bytecode = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, place = name.partition(".")[0], self._checkout.joinpath(*name.split("."))
        # Helion's Philox in plain PyTorch is the reference for its random numbers, so that file is real.
        if package in ("examples", "pretuned_kernels", "test") or name == "helion._compiler.rng_utils":
            if place.is_dir():
                spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(place)]
                return spec
            if (file := place.with_suffix(".py")).is_file():
                spec = importlib.machinery.ModuleSpec(
                    name, _CheckoutLoader(name, str(file)), origin=str(file)
                )
                spec.has_location = True
                return spec
        elif package == "helion":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        serve_internals(module)
