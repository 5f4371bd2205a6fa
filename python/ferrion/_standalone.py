"""A kernel that the compiler has made, and that has no host code. It is tuned and cached like any other."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import _native, exc
from ._binding import compiling
from ._config import Config
from ._definition import Definition
from ._guards import Trace
from ._log import logger
from ._record import HostValues
from ._record.recorder import unrecorded
from ._record.rehearsal import Finished, Rehearsal
from ._tuning.outline import Choice, Outline
from ._tuning.session import Session, is_capturing

_OF_ONE_FUNCTION = dict.fromkeys(
    [
        "autotune_seed_configs",
        "autotune_config_filter",
        "autotune_benchmark_fn",
        "autotune_baseline_fn",
        "autotune_baseline_accuracy_check_fn",
    ]
) | {"autotune_config_overrides": Config()}
"""The settings that speak of the user's own loops and results, each with its default."""

_dice: random.Random | None = None


@contextlib.contextmanager
def choosing(dice: random.Random | None) -> Iterator[None]:
    """For tests: whatever is built inside takes any of its candidates, as `dice` fall."""
    global _dice
    outer, _dice = _dice, dice
    try:
        yield
    finally:
        _dice = outer


class Owner(Definition):
    """The user's kernel, as far as those that are made from it need it. It does not keep that alive."""

    def __init__(self, kernel: Definition, name: str = "") -> None:
        self.fn, self.source, self.name = kernel.fn, kernel.source, name or kernel.name
        self.key, self.configs, self.table = None, [], None
        self.settings = copy.copy(kernel.settings)
        vars(self.settings).update(_OF_ONE_FUNCTION)
        if kernel.table and not self.settings.force_autotune:
            self.settings.autotune_effort = "none"

    def normalize_args(self, *args: Any, **_kwargs: Any) -> tuple[Any, ...]:
        return args


class Built(NamedTuple):
    launcher: _native.Launcher
    executable: _native.Executable
    config: Config | None
    """`None` if it has another kernel's."""


class Standalone:
    def __init__(
        self,
        kernel: _native.IrKernel,
        owner: Owner,
        location: exc.Location,
        backend: _native.Backend | None = None,
        *,
        pinned: Mapping[int, int] = {},
        like: _native.Executable | None = None,
    ) -> None:
        """`pinned` has block sizes by site. `like` has the same sites, and lends its schedule if it fits."""
        self.kernel, self.owner, self._location, self._backend = kernel, owner, location, backend
        self._pinned, self._like = pinned, like
        self._built: dict[bool, Built] = {}
        """By whether results must repeat exactly."""
        self._in_capture: Built | None = None

    def __call__(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
        built = self._built.get(torch.are_deterministic_algorithms_enabled()) or self.build(tensors, scalars)
        built.launcher.run((*tensors, *scalars), True)

    def build(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> Built:
        """Tuning leaves the tensors as they are."""
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        with compiling(), torch.no_grad():
            if built := self._built.get(is_deterministic):
                return built
            trace = self._trace(tensors[0].device if tensors else None, len(tensors), len(scalars))
            session = self._session(trace, _Scene(trace, (*(each.detach() for each in tensors), *scalars)))
            if self._in_capture and is_capturing(session.gpu):
                return self._in_capture
            executable, config = self._choose(session, session.untimed() if is_deterministic else {})
            if self.owner.settings.print_output_code:
                logger.warning("the code of %s:\n%s", self.owner.name, executable.source)
            built = Built(_native.Launcher(trace, executable, session.gpu), executable, config)
            if config is not None and config.origin == "provisional":
                self._in_capture = built
            else:
                self._built[is_deterministic] = built
            return built

    def ahead(self, device: torch.device, **changes: Any) -> tuple[_native.Executable, Config | None]:
        """Its code under the config that was tuned earlier, or else under the cost model's. Nothing runs."""
        return self._choose(self._session(self._trace(device, 0, 0), None), {"may_time": False} | changes)

    def _trace(self, device: torch.device | None, tensors: int, scalars: int) -> Trace:
        return flat_trace(self.kernel, self.owner.name, self._location, device, tensors, scalars)

    def _session(self, trace: Trace, scene: Any) -> Session:
        sites = {site for site, *_ in self.kernel.sites()}
        pinned = HostValues({site: size for site, size in self._pinned.items() if site in sites}, {})
        return Session(self.owner, scene, (), Outline([trace], given=pinned))

    def _choose(self, session: Session, changes: dict[str, Any]) -> tuple[_native.Executable, Config | None]:
        backend = self._backend or session.backend()
        with contextlib.suppress(exc.InvalidConfig, exc.LimitExceeded):
            if self._like:
                return self._like.rebuilt(backend, self.kernel), None
            if _dice:
                drawn = [_dice.choice(session.tuner(backend).configs())]
                return _chosen(session.choose(backend=backend, effort="none", configs=drawn))
        return _chosen(session.choose(backend=backend, **changes))


def _chosen(choice: Choice) -> tuple[_native.Executable, Config]:
    return choice.built.executables[0], choice.config


def flat_trace(
    kernel: _native.IrKernel,
    name: str,
    location: exc.Location,
    device: torch.device | None,
    tensors: int,
    scalars: int,
) -> Trace:
    """Its inputs are so many tensors, and then so many scalars."""
    paths: Any = tuple((("item", at),) for at in range(tensors + scalars))
    return Trace(kernel, name, location, paths[:tensors], paths[tensors:], (), device)


class _Scene:
    """Stands for a `Scene`, and for its host code: one launch."""

    roots, body = 1, None

    def __init__(self, trace: Trace, inputs: tuple[Any, ...]) -> None:
        self._trace, self.args, self.locations = trace, inputs, [trace.location]
        self.kwargs: dict[str, Any] = {}

    def trace(self, *_: Any) -> Trace:
        return self._trace

    def rehearse(self, rehearsal: Rehearsal) -> None:
        code: Any = self
        with rehearsal.running(code), unrecorded(), contextlib.suppress(Finished):
            rehearsal.launch(0, self.args)
