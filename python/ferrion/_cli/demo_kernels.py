"""The kernels of `ferrion demo`."""

from __future__ import annotations

import math

import torch

from .. import language as hl


def softmax(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :].float(), dim=1).to(out.dtype)
    return out


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.size(1)
    out = a.new_empty(m, n)
    for rows, columns in hl.tile([m, n]):
        total = hl.zeros([rows, columns])
        for inner in hl.tile(k):
            total = hl.dot(a[rows, inner], b[inner, columns], acc=total)
        out[rows, columns] = total.to(out.dtype)
    return out


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The softmax is taken a tile of keys at a time, so the scores are never stored."""
    heads, length, width = q.shape
    scale = math.log2(math.e) / math.sqrt(width)
    out = torch.empty_like(q)
    for head, rows in hl.tile([heads, length], block_size=[1, None]):
        queries = q[head.begin, rows, :]
        top = hl.full([rows], -math.inf)
        weight = hl.zeros([rows])
        mixed = hl.zeros([rows, width])
        for keys in hl.tile(k.size(1)):
            scores = hl.dot(queries, k[head.begin, keys, :].T)
            new_top = torch.maximum(top, scores.amax(1) * scale)
            shares = torch.exp2(scores * scale - new_top[:, None])
            shrink = torch.exp2(top - new_top)
            weight = weight * shrink + shares.sum(1)
            mixed = hl.dot(shares.to(v.dtype), v[head.begin, keys, :], acc=mixed * shrink[:, None])
            top = new_top
        out[head.begin, rows, :] = (mixed / weight[:, None]).to(out.dtype)
    return out
