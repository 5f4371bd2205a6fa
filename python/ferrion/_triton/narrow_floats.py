"""Converts floats in NumPy, where Triton's interpreter holds bfloat16 and fp8 as their bits."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = Any

_BYTES = np.arange(256, dtype=np.uint16)
_E5M2 = (_BYTES << 8).view(np.float16).astype(np.float32)
_E4M3 = ((_BYTES & 0x80) << 8 | (_BYTES & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
_E4M3[[0x7F, 0xFF]] = np.nan
_FP8 = {"fp8e5": _E5M2, "fp8e4nv": _E4M3}
"""The number that each byte stands for."""
_PLAIN = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}


def widened(data: Array, dtype: str) -> Array:
    if dtype == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _FP8[dtype][data] if dtype in _FP8 else data


def rounded(numbers: Array, dtype: str) -> Array:
    """To the nearest, and a tie to the even one. An fp8 saturates, as on a GPU."""
    if dtype in _PLAIN:
        return numbers.astype(_PLAIN[dtype])
    numbers = numbers.astype(np.float32)
    if dtype == "bf16":
        bits = numbers.view(np.uint32)
        return np.where(np.isnan(numbers), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    finite = _FP8[dtype][:128][np.isfinite(_FP8[dtype][:128])]
    halfway = (finite[:-1] + finite[1:]) / 2
    down, up = (np.searchsorted(halfway, np.abs(numbers), side) for side in ("left", "right"))
    size = np.where(np.isnan(numbers), 0x7F, np.where(down & 1, up, down))
    return (size | np.signbit(numbers) << 7).astype(np.uint8)
