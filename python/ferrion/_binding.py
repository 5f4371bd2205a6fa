"""What happens when the dispatcher has no answer: trace, choose a config, compile."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native, exc
from ._backend import gpu_of
from ._config import Config
from ._guards import Trace
from ._host import Site
from ._journal import is_capturing
from ._ranks.tuning import open_session
from ._trace.root import Generality
from ._tuning.report import say
from ._tuning.session import HostValues, NoLoopReached, Session
from .autotuner import ConfigSpecFragment

if TYPE_CHECKING:
    from ._kernel import Kernel

Args = tuple[Any, ...]

_EXACT_VARIANTS = 3
_VECTORISED_VARIANTS = 9


class _Turns:
    """One thread at a time compiles and tunes, since two searches would spoil each other's timings."""

    lock = threading.RLock()

    @classmethod
    def start_afresh(cls) -> None:
        cls.lock = threading.RLock()


def is_compiling() -> bool:
    """Whether this thread is tracing, compiling or tuning a kernel."""
    return _Turns.lock._is_owned()  # type: ignore[attr-defined,no-any-return]


# A compiler that a search left behind must not be cut off by an exit, nor copied half-way by a fork.
atexit.register(_native.wait_for_compilers)
os.register_at_fork(before=_native.wait_for_compilers, after_in_child=_Turns.start_afresh)


class Binding(_native.Binding):
    """The state of one kernel for one kind of arguments. What its host code has been told never changes."""

    def __init__(
        self, kernel: Kernel[Any], configs: Sequence[Config], host: HostValues | None = None
    ) -> None:
        # The dispatcher's table refers to this, and only the kernel to that table.
        self._owner = weakref.ref(kernel)
        self.configs = configs
        self.configs_may_be_stale = False
        self.config: Config | None = None
        """The config that was chosen last."""
        self.executables: dict[tuple[int, int], _native.Executable] = {}
        self._host = host or HostValues({}, {})
        self._gpu: int | None = None
        self._in_capture: Binding | None = None
        self._with_larger_minimum: dict[object, Binding] = {}

    @property
    def _kernel(self) -> Kernel[Any]:
        kernel = self._owner()
        assert kernel is not None, "a kernel outlives its calls"
        return kernel

    def trace(self, args: Args, kwargs: dict[str, Any], root: int, inputs: Args) -> Binding:
        with _Turns.lock:
            binding = self._current()
            if binding.has_variant(root, inputs):
                return binding
            program = self._kernel._started()
            for generality in range(binding._generality() + 1):
                trace = program.trace(root, inputs, Generality(generality))
                if not generality:
                    self._warn(trace)
                if (key := (root, _native.fingerprint(trace.kernel))) in binding.executables:
                    break
            else:
                is_whole = program.roots == 1 and not program.needs_config
                binding, sizes = binding._settle(args, kwargs, trace if is_whole else None)
                if key not in binding.executables:
                    # Host code took another way in the rehearsal, so only the block sizes carry over.
                    session = Session(self._kernel, args, kwargs, (), HostValues(sizes, {}), trace)
                    binding.executables[key] = session.choose(effort="none", overrides="{}")[0].executables[0]
                    binding._gpu = session.gpu
            gpu = gpu_of(trace.device) if trace.device else binding._gpu
            binding.add(root, trace, binding.executables[key], gpu, inputs)
            return binding

    def _warn(self, trace: Trace) -> None:
        for warning in trace.warnings:
            if not isinstance(warning, tuple(self._kernel.settings.ignore_warnings or ())):
                warnings.warn(warning, stacklevel=3)

    def choose_block_size(self, args: Args, kwargs: dict[str, Any], slot: object, details: Args) -> Binding:
        site = Site.register(details[0], *details[1])
        with _Turns.lock:
            binding = self._current()
            if binding._host.sizes.get(site.id, site.min) < site.min:
                earlier = {id: size for id, size in binding._host.sizes.items() if id < site.id}
                other = binding._derived(HostValues(earlier, dict(binding._host.tunables)))
                binding = binding._with_larger_minimum.setdefault(slot, other)
            if site.id not in binding._host.sizes:
                binding = binding._settle(args, kwargs)[0]
            if site.id not in binding._host.sizes:
                binding = binding._derived()
                binding._host.sizes[site.id] = site.min
            binding.answers[slot] = site.value(binding._host.sizes[site.id])
            return binding

    def choose_tunable(
        self, args: Args, kwargs: dict[str, Any], name: str, fragment: ConfigSpecFragment
    ) -> Binding:
        with _Turns.lock:
            binding = self._current()
            if not isinstance(name, str) or name not in binding._host.tunables:
                binding = binding._settle(args, kwargs)[0]
            if name not in binding._host.tunables:
                binding = binding._derived()
                stated = self.configs[0] if self.configs else Config()
                binding._host.tunables[name] = stated.get(name, fragment.default())
            binding.answers[name] = binding._host.tunables[name]
            return binding

    def tune(self, args: Args, kwargs: dict[str, Any], **changes: Any) -> Config:
        """Chooses the config ahead of a call."""
        with _Turns.lock:
            session = open_session(self._kernel, args, kwargs, self.configs, self._host)
            built = session.choose(**changes)[0]
            self.adopt(built, session.traces(built), session.gpu)
            return Config.from_json(built.config)

    def adopt(self, built: _native.Built, traces: Sequence[Trace], gpu: int | None) -> None:
        chosen = HostValues.of(built)
        self._host.sizes.update(chosen.sizes)
        self._host.tunables.update(chosen.tunables)
        self.config, self._gpu = Config.from_json(built.config), gpu
        for root, (trace, executable) in enumerate(zip(traces, built.executables, strict=True)):
            self.executables.setdefault((root, _native.fingerprint(trace.kernel)), executable)

    def _generality(self) -> Generality:
        """The first few variants fit their arguments exactly. Once shapes have shown that they keep changing,
        new variants are made to serve more of them.
        """
        if self._kernel.settings.static_shapes:
            return Generality.EXACT
        variants = sum(root == 0 for root, _ in self.executables)
        return Generality((variants >= _EXACT_VARIANTS) + (variants >= _VECTORISED_VARIANTS))

    def _current(self) -> Binding:
        """A capture goes on with what it took untuned, and leaves this binding free to tune later."""
        other = self._in_capture
        agrees = other and self._host.sizes.items() <= other._host.sizes.items()
        agrees = other and agrees and self._host.tunables.items() <= other._host.tunables.items()
        return other if other and agrees and is_capturing(other._gpu) else self

    def _derived(self, host: HostValues | None = None) -> Binding:
        host = host or HostValues(dict(self._host.sizes), dict(self._host.tunables))
        binding = Binding(self._kernel, self.configs, host)
        binding.configs_may_be_stale = self.configs_may_be_stale
        return binding

    def _settle(
        self, args: Args, kwargs: dict[str, Any], trace: Trace | None = None
    ) -> tuple[Binding, dict[int, int]]:
        """Builds every root loop under the best config. Gives the binding that took them, and the sizes."""
        kernel = self._kernel
        try:
            # One rank alone may need a new variant, so a distributed kernel keeps the config agreed on.
            agreed = [self.config] if self.config is not None and kernel._started().distribution else None
            session = (Session if agreed else open_session)(
                kernel, args, kwargs, agreed or self.configs, self._host, trace, self._generality()
            )
            built, origin = session.choose()
        except NoLoopReached:
            return self, dict(self._host.sizes)
        except (exc.InvalidConfig, exc.LimitExceeded) as error:
            if not self.configs_may_be_stale:
                raise
            cause = f"the table's config for `{kernel.name}` no longer fits it: {error.cause}"
            warnings.warn(exc.SlowFallback(cause, "Run `ferrion tune` again."), stacklevel=1)
            self.configs, self.configs_may_be_stale = (), False
            return self._settle(args, kwargs, trace)
        binding = self
        if origin == "provisional":
            binding = self._in_capture = self._derived()
        binding.adopt(built, session.traces(built), session.gpu)
        if kernel.settings.print_output_code:
            for executable in built.executables:
                say(f"// config={binding.config!r}\n{executable.source}")
        return binding, binding._host.sizes | built.all_sizes
