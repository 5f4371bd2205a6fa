"""The ranks of a group: who they are, where they run, and how long each waits for the others."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import exc
from . import faults, segments
from .board import Board
from .topology import Topology, survey

DEFAULT_TIMEOUT = 60.0

_serials = itertools.count()


def _checked_timeout(seconds: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(seconds) < 1e9:
            return float(seconds)
    raise exc.InvalidSetting(f"the timeout for other ranks is {seconds!r}", "Give a number of seconds.")


class Members:
    def __init__(self, name: str, rank: int, size: int, board: Board, process_group: Any = None) -> None:
        if size > faults.MOST_RANKS:
            raise exc.LimitExceeded(f"a group has at most {faults.MOST_RANKS} ranks, not {size}")
        self.name, self.rank, self.size, self.board = name, rank, size, board
        self.serial = next(_serials)
        # A process group that outlived `destroy_process_group` would keep threads that can abort the exit.
        self._process_group = process_group and weakref.ref(process_group)
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.nodes: list[list[int]] = []
        """The ranks of each."""
        self.topologies: dict[torch.device, Topology] = {}
        self.spans_nodes = False
        """Like `nodes`, it is known once `stranger` has been called, as it has before any memory is
        exchanged.
        """
        self.set_timeout(os.environ.get("FERRION_RANK_TIMEOUT", "").strip() or DEFAULT_TIMEOUT)

    @property
    def process_group(self) -> Any:
        return self._process_group and self._process_group()

    @property
    def is_destroyed(self) -> bool:
        """PyTorch gives the names out again after `destroy_process_group`."""
        return bool(self._process_group) and self.process_group not in dist.distributed_c10d._world.pg_names

    @property
    def is_world(self) -> bool:
        return self.process_group is not None and self.process_group is dist.group.WORLD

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
        if not self.nodes:
            names = self.board.exchange("to compare their nodes", segments.node(), self.timeout)
            self.nodes = [
                [rank for rank, each in enumerate(names) if each == name] for name in dict.fromkeys(names)
            ]
            self.spans_nodes = len(self.nodes) > 1
        return self.nodes[1][0] if self.spans_nodes else None

    def topology(self, device: torch.device) -> Topology:
        """The first call for a device is collective."""
        if (found := self.topologies.get(device)) is None:
            if (stranger := self.stranger()) is None:
                found = survey(self.board, device, self.timeout)
            else:
                found = Topology(
                    f"rank {stranger} is on another node than rank 0, where no load or store reaches"
                )
            self.topologies[device] = found
        return found

    def out_of_reach(self, device: torch.device) -> exc.NotSymmetric:
        """Why some memory of the other ranks is not mapped."""
        if (obstacle := self.topology(device).obstacle) is None:
            return exc.NotSymmetric(
                f"under NVSHMEM, rank {self.rank} has no memory of this sub-group on its other ranks",
                "Call `ferrion.symm_mem.empty` on all ranks of the world, before a sub-group's first kernel.",
            )
        remedy = "Use `ferrion.collectives`, which then go through NCCL or Gloo, or a smaller group."
        if self.spans_nodes:
            remedy += (
                " The GPUs of the world group can also put, get and signal with `ferrion.nvshmem`, once"
                " PyTorch's back end for symmetric memory is NVSHMEM."
            )
        return exc.NotSymmetric(obstacle, remedy)
