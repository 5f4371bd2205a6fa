"""Shows launches to autograd.

A tensor that a launch writes gets a node if it needs a gradient already, or if its new values come from a
tensor that does. Kernels have no derivatives, so the node's backward raises. The dispatcher comes here only
for a launch in which some tensor needs a gradient, or while forward mode is on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad

from . import exc
from ._guards import Trace

_F = TypeVar("_F", bound=Callable[..., torch.Tensor])

Backward = Callable[[torch.Tensor], Sequence["torch.Tensor | None"]]
"""From the gradient of a written tensor to those of its earlier contents and of its sources."""


def no_derivative(name: str, location: exc.Location | None) -> exc.NoDerivative:
    return exc.NoDerivative(f"a gradient reaches `{name}`, which has no derivative", location=location)


def _refusing(name: str, location: exc.Location | None) -> Backward:
    def backward(_gradient: torch.Tensor) -> NoReturn:
        raise no_derivative(name, location)

    return backward


class _Flow(NamedTuple):
    written: torch.Tensor
    sources: list[torch.Tensor]
    by_address: bool


def _flows(trace: Trace, tensors: Sequence[torch.Tensor]) -> list[_Flow]:
    flows = trace.gradient_flows
    if trace.shared:
        # What this rank sends, another rank sends to it. The views of their memory outlive the call.
        sent = sorted({each for _, sources, _ in flows for each in sources})
        flows = [
            (at, sent, by_address)
            for at, _, by_address in flows
            if trace.tensors[at] not in trace.shared.views
        ]
    return [
        _Flow(tensors[written], [tensors[each] for each in sources], by_address)
        for written, sources, by_address in flows
        if tensors[written].is_floating_point()
    ]


class Call:
    """The launches of one call. Writing a leaf that needs a gradient makes it an optimiser's step."""

    def __init__(self) -> None:
        self._is_step = False
        self._joined: list[torch.Tensor] = []
        """The tensors that needed no gradient before this call gave them a node."""

    def note_launch(self, trace: Trace, tensors: Sequence[torch.Tensor]) -> None:
        """Comes before the launch, while `tensors` still hold what it reads."""
        flows = _flows(trace, tensors)
        for written, sources, _ in flows:
            if any(map(_has_tangent, (written, *sources))):
                raise no_derivative(trace.name, trace.location)
        if not torch.is_grad_enabled():
            return
        if any(_is_leaf(flow.written) for flow in flows):
            self._become_step()
            return
        # Decided before the first node is made, since a tensor may be both written and a source.
        flows = [
            flow._replace(sources=[each for each in flow.sources if each.requires_grad]) for flow in flows
        ]
        for written, sources, by_address in flows:
            if sources and by_address:
                cause = f"`{trace.name}` stores values that need a gradient through a stack tensor"
                raise exc.NoDerivative(cause, location=trace.location)
            if sources or written.requires_grad:
                self._joined += [] if written.requires_grad else [_base(written)]
                _attach(written, sources, _refusing(trace.name, trace.location))

    def finish(self) -> None:
        if self._is_step:
            torch.set_grad_enabled(True)

    def _become_step(self) -> None:
        self._is_step = True
        torch.set_grad_enabled(False)
        for tensor in self._joined:
            tensor.detach_()


def as_one_launch(function: _F) -> _F:
    """Gives a node to the result of `function` alone, and none to the buffers that it keeps between calls."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        sources = [each for each in (*args, *kwargs.values()) if getattr(each, "requires_grad", False)]
        if not (sources and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        if result.is_floating_point() and not _is_leaf(result):
            _attach(result, sources, _refusing(function.__name__, None))
        return result

    return cast(_F, call)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_leaf(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf that needs a gradient, or a view of one."""
    base = _base(tensor)
    return base.is_leaf if base.requires_grad else tensor.requires_grad


def _attach(written: torch.Tensor, sources: Sequence[torch.Tensor], backward: Backward) -> None:
    """The node goes to the base, so that every view of it has it too."""
    if written._base is not None:
        # PyTorch refuses views from `unbind` and its like once their base has changed, since their own nodes
        # would then be wrong. No gradient passes this node, so that cannot happen here.
        internals: Any = torch._C._autograd
        internals._set_creation_meta(written, internals.CreationMeta.DEFAULT)
    _Write.apply(_base(written), backward, *sources)  # type: ignore[no-untyped-call]


class _Write(torch.autograd.Function):
    """Stands for what a launch writes into one tensor."""

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, backward: Backward, *_sources: torch.Tensor) -> torch.Tensor:
        ctx.gradients = backward
        ctx.mark_dirty(written)
        ctx.set_materialize_grads(False)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        earlier, *sources = ctx.gradients(gradient)
        return earlier, None, *sources
