"""The symmetric memory through which collectives work.

They may follow each other in one workspace because of one rule: a call writes to a peer's only after it has
met that peer in a barrier, and it ends only when no peer will access its own any more.
"""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import exc, symm_mem
from .._integers import cdiv, next_power_of_2
from .._ranks.group import Group
from .._ranks.handle import Handle

_LEAST_BYTES = 1 << 20
_ALIGNMENT = 128
_MOST_LAYOUTS = 256

Parts = tuple[torch.Tensor, ...]
"""One for each rank."""
Layout = tuple[tuple[Sequence[int], torch.dtype], ...]


class Carving(NamedTuple):
    handle: Handle
    buffers: list[Parts]

    def meet(self, *facts: object) -> None:
        """A barrier in which ranks with other `facts` get an error."""
        self.handle.signal("barrier", self.handle.rank, token=zlib.crc32(repr(facts).encode()) >> 1 | 1)


class _Kept(NamedTuple):
    tensors: list[torch.Tensor]
    """The last is the largest. The others stay, since a CUDA graph may use them."""
    carvings: dict[Layout, Carving]


_in_callers: weakref.WeakKeyDictionary[Handle, dict[object, list[Parts]]] = weakref.WeakKeyDictionary()


def carve(
    group: Group,
    layout: Layout,
    workspace: torch.Tensor | None,
    x: torch.Tensor,
    *others: torch.Tensor | None,
) -> Carving:
    """A buffer of each shape and dtype, for a call with these operands."""
    device = x.device
    if workspace is not None:
        return _carve_callers(group, layout, workspace, device, (x, *others))
    kept: _Kept = group.kept.get((_Kept, device)) or group.kept.setdefault((_Kept, device), _Kept([], {}))
    if (found := kept.carvings.get(layout)) is None:
        handle = _keep(group, kept, device, sum(_sizes(layout)))
        if len(kept.carvings) >= _MOST_LAYOUTS:
            kept.carvings.clear()
        found = kept.carvings[layout] = Carving(handle, _buffers(handle, 0, layout))
    return found


def _sizes(layout: Layout) -> list[int]:
    return [cdiv(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT for shape, dtype in layout]


def _buffers(handle: Handle, start: int, layout: Layout) -> list[Parts]:
    buffers = []
    for (shape, dtype), size in zip(layout, _sizes(layout), strict=True):
        ranks = range(handle.world_size)
        buffers.append(
            tuple(handle.get_buffer(rank, shape, dtype, start // dtype.itemsize) for rank in ranks)
        )
        start += size
    return buffers


def _keep(group: Group, kept: _Kept, device: torch.device, size: int) -> Handle:
    if not kept.tensors or kept.tensors[-1].nbytes < size:
        larger = symm_mem.empty(max(next_power_of_2(size), _LEAST_BYTES), dtype=torch.uint8, device=device)
        symm_mem.rendezvous(larger, group.name)
        kept.tensors.append(larger)
        # Ranks must use one workspace for a layout, whichever of them has seen it before.
        kept.carvings.clear()
    return symm_mem.rendezvous(kept.tensors[-1], group.name)


def _carve_callers(
    group: Group,
    layout: Layout,
    workspace: torch.Tensor,
    device: torch.device,
    operands: Sequence[torch.Tensor | None],
) -> Carving:
    *earlier, _ = _sizes(layout)
    size, address = sum(earlier) + math.prod(layout[-1][0]) * layout[-1][1].itemsize, workspace.data_ptr()
    if workspace.nbytes < size or workspace.device != device or not workspace.is_contiguous():
        cause = f"this call needs a contiguous workspace of {size} bytes on {device}"
        raise exc.InvalidAPIUsage(f"{cause}, not one of {workspace.nbytes} bytes on {workspace.device}")
    if address % 16:
        raise exc.InvalidAPIUsage("a workspace must begin at a multiple of 16 bytes")
    if any(each is not None and overlaps(each, address, address + size) for each in operands):
        raise exc.InvalidAPIUsage("an operand lies in the workspace", "Give the call a workspace of its own.")
    handle = symm_mem.rendezvous(workspace, group.name)
    known = _in_callers.setdefault(handle, {})
    if (address, layout) not in known:
        if len(known) >= _MOST_LAYOUTS:
            known.clear()
        known[address, layout] = _buffers(handle, address - handle.buffer_ptrs[handle.rank], layout)
    return Carving(handle, known[address, layout])


def overlaps(tensor: torch.Tensor, start: int, stop: int) -> bool:
    if (first := tensor.data_ptr()) >= stop or not tensor.numel():
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first + (last + 1) * tensor.element_size() > start
