"""A distributed kernel has no derivative. A compiler traces the backward pass before anyone asks for it, so
there the error is an operator, which raises when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._autograd import no_derivative
from .tokens import recall


def forbid(token: str, targets: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> None:
    """Joins each of `targets` to the arguments that need a gradient, by a node whose backward raises."""
    sources = [each for each in arguments if each.requires_grad]
    for target in targets:
        others = (each for each in sources if each is not target)
        _Underivable.apply(target, token, *others)  # type: ignore[no-untyped-call]


class _Underivable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, target: torch.Tensor, token: str, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(target)
        context.token, context.like = (
            token,
            [(each.shape, each.dtype, each.device) for each in (target, *sources)],
        )
        return target

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        zero = torch.ops.ferrion.no_derivative(context.token, gradient)
        first, *others = (zero.to(device, dtype).expand(shape) for shape, dtype, device in context.like)
        return first, None, *others


def _raise_unless_zero(token: str, gradient: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass is given zeros for the outputs that the loss does not use."""
    if gradient.any():
        kernel = recall(token)
        raise no_derivative(kernel.name, kernel.host_code.locations[0])
    return gradient.new_zeros(())


def define(library: Any) -> None:
    library.define("no_derivative(str kernel, Tensor gradient) -> Tensor")
    library.impl("no_derivative", _raise_unless_zero, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "ferrion::no_derivative", lambda _, gradient: gradient.new_empty(()), lib=library
    )
