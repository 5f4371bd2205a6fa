"""Allocates and maps GPU memory through PyTorch."""

from __future__ import annotations

import collections
import ctypes
import warnings
from typing import Any

import torch

from . import segments, topology
from .members import Members

_c10d: Any = getattr(torch._C, "_distributed_c10d", None)

COUNTS_FOR_EACH_GROUP = torch.__version__ >= "2.16.dev0"
"""Earlier versions name the messages of a rendezvous by one count for the whole process. Ranks whose counts
differ, because they have been in different sub-groups, would wait for ever.
"""
_FIXED_PAD_BYTES = 9216

_exchanges: collections.Counter[str] = collections.Counter()
"""By the size of the group, on which the number of messages may depend."""
_stand_ins: dict[str, object] = {}


def torch_symm_mem() -> Any:
    import torch.distributed._symmetric_memory as module

    return module


def back_end(device: torch.device) -> str | None:
    return torch_symm_mem().get_backend(device) if device.type == "cuda" else None


def pad_size() -> int:
    """The bytes of signal pad that an allocation would get now."""
    return int(getattr(_c10d._SymmetricMemory, "signal_pad_size", _FIXED_PAD_BYTES))


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Not from PyTorch's pool, where ranks that free in different orders are given unrelated buffers."""
    memory: torch.Tensor = _c10d._SymmetricMemory.empty_strided_p2p([size], [1], torch.uint8, device)
    return memory


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """It does not keep the memory alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return segments.over(storage, torch.uint8)


def room_for_pad(native: Any) -> int:
    """The most bytes that the pad of a handle can have. It lies before its buffer, or ends its mapping."""
    pad, buffer = native.signal_pad_ptrs[native.rank], native.buffer_ptrs[native.rank]
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    arguments = ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(pad)
    if topology.driver().cuMemGetAddressRange_v2(*arguments):
        return _FIXED_PAD_BYTES
    end = start.value + size.value
    return int((buffer if pad < buffer < end else end) - pad)


def rendezvous(tensor: torch.Tensor, group: Members) -> Any:
    """PyTorch's handle, or `None`. It is the one that PyTorch gives the user too, wherever that could."""
    if group.process_group is None or _counts_differ(tensor.device, group):
        return _c10d._SymmetricMemory.rendezvous(tensor, stand_in(group))
    if not COUNTS_FOR_EACH_GROUP:
        with warnings.catch_warnings():
            # PyTorch 2.9 needs this call, and later versions deprecate it.
            warnings.simplefilter("ignore")
            torch_symm_mem().enable_symm_mem_for_group(group.name)
    return _c10d._SymmetricMemory.rendezvous(tensor, group.name)


def _counts_differ(device: torch.device, group: Members) -> bool:
    if COUNTS_FOR_EACH_GROUP or back_end(device) != "CUDA":
        return False
    first, *others = group.board.exchange("to count their exchanges", _exchanges, group.timeout)
    _exchanges[str(group.size)] += 1
    return any(other != first for other in others)


def stand_in(group: Members) -> str:
    """The name of a process group with the ranks of `group`, whose store ignores any count of the process."""
    name = f"ferrion-{group.serial}"
    if name not in _stand_ins:
        store = group.board.private_store("pytorch") if COUNTS_FOR_EACH_GROUP else _store_on_board(group)
        process_group = _c10d.ProcessGroup(store, group.rank, group.size)
        _c10d._register_process_group(name, process_group)
        _c10d._SymmetricMemory.set_group_info(name, group.rank, group.size, store)
        _stand_ins[name] = store, process_group
    if group.process_group is None:
        _exchanges[str(group.size)] += 1
    return name


def _store_on_board(group: Members) -> Any:
    class Store(_c10d.Store):  # type: ignore[misc]
        """In each round every rank sets one key, which ends in its rank, and then gets the other keys."""

        def set(self, _key: str, value: Any) -> None:
            self.values = group.board.exchange("to map an allocation", value.hex(), group.timeout)

        def add(self, _key: str, value: int) -> int:
            """A store's barrier counts the ranks with this."""
            if value:
                group.board.exchange("to finish mapping an allocation", None, group.timeout)
            return group.size

        def wait(self, *_keys: object) -> None:
            pass

        def get(self, key: str) -> bytes:
            return bytes.fromhex(self.values[int(key.rpartition("/")[2])])

    return Store()
