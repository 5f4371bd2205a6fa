"""What happens when the dispatcher has no answer: trace, choose a config, compile."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import _native, exc
from ._backend import gpu_of
from ._config import Config
from ._definition import Definition
from ._guards import Trace
from ._host import Site
from ._integers import example, next_power_of_2
from ._log import logger
from ._record import HostValues
from ._record.recorder import check_tunable, unrecorded
from ._record.rehearsal import Finished, NoLoopReached, Scene, Unrehearsable
from ._record.sandbox import with_own_containers
from ._tensors import find
from ._trace.root import Generality
from ._tuning.ahead import unseen
from ._tuning.outline import Choice, Outline
from ._tuning.ranks import session_kind
from ._tuning.session import Session, is_capturing
from .autotuner import ConfigSpecFragment

Args = tuple[Any, ...]

_EXACT_VARIANTS = 3
_VECTORISED_VARIANTS = 9


class _Code(NamedTuple):
    """Traces that agree in this can share an executable."""

    root: int
    fingerprint: int
    device: torch.device | None


def size_class(args: Args) -> tuple[int, ...]:
    """Calls that agree in this share a config: their sizes round up to the same powers of two."""
    tensors = [each for each in find(torch.Tensor, args) if not each.is_nested]
    sizes = [example(size) for each in tensors for size in each.shape]
    is_large = any(math.prod(map(example, each.shape)) >= _native.LARGE for each in tensors)
    return tuple((size - 1).bit_length() for size in sizes) if is_large else ()


class _Compiling:
    """One thread at a time compiles and tunes, since two searches would spoil each other's timings."""

    lock = threading.RLock()

    @classmethod
    def start_afresh(cls) -> None:
        cls.lock = threading.RLock()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """What is done inside is no part of the call, so no mode of the caller's sees it."""
    modes = _disable_current_modes if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext
    with _Compiling.lock, unrecorded(), modes():
        yield


def is_compiling() -> bool:
    """Whether this thread is tracing, compiling or tuning a kernel."""
    return _Compiling.lock._is_owned()  # type: ignore[attr-defined,no-any-return]


# A compiler that a search left behind must not be cut off by an exit, nor copied half-way by a fork.
atexit.register(_native.wait_for_compilers)
os.register_at_fork(before=_native.wait_for_compilers, after_in_child=_Compiling.start_afresh)


class Binding(_native.Binding):
    """The state of one kernel for one kind of arguments. What its host code has been told never changes."""

    def __init__(self, kernel: Definition, configs: Sequence[Config], told: Outline | None = None) -> None:
        # The dispatcher's table refers to this, and only the kernel to that table.
        self._owner = weakref.ref(kernel)
        self.configs = configs
        self.config: Config | None = None
        """The config that was chosen last."""
        self.outline: Outline | None = None
        """What that was chosen for."""
        self.executables: dict[tuple[_Code, tuple[int, ...]], _native.Executable] = {}
        """By their code and the class of the sizes that it was traced with."""
        self._chosen: dict[tuple[_Code, tuple[int, ...]], Config] = {}
        self._in_use: dict[tuple[int, ...], Config] = {}
        self._told = told or Outline()
        self._sizes: dict[int, int] = {}
        self._gpu: int | None = None
        self._changes: dict[str, Any] = {}
        self._in_capture: Binding | None = None
        self._with_larger_minimum: dict[object, Binding] = {}

    @property
    def kernel(self) -> Definition:
        kernel = self._owner()
        assert kernel is not None, "a kernel outlives its calls"
        return kernel

    def config_for(self, args: Args) -> Config | None:
        """The config that calls of such sizes have used, or else the one that was chosen last."""
        return self._in_use.get(size_class(args), self.config)

    # The dispatcher calls the next three, while host code waits.

    def trace(self, args: Args, kwargs: dict[str, Any], root: int, inputs: Args) -> Binding:
        with compiling():
            binding, code = self._current(), self.kernel.host_code
            if binding.has_variant(root, inputs):
                return binding
            known = {each for each, _ in binding.executables}
            for generality in map(Generality, range(binding._generality() + 1)):
                trace = code.trace(root, inputs, generality)
                if (key := binding._key_of(root, trace))[0] in known:
                    break
            if key not in binding.executables:
                scene = Scene(code, args, kwargs).catch_up({root: inputs})
                with contextlib.suppress(Unrehearsable, NoLoopReached):
                    binding = binding._settle(scene, [trace] if code.roots == 1 else [], generality)
                if (key := binding._key_of(root, trace)) not in binding.executables:
                    binding.executables[key] = binding._build_alone(trace)
            if key in binding._chosen:
                binding._in_use[size_class(self.kernel.normalize_args(*args, **kwargs))] = binding._chosen[
                    key
                ]
            gpu = gpu_of(trace.device) if trace.device else binding._gpu
            binding.add(root, trace, binding.executables[key], gpu, inputs)
            return binding

    def choose_block_size(self, args: Args, kwargs: dict[str, Any], slot: object, details: Args) -> Binding:
        site = Site.register(details[0], *details[1])
        with compiling():
            binding = self._current()
            if binding._told.given.sizes.get(site.id, site.min) < site.min:
                binding = binding._with_larger_minimum.setdefault(slot, binding._derived(without=site.id))
            if site.id not in binding._told.given.sizes:
                binding = binding._settle_numbers(args, kwargs)
            if binding._must_cover(site):
                # This binding keeps no answer, so each call asks, and finds the one for its length.
                binding = binding._covering(site, args, kwargs)
            if site.id not in binding._told.given.sizes:
                earlier = sum(each < site.id for each in self.kernel.host_code.registered_sites)
                size = binding._stated_size(earlier) or binding._told.given.size(site)
                binding._tell(
                    Outline((), {site.id: site}, {}, HostValues({site.id: max(size, site.min)}, {}))
                )
            binding.answers[slot] = site.value(binding._told.given.sizes[site.id])
            return binding

    def choose_tunable(
        self, args: Args, kwargs: dict[str, Any], name: str, fragment: ConfigSpecFragment
    ) -> Binding:
        check_tunable(name, fragment)
        with compiling():
            binding = self._current()
            if name not in binding._told.tunables:
                binding = binding._settle_numbers(args, kwargs)
            if name not in binding._told.tunables:
                value = binding._stated().get(name, fragment.default())
                binding._tell(Outline((), {}, {name: fragment}, HostValues({}, {name: value})))
            binding.answers[name] = binding._told.given.tunables[name]
            return binding

    def tune(self, args: Args, **changes: Any) -> None:
        """Chooses the config ahead of a call. Host code runs only if a search needs that."""
        kernel, is_timed = self.kernel, changes["effort"] != "none" or not self.configs
        with compiling(), contextlib.suppress(Unrehearsable):
            session = session_kind(kernel)(kernel, Scene.of(kernel.host_code, args), self.configs)
            if session.is_faithful or not is_timed:
                self._adopt(session.choose(**changes), session.gpu)
                return
        if not is_timed:
            self.config = self.configs[0]
            return
        self._changes = changes
        try:
            with unseen(kernel) as rehearsal, rehearsal:
                given, named = kernel.host_code.as_call(with_own_containers(args))
                kernel.host_code.host(_Ahead(self, args), *given, **named)
                raise NoLoopReached.of(kernel.host_code)
        finally:
            self._changes = {}

    def _generality(self) -> Generality:
        """The first few variants fit their arguments exactly. Once shapes have shown that they keep changing,
        new variants are made to serve more of them.
        """
        if self.kernel.settings.static_shapes:
            return Generality.EXACT
        variants = len({code for code, _ in self.executables if code.root == 0})
        return Generality((variants >= _EXACT_VARIANTS) + (variants >= _VECTORISED_VARIANTS))

    def _current(self) -> Binding:
        """A capture goes on with what it took untuned, and leaves this binding free to tune later."""
        if (other := self._in_capture) is None:
            return self
        pairs = zip(self._told.given, other._told.given, strict=True)
        agrees = all(ours.items() <= theirs.items() for ours, theirs in pairs)  # type: ignore[attr-defined]
        return other if agrees and is_capturing(other._gpu) else self

    def _must_cover(self, site: Site) -> bool:
        """Whether the loops need so large a block size that a longer axis may need another."""
        if self.kernel.settings.static_shapes or self.configs or not self.outline:
            return False
        return any(
            each.id == site.id and each.min >= (each.extent or 0) > site.min for each in self.outline.sites()
        )

    def _covering(self, site: Site, args: Args, kwargs: dict[str, Any]) -> Binding:
        size = self._told.given.sizes[site.id]
        wanted = max(size, next_power_of_2(site.extent or 0))
        if (other := self._with_larger_minimum.get((site.id, wanted))) is None:
            other = (
                self._derived()
                if wanted == size
                else self._derived(without=site.id)._settle_numbers(args, kwargs)
            )
            other.executables |= self.executables if wanted == size else {}
            self._with_larger_minimum[site.id, wanted] = other
        return other

    def _derived(self, without: int | None = None) -> Binding:
        given = self._told.given
        sizes = {site: size for site, size in given.sizes.items() if site != without}
        return Binding(self.kernel, self.configs, self._told._replace(given=given._replace(sizes=sizes)))

    def _tell(self, outline: Outline) -> None:
        self._told = self._told.joined(outline)

    def _stated(self) -> Config:
        return (
            self.configs[0]
            if self.configs
            else Config.from_dict(self.kernel.settings.autotune_config_overrides)
        )

    def _stated_size(self, position: int) -> int | None:
        sizes = _native.check_config(self._stated().to_json())
        return sizes[position] if position < len(sizes) else None

    def _settle_numbers(self, args: Args, kwargs: dict[str, Any]) -> Binding:
        """It leaves a number open if the rehearsal does not get as far as the loops that would decide it."""
        try:
            return self._settle(Scene(self.kernel.host_code, args, kwargs).catch_up({}))
        except NoLoopReached:
            return self._derived()
        except Unrehearsable:
            return self

    def _settle(
        self, scene: Scene, traces: Sequence[Trace] = (), generality: Generality | None = None
    ) -> Binding:
        """Builds every root loop under the best config, and gives the binding that took them."""
        kernel, changes = self.kernel, self._changes
        # One rank alone may need a new variant, so a distributed kernel keeps the config agreed on.
        agreed = [self.config] if self.config is not None and kernel.host_code.distribution else None
        known = self._told._replace(traces=traces)
        session = (Session if agreed else session_kind(kernel))(
            kernel,
            scene,
            agreed or self.configs,
            known,
            self._generality() if generality is None else generality,
        )
        if not changes and torch.are_deterministic_algorithms_enabled():
            changes = session.untimed()
        elif not changes and self._chosen and not (agreed or kernel.settings.static_shapes):
            changes = {"is_running": True, "compiled": self._compiled_configs(session.first_outline)}
        if not (session.is_faithful or scene.is_launching):
            # Only the numbers are taken, from the cost model. The rest is tuned at the launch, which also
            # raises any error that is the kernel's own.
            with contextlib.suppress(exc.Base):
                self._tell(Session.choose(session, **session.untimed()).outline)
            return self
        try:
            choice = session.choose(**changes)
        except (exc.InvalidConfig, exc.LimitExceeded, exc.TileDependence, exc.RacingStores) as error:
            if not (kernel.table and self.configs and self.configs[0].origin == "table"):
                raise
            kernel.table.is_stale(error.cause, kernel.settings.strict_table)
            self.configs = ()
            return self._settle(scene, traces, generality)
        binding = self
        if choice.config.origin == "provisional":
            binding = self._in_capture = self._derived()
        binding._adopt(choice, session.gpu)
        return binding

    def _key_of(self, root: int, trace: Trace) -> tuple[_Code, tuple[int, ...]]:
        """One config, whether it is given or agreed on between ranks, serves all sizes."""
        has_choice = len(self.configs) != 1 and not self.kernel.host_code.distribution
        sizes = tuple(_native.traced_class(trace.kernel)) if has_choice else ()
        return _Code(root, _native.fingerprint(trace.kernel), trace.device), sizes

    def _compiled_configs(self, outline: Outline) -> list[str]:
        codes = [self._key_of(root, trace)[0] for root, trace in enumerate(outline.traces)]
        return list(
            dict.fromkeys(each.to_json() for (code, _), each in self._chosen.items() if code in codes)
        )

    def _adopt(self, choice: Choice, gpu: int | None) -> None:
        self._tell(choice.outline)
        self.config, self.outline, self._gpu = choice.config, choice.outline, gpu
        self._sizes = choice.built.all_sizes
        for root, (trace, executable) in enumerate(
            zip(choice.outline.traces, choice.built.executables, strict=True)
        ):
            key = self._key_of(root, trace)
            # The dispatcher tries each executable's guards, so classes that get the same one must share it.
            same = [
                each for each, config in self._chosen.items() if (each[0], config) == (key[0], choice.config)
            ]
            self.executables.setdefault(key, self.executables[same[0]] if same else executable)
            self._chosen.setdefault(key, choice.config)
            if self.kernel.settings.print_output_code:
                logger.warning("the code for config=%r:\n%s", choice.config, executable.source)

    def _build_alone(self, trace: Trace) -> _native.Executable:
        """For a loop that no rehearsal has shown as it is. Of a config, only the block sizes carry over."""
        sites = {site.id: site for site in Outline([trace]).sites()}
        order = sorted({*self._sizes, *self._told.registered, *sites})
        stated = {at: size for position, at in enumerate(order) if (size := self._stated_size(position))}
        sizes = {at: max(size, sites[at].min) for at, size in (stated | self._sizes).items() if at in sites}
        known = Outline([trace], given=HostValues(sizes | self._told.given.sizes, {}))
        session = Session(self.kernel, None, (), known)
        choice = session.choose(effort="none", overrides="{}")
        self._sizes |= self._told.given.sizes | choice.built.all_sizes
        if self.outline is None:
            sizes_in_order = [size for _, size in sorted(self._sizes.items())]
            self.config = Config(block_sizes=sizes_in_order, **self._told.given.tunables)
            self.config.origin = self.configs[0].origin if self.configs else "model"
        self._gpu = session.gpu
        return choice.built.executables[0]


class _Ahead:
    """The `call` of host code that runs only until its binding has a config."""

    def __init__(self, binding: Binding, args: Args) -> None:
        self._binding, self._call = binding, binding.kernel.host_code.as_call(args)

    def launch(self, root: int, inputs: Args) -> None:
        self._binding.trace(*self._call, root, inputs)
        raise Finished

    def block_size(self, site_id: int, *bounds: Any) -> object:
        return self._binding.choose_block_size(*self._call, None, (site_id, bounds)).answers.pop(None)

    def tunable(self, name: str, fragment: ConfigSpecFragment) -> object:
        return self._binding.choose_tunable(*self._call, name, fragment).answers[name]
