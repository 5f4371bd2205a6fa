"""A distributed kernel as an operator under `torch.compile`. Its effect is ordered, as that of a collective
is.

A graph treats tensors as values, and copies them at will. Symmetric memory is a place, which other ranks
access at times that the graph does not know. So the operator declares no write to it, and as long as only
distributed kernels use it, they get the very tensor. If the graph uses it too, the operator copies what the
graph has written into its place, and gives a copy back, which the graph reads from then on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Node
from torch.fx.experimental import proxy_tensor

from .. import exc
from .._guards import follow
from .._integers import example
from .._kernel import Kernel
from .._ranks.handle import Handle, Region, registry
from .._ranks.ordering import keep_in_order, never_recomputed
from .._ranks.pytorch_memory import bytes_at
from .._record import Launch, Recorder
from .._record.private import PrivateMemory, span_of
from .._record.recording import View
from .._record.rehearsal import Rehearsal
from .._tensors import find, storage_of
from . import gradients
from .modes import Autocast, autocast_as, current_autocast
from .packing import Form, Leaves, NotInGraph, pack, unpack
from .tokens import recall

Tensors = Sequence[torch.Tensor]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_OVERWRITES = ("copy_", "fill_", "zero_")
_ASKS_FOR_NO_CONTENTS = (
    "size",
    "stride",
    "numel",
    "dim",
    "empty_like",
    "zeros_like",
    "new_empty",
    "new_zeros",
)
_REMEDY = (
    "Leave it to distributed kernels, which can take values and return copies, or use it outside the graph."
)


class _Outline(NamedTuple):
    """What a rehearsal shows of a call."""

    form: Form
    results: list[Any]
    """For each tensor: the position of the argument that it is, or else its shape, dtype and device."""
    numbers: list[Any]
    written: list[int]
    """Positions of ordinary arguments."""
    used: set[Handle]
    pushed_to: set[Handle]
    """The allocations that it writes on other ranks, and that they therefore write here."""
    waits: bool
    is_derived: bool
    """Whether it reads a tensor that needs a gradient."""


@dataclasses.dataclass
class _Site:
    """One call in one graph."""

    token: str
    form: Form
    floats: list[float | None]
    autocast: Autocast
    places: dict[int, torch.Tensor]
    """The symmetric arguments, by position. They do not keep their memory alive."""
    storages: dict[int, object]
    """Those of Dynamo's tensors for them, where they are whole inputs of the graph."""
    outline: _Outline
    copied_in: list[int]
    copied_out: list[int] | None = None
    """It is known once the whole graph is."""


_sites: dict[int, _Site] = {}
_numbers = itertools.count()
_earlier: weakref.WeakKeyDictionary[Any, list[_Outline]] = weakref.WeakKeyDictionary()
"""The calls that each of Dynamo's graphs has so far."""


def new_site() -> int:
    return next(_numbers)


class _WholeRehearsal(Rehearsal):
    launch = Recorder.launch


def _rehearse(kernel: Kernel[Any], form: Form, tensors: Tensors, numbers: Sequence[Any]) -> _Outline:
    with contextlib.closing(PrivateMemory()) as memory, torch.no_grad():
        rehearsal = _WholeRehearsal(kernel.name, memory)
        for tensor in tensors:
            rehearsal.recording.add_buffer(tensor, is_given=True)
        results_form = pack(
            rehearsal.run(kernel.host_code, *unpack(form, tensors, numbers)), leaves := Leaves()
        )
    recording, regions, waits, is_derived = rehearsal.recording, list[tuple[Region, bool]](), False, False
    for step in recording.steps:
        if not isinstance(step, Launch):
            continue
        waits |= "= pause " in step.trace.kernel.whole_text()
        for position, path in enumerate(step.trace.tensors):
            tensor = follow(path, step.inputs)
            is_derived |= any(
                each.requires_grad and storage_of(each) == storage_of(tensor) for each in tensors
            )
            if region := registry.find(tensor.data_ptr()):
                regions.append((region, position in step.trace.kernel.written()))
            elif any(tensor is each for each in recording.captured) and not (
                step.trace.shared and path in step.trace.shared.views
            ):
                cause = "the kernel captures a tensor, whose other uses the graph could not order it with"
                raise NotInGraph(cause, "Pass the tensor as an argument.", step.location)
    if recording.reads_data or (kernel.host_code.registered_sites and leaves.tensors):
        raise NotInGraph("what this distributed kernel returns may depend on data or on its config")
    return _Outline(
        results_form,
        [_result(each, tensors) for each in leaves.tensors],
        leaves.numbers,
        [
            at
            for at, each in enumerate(tensors)
            if recording.writes(each) and not registry.find(each.data_ptr())
        ],
        {region.handle for region, _ in regions if not region.is_pad},
        {region.handle for region, writes in regions if writes and region.is_peers and not region.is_pad},
        waits or kernel.host_code.roots > 1,
        is_derived,
    )


def _result(tensor: torch.Tensor, arguments: Tensors) -> Any:
    for position, argument in enumerate(arguments):
        if argument is tensor:
            return position
    if storage_of(tensor) in map(storage_of, arguments) or registry.find(tensor.data_ptr()):
        cause = "this distributed kernel returns a view of an argument, or of symmetric memory"
        raise NotInGraph(cause, "Return the argument itself, or a copy.")
    return tuple(tensor.shape), tensor.dtype, tensor.device


def _graph() -> Any:
    return InstructionTranslator.current_tx().output


def _symmetric_inputs() -> dict[object, tuple[Any, Region]]:
    """By the storage of Dynamo's tensor."""
    given = (node.meta.get("grapharg") for node in _graph().root_tracer.graph.find_nodes(op="placeholder"))
    inputs = (each for each in given if each and each.is_tensor and type(each.example) in _PLAIN)
    found = ((each, registry.find(each.example.data_ptr())) for each in inputs)
    return {storage_of(each.fake_tensor): (each, region) for each, region in found if region}


def _storage_in(node: Node) -> object:
    value = node.meta.get("example_value")
    return storage_of(value) if type(value) is torch._subclasses.FakeTensor else None


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _uses(handles: set[Handle]) -> Iterator[tuple[Node, object]]:
    """The nodes so far that use the contents of these allocations without being distributed kernels, each
    with the storage that it uses.
    """
    output = _graph()
    storages = {storage for storage, (_, region) in _symmetric_inputs().items() if region.handle in handles}
    graphs = [each.graph for each in output.tracers]
    graphs += [each.graph for each in output.nn_modules.values() if isinstance(each, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call")):
        if node.target is record_call or isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        for source in node.all_input_nodes:
            storage = _storage_in(source)
            if storage not in storages or _name(node) in _ASKS_FOR_NO_CONTENTS:
                continue
            # A view is another tensor on that storage, whereas an update gives the same one.
            if _storage_in(node) != storage or node.meta["example_value"] is source.meta["example_value"]:
                yield node, storage


def _positions(site: _Site, storages: set[object]) -> list[int]:
    if not storages <= set(site.storages.values()):
        cause = f"the graph uses symmetric memory that `{recall(site.token).name}` is not given as a whole"
        raise NotInGraph(cause, _REMEDY)
    return [position for position, storage in site.storages.items() if storage in storages]


def _new_site(token: str, form: Form, tensors: Tensors, numbers: Sequence[Any]) -> _Site:
    """Host code is rehearsed on the real symmetric memory, and on zeros of the other tensors' sizes."""
    kernel, inputs, autocast = recall(token), _symmetric_inputs(), current_autocast()
    views, storages = [], dict[int, object]()
    for position, tensor in enumerate(tensors):
        view = View(0, tensor.dtype, 0, tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())))
        address = None
        if given := inputs.get(storage_of(tensor)):
            offset = int(tensor.storage_offset()) - int(given[0].fake_tensor.storage_offset())
            address = given[0].example.data_ptr() + offset * tensor.element_size()
            storages |= {position: storage_of(tensor)} if tensor is given[0].fake_tensor else {}
        views.append((view, tensor.device, address, tensor.requires_grad))

    def real(view: View, device: torch.device, address: int | None, requires_grad: bool) -> torch.Tensor:
        size = len(span_of(view))
        memory = (
            torch.zeros(size, dtype=torch.uint8, device=device)
            if address is None
            else bytes_at(address, size, device)
        )
        return (
            memory.view(view.dtype)
            .as_strided(view.sizes, view.strides)
            .detach()
            .requires_grad_(requires_grad)
        )

    def rehearse(numbers: Sequence[Any]) -> tuple[_Outline, dict[int, torch.Tensor]]:
        reals = [real(*each) for each in views]
        gpu = next((each.device for each in reals if each.is_cuda), None)
        with autocast_as(autocast), torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
            places = {at: each.detach() for at, each in enumerate(reals) if views[at][2] is not None}
            return _rehearse(kernel, form, reals, numbers), places

    floats = [float(each) if isinstance(each, (float, torch.SymFloat)) else None for each in numbers]
    values = [example(each) if known is None else known for each, known in zip(numbers, floats, strict=True)]
    # Tracers keep their modes per thread.
    with ThreadPoolExecutor(1) as other_thread:
        outline, places = other_thread.submit(rehearse, values).result()
        for at, number in enumerate(numbers):
            if isinstance(number, torch.SymInt):
                other = other_thread.submit(rehearse, [*values[:at], 2 * values[at] + 1, *values[at + 1 :]])
                if other.exception() or other.result()[0] != outline:
                    int(number)  # The graph then holds for this value only.
    site = _Site(token, form, floats, autocast, places, storages, outline, [])
    for at in outline.written:
        if any(each is not tensors[at] and storage_of(each) == storage_of(tensors[at]) for each in tensors):
            raise NotInGraph(
                f"`{kernel.name}` writes a tensor that shares memory with another of its arguments"
            )
    site.copied_in = _positions(site, _written_so_far(site, kernel.name))
    _earlier.setdefault(_graph().root_tracer, []).append(outline)
    return site


def _written_so_far(site: _Site, name: str) -> set[object]:
    """The storages whose values the graph may have changed."""
    outline, earlier = site.outline, _earlier.get(_graph().root_tracer, [])
    if any(_uses(outline.used & outline.pushed_to.union(*(each.pushed_to for each in earlier)))):
        raise NotInGraph(f"before `{name}`, the graph uses symmetric memory that other ranks write", _REMEDY)
    for handle in outline.used.difference(*(each.used for each in earlier)):
        for node, _ in itertools.islice(_uses({handle}), 1):
            # The compiler could put a read of its first contents off until after the call.
            if _name(node) not in _OVERWRITES or node.all_input_nodes[0].op != "placeholder":
                raise NotInGraph(
                    f"before `{name}`, the graph uses symmetric memory that it has not filled", _REMEDY
                )
    storages = {storage for _, storage in _uses(outline.used)}
    if storages and not outline.waits:
        raise NotInGraph(
            f"the graph writes symmetric memory, but `{name}` has no barrier to publish it", _REMEDY
        )
    return storages


def _finish(site: _Site) -> None:
    for node, storage in _uses(site.outline.pushed_to):
        if _storage_in(node) == storage or _name(node) == "setitem":
            cause = (
                f"after `{recall(site.token).name}`, the graph writes symmetric memory that other ranks write"
            )
            raise NotInGraph(cause, _REMEDY)
    site.copied_out = _positions(site, {storage for _, storage in _uses(site.outline.used)})
    for position in site.copied_out:
        install_guard(
            _symmetric_inputs()[site.storages[position]][0].source.make_guard(GuardBuilder.ID_MATCH)
        )
    site.outline = site.outline._replace(used=set(), pushed_to=set())  # They would keep the memory mapped.


def _read_instead(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """Makes the rest of the graph read `copy` for `tensor`. With `copy_`, it would also write that back."""
    if mode := proxy_tensor.get_proxy_mode():
        proxies: Any = mode.tracer.tensor_tracker
        proxies[from_fun(tensor)] = proxies[from_fun(copy)]


def record_call(number: int, token: str, form: Form, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    """Dynamo calls it on its own tensors first, and the compiler behind Dynamo then calls it again."""
    if not any(map(is_fake, tensors)) and number in _sites:
        args, kwargs = unpack(form, tensors, numbers)
        return recall(token)(*args, **kwargs)
    if torch.compiler.is_exporting():
        raise NotInGraph(f"`{recall(token).name}` reaches other ranks, so it cannot be exported")
    if number not in _sites:
        _sites[number] = _new_site(token, form, tensors, numbers)
    site = _sites[number]
    if site.copied_out is None and get_current_node() is None:
        _finish(site)
    outline, ints = (
        site.outline,
        [each for each, known in zip(numbers, site.floats, strict=True) if known is None],
    )
    # Ranks share the compiler's cache, so the name holds what may differ between them.
    name = f"{number} {outline.results} {outline.written} {site.copied_out}"
    with torch.no_grad(), never_recomputed():
        made = iter(torch.ops.ferrion.distributed_call(name, [each.detach() for each in tensors], ints))
        results = [tensors[each] if isinstance(each, int) else next(made) for each in outline.results]
        for position in outline.written:
            tensors[position].copy_(next(made))
    for position in site.copied_out or ():
        _read_instead(tensors[position], next(made))
    if outline.is_derived and torch.is_grad_enabled():
        targets = [each for each, at in zip(results, outline.results, strict=True) if not isinstance(at, int)]
        targets += [
            tensors[at] for at in outline.written if not (tensors[at].requires_grad and tensors[at].is_leaf)
        ]
        gradients.forbid(token, [each for each in targets if each.is_floating_point()], tensors)
    return unpack(outline.form, results, outline.numbers)


def _run(name: str, given: Tensors, ints: Sequence[int]) -> list[torch.Tensor]:
    site, remaining = _sites[int(name.partition(" ")[0])], iter(ints)
    kernel, outline, tensors = recall(site.token), site.outline, list(given)
    for position in outline.written:
        copy, original = given[position].clone(), given[position]
        tensors = [copy if each.is_set_to(original) else each for each in tensors]
    for position in site.copied_out or ():
        tensors[position] = site.places[position]
    for position in site.copied_in:
        site.places[position].copy_(given[position])
    args, kwargs = unpack(
        site.form, tensors, [next(remaining) if each is None else each for each in site.floats]
    )
    with autocast_as(site.autocast), torch.no_grad():
        results = list(find(torch.Tensor, kernel(*args, **kwargs)))
    if [_result(each, tensors) for each in results] != outline.results:
        cause = f"`{kernel.name}` no longer returns what it did when its graph was made"
        raise exc.Unsupported(cause, "Make the graph again, as after `torch.compiler.reset()`.")
    made: list[torch.Tensor] = []
    for each in [
        each for each, at in zip(results, outline.results, strict=True) if not isinstance(at, int)
    ] + [tensors[at] for at in outline.written]:
        is_own = (
            each.is_contiguous()
            and not each.storage_offset()
            and storage_of(each) not in map(storage_of, made)
        )
        made.append(each if is_own else each.clone(memory_format=torch.contiguous_format))
    return made + [tensors[at].clone() for at in site.copied_out or ()]


def _infer(name: str, tensors: Tensors, _ints: Sequence[Any]) -> list[torch.Tensor]:
    site = _sites[int(name.partition(" ")[0])]
    new = [each for each in site.outline.results if not isinstance(each, int)]
    return [
        *(torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in new),
        *(tensors[at].new_empty(tensors[at].shape) for at in site.outline.written),
        *(torch.empty_like(tensors[at]) for at in site.copied_out or ()),
    ]


_library: Any = torch.library.Library("ferrion", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "distributed_call(str call, Tensor[] tensors, SymInt[] ints) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("distributed_call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ferrion::distributed_call", _infer, lib=_library)
keep_in_order(_library, torch.ops.ferrion.distributed_call.default)
torch.compiler.allow_in_graph(record_call)  # type: ignore[no-untyped-call]
torch.compiler.assume_constant_result(new_site)  # type: ignore[no-untyped-call]
