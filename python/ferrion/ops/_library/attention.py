"""Fused attention. Heads may share keys and values.

The operators here are those that PyTorch chooses on the CPU. Compiled graphs call `attend` and
`attend_backward` on both devices.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .common import Block, Constant, dynamic, operator, require_floats, widen, widened
from .layout import broadcast_strides
from .reductions import add_up

_LOG2_E = math.log2(math.e)
_FINE_NORMALISER = 256
"""Up to this size, a float32 `lse` gives each weight to a part in 2 ** 16."""
SPAN_UNIT = 128
"""Spans are counted in this many positions, so that no tile straddles the end of one."""


class Dropout(NamedTuple):
    """A weight is kept if the wrapped product of its row's and its column's key reaches `threshold`.

    The keys are odd, random int32s. The draws along any row or column are then independent, and each costs
    one multiplication, where Philox would cost more than the softmax.
    """

    row_keys: Tensor
    column_keys: Tensor
    threshold: int
    gain: float


class Spans(NamedTuple):
    """What a mask leaves for each tile of `length` positions to do."""

    table: Tensor
    """`[batch, head, tile, 4]`: two ranges, of which the first has only zeros and the second is masked."""
    length: int


class Scoring(NamedTuple):
    scale: float
    mask: Tensor | None = None
    """It is added, and has the scores' shape."""
    dropout: Dropout | None = None


@dynamic
def _find_spans(table: Tensor, mask: Tensor, length: Constant, ends_clear: Constant) -> None:
    count = mask.size(3)
    for batches, heads, rows in hl.tile(mask.shape[:3], block_size=[1, 1, length]):
        batch, head = batches.begin, heads.begin
        first, end = hl.full([rows], count, torch.int32), hl.zeros([rows], torch.int32)
        edge = end if ends_clear else first
        for columns in hl.tile(count):
            added, at = mask[batch, head, rows, columns], columns.index[None, :].to(torch.int32)
            first = torch.minimum(first, torch.where(added != -math.inf, at, count).amin(1))
            end = torch.maximum(end, torch.where(added != -math.inf, at + 1, 0).amax(1))
            if ends_clear:
                edge = torch.maximum(edge, torch.where(added != 0, at + 1, 0).amax(1))
            else:
                edge = torch.minimum(edge, torch.where(added != 0, at, count).amin(1))
        begin = first.amin() // SPAN_UNIT
        stop = torch.maximum((end.amax() + (SPAN_UNIT - 1)) // SPAN_UNIT, begin)
        if ends_clear:
            middle = ((edge.amax() + (SPAN_UNIT - 1)) // SPAN_UNIT).clamp(begin, stop)
        else:
            middle = torch.where(edge.amin() == count, stop, edge.amin() // SPAN_UNIT).clamp(begin, stop)
        bounds = (middle, stop, begin, middle) if ends_clear else (begin, middle, middle, stop)
        for place, bound in enumerate(bounds):
            table[batch, head, rows.id, place] = bound


def find_spans(mask: Tensor, length: int, ends_clear: bool) -> Tensor:
    """The table for tiles of the mask's rows. Of all that is not masked out, the range that has only zeros
    is the first part, or else the last.
    """
    table = mask.new_empty((*mask.shape[:2], (mask.size(2) + length - 1) // length, 4), dtype=torch.int16)
    _find_spans(table, mask, length, ends_clear)
    return table


def _product(a: Block, b: Block, is_exact: bool) -> Block:
    """The softmax magnifies this product's roundings, so `is_exact` sums float32 in doubles."""
    if is_exact and a.dtype is torch.float32:
        return hl.dot(a.double(), b.double(), out_dtype=torch.float64).float()
    return hl.dot(a, b, out_dtype=widened(a.dtype))


def _ranges(spans: Any, tiles: Any, begin: Any, end: Any, mask: Any) -> list[tuple[Any, Any, Any]]:
    """The ranges that a tile walks, each with the mask that it needs."""
    if spans is None:
        return [(begin, end, mask)]
    row = tiles[0].begin, tiles[1].begin, tiles[2].id
    bounds = [spans[(*row, at)].to(torch.int32) for at in range(4)]
    # The limits also tell the cost model how long a range may be.
    return [
        (bounds[at].clamp(min=0) * SPAN_UNIT, min(bounds[at + 1] * SPAN_UNIT, end), needed)
        for at, needed in ((0, None), (2, mask))
    ]


def _pair(of_rows: Block, of_columns: Block, is_flipped: bool) -> tuple[Block, Block]:
    return (of_rows[None, :], of_columns[:, None]) if is_flipped else (of_rows[:, None], of_columns[None, :])


def _scores(
    products: Block, at: Any, mask: Any, scale: Any, is_causal: bool, is_flipped: bool = False
) -> Any:
    """Gives the scores as a block and a positive factor, which costs nothing once it is in the exponent."""
    if mask is not None:
        products, scale = products * scale + (mask[at].T if is_flipped else mask[at]), None
    if is_causal:
        rows, columns = _pair(at[2].index, at[3].index, is_flipped)
        products = torch.where(rows >= columns, products, -math.inf)
    return products, scale


def _weights(scores: Block, factor: Any, base: Block) -> Block:
    if factor is None:
        return torch.exp2((scores - base) * _LOG2_E)
    return torch.exp2(scores * (factor * _LOG2_E) - base * _LOG2_E)


def _dropped(blocks: Any, dropout: Any, at: Any, is_flipped: bool = False) -> Any:
    if dropout is None:
        return blocks
    rows, columns = _pair(dropout.row_keys[at[:3]], dropout.column_keys[at[0], at[1], at[3]], is_flipped)
    is_kept = rows * columns >= dropout.threshold
    return [torch.where(is_kept, block, 0) for block in blocks]


def _gained(block: Block, dropout: Any) -> Block:
    return block if dropout is None else block * dropout.gain


@dynamic
def _attend(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Any, spans: Any, length: Constant,
    is_causal: Constant, is_exact: Constant
) -> None:  # fmt: skip
    sharing, dtype = q.size(1) // k.size(1), lse.dtype
    for batches, heads, rows in hl.tile(lse.size(), block_size=[1, 1, length]):
        batch, head = batches.begin, heads.begin
        queries = q[batch, head, rows, :]
        peak, total = hl.full([rows], -math.inf, dtype), hl.zeros([rows], dtype)
        mixed = hl.zeros([rows, out.size(3)], dtype)
        last = min(rows.end, k.size(2)) if is_causal else k.size(2)
        for begin, end, mask in _ranges(spans, (batches, heads, rows), 0, last, scoring.mask):
            for columns in hl.tile(begin, end):
                at, shared = (batch, head, rows, columns), (batch, head // sharing, columns, slice(None))
                products = _product(queries, k[shared].T, is_exact)
                scores, factor = _scores(products, at, mask, scoring.scale, is_causal)
                higher = torch.maximum(peak, scores.amax(1) if factor is None else scores.amax(1) * factor)
                base = torch.where(higher == -math.inf, 0, higher)
                weights, decay = _weights(scores, factor, base[:, None]), _weights(peak, None, base)
                (kept,) = _dropped([weights], scoring.dropout, at)
                mixed = hl.dot(kept.to(v.dtype), v[shared], acc=mixed * decay[:, None])
                peak, total = higher, total * decay + weights.sum(1)
        # A row that is wholly masked gives zeros.
        total = torch.where(total == 0, 1, total)
        out[batch, head, rows, :] = mixed * _gained(1 / total, scoring.dropout)[:, None]
        lse[batch, head, rows] = torch.where(peak == -math.inf, 0, peak) + torch.log(total)


@dynamic
def _renormalise(
    out: Tensor, grad: Tensor, q: Tensor, k: Tensor, lse: Tensor, scoring: Any, is_causal: Constant,
    is_exact: Constant,
) -> None:  # fmt: skip
    """A mask that adds a huge number to a whole row leaves `lse` no digits for the logarithm of its sum. That
    row's weights then add up to more than 1, so its gradient is divided by their sum.
    """
    sharing = q.size(1) // k.size(1)
    for batches, heads, rows in hl.tile(lse.size(), block_size=[1, 1, 32]):
        batch, head = batches.begin, heads.begin
        base, total = lse[batch, head, rows], hl.zeros([rows], lse.dtype)
        is_coarse = base.abs() > _FINE_NORMALISER
        for columns in hl.tile(torch.where(is_coarse.any(), k.size(2), 0), block_size=32):
            products = _product(q[batch, head, rows, :], k[batch, head // sharing, columns, :].T, is_exact)
            at = batch, head, rows, columns
            scores, factor = _scores(products, at, scoring.mask, scoring.scale, is_causal)
            total += _weights(scores, factor, base[:, None]).sum(1)
        out[batch, head, rows, :] = (
            widen(grad[batch, head, rows, :]) / torch.where(is_coarse, total, 1)[:, None]
        )


def _slopes(
    products: Block, changes: Block, saved: Any, at: Any, mask: Any, is_causal: bool, is_flipped: bool
) -> tuple[Block, Block]:
    """The weights of a block that were kept, and the gradient of its scores."""
    lse, along, scoring = saved
    spread = (None, slice(None)) if is_flipped else (slice(None), None)
    scores, factor = _scores(products, at, mask, scoring.scale, is_causal, is_flipped)
    weights = _weights(scores, factor, lse[at[:3]][spread])
    kept, changes = _dropped([weights, changes], scoring.dropout, at, is_flipped)
    return kept, weights * (_gained(changes, scoring.dropout) - along[at[:3]][spread])


@dynamic
def _query_gradient(
    out: Tensor, of_mask: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, spans: Any,
    length: Constant, is_causal: Constant, is_exact: Constant
) -> None:  # fmt: skip
    sharing, scoring = out.size(1) // k.size(1), saved[2]
    for batches, heads, rows in hl.tile(out.shape[:3], block_size=[1, 1, length]):
        batch, head = batches.begin, heads.begin
        queries, given = q[batch, head, rows, :], grad[batch, head, rows, :]
        total = hl.zeros([rows, out.size(3)], widened(out.dtype))
        last = min(rows.end, k.size(2)) if is_causal else k.size(2)
        for begin, end, mask in _ranges(spans, (batches, heads, rows), 0, last, scoring.mask):
            for columns in hl.tile(begin, end):
                at, shared = (batch, head, rows, columns), (batch, head // sharing, columns, slice(None))
                keys = k[shared]
                products, changes = (
                    _product(queries, keys.T, is_exact),
                    _product(given, v[shared].T, is_exact),
                )
                slopes = _slopes(products, changes, saved, at, mask, is_causal, False)[1]
                total = hl.dot(slopes.to(keys.dtype), keys, acc=total)
                if of_mask is not None:
                    of_mask[at] = slopes
        out[batch, head, rows, :] = total * scoring.scale


@dynamic
def _key_value_gradients(
    of_keys: Tensor, of_values: Tensor, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: Any, spans: Any,
    length: Constant, is_causal: Constant, is_exact: Constant
) -> None:  # fmt: skip
    """The scores are flipped, so that each product's left operand is the one that was just computed."""
    sharing, scoring = q.size(1) // k.size(1), saved[2]
    for batches, groups, columns in hl.tile(k.shape[:3], block_size=[1, 1, length]):
        batch, group = batches.begin, groups.begin
        keys, values = k[batch, group, columns, :], v[batch, group, columns, :]
        key_total = hl.zeros([columns, k.size(3)], widened(k.dtype))
        value_total = hl.zeros([columns, v.size(3)], widened(k.dtype))
        first = columns.begin if is_causal else 0
        for begin, end, mask in _ranges(spans, (batches, groups, columns), first, q.size(2), scoring.mask):
            for member in range(sharing):
                for rows in hl.tile(begin, end):
                    at = batch, group * sharing + member, rows, columns
                    queries, given = q[at[0], at[1], rows, :], grad[at[0], at[1], rows, :]
                    products, changes = (
                        _product(keys, queries.T, is_exact),
                        _product(values, given.T, is_exact),
                    )
                    weights, slopes = _slopes(products, changes, saved, at, mask, is_causal, True)
                    value_total = hl.dot(weights.to(given.dtype), given, acc=value_total)
                    key_total = hl.dot(slopes.to(queries.dtype), queries, acc=key_total)
        of_keys[batch, group, columns, :] = key_total * scoring.scale
        of_values[batch, group, columns, :] = _gained(value_total, scoring.dropout)


def attend(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, is_causal: bool,
    spans: Spans | None = None, is_exact: bool = False,
) -> None:  # fmt: skip
    """The scale is positive. With `spans`, nothing is causal."""
    _attend(out, lse, q, k, v, scoring, *(spans or (None, None)), is_causal, is_exact)


def attend_backward(
    outs: tuple[Tensor, Tensor, Tensor, Tensor | None], grad: Tensor, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor, lse: Tensor, scoring: Scoring, is_causal: bool,
    spans: tuple[Spans, Spans] | None = None, is_exact: bool = False,
) -> None:  # fmt: skip
    """`outs` are for `q`, `k`, `v` and the scores, and `spans` for tiles of queries and of keys."""
    if scoring.mask is not None:
        given, grad = grad, grad.new_empty(grad.shape)
        _renormalise(grad, given, q, k, lse, scoring, is_causal, is_exact)
    along = q.new_empty(q.shape[:3], dtype=widened(q.dtype))
    add_up(lambda grad, out: widen(grad) * out, (along,), (grad, out), (3,))
    operands, options = (grad, q, k, v, (lse, along, scoring)), (is_causal, is_exact)
    of_rows, of_columns = spans or ((None, None), (None, None))
    _query_gradient(outs[0], outs[3], *operands, *of_rows, *options)
    _key_value_gradients(outs[1], outs[2], *operands, *of_columns, *options)


def _checked(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None, scale: float | None
) -> Scoring:
    require_floats(q, k, v)
    require(
        q.is_cpu and dropout == 0 and q.dim() == 4 == k.dim(), "batches of heads on the CPU, without dropout"
    )
    require(q.numel() and k.numel() and k.shape == v.shape, "keys and values of one shape")
    require(q.shape[::3] == k.shape[::3] and q.size(1) % k.size(1) == 0, "queries that match the keys")
    require(scale is None or scale > 0, "a positive scale")
    if mask is not None:
        require(mask.dim() in (2, 4) and mask.dtype in (q.dtype, torch.float32), "a mask to add")
        shape = (*q.shape[:3], k.size(2))
        mask = mask.as_strided(shape, broadcast_strides(mask.shape, mask.stride(), shape))
    return Scoring(q.size(3) ** -0.5 if scale is None else float(scale), mask)


def heads_inside(like: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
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
    scoring = _checked(query, key, value, dropout_p, attn_mask, scale)
    out, lse = torch.empty_like(query), heads_inside(query, query.shape[:3], widened(query.dtype))
    attend(out, lse, query, key, value, scoring, is_causal, is_exact=True)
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
    scoring = _checked(query, key, value, dropout_p, attn_mask, scale)
    require_floats(query, grad_out, out)
    require(grad_out.shape == out.shape == query.shape, "a gradient like the result")
    require(logsumexp.shape == query.shape[:3], "a normaliser for each query")
    of_query, of_key, of_value = (heads_inside(x, x.shape) for x in (query, key, value))
    outs = of_query, of_key, of_value, None
    attend_backward(outs, grad_out, query, key, value, out, logsumexp, scoring, is_causal, is_exact=True)
    return of_query, of_key, of_value
