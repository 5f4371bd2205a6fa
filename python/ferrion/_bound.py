"""A kernel with example arguments: the way to look at its configs and code."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from . import _native
from ._backend import backend_for
from ._binding import Binding
from ._config import Config, ConfigLike
from ._config_spec import BlockSizeSpec, ConfigSpec
from ._dispatch import Dispatcher
from ._record.rehearsal import NoLoopReached
from ._settings import RefMode, Settings
from ._tuning.ahead import session_for
from ._tuning.outline import Outline
from ._tuning.session import Session

_R = TypeVar("_R")


class HeldLaunch:
    """What a `_launcher=` gets for a Triton kernel. If it is wanted, it runs when the launcher returns."""

    is_wanted = False


@contextlib.contextmanager
def _launching_by(launcher: Callable[..., object]) -> Iterator[None]:
    def take_over(_trace: object, _executable: object, inputs: tuple[Any, ...]) -> bool:
        held = HeldLaunch()
        launcher(held, (), *inputs, num_warps=None, num_stages=None)
        return not held.is_wanted

    outer = _native.observe_launches(take_over)
    try:
        yield
    finally:
        _native.observe_launches(outer)


def _with_distinct_entries(source: str) -> Iterator[str]:
    """Each printed module in `source`. Those after the first get a number after their kernel's name."""
    for number, module in enumerate(filter(str.strip, re.split(r"(?m)^(?=import triton$)", source))):
        entry = re.findall(r"(?m)^def launch_(\w+)", module)[-1]
        yield module.replace(entry, f"{entry}_{number}") if number else module


class BoundKernel(Generic[_R]):
    def __init__(self, kernel: Dispatcher, args: tuple[Any, ...]) -> None:
        self.kernel, self._args = kernel, args

    def __call__(self, *args: Any) -> _R:
        given, named = self.kernel.host_code.as_call(args)
        result: _R = self.kernel(*given, **named)
        return result

    @property
    def settings(self) -> Settings:
        return self.kernel.settings

    @property
    def configs(self) -> list[Config]:
        return self.kernel.configs

    @property
    def config(self) -> Config | None:
        """The config that calls use, once one has been chosen."""
        return self.kernel.binding_of(self._args).config_for(self._args)

    @property
    def config_spec(self) -> ConfigSpec:
        try:
            outline = self.session().first_outline
        except NoLoopReached:
            outline = Outline()
        block_sizes = [BlockSizeSpec(site.min, site.max, site.extent) for site in outline.sites()]
        return ConfigSpec(block_sizes, dict(outline.tunables), self.default_config)

    def session(self, configs: Sequence[Config] = ()) -> Session:
        return session_for(self.kernel, self._args, configs, self.kernel.binding_of(self._args).outline)

    def default_config(self) -> Config:
        """The cost model's choice."""
        return self.session().choose(effort="none").config

    def to_code(self, config: ConfigLike | None = None, **_options: Any) -> str:
        """The generated source, for `config` or else for the one that an untuned call would use."""
        built = self._session_under(config).choose(effort="none").built
        return "\n".join(executable.source for executable in built.executables)

    def to_triton_code(self, config: ConfigLike | None = None, **_options: Any) -> str:
        """A Python module with each launch as a Triton kernel, and a function that launches it. It is printed
        for the arguments' GPU, or else for an H100, and needs no Triton to be installed.
        """
        session = self._session_under(config)
        on_gpu = session.device.type != "cpu"
        backend = backend_for(
            session.device, "native" if on_gpu else "sm_90", settings=self.settings, codegen="triton"
        )
        built = session.choose(backend=backend, effort="none").built
        return "\n\n".join(_with_distinct_entries("".join(each.source for each in built.executables)))

    def _session_under(self, config: ConfigLike | None) -> Session:
        config = self.config if config is None else config
        return self.session(self.configs[:1] if config is None else [Config.from_dict(config)])

    def compile_config(self, config: ConfigLike | None = None, **_options: Any) -> Callable[..., _R]:
        """A function that runs the kernel under `config`, and leaves the kernel's own choice alone.

        Given `_launcher=`, it calls that in place of each launch, as Helion's does.
        """
        kernel, binding = self.kernel, self._binding(config)

        def run(*args: Any, _launcher: Callable[..., object] | None = None, **kwargs: Any) -> _R:
            given, named = kernel.host_code.as_call(args)
            with _launching_by(_launcher) if _launcher else contextlib.nullcontext():
                result: _R = binding.run(kernel.host_code.host, given, named | kwargs)
            return result

        return run

    def run_ref(self, *args: Any) -> _R:
        """Runs the kernel in eager mode."""
        settings = Settings(
            **self.settings.to_dict() | {"ref_mode": RefMode.EAGER, "autotune_effort": "none"}
        )
        eager = type(self.kernel)(self.kernel.fn, configs=self.configs[:1], settings=settings)
        return BoundKernel[_R](eager, args)(*args)

    def format_kernel_decorator(self, config: ConfigLike, settings: Settings) -> str:
        """The line that fixes `config` in a kernel's source."""
        return f"@ferrion.kernel(config={Config.from_dict(config)!r}, static_shapes={settings.static_shapes})"

    def set_config(self, config: ConfigLike) -> None:
        self.kernel.rebind(self._args, self._binding(config))

    def autotune(self, args: Sequence[Any], *, force: bool = True, **_options: Any) -> Config:
        return self.kernel.autotune(args, force=force)

    def _binding(self, config: ConfigLike | None) -> Binding:
        binding = Binding(self.kernel, self.configs[:1] if config is None else [Config.from_dict(config)])
        binding.tune(self._args, effort="none")
        return binding
