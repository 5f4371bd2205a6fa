"""Device operations of a group that spans nodes, which go through NVSHMEM's own library.

NVSHMEM's waits and barriers have no deadline, so these are made of its `test` and its signals.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import _native, exc
from .._ranks import faults
from .._ranks.faults import Kind
from . import remote
from .ranks import atomic, number, ranks, when
from .values import Block, builder, unwrap, wrap

_COMPARISONS = {name: code for code, name in enumerate(("eq", "ne", "gt", "le", "lt", "ge"))}
_ADDS = {"set": 0, "add": 1}
_EPOCH_BYTES = 8


def call(name: str, *arguments: Any) -> Any:
    """`NetworkCall` in the IR says what each takes."""
    ranks().shares_all = True
    scalars = [number(each) if isinstance(each, Block) else each for each in arguments]
    return wrap(_native.network(builder(), name, [unwrap(each) for each in scalars]))


def _element(flags: Any, index: Any) -> tuple[Any, Any]:
    """The address of a signal, and whether that lies within its tensor."""
    flat = ranks().view(remote.checked_flags(flags), ranks().rank, "flat")
    inside = remote.inside(flat, [index])
    return ranks().address(flags, number(index) * flat.element_size()), True if inside is None else inside


def signal(flags: Any, index: Any, value: Any, op: object, rank: Any) -> None:
    adds, (address, inside) = remote.choice("signal operation", op, _ADDS), _element(flags, index)
    if flags.element_size() != 8:
        raise exc.InvalidAPIUsage(
            f"a signal that crosses nodes has 64 bits, but `{flags.name}` is {flags.dtype}"
        )
    with when(ranks().is_rank(rank) & inside):
        call("signal", address, value, adds, rank)


def wait(flags: Any, index: Any, comparison: object, value: Any) -> None:
    code, (address, inside) = remote.choice("comparison", comparison, _COMPARISONS), _element(flags, index)
    with when(inside):
        _wait(faults.NO_RANK, address, flags.element_size(), int(flags.dtype.is_signed), code, value)


def _wait(blamed: int, *test: Any) -> None:
    def attempt() -> tuple[list[Any], Any]:
        return [], torch.where(number(call("test", *test)) != 0, 0, faults.code(Kind.LATE, blamed))

    ranks().wait(attempt, [])


def barrier() -> None:
    """Each slot counts its barriers, tells the other ranks, and waits until their counts are as high."""
    group = ranks()
    (epochs, start), first = group.epochs(), number(group.place[2]) * group.size
    others = [rank for rank in range(group.size) if rank != group.rank]
    fits = first + group.size <= epochs.size(0)
    group.require(fits, Kind.PAD_TOO_SMALL)
    with when(fits):
        epoch = atomic("add", epochs, [first + group.rank], 1, "relaxed") + 1
        call("quiet")
        for rank in others:
            call("signal", start + (first + group.rank) * _EPOCH_BYTES, epoch, _ADDS["set"], rank)
        for rank in others:
            _wait(rank, start + (first + rank) * _EPOCH_BYTES, _EPOCH_BYTES, 1, _COMPARISONS["ge"], epoch)
