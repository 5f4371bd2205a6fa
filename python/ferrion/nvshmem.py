"""NVSHMEM's operations for device code, over mapped symmetric memory on either device.

The whole program makes each call. A remote operand is named by this rank's own symmetric tensor, and counts
and offsets are in elements of the flattened tensor. A PE is a rank of the kernel's group. For GPUs on
several nodes all but `reduce` go through NVSHMEM's own library, and both operands must be symmetric.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import _native, exc
from ._ranks.faults import Kind
from ._trace import network, remote
from ._trace.parameters import HostTensor
from ._trace.ranks import number, operation, ranks, when
from ._trace.tile import Tile
from ._trace.values import Block, builder, unwrap

__all__ = [
    "CMP_EQ",
    "CMP_GE",
    "CMP_GT",
    "CMP_LE",
    "CMP_LT",
    "CMP_NE",
    "SIGNAL_ADD",
    "SIGNAL_SET",
    "TEAM_WORLD",
    "alltoall",
    "barrier_all",
    "broadcast",
    "fence",
    "get",
    "get_nbi",
    "my_pe",
    "n_pes",
    "put",
    "putmem_signal_block",
    "quiet",
    "reduce",
    "signal_op",
    "signal_wait_until",
    "sync_all",
    "wait_until",
]

# Names, not numbers: NVSHMEM's headers and PyTorch's documentation disagree on those.
SIGNAL_SET, SIGNAL_ADD = "set", "add"
CMP_EQ, CMP_NE, CMP_GT, CMP_LE, CMP_LT, CMP_GE = "eq", "ne", "gt", "le", "lt", "ge"
TEAM_WORLD = 0

_CHUNK_BYTES = 8192
_FOLDS = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}

_Span = tuple[Any, Any]
"""A tensor, and an offset into it as flattened."""


def _within(count: Any, spans: list[_Span]) -> Any:
    """Whether each span has `count` elements. It is a fault if not."""
    holds = count >= 0
    for tensor, offset in spans:
        holds = holds & (offset >= 0) & (offset + count <= tensor.size(0))
        if holds is False:
            raise exc.InvalidAPIUsage(f"{count} elements from {offset} on do not lie within `{tensor.name}`")
        if tensor.dtype != spans[0][0].dtype:
            raise exc.InvalidAPIUsage(f"a transfer cannot convert {tensor.dtype} to {spans[0][0].dtype}")
    if holds is not True:
        ranks().require(holds, Kind.OUT_OF_RANGE)
    return holds


def _in_chunks(count: Any, spans: list[_Span], move: Callable[..., None]) -> None:
    """Calls `move` with an index into each span, for all of the first `count` elements."""
    chunk = _CHUNK_BYTES // spans[0][0].element_size()
    if isinstance(count, int):
        chunk = min(chunk, 1 << max(count - 1, 1).bit_length())
    with when(_within(count, spans)):
        end = number(count) if isinstance(count, Block) else count
        tile = Tile(builder().begin_tile_loop(0, unwrap(end), builder().given_block_size(chunk), [])[0])
        move(*(tile.index + offset for _, offset in spans))
        builder().end_loop([], [])


def _transfer(way: str, dest: _Span, source: _Span, count: Any, pe: Any, form: str = "flat") -> None:
    """`way` is "put", where `dest` is on `pe`, or "get", where `source` is."""
    group = ranks()

    def spans(*owners: int | None) -> list[_Span]:
        pairs = zip((dest, source), owners, strict=True)
        return [(group.view(tensor, owner, form), offset) for (tensor, offset), owner in pairs]

    def copy(pe: int) -> None:
        both = spans(pe, None) if way == "put" else spans(None, pe)
        _in_chunks(count, both, lambda to, at: both[0][0].store_block(to, both[1][0][at]))

    if not group.spans_nodes:
        group.on_rank(pe, copy)
        return
    own = spans(group.rank, group.rank)
    size = own[0][0].element_size()
    addresses = [group.address(tensor, number(offset) * size) for tensor, offset in (dest, source)]
    with when(group.is_rank(pe) & _within(count, own)):
        network.call(way, *addresses, number(count) * size, pe)


def _flat(tensor: Any, pe: int | None = None) -> HostTensor:
    return ranks().view(tensor, pe, "flat")


def _element(tensor: Any, index: Any) -> list[Any]:
    """The subscript of one element of the flattened tensor."""
    subscript = []
    for size in reversed(tensor.shape[1:] if isinstance(tensor, HostTensor) else ()):
        index, within = divmod(index, size)
        subscript.append(within)
    return [index, *reversed(subscript)] if getattr(tensor, "ndim", 1) else []


def _check_team(team: Any) -> None:
    if int(team) != TEAM_WORLD:
        raise exc.InvalidAPIUsage(
            f"there is no team {int(team)}", "Run the kernel in a sub-group, with TEAM_WORLD."
        )


@operation(collective=False)
def my_pe() -> int:
    return ranks().rank


@operation(collective=False)
def n_pes() -> int:
    return ranks().size


@operation(collective=False)
def put(
    dest: Any, source: Any, nelems: Any, pe: Any, *, dest_offset: Any = 0, source_offset: Any = 0
) -> None:
    """Writes to `dest` on `pe`. It returns when `source` may be reused, and orders nothing."""
    _transfer("put", (dest, dest_offset), (source, source_offset), nelems, pe)


@operation(collective=False)
def get(
    dest: Any, source: Any, nelems: Any, pe: Any, *, dest_offset: Any = 0, source_offset: Any = 0
) -> None:
    """Reads `source` on `pe`. The data is in `dest` when it returns."""
    _transfer("get", (dest, dest_offset), (source, source_offset), nelems, pe)


get_nbi = get


@operation(collective=False)
def putmem_signal_block(
    dst: Any, src: Any, size_bytes: Any, signal: Any, sig_val: Any, sig_op: str, pe: Any, *, index: Any = 0
) -> None:
    """Writes bytes to `dst` on `pe`, and changes element `index` of its `signal` once they have landed."""
    _transfer("put", (dst, 0), (src, 0), size_bytes, pe, "bytes")
    if ranks().spans_nodes:
        fence()
        network.signal(signal, index, sig_val, sig_op, pe)
    else:
        remote.post(signal, _element(signal, index), sig_val, pe, sig_op, "release")


@operation(collective=False)
def signal_op(sig_addr: Any, signal: Any, sig_op: str, pe: Any, *, index: Any = 0) -> None:
    """Sets or adds to element `index` on `pe`, atomically. It orders nothing."""
    if ranks().spans_nodes:
        network.signal(sig_addr, index, signal, sig_op, pe)
    else:
        remote.post(sig_addr, _element(sig_addr, index), signal, pe, sig_op, "relaxed")


@operation(collective=False)
def wait_until(ivar: Any, cmp_op: str, cmp_val: Any, *, index: Any = 0) -> None:
    """Waits until element `index` of this rank's `ivar` compares so with `cmp_val`."""
    if ranks().spans_nodes:
        network.wait(ivar, index, cmp_op, cmp_val)
    else:
        remote.wait(ivar, _element(ivar, index), cmp_val, compare=cmp_op)


signal_wait_until = wait_until


@operation(collective=False)
def fence() -> None:
    """All that the program wrote before arrives at each PE before anything that it writes afterwards."""
    _order("fence")


@operation(collective=False)
def quiet() -> None:
    """All that the program wrote before has then arrived."""
    _order("quiet")


def _order(call: str) -> None:
    if ranks().spans_nodes:
        network.call(call)
    else:
        _native.fence(builder())


@operation(collective=True)
def barrier_all() -> None:
    """Meets the same program of every PE, and then sees all that those wrote before."""
    if ranks().spans_nodes:
        network.barrier()
    else:
        remote.meet(ranks().pad(), 1)


sync_all = barrier_all


@operation(collective=True)
def alltoall(team: Any, dest: Any, source: Any, nelems_per_pe: Any) -> None:
    """Chunk `j` of `source` on PE `i` becomes chunk `i` of `dest` on PE `j`."""
    _check_team(team)
    group, count = ranks(), nelems_per_pe
    if _overlap(dest, source):
        raise exc.InvalidAPIUsage("`alltoall` cannot work in place", "Give it a `dest` apart from `source`.")
    barrier_all()
    for pe in range(group.size):
        get(dest, source, count, pe, dest_offset=pe * count, source_offset=group.rank * count)
    barrier_all()


@operation(collective=True)
def broadcast(team: Any, dest: Any, source: Any, nelems: Any, pe_root: Any) -> None:
    """Fills `dest` on every PE, the root included, from `source` on the root."""
    _check_team(team)
    barrier_all()
    get(dest, source, nelems, pe_root)
    barrier_all()


@operation(collective=True)
def reduce(team: Any, dest: Any, source: Any, nreduce: Any, operation: str) -> None:
    """Fills `dest` on every PE with the "sum", "prod", "min" or "max" of all `source`s, taken in PE order."""
    _check_team(team)
    fold, in_place = remote.choice("reduction", operation, _FOLDS), ranks().is_beside(source, dest)
    own, parts = _flat(dest), [_flat(source, pe) for pe in range(ranks().size)]
    wide = torch.float32 if own.is_floating_point() and own.element_size() < 4 else own.dtype

    def move(to: Any, at: Any) -> None:
        total = parts[0][at].to(wide)
        for part in parts[1:]:
            total = fold(total, part[at].to(wide))
        if in_place:
            barrier_all()
        own[to] = total

    barrier_all()
    _in_chunks(nreduce, [(own, 0), (parts[0], 0)], move)
    barrier_all()


def _overlap(a: Any, b: Any) -> bool:
    spans = _flat(a).span, _flat(b).span
    return max(span.start for span in spans) < min(span.stop for span in spans)
