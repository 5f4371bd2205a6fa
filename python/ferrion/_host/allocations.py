"""The tensors that host code allocates itself. They are on the kernel's device unless it says otherwise,
and a launch need not tell autograd that it writes them.
"""

from __future__ import annotations

import ast
import dataclasses

import torch

from .._guards import Trace
from .._trace.root import Root
from .source import Source

_FACTORIES = ("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "full", "full_like", "ones")
_METHODS = ("new_empty", "new_zeros", "new_full", "new_ones", "clone")
_ON_DEFAULT_DEVICE = (
    *(torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.eye, torch.tensor),
    *(torch.arange, torch.linspace, torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
)


def lacks_device(source: Source, call: ast.Call) -> bool:
    """Whether `call` makes a tensor, and has no keyword that says or implies where."""
    places = ("device", "out", "generator", "pin_memory", None)
    return source.calls(call, *_ON_DEFAULT_DEVICE) and all(each.arg not in places for each in call.keywords)


def device_of(*arguments: object) -> torch.device | None:
    """That of the first tensor on an accelerator: one on the CPU may hold only sizes for the host."""
    for each in arguments:
        if isinstance(each, torch.Tensor):
            if not each.is_cpu:
                return each.device
        elif isinstance(each, (tuple, list)) and (device := device_of(*each)):
            return device
    return None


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
