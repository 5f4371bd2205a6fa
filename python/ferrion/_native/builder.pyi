from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Literal, TypeAlias

from .kernel import IrKernel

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

Argument: TypeAlias = Operand | str | list[Argument] | None
"""A dtype is its name."""

def function_names() -> list[str]:
    """The functions of the builder's library, which have PyTorch's names and parameters."""

class TileRange:
    """One dimension of a tile loop. `block_size` stands for the axis wherever a length is wanted."""

Index: TypeAlias = Operand | TileRange | slice | EllipsisType | None
"""The bounds of a slice are operands or `None`."""

MemoryParam: TypeAlias = tuple[int, Value | None]
"""A tensor parameter, and the addresses of a stack tensor."""

class Builder:
    def __init__(
        self,
        name: str,
        *,
        index_dtype: str = "i32",
        dot_precision: str = "ieee",
        fast_math: bool = False,
        few_capacities: bool = False,
        rounded_lengths: bool = False,
        wide_quotients: bool = False,
    ) -> None: ...
    def follow_pytorch(self, default_float: str, deterministic: bool) -> None: ...
    def read_default_float(self) -> bool:
        """Whether the trace depends on PyTorch's default dtype. If so, guard that."""
    def finish(self, addresses: Sequence[int] = (), registered: Mapping[int, int] = ...) -> IrKernel:
        """Takes each tensor's first byte, and the block sizes that host code was given, by site."""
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
    def require(self, condition: Operand, message: str) -> None:
        """The user's `assert`, over the valid lanes."""
    def print(self, parts: Sequence[str | Operand]) -> None: ...
    # Operations. `ferrion_ir::builder` documents them.
    def load(self, memory: MemoryParam, index: Sequence[Index], mask: Operand | None) -> Value: ...
    def store(
        self, memory: MemoryParam, index: Sequence[Index], value: Operand, mask: Operand | None
    ) -> None: ...
    def atomic(
        self,
        op: str,
        memory: MemoryParam,
        index: Sequence[Index],
        value: Operand,
        expected: Operand | None,
        order: str,
    ) -> Value: ...
    def call(
        self, name: str, positional: Sequence[Argument], keywords: Sequence[tuple[str, Argument]]
    ) -> Operand | list[Operand]:
        """One of `function_names()`."""
    def apply(self, function: str, values: Sequence[Operand]) -> Operand: ...
    def result_dtype(self, values: Sequence[Operand]) -> str: ...
    def to(self, value: Operand, dtype: str) -> Value: ...
    def item(self, value: Operand, like: str) -> Operand: ...
    def shape(self, value: Operand) -> list[Operand]: ...
    def full(self, shape: Sequence[Operand], fill: Operand, of: str | None) -> Value: ...
    def permute(self, block: Value, order: Sequence[int]) -> Value: ...
    def transpose(self, block: Value, first: int, second: int) -> Value: ...
    def subscript(self, block: Value, index: Sequence[Index]) -> Value: ...
    def begin_reduce(
        self, inputs: Sequence[Operand], dim: int | None, others: Sequence[Operand]
    ) -> tuple[list[Value], list[Value]]: ...
    def end_reduce(self, results: Sequence[Operand], dim: int | None) -> list[Value]: ...
    def begin_scan(
        self, inputs: Sequence[Operand], dim: int, reverse: bool
    ) -> tuple[list[Value], list[Value]]: ...
    def end_scan(self, results: Sequence[Operand], dim: int, reverse: bool) -> list[Value]: ...
    def matmul(self, lhs: Value, rhs: Value, of: str | None) -> Value: ...

def carry_out(builder: Builder, made: Operand, is_running: Operand) -> Operand:
    """Has the innermost loop carry what its body has made, too. Gives the successor for `end_loop`."""

class Eager:
    """Runs one program while `builder` makes it. A loop is opened for each turn, and carries nothing."""

    def __init__(self, builder: Builder, block_sizes: Mapping[int, int], program: Sequence[int]) -> None: ...
    def add_address(self, address: int) -> None:
        """That of the builder's next tensor, which is on the CPU and must outlive the program."""
    def set_block_size(self, site: int, size: int) -> None: ...
    def set_turn(self, turn: int) -> None:
        """Which turn the next loop that is opened makes."""
    def programs(self, builder: Builder) -> list[int]:
        """How many each dimension of the grid has."""
    def catch_up(self, builder: Builder) -> bool:
        """Runs what has been built. Says whether the loop that was opened last has its turn."""
    def end_turn(self, builder: Builder, changes: Sequence[tuple[Value, Value]]) -> list[Value]:
        """Takes each block that has changed, as it was and as it is. Gives what the loop carries on."""
    def read(self, builder: Builder, value: Value) -> tuple[bytearray, list[int], list[int]] | None:
        """Its bytes, its lengths, and how far its valid lanes reach. A combine function's have none."""
    def decide(self, builder: Builder, condition: Operand) -> bool: ...

# Random numbers, inline PTX and packed formats.

def random(builder: Builder, distribution: str, seed: Operand, offsets: Operand) -> list[Value]: ...
def random_offsets(builder: Builder, shape: Sequence[Operand]) -> Value: ...
def own_seed(builder: Builder, seed: Operand, shape: Sequence[Operand]) -> Operand: ...
def inline_asm(
    builder: Builder,
    text: str,
    constraints: str,
    arguments: Sequence[Operand],
    results: Sequence[str],
    pure: bool,
    pack: int,
) -> list[Value]: ...
def unpack_fp4(builder: Builder, bytes: Value) -> list[Value]: ...
def load_groups(builder: Builder, tensor: int, groups: Value, mask: Operand | None) -> list[Value]: ...
def dot_scaled(
    builder: Builder,
    lhs: tuple[Value, Value, str],
    rhs: tuple[Value, Value, str],
    acc: Value | None,
    of: str | None,
) -> Value: ...

# The user's say in a derivative.

def detach(builder: Builder, block: Value) -> Value: ...
def begin_rule(builder: Builder, outputs: Sequence[Operand]) -> list[Value]: ...
def end_rule(
    builder: Builder, inputs: Sequence[Operand], gradients: Sequence[Operand], outputs: Sequence[Operand]
) -> list[Value]: ...

# The parts of the protocols between ranks.

def share(builder: Builder, tensor: int) -> None:
    """Notes that other ranks may access the tensor during the launch."""

def multicast(builder: Builder, tensor: int) -> None: ...
def fence(builder: Builder) -> None: ...
def pause(builder: Builder, nanoseconds: Operand) -> Operand:
    """Gives the clock afterwards, in nanoseconds."""

def network(builder: Builder, call: str, arguments: Sequence[Operand]) -> Operand: ...
def place_in_grid(builder: Builder) -> list[Operand]:
    """The program's number, the number of programs, and a slot that no program beside it has."""

def grid_bounds(builder: Builder) -> list[Operand]: ...
def atomic_where(
    builder: Builder,
    op: str,
    memory: MemoryParam,
    index: Sequence[Index],
    values: tuple[Operand, Operand | None],
    order: str,
    mask: Operand | None,
) -> Value:
    """`values` are the operand and, for "cas", the expected one."""
