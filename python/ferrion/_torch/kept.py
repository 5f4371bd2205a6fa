"""What a call's nodes save. A graph hands that from its forward operator to its backward operator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._record import Launch, Operator, Recording
from .._record.recording import written_by
from .._tensors import storage_of

_aten = torch.ops.aten
_TAKE_ANY_FLOATS = {_aten.sum, _aten.mean, _aten._to_copy, _aten.clone, _aten.copy_, _aten.cat, _aten.stack}


class Saved:
    """The tensors that nodes save, in order."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []

    @contextlib.contextmanager
    def noting(self) -> Iterator[Saved]:
        tensors, versions = self._tensors, self._versions

        def note(tensor: torch.Tensor) -> int:
            tensors.append(tensor.detach())
            versions.append(tensor._version)
            return len(tensors) - 1

        with torch.autograd.graph.saved_tensors_hooks(note, tensors.__getitem__):
            yield self

    def described(self, arguments: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> list[Any] | None:
        """For each: `None` if it lies in an argument, the position of the one of `made` that it lies in, or
        else itself. `None` for all if one has changed since, or lies beside a result.
        """
        if self._versions != [each._version for each in self._tensors]:
            return None
        given, results, found = set(map(storage_of, arguments)), list(map(storage_of, made)), list[Any]()
        for tensor in self._tensors:
            if (storage := storage_of(tensor)) not in results:
                found.append(None if storage in given else tensor)
                continue
            result = made[at := results.index(storage)]
            is_whole = result.numel() * result.element_size() == result.untyped_storage().nbytes()
            if not is_whole or result.dtype != tensor.dtype:
                return None
            found.append(at)
        return found

    def supply(self, described: Sequence[Any], made: dict[int, torch.Tensor]) -> None:
        """The nodes then find the tensors of an earlier call in place of their own."""
        for at, (own, kept) in enumerate(zip(self._tensors, described, strict=True)):
            if isinstance(kept, int):
                self._tensors[at] = made[kept].as_strided(own.shape, own.stride(), own.storage_offset())
            elif kept is not None:
                self._tensors[at] = kept


def can_skip_launches(recording: Recording) -> bool:
    """Whether host code does the same, and cannot fail, whatever the tensors hold that its launches write."""
    unknown: set[int] = set()
    for step in recording.steps:
        if isinstance(step, Operator):
            if step.overload.namespace != "aten":
                return False
            views = [*step.operands, *step.made.values()]
            if unknown.isdisjoint(view.buffer for view in views):
                continue
            is_harmless = (
                torch.Tag.pointwise in step.overload.tags or step.overload.overloadpacket in _TAKE_ANY_FLOATS
            )
            changed = [*written_by(step), *step.made.values()]
            if not (is_harmless and all(view.dtype.is_floating_point for view in changed)):
                return False
            unknown.update(view.buffer for view in changed)
        elif isinstance(step, Launch):
            unknown.update(view.buffer for view in written_by(step))
    return not recording.reads_data
