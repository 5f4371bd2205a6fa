"""Watches host code at PyTorch's dispatcher, where each operator states what it writes, and each storage
shows whether it is new. The tensors may be real, meta or fake.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import linecache
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _native, exc
from .._guards import Trace
from .._host import HostCode, Site
from .._integers import next_power_of_2
from .._tensors import find
from .._trace.dtypes import TORCH_DTYPES
from ..autotuner import ConfigSpecFragment
from .recording import Allocate, Fill, Launch, Operator, Recording, Step, is_plain

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_permuted, _aten.empty_strided}
_ALLOCATIONS |= {_aten.new_empty, _aten.new_empty_strided}
_FILLS_WITH = dict.fromkeys([_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.zero_], 0)
_FILLS_WITH |= dict.fromkeys([_aten.ones, _aten.ones_like, _aten.new_ones], 1)
_FILLS_WITH_ARGUMENT = {_aten.full: 1, _aten.full_like: 1, _aten.fill_: 1, _aten.new_full: 2}
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_PROVISIONAL_BLOCK_SIZE = 32


class HostValues(NamedTuple):
    """The part of a config that host code sees. What it lacks gets a provisional value."""

    sizes: dict[int, int]
    tunables: dict[str, Any]

    @classmethod
    def of(cls, built: _native.Built) -> HostValues:
        return cls.from_json(built.host_sizes, built.tunables)

    @classmethod
    def from_json(cls, sizes: dict[int, int], tunables: Mapping[str, str]) -> HostValues:
        return cls(sizes, {name: json.loads(text) for name, text in tunables.items()})

    def size(self, site: Site) -> int:
        provisional = max(site.min, min(_PROVISIONAL_BLOCK_SIZE, next_power_of_2(site.extent or 1)))
        return self.sizes.get(site.id, provisional)


def check_tunable(name: object, fragment: object) -> None:
    if not isinstance(name, str) or not isinstance(fragment, ConfigSpecFragment):
        raise exc.RegisterTunableArgTypes("`hl.register_tunable` takes a name and a fragment")
    if not fragment.values() or not isinstance(fragment.default(), (int, float)):
        raise exc.TunableTypeNotSupported(f"the tunable {name!r} has no numbers to choose from")


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first call under a mode imports `torch._dynamo`, which takes seconds."""
        return False


class _Thread(threading.local):
    recorder: Recorder | None = None
    """The innermost one that is not at work on a step."""


_thread = _Thread()


@contextlib.contextmanager
def unrecorded(instead: Recorder | None = None) -> Iterator[None]:
    """No recorder sees what is done inside, or only `instead` does."""
    outer, _thread.recorder = _thread.recorder, instead
    observer = _native.observe_launches(instead.observe if instead else None)
    try:
        yield
    finally:
        _native.observe_launches(observer)
        _thread.recorder = outer


class Recorder(DispatchMode):
    """Inside `with recorder:`, operators and the launches of ordinary calls run, and are recorded. It is also
    the `call` of the host code that it runs itself, whose launches it only records.
    """

    def __init__(self, name: str, arguments: object = (), values: HostValues | None = None) -> None:
        super().__init__()
        self.recording = Recording(name)
        self.values = values or HostValues({}, {})
        self.sites: dict[int, Site] = {}
        self.tunables: dict[str, ConfigSpecFragment] = {}
        self.draws_seeds = True
        self._running: list[HostCode] = []
        self._entered: list[contextlib.ExitStack] = []
        for tensor in filter(is_plain, find(torch.Tensor, arguments)):
            self.recording.add_buffer(tensor, is_given=True)

    def __enter__(self) -> Recorder:
        self._entered.append(contextlib.ExitStack())
        self._entered[-1].enter_context(unrecorded(self))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *failure: Any) -> None:
        with self._entered.pop():
            super().__exit__(*failure)  # type: ignore[no-untyped-call]

    def run(self, code: HostCode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs host code once. Its result is the recording's, until that of another run replaces it."""
        with self.running(code):
            self.recording.result = code.host(self, *args, **kwargs)
        return self.recording.result

    @contextlib.contextmanager
    def running(self, code: HostCode) -> Iterator[None]:
        self._running.append(code)
        try:
            with self:
                yield
        finally:
            self._running.pop()

    @property
    def launches(self) -> list[Launch]:
        """Those of the host code that it has run itself."""
        return [step for step in self.recording.steps if isinstance(step, Launch) and step.code]

    # What host code asks

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        with unrecorded():
            code = self._running[-1]
            trace = self.trace(code, root, inputs)
            if trace.draw and self.draws_seeds:
                with unrecorded(self):
                    trace.draw(inputs)
            self.add(self.recording.launch(code, root, inputs, trace))

    def block_size(self, site_id: int, *bounds: Any) -> Any:
        site = self.sites[site_id] = Site.register(site_id, *bounds)
        return site.value(self.values.size(site))

    def tunable(self, name: str, fragment: ConfigSpecFragment) -> Any:
        check_tunable(name, fragment)
        if name in self.tunables:
            raise exc.TunableNameConflict(f"the tunable {name!r} is registered twice")
        self.tunables[name] = fragment
        return self.values.tunables.get(name, fragment.default())

    # What a subclass may change

    def trace(self, code: HostCode, root: int, inputs: tuple[Any, ...]) -> Trace:
        return code.trace(root, inputs)

    def operate(
        self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[int]
    ) -> Any:
        """Runs any operator. `written` has positions among the tensors of its arguments."""
        return overload(*args, **kwargs)

    def add(self, step: Step) -> None:
        self.recording.steps.append(step)

    def observe(self, trace: Trace, executable: _native.Executable, inputs: tuple[Any, ...]) -> bool:
        """Is told of each launch of an ordinary call, and says whether to leave it out."""
        with unrecorded():
            self.add(self.recording.launch(None, 0, inputs, trace, executable))
        return False

    # The dispatcher

    def is_recording(self, overload: Any) -> bool:
        return _thread.recorder is self and overload.namespace != "prim"

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_recording(overload):
            return overload(*args, **kwargs)
        if overload.is_view and torch.is_inference_mode_enabled():
            # There `reshape` and its like arrive whole, and may be a view or a copy.
            with self:
                if (result := overload.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        with unrecorded():
            return self._record(overload, args, kwargs)

    def _record(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, tensors = self.recording, list(find(torch.Tensor, [args, kwargs]))
        if overload is _aten.lift_fresh.default:
            recording.add_buffer(args[0], is_given=True)
        operands = [recording.view(tensor) for tensor in filter(is_plain, tensors)]
        written = _written(overload, args, kwargs)
        result = self.operate(overload, args, kwargs, written)
        results = list(find(torch.Tensor, result))
        if len(operands) < len(tensors) or not all(map(is_plain, results)):
            recording.is_whole = False
            return result
        reads_data = not _READS_DATA.isdisjoint(overload.tags)
        recording.reads_data |= reads_data
        recording.is_random |= torch.Tag.nondeterministic_seeded in overload.tags
        new = [position for position, tensor in enumerate(results) if not recording.knows(tensor)]
        if not (new or written or reads_data or not overload._schema.returns):
            return result
        if overload is _aten.lift_fresh.default:  # A fake tensor stands for the constant.
            recording.add_buffer(result, is_given=True)
            return result
        for position in new:
            recording.add_buffer(results[position], is_given=False)
        where, value = self.location(), _fill_value(overload, args)
        fills = value is not None and result.dtype in TORCH_DTYPES.values()
        if fills or overload.overloadpacket in _ALLOCATIONS:
            if new:
                self.add(Allocate(result, recording.view(result), where))
            if fills:
                self.add(Fill(result, recording.view(result), value, where))
        else:
            for position in written:  # An `out=` may have been resized.
                operands[position] = recording.view(tensors[position])
            made = {position: recording.view(results[position]) for position in new}
            self.add(Operator(overload, args, kwargs, result, operands, written, made, where))
        return result

    def location(self) -> exc.Location | None:
        """The line of the host code that is running."""
        code = self._running[-1].body if self._running else None
        frame = inspect.currentframe() if code else None
        while frame and frame.f_code is not code:
            frame = frame.f_back
        place = frame and (frame.f_code.co_filename, frame.f_lineno)
        return exc.Location(*place, 0, linecache.getline(*place).rstrip()) if place else None


def _written(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """The positions, among the tensors of its arguments, of those whose contents an operator changes."""
    if torch.Tag.inplace_view in overload.tags or overload.is_view:
        return []
    names = (argument.name for argument in overload._schema.arguments)
    values = dict(zip(names, args, strict=False)) | kwargs
    # It knows more than the schema says, such as that `native_batch_norm` updates statistics when training.
    schema = torch._C._SchemaInfo(overload._schema)
    schema.add_argument_values({name: value for name, value in values.items() if type(value) is bool})
    owners = [name for name, value in values.items() for _ in find(torch.Tensor, value)]
    return [position for position, name in enumerate(owners) if schema.is_mutable(name)]


def _fill_value(overload: Any, args: tuple[Any, ...]) -> Any:
    position = _FILLS_WITH_ARGUMENT.get(overload.overloadpacket)
    value = _FILLS_WITH.get(overload.overloadpacket) if position is None else args[position]
    is_huge = isinstance(value, int) and value >> 63 > 0
    return None if is_huge or isinstance(value, (torch.Tensor, complex)) else value
