"""Blocks that are real tensors, and scalars that are real numbers.

To device code they behave as always. To anyone else, such as a debugger or whoever has kept one, they are the
plain values of their valid lanes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map

from .. import exc
from .._native import Value
from .._trace import registry
from .._trace.context import running
from .._trace.errors import NoSuchMethod
from .._trace.functions.spellings import data_dependent
from .._trace.values import Block, Scalar, TileLike, dispatch, flattened

_DEBUGGERS = ("bdb", "_pydevd", "pydevd")
_METADATA = ("__get__", "size", "stride", "dim", "numel")
_TENSOR_NAMES = frozenset(name for name in dir(torch.Tensor) if not name.startswith("_"))


def is_outside() -> bool:
    """Whether the code that runs is other than device code."""
    program = running.context and running.context.eager
    if not program:
        return True
    frame: FrameType | None = sys._getframe(1) if program.paused or sys.gettrace() else None
    while frame:
        if (frame, frame.f_lineno) == program.paused or frame.f_globals.get("__name__", "").startswith(
            _DEBUGGERS
        ):
            return True
        frame = None if frame.f_code is program.code else frame.f_back
    return False


def plain(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(plain, (value.start, value.stop, value.step)))
    return value.plain if isinstance(value, (RealBlock, RealScalar)) else value


def run_plain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function` as PyTorch has it."""
    program = running.context and running.context.eager
    with torch._C.DisableTorchFunction():
        given = flattened((args, tuple(kwargs.values())))
        has_host = any(isinstance(each, torch.Tensor) and not isinstance(each, Block) for each in given)
        if program and has_host and getattr(function, "__name__", "") not in _METADATA:
            program.copies.write_back()
        return function(*tree_map(plain, args), **tree_map(plain, kwargs))


def dispatch_eagerly(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Host tensors are real here, and a function that has no meaning on blocks still gives a plain result."""
    given, name = list(flattened((args, tuple(kwargs.values())))), getattr(function, "__name__", "")
    if not running.context or (is_outside() and not any(isinstance(each, TileLike) for each in given)):
        return run_plain(function, *args, **kwargs)
    adopt = running.context.adopt
    if name in ("__getitem__", "__setitem__"):
        return getattr(adopt(args[0]), name)(*map(adopt, args[1:]))
    implementation = registry.FUNCTIONS.get(function)
    is_on_host = not any(isinstance(each, (Block, TileLike)) for each in given) and any(
        isinstance(each, torch.Tensor) for each in given
    )
    if implementation is data_dependent or (
        is_on_host and not (name.startswith("new_") or name.endswith("_like"))
    ):
        return run_plain(function, *args, **kwargs)
    try:
        return dispatch(function, tuple(map(adopt, args)), {key: adopt(each) for key, each in kwargs.items()})
    except exc.TorchOpTracingError:
        if implementation:
            raise
    return run_plain(function, *args, **kwargs)


class _Real:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch_eagerly(function, args, kwargs or {})


class RealScalar(_Real, Scalar):
    plain: Any

    def _constant(self, use: str) -> Any:
        return self.plain


class RealBlock(_Real, Block, torch.Tensor):  # type: ignore[misc,override]
    __hash__ = object.__hash__
    lanes: torch.Tensor
    """The valid ones, on the CPU."""
    home: torch.device

    @property
    def plain(self) -> torch.Tensor:
        """Few blocks are ever looked at, and each copy to a GPU waits for it."""
        with torch._C.DisableTorchFunction():
            return self.lanes.to(self.home)

    def __getattribute__(self, name: str) -> Any:
        if name in _TENSOR_NAMES and (is_outside() or not hasattr(Block, name)):
            return RealBlock._of_tensor(self, name)
        return object.__getattribute__(self, name)

    def _of_tensor(self, name: str) -> Any:
        if not is_outside() and registry.method(name) is not data_dependent:
            try:
                return Block.__getattr__(self, name)
            except NoSuchMethod:
                pass
        with torch._C.DisableTorchFunction():
            return getattr(self.plain, name)

    def replace(self, value: Value) -> None:
        super().replace(value)
        self.lanes = getattr(Block(value, self.opaque), "lanes", self.lanes)


def _add_operator(kind: type, name: str, on_device: Callable[..., Any] | None) -> None:
    def operate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if on_device and not is_outside():
            return on_device(self, *args, **kwargs)
        method = getattr(torch.Tensor if kind is RealBlock else type(self.plain), name, None)
        return run_plain(method, self, *args, **kwargs) if method else NotImplemented

    setattr(kind, name, operate)


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul divmod".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg pos abs invert floor ceil trunc round getitem setitem len iter".split()  # noqa: SIM905
_PLAIN = "bool int float index repr format reduce_ex".split()  # noqa: SIM905

for _kind, _base in ((RealScalar, Scalar), (RealBlock, Block)):
    for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
        if _on_device := getattr(_base, f"__{_name}__", None):
            _add_operator(_kind, f"__{_name}__", _on_device)
    for _name in _PLAIN:
        _add_operator(_kind, f"__{_name}__", None)
for _name in ("__array__", "__deepcopy__", "__contains__"):
    _add_operator(RealBlock, _name, None)
for _name in _BINARY:
    # `a += b` means `a = a + b`.
    setattr(RealBlock, f"__i{_name}__", lambda *_: NotImplemented)
