"""A kernel with example arguments: the way to look at its configs and code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from . import _native, exc
from ._binding import Binding
from ._config import Config, ConfigLike
from ._config_spec import BlockSizeSpec, ConfigSpec
from ._settings import RefMode, Settings
from ._tuning.session import Session

if TYPE_CHECKING:
    from ._kernel import Kernel

_R = TypeVar("_R")


class BoundKernel(Generic[_R]):
    def __init__(self, kernel: Kernel[_R], args: tuple[Any, ...]) -> None:
        self.kernel, self._args = kernel, args

    def __call__(self, *args: Any) -> _R:
        return self.kernel(*args)

    @property
    def settings(self) -> Settings:
        return self.kernel.settings

    @property
    def configs(self) -> list[Config]:
        return self.kernel.configs

    @property
    def config(self) -> Config | None:
        """The config that calls use, once one has been chosen."""
        return self.kernel._binding_for(self._args, {}).config

    @property
    def config_spec(self) -> ConfigSpec:
        found = self.kernel._started().discover(self._args, {})
        sites, tunables = (found.sites, found.tunables) if found else ([], {})
        block_sizes = [BlockSizeSpec(site.min, site.max, site.extent) for site in sites]
        return ConfigSpec(block_sizes, tunables, self.default_config)

    def default_config(self) -> Config:
        """The cost model's choice."""
        return Config.from_json(self._build([]).config)

    def to_code(self, config: ConfigLike | None = None, **_options: Any) -> str:
        """The generated source, for `config` or else for the one that an untuned call would use."""
        config = self.config if config is None else config
        built = self._build(self.configs[:1] if config is None else [Config.from_dict(config)])
        return "\n".join(executable.source for executable in built.executables)

    def to_triton_code(self, *_args: Any, **_options: Any) -> NoReturn:
        raise exc.Unsupported(
            "Ferrion generates no Triton", "`to_code` gives the CUDA or C that it generates."
        )

    def compile_config(self, config: ConfigLike | None = None, **_options: Any) -> Callable[..., _R]:
        """A function that runs the kernel under `config`, and leaves the kernel's own choice alone."""
        kernel, binding = self.kernel, self._binding(config)

        def run(*args: Any, **kwargs: Any) -> _R:
            result: _R = binding.run(kernel._started().host, args, kwargs)
            return result

        return run

    def run_ref(self, *args: Any) -> _R:
        """Runs the kernel in the interpreter."""
        settings = Settings(
            **self.settings.to_dict() | {"ref_mode": RefMode.EAGER, "autotune_effort": "none"}
        )
        return type(self.kernel)(self.kernel.fn, configs=self.configs[:1], settings=settings)(*args)

    def set_config(self, config: ConfigLike) -> None:
        self.kernel._rebind(self._args, self._binding(config))

    def autotune(self, args: Sequence[Any], *, force: bool = True, **_options: Any) -> Config:
        return self.kernel.autotune(args, force=force)

    def _binding(self, config: ConfigLike | None) -> Binding:
        binding = Binding(self.kernel, self.configs[:1] if config is None else [Config.from_dict(config)])
        binding.tune(self._args, {}, effort="none")
        return binding

    def _build(self, configs: Sequence[Config]) -> _native.Built:
        return Session(self.kernel, self._args, {}, configs).choose(effort="none")[0]
