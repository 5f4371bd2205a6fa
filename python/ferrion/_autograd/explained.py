"""The kernels that a gradient would add to a call, compiled and not run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from .. import _native, exc
from .._config import Config
from .._dispatch import Dispatcher
from .._guards import follow
from .._record import HostValues
from .._record.private import PrivateMemory
from .._record.rehearsal import Rehearsal, Scene
from .loop import Loop, Root
from .tape import Tape


class Derived(NamedTuple):
    heading: str
    kernel: _native.IrKernel | None = None
    """`None` where the heading says why there is none."""
    executable: _native.Executable | None = None
    config: Config | None = None
    """`None` if it has the config of the user's loop."""


def derived_kernels(
    kernel: Dispatcher, args: tuple[Any, ...], built: _native.Built, backend: _native.Backend
) -> Iterator[Derived]:
    """There are none unless a tensor needs a gradient. Each result is taken to get one."""
    rehearsal, tape = Rehearsal(kernel.name, PrivateMemory(), HostValues.of(built)), Tape(_never)
    with torch.enable_grad(), contextlib.suppress(exc.InvalidConfig):
        Scene.of(kernel.host_code, args).rehearse(rehearsal)
    for launch, executable in zip(rehearsal.launches, built.executables, strict=False):
        loop = Root(kernel, launch.trace, launch.root, backend, executable.block_sizes, {})
        loop.executable, tensors = executable, [follow(path, launch.inputs) for path in launch.trace.tensors]
        tape.record(loop, tensors, launch.scalars, lambda *_: None, None)
    for step, derivative, *_ in () if kernel.own_backward else tape.entries:
        place = f"the loop at {step.loop.location.file}:{step.loop.location.line}"
        try:
            derivative = derivative or step.derivative()
            saved = [step.loop.uses[at].name for at in derivative.reads] + [
                it.name for it in derivative.residuals
            ]
            yield Derived(f"For its gradient, {place} saves {', '.join(saved) or 'nothing'}")
            if derivative.forward:
                yield _built("With its residuals", derivative.forward.steps[0][0])
            backward = derivative.backward(tuple(at < step.writes for at in range(len(step.groups))))
            yield from (_built("Backward", each) for each, *_ in backward.launches.steps)
        except (exc.NoDerivative, exc.NotDeterministic) as error:
            yield Derived(f"A gradient of {place} is refused: {error}")


def _built(role: str, loop: Loop) -> Derived:
    return Derived(f"{role}: {loop.name}", loop.kernel, *loop.code.ahead(loop.device))


def _never() -> NoReturn:
    raise AssertionError("this tape makes no node")
