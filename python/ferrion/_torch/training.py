"""A call that a gradient passes through is two operators in a graph, neither of which writes a tensor.

The forward one makes an ordinary call, and also returns what that call's nodes save. The backward one runs
the host code again without its launches, gives the new nodes what was saved, and has autograd run them. So
PyTorch differentiates the host code here too, and nothing is held between the two but tensors of the graph.
Where that cannot be done, the backward operator runs the launches as well.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from .. import _autograd, exc
from .._tensors import storage_of
from .call import Call, Tensors, parse
from .kept import Saved
from .modes import autocast_as, with_autograd
from .packing import NotInGraph, unpack
from .results import Results, laid_out
from .tokens import recall

if TYPE_CHECKING:
    from .outline import Outline


class Training(NamedTuple):
    """The forward operator gives the call's new results, the written arguments, and then the extras: what
    is kept, and the generators' states of a random call.
    """

    call: Call
    kept: Results | None
    is_random: bool
    given: Sequence[int] = ()
    """In the backward operator, the results that have a gradient."""

    def text(self) -> str:
        return json.dumps([self.call.text(), *self[1:]], separators=(",", ":"))

    @property
    def ends(self) -> int:
        """How many results come before the extras."""
        return len(self.call.new) + len(self.call.written)

    @property
    def reused(self) -> list[int]:
        """The new results in which something that is kept lies."""
        return sorted(set(self.kept.numbers)) if self.kept else []


@functools.cache
def parse_training(text: str) -> Training:
    call, kept, *rest = json.loads(text)
    return Training(parse(call), Results.from_json(kept), *rest)


def record(call: Call, outline: Outline, tensors: Tensors, ints: Sequence[Any]) -> list[torch.Tensor]:
    """Gives the call's new results, and writes its arguments."""
    if len(call.written) > len(outline.written):
        raise NotInGraph("a gradient passes through a kernel that writes one of two views of a tensor")
    sources = [at for at, each in enumerate(tensors) if each.requires_grad]
    call = call._replace(expected=outline.results, requires_grad=sources)
    training = Training(call, outline.kept, outline.is_random)
    inputs = [each.clone() if at in call.written else each for at, each in enumerate(tensors)]
    made = FerrionGraphCall.apply(training, outline.differentiable, list(ints), *inputs)  # type: ignore[no-untyped-call]
    for at, written in zip(call.written, made[len(call.new) :], strict=True):
        tensors[at].copy_(written)
    return list(made[: len(call.new)])


class FerrionGraphCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, training: Training, differentiable: list[int], ints: list[Any], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        operator = torch.ops.ferrion.random_forward if training.is_random else torch.ops.ferrion.forward
        made = operator(training.text(), tensors, ints)
        ends, extras = made[: training.ends], made[training.ends :]
        ctx.training, ctx.ints, ctx.arguments = training, ints, len(tensors)
        ctx.save_for_backward(*tensors, *(ends[at] for at in training.reused), *extras)
        ctx.mark_non_differentiable(*(each for at, each in enumerate(ends) if at not in differentiable))
        ctx.set_materialize_grads(False)
        ctx.differentiable = differentiable
        return tuple(ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, count, found = ctx.saved_tensors, ctx.arguments, {}
        if given := {at: gradients[at] for at in ctx.differentiable if gradients[at] is not None}:
            training = ctx.training._replace(given=list(given))
            operator = torch.ops.ferrion.random_backward if training.is_random else torch.ops.ferrion.backward
            made = operator(training.text(), saved[:count], ctx.ints, saved[count:], list(given.values()))
            found = dict(zip(training.call.requires_grad, made, strict=True))
        return None, None, None, *map(found.get, range(count))


class _Run:
    """One ordinary call with autograd on, which leaves the operator's arguments as they are."""

    def __init__(self, training: Training, tensors: Tensors, ints: Sequence[Any], notes: bool) -> None:
        call, saved = training.call, Saved()
        self.tensors, self.numbers = call._replace(written=[]).leaves(
            (), [it.detach() for it in tensors], ints
        )
        self.sources = [self.tensors[at].requires_grad_() for at in call.requires_grad]
        with (
            with_autograd(),
            autocast_as(call.autocast),
            saved.noting() if notes else contextlib.nullcontext(),
        ):
            for at in call.written:
                self.tensors[at] = self.tensors[at].clone()
            args, kwargs = unpack(call.arguments, self.tensors, self.numbers)
            versions = _versions(call, self.tensors)
            result = recall(call.kernel)(*args, **kwargs)
            made = call.expected and call.expected.take(result, self.tensors, self.numbers)
        if made is None or versions != _versions(call, self.tensors):
            raise call.stale()
        self.ends, self.saved = [*made, *(self.tensors[at] for at in call.written)], saved
        self.kept: list[torch.Tensor] | None = None
        """`None` also if the nodes have saved other tensors than the graph expects."""
        if notes and training.kept and (described := saved.described(self.tensors, made)) is not None:
            self.kept = training.kept.take(described, self.tensors, self.numbers)


def _versions(call: Call, tensors: Tensors) -> list[int]:
    return [
        each._version for at, each in enumerate(tensors) if at not in call.written and not each.is_inference()
    ]


def _forward(text: str, tensors: Tensors, ints: Sequence[Any]) -> list[torch.Tensor]:
    training = parse_training(text)
    states = [get() for get, _ in _generators(training, tensors)]
    run = _Run(training, tensors, ints, notes=True)
    kept = run.kept or []
    if training.kept and run.kept is None:
        # The backward operator will find the same, and not read these.
        kept = training.kept.allocate(run.tensors, run.numbers)
        kept = [each.fill_(math.nan if each.is_floating_point() else 0) for each in kept]
    return [each.detach() for each in (*run.ends, *kept, *states)]


def _backward(
    text: str, tensors: Tensors, ints: Sequence[Any], extras: Tensors, gradients: Tensors
) -> list[torch.Tensor]:
    training, run = parse_training(text), None
    generators, reused = _generators(training, tensors), training.reused
    kept, states = (
        extras[len(reused) : len(extras) - len(generators)],
        extras[len(extras) - len(generators) :],
    )
    if training.kept:
        with _drawing_from(generators, states), _autograd.without_launches():
            run = _Run(training, tensors, ints, notes=True)
        if run.kept is not None:
            described = training.kept.assemble(kept, run.tensors, run.numbers)
            run.saved.supply(described, dict(zip(reused, extras, strict=False)))
    if run is None or run.kept is None:
        with _drawing_from(generators, states):
            run = _Run(training, tensors, ints, notes=False)
    pairs = [(run.ends[at], each) for at, each in zip(training.given, gradients, strict=True)]
    try:
        found = _differentiate(pairs, run.sources)
    except exc.NoDerivative:
        # A compiled backward pass is given zeros for the results that the loss does not use.
        found = _differentiate([pair for pair in pairs if pair[1].any()], run.sources)
    results, taken = [], set(map(storage_of, (*tensors, *extras, *gradients)))
    for source, gradient in zip(run.sources, found, strict=True):
        if gradient is None or storage_of(gradient) in taken:
            gradient = (
                torch.zeros_like(source) if gradient is None else torch.empty_like(source).copy_(gradient)
            )
        results.append(laid_out(gradient, torch.empty_like(source, device="meta").stride()))
        taken.add(storage_of(results[-1]))
    return results


def _differentiate(pairs: list[tuple[torch.Tensor, torch.Tensor]], sources: Tensors) -> Sequence[Any]:
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return [None] * len(sources)
    ends, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(ends, sources, gradients, retain_graph=True, allow_unused=True)


def _generators(training: Training, tensors: Tensors) -> list[tuple[Any, Any]]:
    """How to get and to set the state of each that a random call may draw from."""
    if not training.is_random:
        return []
    gpus = [
        (torch.get_device_module(it), it)
        for it in dict.fromkeys(each.device for each in tensors)
        if it.type != "cpu"
    ]
    return [(torch.get_rng_state, torch.set_rng_state)] + [
        (functools.partial(module.get_rng_state, gpu), functools.partial(module.set_rng_state, device=gpu))
        for module, gpu in gpus
    ]


@contextlib.contextmanager
def _drawing_from(generators: list[tuple[Any, Any]], states: Tensors) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (get, put), state in zip(generators, states, strict=True):
            stack.callback(put, get())
            put(state)
        yield


def _infer_forward(text: str, tensors: Tensors, ints: Sequence[Any]) -> list[torch.Tensor]:
    training = parse_training(text)
    call, kept = training.call, training.kept
    tensors, numbers = call._replace(written=[]).leaves((), tensors, ints)
    assert call.expected
    made = [
        *call.expected.allocate(tensors, numbers),
        *(torch.empty_like(tensors[at]) for at in call.written),
    ]
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        lengths = [len(get()) for get, _ in _generators(training, tensors)]
    states = [torch.empty(length, dtype=torch.uint8, device="cpu") for length in lengths]
    return [*made, *(kept.allocate(tensors, numbers) if kept else ()), *states]


def _infer_backward(text: str, tensors: Tensors, *_others: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensors[at]) for at in parse_training(text).call.requires_grad]


def define(library: Any) -> None:
    inputs = "str call, Tensor[] tensors, SymInt[] ints"
    for name, more, run, infer in [
        ("forward", "", _forward, _infer_forward),
        ("backward", ", Tensor[] extras, Tensor[] gradients", _backward, _infer_backward),
    ]:
        # A CUDA graph cannot read or set a generator's state.
        drawing = [torch.Tag.cudagraph_unsafe] + [torch.Tag.nondeterministic_seeded] * (name == "forward")
        for prefix, tags in ("", []), ("random_", drawing):
            library.define(
                f"{prefix}{name}({inputs}{more}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides, *tags)
            )
            library.impl(prefix + name, run, "CompositeExplicitAutograd")
            library.impl(prefix + name, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(f"ferrion::{prefix}{name}", infer, lib=library)
