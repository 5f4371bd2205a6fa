"""The ranks that run a kernel together, and what they keep in common."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import exc
from . import faults, segments
from .board import Board
from .handle import Handle, registry

DEFAULT_TIMEOUT = 60.0
CONTROL_BYTES = 1 << 20
_PAD_START = 256
_ALONE = "<this process>"

_groups: dict[object, Group] = {}
_serials = itertools.count()


def _checked_timeout(seconds: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(seconds) < 1e9:
            return float(seconds)
    raise exc.InvalidSetting(f"the timeout for other ranks is {seconds!r}", "Give a number of seconds.")


class Control:
    """A group's own symmetric memory on one device: the fault word, and a pad for barriers."""

    def __init__(self, group: Group, buffers: Sequence[torch.Tensor], keep: object = None) -> None:
        words, pads = list(buffers), list(buffers)
        for rank in group.mapped_ranks:
            storage: Any = buffers[rank].untyped_storage()
            words[rank] = segments.over(storage[:_PAD_START], torch.uint8)
            pads[rank] = segments.over(storage[_PAD_START:], torch.uint8)
        self.handle = Handle(group, words, pads)
        self.word = self.handle.get_buffer(group.rank, [1], torch.int64)
        self.epochs = self.handle.get_signal_pad(group.rank, dtype=torch.int64)
        """The pad as the barriers of a group that spans nodes use it."""
        # A GPU copies the word to the host's memory, where it can be read without waiting for the stream.
        with torch._C.DisableTorchFunction():
            self._record = (
                torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
                if self.word.is_cuda
                else self.word
            )
        self.record_address = self._record.data_ptr()
        self.fault = ctypes.c_int64.from_address(self.record_address)
        self.reported = 0
        """The fault that was last raised."""
        self._keep = keep
        registry.add(self.handle)

    def check(self) -> None:
        if word := self.fault.value:
            self.reported = word
            raise faults.error(word, self.handle.group.timeout)

    def abort(self) -> None:
        """Ends the waits of all ranks, because this one will not launch."""
        word = faults.code(faults.Kind.HOST_FAILED) | self.handle.rank << faults.RANK_SHIFT
        for rank in self.handle.group.mapped_ranks:
            view = self.handle.get_buffer(rank, [1], torch.int64)
            view.masked_fill_(view == 0, word)

    def synchronize(self) -> None:
        if self.word.is_cuda:
            torch.cuda.synchronize(self.word.device)


class Group:
    def __init__(self, name: str, rank: int, size: int, board: Board, process_group: Any = None) -> None:
        if size > faults.MOST_RANKS:
            raise exc.LimitExceeded(f"a group has at most {faults.MOST_RANKS} ranks, not {size}")
        self.name, self.rank, self.size, self.board = name, rank, size, board
        self.serial = next(_serials)
        # A process group that outlived `destroy_process_group` would keep threads that can abort the exit.
        self._process_group = process_group and weakref.ref(process_group)
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self.controls: dict[torch.device, Control] = {}
        self._nodes: list[str] | None = None
        self.spans_nodes = False
        """It is known once `stranger` has been called, as it has before any memory is exchanged."""
        self.set_timeout(os.environ.get("FERRION_RANK_TIMEOUT", "").strip() or DEFAULT_TIMEOUT)
        _groups[name] = self

    @property
    def process_group(self) -> Any:
        return self._process_group and self._process_group()

    def set_timeout(self, seconds: Any) -> None:
        self.timeout = _checked_timeout(seconds)
        self.timeout_ns = math.ceil(self.timeout * 1e9)

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        before = self.timeout
        self.set_timeout(seconds)
        try:
            yield
        finally:
            self.set_timeout(before)

    def checked(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise exc.InvalidAPIUsage(f"a group of {self.size} has no rank {rank}")
        return rank

    def stranger(self) -> int | None:
        """A rank that cannot share memory with rank 0. The first call is collective."""
        if self._nodes is None:
            self._nodes = self.board.exchange("to compare their nodes", segments.node(), self.timeout)
            self.spans_nodes = len(set(self._nodes)) > 1
        if not self.spans_nodes:
            return None
        return next(rank for rank, node in enumerate(self._nodes) if node != self._nodes[0])

    def require_one_node(self) -> None:
        if self.spans_nodes:
            raise exc.NotSymmetric(
                f"rank {self.stranger()} is on another node than rank 0, where no load or store reaches",
                "Use `ferrion.collectives`, or a group within one node. The GPUs of the world group can also "
                "put, get and signal with `ferrion.nvshmem`, once PyTorch's back end for symmetric memory is "
                "NVSHMEM.",
            )

    @property
    def mapped_ranks(self) -> Sequence[int]:
        return [self.rank] if self.spans_nodes else range(self.size)

    def mapped(self, rank: int) -> int:
        """Raises unless this process maps the memory of `rank`."""
        if self.checked(rank) != self.rank:
            self.require_one_node()
        return rank

    def control(self, device: torch.device) -> Control:
        """The first call for a device is collective."""
        if device not in self.controls and self.name == _ALONE:
            with torch.inference_mode(False):
                own = torch.zeros(CONTROL_BYTES, dtype=torch.uint8, device=device)
            self.controls[device] = Control(self, [own], own)
        if device not in self.controls:
            from .allocations import allocate, exchange  # They make handles for this group.

            with torch.inference_mode(False):
                own = allocate(CONTROL_BYTES, device)
            if own.is_cuda:
                own.zero_()
                torch.cuda.synchronize(device)
            self.controls[device] = Control(self, exchange(own, self)[0], own)
        return self.controls[device]

    def synchronize(self) -> None:
        for control in self.controls.values():
            control.synchronize()

    def check(self) -> None:
        self.synchronize()
        for control in self.controls.values():
            control.check()

    def clear_signals(self, seconds: float) -> None:
        """Collective. Nothing may run while the pads are cleared, nor before all are."""
        self.synchronize()
        self.board.exchange("to reset their signals", None, seconds)
        self.clear_own_signals()
        self.board.exchange("to go on after a reset", None, seconds)

    def clear_own_signals(self) -> None:
        for handle in list(self.handles):
            handle._pad.zero_()
        for control in self.controls.values():
            control.word.zero_()
            control.fault.value = control.reported = 0
        self.synchronize()


def known(name: object) -> Group | None:
    """The group that `name` stands for, if it stands for one."""
    name = name.group_name if isinstance(name, dist.ProcessGroup) else name
    group = _groups.get(name)
    # PyTorch gives the names out again after `destroy_process_group`.
    names = dist.distributed_c10d._world.pg_names
    if group and (group._process_group is None or group.process_group in names):
        return group
    for process_group, each in names.items():
        if name == each:
            rank, size = process_group.rank(), process_group.size()
            store = dist.distributed_c10d._get_process_group_store(process_group)
            return Group(each, rank, size, Board(store, rank, size), process_group)
    return None


def world_or_alone() -> Group:
    """For a kernel that names no group. Without a process group it may still wait for another stream."""
    if dist.is_available() and not dist.is_initialized():
        return _groups.get(_ALONE) or Group(_ALONE, 0, 1, Board(torch._C._distributed_c10d.HashStore(), 0, 1))
    return resolve()


def resolve(name: object = None) -> Group:
    """The group of a process group or its name; the world for `None`."""
    if not dist.is_available():
        raise exc.MissingDependency("this build of PyTorch has no torch.distributed")
    if group := known(dist.group.WORLD if name is None else name):
        return group
    if not dist.is_initialized():
        remedy = "Start with torchrun, and call torch.distributed.init_process_group first."
        raise exc.InvalidAPIUsage("there is no process group", remedy)
    raise exc.InvalidAPIUsage(f"{name!r} is no process group that this process belongs to")


@atexit.register
def _leave() -> None:
    """Ends the waits for a rank that has failed, and tells of a fault on a GPU that no later call has met."""
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for control in [each for group in _groups.values() for each in group.controls.values()]:
        with contextlib.suppress(RuntimeError):
            if has_failed and not control.word.is_cuda:
                control.abort()
            elif not has_failed:
                control.synchronize()
                if control.word.is_cuda and control.fault.value != control.reported:
                    error = faults.error(control.fault.value, control.handle.group.timeout)
                    print(f"ferrion: the last results were void: {error}", file=sys.stderr)
