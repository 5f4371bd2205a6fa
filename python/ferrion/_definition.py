"""A kernel as the user has defined it: its function, configs and settings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ._config import Config, ConfigLike
from ._host import HostCode, remember_source
from ._settings import RefMode, Settings
from ._table import Row, Table, row_for


class Definition:
    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        configs: Sequence[ConfigLike] | None = None,
        settings: Settings | None = None,
        key: Callable[..., Hashable] | None = None,
    ) -> None:
        self.source = remember_source(fn)
        self.fn, self.name, self.key = fn, fn.__name__, key
        self.configs = [Config.from_dict(config) for config in configs or ()]
        self.settings = settings or Settings()
        self.table: Table | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @functools.cached_property
    def host_code(self) -> HostCode:
        """It is made at the first use, from the settings as they are then."""
        settings = self.settings
        settings.check()
        return HostCode(
            self.fn,
            source=self.source,
            static_shapes=settings.static_shapes,
            index_dtype=settings.index_dtype,
            dot_precision=settings.precision,
            fast_math=settings.fast_math,
            wide_quotients=bool(settings.wide_quotients),
            distributed=bool(settings.distributed),
            eager=(self.configs[0] if self.configs else {}) if settings.ref_mode is RefMode.EAGER else None,
        )

    def normalize_args(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Every parameter's value, in order."""
        if not kwargs and len(args) == len(self.signature.parameters):
            return args
        if not kwargs:
            args, kwargs = self.host_code.as_call(args)
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return (*bound.args, *bound.kwargs.values())

    def table_row(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Row:
        """How a table lists this call, without a config."""
        values = self.normalize_args(*args, **kwargs)
        constants = [name in self.host_code.constexpr_params for name in self.signature.parameters]
        row = row_for(self.name, values, constants)
        return row._replace(arguments=[*row.arguments, f"key={self.key(*values)!r}"]) if self.key else row
