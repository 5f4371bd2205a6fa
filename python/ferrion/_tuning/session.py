"""One kernel with one call's arguments, as the native tuner sees it: something to trace, check and time."""

from __future__ import annotations

import functools
import json
import linecache
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _native, exc
from .._backend import backend_for, gpu_of
from .._config import Config
from .._guards import Trace
from .._host import Site
from .._journal import find, is_capturing
from .._settings import RefMode
from .._trace.root import Generality
from ..autotuner import ConfigSpecFragment
from .bench import Bench, Run
from .compare import Mismatch
from .report import Report, Trial

if TYPE_CHECKING:
    from .._kernel import Kernel

_MOST_TUNABLE_VALUES = 1024


class HostValues(NamedTuple):
    """The part of a config that host code sees."""

    sizes: dict[int, int]
    tunables: dict[str, Any]

    @classmethod
    def of(cls, built: _native.Built) -> HostValues:
        return cls(built.host_sizes, {name: json.loads(text) for name, text in built.tunables.items()})


class Request(NamedTuple):
    """The native `Policy`, which documents the fields."""

    configs: list[str]
    effort: str
    overrides: str
    seeds: list[str]
    pinned_sizes: dict[int, int]
    pinned_tunables: dict[str, str]
    force: bool
    may_time: bool
    budget: float | None
    jobs: int | None
    seed: int
    name: str
    source: str
    key: str
    sizes: list[int]


class Outline(NamedTuple):
    traces: Sequence[Trace]
    registered: Sequence[Site] = ()
    tunables: Mapping[str, ConfigSpecFragment] = {}
    given: HostValues = HostValues({}, {})

    def is_same_under(self, other: HostValues) -> bool:
        sizes = all(self.given.sizes.get(site.id) == other.sizes.get(site.id) for site in self.registered)
        return sizes and all(
            self.given.tunables.get(name, fragment.default()) == other.tunables.get(name, fragment.default())
            for name, fragment in self.tunables.items()
        )


class NoLoopReached(exc.InvalidConfig):
    pass


class Session:
    def __init__(
        self,
        kernel: Kernel[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        configs: Sequence[Config] = (),
        pinned: HostValues | None = None,
        trace: Trace | None = None,
        generality: Generality = Generality.EXACT,
        outline: Outline | None = None,
    ) -> None:
        """`trace` stands for the whole function, and saves a rehearsal of its host code."""
        self._kernel, self._settings, self._args, self._kwargs = kernel, kernel.settings, args, kwargs
        self._configs, self._pinned = configs, pinned or HostValues({}, {})
        self._generality = generality
        self._outlines = [Outline([trace])] if trace else [outline] if outline else []
        self._runs: dict[str, Run] = {}
        self._report = Report(kernel.name, kernel.settings)
        self._bench: Bench | None = None
        stated = dict(configs[0] if configs else self._settings.autotune_config_overrides)
        self._find(HostValues(self._pinned.sizes, stated | self._pinned.tunables))
        self.device = self._find_device()

    @property
    def gpu(self) -> int | None:
        return gpu_of(self.device)

    def engine(self) -> _native.Backend:
        return backend_for(self.device, "interpreter" if self._settings.ref_mode == RefMode.EAGER else None)

    def traces(self, built: _native.Built) -> Sequence[Trace]:
        return self._outlines[built.outline].traces

    def tuner(self, engine: _native.Backend | None = None, **changes: Any) -> _native.Tuner:
        kernel, settings = self._kernel, self._settings
        code, seeds = kernel.fn.__code__, settings.autotune_seed_configs or ()
        constants = [each for each in code.co_consts if isinstance(each, (int, float, str))]
        request = Request(
            configs=[config.to_json() for config in self._configs],
            effort="none" if kernel.table and not settings.force_autotune else settings.autotune_effort,
            overrides=Config.from_dict(settings.autotune_config_overrides).to_json(),
            seeds=[
                Config.from_dict(each).to_json()
                for each in ([seeds] if isinstance(seeds, Mapping) else seeds)
            ],
            pinned_sizes=self._pinned.sizes,
            pinned_tunables={name: json.dumps(value) for name, value in self._pinned.tunables.items()},
            force=settings.force_autotune,
            may_time=not (self.device.type == "cuda" and is_capturing(self.gpu)),
            budget=settings.autotune_budget_seconds,
            jobs=settings.autotune_precompile_jobs,
            seed=settings.autotune_random_seed % (1 << 64),
            name=kernel.name,
            source=repr((code.co_code, code.co_names, constants)),
            key=repr(kernel._user_key(*self._args, **self._kwargs)) if kernel.key and self._args else "",
            sizes=[
                size
                for tensor in find(torch.Tensor, [self._args, self._kwargs])
                if not tensor.is_nested
                for size in tensor.shape
            ],
        )
        return _native.Tuner(self, engine or self.engine(), request._replace(**changes))

    def choose(self, **changes: Any) -> tuple[_native.Built, str]:
        """Builds the function under its best config, and says where that came from."""
        start = time.perf_counter()
        try:
            built, origin, seconds, trials = self.tuner(**changes).choose()
        except Mismatch as error:
            cause = f"no config of `{self._kernel.name}` agrees with autotune_baseline_fn: {error}"
            remedy = "Correct one of the two, or widen autotune_baseline_atol and autotune_baseline_rtol."
            raise exc.AutotuneError(cause, remedy) from None
        except exc.InvalidConfig as error:
            code = self._kernel.fn.__code__
            place = (code.co_filename, code.co_firstlineno)
            error.location = error.location or exc.Location(*place, 0, linecache.getline(*place))
            raise
        finally:
            self.close()
        if seconds is not None:
            elapsed = time.perf_counter() - start
            self._report.finish(
                Config.from_json(built.config), seconds, elapsed, list(map(Trial._make, trials))
            )
        return built, origin

    def close(self) -> None:
        """Undoes all that checking and timing did."""
        self._report.close()
        self._runs.clear()
        bench, self._bench = self._bench, None
        if bench:
            bench.close()

    # The native tuner calls the next four.

    def outline(self, sizes: dict[int, int], tunables: dict[str, str]) -> tuple[Any, ...]:
        index = self._find(HostValues(sizes, {name: json.loads(text) for name, text in tunables.items()}))
        outline = self._outlines[index]
        return (
            index,
            [trace.kernel for trace in outline.traces],
            [(site.id, site.min, site.max, site.extent) for site in outline.registered],
            [
                (name, json.dumps(each.default()), _spread(each.values()))
                for name, each in outline.tunables.items()
            ],
        )

    def check(self, built: _native.Built) -> None:
        self._open_bench().check(self._run(built), repr(Config.from_json(built.config)))

    def time(self, built: Sequence[_native.Built], rounds: int) -> list[list[float]]:
        return self._open_bench().time([self._run(each) for each in built], rounds)

    def report(self, done: int, planned: int, best: float | None, elapsed: float) -> None:
        self._report.progress(done, planned, best, elapsed)

    def _find(self, given: HostValues) -> int:
        for index, outline in enumerate(self._outlines):
            if outline.is_same_under(given):
                return index
        found = self._kernel._started().discover(
            self._args, self._kwargs, given.sizes, given.tunables, self._generality
        )
        if found is None:
            raise NoLoopReached(f"`{self._kernel.name}` returns before its first loop with these arguments")
        registered = [site for site in found.sites if site.registered]
        self._outlines.append(Outline(found.traces, registered, found.tunables, given))
        return len(self._outlines) - 1

    def _find_device(self) -> torch.device:
        devices = list(dict.fromkeys(trace.device for trace in self._outlines[0].traces if trace.device))
        if len(devices) > 1:
            raise exc.DeviceMismatch(
                f"one loop of `{self._kernel.name}` runs on {devices[0]}, another on {devices[1]}"
            )
        tensors = find(torch.Tensor, [self._args, self._kwargs])
        return next(iter(devices or (tensor.device for tensor in tensors)), torch.device("cpu"))

    def _open_bench(self) -> Bench:
        if self._bench is None:
            baseline = self._settings.autotune_baseline_fn
            baseline = baseline and functools.partial(
                baseline, *self._kernel.normalize_args(*self._args, **self._kwargs)
            )
            self._bench = self._new_bench(self._settings, self.gpu, [self._args, self._kwargs], baseline)
        return self._bench

    def _new_bench(self, *arguments: Any) -> Bench:
        return Bench(*arguments)

    def _run(self, built: _native.Built) -> Run:
        if built.config not in self._runs:
            binding = self._kernel._binding_of(built, self.traces(built), self.gpu)
            host = self._kernel._started().host
            self._runs[built.config] = functools.partial(binding.run, host, self._args, self._kwargs)
        return self._runs[built.config]


def _spread(values: Sequence[Any]) -> list[str]:
    return [json.dumps(value) for value in values[:: len(values) // _MOST_TUNABLE_VALUES + 1]]
