"""Helpers, `break`, `continue`, `return` and `assert`.

No condition here depends on a tile. Only `continue` stands in a tile loop, since a jump out of it would leave
the work of its first tile alone.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from .accesses import Accesses
from .case import Line, render
from .scope import WIDE, Skip, State, Var, require

RESULT_BOUND = 64


class Jumps(Accesses):
    # The generator has these.
    states: list[State]
    accumulators: list[Any]
    attempt: Callable[..., bool]
    block: Callable[..., AbstractContextManager[None]]
    loaded_count: Callable[..., str]
    scalar_loop: Callable[..., None]
    tile_loop: Callable[..., None]
    branch: Callable[..., None]

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.result: Var | None = None
        self.outer_loops = 0
        """What the helper that is being written returns, and how many loops were open when it began."""

    def condition(self) -> str:
        scalar = self.scalar()
        conditions = [
            f"{scalar} % 2 == 0",
            f"{scalar} > 1 and {self.scalar()} < 4",
            f"{self.loaded_count(2)} > 0",
        ]
        with suppress(Skip):
            conditions += [f"{self.recent(lambda var: not var.axes and not var.error).text} > 0"] * 3
        return self.choice(conditions)

    def returned(self) -> str:
        assert self.result
        axes, dtype = self.result.axes, self.result.dtype
        return f"return {self.value_over(axes, whole=True).within(RESULT_BOUND).to(dtype).along(axes)}"

    def jump(self) -> None:
        loops = self.loops[self.outer_loops :]
        jumps: list[Callable[[], str]] = []
        if loops or not self.result:
            jumps.append(lambda: "continue")
        if loops and loops[-1].kind == "scalar":
            jumps += [lambda: "break"] * 2
        if self.result and not self.tiles(loops):
            jumps += [self.returned] * 3
        require(loops or self.result or self.chance(0.2))
        jump = self.choice(jumps)
        with self.nested(f"if {self.condition()}:"):
            self.emit(jump())

    def helper(self) -> None:
        """One that captures what it needs in device code, or one from host code that is given it."""
        require(not self.result)
        name, axes = self.name("h"), self.some_axes()
        result = Var(f"{name}()", axes, self.choice(WIDE), RESULT_BOUND * 1.25)
        try:
            with self.block(f"def {name}():"):
                self.result, self.outer_loops, self.states, self.accumulators = (
                    result,
                    len(self.loops),
                    [],
                    [],
                )
                for make in self.choices([self.scalar_loop, self.tile_loop, self.jump, self.branch], k=3):
                    self.attempt(make)
                last = self.returned()
        finally:
            self.result, self.outer_loops = None, 0
        (definition := self.lines[-1]).body.append(Line(last))
        if self.chance(0.5):
            words = set(re.findall(r"\w+", render(definition.body)))
            outer = [*(var.text for var in self.vars), *(axis.name for axis in self.roots + self.loops)]
            names = ", ".join(sorted(filter(str.isidentifier, words.intersection(outer))))
            definition.text, result = f"def {name}({names}):", result.but(f"{name}({names})")
            self.host_lines.append(self.lines.pop())
        self.define(result)

    def assertion(self) -> None:
        """It holds in the valid lanes, and often not in the others."""
        value = self.recent()
        holds = f"{value.text}.double().abs() <= {value.bound + value.error + 1}"
        if self.tiles(value.axes):
            axis = self.choice(self.tiles(value.axes))
            holds = f"{axis.lanes} < {axis.extent}"
        self.emit(f"assert ({holds})«.all()», 'a bound'")
