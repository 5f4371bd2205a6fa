"""Kernels that scatter, gather or select, and two products off the usual path."""

import torch
import torch.nn.functional as F

from . import module_for
from .common import Workload, attend, compiled, each_backend, eager, sdpa

DSL = globals().get("DSL", "ferrion")
hl = None


def histogram(values, bins):
    counts = torch.zeros([bins], dtype=torch.int32, device=values.device)
    for t in hl.tile(values.size(0)):
        hl.atomic_add(counts, [values[t]], torch.ones_like(values[t]))
    return counts


def sparse_product(starts, columns, weights, x):
    rows = starts.size(0) - 1
    out = torch.empty([rows], dtype=torch.float32, device=x.device)
    for row in hl.grid(rows):
        total = hl.zeros([], dtype=torch.float32)
        for at in hl.grid(starts[row], starts[row + 1]):
            total = total + weights[at] * x[columns[at]]
        out[row] = total
    return out


def top_tokens(logits, k):
    k = hl.specialize(k)
    values = torch.empty([logits.size(0), k], dtype=logits.dtype, device=logits.device)
    for tm in hl.tile(logits.size(0)):
        values[tm, :] = torch.topk(logits[tm, :], k, dim=1)[0]
    return values


def sorted_logits(logits):
    out = torch.empty_like(logits)
    for tm in hl.tile(logits.size(0)):
        out[tm, :] = torch.sort(logits[tm, :], dim=1, descending=True)[0]
    return out


def paged_decode(q, k_pages, v_pages, table, lengths):
    batch, kv_heads, group, dim = q.size()
    group, dim, page = hl.specialize(group), hl.specialize(dim), hl.specialize(k_pages.size(2))
    scale = 1.44269504 * dim**-0.5
    out = torch.empty_like(q)
    for b, h in hl.grid([batch, kv_heads]):
        queries = q[b, h, :, :]
        length = lengths[b]
        top = hl.full([group], float("-inf"), dtype=torch.float32)
        norm = hl.zeros([group], dtype=torch.float32)
        acc = hl.zeros([group, dim], dtype=torch.float32)
        for number in hl.grid((length + page - 1) // page):
            slot = table[b, number]
            s = hl.dot(queries, k_pages[slot, h, :, :].T, out_dtype=torch.float32) * scale
            s = torch.where((number * page + hl.arange(page) < length)[None, :], s, float("-inf"))
            new_top = torch.maximum(top, s.amax(1))
            p = torch.exp2(s - new_top[:, None])
            shrink = torch.exp2(top - new_top)
            norm = norm * shrink + p.sum(1)
            acc = hl.dot(p.to(v_pages.dtype), v_pages[slot, h, :, :], acc=acc * shrink[:, None])
            top = new_top
        out[b, h, :, :] = (acc / norm[:, None]).to(out.dtype)
    return out


def conv3x3_nchw(x, w):
    batch, channels, height, width = x.size()
    filters = w.size(0)
    planes = x.view(batch, channels, height * width)
    taps = w.permute(2, 3, 0, 1).reshape(9, filters, channels).contiguous()
    out = torch.empty([batch, filters, height * width], dtype=x.dtype, device=x.device)
    for tb, tf, tp in hl.tile([batch, filters, height * width], block_size=[1, None, None]):
        row = tp.index // width
        column = tp.index % width
        acc = hl.zeros([tf, tp], dtype=torch.float32)
        for tap in hl.grid(9):
            down = tap // 3 - 1
            right = tap % 3 - 1
            inside = (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
            for tc in hl.tile(channels):
                patch = hl.load(planes, [tb.begin, tc, tp.index + down * width + right], extra_mask=inside[None, :])
                acc = hl.dot(taps[tap, tf, tc], patch, acc=acc)
        out[tb.begin, tf, tp] = acc.to(out.dtype)
    return out.view(batch, filters, height, width)


def _histogram(values, bins):
    return torch.zeros(bins, dtype=torch.int32, device=values.device).index_add_(0, values, torch.ones_like(values))


def _sparse_inputs(make):
    rows, each = make((1 << 16, 256), (50, 9), (1 << 14, 128))
    starts = F.pad(make.integers(rows, low=0, high=2 * each).cumsum(0), (1, 0)).int()
    count = rows * each if starts.is_meta else starts[-1].item()
    return starts, make.integers(count, low=0, high=rows), make.uniform(count), make.uniform(rows)


def _csr(starts, columns, weights, x):
    matrix = torch.sparse_csr_tensor(starts, columns, weights, (len(x), len(x)), check_invariants=False)
    return lambda: matrix @ x


def _segments(starts, columns, weights, x):
    rows = torch.arange(len(x), device=x.device).repeat_interleave(starts.diff(), output_size=len(columns))
    return torch.zeros_like(x).index_add_(0, rows, weights * x[columns])


def _logits(make):
    return make.normal(*make((8, 151936), (3, 1500)), dtype=torch.float32)


def _paged_inputs(make):
    batch, heads, pages, page, dim = make((4, 8, 128, 64, 128), (2, 2, 5, 16, 32), (2, 8, 32, 64, 128))
    table = torch.randperm(batch * pages, device=make.device).view(batch, pages).int()
    lengths = torch.full([batch], pages * page, dtype=torch.int32, device=make.device)
    return make.normal(batch, heads, 4, dim), *(make.normal(batch * pages, heads, page, dim) for _ in range(2)), table, lengths


def _unpaged(q, k_pages, v_pages, table, lengths):
    return q, *(pages[table].transpose(1, 2).flatten(2, 3) for pages in (k_pages, v_pages))


def _paged_sdpa(backend, *args):
    q, k, v = _unpaged(*args)
    return sdpa(backend, q.flatten(1, 2)[:, :, None], k, v, enable_gqa=True).reshape(q.shape)


def _nchw_inputs(make):
    batch, side, channels, filters = make((32, 56, 128, 128), (2, 7, 32, 32), (2, 56, 128, 128))
    return make.normal(batch, channels, side, side), make.normal(filters, channels, 3, 3, scale=0.03)


def _float_inputs(make):
    m, n, k = make((2048, 3072, 1024), (72, 96, 64), (1024, 768, 1024))
    return make.normal(m, k, dtype=torch.float32), make.normal(k, n, dtype=torch.float32)


WORKLOADS = [
    Workload(
        "histogram",
        "irregular",
        (histogram,),
        lambda make: (make.integers(make(1 << 24, 3000, 1 << 22), low=0, high=256), 256),
        _histogram,
        library={"index_add": eager(_histogram), "histc": eager(lambda x, bins: torch.histc(x, bins, 0, bins - 1))},
    ),
    Workload("csr_spmv", "irregular", (sparse_product,), _sparse_inputs, _segments, library={"csr": _csr}, tolerance=1e-4),
    Workload(
        "topk_vocab", "irregular", (top_tokens,), lambda make: (_logits(make), 50), lambda z, k: z.topk(k)[0], tolerance=0.0
    ),
    Workload(
        "sort_vocab",
        "irregular",
        (sorted_logits,),
        lambda make: (_logits(make),),
        lambda z: z.sort(descending=True)[0],
        tolerance=0.0,
    ),
    Workload(
        "paged_decode",
        "irregular",
        (paged_decode,),
        _paged_inputs,
        lambda *args: attend(*_unpaged(*args)),
        library=each_backend(_paged_sdpa),
        compiled={"sdpa": compiled(lambda *args: _paged_sdpa("flash", *args))},
        flops=lambda q, k, v, table, _: 4 * q.numel() * table.size(1) * k.size(2),
    ),
    Workload(
        "conv3x3_nchw",
        "irregular",
        (conv3x3_nchw,),
        _nchw_inputs,
        lambda x, w: F.conv2d(x, w, padding=1),
        flops=lambda x, w: 18 * x.numel() * len(w),
    ),
    Workload(
        "matmul_fp32",
        "irregular",
        (module_for("products", DSL).float_product,),
        _float_inputs,
        torch.mm,
        flops=lambda a, b: 2 * len(a) * b.numel(),
        unit="fp32",
        tolerance=1e-5,
        settings={"dot_precision": "ieee"},
    ),
]
