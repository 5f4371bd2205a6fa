"""Kernels with few programs and long loops, or with tiles that leave the last wave nearly empty."""

import torch
import torch.nn.functional as F

from . import module_for
from .common import Workload, attend

DSL = globals().get("DSL", "ferrion")
hl = None


def column_sums(dy):
    tokens, width = dy.size()
    out = torch.empty([width], dtype=torch.float32, device=dy.device)
    for tn in hl.tile(width):
        total = hl.zeros([tn], dtype=torch.float32)
        for tm in hl.tile(tokens):
            total = total + dy[tm, tn].float().sum(0)
        out[tn] = total
    return out


def running_total(x):
    out = torch.empty_like(x)
    for row in hl.tile(x.size(0), block_size=1):
        before = hl.zeros([row], dtype=torch.float32)
        for t in hl.tile(x.size(1)):
            part = x[row, t]
            out[row, t] = torch.cumsum(part, dim=1) + before[:, None]
            before = before + part.sum(1)
    return out


def decayed_state(decay, x):
    length, channels = x.size()
    out = torch.empty_like(x)
    for tc in hl.tile(channels):
        state = hl.zeros([tc], dtype=torch.float32)
        for t in hl.grid(length):
            state = state * decay[t, tc].float() + x[t, tc].float()
            out[t, tc] = state.to(out.dtype)
    return out


def log_probabilities(logits):
    out = torch.empty_like(logits)
    for tm in hl.tile(logits.size(0)):
        row = logits[tm, :]
        shifted = row - row.amax(1, keepdim=True)
        out[tm, :] = shifted - torch.log(torch.exp(shifted).sum(1, keepdim=True))
    return out


def _decode_inputs(make):
    heads, length, dim = make((8, 32768, 128), (2, 300, 32), (8, 8192, 128))
    return make.normal(1, heads, 4, dim), make.normal(1, heads, length, dim), make.normal(1, heads, length, dim)


def _recurrence_inputs(make):
    shape = make((32768, 1024), (150, 24), (4096, 1024))
    return make.uniform(*shape, low=0.9, dtype=make.dtype), make.normal(*shape)


def _decayed_state(decay, x):
    """By doubling, as a parallel scan is written without a kernel."""
    factor, state, step = decay.float(), x.float(), 1
    while step < len(x):
        state = state + factor * F.pad(state[:-step], (0, 0, step, 0))
        factor, step = factor * F.pad(factor[:-step], (0, 0, step, 0), value=1), step * 2
    return state.to(x.dtype)


def _product_inputs(gpu, cpu):
    def inputs(make):
        m, n, k = make(gpu, (70, 48, 200), cpu)
        return make.normal(m, k), make.normal(n, k, scale=0.02)

    return inputs


_attention, _linear = module_for("attention", DSL), module_for("products", DSL).linear
_decode = _attention.WORKLOADS[0]

WORKLOADS = [
    Workload(
        "decode_32k",
        "long_loops",
        _decode.kernels,
        _decode_inputs,
        attend,
        library=_decode.library,
        compiled=_decode.compiled,
        flops=_decode.flops,
    ),
    Workload(
        "column_sums",
        "long_loops",
        (column_sums,),
        lambda make: (make.normal(*make((65536, 768), (333, 40), (16384, 768))),),
        lambda dy: dy.sum(0, dtype=torch.float32),
        tolerance=1e-4,
    ),
    Workload(
        "running_total",
        "long_loops",
        (running_total,),
        lambda make: (make.uniform(1, make(1 << 22, 5000), low=-0.9),),
        lambda x: x[0].cumsum(0)[None],
        tolerance=1e-4,
    ),
    Workload("decayed_state", "long_loops", (decayed_state,), _recurrence_inputs, _decayed_state),
    Workload(
        "log_softmax_4m",
        "long_loops",
        (log_probabilities,),
        lambda make: (make.normal(*make((4, 1 << 20), (2, 3000)), dtype=torch.float32),),
        lambda z: z.log_softmax(1),
    ),
    Workload(
        "last_wave",
        "long_loops",
        (_linear,),
        _product_inputs((2304, 2048, 16384), (576, 512, 4096)),
        F.linear,
        flops=lambda x, w: 2 * len(x) * w.numel(),
    ),
]
