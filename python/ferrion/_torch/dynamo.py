"""What Dynamo traces in place of a kernel."""

from __future__ import annotations

from typing import Any

import torch

from . import tokens
from .operators import record_call
from .packing import Leaves, pack

torch.compiler.allow_in_graph(record_call)  # type: ignore[no-untyped-call]
torch.compiler.assume_constant_result(tokens.remember)  # type: ignore[no-untyped-call]
torch.compiler.assume_constant_result(tokens.remember_code)  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_distributed(token: str) -> bool:
    return bool(tokens.recall(token)._started().distribution)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_between_graphs(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tokens.recall(token)(*args, **kwargs)


def call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_distributed(token):
        return _call_between_graphs(token, args, kwargs)
    leaves = Leaves()
    form = pack((args, kwargs), leaves)
    return record_call(token, form, leaves.tensors, leaves.numbers)
