from collections.abc import Callable
from typing import Any

from .._guards import Trace
from .backend import Executable

# Dispatch. A GPU is given by its ordinal, and `None` is the CPU.

class Binding:
    @property
    def answers(self) -> dict[object, object]: ...
    def add(
        self,
        root: int,
        trace: Trace,
        executable: Executable,
        gpu: int | None,
        inputs: tuple[object, ...] | None = None,
    ) -> None: ...
    def has_variant(self, root: int, inputs: tuple[object, ...]) -> bool: ...
    def run(self, host: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]) -> Any: ...

class Dispatcher:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _install(
        self,
        host: Callable[..., Any],
        by_shape: bool,
        constexpr: list[bool],
        wrapper: type,
        user_key: Callable[..., object] | None,
    ) -> None: ...
    def _uninstall(self) -> None: ...
    def _key(self, args: tuple[object, ...], kwargs: dict[str, Any], by_shape: bool) -> int: ...

def size_along(value: Any, dim: int, /) -> Any: ...
def set_salt(salt: int) -> None: ...
def watch_writes(watcher: Callable[[Any], None] | None) -> Callable[[Any], None] | None: ...
