"""Chooses how a collective moves its data. All ranks choose alike, since they have the same facts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .. import exc
from .._ranks.exchange import can_allocate
from .._ranks.group import Group

BACKEND = "backend"
"""Through the process group: NCCL or Gloo."""
SUMS = ("one_shot", "two_shot", "multimem", BACKEND)
SHARDS = ("one_shot", BACKEND)


def check_algorithm(algorithm: str, known: Sequence[str]) -> None:
    if algorithm != "auto" and algorithm not in known:
        raise exc.InvalidAPIUsage(
            f"there is no algorithm {algorithm!r}", f"Give one of {', '.join(map(repr, ('auto', *known)))}."
        )


def is_mapped(group: Group, device: torch.device, workspace: torch.Tensor | None) -> bool:
    """Whether kernels can work in the other ranks' memory."""
    if group.topology(device).obstacle:
        return False
    return workspace is not None or device.type == "cpu" or can_allocate(device, group)


def choose(
    group: Group, name: str, x: torch.Tensor, workspace: torch.Tensor | None, algorithm: str = "auto"
) -> str:
    """The algorithm of the collective `name` for `x`: the caller's, the measured one, or a rule's."""
    if not is_mapped(group, x.device, workspace):
        return BACKEND
    if algorithm != "auto":
        return algorithm
    known, size = SUMS if name == "all_reduce" else SHARDS, x.nbytes
    if measured := group.topology(x.device).findings.fastest.get(name):
        _, fastest = min(measured, key=lambda row: abs(math.log(max(row[0], 1) / max(size, 1))))
        if fastest in known:
            return fastest
    # The limits of vLLM's custom all-reduce.
    is_small = group.size <= 2 or size < (512 << 10 if group.size <= 4 else 256 << 10)
    return "one_shot" if is_small or known is SHARDS else "two_shot"
