"""Turns PyTorch's calls of attention into the operators of `_attention`.

A call that Dynamo saw is replaced whole, since PyTorch would write out all the scores for some masks. One
inside another function has become one of PyTorch's fused operators, which is decomposed. There the keys of
dropout travel in the results that hold PyTorch's random state.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor

from .._integers import example
from ..ops._library.common import HALVES
from ._attention import ATTEND, ATTEND_BACKWARD
from ._statements import why_left_on

_PLAIN = torch.nn.functional.scaled_dot_product_attention
_WIDEST_HEAD = 256


def _is_served(q: Tensor, v: Tensor, scale: Any) -> bool:
    is_scaled = scale is None or (isinstance(scale, (int, float)) and scale > 0)
    has_heads = q.dim() == 4 and max(q.size(3), v.size(3)) <= _WIDEST_HEAD
    return is_scaled and has_heads and not why_left_on(q.device)


def _keys(q: Tensor, k: Tensor, dropout: float) -> list[Tensor | None]:
    def draw(x: Tensor) -> Tensor:
        shape = *q.shape[:2], x.size(2)
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=q.device) | 1

    return [draw(x) if dropout else None for x in (q, k)]


def _gradients(grad: Tensor, saved: Any, options: Any, for_mask: bool) -> tuple[Tensor | None, ...]:
    """`saved` has the queries, keys, values, result, normalisers, mask and dropout's keys."""
    *gradients, of_scores = ATTEND_BACKWARD(grad, *saved, *options, for_mask)
    return *gradients, of_scores.sum_to_size(saved[5].shape) if for_mask else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> Any:
        keys = _keys(q, k, options[0])
        out, lse = ATTEND(q, k, v, mask, *keys, *options, False)
        ctx.save_for_backward(q, k, v, out, lse, mask, *keys)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _gradients(grads[0], ctx.saved_tensors, ctx.options, ctx.needs_input_grad[3])
        return *gradients, None, None, None


def _attention(
    order: list[int], query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Dynamo has had PyTorch check the arguments. The result lies in the `order` that it saw."""
    device, mask = query.device.type, attn_mask
    is_cast = torch.is_autocast_enabled(device) and query.dtype is not torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else query.dtype
    is_served = (
        key.dim() == 4
        and _is_served(query, value, scale)
        and (dtype in HALVES or dtype is torch.float32)
        and isinstance(dropout_p, (int, float))
        and key.shape[:3] == value.shape[:3]
        and query.size(0) == key.size(0)
        and (enable_gqa or query.size(1) == key.size(1))
        and all(x.numel() > 0 and x.stride(3) == 1 for x in (query, key, value))
    )
    if not is_served:
        return _PLAIN(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if mask is not None:
        # Only its distinct rows are worked out.
        repeats = [isinstance(it, int) and not it and not mask.requires_grad for it in mask.stride()[:-1]]
        mask = mask[tuple(slice(1) if flag else slice(None) for flag in repeats)]
        if mask.dtype is torch.bool:
            mask = torch.where(mask, query.new_zeros((), dtype=dtype), -math.inf)
        mask = mask.to(dtype) if is_cast else mask
    operands = (x.to(dtype) for x in (query, key, value))
    out: Tensor = _Attention.apply(*operands, mask, float(dropout_p), is_causal, scale)  # type: ignore[no-untyped-call]
    return out.permute(order).contiguous().permute([*map(order.index, range(4))])


def replace_calls(module: fx.GraphModule) -> None:
    """In one of Dynamo's graphs."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in each.graph.find_nodes(op="call_function", target=_PLAIN):
            if type(out := node.meta.get("example_value")) is FakeTensor and out.dim() == 4:
                order = sorted(range(4), key=lambda dim: -example(out.stride(dim)))
                node.target, node.args = _attention, (order, *node.args)
        each.recompile()


def _by_name(overload: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` the overload's arguments under their names."""
    parameters = overload._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        if not _is_served(given["query"], given["value"], given["scale"]):
            return NotImplemented
        given["mask"] = given.get("attn_mask", given.get("attn_bias"))
        return function([each.name for each in overload._schema.returns], given)

    return decomposition


def _forward(names: list[str], given: dict[str, Any]) -> tuple[Any, ...]:
    q, k, v, dropout = given["query"], given["key"], given["value"], given["dropout_p"]
    keys, is_efficient = _keys(q, k, dropout), "log_sumexp" in names
    out, lse = ATTEND(
        q, k, v, given["mask"], *keys, dropout, given["is_causal"], given["scale"], is_efficient
    )
    rest = {"max_q": q.size(2), "max_k": k.size(2)}
    rest |= {"philox_seed": keys[0], "philox_offset": keys[1], "rng_state": keys[0], "unused": keys[1]}
    return out, lse, *map(rest.get, names[2:])


def _backward(names: list[str], given: dict[str, Any]) -> tuple[Any, ...]:
    grad = given["grad_out" if "grad_out" in given else "grad_out_"]
    for_mask = given.get("grad_input_mask", [False])[-1]
    saved = (given[name] for name in ("query", "key", "value", "out", "logsumexp", "mask"))
    keys = [given.get(name) if given["dropout_p"] else None for name in ("philox_seed", "philox_offset")]
    options = given["dropout_p"], given["is_causal"], given["scale"]
    return _gradients(grad, (*saved, *keys), options, for_mask)[: len(names)]


def decompositions() -> dict[Any, Callable[..., Any]]:
    found = {}
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
        for suffix, function in (("", _forward), ("_backward", _backward)):
            overload = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}{suffix}").default
            found[overload] = _by_name(overload, function)
    return found
