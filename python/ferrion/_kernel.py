"""The `kernel` decorator, and the object that it makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, overload

import torch

from . import _native
from ._binding import Binding
from ._bound import BoundKernel
from ._config import Config, ConfigLike
from ._guards import Trace
from ._host import HostCode, remember_source
from ._ranks.launch import group_key
from ._settings import Settings
from ._trace.parameters import marked_sizes
from ._tuning.table import Batched, Table
from .language import constexpr

_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])


def _hidden_from_dynamo(function: _F) -> _F:
    """Under `torch.compile` a kernel runs as it is, with all that it calls. Unlike `torch.compiler.disable`
    this costs nothing per call, and does not import the compiler.
    """
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def between_graphs(function: _F) -> _F:
    """`torch.compile` ends its graph at a call of `function`, which runs as it is."""
    vars(function)["_torchdynamo_disable"] = True
    return _hidden_from_dynamo(function)


class Kernel(_native.Dispatcher, Generic[_R]):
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
        self.source = self._source = remember_source(fn)
        functools.update_wrapper(self, fn)
        self.fn, self.name, self.key = fn, fn.__name__, key
        self.configs = [Config.from_dict(config) for config in configs or ()]
        self.settings = settings or Settings()
        self.table: Table | None = None
        self._program: HostCode | None = None
        self.bindings: dict[Hashable, Binding] = {}
        # Each holds its example tensors, which the kernel must not keep alive.
        self._bound: weakref.WeakValueDictionary[Hashable, BoundKernel[_R]] = weakref.WeakValueDictionary()
        for extend in self.on_creation:
            extend(self)

    @property
    def _bindings(self) -> Any:
        return self.bindings

    def __repr__(self) -> str:
        return f"<ferrion.Kernel {self.name}>"

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name and never copied."""
        return self.fn.__qualname__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    def normalize_args(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Every parameter's value, in order."""
        if not kwargs and len(args) == len(self.signature.parameters):
            return args
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return (*bound.args, *bound.kwargs.values())

    def bind(self, args: Sequence[Any]) -> BoundKernel[_R]:
        """The kernel for arguments like these. It is traced, so its mistakes are raised here."""
        args = tuple(args)
        if (bound := self._bound.get(key := self.specialization_key(args))) is None:
            self._started().discover(args, {})
            bound = self._bound.setdefault(key, BoundKernel(self, args))
        return bound

    def specialization_key(self, args: Sequence[Any]) -> Hashable:
        """Equal for the arguments that share a bound kernel."""
        marked = tuple(tuple(marked_sizes(each).items()) for each in args if isinstance(each, torch.Tensor))
        return self._slot(tuple(args), {})[0], self._started().specialized(args), marked

    def autotune(self, args: Sequence[Any], *, force: bool = True, **_options: Any) -> Config:
        """Finds the best config for arguments like these, which later calls then use. With `force` it
        searches anew, whatever the kernel's configs and the cache hold.
        """
        args = tuple(args)
        binding = Binding(self, () if force else self.configs)
        config = binding.tune(args, {}, force=force, effort=self.settings.autotune_effort)
        self._rebind(args, binding)
        return config

    def reset(self) -> None:
        """Forgets all that was compiled, and reads the settings again at the next call."""
        self._uninstall()
        self._program, self.bindings = None, {}
        self._bound.clear()
        if self.table:
            self.table.forget()

    @_hidden_from_dynamo
    def _start(self) -> None:
        settings = self.settings
        settings.check()
        program = self._program = self._program or HostCode(
            self.fn,
            source=self._source,
            static_shapes=settings.static_shapes,
            index_dtype=settings.index_dtype,
            dot_precision=settings.precision,
            fast_math=settings.fast_math,
            distributed=bool(settings.distributed),
        )
        code = self.fn.__code__
        marked = [name in program.constexpr_params for name in code.co_varnames[: code.co_argcount]]
        by_shape = settings.static_shapes or bool(self.table and self.table.rows)
        user_key = self._group_key if program.distribution else self._user_key if self.key else None
        self._install(_hidden_from_dynamo(program.host), by_shape, marked, constexpr, user_key)

    @_hidden_from_dynamo
    def _call_in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        return self.call_traced(self, args, kwargs or {})

    def _started(self) -> HostCode:
        return self.host_code

    @property
    def host_code(self) -> HostCode:
        while self._program is None:
            self._start()
        return self._program

    @_hidden_from_dynamo
    def _user_key(self, *args: Any, **kwargs: Any) -> Hashable:
        return self.key and self.key(*self.normalize_args(*args, **kwargs))

    @_hidden_from_dynamo
    def _group_key(self, *args: Any, **kwargs: Any) -> Hashable:
        return group_key(*args, **kwargs), self._user_key(*args, **kwargs)

    def _slot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Config | None]:
        """What tells this call's binding from the others, and the table's config for it."""
        listed = self.table.lookup(self, args, kwargs) if self.table and not self.configs else None
        return (self._key(args, kwargs, self.settings.static_shapes), listed), listed

    @_hidden_from_dynamo
    def _binding_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        slot, listed = self._slot(args, kwargs)
        configs = () if self.settings.force_autotune else [listed] if listed else self.configs
        binding = Binding(self, [Config.from_dict(config) for config in configs])
        binding.configs_may_be_stale = listed is not None
        return self.bindings.setdefault(slot, binding)

    def _rebind(self, args: tuple[Any, ...], binding: Binding) -> None:
        self.bindings[self._slot(args, {})[0]] = binding
        self._uninstall()

    def _binding_of(self, built: _native.Built, traces: Sequence[Trace], gpu: int | None) -> Binding:
        """A binding that runs `built` at once, and that no call will find."""
        binding = Binding(self, [Config.from_json(built.config)])
        binding.adopt(built, traces, gpu)
        for root, (trace, executable) in enumerate(zip(traces, built.executables, strict=True)):
            binding.add(root, trace, executable, gpu)
        return binding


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
