"""The kernel language, by convention imported as `hl`."""

from .._trace.device_builtins import device_print
from .._trace.intrinsics import *  # noqa: F403
from .._trace.tile import Tile, tile_begin, tile_block_size, tile_count, tile_end, tile_id, tile_index
from .host import barrier, constexpr, register_block_size, register_tunable, specialize
from .loops import grid, jagged_tile, static_range, tile
