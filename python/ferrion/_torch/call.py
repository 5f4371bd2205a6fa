"""What an operator is told of a kernel's call. It travels as JSON text."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import exc
from .modes import Autocast, autocast_as
from .packing import Form
from .results import Results
from .tokens import recall

if TYPE_CHECKING:
    from .outline import Outline

_FORMAT = 2

Tensors = Sequence[torch.Tensor]


class Call(NamedTuple):
    kernel: str
    arguments: Form
    floats: list[float | None]
    """One for each number of the arguments; `None` where it is the operator's next int."""
    autocast: Autocast
    written: list[int]
    """Where the written tensors go among all of them."""
    new: list[int]
    """Which of the results' tensors the operator returns."""
    identity: str
    """Keeps PyTorch from merging random calls."""
    expected: Results | None = None
    """Format 1 has none."""
    has_grad: bool = False
    requires_grad: Sequence[int] = ()
    format: int = _FORMAT

    def leaves(
        self, written: Tensors, others: Tensors, ints: Sequence[Any]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        tensors, remaining = list(others), iter(ints)
        for index, tensor in zip(self.written, written, strict=True):
            tensors.insert(index, tensor)
        return tensors, [next(remaining) if each is None else each for each in self.floats]

    def text(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    def stale(self) -> exc.Unsupported:
        kernel = recall(self.kernel)
        cause = f"`{kernel.name}` no longer returns or writes what it did when its graph was made"
        remedy = "Make the graph again for these sizes and this state, as after `torch.compiler.reset()`."
        return exc.Unsupported(cause, remedy, kernel.source.locate(kernel.source.parse()))

    def outline(self, tensors: Tensors, numbers: Sequence[Any]) -> Outline:
        from .outline import outline_of

        with autocast_as(self.autocast):
            return outline_of(recall(self.kernel), self.arguments, tensors, numbers)


@functools.cache
def parse(text: str) -> Call:
    fields = json.loads(text)
    if fields.get("format") not in (1, _FORMAT):
        raise exc.Unsupported("another version of Ferrion saved this program", "Export it again.")
    fields["expected"] = Results.from_json(fields.get("expected"))
    return Call(**{name: value for name, value in fields.items() if name in Call._fields})
