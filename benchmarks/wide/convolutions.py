"""Convolutions."""

import torch
import torch.nn.functional as F

from .common import Workload, compiled

hl = None


def conv3x3_nhwc(x, w):
    batch, height, width, channels = x.size()
    filters = w.size(0)
    pixels = x.view(-1, channels)
    taps = w.view(filters, 9, channels)
    out = torch.empty([batch * height * width, filters], dtype=x.dtype, device=x.device)
    for tp, tf in hl.tile([batch * height * width, filters]):
        row = tp.index // width % height
        column = tp.index % width
        acc = hl.zeros([tp, tf], dtype=torch.float32)
        for tap in hl.grid(9):
            down = tap // 3 - 1
            right = tap % 3 - 1
            inside = (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
            for tc in hl.tile(channels):
                patch = hl.load(pixels, [tp.index + down * width + right, tc], extra_mask=inside[:, None])
                acc = hl.dot(patch, taps[tf, tap, tc].T, acc=acc)
        out[tp, tf] = acc.to(out.dtype)
    return out.view(batch, height, width, filters)


def causal_conv1d(x, w, bias):
    batch, channels, length = x.size()
    out = torch.empty_like(x)
    for tb, tc, t in hl.tile([batch, channels, length], block_size=[1, None, None]):
        acc = hl.zeros([tc, t], dtype=torch.float32) + bias[tc].float()[:, None]
        for tap in hl.static_range(4):
            at = t.index + (tap - 3)
            past = hl.load(x, [tb.begin, tc, at], extra_mask=(at >= 0)[None, :])
            acc = acc + past.float() * w[tc, tap].float()[:, None]
        out[tb.begin, tc, t] = (acc * torch.sigmoid(acc)).to(out.dtype)
    return out


def _nhwc_inputs(make):
    batch, side, channels, filters = make((32, 56, 128, 128), (2, 7, 32, 32), (2, 56, 128, 128))
    return make.normal(batch, side, side, channels), make.normal(filters, 3, 3, channels, scale=0.03)


def _conv1d_inputs(make):
    batch, channels, length = make((4, 4096, 4096), (2, 12, 136), (1, 2048, 4096))
    return make.normal(batch, channels, length), make.normal(channels, 4, scale=0.5), make.normal(channels)


def _conv1d(x, w, bias):
    return F.silu(F.conv1d(x, w[:, None], bias, padding=3, groups=len(w))[..., :-3])


def _conv1d_shifts(x, w, bias):
    padded = F.pad(x, (3, 0)).float()
    total = sum(padded[..., tap : tap + x.size(2)] * w[:, tap, None] for tap in range(4))
    return F.silu(total + bias[:, None]).to(x.dtype)


WORKLOADS = [
    Workload(
        "conv3x3_nhwc",
        "convolutions",
        (conv3x3_nhwc,),
        _nhwc_inputs,
        lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1),
        flops=lambda x, w: 18 * x.numel() * len(w),
    ),
    Workload(
        "causal_conv1d",
        "convolutions",
        (causal_conv1d,),
        _conv1d_inputs,
        _conv1d,
        compiled={"reference": compiled(_conv1d), "shifts": compiled(_conv1d_shifts)},
        flops=lambda x, *_: 8 * x.numel(),
        unit="fp32",
    ),
]
