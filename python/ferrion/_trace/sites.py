"""The places where a kernel declares a block size, and the ints that stand for those on the host."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from .. import exc
from .._integers import example, next_power_of_2

MAX_BLOCK_SIZE = 1 << 20
MAX_LOOP_RANK = 16
"""Each loop or `register_block_size` call owns this many site numbers, one per possible dimension."""
SITES_PER_LOOP = 1 << 12
"""From one of the kernel's loops to the next. The numbers between are for the loops of helpers."""


class Site(NamedTuple):
    """One entry of a config's `block_sizes`."""

    id: int
    min: int
    max: int
    extent: int | None
    """The length of the tiled range, where it is known: a hint for choosing the size."""
    registered: bool = False

    @classmethod
    def register(cls, site_id: int, *bounds: Any) -> Site:
        """The site of `hl.register_block_size(*bounds)`."""
        try:
            low, high = (
                operator.index(example(each)) for each in ((1, *bounds) if len(bounds) == 1 else bounds)
            )
        except (TypeError, ValueError):
            raise exc.InvalidAPIUsage(
                "`hl.register_block_size` takes one int or two",
                "Pass the maximum, or the minimum and the maximum.",
            ) from None
        return cls(site_id, next_power_of_2(low), MAX_BLOCK_SIZE, max(high, 1), registered=True)

    def value(self, size: int) -> BlockSize:
        return BlockSize(size, self, 1, 1)


class BlockSize(int):
    """`numerator / denominator` times a site's block size. It stays one when it is scaled by an int."""

    site: Site
    form: tuple[int, int, int, int]
    """All that a trace depends on: the site's number and minimum, the numerator and the denominator."""

    def __new__(cls, value: int, site: Site, numerator: int, denominator: int) -> BlockSize:
        self = super().__new__(cls, value)
        self.site, self.form = site, (site.id, site.min, numerator, denominator)
        return self

    def __mul__(self, factor: int) -> int:
        if type(factor) is not int or factor <= 0:
            return int(self) * factor
        return BlockSize(int(self) * factor, self.site, self.form[2] * factor, self.form[3])

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> int:
        if type(divisor) is not int or divisor <= 0 or self % divisor:
            return int(self) // divisor
        return BlockSize(int(self) // divisor, self.site, self.form[2], self.form[3] * divisor)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)
