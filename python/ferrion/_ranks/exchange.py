"""Allocates symmetric memory, and maps the other ranks' parts of an allocation."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from .. import exc
from . import pytorch_memory, segments
from .members import Members

cpu_pad_size = 1 << 20
"""Pages that no barrier touches cost nothing."""

_segments: dict[int, segments.Segment] = {}
_on_gpu: set[int] = set()
"""These go by the address of this rank's storage, and last as long as that does."""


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


def exchange(tensor: torch.Tensor, group: Members) -> tuple[list[torch.Tensor], list[torch.Tensor], Any]:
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


def _is_nvshmems(device: torch.device, group: Members) -> bool:
    """NVSHMEM numbers the ranks of the world, and all of them must make each of its allocations."""
    is_world = group.process_group is torch.distributed.group.WORLD
    return is_world and pytorch_memory.back_end(device) == "NVSHMEM"


def _exchange_on_cpu(segment: segments.Segment, group: Members) -> tuple[list[Any], list[Any], None]:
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


def _exchange_on_gpu(tensor: torch.Tensor, group: Members) -> tuple[list[Any], list[Any], Any]:
    if (native := pytorch_memory.rendezvous(tensor, group)) is None:
        raise not_symmetric(tensor, group)
    storage, ranks = tensor.untyped_storage(), range(group.size)
    offset = storage.data_ptr() - native.buffer_ptrs[group.rank]
    group.board.agree("to map an allocation", {"its place in PyTorch's pool": offset}, group.timeout)
    buffers = [native.get_buffer(rank, [storage.nbytes()], torch.uint8, offset) for rank in ranks]
    return buffers, [native.get_signal_pad(rank).view(torch.uint8) for rank in ranks], native


def _own_part(tensor: torch.Tensor, group: Members) -> tuple[list[Any], list[Any], None]:
    """NVSHMEM finds the other parts itself, and nothing signals through a pad."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in _on_gpu:
        raise not_symmetric(tensor, group)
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


def not_symmetric(tensor: torch.Tensor, group: Members) -> exc.NotSymmetric:
    return exc.NotSymmetric(
        f"rank {group.rank} gives an ordinary tensor of shape {list(tensor.shape)} where its own symmetric "
        "memory is needed"
    )
