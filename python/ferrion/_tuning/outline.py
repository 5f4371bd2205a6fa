"""What a config must hold, and the code that it is for, as a rehearsal reveals them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .. import _native
from .._config import Config
from .._guards import Trace
from .._host import Site
from .._record import HostValues, Recorder
from ..autotuner import ConfigSpecFragment


class Outline(NamedTuple):
    traces: Sequence[Trace] = ()
    registered: Mapping[int, Site] = {}
    tunables: Mapping[str, ConfigSpecFragment] = {}
    given: HostValues = HostValues({}, {})
    """What host code is told for those two."""

    def continued_by(self, recorder: Recorder) -> Outline:
        registered, tunables = {**self.registered, **recorder.sites}, {**self.tunables, **recorder.tunables}
        sizes = {site.id: recorder.values.size(site) for site in registered.values()}
        values = {name: recorder.values.tunables.get(name, each.default()) for name, each in tunables.items()}
        traces = [step.trace for step in recorder.launches]
        return Outline(traces, registered, tunables, HostValues(sizes, values))

    def joined(self, other: Outline) -> Outline:
        """What host code has been told in both."""
        given = HostValues(self.given.sizes | other.given.sizes, self.given.tunables | other.given.tunables)
        return Outline(
            (), {**self.registered, **other.registered}, {**self.tunables, **other.tunables}, given
        )

    def is_same_under(self, other: HostValues) -> bool:
        sizes = all(self.given.sizes[site.id] == other.size(site) for site in self.registered.values())
        return sizes and all(
            self.given.tunables[name] == other.tunables.get(name, fragment.default())
            for name, fragment in self.tunables.items()
        )

    def sites(self) -> list[Site]:
        """In the order of a config's `block_sizes`, each with the bounds that suit all loops."""
        sites = dict(self.registered)
        for site_id, low, high, extent in (each for trace in self.traces for each in trace.kernel.sites()):
            known = sites.get(site_id, Site(site_id, low, high, extent))
            sites[site_id] = known._replace(min=max(low, known.min), max=min(high, known.max))
        return sorted(sites.values())


class Choice(NamedTuple):
    built: _native.Built
    config: Config
    outline: Outline
