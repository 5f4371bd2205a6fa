"""The trace that is running on this thread, and the user's line within it."""

from __future__ import annotations

import contextlib
import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from .. import exc
from .._native import Builder
from .libraries import is_library_module

Position = tuple[int | None, ...]
"""The lines and the columns of an instruction. Before Python 3.11, its offset."""


@dataclass
class Context:
    builder: Builder
    device: torch.device
    adopt: Callable[[torch.Tensor], Any]
    """Gives the proxy of a real tensor."""
    seed: Any = None
    """Takes a generator or `None`, and gives the seed for one call of a random function."""
    eager: Any = None
    """In eager mode, the `Program` that is running."""
    detaches: bool = False
    """Whether a helper has turned gradients off."""
    skips_breakpoints: bool = False
    """Whether the eager mode will stop at them."""
    ranks: Any = None
    """The `ranks.Ranks` of a distributed kernel."""
    finder: Any = None
    """The trace's `places.Finder`."""
    namespace: dict[str, Any] = field(default_factory=dict)
    """The globals of the kernel's function."""
    location: exc.Location | None = None
    unread_updates: dict[int, tuple[object, exc.Location | None]] = field(default_factory=dict)
    """The loaded blocks that were updated in place and not read since, by identity."""
    copies: list[Any] = field(default_factory=list)
    """Each `aliases.Copy` that is still unchanged."""
    _place: tuple[CodeType, int] | None = None
    _libraries: dict[object, bool] = field(default_factory=dict)
    _positions: dict[int, tuple[CodeType, list[Position]]] = field(default_factory=dict)

    def start_afresh(self, builder: Builder) -> None:
        self.builder, self._place = builder, None

    def locate(self, frame: FrameType | None) -> None:
        """Points the builder at the innermost frame of the user's own code."""
        if (frame := self.user_frame(frame)) is None:
            return
        code = frame.f_code
        if self._place and self._place[0] is code and self._place[1] == frame.f_lasti:
            return
        self._place = code, frame.f_lasti
        line = frame.f_lineno or 0
        text = linecache.getline(code.co_filename, line).rstrip("\r\n")
        offset = self.position(frame)[2] or len(text) - len(text.lstrip())
        column = len(text.encode()[:offset].decode(errors="ignore"))
        self.location = exc.Location(code.co_filename.encode(errors="replace").decode(), line, column, text)
        self.builder.locate(*self.location)

    def _is_library(self, module: object) -> bool:
        if module not in self._libraries:
            self._libraries[module] = is_library_module(module)
        return self._libraries[module]

    def user_frame(self, frame: FrameType | None) -> FrameType | None:
        while frame and self._is_library(frame.f_globals.get("__name__")):
            frame = frame.f_back
        return frame

    def position(self, frame: FrameType) -> Position:
        code = frame.f_code
        if not hasattr(code, "co_positions"):
            return frame.f_lasti, None, None, None
        # Hashing a code object reads all of it, so the key is its identity.
        if id(code) not in self._positions:
            self._positions[id(code)] = code, list(code.co_positions())
        return self._positions[id(code)][1][frame.f_lasti // 2]


class _Running(threading.local):
    context: Context | None = None


running = _Running()


def is_building() -> bool:
    return running.context is not None


def current() -> Context:
    if running.context is None:
        raise exc.NotInsideKernel("this works only on the device, inside a loop of a kernel")
    return running.context


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Lets the host's own code, such as a property, run as it will at each launch."""
    before, running.context = running.context, None
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        running.context = before


def builder() -> Builder:
    """The current builder, located at the user's line."""
    context = current()
    context.locate(sys._getframe(1))
    return context.builder
