"""The variables that a loop carries or a branch merges, as the flat list of values that the builder wants.

Variables that are assigned are known from the syntax. Updates in place (`parts[0] = v`, `acc.add_(v)`) can
hide behind aliases and helpers, so they are found by watching, and carried in the next attempt at the trace.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, MutableMapping, Sequence
from copy import copy as shallow_copy
from types import CodeType, FunctionType, GeneratorType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import exc
from .aliases import REMEDY, note_copy
from .libraries import is_library
from .root import CONTROL, MISSING, SCOPE, Retrace
from .scopes import Cells
from .structure import children, pairs
from .values import Block, Scalar, unwrap, wrap

if TYPE_CHECKING:
    from .._native import Operand

_LEAVES = (Block, Scalar, int, float)
_UNMERGED = (set, collections.deque, Iterator)
"""They can change, and have no entries that could be carried."""
_Route = tuple[object, ...]


def leaves(value: Any) -> list[Operand]:
    if isinstance(value, _LEAVES):
        return [unwrap(value)]
    return [leaf for child in (children(value) or {}).values() for leaf in leaves(child)]


def rebuild(like: Any, operands: Iterator[Operand]) -> Any:
    """A value with the structure of `like`, and the next `operands` for its leaves."""
    if isinstance(like, _LEAVES):
        return wrap(next(operands))
    if (held := children(like)) is None:
        return like
    rebuilt = {key: rebuild(child, operands) for key, child in held.items()}
    if isinstance(like, (tuple, list)):
        return getattr(like, "_make", list if isinstance(like, list) else tuple)(rebuilt.values())
    if isinstance(like, dict):
        return rebuilt
    instance = shallow_copy(like)
    vars(instance).update(rebuilt)
    return instance


def stands_for(merged: Any, origin: Any) -> None:
    """Notes that on some path, what `rebuild` has made is `origin` itself."""
    for copy, original in pairs(merged, origin):
        if isinstance(copy, Block) and isinstance(original, Block):
            copy.may_be(original)
        elif copy is not original and not isinstance(copy, tuple) and children(copy) is not None:
            note_copy(copy, original)


def check_alike(name: str, one: Any, other: Any) -> None:
    """Only the leaves of a value may differ from path to path."""
    if one is other or (isinstance(one, _LEAVES) and isinstance(other, _LEAVES)):
        return
    first, second = children(one), children(other)
    if first is not None and second is not None and list(first) == list(second):
        for key in first:
            check_alike(name, first[key], second[key])
    elif not (isinstance(one, str) and one == other):
        cause = f"`{name}` is {_describe(one)} on one path and {_describe(other)} on another"
        raise exc.CantCombineTypesInControlFlow(cause)


def _describe(value: Any) -> str:
    if (held := children(value)) is not None:
        return f"a {type(value).__name__} of {len(held)}"
    return "unbound" if value is MISSING else "a block" if isinstance(value, Block) else repr(value)


def _fingerprint(value: Any) -> object:
    """It changes when a container gains or loses items, or an iterator moves. A spent one has `None`."""
    if isinstance(value, GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, *map(id, value.gi_frame.f_locals.values()))
    if isinstance(value, Iterator):
        return repr(value) if isinstance(value, itertools.count) else operator.length_hint(value) or None
    return [*map(id, value)] if isinstance(value, _UNMERGED) else len(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if name not in (CONTROL, SCOPE))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


class Cell(NamedTuple):
    """A place that holds a value: an entry of a list or a dict, or a block that may be updated in place."""

    name: str
    holder: Any
    key: Any

    def content(self) -> Any:
        if isinstance(self.holder, Block):
            return self.holder.state()
        try:
            return self.holder[self.key]
        except LookupError:
            return MISSING

    def get(self) -> Any:
        return wrap(self.holder.value) if isinstance(self.holder, Block) else self.content()

    def set(self, value: Any) -> None:
        if isinstance(self.holder, Block):
            self.holder.held = value.value
        elif value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class State:
    """The variables `names`, and what is updated in place through the variables `read`.

    `mutated` holds the routes to the cells that earlier attempts saw change, and takes new ones.
    """

    def __init__(
        self,
        variables: MutableMapping[str, Any],
        names: Sequence[str],
        read: Sequence[str],
        mutated: set[_Route],
    ) -> None:
        self.cells = [Cell(name, variables, name) for name in names]
        self._mutated = mutated
        self._watched: list[tuple[_Route, Cell, Any]] = []
        self._forms: list[tuple[str, Any, object]] = []
        self._visited: set[int] = set()
        for name in read:
            self._watch(name, (name,), variables.get(name))

    def _watch(self, name: str, route: _Route, value: Any) -> None:
        if id(value) in self._visited:
            return
        if isinstance(value, Block):
            self._visited.add(id(value))
            self._watch_cell((*route, Block), Cell(name, value, None))
        elif isinstance(value, (MethodType, functools.partial)):
            for part in ("__self__", "func", "args", "keywords"):
                self._watch(name, (*route, part), getattr(value, part, None))
        elif type(value) is FunctionType:
            self._visited.add(id(value))
            self._watch_function(route, value)
        elif issubclass(type(value), _UNMERGED) and is_library(type(value)):
            self._forms.append((name, value, _fingerprint(value)))
        elif (held := children(value)) is not None:
            self._visited.add(id(value))
            holder = value if isinstance(value, (list, tuple)) else held
            self._forms.append((name, holder, _fingerprint(holder)))
            for key, child in held.items():
                if isinstance(value, tuple) or self._watch_cell((*route, key), Cell(name, holder, key)):
                    self._watch(name, (*route, key), child)

    def _watch_function(self, route: _Route, function: FunctionType) -> None:
        """A function that device code has made can update what it captures, from another's loop."""
        if is_library(function):
            return
        for name, value in (captured := Cells(function)).items():
            is_own = any(cell.name == name and cell.content() is value for cell in self.cells)
            if is_own or self._watch_cell((*route, name), Cell(name, captured, name)):
                self._watch(name, (*route, name), value)
        for name in _names(function.__code__):
            self._watch(name, (*route, name), captured.get(name))
        for part in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._watch(function.__name__, (*route, part), getattr(function, part))

    def _watch_cell(self, route: _Route, cell: Cell) -> bool:
        if route in self._mutated:
            self.cells.append(cell)
            return False
        self._watched.append((route, cell, cell.content()))
        return True

    def check_updates(self) -> None:
        for name, holder, form in self._forms:
            if _fingerprint(holder) not in (form, None):
                change = "changes" if isinstance(holder, _UNMERGED) else "changes its length"
                cause = f"`{name}` {change} in a loop or branch that is decided at run time"
                raise exc.CantCombineTypesInControlFlow(cause, "Unroll the loop with `hl.static_range`.")
        if changed := {route for route, cell, content in self._watched if cell.content() is not content}:
            self._mutated |= changed
            raise Retrace

    def updates(self) -> list[tuple[Cell, Any]]:
        """The cells that have changed in place, with what they held."""
        return [(cell, wrap(old)) for _, cell, old in self._watched if cell.content() is not old]

    def read(self) -> list[Any]:
        return [cell.get() for cell in self.cells]

    def write(self, values: Sequence[Any]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            cell.set(value)

    def pair(self, first: Sequence[Any], second: Sequence[Any]) -> list[str]:
        """Checks that two readings can meet, and gives the variable's name for each leaf."""
        for cell, one, other in zip(self.cells, first, second, strict=True):
            check_alike(cell.name, one, other)
        return [cell.name for cell, value in zip(self.cells, second, strict=True) for _ in leaves(value)]

    def check_shared(self, starts: Sequence[Any], ends: Sequence[Any]) -> None:
        """Refuses a loop whose turn leaves two names on one block, if a turn also updates either in place."""
        carried = [
            (cell.name, end, start.is_updated)
            for cell, *values in zip(self.cells, starts, ends, strict=True)
            for start, end in pairs(*values)
            if isinstance(start, Block) and isinstance(end, Block)
        ]
        outer = [(cell.holder, True) for cell in self.cells if isinstance(cell.holder, Block)]
        if not outer and not any(is_updated for *_, is_updated in carried):
            return
        outer += [(cell.holder, False) for _, cell, _ in self._watched if isinstance(cell.holder, Block)]
        for at, (name, end, is_updated) in enumerate(carried):
            twins, others = (
                {id(each) for each in [end, *end.twins()]},
                [*outer, *(each[1:] for each in carried[:at])],
            )
            if any(id(other) in twins and (is_updated or also) for other, also in others):
                cause = (
                    f"a turn leaves `{name}` and another name on one block, which the next updates in place"
                )
                raise exc.NotAllowedOnDevice(cause, REMEDY)
