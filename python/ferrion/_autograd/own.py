"""A backward that the user has registered for a whole kernel."""

from __future__ import annotations

from typing import Any

import torch

from .. import exc
from .._dispatch import Dispatcher
from .._tensors import find, replace


def applies(kernel: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (kernel.own_backward and torch.is_grad_enabled()):
        return False
    return any(each.requires_grad for each in find(torch.Tensor, [args, kwargs]))


def call(kernel: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frame = _Frame(kernel, args, kwargs)
    results = FerrionOwnBackward.apply(frame, *find(torch.Tensor, [args, kwargs]))  # type: ignore[no-untyped-call]
    return _filled(frame.result, results)


class _Place:
    """Where a tensor stood."""


def _emptied(value: Any) -> Any:
    return replace(torch.Tensor, value, lambda _: _Place())


def _filled(form: Any, tensors: Any) -> Any:
    remaining = iter(tensors)
    return replace(_Place, form, lambda _: next(remaining))


class _Frame:
    def __init__(self, kernel: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kernel, self.arguments = kernel, _emptied((args, kwargs))
        self.result: Any = None

    def refusal(self, kind: type[exc.Base], cause: str, remedy: str) -> exc.Base:
        return kind(f"`{self.kernel.name}` {cause}", remedy, self.kernel.host_code.locations[0])


class FerrionOwnBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(frame: _Frame, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        detached = [each.detach() for each in tensors]
        floats = [each for each in detached if each.is_floating_point() and not each.is_inference()]
        versions = [each._version for each in floats]
        args, kwargs = _filled(frame.arguments, detached)
        with torch.enable_grad():
            result = frame.kernel(*args, **kwargs)
        results = tuple(find(torch.Tensor, result))
        if any(each.requires_grad for each in results):
            cause = "reads a tensor that needs a gradient, and that its registered backward is not given"
            raise frame.refusal(exc.NoDerivative, cause, "Pass that tensor as an argument.")
        if versions != [each._version for each in floats]:
            cause = "writes an argument, which a registered backward cannot follow"
            raise frame.refusal(exc.NoDerivative, cause, "Use a `torch.autograd.Function` with `mark_dirty`.")
        frame.result = _emptied(result)
        return tuple(each.detach() for each in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.frame, *tensors = inputs
        ctx.save_for_backward(*output, *tensors)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        frame, saved = ctx.frame, ctx.saved_tensors
        args, kwargs = _filled(frame.arguments, saved[len(given) :])
        bound = frame.kernel.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        results = _filled(frame.result, given), _filled(frame.result, saved)
        found = frame.kernel.own_backward(*results, *bound.args, **bound.kwargs)
        found = found if isinstance(found, tuple) else (found,)
        forms = frame.kernel.signature.bind(*frame.arguments[0], **frame.arguments[1]).arguments
        named = dict(zip(bound.arguments, found, strict=False))
        gradients: dict[_Place, Any] = {}
        for name, form in forms.items():
            places, value = list(find(_Place, form)), named.get(name)
            parts: list[Any] = list(find((torch.Tensor, type(None)), value))  # type: ignore[arg-type]
            if places and (name not in named or (value is not None and len(parts) != len(places))):
                cause = f"has a registered backward that gives no gradient in the form of `{name}`"
                raise frame.refusal(exc.InvalidAPIUsage, cause, "Return one for each argument, or `None`.")
            gradients.update(zip(places, parts, strict=False))
        return None, *map(gradients.get, find(_Place, frame.arguments))
