"""Loops and branches of device code. Rewritten code calls these methods; `_host/device_rewrite.py` shows how.

What constants decide is left to Python. Anything else opens a region in the builder and runs its body once.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .. import exc
from .._integers import cdiv
from .._native import Value
from . import loops
from .expressions import Expressions, is_run_time
from .ranges import Range, Ranges, grid_ranges, tile_ranges
from .root import MISSING, Lessons, Root
from .sites import MAX_BLOCK_SIZE
from .state import State, check_alike, leaves, rebuild
from .tile import Tile
from .values import Block, Scalar, builder, maximum, minimum, unwrap, wrap

if TYPE_CHECKING:
    from .._native import Operand

MAX_UNROLLED = 1 << 13
"""Iterations of unrolled loops, over one whole root loop."""

_SHORT_RANGE = 256
"""A `range` of constants up to this length is unrolled if it cannot be traced as a real loop."""

_PERSISTENT_PROGRAMS = 512
"""The programs that share a root loop's dimension when the host cannot know its length."""

_Opener = Callable[[list["Operand"]], tuple[Any, list["Operand"]]]


class _Frame:
    """An open loop or branch."""

    def __init__(self, kind: str, join: int = -1, *, can_settle: bool = False) -> None:
        self.kind, self.join, self.can_settle = kind, join, can_settle
        self.close: Callable[[], None] = lambda: None
        self.switch: Callable[[], bool] = lambda: False


class Control(Expressions):
    def __init__(self, root: Root, variables: dict[str, Any], lessons: Lessons) -> None:
        self._root = root
        self._variables = variables
        self._lessons = lessons
        self._frames: list[_Frame] = []
        self._unbound_by: dict[str, _Frame] = {}
        self._unrolled = 0

    def learn_from(self, error: Exception) -> bool:
        """Whether compiling a condition in, or unrolling a loop, may avoid `error` in another attempt."""
        frames = list(self._frames)
        if isinstance(error, NameError) and error.name in self._unbound_by:
            frames.append(self._unbound_by[error.name])
        for frame in reversed(frames):
            if frame.can_settle and not isinstance(error, exc.LimitExceeded):
                self._lessons.settled.add(frame.join)
                return True
        return False

    def refuse(self, index: int) -> NoReturn:
        raise copy.copy(self._root.refusals[index])

    def require(self, condition: Any, text: str, message: Callable[[], object]) -> None:
        """`assert`. A constant that is false fails the trace, unless only a branch at run time leads here."""
        if is_run_time(condition):
            builder().require(unwrap(condition), text)
        elif not condition:
            if not any(frame.kind == "branch" for frame in self._frames):
                raise exc.AssertionFailed(message())
            builder().require(False, text)

    def name(self, *names: str) -> None:
        for name in names:
            value = self._variables.get(name)
            value = value.block_size if isinstance(value, Tile) else value
            if isinstance(value, (Block, Scalar)):
                builder().name(value.value, name)

    def _state(self, join: int, names: Sequence[str]) -> State:
        mutated = self._lessons.mutated.setdefault(join, set())
        return State(self._variables, names, self._root.joins[join].read, mutated)

    def _unbind(self, frame: _Frame, names: Iterable[str]) -> None:
        for name in names:
            self._variables.pop(name, None)
            self._unbound_by[name] = frame

    # Loops

    def loop(self, join: int, function: Any, /, *args: Any, **kwargs: Any) -> Iterable[Any]:
        site = self._root.joins[join].site
        if function is loops.tile:
            ranges = tile_ranges(*args, **kwargs)
            sizes = [self._block_size(site + index, dim) for index, dim in enumerate(ranges.dims)]
            return [self._open(join, ranges, sizes)]
        if function is loops.grid:
            return [self._open(join, grid_ranges(*args, **kwargs), None)]
        if function is loops.jagged_tile:
            return [self._open_jagged(join, site, *args, **kwargs)]
        if function is not range:
            return self.unroll(function(*args, **kwargs))
        if join in self._lessons.settled:
            return self.unroll(range(*args))
        is_short = not any(map(is_run_time, args)) and len(range(*args)) <= _SHORT_RANGE
        index = self._open(join, grid_ranges(*args, **kwargs), None)
        self._frames[-1].can_settle = is_short
        return [index]

    def unroll(self, items: Any) -> Iterator[Any]:
        if is_run_time(items) or isinstance(items, (Tile, dict, set)) or not isinstance(items, Iterable):
            raise exc.InvalidDeviceForLoop(f"device code cannot loop over a {type(items).__name__}")
        self._frames.append(_Frame("unrolled"))
        for item in items:
            self._unrolled += 1
            if self._unrolled > MAX_UNROLLED:
                cause = f"unrolled loops run more than {MAX_UNROLLED} times in all"
                raise exc.LimitExceeded(cause, "Use `range` or `hl.grid`, which are real loops.")
            yield item

    def end_loop(self) -> None:
        self._frames[-1].close()
        self._frames.pop()

    def jump(self, keyword: str) -> None:
        """Lets `break` or `continue` run if constants alone lead to it."""
        while self._frames[-1].kind == "constant":
            self._frames.pop()
        if self._frames[-1].kind != "unrolled" and (self._frames[-1].kind, keyword) != ("loop", "continue"):
            remedy = "Put the rest of the body under an `if`, or use `while`."
            raise exc.StatementNotSupported(f"this `{keyword}` would be decided at run time", remedy)

    def _block_size(self, site: int, dim: Range) -> Value:
        if dim.step is not None:
            return builder().given_block_size(unwrap(dim.step))
        bounds = [
            builder().example(unwrap(each)) if isinstance(each, (int, Scalar)) else None for each in dim[:2]
        ]
        extent = None if bounds[0] is None or bounds[1] is None else max(int(bounds[1] - bounds[0]), 1)
        return builder().tuned_block_size(site, 1, MAX_BLOCK_SIZE, extent)

    def _open(self, join: int, ranges: Ranges, sizes: list[Value] | None) -> Any:
        """Opens a tile loop, or without `sizes` a grid loop, and gives what it yields."""
        if self._root.joins[join].unpacks and not ranges.is_sequence:
            raise exc.FailedToUnpackTile("the loop has one dimension, but several names to unpack it into")
        block_sizes: Sequence[Value | None] = sizes or [None] * len(ranges.dims)
        dims = list(zip(ranges.dims, block_sizes, strict=True))
        if self._frames:
            items = self._open_inner(join, [self._opener(dim.loaded(), size) for dim, size in dims])
        else:
            items = self._open_root(join, dims)
        return tuple(items) if ranges.is_sequence else items[0]

    def _opener(self, dim: Range, size: Value | None, count: Any = None) -> _Opener:
        def open_dimension(carried: list[Operand]) -> tuple[Any, list[Operand]]:
            begin, end = unwrap(dim.begin), unwrap(dim.end)
            if size is None:
                index, inside = builder().begin_grid_loop(begin, end, _step(dim), carried)
                return wrap(index), inside
            tile, inside = builder().begin_tile_loop(begin, end, size, carried)
            return Tile(tile, count), inside

        return open_dimension

    def _open_jagged(self, join: int, site: int, parent: Any) -> Tile:
        if not isinstance(parent, Block):
            cause = f"`hl.jagged_tile` takes a block of lengths, not a {type(parent).__name__}"
            raise exc.InvalidJaggedTileUsage(cause, "For one length, use `hl.tile`.")

        def open_dimension(carried: list[Operand]) -> tuple[Any, list[Operand]]:
            size = builder().tuned_block_size(site, 1, MAX_BLOCK_SIZE, None)
            tile, inside = builder().begin_jagged_loop(parent.value, size, carried)
            return Tile(tile), inside

        tile: Tile = self._open_inner(join, [open_dimension])[0]
        return tile

    def _open_root(self, join: int, dims: list[tuple[Range, Value | None]]) -> list[Any]:
        if self._lessons.mutated.get(join):
            name = min(str(route[0]) for route in self._lessons.mutated[join])
            raise exc.CannotModifyHostVariableOnDevice(
                f"device code changes `{name}`, a container of the host"
            )
        if not dims:
            builder().root_grid(0, 1, 1)  # Over the sizes of a tensor of rank 0 there is one program.
        items: dict[int, Any] = {}
        inner: dict[int, _Opener] = {}
        for position, (dim, size) in enumerate(dims):
            if dim.is_in_memory():
                inner[position] = (
                    self._share(dim.loaded(), size) if not inner else self._opener(dim.loaded(), size)
                )
            elif size is None:
                items[position] = wrap(builder().root_grid(unwrap(dim.begin), unwrap(dim.end), _step(dim)))
            else:
                items[position] = Tile(builder().root_tile(unwrap(dim.begin), unwrap(dim.end), size))
        items.update(zip(inner, self._open_inner(join, list(inner.values())), strict=True))
        return [items[position] for position in range(len(dims))]

    def _share(self, dim: Range, size: Value | None) -> _Opener:
        """Gives each of a fixed number of programs an equal run of a dimension's iterations."""
        step = wrap(_step(dim) if size is None else size)
        program = wrap(builder().root_grid(0, _PERSISTENT_PROGRAMS, 1))
        count = maximum(cdiv(dim.end - dim.begin, step), 0)
        stretch = cdiv(count, _PERSISTENT_PROGRAMS) * step
        begin = dim.begin + program * stretch
        return self._opener(Range(begin, minimum(begin + stretch, dim.end), dim.step), size, count)

    def _open_inner(self, join: int, openers: list[_Opener]) -> list[Any]:
        bound, live, *_ = self._root.joins[join]
        carried = [name for name in live if name in self._variables]
        state = self._state(join, carried)
        before = state.read()
        operands, items = leaves(before), []
        for open_dimension in openers:
            item, operands = open_dimension(operands)
            items.append(item)
        state.write(rebuild(before, iter(operands)))

        def close() -> None:
            state.check_updates()
            after = state.read()
            names, operands = state.pair(before, after), leaves(after)
            for _ in openers:
                operands = builder().end_loop(operands, names)
            state.write(rebuild(before, iter(operands)))
            self._unbind(frame, set(bound).difference(carried))

        frame = _Frame("loop", join)
        frame.close = close
        self._frames.append(frame)
        return items

    def while_loop(self, join: int, condition: Callable[[], Any]) -> Iterable[None]:
        def open_loop(carried: list[Operand]) -> tuple[Any, list[Operand]]:
            return None, builder().begin_while(carried)

        self._open_inner(join, [open_loop])
        # The condition and the body are regions of their own, and each has its stand-ins for what is carried.
        state = self._state(join, [name for name in self._root.joins[join].live if name in self._variables])
        test = condition()
        if not is_run_time(test) and test:
            raise exc.StatementNotSupported("this `while` never ends", "Test a value that the body changes.")
        operands = builder().begin_while_body(unwrap(test) if is_run_time(test) else False)
        state.write(rebuild(state.read(), iter(operands)))
        return [None] if is_run_time(test) else []

    # Branches

    def _decide(self, join: int, condition: Any) -> bool | None:
        """The truth of `condition`, or `None` if it is left to run time."""
        if is_run_time(condition) and not (join in self._lessons.settled and _known_to_host(condition)):
            return None
        return bool(condition)

    def begin_if(self, join: int, condition: Any) -> bool:
        if (taken := self._decide(join, condition)) is not None:
            self._frames.append(_Frame("constant"))
            self._frames[-1].switch = lambda: not taken
            return taken
        bound, live, *_ = self._root.joins[join]
        state = self._state(join, bound)
        before, then = state.read(), []

        def switch() -> bool:
            state.check_updates()
            then.extend(state.read())
            state.write(before)
            builder().begin_else()
            return True

        def close() -> None:
            state.check_updates()
            otherwise = state.read()
            for index, name in enumerate(bound):
                if name not in live or then[index] is MISSING or otherwise[index] is MISSING:
                    then[index] = otherwise[index] = MISSING
                    self._unbound_by[name] = frame
            state.write(_merge(then, otherwise, state.pair(then, otherwise)))

        frame = self._open_branch(join, condition)
        frame.switch, frame.close = switch, close
        return True

    def _open_branch(self, join: int, condition: Any) -> _Frame:
        builder().begin_if(unwrap(condition))
        self._frames.append(_Frame("branch", join, can_settle=_known_to_host(condition)))
        return self._frames[-1]

    def begin_else(self) -> bool:
        return self._frames[-1].switch()

    end_if = end_loop

    def choose(self, join: int, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if (taken := self._decide(join, condition)) is not None:
            return then() if taken else otherwise()
        self._open_branch(join, condition)
        first = then()
        builder().begin_else()
        second = otherwise()
        check_alike("the result", first, second)
        chosen = _merge(first, second, ["the result"] * len(leaves(first)))
        self._frames.pop()
        return chosen


def _step(dim: Range) -> Operand:
    return 1 if dim.step is None else unwrap(dim.step)


def _known_to_host(condition: Any) -> bool:
    return isinstance(condition, Scalar) and builder().example(condition.value) is not None


def _merge(then: Any, otherwise: Any, names: Sequence[str]) -> Any:
    return rebuild(then, iter(builder().end_if(leaves(then), leaves(otherwise), names)))
