"""Checks indices inside the kernels that use them.

As in PyTorch, a bad index is an exception on the CPU and a fault of the device on a GPU, where waiting for
the answer would stall the stream.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .common import Block

_TRAP_IF = "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p trap; mov.u32 $0, 0; }"


def new_alarm(like: Tensor) -> Tensor | None:
    return None if like.is_cuda else like.new_zeros(1, dtype=torch.int32)


def in_range(index: Block, size: Any, alarm: Any, counts_from_end: bool = False) -> Block:
    """The index, with 0 in place of what lies outside, which raises the alarm."""
    if counts_from_end:
        index = torch.where(index < 0, index + size, index)
    is_outside = (index < 0) | (index >= size)
    faults = is_outside.to(torch.int32).amax()
    if alarm is None:
        hl.inline_asm_elementwise(_TRAP_IF, "=r,r", [faults], dtype=torch.int32, is_pure=False, pack=1)
    else:
        hl.store(alarm, [0], 1, extra_mask=faults != 0)
    return torch.where(is_outside, 0, index)


def require_quiet(alarm: Tensor | None) -> None:
    require(alarm is None or not alarm.item(), "indices within range")
