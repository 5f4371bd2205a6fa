"""Which tensors host code allocates itself. A launch need not tell autograd that it writes those."""

from __future__ import annotations

import ast
import dataclasses

import torch

from .._guards import Trace
from .._trace.root import Root
from .source import Source

_FACTORIES = ("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "full", "full_like", "ones")
_METHODS = ("new_empty", "new_zeros", "new_full", "new_ones", "clone")


def allocated_names(source: Source) -> frozenset[str]:
    """The local variables that are bound by nothing but `name = torch.empty(...)` and its like."""
    nodes = list(ast.walk(source.parse()))
    allocating = {
        target
        for node in nodes
        if isinstance(node, ast.Assign) and _allocates(source, node.value)
        for target in node.targets
    }
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    others = {node.id for node in stores if node not in allocating}
    others.update(node.arg for node in nodes if isinstance(node, ast.arg))
    code = source.function.__code__
    return frozenset(node.id for node in stores).intersection(code.co_varnames + code.co_cellvars) - others


def _allocates(source: Source, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or any(keyword.arg in ("out", None) for keyword in node.keywords):
        return False
    is_method = isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS
    return is_method or source.calls(node, *(getattr(torch, name) for name in _FACTORIES))


def mark_new_tensors(trace: Trace, root: Root, allocated: frozenset[str]) -> Trace:
    paths = [(("item", index),) for index, given in enumerate(root.inputs) if given.name in allocated]
    new_tensors = tuple(index for index, path in enumerate(trace.tensors) if path in paths)
    return dataclasses.replace(trace, new_tensors=new_tensors)
