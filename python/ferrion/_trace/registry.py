"""The table from PyTorch's functions to what they mean on blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Implementation = Callable[..., Any]
_F = TypeVar("_F", bound=Implementation)

FUNCTIONS: dict[object, Implementation] = {}
VIEWS: set[Implementation] = set()
"""The implementations whose results, in PyTorch, share the memory of their first argument."""

_NAMESPACES = (torch, torch.Tensor, torch.special, torch.nn.functional)


def implements(*functions: object, view: bool = False) -> Callable[[_F], _F]:
    """Registers an implementation. A name stands for every function and method that PyTorch calls so."""

    def register(implementation: _F) -> _F:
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
