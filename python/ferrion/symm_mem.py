"""Symmetric memory: each rank owns an allocation of one size, and maps those of the others.

On CUDA it is PyTorch's; on the CPU it is memory shared between processes. A `group` is a process group or its
name, and by default the world. `docs/distributed.md` has the rules.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from typing import Any

import torch

from . import exc
from . import language as hl
from ._kernel import kernel
from ._ranks import allocations, exchange, segments
from ._ranks.allocations import get_remote_tensors
from ._ranks.group import resolve
from ._ranks.handle import Handle
from ._ranks.pytorch_memory import torch_symm_mem
from ._trace.remote import signal_on_channel

__all__ = [
    "Handle",
    "check",
    "empty",
    "get_remote_tensors",
    "patch_torch",
    "rendezvous",
    "reset",
    "set_signal_pad_size",
    "set_timeout",
    "shares_memory",
]

_LEAST_PAD_BYTES = 64


def empty(*size: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    """An uninitialised, contiguous tensor that `rendezvous` can share."""
    shape = tuple(map(operator.index, size[0] if size and isinstance(size[0], (tuple, list)) else size))
    if min(shape, default=0) < 0:
        raise exc.InvalidAPIUsage(f"a tensor cannot have the shape {list(shape)}")
    dtype, place = dtype or torch.get_default_dtype(), torch.device(device or torch.get_default_device())
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", torch.cuda.current_device())
    _define_cpu_operator()
    memory = exchange.allocate(math.prod(shape) * dtype.itemsize, place)
    return segments.over(memory.untyped_storage(), dtype, 0, shape)


def rendezvous(tensor: torch.Tensor, group: Any = None) -> Handle:
    """The handle of the allocation that `tensor` lies in. The first call for each is collective."""
    return allocations.rendezvous(tensor, group)


def shares_memory(group: Any = None) -> bool:
    """Whether all ranks are on one node. The first call is collective."""
    return resolve(group).stranger() is None


def set_signal_pad_size(size: int) -> None:
    """Sets the bytes of signal pad that later allocations get."""
    if operator.index(size) < _LEAST_PAD_BYTES or size % 16:
        cause = f"a signal pad cannot have {size} bytes"
        raise exc.InvalidSetting(cause, f"Give a multiple of 16 that is at least {_LEAST_PAD_BYTES}.")
    exchange.cpu_pad_size = size
    if torch.cuda.is_available():
        module = torch_symm_mem()
        if not hasattr(module, "set_signal_pad_size"):
            raise exc.Unsupported("this PyTorch has signal pads of one size", "Use PyTorch 2.10 or later.")
        module.set_signal_pad_size(size)


def set_timeout(seconds: float, group: Any = None) -> None:
    """Sets how long this rank waits for others. `FERRION_RANK_TIMEOUT` sets it for all groups."""
    resolve(group).set_timeout(seconds)


def check(group: Any = None) -> None:
    """Waits for this rank's GPU work, and raises if a kernel of the group has given up."""
    resolve(group).check()


def reset(group: Any = None) -> None:
    """Lets a group go on after a `RankError`. All of its ranks must call it."""
    resolve(group).reset()


def patch_torch() -> None:
    """Makes `empty` and `rendezvous` of `torch.distributed._symmetric_memory` stand for these."""
    module = torch_symm_mem()
    module.empty, module.rendezvous = empty, rendezvous


@functools.cache
def _define_cpu_operator() -> object:
    """Gives `torch.ops.symm_mem.get_remote_tensors` a meaning on the CPU, while the result is kept."""
    torch_symm_mem()  # It declares the operator.
    library: Any = torch.library.Library("symm_mem", "IMPL")  # type: ignore[no-untyped-call]
    # It is missing from older versions, where only a kernel's host code can name it.
    with contextlib.suppress(RuntimeError):
        library.impl("get_remote_tensors", lambda tensor, name: list(get_remote_tensors(tensor, name)), "CPU")
    return library


@kernel(config={}, static_shapes=True)
def _signal(pad: torch.Tensor, action: hl.constexpr, peer: int, channel: int, token: int) -> None:
    for _ in hl.grid(1):
        signal_on_channel(pad, action, peer, channel, token)


Handle.signal_kernel = _signal
