"""Opens the dimensions of loops in the builder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import exc
from .._integers import cdiv
from .._native import Value
from .ranges import Range, Ranges
from .sites import MAX_BLOCK_SIZE
from .tile import Tile
from .values import Block, Scalar, builder, maximum, minimum, unwrap, wrap

if TYPE_CHECKING:
    from .._native import Operand

_PERSISTENT_PROGRAMS = 512
"""The programs that share a root loop's dimension when the host cannot know its length."""

Opener = Callable[[list["Operand"]], tuple[Any, list["Operand"]]]
"""Takes the carried values. Gives what the dimension yields, and the carried values in its body."""


def with_sizes(ranges: Ranges, site: int | None) -> list[tuple[Range, Value | None]]:
    """Each dimension with its block size. A grid loop has no `site`, and no sizes."""
    return [
        (dim, None if site is None else _block_size(site + at, dim)) for at, dim in enumerate(ranges.dims)
    ]


def _block_size(site: int, dim: Range) -> Value:
    if dim.step is not None:
        return builder().given_block_size(unwrap(dim.step))
    bounds = [
        builder().example(unwrap(each)) if isinstance(each, (int, Scalar)) else None for each in dim[:2]
    ]
    extent = None if bounds[0] is None or bounds[1] is None else max(int(bounds[1] - bounds[0]), 1)
    return builder().tuned_block_size(site, 1, MAX_BLOCK_SIZE, extent)


def inner(dim: Range, size: Value | None, count: Any = None) -> Opener:
    """A dimension of a tile loop, or without `size` of a grid loop."""

    def open_dimension(carried: list[Operand]) -> tuple[Any, list[Operand]]:
        begin, end = unwrap(dim.begin), unwrap(dim.end)
        if size is None:
            index, inside = builder().begin_grid_loop(begin, end, _step(dim), carried)
            return wrap(index), inside
        tile, inside = builder().begin_tile_loop(begin, end, size, carried)
        return Tile(tile, count), inside

    return open_dimension


def jagged(site: int, parent: Any) -> Opener:
    if not isinstance(parent, Block):
        cause = f"`hl.jagged_tile` takes a block of lengths, not a {type(parent).__name__}"
        raise exc.InvalidJaggedTileUsage(cause, "For one length, use `hl.tile`.")

    def open_dimension(carried: list[Operand]) -> tuple[Any, list[Operand]]:
        size = builder().tuned_block_size(site, 1, MAX_BLOCK_SIZE, None)
        tile, inside = builder().begin_jagged_loop(parent.value, size, carried)
        return Tile(tile), inside

    return open_dimension


def root(dims: Sequence[tuple[Range, Value | None]]) -> tuple[dict[int, Any], dict[int, Opener]]:
    """By position, what each dimension of the grid yields; and the openers of those whose bounds are in
    memory, which are inner loops.
    """
    if not dims:
        builder().root_grid(0, 1, 1)  # Over the sizes of a tensor of rank 0 there is one program.
    items: dict[int, Any] = {}
    later: dict[int, Opener] = {}
    for position, (dim, size) in enumerate(dims):
        if dim.is_in_memory():
            later[position] = (inner if later else _shared)(dim.loaded(), size)
        elif size is None:
            items[position] = wrap(builder().root_grid(unwrap(dim.begin), unwrap(dim.end), _step(dim)))
        else:
            items[position] = Tile(builder().root_tile(unwrap(dim.begin), unwrap(dim.end), size))
    return items, later


def _shared(dim: Range, size: Value | None) -> Opener:
    """Gives each of a fixed number of programs an equal run of a dimension's iterations."""
    step = wrap(_step(dim) if size is None else size)
    program = wrap(builder().root_grid(0, _PERSISTENT_PROGRAMS, 1))
    count = maximum(cdiv(dim.end - dim.begin, step), 0)
    stretch = cdiv(count, _PERSISTENT_PROGRAMS) * step
    begin = dim.begin + program * stretch
    return inner(Range(begin, minimum(begin + stretch, dim.end), dim.step), size, count)


def _step(dim: Range) -> Operand:
    return 1 if dim.step is None else unwrap(dim.step)
