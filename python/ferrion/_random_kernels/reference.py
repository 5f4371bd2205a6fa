"""The kernel language in plain PyTorch, with each loop's whole range as its one tile.

The generator only writes kernels whose results do not depend on the block sizes, so this gives them too.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .case import Case


class OutOfRange(Exception):
    pass


@dataclass
class Outcome:
    """What one call leaves behind."""

    storages: dict[str, torch.Tensor]
    history: tuple[str, list[int]]
    result: torch.Tensor | None = None
    raises: bool = False


class Tile:
    def __init__(self, begin: Any, end: Any) -> None:
        self.begin, self.end = int(begin), int(end)
        self.index = torch.arange(self.begin, max(self.begin, self.end), dtype=torch.int32)

    def __add__(self, offset: Any) -> Any:
        return self.index + offset


class Host:
    """A host tensor. Each index adds its own axes, in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.size = tensor.size

    def locate(self, indices: Any) -> tuple[torch.Tensor, ...]:
        indices = indices if isinstance(indices, (tuple, list)) else [indices]
        parts = []
        for index, size in zip(indices, self.tensor.shape, strict=True):
            index = torch.arange(size)[index] if isinstance(index, slice) else index
            parts.append(torch.as_tensor(index.index if isinstance(index, Tile) else index).long())
            if not ((parts[-1] >= 0) & (parts[-1] < size)).all():
                raise OutOfRange
        ranks = [part.dim() for part in parts]
        placed = [part.reshape([*part.shape] + [1] * sum(ranks[at + 1 :])) for at, part in enumerate(parts)]
        return torch.broadcast_tensors(*placed) if placed else ()  # type: ignore[no-untyped-call]

    def __getitem__(self, indices: Any) -> torch.Tensor:
        return self.tensor[self.locate(indices)].clone()

    def __setitem__(self, indices: Any, value: Any) -> None:
        self.tensor[self.locate(indices)] = torch.as_tensor(value).to(self.tensor.dtype)


def tile(*bounds: Any, block_size: object = None) -> list[Any]:
    if isinstance(bounds[0], list):
        begins = bounds[0] if len(bounds) == 2 else [0] * len(bounds[0])
        return [tuple(map(Tile, begins, bounds[-1]))]
    whole = Tile(*(0, *bounds)[-2:])
    return [whole] if len(whole.index) else []


def grid(*bounds: Any) -> Iterable[Any]:
    return (
        itertools.product(*map(range, bounds[0])) if isinstance(bounds[0], list) else range(*map(int, bounds))
    )


def full(shape: Sequence[Any], value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.full(
        [len(axis.index) if isinstance(axis, Tile) else axis for axis in shape], value, dtype=dtype
    )


def load(host: Host, indices: Any, extra_mask: torch.Tensor | None = None) -> torch.Tensor:
    value = host[indices]
    return value if extra_mask is None else torch.where(extra_mask, value, torch.zeros_like(value))


def store(host: Host, indices: Any, value: Any, extra_mask: torch.Tensor) -> None:
    host[indices] = torch.where(extra_mask, value.double(), host[indices].double())


def dot(a: torch.Tensor, b: torch.Tensor, acc: torch.Tensor | None = None) -> torch.Tensor:
    product = (a.double() @ b.double()).to(torch.int32 if a.dtype == torch.int8 else torch.float32)
    return product if acc is None else acc + product


def associative_scan(combine: Callable[..., Any], parts: Any, dim: int, reverse: bool = False) -> Any:
    if isinstance(parts, torch.Tensor):
        return associative_scan(lambda a, b: (combine(a, b),), (parts,), dim, reverse)[0]
    way = slice(None, None, -1 if reverse else 1)
    lanes = list(zip(*(part.unbind(dim) for part in parts), strict=True))[way]
    scanned = list(itertools.accumulate(lanes, lambda left, right: combine(*left, *right)))[way]
    return tuple(torch.stack(part, dim) for part in zip(*scanned, strict=True))


def cumsum(value: torch.Tensor, dim: int, reverse: bool) -> torch.Tensor:
    return (
        value.flip(dim).cumsum(dim, dtype=value.dtype).flip(dim)
        if reverse
        else value.cumsum(dim, dtype=value.dtype)
    )


def atomic_fold(how: str, host: Host, indices: Any, value: Any) -> torch.Tensor:
    """An atomic whose lanes may meet."""
    old, tensor = host[indices], host.tensor
    positions = torch.arange(tensor.numel()).reshape(tensor.shape)[host.locate(indices)]
    values = value.to(tensor.dtype).expand(old.shape).flatten()
    tensor.copy_(tensor.flatten().scatter_reduce(0, positions.flatten(), values, how).reshape(tensor.shape))
    return old


def atomic_update(
    change: Callable[..., torch.Tensor], host: Host, indices: Any, *values: torch.Tensor
) -> torch.Tensor:
    old = host[indices]
    host[indices] = change(old, *values)
    return old


def from_the_end(index: torch.Tensor, size: int) -> torch.Tensor:
    return torch.where(index < 0, index + size, index)


hl = types.SimpleNamespace(
    tile=tile,
    jagged_tile=lambda lengths: tile(lengths.max()),
    grid=grid,
    static_range=range,
    register_block_size=lambda size: size,
    specialize=lambda value: value,
    arange=lambda length: torch.arange(length, dtype=torch.int32),
    full=full,
    zeros=lambda shape, dtype: full(shape, 0, dtype),
    load=load,
    store=store,
    dot=dot,
    join=lambda a, b: torch.stack([a, b], -1),
    split=lambda value: value.unbind(-1),
    cumsum=cumsum,
    associative_scan=associative_scan,
    reduce=lambda combine, value, dim, other: functools.reduce(combine, value.unbind(dim)),
    atomic_add=functools.partial(atomic_fold, "sum"),
    atomic_max=functools.partial(atomic_fold, "amax"),
    atomic_min=functools.partial(atomic_fold, "amin"),
    atomic_and=functools.partial(atomic_update, torch.bitwise_and),
    atomic_or=functools.partial(atomic_update, torch.bitwise_or),
    atomic_xor=functools.partial(atomic_update, torch.bitwise_xor),
    atomic_xchg=functools.partial(atomic_update, lambda old, new: new),
    atomic_cas=functools.partial(
        atomic_update, lambda old, expected, new: torch.where(old == expected, new, old)
    ),
)


def run(case: Case) -> list[Outcome]:
    """The outcome of each of its calls."""
    namespace = {"hl": hl, "range": grid, "Host": Host, "from_the_end": from_the_end}
    (kernel, world), outcomes = case.function(namespace, reference=True), []
    for call in case.calls():
        call.enter(world)
        arguments, storages = call.arguments()
        try:
            result = kernel(
                *(Host(value) if isinstance(value, torch.Tensor) else value for value in arguments)
            )
            outcomes.append(Outcome(storages, world.history(), result))
        except OutOfRange:
            outcomes.append(Outcome(call.arguments()[1], world.history(), raises=True))
    return outcomes
