"""The table of operators, and what their host code has in common."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ... import language as hl
from ..._host import HostCode
from ..._kernel import kernel
from .._declined import require
from .._replay import replayed

Block = Any
"""A value of device code."""
if TYPE_CHECKING:
    Constant = Any
else:
    Constant = hl.constexpr
"""`hl.constexpr`, for a parameter whose value is used: a type checker would take that for its class."""
Number = bool | int | float
Shape = tuple[int, ...]

_F = TypeVar("_F", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}

HALVES = (torch.float16, torch.bfloat16)
FLOATS = frozenset([*HALVES, torch.float32, torch.float64])
INTEGERS = frozenset([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
NUMBERS = FLOATS | INTEGERS
DTYPES = NUMBERS | {torch.bool}


def operator(*overloads: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPERATORS.update(dict.fromkeys(overloads, replayed(function)))
        return function

    return register


class _Graph(threading.local):
    run: Callable[[HostCode, tuple[Any, ...]], None] | None = None
    """It is set while a compiled graph records host code on fake tensors, and takes each kernel's call.

    Copies and sums are then written as PyTorch's operators, which the graph fuses with their neighbours.
    """


graph = _Graph()


class LibraryKernel:
    """It has dynamic shapes, and takes the cost model's configs."""

    def __init__(self, fn: Callable[..., None], precision: str = "ieee") -> None:
        self.fn, self._precision = fn, precision
        self._kernel = kernel(fn, static_shapes=False, autotune_effort="none", dot_precision=precision)

    @functools.cached_property
    def _for_graphs(self) -> HostCode:
        """Only the sizes that a graph leaves open are not compiled in."""
        return HostCode(self.fn, dot_precision=self._precision)

    def __call__(self, *args: Any) -> None:
        graph.run(self._for_graphs, args) if graph.run else self._kernel(*args)


dynamic = LibraryKernel


class ProductKernel:
    """A kernel with matrix products, which use TF32 where PyTorch's settings allow its own to."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._exact, self._fast = dynamic(function), dynamic(function, "tf32")

    def like(self, x: Tensor, settings: Any = torch.backends.cuda.matmul) -> LibraryKernel:
        may_round = x.dtype is torch.float32 and x.is_cuda and settings.fp32_precision == "tf32"
        return self._fast if may_round else self._exact


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in."""
    return torch.float32 if dtype is torch.float16 or dtype is torch.bfloat16 else dtype


def widen(block: Block) -> Block:
    return block.to(widened(block.dtype))


def require_floats(first: Tensor, *others: Tensor | None) -> None:
    dtype, device = first.dtype, first.device
    require(dtype in FLOATS, "a floating dtype")
    for other in others:
        require(other is None or (other.dtype is dtype and other.device == device), "one dtype and device")


def wrap_dim(dim: int, rank: int) -> int:
    rank = rank or 1
    require(-rank <= dim < rank, "a dimension that exists")
    return dim % rank


def per_dim(values: int | Sequence[int], rank: int) -> Shape:
    values = (values,) if isinstance(values, int) else tuple(values)
    require(len(values) in (1, rank), "one value, or one for each dimension")
    return values if len(values) == rank else values * rank


def is_channels_last(x: Tensor) -> bool:
    """Whether PyTorch would give results of `x` that layout."""
    if x.dim() not in (4, 5) or x.stride(1) == 0:
        return False
    least = 0
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        size, stride = x.size(dim), x.stride(dim)
        if size == 0 or stride < least or (dim == 0 and least == x.stride(1)):
            return False
        least = stride * size
    return True


def empty_image(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: Any = None) -> Tensor:
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    layout = last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
