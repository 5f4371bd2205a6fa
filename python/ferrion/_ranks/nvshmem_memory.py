"""Serves sub-groups while PyTorch's symmetric memory is NVSHMEM's.

There every allocation is collective over the world, and so is PyTorch's rendezvous, which allocates a signal
pad. So an allocation gets a pad of ours when the world makes it, and the first sets some memory aside. A
sub-group then only asks NVSHMEM for addresses.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
import torch.distributed as dist

from . import pytorch_memory, segments
from .members import Members

SPARE_BYTES, _SPARES = 1 << 20, 16

_spares: list[torch.Tensor | None] = []
"""Those that a group has taken are `None`."""


def is_in_use(device: torch.device) -> bool:
    return pytorch_memory.back_end(device) == "NVSHMEM"


def _pad_start(size: int) -> int:
    return (size + 15) // 16 * 16


def allocate(size: int, pad_size: int, device: torch.device) -> torch.Tensor:
    """Collective over the world."""
    if not _spares:
        spare: Any = pytorch_memory.allocate(_SPARES * SPARE_BYTES, device).zero_().untyped_storage()
        starts = range(0, _SPARES * SPARE_BYTES, SPARE_BYTES)
        _spares.extend(segments.over(spare[at : at + SPARE_BYTES], torch.uint8) for at in starts)
    whole = pytorch_memory.allocate(_pad_start(size) + pad_size, device)
    whole[_pad_start(size) :].zero_()
    storage: Any = whole.untyped_storage()
    return segments.over(storage[:size], torch.uint8)


def take_spare(group: Members) -> torch.Tensor | None:
    """Zeros that no other group of any of these ranks has."""
    free = [index for index, spare in enumerate(_spares) if spare is not None]
    everyones = group.board.exchange("to find spare memory", free, group.timeout)
    for index in sorted(set(free).intersection(*everyones)):
        spare, _spares[index] = _spares[index], None
        return spare
    return None


def parts(storage: torch.UntypedStorage, pad_size: int, group: Members) -> tuple[list[Any], list[Any]]:
    """Every rank's buffer and pad. Their address is 0 where NVSHMEM has not mapped them."""
    size, device = storage.nbytes(), storage.device
    members = dist.get_process_group_ranks(group.process_group)
    starts = [_address_on()(storage.data_ptr(), member) or 0 for member in members]
    return (
        [pytorch_memory.bytes_at(at, at and size, device) for at in starts],
        [pytorch_memory.bytes_at(at and at + _pad_start(size), at and pad_size, device) for at in starts],
    )


@functools.cache
def _address_on() -> Any:
    """The process has NVSHMEM's memory, so the loader finds that very library by its name."""
    function = ctypes.CDLL("libnvshmem_host.so.3").nvshmem_ptr
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_int), ctypes.c_void_p
    return function
