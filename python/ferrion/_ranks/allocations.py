"""Allocates symmetric memory, and exchanges each allocation once per group."""

from __future__ import annotations

import collections
import contextlib
import warnings
import weakref
from typing import Any

import torch

from .. import exc
from . import pytorch_memory, segments
from .group import Group, resolve
from .handle import Handle, registry

_WASTEFUL_EXCHANGES = 8

cpu_pad_size = 1 << 20
"""Pages that no barrier touches cost nothing."""

_segments: dict[int, segments.Segment] = {}
_on_gpu: set[int] = set()
_handles: dict[int, dict[Group, Handle]] = {}
"""These go by the address of this rank's storage, and last as long as that does."""
_freed: collections.Counter[int] = collections.Counter()


def allocate(size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        # Not from PyTorch's pool, where ranks that free in different orders are given unrelated buffers.
        allocator = pytorch_memory.torch_symm_mem()._SymmetricMemory
        memory: torch.Tensor = allocator.empty_strided_p2p([max(size, 1)], [1], torch.uint8, device)
        _on_gpu.add(memory.data_ptr())
        weakref.finalize(memory.untyped_storage(), _on_gpu.discard, memory.data_ptr())
        return memory
    if device.type != "cpu":
        raise exc.Unsupported(f"there is no symmetric memory on {device}", "Use an NVIDIA GPU or the CPU.")
    segment = segments.Segment(size, cpu_pad_size)
    storage = (memory := segment.parts()[0]).untyped_storage()
    _segments[storage.data_ptr()] = segment
    weakref.finalize(storage, _segments.pop, storage.data_ptr(), None)
    return memory


def rendezvous(tensor: torch.Tensor, name: object = None) -> Handle:
    group, region = resolve(name), registry.find(tensor.data_ptr())
    if region and region.handle.group is group and region.owner == group.rank and not region.is_pad:
        return region.handle
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    if group not in _handles.get(start, ()):
        if not is_symmetric(tensor):
            raise _not_symmetric(tensor, group)
        group.control(tensor.device)
        handle = Handle(group, *exchange(tensor, group))
        if start not in _handles:
            weakref.finalize(storage, _forget, start, storage.nbytes()).atexit = False
        _handles.setdefault(start, {})[group] = handle
        _warn_if_wasteful(storage.nbytes())
    registry.add(_handles[start][group])
    return _handles[start][group]


def exchange(tensor: torch.Tensor, group: Group) -> tuple[list[torch.Tensor], list[torch.Tensor], Any]:
    """Every rank's buffer and pad, and PyTorch's handle if there is one."""
    if group.stranger() is not None and not _is_nvshmems(tensor.device, group):
        group.require_one_node()
    facts = {
        "its device": tensor.device.type,
        "its shape": list(tensor.shape),
        "its dtype": str(tensor.dtype),
        "its size in bytes": tensor.untyped_storage().nbytes(),
    }
    segment = _segments.get(tensor.untyped_storage().data_ptr())
    facts["the size of its signal pad"] = segment and segment.description[-1]
    group.board.agree("to exchange an allocation", facts, group.timeout)
    if group.spans_nodes:
        return _own_part(tensor, group)
    return _exchange_on_cpu(segment, group) if segment else _exchange_on_gpu(tensor, group)


def _is_nvshmems(device: torch.device, group: Group) -> bool:
    """NVSHMEM numbers the ranks of the world, and all of them must make each of its allocations."""
    is_world = group.process_group is torch.distributed.group.WORLD
    return is_world and pytorch_memory.back_end(device) == "NVSHMEM"


def _exchange_on_cpu(segment: segments.Segment, group: Group) -> tuple[list[Any], list[Any], None]:
    descriptions = group.board.exchange("to name an allocation", segment.description, group.timeout)
    parts, problem = [], None
    for rank, description in enumerate(descriptions):
        try:
            parts.append(segment.parts() if rank == group.rank else segments.attach(description))
        except (OSError, RuntimeError) as error:
            problem = f"rank {group.rank} cannot map the memory of rank {rank}: {error}"
    for problem in filter(None, group.board.exchange("to map an allocation", problem, group.timeout)):  # noqa: B020
        raise exc.RankError(problem, "All ranks must be processes of one user, and see each other in /proc.")
    return [buffer for buffer, _ in parts], [pad for _, pad in parts], None


def _exchange_on_gpu(tensor: torch.Tensor, group: Group) -> tuple[list[Any], list[Any], Any]:
    if (native := pytorch_memory.rendezvous(tensor, group)) is None:
        raise _not_symmetric(tensor, group)
    storage, ranks = tensor.untyped_storage(), range(group.size)
    offset = storage.data_ptr() - native.buffer_ptrs[group.rank]
    group.board.agree("to map an allocation", {"its place in PyTorch's pool": offset}, group.timeout)
    buffers = [native.get_buffer(rank, [storage.nbytes()], torch.uint8, offset) for rank in ranks]
    return buffers, [native.get_signal_pad(rank).view(torch.uint8) for rank in ranks], native


def _own_part(tensor: torch.Tensor, group: Group) -> tuple[list[Any], list[Any], None]:
    """NVSHMEM finds the other parts itself, and nothing signals through a pad."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in _on_gpu:
        raise _not_symmetric(tensor, group)
    # The handle must not keep the allocation alive.
    place = storage.data_ptr(), tensor.device, storage.nbytes()
    alias: Any = torch._C._construct_storage_from_data_pointer(*place)
    buffers = [torch.empty(0, dtype=torch.uint8, device=tensor.device)] * group.size
    pads = list(buffers)
    buffers[group.rank], pads[group.rank] = segments.over(alias, torch.uint8), pads[0].new_zeros(16)
    return buffers, pads, None


def is_symmetric(tensor: torch.Tensor) -> bool:
    """Tells without the other ranks, which may not be coming. On a GPU it errs towards yes."""
    start = tensor.untyped_storage().data_ptr()
    return not _is_in_default_pool(start) if tensor.is_cuda else start in _segments


def _is_in_default_pool(address: int) -> bool:
    with contextlib.suppress(RuntimeError):  # Other allocators cannot say.
        for each in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
            if 0 <= address - each["address"] < each["total_size"]:
                return not any(each["segment_pool_id"])
    return False


def _not_symmetric(tensor: torch.Tensor, group: Group) -> exc.NotSymmetric:
    return exc.NotSymmetric(
        f"rank {group.rank} gives an ordinary tensor of shape {list(tensor.shape)} where its own symmetric "
        "memory is needed"
    )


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
