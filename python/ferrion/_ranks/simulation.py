"""Tells the simulator which memory other ranks share, and when the hosts have met."""

from __future__ import annotations

import collections
import contextlib
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._backend import backend_for
from . import segments

_SIMULATED = "simulated sm_"

_own_meetings: collections.Counter[str] = collections.Counter()


def _simulated_gpu() -> int:
    """Its compute capability, or 0 if the CPU's kernels are not simulated."""
    name = backend_for(torch.device("cpu")).name
    return int("".join(filter(str.isdigit, name.split()[1]))) if name.startswith(_SIMULATED) else 0


def has_multimem() -> bool:
    return _simulated_gpu() >= 90


def note_meeting(group: str) -> None:
    """The hosts of `group` have met, after all of their kernels have ended."""
    _own_meetings[f"{group} by its board"] += 1


def _whereabouts() -> tuple[int, list[tuple[int, int]]]:
    """This rank, and for each way in which hosts meet, a number for it and how often they have."""
    counts = dict(_own_meetings)
    for process_group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError):  # Only Gloo counts its collectives on the CPU.
            backend: Any = process_group._get_backend(torch.device("cpu"))
            counts[name] = backend._get_sequence_number_for_group()
            counts.setdefault(f"{name} by its board", 0)
    return dist.get_rank(), [(zlib.crc32(name.encode()), count) for name, count in counts.items()]


def watch(buffer: torch.Tensor, description: segments.Description, is_own: bool) -> None:
    """`buffer` begins this process's mapping of a segment."""
    start, own_bytes = buffer.data_ptr(), description.size * is_own
    addresses = start, start + description.length
    number = _native.watch_part(
        addresses, description.path, description.name, description.owner, own_bytes, _whereabouts
    )
    weakref.finalize(buffer.untyped_storage(), _native.forget_memory, number).atexit = False
    if _simulated_gpu():
        _native.take_contents_as_known(start)


def multicast_mapping(starts: Sequence[int], size: int) -> torch.UntypedStorage:
    """Addresses that stand for those of all ranks."""
    storage = torch.UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]
    number = _native.watch_multicast(
        (storage.data_ptr(), storage.data_ptr() + size), list(starts), _whereabouts
    )
    weakref.finalize(storage, _native.forget_memory, number).atexit = False
    return storage
