"""Takes the launches of a call over. The kernel is still traced where it can be, since that gives its block
sizes, its seeds and its derivative.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native, exc
from .._guards import Trace
from .._integers import next_power_of_2
from .._log import logger
from .._tensors import find
from .._trace.context import current
from .._trace.errors import explain
from .._trace.root import MISSING, SCOPE, Lessons, Options, Root
from .._trace.scopes import Scope
from .._trace.sites import MAX_BLOCK_SIZE, Site
from .._trace.values import building
from ..autotuner import ConfigSpecFragment
from .control import EagerControl
from .program import Program

_WRONG_IN_ANY_MODE = (exc.TileDependence, exc.RacingStores, exc.InvalidConfig, exc.NotDeterministic)

_TILES_PER_AXIS = 8
"""Each tile costs a run of Python, so without a config a long axis gets larger tiles."""
_LANES_IN_BITS = 18
"""But all block sizes together stay within this."""
_LEAST_COVER = 16
"""Leaves room for a reshape that divides the block size."""


def eager_host(
    host: Callable[..., Any], roots: Sequence[Root], options: Options, config: Mapping[str, Any]
) -> Callable[..., Any]:
    """`host`, whose root loops run eagerly in an ordinary call. `config` is for those without a trace."""

    def run(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ordinary = hasattr(call, "launch_by")
        return host(_Call(call, roots, options, config) if is_ordinary else call, *args, **kwargs)

    return run


class _Call:
    def __init__(self, call: Any, roots: Sequence[Root], options: Options, config: Mapping[str, Any]) -> None:
        self._call, self._roots, self._options, self._config = call, roots, options, config
        self._sizes: dict[int, int] = {}

    def _size_for(self, site: int, extent: int) -> int:
        """Without a trace nothing says which sizes are right, but a tile that covers its range always is."""
        stated = self._config.get("block_sizes", ())[len(self._sizes) :]
        self._sizes[site] = (
            stated[0] if stated else next_power_of_2(min(max(extent, _LEAST_COVER), MAX_BLOCK_SIZE))
        )
        return self._sizes[site]

    def block_size(self, site_id: int, *bounds: Any) -> object:
        try:
            size = self._call.block_size(site_id, *bounds)
        except _WRONG_IN_ANY_MODE:
            raise
        except exc.Base:
            site = Site.register(site_id, *bounds)
            size = site.value(max(self._size_for(site_id, site.extent or 0), site.min))
        self._sizes[site_id] = int(size)
        return size

    def tunable(self, name: str, fragment: ConfigSpecFragment) -> object:
        try:
            return self._call.tunable(name, fragment)
        except (*_WRONG_IN_ANY_MODE, exc.RegisterTunableArgTypes, exc.TunableTypeNotSupported):
            raise
        except exc.Base:
            return self._config.get(name, fragment.default())

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        is_traced = False

        def run_traced(trace: Trace, executable: _native.Executable, binding: Any) -> None:
            nonlocal is_traced
            is_traced, sizes = True, executable.block_sizes
            self._sizes |= (sizes if binding.configs else _enlarged(sizes, trace)) | self._sizes
            self._run(self._roots[root], inputs, trace.lessons)

        try:
            self._call.launch_by(root, inputs, run_traced)
            return
        except exc.Base as error:
            if is_traced or isinstance(error, _WRONG_IN_ANY_MODE):
                raise
            cause = error.cause
        logger.info("`%s` runs in eager mode, but would not compile: %s", self._options.name, cause)
        tensors = list(find(torch.Tensor, inputs))
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            warnings.warn(
                f"`{self._options.name}` has no derivative, as it would not compile: {cause}", stacklevel=1
            )
        device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
        lessons = Lessons(self._options.index_dtype == torch.int64, device)
        lessons.fixed_block_sizes = True
        self._run(self._roots[root], inputs, lessons)

    def _run(self, root: Root, inputs: tuple[Any, ...], lessons: Lessons) -> None:
        given = {
            each.name: value for each, value in zip(root.inputs, inputs, strict=False) if value is not MISSING
        }
        names = {id(value): name for name, value in given.items()}
        program = Program(root, self._options, lessons, names, self._sizes, self._size_for)
        control = EagerControl(root, lessons, program)
        variables = {"__builtins__": control.builtins, "__name__": "<device code>", **root.fixed, **given}
        variables[SCOPE] = Scope(variables, 0)
        try:
            with building(program.builder, lessons.device, program.adopt):
                current().eager = program
                current().seed = lambda generator: program.seed(control.path(), generator)
                exec(root.code, variables)
        except exc.Base as error:
            explain(error, root.location)
            raise
        finally:
            program.copies.write_back()


def _enlarged(sizes: dict[int, int], trace: Trace) -> dict[int, int]:
    most = 1 << (_LANES_IN_BITS // max(len(sizes), 1))
    wanted = {
        site: min(next_power_of_2(extent or 1) // _TILES_PER_AXIS, most, greatest)
        for site, _, greatest, extent in trace.kernel.sites()
    }
    return {site: max(size, wanted.get(site, 1)) for site, size in sizes.items()}
