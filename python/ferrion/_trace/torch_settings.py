"""PyTorch's global settings, as one trace sees them. A launch reads only those that made a difference."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._guards import Guard, Trace, follow, path_to
from .dtypes import ir_dtype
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
        self._dtype = _reading(torch.get_default_dtype)
        self._deterministic = _reading(torch._C._get_deterministic_algorithms)
        self._only_warns = _reading(torch._C._get_deterministic_algorithms_warn_only)

    @property
    def dot_precision(self) -> str:
        return self._options.dot_precision or ("tf32" if self._matmul.expected == "tf32" else "ieee")

    def apply_to(self, builder: _native.Builder) -> None:
        must_repeat = bool(self._deterministic.expected and not self._only_warns.expected)
        builder.follow_pytorch(ir_dtype(self._dtype.expected), must_repeat)

    def guarded(self, trace: Trace, builder: _native.Builder) -> Trace:
        guards = [self._dtype] if builder.read_default_float() else []
        if self._options.dot_precision is None and _native.has_float32_product(trace.kernel):
            guards.append(self._matmul)
        if (error := trace.kernel.nondeterminism) is not None:
            guards.append(self._deterministic)
            if self._deterministic.expected:
                guards.append(self._only_warns)
                if self._only_warns.expected:
                    warnings.warn(str(error), stacklevel=1)
                elif not trace.kernel.checks_collisions:
                    raise error
        return dataclasses.replace(trace, guards=(*trace.guards, *guards))
