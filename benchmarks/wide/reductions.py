"""Reductions and scans whose shape is not many rows of medium length."""

import torch
import torch.nn.functional as F

from .common import Workload

hl = None


def sum_all(x):
    total = torch.zeros([1], dtype=torch.float32, device=x.device)
    for t in hl.tile(x.size(0)):
        hl.atomic_add(total, [0], x[t].sum())
    return total


def greedy_token(logits):
    out = torch.empty([logits.size(0)], dtype=torch.int64, device=logits.device)
    for tm in hl.tile(logits.size(0)):
        out[tm] = torch.argmax(logits[tm, :], dim=1)
    return out


def chunk_sums(x):
    sums = torch.empty([x.size(0)], dtype=x.dtype, device=x.device)
    for tm in hl.tile(x.size(0)):
        sums[tm] = x[tm, :].sum(1)
    return sums


def chunk_scans(x, before):
    out = torch.empty_like(x)
    for tm in hl.tile(x.size(0)):
        out[tm, :] = torch.cumsum(x[tm, :], dim=1) + before[tm][:, None]
    return out


def group_norm_silu(x, weight, bias):
    batch, channels, height, width = x.size()
    per_group = channels // 32
    area = height * width
    count = per_group * area
    groups = x.view(batch, 32, count)
    out = torch.empty_like(groups)
    for n, g in hl.grid([batch, 32]):
        total = hl.zeros([1], dtype=torch.float32)
        squares = hl.zeros([1], dtype=torch.float32)
        for t in hl.tile(count):
            part = groups[n, g, t].float()
            total = total + part.sum(0, keepdim=True)
            squares = squares + (part * part).sum(0, keepdim=True)
        mean = total / count
        inverse = torch.rsqrt(squares / count - mean * mean + 1e-5)
        for u in hl.tile(count):
            channel = g * per_group + u.index // area
            y = (groups[n, g, u].float() - mean) * inverse * weight[channel] + bias[channel]
            out[n, g, u] = (y * torch.sigmoid(y)).to(out.dtype)
    return out.view(x.size())


def _long_cumsum(sums, scans, x):
    chunks = x.view(-1, 4096)
    totals = sums(chunks)
    return scans(chunks, totals.cumsum(0) - totals).view(-1)


def _group_inputs(make):
    shape = make((8, 320, 128, 128), (2, 96, 8, 8), (2, 320, 64, 64))
    return make.normal(*shape) + 0.5, make.normal(shape[1]), make.normal(shape[1])


WORKLOADS = [
    Workload(
        "sum_all",
        "reductions",
        (sum_all,),
        lambda make: (make.uniform(make(1 << 26, 5000, 1 << 24), low=-0.5),),
        lambda x: x.sum(0, keepdim=True),
        tolerance=1e-3,
    ),
    Workload(
        "argmax_vocab",
        "reductions",
        (greedy_token,),
        lambda make: (make.normal(*make((8, 151936), (3, 1500)), dtype=torch.float32),),
        lambda z: z.argmax(1),
    ),
    Workload(
        "cumsum_1d",
        "reductions",
        (chunk_sums, chunk_scans),
        lambda make: (make.uniform(make(1 << 25, 12288, 1 << 23), low=-0.9),),
        lambda x: x.cumsum(0),
        driver=_long_cumsum,
        tolerance=1e-4,
    ),
    Workload(
        "group_norm_silu",
        "reductions",
        (group_norm_silu,),
        _group_inputs,
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)),
    ),
]
