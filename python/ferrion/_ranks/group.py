"""The ranks that run a kernel together, and what they keep in common."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import exc
from .._log import logger
from . import faults, nvshmem_memory, segments, simulation
from .board import Board
from .exchange import allocate, can_allocate, can_exchange, exchange, own_part
from .handle import Handle, registry
from .members import Members

CONTROL_BYTES = nvshmem_memory.SPARE_BYTES
_PAD_START = 256
_ALONE = "<this process>"

_groups: dict[object, Group] = {}


class Control:
    """A group's own symmetric memory on one device: the fault word, and a pad for barriers."""

    def __init__(self, group: Group, buffers: Sequence[torch.Tensor], keep: object = None) -> None:
        words, pads = list(buffers), list(buffers)
        for rank, buffer in enumerate(buffers):
            if buffer.numel():
                storage: Any = buffer.untyped_storage()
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

    def abort(self, kind: faults.Kind = faults.Kind.HOST_FAILED) -> None:
        """Ends the waits of all ranks, because this one will not go on."""
        word = faults.code(kind) | self.handle.rank << faults.RANK_SHIFT
        for rank in self.handle.mapped_ranks:
            view = self.handle.get_buffer(rank, [1], torch.int64)
            view.masked_fill_(view == 0, word)

    def synchronize(self) -> None:
        if self.word.is_cuda:
            torch.cuda.synchronize(self.word.device)


class Group(Members):
    def __init__(self, name: str, rank: int, size: int, board: Board, process_group: Any = None) -> None:
        super().__init__(name, rank, size, board, process_group)
        self.controls: dict[torch.device, Control] = {}
        self.kept: dict[object, Any] = {}
        """What the floors above keep for as long as the group lasts."""
        self._node: Group | None = None
        _groups[name] = self

    def control(self, device: torch.device) -> Control:
        """The first call for a device is collective."""
        if device not in self.controls:
            with torch.inference_mode(False):
                self.controls[device] = self._new_control(device)
        return self.controls[device]

    def _new_control(self, device: torch.device) -> Control:
        if self.name != _ALONE and can_exchange(device, self):
            if can_allocate(device, self):
                own = allocate(CONTROL_BYTES, device)
                return Control(self, exchange(own.zero_() if own.is_cuda else own, self)[0], own)
            if (spare := nvshmem_memory.take_spare(self)) is not None:
                return Control(self, nvshmem_memory.parts(spare.untyped_storage(), 0, self)[0], spare)
        # A kernel can still wait for another stream, and tell its own host of a fault.
        return Control(self, own_part(torch.zeros(CONTROL_BYTES, dtype=torch.uint8, device=device), self)[0])

    def node(self) -> Group:
        """The ranks of this rank's node, as a group."""
        if self._node is None:
            ranks = next(each for each in self.nodes if self.rank in each)
            rank, size = ranks.index(self.rank), len(ranks)
            store = self.board.private_store(f"node of {ranks[0]}")
            self._node = Group(f"{self.name}/node", rank, size, Board(store, rank, size))
        self._node.set_timeout(self.timeout)
        return self._node

    def _with_node(self) -> Iterator[Group]:
        return filter(None, (self, self._node))

    def synchronize(self) -> None:
        for group in self._with_node():
            for control in group.controls.values():
                control.synchronize()

    def check(self) -> None:
        self.synchronize()
        for group in self._with_node():
            for control in group.controls.values():
                control.check()

    def reset(self) -> None:
        for group in self._with_node():
            group.board.start_afresh()
        self.clear_signals(self.timeout)
        simulation.note_meeting(self.name)

    def clear_signals(self, seconds: float) -> None:
        """Collective. Nothing may run while the pads are cleared, nor before all are."""
        self.synchronize()
        self.board.exchange("to reset their signals", None, seconds)
        self.clear_own_signals()
        self.board.exchange("to go on after a reset", None, seconds)

    def clear_own_signals(self) -> None:
        for group in self._with_node():
            for handle in list(group.handles):
                handle.pad.zero_()
            for control in group.controls.values():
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
    for each in _groups.values():
        if each.is_destroyed:
            each.kept.clear()
    for process_group, its_name in dist.distributed_c10d._world.pg_names.items():
        if name == its_name:
            rank, size = process_group.rank(), process_group.size()
            store = dist.distributed_c10d._get_process_group_store(process_group)
            return Group(its_name, rank, size, Board(store, rank, size), process_group)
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
