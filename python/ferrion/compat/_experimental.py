"""`helion.experimental.backward`, by autograd."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch

import ferrion

from .._tensors import find

_copies: weakref.WeakKeyDictionary[Any, dict[str, ferrion.Kernel[Any]]] = weakref.WeakKeyDictionary()


def backward(
    kernel: ferrion.Kernel[Any],
    grad_out: torch.Tensor | tuple[torch.Tensor, ...],
    *inputs: Any,
    return_code: bool = False,
    autotune: bool = False,
    autotune_effort: str | None = None,
) -> Any:
    """The gradient of each float tensor among `inputs`; one alone is given bare. With `return_code`, also the
    tile IR and the source of the kernels.
    """
    kernel = _with_effort(kernel, autotune_effort or ("quick" if autotune else "none"))
    given = [grad_out] if isinstance(grad_out, torch.Tensor) else list(grad_out)
    is_float = [isinstance(each, torch.Tensor) and each.is_floating_point() for each in inputs]
    args = [
        each.detach().requires_grad_() if flag else each for each, flag in zip(inputs, is_float, strict=True)
    ]
    sources = [each for each, flag in zip(args, is_float, strict=True) if flag]
    with torch.enable_grad():
        # A kernel that wrote a leaf would be taken for an optimiser's step.
        copies = [each.clone() if flag else each for each, flag in zip(args, is_float, strict=True)]
        results = list(find(torch.Tensor, kernel(*copies)))
    if len(given) > len(results):
        cause = f"`{kernel.name}` gives {len(results)} tensors, and `grad_out` has {len(given)}"
        raise ferrion.exc.InvalidAPIUsage(cause, "Pass one gradient for each result, in order.")
    pairs = [
        (it, gradient.reshape(it.shape))
        for it, gradient in zip(results, given, strict=False)
        if it.requires_grad
    ]
    ends, gradients = [end for end, _ in pairs], [gradient for _, gradient in pairs]
    found = torch.autograd.grad(ends, sources, gradients, materialize_grads=True)
    answer = found[0] if len(found) == 1 else found
    if not return_code:
        return answer
    return answer, *(ferrion.explain(kernel, args, show=[part]) for part in ("ir", "source"))


def _with_effort(kernel: ferrion.Kernel[Any], effort: str) -> ferrion.Kernel[Any]:
    if effort == kernel.settings.autotune_effort:
        return kernel
    if effort not in (known := _copies.setdefault(kernel, {})):
        settings = copy.copy(kernel.settings)
        settings.autotune_effort = effort
        known[effort] = ferrion.Kernel(kernel.fn, configs=kernel.configs, settings=settings, key=kernel.key)
        known[effort].own_backward = kernel.own_backward
    return known[effort]
