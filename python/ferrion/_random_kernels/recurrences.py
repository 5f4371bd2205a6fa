"""Long loops in the root loop's own body whose carried values merge, so that `loop_parts` can split them."""

from __future__ import annotations

from typing import Any

import torch
from torch import float32, int64

from .accesses import Accesses
from .scope import Axes, Axis, Var, elements, require, shape_text, subscript
from .strays import whole


class Recurrences(Accesses):
    depth: int

    def recurrences(self) -> None:
        require(not self.depth)
        for _ in range(self.choice([1, 1, 2])):
            self.choice([self.scan_by_turns, self.scan_by_turns, self.running_argmax, self.log_sum_exp])()

    def along_loop(self, loop: Axis, axes: Axes, **facts: Any) -> str:
        """The subscript of a new tensor that has an element for each program and turn."""
        dims = [*(axis for axis in self.roots if axis.kind == "scalar"), loop, *axes]
        require(elements(dims) <= 100_000)
        tensor = self.tensor(float32, [axis.extent for axis in dims], **facts)
        return subscript(tensor.name, [axis.name if axis.kind == "scalar" else whole(axis) for axis in dims])

    def long_loop(self, kind: str) -> tuple[Axis, tuple[Axis, ...]]:
        axes = self.some_axes(self.tiles())
        return Axis(name := self.name(kind[0] * 2), kind, self.extent(70), name), axes

    def start(self, axes: Axes, value: object, dtype: torch.dtype = float32) -> str:
        self.emit(f"{(name := self.name('a'))} = hl.full({shape_text(axes)}, {value}, dtype={dtype})")
        return name

    def scan_by_turns(self) -> None:
        loop, axes = self.long_loop("scalar")
        state, term = self.start(axes, self.choice([0, 3])), self.along_loop(loop, axes)
        decay = self.along_loop(loop, axes, low=-1, high=1)
        step = self.choice(
            [f"{state} + {term}", f"torch.maximum({state}, {term})", f"{decay} * {state} + {term}"]
        )
        bounds = self.choice([self.size(loop.extent), f"{loop.extent - 1}, -1, -1"])
        with self.nested(f"for {loop.name} in range({bounds}):"):
            self.emit(f"{state} = {step}")
            if self.chance(0.7):
                self.emit(f"{self.along_loop(loop, axes)} = {state}")
        self.vars.append(Var(state, axes, float32, 4 * loop.extent + 3))

    def running_argmax(self) -> None:
        loop, axes = self.long_loop("scalar")
        best, position, value = self.start(axes, -9), self.start(axes, 0, int64), self.name("a")
        with self.nested(f"for {loop.name} in range({self.size(loop.extent)}):"):
            self.emit(f"{value} = {self.along_loop(loop, axes)}")
            self.emit(f"{position} = torch.where({value} > {best}, {loop.name}, {position})")
            self.emit(f"{best} = torch.maximum({best}, {value})")
        self.define(Var(f"{position} + {best}", axes, float32, loop.extent + 9))

    def log_sum_exp(self) -> None:
        loop, axes = self.long_loop("tile")
        peak, total = self.start(axes, "float('-inf')"), self.start(axes, 0)
        values, new = self.name("a"), self.name("a")
        with self.nested(f"for {loop.name} in hl.tile({self.size(loop.extent)}):"):
            self.emit(f"{values} = {self.along_loop(loop, axes)}")
            self.emit(f"{new} = torch.maximum({peak}, {values}.amax(0))")
            self.emit(
                f"{total} = {total} * torch.exp({peak} - {new}) + torch.exp({values} - {new}[None]).sum(0)"
            )
            self.emit(f"{peak} = {new}")
        self.define(Var(f"{peak} + torch.log({total})", axes, float32, 9, 1e-4))
