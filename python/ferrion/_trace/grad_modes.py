"""`torch.no_grad()` and its like in a helper. The blocks that are made inside are detached."""

from __future__ import annotations

import contextlib

import torch

from .context import current


class _SetGradEnabled(contextlib.ContextDecorator):
    def __init__(self, mode: bool) -> None:
        self._detaches = not mode

    def __enter__(self) -> None:
        self._before, current().detaches = current().detaches, self._detaches

    def __exit__(self, *_: object) -> None:
        current().detaches = self._before


class _NoGrad(_SetGradEnabled):
    def __init__(self) -> None:
        super().__init__(False)


class _EnableGrad(_SetGradEnabled):
    def __init__(self) -> None:
        super().__init__(True)


class _InferenceMode(_SetGradEnabled):
    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


GRAD_MODES: dict[type, type] = {
    torch.set_grad_enabled: _SetGradEnabled,
    torch.no_grad: _NoGrad,
    torch.enable_grad: _EnableGrad,
    torch.inference_mode: _InferenceMode,
}
