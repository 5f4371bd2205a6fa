"""Private copies of the parts of the user's storages that a rehearsal or a replay writes."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .. import exc
from .recording import View

_ALIGNMENT = 256
_MOST_ON_THE_CPU = 1 << 31
"""The system promises more memory than it has, and a container's limit is not to be seen from here."""


class _Copy(NamedTuple):
    original: torch.UntypedStorage
    span: range
    storage: torch.UntypedStorage


class PrivateMemory:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self.made: dict[int | None, torch.UntypedStorage] = {}
        """The buffers of the latest replay, and its workspace."""

    def own(self, storage: torch.UntypedStorage, span: range) -> None:
        """From now on these bytes of the storage, and any others that are read, are found in a copy."""
        known = self._copies.get(storage._cdata)
        if not span or storage.device.type == "meta":
            return
        if known:
            span = range(min(span.start, known.span.start), max(span.stop, known.span.stop))
        span = range(span.start - span.start % _ALIGNMENT, min(span.stop, storage.nbytes()))
        if known and span == known.span:
            return
        made = self._copies[storage._cdata] = _Copy(storage, span, self._allocate(len(span), storage.device))
        _copy(made.storage, 0, storage, span)
        if known:
            _copy(made.storage, known.span.start - span.start, known.storage, range(len(known.span)))

    def find(self, storage: torch.UntypedStorage, span: range) -> tuple[torch.UntypedStorage, int]:
        """The storage that holds these bytes, and by how many it starts later than the original."""
        if not span or storage._cdata not in self._copies:
            return storage, 0
        self.own(storage, span)
        copy = self._copies[storage._cdata]
        return copy.storage, copy.span.start

    def tensor(self, storage: torch.UntypedStorage, view: View) -> torch.Tensor:
        storage, start = self.find(storage, span_of(view))
        offset = view.offset - start // view.dtype.itemsize
        return torch.empty(0, dtype=view.dtype, device=storage.device).set_(
            storage, offset, view.sizes, view.strides
        )

    def reset(self, storages: Iterable[torch.UntypedStorage] | None = None) -> bool:
        """Gives all copies, or those of `storages`, their first contents. Says whether there were any."""
        keys = self._copies if storages is None else [storage._cdata for storage in storages]
        copies = [self._copies[key] for key in keys if key in self._copies]
        for copy in copies:
            _copy(copy.storage, 0, copy.original, copy.span)
        return bool(copies)

    def is_compared(self, storage: torch.UntypedStorage, span: range) -> bool:
        """Whether candidates must agree on what they write there."""
        return True

    def before_step(self, launches: bool) -> None:
        """Memory that other ranks share must know where launches end."""

    def close(self) -> None:
        self._copies.clear()
        self.made.clear()

    def _allocate(self, size: int, device: torch.device) -> torch.UntypedStorage:
        held = sum(len(copy.span) for copy in self._copies.values() if copy.storage.device == device)
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            most = (torch.cuda.mem_get_info(device)[0] + cached + held) // 2
        else:
            most = min(_MOST_ON_THE_CPU, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
        if held + size > most:
            raise exc.LimitExceeded(f"private copies of {held + size} bytes would leave too little memory")
        return allocate(size, device)


def allocate(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device=device)  # type: ignore[no-untyped-call]


def span_of(view: View) -> range:
    """The bytes from its first element to the end of its last."""
    last = view.offset + sum((size - 1) * step for size, step in zip(view.sizes, view.strides, strict=True))
    width = view.dtype.itemsize
    return range(0) if 0 in view.sizes else range(view.offset * width, (last + 1) * width)


# On the CPU these two avoid PyTorch's operators, whose threads are gone in a forked child.


def _copy(to: Any, start: int, source: Any, span: range) -> None:
    if to.device.type == "cpu":
        ctypes.memmove(to.data_ptr() + start, source.data_ptr() + span.start, len(span))
    else:
        to[start : start + len(span)].copy_(source[span.start : span.stop], non_blocking=True)


def poison(storage: Any) -> None:
    """Bytes of all ones are a NaN in every float format, so a missing store cannot pass for a right one."""
    if storage.device.type == "cpu":
        ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    else:
        storage.fill_(0xFF)
