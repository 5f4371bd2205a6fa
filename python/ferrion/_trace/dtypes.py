"""PyTorch's dtypes, and the IR's names for them."""

from __future__ import annotations

import torch

from .. import exc

TORCH_DTYPES = {
    "bool": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}

OPAQUE_DTYPES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
"""Held as bytes. They can be moved and reinterpreted, and need a helper to become numbers."""

IR_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()} | dict.fromkeys(OPAQUE_DTYPES, "u8")

_PYTHON_TYPES: dict[object, str] = {bool: "bool", int: "i64", float: "f64"}


def ir_dtype(dtype: object) -> str:
    name = IR_DTYPES.get(dtype) if isinstance(dtype, torch.dtype) else _PYTHON_TYPES.get(dtype)
    if name is None or dtype in OPAQUE_DTYPES:
        raise exc.TypeInferenceError(
            f"blocks cannot compute in {dtype}", "Use a real dtype, such as float32."
        )
    return name


def optional_dtype(dtype: object) -> str | None:
    return None if dtype is None else ir_dtype(dtype)
