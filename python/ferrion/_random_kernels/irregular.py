"""Kernels with loaded bounds, windows, packed weights, contended atomics and sparse rows."""

from __future__ import annotations

import torch
from torch import bfloat16, float16, float32, int8, int32, int64, uint8

from .accesses import as_list
from .products import Products
from .scope import WIDE, Axes, Axis, Var, require, shape_text, subscript, union


class Irregular(Products):
    def root_headers(self) -> list[str]:
        """Half of the kernels are groups, each with rows of its own."""
        if self.chance(0.5):
            return super().root_headers()
        group = Axis(self.name("g"), "scalar", self.randint(1, 4), "")
        rows, columns = self.new_tile(self.length(200)), self.new_tile(self.length(48))
        self.roots, self.is_batched = [group, rows, columns], False
        first, last = (self.loaded_count(most, [group.name], [4]) for most in (rows.extent // 3, rows.extent))
        headers = [
            f"for {rows.name} in hl.tile({first}, {last}):",
            f"for {columns.name} in hl.tile({self.size(columns.extent)}):",
        ]
        guard = [f"if {self.loaded_count(3, [group.name], [4])} > 0:"] * self.chance(0.3)
        return [f"for {group.name} in hl.grid({self.size(group.extent)}):", *guard, *self.shuffled(headers)]

    def result_axes(self) -> tuple[Axis, ...]:
        rows = self.pick(self.tiles(self.roots))
        return union(
            [rows, self.pick([axis for axis in self.tiles(self.roots) if axis != rows] or self.slices)]
        )

    def zeros(self, axes: Axes, bound: float, dtype: torch.dtype = float32) -> Var:
        return self.define(
            Var(f"hl.zeros({shape_text(axes)}, dtype={dtype})", tuple(axes), dtype, bound), visible=False
        )

    def window_product(self) -> None:
        """A convolution: each tap shifts the rows, and masks some of them."""
        (rows, columns), taps, dtype = (
            self.result_axes(),
            self.randint(2, 4),
            self.choice([float16, bfloat16]),
        )
        inner, tap = self.new_tile(self.length(100)), Axis(self.name("i"), "scalar", taps, "")
        acc, period = self.zeros((rows, columns), 16 * taps * inner.extent), self.choice([3, 7, 1000])
        parts = [(f"{rows.lanes} + {tap.name}", rows.extent + taps, rows), (inner.name, inner.extent, inner)]
        indices, shape, axes = zip(*self.shuffled(parts), strict=True)
        mask = Var(f"(({rows.lanes} + {tap.name}) % {period} > 0)", (rows,), int32, 1).along(axes)
        text = f"hl.load({self.tensor(dtype, shape, read_only=True).name}, [{', '.join(indices)}], {mask})"
        with (
            self.block(f"for {tap.name} in hl.grid({taps}):", tap),
            self.block(f"for {inner.name} in hl.tile({self.size(inner.extent)}):", inner),
        ):
            weights = self.load(self.shuffled([inner, columns]), dtype).along((inner, columns))
            patch = Var(text, axes, dtype, 4).along((rows, inner))
            self.emit(f"{acc.text} = hl.dot({patch}, {weights}, acc={acc.text})")
        self.vars.append(acc)

    def packed_product(self) -> None:
        """One operand is made of a few bits of integers, and perhaps scaled."""
        axes, dtype, inner = (
            self.result_axes(),
            self.choice([float16, bfloat16]),
            self.new_tile(self.length(200)),
        )
        acc, side = self.zeros(axes, 4 * 4 * 128 * inner.extent), self.choice(axes)
        kind, low, high = self.choice([(uint8, 0, 255), (int8, -128, 127), (int32, -70_000, 70_000)])
        forms = ["({} & 15)", "(({} >> 4) & 15)", "(({} >> 2) & 3)"] + ["(({} << 4) >> 4)", "{}"] * (
            kind == int8
        )
        with self.block(f"for {inner.name} in hl.tile({self.size(inner.extent)}):", inner):
            stored = self.shuffled([side, inner])
            indices, shape = self.indices(stored, distinct=False)
            bits = subscript(self.tensor(kind, shape, read_only=True, low=low, high=high).name, indices)
            form = self.choice(forms)
            text = f"{form.format(bits)}.to({dtype})"
            text = f"({text} - 8)" if form != "{}" and self.chance(0.5) else text
            if self.chance(0.7):
                scales = self.load(self.choice([(side,), (inner,)]), dtype)
                text = f"({text} * {scales.along(stored)})"
            operands = [
                Var(text, stored, dtype, 0),
                self.load(self.shuffled([axes[side == axes[0]], inner]), dtype),
            ]
            lhs, rhs = operands[:: 1 if side == axes[0] else -1]
            left, right = lhs.along((axes[0], inner)), rhs.along((inner, axes[1]))
            self.emit(f"{acc.text} = hl.dot({left}, {right}, acc={acc.text})")
        self.vars.append(acc)

    def added_product(self) -> None:
        """Each turn adds a dot to memory, as attention's backward does."""
        require(self.may_write)
        inner, columns = self.pick(self.tiles(self.roots)), self.choice(self.slices)
        require(len(self.tiles()) == 1)
        rows, dtype = self.new_tile(self.length(200)), self.choice([float16, bfloat16])
        held = self.load(union([inner, columns]), dtype).text
        with self.block(f"for {rows.name} in hl.tile({self.size(rows.extent)}):", rows):
            lhs = self.load(self.shuffled(union([rows, inner])), dtype).along((rows, inner))
            indices, shape = self.indices((rows, columns), distinct=True)
            target = f"{self.tensor(float32, shape).name}, {as_list(indices)}"
            self.emit(f"hl.atomic_add({target}, hl.dot({lhs}, {held}))")

    def histogram(self) -> None:
        axes, bins = union(self.tiles()), self.choice([1, 2, 5, 16, 100])
        dtype, how = self.choice(WIDE), self.choice(["add", "add", "add", "max", "min"])
        index = self.load(axes, self.choice([int32, int64])).text
        value = self.choice([self.load(axes, dtype).text, f"hl.full({shape_text(axes)}, 3, dtype={dtype})"])
        self.emit(f"hl.atomic_{how}({self.tensor(dtype, [bins]).name}, [({index} * 7) % {bins}], {value})")

    def sparse_row(self) -> None:
        count, rows, axes = (
            self.choice([3, 40, 70]),
            self.extent(50),
            self.choice([(), tuple(self.tiles()[-1:])]),
        )
        turn, dtype = Axis(self.name("i"), "scalar", count, ""), self.choice([float32, int32])
        total = self.zeros(axes, 16 * count, dtype)
        columns = self.tensor(int32, [count], read_only=True, low=0, high=rows - 1).name
        table = self.tensor(dtype, [rows, *(axis.extent for axis in axes)], read_only=True).name
        picked = subscript(table, [f"{columns}[{turn.name}]", *(axis.name for axis in axes)])
        term = f"{self.tensor(dtype, [count], read_only=True).name}[{turn.name}] * {picked}"
        bounds = f"{self.loaded_count(count // 4)}, {self.loaded_count(count)}{self.choice(['', '', ', 3'])}"
        with self.block(f"for {turn.name} in hl.grid({bounds}):", turn):
            self.emit(
                f"{total.text} = "
                + self.choice(["{} + {}", "torch.maximum({}, {})"]).format(total.text, term)
            )
        self.vars.append(total)

    def body(self) -> None:
        self.add_slices(self.choices([16, 32, 64, 64, 64, 128], k=2))
        products = [self.product_loop, self.window_product, self.packed_product, self.added_product]
        while not self.attempt(self.choice([*products, *products, self.histogram, self.sparse_row])):
            pass
        self.statements(self.choice([0, 0, 0, 1, 2]))
