"""Shows launches to autograd, and runs their derivatives.

The dispatcher comes here only for a launch in which some tensor needs a gradient, or under forward mode or a
transform of `torch.func`. PyTorch differentiates the host code around it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import exc
from . import transforms
from .loop import Launch, Loop, loop_of, no_derivative, unlaunched_loop
from .memory import base_of, is_transforming
from .tape import Tape
from .transforms import BatchedAllocations

__all__ = ["BatchedAllocations", "Call", "loop_of", "no_derivative", "unlaunched_loop", "without_launches"]


class _Thread(threading.local):
    launches = True


_thread = _Thread()


@contextlib.contextmanager
def without_launches() -> Iterator[None]:
    """Inside, a launch that needs a gradient gets its node and does not run."""
    outer, _thread.launches = _thread.launches, False
    try:
        yield
    finally:
        _thread.launches = outer


class Call:
    """The launches of one call. One that writes a leaf which needs a gradient is an optimiser's step, and
    leaves no history. If that would lose another tensor's gradient, the gradient is refused instead.
    """

    def __init__(self) -> None:
        self._tape: Tape | None = None
        self._is_step = False

    def launch(
        self,
        loop: Loop,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[Any],
        is_wrapped: bool = False,
        instead: Callable[[], object] | None = None,
    ) -> None:
        """`instead` takes the place of the loop's code."""
        run: Launch = _run if _thread.launches else lambda *_: None
        instead = instead and _writing(instead, [tensors[at] for at in loop.written])
        is_wrapped = is_wrapped or is_transforming()
        leaves = [] if is_wrapped or not torch.is_grad_enabled() else _written_leaves(loop, tensors)
        if leaves and not self._has_other_gradients(loop, tensors, leaves):
            _require_a_step(loop, tensors, leaves)
            self._tape, self._is_step = None, True
            torch.set_grad_enabled(False)
        if is_wrapped or _has_tangent(tensors):
            self._make_node()
            transforms.launch(_Launching, loop, tensors, scalars)
        elif not torch.is_grad_enabled():
            instead() if instead else run(loop, tensors, scalars)
        else:
            self._tape = self._tape or Tape(_Launching)
            self._tape.record(loop, tensors, scalars, run, instead, leaves)
            if loop.ends_call:
                self._make_node()

    def finish(self) -> None:
        self._make_node()
        if self._is_step:
            torch.set_grad_enabled(True)

    def _has_other_gradients(self, loop: Loop, tensors: Sequence[torch.Tensor], leaves: list[int]) -> bool:
        """Whether the call has written, or is to write, what depends on other tensors that need one."""
        bases = {id(base_of(tensors[at])) for at in leaves}

        def is_other(tensor: torch.Tensor) -> bool:
            return tensor.requires_grad and id(base_of(tensor)) not in bases

        earlier = [each for entry in self._tape.entries for each in entry.tensors] if self._tape else []
        reached = loop.reached(tuple(map(is_other, tensors)))
        return any(map(is_other, earlier)) or any(at not in leaves for at in reached)

    def _make_node(self) -> None:
        tape, self._tape = self._tape, None
        if tape:
            tape.make_node()


class _Launching(Call):
    """Derived launches. An ordinary backward pass just runs them."""

    def __enter__(self) -> Launch:
        is_seen = torch.is_grad_enabled() or is_transforming() or forward_ad._current_level >= 0
        return self.launch if is_seen else _run

    def __exit__(self, *_failure: object) -> None:
        self.finish()


def _run(loop: Loop, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
    loop.run(tensors, scalars)


def _writing(work: Callable[[], object], written: Sequence[torch.Tensor]) -> Callable[[], object]:
    def run() -> None:
        torch.autograd.graph.increment_version(written)
        with torch.no_grad():
            work()

    return run


def _has_tangent(tensors: Sequence[torch.Tensor]) -> bool:
    if forward_ad._current_level < 0:
        return False
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)  # type: ignore[no-untyped-call]


def _require_a_step(loop: Loop, tensors: Sequence[torch.Tensor], leaves: list[int]) -> None:
    """A leaf that is no parameter, and is computed from other tensors that need a gradient, is a result."""
    bases = [base_of(tensors[at]) for at in leaves]
    for at, base in zip(leaves, bases, strict=True):
        sources = (each for each in loop.sources.get(at, ()) if tensors[each].requires_grad)
        source = next(
            (each for each in sources if all(base_of(tensors[each]) is not it for it in bases)), None
        )
        if source is not None and not isinstance(base, torch.nn.Parameter):
            name, other = loop.uses[at].name, loop.uses[source].name
            cause = f"`{name}` is a leaf that needs a gradient, so it cannot pass one on to `{other}`"
            remedy = f"Make `{name}` without `requires_grad`. Run an optimiser under `torch.no_grad()`."
            raise exc.NoDerivative(cause, remedy, loop.location)


def _written_leaves(loop: Loop, tensors: Sequence[torch.Tensor]) -> list[int]:
    """The written tensors that are leaves which need a gradient, or views of such."""
    leaves = []
    for at in loop.written:
        base = base_of(tensors[at])
        if not (base.is_leaf if base.requires_grad else tensors[at].requires_grad):
            continue
        if loop.makes_leaves and loop.is_host_variable(at) and base.requires_grad and not base._version:
            # It is a result. Its history begins with this launch.
            base.requires_grad_(False)
        else:
            leaves.append(at)
    return leaves
