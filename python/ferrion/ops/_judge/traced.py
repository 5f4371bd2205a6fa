"""Gives a traced call values: signed numbers, and indices that are valid."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._names import Overload, bound, name_of
from .cases import Arguments, distinct, draw, free_tensors, leaves, tensors_in, walk
from .notation import Device, TensorSpec


def bytes_of(traced: Arguments) -> int:
    specs = [leaf for leaf in leaves(traced) if isinstance(leaf, TensorSpec)]
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def materialise(overload: Overload, traced: Arguments, generator: torch.Generator) -> Arguments:
    device = generator.device

    def tensor(spec: TensorSpec) -> Tensor:
        x = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        x = torch.empty_strided(spec.shape, spec.strides or x.stride(), dtype=spec.dtype, device=device)
        whole = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1])
        if x.is_floating_point() or x.is_complex():
            whole.uniform_(0.1, 1, generator=generator)
        else:
            whole.random_(0, 2 if x.dtype is torch.bool else 100, generator=generator)
        return x

    arguments: Arguments = walk(lambda _: device, walk(tensor, traced, TensorSpec), Device)
    for x in free_tensors(overload, arguments):
        draw(x, generator)
    named = {argument.name: value for argument, value in bound(overload, *arguments)}
    _make_consistent(name_of(overload), named, arguments, generator)
    return arguments


def _make_consistent(
    name: str, named: dict[str, Any], arguments: Arguments, generator: torch.Generator
) -> None:
    def below(index: Tensor, limit: int) -> None:
        if not index.is_floating_point() and index.dtype is not torch.bool:
            distinct(index).random_(0, max(limit, 1), generator=generator)

    source = named.get("self")
    if name.startswith("max_pool") and "indices" in named:
        forward = getattr(torch.ops.aten, name.partition("_backward")[0])
        named["indices"].copy_(forward(*arguments[0][1:7])[1])
    elif name.startswith(("embedding", "_embedding")) and "indices" in named:
        below(named["indices"], named["num_weights"] if "num_weights" in named else named["weight"].size(0))
        if "offsets" in named:
            offsets = named["offsets"]
            offsets.copy_(
                torch.arange(offsets.numel()) * (named["indices"].numel() // max(offsets.numel(), 1))
            )
    elif name.startswith("nll_loss") and source is not None:
        below(named["target"], source.size(min(1, source.dim() - 1)))
    elif isinstance(named.get("index"), Tensor) and source is not None:
        below(
            named["index"], source.size(named["dim"]) if "dim" in named and source.dim() else source.numel()
        )
    elif isinstance(named.get("indices"), (list, tuple)) and source is not None:
        dim = 0
        for index in named["indices"]:
            if index is not None:
                below(index, source.size(dim))
            dim += index.dim() if index is not None and index.dtype is torch.bool else 1
    else:
        for index in tensors_in([value for key, value in named.items() if key in ("index", "indices")]):
            below(index, 1)
