"""The table from PyTorch's functions to what they mean on blocks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Implementation = Callable[..., Any]
_F = TypeVar("_F", bound=Implementation)

FUNCTIONS: dict[object, Implementation] = {}
VIEWS: set[Implementation] = set()
"""The implementations whose results, in PyTorch, share the memory of their first argument."""

_NAMESPACES = (torch, torch.Tensor, torch.special, torch.nn.functional)


def constant(value: Any) -> Any:
    """A run-time number is compiled in; anything else is left alone."""
    return value._constant("a constant") if hasattr(type(value), "_constant") else value


def _taking_constants(implementation: _F) -> _F:
    """What is annotated as one of Python's own ints and bools, such as `dim` or `keepdim`, will be one."""
    wanted: set[int | str] = set()
    for position, each in enumerate(inspect.signature(implementation).parameters.values()):
        if each.annotation in ("int", "int | None", "bool", "bool | None"):
            wanted |= {each.name, position} if each.kind is each.POSITIONAL_OR_KEYWORD else {each.name}

    @functools.wraps(implementation)
    def call(*args: Any, **kwargs: Any) -> Any:
        return implementation(
            *(constant(each) if position in wanted else each for position, each in enumerate(args)),
            **{name: constant(each) if name in wanted else each for name, each in kwargs.items()},
        )

    return cast(_F, call) if wanted else implementation


def implements(*functions: object, view: bool = False) -> Callable[[_F], _F]:
    """Registers an implementation. A name stands for every function and method that PyTorch calls so."""

    def register(implementation: _F) -> _F:
        implementation = _taking_constants(implementation)
        if view:
            VIEWS.add(implementation)
        for function in functions:
            if isinstance(function, str):
                found = [getattr(space, function, None) for space in _NAMESPACES]
                FUNCTIONS.update({each: implementation for each in found if callable(each)})
            else:
                FUNCTIONS[function] = implementation
        return implementation

    return register


def by_name(name: str) -> Implementation | None:
    found = (getattr(space, name, None) for space in _NAMESPACES)
    return next((FUNCTIONS[each] for each in found if callable(each) and each in FUNCTIONS), None)


def method(name: str) -> Implementation | None:
    function = getattr(torch.Tensor, name, None)
    return FUNCTIONS.get(function) if callable(function) else None
