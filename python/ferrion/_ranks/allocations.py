"""Exchanges each allocation once for each group, and keeps its handle."""

from __future__ import annotations

import collections
import warnings
import weakref

import torch

from .. import exc
from .exchange import exchange, is_symmetric, not_symmetric
from .group import Group, resolve
from .handle import Handle, registry

_WASTEFUL_EXCHANGES = 8

_handles: dict[int, dict[Group, Handle]] = {}
"""By the address of this rank's storage, for as long as that lasts."""
_freed: collections.Counter[int] = collections.Counter()


def rendezvous(tensor: torch.Tensor, name: object = None) -> Handle:
    group, region = resolve(name), registry.find(tensor.data_ptr())
    if region and region.handle.group is group and region.owner == group.rank and not region.is_pad:
        return region.handle
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    if group not in _handles.get(start, ()):
        if not is_symmetric(tensor):
            raise not_symmetric(tensor, group)
        group.control(tensor.device)
        handle = Handle(group, *exchange(tensor, group))
        if start not in _handles:
            weakref.finalize(storage, _forget, start, storage.nbytes()).atexit = False
        _handles.setdefault(start, {})[group] = handle
        _warn_if_wasteful(storage.nbytes())
    registry.add(_handles[start][group])
    return _handles[start][group]


def _forget(start: int, size: int) -> None:
    _freed[size] += 1
    for handle in _handles.pop(start, {}).values():
        registry.remove(handle)


def _warn_if_wasteful(size: int) -> None:
    if _freed[size] == _WASTEFUL_EXCHANGES:
        _freed[size] += 1
        cause = f"symmetric memory of {size} bytes is allocated, exchanged and freed again and again"
        remedy = "Allocate it once and keep it: an exchange takes milliseconds."
        warnings.warn(exc.RepeatedRendezvous(cause, remedy), stacklevel=4)


def get_remote_tensors(tensor: torch.Tensor, group: object = None) -> tuple[torch.Tensor, ...]:
    """For each rank in order, its part of the allocation that `tensor` is of this rank's."""
    return rendezvous(tensor, group).views_like(tensor)
