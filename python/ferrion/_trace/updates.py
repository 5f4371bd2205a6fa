"""Updates in place. A block is a value: it shares nothing with its views, nor with the memory it came from.

Where PyTorch would let an update show through one of those, the kernel is refused and not run without it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import exc
from .._native import Value
from .aliases import REMEDY, named
from .context import current


class Updatable:
    """The part of a block that an update changes."""

    is_loaded = False
    write_back: Callable[[Any], None] | None = None
    """Stores it where it was loaded from, for a statement such as `x[t].add_(1)`."""
    _base: tuple[Updatable, Value] | None = None
    """The block that it is a view of, and the value which that had."""
    _origins: tuple[Updatable, ...] = ()
    _merges: tuple[Updatable, ...] = ()
    """The blocks that it is on some path, and those that are it on some path."""
    is_updated = _has_updated_view = _has_updated_twin = _is_unread = False

    def __init__(self, value: Value) -> None:
        self.held = value
        """Its value, for questions that an update has no bearing on."""

    @property
    def value(self) -> Value:
        if self._is_unread:
            self._is_unread = self.is_loaded = False
            del current().unread_updates[id(self)]
        if self._has_updated_twin or (
            self._base and any(base._has_updated_twin for base, _ in self._bases())
        ):
            cause = (
                "run time decides whether this block is one that has been updated in place under another name"
            )
            raise exc.NotAllowedOnDevice(cause, REMEDY)
        if self._has_updated_view or any(base.held is not seen for base, seen in self._bases()):
            cause = "this block is a view of one that has been updated in place, or has such a view"
            raise exc.NotAllowedOnDevice(
                cause, "Write `v = v + 1` for `v.add_(1)`, and take views afterwards."
            )
        return self.held

    def state(self) -> object:
        """What changes with each update of it, or of a view of it."""
        return None if self._has_updated_view or self._has_updated_twin else self.held

    def _bases(self) -> list[tuple[Updatable, Value]]:
        bases, link = [], self._base
        while link:
            bases.append(link)
            link = link[0]._base
        return bases

    def set_base(self, base: Updatable | None) -> None:
        self._base = None if base is None else (base, base.held)

    def may_be(self, origin: Updatable) -> None:
        for each in [origin, *(base for base, _ in origin._bases())]:
            self._origins += (each,)
            each._merges += (self,)

    def twins(self) -> list[Updatable]:
        """The other blocks that may share its lanes, as run time decides."""
        own = [self, *(base for base, _ in self._bases())]
        found = _reached(_reached(own, lambda it: it._origins), lambda it: it._merges)
        return found[len(own) :]

    def replace(self, value: Value) -> None:
        self.held, self.is_updated, bases = value, True, [base for base, _ in self._bases()]
        if twins := self.twins():
            names = named()
            for twin in twins:
                twin._has_updated_twin |= id(twin) in names
        for base in bases:
            base._has_updated_view = True
        if self.write_back:
            self.write_back(self)
        elif [self, *bases][-1].is_loaded:
            self._is_unread = True
            current().unread_updates[id(self)] = self, current().location


def _reached(start: list[Updatable], links: Callable[[Updatable], tuple[Updatable, ...]]) -> list[Updatable]:
    found, seen = list(start), set(map(id, start))
    for block in found:
        found += (each for each in links(block) if id(each) not in seen)
        seen.update(map(id, links(block)))
    return found


def check_updates_were_read() -> None:
    """An update of a loaded block that nothing reads was meant for the tensor."""
    for _, location in current().unread_updates.values():
        cause = "this updates a loaded block, which is then dropped, and not the tensor"
        raise exc.NotAllowedOnDevice(cause, "Store the result: `x[tile] = ...`.", location)
