"""Python's operators and conversions that cannot be overloaded, as rewritten device code calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .device_builtins import BUILTINS, Text, formatted, truth_of
from .dtypes import ir_dtype
from .intrinsics import associative_scan
from .values import Block, Memory, Scalar, apply, builder, unwrap, wrap

Thunk = Callable[[], Any]
"""An operand that has not been evaluated yet."""


def is_run_time(value: object) -> bool:
    return isinstance(value, (Block, Scalar, Memory))


class _Target:
    """A host tensor whose subscript is about to be updated in place."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __getitem__(self, index: object) -> Block:
        block = self._memory[index]
        block.write_back = functools.partial(self._memory.__setitem__, index)
        return block


class Expressions:
    formatted = staticmethod(formatted)

    def known(self, value: Any) -> Any:
        """`value`, or the constant that it is taken for in this trace."""
        return value

    def callee(self, function: Any) -> Any:
        """These names are also types, so they cannot simply be shadowed as `min` and `print` are."""
        converts = function is int or function is float or function is bool
        return functools.partial(self._convert, function) if converts else function

    def target(self, value: Any) -> Any:
        return _Target(value) if isinstance(value, Memory) else value

    def text(self, *parts: object) -> Text:
        return Text(parts)

    def choose(self, condition: Any, then: Thunk, otherwise: Thunk, sources: Sequence[Thunk] = ()) -> Any:
        raise NotImplementedError

    def all_of(self, may_act: bool, *operands: Thunk) -> Any:
        return self._logical(operands, stop_at=False, may_act=may_act)

    def any_of(self, may_act: bool, *operands: Thunk) -> Any:
        return self._logical(operands, stop_at=True, may_act=may_act)

    def negate(self, value: Any) -> Any:
        return truth(value) ^ True if is_run_time(value) else not value

    def chain(self, may_act: bool, left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
        def link(compare: Callable[[Any, Any], Any], operand: Thunk) -> Any:
            nonlocal left
            previous, left = left, operand()
            return compare(previous, left)

        return self._logical([functools.partial(link, *each) for each in links], False, may_act)

    def fold(self, stop_at: bool, items: Iterable[Thunk]) -> Any:
        """`any` if `stop_at` is true, else `all`, of items that may act."""
        found: Any = not stop_at
        for item in items:
            found = self._logical([functools.partial(truth_of, found), item], stop_at, may_act=True)
            if (found := truth_of(found)) is stop_at:
                break
        return found

    def _convert(self, kind: type, *arguments: Any, **keywords: Any) -> Any:
        arguments = tuple(map(self.known, arguments))
        if keywords or len(arguments) != 1 or not isinstance(arguments[0], (Block, Scalar)):
            return kind(*arguments, **keywords)
        return wrap(builder().item(unwrap(arguments[0]), ir_dtype(kind)))

    def contains(self, item: Any, container: Any) -> Any:
        if isinstance(item, (Block, Scalar)) and isinstance(container, (tuple, list, set, frozenset)):
            return BUILTINS["any"](item == each for each in container)
        return item in container

    def torch_scan(
        self, combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
    ) -> Any:
        return associative_scan(combine_fn, xs, dim, reverse)

    def _logical(self, operands: Sequence[Thunk], stop_at: bool, may_act: bool = False) -> Any:
        """`or` if `stop_at` is true, else `and`. The later operands get a branch only if they `may_act`, as
        by a store or an assertion. Otherwise nothing can tell that they were computed.
        """
        first = self.known(operands[0]())
        if len(operands) == 1:
            return first
        if not is_run_time(first):
            return first if bool(first) == stop_at else self._logical(operands[1:], stop_at, may_act)

        def later() -> Any:
            value = self._logical(operands[1:], stop_at, may_act)
            return value if is_run_time(value) or isinstance(value, (int, float)) else bool(value)

        if may_act and not getattr(unwrap(first), "rank", 0):
            arms: tuple[Thunk, Thunk] = (bool, later) if stop_at else (later, bool)
            rest = self.choose(first, *arms, operands[1:])
        else:
            rest = later()
        if all(
            isinstance(each, bool) or getattr(unwrap(each), "dtype", "") == "bool" for each in (first, rest)
        ):
            return first | rest if stop_at else first & rest
        return torch.where(truth(first), *((first, rest) if stop_at else (rest, first)))


def truth(value: Any) -> Any:
    if isinstance(value, Block) and value.value.rank:
        return apply("ne", value, 0)
    return wrap(builder().truth(unwrap(value)))
