"""The symmetric memory through which collectives work.

They may follow each other in one workspace because of one rule: a call writes to a peer's only after it has
met that peer in a barrier, and it ends only when no peer will access its own any more.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import torch

from .. import exc, symm_mem
from .._integers import next_power_of_2
from .._ranks.group import Group
from .._ranks.handle import Handle

_LEAST_BYTES = 1 << 20
_ALIGNMENT = 128
_MOST_LAYOUTS = 256

Parts = tuple[torch.Tensor, ...]
"""One for each rank."""

_kept: dict[tuple[Group, torch.device], list[torch.Tensor]] = {}
"""The last is the largest. The others stay, since a CUDA graph may use them."""
_carved: weakref.WeakKeyDictionary[Handle, dict[object, list[Parts]]] = weakref.WeakKeyDictionary()


def carve(
    group: Group,
    device: torch.device,
    workspace: torch.Tensor | None,
    *layout: tuple[Sequence[int], torch.dtype],
) -> tuple[Handle, list[Parts]]:
    """A buffer of each shape and dtype."""
    sizes = [-(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in layout]
    if workspace is None:
        workspace = _keep(group, device, sum(sizes))
    elif workspace.nbytes < sum(sizes) or workspace.device != device or not workspace.is_contiguous():
        cause = f"this call needs a contiguous workspace of {sum(sizes)} bytes on {device}"
        raise exc.InvalidAPIUsage(f"{cause}, not one of {workspace.nbytes} bytes on {workspace.device}")
    handle = symm_mem.rendezvous(workspace, group.name)
    known, key = _carved.setdefault(handle, {}), (workspace.data_ptr(), layout)
    if key not in known:
        if len(known) >= _MOST_LAYOUTS:
            known.clear()
        start = workspace.data_ptr() - handle.buffer_ptrs[handle.rank]
        if start % 16:
            raise exc.InvalidAPIUsage("a workspace must begin at a multiple of 16 bytes")
        known[key] = [
            tuple(
                handle.get_buffer(rank, shape, dtype, (start + sum(sizes[:index])) // dtype.itemsize)
                for rank in range(group.size)
            )
            for index, (shape, dtype) in enumerate(layout)
        ]
    return handle, known[key]


def _keep(group: Group, device: torch.device, size: int) -> torch.Tensor:
    kept = _kept.setdefault((group, device), [])
    if not kept or kept[-1].nbytes < size:
        larger = symm_mem.empty(max(next_power_of_2(size), _LEAST_BYTES), dtype=torch.uint8, device=device)
        symm_mem.rendezvous(larger, group.name)
        kept.append(larger)
    return kept[-1]
