"""Times single calls."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from .cases import Arguments

_CACHE_BYTES = 1 << 28
_IDLE_WAIT_MS = 0.1


class Stopwatch:
    def __init__(self, device: str) -> None:
        self._scrub = (
            torch.empty(_CACHE_BYTES, dtype=torch.uint8, device=device) if device == "cuda" else None
        )

    def time(self, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, float]:
        """The result and the call's milliseconds. A GPU's cache starts cold, as in BackendBench."""
        args, kwargs = arguments
        if self._scrub is None:
            start = perf_counter()
            result = function(*args, **kwargs)
            return result, (perf_counter() - start) * 1e3
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._scrub.zero_()
        before.record()
        result = function(*args, **kwargs)
        after.record()
        after.synchronize()
        # Work on another stream shows as a wait for the whole device, which an idle one ends in microseconds.
        start = perf_counter()
        torch.cuda.synchronize()
        waited = (perf_counter() - start) * 1e3
        return result, before.elapsed_time(after) + (waited if waited > _IDLE_WAIT_MS else 0)
