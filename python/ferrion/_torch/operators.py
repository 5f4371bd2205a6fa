"""The custom operators that stand for a kernel's call, and the choice among them.

Each takes a `Call` as JSON text, so a saved program needs nothing but Ferrion and the kernel's module.
"""

from __future__ import annotations

import functools
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from .. import exc
from .._tensors import storage_of
from . import gradients
from .modes import Autocast, autocast_as, current_autocast
from .packing import Form, Leaves, NotInGraph, pack, unpack
from .results import Layout, Results
from .tokens import recall

if TYPE_CHECKING:
    from .outline import Outline

_FORMAT = 2
_RESULT_COUNTS = range(13)
"""A mutating operator cannot return a list, so it has an overload for each number of results."""

_library = torch.library.Library("ferrion", "DEF")  # type: ignore[no-untyped-call]
_random_calls = itertools.count(1)

Tensors = Sequence[torch.Tensor]


class Call(NamedTuple):
    kernel: str
    arguments: Form
    floats: list[float | None]
    """One for each number of the arguments; `None` where it is the operator's next int."""
    autocast: Autocast
    written: list[int]
    """Where the written tensors go among all of them."""
    new: list[int]
    """Which of the results' tensors the operator returns."""
    identity: str
    """Keeps PyTorch from merging random calls."""
    expected: Results | None = None
    """Format 1 has none."""
    has_grad: bool = False
    requires_grad: Sequence[int] = ()
    format: int = _FORMAT

    def leaves(
        self, written: Tensors, others: Tensors, ints: Sequence[Any]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        tensors, remaining = list(others), iter(ints)
        for index, tensor in zip(self.written, written, strict=True):
            tensors.insert(index, tensor)
        return tensors, [next(remaining) if each is None else each for each in self.floats]

    def outline(self, tensors: Tensors, numbers: Sequence[Any]) -> Outline:
        from .outline import outline_of

        with autocast_as(self.autocast):
            return outline_of(recall(self.kernel), self.arguments, tensors, numbers)


@functools.cache
def _parse(text: str) -> Call:
    fields = json.loads(text)
    if fields.get("format") not in (1, _FORMAT):
        raise exc.Unsupported("another version of Ferrion saved this program", "Export it again.")
    if expected := fields.get("expected"):
        fields["expected"] = Results(*expected)._replace(layouts=list(map(Layout._make, expected[1])))
    return Call(**{name: value for name, value in fields.items() if name in Call._fields})


def is_making_graph() -> bool:
    """Whether `make_fx` is at work. Importing it takes long, and it cannot be before that."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None


def record_call(token: str, form: Form, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    """Calls the operator that suits the kernel's effects, and gives what the kernel would."""
    kernel = recall(token)
    if not any(map(is_fake, tensors)) and not is_making_graph():
        args, kwargs = unpack(form, tensors, numbers)
        return kernel(*args, **kwargs)
    if kernel.host_code.distribution:
        # A graph may copy a symmetric tensor, or drop a call that other ranks wait for.
        raise NotInGraph(f"`{kernel.name}` reaches other ranks, so it cannot be part of a graph")
    floats = [float(each) if isinstance(each, (float, torch.SymFloat)) else None for each in numbers]
    ints = [each for each, known in zip(numbers, floats, strict=True) if known is None]
    numbers = [each if known is None else known for each, known in zip(numbers, floats, strict=True)]
    call = Call(token, form, floats, current_autocast(), [], [], "")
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
    text = json.dumps(call._asdict(), separators=(",", ":"))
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
        cause = f"`{kernel.name}` no longer returns or writes what it did when its graph was made"
        remedy = "Make the graph again for these sizes and this state, as after `torch.compiler.reset()`."
        raise exc.Unsupported(cause, remedy, kernel.source.locate(kernel.source.parse()))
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
        return (call := _parse(text)), *call.leaves(*(((), *lists) if is_pure else lists))

    def returning(work: Callable[..., list[torch.Tensor]]) -> Callable[..., Any]:
        def operator(*args: Any) -> Any:
            made = work(*inputs(*args))
            return made if is_pure else made[0] if len(made) == 1 else tuple(made) or None

        return operator

    def differentiate(keys: Any, *args: Any) -> Any:
        """On real tensors the ordinary call tells autograd itself."""
        run = functools.partial(overload.redispatch, keys & torch._C._after_autograd_keyset, *args)
        if not torch.is_grad_enabled():
            return run()
        call, tensors, numbers = inputs(*args)
        if not any(tensor.requires_grad and is_fake(tensor) for tensor in tensors):
            return run()
        nodes = call.outline(tensors, numbers).needs_node
        # As in an ordinary call, a kernel may update a parameter whatever the gradient mode.
        with torch.set_grad_enabled(any(kind == "argument" for kind, _ in nodes)):
            made = run()
        places = {"argument": tensors, "result": dict(zip(call.new, _as_list(made), strict=True))}
        gradients.forbid(call.kernel, [places[kind][at] for kind, at in nodes], tensors)  # type: ignore[index]
        return made

    _library.define(name + signature, tags=(torch.Tag.needs_exact_strides, *tags))  # type: ignore[no-untyped-call]
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.ferrion, packet), variant or "default")
    _library.impl(name, returning(_run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(name, differentiate, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ferrion::{name}", returning(_infer), lib=_library)


def _define_all() -> None:
    inputs = "Tensor[] tensors, SymInt[] ints"
    _define("call", f"(str call, {inputs}) -> Tensor[]")
    _define("random_call", f"(str call, {inputs}) -> Tensor[]", torch.Tag.nondeterministic_seeded)
    for count in _RESULT_COUNTS:
        signature = f"(str call, Tensor(a!)[] written, {inputs}) -> ({', '.join(['Tensor'] * count)})"
        _define(f"mutating_call.results{count}", signature)
    gradients.define(_library)


_define_all()
