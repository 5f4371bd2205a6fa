"""Arithmetic on shapes and strides, which turns any operands into views of few dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._declined import require
from .common import Shape


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            require(size == 1 or result[dim] in (1, size), "shapes that broadcast")
            result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> Shape:
    missing = len(target) - len(shape)
    require(missing >= 0, "shapes that broadcast")
    result = [0] * missing
    for size, stride, wanted in zip(shape, strides, target[missing:], strict=True):
        require(size in (1, wanted), "shapes that broadcast")
        result.append(stride if size == wanted else 0)
    return tuple(result)


def memory_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The dimensions from outermost to innermost. As in PyTorch, the first operand with an opinion on a pair
    decides it.
    """

    def is_outside(one: int, other: int) -> bool | None:
        for strides in operands:
            if strides[one] and strides[other]:
                if strides[one] != strides[other]:
                    return strides[one] > strides[other]
                if shape[one] > shape[other]:
                    return True
        return None

    inside_out = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        at = start
        for before in reversed(range(start)):
            verdict = is_outside(inside_out[before], inside_out[at])
            if verdict is False:
                break
            if verdict:
                inside_out[before], inside_out[at] = inside_out[at], inside_out[before]
                at = before
    return inside_out[::-1]


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def collapse(shape: Shape, operands: Sequence[Shape], order: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """Visits the dimensions in `order`, drops those of size 1, and merges neighbours that every operand steps
    through as one. At least one dimension remains.
    """
    sizes: list[int] = []
    steps: list[list[int]] = []
    for dim in order:
        if shape[dim] == 1:
            continue
        here = [strides[dim] for strides in operands]
        if sizes and steps[-1] == [stride * shape[dim] for stride in here]:
            sizes[-1] *= shape[dim]
            steps[-1] = here
        else:
            sizes.append(shape[dim])
            steps.append(here)
    return tuple(sizes or [1]), list(zip(*(steps or [[1] * len(operands)]), strict=True))


def span(x: Tensor) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def require_no_partial_overlap(out: Tensor, x: Tensor) -> None:
    if torch._C._is_alias_of(out, x) and out.numel() and x.numel():  # type: ignore[attr-defined]
        start, other = out.data_ptr(), x.data_ptr()
        is_same = start == other and out.shape == x.shape and out.stride() == x.stride()
        is_apart = start + span(out) * out.itemsize <= other or other + span(x) * x.itemsize <= start
        require(is_apart or (is_same and out.itemsize == x.itemsize), "operands apart from the result")
