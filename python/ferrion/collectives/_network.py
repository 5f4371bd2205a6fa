"""Moves data through `torch.distributed`, for groups that span nodes.

It only moves bytes. The sums are left to the kernels that a group within one node uses, so they round alike.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._ranks.group import Group


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def to_owners(group: Group, x: torch.Tensor, share: int) -> torch.Tensor:
    """This rank's `share` of the rows of each rank's `x`, with zeros where those end."""
    inbox = x.new_empty((group.size, share, *x.shape[1:]))
    sent = _bytes(x)
    if missing := inbox.nbytes - x.nbytes:
        sent = torch.cat([sent, sent.new_zeros(missing)])
    dist.all_to_all_single(_bytes(inbox), sent, group=group.process_group)
    return inbox


def from_all(group: Group, x: torch.Tensor) -> torch.Tensor:
    """Every rank's `x`, stacked."""
    whole = x.new_empty((group.size, *x.shape))
    dist.all_gather_into_tensor(_bytes(whole), _bytes(x), group=group.process_group)
    return whole
