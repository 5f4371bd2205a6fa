"""Reduces a kernel's host code, for one call, to allocations, zero fills and launches."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .. import exc
from .._host import Program, Site
from .._journal import Journal, find, storage_of
from .._tuning.session import HostValues

_EMPTY = frozenset(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"])
_ZEROS = frozenset(["zeros", "zeros_like", "new_zeros", "zero_"])
_FILLS = {"full": 1, "full_like": 1, "fill_": 1, "new_full": 2}
"""Each with the position of its value."""
_METADATA = frozenset(
    [
        *("__get__", "__len__", "size", "stride", "dim", "ndimension", "numel", "nelement", "element_size"),
        *("is_contiguous", "is_floating_point", "is_complex", "get_device", "result_type", "promote_types"),
        *("device", "broadcast_shapes"),
    ]
)


class Zero(NamedTuple):
    tensor: torch.Tensor


class Launch(NamedTuple):
    root: int
    inputs: tuple[Any, ...]


class Recording(TorchFunctionMode):
    """One run of host code. It is the code's `call` too, and launches nothing."""

    def __init__(self, program: Program, config: HostValues, args: Sequence[Any]) -> None:
        super().__init__()
        self.steps: list[Zero | Launch] = []
        self.allocated: list[torch.Tensor] = []
        self._program, self._config = program, config
        journal = Journal(args)
        try:
            with journal.watching(), self:
                self.result = program.host(self, *args)
        finally:
            journal.restore()

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        self.steps.append(Launch(root, inputs))

    def block_size(self, site_id: int, *bounds: Any) -> int:
        return Site.register(site_id, *bounds).value(self._config.sizes[site_id])

    def tunable(self, name: str, _fragment: object) -> Any:
        return self._config.tunables[name]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = list(find(torch.Tensor, [args, kwargs]))
        fill = [*args[_FILLS[name] :], kwargs.get("fill_value")][0] if name in _FILLS else None
        zeroes = name in _ZEROS or repr(fill) in ("0", "0.0", "False")
        if "out" in kwargs or kwargs.get("inplace") or (_is_in_place(name) and not zeroes):
            raise self._refusal(name)
        result = func(*args, **kwargs)
        made = list(find(torch.Tensor, result))
        if zeroes or name in _EMPTY:
            self.allocated += [] if _is_in_place(name) else made
            self.steps += [Zero(result)] if zeroes else []
            if zeroes and not is_dense(result):
                raise self._refusal(f"{name} of a tensor with gaps")
        elif not (
            set(map(storage_of, made)) <= set(map(storage_of, operands)) if made else name in _METADATA
        ):
            raise self._refusal(name)
        return result

    def _refusal(self, operation: str) -> exc.Unsupported:
        frame = inspect.currentframe()
        while frame and frame.f_code is not self._program.host.__code__:
            frame = frame.f_back
        place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        return exc.Unsupported(
            f"an exported function cannot do `{operation}` in host code",
            "It can allocate, zero and view tensors. Move other work into a loop, or out of the kernel.",
            exc.Location(*place, 0, linecache.getline(*place).rstrip()),
        )


def _is_in_place(name: str) -> bool:
    is_operator = name.startswith("__i") and name not in ("__int__", "__index__", "__invert__", "__iter__")
    return (
        is_operator or name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    )


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
