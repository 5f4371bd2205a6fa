"""Moves data through `torch.distributed`, for ranks that do not share memory.

NCCL and Gloo only move bytes, and Ferrion's kernels take the sums, so their order is fixed. Where the nodes
have equally many ranks, each node first sums within itself, and a rank talks only to its like on the other
nodes.

Those libraries hang or abort if ranks disagree, so the hosts compare their calls before each transfer.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import exc
from .._ranks.group import Group
from .._ranks.pytorch_memory import back_end
from . import _mapped
from ._choice import is_mapped


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def agree(group: Group, topic: str, *tensors: torch.Tensor) -> None:
    for control in group.controls.values():
        control.check()
    shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
    group.board.agree(topic, {"the shapes": shapes}, group.timeout)


def _start(
    group: Group, collective: Callable[..., Any], into: torch.Tensor, *arguments: Any
) -> Callable[[], None]:
    """Gives what waits for the transfer."""
    work = collective(_bytes(into), *arguments, group=group.process_group, async_op=True)

    def wait() -> None:
        try:
            # With a timeout NCCL would make the host wait. Its watchdog keeps the process group's deadline.
            work.wait() if into.is_cuda else work.wait(datetime.timedelta(seconds=max(group.timeout, 1e-3)))
        except RuntimeError as error:
            cause = f"a transfer of rank {group.rank} failed: {str(error).strip().splitlines()[0]}"
            group.board.failure = exc.RankError(cause, "Another rank has ended; see its output.")
            raise group.board.failure from error

    return wait


def swap(
    group: Group, x: torch.Tensor, to: Sequence[int], by: Sequence[int]
) -> tuple[torch.Tensor, Callable[[], None]]:
    """Sends `x[i]` to the rank `to[i]`. Gives what the ranks `by` send, and a wait for it. Both ascend."""
    inbox = x.new_empty((len(by), *x.shape[1:]))
    received, sent = ([x[0].nbytes * (rank in ranks) for rank in range(group.size)] for ranks in (by, to))
    return inbox, _start(group, dist.all_to_all_single, inbox, _bytes(x), received, sent)


def _node(group: Group, device: torch.device, workspace: torch.Tensor | None) -> Group | None:
    """This rank's node, if all nodes can work within themselves. Calls with a workspace may run on any
    stream, so they must stay out of the one that the node keeps.
    """
    if workspace is not None or not group.spans_nodes:
        return None
    if (key := ("works by nodes", device)) not in group.kept:
        is_even = {len(each) for each in group.nodes} == {len(group.nodes[0])} != {1}
        # PyTorch's other back ends need a process group of their own, or the whole world.
        is_able = is_even and back_end(device) in (None, "CUDA") and is_mapped(group.node(), device, None)
        group.kept[key] = all(group.board.exchange("to compare their nodes' links", is_able, group.timeout))
    return group.node() if group.kept[key] else None


def _columns(group: Group) -> list[list[int]]:
    """For each place in a node, the ranks that have it."""
    return [sorted(each) for each in zip(*group.nodes, strict=True)]


def to_owners(group: Group, x: torch.Tensor, share: int, workspace: torch.Tensor | None) -> torch.Tensor:
    """The terms of this rank's `share` of the rows of the sum of every rank's `x`, with zeros where those
    end: one from each rank, or a wide one from each node.
    """
    agree(group, "to scatter", x)
    padded = x.new_empty((group.size * share, *x.shape[1:])) if len(x) < group.size * share else x
    if padded is not x:
        padded[: len(x)] = x
        _bytes(padded)[x.nbytes :].zero_()
    terms, ranks = torch.unflatten(padded, 0, (group.size, share)), list(range(group.size))
    if node := _node(group, x.device, workspace):
        columns = _columns(group)
        by_place = torch.stack([terms[rank] for column in columns for rank in column])
        terms, ranks = (
            _mapped.scatter(node, by_place, len(group.nodes), _mapped.wide(x.dtype)),
            columns[node.rank],
        )
    inbox, wait = swap(group, terms, ranks, ranks)
    wait()
    return inbox


def from_all(group: Group, x: torch.Tensor, workspace: torch.Tensor | None) -> torch.Tensor:
    """Every rank's `x`, stacked."""
    agree(group, "to gather", x)
    if not (node := _node(group, x.device, workspace)):
        whole = x.new_empty((group.size, *x.shape))
        _start(group, dist.all_gather_into_tensor, whole, _bytes(x))()
        return whole
    columns = _columns(group)
    inbox, wait = swap(group, x.expand(len(group.nodes), *x.shape), columns[node.rank], columns[node.rank])
    wait()
    by_place, order = (
        _mapped.gather(node, inbox).flatten(0, 1),
        [rank for column in columns for rank in column],
    )
    return torch.stack([by_place[order.index(rank)] for rank in range(group.size)])
