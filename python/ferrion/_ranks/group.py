"""The ranks that run a kernel together, and what they keep in common."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import exc
from .._log import logger
from . import faults, segments
from .board import Board
from .exchange import allocate, exchange
from .handle import Handle, registry
from .members import Members

CONTROL_BYTES = 1 << 20
_PAD_START = 256
_ALONE = "<this process>"

_groups: dict[object, Group] = {}


class Control:
    """A group's own symmetric memory on one device: the fault word, and a pad for barriers."""

    def __init__(self, group: Group, buffers: Sequence[torch.Tensor], keep: object = None) -> None:
        words, pads = list(buffers), list(buffers)
        for rank in group.mapped_ranks:
            storage: Any = buffers[rank].untyped_storage()
            words[rank] = segments.over(storage[:_PAD_START], torch.uint8)
            pads[rank] = segments.over(storage[_PAD_START:], torch.uint8)
        self.group, self.handle = group, Handle(group, words, pads)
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
            raise faults.error(word, self.group.timeout)

    def abort(self) -> None:
        """Ends the waits of all ranks, because this one will not launch."""
        word = faults.code(faults.Kind.HOST_FAILED) | self.handle.rank << faults.RANK_SHIFT
        for rank in self.group.mapped_ranks:
            view = self.handle.get_buffer(rank, [1], torch.int64)
            view.masked_fill_(view == 0, word)

    def synchronize(self) -> None:
        if self.word.is_cuda:
            torch.cuda.synchronize(self.word.device)


class Group(Members):
    def __init__(self, name: str, rank: int, size: int, board: Board, process_group: Any = None) -> None:
        super().__init__(name, rank, size, board, process_group)
        self.controls: dict[torch.device, Control] = {}
        _groups[name] = self

    def control(self, device: torch.device) -> Control:
        """The first call for a device is collective."""
        if device not in self.controls and self.name == _ALONE:
            with torch.inference_mode(False):
                own = torch.zeros(CONTROL_BYTES, dtype=torch.uint8, device=device)
            self.controls[device] = Control(self, [own], own)
        if device not in self.controls:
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
            handle.pad.zero_()
        for control in self.controls.values():
            control.word.zero_()
            control.fault.value = control.reported = 0
        self.synchronize()


def of(handle: Handle) -> Group:
    assert isinstance(handle.group, Group)
    return handle.group


def known(name: object) -> Group | None:
    """The group that `name` stands for, if it stands for one."""
    name = name.group_name if isinstance(name, dist.ProcessGroup) else name
    group = _groups.get(name)
    if group and not group.is_destroyed:
        return group
    for process_group, each in dist.distributed_c10d._world.pg_names.items():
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
                    error = faults.error(control.fault.value, control.group.timeout)
                    logger.error("the last results were void: %s", error)
