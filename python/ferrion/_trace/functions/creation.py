"""Making blocks, converting them, and asking about them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ... import exc
from ..dtypes import TORCH_DTYPES, ir_dtype, optional_dtype
from ..registry import implements
from ..values import Block, Memory, Proxy, as_block, builder, constant, length, lengths, unwrap, wrap
from .library import call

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


@implements("new_full")
def new_full(input: Any, size: Any, fill_value: Any, dtype: Any = None) -> Block:
    return full(size, fill_value, dtype or input.dtype)


def _filled(fill: float, *shape: Any, size: Any = (), dtype: Any = None) -> Block:
    return full([shape, size], fill, dtype)


def _filled_like(fill: float, input: Any, dtype: Any = None) -> Any:
    return call("full_like", input, fill, dtype)


def _new_filled(fill: float, input: Any, *shape: Any, size: Any = (), dtype: Any = None) -> Block:
    return new_full(input, [shape, size], fill, dtype)


for _name, _fill in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0)):
    implements(_name)(functools.partial(_filled, _fill))
    implements(f"{_name}_like")(functools.partial(_filled_like, _fill))
    implements(f"new_{_name}")(functools.partial(_new_filled, _fill))


@implements(torch.Tensor.zero_, torch.zero_)
def zero_(input: Block) -> Block:
    return input.update(call("fill", input, 0))


@implements("copy_")
def copy_(input: Block, src: Any) -> Block:
    return input.update(call("fill", input, src))


@implements("tensor", "as_tensor", "asarray", "scalar_tensor")
def tensor(data: Any, dtype: Any = None) -> Any:
    if isinstance(data, (list, tuple)):
        return call("stack", [tensor(item, dtype) for item in data])
    return Block(as_block(data) if dtype is None else builder().to(unwrap(data), ir_dtype(dtype)))


@implements("new_tensor")
def new_tensor(input: Any, data: Any, dtype: Any = None) -> Any:
    return tensor(data, dtype or input.dtype)


def _range(name: str, *bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if len(bounds) == 1 and end is None:
        bounds = (start, *bounds)
    start, end, step = *bounds, *(start, end, step)[len(bounds) :]
    return call(name, *(wrap(length(each)) for each in (start, end, step)), dtype)


implements("arange")(functools.partial(_range, "arange"))
index_range = functools.partial(_range, "hl_arange")


@implements("to", "type", "type_as", *_ATEN_CONVERSIONS)
def to(input: Any, *targets: Any, dtype: Any = None, other: Any = None, copy: Any = False) -> Block:
    """A device among `targets` means nothing here."""
    for target in (*targets, other):
        if isinstance(target, (Block, Memory, torch.dtype, type)):
            dtype = target.dtype if isinstance(target, Proxy) else target
        elif isinstance(target, str) and target.partition(":")[0] not in ("cpu", "cuda", input.device.type):
            raise exc.TypeInferenceError(f"{target!r} is no device", "Write a dtype as `torch.float32`.")
    if dtype in (None, input.dtype):
        return clone(input) if copy else same(input)
    if input.dtype == torch.float8_e8m0fnu:
        return to(call("decode_exponents", input.view(torch.uint8)), dtype)
    if dtype == torch.float8_e8m0fnu:
        return Block(call("encode_exponents", input).value, dtype)
    return Block(builder().to(unwrap(input), ir_dtype(dtype)))


for _name, _dtype in _CONVERSIONS.items():
    implements(getattr(torch.Tensor, _name))(functools.partial(to, dtype=_dtype))


@implements("contiguous", "positive", "conj", "conj_physical", "real", "resolve_conj", "resolve_neg")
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
def size(input: Block, dim: Any = None) -> Any:
    if (dim := constant(dim)) is not None and not -input.ndim <= dim < input.ndim:
        raise exc.RankMismatch(f"a block of rank {input.ndim} has no dimension {dim}")
    return input.shape if dim is None else input.shape[dim]


implements("dim", "ndimension")(lambda input: input.ndim)
implements("numel", "nelement")(lambda input: math.prod(input.shape))
implements("is_contiguous")(lambda input: True)
implements("element_size")(lambda input: input.dtype.itemsize)
implements("is_floating_point")(lambda input: input.dtype.is_floating_point)
implements("is_complex")(lambda input: input.dtype.is_complex)
implements("is_signed")(lambda input: input.dtype.is_signed)
implements("result_type")(lambda *values: TORCH_DTYPES[builder().result_dtype(list(map(unwrap, values)))])
