"""Kernels in PyTorch's graphs: a call under `torch.compile` or `torch.export` becomes one custom operator.

The operator makes an ordinary eager call, so results, tuning and caching are the same in and out of a graph.
"""

from __future__ import annotations

import gc
from typing import Any

import torch

from .. import _native
from .._journal import find
from .operators import record_call
from .packing import Leaves, pack
from .tokens import register

__all__ = ["call_if_tracing", "register", "show_to_dynamo"]


def call_if_tracing(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a call that has tensors without memory. `NotImplemented` unless a tracer made them."""
    from torch._subclasses.fake_tensor import is_fake

    if not any(map(is_fake, find(torch.Tensor, [args, kwargs]))):
        return NotImplemented
    leaves = Leaves()
    return record_call(token, pack((args, kwargs), leaves), leaves.tensors, leaves.numbers)


def show_to_dynamo(kernel_class: type) -> None:
    """Gives the class a `__call__` in Python, for Dynamo to trace, and keeps the native one for eager calls.

    Assigning the attribute would replace the type's call slot too, and slow every call down.
    """

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Not before, since it imports Dynamo, which takes seconds.
            from .dynamo import call

            return call(self._token, args, kwargs)
        return _native.Dispatcher.__call__(self, *args, **kwargs)

    (namespace,) = gc.get_referents(vars(kernel_class))
    namespace["__call__"] = __call__
    # Any assignment clears the interpreter's cache of the class's attributes.
    kernel_class.__doc__ = kernel_class.__doc__
