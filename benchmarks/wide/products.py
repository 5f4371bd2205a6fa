"""Products at shapes other than a large square."""

import itertools

import torch
import torch.nn.functional as F

from .common import Workload, compiled, eager

hl = None


def linear(x, w):
    m, k = x.size()
    n = w.size(0)
    out = torch.empty([m, n], dtype=x.dtype, device=x.device)
    for tm, tn in hl.tile([m, n]):
        acc = hl.zeros([tm, tn], dtype=torch.float32)
        for tk in hl.tile(k):
            acc = torch.addmm(acc, x[tm, tk], w[tn, tk].T)
        out[tm, tn] = acc.to(out.dtype)
    return out


def conv1d_layer(x, w, bias):
    m, k = x.size()
    n = w.size(1)
    out = torch.empty([m, n], dtype=x.dtype, device=x.device)
    for tm, tn in hl.tile([m, n]):
        acc = hl.zeros([tm, tn], dtype=torch.float32)
        for tk in hl.tile(k):
            acc = torch.addmm(acc, x[tm, tk], w[tk, tn])
        out[tm, tn] = (acc + bias[tn][None, :]).to(out.dtype)
    return out


def weight_gradient(dy, x):
    tokens, n = dy.size()
    k = x.size(1)
    dw = torch.empty([n, k], dtype=x.dtype, device=x.device)
    for tn, tk in hl.tile([n, k]):
        acc = hl.zeros([tn, tk], dtype=torch.float32)
        for t in hl.tile(tokens):
            acc = torch.addmm(acc, dy[t, tn].T, x[t, tk])
        dw[tn, tk] = acc.to(dw.dtype)
    return dw


def float_product(a, b):
    m, k = a.size()
    n = b.size(1)
    out = torch.empty([m, n], dtype=torch.float32, device=a.device)
    for tm, tn in hl.tile([m, n]):
        acc = hl.zeros([tm, tn], dtype=torch.float32)
        for tk in hl.tile(k):
            acc = torch.addmm(acc, a[tm, tk], b[tk, tn])
        out[tm, tn] = acc
    return out


def expert_linear(x, w, offsets):
    experts, n, k = w.size()
    out = torch.empty([x.size(0), n], dtype=x.dtype, device=x.device)
    for te, tn in hl.tile([experts, n], block_size=[1, None]):
        first = offsets[te.begin]
        last = offsets[te.begin + 1]
        for tm in hl.tile(first, last):
            acc = hl.zeros([tm, tn], dtype=torch.float32)
            for tk in hl.tile(k):
                acc = torch.addmm(acc, x[tm, tk], w[te.begin, tn, tk].T)
            out[tm, tn] = acc.to(out.dtype)
    return out


def w4a16_linear(x, packed, scales):
    m = x.size(0)
    half, n = packed.size()
    out = torch.empty([m, n], dtype=x.dtype, device=x.device)
    for tm, tn in hl.tile([m, n]):
        acc = hl.zeros([tm, tn], dtype=torch.float32)
        for tk in hl.tile(half, block_size=64):  # one group of 128 weights
            byte = packed[tk, tn]
            nibbles = torch.stack([byte & 15, byte >> 4], dim=1).reshape([128, tn.block_size])
            weights = (nibbles.to(x.dtype) - 8) * scales[tk.id, tn][None, :]
            acc = hl.dot(x[tm, tk.begin * 2 + hl.arange(128)], weights, acc=acc)
        out[tm, tn] = acc.to(out.dtype)
    return out


def _decode_inputs(make):
    m, n, k = make((16, 4096, 14336), (16, 64, 192), (16, 2048, 7168))
    return make.normal(m, k), make.normal(n, k, scale=0.02)


def _gpt2_inputs(make):
    m, n, k = make((2048, 768, 3072), (70, 48, 192), (512, 768, 3072))
    return make.normal(m, k), make.normal(k, n, scale=0.02), make.normal(n)


def _gradient_inputs(make):
    tokens, n, k = make((65536, 768, 768), (520, 48, 48), (2048, 768, 768))
    return make.normal(tokens, n), make.normal(tokens, k)


def _float_inputs(make):
    m, n, k = make((4096, 3072, 1024), (72, 96, 64), (1024, 768, 1024))
    return make.normal(m, k, dtype=torch.float32), make.normal(k, n, dtype=torch.float32)


def _expert_inputs(make):
    counts, n, k = make(
        ([1410, 622, 980, 1733, 455, 1101, 864, 1027], 3584, 4096),
        ([40, 3, 0, 77], 64, 96),
        ([176, 78, 122, 217, 57, 138, 108, 128], 896, 1024),
    )
    return make.normal(sum(counts), k), make.normal(len(counts), n, k, scale=0.02), make.offsets(counts)


def _experts(x, w, offsets):
    return torch.cat([F.linear(rows, weights) for rows, weights in zip(x.split(offsets.diff().tolist()), w, strict=True)])


def _grouped_mm(x, w, offsets):
    return torch._grouped_mm(x, w.mT, offs=offsets[1:])


def _expert_loop(x, w, offsets):
    bounds = offsets.tolist()

    def call():
        out = x.new_empty(len(x), w.size(1))
        for e, (first, last) in enumerate(itertools.pairwise(bounds)):
            torch.mm(x[first:last], w[e].T, out=out[first:last])
        return out

    return call


def _w4_inputs(make):
    m, n, k = make((16, 14336, 4096), (16, 64, 256), (16, 3584, 4096))
    packed = make.integers(k // 2, n, low=0, high=256, dtype=torch.uint8)
    return make.normal(m, k), packed, make.uniform(k // 128, n, low=0.002, high=0.01, dtype=make.dtype)


def _w4a16(x, packed, scales):
    levels = torch.stack([packed & 15, packed >> 4], 1).view(len(scales), 128, -1).to(x.dtype) - 8
    return x @ (levels * scales[:, None]).flatten(0, 1)


def _int4pack(x, packed, scales):
    weights = torch._convert_weight_to_int4pack(((packed << 4) | (packed >> 4)).T.contiguous(), 8)
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], 2)
    return lambda: torch._weight_int4pack_mm(x, weights, 128, with_zeros)


WORKLOADS = [
    Workload(
        "linear_m16",
        "products",
        (linear,),
        _decode_inputs,
        F.linear,
        flops=lambda x, w: 2 * len(x) * w.numel(),
    ),
    Workload(
        "gpt2_mlp_down",
        "products",
        (conv1d_layer,),
        _gpt2_inputs,
        lambda x, w, b: torch.addmm(b, x, w),
        flops=lambda x, w, b: 2 * len(x) * w.numel(),
    ),
    Workload(
        "wgrad_768",
        "products",
        (weight_gradient,),
        _gradient_inputs,
        lambda dy, x: dy.T @ x,
        flops=lambda dy, x: 2 * dy.numel() * x.size(1),
    ),
    Workload(
        "matmul_tf32",
        "products",
        (float_product,),
        _float_inputs,
        torch.mm,
        flops=lambda a, b: 2 * len(a) * b.numel(),
        unit="tf32",
        tolerance=2e-3,
        settings={"dot_precision": "tf32"},
    ),
    Workload(
        "moe_prefill",
        "products",
        (expert_linear,),
        _expert_inputs,
        _experts,
        library={"grouped_mm": eager(_grouped_mm), "cublas_loop": _expert_loop},
        compiled={"grouped_mm": compiled(_grouped_mm)},
        flops=lambda x, w, _: 2 * len(x) * w[0].numel(),
    ),
    Workload(
        "w4a16_m16",
        "products",
        (w4a16_linear,),
        _w4_inputs,
        _w4a16,
        library={"int4pack": _int4pack},
        flops=lambda x, packed, _: 4 * len(x) * packed.numel(),
    ),
]
