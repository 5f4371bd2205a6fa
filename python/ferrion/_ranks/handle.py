"""One symmetric allocation as one rank sees it, and the table that finds it by address."""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from .. import exc
from . import simulation
from .members import Members
from .pytorch_memory import bytes_at
from .segments import over

_MOST_VIEWS = 256
EVERY_RANK = -1
"""The owner of a multicast mapping."""


class Handle:
    """What `rendezvous` gives. It has the fields and methods of PyTorch's handle, on either device."""

    signal_kernel: ClassVar[Callable[..., None]]
    """`symm_mem` supplies it, since it is written in the language, which imports this module."""

    def __init__(
        self,
        group: Members,
        buffers: Sequence[torch.Tensor],
        pads: Sequence[torch.Tensor],
        native: Any = None,
    ) -> None:
        """Each rank's buffer and pad are bytes that begin where their storage does. Those of ranks that are
        not mapped are empty, and have the address 0.
        """
        self.group, self.rank, self.world_size = group, group.rank, group.size
        self._buffers = [buffer.untyped_storage() for buffer in buffers]
        self._pads = [pad.untyped_storage() for pad in pads]
        self.device = buffers[self.rank].device
        self.buffer_size, self.signal_pad_size = buffers[self.rank].numel(), pads[self.rank].numel()
        self.buffer_ptrs = [buffer.data_ptr() for buffer in buffers]
        self.signal_pad_ptrs = [pad.data_ptr() for pad in pads]
        self.mapped_ranks = [rank for rank, buffer in enumerate(buffers) if buffer.numel()]
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            self.buffer_table = torch.tensor(self.buffer_ptrs, device=self.device)
            self.pad_table = torch.tensor(self.signal_pad_ptrs, device=self.device)
        self.pad = self.get_signal_pad(self.rank, dtype=torch.int32)
        self._views: dict[object, tuple[torch.Tensor, ...]] = {}
        self._native = native  # It keeps the mappings.
        self.offset = 0
        self.buffer_ptrs_dev: int = self.buffer_table.data_ptr()
        self.signal_pad_ptrs_dev: int = native.signal_pad_ptrs_dev if native else self.pad_table.data_ptr()
        # PyTorch's versions differ on whether it has the offset into a pool's block, so there must be none.
        is_first = native and native.buffer_ptrs[self.rank] == self.buffer_ptrs[self.rank]
        self.multicast_ptr: int = native.multicast_ptr if is_first else 0
        self._multicast: Any = None
        if self.multicast_ptr:
            self._multicast = bytes_at(self.multicast_ptr, self.buffer_size, self.device).untyped_storage()
        group.handles.add(self)

    def __repr__(self) -> str:
        return f"<symmetric memory of {self.buffer_size} bytes, rank {self.rank} of {self.world_size}>"

    def mapped(self, rank: int) -> int:
        """Raises unless this process maps the part of `rank`."""
        if self.group.checked(rank) not in self.mapped_ranks:
            raise self.group.out_of_reach(self.device)
        return rank

    def require_all_mapped(self) -> None:
        if len(self.mapped_ranks) < self.world_size:
            raise self.group.out_of_reach(self.device)

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        return _part(self._buffers[self.mapped(rank)], sizes, dtype, storage_offset)

    def get_remote_tensor(self, peer: int, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> torch.Tensor:
        dtype = dtype or torch.uint32
        sizes = sizes or [self.signal_pad_size // dtype.itemsize - storage_offset]
        return _part(self._pads[self.mapped(rank)], sizes, dtype, storage_offset)

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        """Work queued after it sees all that any rank queued before it."""
        self.signal("barrier", self.rank, channel, timeout_ms)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self.signal("put", dst_rank, channel, timeout_ms)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self.signal("take", src_rank, channel, timeout_ms)

    @staticmethod
    def memset32(tensor: torch.Tensor, offset: int, val: int, count: int = 1) -> torch.Tensor:
        """Fills `count` elements of a flat `uint32` tensor, after the work that is queued."""
        if tensor.dtype != torch.uint32 or tensor.ndim != 1 or not 0 <= offset <= len(tensor) - count:
            cause = f"a {tensor.dtype}{list(tensor.shape)} has no {count} words of uint32 from {offset} on"
            raise exc.InvalidAPIUsage(cause)
        tensor[offset : offset + count].fill_(val)
        return tensor

    @staticmethod
    def stream_write_value32(tensor: torch.Tensor, offset: int, val: int) -> torch.Tensor:
        """As `memset32` for one element. On a GPU it runs even while kernels fill every multiprocessor."""
        if not tensor.is_cuda:
            return Handle.memset32(tensor, offset, val)
        native: Any = torch._C._distributed_c10d._SymmetricMemory
        native.stream_write_value32(tensor, offset, val)
        return tensor

    def signal(self, action: str, peer: int, channel: int = 0, timeout_ms: int = 0, token: int = 1) -> None:
        if not 0 <= channel < barrier_words(self.pad.numel()) // self.world_size:
            raise exc.SignalPadTooSmall(f"the signal pad of rank {self.rank} has no channel {channel}")
        if rehearsal.is_running:
            return
        registry.add(self)
        with self.group.within(timeout_ms / 1000) if timeout_ms else contextlib.nullcontext():
            Handle.signal_kernel(self.pad, action, self.group.checked(peer), channel, token)

    def views_like(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For each rank, what `tensor` is of this rank's buffer."""
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if (views := self._views.get(key)) is None:
            self.require_all_mapped()
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            offset = (key[0] - self.buffer_ptrs[self.rank]) // tensor.element_size() if tensor.numel() else 0
            views = tuple(over(buffer, tensor.dtype, offset, *key[1:3]) for buffer in self._buffers)
            self._views[key] = views
        return views

    def has_multimem(self) -> bool:
        """A GPU's multicast mapping is used only once `ferrion doctor` has checked it. A simulated one always
        is.
        """
        if self.device.type == "cuda":
            return bool(self.multicast_ptr) and self.group.topology(self.device).findings.multimem_works
        if not simulation.has_multimem() or len(self.mapped_ranks) < self.world_size:
            return False
        self._multicast = self._multicast or simulation.multicast_mapping(self.buffer_ptrs, self.buffer_size)
        return True

    def multicast_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` at the multicast address, where only `multimem` instructions may access it."""
        assert self._multicast is not None
        offset = (tensor.data_ptr() - self.buffer_ptrs[self.rank]) // tensor.element_size()
        return over(self._multicast, tensor.dtype, offset, tensor.shape, tensor.stride())

    def regions(self) -> Iterator[Region]:
        if self.multicast_ptr:
            yield Region(self.multicast_ptr, self.buffer_size, self, EVERY_RANK, False)
        for rank in self.mapped_ranks:
            yield Region(self.buffer_ptrs[rank], self.buffer_size, self, rank, False)
            yield Region(self.signal_pad_ptrs[rank], self.signal_pad_size, self, rank, True)


def barrier_words(words: int) -> int:
    """The part of a pad that barriers use. The rest counts remote copies, which may arrive at any time."""
    return words - words // 4


def _part(
    storage: torch.UntypedStorage, sizes: Sequence[int], dtype: torch.dtype, offset: int
) -> torch.Tensor:
    if min(offset, *sizes, 0) < 0 or (offset + math.prod(sizes)) * dtype.itemsize > storage.nbytes():
        cause = f"{list(sizes)} of {dtype} at offset {offset} do not lie within {storage.nbytes()} bytes"
        raise exc.InvalidAPIUsage(cause)
    return over(storage, dtype, offset, tuple(sizes))


class Region(NamedTuple):
    """One rank's buffer or pad, where this process has mapped it."""

    start: int
    size: int
    handle: Handle
    owner: int
    is_pad: bool

    @property
    def is_peers(self) -> bool:
        return self.owner != self.handle.rank


class Registry:
    """Finalisers change it at any time, so readers take its lists as a whole."""

    def __init__(self) -> None:
        self.tables: dict[int, Region] = {}
        """This rank's pads, by their `signal_pad_ptrs_dev`."""
        self.links: dict[object, Any] = {}
        """What launches have made of the regions."""
        self._regions: dict[int, Region] = {}
        self._sorted: tuple[list[int], list[Region]] = [], []
        self._lock = threading.RLock()

    def find(self, address: int) -> Region | None:
        starts, regions = self._sorted
        if at := bisect.bisect_right(starts, address):
            region = regions[at - 1]
            if address - region.start < region.size:
                return region
        return None

    def add(self, handle: Handle) -> None:
        """An allocation that several groups share belongs to the handle that was added last."""
        known = self.tables.get(handle.signal_pad_ptrs_dev)
        if known and known.handle is handle and self._regions.get(known.start) is known:
            return
        with self._lock:
            for region in handle.regions():
                self._regions[region.start] = region
                if region.is_pad and region.owner == handle.rank:
                    self.tables[handle.signal_pad_ptrs_dev] = region
            self._sort()

    def remove(self, handle: Handle) -> None:
        with self._lock:
            for table in (self._regions, self.tables):
                for key in [key for key, region in list(table.items()) if region.handle is handle]:
                    table.pop(key, None)
            self.links.clear()
            self._sort()

    def _sort(self) -> None:
        pairs = sorted(self._regions.copy().items())
        self._sorted = [start for start, _ in pairs], [region for _, region in pairs]


class _Rehearsal(threading.local):
    is_running = False
    """Whether host code runs only to be looked at. Ranks do that unequally often, so it must not signal."""


registry = Registry()
rehearsal = _Rehearsal()
