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


def call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = Leaves()
    form = pack((args, kwargs), leaves)
    return record_call(token, form, leaves.tensors, leaves.numbers)
