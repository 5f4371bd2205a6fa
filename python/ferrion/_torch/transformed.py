"""A call inside `torch.vmap` or another transform of `torch.func`, in a graph.

It is one operator, which is told the transforms, and applies them to an ordinary call when it runs. Each rule
of its node is the same operator with one transform more.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from .._tensors import example_of
from .call import Call, Tensors, parse
from .modes import autocast_as, with_autograd
from .packing import Leaves, NotInGraph, pack, unpack
from .tokens import recall

Transforms = Sequence[Sequence[Any]]
"""Outermost first: `("vmap", dims)`, or `("vjp" or "jvp", count, inputs, results)`. The last two
differentiate some results by some inputs, of which there are `count`, and take the gradients or tangents
after those.
"""


def record(call: Call, tensors: Tensors, numbers: Sequence[Any], ints: Sequence[Any]) -> Any:
    examples = [example_of(each).detach() for each in tensors]
    outline = call.outline(examples, numbers)
    is_plain = all(
        each.argument is None and not each.within and None not in each.sizes
        for each in outline.results.layouts
    )
    if outline.written or outline.is_random or not is_plain:
        cause = "inside a transform of `torch.func`, a graph holds only a kernel that is not random"
        raise NotInGraph(f"{cause}, writes no argument, and returns new tensors of known sizes")
    made = _Transformed.apply(_Frame(call._replace(expected=outline.results), (), ints), *tensors)  # type: ignore[no-untyped-call]
    return outline.results.assemble(made, tensors, numbers)


class _Frame:
    """A transform would take a tuple apart."""

    def __init__(self, call: Call, transforms: Transforms, ints: Sequence[Any]) -> None:
        self.call, self.transforms, self.ints = call, transforms, ints

    def apply(self, transform: Sequence[Any], *tensors: torch.Tensor) -> Any:
        return _Transformed.apply(_Frame(self.call, (transform, *self.transforms), self.ints), *tensors)  # type: ignore[no-untyped-call]


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(frame: _Frame, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(
            torch.ops.ferrion.transformed(
                frame.call.text(), json.dumps(frame.transforms), tensors, frame.ints
            )
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.frame, *tensors = inputs
        ctx.floats, ctx.results = (
            [at for at, each in enumerate(output) if each.is_floating_point()],
            len(output),
        )
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        tensors, inputs = (
            ctx.saved_tensors,
            [at for at, needs in enumerate(ctx.needs_input_grad[1:]) if needs],
        )
        results = [at for at in ctx.floats if given[at] is not None]
        found = (
            ctx.frame.apply(("vjp", len(tensors), inputs, results), *tensors, *(given[at] for at in results))
            if results
            else ()
        )
        return None, *map(dict(zip(inputs, found, strict=False)).get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _frame: None, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        inputs = [at for at, each in enumerate(given) if each is not None]
        found = ctx.frame.apply(
            ("jvp", len(given), inputs, ctx.floats), *ctx.saved_tensors, *(given[at] for at in inputs)
        )
        return tuple(map(dict(zip(ctx.floats, found, strict=True)).get, range(ctx.results)))

    @staticmethod
    def vmap(_info: Any, dims: Sequence[int | None], frame: _Frame, *tensors: torch.Tensor) -> Any:
        return frame.apply(("vmap", dims[1:]), *tensors), 0


def _run(
    call: Call, ints: Sequence[Any], transforms: Transforms, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    inner = functools.partial(_run, call, ints, transforms[1:])
    match transforms[:1]:
        case [("vmap", dims)]:
            return torch.vmap(inner, tuple(dims))(*tensors)
        case [(kind, count, inputs, results)]:

            def part(*varied: torch.Tensor) -> list[torch.Tensor]:
                changed = dict(zip(inputs, varied, strict=True))
                made = inner(*(changed.get(at, each) for at, each in enumerate(tensors[:count])))
                return [made[at] for at in results]

            primals, others = tuple(tensors[at] for at in inputs), tensors[count:]
            if kind == "jvp":
                return torch.func.jvp(part, tuple(map(torch.clone, primals)), others)[1]  # type: ignore[no-any-return]
            return list(torch.func.vjp(part, *primals)[1](list(others)))
    args, kwargs = unpack(call.arguments, *call.leaves((), tensors, ints))
    pack(recall(call.kernel)(*args, **kwargs), leaves := Leaves())
    return leaves.tensors


def _allocate(
    call: Call, ints: Sequence[Any], transforms: Transforms, tensors: Tensors
) -> list[torch.Tensor]:
    inner = functools.partial(_allocate, call, ints, transforms[1:])
    match transforms[:1]:
        case [("vmap", dims)]:
            pairs = list(zip(tensors, dims, strict=True))
            size = next(each.size(dim) for each, dim in pairs if dim is not None)
            made = inner([each if dim is None else each.select(dim, 0) for each, dim in pairs])
            return [each.new_empty(size, *each.shape) for each in made]
        case [("vjp", _, inputs, _)]:
            return [tensors[at].new_empty(tensors[at].shape) for at in inputs]
        case [("jvp", count, _, results)]:
            return list(map(inner(tensors[:count]).__getitem__, results))
    assert call.expected
    return call.expected.allocate(*call.leaves((), tensors, ints))


def _infer(text: str, transforms: str, tensors: Tensors, ints: Sequence[Any]) -> list[torch.Tensor]:
    return _allocate(parse(text), ints, json.loads(transforms), tensors)


def _operator(text: str, transforms: str, tensors: Tensors, ints: Sequence[Any]) -> list[torch.Tensor]:
    call, results = parse(text), _infer(text, transforms, tensors, ints)
    with with_autograd(), autocast_as(call.autocast):
        made = _run(call, ints, json.loads(transforms), *(each.detach() for each in tensors))
    if [each.shape for each in made] != [each.shape for each in results]:
        raise call.stale()
    return [result.copy_(each.detach()) for result, each in zip(results, made, strict=True)]


def define(library: Any) -> None:
    library.define(
        "transformed(str call, str transforms, Tensor[] tensors, SymInt[] ints) -> Tensor[]",
        tags=torch.Tag.needs_exact_strides,
    )
    library.impl("transformed", _operator, "CompositeExplicitAutograd")
    library.impl("transformed", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake("ferrion::transformed", _infer, lib=library)
