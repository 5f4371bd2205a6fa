"""A kernel compiled for example arguments and not run: what `explain` and `export` start from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _native, exc
from ._backend import backend_for, offer_pytorchs_nvrtc
from ._config import Config, ConfigLike
from ._guards import Trace
from ._kernel import Kernel
from ._tuning.session import Session

TARGETS = ("sm_80", "sm_90")


class Compiled(NamedTuple):
    built: _native.Built
    origin: str
    """Where the config came from."""
    traces: Sequence[Trace]
    hardware: str
    session: Session
    engine: _native.Backend

    @classmethod
    def of(
        cls,
        kernel: Kernel[Any],
        args: tuple[Any, ...],
        configs: Sequence[Config],
        target: str | None,
        *,
        tune: bool,
    ) -> Compiled:
        """Without `tune` nothing runs, and a config that was tuned earlier is still found."""
        if target not in (None, *TARGETS):
            raise exc.InvalidAPIUsage(
                f"there is no target {target!r}", f"Choose one of {', '.join(TARGETS)}."
            )
        session = Session(kernel, args, {}, configs)
        if target:
            engine = backend_for(torch.device("cpu"), target, nvrtc=_has_nvrtc())
        else:
            engine = backend_for(session.device, "native")
        built, origin = session.choose(engine=engine, may_time=tune)
        return cls(built, origin, session.traces(built), target or engine.name, session, engine)


def configs_for(kernel: Kernel[Any], args: tuple[Any, ...], config: ConfigLike | None) -> Sequence[Config]:
    """`config`, or else the one that calls with these arguments use, or else those that they choose from."""
    if not isinstance(kernel, Kernel):
        raise exc.InvalidAPIUsage(f"{kernel!r} is not a kernel", "Decorate it with `@ferrion.kernel`.")
    if config is not None:
        return [Config.from_dict(config)]
    binding = kernel._binding_for(args, {})
    return [binding.config] if binding.config else binding.configs


def _has_nvrtc() -> bool:
    offer_pytorchs_nvrtc()
    try:
        return bool(_native.find_nvrtc())
    except exc.MissingDependency:
        return False
