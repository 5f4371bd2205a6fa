"""A rehearsal of the host code, to learn what a config must hold before any launch needs one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import exc
from .._guards import Trace
from .._integers import next_power_of_2
from .._journal import Journal
from .._trace.root import Generality
from .._trace.sites import Site
from ..autotuner import ConfigSpecFragment

if TYPE_CHECKING:
    from .code import HostCode as Program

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

    def run(self, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        journal = Journal([args, kwargs])
        try:
            with journal.watching(), contextlib.suppress(_Finished):
                program.host(self, *args, **kwargs)
        finally:
            journal.restore()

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


def discover(
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    block_sizes: Mapping[int, int],
    tunables: Mapping[str, Any],
    generality: Generality,
) -> Discovery | None:
    call = _Rehearsal(program.roots, block_sizes, tunables)
    call.run(program, args, kwargs)
    if not call.inputs:
        return None
    traces = [program.trace(root, inputs, generality) for root, inputs in enumerate(call.inputs)]
    sites = call.sites
    for each in traces:
        for site_id, low, high, extent in each.kernel.sites():
            known = sites.get(site_id, Site(site_id, low, high, extent))
            sites[site_id] = known._replace(min=max(low, known.min), max=min(high, known.max))
    return Discovery(traces, call.inputs, sorted(sites.values()), call.tunables)


def first_inputs(program: Program, args: Sequence[Any]) -> tuple[Any, ...]:
    """What host code would pass to its first root loop; nothing if it returns before."""
    call = _Rehearsal(1, {}, {})
    call.run(program, args, {})
    return call.inputs[0] if call.inputs else ()
