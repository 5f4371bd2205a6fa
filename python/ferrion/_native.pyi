from collections.abc import Callable, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, TypeAlias

from ._guards import Trace

class IrKernel:
    """One traced root loop."""

# The builder. An operation on constants alone gives a constant; on constants and scalars, a scalar.

class Value:
    """A block or a run-time scalar of one `Builder`."""

    @property
    def is_scalar(self) -> bool:
        """Whether it stands for a Python number, and so yields to any block in promotion."""
    @property
    def dtype(self) -> str:
        """The IR's spelling, such as "f32"."""
    @property
    def rank(self) -> int: ...

Operand: TypeAlias = Value | bool | int | float

class TileRange:
    """One dimension of a tile loop. `block_size` stands for the axis wherever a length is wanted."""

Index: TypeAlias = Operand | TileRange | slice | EllipsisType | None
"""The bounds of a slice are operands or `None`."""

class Builder:
    def __init__(
        self, name: str, *, index_dtype: str = "i32", dot_precision: str = "tf32", fast_math: bool = False
    ) -> None: ...
    def finish(self) -> IrKernel: ...
    def locate(self, file: str, line: int, column: int, text: str) -> None:
        """Sets the place of the instructions and errors that follow."""
    def name(self, value: Operand, name: str) -> None:
        """Names a value after the user's variable, unless it has a name."""

    # Parameters, numbered in the order of these calls.
    def add_scalar(self, name: str, dtype: str, example: bool | int | float, multiple_of: int = 1) -> Value:
        """A scalar parameter that is `example` in this call."""
    def add_tensor(
        self,
        name: str,
        dtype: str,
        sizes: Sequence[Operand],
        strides: Sequence[Operand],
        alignment: int,
        wide: bool,
        alias_set: int,
    ) -> int:
        """Sizes and strides are ints or results of `add_scalar`. Only a constant size of 1 broadcasts."""
    def set_alias_set(self, tensor: int, alias_set: int) -> None: ...
    def specialize(self, value: Operand) -> bool | int | float | None:
        """The value in this call, if parameters alone decide it. They are then listed in `pinned`."""
    def pinned(self) -> list[int]:
        """The scalar parameters that must keep their example's value. Guard them."""
    def equated(self) -> list[tuple[int, int]]:
        """Pairs of scalar parameters that must stay equal, because their axes met. Guard them."""

    # Block sizes. Each is a scalar that keeps its axis through arithmetic and in shapes.
    def tuned_block_size(self, site: int, minimum: int, maximum: int, extent: int | None) -> Value:
        """One axis per site, however often it is asked for."""
    def given_block_size(self, size: Operand) -> Value:
        """A new axis for an int. For an expression over block sizes, the axis of that length."""
    def example(self, value: Operand) -> bool | int | float | None:
        """As `specialize`, but only a hint: nothing is pinned."""

    # Root loops: one call per dimension. Bounds are ints or results of `add_scalar`.
    def root_tile(self, begin: Operand, end: Operand, block_size: Value) -> TileRange: ...
    def root_grid(self, begin: Operand, end: Operand, step: Operand) -> Operand: ...
    def tile_property(
        self, tile: TileRange, name: Literal["begin", "end", "block_size", "id", "count", "index"]
    ) -> Operand: ...

    # Inner loops: one `begin_*` and `end_loop` per dimension. `carried` is flat. Each `begin_*` gives what
    # stands for the carried values in the body. Unchanged ones are pruned; a number becomes a scalar.
    def begin_tile_loop(
        self, begin: Operand, end: Operand, block_size: Value, carried: Sequence[Operand]
    ) -> tuple[TileRange, list[Operand]]: ...
    def begin_jagged_loop(
        self, lengths: Value, block_size: Value, carried: Sequence[Operand]
    ) -> tuple[TileRange, list[Operand]]: ...
    def begin_grid_loop(
        self, begin: Operand, end: Operand, step: Operand, carried: Sequence[Operand]
    ) -> tuple[Operand, list[Operand]]: ...
    def begin_while(self, carried: Sequence[Operand]) -> list[Operand]:
        """Opens the condition."""
    def begin_while_body(self, condition: Operand) -> list[Operand]: ...
    def end_loop(self, successors: Sequence[Operand], names: Sequence[str]) -> list[Operand]:
        """Closes the innermost loop of any kind, and gives the last carried values. `names` is for errors."""
    def begin_if(self, condition: Operand) -> None:
        """`condition` is a scalar or a block of one element, of any dtype."""
    def begin_else(self) -> None:
        """Required, even where the user wrote no `else`."""
    def end_if(
        self, then: Sequence[Operand], otherwise: Sequence[Operand], names: Sequence[str]
    ) -> list[Operand]:
        """Merges the values that the two arms left, pair by pair."""
    def truth(self, value: Operand) -> Operand:
        """`bool(value)` as a scalar, for `and`, `or` and `not`."""
    def print(self, parts: Sequence[str | Operand]) -> None: ...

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

def set_salt(salt: int) -> None: ...
def watch_writes(watcher: Callable[[Any], None] | None) -> Callable[[Any], None] | None: ...

# Tuning. Configs and the values of tunables are JSON text.

class Engine:
    def __new__(
        cls, gpu: int | None, threads: int, mode: str | None = None, nvrtc: bool = False
    ) -> Engine: ...
    @property
    def name(self) -> str: ...
    @property
    def compiler(self) -> str: ...

class Executable:
    @property
    def source(self) -> str: ...
    @property
    def block(self) -> tuple[int, int] | None: ...
    @property
    def cubin(self) -> tuple[bytes, str, int, int] | None: ...

class Built:
    @property
    def config(self) -> str: ...
    @property
    def host_sizes(self) -> dict[int, int]: ...
    @property
    def all_sizes(self) -> dict[int, int]: ...
    @property
    def tunables(self) -> dict[str, str]: ...
    @property
    def outline(self) -> int: ...
    @property
    def executables(self) -> list[Executable]: ...

class Tuner:
    def __new__(cls, session: object, engine: Engine, request: object) -> Tuner: ...
    def choose(
        self,
    ) -> tuple[Built, str, float | None, list[tuple[float, str, float | None, str | None]]]: ...
    def configs(self, around: str | None = None) -> list[str]: ...
    def build_all(self) -> list[Built | BaseException]: ...

def check_config(config: str) -> None: ...
def fingerprint(kernel: IrKernel) -> int: ...
def ir_text(kernel: IrKernel) -> str: ...
def wait_for_compilers() -> None: ...

# The machine

VERSION: str

class DiskCache:
    @property
    def directory(self) -> Path | None: ...
    @property
    def limit_bytes(self) -> int: ...
    def entries(self) -> list[tuple[str, str | None, int, float]]: ...
    def clear(self) -> int: ...
    def check_writable(self) -> None: ...

def prefer_nvrtc(libraries: list[Path]) -> None: ...
def find_nvrtc() -> tuple[Path, tuple[int, int]]: ...
def find_driver() -> tuple[tuple[int, int], int]: ...
