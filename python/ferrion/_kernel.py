"""The `kernel` decorator, and the object that it makes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, overload

import torch

from ._autograd import own
from ._binding import Binding, size_class
from ._bound import BoundKernel
from ._config import Config, ConfigLike
from ._dispatch import Dispatcher, hidden_from_dynamo
from ._record.rehearsal import NoLoopReached
from ._settings import Settings
from ._table import Batched, Table
from ._tensors import as_arguments
from ._trace.parameters import marked_sizes
from ._tuning.ahead import specialized

_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])


class Kernel(Dispatcher, Generic[_R]):
    """A function in the kernel language. Calling it compiles and tunes it for new kinds of arguments."""

    on_creation: ClassVar[list[Callable[[Kernel[Any]], None]]] = []
    """The floors above add to each new kernel by these."""
    call_traced: ClassVar[Callable[..., Any]] = staticmethod(lambda *_: NotImplemented)
    """Takes a kernel, `args` and `kwargs` for a call that a tracer makes, or else gives `NotImplemented`."""
    token: str
    """Its name in PyTorch's graphs."""

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> _R: ...

    def __init__(
        self,
        fn: Callable[..., _R],
        *,
        configs: Sequence[ConfigLike] | None = None,
        settings: Settings | None = None,
        key: Callable[..., Hashable] | None = None,
    ) -> None:
        super().__init__(fn, configs=configs, settings=settings, key=key)
        functools.update_wrapper(self, fn, updated=())
        # `torch.library` reads these four to infer a schema.
        borrowed = {
            name: getattr(fn, name) for name in ("__code__", "__defaults__", "__globals__", "__kwdefaults__")
        }
        vars(self).update(vars(fn) | borrowed | vars(self))
        # Each holds its example tensors, which the kernel must not keep alive.
        self._bound: weakref.WeakValueDictionary[Hashable, BoundKernel[_R]] = weakref.WeakValueDictionary()
        for extend in self.on_creation:
            extend(self)

    def __repr__(self) -> str:
        return f"<ferrion.Kernel {self.name}>"

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name and never copied."""
        return self.fn.__qualname__

    def bind(self, args: Sequence[Any]) -> BoundKernel[_R]:
        """The kernel for arguments like these. It is traced, so its mistakes are raised here."""
        args = as_arguments(args)
        if (bound := self._bound.get(key := self.specialization_key(args))) is None:
            bound = BoundKernel(self, args)
            with contextlib.suppress(NoLoopReached):
                bound.session()
            bound = self._bound.setdefault(key, bound)
        return bound

    def specialization_key(self, args: Sequence[Any]) -> Hashable:
        """Equal for the arguments that share a bound kernel."""
        marked = tuple(tuple(marked_sizes(each).items()) for each in args if isinstance(each, torch.Tensor))
        return (
            self.slot(*self.host_code.as_call(args)),
            specialized(self.host_code, tuple(args)),
            marked,
            size_class(tuple(args)),
        )

    def autotune(self, args: Sequence[Any], *, force: bool = True, **_options: Any) -> Config:
        """Finds the best config for arguments like these, by the setting `autotuner_fn` if there is one."""
        tuner, args = self.settings.autotuner_fn, as_arguments(args)
        bound: BoundKernel[Any] = BoundKernel(self, args)
        if not tuner or (self.configs and not force):
            return super().autotune(args, force=force)
        config = Config.from_dict(tuner(bound, args).autotune(skip_cache=force))
        bound.set_config(config)
        return config

    def register_backward(self, backward: _F) -> _F:
        """Gives the kernel a derivative of the user's, in place of the derived one. Use it as a decorator.

        `backward(gradient, result, *args)` gives a gradient, or `None`, for each argument. `gradient` has the
        form of `result`.
        """
        self.own_backward = backward
        self._uninstall()
        return backward

    def reset(self) -> None:
        """Forgets what this process has compiled. The next call reads the settings again."""
        super().reset()
        self._bound.clear()

    @hidden_from_dynamo
    def _binding_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        binding, tuner = self.binding(args, kwargs), self.settings.autotuner_fn
        if (
            tuner
            and self.settings.autotune_effort != "none"
            and not binding.configs
            and binding.config is None
        ):
            values = self.normalize_args(*args, **kwargs)
            binding.configs = [Config.from_dict(tuner(BoundKernel(self, values), values).autotune())]
        return super()._binding_for(args, kwargs)

    @hidden_from_dynamo
    def _call_otherwise(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if own.applies(self, args, kwargs or {}):
            return own.call(self, args, kwargs or {})
        return self.call_traced(self, args, kwargs or {})


@overload
def kernel(fn: Callable[..., _R], **options: Any) -> Kernel[_R]: ...
@overload
def kernel(fn: None = None, **options: Any) -> Callable[[Callable[..., _R]], Kernel[_R]]: ...
def kernel(
    fn: Callable[..., Any] | None = None,
    *,
    config: ConfigLike | None = None,
    configs: Sequence[ConfigLike] | None = None,
    key: Callable[..., Hashable] | None = None,
    settings: Settings | None = None,
    **keywords: Any,
) -> Any:
    """Makes a function a kernel; use it bare, with arguments, or as `kernel(fn, ...)`.

    `config` fixes how it runs, and of several `configs` the fastest is taken. With neither, the first call
    tunes it. `key(*args)` gives calls with different results their own tuned config. Other keywords are
    `Settings`.
    """
    if config is not None and configs is not None:
        raise TypeError("give `config` or `configs`, not both")
    chosen = Settings(**((settings.to_dict() if settings else {}) | keywords))
    if fn is None:
        return functools.partial(kernel, config=config, configs=configs, key=key, settings=chosen)
    return Kernel(fn, configs=configs if config is None else [config], settings=chosen, key=key)


jit = kernel


@overload
def aot_kernel(fn: Callable[..., _R], **options: Any) -> Kernel[_R]: ...
@overload
def aot_kernel(fn: None = None, **options: Any) -> Callable[[Callable[..., _R]], Kernel[_R]]: ...
def aot_kernel(
    fn: Callable[..., Any] | None = None,
    *,
    table: str | Path | None = None,
    batched: Batched | None = None,
    collect_fn: Callable[[], Sequence[Sequence[Any]]] | None = None,
    measure_fn: object = None,
    **options: Any,
) -> Any:
    """A kernel that never tunes in a call. It takes its config from the table that `ferrion tune` wrote, and
    from the cost model for shapes and devices that are not listed.

    `table` is that file, by default `NAME.ferrion.json` beside the kernel's `NAME.py`. `collect_fn()` gives
    the arguments to tune for. `batched` marks dimensions, as in `[[0, None], None]`, along which the nearest
    listed size will do.
    """
    del measure_fn  # Helion's; a table lists tuned shapes, so there is nothing to measure across them.
    if fn is None:
        return functools.partial(aot_kernel, table=table, batched=batched, collect_fn=collect_fn, **options)
    made = kernel(fn, **({"static_shapes": False} | options))
    made.table = Table(fn, table, batched, collect_fn)
    return made
