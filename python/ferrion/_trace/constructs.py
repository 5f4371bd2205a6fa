"""The loops and branches that rewritten code holds while their bodies run.

What constants decide is left to Python. Anything else opens a region in the builder and runs its body once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native, exc
from .aliases import check_containers
from .expressions import Thunk, is_run_time, truth
from .root import MISSING, CallPath, Join, Lessons, Retrace
from .scopes import Going, Scope
from .state import State, check_alike, leaves, rebuild, stands_for
from .values import Block, Scalar, builder, unwrap, wrap

if TYPE_CHECKING:
    from .._native import Operand
    from .openers import Opener


class Nesting:
    """The regions that are open, from the root loop inwards."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.open: list[Region] = []
        self.unbound_by: dict[str, Region] = {}
        """The region with which each variable has ended."""


class Region:
    """A loop or a branch in the builder. It `can_settle` if the host knows enough to do without it."""

    def __init__(self, nesting: Nesting, path: CallPath, can_settle: bool) -> None:
        self._nesting, self.path, self.can_settle = nesting, path, can_settle
        nesting.open.append(self)

    def _state(self, scope: Scope, names: Sequence[str], read: Sequence[str]) -> State:
        return State(scope.variables, names, read, self._nesting.lessons.mutated.setdefault(self.path, set()))

    def _check_innermost(self) -> None:
        if self._nesting.open[-1] is not self:
            cause = "an exception has left a loop or a branch that is decided at run time"
            raise exc.NotAllowedOnDevice(cause, "Use `return`, `break` or `assert` there.")

    def end(self) -> None:
        self._check_innermost()
        self._nesting.open.pop()


# Branches


class Decided(NamedTuple):
    """A branch on a constant."""

    taken: bool

    def then(self) -> bool:
        return self.taken

    def otherwise(self) -> bool:
        return not self.taken

    def end(self) -> None:
        pass


class _Arm(NamedTuple):
    """What one arm of a branch leaves."""

    values: list[Any]
    going: Going
    result: Any

    def needs(self, name: str, join: Join) -> bool:
        goes_on, jumps = self.going.turn is not False, self.going.turn is not True
        return (goes_on and name in join.live) or (
            jumps and self.going.call is not False and name in join.at_jumps
        )


def _blank(like: Any) -> Any:
    """A value that merges with `like`, for a path on which nothing reads it."""
    return rebuild(like, (False if isinstance(leaf, _native.Value) else leaf for leaf in leaves(like)))


class Choice(Region):
    """`a if condition else b`, and what all branches share."""

    def __init__(self, nesting: Nesting, path: CallPath, condition: Any) -> None:
        self._holds = condition if _is_flag(condition) else wrap(builder().truth(unwrap(condition)))
        builder().begin_if(unwrap(self._holds))
        super().__init__(nesting, path, is_known_to_host(condition))

    def between(self, then: Thunk, otherwise: Thunk, sources: Sequence[Thunk] = ()) -> Any:
        """What the arms update in place is merged too, if the user's `sources` reach it."""
        named: dict[str, Any] = {str(at): each for at, each in enumerate(sources)}
        state = State(named, (), list(named), self._nesting.lessons.mutated.setdefault(self.path, set()))

        def arm(compute: Thunk) -> list[Any]:
            result = compute()
            self._check_innermost()
            state.check_updates()
            return [result, *state.read()]

        before, first = state.read(), arm(then)
        state.write(before)
        builder().begin_else()
        names = ["the result", *(cell.name for cell in state.cells)]
        second = arm(otherwise)
        result, *updated = merged = self._merge(list(zip(names, first, second, strict=True)))
        state.write(updated)
        for values in first, second:
            stands_for(tuple(merged), values)
        return result

    def _merge(self, pairs: Sequence[tuple[str, Any, Any]]) -> list[Any]:
        """Ends the branch, and gives one value for each name with its value after each arm."""
        self._check_innermost()
        check_containers()
        for pair in pairs:
            check_alike(*pair)
        names = [name for name, value, _ in pairs for _ in leaves(value)]
        then, otherwise = ([pair[side] for pair in pairs] for side in (1, 2))
        merged: list[Any] = rebuild(then, iter(builder().end_if(leaves(then), leaves(otherwise), names)))
        Region.end(self)
        return merged


class Branch(Choice):
    """An `if` statement; or, on the scope's own flag, the statements after a jump."""

    def __init__(self, nesting: Nesting, path: CallPath, condition: Any, scope: Scope, join: Join) -> None:
        super().__init__(nesting, path, condition)
        self._scope, self._join = scope, join
        self._variables = self._state(scope, join.bound, join.read)
        going = scope.going.after_jump() if condition is scope.going.turn else scope.going
        self._before = self._then = _Arm(self._variables.read(), going, scope.result)
        scope.going, scope.result = Going(), MISSING

    def _arm(self) -> _Arm:
        self._check_innermost()
        self._variables.check_updates()
        return _Arm(self._variables.read(), self._scope.going, self._scope.result)

    def then(self) -> bool:
        return True

    def otherwise(self) -> bool:
        self._then = self._arm()
        self._variables.write(self._before.values)
        self._scope.going, self._scope.result = self._before.going, self._before.result
        builder().begin_else()
        return True

    def end(self) -> None:
        scope, arms = self._scope, (self._then, self._arm())
        for index, name in enumerate(self._join.bound):
            needed = [arm.needs(name, self._join) for arm in arms]
            values = _completed([arm.values[index] for arm in arms], needed)
            arms[0].values[index], arms[1].values[index] = values
            if values[0] is MISSING:
                self._nesting.unbound_by[name] = self
        results = _completed([arm.result for arm in arms], [arm.result is not MISSING for arm in arms])
        # Flags that are one object stay one, which `Going.after_jump` relies on.
        pairs = list(zip(arms[0].going, arms[1].going, strict=True))
        flags = {(id(one), id(other)): self._flag(one, other) for one, other in pairs}
        names = [cell.name for cell in self._variables.cells]
        scope.result, *merged = self._merge(
            [
                (f"{scope.helper}(...)", *results),
                *(("a jump", *sides) for sides in flags.values()),
                *zip(names, arms[0].values, arms[1].values, strict=True),
            ]
        )
        joined = dict(zip(flags, merged, strict=False))
        scope.going = Going(*(joined[id(one), id(other)] for one, other in pairs))
        self._variables.write(merged[len(flags) :])
        for arm in arms:
            stands_for((scope.result, *merged[len(flags) :]), (arm.result, *arm.values))

    def _flag(self, then: Any, otherwise: Any) -> tuple[Any, Any]:
        """Where the condition itself says whether an arm has jumped, what follows can rely on it."""
        if then is otherwise or is_run_time(then) or is_run_time(otherwise):
            return then, otherwise
        flag = self._holds if then else self._holds ^ True
        return flag, flag


def _completed(values: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, Any]:
    """A variable's value after each arm, or after neither if an arm that needs it lacks it."""
    first, second = values
    if not any(needed) or any(
        value is MISSING for value, matters in zip(values, needed, strict=True) if matters
    ):
        return MISSING, MISSING
    if all(needed) or first is second:
        return first, second
    return (first, _blank(first)) if needed[0] else (_blank(second), second)


def _is_flag(value: object) -> bool:
    return isinstance(value, Scalar) and value.value.dtype == "bool"


def is_known_to_host(value: Any) -> bool:
    return isinstance(value, Scalar) and builder().example(value.value) is not None


# Loops. Rewritten code iterates over one, asks it before `break` or `continue`, and then ends it.


def _note_jump(scope: Scope, keyword: str) -> bool:
    scope.going = Going(False, keyword == "continue", True)
    return False


class Unrolled:
    """`on_exit` is told when run time comes to decide whether the loop goes on."""

    def __init__(
        self, nesting: Nesting, scope: Scope, items: Iterable[Any], on_exit: Callable[[], None] | None = None
    ) -> None:
        self._nesting, self._scope, self._items, self._on_exit = nesting, scope, items, on_exit
        self._depth = len(nesting.open)

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            _, loop, call = self._scope.going
            self._scope.going = Going(loop, loop, call)
            if loop is False:
                return
            if loop is not True and self._on_exit:
                self._on_exit()

    def jump(self, keyword: str) -> bool:
        """Whether Python can make the jump itself."""
        return len(self._nesting.open) == self._depth or _note_jump(self._scope, keyword)

    def end(self) -> None:
        self._scope.going = Going(*[self._scope.going.call] * 3)


class Loop(Region):
    """A real loop, with one opener for each dimension. `target` makes what it yields from what they give."""

    may_make_no_turn = True

    def __init__(
        self,
        nesting: Nesting,
        path: CallPath,
        scope: Scope,
        join: Join,
        openers: Sequence[Opener],
        target: Callable[[list[Any]], Any],
        can_settle: bool = False,
    ) -> None:
        self._is_root = not nesting.open
        super().__init__(nesting, path, can_settle)
        nesting.lessons.loops.add(path)
        self._scope, self._join = scope, join
        self._flags = nesting.lessons.exits.get(path, 0)
        self._carried = [name for name in join.live if self._is_carried(name)]
        # The body sees a new block under such a name, so it cannot update the old one through that.
        replaced = {name for name in self._carried if isinstance(scope.variables[name], Block)}
        self._variables = self._state(
            scope, self._carried, [name for name in join.read if name not in replaced]
        )
        self._before = self._variables.read()
        operands, items = [*leaves(self._before), *[True] * self._flags], []
        self._running: list[Any] = []
        """For each dimension, whether the loop was still going when its turn began."""
        for open_dimension in openers:
            item, operands = open_dimension(operands)
            items.append(item)
            self._running.append(self._going(operands).loop)
        self._enter(operands, self._before)
        self._turns = [target(items)]

    def _is_carried(self, name: str) -> bool:
        """The loop's own index is, for the code after a `break`."""
        value = self._scope.variables.get(name, MISSING)
        if name in self._join.targets and not (self._flags and isinstance(value, (int, Scalar))):
            self._scope.variables.pop(name, None)
            return False
        return value is not MISSING

    def _going(self, operands: Sequence[Operand]) -> Going:
        loop, call, *_ = *map(wrap, operands[len(operands) - self._flags :]), True, True
        return Going(loop, loop, call)

    def _enter(self, operands: Sequence[Operand], origins: Sequence[Any]) -> None:
        self._variables.write(entered := rebuild(self._before, iter(operands)))
        self._scope.going, self._entered = self._going(operands), tuple(entered)
        stands_for(self._entered, origins)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._turns)

    def jump(self, keyword: str) -> bool:
        if self._is_root and keyword == "break":
            raise breaks_root_loop()
        return _note_jump(self._scope, keyword)

    def _outliving(self) -> dict[str, Any]:
        """The variables that were first bound in the body, and keep the last turn's values."""
        return {}

    def end(self) -> None:
        self._check_innermost()
        check_containers()
        scope, (_, *exits) = self._scope, self._scope.going
        if (flags := sum(flag is not True for flag in exits)) > self._flags:
            self._nesting.lessons.exits[self.path] = flags
            raise Retrace
        self._variables.check_updates()
        after = self._variables.read()
        names, operands = self._variables.pair(self._before, after), leaves([after, exits[: self._flags]])
        self._variables.check_shared(self._entered, after)
        outliving = [scope.result, self._outliving()]
        count, result = len(operands), leaves(outliving)
        made = [index for index, leaf in enumerate(result) if isinstance(leaf, _native.Value)]
        for running in reversed(self._running):
            late = [_native.carry_out(builder(), result[index], unwrap(running)) for index in made]
            operands = builder().end_loop([*operands[:count], *late], names)
            for index, leaf in zip(made, operands[count:], strict=True):
                result[index] = leaf
        self._enter(operands[:count], after)
        stands_for(self._entered, self._before if self.may_make_no_turn else ())
        scope.going = Going(*[scope.going.call] * 3)
        scope.result, variables = rebuild(outliving, iter(result))
        scope.variables.update(variables)
        stands_for((scope.result, *variables.values()), (outliving[0], *outliving[1].values()))
        for name in set(self._join.bound).difference(self._carried, variables):
            scope.variables.pop(name, None)
            self._nesting.unbound_by[name] = self
        super().end()


def breaks_root_loop() -> exc.Base:
    cause = "`break` cannot end a root loop, whose programs run in no order"
    return exc.StatementNotSupported(cause, "Use `continue`, which ends one program, or an inner loop.")


class While(Loop):
    def __init__(
        self,
        nesting: Nesting,
        path: CallPath,
        scope: Scope,
        join: Join,
        test: Thunk,
        can_settle: bool,
    ) -> None:
        opener: Opener = lambda carried: (None, builder().begin_while(carried))  # noqa: E731
        super().__init__(nesting, path, scope, join, [opener], lambda _: None, can_settle)
        self._test: Any = None

        def holds() -> Any:
            watch = State({"test": test}, (), ["test"], set())
            self._test = truth(found) if is_run_time(found := test()) else bool(found)
            for cell, _ in watch.updates():
                cause = f"the test of this `while` updates `{cell.name}` in place"
                raise exc.NotAllowedOnDevice(cause, "Write `while True:`, and `break` when the test fails.")
            return self._test

        # After a `break`, the test must not run again.
        goes_on = (
            Choice(nesting, path, scope.going.loop).between(holds, lambda: False) if self._flags else holds()
        )
        # The condition and the body are regions of their own, and each has its stand-ins for what is carried.
        self._enter(builder().begin_while_body(unwrap(goes_on)), self._before)
        scope.going, self._running = Going(), [True]
        self._turns = [] if self._test is False else [None]

    def _outliving(self) -> dict[str, Any]:
        """`while True` surely makes a turn."""
        names = [name for name in self._join.live if name not in self._carried and self._test is True]
        return {name: self._scope.variables[name] for name in names if name in self._scope.variables}

    def end(self) -> None:
        super().end()
        if self._test is True and not self._flags:
            raise exc.StatementNotSupported("this `while` never ends", "Test a value that the body changes.")
        if self._test is True and not self._join.breaks:
            self._scope.going = Going(False, False, False)
