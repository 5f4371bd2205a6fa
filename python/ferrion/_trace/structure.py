"""The containers that device code can hold."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

from .libraries import is_library


def children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    is_record = isinstance(value, SimpleNamespace) or not (isinstance(value, type) or is_library(type(value)))
    attributes = getattr(value, "__dict__", None) if is_record else None
    return attributes if isinstance(attributes, dict) and not isinstance(value, Enum) else None


def parts(value: Any) -> Iterator[Any]:
    """`value` and all that it holds, each once."""
    pending, seen = [value], set[int]()
    while pending:
        if id(part := pending.pop()) not in seen:
            seen.add(id(part))
            pending += (children(part) or {}).values()
            yield part


def pairs(one: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    """Two values of one structure, and their parts side by side."""
    yield one, other
    theirs = children(other) or {}
    for key, child in (children(one) or {}).items():
        if key in theirs and theirs[key] is not child:
            yield from pairs(child, theirs[key])
