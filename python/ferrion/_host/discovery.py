"""A rehearsal of the host code, to learn what a config must hold before any launch needs one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .. import exc
from .._guards import Trace
from .._integers import next_power_of_2
from .._trace.sites import Site
from ..autotuner import ConfigSpecFragment

if TYPE_CHECKING:
    from .program import Program

_PROVISIONAL_BLOCK_SIZE = 32


class Discovery(NamedTuple):
    traces: list[Trace]
    inputs: list[tuple[Any, ...]]
    sites: list[Site]
    """In the order of a config's `block_sizes`."""
    tunables: dict[str, ConfigSpecFragment]


class _Finished(BaseException):
    """Leaves host code after the last root, before it reads what no launch wrote."""


class _Rehearsal:
    def __init__(self, roots: int, block_sizes: Mapping[int, int], tunables: Mapping[str, Any]) -> None:
        self._roots, self._block_sizes, self._values = roots, block_sizes, tunables
        self.inputs: list[tuple[Any, ...]] = []
        self.sites: dict[int, Site] = {}
        self.tunables: dict[str, ConfigSpecFragment] = {}

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        self.inputs.append(inputs)
        if root == self._roots - 1:
            raise _Finished

    def block_size(self, site_id: int, *bounds: Any) -> int:
        site = self.sites[site_id] = Site.register(site_id, *bounds)
        provisional = max(site.min, min(_PROVISIONAL_BLOCK_SIZE, next_power_of_2(site.extent or 1)))
        return site.value(self._block_sizes.get(site_id, provisional))

    def tunable(self, name: object, fragment: object) -> Any:
        if not isinstance(name, str) or not isinstance(fragment, ConfigSpecFragment):
            raise exc.RegisterTunableArgTypes("`hl.register_tunable` takes a name and a fragment")
        if name in self.tunables:
            raise exc.TunableNameConflict(f"the tunable {name!r} is registered twice")
        if not fragment.values() or not isinstance(fragment.default(), (int, float)):
            raise exc.TunableTypeNotSupported(f"the tunable {name!r} has no numbers to choose from")
        self.tunables[name] = fragment
        return self._values.get(name, fragment.default())


class _UndoLog(TorchFunctionMode):
    """Keeps the old contents of whatever host code changes in place, unless host code made it."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or name in _IN_PLACE_OPERATORS or kwargs.get("inplace")
        if in_place or (name.endswith("_") and not name.endswith("__")):
            self._save(args[:1])
        self._save([kwargs.get("out")])
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            given = {_storage(each) for each in _tensors([*args, *kwargs.values()])}
            if result._base is None and _storage(result) not in given and name != "__get__":
                self._made.add(_storage(result))
        return result

    def _save(self, targets: Sequence[Any]) -> None:
        for tensor in _tensors(targets):
            if _storage(tensor) not in self._made:
                self.saved.append((tensor.detach(), tensor.detach().clone()))


_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
)


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def _without_effects(arguments: Sequence[Any]) -> Iterator[None]:
    gpus = {each.device.index for each in _tensors(arguments) if each.is_cuda}
    # A capture refuses to have its generator's state read, and replays draw fresh numbers anyway.
    gpus = set() if gpus and torch.cuda.is_current_stream_capturing() else gpus
    log = _UndoLog()
    try:
        with torch.random.fork_rng(devices=gpus), log, contextlib.suppress(_Finished):
            yield
    finally:
        for tensor, contents in reversed(log.saved):
            if tensor.numel() and 0 not in tensor.stride():
                tensor.copy_(contents)


def discover(
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    block_sizes: Mapping[int, int],
    tunables: Mapping[str, Any],
) -> Discovery | None:
    call = _Rehearsal(program.roots, block_sizes, tunables)
    with _without_effects([*args, *kwargs.values()]):
        program.host(call, *args, **kwargs)
    if not call.inputs:
        return None
    traces = [program.trace(root, inputs) for root, inputs in enumerate(call.inputs)]
    sites = call.sites
    for each in traces:
        for site_id, low, high, extent in each.kernel.sites():
            known = sites.get(site_id, Site(site_id, low, high, extent))
            sites[site_id] = known._replace(min=max(low, known.min), max=min(high, known.max))
    return Discovery(traces, call.inputs, sorted(sites.values()), call.tunables)
