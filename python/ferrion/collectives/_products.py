"""Matrix products with a collective before or after.

Both push, and meet between kernels: a barrier in each tile would leave the tensor cores idle.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import exc, nvshmem
from .. import language as hl
from .._autograd import as_one_launch
from .._integers import cdiv
from .._kernel import between_graphs, kernel
from .._ranks.group import resolve
from . import _network
from ._sums import size_class, sum_inbox, wide
from ._workspace import Parts, carve

Scale = torch.Tensor | None


def _product_class(a: torch.Tensor, b: torch.Tensor, *_others: object) -> object:
    return size_class(a), b.shape


def _scaled(product: Any, scale_a: Any, scale_b: Any, rows: Any, columns: Any) -> Any:
    product = product if scale_a is None else product * scale_a[rows][:, None]
    return product if scale_b is None else product * scale_b[columns][None, :]


@kernel(static_shapes=False, key=_product_class)
def matmul_to_owners(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Scale,
    scale_b: Scale,
    inboxes: Parts,
    group: hl.ProcessGroupName,
) -> None:
    """Each tile goes to the ranks that own its rows, while later tiles are computed."""
    depth, width = hl.specialize(b.shape)
    share = cdiv(a.size(0), len(inboxes))
    for rows, columns in hl.tile([a.size(0), width]):
        product = hl.zeros([rows, columns], dtype=wide(a.dtype))
        for inner in hl.tile(depth):
            product = hl.dot(a[rows, inner], b[inner, columns], acc=product)
        product = _scaled(product, scale_a, scale_b, rows, columns).to(inboxes[0].dtype)
        for owner, inbox in enumerate(inboxes):
            if rows.end > owner * share and rows.begin < (owner + 1) * share:
                within = rows.index - owner * share
                is_owned = (within >= 0) & (within < share)
                hl.store(inbox, [nvshmem.my_pe(), within, columns], product, is_owned[:, None])


@kernel(static_shapes=False, key=size_class)
def push_rows(x: torch.Tensor, gathered: Parts, group: hl.ProcessGroupName) -> None:
    width = hl.specialize(x.size(1))
    for rows, columns in hl.tile([x.size(0), width]):
        rank, values = nvshmem.my_pe(), x[rows, columns]
        # Each rank begins with its neighbour, so that no link carries everything at once.
        for target in gathered[rank:] + gathered[:rank]:
            target[rank, rows, columns] = values


@kernel(static_shapes=False, key=_product_class)
def scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: Scale, scale_b: Scale, out: torch.Tensor
) -> None:
    depth, width = hl.specialize(b.shape)
    for rows, columns in hl.tile([a.size(0), width]):
        product = hl.zeros([rows, columns], dtype=wide(a.dtype))
        for inner in hl.tile(depth):
            product = hl.dot(a[rows, inner], b[inner, columns], acc=product)
        out[rows, columns] = _scaled(product, scale_a, scale_b, rows, columns)


def _checked(
    a: torch.Tensor, b: torch.Tensor, scale_a: Scale, scale_b: Scale, out_dtype: torch.dtype | None
) -> tuple[Scale, Scale, torch.dtype]:
    """A scale for each row and for each column, and the result's dtype."""
    if a.ndim != 2 or b.ndim != 2 or a.size(1) != b.size(0):
        raise exc.ShapeMismatch(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    if not a.is_floating_point():
        raise exc.InvalidAPIUsage(f"the product takes floats, not {a.dtype}")
    if a.device != b.device:
        raise exc.DeviceMismatch(f"`a` is on {a.device}, but `b` is on {b.device}")
    scales: list[Scale] = []
    for name, scale, count in (("scale_a", scale_a, a.size(0)), ("scale_b", scale_b, b.size(1))):
        if scale is not None and scale.numel() not in (1, count):
            raise exc.ShapeMismatch(f"`{name}` has {scale.numel()} elements, and needs 1 or {count}")
        scales.append(None if scale is None else scale.reshape(-1).expand(count))
    return scales[0], scales[1], out_dtype or (torch.bfloat16 if a.element_size() == 1 else a.dtype)


@between_graphs
@as_one_launch
def matmul_reduce_scatter(
    a: torch.Tensor,
    b: torch.Tensor,
    group: Any = None,
    *,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's rows of the sum of every rank's `a @ b`. Each rank gets `ceil(rows / ranks)` rows, until
    none are left. The scales are for each row of `a` and column of `b`, or one number; fp8 gives bfloat16.
    The workspace is as large as all ranks' shares.
    """
    ranks, (scale_a, scale_b, dtype) = resolve(group), _checked(a, b, scale_a, scale_b, out_dtype)
    rows, width = a.size(0), b.size(1)
    share = cdiv(rows, ranks.size)
    owned = max(min(share, rows - ranks.rank * share), 0)
    if not rows * width:
        return a.new_empty((owned, width), dtype=dtype)
    if ranks.stranger() is not None:
        scaled_matmul(a, b, scale_a, scale_b, product := a.new_empty((rows, width), dtype=dtype))
        inbox = _network.to_owners(ranks, product, share)
    else:
        carving = carve(ranks, (((ranks.size, share, width), dtype),), workspace, a, b, scale_a, scale_b)
        carving.meet("to scatter", rows, width, dtype)
        matmul_to_owners(a, b, scale_a, scale_b, carving.buffers[0], ranks.name)
        carving.meet()
        inbox = carving.buffers[0][ranks.rank]
    out = a.new_empty((owned, width), dtype=dtype)
    if owned:
        sum_inbox(out, inbox)
    return out


@between_graphs
@as_one_launch
def all_gather_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    group: Any = None,
    *,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """The rows of every rank's `a`, in rank order, times this rank's `b`. The scales and the dtype are as for
    `matmul_reduce_scatter`. The workspace is as large as all ranks' `a` and `scale_a`.
    """
    ranks, (scale_a, scale_b, dtype) = resolve(group), _checked(a, b, scale_a, scale_b, out_dtype)
    out = a.new_empty((ranks.size * a.size(0), b.size(1)), dtype=dtype)
    if not a.numel():
        return out.zero_()
    shards = [a] if scale_a is None else [a, scale_a[:, None]]
    if ranks.stranger() is not None:
        gathered = [_network.from_all(ranks, shard) for shard in shards]
    else:
        layout = tuple(((ranks.size, *shard.shape), shard.dtype) for shard in shards)
        carving = carve(ranks, layout, workspace, a, b, scale_a, scale_b)
        carving.meet("to gather", layout)
        for parts, shard in zip(carving.buffers, shards, strict=True):
            push_rows(shard, parts, ranks.name)
        carving.meet()
        gathered = [parts[ranks.rank] for parts in carving.buffers]
    scaled_matmul(
        gathered[0].flatten(0, 1), b, None if scale_a is None else gathered[1].view(-1), scale_b, out
    )
    return out
