from collections.abc import Callable, Sequence
from typing import Any

from .._guards import Trace
from .backend import Executable
from .kernel import IrKernel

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

def empty_like(value: Any, otherwise: Callable[[Any], Any], /) -> Any: ...
def size_along(value: Any, dim: int, /) -> Any: ...
def set_salt(salt: int) -> None: ...
def watch_writes(watcher: Callable[[Any], None] | None) -> Callable[[Any], None] | None: ...
def gradient_flows(kernel: IrKernel) -> list[tuple[int, list[int], bool]]: ...

# The facts of a signature.

class TensorFacts:
    start: int
    stop: int
    """The addresses from its first element to the end of its last."""
    alignment: int
    is_wide: bool
    needs_wide_indices: bool
    def __init__(
        self, address: int, is_cpu: bool, element_bytes: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> None: ...

def alias_sets(tensors: Sequence[TensorFacts]) -> list[int]: ...
def has_float32_product(kernel: IrKernel) -> bool: ...
def vector_multiples(element_bytes: int) -> tuple[int, int]: ...
