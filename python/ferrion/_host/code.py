"""A kernel's function, split into what runs at every call and what is traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._guards import Path, Trace
from .._integers import next_power_of_2
from .._ranks.launch import with_ranks
from .._trace.root import Generality, Options, Role
from .._trace.tracer import trace
from .discovery import Discovery, discover, first_inputs
from .distribution import Distribution, distribution, remote_copies
from .host_rewrite import HostRewriter
from .source import Source, remember_source


class HostCode:
    """`host(call, *args, **kwargs)` runs the host code, and asks three things of `call`:
    `launch(root, inputs)`, `block_size(site_id, *bounds)` and `tunable(name, fragment)`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        source: Source | None = None,
        static_shapes: bool = True,
        index_dtype: torch.dtype | None = None,
        dot_precision: str | None = None,
        fast_math: bool = False,
        distributed: bool = False,
    ) -> None:
        source = source or remember_source(function)
        rewritten = HostRewriter(source)
        self.host = rewritten.function
        self.body = rewritten.function.__code__
        """What the frames of host code run."""
        self.roots = len(rewritten.roots)
        self.needs_config = rewritten.needs_config
        self.constexpr_params = rewritten.constexpr_params
        self.locations = [root.location for root in rewritten.roots]
        self._roots = rewritten.roots
        self.distribution = distribution(source, distributed)
        if self.distribution:
            has_phases = self.distribution >= Distribution.COLLECTIVE and self.roots > 1
            self.host = with_ranks(self.host, has_phases, self.distribution is Distribution.PEER_VIEWS)
            self._roots = [root._replace(copies=remote_copies(source)) for root in self._roots]
        rounds = next_power_of_2.__name__ in function.__code__.co_names
        self._options = Options(
            function.__name__, static_shapes, index_dtype, dot_precision, fast_math, rounds
        )
        self._histories: list[dict[object, object]] = [{} for _ in self._roots]

    def trace(self, root: int, inputs: Sequence[Any], generality: Generality = Generality.EXACT) -> Trace:
        options = self._options._replace(generality=generality)
        return trace(self._roots[root], inputs, options, self._histories[root])

    def name_of(self, root: int, path: Path) -> str:
        """The variable of a root loop at which `path` starts."""
        inputs, (kind, index) = self._roots[root].inputs, path[0]
        if kind != "item" or not isinstance(index, int):
            return str(getattr(index, "__name__", "<global>"))
        return inputs[index].name if index < len(inputs) else "<symmetric memory>"

    def specialized(self, args: Sequence[Any]) -> tuple[str, ...]:
        """What host code gives to `hl.specialize` for these arguments."""
        marked = [given.role is Role.SPECIALIZED for given in self._roots[0].inputs]
        return tuple(map(repr, itertools.compress(first_inputs(self, args), marked))) if any(marked) else ()

    def discover(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        block_sizes: Mapping[int, int] | None = None,
        tunables: Mapping[str, Any] | None = None,
        generality: Generality = Generality.EXACT,
    ) -> Discovery | None:
        """Traces every root and launches none. Gives `None` if host code returns before the first."""
        return discover(self, args, kwargs, block_sizes or {}, tunables or {}, generality)
