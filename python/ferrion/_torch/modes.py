"""A compiled graph runs with autocast and gradients off, but host code must see what the caller had set."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Autocast = Sequence[Sequence[str]]
"""The device types on which it is enabled, each with its dtype."""

_DEVICE_TYPES = ("cpu", "cuda", "xpu")

_C: Any = torch._C
_AUTOGRAD_KEYS = [
    _C._parse_dispatch_key(name)
    for name in """AutogradFunctionality ADInplaceOrView FuncTorchDynamicLayerFrontMode FuncTorchGradWrapper
    FuncTorchBatched FuncTorchVmapMode FuncTorchDynamicLayerBackMode Conjugate Negative ZeroTensor""".split()  # noqa: SIM905
]


def current_autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return [[kind, str(torch.get_autocast_dtype(kind)).removeprefix("torch.")] for kind in enabled]


def autocast_as(state: Autocast) -> contextlib.AbstractContextManager[None]:
    if state or any(map(torch.is_autocast_enabled, _DEVICE_TYPES)):
        return _autocast_as({kind: vars(torch)[name] for kind, name in state})
    return contextlib.nullcontext()


@contextlib.contextmanager
def _autocast_as(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _DEVICE_TYPES:
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """A dispatch mode watches a graph's first run, and turns autograd and `torch.func` off."""
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield
