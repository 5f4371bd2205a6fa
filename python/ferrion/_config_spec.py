"""What a kernel's configs must hold, under Helion's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ._config import Config
from .autotuner import ConfigSpecFragment


class BlockSizeSpec(NamedTuple):
    """One entry of `block_sizes`."""

    min_size: int
    max_size: int
    size_hint: int | None
    """The length of the tiled range, where the host knows it."""


class ConfigSpec(NamedTuple):
    block_sizes: list[BlockSizeSpec]
    user_defined_tunables: dict[str, ConfigSpecFragment]
    default_config: Callable[[], Config]
