"""Reductions, scans, and the functions that are made of them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from ..dtypes import optional_dtype
from ..registry import constant, implements
from ..values import Block, Proxy, apply, as_block, builder, unwrap
from .creation import same, to
from .elementwise import choose, isclose, where
from .moving import diagonal
from .shapes import dims_of, flatten, reshape


def reduce(kind: str, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Block:
    return Block(builder().reduce(kind, as_block(input), dims_of(dim), keepdim, optional_dtype(dtype)))


def _truth(kind: str, input: Any, dim: Any = None, keepdim: bool = False) -> Block:
    return to(reduce(kind, input, dim, keepdim), torch.uint8 if input.dtype == torch.uint8 else torch.bool)


def _extreme(kind: str, input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    """`max` and `min`, which are three functions each."""
    if isinstance(dim, Block) or other is not None:
        return apply(f"{kind}imum", input, dim if other is None else other)
    if dim is None:
        return reduce(f"a{kind}", input)
    results = builder().extreme(f"a{kind}", as_block(input), constant(dim), keepdim)
    return getattr(torch.return_types, kind)(list(map(Block, results)))


def _position(kind: str, input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return reshape(_extreme(kind, flatten(input), 0).indices, [1] * input.ndim * keepdim)
    return _extreme(kind, input, dim, keepdim).indices


def _running_extreme(kind: str, input: Any, dim: int) -> Any:
    results = builder().running_extreme(f"a{kind}", as_block(input), dim)
    return getattr(torch.return_types, f"cum{kind}")(list(map(Block, results)))


def scan(kind: str, input: Any, dim: int, *, dtype: Any = None, reverse: bool = False) -> Block:
    return Block(builder().scan(kind, as_block(input), dim, reverse, optional_dtype(dtype)))


for _kind in ("sum", "prod"):
    implements(_kind)(functools.partial(reduce, _kind))
    implements(f"cum{_kind}")(functools.partial(scan, _kind))
for _kind in ("any", "all"):
    implements(_kind)(functools.partial(_truth, _kind))
for _kind in ("max", "min"):
    implements(_kind)(functools.partial(_extreme, _kind))
    implements(f"a{_kind}")(functools.partial(reduce, f"a{_kind}"))
    implements(f"arg{_kind}")(functools.partial(_position, _kind))
    implements(f"cum{_kind}")(functools.partial(_running_extreme, _kind))


@implements("aminmax")
def aminmax(input: Any, *, dim: Any = None, keepdim: bool = False) -> Any:
    results = [reduce(kind, input, dim, keepdim) for kind in ("amin", "amax")]
    return torch.return_types.aminmax(results)  # type: ignore[arg-type]


@implements("equal")
def equal(input: Any, other: Any) -> Any:
    return reduce("all", input == other).item()


@implements("allclose")
def allclose(*args: Any, **kwargs: Any) -> Any:
    return reduce("all", isclose(*args, **kwargs)).item()


@implements("count_nonzero")
def count_nonzero(input: Any, dim: Any = None) -> Block:
    return reduce("sum", to(input, torch.bool), dim)


@implements("nansum")
def nansum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Block:
    return reduce("sum", input.masked_fill(apply("isnan", input), 0), dim, keepdim, dtype=dtype)


@implements("mean")
def mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Block:
    return Block(builder().mean(as_block(to(same(input), dtype)), dims_of(dim), keepdim))


@implements("nanmean")
def nanmean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return nansum(input, dim, keepdim, dtype=dtype) / reduce("sum", input == input, dim, keepdim)


def _spread_and_mean(
    root: bool,
    input: Any,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> tuple[Block, ...]:
    dim, unbiased, keepdim = map(constant, (dim, unbiased, keepdim))
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is not False) if correction is None else correction
    return tuple(
        map(Block, builder().variance(as_block(input), dims_of(dim), keepdim, unwrap(correction), root))
    )


def _spread(root: bool, *args: Any, **kwargs: Any) -> Block:
    return _spread_and_mean(root, *args, **kwargs)[0]


for _kind in ("var", "std"):
    implements(_kind)(functools.partial(_spread, _kind == "std"))
    implements(f"{_kind}_mean")(functools.partial(_spread_and_mean, _kind == "std"))


@implements("logsumexp")
def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Block:
    return Block(builder().log_sum_exp(as_block(input), dims_of(dim), keepdim))


@implements("logcumsumexp")
def logcumsumexp(input: Any, dim: int) -> Block:
    return Block(builder().log_cumsum_exp(as_block(input), dim))


@implements("softmax")
def softmax(
    input: Any, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0, log: bool = False
) -> Block:
    dim = int(input.ndim not in (0, 1, 3)) if dim is None else dim
    return Block(builder().softmax(as_block(to(input, dtype)), dim, log))


implements("_softmax")(
    lambda input, dim, half_to_float: softmax(input.float() if half_to_float else input, dim)
)
implements("log_softmax")(functools.partial(softmax, log=True))


@implements("softmin")
def softmin(input: Any, *args: Any, **kwargs: Any) -> Block:
    return softmax(-input, *args, **kwargs)


@implements("norm")
def norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Block:
    order = choose("p", p, {None: 2, "fro": 2}) if p is None or isinstance(p, str) else p
    return Block(builder().norm(as_block(to(input, dtype)), float(order), dims_of(dim), keepdim))


@implements(torch.linalg.vector_norm)
def vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Block:
    return norm(x, ord, dim, keepdim, dtype)


@implements(torch.linalg.norm)
def linalg_norm(
    input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Block:
    dims = dims_of(dim) or list(range(input.ndim))
    return (matrix_norm if len(dims) > 1 and ord is not None else norm)(input, ord, dims, keepdim, dtype)


@implements(torch.linalg.matrix_norm)
def matrix_norm(
    input: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Block:
    summed = choose("ord", ord, {"fro": None, 1: 0, -1: 0, math.inf: 1, -math.inf: 1})
    if summed is None:
        return norm(input, 2, dim, keepdim, dtype)
    return reduce("amax" if ord > 0 else "amin", norm(input, 1, dim[summed], True, dtype), dim, keepdim)


@implements("dist")
def dist(input: Any, other: Any, p: Any = 2) -> Block:
    return norm(input - other, p)


@implements("trace")
def trace(input: Any) -> Block:
    return reduce("sum", diagonal(input))


@implements(F.normalize)
def normalize(input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return input / apply("maximum", norm(input, p, dim, keepdim=True), eps)


@implements("cosine_similarity")
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: Any = 1e-8) -> Block:
    first, second = (normalize(each, 2, dim, eps) for each in torch.broadcast_tensors(x1, x2))  # type: ignore[no-untyped-call]
    return reduce("sum", first * second, dim)


@implements("pairwise_distance")
def pairwise_distance(x1: Any, x2: Any, p: Any = 2.0, eps: Any = 1e-6, keepdim: bool = False) -> Block:
    return norm(x1 - x2 + eps, p, -1, keepdim)


def _normalized(input: Any, shape: Any, weight: Any, bias: Any, eps: Any, *, centre: bool) -> Block:
    dims = range(-1 if isinstance(shape, (int, Proxy)) else -len(shape), 0)
    weight, bias = (None if each is None else as_block(each) for each in (weight, bias))
    return Block(builder().normalize(as_block(input), dims, centre, unwrap(eps), weight, bias))


@implements("layer_norm")
def layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Block:
    return _normalized(input, normalized_shape, weight, bias, eps, centre=True)


@implements("rms_norm")
def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Block:
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _normalized(input, normalized_shape, weight, None, eps, centre=False)


@implements("group_norm")
def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Block:
    groups = input.unflatten(1, (num_groups, int(input.size(1)) // num_groups))
    per_channel = [*groups.shape[1:3]] + [1] * (input.ndim - 2)
    weight, bias = (None if each is None else reshape(each, per_channel) for each in (weight, bias))
    return reshape(layer_norm(groups, groups.shape[2:], weight, bias, eps), input.shape)


@implements("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    choose("dropout_p", dropout_p, {0.0: None})
    if enable_gqa:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = Block(builder().dot(as_block(query), as_block(key.mT), None, None))
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = where(reduce("amax", scores, -1, True) == -math.inf, 0.0, softmax(scores, -1))
    return to(weights, value.dtype) @ value
