"""PyTorch's global settings, as one trace sees them. A launch reads only those that made a difference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._guards import Guard, Trace, follow, path_to
from .root import Options


def _reading(function: Callable[..., Any], *arguments: object) -> Guard:
    """What `function` gives now, and the guard that it still does."""
    path = (*path_to(function), ("call", (arguments, ())))
    return Guard(path, "equals", follow(path, None))


class TorchSettings:
    def __init__(self, options: Options) -> None:
        self._options = options
        # Every spelling of the setting ends up here, and reading it so runs no Python.
        self._matmul = _reading(torch._C._get_fp32_precision_getter, "cuda", "matmul")

    @property
    def dot_precision(self) -> str:
        return self._options.dot_precision or ("tf32" if self._matmul.expected == "tf32" else "ieee")

    def guarded(self, trace: Trace) -> Trace:
        guards = []
        if self._options.dot_precision is None and _native.has_float32_product(trace.kernel):
            guards.append(self._matmul)
        return dataclasses.replace(trace, guards=(*trace.guards, *guards))
