"""A kernel compiled for example arguments and not run: what `explain` and `export` start from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _native, _torch, exc
from ._backend import backend_for, offer_pytorchs_nvrtc
from ._config import Config, ConfigLike
from ._guards import Trace
from ._kernel import Kernel
from ._record import Recorder
from ._tuning.session import Outline, Session

if hasattr(_torch, "show_to_dynamo"):
    _torch.show_to_dynamo(Kernel)
    Kernel.on_creation.append(lambda kernel: vars(kernel).update(_token=_torch.register(kernel, kernel.fn)))
    Kernel.call_traced = staticmethod(lambda kernel, *rest: _torch.call_if_tracing(kernel._token, *rest))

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


def build(
    kernel: Kernel[Any],
    traces: Sequence[Trace],
    configs: Sequence[Config],
    backend: _native.Backend,
    recorder: Recorder | None = None,
) -> _native.Built:
    """Compiles `traces`, one for each root loop, under the first of `configs` or else the cost model's
    choice. The block sizes and tunables that `recorder` gave to host code stay as they are.
    """
    recorder = recorder or Recorder(kernel.name)
    sites, values = list(recorder.sites.values()), recorder.values
    tunables = {name: values.tunables.get(name, each.default()) for name, each in recorder.tunables.items()}
    values = values._replace(sizes={site.id: values.size(site) for site in sites}, tunables=tunables)
    outline = Outline(traces, sites, recorder.tunables, values)
    session = Session(kernel, (), {}, configs[:1], values, outline=outline)
    return session.choose(engine=backend, effort="none", key="")[0]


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
