"""Chunked linear attention and state-space kernels."""

import torch

from .common import Workload, compiled

hl = None


def retention(q, k, v, log_decay):
    heads, length, dk = q.size()
    dk = hl.specialize(dk)
    out = torch.empty_like(v)
    for th, tv in hl.tile([heads, v.size(2)], block_size=[1, None]):
        rate = log_decay[th.begin]
        step = hl.arange(64).to(torch.float32)
        gap = step[:, None] - step[None, :]
        within = torch.where(gap >= 0, torch.exp(gap * rate), 0.0)
        state = hl.zeros([dk, tv], dtype=torch.float32)
        for chunk in hl.grid(length // 64):
            rows = chunk * 64 + hl.arange(64)
            queries = q[th.begin, rows, :]
            keys = k[th.begin, rows, :]
            values = v[th.begin, rows, tv]
            scores = hl.dot(queries, keys.T, out_dtype=torch.float32) * within
            past = hl.dot(queries, state.to(q.dtype), out_dtype=torch.float32) * torch.exp((step + 1) * rate)[:, None]
            out[th.begin, rows, tv] = hl.dot(scores.to(q.dtype), values, acc=past).to(out.dtype)
            faded = (keys * torch.exp((63 - step) * rate)[:, None]).to(k.dtype)
            state = hl.dot(faded.T, values, acc=state * torch.exp(64 * rate))
    return out


def ssd_chunk_state(x, b, dt, log_decay):
    chunks, size, heads, dim = x.size()
    width = b.size(2)
    states = torch.empty([chunks, heads, dim, width], dtype=torch.float32, device=x.device)
    for tc, th, tp, tn in hl.tile([chunks, heads, dim, width], block_size=[1, 1, None, None]):
        final = log_decay[tc.begin, th.begin, size - 1]
        acc = hl.zeros([tp, tn], dtype=torch.float32)
        for t in hl.tile(size):
            weight = torch.exp(final - log_decay[tc.begin, th.begin, t]) * dt[tc.begin, th.begin, t]
            inputs = (x[tc.begin, t, th.begin, tp] * weight[:, None]).to(x.dtype)
            acc = hl.dot(inputs.T, b[tc.begin, t, tn], acc=acc)
        states[tc.begin, th.begin, tp, tn] = acc
    return states


def _retention_inputs(make):
    heads, length, dim = make((64, 4096, 128), (2, 192, 32), (8, 2048, 128))
    q, k, v = (make.normal(heads, length, dim, scale=s) for s in (dim**-0.5, 1.0, 1.0))
    return q, k, v, -make.uniform(heads, low=0.001, high=0.03)


def _retention(q, k, v, log_decay):
    size = 256 if q.size(1) % 256 == 0 else 64  # longer chunks suit separate products
    q, k, v = (t.unflatten(1, (-1, size)) for t in (q, k, v))
    rate = log_decay[:, None, None, None]
    step, chunk = (torch.arange(n, device=q.device) for n in (size, q.size(1)))
    gap, chunk_gap = step[:, None] - step, chunk[:, None] - chunk - 1
    within = (q @ k.mT * torch.where(gap >= 0, (gap * rate).exp(), 0)).to(q.dtype) @ v
    added = (k * ((size - 1 - step[:, None]) * rate).exp()).to(k.dtype).mT @ v
    across = torch.where(chunk_gap >= 0, (chunk_gap * size * rate[:, 0]).exp(), 0).to(q.dtype)
    states = (across @ added.flatten(2)).view(added.shape)
    return (within + q @ states * ((step[:, None] + 1) * rate).exp()).to(q.dtype).flatten(1, 2)


def _state_inputs(make):
    chunks, size, heads, dim, width = make((64, 256, 80, 64, 128), (2, 64, 3, 16, 32), (8, 256, 20, 64, 128))
    dt = make.uniform(chunks, heads, size, low=0.001, high=0.05)
    return make.normal(chunks, size, heads, dim), make.normal(chunks, size, width), dt, -dt.cumsum(2)


def _chunk_state(x, b, dt, log_decay):
    weighted = (x * ((log_decay[:, :, -1:] - log_decay).exp() * dt).mT[..., None]).to(x.dtype).flatten(2)
    states = torch.bmm(weighted.mT, b, out_dtype=torch.float32) if x.is_cuda else weighted.mT.float() @ b.float()
    return states.unflatten(1, x.shape[2:])


def _chunk_state_rounded(x, b, dt, log_decay):
    weighted = (x * ((log_decay[:, :, -1:] - log_decay).exp() * dt).mT[..., None]).to(x.dtype).flatten(2)
    return (weighted.mT @ b).float().unflatten(1, x.shape[2:])


WORKLOADS = [
    Workload(
        "retention_chunk",
        "linear_attention",
        (retention,),
        _retention_inputs,
        _retention,
        flops=lambda q, k, v, _: 4 * q.numel() * (64 + v.size(2)),
    ),
    Workload(
        "ssd_chunk_state",
        "linear_attention",
        (ssd_chunk_state,),
        _state_inputs,
        _chunk_state,
        compiled={"reference": compiled(_chunk_state), "rounded": compiled(_chunk_state_rounded)},
        flops=lambda x, b, *_: 2 * x.numel() * b.size(2),
    ),
]
