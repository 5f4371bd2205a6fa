"""The ranks of a group: who they are, where they run, and how long each waits for the others."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from .. import exc
from . import faults, segments
from .board import Board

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
        self._nodes: list[str] | None = None
        self.spans_nodes = False
        """It is known once `stranger` has been called, as it has before any memory is exchanged."""
        self.set_timeout(os.environ.get("FERRION_RANK_TIMEOUT", "").strip() or DEFAULT_TIMEOUT)

    @property
    def process_group(self) -> Any:
        return self._process_group and self._process_group()

    @property
    def is_destroyed(self) -> bool:
        """PyTorch gives the names out again after `destroy_process_group`."""
        return bool(self._process_group) and self.process_group not in dist.distributed_c10d._world.pg_names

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
