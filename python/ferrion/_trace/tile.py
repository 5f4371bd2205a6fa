"""The tile that a loop over `hl.tile` yields."""

from __future__ import annotations

from typing import Any, Literal, NoReturn

from .. import exc
from .._native import TileRange
from .context import running
from .values import TileLike, builder, wrap


class Tile(TileLike):
    """One stretch of a tiled range. It indexes tensors, and in a shape it stands for its axis."""

    def __init__(self, tile_range: TileRange, count: Any = None) -> None:
        self._range = tile_range
        self._count = count

    def _tile_range(self) -> TileRange:
        return self._range

    def _property(self, name: Literal["begin", "end", "block_size", "id", "count", "index"]) -> Any:
        return wrap(builder().tile_property(self._range, name))

    @property
    def begin(self) -> Any:
        return self._property("begin")

    @property
    def end(self) -> Any:
        """Where the tile ends, which is never past the end of the range."""
        return self._property("end")

    @property
    def block_size(self) -> Any:
        """The number of lanes, also in a short last tile."""
        return self._property("block_size")

    @property
    def id(self) -> Any:
        """`begin // block_size`."""
        return self._property("id")

    @property
    def count(self) -> Any:
        """How many tiles the range has."""
        return self._property("count") if self._count is None else self._count

    @property
    def index(self) -> Any:
        """The position of each lane, as a block. In the last tile it runs past `end`."""
        return self._property("index")

    def __repr__(self) -> str:
        is_real = running.context and running.context.eager
        return f"<tile {self.begin}:{self.end}>" if is_real else "<tile>"

    def __iter__(self) -> NoReturn:
        raise exc.FailedToUnpackTile("the loop has one dimension, but its tile is unpacked into several")


def _function_form(name: str) -> Any:
    def read(tile: Tile) -> Any:
        if isinstance(tile, tuple) and len(tile) == 1:
            (tile,) = tile
        if not isinstance(tile, Tile):
            raise exc.IncorrectTileUsage(f"`hl.tile_{name}` takes one tile, not a {type(tile).__name__}")
        return getattr(tile, name)

    read.__name__ = read.__qualname__ = f"tile_{name}"
    read.__doc__ = f"The same as `tile.{name}`."
    return read


tile_begin = _function_form("begin")
tile_end = _function_form("end")
tile_block_size = _function_form("block_size")
tile_id = _function_form("id")
tile_count = _function_form("count")
tile_index = _function_form("index")
