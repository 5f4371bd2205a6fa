"""Keeps the operators that meet other ranks in one order in a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._library.effects import EffectType
from torch.fx import traceback


def keep_in_order(library: Any, operator: Any) -> None:
    """A compiler then drops, merges and reorders none of its calls, so differing graphs still meet."""
    library._register_effectful_op(operator, EffectType.ORDERED)


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """Under `checkpoint`, PyTorch 2.11 would repeat it in the backward pass, out of that order."""
    meta = traceback.get_current_meta()
    policy = meta.pop("recompute", None)
    try:
        yield
    finally:
        if policy is not None:
            meta["recompute"] = policy
