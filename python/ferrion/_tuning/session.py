"""One kernel with one call's arguments, as the native tuner sees it: something to trace, check and time."""

from __future__ import annotations

import contextlib
import json
import linecache
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native, exc
from .._backend import backend_for, gpu_of
from .._config import Config
from .._definition import Definition
from .._record import HostValues
from .._record.private import PrivateMemory
from .._record.recording import written_by
from .._record.rehearsal import Rehearsal, Scene
from .._record.replay import Replay
from .._settings import RefMode
from .._tensors import find
from .._trace.root import Generality
from .bench import Bench, Candidate, Mismatch
from .outline import Choice, Outline
from .report import Report, Trial

_MOST_TUNABLE_VALUES = 1024


class Request(NamedTuple):
    """The native `Policy`, which documents the fields."""

    configs: list[str]
    effort: str
    overrides: str
    seeds: list[str]
    is_running: bool
    compiled: list[str]
    climbs: int | None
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


def is_capturing(gpu: int | None) -> bool:
    if gpu is None or not torch.cuda.is_available():
        return False
    with torch.cuda.device(gpu):
        return bool(torch.cuda.is_current_stream_capturing())


class Session:
    def __init__(
        self,
        kernel: Definition,
        scene: Scene | None,
        configs: Sequence[Config] = (),
        known: Outline = Outline(),  # noqa: B008
        generality: Generality = Generality.EXACT,
    ) -> None:
        """`known` has what host code was told before `scene`, which stays as it is. If it has traces too,
        they stand for the whole function, whatever the config. Without a scene, nothing can be timed.
        """
        self._kernel, self._settings, self._scene = kernel, kernel.settings, scene
        self._configs, self._known, self._generality = configs, known, generality
        self._args = kernel.normalize_args(*scene.args, **scene.kwargs) if scene else ()
        self._outlines = [known] if known.traces else []
        self.is_faithful = True
        """Whether the first rehearsal left nothing out, so that its launches are the call's."""
        self._memory = PrivateMemory()
        self._replays: dict[int, Replay] = {}
        self._candidates: dict[str, Candidate] = {}
        self._bench: Bench | None = None
        self._passed: list[Config] = []
        self._disagreements: list[str] = []
        self._has_kept = self._has_dropped = False
        self._report = Report(kernel.name, kernel.settings)
        stated = dict(configs[0] if configs else self._settings.autotune_config_overrides)
        self._find(HostValues(known.given.sizes, stated | known.given.tunables))
        self.first_outline = self._outlines[0]
        self.device = self._find_device()

    @property
    def gpu(self) -> int | None:
        return gpu_of(self.device)

    def backend(self) -> _native.Backend:
        mode = "interpreter" if self._settings.ref_mode == RefMode.EAGER else None
        kernels = [trace.kernel for trace in self.first_outline.traces]
        return backend_for(self.device, mode, settings=self._settings, kernels=kernels)

    def untimed(self) -> dict[str, Any]:
        """The changes of a request under which no clock has a say."""
        return {"effort": "none", "configs": [config.to_json() for config in self._configs[:1]]}

    def tuner(self, backend: _native.Backend | None = None, **changes: Any) -> _native.Tuner:
        kernel, settings, pinned = self._kernel, self._settings, self._known.given
        code, seeds = kernel.fn.__code__, settings.autotune_seed_configs or ()
        sieve = getattr(settings.autotune_config_filter, "__code__", None)
        constants = [each for each in code.co_consts if isinstance(each, (int, float, str))]
        tensors = [tensor for tensor in find(torch.Tensor, self._args) if not tensor.is_nested]
        request = Request(
            configs=[config.to_json() for config in self._configs],
            effort="none" if kernel.table and not settings.force_autotune else settings.autotune_effort,
            overrides=Config.from_dict(settings.autotune_config_overrides).to_json(),
            seeds=[
                Config.from_dict(each).to_json()
                for each in ([seeds] if isinstance(seeds, Mapping) else seeds)
            ],
            is_running=False,
            compiled=[],
            climbs=settings.autotune_max_generations,
            pinned_sizes=pinned.sizes,
            pinned_tunables={name: json.dumps(value) for name, value in pinned.tunables.items()},
            force=settings.force_autotune,
            may_time=not (self.device.type == "cuda" and self._scene and is_capturing(self.gpu)),
            budget=settings.autotune_budget_seconds,
            jobs=settings.autotune_precompile_jobs,
            seed=settings.autotune_random_seed % (1 << 64),
            name=kernel.name,
            source=repr((code.co_code, code.co_names, constants, getattr(sieve, "co_code", None))),
            key=self._user_key(),
            sizes=[size for tensor in tensors for size in tensor.shape],
        )
        return _native.Tuner(self, backend or self.backend(), request._replace(**changes))

    def choose(self, **changes: Any) -> Choice:
        """Builds the function under its best config."""
        start = time.perf_counter()
        try:
            built, origin, seconds, trials = self.tuner(**changes).choose()
        except Mismatch as error:
            cause = f"no config of `{self._kernel.name}` agrees with autotune_baseline_fn: the first {error}"
            remedy = "Correct one of the two, or widen autotune_baseline_atol and autotune_baseline_rtol."
            raise exc.AutotuneError(cause, remedy) from None
        except exc.InvalidConfig as error:
            if self._has_dropped and not self._has_kept:
                raise exc.NoConfigFound(error.cause, "Let it keep at least one.") from None
            error.location = error.location or self._location()
            raise
        finally:
            self.close()
        choice = self.choice(built, origin)
        if seconds is not None:
            elapsed = time.perf_counter() - start
            self._report.finish(choice.config, seconds, elapsed, list(map(Trial._make, trials)))
        self._warn_of_disagreements()
        return choice

    def choice(self, built: _native.Built, origin: str) -> Choice:
        config = Config.from_json(built.config)
        config.origin = self._configs[0].origin if origin == "given" and self._configs else origin
        outline = self._outlines[built.outline]
        return Choice(built, config, outline._replace(given=HostValues.of(built)))

    def close(self) -> None:
        """Gives back all memory that checking and timing took."""
        self._report.close()
        self._replays.clear()
        self._candidates.clear()
        self._bench = None
        self._memory.close()

    # The native tuner calls the next six.

    def outline(self, sizes: dict[int, int], tunables: dict[str, str]) -> tuple[Any, ...]:
        index = self._find(HostValues.from_json(sizes, tunables))
        outline = self._outlines[index]
        return (
            index,
            [trace.kernel for trace in outline.traces],
            [(site.id, site.min, site.max, site.extent) for site in outline.registered.values()],
            [
                (name, json.dumps(each.default()), _spread(each.values()))
                for name, each in outline.tunables.items()
            ],
        )

    def filter(self, text: str) -> str | None:
        if not (sieve := self._settings.autotune_config_filter):
            return text
        kept = sieve(Config.from_json(text))
        self._has_kept, self._has_dropped = (
            self._has_kept or kept is not None,
            self._has_dropped or kept is None,
        )
        return None if kept is None else Config.from_dict(kept).to_json()

    def prepare(self) -> bool:
        scene, outline = self._scene, self.first_outline
        if scene and self._settings.autotune_baseline_fn:
            # The baseline does the whole function's work, so candidates should too.
            self._scene = Scene(scene.code, scene.args, scene.kwargs)
            with contextlib.suppress(exc.Base):
                scene = self._scene if self._rehearse(PrivateMemory(), outline.given).is_faithful else scene
            self._scene = scene
        try:
            self._bench = self._new_bench()
            rehearsal = self._rehearse(self._memory, outline.given, outline)
            for step in rehearsal.recording.steps:
                rehearsal.own(written_by(step))
        except Exception as error:
            return self._give_up(error)
        return rehearsal.is_faithful or self._give_up("some of its host code cannot be rehearsed")

    def check(self, built: _native.Built) -> None:
        assert self._bench, "the search is prepared"
        config = Config.from_json(built.config)
        try:
            self._bench.check(self._candidate(built))
        except Mismatch as error:
            self._disagreements.append(f"with {config!r} it {error}")
            raise
        except (exc.AutotuneError, exc.DeviceError, exc.RankError):
            raise
        except Exception as error:
            if self._passed and not isinstance(error, torch.OutOfMemoryError):
                raise
            # If the arguments are at fault, the call itself will say so.
            self._give_up(error)
            raise _native.Untunable from error
        self._passed.append(config)

    def time(self, built: Sequence[_native.Built], rounds: int) -> list[list[float]]:
        assert self._bench, "the search is prepared"
        try:
            return self._bench.time([self._candidate(each) for each in built], rounds)
        except torch.OutOfMemoryError as error:
            self._give_up(error)
            raise _native.Untunable from error

    def report(self, done: int, planned: int, best: float | None) -> None:
        self._report.progress(done, planned, best)

    def _give_up(self, reason: object) -> bool:
        self._report.say("%s is not tuned: %s", self._kernel.name, getattr(reason, "cause", reason))
        return False

    def _find(self, given: HostValues) -> int:
        for index, outline in enumerate(self._outlines):
            if outline is self._known or outline.is_same_under(given):
                return index
        rehearsal = self._rehearse(PrivateMemory(), given)
        if not self._outlines:
            self.is_faithful = rehearsal.is_faithful
        elif self.is_faithful and not rehearsal.is_faithful:
            raise exc.InvalidConfig(f"host code cannot be rehearsed with {given}")
        self._outlines.append(self._known.continued_by(rehearsal))
        return len(self._outlines) - 1

    def _rehearse(
        self,
        memory: PrivateMemory,
        values: HostValues,
        outline: Outline | None = None,
        built: _native.Built | None = None,
    ) -> Rehearsal:
        if self._scene is None:
            raise exc.InvalidConfig("its host code cannot be rehearsed")
        rehearsal = Rehearsal(
            self._kernel.name,
            memory,
            values,
            generality=self._generality,
            traces=dict(enumerate(outline.traces if outline else ())),
            executables=built.executables if built else (),
        )
        self._scene.rehearse(rehearsal)
        return rehearsal

    def _candidate(self, built: _native.Built) -> Candidate:
        """The first candidate of an outline runs while it is recorded, and that recording serves the rest."""
        assert self._bench
        if built.outline not in self._replays:
            outline = self._outlines[built.outline]
            recorder = self._bench.run(lambda: self._rehearse(self._memory, outline.given, outline, built))
            self._replays[built.outline] = Replay(recorder.recording, self._memory, self.device)
        if built.config not in self._candidates:
            replay = self._replays[built.outline]
            self._candidates[built.config] = Candidate(
                replay, _native.Replay(replay.program, built.executables)
            )
        return self._candidates[built.config]

    def _new_bench(self) -> Bench:
        return Bench(self._memory, self._settings, self.device, self._args)

    def _warn_of_disagreements(self) -> None:
        ignored = issubclass(exc.ConfigsDisagree, tuple(self._settings.ignore_warnings or ()))
        if not self._disagreements or ignored:
            return
        count, name = len(self._disagreements), self._kernel.name
        has_baseline = self._settings.autotune_baseline_fn or not self._passed
        reference = (
            "autotune_baseline_fn" if has_baseline else f"{self._passed[0]!r}, which may be the wrong one"
        )
        cause = f"the result of `{name}` depends on its config: {self._disagreements[0]}. "
        cause += f"Configs were dropped, {count} in all, for differing from {reference}"
        remedy = "Look for a race, a missing store or a use of a block size. If it is only rounding, widen "
        remedy += "autotune_baseline_atol and autotune_baseline_rtol."
        self._disagreements.clear()
        warnings.warn(exc.ConfigsDisagree(cause, remedy, self._location()), stacklevel=1)

    def _user_key(self) -> str:
        return repr(self._kernel.key(*self._args)) if self._kernel.key and self._scene else ""

    def _location(self) -> exc.Location:
        code = self._kernel.fn.__code__
        place = (code.co_filename, code.co_firstlineno)
        return exc.Location(*place, 0, linecache.getline(*place))

    def _find_device(self) -> torch.device:
        devices = list(dict.fromkeys(trace.device for trace in self.first_outline.traces if trace.device))
        if len(devices) > 1:
            raise exc.DeviceMismatch(
                f"one loop of `{self._kernel.name}` runs on {devices[0]}, another on {devices[1]}"
            )
        tensors = find(torch.Tensor, self._args)
        return next(iter(devices or (tensor.device for tensor in tensors)), torch.device("cpu"))


def _spread(values: Sequence[Any]) -> list[str]:
    return [json.dumps(value) for value in values[:: len(values) // _MOST_TUNABLE_VALUES + 1]]
