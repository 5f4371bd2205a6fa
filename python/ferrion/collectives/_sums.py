"""All-reduce, alone and with a norm.

In one shot, each rank publishes its tile and sums everyone's. In two, each sums only its own share and pushes
that to all, which moves about `2 / ranks` times as much.
"""

from __future__ import annotations

from typing import Any, Literal

import torch

from .. import exc, nvshmem
from .. import language as hl
from .._autograd import as_one_launch
from .._integers import cdiv
from .._kernel import between_graphs, kernel
from .._ranks.group import Group, resolve
from . import _network
from ._workspace import Parts, carve, overlaps

Algorithm = Literal["auto", "one_shot", "two_shot"]

_SHARE_MULTIPLE = 64
"""Shares that begin at multiples of this keep their accesses wide."""


def size_class(x: torch.Tensor, *_others: object) -> object:
    """Calls whose first tensors have about as many rows share a tuned config."""
    return x.size(0).bit_length(), x.shape[1:]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _total(terms: list[Any]) -> Any:
    first, *others = (term.to(wide(term.dtype)) for term in terms)
    return sum(others, first)


def _sum(parts: Parts, index: list[Any], mask: Any = None, own: Any = None) -> Any:
    """The sum over the ranks. `own` saves reading this rank's part."""
    terms = [
        own if own is not None and rank == nvshmem.my_pe() else hl.load(part, index, mask)
        for rank, part in enumerate(parts)
    ]
    return _total(terms)


def _shares(tile: Any, share: Any, x: Any) -> list[tuple[list[Any], Any]]:
    """For each rank, the subscript of a tile of its share of `x`, and the mask for a short share."""
    rows = [tile.index + rank * share for rank in range(nvshmem.n_pes())]
    if x.ndim == 1:
        return [([each], each < x.size(0)) for each in rows]
    return [([each, slice(None)], (each < x.size(0))[:, None]) for each in rows]


def _scatter(x: Any, parts: Parts, shares: list[tuple[list[Any], Any]]) -> Any:
    """The first shot: gives the sum of this rank's share."""
    rank = nvshmem.my_pe()
    for owner, (index, mask) in enumerate(shares):
        if owner != rank:
            hl.store(parts[rank], index, hl.load(x, index, mask), mask)
    hl.rank_barrier(parts[rank])
    return _sum(parts, *shares[rank], own=hl.load(x, *shares[rank]))


def _gather(result: Any, out: Any, parts: Parts, shares: list[tuple[list[Any], Any]]) -> None:
    """The second shot: fills `out` with every rank's `result`."""
    rank = nvshmem.my_pe()
    for peer, part in enumerate(parts):
        hl.store(out if peer == rank else part, shares[rank][0], result, shares[rank][1])
    hl.rank_barrier(parts[rank])
    for owner, (index, mask) in enumerate(shares):
        if owner != rank:
            hl.store(out, index, hl.load(parts[rank], index, mask), mask)


def _rmsnorm(total: Any, bias: Any, weight: Any, eps: float) -> Any:
    total = total if bias is None else total + bias[None, :].to(total.dtype)
    scale = torch.rsqrt((total * total).mean(-1, keepdim=True) + eps)
    return total * scale if weight is None else total * scale * weight[None, :].to(total.dtype)


@kernel(static_shapes=False, key=size_class)
def one_shot_all_reduce(x: torch.Tensor, out: torch.Tensor, parts: Parts, group: hl.ProcessGroupName) -> None:
    for tile in hl.tile(x.size(0)):
        own, values = parts[nvshmem.my_pe()], x[tile]
        own[tile] = values
        hl.rank_barrier(own)
        out[tile] = _sum(parts, [tile], own=values)
        hl.rank_barrier(own, acquire=False)


@kernel(static_shapes=False, key=size_class)
def two_shot_all_reduce(x: torch.Tensor, out: torch.Tensor, parts: Parts, group: hl.ProcessGroupName) -> None:
    share = cdiv(x.size(0), len(parts) * _SHARE_MULTIPLE) * _SHARE_MULTIPLE
    for tile in hl.tile(share):
        shares = _shares(tile, share, x)
        _gather(_scatter(x, parts, shares), out, parts, shares)


@kernel(static_shapes=False, key=size_class)
def one_shot_all_reduce_bias_rmsnorm(
    x: torch.Tensor,
    out: torch.Tensor,
    parts: Parts,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    group: hl.ProcessGroupName,
) -> None:
    hl.specialize(x.size(1))
    for tile in hl.tile(x.size(0)):
        own = parts[nvshmem.my_pe()]
        own[tile, :] = x[tile, :]
        hl.rank_barrier(own)
        out[tile, :] = _rmsnorm(_sum(parts, [tile, slice(None)]), bias, weight, eps)
        hl.rank_barrier(own, acquire=False)


@kernel(static_shapes=False, key=size_class)
def two_shot_all_reduce_bias_rmsnorm(
    x: torch.Tensor,
    out: torch.Tensor,
    parts: Parts,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    group: hl.ProcessGroupName,
) -> None:
    hl.specialize(x.size(1))
    share = cdiv(x.size(0), len(parts))
    for tile in hl.tile(share):
        shares = _shares(tile, share, x)
        _gather(_rmsnorm(_scatter(x, parts, shares), bias, weight, eps), out, parts, shares)


@kernel(static_shapes=False, key=size_class)
def sum_inbox(out: torch.Tensor, inbox: torch.Tensor) -> None:
    senders, width = hl.specialize(inbox.size(0)), hl.specialize(out.size(1))
    for rows, columns in hl.tile([out.size(0), width]):
        out[rows, columns] = _total([inbox[sender, rows, columns] for sender in range(senders)])


@kernel(static_shapes=False, key=size_class)
def sum_inbox_bias_rmsnorm(
    out: torch.Tensor, inbox: torch.Tensor, bias: torch.Tensor | None, weight: torch.Tensor | None, eps: float
) -> None:
    senders, _ = hl.specialize(inbox.size(0)), hl.specialize(out.size(1))
    for tile in hl.tile(out.size(0)):
        total = _total([inbox[sender, tile, :] for sender in range(senders)])
        out[tile, :] = _rmsnorm(total, bias, weight, eps)


def _across_nodes(group: Group, rows: torch.Tensor, summing: Any, *arguments: Any) -> torch.Tensor:
    """Two shots, with the kernel `summing` between them."""
    inbox = _network.to_owners(group, rows, cdiv(rows.size(0), group.size))
    summing(own := torch.empty_like(inbox[0]), inbox, *arguments)
    return _network.from_all(group, own).flatten(0, 1)[: rows.size(0)]


def _is_same(x: torch.Tensor, out: torch.Tensor) -> bool:
    return x.data_ptr() == out.data_ptr() and x.is_contiguous()


def _takes_one_shot(algorithm: Algorithm, group: Group, size: int) -> bool:
    if algorithm not in ("auto", "one_shot", "two_shot"):
        raise exc.InvalidAPIUsage(
            f"there is no algorithm {algorithm!r}", 'Give "auto", "one_shot" or "two_shot".'
        )
    # The limits of vLLM's custom all-reduce.
    is_small = group.size <= 2 or size < (512 << 10 if group.size <= 4 else 256 << 10)
    return is_small if algorithm == "auto" else algorithm == "one_shot"


@between_graphs
@as_one_launch
def all_reduce(
    x: torch.Tensor,
    group: Any = None,
    *,
    out: torch.Tensor | None = None,
    algorithm: Algorithm = "auto",
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum of every rank's `x`. `out` is contiguous, and may be `x`. The workspace is as large as `x`."""
    ranks = resolve(group)
    one_shot = _takes_one_shot(algorithm, ranks, x.nbytes)
    if out is None:
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    elif (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device) or not out.is_contiguous():
        raise exc.InvalidAPIUsage(f"`out` must be a contiguous {x.dtype}{list(x.shape)} on {x.device}")
    elif out is not x and not _is_same(x, out) and overlaps(x, out.data_ptr(), out.data_ptr() + out.nbytes):
        raise exc.InvalidAPIUsage("`out` overlaps `x` in part", "Give `x` itself, or a tensor apart from it.")
    if not (count := x.numel()):
        return out
    flat, flat_out = (x, out) if x.ndim == 1 else (x.reshape(count), out.view(count))
    if ranks.stranger() is not None:
        rows = x.new_zeros((cdiv(count, _SHARE_MULTIPLE), _SHARE_MULTIPLE))
        rows.view(-1)[:count] = flat
        flat_out.copy_(_across_nodes(ranks, rows, sum_inbox).view(-1)[:count])
        return out
    (parts,) = carve(ranks, (((count,), x.dtype),), workspace, x, out).buffers
    (one_shot_all_reduce if one_shot else two_shot_all_reduce)(flat, flat_out, parts, ranks.name)
    return out


@between_graphs
@as_one_launch
def all_reduce_bias_rmsnorm(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float = 1e-5,
    group: Any = None,
    *,
    algorithm: Algorithm = "auto",
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """`rms_norm(all_reduce(x) + bias) * weight` over the last dimension. The workspace is as large as `x`."""
    ranks = resolve(group)
    one_shot = _takes_one_shot(algorithm, ranks, x.nbytes)
    if not x.is_floating_point():
        raise exc.InvalidAPIUsage(f"the norm takes floats, not {x.dtype}")
    for name, vector in (("bias", bias), ("weight", weight)):
        if vector is not None and (not x.ndim or vector.shape != x.shape[-1:]):
            raise exc.ShapeMismatch(
                f"`{name}` has the shape {list(vector.shape)}, but `x` has {list(x.shape)}"
            )
    if not x.numel():
        return torch.empty_like(x)
    rows = x.reshape(-1, x.size(-1))
    if ranks.stranger() is not None:
        return _across_nodes(ranks, rows, sum_inbox_bias_rmsnorm, bias, weight, float(eps)).view(x.shape)
    out = torch.empty(rows.shape, dtype=x.dtype, device=x.device)
    (parts,) = carve(ranks, ((rows.shape, x.dtype),), workspace, x, bias, weight).buffers
    fused = one_shot_all_reduce_bias_rmsnorm if one_shot else two_shot_all_reduce_bias_rmsnorm
    fused(rows, out, parts, bias, weight, float(eps), ranks.name)
    return out.view(x.shape)
