"""Inline PTX, packed formats, and Helion's functions that only its own back ends can honour."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .. import _native, exc
from .dtypes import ir_dtype, optional_dtype
from .remote import symm_mem_sync
from .values import Block, Memory, as_block, builder, unwrap


def _bits(block: Any) -> _native.Value:
    """Unlike `as_block`, it lets a block of a packed dtype through."""
    return block.value if isinstance(block, Block) else as_block(block)


def inline_asm_elementwise(
    asm: str, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Applies PTX to `pack` elements of each of `args` at a time. `$0` is the first operand, outputs first.
    With a sequence of dtypes it gives a tuple of blocks. It runs only on a GPU.
    """
    several = isinstance(dtype, (tuple, list))
    if not all(isinstance(each, torch.dtype) for each in (dtype if several else [dtype])):
        raise exc.InvalidAPIUsage(f"the result of inline assembly has a dtype, or several, not {dtype!r}")
    dtypes = [ir_dtype(each) for each in (dtype if several else [dtype])]
    values = _native.inline_asm(builder(), asm, constraints, list(map(_bits, args)), dtypes, is_pure, pack)
    return tuple(map(Block, values)) if several else Block(values[0])


def float4_e2m1fn_x2_to_float32(value: Any) -> tuple[Any, ...]:
    """The two numbers of each element, the low half of the byte first."""
    if getattr(value, "dtype", None) != torch.float4_e2m1fn_x2 or not isinstance(value, Block):
        raise exc.InvalidAPIUsage(f"expected a block of torch.float4_e2m1fn_x2, not {value!r}")
    return tuple(map(Block, _native.unpack_fp4(builder(), value.value)))


def _load_groups(storage: Any, offsets: Any, mask: Any, *dtypes: torch.dtype) -> tuple[Any, ...]:
    if not isinstance(storage, Memory) or storage.dtype not in dtypes:
        raise exc.InvalidAPIUsage(f"expected a host tensor of {' or '.join(map(str, dtypes))}")
    mask = None if mask is None else unwrap(mask)
    return tuple(map(Block, _native.load_groups(builder(), storage.as_parameter(), as_block(offsets), mask)))


def load_float4_e2m1fn_x16_to_float16(
    storage: Any, group_offsets: Any, extra_mask: Any = None
) -> tuple[Any, ...]:
    """Reads groups of 8 bytes, counted through `storage` in row-major order, as 16 float16 blocks."""
    return _load_groups(storage, group_offsets, extra_mask, torch.uint8, torch.float4_e2m1fn_x2)


def load_bfloat16_x16_to_float16(storage: Any, group_offsets: Any, extra_mask: Any = None) -> tuple[Any, ...]:
    """Reads groups of 16 numbers, counted through `storage` in row-major order, as 16 float16 blocks."""
    return _load_groups(storage, group_offsets, extra_mask, torch.bfloat16)


def dot_scaled(
    mat1: Any,
    mat1_scale: Any,
    mat1_format: str,
    mat2: Any,
    mat2_scale: Any,
    mat2_format: str,
    acc: Any = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`hl.dot` of `[m, k]` and `[k, n]`, scaled along `k` in runs by `[m, runs]` and `[n, runs]`.

    A format is "e2m1" (two to a byte along `k`), "e4m3", "e5m2", "bf16" or "fp16". A scale of bytes holds
    exponents biased by 127, and one of floats holds factors.
    """
    lhs, rhs = (_bits(mat1), _bits(mat1_scale), mat1_format), (_bits(mat2), _bits(mat2_scale), mat2_format)
    acc = None if acc is None else as_block(acc)
    return Block(_native.dot_scaled(builder(), lhs, rhs, acc, optional_dtype(out_dtype)))


def _hint(*_args: object, **_kwargs: object) -> None:
    """A hint for another compiler. It is accepted and changes nothing."""


prefetch = prefetch_code = _hint


def pdl_wait() -> None:
    """Every launch on sm_90 and later starts early, waits for the kernel before it, and lets the next one
    start, so there is nothing left for this to do.
    """


pdl_launch_dependents = pdl_wait


def inline_triton(*_args: object, **_kwargs: object) -> NoReturn:
    """Refused: Ferrion has no Triton in it."""
    remedy = "Write it with PyTorch's functions on blocks, or as PTX with `hl.inline_asm_elementwise`."
    raise exc.Unsupported("Ferrion does not compile through Triton, so it cannot include Triton code", remedy)


def triton_kernel(triton_source_or_fn: object, args: Any = (), output_like: object = None) -> None:
    """Takes only `symm_mem_sync`, which Ferrion has in its own form."""
    if triton_source_or_fn is not symm_mem_sync:
        inline_triton()
    symm_mem_sync(**args) if isinstance(args, dict) else symm_mem_sync(*args)
