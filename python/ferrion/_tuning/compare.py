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
    """Without `atol`, floats may be off by a share of the size of the expected values."""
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
        fields = want.__dataclass_fields__
        compare([getattr(got, name) for name in fields], [getattr(want, name) for name in fields], atol, rtol)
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
        relative = usual if rtol is None else rtol
        if atol is not None:
            _require_close(one, other, relative, atol)
        elif got.is_floating_point():
            _require_rounding_only(one, other, relative, usual)
        else:
            # A quantised value may round the other way.
            _require_close(one, other, relative, float(got.dtype in (torch.int8, torch.uint8)))


def _require_rounding_only(got: torch.Tensor, want: torch.Tensor, rtol: float, share: float) -> None:
    """A small value that is a sum of large ones has their rounding error. So single values are judged
    against the largest, and only the mean error against the mean.
    """
    sizes = want.nan_to_num(0.0, 0.0, 0.0).abs_()
    typical, largest = sizes.mean().item(), sizes.max().item()
    _require_close(got, want, rtol, share * max(typical, largest / 4))
    error = (got - want).nan_to_num_(0.0, 0.0, 0.0).abs_().mean().item()
    if error > max(share, rtol) * typical:
        raise Mismatch(f"values of about {typical:.3g} are off by {error:.3g} on average")


def _require_close(got: torch.Tensor, want: torch.Tensor, rtol: float, atol: float) -> None:
    close = torch.isclose(got, want, rtol, atol, equal_nan=True)
    if not close.all().item():
        raise Mismatch(f"got {got[~close][0].item():.6g} where {want[~close][0].item():.6g} was expected")


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= _PIECE:
        yield tensor
        return
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for piece in tensor.chunk(math.ceil(tensor.numel() / _PIECE), dim):
        yield from _pieces(piece)
