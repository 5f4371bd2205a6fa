"""What a graph must know of a call, read from a recording of its host code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_true

from .. import exc
from .._guards import follow
from .._host import Site
from .._integers import evaluate, example, next_power_of_2
from .._kernel import Kernel
from .._record import Launch, Operator, Recording, Step
from .._record.recording import Expr
from .._record.symbolic import DependsOnData, SymbolicRecorder, is_dense
from .._tensors import find, storage_of
from .kept import Saved, can_skip_launches
from .modes import autocast_as, current_autocast
from .nodes import WithNodes
from .packing import Form, Leaves, NotInGraph, pack, unpack
from .results import Layout, Results
from .state import State

_MOST_SAMPLES = 12


class Outline(NamedTuple):
    written: list[int]
    """The arguments' tensors that the call writes."""
    results: Results
    is_random: bool
    differentiable: list[int]
    """Among the new results, and then the written arguments, those that a gradient passes through."""
    kept: Results | None
    """What its nodes save, if a backward pass can do with that and without the launches."""


def outline_of(
    kernel: Kernel[Any], form: Form, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> Outline:
    """The sizes may be a tracer's symbols. What host code assumes of them becomes that tracer's guards."""
    autocast, has_grad = current_autocast(), torch.is_grad_enabled()

    def record() -> tuple[Outline, list[Expr]]:
        with autocast_as(autocast), torch.set_grad_enabled(has_grad):
            return _agreed(kernel, lambda at: _GraphRecorder(kernel, at).record(form, tensors, numbers))

    # Tracers keep most of their modes per thread, so none of them records what another thread does.
    with disable_proxy_modes_tracing(), ThreadPoolExecutor(1) as other_thread:
        outline, conditions = other_thread.submit(record).result()
    values = outline.results.values(tensors, numbers)
    for condition in conditions:
        guard_or_true(evaluate(condition, values))
    return outline


def _agreed(
    kernel: Kernel[Any], record: Callable[[int], tuple[Outline, list[Expr]]]
) -> tuple[Outline, list[Expr]]:
    """The config is not chosen yet, so a size is known only if it is the same under every sample."""
    outlines, refusals = [], []
    conditions: list[Expr] = []
    for sample in range(_MOST_SAMPLES if kernel.host_code.needs_config else 1):
        try:
            outline, assumed = record(sample)
        except (AssertionError, exc.InvalidConfig, exc.IndexOutOfRange) as error:
            refusals.append(error)
        else:
            outlines.append(outline)
            conditions = conditions or assumed
    if not outlines:
        raise refusals[0]
    results = functools.reduce(Results.merged, (each.results for each in outlines))
    results.check_is_usable()
    written = sorted({index for each in outlines for index in each.written})
    return outlines[0]._replace(written=written, results=results, kept=_kept_by_all(outlines)), conditions


def _kept_by_all(outlines: Sequence[Outline]) -> Results | None:
    kept = [each.kept for each in outlines if each.kept]
    with contextlib.suppress(NotInGraph):
        if len(kept) == len(outlines) and (merged := functools.reduce(Results.merged, kept)):
            merged.check_is_usable()
            return None if any(None in each.sizes for each in merged.layouts) else merged
    return None


class _GraphRecorder(WithNodes, SymbolicRecorder):
    """Each `sample` answers host code with another config."""

    def __init__(self, kernel: Kernel[Any], sample: int) -> None:
        super().__init__(kernel.name)
        self.kernel, self._sample = kernel, sample
        self._sources: list[Sequence[Any]] = []
        self._inner: dict[object, Any] = {}
        self._has_guessed = False
        """Whether an argument has a size that only the data decides."""

    def record(
        self, form: Form, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> tuple[Outline, list[Expr]]:
        fakes = [self._stand_in(index, tensor) for index, tensor in enumerate(tensors)]
        numbers = [self._own(each, "number", index) for index, each in enumerate(numbers)]
        nodes = [each.grad_fn for each in fakes]
        with Saved().noting() as saved:
            result = self._rehearse(*unpack(form, fakes, numbers))
        results, tensors = self._results(result, fakes)
        written = [index for index, fake in enumerate(fakes) if self.recording.writes(fake)]
        made = [tensors[index] for index in results.new()]
        if not (written or made) and any(isinstance(step, Launch) for step in self.recording.steps):
            raise NotInGraph("the kernel writes nothing that a graph sees, so the graph would drop it")
        passes = [each.requires_grad for each in made] + [
            fakes[at].grad_fn is not nodes[at] for at in written
        ]
        differentiable, kept = [at for at, each in enumerate(passes) if each], None
        if differentiable and not (written or self.kernel.own_backward) and can_skip_launches(self.recording):
            described = saved.described(fakes, made)
            kept = None if described is None else self._results(described, [])[0]
        if differentiable and self.recording.is_random and _has_own_generator(self.recording):
            raise NotInGraph("a graph's backward pass cannot draw from the kernel's generator again")
        conditions = [each for each, _ in self.conditions()]
        return Outline(written, results, self.recording.is_random, differentiable, kept), conditions

    def _results(self, value: Any, arguments: list[torch.Tensor]) -> tuple[Results, list[torch.Tensor]]:
        leaves = Leaves()
        form = pack(value, leaves)
        layouts = [self._layout(each, arguments, leaves.tensors) for each in leaves.tensors]
        return Results(form, layouts, list(map(self._known, leaves.numbers)), self._sources), leaves.tensors

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = _contents((args, kwargs))
        state = State(self.kernel, list(find(FunctionType, [args, kwargs])))
        try:
            result = self.run(self.kernel.host_code, args, kwargs)
        except RuntimeError as error:
            has_guessed = self._has_guessed or self.recording.reads_data
            if isinstance(error, exc.Base) and not (has_guessed and isinstance(error, exc.IndexOutOfRange)):
                raise
            reason = str(error).partition("\n")[0]
            raise NotInGraph(f"host code fails on tensors that have no contents: {reason}") from error
        finally:
            has_changed = state.restore()
        if has_changed or _contents((args, kwargs)) != before:
            raise NotInGraph("host code changes Python's state, which a graph could not keep in order")
        if self.recording.captured:
            raise _captures("a tensor", None)
        if not self.recording.is_whole:
            raise NotInGraph("host code uses a tensor that is not plain and strided")
        return result

    def size_at(self, site: Site) -> int:
        whole = max(site.min, next_power_of_2(site.extent or 1))
        sizes = [min(32, whole), whole, 1, 2 * whole, *(2 << step for step in range(_MOST_SAMPLES))]
        return max(site.min, sizes[self._sample])

    def tunable(self, name: str, fragment: Any) -> Any:
        values = [super().tunable(name, fragment), fragment.values()[-1], *fragment.values()[:_MOST_SAMPLES]]
        return values[self._sample % len(values)]

    def add(self, step: Step) -> None:
        super().add(step)
        if not isinstance(step, Launch):
            return
        tensors = [follow(path, step.inputs) for path in step.trace.tensors]
        for path, tensor in zip(step.trace.tensors, tensors, strict=True):
            if any(tensor is each for each in self.recording.captured):
                raise _captures(
                    f"the tensor `{self.kernel.host_code.name_of(step.root, path)}`", step.location
                )
        if step.trace.kernel.has_raw_accesses():
            raise NotInGraph("a graph cannot follow a kernel's raw addresses", location=step.location)

    def _own(self, number: Any, *source: Any) -> Any:
        """This recorder's symbol for a tracer's. `source` says where the operator finds its value."""
        if not isinstance(number, torch.SymInt) or number.node.expr.is_number:
            return example(number)
        if number.node.expr not in self._inner:
            self._sources.append(source)
            self._has_guessed |= number.node.hint is None
            self._inner[number.node.expr] = self.symbol("", example(number), is_size=source[0] != "number")
        return self._inner[number.node.expr]

    def _stand_in(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        sizes = [self._own(size, "size", index, dim) for dim, size in enumerate(tensor.shape)]
        fake = self.argument(tensor, sizes, lambda dim: self._own(tensor.stride(dim), "stride", index, dim))
        base = tensor if tensor._base is None else tensor._base
        if tensor.requires_grad and not base.is_leaf:
            with self.fakes, torch.enable_grad():
                _NotALeaf.apply(fake, fake.new_empty(()).requires_grad_())  # type: ignore[no-untyped-call]
            return fake
        return fake.requires_grad_(tensor.requires_grad)

    def _known(self, number: Any) -> Expr | None:
        try:
            return self.express(number)
        except DependsOnData:
            return None

    def _layout(
        self, tensor: torch.Tensor, arguments: list[torch.Tensor], results: list[torch.Tensor]
    ) -> Layout:
        def sharing(tensors: list[torch.Tensor]) -> list[int]:
            return [index for index, each in enumerate(tensors) if storage_of(each) == storage_of(tensor)]

        def known(numbers: Sequence[Any]) -> list[Any]:
            return list(map(self._known, numbers))

        argument, twins = next(iter(sharing(arguments)), None), sharing(results)
        device = next(
            (at for at, each in enumerate(arguments) if each.device == tensor.device), str(tensor.device)
        )
        layout = Layout(
            argument, twins[0], str(tensor.dtype), device, known(tensor.shape), known(tensor.stride())
        )
        if argument is not None:
            if self._known(tensor.storage_offset()) != 0 or tensor.dtype != arguments[argument].dtype:
                cause = "the kernel returns a view of an argument that starts elsewhere or has another dtype"
                raise NotInGraph(cause, "Return the argument, and take the view outside the kernel.")
            return layout._replace(strides=None) if tensor is arguments[argument] else layout
        if len(twins) == 1:
            is_plain = None not in layout.sizes + layout.strides and is_dense(tensor)
            return layout if is_plain else layout._replace(strides=None)
        if any(results[index].dtype != tensor.dtype for index in twins):
            raise NotInGraph("the kernel returns views of one tensor in several dtypes")
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        return layout._replace(within=known([tensor.storage_offset(), length]))


class _NotALeaf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _source: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor


def _has_own_generator(recording: Recording) -> bool:
    operators = [step for step in recording.steps if isinstance(step, Operator)]
    return any(True for step in operators for _ in find(torch.Generator, [step.args, step.kwargs]))


def _captures(what: str, where: exc.Location | None) -> NotInGraph:
    cause = f"the kernel captures {what}, so the graph could not order it with that tensor's other uses"
    return NotInGraph(cause, "Pass the tensor as an argument.", where)


def _contents(arguments: object) -> object:
    """Symbols are compared by their examples, which adds no condition."""
    leaves = Leaves()
    form = pack(arguments, leaves)
    layouts = [(id(each), *map(example, (*each.shape, *each.stride()))) for each in leaves.tensors]
    return form, layouts, [repr(example(each)) for each in leaves.numbers]
