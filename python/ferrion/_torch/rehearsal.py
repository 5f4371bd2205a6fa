"""Runs a kernel's host code on fake tensors, to learn what a graph must know of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from .. import exc
from .._guards import follow
from .._host import Program, Site
from .._integers import next_power_of_2
from .._journal import find, storage_of
from ..autotuner import ConfigSpecFragment
from .packing import Form, Leaves, pack, unpack

Autocast = Sequence[Sequence[str]]
"""The device types on which it is enabled, each with its dtype."""

_DEVICE_TYPES = ("cpu", "cuda")
_MOST_SAMPLES = 12

_Result = TypeVar("_Result")


class Effects(NamedTuple):
    written: list[int]
    """The arguments' tensors that the call writes."""
    results: Form
    numbers: list[Any]
    sources: list[Sequence[Any]]
    """For each tensor of the results: `("new", n)`, `("argument", n)` or `("view", n, sizes, strides)`."""
    layouts: list[str]
    """The dtype and rank of each new tensor."""
    is_random: bool
    may_vary: bool
    """Whether the config or the data could change the results' sizes."""


class Layout(NamedTuple):
    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def current_autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return [[kind, str(torch.get_autocast_dtype(kind)).removeprefix("torch.")] for kind in enabled]


@contextlib.contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    """A compiled graph runs with autocast off, but host code must see what the caller had set."""
    dtypes = {kind: vars(torch)[name] for kind, name in state}
    with contextlib.ExitStack() as stack:
        for kind in _DEVICE_TYPES:
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        yield


class NoLaunches:
    """The `call` of host code that launches nothing. Each `sample` answers with another config."""

    def __init__(self, sample: int) -> None:
        self._sample = sample

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        pass

    def block_size(self, site_id: int, *bounds: Any) -> int:
        site = Site.register(site_id, *map(example, bounds))
        whole = max(site.min, next_power_of_2(site.extent or 1))
        sizes = [min(32, whole), whole, 1, 2 * whole, *(2 << step for step in range(_MOST_SAMPLES))]
        return site.value(max(site.min, sizes[self._sample]))

    def tunable(self, name: str, fragment: ConfigSpecFragment) -> Any:
        values = [fragment.default(), fragment.values()[-1], *fragment.values()[:_MOST_SAMPLES]]
        return values[self._sample % len(values)]


def sample_configs(program: Program, run: Callable[[int], _Result]) -> Iterator[_Result]:
    """What `run` gives for each sample that host code accepts."""
    refusals = []
    samples = range(_MOST_SAMPLES if program.needs_config else 1)
    for sample in samples:
        try:
            yield run(sample)
        except (AssertionError, exc.InvalidConfig) as error:
            refusals.append(error)
    if len(refusals) == len(samples):
        raise refusals[0]


def example(number: Any) -> Any:
    """A value that a symbolic int can have. Reading it adds no guard."""
    if not isinstance(number, torch.SymInt):
        return number
    return 2 if number.node.hint is None else int(number.node.hint)


class _Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_random = self.reads_data = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.lift_fresh.default:
            _refuse_captured(find(torch.Tensor, [args, kwargs]), "a tensor")
        if func is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
            self.reads_data = True
            return True if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def _refuse_captured(tensors: Iterator[torch.Tensor], name: str) -> None:
    if not all(isinstance(tensor, FakeTensor) for tensor in tensors):
        cause = f"the kernel captures {name}, so the graph could not order it with that tensor's other uses"
        raise exc.Unsupported(cause, "Pass the tensor as an argument.")


class _TracedLaunches(NoLaunches):
    def __init__(self, program: Program, sample: int) -> None:
        super().__init__(sample)
        self._program = program
        self.written: list[torch.Tensor] = []

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        trace = self._program.trace(root, inputs)
        tensors = [follow(path, inputs) for path in trace.tensors]
        for path, tensor in zip(trace.tensors, tensors, strict=True):
            _refuse_captured(iter([tensor]), f"the tensor `{self._program.name_of(root, path)}`")
        self.written += [tensors[index] for index in trace.kernel.written()]


def effects_of(
    program: Program, form: Form, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> Effects:
    layouts = [
        Layout(
            list(map(example, tensor.shape)),
            list(map(example, tensor.stride())),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad and torch.is_grad_enabled(),
        )
        for tensor in tensors
    ]
    numbers, autocast = list(map(example, numbers)), current_autocast()

    def rehearse() -> Effects:
        with FakeTensorMode(), autocast_as(autocast):
            return next(sample_configs(program, lambda at: _rehearse(program, at, form, layouts, numbers)))

    # Tracers keep their modes per thread, so none of them records what another thread does.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(rehearse).result()


def _rehearse(
    program: Program, sample: int, form: Form, layouts: list[Layout], numbers: list[Any]
) -> Effects:
    tensors = [_stand_in(layout) for layout in layouts]
    versions = [tensor._version for tensor in tensors]
    args, kwargs = unpack(form, tensors, numbers)
    call, leaves = _TracedLaunches(program, sample), Leaves()
    with _Observer() as observer:
        results = pack(program.host(call, *args, **kwargs), leaves)
    may_vary = program.needs_config or observer.reads_data
    if may_vary and leaves.numbers:
        cause = "the kernel returns a number that may depend on its config or on data"
        raise exc.Unsupported(cause, "Return it in a tensor, or call the kernel outside the graph.")
    launched = set(map(storage_of, call.written))
    written = [
        index
        for index, tensor in enumerate(tensors)
        if tensor._version != versions[index] or storage_of(tensor) in launched
    ]
    new: list[torch.Tensor] = []
    sources = [_source(result, tensors, new) for result in leaves.tensors]
    summaries = [f"{tensor.dtype}/{tensor.ndim}" for tensor in new]
    return Effects(written, results, leaves.numbers, sources, summaries, observer.is_random, may_vary)


def _stand_in(layout: Layout) -> torch.Tensor:
    tensor = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=layout.device)
    return tensor.requires_grad_(layout.requires_grad)


def _source(result: torch.Tensor, arguments: list[torch.Tensor], new: list[torch.Tensor]) -> Sequence[Any]:
    for index, argument in enumerate(arguments):
        if storage_of(result) != storage_of(argument):
            continue
        if result.storage_offset() or result.dtype != argument.dtype:
            cause = "the kernel returns a view of an argument that starts elsewhere or has another dtype"
            raise exc.Unsupported(cause, "Return the argument, and take the view outside the kernel.")
        if (result.shape, result.stride()) == (argument.shape, argument.stride()):
            return "argument", index
        return "view", index, list(result.shape), list(result.stride())
    if result.requires_grad:
        cause = "the kernel's host code computes a result that requires a gradient, which a graph would lose"
        remedy = "Call the kernel in a `torch.autograd.Function`, or under `torch.no_grad()`."
        raise exc.Unsupported(cause, remedy)
    if not any(result is other for other in new):
        new.append(result)
    return "new", next(index for index, other in enumerate(new) if other is result)
