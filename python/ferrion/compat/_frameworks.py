"""What frameworks import from Helion to set up its tuner and its launches."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import exc
from .._bound import BoundKernel
from .._config import Config


class BaseAutotuner(abc.ABC):
    """What the setting `autotuner_fn` gives, for a bound kernel and its arguments."""

    @abc.abstractmethod
    def autotune(self, *, skip_cache: bool = False) -> Config: ...


class Search(BaseAutotuner):
    """Ferrion's one search, which stands for each of Helion's. Their own options have no meaning for it."""

    def __init__(self, kernel: BoundKernel[Any], args: Sequence[Any], **_options: Any) -> None:
        self.kernel, self.args = kernel, args

    def autotune(self, *, skip_cache: bool = False) -> Config:
        return self.kernel.autotune(self.args, force=skip_cache)


def set_triton_allocator() -> None:
    """There is nothing to set: a launch's workspace always comes from PyTorch's allocator."""


def default_launcher(*_args: object, **_kwargs: object) -> NoReturn:
    cause = "Ferrion launches its own kernels, and has no launcher for Triton's"
    raise exc.Unsupported(cause, "Call the Triton kernel itself: `kernel[grid](*args)`.")
