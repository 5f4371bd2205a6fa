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
        has_own_backward: bool,
    ) -> None: ...
    def _uninstall(self) -> None: ...
    def _key(self, args: tuple[object, ...], kwargs: dict[str, Any], by_shape: bool) -> int: ...

def empty_like(value: Any, otherwise: Callable[[Any], Any], /) -> Any: ...
def size_along(value: Any, dim: int, /) -> Any: ...
def set_salt(salt: int) -> None: ...
def watch_writes(watcher: Callable[[Any], None] | None) -> Callable[[Any], None] | None: ...

# Launches that autograd runs itself.

class Launcher:
    def __new__(cls, trace: Trace, executable: Executable, gpu: int | None) -> Launcher: ...
    def run(self, inputs: tuple[object, ...], is_observed: bool, /) -> None: ...

class TensorUse:
    name: str
    is_float: bool
    alias_set: int
    reads: bool
    sources: list[int] | None
    """If it is written, the tensors that a gradient of it would reach."""
    by_address: bool

def kernel_name(kernel: IrKernel) -> str: ...
def tensor_uses(kernel: IrKernel) -> list[TensorUse]: ...
def lies_as(tensor: object, strides: Sequence[int], offset: int, /) -> bool: ...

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
