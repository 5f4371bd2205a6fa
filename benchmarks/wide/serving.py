"""Small kernels of a decoding step."""

import torch
import torch.nn.functional as F

from .common import Workload

hl = None


def add_rms_norm_fp8(x, residual, weight):
    tokens = x.size(0)
    out = torch.empty(x.size(), dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty([tokens], dtype=torch.float32, device=x.device)
    summed = torch.empty_like(x)
    for tm in hl.tile(tokens):
        h = x[tm, :].float() + residual[tm, :].float()
        summed[tm, :] = h.to(summed.dtype)
        y = h * torch.rsqrt((h * h).mean(1, keepdim=True) + 1e-6) * weight[:].float()[None, :]
        scale = y.abs().amax(1) / 448.0
        scales[tm] = scale
        out[tm, :] = torch.clamp(y / scale[:, None], -448.0, 448.0).to(out.dtype)
    return out, scales, summed


def silu_mul_fp8(x):
    tokens = x.size(0)
    width = x.size(1) // 2
    gate = x[:, :width]
    up = x[:, width:]
    out = torch.empty([tokens, width], dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty([tokens], dtype=torch.float32, device=x.device)
    for tm in hl.tile(tokens):
        g = gate[tm, :].float()
        y = g * torch.sigmoid(g) * up[tm, :].float()
        scale = y.abs().amax(1) / 448.0
        scales[tm] = scale
        out[tm, :] = torch.clamp(y / scale[:, None], -448.0, 448.0).to(out.dtype)
    return out, scales


def _quantise(y):
    scale = y.abs().amax(1) / 448
    return (y / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _norm_inputs(make):
    tokens, width = make((1, 8192), (1, 256))
    return make.normal(tokens, width), make.normal(tokens, width), make.normal(width)


def _add_rms_norm(x, residual, weight):
    h = x.float() + residual
    return *_quantise(F.rms_norm(h, weight.shape, eps=1e-6) * weight), h.to(x.dtype)


def _silu_mul(x):
    gate, up = x.float().chunk(2, 1)
    return _quantise(F.silu(gate) * up)


WORKLOADS = [
    Workload("add_rms_fp8_t1", "serving", (add_rms_norm_fp8,), _norm_inputs, _add_rms_norm),
    Workload(
        "silu_mul_fp8_t16",
        "serving",
        (silu_mul_fp8,),
        lambda make: (make.normal(*make((16, 2 * 14336), (3, 448))),),
        _silu_mul,
    ),
]
