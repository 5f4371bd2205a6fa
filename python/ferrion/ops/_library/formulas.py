"""Elementwise formulas as small kernels, whose instructions a compiled graph copies into its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ... import language as hl
from ..._guards import follow
from ..._host import HostCode
from ..._record import Recorder
from .common import Block, Constant
from .elementwise import Formula

OPERAND = "<operand>"
"""Stands among a formula's arguments for the next block."""

_FLOAT_BITS = 21


def _apply(formula: Formula, arguments: Constant, options: Constant, operands: Any, out: Tensor) -> None:
    for _ in hl.grid(1):
        blocks = [x[:] for x in operands]
        values = [blocks.pop(0) if each == OPERAND else each for each in arguments]
        named = {name: blocks.pop(0) if each == OPERAND else each for name, each in options}
        out[:] = formula(*values, **named)


@functools.cache
def _host_code() -> HostCode:
    return HostCode(_apply)


def traced(
    formula: Formula,
    arguments: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    dtypes: Sequence[torch.dtype],
) -> tuple[_native.IrKernel, list[Any]]:
    """The kernel and its scalars. `dtypes` are the operands', and then the result's."""
    *operands, out = (torch.empty(2, dtype=dtype, device="meta") for dtype in dtypes)
    recorder = Recorder("formula", [operands, out])
    recorder.run(_host_code(), (formula, arguments, options, operands, out), {})
    (launch,) = recorder.launches
    return launch.trace.kernel, [follow(path, launch.inputs) for path in launch.trace.scalars]


def uniform(seed: Block, position: Block, greatest: float) -> Block:
    return hl.rand([], seed, offsets=position).clamp(max=greatest)


def normal(seed: Block, position: Block) -> Block:
    first, second, _, _ = hl.rand4x(seed, position)
    return torch.sqrt(-2 * torch.log1p(-first)) * torch.cos(math.tau * second)


def integer(seed: Block, position: Block, low: Block, high: Block) -> Block:
    first, second, third = [(each * (1 << _FLOAT_BITS)).long() for each in hl.rand4x(seed, position)[:3]]
    bits = (first << _FLOAT_BITS | second) << _FLOAT_BITS | third
    return low + torch.where(high - low > 0, bits % (high - low), bits)


def reinterpreted(x: Block, dtype: torch.dtype) -> Block:
    return x.view(dtype)


def progression(position: Block, start: Block, step: Block) -> Block:
    return start + step * position


def chosen(position: Block, wanted: Block, x: Block, rest: Block) -> Block:
    return torch.where(position == wanted, x, rest)
