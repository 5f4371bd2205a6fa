"""A kernel's function, split into what runs at every call and what is traced."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import exc
from .._eager import eager_host
from .._guards import Path, Trace
from .._integers import next_power_of_2
from .._ranks.launch import with_ranks
from .._trace.root import Generality, Options, Role
from .._trace.tracer import trace
from .distribution import Distribution, distribution, remote_copies
from .host_rewrite import CALL, HostRewriter
from .postpone import questions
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
        wide_quotients: bool = False,
        distributed: bool = False,
        eager: Mapping[str, Any] | None = None,
    ) -> None:
        """With `eager`, which is a config or empty, its root loops run in the eager mode."""
        source = source or remember_source(function)
        try:
            rewritten = HostRewriter(source)
        except RecursionError:
            cause = f"`{function.__name__}` nests expressions too deeply for Python's recursion limit"
            raise exc.LimitExceeded(
                cause, "Split them into statements.", source.locate(source.parse())
            ) from None
        self.function, self.statements = rewritten.function, rewritten.statements
        self.body = rewritten.function.__code__
        """What the frames of host code run."""
        self.roots = len(rewritten.roots)
        self.needs_config = rewritten.needs_config
        self.constexpr_params = rewritten.constexpr_params
        self.locations = [root.location for root in rewritten.roots]
        self._roots = rewritten.roots
        self.distribution = distribution(source, distributed)
        self.host = self.with_ranks(self.function)
        if self.distribution:
            self._roots = [root._replace(copies=remote_copies(source)) for root in self._roots]
        rounds = next_power_of_2.__name__ in function.__code__.co_names
        self._options = Options(
            function.__name__,
            static_shapes,
            index_dtype,
            dot_precision,
            fast_math,
            rounds,
            wide_quotients=wide_quotients,
        )
        # Ranks wait for each other inside their launches, so a distributed kernel is only interpreted.
        if eager is not None and not self.distribution:
            self._options = self._options._replace(is_eager=True)
            self.host = eager_host(self.host, self._roots, self._options, eager)
        self._histories: list[dict[object, object]] = [{} for _ in self._roots]

    def as_call(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments, from the parameters' values in order. Keyword-only ones get their names."""
        count, names = self.body.co_argcount - 1, self.body.co_varnames[self.body.co_argcount :]
        if self.body.co_flags & inspect.CO_VARARGS or len(values) > count + self.body.co_kwonlyargcount:
            return tuple(values), {}
        return tuple(values[:count]), dict(zip(names, values[count:], strict=False))

    @property
    def specialized_inputs(self) -> list[int]:
        """Where the arguments of `hl.specialize` are among the first loop's inputs."""
        return [
            position for position, given in enumerate(self._roots[0].inputs) if given.role is Role.SPECIALIZED
        ]

    @property
    def registered_sites(self) -> list[int]:
        asked = [each for statement in self.statements for each in questions(statement, CALL)]
        return [ast.literal_eval(node.args[0]) for kind, node in asked if kind == "block_size"]

    def trace(
        self,
        root: int,
        inputs: Sequence[Any],
        generality: Generality = Generality.EXACT,
        any_memory: bool = False,
    ) -> Trace:
        options = self._options._replace(generality=generality, any_memory=any_memory)
        return trace(self._roots[root], inputs, options, self._histories[root])

    def name_of(self, root: int, path: Path) -> str:
        """The variable of a root loop at which `path` starts."""
        inputs, (kind, index) = self._roots[root].inputs, path[0]
        if kind != "item" or not isinstance(index, int):
            return str(getattr(index, "__name__", "<global>"))
        return inputs[index].name if index < len(inputs) else "<symmetric memory>"

    def with_ranks(self, host: Callable[..., Any]) -> Callable[..., Any]:
        """`host`, with what the launches of a distributed kernel need to reach other ranks."""
        if not self.distribution:
            return host
        has_phases = self.distribution >= Distribution.COLLECTIVE and self.roots > 1
        return with_ranks(host, has_phases, self.distribution is Distribution.PEER_VIEWS)
