"""A kernel compiled for example arguments and not run: what `explain` and `export` start from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _native, exc
from ._backend import TARGETS, backend_for, offer_pytorchs_nvrtc
from ._config import Config, ConfigLike
from ._guards import Trace
from ._kernel import Kernel
from ._record import HostValues, Recorder
from ._settings import nearest
from ._tuning.ahead import session_for
from ._tuning.outline import Outline
from ._tuning.session import Session


class Compiled(NamedTuple):
    built: _native.Built
    origin: str
    """Where the config came from."""
    traces: Sequence[Trace]
    hardware: str
    session: Session
    backend: _native.Backend

    @property
    def values(self) -> HostValues:
        return HostValues.of(self.built)

    @classmethod
    def of(
        cls,
        kernel: Kernel[Any],
        args: tuple[Any, ...],
        configs: Sequence[Config],
        target: str | None,
        *,
        tune: bool,
        native: bool = False,
    ) -> Compiled:
        """Without `tune` nothing runs, and a config that was tuned earlier is still found. With `native`, no
        part of it goes through Triton.
        """
        targets = _native.TARGETS if native else TARGETS
        if target is not None and target not in targets:
            remedy = f"{nearest(target, targets)} Choose one of {', '.join(targets)}.".lstrip()
            raise exc.InvalidAPIUsage(f"there is no {'native ' * native}target {target!r}", remedy)
        session = session_for(kernel, args, configs, kernel.binding_of(args).outline)
        backend = backend_for(
            torch.device("cpu") if target else session.device,
            target or "native",
            nvrtc=target in _native.AMD_TARGETS or (target is not None and _has_nvrtc()),
            settings=kernel.settings,
            kernels=[trace.kernel for trace in session.first_outline.traces],
            codegen="native" if native else None,
        )
        built, config, outline = session.choose(backend=backend, may_time=tune)
        return cls(built, config.origin, outline.traces, target or backend.name, session, backend)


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
    told = Outline().continued_by(recorder) if recorder else Outline()
    session = Session(kernel, None, configs[:1], told._replace(traces=traces))
    return session.choose(backend=backend, effort="none").built


def configs_for(kernel: Kernel[Any], args: tuple[Any, ...], config: ConfigLike | None) -> Sequence[Config]:
    """`config`, or else the one that calls with these arguments use, or else those that they choose from."""
    if not isinstance(kernel, Kernel):
        raise exc.InvalidAPIUsage(f"{kernel!r} is not a kernel", "Decorate it with `@ferrion.kernel`.")
    if config is not None:
        return [Config.from_dict(config)]
    binding = kernel.binding_of(args)
    in_use = binding.config_for(args)
    return [in_use] if in_use else binding.configs


def _has_nvrtc() -> bool:
    offer_pytorchs_nvrtc()
    try:
        return bool(_native.find_nvrtc())
    except exc.MissingDependency:
        return False
