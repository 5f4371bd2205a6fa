"""Host code makes a fragment at every call, so the constructors only store their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class ConfigSpecFragment:
    """The values that one tunable may take."""

    __slots__ = ()

    def values(self) -> Sequence[Any]:
        raise NotImplementedError

    def default(self) -> Any:
        return self.values()[0]


class IntegerFragment(ConfigSpecFragment):
    """The integers from `low` to `high`, both included."""

    __slots__ = ("default_val", "high", "low")

    def __init__(self, low: int, high: int, default_val: int | None = None) -> None:
        self.low, self.high, self.default_val = low, high, default_val

    def values(self) -> Sequence[int]:
        return range(self.low, self.high + 1)

    def default(self) -> int:
        return self.values()[0] if self.default_val is None else self.default_val


class PowerOfTwoFragment(IntegerFragment):
    """The powers of two from `low` to `high`, both included."""

    __slots__ = ()

    def values(self) -> Sequence[int]:
        return [1 << power for power in range(self.high.bit_length()) if 1 << power >= self.low]


class EnumFragment(ConfigSpecFragment):
    """One of `choices`; the first is the default."""

    __slots__ = ("choices",)

    def __init__(self, choices: Sequence[Any]) -> None:
        self.choices = choices

    def values(self) -> Sequence[Any]:
        return self.choices


class BooleanFragment(ConfigSpecFragment):
    __slots__ = ()

    def values(self) -> Sequence[bool]:
        return (False, True)
