"""Overloads, their names such as `add.Tensor`, and their folders such as `add__Tensor`."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import exc

Overload = Any
"""A `torch._ops.OpOverload`."""

ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_QUESTIONS = ("_local_scalar_dense", "is_same_size", "is_pinned", "promote_types", "result_type", "can_cast")
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def name_of(overload: Overload) -> str:
    return str(overload).removeprefix("aten.")


def is_problem(name: str) -> bool:
    """Whether it names a whole module. An overload's name has a dot."""
    return "." not in name


def folder_of(name: str) -> str:
    return name.replace(".", "__")


@functools.cache
def _names_by_folder() -> dict[str, str]:
    """Splitting a folder's name would go wrong for `__lshift__.Scalar` and its like, so all are encoded."""
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    table = {name: f"{name}.default" for name in names if "." not in name}
    return table | {folder_of(full): full for name in names for full in [table.get(name, name)]}


def name_of_folder(folder: str) -> str | None:
    return _names_by_folder().get(folder)


def canonical(text: str) -> str:
    """The full name for `relu`, `aten.relu.default` or `relu__default`."""
    given = text.strip().removeprefix("torch.ops.").removeprefix("aten.").removeprefix("aten::")
    if name := name_of_folder(folder_of(given)):
        return name
    known = sorted(set(_names_by_folder().values()))
    close = [name for name in known if name.startswith(f"{given}.")]
    close.sort(key=lambda name: not name.endswith(".Tensor"))
    close = close or difflib.get_close_matches(given if "." in given else f"{given}.default", known, n=3)
    remedy = f"Did you mean {' or '.join(close[:3])}?" if close else "Name an overload, such as add.Tensor."
    raise exc.UnknownOperator(f"PyTorch has no operator {text!r}.", remedy)


def overload_of(name: str) -> Overload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def bound(overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each argument that was given, after its entry in the schema."""
    for position, argument in enumerate(overload._schema.arguments):
        if position < len(args):
            yield argument, args[position]
        elif argument.name in kwargs:
            yield argument, kwargs[argument.name]


def has_backend_kernel(name: str, key: str) -> bool:
    """Whether PyTorch has a kernel of its own there, rather than a decomposition above autograd."""
    qualified, has = overload_of(name).name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has(qualified, each) for each in (key, *_EXPLICIT))


def computes(overload: Overload) -> bool:
    """Whether it does more than allocate, take a view or answer a question."""
    name = name_of(overload).partition(".")[0]
    is_view = overload.is_view or torch.Tag.inplace_view in overload.tags or name == "_unsafe_view"
    return not (is_view or name in ALLOCATIONS or name in _QUESTIONS)
