"""Shows launches to autograd.

A tensor that a launch writes gets a node if it needs a gradient already, or if its new values come from a
tensor that does. Kernels have no derivatives, so the node's backward raises. The dispatcher comes here only
for a launch in which some tensor needs a gradient, or while forward mode is on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from . import exc
from ._guards import Trace


def no_derivative(name: str, location: exc.Location | None) -> exc.NoDerivative:
    return exc.NoDerivative(
        f"a gradient reaches the kernel `{name}`, which has no derivative", location=location
    )


class Call:
    """The launches of one call. Once one writes a leaf that needs a gradient, the call is an optimiser's
    step.
    """

    def __init__(self) -> None:
        self._is_step = False
        self._joined: list[torch.Tensor] = []
        """The tensors that needed no gradient before this call gave them a node."""

    def note_launch(self, trace: Trace, tensors: Sequence[torch.Tensor]) -> None:
        """Comes before the launch, while `tensors` still hold what it reads."""
        flows = [
            (tensors[written], [tensors[each] for each in sources], by_address)
            for written, sources, by_address in trace.gradient_flows
            if tensors[written].is_floating_point()
        ]
        for written, sources, _ in flows:
            if any(forward_ad.unpack_dual(each).tangent is not None for each in (written, *sources)):
                raise no_derivative(trace.name, trace.location)
        if not torch.is_grad_enabled():
            return
        if any(_is_parameter(written) for written, _, _ in flows):
            self._become_step()
            return
        # Decided before the first node is made, since a tensor may be both written and a source.
        needed = [
            (written, [each for each in sources if each.requires_grad], at) for written, sources, at in flows
        ]
        for written, sources, by_address in needed:
            if sources and by_address:
                cause = f"`{trace.name}` stores values that need a gradient through a stack tensor"
                raise exc.NoDerivative(cause, location=trace.location)
            if sources or written.requires_grad:
                self._attach(trace, written, sources)

    def finish(self) -> None:
        if self._is_step:
            torch.set_grad_enabled(True)

    def _become_step(self) -> None:
        self._is_step = True
        torch.set_grad_enabled(False)
        for tensor in self._joined:
            tensor.detach_()

    def _attach(self, trace: Trace, written: torch.Tensor, sources: list[torch.Tensor]) -> None:
        """The node goes to the base, so that every view of it has it too."""
        base = _base(written)
        if base is not written:
            # PyTorch refuses views from `unbind` and its like once their base has changed, since their own
            # nodes would then be wrong. No gradient passes this node, so that cannot happen here.
            internals: Any = torch._C._autograd
            internals._set_creation_meta(written, internals.CreationMeta.DEFAULT)
        if not base.requires_grad:
            self._joined.append(base)
        _Launch.apply(base, trace, *sources)  # type: ignore[no-untyped-call]


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(tensor: torch.Tensor) -> bool:
    return any(each.requires_grad and each.is_leaf for each in (_base(tensor), tensor))


class _Launch(torch.autograd.Function):
    """Stands for what a launch writes into one tensor."""

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, trace: Trace, *_sources: torch.Tensor) -> torch.Tensor:
        ctx.trace = trace
        ctx.mark_dirty(written)
        ctx.set_materialize_grads(False)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        if gradient is not None:
            raise no_derivative(ctx.trace.name, ctx.trace.location)
        return (None,) * len(ctx.needs_input_grad)
