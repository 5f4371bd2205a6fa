"""Copies, fills and random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .common import (
    DTYPES,
    FLOATS,
    NUMBERS,
    Number,
    dynamic,
    empty_image,
    is_channels_last,
    operator,
    wrap_dim,
)
from .elementwise import copy, fill
from .layout import require_no_partial_overlap


def _require_plain(x: Tensor) -> None:
    """Copies are the operators that PyTorch leaves to resolve its lazy negations and zeros."""
    require(isinstance(x, Tensor) and x.layout is torch.strided, "a strided tensor")
    is_named = hasattr(x, "has_names") and x.has_names()  # Newer releases have no named tensors.
    require(not (x.is_neg() or x._is_zerotensor() or is_named), "a plain tensor")


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    require(options.get("layout") in (None, torch.strided), "the strided layout")
    require(not options.get("pin_memory"), "memory that is not pinned")
    return options


@operator("clone.default")
def clone(self: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    _require_plain(self)
    return copy(torch.empty_like(self, memory_format=memory_format), self)


@operator("_to_copy.default")
def to_copy(self: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    _require_plain(self)
    require(torch.device(options.get("device") or self.device).type == self.device.type, "one device")
    out = torch.empty_like(self, **_checked(options))
    require(out.device == self.device, "one device")
    return copy(out, self)


@operator("copy_.default")
def copy_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    _require_plain(self)
    _require_plain(src)
    require(self.device == src.device, "tensors on one device")
    require_no_partial_overlap(self, src)
    return copy(self, src)


@operator("cat.default")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(tensors and all(x.dim() and x.device == tensors[0].device for x in tensors), "tensors to join")
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    # PyTorch ignores a tensor of shape [0], whatever the others' rank.
    parts = [x for x in tensors if x.shape != (0,)]
    if not parts:
        return tensors[0].new_empty(0, dtype=dtype)
    dim = wrap_dim(dim, parts[0].dim())
    before, after = parts[0].shape[:dim], parts[0].shape[dim + 1 :]
    for x in parts:
        require(x.dim() > dim and x.shape[:dim] == before and x.shape[dim + 1 :] == after, "matching shapes")
    lengths = [x.size(dim) for x in parts]
    out = empty_image(parts[0], (*before, sum(lengths), *after), all(map(is_channels_last, tensors)), dtype)
    for target, x in zip(out.split_with_sizes(lengths, dim), parts, strict=True):
        copy(target, x)
    return out


@operator("stack.default")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(tensors and all(x.shape == tensors[0].shape for x in tensors), "tensors of one shape")
    dim = wrap_dim(dim, tensors[0].dim() + 1)
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@operator("constant_pad_nd.default")
def constant_pad_nd(self: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * self.dim(), "two widths for each padded dimension")
    widths = [(-1 - at, pad[2 * at], pad[2 * at + 1]) for at in range(len(pad) // 2)]
    kept, shape = self, list(self.shape)
    for dim, before, after in widths:
        length = shape[dim] + min(before, 0) + min(after, 0)
        require(length >= 0, "no more cut off than there is")
        kept = kept.narrow(dim, max(-before, 0), length)
        shape[dim] += before + after
    if all(width <= 0 for width in pad):
        return clone(kept)
    out = inside = fill(empty_image(self, shape, is_channels_last(self)), value)
    for dim, before, _ in widths:
        inside = inside.narrow(dim, max(before, 0), kept.size(dim))
    copy(inside, kept)
    return out


@operator("select_backward.default")
def select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    out = fill(grad_output.new_empty(input_sizes), 0)
    copy(out.select(dim, index), grad_output)
    return out


@operator("slice_backward.default")
def slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    out = grad_output.new_empty(input_sizes)
    inside = torch.ops.aten.slice.Tensor(out, dim, start, end, step)
    if inside.shape != out.shape:
        fill(out, 0)
    copy(inside, grad_output)
    return out


@operator("zeros.default")
def zeros(size: Sequence[int], **options: Any) -> Tensor:
    return fill(torch.empty(size, **_checked(options)), 0)


@operator("new_zeros.default")
def new_zeros(self: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    return fill(_on_a_device(self.new_empty(size, **_checked(options))), 0)


@operator("new_ones.default")
def new_ones(self: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    return fill(_on_a_device(self.new_empty(size, **_checked(options))), 1)


@operator("ones_like.default")
def ones_like(self: Tensor, **options: Any) -> Tensor:
    return fill(_on_a_device(torch.empty_like(self, **_checked(options))), 1)


@operator("zeros_like.default")
def zeros_like(self: Tensor, **options: Any) -> Tensor:
    return fill(_on_a_device(torch.empty_like(self, **_checked(options))), 0)


@operator("full.default")
def full(
    size: Sequence[int], fill_value: Number, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    dtype = dtype or {bool: torch.bool, int: torch.int64}.get(type(fill_value))
    return fill(torch.empty(size, dtype=dtype, **_checked(options)), fill_value)


def _on_a_device(x: Tensor) -> Tensor:
    require(x.is_cpu or x.is_cuda, "the CPU or a GPU")
    return x


@operator("scalar_tensor.default")
def scalar_tensor(s: Number, **options: Any) -> Tensor:
    return fill(torch.empty((), **_checked(options)), s)


@dynamic
def _count(out: Tensor) -> None:
    for tile in hl.tile(out.size(0)):
        out[tile] = tile.index


@operator("arange.default")
def arange(end: Number, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    require(type(end) in (int, float) and 0 <= end < 1 << 62, "an end that is not negative")
    dtype = dtype or (torch.int64 if isinstance(end, int) else torch.get_default_dtype())
    require(dtype in FLOATS or (dtype in NUMBERS and end == int(end)), "a whole end for integers")
    out = torch.empty(math.ceil(end), dtype=dtype, **_checked(options))
    if end:
        _count(out)
    return out


@dynamic
def _draw(out: Tensor, quarter: int, seed: Tensor, p: float) -> None:
    for tile in hl.tile(quarter):
        for part, uniform in enumerate(hl.rand4x(seed[0], tile.index)):
            at = tile.index + part * quarter
            hl.store(out, [at], uniform < p, extra_mask=at < out.size(0))


@operator("bernoulli_.float")
def bernoulli_(self: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    require(0 <= p <= 1 and self.dtype in DTYPES, "a probability and a real dtype")
    if count := self.numel():
        seed = self.new_empty(1, dtype=torch.int64).random_(generator=generator)
        out = self if self.is_contiguous() else self.new_empty(self.shape)
        _draw(out.view(-1), -(-count // 4), seed, float(p))
        if out is not self:
            copy(self, out)
    return self
