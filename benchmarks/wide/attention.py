"""Attention other than a long dense forward pass."""

import torch

from .common import (
    Workload,
    attend,
    backward_inputs,
    backward_of,
    backward_reference,
    block_mask,
    compiled,
    each_backend,
    eager,
    flex,
    sdpa,
)

hl = None


def gqa_decode(q, k, v):
    batch, kv_heads, length, dim = k.size()
    dim = hl.specialize(dim)
    group = hl.specialize(q.size(2))
    scale = 1.44269504 * dim**-0.5
    out = torch.empty_like(q)
    for b, h in hl.grid([batch, kv_heads]):
        queries = q[b, h, :, :]
        top = hl.full([group], float("-inf"), dtype=torch.float32)
        norm = hl.zeros([group], dtype=torch.float32)
        acc = hl.zeros([group, dim], dtype=torch.float32)
        for tn in hl.tile(length):
            s = hl.dot(queries, k[b, h, tn, :].T, out_dtype=torch.float32) * scale
            new_top = torch.maximum(top, s.amax(1))
            p = torch.exp2(s - new_top[:, None])
            shrink = torch.exp2(top - new_top)
            norm = norm * shrink + p.sum(1)
            acc = hl.dot(p.to(v.dtype), v[b, h, tn, :], acc=acc * shrink[:, None])
            top = new_top
        out[b, h, :, :] = (acc / norm[:, None]).to(out.dtype)
    return out


def mla_decode(q, q_rope, latent, k_rope):
    batch, heads, rank = q.size()
    rank = hl.specialize(rank)
    length = latent.size(1)
    scale = 1.44269504 * (rank + q_rope.size(2)) ** -0.5
    out = torch.empty_like(q)
    for tb, th in hl.tile([batch, heads], block_size=[1, None]):
        queries = q[tb.begin, th, :]
        rotated = q_rope[tb.begin, th, :]
        top = hl.full([th], float("-inf"), dtype=torch.float32)
        norm = hl.zeros([th], dtype=torch.float32)
        acc = hl.zeros([th, rank], dtype=torch.float32)
        for tn in hl.tile(length):
            cached = latent[tb.begin, tn, :]
            s = hl.dot(queries, cached.T, out_dtype=torch.float32)
            s = hl.dot(rotated, k_rope[tb.begin, tn, :].T, acc=s) * scale
            new_top = torch.maximum(top, s.amax(1))
            p = torch.exp2(s - new_top[:, None])
            shrink = torch.exp2(top - new_top)
            norm = norm * shrink + p.sum(1)
            acc = hl.dot(p.to(cached.dtype), cached, acc=acc * shrink[:, None])
            top = new_top
        out[tb.begin, th, :] = (acc / norm[:, None]).to(out.dtype)
    return out


def varlen_prefill(q, k, v, offsets, longest):
    heads = q.size(1)
    dim = hl.specialize(q.size(2))
    scale = 1.44269504 * dim**-0.5
    out = torch.empty_like(q)
    for ts, th, tm in hl.tile([offsets.size(0) - 1, heads, longest], block_size=[1, 1, None]):
        start = offsets[ts.begin]
        length = offsets[ts.begin + 1] - start
        if tm.begin < length:
            rows = start + tm.index
            inside = (tm.index < length)[:, None]
            queries = hl.load(q, [rows, th.begin, slice(None)], extra_mask=inside)
            top = hl.full([tm], float("-inf"), dtype=torch.float32)
            norm = hl.zeros([tm], dtype=torch.float32)
            acc = hl.zeros([tm, dim], dtype=torch.float32)
            stop = start + torch.clamp(length, max=tm.end)
            for tn in hl.tile(start, stop):
                s = hl.dot(queries, k[tn, th.begin, :].T, out_dtype=torch.float32) * scale
                s = torch.where(rows[:, None] >= tn.index[None, :], s, float("-inf"))
                new_top = torch.maximum(top, s.amax(1))
                p = torch.exp2(s - new_top[:, None])
                shrink = torch.exp2(top - new_top)
                norm = norm * shrink + p.sum(1)
                acc = hl.dot(p.to(v.dtype), v[tn, th.begin, :], acc=acc * shrink[:, None])
                top = new_top
            hl.store(out, [rows, th.begin, slice(None)], (acc / norm[:, None]).to(out.dtype), extra_mask=inside)
    return out


def vit_attention(qkv):
    batch, length, _, heads, dim = qkv.size()
    dim = hl.specialize(dim)
    scale = 1.44269504 * dim**-0.5
    out = torch.empty([batch, length, heads, dim], dtype=qkv.dtype, device=qkv.device)
    for tb, th, tm in hl.tile([batch, heads, length], block_size=[1, 1, None]):
        queries = qkv[tb.begin, tm, 0, th.begin, :]
        top = hl.full([tm], float("-inf"), dtype=torch.float32)
        norm = hl.zeros([tm], dtype=torch.float32)
        acc = hl.zeros([tm, dim], dtype=torch.float32)
        for tn in hl.tile(length):
            s = hl.dot(queries, qkv[tb.begin, tn, 1, th.begin, :].T, out_dtype=torch.float32) * scale
            s = torch.where(tn.index[None, :] < length, s, float("-inf"))
            new_top = torch.maximum(top, s.amax(1))
            p = torch.exp2(s - new_top[:, None])
            shrink = torch.exp2(top - new_top)
            norm = norm * shrink + p.sum(1)
            acc = hl.dot(p.to(qkv.dtype), qkv[tb.begin, tn, 2, th.begin, :], acc=acc * shrink[:, None])
            top = new_top
        out[tb.begin, tm, th.begin, :] = (acc / norm[:, None]).to(out.dtype)
    return out


def row_dots(out, dout):
    heads, length, _ = out.size()
    delta = torch.empty([heads, length], dtype=torch.float32, device=out.device)
    for th, tm in hl.tile([heads, length]):
        delta[th, tm] = (out[th, tm, :].float() * dout[th, tm, :].float()).sum(2)
    return delta


def fused_backward(q, k, v, lse, delta, dout):
    heads, length, dim = q.size()
    dim = hl.specialize(dim)
    scale = dim**-0.5
    to_log2 = 1.44269504 * scale
    dq = torch.zeros([heads, length, dim], dtype=torch.float32, device=q.device)
    dk = torch.empty_like(k)
    dv = torch.empty_like(v)
    for th, tn in hl.tile([heads, length], block_size=[1, None]):
        keys = k[th.begin, tn, :]
        values = v[th.begin, tn, :]
        dk_sum = hl.zeros([tn, dim], dtype=torch.float32)
        dv_sum = hl.zeros([tn, dim], dtype=torch.float32)
        for tm in hl.tile(length):
            queries = q[th.begin, tm, :]
            g = dout[th.begin, tm, :]
            s = hl.dot(keys, queries.T, out_dtype=torch.float32)
            p = torch.exp2(s * to_log2 - lse[th.begin, tm][None, :] * 1.44269504)
            dv_sum = hl.dot(p.to(g.dtype), g, acc=dv_sum)
            dp = hl.dot(values, g.T, out_dtype=torch.float32)
            ds = (p * (dp - delta[th.begin, tm][None, :])).to(q.dtype)
            dk_sum = hl.dot(ds, queries, acc=dk_sum)
            hl.atomic_add(dq, [th.begin, tm, slice(None)], hl.dot(ds.T, keys, out_dtype=torch.float32) * scale)
        dk[th.begin, tn, :] = (dk_sum * scale).to(dk.dtype)
        dv[th.begin, tn, :] = dv_sum.to(dv.dtype)
    return dq.to(q.dtype), dk, dv


def _gqa_inputs(make):
    batch, kv_heads, group, length, dim = make((4, 8, 4, 16384, 128), (2, 2, 4, 200, 32), (1, 8, 4, 4096, 128))
    return make.normal(batch, kv_heads, group, dim), *(make.normal(batch, kv_heads, length, dim) for _ in range(2))


def _gqa_sdpa(backend, q, k, v):
    return sdpa(backend, q.flatten(1, 2)[:, :, None], k, v, enable_gqa=True).reshape(q.shape)


def _gqa_flex(q, k, v):
    fn = flex(lambda f, q, k, v: f(q, k, v, enable_gqa=True))
    return lambda: fn(q.flatten(1, 2)[:, :, None], k, v).reshape(q.shape)


def _mla_inputs(make):
    batch, heads, length, rank, rope = make((32, 128, 4096, 512, 64), (2, 16, 100, 64, 16), (2, 128, 1024, 512, 64))
    return tuple(make.normal(batch, rows, width) for rows in (heads, length) for width in (rank, rope))


def _mla(q, q_rope, latent, k_rope):
    return attend(torch.cat([q, q_rope], 2), torch.cat([latent, k_rope], 2), latent)


def _mla_bmm(q, q_rope, latent, k_rope):
    scale = (q.size(2) + q_rope.size(2)) ** -0.5
    return (q_rope @ k_rope.mT).baddbmm_(q, latent.mT, beta=scale, alpha=scale).softmax(2) @ latent


def _varlen_inputs(make):
    real = [1893, 211, 740, 3011, 97, 1320, 568, 2405, 333, 1024, 1777, 150, 905, 1266, 420, 264]
    lengths, heads, dim = make((real, 32, 128), ([70, 5, 131], 2, 32), ([n // 4 for n in real], 4, 128))
    return *(make.normal(sum(lengths), heads, dim) for _ in range(3)), make.offsets(lengths), max(lengths)


def _varlen(q, k, v, offsets, longest):
    results = []
    for parts in zip(*(t.split(offsets.diff().tolist()) for t in (q, k, v)), strict=True):
        keep = torch.ones(len(parts[0]), len(parts[0]), dtype=torch.bool, device=q.device).tril()
        results.append(attend(*(t.transpose(0, 1)[None] for t in parts), keep)[0].transpose(0, 1))
    return torch.cat(results)


def _varlen_flash(q, k, v, offsets, longest):
    return torch.ops.aten._flash_attention_forward(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0]


def _varlen_flex(q, k, v, offsets, longest):
    start = offsets[:-1].repeat_interleave(offsets.diff())
    mask = block_mask(lambda b, h, i, j: (j <= i) & (j >= start[i]), len(q), q.device)
    fn = flex(lambda f, q, k, v, mask: f(q, k, v, block_mask=mask))
    return lambda: fn(*(t.transpose(0, 1)[None] for t in (q, k, v)), mask)[0].transpose(0, 1)


def _vit_inputs(make):
    batch, length, heads, dim = make((128, 197, 12, 64), (2, 37, 2, 32), (8, 197, 12, 64))
    return (make.normal(batch, length, 3, heads, dim),)


def _vit_flex(qkv):
    fn = flex(lambda f, q, k, v: f(q, k, v))
    return lambda: fn(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)


def _backward(dots, main, q, k, v, out, lse, dout):
    return main(q, k, v, lse, dots(out, dout), dout)


WORKLOADS = [
    Workload(
        "gqa_decode",
        "attention",
        (gqa_decode,),
        _gqa_inputs,
        attend,
        library={**each_backend(_gqa_sdpa), "cudnn_folded": eager(lambda q, k, v: sdpa("cudnn", q, k, v))},
        compiled={"flex": _gqa_flex},
        flops=lambda q, k, v: 4 * q.numel() * k.size(2),
    ),
    Workload(
        "mla_decode",
        "attention",
        (mla_decode,),
        _mla_inputs,
        _mla,
        library={"bmm": eager(_mla_bmm)},
        compiled={"bmm": compiled(_mla_bmm)},
        flops=lambda q, q_rope, latent, _: (4 * q.numel() + 2 * q_rope.numel()) * latent.size(1),
    ),
    Workload(
        "varlen_prefill",
        "attention",
        (varlen_prefill,),
        _varlen_inputs,
        _varlen,
        library={"flash": eager(_varlen_flash)},  # cuDNN's varlen operator took 58 ms a call, and cannot be captured
        compiled={"flex": _varlen_flex},
        flops=lambda q, k, v, offsets, _: 2 * q[0].numel() * offsets.diff().long().square().sum().item(),
    ),
    Workload(
        "vit_attention",
        "attention",
        (vit_attention,),
        _vit_inputs,
        lambda qkv: attend(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2),
        library=each_backend(lambda name, qkv: sdpa(name, *qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)),
        compiled={"flex": _vit_flex},
        flops=lambda qkv: 4 * qkv[:, :, 0].numel() * qkv.size(1),
    ),
    Workload(
        "attention_bwd",
        "attention",
        (row_dots, fused_backward),
        lambda make: backward_inputs(make, make((64, 2048, 128), (2, 128, 32), (4, 512, 128)), False),
        backward_reference(False),
        library={name: backward_of(lambda *t, name=name: sdpa(name, *t)) for name in ("cudnn", "flash")},
        compiled={"flex": lambda *args: backward_of(flex(lambda f, q, k, v: f(q, k, v)))(*args)},
        driver=_backward,
        flops=lambda q, *_: 10 * q.numel() * q.size(1),
    ),
]
