"""CPU memory that other processes can map.

It is an anonymous file, which peers open through `/proc`. So it has no name that could outlive a crash, and
only a process of the same user can reach it.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import secrets
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import exc


@functools.cache
def _machine() -> str:
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    return secrets.token_hex(8)


def node() -> str:
    """Is equal for processes that can share memory."""
    return f"{_machine()} {os.environ.get('FERRION_NODE', '')}"


class Description(NamedTuple):
    """What another process needs to map a segment."""

    process: int
    descriptor: int
    name: str
    size: int
    pad_size: int
    owner: int = 0
    """Its rank in the world."""

    @property
    def pad_start(self) -> int:
        return (self.size // mmap.PAGESIZE + 1) * mmap.PAGESIZE

    @property
    def length(self) -> int:
        return self.pad_start + self.pad_size

    @property
    def path(self) -> str:
        return f"/proc/{int(self.process)}/fd/{int(self.descriptor)}"


class Segment:
    """A buffer, and a signal pad of zeros on the pages after it."""

    def __init__(self, size: int, pad_size: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise exc.Unsupported("symmetric memory on the CPU needs Linux")
        name = f"ferrion-{secrets.token_hex(16)}"
        try:
            descriptor = os.memfd_create(name)
            weakref.finalize(self, os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            self.description = Description(os.getpid(), descriptor, name, size, pad_size)
            os.ftruncate(descriptor, self.description.length)
        except OSError as error:
            raise exc.DeviceError(f"cannot allocate {size} bytes of symmetric memory: {error}") from error
        self._storage = _map(self.description)

    def parts(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The buffer and the pad, as bytes. Each call gives storage objects of their own."""
        return _parts(self._storage, self.description)


def attach(description: Description) -> tuple[torch.Tensor, torch.Tensor]:
    """The parts of another process's segment."""
    return _parts(_map(description), description)


def _map(description: Description) -> torch.UntypedStorage:
    # The number may stand for another file by now.
    if not os.readlink(description.path).startswith(f"/memfd:{description.name}"):
        raise FileNotFoundError(f"process {description.process} has freed the allocation")
    whole = torch.from_file(
        description.path, shared=True, size=description.length, dtype=torch.uint8, device="cpu"
    )
    return whole.untyped_storage()


def _parts(storage: Any, description: Description) -> tuple[torch.Tensor, torch.Tensor]:
    # An empty buffer still needs an address by which it is found.
    buffer, pad = storage[: max(description.size, 1)], storage[description.pad_start :]
    return over(buffer, torch.uint8), over(pad, torch.uint8)


def over(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    """A tensor on `storage`, with an offset, sizes and strides, or else over all of it."""
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
