"""Finds the binding for a call's arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from . import _native
from ._binding import Binding
from ._config import Config
from ._definition import Definition
from ._ranks.launch import group_key
from .language import constexpr

_F = TypeVar("_F", bound=Callable[..., Any])


def hidden_from_dynamo(function: _F) -> _F:
    """Under `torch.compile` a kernel runs as it is, with all that it calls. Unlike `torch.compiler.disable`
    this costs nothing per call, and does not import the compiler.
    """
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Dispatcher(_native.Dispatcher, Definition):
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        Definition.__init__(self, fn, **options)
        self.bindings: dict[Hashable, Binding] = {}
        self.own_backward: Callable[..., Any] | None = None

    def autotune(self, args: Sequence[Any], *, force: bool = True, **_options: Any) -> Config:
        """Finds the best config for arguments like these, which later calls then use. With `force` it
        searches anew, whatever the kernel's configs and the cache hold.
        """
        args = tuple(args)
        binding = Binding(self, () if force else self.configs)
        binding.tune(args, force=force, effort=self.settings.autotune_effort)
        self.rebind(args, binding)
        assert binding.config is not None
        return binding.config

    def reset(self) -> None:
        """Forgets all that was compiled, and reads the settings again at the next call."""
        self._uninstall()
        self.bindings = {}
        vars(self).pop("host_code", None)
        if self.table:
            self.table.forget()

    def slot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Config | None]:
        """What tells this call's binding from the others. Its second part is the table's config."""
        table = None if self.configs else self.table
        listed = table.lookup(self.table_row(args, kwargs)) if table and table.rows else None
        key = self._key(args, kwargs, self.settings.static_shapes)
        # Nothing is tuned inside a transform of `torch.func`, so a plain call must not get that config.
        return (key, "transformed") if torch._C._are_functorch_transforms_active() else key, listed

    def binding(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        _, listed = slot = self.slot(args, kwargs)
        configs = () if self.settings.force_autotune else [listed] if listed else self.configs
        return self.bindings.setdefault(slot, Binding(self, [Config.from_dict(each) for each in configs]))

    def binding_of(self, values: Sequence[Any]) -> Binding:
        """For the parameters' values in order."""
        return self.binding(*self.host_code.as_call(values))

    def rebind(self, args: tuple[Any, ...], binding: Binding) -> None:
        self.bindings[self.slot(*self.host_code.as_call(args))] = binding
        self._uninstall()

    # The native dispatcher calls the rest.

    @hidden_from_dynamo
    def _start(self) -> None:
        code, function = self.host_code, self.fn.__code__
        marked = [name in code.constexpr_params for name in function.co_varnames[: function.co_argcount]]
        by_shape = self.settings.static_shapes or bool(self.table and self.table.rows)
        user_key = self._group_key if code.distribution else self._user_key if self.key else None
        self._install(
            hidden_from_dynamo(code.host), by_shape, marked, constexpr, user_key, bool(self.own_backward)
        )

    @hidden_from_dynamo
    def _binding_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        binding, settings = self.binding(args, kwargs), self.settings
        is_tuned = binding.config is not None and binding.config.origin in ("search", "cache")
        if self.table and not (binding.configs or is_tuned or settings.force_autotune):
            self.table.lacks(self.table_row(args, kwargs), settings.strict_table)
        return binding

    @hidden_from_dynamo
    def _user_key(self, *args: Any, **kwargs: Any) -> Hashable:
        return self.key and self.key(*self.normalize_args(*args, **kwargs))

    @hidden_from_dynamo
    def _group_key(self, *args: Any, **kwargs: Any) -> Hashable:
        return group_key(*args, **kwargs), self._user_key(*args, **kwargs)
