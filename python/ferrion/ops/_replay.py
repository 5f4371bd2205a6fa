"""Spares repeated calls of a built-in operator its host code, which takes longer than a small kernel does.

This is the recorder for `ferrion-py/src/dispatch/replay.rs`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from ._judge.cases import storage_id
from ._modes import DispatchMode
from ._names import ALLOCATIONS, Overload, name_of


class Recipe(NamedTuple):
    allocations: list[Tensor]
    allocators: list[Callable[[], Tensor]]
    results: list[int | None]
    """Positions among the tensor arguments and then the allocations."""
    is_tuple: bool


class _Allocations(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []
        self.does_more = False

    def __torch_dispatch__(self, overload: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = overload(*args, **kwargs or {})
        if name_of(overload).partition(".")[0] in ALLOCATIONS:
            self.made.append(result)
        elif not overload.is_view and overload is not torch.ops.aten.promote_types.default:
            self.does_more = True
        return result


def _record(
    function: Callable[..., Any], args: Any, kwargs: Any, given: Sequence[Tensor]
) -> tuple[Any, Recipe | None]:
    with _Allocations() as seen:
        result = function(*args, **kwargs or {})
    is_blind = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return result, None if seen.does_more or is_blind else _recipe(result, given, seen.made)


def _recipe(result: Any, given: Sequence[Tensor], made: list[Tensor]) -> Recipe | None:
    unclaimed = {storage_id(x): at for at, x in enumerate(made)}
    positions: list[int | None] = []
    for y in result if isinstance(result, tuple) else (result,):
        position = next((at for at, x in enumerate(given) if x is y), None)
        if y is not None and position is None:
            at = unclaimed.pop(storage_id(y), None)
            if at is None or y.storage_offset():
                return None
            # A result may be a view of its allocation, and is then allocated as it is returned.
            made[at], position = y, len(given) + at
        positions.append(position)
    allocators: list[Callable[[], Tensor]] = [
        functools.partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for x in made
    ]
    return Recipe(made, allocators, positions, isinstance(result, tuple))


def _settings() -> tuple[object, ...]:
    """All that the library reads beside its arguments."""
    precision = torch._C._get_fp32_precision_getter
    gpu = torch.cuda.is_initialized() and (  # type: ignore[no-untyped-call]
        torch._C._cuda_getDevice(),
        precision("cuda", "matmul") == "tf32",
        precision("cuda", "conv") == "tf32",
    )
    return torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), gpu


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    return _native.Replayer(function, _settings, _record)
