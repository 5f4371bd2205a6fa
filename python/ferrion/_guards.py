"""What a trace tells the dispatcher: where a launch finds its arguments, and when the trace still holds.

The dispatcher itself checks every fact in the kernel's signature (dtypes, constant sizes and strides,
alignment, offset width, multiples, capacities, alias sets, one device), so guards state only the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

    from ._native import IrKernel
    from ._trace.ranks import Shared

Step = tuple[Literal["item", "attr", "size", "stride"], object]
"""`value[key]`, `getattr(value, key)`, `value.size(key)` or `value.stride(key)`."""

Path = tuple[Step, ...]
"""Leads from the tuple of a root loop's inputs to one value. A path that cannot be followed is a miss."""


def follow(path: Path, value: Any) -> Any:
    for kind, key in path:
        if kind == "attr":
            value = getattr(value, str(key))
        else:
            value = value[key] if kind == "item" else getattr(value, kind)(key)
    return value


@dataclass(frozen=True)
class Guard:
    """`is`: the very object `expected`. `equals`: of its type and equal to it. `type`: of exactly that type.
    `len`: of that length. `keys`: a dict with that tuple of keys. `same`: equal to the value at the path
    `expected`.
    """

    path: Path
    test: Literal["is", "equals", "type", "len", "keys", "same"]
    expected: object


@dataclass(frozen=True)
class Trace:
    kernel: IrKernel
    tensors: tuple[Path, ...]
    """One for each tensor parameter of the kernel."""
    scalars: tuple[Path, ...]
    """One for each scalar parameter, the tensors' run-time sizes and strides among them."""
    guards: tuple[Guard, ...]
    device: torch.device | None
    """Where the tensors are; `None` if the loop touches no tensor."""
    new_tensors: tuple[int, ...] = ()
    """The tensor parameters that host code has surely allocated in the same call."""
    shared: Shared | None = None
    """What a distributed kernel has to do with other ranks."""
    warnings: tuple[Warning, ...] = ()
