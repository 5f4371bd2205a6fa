"""Kernels that mostly move data."""

import torch

from .common import Workload, eager

hl = None


def transpose(x):
    m, n = x.size()
    out = torch.empty([n, m], dtype=x.dtype, device=x.device)
    for tm, tn in hl.tile([m, n]):
        out[tn, tm] = x[tm, tn].T
    return out


def embedding_backward(dy, tokens, vocabulary):
    count, width = dy.size()
    dw = torch.zeros([vocabulary, width], dtype=torch.float32, device=dy.device)
    for tm, tn in hl.tile([count, width]):
        hl.atomic_add(dw, [tokens[tm], tn], dy[tm, tn].float())
    return dw


def rope_and_cache(q, k, v, cos, sin, positions, slots, k_cache, v_cache):
    count, heads, dim = q.size()
    half = hl.specialize(dim // 2)
    out = torch.empty_like(q)
    for t in hl.grid(count):
        c = cos[positions[t], :][None, :]
        s = sin[positions[t], :][None, :]
        slot = slots[t]
        q1 = q[t, :, :half].float()
        q2 = q[t, :, half:].float()
        out[t, :, :half] = (q1 * c - q2 * s).to(out.dtype)
        out[t, :, half:] = (q2 * c + q1 * s).to(out.dtype)
        k1 = k[t, :, :half].float()
        k2 = k[t, :, half:].float()
        k_cache[slot, :, :half] = (k1 * c - k2 * s).to(k_cache.dtype)
        k_cache[slot, :, half:] = (k2 * c + k1 * s).to(k_cache.dtype)
        v_cache[slot, :, :] = v[t, :, :]
    return out, k_cache, v_cache


def _embedding_inputs(make):
    count, width, vocabulary = make((32768, 1024, 50257), (200, 48, 90), (4096, 512, 8192))
    tokens = (vocabulary ** make.uniform(count)).long().clamp(1, vocabulary) - 1  # Zipf's law
    return make.normal(count, width), tokens, vocabulary


def _embedding_backward(dy, tokens, vocabulary):
    return torch.zeros(vocabulary, dy.size(1), device=dy.device).index_add_(0, tokens, dy.float())


def _dense_backward(dy, tokens, vocabulary):
    return torch.ops.aten.embedding_dense_backward(dy.float(), tokens, vocabulary, -1, False)


def _rope_inputs(make):
    count, heads, kv_heads, dim = make((8192, 32, 8, 128), (20, 4, 2, 32), (1024, 32, 8, 128))
    q, k, v = (make.normal(count, n, dim) for n in (heads, kv_heads, kv_heads))
    angles = make.uniform(count, dim // 2, high=6.28)
    positions = torch.arange(count, device=make.device) % (count // 4)
    slots = torch.randperm(4 * count, device=make.device)[:count]
    return q, k, v, angles.cos(), angles.sin(), positions, slots, *(k.new_zeros(4 * count, kv_heads, dim) for _ in range(2))


def _rope_and_cache(q, k, v, cos, sin, positions, slots, k_cache, v_cache):
    c, s = cos[positions, None], sin[positions, None]

    def rotate(x):
        first, second = x.chunk(2, 2)
        return torch.cat([(first * c - second * s).to(x.dtype), (second * c + first * s).to(x.dtype)], 2)

    k_cache[slots] = rotate(k)
    v_cache[slots] = v
    return rotate(q), k_cache, v_cache


WORKLOADS = [
    Workload(
        "transpose",
        "movement",
        (transpose,),
        lambda make: (make.normal(*make((8192, 11008), (72, 40), (2048, 2752))),),
        lambda x: x.T.contiguous(),
        tolerance=0.0,
    ),
    Workload(
        "embedding_bwd",
        "movement",
        (embedding_backward,),
        _embedding_inputs,
        _embedding_backward,
        library={"index_add": eager(_embedding_backward), "dense_backward": eager(_dense_backward)},
        tolerance=1e-4,
    ),
    Workload(
        "rope_kv_write",
        "movement",
        (rope_and_cache,),
        _rope_inputs,
        _rope_and_cache,
        updates=(7, 8),
        traffic=lambda q, k, v, cos, *_: 2 * (q.nbytes + k.nbytes + v.nbytes) + cos.nbytes // 2,
    ),
]
