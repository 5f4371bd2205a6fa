"""Updates in place. A block is a value: it shares nothing with its views, nor with the memory it came from.

Where PyTorch would let an update show through one of those, the kernel is refused and not run without it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import exc
from .._native import Value
from .context import current


class Updatable:
    """The part of a block that an update changes."""

    is_loaded = False
    write_back: Callable[[Any], None] | None = None
    """Stores it where it was loaded from, for a statement such as `x[t].add_(1)`."""
    _base: tuple[Updatable, Value] | None = None
    """The block that it is a view of, and the value which that had."""
    _has_updated_view = _is_unread = False

    def __init__(self, value: Value) -> None:
        self.held = value
        """Its value, for questions that an update has no bearing on."""

    @property
    def value(self) -> Value:
        if self._is_unread:
            self._is_unread = self.is_loaded = False
            del current().unread_updates[id(self)]
        if self._has_updated_view or any(base.held is not seen for base, seen in self._bases()):
            cause = "this block is a view of one that has been updated in place, or has such a view"
            raise exc.NotAllowedOnDevice(
                cause, "Write `v = v + 1` for `v.add_(1)`, and take views afterwards."
            )
        return self.held

    def state(self) -> object:
        """What changes with each update of it, or of a view of it."""
        return None if self._has_updated_view else self.held

    def _bases(self) -> list[tuple[Updatable, Value]]:
        bases, link = [], self._base
        while link:
            bases.append(link)
            link = link[0]._base
        return bases

    def set_base(self, base: Updatable | None) -> None:
        self._base = None if base is None else (base, base.held)

    def replace(self, value: Value) -> None:
        self.held, bases = value, [base for base, _ in self._bases()]
        for base in bases:
            base._has_updated_view = True
        if self.write_back:
            self.write_back(self)
        elif [self, *bases][-1].is_loaded:
            self._is_unread = True
            current().unread_updates[id(self)] = self, current().location


def check_updates_were_read() -> None:
    """An update of a loaded block that nothing reads was meant for the tensor."""
    for _, location in current().unread_updates.values():
        cause = "this updates a loaded block, which is then dropped, and not the tensor"
        raise exc.NotAllowedOnDevice(cause, "Store the result: `x[tile] = ...`.", location)
