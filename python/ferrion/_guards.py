"""What a trace tells the dispatcher: where a launch finds its arguments, and when the trace still holds.

The dispatcher itself checks every fact in the kernel's signature (dtypes, constant sizes and strides,
alignment, offset width, multiples, capacities, alias sets, one device), so guards state only the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from . import _native, exc

Step = tuple[Literal["item", "attr", "size", "stride", "root", "call", "through"], Any]
"""`value[key]`, `getattr(value, key)`, `value.size(key)` or `value.stride(key)`; the object of the `Anchor`
`key`; `value(*key[0], **dict(key[1]))`; or `key(value)`.
"""

Path = tuple[Step, ...]
"""Leads from the tuple of a root loop's inputs to one value. A path that cannot be followed is a miss."""

Test = Literal["is", "equals", "type", "len", "keys", "lacks", "same", "alias", "other"]


class Anchor:
    """An object at which paths start, such as a class or a module's globals. It is compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Anchor) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


def path_to(value: object) -> Path:
    return (("root", Anchor(value)),)


def follow(path: Path, value: Any) -> Any:
    for kind, key in path:
        if kind == "item":
            value = value[key]
        elif kind == "attr":
            value = getattr(value, key)
        elif kind == "root":
            value = key.value
        elif kind == "call":
            value = value(*key[0], **dict(key[1]))
        else:
            value = key(value) if kind == "through" else getattr(value, kind)(key)
    return value


@dataclass(frozen=True)
class Guard:
    """`is`: the very object `expected`. `equals`: of its type and equal to it. `type`: of exactly that type.
    `len`: of that length. `keys`: a dict with that tuple of keys. `lacks`: the step `expected` finds nothing.

    The other three compare with the value at the path `expected`. `same`: an equal int. `alias`: that very
    object. `other`: another object.
    """

    path: Path
    test: Test
    expected: object


class Shared(NamedTuple):
    """What a root loop has to do with other ranks."""

    link: Any
    """Its `_ranks.launch.Link`."""
    facts: dict[str, Any]
    """What all of them must agree on."""
    views: frozenset[Path]
    """The tensors that Ferrion lends it, such as the other ranks' parts of an input."""


@dataclass(frozen=True)
class Trace:
    kernel: _native.IrKernel
    name: str
    location: exc.Location
    """Of the root loop."""
    tensors: tuple[Path, ...]
    """One for each tensor parameter of the kernel."""
    scalars: tuple[Path, ...]
    """One for each scalar parameter, the tensors' run-time sizes and strides among them."""
    guards: tuple[Guard, ...]
    device: torch.device | None
    """Where the tensors are; `None` if the loop touches no tensor."""
    shared: Shared | None = None
    draw: Callable[[object], None] | None = None
    """Is called with the inputs before each launch, to put new seeds where one of `tensors` leads."""
    lessons: Any = None
    """The tracer's `Lessons`, which the eager mode follows."""
