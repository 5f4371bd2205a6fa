"""Names that may or may not be one object, as run time decides.

After `best = a if c else b`, Python has `best` be `a` or `b` itself. The trace has a copy. That is the same
until one of them is updated in place, and then the others can no longer be told.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from .. import exc
from .context import current
from .structure import children, parts

REMEDY = "Assign a new value in place of the update, or give one of the names a copy."


def named() -> set[int]:
    """The identities of all that device code's variables hold, in the running helper and its callers."""
    context, found = current(), set[int]()
    frame = context.user_frame(sys._getframe(1))
    while frame:
        found.update(map(id, parts(list(frame.f_locals.values()))))
        frame = None if frame.f_code.co_name == "<module>" else context.user_frame(frame.f_back)
    return found


class Copy(NamedTuple):
    """A container that a merge has made, and one that it may stand for, with the entries that each had."""

    pair: tuple[Any, Any]
    entries: tuple[list[Any], list[Any]]
    location: exc.Location | None

    @classmethod
    def of(cls, copy: Any, origin: Any) -> Copy:
        return cls((copy, origin), (_entries(copy), _entries(origin)), current().location)

    def has_changed(self) -> bool:
        now = map(_entries, self.pair)
        return any([*map(id, new)] != [*map(id, old)] for new, old in zip(now, self.entries, strict=True))


def _entries(container: Any) -> list[Any]:
    return list((children(container) or {}).values())


def note_copy(copy: Any, origin: Any) -> None:
    copies, names = current().copies, named()
    origins = [origin, *(each.pair[1] for each in copies if each.pair[0] is origin)]
    copies += [Copy.of(copy, each) for each in origins if id(each) in names]


def check_containers() -> None:
    """Refuses a change to either side of a copy, while both have names."""
    copies = current().copies
    for copy in [each for each in copies if each.has_changed()]:
        copies[:] = [each for each in copies if each is not copy]
        if named().issuperset(map(id, copy.pair)):
            kind = type(copy.pair[1]).__name__
            cause = f"run time decides here whether two names are one {kind}, which is later updated in place"
            raise exc.NotAllowedOnDevice(cause, REMEDY, copy.location)
