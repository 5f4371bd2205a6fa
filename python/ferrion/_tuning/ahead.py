"""Looks at a kernel for example arguments, outside any call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import exc
from .._config import Config
from .._definition import Definition
from .._host import HostCode
from .._record import HostValues, Recorder
from .._record.private import PrivateMemory
from .._record.rehearsal import Finished, NoLoopReached, Rehearsal, Scene, Unrehearsable
from .._record.sandbox import with_own_containers
from .._tensors import replace
from .outline import Outline
from .session import Session


def session_for(
    kernel: Definition, args: tuple[Any, ...], configs: Sequence[Config] = (), earlier: Outline | None = None
) -> Session:
    """Host code really runs only if it cannot be rehearsed, and no `earlier` call has left its outline."""
    scene = Scene.of(kernel.host_code, args)
    with contextlib.suppress(Unrehearsable):
        return Session(kernel, scene, configs)
    if earlier is None:
        with unseen(kernel, HostValues({}, dict(configs[0] if configs else {}))) as rehearsal:
            rehearsal.run(kernel.host_code, *kernel.host_code.as_call(with_own_containers(args)))
            raise NoLoopReached.of(kernel.host_code)
        earlier = Outline().continued_by(rehearsal)
    return Session(kernel, scene, configs, earlier._replace(given=HostValues({}, {})))


@contextlib.contextmanager
def unseen(kernel: Definition, values: HostValues | None = None) -> Iterator[Rehearsal]:
    """For host code that runs outside a sandbox. Its tensors and generators are still left alone."""
    with contextlib.closing(PrivateMemory()) as memory, contextlib.suppress(Finished):
        yield Rehearsal(kernel.name, memory, values)


class _UpToTheFirstLoop(Rehearsal):
    inputs: tuple[Any, ...] = ()

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        self.inputs = inputs
        raise Finished


def specialized(code: HostCode, args: tuple[Any, ...]) -> tuple[str, ...]:
    """What host code gives to `hl.specialize` for these arguments, as far as a rehearsal shows."""
    if not code.specialized_inputs:
        return ()
    rehearsal = _UpToTheFirstLoop(code.body.co_name, PrivateMemory())
    with contextlib.suppress(exc.InvalidConfig):
        Scene.of(code, args).rehearse(rehearsal)
    return tuple(repr(rehearsal.inputs[position]) for position in code.specialized_inputs if rehearsal.inputs)


class _ToTheEnd(Rehearsal):
    launch = Recorder.launch


def program_text(kernel: Definition, args: tuple[Any, ...], values: HostValues) -> str:
    """The whole call, rehearsed on meta tensors. Its kernels, which follow a blank line, are left out."""
    args = replace(
        torch.Tensor,
        args,
        lambda it: torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device="meta"),
    )
    rehearsal = _ToTheEnd(kernel.name, PrivateMemory(), values)
    rehearsal.draws_seeds = True
    with contextlib.suppress(exc.InvalidConfig):
        Scene.of(kernel.host_code, args).rehearse(rehearsal)
        if rehearsal.is_complete:
            named = zip(kernel.signature.parameters, args, strict=False)
            tensors = [(name, each) for name, each in named if isinstance(each, torch.Tensor)]
            return str(rehearsal.recording.program(parameters=tensors)).partition("\n\n")[0]
    return "Some of its host code cannot be rehearsed without the tensors' contents, or has outside effects."
