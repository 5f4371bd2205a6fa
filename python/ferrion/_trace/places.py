"""Where a host value was found, and what its stand-in may ask of the trace."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from .._guards import Path, Step, Test, path_to
from .root import OUTER, Origin


class Place(NamedTuple):
    path: Path
    name: str
    origin: Origin
    is_bound: bool = False

    @classmethod
    def of(cls, value: object, name: str) -> Place:
        """The place of an object that stays the same, such as a class or a module."""
        return cls(path_to(value), name, frozenset([OUTER]))

    def step(self, *steps: Step, name: str | None = None, origin: Origin | None = None) -> Place:
        kind, key = steps[-1]
        if name is None:
            name = f"{self.name}_{key}" if kind in ("item", "attr") else self.name
        return Place((*self.path, *steps), name, self.origin if origin is None else origin, self.is_bound)


class Finder(Protocol):
    """Each method guards what it tells."""

    builtins: dict[str, Any]
    helper_code: Callable[[FunctionType], CodeType]

    def guard(self, path: Path, test: Test, expected: object) -> None: ...

    def stand_in(self, place: Place, value: Any) -> Any: ...

    def value_at(self, place: Place) -> Any:
        """The host's own value at a place that has a stand-in."""

    def take(self, place: Place, step: Step, *, origin: Origin | None = None) -> Any:
        """The stand-in for what `step` finds there. Raises as Python would if it finds nothing."""

    def ask(self, place: Place, question: Callable[[Any], Any]) -> Any:
        """The answer for the value there, compiled in."""

    def original(self, stand_in: Any) -> Any:
        """The host's value for a stand-in, which is then compiled in. `MISSING` if the host has none."""

    def class_of(self, kind: type) -> Any:
        """The stand-in for a class that a guard has fixed."""

    def identical(self, one: Any, other: Any) -> bool: ...
