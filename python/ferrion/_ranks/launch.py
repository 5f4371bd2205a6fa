"""Runs a distributed kernel's host code, and gives each root loop what it needs to reach other ranks.

A launch gets two more inputs: a `Link` and a `Views`. The trace reads them by path, like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import exc
from . import group as groups
from . import handle as handles
from .faults import Kind
from .group import Group
from .handle import Handle, Region

Position = tuple[int, ...]
"""Of an input, or of an item in one."""


class Link:
    """All that is the same for launches whose inputs lie in the same allocations."""

    def __init__(self, group: Group, device: torch.device, found: Sequence[tuple[Position, Region]]) -> None:
        self.group, self.control = group, group.control(device)
        self.regions = dict(found)
        self.handles = tuple(dict.fromkeys([self.control.handle, *(region.handle for _, region in found)]))
        self.layout = (
            group.rank,
            group.size,
            group.spans_nodes,
            group.topology(device).findings.multimem_works if found else None,
            [
                (each.signal_pad_size, each.group is group, each.mapped_ranks, not each.multicast_ptr)
                for each in self.handles
            ],
            [(at, self.handles.index(each.handle), each.owner, each.is_pad) for at, each in found],
        )
        """A trace holds for as long as this does."""


class Views:
    """`views[position, form]` is an input's part on each rank. An ordinary tensor has one part, and so has
    any in a group that spans nodes. The form "address" is this rank's, as a number, and "multicast" is the
    one view that reaches all parts.
    """

    __slots__ = ("_inputs", "_known", "_link")

    def __init__(self, link: Link, inputs: tuple[Any, ...]) -> None:
        self._link, self._inputs = link, inputs
        self._known: dict[object, tuple[Any, ...]] = {}

    def __getitem__(self, key: tuple[Position, str]) -> tuple[Any, ...]:
        if key not in self._known:
            position, form = key
            tensor = self._inputs[position[0]]
            tensor = tensor[position[1]] if position[1:] else tensor
            if form == "address":
                return (tensor.data_ptr(),)
            if form == "multicast":
                return (self._link.regions[position].handle.multicast_like(tensor),)
            if form != "shaped":
                if not tensor.is_contiguous():
                    raise KeyError(key)
                tensor = tensor.detach().view(-1)
                tensor = tensor.view(torch.uint8) if form == "bytes" else tensor
            region = self._link.regions.get(position)
            if region is None or region.is_peers or region.is_pad or region.handle.group.spans_nodes:
                self._known[key] = (tensor,)
            else:
                self._known[key] = region.handle.views_like(tensor)
        return self._known[key]


def _symmetric(values: Sequence[Any]) -> Iterator[tuple[Position, Region]]:
    registry = handles.registry
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            if region := registry.find(value.data_ptr()):
                yield (index,), region
        elif type(value) is int:
            if region := registry.tables.get(value):
                yield (index,), region
        elif isinstance(value, (tuple, list)):
            for inner, item in enumerate(value):
                if isinstance(item, torch.Tensor) and (region := registry.find(item.data_ptr())):
                    yield (index, inner), region


def _named_group(values: Sequence[Any]) -> Group | None:
    for value in values:
        if isinstance(value, str) and (group := groups.known(value)):
            return group
        if isinstance(value, Handle):
            return groups.of(value)
    return None


def group_key(*args: Any, **kwargs: Any) -> int | None:
    """Keeps the calls of different groups apart, since each group chooses its config by itself."""
    values = (*args, *kwargs.values())
    if group := _named_group(values):
        return group.serial
    return next((region.handle.group.serial for _, region in _symmetric(values)), None)


def _device(inputs: Sequence[Any]) -> torch.device:
    return next((each.device for each in inputs if isinstance(each, torch.Tensor)), torch.device("cpu"))


class _Call:
    """Stands between host code and the dispatcher's `call`."""

    __slots__ = ("_call", "_group", "_meets")

    def __init__(self, call: Any, group: Group | None, meets: bool) -> None:
        self._call, self._group, self._meets = call, group, meets

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        found = tuple(_symmetric(inputs))
        if self._group is None:
            self._group = groups.of(found[0][1].handle) if found else groups.world_or_alone()
        group = self._group
        key = (group, found or _device(inputs))
        if (link := handles.registry.links.get(key)) is None:
            device = found[0][1].handle.device if found else _device(inputs)
            link = handles.registry.links[key] = Link(group, device, found)
        control = link.control
        control.check()
        try:
            self._call.launch(root, (*inputs, link, Views(link, inputs)))
        except exc.SimulationFault:
            control.check()  # A program that has given up waiting goes on unprotected.
            control.abort(Kind.RACE)
            raise
        control.check()
        if self._meets:
            control.handle.barrier()


def with_ranks(host: Callable[..., Any], has_phases: bool, makes_views: bool) -> Callable[..., Any]:
    """If a kernel `has_phases` (it is collective, with several root loops), and makes or is given views of
    other ranks' memory, each root loop ends on all ranks before the next work begins on any.
    """
    rehearsal = handles.rehearsal

    def distributed_host(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        meets = has_phases and (makes_views or any(each.is_peers for _, each in _symmetric(values)))
        between = _Call(call, _named_group(values), meets)
        if type(call).__module__ == "ferrion._native":
            return host(between, *args, **kwargs)
        before, rehearsal.is_running = rehearsal.is_running, True
        try:
            return host(between, *args, **kwargs)
        finally:
            rehearsal.is_running = before

    return distributed_host
