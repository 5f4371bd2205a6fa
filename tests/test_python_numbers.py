"""Numbers, positions and slices in device code mean what they mean in Python."""

import math

import ferrion
import ferrion.language as hl
import numpy as np
import pytest
import torch
from eager import DEVICE
from torch.testing import assert_close

pytestmark = pytest.mark.parametrize("static", [True, False])


def untuned(function, static):
    return ferrion.kernel(function, static_shapes=static, autotune_effort="none")


def test_bounds_from_the_host_are_clamped_and_count_from_the_end(static):
    def kernel(x, start, stop):
        out = x.new_empty(x.size(0), 2)
        for t in hl.tile(x.size(0)):
            out[t, 0], out[t, 1] = (x[t, start:stop] + 1).sum(1), (x[t, 0:stop] + 1).sum(1)
        return out

    compiled, x = untuned(kernel, static), torch.randn(5, 21, device=DEVICE)
    for start, stop in [(2, 20), (2, 25), (-5, -1), (5, 2)]:
        want = [(x[:, start:stop] + 1).sum(1), (x[:, :stop] + 1).sum(1)]
        assert_close(compiled(x, start, stop), torch.stack(want, 1))


def test_scalars_do_not_wrap_at_32_bits(static):
    def kernel(x, long):
        out, n = x.new_empty(x.size(0), dtype=torch.int64), long.size(0)
        for i in hl.grid(x.size(0)):
            out[i] = i * 1103515245 % 1000003 + (1 << i) + 3 ** (i // 2) + n * n + i * n * 1000
        return out

    want = [
        i * 1103515245 % 1000003 + (1 << i) + 3 ** (i // 2) + 70000**2 + i * 70000 * 1000 for i in range(37)
    ]
    assert untuned(kernel, static)(*(torch.empty(n, device=DEVICE) for n in (37, 70000))).tolist() == want


def test_scalar_functions(static):
    def formula(i, n, s):
        whole = 2 ** -(i + 1) + 2**n + (i in (1, 3)) + any([i > 3, i < 1]) + all(i != k for k in (0, 2))
        return whole + round(s, 1) + math.fabs(s) + math.copysign(i, s)

    def kernel(x, n, s):
        for i in hl.grid(x.size(0)):
            whole = 2 ** -(i + 1) + 2**n + (i in (1, 3)) + any([i > 3, i < 1]) + all(i != k for k in (0, 2))
            x[i] = whole + round(s, 1) + math.fabs(s) + math.copysign(i, s)
        return x

    compiled, x = untuned(kernel, static), torch.empty(5, dtype=torch.float64, device=DEVICE)
    for n, s in [(3, -2.34), (-2, 3.77), (np.int32(1), np.float32(0.5))]:
        assert compiled(x, n, s).tolist() == pytest.approx([formula(i, int(n), float(s)) for i in range(5)])


def test_dimensions_and_flags_may_be_arguments(static):
    def formula(v, dim, flag):
        extremes = v.max(dim, flag).values.sum() + v.var(dim, flag).sum() + v.view(dim, 2).sum()
        return v.softmax(dim) + v.argsort(dim, flag) + v.cumsum(dim) + extremes

    def kernel(x, dim, flag):
        out = torch.empty_like(x)
        for _ in hl.grid(1):
            out[:, :] = formula(x[:, :], dim, flag)
        return out

    compiled, x = untuned(kernel, static), torch.randn(2, 2, device=DEVICE)
    for dim, flag in [(-1, True), (-1, False)]:
        assert_close(compiled(x, dim, flag), formula(x, dim, flag))


def test_minus_one_is_the_last_valid_lane_of_a_tile(static):
    def kernel(x):
        out = x.new_empty(1)
        for _ in hl.grid(1):
            total = hl.zeros([])
            for t in hl.tile(x.size(0), block_size=8):
                total = ((x[t] + 1).cumsum(0) + total)[-1]
            out[0] = total
        return out

    x = torch.randn(37, device=DEVICE)
    assert_close(untuned(kernel, static)(x)[0], (x + 1).sum())


def test_questions_about_a_host_tensor_and_a_sequence_of_modules(static):
    def kernel(x, layers):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t, :] = layers(x[t, :]) * x.itemsize + x.is_contiguous()
        return out

    compiled, layers = untuned(kernel, static), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Softmax(1))
    for x in (square := torch.randn(6, 6, device=DEVICE), square.T):
        assert_close(compiled(x, layers), layers(x) * 4 + x.is_contiguous())
