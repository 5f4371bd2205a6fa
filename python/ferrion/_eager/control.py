"""Loops and branches that Python itself runs, turn by turn."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from .. import exc
from .._native import Value
from .._trace import gradients, intrinsics, loops, low_level, openers, questions
from .._trace.constructs import Nesting, Region, Unrolled, breaks_root_loop
from .._trace.context import current
from .._trace.control import Control
from .._trace.device_builtins import device_print, host_type, replacement
from .._trace.expressions import is_run_time
from .._trace.libraries import applied_function, is_library
from .._trace.ranges import Range, Ranges, grid_ranges
from .._trace.root import CONTROL, Join, Lessons, Root
from .._trace.scopes import Scope
from .._trace.state import State, leaves, rebuild
from .._trace.values import Block, builder
from .program import Program
from .values import plain, run_plain

_FOREVER = Range(0, 1 << 62, None)


class _Turn(Region):
    """One turn of one dimension of an inner loop. Invalid lanes of what it carries keep what they held."""

    def __init__(self, nesting: Nesting, program: Program, scope: Scope, join: Join) -> None:
        super().__init__(nesting, (), can_settle=False)
        carried = [name for name in join.live if name in scope.variables and name not in join.targets]
        self._program, self._variables = program, State(scope.variables, carried, join.read, set())
        self._before = self._variables.read()

    def end(self) -> None:
        updates = [*zip(self._variables.cells, self._before, strict=True), *self._variables.updates()]
        changed = [
            (cell, leaves(old), leaves(cell.get())) for cell, old in updates if cell.content() is not old
        ]
        changed = [(cell, old, new) for cell, old, new in changed if len(old) == len(new)]
        pairs = [pair for _, old, new in changed for pair in zip(old, new, strict=True) if _are_blocks(*pair)]
        super().end()
        carried = iter(self._program.machine.end_turn(builder(), pairs))  # type: ignore[arg-type]
        for cell, old, new in changed:
            if any(map(_are_blocks, old, new)):
                pairs = list(zip(old, new, strict=True))
                cell.set(
                    rebuild(cell.get(), (next(carried) if _are_blocks(*pair) else pair[1] for pair in pairs))
                )


def _are_blocks(old: object, new: object) -> bool:
    return old is not new and all(isinstance(each, Value) and not each.is_scalar for each in (old, new))


class _Turns:
    """A loop, as rewritten code holds it."""

    def __init__(self, nesting: Nesting, items: Iterator[Any]) -> None:
        self._nesting, self._items, self._depth = nesting, items, len(nesting.open)

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def jump(self, keyword: str) -> bool:
        if keyword == "break" and not self._depth:
            raise breaks_root_loop()
        return True

    def end(self) -> None:
        _end_turns(self._nesting, self._depth)


def _end_turns(nesting: Nesting, depth: int) -> None:
    while len(nesting.open) > depth:
        nesting.open[-1].end()


class EagerControl(Control):
    def __init__(self, root: Root, lessons: Lessons, program: Program) -> None:
        super().__init__(root.code, lessons)
        self._helper_code, self._program = root.helper_code, program
        self._helpers: dict[FunctionType, FunctionType] = {}
        self.builtins = vars(builtins) | {
            CONTROL: self,
            questions.IS: lambda one, other: plain(one) is plain(other) or one is other,
            questions.TYPE: host_type,
            questions.SUBJECT: plain,
        }

    # Calls

    def callee(self, function: Any) -> Any:
        if function is builtins.breakpoint:
            self._program.paused = (frame := sys._getframe(1)), frame.f_lineno
        elif function is print or function is device_print:
            return print
        elif replaced := replacement(function):
            return replaced
        elif applied := applied_function(function):
            return functools.partial(self._apply, applied)
        elif isinstance(function, MethodType):
            return MethodType(self.callee(function.__func__), function.__self__)
        elif isinstance(function, functools.partial):
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        elif isinstance(function, FunctionType):
            return self._of_library(function) if is_library(function) else self._helper(function)
        elif isinstance(function, torch.nn.Module):
            return (
                function
                if function._forward_hooks or function._forward_pre_hooks
                else self.callee(function.forward)
            )
        elif not is_library(type(function)) and isinstance(type(function).__call__, FunctionType):
            return self.callee(function.__call__)
        if function is intrinsics.StackTensor:
            return self.callee(intrinsics.stacktensor_like)
        return function

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Of a `torch.autograd.Function`. The trace has its derivative."""
        parts = SimpleNamespace(forward=self.callee(function.forward), setup_context=function.setup_context)
        return gradients.forward(parts, args, kwargs, gradients.Context(args))

    def _of_library(self, function: FunctionType) -> Callable[..., Any]:
        if function is intrinsics.stacktensor_like:
            self._program.check_addresses()
        if function.__module__ in (intrinsics.__name__, low_level.__name__):
            return lambda *args, **kwargs: function(*map(self._program.adopt, args), **kwargs)
        return (
            functools.partial(run_plain, function)
            if function.__module__.startswith("torch.testing")
            else function
        )

    def _helper(self, function: FunctionType) -> FunctionType:
        """A copy that runs the rewritten code, on the function's own cells."""
        if function.__globals__.get("__builtins__") is self.builtins:
            return function
        if function not in self._helpers:
            try:
                code = self._helper_code(function)
            except exc.Base:
                code = function.__code__
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            scope = function.__globals__ | {"__builtins__": self.builtins}
            copy = FunctionType(
                code, scope, None, function.__defaults__, tuple(map(cells.__getitem__, code.co_freevars))
            )
            copy.__kwdefaults__ = function.__kwdefaults__
            self._helpers[function] = function if code is function.__code__ else copy
        return self._helpers[function]

    def target(self, value: Any) -> Any:
        return super().target(self._program.adopt(value))

    def text(self, *parts: object) -> Any:
        return "".join(map(str, parts))

    @staticmethod
    def formatted(value: object, conversion: int, specification: str) -> object:
        return Control.formatted(plain(value), conversion, specification)

    # Branches and jumps

    def known(self, value: Any) -> Any:
        return value

    def _decide(self, condition: Any) -> bool:
        return self._program.decide(condition) if is_run_time(condition) else bool(condition)

    def require(self, condition: Any, text: str, message: Callable[[], object], is_plain: bool) -> None:
        is_block = isinstance(condition, Block)
        if not self._decide(condition.all() if is_block else condition):
            raise exc.AssertionFailed(message())

    def leave(self, scope: Scope, result: Any) -> bool:
        _end_turns(self._nesting, scope.depth)
        return super().leave(scope, result)

    # Loops

    def loop(
        self, scope: Scope, literal: tuple[Any, ...], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if function in (loops.tile, loops.grid, range):
            args = tuple(map(self._bound, args))
        return super().loop(scope, literal, function, *args, **kwargs)

    def _bound(self, bound: Any) -> Any:
        """The number in a host tensor of one element."""
        if isinstance(bound, (tuple, list)):
            return list(map(self._bound, bound))
        is_host = isinstance(bound, torch.Tensor) and not isinstance(bound, Block)
        return bound.item() if is_host and bound.numel() == 1 else self._program.adopt(bound)

    def unroll(self, scope: Scope, items: Any) -> Unrolled:
        return Unrolled(self._nesting, scope, items)

    def _range(self, scope: Scope, join: Join, *bounds: Any) -> Any:
        if self.path() in self._lessons.loops:
            return self._over(scope, join, grid_ranges(*bounds), None)
        return self.unroll(scope, range(*map(int, bounds)))

    def while_loop(self, scope: Scope, join: tuple[Any, ...], test: Callable[[], Any]) -> Any:
        is_real = self.path() in self._lessons.loops
        turns = (
            self._walk(scope, Join(*join), [openers.inner(_FOREVER, None)], [])
            if is_real
            else itertools.count()
        )
        return _Turns(self._nesting, itertools.takewhile(lambda _: self._decide(test()), turns))

    def _over(self, scope: Scope, join: Join, ranges: Ranges, site: int | None) -> Any:
        for at, dim in enumerate(ranges.dims):
            if site is not None and dim.step is None:
                self._program.need_size(site + at, int(dim.end) - int(dim.begin))
        return super()._over(scope, join, ranges, site)

    def _jagged(self, scope: Scope, join: Join, site: int, parent: Any) -> Any:
        self._program.need_size(site, int(parent.amax()) if isinstance(parent, Block) else 0)
        return super()._jagged(scope, join, site, parent)

    def _inner(self, scope: Scope, join: Join, dims: Sequence[openers.Opener], is_sequence: bool) -> Any:
        target: Callable[[Any], Any] = tuple if is_sequence else operator.itemgetter(0)
        return _Turns(self._nesting, map(target, self._walk(scope, join, dims, [])))

    def _walk(
        self, scope: Scope, join: Join, dims: Sequence[openers.Opener], outer: list[Any]
    ) -> Iterator[Any]:
        if not dims:
            yield outer
            return
        depth, has_turn = len(self._nesting.open), True
        for turn in itertools.takewhile(lambda _: has_turn, itertools.count()):
            self._program.machine.set_turn(turn)
            item, _ = dims[0]([])
            _Turn(self._nesting, self._program, scope, join)
            if has_turn := self._program.catch_up():
                yield from self._walk(scope, join, dims[1:], [*outer, item])
            _end_turns(self._nesting, depth)

    def _root(self, scope: Scope, join: Join, ranges: Ranges, site: int | None) -> Any:
        return _Turns(self._nesting, self._programs(scope, join, ranges, site))

    def _programs(self, scope: Scope, join: Join, ranges: Ranges, site: int | None) -> Iterator[Any]:
        program, given = self._program, dict(scope.variables)

        def begin(position: Sequence[int]) -> list[Any]:
            program.begin(position)
            current().start_afresh(program.builder)
            dims = [Range(*map(program.with_axes, dim)) for dim in ranges.dims]
            return list(openers.root(openers.with_sizes(ranges._replace(dims=dims), site))[0].values())

        begin([0] * max(len(ranges.dims), 1))
        Region(self._nesting, (), can_settle=False)
        for position in itertools.product(*map(range, program.machine.programs(program.builder))):
            items = begin(position)
            for name in join.bound:
                scope.variables.pop(name, None)
            scope.variables.update({name: program.with_axes(value) for name, value in given.items()})
            yield tuple(items) if ranges.is_sequence else items[0]
            _end_turns(self._nesting, 1)
            program.end()
