"""The user's say in a derivative: `detach`, and a `torch.autograd.Function` that is applied to blocks."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from .. import _native, exc
from .registry import implements
from .values import Block, as_block, builder, unwrap


@implements("detach")
def detach(input: Any) -> Block:
    if isinstance(input, Block) and not input.dtype.is_floating_point:
        return input
    return Block(_native.detach(builder(), as_block(input)), getattr(input, "opaque", None))


class Context:
    """The `ctx` of a function on blocks."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, arguments))
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *blocks: Any) -> None:
        self.saved_tensors = tuple(map(_copy, blocks))

    def mark_non_differentiable(self, *blocks: Any) -> None:
        self.non_differentiable = blocks

    def save_for_forward(self, *_blocks: Any) -> None:
        pass

    def set_materialize_grads(self, _value: bool) -> None:
        pass


def forward(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Context) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(context, *args, **kwargs)
    result = function.forward(*args, **kwargs)
    function.setup_context(context, args, result)
    return result


def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Traces `forward` where it is called, and `backward` into a rule that only a derivative reads."""
    if kwargs or function.setup_context is not torch.autograd.Function.setup_context:
        args = _in_order(function, args, kwargs)
    context, inputs = Context(args), list(map(_copy, args))
    result = forward(function, tuple(map(_copy, args)), {}, context)
    results = list(result) if isinstance(result, tuple) else [result]
    floats = [at for at, each in enumerate(results) if _is_differentiable(each)]
    if not floats:
        return result
    outputs = [results[at].value for at in floats]
    given = dict(zip(floats, map(Block, _native.begin_rule(builder(), outputs)), strict=True))
    found = function.backward(context, *map(given.get, range(len(results))))
    pairs = _paired(function, inputs, found if isinstance(found, tuple) else (found,))
    values = [each.value for each, _ in pairs], [0.0 if it is None else unwrap(it) for _, it in pairs]
    for at, value in zip(floats, _native.end_rule(builder(), *values, outputs), strict=True):
        is_stopped = any(results[at] is each for each in context.non_differentiable)
        results[at] = detach(results[at]) if is_stopped else Block(value)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _in_order(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if function.setup_context is torch.autograd.Function.setup_context:
        raise TypeError("`apply` takes no keyword arguments")
    bound = inspect.signature(function.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def _paired(function: Any, inputs: list[Any], gradients: tuple[Any, ...]) -> list[tuple[Block, Any]]:
    """Each float block among the inputs, with its gradient."""
    name = f"`{function.__name__}.backward`"
    if len(gradients) < len(inputs) or any(each is not None for each in gradients[len(inputs) :]):
        cause = f"{name} gives {len(gradients)} gradients for {len(inputs)} arguments"
        raise exc.InvalidAPIUsage(cause, "Return one for each, or `None`.")
    for position, (given, gradient) in enumerate(zip(inputs, gradients, strict=False)):
        if gradient is not None and not isinstance(given, Block):
            cause = f"{name} gives a gradient for argument {position}, which is no block"
            raise exc.InvalidAPIUsage(cause, "Load a tensor before the call, and return `None` for the rest.")
    return [pair for pair in zip(inputs, gradients, strict=False) if _is_differentiable(pair[0])]


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Block) and value.dtype.is_floating_point and not value.opaque


def _copy(value: Any) -> Any:
    """An update of the original in place does not reach it."""
    return Block(value.value, value.opaque) if isinstance(value, Block) else value
