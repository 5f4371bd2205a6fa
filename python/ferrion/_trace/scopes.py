"""One run of a root loop's body or of a helper: its variables, and how far it is still going.

A `continue`, `break` or `return` that is decided at run time does not jump. It clears flags, which branches
merge and loops carry, and the statements after it stand in a branch on them.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from types import FunctionType
from typing import Any, NamedTuple

from .root import MISSING


class Going(NamedTuple):
    """Whether the turn, the innermost loop and the call go on. Each is a bool or a scalar, and implies the
    later ones.
    """

    turn: Any = True
    loop: Any = True
    call: Any = True

    def after_jump(self) -> Going:
        """What is known where `turn` is false."""
        return Going(*(False if flag is self.turn else flag for flag in self))


class Scope:
    def __init__(self, variables: MutableMapping[str, Any], depth: int, helper: str | None = None) -> None:
        self.variables = variables
        self.depth = depth
        """How many loops and branches were open in the builder when it began."""
        self.helper = helper
        """The function's name."""
        self.going = Going()
        self.result = MISSING
        """What has been returned, wherever `going.call` is false."""


class Cells(MutableMapping[str, Any]):
    """The variables that a function captures. Its globals can be read too."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._globals = function.__globals__

    def __getitem__(self, name: str) -> Any:
        if name not in self._cells:
            return self._globals[name]
        try:
            return self._cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
