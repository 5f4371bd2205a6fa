"""The custom operators that stand for a kernel's call, and the choice among them.

Each takes a `Call` as JSON text, so a saved program needs nothing but Ferrion and the kernel's module.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import exc
from .._journal import storage_of
from .packing import Form, Leaves, pack, unpack
from .tokens import recall

_FORMAT = 1
_RESULT_COUNTS = range(13)
"""A mutating operator cannot return a list, so it has an overload for each number of results."""

_library = torch.library.Library("ferrion", "DEF")  # type: ignore[no-untyped-call]
_random_calls = itertools.count(1)


class Call(NamedTuple):
    kernel: str
    arguments: Form
    floats: list[float | None]
    """One for each number of the arguments; `None` where it is the operator's next int."""
    autocast: Sequence[Sequence[str]]
    written: list[int]
    """Where the written tensors go among all of them."""
    results: Form
    new: list[int]
    """Which of the results' tensors the operator returns."""
    may_vary: bool
    identity: str
    """Keeps PyTorch from merging random calls, and from taking a cached graph after the kernel is edited."""
    format: int = _FORMAT

    def unpack(self, written: Sequence[Any], tensors: Sequence[Any], ints: Sequence[Any]) -> Any:
        tensors, remaining = list(tensors), iter(ints)
        for index, tensor in zip(self.written, written, strict=True):
            tensors.insert(index, tensor)
        return unpack(self.arguments, tensors, [next(remaining) if f is None else f for f in self.floats])

    def new_tensors(self, results: Any) -> list[torch.Tensor]:
        """An operator's results may not share memory, and their strides must be known beforehand."""
        leaves = Leaves()
        pack(results, leaves)
        found = [leaves.tensors[index] for index in self.new]
        found = [tensor.contiguous() for tensor in found] if self.may_vary else found
        if len(found) < 2:
            return found
        storages = list(map(storage_of, found))
        return [each.clone() if storages[at] in storages[:at] else each for at, each in enumerate(found)]


@functools.cache
def _parse(text: str) -> Call:
    fields = json.loads(text)
    if fields.get("format") != _FORMAT:
        raise exc.Unsupported("another version of Ferrion saved this program", "Export it again.")
    return Call(**fields)


def record_call(token: str, form: Form, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    """Calls the operator that suits the kernel's effects, and gives what the kernel would."""
    from torch._subclasses.fake_tensor import is_fake

    from .rehearsal import current_autocast, effects_of

    kernel = recall(token)
    if not any(map(is_fake, tensors)):
        args, kwargs = unpack(form, tensors, numbers)
        return kernel(*args, **kwargs)
    if kernel._started().distribution:
        # A graph may copy a symmetric tensor, or drop a call that other ranks wait for.
        cause = f"`{kernel.name}` reaches other ranks, so it cannot be part of a graph"
        raise exc.Unsupported(cause, "Call it between graphs, as `torch.compile` does without `fullgraph`.")
    floats = [float(each) if isinstance(each, (float, torch.SymFloat)) else None for each in numbers]
    ints = [each for each, known in zip(numbers, floats, strict=True) if known is None]
    numbers = [each if known is None else known for each, known in zip(numbers, floats, strict=True)]
    effects = effects_of(kernel._started(), form, tensors, numbers)
    if effects.numbers or any(source[0] == "view" for source in effects.sources):
        # Those results were worked out for this call's sizes alone.
        for each in itertools.chain(ints, *(tensor.shape + tensor.stride() for tensor in tensors)):
            int(each)
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    written = [at for at, base in enumerate(bases) if any(base is bases[one] for one in effects.written)]
    new = [effects.sources.index(("new", index)) for index in range(len(effects.layouts))]
    digest = hashlib.sha256(repr([kernel._source.lines, effects.layouts]).encode()).hexdigest()[:16]
    identity = f"{digest}/{next(_random_calls) if effects.is_random else 0}"
    call = Call(
        token, form, floats, current_autocast(), written, effects.results, new, effects.may_vary, identity
    )
    made = _call_operator(call, effects.is_random, tensors, ints)
    results = [_result(source, made, tensors) for source in effects.sources]
    return unpack(effects.results, results, effects.numbers)


def _call_operator(call: Call, is_random: bool, tensors: list[torch.Tensor], ints: list[Any]) -> Any:
    text = json.dumps(call._asdict(), separators=(",", ":"))
    if not call.written:
        return (torch.ops.ferrion.random_call if is_random else torch.ops.ferrion.call)(text, tensors, ints)
    if len(call.new) not in _RESULT_COUNTS:
        cause = (
            f"in a graph, a kernel that writes an argument returns at most {_RESULT_COUNTS[-1]} new tensors"
        )
        raise exc.LimitExceeded(cause, "Pass the others as arguments too.")
    others = [tensor for index, tensor in enumerate(tensors) if index not in call.written]
    operator = getattr(torch.ops.ferrion.mutating_call, f"results{len(call.new)}")
    # As in an eager call, a kernel may update a parameter whatever the gradient mode.
    with torch.no_grad():
        made = operator(text, [tensors[index] for index in call.written], others, ints)
    return [made] if len(call.new) == 1 else made


def _result(
    source: Sequence[Any], made: Sequence[torch.Tensor], arguments: list[torch.Tensor]
) -> torch.Tensor:
    kind, index, *layout = source
    tensor: torch.Tensor = (made if kind == "new" else arguments)[index]
    return tensor.as_strided(*layout) if kind == "view" else tensor


def _run(
    call: Call, written: Sequence[Any], tensors: Sequence[Any], ints: Sequence[int]
) -> list[torch.Tensor]:
    kernel = recall(call.kernel)
    args, kwargs = call.unpack(written, tensors, ints)
    watched = [tensor for tensor in tensors if not tensor.is_inference()]
    versions = [tensor._version for tensor in watched]
    with _autocast(call):
        results = kernel(*args, **kwargs)
    changed = [
        tensor for tensor, version in zip(watched, versions, strict=True) if tensor._version != version
    ]
    if changed and set(map(storage_of, changed)) - set(map(storage_of, written)):
        cause = f"`{kernel.name}` wrote an argument that it did not write at the sizes it was compiled for"
        raise exc.Unsupported(cause, "Compile with `dynamic=False`.")
    return call.new_tensors(results)


def _autocast(call: Call) -> contextlib.AbstractContextManager[None]:
    if not (call.autocast or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        return contextlib.nullcontext()
    from .rehearsal import autocast_as

    return autocast_as(call.autocast)


def _infer(
    call: Call, written: Sequence[Any], tensors: Sequence[Any], ints: Sequence[Any]
) -> list[torch.Tensor]:
    """The results' shapes. A size that the config or the data decides becomes a symbol."""
    from .rehearsal import NoLaunches, sample_configs

    program, context = recall(call.kernel)._started(), torch.library.get_ctx()
    args, kwargs = call.unpack(written, tensors, ints)
    symbols = context._shape_env
    earlier = set(symbols.var_to_range) if symbols else set()

    def rehearse(sample: int) -> list[torch.Tensor]:
        return call.new_tensors(program.host(NoLaunches(sample), *args, **kwargs))

    unreported = symbols.ignore_fresh_unbacked_symbols() if symbols else contextlib.nullcontext()
    with _autocast(call), torch.no_grad(), unreported:
        samples = list(sample_configs(program, rehearse))
    if not call.may_vary:
        return list(samples[0])

    def agreed(sizes: Sequence[Any]) -> Any:
        forms = {size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes}
        is_known = len(forms) == 1 and getattr(forms.pop(), "free_symbols", set()) <= earlier
        return sizes[0] if is_known else context.new_dynamic_size()

    return [
        each[0].new_empty([agreed(sizes) for sizes in zip(*(tensor.shape for tensor in each), strict=True)])
        for each in zip(*samples, strict=True)
    ]


def _pure(work: Any) -> Any:
    return lambda text, tensors, ints: work(_parse(text), (), tensors, ints)


def _mutating(work: Any) -> Any:
    def operator(text: str, written: Sequence[Any], tensors: Sequence[Any], ints: Sequence[Any]) -> Any:
        made = work(_parse(text), written, tensors, ints)
        return made[0] if len(made) == 1 else tuple(made) or None

    return operator


def _define(name: str, signature: str, wrap: Any, *tags: Any) -> None:
    _library.define(name + signature, tags=(torch.Tag.needs_exact_strides, *tags))  # type: ignore[no-untyped-call]
    torch.library.impl(f"ferrion::{name}", "CompositeExplicitAutograd", wrap(_run), lib=_library)
    torch.library.impl(f"ferrion::{name}", "Autograd", torch.library.fallthrough_kernel, lib=_library)
    torch.library.register_fake(f"ferrion::{name}", wrap(_infer), lib=_library)


def _define_all() -> None:
    inputs = "Tensor[] tensors, SymInt[] ints"
    _define("call", f"(str call, {inputs}) -> Tensor[]", _pure)
    _define("random_call", f"(str call, {inputs}) -> Tensor[]", _pure, torch.Tag.nondeterministic_seeded)
    for count in _RESULT_COUNTS:
        signature = f"(str call, Tensor(a!)[] written, {inputs}) -> ({', '.join(['Tensor'] * count)})"
        _define(f"mutating_call.results{count}", signature, _mutating)


_define_all()
