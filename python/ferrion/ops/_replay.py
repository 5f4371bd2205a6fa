"""Spares repeated calls of a built-in operator its host code, which takes longer than a small kernel does.

`ferrion-py/src/dispatch/replay.rs` runs the program that is recorded here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._backend import gpu_of
from .._record import Allocate, Launch, Recorder, Recording
from .._tensors import storage_of


class Recipe(NamedTuple):
    program: _native.Program
    launches: list[tuple[Any, ...]]
    allocators: list[Callable[[], Tensor]]
    results: list[int | None]
    """Positions among the tensor arguments and then the allocations."""
    is_tuple: bool


def _record(
    function: Callable[..., Any], args: Any, kwargs: Any, given: Sequence[Tensor]
) -> tuple[Any, Recipe | None]:
    with Recorder(function.__name__, given) as recorder:
        result = function(*args, **kwargs or {})
    is_blind = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    recording = recorder.recording
    does_more = not recording.is_whole or not all(
        isinstance(step, (Allocate, Launch)) for step in recording.steps
    )
    return result, None if does_more or is_blind else _recipe(recording, result, given)


def _recipe(recording: Recording, result: Any, given: Sequence[Tensor]) -> Recipe | None:
    made = [step.tensor for step in recording.steps if isinstance(step, Allocate)]
    unclaimed = {storage_of(x): at for at, x in enumerate(made)}
    positions: list[int | None] = []
    for y in result if isinstance(result, tuple) else (result,):
        position = next((at for at, x in enumerate(given) if x is y), None)
        if y is not None and position is None:
            at = unclaimed.pop(storage_of(y), None)
            if at is None or y.storage_offset():
                return None
            # A result may be a view of its allocation, and is then allocated as it is returned.
            made[at], position = y, len(given) + at
        positions.append(position)
    allocators: list[Callable[[], Tensor]] = [
        functools.partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for x in made
    ]
    launches = [
        (step.trace, step.executable, gpu_of(step.trace.device) if step.trace.device else None)
        for step in recording.steps
        if isinstance(step, Launch)
    ]
    recording.result = made
    program = recording.program(parameters=[(str(at), x) for at, x in enumerate(given)])
    return Recipe(program, launches, allocators, positions, isinstance(result, tuple))


def settings() -> tuple[object, ...]:
    """All that the library reads beside its arguments."""
    precision = torch._C._get_fp32_precision_getter
    gpu = torch.cuda.is_initialized() and (  # type: ignore[no-untyped-call]
        torch._C._cuda_getDevice(),
        precision("cuda", "matmul") == "tf32",
        precision("cuda", "conv") == "tf32",
    )
    return torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), gpu


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    return _native.Replayer(function, settings, _record)
