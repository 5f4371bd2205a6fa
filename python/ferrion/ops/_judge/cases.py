"""A test's arguments, kept as bytes so that every use gets tensors of its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._names import Overload, bound

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Allocate = Callable[[int, str], torch.UntypedStorage]

_FREE = frozenset(["self", "input", "other", "mat1", "mat2", "weight", "bias", "src", "tensors", "values"])
_FREE |= {"grad_output", "grad_out", "grad"}
_TIED = frozenset(["mean", "save_mean", "logsumexp", "indices"])
"""A backward operator with one of these has other arguments that were computed from its input."""


def walk(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Applies the function to each `kind` in nested tuples, lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: walk(function, item, kind) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [walk(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def storage_id(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _allocate(size: int, device: str) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


@dataclasses.dataclass(frozen=True)
class _View:
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Packed(NamedTuple):
    """A value whose tensors keep their strides and their sharing of memory."""

    value: Any
    storages: list[tuple[str, bytearray]]

    @staticmethod
    def of(value: Any) -> Packed:
        numbers: dict[int, int] = {}
        storages: list[tuple[str, bytearray]] = []

        def view(x: Tensor) -> _View:
            if numbers.setdefault(storage_id(x), len(storages)) == len(storages):
                contents = bytearray(x.untyped_storage().nbytes())
                if contents:
                    torch.frombuffer(contents, dtype=torch.uint8).copy_(as_bytes(x.untyped_storage()))
                storages.append((x.device.type, contents))
            return _View(numbers[storage_id(x)], x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

        return Packed(walk(view, value), storages)

    def unpack(self, allocate: Allocate = _allocate) -> Any:
        storages = [allocate(len(contents), device) for device, contents in self.storages]
        for storage, (_, contents) in zip(storages, self.storages, strict=True):
            if contents:
                as_bytes(storage).copy_(torch.frombuffer(contents, dtype=torch.uint8))

        def tensor(view: _View) -> Tensor:
            storage = storages[view.storage]
            blank = torch.empty(0, dtype=view.dtype, device=storage.device)
            return blank.set_(storage, view.offset, view.shape, view.strides)

        return walk(tensor, self.value, _View)


@dataclasses.dataclass
class Case:
    """One call of an overload."""

    text: str
    """The arguments in the notation of traces."""
    make: Callable[[], Packed]
    kind: str = "sample"
    """Where it comes from. PyTorch refuses an `invalid` one, and so must the kernel."""
    group: str | None = None
    """Its group in BackendBench's scores, if it counts there."""
    is_timed: bool = False
    problem: Any = None
    """The module that it calls, if it is not an overload."""


def free_tensors(overload: Overload, arguments: Arguments) -> list[Tensor]:
    """The floating tensors that may hold any values without making the call meaningless."""
    given = list(bound(overload, *arguments))
    is_tied = "backward" in overload.name() and any(argument.name in _TIED for argument, _ in given)
    chosen = [
        value
        for at, (argument, value) in enumerate(given)
        if at == 0 or (argument.name in _FREE and not is_tied)
    ]
    return [x for x in tensors_in(chosen) if x.is_floating_point()]


def distinct(x: Tensor) -> Tensor:
    """A view without the dimensions that repeat an element."""
    return x.as_strided(
        [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)],
        x.stride(),
    )


def draw(x: Tensor, generator: torch.Generator, scale: float = 2.0) -> None:
    """Fills it with signed values of mixed magnitude. The generator is on its device."""
    target = distinct(x)
    values = torch.randn(
        target.shape, generator=generator, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32)
    )
    target.copy_(values * scale)


def sprinkle(x: Tensor, generator: torch.Generator, overload: Overload) -> None:
    """Puts extreme values in a few places. Sums get fewer, so that some of their results stay finite."""
    target, limits = distinct(x), torch.finfo(x.dtype)
    extremes = [math.nan, math.inf, -math.inf, 0.0, -0.0, limits.tiny, -1e-20, 1e-6, 100.0, -100.0]
    if "scaled_dot_product" in overload.name():
        # Where PyTorch's fused attention spreads a NaN, or a masked infinite gradient, depends on its tiles.
        del extremes[: 3 if "backward" in overload.name() else 1]
    if is_pointwise(overload):
        extremes += [limits.max, limits.min, 3e4, -3e4, 1.0, -1.0, 3.0, -3.0]
    values = target.flatten().clone()
    order = torch.randperm(values.numel(), generator=generator, device=x.device)
    count = min(len(extremes), values.numel() if is_pointwise(overload) else -(-values.numel() // 8))
    values[order[:count]] = torch.tensor(extremes[:count], device=x.device).to(x.dtype)
    target.copy_(values.view(target.shape))


def scatter_in_memory(x: Tensor, generator: torch.Generator, overload: Overload) -> Tensor:
    """The same values, with the dimensions in another order, gaps between them and an unaligned start."""
    order = torch.randperm(x.dim(), generator=generator, device=generator.device).tolist()
    if "scaled_dot_product" in overload.name():
        # PyTorch's fused attention gives wrong results unless the last dimension is dense.
        order.sort(key=lambda dim: dim != x.dim() - 1)
    strides, step = [0] * x.dim(), 2 if x.dim() == 1 else 1
    for dim in order:
        strides[dim], step = step, step * max(x.size(dim), 1) + 3
    return x.new_zeros(step + 1).as_strided(x.shape, strides, 1).copy_(x)


def is_pointwise(overload: Overload) -> bool:
    return torch.Tag.pointwise in overload.tags or "masked_fill" in overload.name()


def redrawn(overload: Overload, packed: Packed, generator: torch.Generator, kind: str = "fresh") -> Packed:
    """The call with new values. `strided` also moves them; `extreme` adds NaNs and the like."""
    arguments = packed.unpack()
    free = [x for x in free_tensors(overload, arguments) if x.device.type == generator.device.type]
    for x in free:
        draw(x, generator)
    if kind == "extreme":
        for x in free if is_pointwise(overload) else free[:1]:
            sprinkle(x, generator, overload)
    elif kind == "strided":
        moved = free or [x for x in tensors_in(arguments[0][:1]) if x.device.type == generator.device.type]
        replacements = {id(x): scatter_in_memory(x, generator, overload) for x in moved}
        arguments = walk(lambda x: replacements.get(id(x), x), arguments)
    return Packed.of(arguments)
