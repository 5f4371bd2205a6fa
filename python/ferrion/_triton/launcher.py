"""Launches a printed module through Triton's own launcher, on the GPUs that Ferrion has no driver for."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import torch
from triton.runtime.errors import OutOfResources

from .. import exc
from .compiler import Module

_FORMATS = {"i1": "?", "i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
"""Of the scalars, each of which is in the low bytes of a word. Any other argument is an address."""


def load(source: str, entry: str, ordinal: int, target: str) -> Callable[[int, Sequence[int]], None]:
    """A worker has left the binary in Triton's cache."""
    module = Module.load(source, entry)
    kernel = module.compile(target)
    words = struct.Struct("<" + "Q" * len(module.signature))
    formats = [_FORMATS.get(name, "Q") for name, _ in module.signature]
    values = struct.Struct("<" + "".join(it + "x" * (8 - struct.calcsize(it)) for it in formats))

    def launch(blocks: int, arguments: Sequence[int]) -> None:
        try:
            with torch.accelerator.device_index(ordinal):
                kernel[blocks, 1, 1](*values.unpack(words.pack(*arguments)))
        except OutOfResources as error:
            raise exc.InvalidConfig(error, "Choose smaller block sizes or fewer warps.") from None
        except RuntimeError as error:
            raise exc.DeviceError(f"Triton could not launch the kernel: {error}") from None

    return launch
