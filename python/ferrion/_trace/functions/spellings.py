"""The functions that PyTorch overloads, or whose arguments it takes in several forms."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ... import _native, exc
from ..dtypes import OPAQUE_DTYPES
from ..registry import implements
from ..values import Block, constant, lengths, wrap
from .library import call


def _sizes(*sizes: Any) -> list[Any]:
    """Lengths given one by one or in sequences, where a tile stands for its axis."""
    return list(map(wrap, lengths(sizes)))


def _is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list))


@implements("reshape", view=True)
def reshape(input: Any, *sizes: Any, shape: Any = (), size: Any = ()) -> Any:
    return call("reshape", input, _sizes(sizes, shape, size))


@implements("view", view=True)
def view(input: Block, *sizes: Any, size: Any = (), dtype: Any = None) -> Any:
    if len(sizes) == 1 and isinstance(sizes[0], torch.dtype):
        dtype = sizes[0]
    if dtype is None:
        return reshape(input, sizes, size)
    opaque = dtype if dtype in OPAQUE_DTYPES else None
    return Block(call("view_dtype", Block(input.value), torch.uint8 if opaque else dtype).value, opaque)


@implements("expand", "broadcast_to", view=True)
def expand(input: Any, *sizes: Any, size: Any = ()) -> Any:
    return call("expand", input, _sizes(sizes, size))


@implements("repeat", "tile")
def repeat(input: Any, *counts: Any, dims: Any = (), repeats: Any = ()) -> Any:
    return call("repeat", input, _sizes(counts, dims, repeats))


@implements("squeeze", view=True)
def squeeze(input: Any, *dims: Any, dim: Any = None) -> Any:
    return call("squeeze", input, [dims, dim] if dims else dim)


implements("view_as", "reshape_as", view=True)(lambda input, other: reshape(input, other.shape))
implements("expand_as", view=True)(lambda input, other: expand(input, other.shape))
implements("permute", view=True)(lambda input, *order, dims=None: call("permute", input, [order, dims]))
implements("flip")(lambda input, *each, dims=None: call("flip", input, [each, dims]))
implements("sum_to_size")(lambda input, *sizes, size=(): call("sum_to_size", input, _sizes(sizes, size)))
implements("broadcast_tensors")(lambda *tensors: call("broadcast_tensors", tensors))
implements("meshgrid")(lambda *tensors, indexing=None: call("meshgrid", tensors, indexing=indexing))
implements("einsum")(lambda equation, *operands: call("einsum", equation, operands))
implements(torch.Tensor.where)(lambda input, condition, other: call("where", condition, input, other))
implements(torch.Tensor.polygamma)(lambda input, n: call("polygamma", n, input))
implements("_softmax")(
    lambda input, dim, half_to_float: (input.float() if half_to_float else input).softmax(dim)
)


def _at_least(name: str, *tensors: Any) -> Any:
    blocks = tensors[0] if len(tensors) == 1 else tensors
    return tuple(call(name, each) for each in blocks) if _is_sequence(blocks) else call(name, blocks)


for _rank in (1, 2, 3):
    implements(f"atleast_{_rank}d")(functools.partial(_at_least, f"atleast_{_rank}d"))
    implements(f"avg_pool{_rank}d")(functools.partial(call, "avg_pool", _rank))
    implements(f"max_pool{_rank}d")(functools.partial(call, "max_pool", _rank))


@implements("split", view=True)
def split(input: Any, split_size_or_sections: Any = None, dim: Any = 0, split_size: Any = None) -> Any:
    sizes = split_size if split_size_or_sections is None else split_size_or_sections
    return call("split_with_sizes" if _is_sequence(sizes) else "split", input, sizes, dim)


@implements("tensor_split", view=True)
def tensor_split(input: Any, indices_or_sections: Any, dim: Any = 0) -> Any:
    name = "tensor_split_indices" if _is_sequence(indices_or_sections) else "tensor_split"
    return call(name, input, indices_or_sections, dim)


implements("hsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, int(input.ndim > 1)))
implements("vsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, 0))
implements("dsplit", view=True)(lambda input, cuts: tensor_split(input, cuts, 2))


@implements("tensordot")
def tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    dims = constant(dims)
    return call("tensordot", a, b, *((range(-dims, 0), range(dims)) if isinstance(dims, int) else dims))


@implements(F.embedding)
def embedding(input: Any, weight: Any, max_norm: Any = None, **_: Any) -> Any:
    """The other keywords only steer gradients."""
    if max_norm is not None:
        raise exc.TorchOpTracingError("`max_norm` must be `None` on blocks")
    return weight[call("embedding_rows", input, weight.size(0))]


def _extreme(name: str, input: Any, dim: Any = None, keepdim: Any = False, other: Any = None) -> Any:
    """`max` and `min`, which are three functions each."""
    if isinstance(dim, Block) or other is not None:
        return call(f"{name}imum", input, dim if other is None else other)
    return call(f"a{name}", input) if dim is None else call(name, input, dim, keepdim)


def _spread(
    name: str,
    input: Any,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim := constant(dim), bool):
        dim, unbiased = None, dim
    return call(name, input, dim, keepdim, correction=unbiased if correction is None else correction)


def _norm(name: str, *args: Any, **kwargs: Any) -> Any:
    def order(value: object) -> object:
        if isinstance(value, str) and value != "fro":
            raise exc.TorchOpTracingError(f"the order of a norm must be a number or 'fro', not {value!r}")
        return None if isinstance(value, str) else value

    return call(name, *map(order, args), **{keyword: order(value) for keyword, value in kwargs.items()})


def _loss(name: str, *args: Any, size_average: Any = None, reduce: Any = None, **kwargs: Any) -> Any:
    if size_average is not None or reduce is not None:
        raise exc.TorchOpTracingError(
            "`size_average` and `reduce` must be `None` on blocks", "Pass `reduction`."
        )
    return call(name, *args, **kwargs)


for _name in ("max", "min"):
    implements(_name)(functools.partial(_extreme, _name))
for _name in ("var", "std", "var_mean", "std_mean"):
    implements(_name)(functools.partial(_spread, _name))
for _name, _function in (
    ("norm", "norm"),
    ("linalg_norm", torch.linalg.norm),
    ("linalg_matrix_norm", torch.linalg.matrix_norm),
):
    implements(_function)(functools.partial(_norm, _name))
for _name in _native.function_names():
    if _name.endswith(("_loss", "kl_div")) or "cross_entropy" in _name:
        implements(_name)(functools.partial(_loss, _name))


@implements("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
def data_dependent(*_: Any, **__: Any) -> Any:
    raise exc.DataDependentOutputShapeNotSupported(
        "the shape of this function's result depends on data",
        "Keep the block's shape, and use `torch.where`.",
    )
