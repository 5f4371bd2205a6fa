"""Splits a call's arguments, or its results, into tensors, numbers and a form that JSON can hold.

Dynamo traces `pack`, so it keeps to the Python that Dynamo understands.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import torch

from .. import exc
from .._tensors import find
from .tokens import recall, remember, remember_code

Form = Sequence[Any]
"""A kind, such as "tuple", and then what that kind needs."""


class NotInGraph(exc.Unsupported, NotImplementedError):
    """For its second base, Dynamo ends the graph at the call, which then runs as an ordinary one."""

    remedy = "Call it between graphs, as `torch.compile` does without `fullgraph`."


class Leaves:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []


def pack(value: Any, leaves: Leaves) -> Form:
    if isinstance(value, torch.Tensor):
        leaves.tensors.append(value)
        return "tensor", len(leaves.tensors) - 1
    if value is None or isinstance(value, (bool, str)):
        return "value", value
    if isinstance(value, torch.SymBool):
        return "value", bool(value)
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        leaves.numbers.append(value)
        return "number", len(leaves.numbers) - 1
    if isinstance(value, torch.dtype):
        return "dtype", str(value)
    if isinstance(value, torch.device):
        return "device", str(value)
    if isinstance(value, (tuple, list)):
        return _pack_sequence(value, leaves)
    if isinstance(value, dict):
        return "dict", [_pack_all([key, item], leaves) for key, item in value.items()]
    if isinstance(value, functools.partial):
        return "partial", _pack_all([value.func, tuple(value.args), dict(value.keywords)], leaves)
    if isinstance(value, FunctionType):
        return _pack_function(value, leaves)
    if not isinstance(value, type) and hasattr(type(value), "__dataclass_fields__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "dataclass", remember(type(value)), pack(fields, leaves)
    name = getattr(value, "__name__", "")
    if callable(value) and getattr(torch, name, None) is value:
        return "named", f"torch:{name}"
    raise exc.UnsupportedPythonType(
        f"a graph cannot hold a {type(value).__name__} that a kernel takes or returns",
        "Use tensors, numbers, strings, functions, and tuples, lists, dicts or dataclasses of them.",
    )


def _pack_all(values: Sequence[Any], leaves: Leaves) -> list[Form]:
    return [pack(value, leaves) for value in values]


def _pack_sequence(value: Sequence[Any], leaves: Leaves) -> Form:
    if isinstance(value, torch.Size):
        return "size", _pack_all(value, leaves)
    if hasattr(value, "_fields"):
        return "namedtuple", remember(type(value)), _pack_all(value, leaves)
    return "list" if isinstance(value, list) else "tuple", _pack_all(value, leaves)


def _pack_function(function: FunctionType, leaves: Leaves) -> Form:
    # Older versions of Dynamo break the graph at these attributes, so they are read only where they matter.
    cells = []
    if function.__code__.co_freevars:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    keywords = function.__kwdefaults__ if function.__code__.co_kwonlyargcount else None
    if not cells and not function.__defaults__ and not keywords:
        return "named", remember(function)
    parts = _pack_all([cells, function.__defaults__, keywords], leaves)
    if torch.compiler.is_dynamo_compiling():
        return "function", parts, remember_code(function.__code__, function.__module__)
    return "function", parts, remember(function)


def unpack(form: Form, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    def each(forms: Sequence[Form]) -> list[Any]:
        return [unpack(item, tensors, numbers) for item in forms]

    match form:
        case "tensor", index:
            return tensors[index]
        case "number", index:
            return numbers[index]
        case "value", value:
            return value
        case "tuple", items:
            return tuple(each(items))
        case "dict", pairs:
            return dict(map(each, pairs))
        case "list", items:
            return each(items)
        case "size", items:
            return torch.Size(each(items))
        case "dtype", name:
            return vars(torch)[name.removeprefix("torch.")]
        case "device", name:
            return torch.device(name)
        case "named", token:
            return recall(token)
        case "namedtuple", token, items:
            return recall(token)._make(each(items))
        case "dataclass", token, fields:
            return _rebuild_dataclass(recall(token), unpack(fields, tensors, numbers))
        case "partial", parts:
            function, args, keywords = each(parts)
            return functools.partial(function, *args, **keywords)
        case "function", parts, token:
            return _rebuild_function(recall(token), *each(parts))
    raise exc.InvalidAPIUsage(f"a kernel's call in this program is damaged: {form!r:.80}", "Export it again.")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those in containers, and those that the functions there capture."""
    yield from find(torch.Tensor, value)
    for partial in find(functools.partial, value):
        yield from tensors_in([partial.func, partial.args, partial.keywords])
    for function in find(FunctionType, value):
        yield from find(torch.Tensor, [inspect.getclosurevars(function).nonlocals, function.__defaults__])


def named_in(form: Any) -> Iterator[str]:
    """The tokens of the functions in a form."""
    match form:
        case "named", str(token):
            yield token
        case "function", parts, str(token):
            yield from (token, *named_in(parts))
        case [*items]:
            yield from (token for item in items for token in named_in(item))


def _rebuild_dataclass(kind: type, fields: dict[str, Any]) -> Any:
    """Its `__init__` has run once already."""
    record: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _rebuild_function(original: FunctionType, cells: list[Any], defaults: Any, keywords: Any) -> FunctionType:
    closure = tuple(map(CellType, cells))
    function = FunctionType(original.__code__, original.__globals__, original.__name__, defaults, closure)
    function.__kwdefaults__ = keywords
    return function
