"""Fused attention, under the overloads that PyTorch chooses on the CPU. Heads may share keys and values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .common import Block, Constant, dynamic, operator, require_floats, size_class, widen, widened
from .layout import broadcast_strides
from .reductions import add_up


def _product(a: Block, b: Block) -> Block:
    """The softmax magnifies this product's roundings, so float32 is summed in doubles."""
    if a.dtype is not torch.float32:
        return hl.dot(a, b, out_dtype=widened(a.dtype))
    return hl.dot(a.double(), b.double(), out_dtype=torch.float64).float()


def _scores(queries: Block, keys: Block, at: Any, mask: Any, scale: Any, is_causal: bool) -> Block:
    scores = _product(queries, keys.T) * scale
    if is_causal:
        scores = torch.where(at[2].index[:, None] >= at[3].index[None, :], scores, -math.inf)
    return scores if mask is None else scores + mask[at]


@dynamic
def _attend(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float,
    is_causal: Constant, _class: hl.constexpr,
) -> None:  # fmt: skip
    sharing, dtype = q.size(1) // k.size(1), lse.dtype
    for batches, heads, rows in hl.tile(lse.size(), block_size=[1, 1, None]):
        batch, head = batches.begin, heads.begin
        queries = q[batch, head, rows, :]
        peak, total = hl.full([rows], -math.inf, dtype), hl.zeros([rows], dtype)
        mixed = torch.zeros_like(queries, dtype=dtype)
        for columns in hl.tile(min(rows.end, k.size(2)) if is_causal else k.size(2)):
            shared = (batch, head // sharing, columns, slice(None))
            scores = _scores(queries, k[shared], (batch, head, rows, columns), mask, scale, is_causal)
            higher = torch.maximum(peak, scores.amax(1))
            base = torch.where(higher == -math.inf, 0, higher)
            weights, decay = torch.exp(scores - base[:, None]), torch.exp(peak - base)
            mixed = hl.dot(weights.to(v.dtype), v[shared], acc=mixed * decay[:, None])
            peak, total = higher, total * decay + weights.sum(1)
        # A row that is wholly masked gives zeros.
        total = torch.where(total == 0, 1, total)
        out[batch, head, rows, :] = mixed / total[:, None]
        lse[batch, head, rows] = torch.where(peak == -math.inf, 0, peak) + torch.log(total)


def _slopes(saved: Any, at: Any, sharing: Any, is_causal: bool) -> tuple[Block, Block]:
    """The attention weights of a block, and the gradient of its unscaled scores."""
    grad, q, k, v, lse, along, mask, scale = saved
    own, shared = (*at[:3], slice(None)), (at[0], at[1] // sharing, at[3], slice(None))
    weights = torch.exp(_scores(q[own], k[shared], at, mask, scale, is_causal) - lse[at[:3]][:, None])
    slopes = weights * (_product(grad[own], v[shared].T) - along[at[:3]][:, None]) * scale
    return weights.to(q.dtype), slopes.to(q.dtype)


@dynamic
def _query_gradient(out: Tensor, k: Tensor, saved: Any, is_causal: Constant, _class: hl.constexpr) -> None:
    sharing = out.size(1) // k.size(1)
    for batches, heads, rows in hl.tile(out.shape[:3], block_size=[1, 1, None]):
        batch, head = batches.begin, heads.begin
        total = hl.zeros([rows, out.size(3)], widened(out.dtype))
        for columns in hl.tile(min(rows.end, k.size(2)) if is_causal else k.size(2)):
            slopes = _slopes(saved, (batch, head, rows, columns), sharing, is_causal)[1]
            total = hl.dot(slopes, k[batch, head // sharing, columns, :], acc=total)
        out[batch, head, rows, :] = total


@dynamic
def _key_value_gradients(
    keys: Tensor, values: Tensor, saved: Any, is_causal: Constant, _class: hl.constexpr
) -> None:
    grad, q = saved[:2]
    sharing = q.size(1) // keys.size(1)
    for batches, groups, columns in hl.tile(keys.shape[:3], block_size=[1, 1, None]):
        batch, group = batches.begin, groups.begin
        of_keys = hl.zeros([columns, keys.size(3)], widened(keys.dtype))
        of_values = hl.zeros([columns, keys.size(3)], widened(keys.dtype))
        for head in range(group * sharing, (group + 1) * sharing):
            for rows in hl.tile(columns.begin if is_causal else 0, q.size(2)):
                weights, slopes = _slopes(saved, (batch, head, rows, columns), sharing, is_causal)
                of_keys = hl.dot(slopes.T, q[batch, head, rows, :], acc=of_keys)
                of_values = hl.dot(weights.T, grad[batch, head, rows, :], acc=of_values)
        keys[batch, group, columns, :] = of_keys
        values[batch, group, columns, :] = of_values


def _checked(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None, scale: float | None
) -> tuple[Tensor | None, float]:
    require_floats(q, k, v)
    require(
        q.is_cpu and dropout == 0 and q.dim() == 4 == k.dim(), "batches of heads on the CPU, without dropout"
    )
    require(q.numel() and k.numel() and k.shape == v.shape, "keys and values of one shape")
    require(q.shape[::3] == k.shape[::3] and q.size(1) % k.size(1) == 0, "queries that match the keys")
    if mask is not None:
        require(mask.dim() in (2, 4) and mask.dtype in (q.dtype, torch.float32), "a mask to add")
        shape = (*q.shape[:3], k.size(2))
        mask = mask.as_strided(shape, broadcast_strides(mask.shape, mask.stride(), shape))
    return mask, q.size(3) ** -0.5 if scale is None else float(scale)


def _heads_inside(like: Tensor, shape: torch.Size, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((shape[0], shape[2], shape[1], *shape[3:]), dtype=dtype).transpose(1, 2)


@operator("_scaled_dot_product_flash_attention_for_cpu.default")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    mask, scale = _checked(query, key, value, dropout_p, attn_mask, scale)
    out, lse = torch.empty_like(query), _heads_inside(query, query.shape[:3], widened(query.dtype))
    _attend(out, lse, query, key, value, mask, scale, is_causal, size_class(query.size(2), key.size(2)))
    return out, lse


@operator("_scaled_dot_product_flash_attention_for_cpu_backward.default")
def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    mask, scale = _checked(query, key, value, dropout_p, attn_mask, scale)
    require_floats(query, grad_out, out)
    require(grad_out.shape == out.shape == query.shape, "a gradient like the result")
    require(logsumexp.shape == query.shape[:3], "a normaliser for each query")
    along = query.new_empty(query.shape[:3], dtype=widened(query.dtype))
    add_up(lambda grad, out: widen(grad) * out, (along,), (grad_out, out), (3,))
    saved = grad_out, query, key, value, logsumexp, along, mask, scale
    grad_query, grad_key, grad_value = (_heads_inside(x, x.shape) for x in (query, key, value))
    classes = size_class(query.size(2), key.size(2))
    _query_gradient(grad_query, key, saved, is_causal, classes)
    _key_value_gradients(grad_key, grad_value, saved, is_causal, classes)
    return grad_query, grad_key, grad_value
