"""Runs a recording again, on private memory. The native replay launches; the other steps are done here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._backend import gpu_of, stream_of
from .._tensors import find, replace
from .private import PrivateMemory, allocate, poison, span_of
from .recording import Allocate, Fill, Launch, Operator, Recording, Step, View, is_plain, written_by


def queue_of(device: torch.device) -> tuple[int | None, int, int]:
    return gpu_of(device), stream_of(device), torch.get_num_threads()


def with_private_generator(overload: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The same operation, drawing the same numbers at each run and none from the user's generators. `None`
    for an operator that draws and takes no generator.
    """
    if torch.Tag.nondeterministic_seeded not in overload.tags:
        return overload, args, kwargs
    places = [each.device for each in find(torch.Tensor, args)]
    device = torch.device(kwargs.get("device") or next(iter(places), "cpu"))
    if device.type == "meta":
        return overload, args, kwargs
    generator, packet = torch.Generator(device).manual_seed(0), overload.overloadpacket
    if any(find(torch.Generator, [args, kwargs])):
        return overload, *replace(torch.Generator, (args, kwargs), lambda _: generator)
    schemas = [getattr(packet, name)._schema for name in packet.overloads()]
    if any(argument.name == "generator" for schema in schemas for argument in schema.arguments):
        return packet, args, kwargs | {"generator": generator}
    return None


class Replay:
    """It keeps the given buffers, and none of those that the recording made."""

    def __init__(self, recording: Recording, memory: PrivateMemory, device: torch.device) -> None:
        self.program = recording.program()
        self.result = replace(
            torch.Tensor, recording.result, lambda it: recording.view(it) if is_plain(it) else None
        )
        self.written = [view for step in recording.steps for view in written_by(step)]
        self.given = {at: each.storage for at, each in enumerate(recording.buffers) if each.is_given}
        self._memory, self._device, self._queue = memory, device, queue_of(device)
        self._sizes = [(each.storage.nbytes(), each.storage.device) for each in recording.buffers]
        self._steps = [_without_tensors(step) for step in recording.steps]
        self._spans: dict[int, range] = {}
        for view in (view for step in recording.steps if isinstance(step, Launch) for view in step.views):
            if span := span_of(view):
                known = self._spans.get(view.buffer, span)
                self._spans[view.buffer] = range(min(span.start, known.start), max(span.stop, known.stop))
        self._poisons = False

    def run(self, native: _native.Replay, poisons: bool = False) -> None:
        self._memory.made.clear()
        self._poisons = poisons
        native.run(self._queue, self)

    def reset(self, native: _native.Replay) -> bool:
        """Makes the next run do the same work as the first, and says whether that took anything."""
        return self._memory.reset([self.given[buffer] for buffer in native.spoiled])

    def tensor(self, view: View) -> torch.Tensor:
        return self._memory.tensor(self._storage(view.buffer), view)

    # The native replay calls the next two.

    def place(self, buffers: Sequence[int], workspace_bytes: int) -> list[int]:
        self._memory.before_step(launches=True)
        found = [self._memory.find(self._storage(at), self._spans.get(at, range(0))) for at in buffers]
        starts = [storage.data_ptr() - start for storage, start in found]
        if not workspace_bytes:
            return [*starts, 0]
        workspace = self._memory.made[None] = allocate(workspace_bytes, self._device)
        return [*starts, workspace.data_ptr()]

    def perform(self, position: int) -> None:
        self._memory.before_step(launches=False)
        step, made = self._steps[position], self._memory.made
        if isinstance(step, Allocate):
            made[step.view.buffer] = allocate(*self._sizes[step.view.buffer])
            if self._poisons:
                poison(made[step.view.buffer])
        elif isinstance(step, Fill):
            self.tensor(step.view).fill_(step.value)
        elif isinstance(step, Operator):
            args, kwargs = replace(View, (step.args, step.kwargs), self.tensor)
            operation = with_private_generator(step.overload, args, kwargs)
            assert operation, "it was rehearsed"
            results = list(find(torch.Tensor, operation[0](*operation[1], **operation[2])))
            for at, view in step.made.items():
                made[view.buffer] = results[at].untyped_storage()
                if made[view.buffer].nbytes() < span_of(view).stop:
                    raise ValueError(f"{step.overload} gave a smaller result than under the first config")

    def _storage(self, buffer: int) -> torch.UntypedStorage:
        return self.given[buffer] if buffer in self.given else self._memory.made[buffer]


def _without_tensors(step: Step) -> Step | None:
    if isinstance(step, Operator):
        views = iter(step.operands)
        args, kwargs = replace(torch.Tensor, (step.args, step.kwargs), lambda _: next(views))
        return step._replace(args=args, kwargs=kwargs, result=None)
    return None if isinstance(step, Launch) else step._replace(tensor=None)  # type: ignore[arg-type]
