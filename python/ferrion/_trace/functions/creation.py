"""Making blocks, converting them, and asking about them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ... import exc
from ..dtypes import ir_dtype, optional_dtype
from ..registry import implements
from ..values import Block, Memory, Proxy, as_block, builder, length, lengths, unwrap, wrap
from .elementwise import result_dtype

_CONVERSIONS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_ATEN_CONVERSIONS = (torch.ops.aten._to_copy, torch.ops.prims.convert_element_type)


@implements("full")
def full(size: Any, fill_value: Any, dtype: Any = None) -> Block:
    return Block(builder().full(lengths(size), unwrap(fill_value), optional_dtype(dtype)))


@implements("full_like")
def full_like(input: Any, fill_value: Any, dtype: Any = None) -> Block:
    return Block(builder().full_like(as_block(input), unwrap(fill_value), optional_dtype(dtype)))


@implements("new_full")
def new_full(input: Any, size: Any, fill_value: Any, dtype: Any = None) -> Block:
    return full(size, fill_value, dtype or input.dtype)


def _filled(fill: float, *shape: Any, size: Any = (), dtype: Any = None) -> Block:
    return full([shape, size], fill, dtype)


def _filled_like(fill: float, input: Any, dtype: Any = None) -> Block:
    return full_like(input, fill, dtype)


def _new_filled(fill: float, input: Any, *shape: Any, size: Any = (), dtype: Any = None) -> Block:
    return new_full(input, [shape, size], fill, dtype)


for _name, _fill in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0)):
    implements(_name)(functools.partial(_filled, _fill))
    implements(f"{_name}_like")(functools.partial(_filled_like, _fill))
    implements(f"new_{_name}")(functools.partial(_new_filled, _fill))


@implements("fill")
def fill(input: Any, value: Any) -> Block:
    return full_like(input, value)


@implements(torch.Tensor.zero_, torch.zero_)
def zero_(input: Block) -> Block:
    return input.update(full_like(input, 0))


@implements("copy_")
def copy_(input: Block, src: Any) -> Block:
    return input.update(full_like(input, src))


@implements("tensor", "as_tensor", "asarray", "scalar_tensor")
def tensor(data: Any, dtype: Any = None) -> Block:
    if isinstance(data, (list, tuple)):
        return Block(builder().stack([tensor(item, dtype).value for item in data], 0))
    return Block(as_block(data) if dtype is None else builder().to(unwrap(data), ir_dtype(dtype)))


@implements("new_tensor")
def new_tensor(input: Any, data: Any, dtype: Any = None) -> Block:
    return tensor(data, dtype or input.dtype)


def index_range(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None) -> Block:
    """`arange`, with integers in the index dtype."""
    if len(bounds) == 1 and end is None:
        bounds = (start, *bounds)
    start, end, step = *bounds, *(start, end, step)[len(bounds) :]
    return Block(builder().arange(length(start), length(end), length(step), optional_dtype(dtype)))


@implements("arange")
def arange(*bounds: Any, dtype: Any = None, **named: Any) -> Block:
    block = index_range(*bounds, dtype=dtype, **named)
    return block if dtype or block.dtype.is_floating_point else to(block, torch.int64)


@implements("linspace")
def linspace(start: Any, end: Any, steps: int, dtype: Any = None) -> Block:
    positions = index_range(steps, dtype=torch.float64)
    return to(start + positions * ((end - start) / max(int(steps) - 1, 1)), dtype or torch.float32)


@implements("eye")
def eye(n: Any, m: Any = None, dtype: Any = None) -> Block:
    return to(index_range(n)[:, None] == index_range(n if m is None else m)[None, :], dtype or torch.float32)


@implements("one_hot")
def one_hot(tensor: Any, num_classes: Any = -1) -> Block:
    if isinstance(num_classes, int) and num_classes < 0:
        cause = "without `num_classes`, the shape of `one_hot` depends on data"
        raise exc.DataDependentOutputShapeNotSupported(cause, "Pass `num_classes`.")
    return to(tensor[..., None] == index_range(num_classes), torch.int64)


@implements("to", "type", "type_as", *_ATEN_CONVERSIONS)
def to(input: Any, *targets: Any, dtype: Any = None, other: Any = None, copy: bool = False) -> Block:
    """A device among `targets` means nothing here."""
    for target in (*targets, other):
        if isinstance(target, (Block, Memory, torch.dtype, type)):
            dtype = target.dtype if isinstance(target, Proxy) else target
        elif isinstance(target, str) and target.partition(":")[0] not in ("cpu", "cuda", input.device.type):
            raise exc.TypeInferenceError(f"{target!r} is no device", "Write a dtype as `torch.float32`.")
    if dtype in (None, input.dtype):
        return clone(input) if copy else same(input)
    if input.dtype == torch.float8_e8m0fnu:
        return to(_from_exponents(input.view(torch.uint8).int()), dtype)
    if dtype == torch.float8_e8m0fnu:
        return _to_exponents(input.float().view(torch.int32))
    return Block(builder().to(unwrap(input), ir_dtype(dtype)))


def _from_exponents(biased: Any) -> Any:
    """The least is the subnormal 2^-127, and the greatest is NaN."""
    is_extreme = (biased == 0) | (biased == 255)
    return (biased << 23 | is_extreme.int() << 22).view(torch.float32)


def _to_exponents(bits: Any) -> Block:
    """Rounds to nearest. A tie goes up, but for a subnormal, whose leading bit is 0."""
    biased = bits >> 23 & 255
    rounded = (bits & 0x7FFFFFFF).clamp(max=0x7F800000) + 0x400000 - (biased == 0).int() >> 23
    return Block(rounded.to(torch.uint8).value, torch.float8_e8m0fnu)


for _name, _dtype in _CONVERSIONS.items():
    implements(getattr(torch.Tensor, _name))(functools.partial(to, dtype=_dtype))


@implements(
    "contiguous", "detach", "positive", "conj", "conj_physical", "real", "resolve_conj", "resolve_neg"
)
def same(input: Any) -> Block:
    return input if isinstance(input, Block) else Block(as_block(input))


implements("requires_grad_", torch.Tensor.cpu, torch.Tensor.cuda)(lambda input, *_: same(input))


@implements("clone")
def clone(input: Any) -> Block:
    return Block(same(input).value, same(input).opaque)


@implements("item")
def item(input: Block) -> Any:
    return wrap(builder().item(unwrap(input), input.value.dtype))


@implements("size")
def size(input: Block, dim: int | None = None) -> Any:
    if dim is not None and not -input.ndim <= dim < input.ndim:
        raise exc.RankMismatch(f"a block of rank {input.ndim} has no dimension {dim}")
    return input.shape if dim is None else input.shape[dim]


implements("dim", "ndimension")(lambda input: input.ndim)
implements("numel", "nelement")(lambda input: math.prod(input.shape))
implements("is_contiguous")(lambda input: True)
implements("element_size")(lambda input: input.dtype.itemsize)
implements("is_floating_point")(lambda input: input.dtype.is_floating_point)
implements("is_complex")(lambda input: input.dtype.is_complex)
implements("is_signed")(lambda input: input.dtype.is_signed)
implements("result_type")(result_dtype)
