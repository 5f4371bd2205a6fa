"""Maps GPU memory through PyTorch's rendezvous.

That names its messages by one count for the whole process. Ranks whose counts differ, because they have been
in different sub-groups, would wait for ever. They meet in a stand-in group that ignores the count.
"""

from __future__ import annotations

import collections
import warnings
from typing import Any

import torch

from .members import Members

_c10d: Any = getattr(torch._C, "_distributed_c10d", None)

_exchanges: collections.Counter[str] = collections.Counter()
"""By the size of the group, on which the number of messages may depend."""
_stand_ins: dict[str, object] = {}


def torch_symm_mem() -> Any:
    import torch.distributed._symmetric_memory as module

    return module


def back_end(device: torch.device) -> str | None:
    return torch_symm_mem().get_backend(device) if device.type == "cuda" else None


def rendezvous(tensor: torch.Tensor, group: Members) -> Any:
    """PyTorch's handle, or `None`. It is the one that PyTorch gives the user too, wherever that could."""
    first, *others = group.board.exchange("to count their exchanges", _exchanges, group.timeout)
    _exchanges[str(group.size)] += 1
    if back_end(tensor.device) == "CUDA" and any(other != first for other in others):
        return _c10d._SymmetricMemory.rendezvous(tensor, stand_in(group))
    with warnings.catch_warnings():
        # PyTorch 2.9 needs this call, and later versions deprecate it.
        warnings.simplefilter("ignore")
        torch_symm_mem().enable_symm_mem_for_group(group.name)
    return _c10d._SymmetricMemory.rendezvous(tensor, group.name)


def stand_in(group: Members) -> str:
    """The name of a process group with the ranks of `group`, whose store is its board."""
    name = f"ferrion-{group.serial}"
    if name not in _stand_ins:
        store = _store_on_board(group)
        process_group = _c10d.ProcessGroup(store, group.rank, group.size)
        _c10d._register_process_group(name, process_group)
        _c10d._SymmetricMemory.set_group_info(name, group.rank, group.size, store)
        _stand_ins[name] = store, process_group
    return name


def _store_on_board(group: Members) -> Any:
    class Store(_c10d.Store):  # type: ignore[misc]
        """In each round every rank sets one key, which ends in its rank, and then gets the other keys."""

        def set(self, _key: str, value: bytes) -> None:
            self.values = group.board.exchange("to map an allocation", value.hex(), group.timeout)

        def wait(self, *_keys: object) -> None:
            pass

        def get(self, key: str) -> bytes:
            return bytes.fromhex(self.values[int(key.rpartition("/")[2])])

    return Store()
