"""The host's part in `torch.rand` and its like: it draws the seeds of a root loop that may call them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import FunctionType

import torch

from .._tensors import find
from .._trace.libraries import is_library
from .source import Source
from .syntax import PREFIX, statements

_RANDOM = frozenset({"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "dropout"})
_RANDOM_METHODS = frozenset({"bernoulli", "bernoulli_", "normal_", "uniform_"})
_RANDOM |= _RANDOM_METHODS


def _draw(count: int, *inputs: object) -> torch.Tensor:
    """They are drawn on the device, so that each replay of a CUDA graph gets new ones."""
    device = next((tensor.device for tensor in find(torch.Tensor, inputs)), None)
    # Helion discards a first draw. Doing the same gives its numbers for the same `torch.manual_seed`.
    return [torch.randint((1 << 63) - 1, [count], device=device) for _ in range(2)][-1]


HELPERS = {PREFIX + "draw": _draw, PREFIX + "getattr": getattr, PREFIX + "is_tame": _RANDOM.isdisjoint}


def _is_random(callee: object) -> bool:
    if isinstance(callee, FunctionType) and not is_library(callee):
        return not _RANDOM.isdisjoint(callee.__code__.co_names)
    module, name = getattr(callee, "__module__", None) or "", getattr(callee, "__name__", "")
    return module.startswith("torch") and name.partition(".")[0] in _RANDOM


def expression(loop: ast.For, source: Source, inputs: Sequence[str]) -> ast.expr | None:
    """What gives the seeds, one for each call in `loop`. `inputs` names the loop's host variables."""
    callees = [node.func for node in ast.walk(loop) if isinstance(node, ast.Call)]
    methods = [callee for callee in callees if getattr(callee, "attr", "") in _RANDOM_METHODS]
    count = sum(callee in methods or _is_random(source.resolve(callee)) for callee in callees)
    text = f"{PREFIX}draw({max(count, 1)}, {', '.join(inputs)})"
    if not count:
        # A function that is passed in can only be looked at when it arrives.
        called = {callee.id for callee in callees if isinstance(callee, ast.Name)}
        passed = [name for name in inputs if name in called and not source.is_outer(name)]
        if not passed:
            return None
        names = "{0}getattr({0}getattr({1}, '__code__', None), 'co_names', ())"
        mentioned = " + ".join(names.format(PREFIX, each) for each in passed)
        text = f"None if {PREFIX}is_tame({mentioned}) else {text}"
    (statement,) = statements(text, loop)
    assert isinstance(statement, ast.Expr)
    return statement.value
