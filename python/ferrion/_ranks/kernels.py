"""The kernel behind a handle's `barrier`, `put_signal` and `wait_signal`."""

from __future__ import annotations

import torch

from .. import language as hl
from .._kernel import kernel
from .._trace.remote import _signal_on_channel


@kernel(config={}, static_shapes=True)
def signal(pad: torch.Tensor, action: hl.constexpr, peer: int, channel: int, token: int) -> None:
    for _ in hl.grid(1):
        _signal_on_channel(pad, action, peer, channel, token)
