"""Kernels that are built around dots large enough for the pipelined paths: wgmma, TMA, clusters, skewing."""

from __future__ import annotations

from torch import bfloat16, float16

from .expressions import DOT_DTYPES, sum_dtype
from .generator import Accumulator, Generator
from .scope import MAX_ELEMENTS, Axes, Axis, Var, elements, shape_text, union


class Products(Generator):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.aligned, self.pitched = self.chance(0.65), self.chance(0.7)
        self.is_batched = self.chance(0.15)
        """Whether a tile holds several matrices."""
        self.weights |= {self.product_loop: 6, self.elementwise: 30, self.masked: 5, self.touch_scratch: 1}

    def length(self, most: int) -> int:
        lengths = [16, 40, 64, 64, 96, 128, 128, 144, 192, 200, 256, 272, 384, 520]
        length = self.choice(
            [length for length in lengths if length <= min(most, 2 * self.longest)] or [most]
        )
        return max(1, length - (0 if self.aligned else self.randrange(4)))

    def root_kind(self) -> tuple[str, int]:
        if self.is_batched:
            return "tile", 3
        return self.choice(["tile"] * 4 + ["grid, tile"]), self.choice([1, 2, 2])

    def root_extent(self) -> int:
        if self.is_batched:
            return self.length([128, 96][len(self.roots) - 1]) if self.roots else self.randint(2, 3)
        return self.length(min(300, MAX_ELEMENTS // elements(self.tiles())))

    def some_axes(self, including: Axes = ()) -> tuple[Axis, ...]:
        return union(including, super().some_axes())[: max(2, len(including))]

    def product_loop(self) -> None:
        """One or two accumulators. With one tile for the result, a first dot may make their left operand."""
        batch, tiles = self.roots[: self.is_batched], self.tiles(self.roots)[self.is_batched :]
        rows = self.pick(tiles)
        columns = self.pick([axis for axis in tiles if axis != rows] or self.slices)
        inner = self.new_tile(self.length(96 if batch else 520))
        dtype = self.choice([float16, bfloat16, *DOT_DTYPES])
        axes, sums = union(batch, [rows, columns]), sum_dtype(dtype)
        start = Var(f"hl.zeros({shape_text(axes)}, dtype={sums})", axes, sums, 0)
        accumulators = [
            Accumulator(self.define(start, visible=False), "dot", len(self.loops), None)
            for _ in range(self.choice([1, 1, 1, 2]))
        ]
        size = self.size(inner.extent)
        bounds = self.choice(
            [size] * 6 + [f"{min(16, inner.extent)}, {size}", self.loaded_count(inner.extent)]
        )
        with self.block(f"for {inner.name} in hl.tile({bounds}):", inner):
            if columns.kind == "slice" and self.chance(0.7):
                text, bound = self.product((rows, inner), self.choice(self.slices), dtype)
                self.define(Var(text, (rows, inner), sums, bound))
            self.statements(self.choice([0, 0, 0, 1, 2]))
            for accumulator in accumulators:
                self.accumulate(accumulator, dtype)
        self.vars += [accumulator.var for accumulator in accumulators]

    def body(self) -> None:
        self.add_slices(self.choices([16, 32, 48, 64, 64, 64, 80, 96, 128, 128], k=2))
        while not self.attempt(self.choice([self.product_loop] * 3 + [self.attention, self.dot])):
            pass
        self.statements(self.choice([0, 0, 1, 2, 3]))
