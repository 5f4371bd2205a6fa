"""A tensor that host code makes is on the kernel's device, unless it says otherwise."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable

import torch

from .source import Source

_PLAIN = (int, float, bool, str, type(None))
_ON_DEFAULT_DEVICE = (
    *(torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.eye, torch.tensor),
    *(torch.arange, torch.linspace, torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
)


def lacks_device(source: Source, call: ast.Call) -> bool:
    """Whether `call` makes a tensor, and has no keyword that says or implies where."""
    places = ("device", "out", "generator", "pin_memory", None)
    return source.calls(call, *_ON_DEFAULT_DEVICE) and all(each.arg not in places for each in call.keywords)


def device_of(*arguments: object, depth: int = 3) -> torch.device | None:
    """That of the first tensor on an accelerator: one on the CPU may hold only sizes for the host."""
    for each in arguments:
        if isinstance(each, torch.Tensor):
            if not each.is_cpu:
                return each.device
        elif type(each) not in _PLAIN and depth and (device := device_of(*_members(each), depth=depth - 1)):
            return device
    return None


def _members(value: object) -> Iterable[object]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()
