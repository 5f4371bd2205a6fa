"""Loops, branches and jumps of device code. Rewritten code calls these methods; `_host/device_rewrite.py`
shows how.

Where a trace fails, another attempt is made with more left to Python: `learn_from` says what.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from .. import exc
from . import loops, openers
from .aliases import check_containers
from .constructs import Branch, Choice, Decided, Loop, Nesting, Unrolled, While, is_known_to_host
from .context import current
from .device_builtins import Text
from .errors import unbound_name
from .expressions import Expressions, Thunk, is_run_time
from .ranges import Ranges, grid_ranges, tile_ranges
from .root import MISSING, CallPath, Join, Lessons, Retrace
from .scopes import Cells, Going, Scope
from .sites import MAX_LOOP_RANK, SITES_PER_LOOP
from .tile import Tile
from .values import Block, Scalar, builder, constant, unwrap

MAX_UNROLLED = 1 << 13
"""Iterations of the unrolled loops that stand in one root loop."""

_SHORT_RANGE = 256
"""A `range` of constants up to this length is unrolled in a helper, and elsewhere if nothing else traces."""

_Literal = tuple[Any, ...]
"""The fields of a `Join`."""


class Control(Expressions):
    def __init__(self, code: CodeType, lessons: Lessons) -> None:
        self._code = code
        self._lessons = lessons
        self._nesting = Nesting(lessons)
        self._unrolled = self._last_site = 0
        self._could_settle_all = False

    def learn_from(self, error: Exception) -> bool:
        """Whether compiling a condition in, or unrolling a loop, may avoid `error` in another attempt."""
        regions = list(self._nesting.open)
        if ended := self._nesting.unbound_by.get(unbound_name(error) or ""):
            regions.append(ended)
        for region in reversed(regions):
            if region.can_settle and not isinstance(error, (exc.LimitExceeded, RecursionError)):
                self._lessons.settled.add(region.path)
                return True
        return False

    def settle_all(self) -> bool:
        """The last resort, for an error that shows only after the branch or the loop which caused it."""
        if not self._could_settle_all or self._lessons.settles_all:
            return False
        self._lessons.settles_all = True
        for learnt in (self._lessons.settled, self._lessons.rolled, self._lessons.exits):
            learnt.clear()
        return True

    def is_in_branch(self) -> bool:
        return any(isinstance(region, Choice) for region in self._nesting.open)

    def path(self) -> CallPath:
        """Where the user's code is, and from where that was called."""
        context, places = current(), []
        frame: FrameType | None = sys._getframe(1)
        while frame := context.user_frame(frame):
            places.append((frame.f_code.co_firstlineno, context.position(frame)))
            frame = None if frame.f_code is self._code else frame.f_back
        return tuple(places)

    def known(self, value: Any) -> Any:
        if not is_known_to_host(value):
            return value
        self._could_settle_all = True
        return constant(value) if self._lessons.settles_all else value

    # Simple statements

    def refuse(self, error: str, cause: str, remedy: str) -> NoReturn:
        raise getattr(exc, error)(cause, remedy)

    def require(self, condition: Any, text: str, message: Callable[[], object], is_plain: bool) -> None:
        """`assert`. A constant that is false fails the trace, unless only a branch at run time leads here.

        A `message` that `is_plain` can be made ahead of a failure. Otherwise that shows `text`.
        """
        if not is_run_time(condition):
            if condition:
                return
            if not self.is_in_branch():
                raise exc.AssertionFailed(_said(message(), format))
        with contextlib.suppress(AttributeError, TypeError, exc.Base):
            text = _said(message(), lambda _: "...") if is_plain else text
        builder().require(unwrap(condition) if is_run_time(condition) else False, text)

    def name(self, scope: Scope, *names: str) -> None:
        for name in names:
            value = scope.variables.get(name)
            value = value.block_size if isinstance(value, Tile) else value
            if isinstance(value, (Block, Scalar)):
                builder().name(value.value, name)

    # Helpers

    def enter(self, helper: str, variables: FunctionType) -> Scope:
        """`variables` is a function that captures all of the helper's."""
        return Scope(Cells(variables), len(self._nesting.open), helper)

    def leave(self, scope: Scope, result: Any) -> bool:
        """`return`. Says whether Python can make the jump itself."""
        check_containers()
        scope.going, scope.result = Going(False, False, False), result
        return len(self._nesting.open) == scope.depth

    # Branches

    def _decide(self, condition: Any) -> bool | None:
        """The truth of `condition`, or `None` if it is left to run time."""
        condition = self.known(condition)
        if is_run_time(condition) and not (
            is_known_to_host(condition) and self.path() in self._lessons.settled
        ):
            return None
        return bool(condition)

    def branch(self, scope: Scope, join: _Literal, condition: Any) -> Branch | Decided:
        if (taken := self._decide(condition)) is not None:
            return Decided(taken)
        return Branch(self._nesting, self.path(), condition, scope, Join(*join))

    def unless_jumped(self, scope: Scope, join: _Literal) -> Branch | Decided:
        branch = self.branch(scope, join, scope.going.turn)
        if isinstance(branch, Decided):
            scope.going, scope.result = (
                (Going(), MISSING) if branch.taken else (scope.going.after_jump(), scope.result)
            )
        return branch

    def choose(self, condition: Any, then: Thunk, otherwise: Thunk, sources: Sequence[Thunk] = ()) -> Any:
        if (taken := self._decide(condition)) is not None:
            return then() if taken else otherwise()
        return Choice(self._nesting, self.path(), condition).between(
            then, otherwise, sources or (then, otherwise)
        )

    # Loops

    def loop(self, scope: Scope, literal: _Literal, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`for ... in function(...)`."""
        join = Join(*literal)
        self._last_site = max(self._last_site, join.site)
        if function is loops.tile:
            return self._over(scope, join, tile_ranges(*args, **kwargs), self._site(scope, join))
        if function is loops.grid:
            return self._over(scope, join, grid_ranges(*args, **kwargs), None)
        if function is loops.jagged_tile:
            return self._jagged(scope, join, self._site(scope, join), *args, **kwargs)
        if function is range:
            return self._range(scope, join, *args, **kwargs)
        return self.unroll(scope, function(*args, **kwargs))

    def unroll(self, scope: Scope, items: Any) -> Unrolled:
        """A helper may loop as any Python function does."""
        return Unrolled(self._nesting, scope, items if scope.helper else self._counted(items))

    def _counted(self, items: Any) -> Iterator[Any]:
        if is_run_time(items) or isinstance(items, (Tile, dict, set)) or not isinstance(items, Iterable):
            raise exc.InvalidDeviceForLoop(f"device code cannot loop over a {type(items).__name__}")
        for item in items:
            self._unrolled += 1
            if self._unrolled > MAX_UNROLLED:
                cause = f"unrolled loops run more than {MAX_UNROLLED} times in all"
                raise exc.LimitExceeded(cause, "Use `range` or `hl.grid`, which are real loops.")
            yield item

    def _site(self, scope: Scope, join: Join) -> int:
        """A helper's loop has its own for each place that calls it, after that of the loop before."""
        if not scope.helper:
            return join.site
        sites, site = self._lessons.sites, self._last_site + MAX_LOOP_RANK
        while site in sites.values():
            site += MAX_LOOP_RANK
        if (site := sites.setdefault(self.path(), site)) % SITES_PER_LOOP == 0:
            most = SITES_PER_LOOP // MAX_LOOP_RANK - 1
            cause = f"helpers have over {most} tile loops between two loops of the kernel"
            raise exc.LimitExceeded(cause, "Call them from a loop.")
        self._last_site = max(self._last_site, site)
        return site

    def _range(self, scope: Scope, join: Join, *bounds: Any) -> Any:
        path, lessons = self.path(), self._lessons
        examples: list[Any] = [
            builder().example(each.value) if isinstance(each, Scalar) else each for each in bounds
        ]
        is_known = not any(each is None or is_run_time(each) for each in examples)
        turns = range(*examples) if is_known else None
        is_short = turns is not None and not any(map(is_run_time, bounds)) and not turns[_SHORT_RANGE:]
        can_settle = is_short or bool(scope.helper and turns is not None and not turns[MAX_UNROLLED:])
        if can_settle and path in lessons.settled:
            return self.unroll(scope, range(*bounds))
        if scope.helper and can_settle:
            self._could_settle_all = True
            if lessons.settles_all:
                return self.unroll(scope, range(*bounds))
            if is_short and path not in lessons.rolled:
                return Unrolled(
                    self._nesting, scope, range(*bounds), functools.partial(self._roll, path, True)
                )
        loop = self._over(scope, join, grid_ranges(*bounds), None)
        loop.can_settle = can_settle
        return loop

    def _roll(self, path: CallPath, can_settle: bool) -> None:
        self._lessons.rolled[path] = can_settle
        raise Retrace

    def _over(self, scope: Scope, join: Join, ranges: Ranges, site: int | None) -> Any:
        """A tile loop, or without `site` a grid loop."""
        if join.unpacks and not ranges.is_sequence:
            raise exc.FailedToUnpackTile("the loop has one dimension, but several names to unpack it into")
        if not self._nesting.open:
            return self._root(scope, join, ranges, site)
        if site is None and join.breaks and join.unpacks == ranges.is_sequence:
            # So that the loop carries its index out, for the code after a `break`.
            for name in set(join.targets).intersection(join.live).difference(scope.variables):
                scope.variables[name] = 0
        dims = [openers.inner(dim.loaded(), size) for dim, size in openers.with_sizes(ranges, site)]
        loop = self._inner(scope, join, dims, ranges.is_sequence)
        loop.may_make_no_turn = not all(_is_less(dim.begin, dim.end) for dim in ranges.dims)
        return loop

    def _jagged(self, scope: Scope, join: Join, site: int, parent: Any) -> Any:
        return self._inner(scope, join, [openers.jagged(site, parent)], False)

    def _inner(self, scope: Scope, join: Join, dims: Sequence[openers.Opener], is_sequence: bool) -> Any:
        return Loop(self._nesting, self.path(), scope, join, dims, tuple if is_sequence else _only)

    def _root(self, scope: Scope, join: Join, ranges: Ranges, site: int | None) -> Any:
        if changed := self._lessons.mutated.get(self.path()):
            name = min(str(route[0]) for route in changed)
            raise exc.CannotModifyHostVariableOnDevice(
                f"device code changes `{name}`, a container of the host"
            )
        items, later = openers.root(openers.with_sizes(ranges, site))

        def target(opened: list[Any]) -> Any:
            ordered = [item for _, item in sorted([*items.items(), *zip(later, opened, strict=True)])]
            return tuple(ordered) if ranges.is_sequence else ordered[0]

        return Loop(self._nesting, self.path(), scope, join, list(later.values()), target)

    def while_loop(self, scope: Scope, join: _Literal, test: Thunk) -> Any:
        """In a helper it is Python's own, for as long as constants decide it."""
        path, lessons = self.path(), self._lessons
        is_settled = path in lessons.settled
        if not scope.helper or (path in lessons.rolled and not is_settled):
            return While(self._nesting, path, scope, Join(*join), test, lessons.rolled.get(path, False))

        def goes_on() -> bool:
            if is_run_time(holds := self.known(test())) and not is_settled:
                self._roll(path, is_known_to_host(holds))
            return bool(holds)

        on_exit = None if is_settled else functools.partial(self._roll, path, False)
        return Unrolled(self._nesting, scope, iter(goes_on, False), on_exit)


def _is_less(*bounds: Any) -> bool:
    """In the call that is traced."""
    begin, end = (builder().example(each.value) if isinstance(each, Scalar) else each for each in bounds)
    return isinstance(begin, int) and isinstance(end, int) and begin < end


def _only(items: list[Any]) -> Any:
    return items[0]


def _said(message: object, show: Callable[[Any], str]) -> str:
    """`show` gives the text of a part that is known only at run time."""
    parts = message if isinstance(message, Text) else [message]
    return "".join(show(part) if is_run_time(part) else str(part) for part in parts)
