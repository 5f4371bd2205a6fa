"""What Dynamo traces in place of a kernel."""

from __future__ import annotations

from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from . import ranks, tokens
from .operators import record_call
from .packing import Form, Leaves, named_in, pack
from .state import State

_probes = SimpleNamespace()
"""Dynamo can guard only what it reaches from a global."""

torch.compiler.allow_in_graph(record_call)  # type: ignore[no-untyped-call]
torch.compiler.assume_constant_result(tokens.remember)  # type: ignore[no-untyped-call]
torch.compiler.assume_constant_result(tokens.remember_code)  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_distributed(token: str) -> bool:
    return bool(tokens.recall(token).host_code.distribution)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_probes(token: str, form: Form) -> tuple[str, ...]:
    passed = [each for each in map(tokens.recall, named_in(form)) if isinstance(each, FunctionType)]
    probes = {f"probe{id(each)}": each for each in State(tokens.recall(token), passed).probes()}
    vars(_probes).update(probes)
    return tuple(probes)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_between_graphs(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tokens.recall(token)(*args, **kwargs)


def call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = Leaves()
    form = pack((args, kwargs), leaves)
    for name in _make_probes(token, form):
        if not getattr(_probes, name)():
            # The compiled function has changed that state, which Dynamo puts off until the graph has run.
            return _call_between_graphs(token, args, kwargs)
    if _is_distributed(token):
        return ranks.record_call(ranks.new_site(), token, form, leaves.tensors, leaves.numbers)
    return record_call(token, form, leaves.tensors, leaves.numbers)
