"""The functions of host code. The rewrite replaces their calls in a kernel, so most bodies here only
explain a misplaced one.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from .. import exc
from ..autotuner import ConfigSpecFragment
from .context import is_building

_T = TypeVar("_T")


class constexpr(NamedTuple):
    """As a parameter's annotation, or around an argument: compile the value in."""

    value: Any


def specialize(value: _T) -> _T:
    """Compiles an int, or a sequence of ints, in. The kernel is compiled again for each new value."""
    if is_building():
        raise exc.SpecializeOnDevice("`hl.specialize` is called in device code")
    return value


def register_block_size(min_or_max: int, max_or_none: int | None = None, /) -> int:
    """A tuned block size that host code can read, and that several loops and shapes can share."""
    raise _misplaced("register_block_size")


def register_tunable(name: str, fragment: ConfigSpecFragment) -> Any:
    """The config's value for `name`, which tuning chooses from `fragment`."""
    raise _misplaced("register_tunable")


def barrier() -> None:
    """Between two root loops: the second sees all that the first wrote. That also holds without it."""
    if is_building():
        raise exc.BarrierOnlyAllowedAtTopLevel("`hl.barrier` is called in device code")
    raise _misplaced("barrier")


def _misplaced(name: str) -> exc.Base:
    if is_building():
        return exc.NotAllowedOnDevice(f"`hl.{name}` is called in device code", "Call it before the loop.")
    return exc.NotInsideKernel(f"`hl.{name}` is called outside the body of a kernel")
