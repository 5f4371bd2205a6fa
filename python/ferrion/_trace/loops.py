"""What a `for` statement can loop over. The tracer recognises these functions and never calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import exc
from .context import is_building


def tile(begin_or_end: Any, end_or_none: Any = None, /, block_size: Any = None) -> Iterator[Any]:
    """Cuts a range into tiles; with sequences, a tuple of tiles over the product of the ranges.

    A block size that is not given, or is `None`, is tuned.
    """
    raise _not_in_for("tile")


def grid(begin_or_end: Any, end_or_none: Any = None, /, step: Any = None) -> Iterator[Any]:
    """Walks a range by scalar indices; with sequences, a tuple of indices over the product."""
    raise _not_in_for("grid")


def jagged_tile(parent: Any) -> Iterator[Any]:
    """An inner tile loop in which each row has its own length, given by the block `parent`."""
    raise _not_in_for("jagged_tile")


def static_range(begin_or_end: int, end_or_none: int | None = None, /, step: int = 1) -> range:
    """A range of constants. A loop over it is unrolled."""
    return range(0, begin_or_end, step) if end_or_none is None else range(begin_or_end, end_or_none, step)


def _not_in_for(name: str) -> exc.Base:
    if is_building():
        return exc.LoopFunctionNotInFor(
            f"`hl.{name}` is called outside a `for` statement, or in a helper that runs as plain Python",
            f"Write `for ... in hl.{name}(...)`. A helper needs its source for that, and cannot use `yield`, "
            "`nonlocal`, `:=`, `super` or `finally`.",
        )
    return exc.NotInsideKernel(f"`hl.{name}` is called outside a kernel")
