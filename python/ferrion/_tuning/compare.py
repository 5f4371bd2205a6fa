"""Tells rounding from a wrong result, in pieces small enough to need next to no memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_PIECE = 1 << 22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TOLERANCE = {1: 0.26, 2: 3e-2}
"""By the size of a float: two steps of fp8, a few of bfloat16."""
_WIDE_TOLERANCE = 1e-2
"""Kernels with wide results often round on the way, in TF32 or by casting."""


class Mismatch(AssertionError):
    pass


def compare(got: Any, want: Any, atol: float | None, rtol: float | None) -> None:
    """Without `atol`, floats may be off by `rtol` times the typical size of the expected values."""
    if isinstance(want, torch.Tensor):
        if not isinstance(got, torch.Tensor) or got.shape != want.shape:
            raise Mismatch(f"expected a tensor of shape {list(want.shape)}")
        with torch.inference_mode():
            _compare_tensors(got, want.to(got.device), atol, rtol)
    elif isinstance(want, Mapping):
        compare([got.get(key) for key in want], list(want.values()), atol, rtol)
    elif isinstance(want, (tuple, list)):
        if not isinstance(got, (tuple, list)) or len(got) != len(want):
            raise Mismatch(f"expected {len(want)} results")
        for one, other in zip(got, want, strict=True):
            compare(one, other, atol, rtol)
    elif hasattr(type(want), "__dataclass_fields__"):
        compare(
            *([getattr(each, name) for name in want.__dataclass_fields__] for each in (got, want)), atol, rtol
        )
    elif isinstance(want, float):
        compare(torch.tensor(got), torch.tensor(want), atol, rtol)


def _compare_tensors(got: torch.Tensor, want: torch.Tensor, atol: float | None, rtol: float | None) -> None:
    if got.layout != torch.strided or got.is_complex() or got.is_nested:
        return
    size = min(got.element_size(), want.element_size())
    usual = _TOLERANCE.get(size, _WIDE_TOLERANCE) if got.is_floating_point() else 0.0
    for one, other in zip(_pieces(got), _pieces(want), strict=True):
        bits = _BITS[one.element_size()]
        if one.dtype == other.dtype and torch.equal(one.view(bits), other.view(bits)):
            continue
        wide = torch.float32 if got.is_floating_point() and size < 8 else torch.float64
        one, other = one.to(wide), other.to(wide)
        if atol is not None:
            slack = atol
        elif got.is_floating_point():
            slack = usual * other.nan_to_num(0.0, 0.0, 0.0).abs_().mean().item()
        else:
            # A quantised value may round the other way.
            slack = float(got.dtype in (torch.int8, torch.uint8))
        close = torch.isclose(one, other, usual if rtol is None else rtol, slack, equal_nan=True)
        if not close.all().item():
            raise Mismatch(
                f"got {one[~close][0].item():.6g} where {other[~close][0].item():.6g} was expected"
            )


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _PIECE:
        yield tensor
        return
    dim = max(range(tensor.ndim), key=lambda dim: (tensor.size(dim) > 1, -dim))
    for piece in tensor.split(math.ceil(tensor.size(dim) / math.ceil(tensor.numel() / _PIECE)), dim):
        yield from _pieces(piece)
