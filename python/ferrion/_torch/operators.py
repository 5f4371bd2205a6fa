"""The custom operators that stand for a kernel's call, and the choice among them.

Each takes a `Call` as JSON text, so a saved program needs nothing but Ferrion and the kernel's module.
"""

from __future__ import annotations

import functools
import itertools
import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from .._autograd import own
from .._tensors import storage_of
from . import gradients, training, transformed
from .call import Call, Tensors, parse
from .modes import autocast_as, current_autocast
from .packing import Form, Leaves, NotInGraph, pack, unpack
from .tokens import recall

_RESULT_COUNTS = range(13)
"""A mutating operator cannot return a list, so it has an overload for each number of results."""

_library = torch.library.Library("ferrion", "DEF")  # type: ignore[no-untyped-call]
_random_calls = itertools.count(1)


def is_making_graph() -> bool:
    """Whether `make_fx` is at work. Importing it takes long, and it cannot be before that."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None


def record_call(token: str, form: Form, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    """Calls the operator that suits the kernel's effects, and gives what the kernel would."""
    kernel = recall(token)
    args, kwargs = unpack(form, tensors, numbers)
    if not (any(map(is_fake, tensors)) or is_making_graph()) or own.applies(kernel, args, kwargs):
        return kernel(*args, **kwargs)
    if kernel.host_code.distribution:
        # A graph may copy a symmetric tensor, or drop a call that other ranks wait for.
        raise NotInGraph(f"`{kernel.name}` reaches other ranks, so it cannot be part of a graph")
    floats = [float(each) if isinstance(each, (float, torch.SymFloat)) else None for each in numbers]
    ints = [each for each, known in zip(numbers, floats, strict=True) if known is None]
    numbers = [each if known is None else known for each, known in zip(numbers, floats, strict=True)]
    call = Call(token, form, floats, current_autocast(), [], [], "")
    if torch._C._are_functorch_transforms_active():
        return transformed.record(call, tensors, numbers, ints)
    outline = call.outline(tensors, numbers)
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    call = call._replace(
        written=[at for at, base in enumerate(bases) if any(base is bases[one] for one in outline.written)],
        new=outline.results.new(),
        identity=str(next(_random_calls)) if outline.is_random else "",
        expected=outline.results,
        has_grad=torch.is_grad_enabled(),
        requires_grad=[at for at, tensor in enumerate(tensors) if tensor.requires_grad],
    )
    return outline.results.assemble(_call_operator(call, outline.is_random, tensors, ints), tensors, numbers)


def _call_operator(call: Call, is_random: bool, tensors: Tensors, ints: list[Any]) -> Any:
    text = call.text()
    if not call.written:
        return (torch.ops.ferrion.random_call if is_random else torch.ops.ferrion.call)(text, tensors, ints)
    if len(call.new) not in _RESULT_COUNTS:
        cause = (
            f"in a graph, a kernel that writes an argument returns at most {_RESULT_COUNTS[-1]} new tensors"
        )
        raise NotInGraph(cause, "Pass the others as arguments too.")
    others = [tensor for index, tensor in enumerate(tensors) if index not in call.written]
    operator = getattr(torch.ops.ferrion.mutating_call, f"results{len(call.new)}")
    return _as_list(operator(text, [tensors[index] for index in call.written], others, ints))


def _as_list(made: Any) -> list[torch.Tensor]:
    return [made] if isinstance(made, torch.Tensor) else list(made or ())


def _run(call: Call, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    kernel, had_grad = recall(call.kernel), torch.is_grad_enabled()
    for at in () if had_grad else call.requires_grad:
        if not (at in call.written or tensors[at].requires_grad or tensors[at].is_inference()):
            tensors[at] = tensors[at].detach().requires_grad_()
    args, kwargs = unpack(call.arguments, tensors, numbers)
    watched = [each for at, each in enumerate(tensors) if at not in call.written and not each.is_inference()]
    versions = [tensor._version for tensor in watched]
    with autocast_as(call.autocast), torch.set_grad_enabled(had_grad or call.has_grad):
        results = kernel(*args, **kwargs)
    changed = {
        storage_of(each) for each, version in zip(watched, versions, strict=True) if each._version != version
    }
    made = call.expected.take(results, tensors, numbers) if call.expected else _in_format_1(call, results)
    if made is None or (changed and changed - {storage_of(tensors[at]) for at in call.written}):
        raise call.stale()
    return [each.detach() if each.requires_grad and not had_grad else each for each in made]


def _infer(call: Call, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    if call.expected:
        return call.expected.allocate(tensors, numbers)
    results = call.outline(tensors, numbers).results
    return _in_format_1(call, results.assemble(results.allocate(tensors, numbers), tensors, numbers))


def _in_format_1(call: Call, results: Any) -> list[torch.Tensor]:
    """There, results that share memory are copied apart."""
    leaves = Leaves()
    pack(results, leaves)
    found = [leaves.tensors[index] for index in call.new]
    storages = list(map(storage_of, found))
    return [each.clone() if storages.count(storages[at]) > 1 else each for at, each in enumerate(found)]


def _define(name: str, signature: str, *tags: Any) -> None:
    is_pure = "Tensor(a!)" not in signature

    def inputs(text: str, *lists: Any) -> tuple[Call, list[torch.Tensor], list[Any]]:
        return (call := parse(text)), *call.leaves(*(((), *lists) if is_pure else lists))

    def returned(made: list[torch.Tensor]) -> Any:
        return made if is_pure else made[0] if len(made) == 1 else tuple(made) or None

    def differentiate(keys: Any, *args: Any) -> Any:
        """On real tensors the ordinary call tells autograd itself."""
        run = functools.partial(overload.redispatch, keys & torch._C._after_autograd_keyset, *args)
        if not torch.is_grad_enabled():
            return run()
        call, tensors, numbers = inputs(*args)
        if not any(each.requires_grad and (is_fake(each) or is_making_graph()) for each in tensors):
            return run()
        if (outline := call.outline(tensors, numbers)).differentiable:
            return returned(training.record(call, outline, tensors, args[-1]))
        # As in an ordinary call, a kernel may update a parameter whatever the gradient mode.
        with torch.no_grad():
            return run()

    _library.define(name + signature, tags=(torch.Tag.needs_exact_strides, *tags))  # type: ignore[no-untyped-call]
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.ferrion, packet), variant or "default")
    _library.impl(name, lambda *args: returned(_run(*inputs(*args))), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(name, differentiate, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(
        f"ferrion::{name}", lambda *args: returned(_infer(*inputs(*args))), lib=_library
    )


def _define_all() -> None:
    inputs = "Tensor[] tensors, SymInt[] ints"
    _define("call", f"(str call, {inputs}) -> Tensor[]")
    _define("random_call", f"(str call, {inputs}) -> Tensor[]", torch.Tag.nondeterministic_seeded)
    for count in _RESULT_COUNTS:
        signature = f"(str call, Tensor(a!)[] written, {inputs}) -> ({', '.join(['Tensor'] * count)})"
        _define(f"mutating_call.results{count}", signature)
    gradients.define(_library)
    training.define(_library)
    transformed.define(_library)


_define_all()
