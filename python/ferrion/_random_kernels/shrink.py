"""Makes a failing case smaller, for as long as it fails in the same way."""

from __future__ import annotations

import contextlib
import copy
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .case import GUARD, Case, Line, contiguous_strides, render
from .check import Failure, check, expectation
from .gradients import Uncompared


def places(lines: list[Line]) -> Iterator[tuple[list[Line], Line]]:
    """Each line with the list that holds it, the last first."""
    for line in reversed(lines):
        yield lines, line
        yield from places(line.body)


def drop_dead_lines(case: Case) -> None:
    for lines, line in list(places(case.lines)):
        assigned = re.fullmatch(r"(\w+) = (?!hl\.atomic).*", line.text)
        if assigned and not re.search(
            rf"^(?! *{assigned[1]} =).*\b{assigned[1]}\b", render(case.lines), re.MULTILINE
        ):
            lines[:] = [other for other in lines if other is not line]


def tuned_names(case: Case) -> list[str]:
    """What each entry of `block_sizes` belongs to."""
    pattern = r"(\w+) = hl\.register_block_size|for (.*) in hl\.(?:jagged_)?tile\((?!.*block_size)"
    return [name for match in re.findall(pattern, case.source()) for name in "".join(match).split(", ")]


def refit(config: Any, old: Case, new: Case) -> Any:
    """Drops the block sizes of loops that are gone."""
    names = tuned_names(old)
    if not isinstance(config, dict) or len(config.get("block_sizes", [])) != len(names):
        return config
    return config | {"block_sizes": [config["block_sizes"][names.index(name)] for name in tuned_names(new)]}


class Shrinker:
    def __init__(self, case: Case, failure: Failure, seconds: float) -> None:
        self.case, self.failure, self.deadline = case, failure, time.monotonic() + seconds

    def attempt(self, case: Case, config: Any) -> bool:
        with contextlib.suppress(Uncompared):
            return self.keep_if_it_fails(case, config)
        return False

    def keep_if_it_fails(self, case: Case, config: Any) -> bool:
        if time.monotonic() > self.deadline:
            return False
        try:
            expected = expectation(case)
        except Exception:
            return False
        config, engine = refit(config, self.case, case), self.failure.engine
        failure = check(case, engine, expected, config)
        if not failure or failure.kind != self.failure.kind:
            return False
        # Without some line, the result may come to depend on the block sizes.
        if engine != "interpreter" and check(
            case,
            "interpreter",
            expected,
            {"block_sizes": config.get("block_sizes")} if isinstance(config, dict) else None,
        ):
            return False
        self.case, self.failure = case, failure
        return True

    def edit(self, text: str, replacement: str | None) -> bool:
        """Replaces the line that has `text`, or removes it with its body."""
        case = copy.deepcopy(self.case)
        for lines, line in places(case.lines):
            if line.text == text:
                if replacement:
                    line.text, line.simpler = replacement, []
                else:
                    lines[:] = [other for other in lines if other is not line]
                drop_dead_lines(case)
                return self.attempt(case, self.failure.config)
        return False

    def shrink_lines(self) -> int:
        lines = [line for _, line in places(self.case.lines)]
        # A `while` loop needs its counter.
        edits: list[tuple[str, str | None]] = [
            (line.text, None) for line in lines if not re.match(r"c\d+ = ", line.text)
        ]
        edits += [(line.text, simpler) for line in lines for simpler in line.simpler]
        return sum(self.edit(*edit) for edit in edits)

    def fields(self) -> dict[str, object]:
        """Those of the config that fails."""
        return self.failure.config if isinstance(self.failure.config, dict) else {}

    def shrink_the_rest(self) -> None:
        self.attempt(self.case, None)
        for key in set(self.fields()) - {"block_sizes"}:
            self.attempt(self.case, {name: value for name, value in self.fields().items() if name != key})
        self.attempt(replace(self.case, settings={"static_shapes": True}), self.failure.config)
        shared = {spec.storage_of for spec in self.case.tensors}
        for spec in self.case.used()[0]:
            plain = replace(spec, strides=contiguous_strides(spec.shape), offset=GUARD)
            if plain != spec and not spec.storage_of and spec.name not in shared:
                tensors = [plain if other.name == spec.name else other for other in self.case.tensors]
                self.attempt(replace(self.case, tensors=tensors), self.failure.config)


def shrink(case: Case, failure: Failure, seconds: float) -> tuple[Case, Failure]:
    shrinker = Shrinker(case, failure, seconds)
    while shrinker.shrink_lines():
        pass
    shrinker.shrink_the_rest()
    return shrinker.case, shrinker.failure
